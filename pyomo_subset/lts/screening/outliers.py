"""Detect the outliers when `keep` or `max_size` is not given.

A small change of slope fits a distant cluster in the columns, so no objective on residuals alone
is robust to it. Leverage rows that bias the fit are therefore excluded from a second fit, and are
restored only if that fit predicts them.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import fdtri

from pyomo_subset.lts.screening.leverage import LeverageDetector
from pyomo_subset.lts.screening.refitting import RowSubsetFit, RowSubsetFitter
from pyomo_subset.lts.screening.reweighting import (
    AcceptanceRule,
    compute_breakdown_keep_count,
    confirm_outliers,
    estimate_cutoff,
    find_inliers,
    reweight_rows,
)
from pyomo_subset.lts.screening.size_selection import compute_penalty, select_size
from pyomo_subset.lts.screening.ties import find_resolution, find_tied_rows
from pyomo_subset.problem.objective import compute_log_loss
from pyomo_subset.problem.trimmed import TrimmedProblem

# The raw fit only initialises reweighting, so it needs neither all rows nor convergence.
_RAW_STEPS = 3
_RAW_SAMPLE_ROWS, _RAW_ROWS_PER_COLUMN = 20_000, 30
_MAX_ROUNDS = 4
_MAX_FULL_SCREEN_SIZE = 200
_MAX_LEVERAGE_ROUNDS = 3
_INFLUENCE_SIGNIFICANCE = 0.025
# A constant response with more exceptions than this is a response with ties, and is modelled.
_MAX_OUTLIER_FRACTION_OF_CONSTANT = 0.1
# Some column often fits a few exceptions by chance, but seldom gains this many criterion points.
_MIN_CRITERION_GAIN = 6.0


class ScreeningResult(NamedTuple):
    """The fit of the inliers by the default criterion, and the outliers that have leverage."""

    fit: RowSubsetFit
    bad_leverage: np.ndarray


def screen_rows(fitter: RowSubsetFitter) -> ScreeningResult:
    """Separate the outliers from the rows that a model of at most `fitter.max_size` fits."""
    min_cutoffs = _compute_min_cutoffs(fitter)
    leverage = np.zeros(fitter.problem.n, dtype=bool)
    fit, rule = _fit_eligible_rows(fitter, AcceptanceRule(~leverage, min_cutoffs))
    if fitter.thread_pool.deadline.stop_reason:
        return ScreeningResult(fit, leverage)
    detector = LeverageDetector(fitter.search)
    for _ in range(_MAX_LEVERAGE_ROUNDS):
        leverage = detector.find_leverage_rows(fit) | ~rule.eligible
        is_minority = 2 * np.count_nonzero(leverage) <= len(leverage)
        if fitter.thread_pool.deadline.stop_reason or not (
            is_minority and _has_leverage_bias(fitter, fit, leverage)
        ):
            break
        result = _fit_eligible_rows(fitter, AcceptanceRule(~leverage, min_cutoffs))
        if fitter.thread_pool.deadline.stop_reason:
            break
        fit, rule = result
    if not (rule.eligible.all() or fitter.thread_pool.deadline.stop_reason):
        cutoff = estimate_cutoff(fitter, fit, rule)
        restored = find_inliers(fitter, fit, rule, cutoff) & ~rule.eligible
        fit = select_size(fitter, fit.rows | restored)
    return ScreeningResult(fit, leverage & ~fit.rows)


def _compute_min_cutoffs(fitter: RowSubsetFitter) -> np.ndarray:
    """Return each row's rounding error, plus one step of a discrete response."""
    scaled_data = fitter.search.scaled_data
    step = find_resolution(fitter.problem.dataset.y) / scaled_data.scale[-1]
    root_weights = 1.0 if scaled_data.root_weights is None else scaled_data.root_weights
    return fitter.rounding_error * (1 + np.abs(scaled_data.Z[:, -1])) + step * root_weights


def _has_leverage_bias(fitter: RowSubsetFitter, fit: RowSubsetFit, leverage: np.ndarray) -> bool:
    """Return whether the other rows of `fit` are fitted significantly better without `leverage`.

    This is an F test, on the scale of the criterion, with as many numerator degrees of freedom as
    the leverage rows determine: the sum of their hat values. It is made with the columns fixed,
    then with the columns reselected.
    """
    problem, rows = fitter.problem, fit.rows & ~leverage
    row_count, indices = int(np.count_nonzero(rows)), (fit.rows & leverage).nonzero()[0]
    if len(indices) == 0 or row_count <= problem.min_size + 3:
        return False
    dimension = max(float(fitter.compute_hat_values(fit, indices).sum()), 1.0)
    penalty = compute_penalty(problem, row_count, fit.size)
    rss = fitter.compute_rss(fit.residuals, rows)
    for reduced_fit in fitter.fit_rows(rows, fit.mask), select_size(fitter, rows):
        degrees_of_freedom = fitter.count_degrees_of_freedom(reduced_fit)
        quantile = fdtri(dimension, degrees_of_freedom, 1 - _INFLUENCE_SIGNIFICANCE)
        threshold = row_count * math.log1p(dimension * quantile / degrees_of_freedom)
        extra_penalty = compute_penalty(problem, row_count, reduced_fit.size) - penalty
        gain = compute_log_loss(row_count, rss) - compute_log_loss(row_count, reduced_fit.rss)
        if gain - extra_penalty > threshold:
            return True
    return False


