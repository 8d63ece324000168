"""Proven bounds on the residuals and coefficients of any trimmed fit with a small enough RSS.

Partition the rows into groups, with trim counts `t_g` such that `sum(t_g + 1)` exceeds the number
of trimmed rows. Some group then has at most `t_g` trimmed rows, so one of the sets S, a group minus
`t_g` rows, is entirely kept. If the RSS is at most U, the coefficients lie in S's ellipsoid `|A_S
(a - a_S)|^2 <= U - RSS_S`, and a linear function is bounded over the union of those.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

_MAX_SET_COUNT = 40_000
_MAX_WORK = 40_000_000
_BATCH_CELLS = 1_000_000
_MIN_SINGULAR_VALUE_RATIO = 1e-7
_PERMUTATION_COUNT = 3
_BOUND_MARGIN = 1e-6


def compute_trimmed_bounds(
    A: np.ndarray, b: np.ndarray, keep: int, max_rss: float
) -> np.ndarray | None:
    """Return bounds on `b - A a`, then on `a`, wherever `keep` rows have RSS <= `max_rss`.

    Returns:
        A row of lower and a row of upper bounds, or None if some set S is rank-deficient.
    """
    row_count, column_count = A.shape
    if column_count == 0:
        return np.array([b, b])
    groups = _partition_rows(row_count, keep, column_count)
    rng = np.random.default_rng(0)
    for _ in range(_PERMUTATION_COUNT if groups else 0):
        bounds = _compute_union_bounds(
            A, b, _generate_kept_sets(rng.permutation(row_count), groups, column_count), max_rss
        )
        if bounds is not None:
            return bounds + np.array([[-_BOUND_MARGIN], [_BOUND_MARGIN]]) * (1 + np.abs(bounds))
    return None


def _partition_rows(row_count: int, keep: int, column_count: int) -> list[tuple[int, int]]:
    """Return each group's size and trim count. Fewer groups give larger sets and tighter bounds."""
    max_set_count = min(
        _MAX_SET_COUNT, _MAX_WORK // ((row_count + 20 * column_count) * column_count)
    )
    required_total = row_count - keep + 1
    for group_count in range(1, min(required_total, keep // column_count) + 1):
        if (
            _count_sets(row_count // group_count, required_total // group_count - 1) * group_count
            > max_set_count
        ):
            continue
        groups = [
            ((row_count + g) // group_count, (required_total + g) // group_count - 1)
            for g in range(group_count)
        ]
        if sum(_count_sets(*group) for group in groups) <= max_set_count:
            return (
                groups
                if min(size - trim_count for size, trim_count in groups) >= column_count
                else []
            )
    return []


def _count_sets(size: int, trim_count: int) -> int:
    return math.comb(size, min(trim_count, size - trim_count, 30))


def _generate_kept_sets(
    permutation: np.ndarray, groups: list[tuple[int, int]], column_count: int
) -> Iterator[np.ndarray]:
    """Yield batches of sets S, with the row indices of one set in each array row."""
    start, batch_size = 0, max(_BATCH_CELLS // (len(permutation) * column_count), 1)
    for size, trim_count in groups:
        sets = itertools.combinations(permutation[start : start + size].tolist(), size - trim_count)
        start += size
        while rows := list(itertools.islice(sets, batch_size)):
            yield np.array(rows)


def _compute_union_bounds(
    A: np.ndarray, b: np.ndarray, batches: Iterator[np.ndarray], max_rss: float
) -> np.ndarray | None:
    column_count = A.shape[1]
    slopes, offsets = np.vstack([-A, np.eye(column_count)]), np.append(b, np.zeros(column_count))
    lower, upper = np.full(len(offsets), np.inf), np.full(len(offsets), -np.inf)
    for sets in batches:
        U, singular_values, Vt = np.linalg.svd(A[sets], full_matrices=False)
        fitted = np.einsum("sik,si->sk", U, b[sets])
        rss = np.sum((b[sets] - np.einsum("sik,sk->si", U, fitted)) ** 2, axis=1)
        is_feasible = rss <= max_rss
        singular_values = singular_values[is_feasible]
        if np.any(singular_values[:, -1] <= _MIN_SINGULAR_VALUE_RATIO * singular_values[:, 0]):
            return None
        # Each linear function, in the coordinates that make the ellipsoid a ball.
        whitened = (Vt[is_feasible] / singular_values[:, :, None]) @ slopes.T
        centers = offsets + np.einsum("sk,skf->sf", fitted[is_feasible], whitened)
        radii = np.sqrt(max_rss - rss[is_feasible])[:, None] * np.linalg.norm(whitened, axis=1)
        lower = np.minimum(lower, (centers - radii).min(axis=0, initial=np.inf))
        upper = np.maximum(upper, (centers + radii).max(axis=0, initial=-np.inf))
    # If no set is feasible, no fit has an RSS within `max_rss`, so any bounds are valid.
    return np.array([lower, upper]) if np.isfinite(lower).all() else np.zeros((2, len(offsets)))
