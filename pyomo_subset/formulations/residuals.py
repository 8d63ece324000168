"""The residual `e = r - R a`, and the constraints that relate a variable q to `|e|**2`."""

import math
from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import pyomo.environ as pyo

from pyomo_subset.formulations.big_m import CoefficientBounds, compute_functional_bounds
from pyomo_subset.formulations.components import (
    APPROXIMATION_ERROR,
    FormulationComponents,
    RidgeRow,
    ScaledPoint,
    add_constraints,
    build_sum_of_squares,
    build_weighted_sum,
)
from pyomo_subset.formulations.links import add_link
from pyomo_subset.formulations.scaled_problem import INTERCEPT, ScaledProblem
from pyomo_subset.problem.design import Design

# Tangent points, as fractions of the largest residual. With the normal equations, tangents only
# tighten the relaxation; without them they are the approximation, and a finer grid saves rounds.
COARSE_GRID = 0.7 * 0.55 ** np.arange(5)
FINE_GRID = 0.85 * 0.75 ** np.arange(13)
_MIN_TANGENT_POINT = 1e-7


def add_linked_residuals(
    components: FormulationComponents,
    scaled: ScaledProblem,
    bounds: CoefficientBounds | None,
    max_norm: float = np.inf,
) -> None:
    """Declare `a` and `e`, with `|e|**2` within `max_norm`, and link `a` to the free binaries.

    The link is big-M with `bounds`, and SOS1 with None.
    """
    block, selected, terms = components.block, components.selected, scaled.terms
    block.a = pyo.Var(range(scaled.R.shape[1]))
    block.e = pyo.Var(range(len(scaled.r)), bounds=(-np.sqrt(max_norm), np.sqrt(max_norm)))
    components.slopes = slopes = components.register(block.a.values(), attrgetter("slopes"))
    components.residuals = components.register(block.e.values(), attrgetter("residuals"))
    rows = zip(scaled.R, components.residuals, scaled.r.tolist(), strict=True)
    equations = (_build_sparse_sum(row, slopes) + e == r for row, e, r in rows)
    add_constraints(block, "residual", equations)
    linked_indices = [
        j for j, t in enumerate(terms) if t != INTERCEPT and not isinstance(selected[t], int)
    ]
    link_bounds = (
        None if bounds is None else (bounds.lower[linked_indices], bounds.upper[linked_indices])
    )
    add_link(
        components,
        block,
        [slopes[j] for j in linked_indices],
        selected,
        terms[linked_indices],
        link_bounds,
    )


def _build_sparse_sum(weights: np.ndarray, variables: list[Any]) -> Any:
    indices = np.flatnonzero(weights)
    return build_weighted_sum(weights[indices].tolist(), [variables[i] for i in indices.tolist()])


def find_ridge_rows(
    components: FormulationComponents, scaled: ScaledProblem
) -> dict[int, RidgeRow]:
    """Return by residual index the ridge rows of the terms whose binaries are free."""
    rows = {}
    for column, row in enumerate(scaled.ridge_rows):
        binary, weight = components.selected[scaled.terms[column]], float(scaled.R[row, column])
        if weight and not isinstance(binary, int):
            rows[row] = RidgeRow(column, weight, float(scaled.r[row]), binary)
    return rows


def build_squared_norm(components: FormulationComponents) -> Any:
    """Return `|e|**2`, with the perspective of each of `components.perspective_rows`.

    Such a row has `e = t - w a`, so `e**2 = (w a)**2 + 2 t e - t**2`. A variable s with
    `(w a)**2 <= s z` replaces the square: the same at a binary z, and larger at a fractional one.
    """
    block, rows, residuals = components.block, components.perspective_rows, components.residuals
    if not rows:
        return build_sum_of_squares(residuals)
    if block.component("s") is None:
        block.s = pyo.Var(list(rows), bounds=(0, None))
        targets = {index: row.target for index, row in rows.items()}
        components.register(block.s.values(), partial(_compute_ridge_squares, targets))
        cones = (
            row.weight**2 * components.slopes[row.column] ** 2 <= block.s[index] * row.binary
            for index, row in rows.items()
        )
        add_constraints(block, "perspective", cones)
    return (
        build_sum_of_squares(e for index, e in enumerate(residuals) if index not in rows)
        + pyo.quicksum(block.s.values())
        + build_weighted_sum(
            (2 * row.target for row in rows.values()), (residuals[i] for i in rows)
        )
        - sum(row.target**2 for row in rows.values())
    )


def _compute_ridge_squares(targets: dict[int, float], point: ScaledPoint) -> list[float]:
    return [(target - point.residuals[index]) ** 2 for index, target in targets.items()]


def build_unpenalized_rss(design: Design, coef: list[Any], intercept: Any) -> Any:
    """Return the RSS without the ridge term, as a sum of squares in `coef` and `intercept`."""
    factor = design.data_factor * np.append(design.x_scale, -design.y_scale)
    residuals = [build_weighted_sum(row, [*coef, 1.0]) for row in factor[factor.any(axis=1)]]
    if design.intercept:
        weights = np.append(design.x_mean, [1.0, -design.y_mean]) * np.sqrt(design.total_weight)
        residuals.append(build_weighted_sum(weights, [*coef, intercept, 1.0]))
    return pyo.quicksum(residual**2 for residual in residuals)


