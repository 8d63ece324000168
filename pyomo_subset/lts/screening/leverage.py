"""Detect leverage rows: rows that are outlying in the columns and can therefore bias a fit.

A leverage row is an outlier only if its residual is large. So the cutoff is low, and a false
positive, as in a skewed column, only increases the running time.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pyomo_subset.lts.heuristic.multistart import MultistartSearch
from pyomo_subset.lts.screening.refitting import RowSubsetFit

_SAMPLE_ROWS = 2000
_CHUNK_CELLS = 1 << 17
# In standard deviations of the central rows.
_SCORE_CUTOFF = 3.0
# Values are clipped here, so that a few extreme cells do not determine the principal components.
_CLIP_LIMIT = 6.0
_COMPONENT_COUNT = 2
_POWER_ITERATIONS, _MAX_EIGEN_COLUMNS = 6, 32
_MAX_WHITENED_COLUMNS = 100
_MIN_ROWS_PER_WHITENED_COLUMN = 4
_MIN_SLOPE_STATISTIC = 2.5
_MAX_LEVERAGE_FRACTION = 0.45
_NORMAL_IQR = 1.349

# Maps standardised rows to their outlyingness, in standard deviations.
_Scorer = Callable[[np.ndarray], np.ndarray]


class _Standardization(NamedTuple):
    """A robust centre and standard deviation for each column of a matrix."""

    center: np.ndarray
    scale: np.ndarray
    is_continuous: np.ndarray

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Return `values` in standard deviations from the centre."""
        return (values - self.center) / self.scale


