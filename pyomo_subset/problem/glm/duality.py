"""Lower bounds on the deviances of models near a fit, from one factorisation of the rows.

A Newton step towards a model gives means m whose residuals `y - m` satisfy that model's score
equations. By convexity, the deviance's tangent plane at m is then a lower bound for the model.
"""

import numpy as np

from pyomo_subset.problem.design import LeastSquares
from pyomo_subset.problem.glm.design import GLMDesign
from pyomo_subset.problem.glm.newton import factorize_quadratic_model

# A predictor step below 1 keeps the linearised means within the range of both families.
_MAX_PREDICTOR_STEP = 0.9
# In units of the deviance; it covers the error of the score equations.
_BOUND_MARGIN = 0.01
# Nearly dependent columns have large coefficients, which would magnify that error.
_MIN_SINGULAR_RATIO = 1e-5


class NeighborBounds:
    """The quadratic model of the deviance at `fit`, the maximum-likelihood fit on `columns`."""

    def __init__(self, design: GLMDesign, columns: np.ndarray, fit: LeastSquares) -> None:
        self._design, self._columns = design, columns
        all_columns = np.arange(design.X.shape[1])
        self._X = design.select_model_matrix(all_columns)
        self._coef = design.scale_coefficients(fit, all_columns)
        self._factor, self._residuals, self._variances = factorize_quadratic_model(
            design.observations, self._X, self._X @ self._coef
        )

    def compute_bound(self, columns: np.ndarray) -> float:
        """Return a lower bound on the RSS of `design.refit_coefficients(columns)`."""
        design, coef, R = self._design, self._coef, self._factor[:, :-1]
        family, y, weights, offset = design.observations
        free = np.append(np.arange(int(design.intercept)), columns + design.intercept)
        ridge_roots = np.sqrt(design.ridge_weight) * (free >= design.intercept)
        response = np.append(self._factor[:, -1] + R @ coef, np.zeros(len(free)))
        matrix, step = np.vstack([R[:, free], np.diag(ridge_roots)]), -coef
        solution, _, rank, _ = np.linalg.lstsq(matrix, response, rcond=_MIN_SINGULAR_RATIO)
        if rank < len(free):
            return 0.0
        step[free] += solution
        predictor_step = sum((self._X[:, j] * step[j] for j in step.nonzero()[0]), np.zeros(len(y)))
        length = _MAX_PREDICTOR_STEP / np.abs(predictor_step).max(initial=_MAX_PREDICTOR_STEP)
        if not np.isin(columns, self._columns).all():
            # The fit satisfies only a submodel's equations, so no shorter step is valid.
            length = 1.0
        residuals = self._residuals - length * self._variances * predictor_step
        with np.errstate(invalid="ignore"):
            predictor = family.compute_link(y - residuals) - offset
        if not np.isfinite(predictor).all():
            return 0.0
        bound = design.observations.compute_deviance(predictor) + design.min_deviance
        bound += 2 * (weights * residuals) @ predictor
        bound -= np.sum((ridge_roots * (coef + length * step)[free]) ** 2)
        return max(float(bound) - _BOUND_MARGIN, 0.0)