def _declare_residual_norm(components: FormulationComponents, max_norm: float) -> None:
    components.residual_norm = components.block.q = pyo.Var(bounds=(0, max_norm))
    components.register([components.residual_norm], _compute_residual_norm)


def _compute_residual_norm(point: ScaledPoint) -> list[float]:
    return [point.residual_norm]


def _compute_squares(point: ScaledPoint) -> np.ndarray:
    return point.residuals**2


def add_epigraph(components: FormulationComponents, max_norm: float = np.inf) -> None:
    """Declare `q >= |e|**2`, a convex quadratic constraint."""
    _declare_residual_norm(components, max_norm)
    if components.residuals:
        squares = build_squared_norm(components)
        components.block.epigraph = pyo.Constraint(expr=squares <= components.residual_norm)


def add_tangents(
    components: FormulationComponents,
    max_norm: float,
    grid: np.ndarray,
    visited_residuals: Iterable[np.ndarray] = (),
) -> None:
    """Declare `q >= sum(u)`, with each `u[i]` above tangents of `e[i]**2`.

    The tangents touch on `grid` and at `visited_residuals`, where q is therefore exact. Those of a
    perspective row are perspective cuts: they rise to `e[i]**2` where its binary is 0.
    """
    block, residuals = components.block, components.residuals
    _declare_residual_norm(components, max_norm)
    block.u = pyo.Var(range(len(residuals)), bounds=(0, max_norm))
    squares = components.register(block.u.values(), _compute_squares)
    block.total = pyo.Constraint(expr=pyo.quicksum(squares) <= components.residual_norm)
    grid = np.sqrt(max_norm) * np.concatenate([grid, -grid])
    points = np.vstack([np.outer(grid, np.ones(len(residuals))), *visited_residuals])

    def build_tangent(index: int, x: float) -> Any:
        variables = [residuals[index], squares[index]]
        if (row := components.perspective_rows.get(index)) is None:
            return build_weighted_sum((2 * x, -1.0), variables) <= x * x
        lift = (row.target - x) ** 2
        return build_weighted_sum((2 * x, -1.0, -lift), [*variables, row.binary]) <= x * x - lift

    tangents = (
        build_tangent(i, x)
        for i in range(len(residuals))
        for x in np.unique(points[:, i].round(9)).tolist()
        if abs(x) > _MIN_TANGENT_POINT
    )
    add_constraints(block, "tangents", tangents)


def add_polyhedral_epigraph(components: FormulationComponents, max_norm: float) -> None:
    """Declare `q >= |e|**2` to within `APPROXIMATION_ERROR`, with linear constraints alone.

    For `0 <= d <= 2h`, `d**2 = 2 h d - h**2 + |d - h|**2` and `|d - h| <= h`. Each level applies
    this identity to the last term with h halved, which divides the error by four. The sum is
    nondecreasing in each d, so inequalities suffice for the absolute values.
    """
    block, residuals = components.block, components.residuals
    _declare_residual_norm(components, max_norm)
    error_ratio = max(max_norm * len(residuals) / APPROXIMATION_ERROR, 4.0)
    centers = math.sqrt(max_norm) * 0.5 ** np.arange(1, math.ceil(math.log(error_ratio, 4)) + 1)
    block.distance = pyo.Var(range(len(residuals)), range(len(centers)), bounds=(0, None))
    distances = components.register(block.distance.values(), partial(_compute_distances, centers))
    constraints = []
    for i, offset in enumerate(residuals):
        for level, center in enumerate(centers.tolist()):
            distance = block.distance[i, level]
            constraints += [distance >= offset, distance >= -offset]
            offset = distance - center
    add_constraints(block, "absolute_values", constraints)
    total = build_weighted_sum(np.tile(2 * centers, len(residuals)), distances)
    constant = len(residuals) * float(centers @ centers)
    block.total = pyo.Constraint(expr=total - constant <= components.residual_norm)


def _compute_distances(centers: np.ndarray, point: ScaledPoint) -> np.ndarray:
    levels = [np.abs(point.residuals)]
    for center in centers[:-1]:
        levels.append(np.abs(levels[-1] - center))
    return np.column_stack(levels).ravel()


def add_normal_equations(
    components: FormulationComponents, scaled: ScaledProblem, max_norm: float, max_gradient: float
) -> None:
    """Make `a` least squares linearly: `R_j'e = 0` where j is selected, and so `q = r'e`."""
    residuals = components.residuals
    if not residuals:
        components.residual_norm.setub(0)
        return
    fitted_bounds = compute_functional_bounds(scaled, scaled.R.T, max_norm, least_squares=True)
    radius = min(np.sqrt(max_norm), max_gradient)
    lower = np.maximum(scaled.r @ scaled.R - fitted_bounds.upper, -radius).tolist()
    upper = np.minimum(scaled.r @ scaled.R - fitted_bounds.lower, radius).tolist()
    constraints = []
    for j, term in enumerate(scaled.terms):
        if scaled.R[:, j].any():
            gradient = _build_sparse_sum(scaled.R[:, j], residuals)
            unselected = 0 if term == INTERCEPT else 1 - components.selected[term]
            constraints += [gradient >= lower[j] * unselected, gradient <= upper[j] * unselected]
    add_constraints(components.block, "normal", constraints)
    projection = build_weighted_sum(scaled.r, residuals)
    components.block.projection = pyo.Constraint(expr=projection == components.residual_norm)