def _fit_standardization(values: np.ndarray) -> _Standardization:
    """Estimate from each column's shortest half, then twice from values within `_SCORE_CUTOFF`.

    The median and MAD would be moved too far by a third of the rows on one side. A column with a
    third of its values tied is discrete, and is scaled by its median non-zero deviation.
    """
    sorted_values = np.sort(values.T, axis=1)
    column_count, row_count = sorted_values.shape
    half_count, third_count, columns = (
        row_count // 2,
        max(row_count // 3, 1),
        np.arange(column_count),
    )
    widths = sorted_values[:, half_count:] - sorted_values[:, : row_count - half_count]
    start_indices = widths.argmin(axis=1)
    center = sorted_values[columns, start_indices + half_count // 2]
    scale = widths[columns, start_indices] / _NORMAL_IQR * (1 + 5 / row_count)
    is_continuous = np.asarray(
        (sorted_values[:, third_count:] > sorted_values[:, :-third_count]).all(axis=1)
    )
    for _ in range(2):
        is_central = np.abs(sorted_values - center[:, None]) <= _SCORE_CUTOFF * scale[:, None]
        central_count = is_central.sum(axis=1)
        center = (sorted_values * is_central).sum(axis=1) / central_count
        deviations = (sorted_values - center[:, None]) * is_central
        scale = np.sqrt(
            np.einsum("ij,ij->i", deviations, deviations) / np.maximum(central_count - 1, 1)
        )
    if not is_continuous.all():
        discrete_values = sorted_values[~is_continuous]
        center[~is_continuous] = discrete_values[:, half_count]
        distances = np.sort(np.abs(discrete_values - discrete_values[:, [half_count]]), axis=1)
        median_indices = row_count - 1 - np.count_nonzero(distances, axis=1) // 2
        scale[~is_continuous] = distances[np.arange(len(discrete_values)), median_indices]
    return _Standardization(center, np.where(scale > 1e-12, scale, 1.0), is_continuous)


def _find_principal_axes(data: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the leading principal axes about the origin, by subspace iteration if many columns."""
    if data.shape[1] <= _MAX_EIGEN_COLUMNS:
        return np.linalg.eigh(data.T @ data)[1][:, : -_COMPONENT_COUNT - 1 : -1]
    basis = rng.standard_normal((data.shape[1], min(3 * _COMPONENT_COUNT, *data.shape)))
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(data.T @ (data @ basis))[0]
    return basis @ _find_principal_axes(data @ basis, rng)


def _find_influential_columns(data: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Return whether `residuals` have a slope in each column's values within `_SCORE_CUTOFF`.

    Least squares leaves no slope over all its rows, so such a slope is the effect of the tails.
    """
    is_central = np.abs(data) <= _SCORE_CUTOFF
    central_count = np.maximum(is_central.sum(axis=0), 1)
    centered = (data - (data * is_central).sum(axis=0) / central_count) * is_central
    variances = np.einsum("ij,ij->j", centered, centered) * np.mean(residuals**2)
    has_slope = (residuals @ centered) ** 2 > _MIN_SLOPE_STATISTIC**2 * variances
    return has_slope & ~is_central.all(axis=0)


def _fit_component_scorer(
    sample: np.ndarray, columns: np.ndarray, rng: np.random.Generator
) -> _Scorer:
    """Score by the leading principal components of `columns`, along which a cluster lies."""
    clipped = sample[:, columns].clip(-_CLIP_LIMIT, _CLIP_LIMIT)
    axes = _find_principal_axes(clipped, rng)
    components = _fit_standardization(clipped @ axes)

    def score_rows(data: np.ndarray) -> np.ndarray:
        return np.abs(
            components.transform(data[:, columns].clip(-_CLIP_LIMIT, _CLIP_LIMIT) @ axes)
        ).max(axis=1)

    return score_rows


def _fit_distance_scorer(
    sample: np.ndarray, transform: Callable[[np.ndarray], np.ndarray]
) -> _Scorer:
    """Score by the squared norm after `transform`; its cube root is close to normal."""

    def compute_distances(data: np.ndarray) -> np.ndarray:
        coordinates = transform(data)
        return np.cbrt(np.einsum("ij,ij->i", coordinates, coordinates))[:, None]

    distances = _fit_standardization(compute_distances(sample))
    return lambda data: distances.transform(compute_distances(data))[:, 0]


def _fit_whitened_scorer(sample: np.ndarray, columns: np.ndarray, scores: np.ndarray) -> _Scorer:
    """Score by a robust Mahalanobis distance, on the axes of the rows with low `scores`."""
    central = sample[scores <= max(_SCORE_CUTOFF, np.median(scores))]
    axes = np.linalg.eigh(np.cov(central[:, columns].T))[1]
    components = _fit_standardization(sample[:, columns] @ axes)
    return _fit_distance_scorer(sample, lambda data: components.transform(data[:, columns] @ axes))


def _score_rows(scorers: list[_Scorer], data: np.ndarray) -> np.ndarray:
    """Return each row's highest score."""
    return np.max([scorer(data) for scorer in scorers], axis=0)


class LeverageDetector:
    """Scores of outlyingness in the columns. Their parameters come from a sample of the rows."""

    def __init__(self, search: MultistartSearch) -> None:
        self._search, row_count = search, search.problem.n
        self._sample_indices = np.arange(row_count)
        if row_count > _SAMPLE_ROWS:
            self._sample_indices = np.sort(
                search.rng.choice(row_count, _SAMPLE_ROWS, replace=False)
            )
        values = self._read_rows(self._sample_indices)
        self._standardization = _fit_standardization(values)
        self._standardized_sample = self._standardization.transform(values)

    def _read_rows(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the columns without their weights; the weights, if any, are an extra column."""
        scaled_data = self._search.scaled_data
        values = scaled_data.Z[rows, int(self._search.problem.dataset.intercept) : -1]
        if scaled_data.root_weights is None:
            return values
        root_weights = scaled_data.root_weights[rows, None]
        return np.hstack([values / root_weights, np.maximum(root_weights, 1.0)])

    def find_leverage_rows(self, fit: RowSubsetFit) -> np.ndarray:
        """Return whether each row is outlying by any score; fewer than half of them are."""
        scorers, search = self._fit_scorers(fit), self._search
        scores = np.zeros(search.problem.n)
        chunk_rows = max(_CHUNK_CELLS // search.scaled_data.Z.shape[1], 1)
        for start in range(0, len(scores), chunk_rows):
            if search.thread_pool.deadline.stop_reason:
                break
            rows = slice(start, start + chunk_rows)
            scores[rows] = _score_rows(
                scorers, self._standardization.transform(self._read_rows(rows))
            )
        return scores > max(_SCORE_CUTOFF, np.quantile(scores, 1 - _MAX_LEVERAGE_FRACTION))

    def _fit_scorers(self, fit: RowSubsetFit) -> list[_Scorer]:
        """Return the scorers. A discrete column counts only if its tails bias `fit`."""
        sample, rng = self._standardized_sample, self._search.rng
        fitted = fit.rows[self._sample_indices]
        is_influential = _find_influential_columns(
            sample[fitted], fit.residuals[self._sample_indices][fitted]
        )
        scorers: list[_Scorer] = [
            lambda data: np.abs(data[:, is_influential]).max(axis=1, initial=0)
        ]
        continuous = self._standardization.is_continuous.nonzero()[0]
        if len(continuous) == 0:
            return scorers
        in_model = fit.mask[int(self._search.problem.dataset.intercept) : -1].nonzero()[0]
        for columns in continuous, np.intersect1d(continuous, in_model):
            if len(columns):
                scorers.append(_fit_component_scorer(sample, columns, rng))
        scorers.append(_fit_distance_scorer(sample, lambda data: data[:, continuous]))
        max_columns = min(_MAX_WHITENED_COLUMNS, len(sample) / _MIN_ROWS_PER_WHITENED_COLUMN)
        if 1 < len(continuous) <= max_columns:
            scorers.append(_fit_whitened_scorer(sample, continuous, _score_rows(scorers, sample)))
        return scorers
