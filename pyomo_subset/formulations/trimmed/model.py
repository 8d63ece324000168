"""Least trimmed squares as a MIQP.

Minimise `sum(e_i^2)` subject to `e_i + w_i = b_i - A_i a`, where the shift `w_i` is 0 on a kept
row. On a trimmed row it absorbs the residual, which then adds 0 to the objective.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import pyomo.environ as pyo

from pyomo_subset.formulations.components import (
    FormulationComponents,
    ScaledPoint,
    add_constraints,
    build_weighted_sum,
)
from pyomo_subset.formulations.links import add_link
from pyomo_subset.formulations.trimmed.big_m import compute_trimmed_bounds
from pyomo_subset.problem.design import Design
from pyomo_subset.problem.trimmed import TrimmedProblem
from pyomo_subset.results.solution import RegressionSolution


@dataclass(frozen=True, eq=False)
class ScaledRows:
    """The rows in the scaled units of the solver's model: a residual is `sigma * (b - A a)`.

    A good fit's kept rows have unit residual variance, so absolute tolerances are criterion
    points. Outliers do not affect these units.

    Attributes:
        columns: The encoded columns that may be selected. `A` has these, then the constant.
        coef_units: For each column of `A`, its coefficient in the user's units at `a = 1`.
        x_mean, y_mean: The means subtracted from those columns and from the response.
    """

    A: np.ndarray
    b: np.ndarray
    sigma: float
    columns: np.ndarray
    coef_units: np.ndarray
    x_mean: np.ndarray
    y_mean: float

    def __deepcopy__(self, memo: dict[int, object]) -> "ScaledRows":
        return self

    def create_point(self, solution: RegressionSolution) -> ScaledPoint:
        """Return `solution` in these units, with the residuals of all rows."""
        coef = solution.fit.coef[self.columns]
        intercept_shift = solution.fit.intercept + self.x_mean @ coef - self.y_mean
        slopes = np.append(coef, intercept_shift)[: len(self.coef_units)] / self.coef_units
        return ScaledPoint(solution.assignment, solution.size, slopes, self.b - self.A @ slopes)

    def compute_bounds(self, keep: int, max_rss: float) -> np.ndarray | None:
        """Return proven bounds on the residuals, then on `a`, for fits with RSS <= `max_rss`."""
        scaled_max_rss = max_rss / self.sigma**2 * (1 + 1e-6) + 1e-9
        return (
            compute_trimmed_bounds(self.A, self.b, keep, scaled_max_rss)
            if scaled_max_rss < math.inf
            else None
        )


def scale_rows(problem: TrimmedProblem, design: Design, rss: float) -> ScaledRows:
    """Scale the rows by the Design of a good fit's kept rows, and by its RSS."""
    dataset = problem.dataset
    columns = problem.get_columns(problem.candidate_mask & (problem.costs > 0))
    weights = np.ones(problem.n) if dataset.weights is None else dataset.weights
    rms_weight = math.sqrt(design.total_weight / design.n)
    centered = dataset.X[:, columns] - design.x_mean[columns]
    column_scales = design.x_scale[columns] / math.sqrt(design.total_weight)
    # A column may be constant on the kept rows, as a trimmed level's dummy is.
    column_scales = np.where(
        design.R[:, columns].any(axis=0), column_scales, np.abs(centered).max(axis=0)
    )
    column_scales[column_scales == 0] = 1.0
    A = np.column_stack([centered / column_scales, np.ones((problem.n, int(dataset.intercept)))])
    A[np.abs(A) < 1e-13] = 0.0
    sigma = math.sqrt((1e-4 * design.y_scale**2 if design.is_exact_fit(rss) else rss) / design.n)
    sqrt_weights = np.sqrt(weights)
    return ScaledRows(
        A * (sqrt_weights / rms_weight)[:, None],
        (dataset.y - design.y_mean) * sqrt_weights / sigma,
        sigma,
        columns,
        sigma / rms_weight / np.append(column_scales, np.ones(int(dataset.intercept))),
        design.x_mean[columns],
        design.y_mean,
    )


def add_trimmed_residuals(
    components: FormulationComponents,
    scaled: ScaledRows,
    kept: Sequence[Any],
    terms: np.ndarray,
    bounds: np.ndarray | None,
) -> None:
    """Write the residuals and both links; `terms` has the term of each of `scaled.columns`."""
    block, (row_count, column_count) = components.block, scaled.A.shape
    block.a, block.e, block.w = (
        pyo.Var(range(column_count)),
        pyo.Var(range(row_count)),
        pyo.Var(range(row_count)),
    )
    components.slopes = slopes = components.register(block.a.values(), attrgetter("slopes"))
    components.residuals = components.register(block.e.values(), _compute_kept_residuals)
    shifts = components.register(block.w.values(), _compute_shifts)
    equations = (
        build_weighted_sum([1.0, 1.0, *row], [e, w, *slopes]) == b
        for row, e, w, b in zip(
            scaled.A.tolist(), components.residuals, shifts, scaled.b.tolist(), strict=True
        )
    )
    add_constraints(block, "residuals", equations)
    add_trimmed_links(components, kept, terms, bounds)


def add_trimmed_links(
    components: FormulationComponents,
    kept: Sequence[Any],
    terms: np.ndarray,
    bounds: np.ndarray | None,
) -> None:
    """Write both links: as big-M constraints with `bounds`, and as SOS1 with None."""
    block, slopes, row_count = components.block, components.slopes, len(kept)
    shifts = list(block.w.values())
    block.by_row, block.by_column = pyo.Block(), pyo.Block()
    binaries, row_indices = (
        [*components.selected, *kept],
        len(components.selected) + np.arange(row_count),
    )
    row_bounds, column_bounds = (
        (None, None) if bounds is None else np.split(bounds, [row_count], axis=1)
    )
    add_link(components, block.by_row, shifts, binaries, row_indices, row_bounds, is_negated=True)
    add_link(components, block.by_column, slopes[: len(terms)], binaries, terms, column_bounds)


def _compute_kept_residuals(point: ScaledPoint) -> np.ndarray:
    return np.where(point.assignment[-len(point.residuals) :], point.residuals, 0.0)


def _compute_shifts(point: ScaledPoint) -> np.ndarray:
    return point.residuals - _compute_kept_residuals(point)
