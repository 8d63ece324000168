"""Decide which rows a fit accepts: the residual scale, the cutoff, and the small-sample check."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from pyomo_subset.lts.screening.refitting import RowSubsetFit, RowSubsetFitter
from pyomo_subset.lts.screening.size_selection import compute_penalty, select_size

_STANDARD_NORMAL = NormalDist()
_CUTOFF_SIGMAS = 3.0
_COVERAGE = 2 * _STANDARD_NORMAL.cdf(_CUTOFF_SIGMAS) - 1
_NORMAL_MAD = _STANDARD_NORMAL.inv_cdf(0.75)
_MAX_ITERATIONS = 30
# Without a limit, a row of high enough leverage would be accepted whatever its response.
_MAX_HAT_VALUE = 3.0
_MAX_ROWS_TO_CONFIRM = 150
_MAX_ALTERNATIVES = 6
# An outlier's residual r has the density 1 / (_OUTLIER_LOG_RANGE |r|): uniform in log |r|.
_OUTLIER_LOG_RANGE = 5.0


class AcceptanceRule(NamedTuple):
    """The restrictions on the rows that reweighting accepts.

    Attributes:
        eligible: Only these rows can be accepted.
        min_cutoffs: A residual up to this is accepted at any scale.
        untied: If one response value dominates, the eligible rows that have another; else None.
    """

    eligible: np.ndarray
    min_cutoffs: np.ndarray
    untied: np.ndarray | None = None


def compute_breakdown_keep_count(row_count: int, parameter_count: int) -> int:
    """Return the number of kept rows that maximises the breakdown point."""
    return min((row_count + parameter_count + 1) // 2, row_count)


def estimate_cutoff(
    fitter: RowSubsetFitter,
    fit: RowSubsetFit,
    rule: AcceptanceRule,
    kept_fraction: float | None = None,
) -> float:
    """Return the cutoff for outliers: about three residual standard deviations of `fit`.

    `kept_fraction` is given for a raw LTS fit. Its estimate treats trimmed rows as inliers, so
    it is biased upwards, and its cutoff needs no correction for the degrees of freedom.
    """
    degrees_of_freedom = fitter.count_degrees_of_freedom(fit)
    fraction = kept_fraction or max(_COVERAGE, fit.row_count / np.count_nonzero(rule.eligible))
    scale = math.sqrt(fit.rss / degrees_of_freedom / _compute_truncated_variance(fraction))
    if rule.untied is not None:
        # The tied rows share one residual under a constant fit, so they do not measure the noise.
        scale = max(scale, float(np.median(np.abs(fit.residuals[rule.untied]))) / _NORMAL_MAD)
    quantile = _CUTOFF_SIGMAS if kept_fraction else stdtrit(degrees_of_freedom, (1 + _COVERAGE) / 2)
    return scale * float(quantile)


def _compute_truncated_variance(fraction: float) -> float:
    """Return the variance of the central `fraction` of a standard normal."""
    if fraction >= 1:
        return 1.0
    z = _STANDARD_NORMAL.inv_cdf((1 + fraction) / 2)
    return 1 - 2 * z * _STANDARD_NORMAL.pdf(z) / fraction


def find_inliers(
    fitter: RowSubsetFitter, fit: RowSubsetFit, rule: AcceptanceRule, cutoff: float
) -> np.ndarray:
    """Return whether each row, eligible or not, has a residual within `cutoff`.

    A row that was not fitted has residual variance `1 + hat value`, so its cutoff is wider.
    """
    magnitudes = np.abs(fit.residuals)
    accepted = magnitudes <= np.maximum(cutoff, rule.min_cutoffs)
    is_near = magnitudes <= cutoff * math.sqrt(1 + _MAX_HAT_VALUE)
    borderline = (is_near & ~accepted & ~fit.rows).nonzero()[0]
    hat_values = fitter.compute_hat_values(fit, borderline)
    accepted[borderline] = magnitudes[borderline] <= cutoff * np.sqrt(1 + hat_values)
    return accepted


def reweight_rows(
    fitter: RowSubsetFitter,
    fit: RowSubsetFit,
    rule: AcceptanceRule,
    size_limit: int | None = None,
    kept_fraction: float | None = None,
) -> RowSubsetFit:
    """Keep the eligible rows within the cutoff, refit, and repeat until they stop changing.

    With a `size_limit`, the columns are chosen again at each step. `kept_fraction` is that of
    `estimate_cutoff`, for the first step.
    """
    parameter_count = fit.size + fitter.problem.dataset.intercept
    min_row_count = compute_breakdown_keep_count(
        int(np.count_nonzero(rule.eligible)), parameter_count
    )
    for _ in range(_MAX_ITERATIONS):
        if fitter.thread_pool.deadline.stop_reason:
            break
        cutoff = estimate_cutoff(fitter, fit, rule, kept_fraction)
        rows = find_inliers(fitter, fit, rule, cutoff) & rule.eligible
        if np.count_nonzero(rows) < min_row_count:
            rows = extend_rows(rows, np.where(rule.eligible, fit.residuals, np.inf), min_row_count)
        if np.array_equal(rows, fit.rows):
            break
        fit, kept_fraction = fitter.fit_rows(rows, fit.mask, size_limit), None
    return fit


def extend_rows(rows: np.ndarray, residuals: np.ndarray, row_count: int) -> np.ndarray:
    """Return `rows`, with the other rows of smallest residual added to reach `row_count`."""
    extended = rows.copy()
    if np.count_nonzero(rows) < row_count:
        order = np.where(rows, -1.0, np.abs(residuals)).argpartition(row_count - 1)
        extended[order[:row_count]] = True
    return extended


def confirm_outliers(
    fitter: RowSubsetFitter, fit: RowSubsetFit, rule: AcceptanceRule
) -> RowSubsetFit:
    """In a small sample, return the most probable of `fit` and fits that trim fewer rows.

    Among few rows, some majority fits some columns closely by chance. Its scale is too small, and
    reweighting then confirms it. The alternatives restore the trimmed rows in order of residual,
    up to each of the widest gaps in that order, and choose their own columns.
    """
    eligible_count = int(np.count_nonzero(rule.eligible))
    if eligible_count > _MAX_ROWS_TO_CONFIRM:
        return fit
    trimmed = (rule.eligible & ~fit.rows).nonzero()[0]
    hat_values = np.minimum(fitter.compute_hat_values(fit, trimmed), _MAX_HAT_VALUE)
    magnitudes = np.abs(fit.residuals[trimmed]) / np.sqrt(1 + hat_values)
    order = magnitudes.argsort(kind="stable")
    gaps = np.diff(np.log(np.clip(magnitudes[order], 1e-300, 1e300)), append=np.inf)
    fits = [fit]
    for last_index in np.argsort(-gaps, kind="stable")[:_MAX_ALTERNATIVES]:
        if not fitter.thread_pool.deadline.stop_reason:
            rows = fit.rows.copy()
            rows[trimmed[order[: last_index + 1]]] = True
            fits.append(select_size(fitter, rows))
    return min(fits, key=lambda candidate: _compute_deviance(fitter, candidate, rule.eligible))


def _compute_deviance(fitter: RowSubsetFitter, fit: RowSubsetFit, eligible: np.ndarray) -> float:
    """Return -2 log of the posterior probability of the rows and columns of `fit`, plus a constant.

    The kept rows are normal, with their coefficients and variance integrated out. Every number of
    outliers is equally probable a priori, and so is every choice of that many.
    """
    degrees_of_freedom = fitter.count_degrees_of_freedom(fit)
    eligible_count = int(np.count_nonzero(eligible))
    min_magnitude = _CUTOFF_SIGMAS * math.sqrt(fit.rss / degrees_of_freedom)
    magnitudes = np.clip(np.abs(fit.residuals[eligible & ~fit.rows]), min_magnitude, 1e300)
    return (
        degrees_of_freedom * math.log(math.pi * fit.rss)
        - 2 * math.lgamma(degrees_of_freedom / 2)
        + compute_penalty(fitter.problem, eligible_count, fit.size)
        + fit.size * math.log(2 * math.pi * math.e)
        + 2 * float(np.log(_OUTLIER_LOG_RANGE * magnitudes).sum())
        + 2 * math.log(math.comb(eligible_count, len(magnitudes)))
    )
