"""A variable d with `deviance / variance >= r0 + d`: exactly, or above tangents."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pyomo.environ as pyo

from pyomo_subset.formulations.components import (
    FormulationComponents,
    ScaledPoint,
    add_constraints,
    build_sum_of_squares,
    build_weighted_sum,
    pause_garbage_collection,
)
from pyomo_subset.formulations.glm.scaled import ScaledGLM
from pyomo_subset.formulations.least_squares import LOG, OUTER, Formulation
from pyomo_subset.formulations.paper import MAX_CELLS

# Solvers drop smaller matrix entries, and lose their tolerances on larger ones.
_MIN_ENTRY, _MAX_ENTRY = 1e-9, 1e7
# Solvers' tolerances are absolute, and the errors of the rows add up.
_ROW_SCALE = 100.0


def validate_formulation(formulation: Formulation | None) -> None:
    """Raise ValueError unless `formulation` can express a deviance."""
    if formulation is not None and formulation not in (LOG, OUTER):
        raise ValueError(
            f"formulation={formulation.name!r} is a model of least squares. With a family, remove "
            "it, or choose 'log' (the exact deviance) or, in solve, 'outer' (its tangents)."
        )


def declare_deviance(
    components: FormulationComponents, scaled: ScaledGLM, max_excess: float = np.inf
) -> Any:
    """Declare and return d, which is at most `max_excess`."""
    components.block.d = pyo.Var(bounds=(0, max_excess))
    return components.register([components.block.d], partial(_compute_excess, scaled))[0]


def _compute_excess(scaled: ScaledGLM, point: ScaledPoint) -> list[float]:
    values = scaled.evaluate_summands(scaled.compute_arguments(point.slopes))[0]
    return [max(scaled.constant + values.sum() - scaled.r0, 0.0)]


def _declare_arguments(
    components: FormulationComponents, scaled: ScaledGLM, origins: np.ndarray
) -> list[Any]:
    """Declare and return a Var for each entry of `s - origins`."""
    block, constants = components.block, (origins - scaled.base).tolist()
    block.s = pyo.Var(range(len(origins)))
    variables = components.register(block.s.values(), partial(_compute_arguments, scaled, origins))
    equations = (
        build_weighted_sum([*row.tolist(), -1.0], [*components.slopes, variable]) == constant
        for row, variable, constant in zip(scaled.matrix, variables, constants, strict=True)
    )
    add_constraints(block, "arguments", equations)
    return variables


def _compute_arguments(scaled: ScaledGLM, origins: np.ndarray, point: ScaledPoint) -> np.ndarray:
    return scaled.compute_arguments(point.slopes) - origins


def _compute_row_deviances(scaled: ScaledGLM, point: ScaledPoint) -> np.ndarray:
    values = scaled.evaluate_summands(scaled.compute_arguments(point.slopes))[0]
    return values[: len(scaled.design.X)]


def _compute_unpenalized(scaled: ScaledGLM, point: ScaledPoint) -> list[float]:
    return [scaled.constant + _compute_row_deviances(scaled, point).sum()]


def _compute_softplus(scaled: ScaledGLM, point: ScaledPoint) -> np.ndarray:
    return np.logaddexp(0.0, scaled.compute_arguments(point.slopes)[: len(scaled.design.X)])


@pause_garbage_collection()
def add_exact_deviance(components: FormulationComponents, scaled: ScaledGLM) -> Any:
    """Bound d by the deviance and any ridge term; return the deviance alone, in criterion points.

    A binomial row's `t >= log(1 + exp(s))` is written `exp(-t) + exp(s - t) <= 1`, in which
    solvers recognise that it is convex.
    """
    block, (family, y, weights, _) = components.block, scaled.design.observations
    if scaled.matrix.size > MAX_CELLS:
        raise ValueError(
            f"A Block with a family holds its distinct rows, up to {MAX_CELLS:,} cells; these data "
            f"have {scaled.matrix.size:,}. Use best_subset, or exclude columns."
        )
    weights, row_count = weights / scaled.variance, len(y)
    # A count's predictor is measured from its logarithm, so that large counts do not cancel.
    scales = y + (y == 0) if family.name == "poisson" else np.ones(row_count)
    origins = np.pad(np.log(scales), (0, len(scaled.base) - row_count))
    arguments = _declare_arguments(components, scaled, origins)
    predictors, block.t = arguments[:row_count], pyo.Var(range(row_count), bounds=(0, None))
    if family.name == "poisson":
        terms = components.register(block.t.values(), partial(_compute_row_deviances, scaled))
        factors, is_positive = (2 * weights * scales).tolist(), (y > 0).tolist()
        rows = zip(factors, is_positive, predictors, terms, strict=True)
        constraints = (
            _ROW_SCALE * (c * (pyo.exp(s) - s - 1 if has_events else pyo.exp(s)) - t) <= 0
            for c, has_events, s, t in rows
        )
        deviance = pyo.quicksum(terms)
    else:
        terms = components.register(block.t.values(), partial(_compute_softplus, scaled))
        constraints = (
            _ROW_SCALE * (pyo.exp(-t) + pyo.exp(s - t)) <= _ROW_SCALE
            for s, t in zip(predictors, terms, strict=True)
        )
        saturated = weights @ (family.compute_deviances(y, np.zeros(row_count)) - 2 * np.log(2))
        coefs = np.concatenate([2 * weights, -2 * weights * y, [saturated]])
        deviance = build_weighted_sum(coefs, [*terms, *predictors, 1.0])
    add_constraints(block, "likelihood", constraints)
    deviance += scaled.constant
    if scaled.design.ridge:
        block.unpenalized = pyo.Var(bounds=(0, None))
        components.register([block.unpenalized], partial(_compute_unpenalized, scaled))
        block.unpenalized_definition = pyo.Constraint(expr=deviance == block.unpenalized)
        deviance = block.unpenalized
    ridge_term = build_sum_of_squares(arguments[row_count:])
    block.deviance = pyo.Constraint(expr=deviance + ridge_term - block.d <= scaled.r0)
    return deviance


def add_gradient_cuts(
    components: FormulationComponents, scaled: ScaledGLM, points: Iterable[np.ndarray]
) -> None:
    """Bound d by its tangent plane at each of the scaled slopes `points`.

    The plane at a subset's best fit makes that subset's value exact.
    """
    cuts, variables = [], [*components.slopes, components.block.d]
    for slopes in {point.tobytes(): point for point in points}.values():
        with np.errstate(over="ignore", invalid="ignore"):
            values, derivatives, _ = scaled.evaluate_summands(scaled.compute_arguments(slopes))
            gradient = derivatives @ scaled.matrix
        if np.abs(np.append(gradient, slopes)).max(initial=0.0) < _MAX_ENTRY:
            gradient[np.abs(gradient) < _MIN_ENTRY] = 0.0
            limit = gradient @ slopes - (scaled.constant + values.sum() - scaled.r0)
            cuts.append(build_weighted_sum([*gradient, -1.0], variables) <= float(limit))
    add_constraints(components.block, "gradient_cuts", cuts)
