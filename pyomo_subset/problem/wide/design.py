"""A Design that keeps the columns, and compresses only those of the subset in question."""

from dataclasses import dataclass, replace

import numpy as np

from pyomo_subset.data.dataset import Dataset
from pyomo_subset.data.uncopied import is_sparse_matrix
from pyomo_subset.problem.design import Design, compress_design
from pyomo_subset.problem.wide.matrix import DenseMatrix, SparseMatrix, StandardizedMatrix
from pyomo_subset.runtime.precision import FACTOR_NOISE

# A column whose squared distance from a span is below this cannot be told from one inside it.
_MIN_SQUARED_DISTANCE = 1e-10


@dataclass(frozen=True, eq=False, kw_only=True)
class WideDesign(Design):
    """The uncompressed data. `R`, `r`, `basis` and `circuits` are empty, and `r0` is a lower bound.

    Attributes:
        matrix: The standardized columns.
        response: The response, standardized in the same way.
    """

    matrix: StandardizedMatrix
    response: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None

    @property
    def tss(self) -> float:
        """The RSS of the empty model, in the user's units."""
        return self.y_scale**2 * float(self.response @ self.response)

    def select_columns(self, columns: np.ndarray) -> Design:
        """Return the compressed Design of the columns at the indices `columns`."""
        X = self.matrix.take_raw_columns(columns)
        return replace(
            compress_design(X, self.y, self.weights, self.intercept, self.ridge), n=self.n
        )

    def find_dependent_columns(self) -> np.ndarray:
        """Return the indices of all columns, since their circuits are unknown."""
        return np.arange(self.matrix.column_count)

    def compute_rank(self, columns: np.ndarray) -> int:
        """Return the rank of the columns at the indices `columns`."""
        return self.select_columns(columns).rank

    def fit_scaled(self, columns: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the scaled slopes and scaled RSS on the column indices `columns`, by QR."""
        design, slopes = self.select_columns(columns), np.zeros(self.matrix.column_count)
        subset_slopes, rss = design.fit_scaled(np.arange(len(columns)))
        slopes[columns] = subset_slopes * self.x_scale[columns] / design.x_scale
        return slopes, rss

    def estimate_gains(self, columns: np.ndarray, max_vector_count: int) -> np.ndarray:
        """Return for each column the fall of the scaled RSS if it alone is added to `columns`.

        That is `(x'e)^2 / (1 + ridge - |Q'x|^2)`, for the residual e and an orthonormal basis Q of
        `columns` with their ridge rows. If Q has over `max_vector_count` vectors, `|Q'x|` is
        omitted, which gives a lower bound from a single product.
        """
        block = self.matrix.take_columns(columns)
        values = block.values.toarray() if is_sparse_matrix(block.values) else block.values
        values = values - np.outer(block.offsets, self.matrix.constant_column)
        _, singular_values, basis = np.linalg.svd(values, full_matrices=False)
        basis *= (singular_values / np.sqrt(singular_values**2 + self.ridge + 1e-24))[:, None]
        residual = self.response - (basis @ self.response) @ basis
        vectors = np.vstack([residual, basis[: len(basis) * (len(basis) <= max_vector_count)]])

        def estimate_block(_: slice, block_columns: slice) -> np.ndarray:
            squares = self.matrix.multiply_block(vectors, block_columns) ** 2
            distances = 1 + self.ridge - squares[1:].sum(axis=0)
            return squares[0] / np.maximum(distances, _MIN_SQUARED_DISTANCE)

        if len(columns) == 0:
            return self.matrix.correlations**2 / (1 + self.ridge)
        gains = np.concatenate(self.matrix.map_blocks(estimate_block))
        gains[columns] = 0.0
        return gains

    def compute_term_costs(self) -> np.ndarray:
        """Return each term's own rank, without the ridge term."""
        starts, plain_design = self.matrix.term_starts, replace(self, ridge=0.0)
        costs = self.matrix.sum_by_term(1.0 - self.matrix.is_constant).astype(np.int64)
        for term in np.flatnonzero(costs > 1):
            costs[term] = plain_design.compute_rank(np.arange(starts[term], starts[term + 1]))
        return costs


def create_wide_design(dataset: Dataset, ridge: float, thread_count: int) -> WideDesign:
    """Return the WideDesign of `dataset`, after one pass over its columns.

    `r0` is the dual bound `2 e'y - e'e - |X'e|^2 / ridge` at the best multiple e of the response.
    """
    y, weights = dataset.y, dataset.weights
    empty = compress_design(np.empty((len(y), 0)), y, weights, dataset.intercept)
    centred = y - empty.y_mean
    centred -= np.average(centred, weights=weights) * dataset.intercept
    response = centred * (1.0 if weights is None else np.sqrt(weights)) / empty.y_scale
    response *= empty.tss > 0
    matrix_type = SparseMatrix if is_sparse_matrix(dataset.X) else DenseMatrix
    matrix = matrix_type(dataset, response, thread_count)
    squared_norm = float(matrix.correlations @ matrix.correlations)
    fields = {
        **vars(empty),
        "x_mean": matrix.means,
        "x_scale": matrix.scales * np.sqrt(1 + ridge),
        "R": np.empty((0, matrix.column_count)),
        "r0": ridge and empty.r0 * ridge / (ridge + squared_norm) * (1 - 1e-9),
        "exact_rss": (FACTOR_NOISE * (not ridge) * 8 + np.sqrt(empty.exact_rss)) ** 2,
        "ridge": ridge,
    }
    return WideDesign(**fields, matrix=matrix, response=response, y=y, weights=weights)
