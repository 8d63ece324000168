"""Build the matrix `Z`, centered and scaled by medians so that outliers do not set its scale."""

from typing import NamedTuple

import numpy as np

from pyomo_subset.lts.order_statistics import ZERO, select_kth_smallest
from pyomo_subset.problem.trimmed import TrimmedProblem
from pyomo_subset.runtime.jit import kernel

_SAMPLE_ROWS = 400
# Scaled values are clipped to this magnitude, so that their squares stay finite.
_MAX_SCALED_MAGNITUDE = 1e100


class RobustScaledData(NamedTuple):
    """The kernels' input matrix and its scaling.

    Attributes:
        Z: The scaled data, with each row multiplied by the square root of its weight.
        center: Each column's median, or 0 without an intercept.
        scale: Each column's median non-zero absolute deviation from `center`.
        is_discrete: Whether over a third of a column equals its center, as in a dummy column.
        rss_unit: The factor that converts an RSS of `Z` to the original units.
        weight_unit: The weight of a row whose multiplier is 1.
        root_weights: The row multipliers; None without weights.
    """

    Z: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    is_discrete: np.ndarray
    rss_unit: float
    weight_unit: float
    root_weights: np.ndarray | None


def scale_data(problem: TrimmedProblem) -> RobustScaledData:
    """Build `Z`: the constant if there is an intercept, the columns, and the response."""
    dataset, offset = problem.dataset, int(problem.dataset.intercept)
    width = offset + dataset.X.shape[1] + 1
    Z = np.empty((problem.n, width))
    Z[:, 0], Z[:, offset:-1], Z[:, -1] = 1.0, dataset.X, dataset.y
    center, scale, is_discrete = np.zeros(width), np.ones(width), np.ones(width, dtype=bool)
    _standardize_columns(Z, offset, center, scale, is_discrete, np.empty(problem.n))
    median_weight, root_weights = 1.0, None
    if dataset.weights is not None:
        median_weight = float(np.median(dataset.weights))
        root_weights = np.sqrt(dataset.weights / median_weight)
        Z *= root_weights[:, None]
    rss_unit = float(scale[-1]) * float(scale[-1]) * median_weight
    return RobustScaledData(Z, center, scale, is_discrete, rss_unit, median_weight, root_weights)


@kernel
def _standardize_columns(
    Z: np.ndarray,
    offset: int,
    center: np.ndarray,
    scale: np.ndarray,
    is_discrete: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Center and scale `Z` in place, by medians over evenly spaced rows."""
    n, width = Z.shape
    sample_size = min(n, _SAMPLE_ROWS)
    for j in range(offset, width):
        if offset:
            for i in range(sample_size):
                scratch[i] = Z[i * n // sample_size, j]
            center[j] = select_kth_smallest(scratch, sample_size, sample_size // 2)
        # A rare dummy may be constant on the sample.
        for row_count in (sample_size, n):
            nonzero_count = ZERO
            for i in range(row_count):
                scratch[nonzero_count] = abs(Z[i * n // row_count, j] - center[j])
                nonzero_count += scratch[nonzero_count] > 1e-15 * abs(center[j])
            if nonzero_count > 0:
                scale[j] = select_kth_smallest(scratch, nonzero_count, nonzero_count // 2)
                is_discrete[j] = 3 * nonzero_count < 2 * row_count
                break
        if nonzero_count == 0 and j < width - 1:
            scale[j] = np.inf
    for i in range(n):
        for j in range(width):
            Z[i, j] = min(
                max((Z[i, j] - center[j]) / scale[j], -_MAX_SCALED_MAGNITUDE), _MAX_SCALED_MAGNITUDE
            )