def _fit_eligible_rows(
    fitter: RowSubsetFitter, rule: AcceptanceRule
) -> tuple[RowSubsetFit, AcceptanceRule]:
    """Return the reweighted LTS fit of the eligible rows, and `rule` with any dominant tie.

    If most rows of the raw fit share one response, it is repeated with those rows and a majority
    of the others.
    """
    problem, thread_pool = fitter.problem, fitter.thread_pool
    eligible_count = int(np.count_nonzero(rule.eligible))
    size, max_size = _choose_screen_sizes(problem, eligible_count, fitter.max_size)
    tied = find_tied_rows(problem.dataset.y, rule.eligible)
    untied = rule.eligible & ~tied
    while True:
        fit, kept_fraction = _fit_raw_lts(fitter, rule, size)
        is_dominated = 2 * np.count_nonzero(fit.rows & tied) > fit.row_count
        if (
            is_dominated
            and rule.untied is None
            and untied.any()
            and not thread_pool.deadline.stop_reason
        ):
            rule = rule._replace(untied=untied)
            continue
        fit = reweight_rows(fitter, fit, rule, size, kept_fraction)
        for _ in range(_MAX_ROUNDS):
            if thread_pool.deadline.stop_reason:
                return fit, rule
            selected = select_size(fitter, fit.rows)
            fit = reweight_rows(fitter, selected, rule)
            if fit is selected:
                break
        if fit.size <= size or size == max_size:
            break
        size = min(max_size, 2 * fit.size)
    fit = confirm_outliers(fitter, fit, rule)
    is_constant = np.count_nonzero(untied) <= _MAX_OUTLIER_FRACTION_OF_CONSTANT * eligible_count
    if is_constant and rule.untied is not None and not _has_significant_terms(fitter, fit):
        return fitter.fit_rows(tied, fitter.closures.forced_mask), rule._replace(untied=None)
    return fit, rule


def _has_significant_terms(fitter: RowSubsetFitter, fit: RowSubsetFit) -> bool:
    """Return whether `fit` improves on the smallest model by over `_MIN_CRITERION_GAIN`."""
    minimal_fit = fitter.fit_rows(fit.rows, fitter.closures.forced_mask)
    gain = _compute_criterion(fitter.problem, minimal_fit) - _compute_criterion(fitter.problem, fit)
    return gain > _MIN_CRITERION_GAIN


def _compute_criterion(problem: TrimmedProblem, fit: RowSubsetFit) -> float:
    """Return the default criterion of `fit` on its rows, in the units of `Z`."""
    penalty = compute_penalty(problem, fit.row_count, fit.size)
    return compute_log_loss(fit.row_count, fit.rss) + penalty


def _choose_screen_sizes(problem: TrimmedProblem, row_count: int, max_size: int) -> tuple[int, int]:
    """Return the first and the largest size of the raw fit, which needs four rows per slope.

    The first is the full size if that is small; otherwise the caller increases it as needed.
    """
    max_screen_size = max(problem.min_size, min(max_size, max(row_count // 4, 1)))
    if max_screen_size == problem.full_size <= _MAX_FULL_SCREEN_SIZE:
        return max_screen_size, max_screen_size
    return max(
        problem.min_size, min(max_screen_size, max(5, min(row_count // 10, 30)))
    ), max_screen_size


def _fit_raw_lts(
    fitter: RowSubsetFitter, rule: AcceptanceRule, size: int
) -> tuple[RowSubsetFit, float]:
    """Return the LTS fit of maximum breakdown point, and its fraction of kept rows."""
    search, indices = fitter.search, rule.eligible.nonzero()[0]
    sample_size = max(_RAW_SAMPLE_ROWS, _RAW_ROWS_PER_COLUMN * size)
    if len(indices) > sample_size:
        indices = np.sort(search.rng.choice(indices, sample_size, replace=False))
    tied_count = 0 if rule.untied is None else int(np.count_nonzero(~rule.untied[indices]))
    keep_count = compute_breakdown_keep_count(
        len(indices), tied_count + size + fitter.problem.dataset.intercept
    )
    raw_candidate = search.find_best_fit_on_rows(indices, keep_count, size, max_steps=_RAW_STEPS)
    return fitter.fit_rows(raw_candidate.rows[0], raw_candidate.masks[0], size), keep_count / len(
        indices
    )
