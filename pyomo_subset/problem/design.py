"""The sufficient statistics of a regression: centred, scaled and QR-compressed data."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pyomo_subset.problem.compression import compute_centred_factor, extract_upper_triangle
from pyomo_subset.problem.dependencies import (
    Span,
    compute_span,
    factorize_with_pivoting,
    solve_minimum_norm,
)
from pyomo_subset.runtime.blas import limit_blas_threads
from pyomo_subset.runtime.precision import EPSILON, FACTOR_NOISE, OFFSET_NOISE

_QR_ERROR = 4 * EPSILON
_MAX_SCALE = 1e150
_MIN_SINGULAR_RATIO = 1e-6
# From this column count, pivoting costs several factorisations, so independence is tested first.
_MIN_UNPIVOTED_COLUMNS = 256


class LeastSquares(NamedTuple):
    """A fit in the user's units; `coef` has an entry for every encoded column."""

    coef: np.ndarray
    intercept: float
    rss: float


@dataclass(frozen=True, eq=False)
class Design:
    """The compressed data, which determine the least-squares fit on any subset of columns.

    With scaled slopes `a = coef * x_scale / y_scale` and the best intercept,
    `RSS = y_scale**2 * (r0 + |r - R a|**2)`. Any other intercept adds
    `total_weight * (y_mean - x_mean @ coef - intercept)**2`.

    Attributes:
        R: `rank` rows by one column per encoded column, each of norm 1 (0 if constant).
        r: The response's coordinates; `r0 + r @ r` is 1 (0 for a constant response).
        r0: The full model's scaled RSS.
        basis: Independent columns that span the rest; `R[:, basis]` is upper triangular.
        circuits: For each other column, a minimal dependent set that contains it.
        rank_tolerances: Per scaled column, the distance from a span that counts as zero.
        exact_rss: A scaled RSS at or below this is an exact fit.
        ridge: The weight of the ridge term. Its rows are part of `R` and of `x_scale`, so every
            RSS of this Design includes it.
        data_factor: With a ridge term, the rows without it: the triangular factor of the scaled
            columns and response. Otherwise it is empty.
    """

    n: int
    intercept: bool
    total_weight: float
    x_mean: np.ndarray
    x_scale: np.ndarray
    y_mean: float
    y_scale: float
    R: np.ndarray
    r: np.ndarray
    r0: float
    basis: np.ndarray
    circuits: tuple[tuple[int, ...], ...]
    rank_tolerances: np.ndarray
    exact_rss: float
    ridge: float
    data_factor: np.ndarray

    @property
    def rank(self) -> int:
        """The dimension of the columns' span, after the intercept."""
        return len(self.r)

    @property
    def tss(self) -> float:
        """The RSS of the empty model, in the user's units."""
        return self.y_scale**2 * (self.r0 + float(self.r.dot(self.r)))

    def find_dependent_columns(self) -> np.ndarray:
        """Return the indices, possibly repeated, of the columns that may be in a circuit."""
        return np.array([column for circuit in self.circuits for column in circuit], dtype=np.int64)

    def remove_ridge_term(self, fit: LeastSquares) -> LeastSquares:
        """Return `fit` with the RSS of the data's rows alone."""
        if not self.ridge:
            return fit
        ridge_term = self.ridge / (1 + self.ridge) * float(np.sum((fit.coef * self.x_scale) ** 2))
        return fit._replace(rss=max(fit.rss - ridge_term, 0.0))

    def find_independent_columns(self, columns: np.ndarray) -> np.ndarray:
        """Return the indices in `columns` whose columns are not spanned by earlier ones."""
        while self.circuits and (circuits := self.compute_column_span(columns).circuits):
            columns = np.delete(columns, [circuit[-1] for circuit in circuits])
        return columns

    def compute_rank(self, columns: np.ndarray) -> int:
        """Return the rank of the columns at the indices `columns`."""
        if not (self.circuits and self.rank and len(columns)):
            return min(len(columns), self.rank)
        return factorize_with_pivoting(self.R[:, columns], self.rank_tolerances[columns])[-1]

    def compute_column_span(self, columns: np.ndarray) -> Span:
        """Return the span and the circuits of the columns at the indices `columns`."""
        return compute_span(self.R[:, columns], self.rank_tolerances[columns])

    def fit_scaled(self, columns: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the scaled slopes and scaled RSS on the column indices `columns`, by QR.

        A column in the span of earlier ones has slope 0.
        """
        from scipy.linalg import lapack

        columns = np.asarray(columns, dtype=np.int64)
        factor = self._factorize_columns(columns)
        if self.circuits and not _is_clearly_independent(factor, self.rank_tolerances[columns]):
            columns = self.find_independent_columns(columns)
            factor = self._factorize_columns(columns)
        slopes, column_count = np.zeros(self.R.shape[1]), len(columns)
        if column_count:
            slopes[columns] = lapack.dtrtrs(
                factor[:column_count, :column_count], factor[:column_count, -1]
            )[0]
        return slopes, self.r0 + (
            float(factor[column_count, -1]) ** 2 if column_count < self.rank else 0.0
        )

    def _factorize_columns(self, columns: np.ndarray) -> np.ndarray:
        """Return the packed QR factorisation of the columns at `columns` and the response."""
        from scipy.linalg import lapack

        augmented = np.concatenate([self.R.T[columns], self.r[None]]).T
        if not self.rank:
            return augmented
        return lapack.dgeqrf(augmented, lwork=32 * augmented.shape[1], overwrite_a=True)[0]

    def refit_coefficients(self, columns: np.ndarray) -> LeastSquares:
        """Return the least-squares fit on the column indices `columns`, in the user's units."""
        slopes, rss = self.fit_scaled(columns)
        coef = slopes * self.y_scale / self.x_scale
        return LeastSquares(coef, self.y_mean - float(self.x_mean.dot(coef)), rss * self.y_scale**2)

    def compute_rss(self, coef: np.ndarray, intercept: float) -> float:
        """Return the RSS at `coef` and `intercept`, in the user's units."""
        residual = self.r - self.R @ (coef * self.x_scale / self.y_scale)
        offset = self.y_mean - float(self.x_mean @ coef) - intercept
        centered_rss = self.y_scale**2 * (self.r0 + float(residual @ residual))
        return centered_rss + self.total_weight * offset**2

    def estimate_rounding_error(self, fit: LeastSquares) -> float:
        """Return the rounding error of `n log(rss)` at `fit`; 0 for an exact fit.

        Factorising perturbs each unit column by a few epsilons, and so the residual by that times
        the norm of the scaled slopes. About `1 / sqrt(n)` of this lies along the residual.
        """
        if self.is_exact_fit(fit.rss):
            return 0.0
        slopes = fit.coef * self.x_scale
        perturbation = _QR_ERROR * math.hypot(self.y_scale, math.sqrt(slopes.dot(slopes)))
        return 2 * math.sqrt(self.n / fit.rss) * perturbation

    def is_exact_fit(self, rss: float) -> bool:
        """Return whether `rss`, in the user's units, is within rounding error of 0."""
        return rss <= self.exact_rss * self.y_scale**2


def _is_clearly_independent(factor: np.ndarray, tolerances: np.ndarray) -> bool:
    """Return whether the first `len(tolerances)` columns of `factor` are independent.

    Each column's distance from the span of the others must far exceed its entry in `tolerances`.
    """
    from scipy.linalg import lapack

    column_count = len(tolerances)
    if not 0 < column_count <= len(factor):
        return column_count == 0
    inverse, is_singular = lapack.dtrtri(
        extract_upper_triangle(factor[:column_count, :column_count])
    )
    return not is_singular and np.abs(inverse).sum() * tolerances.max() < 1e-3


def compress_design(
    X: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray | None = None,
    intercept: bool = True,
    ridge: float = 0.0,
) -> Design:
    """Return the Design of `X` and `y`, which must be finite, with positive `weights`."""
    with limit_blas_threads(X.size):
        factor, mean = compute_centred_factor(X, y, weights, intercept)
        total_weight = float(len(y) if weights is None else weights.sum())
        return create_design(factor, mean, len(y), total_weight, intercept, ridge)


def create_design(
    factor: np.ndarray, mean: np.ndarray, n: int, total_weight: float, intercept: bool, ridge: float
) -> Design:
    """Return the Design of the centred columns and response whose triangular factor is `factor`."""
    scale = np.hypot.reduce(factor, axis=0, initial=0.0)
    offset = np.abs(mean) * math.sqrt(total_weight)
    is_constant = scale <= OFFSET_NOISE * offset
    scale[is_constant] = 1.0
    if not (np.isfinite(scale).all() and 1 / _MAX_SCALE < scale[-1] < _MAX_SCALE):
        raise ValueError(
            "The data's sums of squares are outside the float64 range. Rescale: y must "
            f"vary by between {1 / _MAX_SCALE:g} and {_MAX_SCALE:g}."
        )
    normalized = np.where(is_constant, 0.0, factor / scale)
    data_factor = np.empty((0, normalized.shape[1]))
    if ridge:
        ridge_rows = np.diag(np.sqrt(ridge) * ~is_constant)[:-1]
        norms = np.append(np.full(len(ridge_rows), np.sqrt(1 + ridge)), 1.0)
        data_factor = normalized / norms
        stacked = np.vstack([data_factor, ridge_rows / norms])
        normalized = np.asarray(np.linalg.qr(stacked, mode="r"))
        scale *= norms
    tolerances = FACTOR_NOISE + OFFSET_NOISE * np.where(is_constant, 0.0, offset / scale)
    column_count = normalized.shape[1] - 1
    if (ridge or column_count >= _MIN_UNPIVOTED_COLUMNS) and _is_clearly_independent(
        normalized[:, :-1], tolerances[:-1]
    ):
        span = Span(
            np.eye(len(normalized), column_count),
            normalized[:column_count, :-1],
            np.arange(column_count),
            (),
        )
    else:
        span = compute_span(normalized[:, :-1], tolerances[:-1])
    r = span.Q.T @ normalized[:, -1]
    r0 = float(((normalized[:, -1] - span.Q @ r) ** 2).sum())
    return Design(
        n=n,
        intercept=intercept,
        total_weight=total_weight,
        x_mean=mean[:-1],
        x_scale=scale[:-1],
        y_mean=float(mean[-1]),
        y_scale=float(scale[-1]),
        R=span.R,
        r=r,
        r0=r0,
        basis=span.basis,
        circuits=span.circuits,
        rank_tolerances=tolerances[:-1],
        exact_rss=_compute_exact_fit_threshold(span.R, r, r0, tolerances),
        ridge=ridge,
        data_factor=data_factor,
    )


def _compute_exact_fit_threshold(
    R: np.ndarray, r: np.ndarray, r0: float, tolerances: np.ndarray
) -> float:
    """Return the squared rounding error of a residual: of y, and of each column times its slope.

    Near-dependent directions are truncated, because their large slopes would classify a true
    residual as rounding error. The slopes are needed only if the full model is almost exact.
    """
    error = tolerances[-1]
    if R.size and r0 < 1e-8:
        slopes = solve_minimum_norm(R, r, _MIN_SINGULAR_RATIO)
        error += np.linalg.norm(slopes * tolerances[:-1])
    return float(error**2)
