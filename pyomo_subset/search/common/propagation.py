"""Variable fixing on the trail, and domain propagation over the linear constraints."""

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.precision import SUM_ROUNDING
from pyomo_subset.search.common.trail import FIXED_IN, FIXED_OUT, FREE, ConstraintTable, Trail


@inlined
def fix_term(trail: Trail, term: int, status: int) -> bool:
    """Fix `term` to `status`; return False if it is already fixed to the opposite status."""
    if trail.status[term] != FREE:
        return trail.status[term] == status
    trail.status[term] = status
    trail.fixed_terms[trail.cursor.fixed_count] = term
    trail.cursor.fixed_count += 1
    return True


@inlined
def undo_fixings(trail: Trail, trail_length: int) -> None:
    """Free every term that was fixed since `trail` had `trail_length` entries."""
    for index in range(trail_length, trail.cursor.fixed_count):
        trail.status[trail.fixed_terms[index]] = FREE
    trail.cursor.fixed_count = trail.cursor.propagated_count = trail_length


@inlined
def propagate_constraints(trail: Trail, constraint_table: ConstraintTable) -> bool:
    """Propagate the new fixings on `trail`; return False if a constraint is infeasible."""
    cursor = trail.cursor
    while cursor.propagated_count < cursor.fixed_count:
        term = trail.fixed_terms[cursor.propagated_count]
        cursor.propagated_count += 1
        for entry in range(
            constraint_table.term_start[term], constraint_table.term_start[term + 1]
        ):
            if not propagate_row(trail, constraint_table, constraint_table.row_indices[entry]):
                return False
    return True


@subkernel
def propagate_row(trail: Trail, constraint_table: ConstraintTable, row: int) -> bool:
    """Fix each free term whose value constraint `row` implies; return False if it is infeasible."""
    start, stop = constraint_table.row_start[row], constraint_table.row_start[row + 1]
    min_activity = max_activity = min_abs_sum = max_abs_sum = 0.0
    for entry in range(start, stop):
        coef, status = constraint_table.coefs[entry], trail.status[constraint_table.terms[entry]]
        if status == FIXED_IN or (status == FREE and coef < 0):
            min_activity, min_abs_sum = min_activity + coef, min_abs_sum + abs(coef)
        if status == FIXED_IN or (status == FREE and coef > 0):
            max_activity, max_abs_sum = max_activity + coef, max_abs_sum + abs(coef)
    relative_error = SUM_ROUNDING * (stop - start + 1)
    upper_slack = constraint_table.limits[row, 1] - min_activity + relative_error * min_abs_sum
    lower_slack = max_activity - constraint_table.limits[row, 0] + relative_error * max_abs_sum
    trail.cursor.work_nanoseconds += 3 * (stop - start)
    if upper_slack < 0 or lower_slack < 0:
        return False
    for entry in range(start, stop):
        coef, term = constraint_table.coefs[entry], constraint_table.terms[entry]
        change = abs(coef) * (1 - relative_error)
        if change > min(upper_slack, lower_slack) and trail.status[term] == FREE:
            fix_term(trail, term, FIXED_OUT if (change > upper_slack) == (coef > 0) else FIXED_IN)
    return True
