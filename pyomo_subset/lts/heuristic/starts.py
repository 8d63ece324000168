"""Initial row sets for the concentration steps, chosen to be outlier-free where possible."""

import numpy as np

from pyomo_subset.lts.heuristic.columns import add_closure, compute_added_size, compute_size_slack
from pyomo_subset.lts.heuristic.workspace import TermClosures
from pyomo_subset.runtime.blas import limit_blas_threads
from pyomo_subset.runtime.jit import kernel

# The probability that a random start is outlier-free decreases exponentially with its row count.
_MAX_ODD_START_SIZE = 20
_MAX_EVEN_START_SIZE = 6
_FALLBACK_START_SIZE = 3
_MAX_COMPONENTS = 150
# The eigendecomposition cannot be interrupted, so its order is limited.
_MAX_EIGEN_ORDER = 1000
HALF_SAMPLE_COUNT = 9


def generate_random_starts(
    n: int, closures: TermClosures, start_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return row sets and masks: all rows first, then random elemental subsets."""
    row_sets = np.zeros((start_count, n), dtype=bool)
    masks = np.empty((start_count, len(closures.forced_mask)), dtype=bool)
    _sample_starts(closures, int(rng.integers(1, 2**62)), row_sets, masks)
    return row_sets, masks


@kernel
def _sample_starts(
    closures: TermClosures, seed: int, row_sets: np.ndarray, masks: np.ndarray
) -> None:
    """Fill `row_sets` and `masks`, using Knuth's 64-bit linear congruential generator."""
    start_count, n = row_sets.shape
    closure_count, state = len(closures.offsets) - 1, seed
    for start_index in range(start_count):
        mask = masks[start_index]
        for j in range(len(mask)):
            mask[j] = closures.forced_mask[j]
        size_slack = compute_size_slack(closures, mask)
        if size_slack > (_MAX_ODD_START_SIZE if start_index % 2 else _MAX_EVEN_START_SIZE):
            size_slack = _FALLBACK_START_SIZE
        for _ in range(50 * size_slack if start_index > 0 and closure_count > 0 else 0):
            state = state * 6364136223846793005 + 1442695040888963407
            closure_index = ((state >> 32) & 0x7FFFFFFF) * closure_count >> 31
            cost = compute_added_size(closures, closure_index, mask)
            if 0 < cost <= size_slack:
                add_closure(closures, closure_index, mask)
                size_slack -= cost
                if size_slack == 0:
                    break
        remaining_count = 0
        for j in range(len(mask)):
            remaining_count += mask[j]
        remaining_count = min(max(remaining_count, 1), n)
        while remaining_count > 0:
            state = state * 6364136223846793005 + 1442695040888963407
            row = ((state >> 32) & 0x7FFFFFFF) * n >> 31
            remaining_count -= not row_sets[start_index, row]
            row_sets[start_index, row] = True
    for i in range(n):
        row_sets[0, i] = True


@limit_blas_threads()
def find_half_samples(Z: np.ndarray, is_discrete: np.ndarray) -> np.ndarray:
    """Return nine half-samples of the rows, each by a different measure of outlyingness.

    The measures are the response; the 2-norm and max-norm of the row, untransformed and in rescaled
    spatial-sign principal components; and both signs of the first two components. Discrete columns
    are excluded, since a rare level does not indicate an outlier.
    """
    is_continuous = ~is_discrete
    is_continuous[-1] = True
    data = Z[:, is_continuous]
    norms = np.sqrt(np.einsum("ij,ij->i", data, data))
    signs = data / np.maximum(norms, 1e-100)[:, None]
    if min(signs.shape) > _MAX_EIGEN_ORDER:
        signs = signs[np.arange(_MAX_EIGEN_ORDER) * len(signs) // _MAX_EIGEN_ORDER]
    if signs.shape[1] <= len(signs):
        axes = np.linalg.eigh(signs.T @ signs)[1][:, ::-1]
    else:
        axes = signs.T @ np.linalg.eigh(signs @ signs.T)[1][:, : -_MAX_COMPONENTS - 1 : -1]
    components = axes.T @ data.T
    median_index = len(data) // 2
    components -= np.partition(components, median_index, axis=1)[:, [median_index]]
    distances = np.abs(components)
    distances /= np.maximum(np.partition(distances, median_index, axis=1)[:, [median_index]], 1e-8)
    scores = np.vstack(
        [
            np.abs(Z[:, -1]),
            norms,
            np.abs(data).max(axis=1),
            np.einsum("ij,ij->j", distances, distances),
            distances.max(axis=0),
            components[:2],
            -components[:2],
        ]
    )
    return scores <= np.partition(scores, median_index, axis=1)[:, [median_index]]
