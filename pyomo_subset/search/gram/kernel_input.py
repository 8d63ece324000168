"""Conversion of a Problem to the arrays that the kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pyomo_subset.problem.constraints import LinearConstraint
from pyomo_subset.problem.problem import Problem
from pyomo_subset.runtime.precision import FACTOR_NOISE
from pyomo_subset.runtime.simd import allocate_padded
from pyomo_subset.search.common.trail import FIXED_IN, FIXED_OUT, FREE, ConstraintTable
from pyomo_subset.search.gram.dominance import (
    classify_term_reductions,
    generate_broken_circuit_constraints,
)
from pyomo_subset.search.gram.workspace import DROPPABLE, NO_REDUCTION, ColumnData


@dataclass(frozen=True, eq=False)
class KernelInput:
    """The columns, the linear constraints, and each term's status at the root node."""

    data: ColumnData
    constraint_table: ConstraintTable
    root_status: np.ndarray


def build_kernel_input(problem: Problem, allows_exchanges: bool = True) -> KernelInput:
    """Return the arrays of `problem`, with reductions that retain each span's first subset.

    Without `allows_exchanges`, no term replaces another, as terms with different prices require.
    """
    design, costs = problem.design, problem.costs
    term_of_column = np.repeat(np.arange(len(costs)), costs)
    vectors = allocate_padded(len(term_of_column) + 1, design.rank)
    vectors[:-1, : design.rank] = _compute_term_bases(problem).T
    vectors[-1, : design.rank] = design.r
    term_reductions = classify_term_reductions(problem)
    if not allows_exchanges:
        term_reductions = np.minimum(term_reductions, DROPPABLE)
    data = ColumnData(
        vectors=vectors,
        term_of_column=term_of_column,
        term_costs=costs,
        column_group=_compute_column_groups(problem, term_of_column),
        term_reductions=term_reductions,
        rank=design.rank,
        r0=design.r0,
        # The ridge term adds a row for each column.
        degrees_of_freedom=design.n - design.intercept + len(design.x_scale) * (design.ridge > 0),
        span_tolerance=_choose_span_tolerance(problem),
    )
    root_status = create_root_status(problem, (costs == 0) & (term_reductions != NO_REDUCTION))
    linear_constraints = [
        *problem.constraints.linear_form,
        *generate_broken_circuit_constraints(problem, term_reductions),
    ]
    return KernelInput(data, build_constraint_table(linear_constraints, len(costs)), root_status)


def create_root_status(problem: Problem, is_redundant: np.ndarray | None = None) -> np.ndarray:
    """Return each term's status at the root. A redundant term is fixed out unless included."""
    status = np.full(problem.term_count, FREE, dtype=np.int8)
    if is_redundant is not None:
        status[is_redundant] = FIXED_OUT
    for term in problem.constraints.fixed_out:
        status[term] = FIXED_OUT
    for term in problem.constraints.fixed_in:
        status[term] = FIXED_IN
    return status


def _choose_span_tolerance(problem: Problem) -> float:
    """Return the distance within which the kernels treat a column as linearly dependent.

    It must cover the rounding error of the circuits, which small entries amplify, and stay far
    below the distances between independent columns.
    """
    if problem.ranks.is_additive:
        return 0.0
    design = problem.design
    rank_tolerance = design.rank_tolerances[
        problem.get_columns(problem.ranks.dependent_terms)
    ].max()
    min_distance = np.abs(design.R[:, design.basis].diagonal()).min()
    return float(
        np.clip(1e-4 * min_distance, FACTOR_NOISE / 4, max(100 * FACTOR_NOISE, rank_tolerance))
    )


def _compute_term_bases(problem: Problem) -> np.ndarray:
    """Return an orthonormal basis of each term's span, concatenated in term order."""
    design, term_of_column = problem.design, problem.schema.term_of_column
    if len(term_of_column) == len(problem.costs) and problem.costs.all():
        return design.R
    term_boundaries = np.searchsorted(term_of_column, np.arange(len(problem.costs) + 1))
    bases = [design.R[:, :0]]
    for start, stop, cost in zip(term_boundaries, term_boundaries[1:], problem.costs, strict=False):
        basis = design.R[:, start:stop]
        if stop - start > 1 and design.ridge:
            # The last singular vectors lie in the ridge rows alone, so no fit uses them.
            basis = np.linalg.svd(basis, full_matrices=False)[0]
        elif stop - start > 1:
            basis = design.compute_column_span(np.arange(start, stop)).Q
        bases.append(basis[:, :cost])
    return np.hstack(bases)


def _compute_column_groups(problem: Problem, term_of_column: np.ndarray) -> np.ndarray:
    """Return each column's representative: the first column of its factor or all-or-none group."""
    representatives = np.arange(len(problem.costs))
    for group in problem.constraints.groups:
        is_member = np.isin(representatives, representatives[list(group.terms)])
        representatives[is_member] = representatives[group.terms[0]]
    if problem.costs.max(initial=0) <= 1 and not problem.constraints.groups:
        return term_of_column[:0]
    _, first_columns, inverse = np.unique(
        representatives[term_of_column], return_index=True, return_inverse=True
    )
    return (
        first_columns[inverse] if len(first_columns) < len(term_of_column) else term_of_column[:0]
    )


def build_constraint_table(
    linear_constraints: Sequence[LinearConstraint], term_count: int
) -> ConstraintTable:
    """Return `linear_constraints` in sparse form, each scaled to a largest coefficient of 1.

    The sentinel term `term_count` is in every row.
    """
    row_start, terms, coefs, limits = [0], [], [], []
    entries_by_term: list[list[tuple[int, float]]] = [[] for _ in range(term_count + 1)]
    for row_index, constraint in enumerate(linear_constraints):
        scale = max(map(abs, constraint.coefs), default=0.0) or 1.0
        for term, coef in zip(constraint.terms, constraint.coefs, strict=True):
            terms.append(term)
            coefs.append(coef / scale)
            entries_by_term[term].append((row_index, coef / scale))
        entries_by_term[term_count].append((row_index, 0.0))
        row_start.append(len(terms))
        limits.append(
            (
                (constraint.lower - constraint.tolerance) / scale,
                (constraint.upper + constraint.tolerance) / scale,
            )
        )
    entries = [entry for term_entries in entries_by_term for entry in term_entries]
    return ConstraintTable(
        row_start=np.array(row_start),
        terms=np.array(terms, dtype=np.int64),
        coefs=np.array(coefs, dtype=float),
        limits=np.array(limits, dtype=float).reshape(-1, 2),
        term_start=np.cumsum([0, *map(len, entries_by_term)]),
        row_indices=np.array([row_index for row_index, _ in entries], dtype=np.int64),
        term_coefs=np.array([coef for _, coef in entries], dtype=float),
    )
