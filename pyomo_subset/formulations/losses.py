"""The loss expressions that combine the residual and the penalty, and their unit conversions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyomo.environ as pyo

from pyomo_subset.formulations.components import (
    APPROXIMATION_ERROR,
    FormulationComponents,
    ScaledPoint,
    add_constraints,
    build_sum_of_squares,
    build_weighted_sum,
)
from pyomo_subset.formulations.scaled_problem import ScaledProblem
from pyomo_subset.formulations.size import compute_size_indicators
from pyomo_subset.problem.objective import compute_log_loss, compute_loss, invert_loss

# Solvers would treat the exponential of a larger value as infinite.
_MAX_EXPONENT = 25.0


@dataclass(frozen=True)
class LossTransform:
    """The bijection between a loss and criterion points.

    The loss is `RSS / variance * exp((penalty - base_penalty) / n) - offset` or, if
    `is_logarithmic`, `n log(RSS / (n variance)) + penalty - base_penalty`. With a `known_variance`,
    it is `(RSS + known_variance * (penalty - base_penalty)) / variance - offset`.
    """

    row_count: int
    variance: float
    base_penalty: float
    offset: float = 0.0
    is_logarithmic: bool = False
    known_variance: float | None = None

    def convert_to_criterion(self, loss: float) -> float:
        """Return the criterion at the value `loss`."""
        if self.is_logarithmic:
            return loss + self.row_count * math.log(self.variance) + self.base_penalty
        rss = (loss + self.offset) * self.variance
        return compute_loss(self.row_count, self.known_variance, rss) + self.base_penalty

    def convert_to_loss(self, criterion: float) -> float:
        """Return the loss at the value `criterion`."""
        if self.is_logarithmic:
            return criterion - self.row_count * math.log(self.variance) - self.base_penalty
        rss = float(invert_loss(self.row_count, self.known_variance, criterion - self.base_penalty))
        return rss / self.variance - self.offset

    def subtract(self, constant: float) -> "LossTransform":
        """Return the transform of the loss minus `constant`."""
        if self.is_logarithmic:
            return replace(self, base_penalty=self.base_penalty + constant)
        return replace(self, offset=self.offset + constant)

    def compute_weights(self, penalties: np.ndarray) -> np.ndarray:
        """Return `g = exp(-(penalties - base_penalty) / n)`."""
        exponent = (penalties - self.base_penalty) / self.row_count
        return np.exp(-np.clip(exponent, -_MAX_EXPONENT, _MAX_EXPONENT))


def add_cone(
    components: FormulationComponents, weights: np.ndarray, r0: float, is_standard: bool = False
) -> Any:
    """Write `|e|**2 <= f g` with `g = sum(weights * w)`; return the loss `(r0 + |e|**2)/g - r0`.

    r0 is excluded from the cone and the loss, where a relative gap on it would exceed the penalty.
    """
    block, indicators = components.block, components.size_indicators
    block.f = pyo.Var(bounds=(0, None))
    block.g = pyo.Var(bounds=(0, None))
    block.weight = pyo.Constraint(expr=block.g == build_weighted_sum(weights, indicators.values()))
    variables, squares = [block.f, block.g], build_sum_of_squares(components.residuals)
    if is_standard:
        block.difference, block.radius = pyo.Var(), pyo.Var(bounds=(0, None))
        variables += [block.difference, block.radius]
        axes = [block.difference == block.f - block.g, block.radius == block.f + block.g]
        add_constraints(block, "axes", axes)
        block.cone = pyo.Constraint(expr=4 * squares + block.difference**2 <= block.radius**2)
    elif components.residuals:
        block.cone = pyo.Constraint(expr=squares <= block.f * block.g)
    weight_by_size = dict(zip(indicators, weights.tolist(), strict=True))
    components.register(variables, partial(_compute_cone_values, weight_by_size, len(variables)))
    return block.f + build_weighted_sum(r0 * (1 / weights - 1), indicators.values())


def _compute_cone_values(
    weights: dict[int, float], variable_count: int, point: ScaledPoint
) -> list[float]:
    g = weights.get(point.size, 1.0)
    f = point.residual_norm / g
    return [f, g, f - g, f + g][:variable_count]


def add_disaggregated_loss(
    components: FormulationComponents, weights: np.ndarray, r0: float, max_norms: np.ndarray
) -> Any:
    """Disaggregate q by size, within `max_norms`; return the cone's loss in linear form."""
    block, indicators = components.block, components.size_indicators
    block.q_by_size = pyo.Var(list(indicators), bounds=(0, None))
    compute_norms = partial(_compute_norms_by_size, np.array(list(indicators)))
    size_norms = components.register(block.q_by_size.values(), compute_norms)
    block.disaggregation = pyo.Constraint(expr=pyo.quicksum(size_norms) == components.residual_norm)
    size_entries = zip(size_norms, max_norms.tolist(), indicators.values(), strict=True)
    add_constraints(
        block, "q_by_size_limits", (norm <= max_norm * w for norm, max_norm, w in size_entries)
    )
    penalty = build_weighted_sum(r0 * (1 / weights - 1), indicators.values())
    return build_weighted_sum(1 / weights, size_norms) + penalty


