"""A Design whose loss is a deviance, which needs the rows."""

from dataclasses import dataclass, replace

import numpy as np

from pyomo_subset.data.dataset import Dataset
from pyomo_subset.problem.design import Design, LeastSquares, compress_design
from pyomo_subset.problem.glm.families import FAMILIES
from pyomo_subset.problem.glm.newton import Observations, minimize_deviance
from pyomo_subset.runtime.blas import limit_blas_threads

# Merging copies the rows, so it must remove at least this fraction of them.
_MIN_MERGED_FRACTION = 0.05
# Replaces an infinite linear predictor; its exponential is finite.
_MAX_PREDICTOR = 700.0


@dataclass(frozen=True, eq=False, kw_only=True)
class GLMDesign(Design):
    """The rows of a logistic or Poisson regression. Every RSS of this Design is a deviance.

    `R`, `basis` and `circuits` describe the columns' dependencies, as for least squares. `r` has
    no meaning. `y_scale**2` is the unit of a scaled deviance, and `r0` a lower bound on it.

    Attributes:
        observations: The distinct rows' mean responses, total weights and offsets.
        X: Their columns, `(x - x_mean) / x_scale`, in column-major order; 0 if constant.
        min_deviance: The deviance within identical rows, which no model explains.
        null_fit: The fit of the empty model.
        column_prices: A non-negative amount that each selected column adds to a refit's RSS.
    """

    observations: Observations
    X: np.ndarray
    min_deviance: float
    null_fit: LeastSquares
    column_prices: np.ndarray

    @property
    def tss(self) -> float:
        """The deviance of the empty model."""
        return self.null_fit.rss

    @property
    def ridge_weight(self) -> float:
        """The ridge term's weight on the squared slopes of `X`."""
        return self.ridge / (1 + self.ridge)

    def add_prices(self, column_prices: np.ndarray) -> "GLMDesign":
        """Return this design with `column_prices`, in units of the deviance."""
        unit = self.y_scale**2 + float(column_prices.sum())
        return replace(
            self, column_prices=column_prices, y_scale=unit**0.5, r0=self.min_deviance / unit
        )

    def compute_predictor(self, coef: np.ndarray, intercept: float) -> np.ndarray:
        """Return each distinct row's linear predictor without its offset."""
        return self.X @ (coef * self.x_scale) + (intercept + self.x_mean @ coef)

    def select_model_matrix(self, columns: np.ndarray) -> np.ndarray:
        """Return a column of ones if there is an intercept, then the `columns` of `X`."""
        matrix = np.empty((self.intercept + len(columns), len(self.X)))
        matrix[: int(self.intercept)] = 1.0
        np.take(self.X.T, columns, axis=0, out=matrix[int(self.intercept) :], mode="clip")
        return matrix.T

    def scale_coefficients(self, fit: LeastSquares, columns: np.ndarray) -> np.ndarray:
        """Return `fit` as coefficients of `select_model_matrix(columns)`."""
        intercept = [fit.intercept + self.x_mean @ fit.coef] if self.intercept else []
        return np.append(intercept, (fit.coef * self.x_scale)[columns])

    def unscale_coefficients(
        self, scaled: np.ndarray, columns: np.ndarray, deviance: float = 0.0
    ) -> LeastSquares:
        """Return the inverse of `scale_coefficients`, with `deviance` as its RSS."""
        coef = np.zeros(len(self.x_scale))
        coef[columns] = scaled[int(self.intercept) :] / self.x_scale[columns]
        intercept = float(scaled[0] - self.x_mean @ coef) if self.intercept else 0.0
        return LeastSquares(coef, intercept, deviance)

    def refit_coefficients(
        self, columns: np.ndarray, start: LeastSquares | None = None
    ) -> LeastSquares:
        """Return the maximum-likelihood fit on `columns`, by Newton's method from `start`."""
        constant = self.min_deviance + float(self.column_prices[columns].sum())
        columns = self.find_independent_columns(columns)
        ridge_weights = np.full(self.intercept + len(columns), self.ridge_weight)
        ridge_weights[: int(self.intercept)] = 0.0
        with limit_blas_threads(len(self.X) * len(ridge_weights)):
            scaled, deviance = minimize_deviance(
                self.observations,
                self.select_model_matrix(columns),
                ridge_weights,
                [self.scale_coefficients(fit, columns) for fit in (self.null_fit, start) if fit],
            )
        return self.unscale_coefficients(scaled, columns, deviance + constant)

    def compute_rss(self, coef: np.ndarray, intercept: float) -> float:
        """Return the deviance and the ridge term at `coef` and `intercept`, in the user's units."""
        slopes, predictor = coef * self.x_scale, self.compute_predictor(coef, intercept)
        deviance = self.observations.compute_deviance(predictor) + self.min_deviance
        return deviance + self.ridge_weight * float(slopes @ slopes)


@limit_blas_threads()
def create_glm_design(dataset: Dataset, ridge: float) -> GLMDesign:
    """Return the GLMDesign of `dataset`, which must have a family."""
    row_count, column_count = dataset.X.shape
    compressed = compress_design(dataset.X, dataset.y, dataset.weights, dataset.intercept, ridge)
    observations = Observations(
        FAMILIES[str(dataset.family)],
        dataset.y,
        np.ones(row_count) if dataset.weights is None else dataset.weights,
        np.zeros(row_count) if dataset.offset is None else dataset.offset,
    )
    X = np.subtract(dataset.X, compressed.x_mean, order="F")
    X *= compressed.R.any(axis=0) / compressed.x_scale
    X, merged, min_deviance = _merge_identical_rows(X, observations)
    start = LeastSquares(np.zeros(column_count), observations.estimate_intercept(), 0.0)
    design = GLMDesign(
        **vars(compressed),
        observations=merged,
        X=X,
        min_deviance=min_deviance,
        null_fit=start,
        column_prices=np.zeros(column_count),
    )
    null_fit = design.refit_coefficients(np.arange(0))
    unit = max(null_fit.rss, 1.0)
    return replace(
        design, null_fit=null_fit, y_scale=unit**0.5, r0=design.min_deviance / unit, exact_rss=0.0
    )


def _merge_identical_rows(
    X: np.ndarray, observations: Observations
) -> tuple[np.ndarray, Observations, float]:
    """Return one row for each distinct row of `X` and offset, and the deviance within them."""
    family, y, weights, offset = observations
    hashes = offset + X @ np.cos(np.arange(X.shape[1]) + 0.5)
    max_count = (1 - _MIN_MERGED_FRACTION) * len(y)
    if np.count_nonzero(np.diff(np.sort(hashes))) >= max_count:
        return X, observations, 0.0
    _, first_rows, groups = np.unique(hashes, return_index=True, return_inverse=True)
    representatives = first_rows[groups]
    if not all(np.array_equal(column[representatives], column) for column in (offset, *X.T)):
        return X, observations, 0.0
    total_weights = np.bincount(groups, weights)
    means = np.bincount(groups, weights * y) / total_weights
    eta = np.clip(family.compute_link(means), -_MAX_PREDICTOR, _MAX_PREDICTOR)
    within = float(weights @ family.compute_deviances(y, eta[groups]))
    merged = Observations(family, means, total_weights, offset[first_rows])
    return np.asfortranarray(X[first_rows]), merged, max(within, 0.0)
