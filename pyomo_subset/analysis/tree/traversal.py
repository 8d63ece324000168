"""The depth-first traversal."""

from numpy import ndarray

from pyomo_subset.analysis.column_layout import assign_column_positions
from pyomo_subset.analysis.tree.bounds import (
    can_reach_max_score,
    compute_term_increases,
    compute_weight_bound,
)
from pyomo_subset.analysis.tree.factor import add_row, substitute_rows
from pyomo_subset.analysis.tree.records import add_subset_weight
from pyomo_subset.analysis.tree.workspace import (
    OMITTED_WEIGHT,
    ROW,
    Records,
    Settings,
    TreeData,
    Workspace,
)
from pyomo_subset.runtime.jit import inlined, kernel
from pyomo_subset.runtime.linalg import add_scaled_row, clear_row, copy_scaled_row
from pyomo_subset.search.common.propagation import fix_term, propagate_constraints, undo_fixings
from pyomo_subset.search.common.trail import FIXED_IN, FIXED_OUT, ConstraintTable, Trail

# Summing the subsets below this level costs no more than bounding them.
_MIN_BOUNDED_LEVEL = 4


@kernel
def traverse_tree(
    data: TreeData,
    settings: Settings,
    constraint_table: ConstraintTable,
    trail: Trail,
    space: Workspace,
    records: Records,
    stop_flag: ndarray,
) -> int:
    """Fill `records`, and return the node count; -1 at the node limit or on `stop_flag`."""
    root_level = len(data.term_order)
    _create_root(data, space)
    level, node_count, subtree_count, is_new = root_level, 0, 0, True
    if not propagate_constraints(trail, constraint_table):
        return 0
    while level <= root_level:
        node = space.nodes[level]
        if is_new:
            node_count += level < settings.split_level or not settings.part_index
            if node_count > settings.node_limit or stop_flag[0]:
                return -1
            node.trail_length = trail.cursor.fixed_count
            subtree_count += level == settings.split_level
            is_open = (
                level != settings.split_level
                or subtree_count % settings.part_count == settings.part_index
            ) and _visit_node(data, settings, space, records, trail.status, level)
            node.branch_count = 0 if is_open else 2
        else:
            undo_fixings(trail, node.trail_length)
            if node.branch_count == 1:
                _collect_sums(space, records, level, data.term_order[level - 1])
        if node.branch_count == 2:
            level, is_new = level + 1, False
            continue
        status = FIXED_OUT if node.branch_count else FIXED_IN
        node.branch_count += 1
        is_new = fix_term(trail, data.term_order[level - 1], status) and propagate_constraints(
            trail, constraint_table
        )
        if is_new:
            _create_child(data, space, level, status)
            level -= 1
    for position in range(len(space.columns)):
        records.coefficients[space.columns[position]] = space.sums[0, position]
    return node_count


@inlined
def _create_root(data: TreeData, space: Workspace) -> None:
    """Order the columns and factorise them."""
    term_count = len(data.term_order)
    count = assign_column_positions(data.term_order, data.term_starts, space.columns, space.nodes)
    space.nodes[term_count].slot = term_count
    factor, row = space.factors[term_count], space.buffers[ROW]
    for position in range(count + 1):
        clear_row(factor[position], count + 1)
    for index in range(len(data.rows)):
        for position in range(count + 1):
            row[position] = data.rows[index, space.columns[position]]
        add_row(factor, factor, row, 1.0, count, data.rank_tolerance)
    for slot in range(term_count + 1):
        space.coefficients[slot, 0] = -1.0
    substitute_rows(factor, space.coefficients[term_count], 1, count)


@inlined
def _visit_node(
    data: TreeData,
    settings: Settings,
    space: Workspace,
    records: Records,
    status: ndarray,
    level: int,
) -> bool:
    """Add a leaf to the sums, or bound an inner node; return whether to branch."""
    if level == 0:
        add_subset_weight(data, settings, space, records, status)
        return False
    if level < _MIN_BOUNDED_LEVEL:
        return True
    compute_term_increases(data, space, level)
    if can_reach_max_score(data, settings, space, status, level):
        return True
    # Every part visits the nodes above the split, and only the first counts them.
    if level <= settings.split_level or not settings.part_index:
        records.totals[OMITTED_WEIGHT] += compute_weight_bound(data, settings, space, status, level)
    return False


@inlined
def _create_child(data: TreeData, space: Workspace, level: int, status: int) -> None:
    """Write the node below `level`, in which the last undecided term has `status`."""
    node, child = space.nodes[level], space.nodes[level - 1]
    factor, count = space.factors[node.slot], child.column_count
    child.depth, child.slot, child.size = node.depth + status, node.slot, node.size
    child.is_aliased = node.is_aliased
    if status == FIXED_IN:
        rank = 0
        for i in range(count + 1, node.column_count + 1):
            rank += factor[i, i] > 0
        child.size += data.min_costs[data.term_order[level - 1]] if data.is_additive else rank
        child.is_aliased |= rank < node.column_count - count
        return
    child.slot = level - 1
    source, target, row = factor, space.factors[child.slot], space.buffers[ROW]
    for i in range(count + 1, node.column_count + 1):
        copy_scaled_row(row, 1.0, factor[i], count + 1)
        add_row(source, target, row, factor[i, i], count, data.rank_tolerance)
        source = target
    if level > _MIN_BOUNDED_LEVEL:
        substitute_rows(target, space.coefficients[child.slot], 1, count)


@inlined
def _collect_sums(space: Workspace, records: Records, level: int, term: int) -> None:
    """Move the sums of the branch that selected `term` to the node at `level`."""
    node, length = space.nodes[level], len(space.columns)
    sums = space.sums[node.depth + 1]
    first = space.nodes[level - 1].column_count + 1
    substitute_rows(space.factors[node.slot], sums, first, node.column_count)
    records.term_weights[term] -= sums[0]
    add_scaled_row(space.sums[node.depth], 1.0, sums, length)
    clear_row(sums, length)
