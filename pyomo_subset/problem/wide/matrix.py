"""The weighted, centred columns of unit length, as an operator on the user's own matrix."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pyomo_subset.data.dataset import Dataset
from pyomo_subset.data.rows import check_finite
from pyomo_subset.data.uncopied import is_sparse_matrix
from pyomo_subset.runtime.cancellation import raise_if_cancelled
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.precision import OFFSET_NOISE
from pyomo_subset.runtime.thread_pool import ThreadPool

T = TypeVar("T")
# The columns of one block: its products stay in the cache, and it is cancelled promptly.
_BLOCK_COLUMNS = 4096
_MIN_THREADED_CELLS = 4_000_000
_MAX_COPIED_CELLS = 1 << 22
# Outside this range, a sum of squares may have underflowed or overflowed.
_MIN_SQUARE, _MAX_SQUARE = 1e-280, 1e280
# A float64 copy of this many rows and cells stays in the cache.
_TILE_ROWS, _TILE_CELLS = 128, 1 << 16
# Up to this ratio of a column's offset to its spread, a product needs no shift.
_MAX_UNSHIFTED_OFFSET = 16.0


class ColumnBlock(NamedTuple):
    """Standardized columns: row j of `values`, less `offsets[j]` times the unit constant column.

    `values` is dense with zero `offsets`, or sparse.
    """

    values: Any
    offsets: np.ndarray

    def compute_gram(self, other: "ColumnBlock") -> np.ndarray:
        """Return the inner products of these columns, by row, with those of `other`."""
        gram = self.values @ other.values.T
        if is_sparse_matrix(gram):
            return gram.toarray() - np.outer(self.offsets, other.offsets)
        return gram


class StandardizedMatrix(ABC):
    """Column j is `sqrt(weights) * (X[:, j] - means[j]) / scales[j]`, or 0 if it is constant.

    Attributes:
        constant_column: `sqrt(weights)`, scaled to unit length.
        correlations: The products of the columns with the `response` of the constructor.
        term_widths: Each term's number of columns; 0 for a factor with one level.
        term_starts: Each term's first column, and then the column count.
    """

    means: np.ndarray
    scales: np.ndarray
    is_constant: np.ndarray
    correlations: np.ndarray

    def __init__(self, dataset: Dataset, thread_count: int) -> None:
        self._X: Any = dataset.X
        self.row_count, self.column_count = self._X.shape
        self._intercept = dataset.intercept
        self._weights = np.ones(self.row_count) if dataset.weights is None else dataset.weights
        self._root_weights, self._total_weight = np.sqrt(self._weights), self._weights.sum()
        self.constant_column = self._root_weights / np.sqrt(self._total_weight)
        self._thread_count = thread_count if self._X.size >= _MIN_THREADED_CELLS else 1
        term_of_column = dataset.schema.term_of_column
        self.term_widths = np.bincount(term_of_column, minlength=len(dataset.schema.terms))
        self.term_starts = np.append(0, np.cumsum(self.term_widths))
        first_terms = [0, *np.unique(term_of_column[_BLOCK_COLUMNS::_BLOCK_COLUMNS]).tolist()]
        self._term_blocks = list(map(slice, first_terms, [*first_terms[1:], len(self.term_widths)]))

    def map_blocks(self, task: Callable[[slice, slice], T]) -> list[T]:
        """Return `task(terms, columns)` for consecutive blocks of whole terms, on all threads."""

        def run_task(terms: slice) -> T:
            return task(terms, slice(self.term_starts[terms.start], self.term_starts[terms.stop]))

        return ThreadPool(self._thread_count, Deadline()).map(run_task, self._term_blocks)

    def get_term_columns(self, terms: np.ndarray) -> np.ndarray:
        """Return the column indices of the term indices `terms`, in that order."""
        starts, counts = self.term_starts[terms], self.term_widths[terms]
        return np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())

    def sum_by_term(self, values: np.ndarray, terms: slice = slice(None)) -> np.ndarray:
        """Sum the last axis of `values`, which is over the columns of `terms`, by term."""
        widths = self.term_widths[terms]
        if (widths == 1).all():
            return values
        sums = np.zeros((*values.shape[:-1], len(widths)))
        if widths.any():
            starts = (np.cumsum(widths) - widths)[widths > 0]
            sums[..., widths > 0] = np.add.reduceat(values, starts, axis=-1)
        return sums

    @abstractmethod
    def multiply_block(self, vectors: np.ndarray, columns: slice) -> np.ndarray:
        """Return the products of each row of `vectors` with the standardized `columns`."""

    @abstractmethod
    def take_columns(self, columns: np.ndarray) -> ColumnBlock:
        """Return the standardized columns at the indices `columns`."""

    @abstractmethod
    def take_raw_columns(self, columns: np.ndarray) -> np.ndarray:
        """Return `X[:, columns]` as a dense float64 array."""

    def compute_full_gram(self) -> np.ndarray:
        """Return the Gram matrix of all columns."""
        block = self.take_columns(np.arange(self.column_count))
        return block.compute_gram(block)

    def _set_scales(self, means: np.ndarray, scales: np.ndarray) -> None:
        self.is_constant = scales <= OFFSET_NOISE * np.abs(means) * np.sqrt(self._total_weight)
        self.means, self.scales = means, np.where(self.is_constant, 1.0, scales)
        self._inverse_scales = ~self.is_constant / self.scales

    def _check_column(self, dataset: Dataset, column: int) -> None:
        name = dataset.schema.columns[column]
        check_finite(self.take_raw_columns(np.array([column])), [name], dataset.rows)


class DenseMatrix(StandardizedMatrix):
    """An array of any real type. A mean is a shift, which is subtracted first, plus a remainder.

    The shifts are the heaviest row, so a column's offset causes no cancellation in later sums.
    """

    def __init__(self, dataset: Dataset, response: np.ndarray, thread_count: int) -> None:
        super().__init__(dataset, thread_count)
        self._shifts = np.zeros(self.column_count)
        if self._intercept:
            self._shifts[:] = self._X[self._weights.argmax()]
        vectors = np.array([self._weights / self._total_weight, self._root_weights * response])
        sums = np.hstack(self.map_blocks(lambda _, columns: self._sum_moments(vectors, columns)))
        squares = sums[2]
        with np.errstate(all="ignore"):
            self._remainders = sums[0] * self._intercept
            scales = np.sqrt(np.maximum(squares - self._total_weight * self._remainders**2, 0.0))
            out_of_range = np.flatnonzero(~((squares > _MIN_SQUARE) & (squares < _MAX_SQUARE)))
            for column in out_of_range[~np.isfinite(sums[0, out_of_range])]:
                self._check_column(dataset, column)
        step = max(_MAX_COPIED_CELLS // self.row_count, 1)
        for start in range(0, len(out_of_range), step):
            indices = out_of_range[start : start + step]
            values = self._take_centred(slice(None), indices)
            is_nonzero = values.any(axis=0)
            scales[indices[is_nonzero]] = np.hypot.reduce(values[:, is_nonzero], axis=0)
        self._set_scales(self._shifts + self._remainders, scales)
        offsets = np.abs(self.means) * np.sqrt(self._total_weight) * self._inverse_scales
        is_contiguous = self._X.flags.c_contiguous or self._X.flags.f_contiguous
        self._needs_tiles = (
            self._X.dtype != float or not is_contiguous or offsets.max() > _MAX_UNSHIFTED_OFFSET
        )
        self.correlations = (sums[1] - self._remainders * vectors[1].sum()) * self._inverse_scales

    def multiply_block(self, vectors: np.ndarray, columns: slice) -> np.ndarray:
        """Return the products of each row of `vectors` with the standardized `columns`."""
        weighted = vectors * self._root_weights
        if self._intercept:
            # A product with a centred vector does not depend on the column's offset.
            weighted -= np.outer(weighted.sum(axis=1), self._weights / self._total_weight)
        if self._needs_tiles:
            products = np.zeros((len(vectors), columns.stop - columns.start))
            for rows, tile_columns, tile in self._generate_shifted_tiles(columns):
                products[:, tile_columns] += weighted[:, rows] @ tile
        else:
            products = weighted @ self._X[:, columns]
        products *= self._inverse_scales[columns]
        return products

    def take_columns(self, columns: np.ndarray) -> ColumnBlock:
        """Return the standardized columns at the indices `columns`."""
        values = self._take_centred(slice(None), columns)
        values *= self._inverse_scales[columns]
        return ColumnBlock(values.T, np.zeros(len(columns)))

    def take_raw_columns(self, columns: np.ndarray) -> np.ndarray:
        """Return `X[:, columns]` as a dense float64 array."""
        return self._X[:, columns].astype(float, copy=False)

    def compute_full_gram(self) -> np.ndarray:
        """Return the Gram matrix of all columns, from a few rows at a time."""
        gram = np.zeros((self.column_count, self.column_count))
        step = max(_MAX_COPIED_CELLS // self.column_count, 1)
        for start in range(0, self.row_count, step):
            raise_if_cancelled()
            values = self._take_centred(slice(start, start + step), slice(None))
            values *= self._inverse_scales
            gram += values.T @ values
        return gram

    def _take_centred(self, rows: slice, columns: np.ndarray | slice) -> np.ndarray:
        values = self._X[rows, columns] - self._shifts[columns]
        values -= self._remainders[columns]
        values *= self._root_weights[rows, None]
        return values

    def _sum_moments(self, vectors: np.ndarray, columns: slice) -> np.ndarray:
        """Return the shifted columns' products with `vectors`, and then their weighted squares."""
        sums = np.zeros((len(vectors) + 1, columns.stop - columns.start))
        with np.errstate(all="ignore"):
            for rows, tile_columns, tile in self._generate_shifted_tiles(columns):
                for index, vector in enumerate(vectors):
                    sums[index, tile_columns] += vector[rows] @ tile
                sums[-1, tile_columns] += self._weights[rows] @ np.square(tile, out=tile)
        return sums

    def _generate_shifted_tiles(self, columns: slice) -> Iterator[tuple[slice, slice, np.ndarray]]:
        """Yield rows, columns within `columns`, and their shifted entries, in a reused buffer."""
        X, shifts = self._X[:, columns], self._shifts[columns]
        is_row_major = abs(X.strides[1]) <= abs(X.strides[0])
        height = min(self.row_count, _TILE_ROWS if is_row_major else _TILE_CELLS // 16)
        width = _TILE_CELLS // height
        buffer = np.empty((height, width), order="C" if is_row_major else "F")
        for first_row in range(0, self.row_count, height):
            for first_column in range(0, len(shifts), width):
                rows = slice(first_row, first_row + height)
                tile_columns = slice(first_column, first_column + width)
                source = X[rows, tile_columns]
                tile = buffer[: source.shape[0], : source.shape[1]]
                np.copyto(tile, source)
                tile -= shifts[tile_columns]
                yield rows, tile_columns, tile


class SparseMatrix(StandardizedMatrix):
    """A SciPy CSC matrix. A scaled sparse copy is kept, and centring is a rank-one correction.

    Only a column without zeros can have an offset far above its spread; it is centred in the copy.
    """

    def __init__(self, dataset: Dataset, response: np.ndarray, thread_count: int) -> None:
        super().__init__(dataset, thread_count)
        values = self._X.T.astype(float)
        values.sum_duplicates()
        entry_counts = np.diff(values.indptr)
        entry_columns = np.repeat(np.arange(self.column_count), entry_counts)
        for column in entry_columns[~np.isfinite(values.data)][:1]:
            self._check_column(dataset, column)

        def sum_by_column(entries: np.ndarray) -> np.ndarray:
            return np.bincount(entry_columns, entries, self.column_count).astype(float)

        weights, is_full = self._weights[values.indices], entry_counts == self.row_count
        fractions = weights * (self._intercept / self._total_weight)
        shifts = sum_by_column(fractions * values.data) * is_full
        values.data -= shifts[entry_columns]
        # Dividing by the magnitudes keeps the squares within the float64 range.
        magnitudes = sum_by_column(np.abs(values.data))
        magnitudes[magnitudes == 0] = 1.0
        values.data /= magnitudes[entry_columns]
        remainders = sum_by_column(fractions * values.data)
        zero_weights = np.maximum(self._total_weight - sum_by_column(weights), 0.0) * ~is_full
        squares = sum_by_column(weights * (values.data - remainders[entry_columns]) ** 2)
        scales = np.sqrt(squares + zero_weights * remainders**2) * magnitudes
        self._set_scales(shifts + remainders * magnitudes, scales)
        factors = magnitudes * self._inverse_scales
        values.data *= np.sqrt(weights) * factors[entry_columns]
        self._block = ColumnBlock(values, remainders * factors * np.sqrt(self._total_weight))
        self.correlations = self.multiply_block(response[None], slice(None))[0]

    def multiply_block(self, vectors: np.ndarray, columns: slice) -> np.ndarray:
        """Return the products of each row of `vectors` with the standardized `columns`."""
        values, offsets = self._block
        products = np.ascontiguousarray((values[columns] @ vectors.T).T)
        return products - np.outer(vectors @ self.constant_column, offsets[columns])

    def take_columns(self, columns: np.ndarray) -> ColumnBlock:
        """Return the standardized columns at the indices `columns`."""
        return ColumnBlock(self._block.values[columns], self._block.offsets[columns])

    def take_raw_columns(self, columns: np.ndarray) -> np.ndarray:
        """Return `X[:, columns]` as a dense float64 array."""
        return self._X[:, columns].toarray().astype(float, copy=False)