def _compute_norms_by_size(sizes: np.ndarray, point: ScaledPoint) -> np.ndarray:
    return point.residual_norm * compute_size_indicators(sizes, point)


def build_log_loss(components: FormulationComponents, scaled: ScaledProblem) -> Any:
    """Return `n log((r0 + q) / n)`, which only a nonlinear solver supports."""
    return compute_log_loss(scaled.problem.design.n, scaled.r0 + components.residual_norm, pyo.log)


def build_fit_term(scaled: ScaledProblem, residual_norm: Any) -> Any:
    """Return the criterion without its penalty. A solver never sees the RSS in the user's units."""
    offset = scaled.problem.objective.compute_rescaling_offset(scaled.variance)
    return scaled.objective.compute_loss(scaled.r0 + residual_norm, pyo.log) + offset


def add_chords(components: FormulationComponents, scaled: ScaledProblem, knots: np.ndarray) -> Any:
    """Return the piecewise-linear underestimator of `build_log_loss` that is exact at `knots`.

    The logarithm is concave, so this is the incremental model, whose binaries order the segments.
    """
    block, segments = components.block, range(len(knots) - 1)
    knot_values = compute_log_loss(scaled.problem.design.n, scaled.r0 + knots, np.log)
    block.increment = increments = pyo.Var(segments, bounds=(0, 1))
    block.is_complete = is_complete = pyo.Var(segments[:-1], domain=pyo.Binary)
    components.register(
        [*increments.values(), *is_complete.values()], partial(_compute_increments, knots)
    )
    interpolated_norm = float(knots[0]) + build_weighted_sum(np.diff(knots), increments.values())
    block.interpolation = pyo.Constraint(expr=components.residual_norm == interpolated_norm)
    add_constraints(
        block, "complete_segments", (is_complete[i] <= increments[i] for i in is_complete)
    )
    add_constraints(
        block, "segment_order", (increments[i + 1] <= is_complete[i] for i in is_complete)
    )
    return float(knot_values[0]) + build_weighted_sum(np.diff(knot_values), increments.values())


def add_bisected_chords(
    components: FormulationComponents, scaled: ScaledProblem, lower: float, upper: float
) -> Any:
    """Return `build_log_loss` to within `APPROXIMATION_ERROR`, for `lower <= q <= upper`.

    The chords join geometric knots, and each binary b bisects the range of `r0 + q`. Dividing the
    upper half by the ratio c maps it onto the lower half, and takes `log c` from the logarithm.
    With s the relative position in the range, and `u + v` that in the half:
    `(1 + c) s = u + c v + b`, where `u <= 1 - b` and `v <= b`.
    """
    block, n = components.block, scaled.problem.design.n
    log_range = math.log((scaled.r0 + upper) / (scaled.r0 + lower))
    chord_count = max(log_range * math.sqrt(n / (8 * APPROXIMATION_ERROR)), 2.0)
    levels = range(math.ceil(math.log2(chord_count)))
    log_ratios = log_range * 0.5 ** np.arange(1, len(levels) + 1)
    block.is_upper = pyo.Var(levels, domain=pyo.Binary)
    block.lower_position = pyo.Var(levels, bounds=(0, 1))
    block.upper_position = pyo.Var(levels, bounds=(0, 1))
    ratios = np.exp(log_ratios).tolist()
    variables = [
        (block.is_upper[i], block.lower_position[i], block.upper_position[i]) for i in levels
    ]
    components.register(chain(*variables), partial(_compute_bisection, ratios, lower, upper))
    constraints, position, offset, width = [], components.residual_norm, lower, upper - lower
    for ratio, (b, u, v) in zip(ratios, variables, strict=True):
        definition = position == offset + width / (1 + ratio) * (u + ratio * v + b)
        constraints += [definition, u + b <= 1, v <= b]
        position, offset, width = u + v, 0.0, 1.0
    add_constraints(block, "bisection", constraints)
    return (
        compute_log_loss(n, scaled.r0 + lower)
        + build_weighted_sum(n * log_ratios, block.is_upper.values())
        + n * float(log_ratios[-1]) * position
    )


def _compute_bisection(
    ratios: list[float], lower: float, upper: float, point: ScaledPoint
) -> Iterator[float]:
    position = min(max((point.residual_norm - lower) / (upper - lower), 0.0), 1.0)
    for ratio in ratios:
        position *= 1 + ratio
        is_upper = position > 1
        position = (position - 1) / ratio if is_upper else position
        yield from (is_upper, position * (not is_upper), position * is_upper)


def _compute_increments(knots: np.ndarray, point: ScaledPoint) -> np.ndarray:
    increments = np.clip((point.residual_norm - knots[:-1]) / np.diff(knots), 0, 1)
    return np.append(increments, increments[:-1] == 1)
