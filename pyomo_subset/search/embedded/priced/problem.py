"""A node's Lagrangian at fixed multipliers, as least squares with a price on each binary."""

import math
from typing import NamedTuple

import numpy as np

from pyomo_subset.problem.objective import compute_log_loss
from pyomo_subset.runtime.precision import EPSILON
from pyomo_subset.search.embedded.relaxation.cuts import PerspectiveCut
from pyomo_subset.search.embedded.relaxation.relaxation import PartialLagrangian, Relaxation

# Rounding error may take this share of the mean price, and smaller prices are raised to it.
_MAX_ERROR_SHARE = _MIN_PRICE_SHARE = 1e-3
_MIN_RELATIVE_INCREASE = 1e-3
# Regressions times cubed binaries: the stack of the search then takes at most 128 MB.
_MAX_STACK_ENTRIES = 1 << 24


class PricedProblem(NamedTuple):
    """Dropping the binaries Z costs `constant + sum(a_Z' inv(H_ZZ) a_Z)`, plus the others' prices.

    That bounds the node's objective. The sum is over regressions, which index the first axis of
    `covariances` H, `coef` a and `multipliers`; the other axes follow `binaries`.
    """

    binaries: np.ndarray
    constant: float
    prices: np.ndarray
    covariances: np.ndarray
    coef: np.ndarray
    multipliers: np.ndarray


def build_priced_problem(relaxation: Relaxation) -> PricedProblem | None:
    """Return the Lagrangian of `relaxation`, or None unless it has this form and is accurate."""
    cut = max(relaxation.cuts, key=lambda cut: len(cut.binaries))
    shape = len(cut.regressions), len(cut.binaries)
    is_free = np.less(*relaxation.bounds[:, relaxation.model.binaries])
    has_factor = np.bincount(cut.members * shape[1] + cut.owners, minlength=1).max() > 1
    if has_factor or shape[1] < is_free.sum() or shape[0] * shape[1] ** 3 > _MAX_STACK_ENTRIES:
        return None
    lagrangian = relaxation.compute_partial_lagrangian(cut)
    if (mean_price := np.maximum(lagrangian.prices, 0.0).mean()) == 0:
        return None
    prices = np.maximum(lagrangian.prices, _MIN_PRICE_SHARE * mean_price)
    constant, error = lagrangian.constant + float((lagrangian.prices - prices).sum()), 0.0
    covariances = np.tile(np.eye(shape[1]), (shape[0], 1, 1))
    coef, multipliers = np.zeros(shape), np.zeros(shape)
    multipliers[cut.members, cut.owners] = cut.multipliers
    for member, owners in enumerate(cut.owners[cut.members == i] for i in range(shape[0])):
        min_cost, covariance, coef[member, owners] = _convert_regression(
            cut, member, lagrangian, relaxation.point
        )
        covariances[member][np.ix_(owners, owners)] = covariance
        constant += min_cost
        error += _estimate_error(covariances[member], coef[member], prices.sum())
    if not (error <= _MAX_ERROR_SHARE * mean_price and math.isfinite(constant)):
        return None
    return PricedProblem(cut.binaries, constant - error, prices, covariances, coef, multipliers)


def _convert_regression(
    cut: PerspectiveCut, member: int, lagrangian: PartialLagrangian, point: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the minimum, H and a of `log_weight * n log(RSS / n) + rss_weight * RSS + g'u`.

    A drop cost D becomes `D / (1 + c D)` when `c a a'` is added to H, so a rational bound on the
    logarithm keeps the form of least squares. With a logarithm, the gradient g must be 0.
    """
    regression, factorization = cut.regressions[member], cut.factorizations[member]
    is_member, span, n = cut.members == member, cut.spans[member], regression.problem.design.n
    rows, coef = cut.rows[is_member, span], cut.coef[is_member]
    min_rss, covariance = factorization.rss - factorization.rss_error, rows @ rows.T
    log_weight, rss_weight = lagrangian.loss_weights[member]
    if log_weight == 0:
        center = lagrangian.gradient[span] / (-2 * rss_weight)
        min_cost = rss_weight * (min_rss - center @ center)
        return min_cost, covariance, math.sqrt(rss_weight) * (coef + rows @ center)
    increase = max(point[regression.rss] / min_rss - 1, _MIN_RELATIVE_INCREASE)
    slope, curvature = fit_rational_bound(n * log_weight, min_rss * rss_weight, increase)
    return (
        log_weight * compute_log_loss(n, min_rss) + rss_weight * min_rss,
        covariance + curvature / min_rss * np.outer(coef, coef),
        math.sqrt(slope / min_rss) * coef,
    )


def fit_rational_bound(log_weight: float, weight: float, contact: float) -> tuple[float, float]:
    """Return b and c with `log_weight * log(1 + x) + weight * x >= b x / (1 + c x)` for x >= 0.

    The sides are equal at 0 and tangent at `contact`. The slope of their difference has the sign of
    a convex cubic, so they meet nowhere else.
    """
    value = log_weight * math.log1p(contact) + weight * contact
    denominator = value / (log_weight / (1 + contact) + weight) / contact
    return value * denominator / contact, (denominator - 1) / contact


def _estimate_error(covariance: np.ndarray, coef: np.ndarray, total_price: float) -> float:
    """Return a bound on the rounding error that eliminations in `covariance` cause in a cost."""
    deviations = np.sqrt(covariance.diagonal())
    eigenvalues, vectors = np.linalg.eigh(covariance / np.outer(deviations, deviations))
    if eigenvalues[0] <= 0:
        return math.inf
    max_cost = (((coef / deviations) @ vectors) ** 2 / eigenvalues).sum() + total_price
    return float(len(coef) * EPSILON * eigenvalues[-1] / eigenvalues[0] * max_cost)
