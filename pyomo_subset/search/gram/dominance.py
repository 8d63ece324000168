"""Dominance reductions for linearly dependent columns, and the constraints that apply them.

A reduction discards a subset only if another feasible one has the same span, hence the same value,
and precedes it in the tie-breaking order. All reductions together preserve the optimum.
"""

from collections.abc import Iterator

import numpy as np

from pyomo_subset.problem.constraints import LinearConstraint
from pyomo_subset.problem.design import Design
from pyomo_subset.problem.problem import Problem
from pyomo_subset.search.gram.workspace import DROPPABLE, EXCHANGEABLE, NO_REDUCTION


def classify_term_reductions(problem: Problem) -> np.ndarray:
    """Return NO_REDUCTION, DROPPABLE or EXCHANGEABLE for each term of `problem`.

    Removing a droppable term from any feasible subset preserves feasibility, and so does replacing
    one exchangeable term by another.
    """
    constraints, term_count = problem.constraints, len(problem.costs)
    is_single_column = np.bincount(problem.schema.term_of_column, minlength=term_count) == 1
    is_unconstrained = is_single_column & (problem.costs == 1)
    is_unconstrained[
        [
            *constraints.fixed_in,
            *constraints.fixed_out,
            *(t for constraint in constraints.linear_form for t in constraint.terms),
        ]
    ] = 0
    return np.where(
        is_unconstrained,
        EXCHANGEABLE,
        np.where(constraints.find_droppable_terms(term_count), DROPPABLE, NO_REDUCTION),
    )


def generate_broken_circuit_constraints(
    problem: Problem, term_reductions: np.ndarray
) -> Iterator[LinearConstraint]:
    """Yield constraints that admit a circuit's last column only if two others are unselected.

    If one is unselected, it can replace the last column; if none is, the last is redundant.
    """
    design, term_of_column = problem.design, problem.schema.term_of_column
    if problem.ranks.is_additive:
        return
    if design.rank >= design.n - design.intercept:
        return  # Nearly every circuit is then longer than any allowed subset.
    is_exchangeable = term_reductions[term_of_column] == EXCHANGEABLE
    members = [column for circuit in design.circuits for column in circuit]
    # If the known circuits are pairwise disjoint, no others exist.
    is_disjoint = len(set(members)) == len(members)
    for circuit in (
        design.circuits if is_disjoint else _generate_fundamental_circuits(design, is_exchangeable)
    ):
        if is_exchangeable[list(circuit)].all():
            terms = tuple(term_of_column[list(circuit)].tolist())
            yield LinearConstraint(terms, (*[1.0] * (len(terms) - 1), 2.0), -np.inf, len(terms) - 1)


def _generate_fundamental_circuits(
    design: Design, column_mask: np.ndarray
) -> Iterator[tuple[int, ...]]:
    """Yield the circuits of the columns in `column_mask`, for the lexicographically first basis."""
    columns = np.flatnonzero(column_mask)
    basis = design.find_independent_columns(columns)
    nonbasic_columns = np.setdiff1d(columns, basis, assume_unique=True)
    if len(nonbasic_columns) == 0:
        return
    inverse = np.linalg.pinv(design.R[:, basis])
    coefficients = inverse @ design.R[:, nonbasic_columns]
    # A member must contribute a component of the last column that no other basis column spans.
    members = np.abs(coefficients) > 1e-6 * np.linalg.norm(inverse, axis=1)[:, None]
    members &= basis[:, None] < nonbasic_columns
    errors = np.linalg.norm(
        design.R[:, basis] @ (coefficients * members) - design.R[:, nonbasic_columns], axis=0
    )
    for index in np.flatnonzero(errors <= design.rank_tolerances[nonbasic_columns]):
        yield (*basis[members[:, index]], nonbasic_columns[index])
