"""Reduce the rows to one triangular factor by a QR factorisation in cache-sized blocks."""

from itertools import pairwise

import numpy as np

from pyomo_subset.runtime.cancellation import raise_if_cancelled

_BLOCK_CELLS = 1 << 16
_MIN_PANEL_WIDTH = 8
# Rows times squared columns of one call that holds the GIL: about a tenth of a second.
_MAX_BLOCK_WORK = 1 << 30
_MIN_BLOCK_ROWS = 64
# The columns that a large factorisation processes between checks for cancellation.
CANCELLABLE_COLUMNS = 256


def compute_centred_factor(
    X: np.ndarray, y: np.ndarray, weights: np.ndarray | None, intercept: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the R of a QR factorisation of weighted, centred [X, y], and the column means.

    The rounding error of a computed mean is significant for a column with a large offset. The
    constant column is therefore factorised too, and its row of R corrects the means.
    """
    row_count, p = X.shape
    shift = np.zeros(p + 1)
    if intercept:
        normalized_weights = (
            np.full(row_count, 1 / row_count) if weights is None else weights / weights.sum()
        )
        shift[:p], shift[p] = normalized_weights @ X, normalized_weights @ y
    column_count = p + 1 + intercept
    first_block_rows = max(_BLOCK_CELLS // column_count, 2 * column_count)
    block_rows = min(first_block_rows, max(_MAX_BLOCK_WORK // column_count**2, _MIN_BLOCK_ROWS))
    factor = None
    for start, stop in pairwise([0, *range(first_block_rows, row_count, block_rows), row_count]):
        raise_if_cancelled()
        rows = slice(start, stop)
        block = np.empty((column_count, rows.stop - start))
        block[0] = 1.0
        np.subtract(X[rows].T, shift[:p, None], out=block[int(intercept) : -1])
        block[-1] = y[rows] - shift[p]
        if weights is not None:
            block *= np.sqrt(weights[rows])
        factor = _update_factor(factor, block.T)
    assert factor is not None
    if not intercept:
        return factor, shift
    return factor[1:, 1:], shift + factor[0, 1:] / factor[0, 0]


def _update_factor(factor: np.ndarray | None, block: np.ndarray) -> np.ndarray:
    """Return the triangular factor of `factor` stacked on `block`; both are overwritten."""
    from scipy.linalg import lapack

    panel_width = min(max(block.shape[1] // 12, _MIN_PANEL_WIDTH), 32, *block.shape)
    if factor is None:
        if block.size * min(block.shape) > _MAX_BLOCK_WORK:
            # Slower on narrow blocks, but it releases the GIL.
            packed_qr = _factorize_by_panels(block)
        else:
            packed_qr = lapack.dgeqrt(panel_width, block, overwrite_a=True)[0]
        return np.asfortranarray(extract_upper_triangle(packed_qr[: block.shape[1]]))
    return lapack.dtpqrt(0, panel_width, factor, block, overwrite_a=True, overwrite_b=True)[0]


def extract_upper_triangle(matrix: np.ndarray) -> np.ndarray:
    """Return `np.triu(matrix)`, in half of its time on a small matrix."""
    row_count, column_count = matrix.shape
    return np.where(np.arange(row_count)[:, None] <= np.arange(column_count), matrix, 0.0)


def _factorize_by_panels(block: np.ndarray) -> np.ndarray:
    """Overwrite `block` with its packed QR factorisation, left-looking and cancellable."""
    from scipy.linalg import lapack

    householder_scalars = np.empty(0)
    for start in range(0, block.shape[1], CANCELLABLE_COLUMNS):
        panel = block[:, start : start + CANCELLABLE_COLUMNS]
        if start:
            panel[:] = apply_reflectors(block, householder_scalars, panel, "T")
        if start < len(block):
            panel[start:], scalars, *_ = lapack.dgeqrf(panel[start:], lwork=64 * panel.shape[1])
            householder_scalars = np.append(householder_scalars, scalars)
    return block


def apply_reflectors(
    packed_qr: np.ndarray, householder_scalars: np.ndarray, panel: np.ndarray, transpose: str
) -> np.ndarray:
    """Return `Q @ panel` if `transpose` is "N", or `Q.T @ panel` if it is "T"; unless cancelled."""
    from scipy.linalg import lapack

    raise_if_cancelled()
    reflectors = packed_qr[:, : len(householder_scalars)]
    work_size = 64 * (panel.shape[1] + 65)
    return lapack.dormqr("L", transpose, reflectors, householder_scalars, panel, work_size)[0]
