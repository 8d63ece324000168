"""Least squares on a given set of rows, reusing the cross products of the previous set."""

from typing import NamedTuple

import numpy as np

from pyomo_subset.lts.heuristic.concentration import (
    FIX_COLUMNS,
    REUSE_GRAM,
    run_concentration_steps,
)
from pyomo_subset.lts.heuristic.multistart import MultistartSearch, TrimmedCandidates
from pyomo_subset.lts.heuristic.regression import DEPENDENCE_TOLERANCE
from pyomo_subset.lts.heuristic.workspace import allocate_workspaces, build_term_closures
from pyomo_subset.runtime.precision import OFFSET_NOISE


class RowSubsetFit(NamedTuple):
    """A least-squares fit, in the units of `Z`.

    Attributes:
        rows: Whether each row was fitted.
        mask: Whether each column of `Z` is in the model.
        size: The model's size.
        residuals: The residual of every row, fitted or not.
        rss: The RSS of `rows`; at least that of rounding error, so that it has a logarithm.
    """

    rows: np.ndarray
    mask: np.ndarray
    size: int
    residuals: np.ndarray
    rss: float

    @property
    def row_count(self) -> int:
        """The number of fitted rows."""
        return int(np.count_nonzero(self.rows))

    def to_candidates(self) -> TrimmedCandidates:
        """Return a copy as a TrimmedCandidates of length 1."""
        return TrimmedCandidates(self.rows[None].copy(), self.mask[None].copy(), np.zeros(1))


class RowSubsetFitter:
    """One workspace for fits of at most `max_size` on the data of `search`.

    Attributes:
        rounding_error: Residuals of `Z` up to this are those of an exact fit.
    """

    def __init__(self, search: MultistartSearch, max_size: int) -> None:
        self.search, self.problem, self.thread_pool = search, search.problem, search.thread_pool
        self.Z, self.max_size = search.scaled_data.Z, max_size
        self.closures = build_term_closures(search.problem, max_size)
        offsets = np.abs(search.scaled_data.center) / search.scaled_data.scale
        self.rounding_error = 1e-10 + 16 * OFFSET_NOISE * float(offsets.max())
        self._workspaces = allocate_workspaces(self.Z, self.closures, False)
        self._flags = 0

    def compute_size(self, mask: np.ndarray) -> int:
        """Return the size of the model `mask`."""
        return self.problem.search_ranks.compute_size(self.search.find_terms(mask))

    def count_degrees_of_freedom(self, fit: RowSubsetFit) -> int:
        """Return the residual degrees of freedom of `fit`, or 1 if it has none."""
        return max(fit.row_count - fit.size - self.problem.dataset.intercept, 1)

    def fit_rows(
        self, rows: np.ndarray, mask: np.ndarray, size_limit: int | None = None
    ) -> RowSubsetFit:
        """Fit `rows` on the columns `mask`, or on the best found from it within `size_limit`."""
        closures, flags, mask = self.closures, self._flags, mask.copy()
        if size_limit is None:
            flags |= FIX_COLUMNS
        else:
            closures = closures._replace(
                size_limit=size_limit, allows_all_terms=size_limit >= self.problem.full_size
            )
        start = rows[None].copy(), mask[None], np.empty(1)
        run_concentration_steps(
            *self._workspaces, closures, *start, 1, 1, flags, self.thread_pool.deadline.stop_flag
        )
        self._flags = REUSE_GRAM
        residuals = self._workspaces[1].residuals.copy()
        rss = self.compute_rss(residuals, rows)
        return RowSubsetFit(rows, mask, self.compute_size(mask), residuals, rss)

    def compute_rss(self, residuals: np.ndarray, rows: np.ndarray) -> float:
        """Return the sum of squared `residuals` over `rows`, or that of rounding error if more."""
        fitted = residuals[rows]
        return max(float(fitted @ fitted), len(fitted) * self.rounding_error**2)

    def compute_hat_values(self, fit: RowSubsetFit, indices: np.ndarray) -> np.ndarray:
        """Return `z' inv(Z'Z) z` for the rows z at `indices`, with the Z that `fit` used."""
        gram, columns = self._workspaces[0], fit.mask.nonzero()[0]
        if not (len(indices) and len(columns)):
            return np.zeros(len(indices))
        if not (gram.is_cached[columns].all() and np.array_equal(gram.kept, fit.rows)):
            self.fit_rows(fit.rows, fit.mask)
        products = gram.products[gram.column_slots[columns]][:, columns]
        norms = np.sqrt(np.maximum(products.diagonal(), DEPENDENCE_TOLERANCE))
        # The ridge gives a large value to a row in a direction that `fit` does not determine.
        regularized = products / norms / norms[:, None] + 100 * DEPENDENCE_TOLERANCE * np.eye(
            len(columns)
        )
        data = self.Z[np.ix_(indices, columns)] / norms
        return np.abs(np.einsum("ij,ji->i", data, np.linalg.solve(regularized, data.T)))
