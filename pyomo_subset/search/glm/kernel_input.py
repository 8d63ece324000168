"""Conversion of a Problem on a GLMDesign to the arrays that the kernels read."""

from dataclasses import dataclass

import numpy as np

from pyomo_subset.problem.glm.design import GLMDesign
from pyomo_subset.problem.problem import Problem
from pyomo_subset.runtime.simd import allocate_padded
from pyomo_subset.search.common.trail import ConstraintTable
from pyomo_subset.search.glm.workspace import MIN_SINGULAR_VALUE, ROW_BLOCK, GLMData
from pyomo_subset.search.gram.kernel_input import build_kernel_input
from pyomo_subset.search.gram.workspace import DROPPABLE

_MAX_FITTED_COLUMNS = 400


@dataclass(frozen=True, eq=False)
class GLMInput:
    """The rows, the linear constraints, and each term's status at the root node.

    Attributes:
        term_bases: Maps the slopes of the terms' orthonormal columns to those of `GLMDesign.X`.
    """

    data: GLMData
    constraint_table: ConstraintTable
    root_status: np.ndarray
    term_bases: list[np.ndarray]


def get_glm_design(problem: Problem) -> GLMDesign:
    """Return the design of a Problem that has a family."""
    assert isinstance(problem.design, GLMDesign)
    return problem.design


def build_glm_input(problem: Problem) -> GLMInput:
    """Return the arrays of `problem`, with the least-squares reductions for dependent columns."""
    design, costs = get_glm_design(problem), problem.costs
    prices = np.bincount(problem.schema.term_of_column, design.column_prices, len(costs))
    compressed = build_kernel_input(problem, allows_exchanges=not prices.any())
    intercept, rank = int(design.intercept), design.rank
    first_columns = intercept + np.append(0, np.cumsum(costs))
    vectors = allocate_padded(first_columns[-1], rank + intercept)
    vectors[intercept:, :rank] = compressed.data.vectors[:-1, :rank]
    vectors[:intercept, rank] = 1.0
    term_bases = _express_term_bases(problem, vectors[intercept:, :rank])
    observation_count = _pad_length(len(design.X))
    row_count = observation_count + _pad_length(design.X.shape[1] * (design.ridge > 0))
    observations = _tabulate_observations(design, observation_count)
    _, y, weights, _ = design.observations
    data = GLMData(
        columns=_build_columns(problem, term_bases, first_columns, observation_count, row_count),
        vectors=vectors,
        observations=observations,
        first_columns=first_columns,
        term_of_column=np.append(np.full(intercept, -1), compressed.data.term_of_column),
        term_costs=costs,
        is_droppable=compressed.data.term_reductions >= DROPPABLE,
        term_prices=prices.astype(float),  # `bincount` returns integers if there are no terms.
        observation_count=observation_count,
        row_count=row_count,
        rank=rank + intercept,
        max_fitted_columns=_MAX_FITTED_COLUMNS
        if design.ridge or rank < design.n - 1
        else min(_MAX_FITTED_COLUMNS, design.n - 2),
        is_binomial=design.observations.family.name == "binomial",
        is_orthogonalized=not (problem.ranks.is_additive and _is_well_conditioned(vectors)),
        span_tolerance=compressed.data.span_tolerance,
        total_weight=design.total_weight,
        null_intercept=design.null_fit.intercept * design.total_weight**0.5,
        min_deviance=design.min_deviance,
        deviance_unit=design.y_scale**2,
        resolution=min(problem.variance or 1.0, 10 * design.y_scale**2 / design.n),
        rounding_error=4e-14 * float(weights @ (1 + y * (1 + np.log1p(y)))),
    )
    return GLMInput(data, compressed.constraint_table, compressed.root_status, term_bases)


def _pad_length(length: int) -> int:
    return -(-length // ROW_BLOCK) * ROW_BLOCK


def _is_well_conditioned(vectors: np.ndarray) -> bool:
    if len(vectors) > _MAX_FITTED_COLUMNS:
        return False
    return bool(np.linalg.eigvalsh(vectors @ vectors.T).min(initial=1.0) > MIN_SINGULAR_VALUE**2)


def _express_term_bases(problem: Problem, vectors: np.ndarray) -> list[np.ndarray]:
    """Return for each term the matrix that combines its encoded columns into its `vectors`."""
    R, costs = problem.design.R, problem.costs
    boundaries = np.searchsorted(problem.schema.term_of_column, np.arange(len(costs) + 1))
    bases = []
    for start, stop, cost, end in zip(
        boundaries, boundaries[1:], costs, np.cumsum(costs), strict=False
    ):
        if stop - start == 1:
            bases.append(np.ones((1, cost)))
            continue
        basis, columns = np.zeros((stop - start, cost)), np.arange(start, stop)
        columns = problem.design.find_independent_columns(columns)
        basis[columns - start] = np.linalg.lstsq(
            R[:, columns], vectors[end - cost : end].T, rcond=1e-300
        )[0]
        bases.append(basis)
    return bases


def _build_columns(
    problem: Problem,
    term_bases: list[np.ndarray],
    first_columns: np.ndarray,
    observation_count: int,
    row_count: int,
) -> np.ndarray:
    design, start = get_glm_design(problem), 0
    columns = allocate_padded(first_columns[-1], row_count)
    columns[: first_columns[0], : len(design.X)] = design.total_weight**-0.5
    for basis, first_column in zip(term_bases, first_columns, strict=False):
        stop, block = start + len(basis), columns[first_column : first_column + basis.shape[1]]
        is_copied = basis.shape == (1, 1)
        values = design.X[:, start:stop].T
        block[:, : len(design.X)] = values if is_copied else basis.T @ values
        if design.ridge:
            ridge_rows = slice(observation_count + start, observation_count + stop)
            block[:, ridge_rows] = design.ridge_weight**0.5 * basis.T
        start = stop
    return columns


def _tabulate_observations(design: GLMDesign, observation_count: int) -> np.ndarray:
    """Return the rows RESPONSE to SATURATED."""
    family, y, weights, offset = design.observations
    origin_loss = np.log(2) if family.name == "binomial" else 1.0
    saturated = family.compute_deviances(y, np.zeros(len(y))) / 2 - origin_loss
    table = allocate_padded(4, observation_count)
    table[:, : len(y)] = y, weights, offset, saturated
    return table
