"""Each row's deviance, working weight and divergence, in loops that the compiler vectorises."""

from math import factorial, inf, log
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.search.glm.workspace import (
    DEVIANCE,
    DOWN_MASS,
    DOWN_SLOPE,
    OFFSET,
    PREDICTOR,
    PRIOR_WEIGHT,
    RESIDUAL,
    RESPONSE,
    SATURATED,
    STEP_DIRECTION,
    TAIL,
    UP_MASS,
    UP_SLOPE,
    WEIGHT,
    GLMData,
)

_LOG_2 = log(2)
_EXP_SERIES = np.array([1 / factorial(degree) for degree in range(12, -1, -1)])
_ATANH_SERIES = np.array([2 / degree for degree in range(29, 0, -2)])
_MAX_EXPONENT = 200.0
_MIN_DAMPING = 0.02


def _compute_power_of_two(_: Any, exponent: Any) -> Any:
    """Return `2**exponent`, for an integer in the range of float64 exponents."""

    def generate_code(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        integer = ir.IntType(64)
        bits = builder.bitcast(builder.fadd(arguments[0], ir.DoubleType()(2.0**52 + 1023)), integer)
        return builder.bitcast(builder.shl(bits, integer(52)), ir.DoubleType())

    return types.float64(types.float64), generate_code


_power_of_two: Any = intrinsic(_compute_power_of_two)


@inlined
def _compute_exp(x: float) -> float:
    """Return exp(x) by its series; the library's function would prevent vectorisation."""
    x = min(max(x, -_MAX_EXPONENT), _MAX_EXPONENT)
    exponent = np.floor(x * (1 / _LOG_2) + 0.5)
    remainder, total = x - exponent * _LOG_2, 0.0
    for index in range(len(_EXP_SERIES)):
        total = total * remainder + _EXP_SERIES[index]
    return total * _power_of_two(exponent)


@inlined
def _compute_log1p(x: float) -> float:
    """Return `log(1 + x) = 2 atanh(x / (2 + x))`, for x from 0 to 1."""
    ratio, total = x / (2 + x), 0.0
    for index in range(len(_ATANH_SERIES)):
        total = total * (ratio * ratio) + _ATANH_SERIES[index]
    return total * ratio


@subkernel
def compute_deviance(data: GLMData, rows: ndarray) -> float:
    """Return the deviance at PREDICTOR, and write each row's DEVIANCE and TAIL.

    TAIL is a Poisson mean, or the odds of the less likely class.
    """
    table, total = data.observations, 0.0
    y, weights, offset, saturated = (
        table[RESPONSE],
        table[PRIOR_WEIGHT],
        table[OFFSET],
        table[SATURATED],
    )
    predictor, tails, deviances = rows[PREDICTOR], rows[TAIL], rows[DEVIANCE]
    for i in range(data.observation_count):
        eta = predictor[i] + offset[i]
        tails[i] = _compute_exp(-abs(eta) if data.is_binomial else eta)
    if data.is_binomial:
        for i in range(data.observation_count):
            eta = predictor[i] + offset[i]
            deviances[i] = _compute_log1p(tails[i]) + ((1.0 if eta > 0 else 0.0) - y[i]) * eta
    else:
        for i in range(data.observation_count):
            deviances[i] = tails[i] - y[i] * min(predictor[i] + offset[i], _MAX_EXPONENT)
    for i in range(data.observation_count):
        deviances[i] = 2 * weights[i] * (deviances[i] + saturated[i])
        total += deviances[i]
    for i in range(data.observation_count, data.row_count):
        total += predictor[i] ** 2
    return total


@subkernel
def compute_weights(
    data: GLMData, rows: ndarray, max_omitted: float, damping_variance: float
) -> tuple[float, float, float]:
    """Write each row's RESIDUAL, WEIGHT, masses and slopes, after `compute_deviance`.

    A row on the boundary with a deviance below `max_omitted` is omitted, which can only lower a
    bound; a separated row has no dual point otherwise. The weight of a row with variance v is
    damped by `v / (v + damping_variance)`, which keeps dual steps within the range of its mean.

    Returns:
        The omitted deviance, the sum of the weights, and their mean damping.
    """
    y, prior_weights = data.observations[RESPONSE], data.observations[PRIOR_WEIGHT]
    means, complements = rows[UP_MASS], rows[DOWN_MASS]
    up_slopes, down_slopes, weights = rows[UP_SLOPE], rows[DOWN_SLOPE], rows[WEIGHT]
    offset, predictor, tails = data.observations[OFFSET], rows[PREDICTOR], rows[TAIL]
    residuals, deviances, count = rows[RESIDUAL], rows[DEVIANCE], data.observation_count
    upper_limit, omitted, weight_sum, damped_sum = 1.0 if data.is_binomial else inf, 0.0, 0.0, 0.0
    for i in range(count):
        likely = 1 / (1 + tails[i]) if data.is_binomial else 1.0
        is_flipped = data.is_binomial & (predictor[i] + offset[i] > 0)
        means[i] = likely if is_flipped else tails[i] * likely
        complements[i] = tails[i] * likely if is_flipped else likely
    for i in range(count):
        is_omitted = (deviances[i] < max_omitted) & ((y[i] == 0) | (y[i] == upper_limit))
        omitted += deviances[i] if is_omitted else 0.0
        weights[i] = 0.0 if is_omitted else prior_weights[i]
    for i in range(count):
        variance = means[i] * complements[i]
        damping = max(variance / (variance + damping_variance), _MIN_DAMPING)
        up_slopes[i] = damping * complements[i] if weights[i] > 0 else 0.0
        weight_sum += weights[i] * variance * damping
        damped_sum += weights[i] * variance * damping**2
    for i in range(count):
        down_slopes[i] = -up_slopes[i] * means[i] / complements[i] if data.is_binomial else 0.0
    for i in range(count):
        residuals[i] = weights[i] * (y[i] - means[i])
        means[i], complements[i] = weights[i] * means[i], weights[i] * complements[i]
        weights[i] = means[i] * up_slopes[i]
    for i in range(count, data.row_count):
        residuals[i], weights[i] = -predictor[i], 1.0
    return omitted, weight_sum, damped_sum / weight_sum if weight_sum > 0 else 1.0


@inlined
def bound_divergence_ratio(v: float) -> float:
    """Return an upper bound on `2 ((1 + v) log(1 + v) - v) / v^2`, which falls from 2 at v = -1."""
    low, high = min(v, 0.0), min(max(v, 0.0), 3.0)
    growth = low * (-1 / 3 + low * (1 / 6 + low * (-0.1 + 0.4 * low)))
    return 1 + growth + high * (0.029 * high - 0.23)


@subkernel
def bound_divergence(data: GLMData, rows: ndarray, direction: ndarray, scale: float) -> float:
    """Bound twice the Kullback-Leibler divergence of a dual point from the fitted means.

    The point's step is `STEP_DIRECTION + scale * direction`. The bound is infinite if one of its
    means is out of range.
    """
    base, total, violation = rows[STEP_DIRECTION], 0.0, 0.0
    for side in range(1 + data.is_binomial):
        masses, slopes = rows[UP_MASS + side], rows[UP_SLOPE + side]
        for i in range(data.observation_count):
            v = slopes[i] * (base[i] + scale * direction[i])
            total += masses[i] * v * v * bound_divergence_ratio(v)
            violation += 0.0 if v >= -1 else 1.0
    for i in range(data.observation_count, data.row_count):
        total += (base[i] + scale * direction[i]) ** 2
    return inf if violation else total
