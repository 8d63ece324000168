"""The depth-first search, which selects each term before it drops it."""

from math import inf

from numpy import ndarray

from pyomo_subset.analysis.batch.bounds import get_max_score, tighten_size_range
from pyomo_subset.analysis.batch.root import create_root
from pyomo_subset.analysis.batch.workspace import (
    BEST,
    BEST_BY_TERM,
    COEFFICIENTS,
    RSS,
    SCORE,
    SECOND_SCORE,
    Records,
    Settings,
    Workspace,
)
from pyomo_subset.analysis.objective import SCALE, SHIFT
from pyomo_subset.runtime.jit import inlined, kernel, subkernel
from pyomo_subset.runtime.linalg import clear_row, compute_dot_product, copy_scaled_row
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    broadcast_scalar,
    load_vector,
    multiply_add,
    store_vector,
)
from pyomo_subset.search.common.propagation import fix_term, propagate_constraints, undo_fixings
from pyomo_subset.search.common.trail import FIXED_IN, FIXED_OUT, ConstraintTable, Trail


@kernel
def search_batch(
    grams: ndarray,
    inverses: ndarray,
    objectives: ndarray,
    settings: Settings,
    constraint_table: ConstraintTable,
    trail: Trail,
    space: Workspace,
    records: Records,
    is_accurate: ndarray,
    is_proved: ndarray,
) -> None:
    """Fill `records` for each accurate Gram matrix, and `is_proved` if they are conclusive."""
    if not propagate_constraints(trail, constraint_table):
        return
    root_length = trail.cursor.fixed_count
    for index in range(len(grams)):
        if not is_accurate[index]:
            continue
        undo_fixings(trail, root_length)
        create_root(grams[index], inverses[index], settings, space)
        output = Records(
            records.values[index],
            records.sizes[index],
            records.selected[index],
            records.coefficients[index],
        )
        is_proved[index] = _search_tree(
            settings, space, objectives[index], constraint_table, trail, output
        ) and _is_conclusive(settings, output.values)


@inlined
def _is_conclusive(settings: Settings, values: ndarray) -> bool:
    """Return whether a subset is feasible, and no tie decides which one is recorded."""
    is_feasible, has_tie = False, False
    for record in range(len(values)):
        is_feasible |= values[record, SCORE] < inf
        has_tie |= values[record, SECOND_SCORE] < values[record, SCORE] * settings.tie_factor
    return is_feasible and (settings.goal == BEST_BY_TERM or not has_tie)


@inlined
def _search_tree(
    settings: Settings,
    space: Workspace,
    objective: ndarray,
    constraint_table: ConstraintTable,
    trail: Trail,
    records: Records,
) -> bool:
    """Fill the `records` of one search; return False at the node limit."""
    level, node_count, is_new = len(space.term_order), 0, True
    while level < len(space.nodes):
        node = space.nodes[level]
        if is_new:
            node_count += 1
            if node_count > settings.node_limit:
                return False
            node.trail_length, node.branch_count = trail.cursor.fixed_count, 0
            # Only one subset below a node has its size, so the search needs no leaves.
            if node.min_size == node.size:
                _record_subset(settings, space, objective, constraint_table, trail, records, level)
                node.min_size += 1
            if node.min_size <= node.max_size:
                tighten_size_range(settings, space, objective, records.values, trail.status, level)
        undo_fixings(trail, node.trail_length)
        if node.min_size > node.max_size or node.branch_count == 2:
            level, is_new = level + 1, False
            continue
        status = FIXED_OUT if node.branch_count else FIXED_IN
        node.branch_count += 1
        is_new = (
            fix_term(trail, space.term_order[level - 1], status)
            and propagate_constraints(trail, constraint_table)
            and _create_child(space, level, status)
        )
        level -= is_new
    return True


@inlined
def _create_child(space: Workspace, level: int, status: int) -> bool:
    """Write the node below `level` whose last decision is `status`; False if it has no size."""
    node, child = space.nodes[level], space.nodes[level - 1]
    child.size = node.size + status * (node.column_count - child.column_count)
    child.min_size = max(node.min_size, child.size)
    child.max_size = min(node.max_size, child.size + child.column_count)
    if child.min_size > child.max_size:
        return False
    is_forward = status == FIXED_IN
    child.forward_slot = level - 1 if is_forward else node.forward_slot
    child.backward_slot = node.backward_slot if is_forward else level - 1
    slot = node.forward_slot if is_forward else node.backward_slot
    for position in range(node.column_count, child.column_count, -1):
        source, target = space.matrices[slot], space.matrices[level - 1]
        _eliminate_position(source, target, space.pivot_rows[position], position)
        slot = level - 1
    return True


@inlined
def _eliminate_position(source: ndarray, target: ndarray, row: ndarray, position: int) -> None:
    """Write to `target` the Schur complement on the last `position`, and its scaled `row`."""
    copy_scaled_row(row, 1 / source[position, position], source[position], position)
    for offset in range(0, position, LANE_COUNT):
        entries = load_vector(row, offset)
        for i in range(offset, position):
            factor = broadcast_scalar(-source[position, i])
            updated = multiply_add(factor, entries, load_vector(source[i], offset))
            store_vector(target[i], offset, updated)


@inlined
def _record_subset(
    settings: Settings,
    space: Workspace,
    objective: ndarray,
    constraint_table: ConstraintTable,
    trail: Trail,
    records: Records,
    level: int,
) -> None:
    """Fix the undecided terms out, and update each record that this subset improves."""
    node, status = space.nodes[level], trail.status
    rss, size = space.matrices[node.forward_slot, 0, 0], node.size
    score = rss * objective[SCALE, size] + objective[SHIFT, size]
    if not score < get_max_score(settings.goal, records.values, status, size) * settings.tie_factor:
        return
    is_feasible = True
    for index in range(level):
        is_feasible &= fix_term(trail, space.term_order[index], FIXED_OUT)
    if is_feasible and propagate_constraints(trail, constraint_table):
        if settings.goal == BEST_BY_TERM:
            for term in range(len(status)):
                _update_record(records, 2 * term + status[term], status, score, rss, size)
        elif settings.goal == BEST:
            _update_record(records, 0, status, score, rss, size)
        elif _update_record(records, size, status, score, rss, size):
            _solve_coefficients(space, status, level, records.coefficients[size])
    undo_fixings(trail, node.trail_length)


@subkernel
def _update_record(
    records: Records, record: int, status: ndarray, score: float, rss: float, size: int
) -> bool:
    """Store the subset `status` in `record` if `score` is lower; return whether it is."""
    values = records.values[record]
    values[SECOND_SCORE] = min(values[SECOND_SCORE], max(score, values[SCORE]))
    if not score < values[SCORE]:
        return False
    values[SCORE], values[RSS], records.sizes[record] = score, rss, size
    for term in range(len(status)):
        records.selected[record, term] = status[term] == FIXED_IN
    return True


@inlined
def _solve_coefficients(space: Workspace, status: ndarray, level: int, output: ndarray) -> None:
    """Write the selected terms' coefficients to `output`, by substitution in the pivot rows."""
    coefficients = space.buffers[COEFFICIENTS]
    clear_row(coefficients, len(output))
    coefficients[0] = -1.0
    for index in range(level, len(status)):
        if status[space.term_order[index]] == FIXED_IN:
            for i in range(space.nodes[index].column_count, space.nodes[index + 1].column_count):
                row = space.pivot_rows[i + 1]
                coefficients[i + 1] = -compute_dot_product(row, coefficients, i + 1)
    for position in range(len(output)):
        output[space.columns[position]] = coefficients[position]
