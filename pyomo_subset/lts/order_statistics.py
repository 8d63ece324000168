"""Order statistics in linear time."""

import numpy as np

from pyomo_subset.runtime.jit import inlined, subkernel

# A kernel that is passed a plain 0 is compiled again for that literal type.
ZERO: int = np.int64(0)  # type: ignore[assignment]
_MAX_COUNTING_LENGTH = 32


@subkernel
def select_kth_smallest(values: np.ndarray, count: int, k: int) -> float:
    """Return the order statistic `k`, from 0, of `values[:count]`, which are reordered.

    This is quickselect with a branchless partition, which avoids branch mispredictions.
    """
    low, high = ZERO, count
    while high - low > 1:
        a, b, c = values[low], values[(low + high) >> 1], values[high - 1]
        pivot = max(min(a, b), min(max(a, b), c))
        split_index = _partition_values(values, low, high, pivot, np.bool_(False))
        if k < split_index:
            high = split_index
        elif split_index > low:
            low = split_index
        else:
            low = _partition_values(values, low, high, pivot, np.bool_(True))
            if k < low or low == split_index:
                return pivot
    return values[low]


@inlined
def _partition_values(
    values: np.ndarray, low: int, high: int, pivot: float, include_ties: bool
) -> int:
    """Move the values below `pivot` (or equal, if `include_ties`) to the front; return the end."""
    split_index = np.uint64(low)
    for i in range(np.uint64(low), np.uint64(high)):
        value = values[i]
        values[i] = values[split_index]
        values[split_index] = value
        split_index += np.uint64((value < pivot) | (include_ties & (value == pivot)))
    return int(np.int64(split_index))


@inlined
def _select_by_counting(values: np.ndarray, keep_count: int) -> float:
    """Return the largest of the `keep_count` smallest values, in quadratic time."""
    threshold = 0.0
    for i in range(len(values)):
        smaller_count = 0
        for j in range(len(values)):
            smaller_count += values[j] < values[i]
        threshold = max(threshold, values[i] if smaller_count < keep_count else 0.0)
    return threshold


@inlined
def trim_residuals(
    residuals: np.ndarray, keep_count: int, rows: np.ndarray, scratch: np.ndarray
) -> float:
    """Mark in `rows` the `keep_count` smallest absolute residuals, and return their RSS.

    Ties go to the lower index. NaN residuals are replaced by infinity.
    """
    n = len(residuals)
    for i in range(n):
        if residuals[i] != residuals[i]:
            residuals[i] = np.inf
        scratch[i] = abs(residuals[i])
    threshold = (
        _select_by_counting(scratch, keep_count)
        if n <= _MAX_COUNTING_LENGTH
        else select_kth_smallest(scratch, n, keep_count - 1)
    )
    total, count = 0.0, 0
    for i in range(n):
        is_kept = abs(residuals[i]) < threshold
        rows[i] = is_kept
        count += is_kept
        total += residuals[i] * residuals[i] if is_kept else 0.0
    for i in range(n):
        if abs(residuals[i]) == threshold and count < keep_count:
            rows[i] = True
            count += 1
            total += threshold * threshold
    return total
