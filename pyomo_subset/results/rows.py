"""Read a Fit's columns from the data that it shares with the caller, and detect changes to them."""

import functools
import random
import weakref
from collections.abc import Container
from typing import Any

import numpy as np

from pyomo_subset.data.dataset import Dataset
from pyomo_subset.data.uncopied import is_sparse_matrix

# By Dataset and key, so that the Fits of one search read each column once. A key is a column's
# index, or the name of a vector.
_recorded_checksums: weakref.WeakKeyDictionary[Dataset, dict[int | str, int]] = (
    weakref.WeakKeyDictionary()
)
# A block of this shape stays in the cache.
_BLOCK_ROWS, _BLOCK_COLUMNS = 4096, 16
# Up to this size, one call for all columns is faster than a call for each Fit of a search.
_MAX_SMALL_CELLS = 10_000
_SWAPPED_FLOAT = np.dtype(float).newbyteorder()


def record_checksums(dataset: Dataset, columns: np.ndarray) -> None:
    """Store the checksums of the vectors and `columns` of `dataset`, unless they have one."""
    checksums = _recorded_checksums.setdefault(dataset, {})
    row_count, column_count = dataset.X.shape
    if not checksums and row_count * column_count <= _MAX_SMALL_CELLS:
        columns = np.arange(column_count)
    checksums |= _compute_checksums(dataset, columns, checksums)


def read_columns(dataset: Dataset, columns: np.ndarray) -> np.ndarray:
    """Return a dense copy of `columns`.

    Raises:
        ValueError: If they or the vectors have changed since `record_checksums`.
    """
    checksums = _recorded_checksums.setdefault(dataset, {})
    for key, checksum in _compute_checksums(dataset, columns).items():
        if checksums.setdefault(key, checksum) != checksum:
            name = key if isinstance(key, str) else f"Column {dataset.schema.columns[key]!r}"
            raise ValueError(
                f"{name} was modified in place after the fit, and a Fit keeps no copy. Fit again, "
                "or pass the original values to fit.attach_data(X, y)."
            )
    matrix: Any = dataset.X[:, columns]
    return np.asarray(matrix.toarray() if is_sparse_matrix(matrix) else matrix, dtype=float)


def _compute_checksums(
    dataset: Dataset, columns: np.ndarray, skipped_keys: Container[int | str] = ()
) -> dict[int | str, int]:
    """Return the checksums of the vectors and `columns` of `dataset`, except `skipped_keys`."""
    checksums: dict[int | str, int] = {}
    for name in ("y", "weights", "offset"):
        if name not in skipped_keys and (vector := getattr(dataset, name)) is not None:
            [checksums[name]] = _hash_columns(vector[:, None], slice(None))
    X: Any = dataset.X
    indexes = [index for index in columns.tolist() if index not in skipped_keys]
    for start in range(0, len(indexes), _BLOCK_COLUMNS):
        keys = indexes[start : start + _BLOCK_COLUMNS]
        source = (X[:, keys].toarray(), slice(None)) if is_sparse_matrix(X) else (X, keys)
        checksums.update(zip(keys, _hash_columns(*source), strict=True))
    return checksums


def _hash_columns(matrix: np.ndarray, columns: list[int] | slice) -> list[int]:
    """Return for each of `columns` a sum of its bit patterns times odd weights, modulo 2**64.

    An odd weight is invertible, so a change to one entry always changes the sum. The bytes are
    reversed because two changes to the highest bit cancel, and that must not be the sign.
    """
    weights = _create_row_weights()
    hashes: Any = 0
    for start in range(0, len(matrix), _BLOCK_ROWS):
        bits = matrix[start : start + _BLOCK_ROWS, columns].astype(_SWAPPED_FLOAT).view(np.uint64)
        hashes = (hashes + weights[: len(bits)].dot(bits)) * weights[-1]
    return hashes.tolist()


@functools.cache
def _create_row_weights() -> np.ndarray:
    """Return a pseudo-random odd weight for each row of a block, and one for the block order."""
    return np.frombuffer(random.Random(0).randbytes(8 * (_BLOCK_ROWS + 1)), np.uint64) | 1
