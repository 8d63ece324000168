"""Tabu search over single flips of terms, on a swept Gram matrix.

It only proposes subsets, which are refitted before use, so a Gram matrix is accurate enough.
"""

from math import inf, log
from typing import NamedTuple

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, kernel, subkernel
from pyomo_subset.runtime.linalg import add_scaled_row, copy_scaled_row
from pyomo_subset.search.common.trail import FREE, ConstraintTable
from pyomo_subset.search.gram.circuits import is_droppable_column
from pyomo_subset.search.gram.workspace import ColumnData

# A column whose residual variance is below this fraction is treated as spanned, and not swept.
_PIVOT_TOLERANCE = 1e-9


class TabuState(NamedTuple):
    """The state of the tabu search, and the best subset of each size that it has visited."""

    gram: ndarray  # the columns, then the response
    swept: ndarray
    block: ndarray
    first_columns: ndarray  # each term's first column
    selected: ndarray
    is_swept: ndarray
    tabu_until: ndarray
    row_activities: ndarray
    best_rss: ndarray
    best_subsets: ndarray


@kernel
def run_tabu_search(
    data: ColumnData,
    constraint_table: ConstraintTable,
    root_status: ndarray,
    tabu_state: TabuState,
    size_penalties: ndarray,
    move_count: int,
    uniform_samples: ndarray,
) -> None:
    """Start at `tabu_state.selected`, and make `move_count` flips per row of `size_penalties`.

    Each flip minimises `log RSS + size_penalty[size]` plus a penalty on constraint violations,
    whose weight grows while the subset is infeasible. `uniform_samples`, in [0, 1), set the tabu
    tenures.
    """
    _reset_state(data, constraint_table, tabu_state)
    size = _compute_size(data, tabu_state)
    iteration, violation_weight = 0, 1e-3
    for size_penalty in size_penalties:
        for term in range(len(root_status)):
            tabu_state.tabu_until[term] = 0
        for _ in range(move_count):
            is_infeasible = _record_subset(
                constraint_table, tabu_state, size, len(data.term_of_column)
            )
            violation_weight = (
                min(violation_weight * 2, 1e3) if is_infeasible else max(violation_weight / 2, 1e-6)
            )
            term = _select_best_flip(
                data,
                constraint_table,
                root_status,
                tabu_state,
                size_penalty,
                size,
                iteration,
                violation_weight,
            )
            iteration += 1
            if term >= 0:
                _flip_term(data, constraint_table, tabu_state, term)
                size = _compute_size(data, tabu_state)
                max_tenure = min(len(root_status) // 4, 8, size + 1)
                tabu_state.tabu_until[term] = (
                    iteration
                    + 1
                    + int(uniform_samples[iteration % len(uniform_samples)] * max_tenure)
                )
    _record_subset(constraint_table, tabu_state, size, len(data.term_of_column))


@subkernel
def _reset_state(
    data: ColumnData, constraint_table: ConstraintTable, tabu_state: TabuState
) -> None:
    response_index = len(data.term_of_column)
    for i in range(response_index + 1):
        copy_scaled_row(tabu_state.swept[i], 1.0, tabu_state.gram[i], response_index + 1)
        tabu_state.is_swept[i] = False
    for row in range(len(tabu_state.row_activities)):
        tabu_state.row_activities[row] = 0.0
    for term in range(len(tabu_state.selected)):
        if tabu_state.selected[term]:
            tabu_state.selected[term] = False
            _flip_term(data, constraint_table, tabu_state, term)


@inlined
def _is_sized_by_rank(data: ColumnData, term: int) -> bool:
    """Return whether only the swept columns of `term` count towards the size.

    A redundant droppable column always counts; otherwise adding it would be a zero-cost move.
    """
    return data.span_tolerance > 0 and not is_droppable_column(data, term)


@subkernel
def _compute_size(data: ColumnData, tabu_state: TabuState) -> int:
    size = 0
    for column in range(len(data.term_of_column)):
        term = data.term_of_column[column]
        size += (
            tabu_state.is_swept[column]
            if _is_sized_by_rank(data, term)
            else tabu_state.selected[term]
        )
    return size


@inlined
def _compute_violation(constraint_table: ConstraintTable, row: int, activity: float) -> float:
    return max(
        constraint_table.limits[row, 0] - activity, activity - constraint_table.limits[row, 1], 0.0
    )


@subkernel
def _record_subset(
    constraint_table: ConstraintTable, tabu_state: TabuState, size: int, response_index: int
) -> bool:
    """Store the current subset if it is the best of `size`; return True if it is infeasible."""
    for row in range(len(tabu_state.row_activities)):
        if _compute_violation(constraint_table, row, tabu_state.row_activities[row]) > 0:
            return True
    rss = max(tabu_state.swept[response_index, response_index], 0.0)
    if rss < tabu_state.best_rss[size] * (1 - 1e-10):
        tabu_state.best_rss[size] = rss
        for term in range(len(tabu_state.selected)):
            tabu_state.best_subsets[size, term] = tabu_state.selected[term]
    return False


@subkernel
def _select_best_flip(
    data: ColumnData,
    constraint_table: ConstraintTable,
    root_status: ndarray,
    tabu_state: TabuState,
    size_penalty: ndarray,
    size: int,
    iteration: int,
    violation_weight: float,
) -> int:
    response_index = len(data.term_of_column)
    best_term, min_score = -1, inf
    for term in range(len(root_status)):
        if root_status[term] != FREE or tabu_state.tabu_until[term] > iteration:
            continue
        sign = -1 if tabu_state.selected[term] else 1
        rss_decrease, pivot_count = _compute_rss_decrease(
            tabu_state, tabu_state.first_columns[term], data.term_costs[term], sign, response_index
        )
        size_change = pivot_count if _is_sized_by_rank(data, term) else data.term_costs[term]
        score = (
            log(max(tabu_state.swept[response_index, response_index] - rss_decrease, 1e-15))
            + size_penalty[size + sign * size_change]
        )
        for entry in range(
            constraint_table.term_start[term], constraint_table.term_start[term + 1]
        ):
            row = constraint_table.row_indices[entry]
            activity = tabu_state.row_activities[row]
            new_violation = _compute_violation(
                constraint_table, row, activity + sign * constraint_table.term_coefs[entry]
            )
            score += violation_weight * (
                new_violation - _compute_violation(constraint_table, row, activity)
            )
        if score < min_score:
            best_term, min_score = term, score
    return best_term


@inlined
def _compute_rss_decrease(
    tabu_state: TabuState, first_column: int, column_count: int, sign: int, response_index: int
) -> tuple[float, int]:
    """Return the RSS decrease from flipping a term, and the number of columns that it sweeps."""
    S, block = tabu_state.swept, tabu_state.block
    if column_count == 1:
        is_sweepable = (
            tabu_state.is_swept[first_column]
            if sign < 0
            else S[first_column, first_column] > _PIVOT_TOLERANCE
        )
        return (
            (S[response_index, first_column] ** 2 / S[first_column, first_column], 1)
            if is_sweepable
            else (0.0, 0)
        )
    for i in range(column_count):
        for j in range(column_count):
            block[i, j] = S[first_column + i, first_column + j]
        block[i, column_count] = S[response_index, first_column + i]
    rss_decrease, pivot_count = 0.0, 0
    for i in range(column_count):
        if tabu_state.is_swept[first_column + i] if sign < 0 else block[i, i] > _PIVOT_TOLERANCE:
            rss_decrease, pivot_count = (
                rss_decrease + block[i, column_count] ** 2 / block[i, i],
                pivot_count + 1,
            )
            for j in range(i + 1, column_count):
                add_scaled_row(block[j], -block[i, j] / block[i, i], block[i], column_count + 1)
    return rss_decrease, pivot_count


@subkernel
def _flip_term(
    data: ColumnData, constraint_table: ConstraintTable, tabu_state: TabuState, term: int
) -> None:
    """Select or deselect `term`."""
    sign = -1 if tabu_state.selected[term] else 1
    tabu_state.selected[term] = sign > 0
    for entry in range(constraint_table.term_start[term], constraint_table.term_start[term + 1]):
        tabu_state.row_activities[constraint_table.row_indices[entry]] += (
            sign * constraint_table.term_coefs[entry]
        )
    # Removing a column can make another selected one independent, so every column is checked.
    for is_entering in (False, True):
        for column in range(len(data.term_of_column)):
            is_selected = tabu_state.selected[data.term_of_column[column]]
            needs_sweep = is_selected == is_entering and is_selected != tabu_state.is_swept[column]
            if needs_sweep and (
                not is_entering or tabu_state.swept[column, column] > _PIVOT_TOLERANCE
            ):
                _sweep_column(
                    tabu_state.swept,
                    column,
                    len(data.term_of_column) + 1,
                    1.0 if is_entering else -1.0,
                )
                tabu_state.is_swept[column] = is_entering


@subkernel
def _sweep_column(S: ndarray, k: int, dimension: int, sign: float) -> None:
    """Apply the symmetric sweep operator to column `k` of `S`, or its inverse if `sign` is -1."""
    scale = 1 / S[k, k]
    for i in range(dimension):
        if i != k:
            add_scaled_row(S[i], -scale * S[k, i], S[k], dimension)
    for i in range(dimension):
        S[i, k] = S[k, i] = sign * scale * S[k, i]
    S[k, k] = -scale
