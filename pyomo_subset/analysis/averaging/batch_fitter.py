"""Newton's method on many small GLMs at once; singly, their time is mostly Python overhead."""

import numpy as np

from pyomo_subset.problem.design import LeastSquares
from pyomo_subset.problem.glm.design import GLMDesign

# Rows times squared columns: the products of all pairs of columns are stored.
_MAX_PRODUCT_CELLS = 2_000_000
# The normal equations need every scaled column at least this far from the span of the others.
_MIN_DISTANCE = 1e-3
_MAX_ITERATIONS, _MAX_DECREASE = 8, 1e-9
_MAX_PREDICTOR = 100.0


def can_fit_batches(design: GLMDesign) -> bool:
    """Return whether `design` is small, and its columns are clearly independent."""
    row_count, column_count = design.X.shape
    if design.circuits or row_count * (column_count + 1) ** 2 > _MAX_PRODUCT_CELLS:
        return False
    return bool(np.abs(design.R[:, design.basis].diagonal()).min() > _MIN_DISTANCE)


class BatchFitter:
    """Takes undamped steps, so the caller must fit the models that do not converge."""

    def __init__(self, design: GLMDesign) -> None:
        self._design, self._columns = design, np.arange(design.X.shape[1])
        X = self._X = design.select_model_matrix(self._columns)
        self._products = np.einsum("ij,ik->ijk", X, X, order="C").reshape(len(X), -1)
        self._ridge_weights = np.full(X.shape[1], design.ridge_weight)
        self._ridge_weights[: int(design.intercept)] = 0.0

    def fit_models(
        self, masks: np.ndarray, starts: list[LeastSquares]
    ) -> list[LeastSquares | None]:
        """Return the fit on each row of the column `masks`, or None where it does not converge."""
        design, columns = self._design, self._columns
        family, y, weights, offset = design.observations
        masks = np.column_stack([np.ones((len(masks), int(design.intercept)), dtype=bool), masks])
        coef = masks * np.array([design.scale_coefficients(fit, columns) for fit in starts])
        pending = np.arange(len(masks))
        for _ in range(_MAX_ITERATIONS):
            steps, decreases = self._compute_steps(masks[pending], coef[pending])
            coef[pending] += steps
            if not len(pending := pending[~(np.abs(decreases) < _MAX_DECREASE)]):
                break
        eta = coef @ self._X.T + offset
        with np.errstate(all="ignore"):
            losses = family.compute_deviances(np.broadcast_to(y, eta.shape), eta) @ weights
        losses += coef**2 @ self._ridge_weights + design.min_deviance
        losses[pending] = np.nan
        return [
            design.unscale_coefficients(row, columns, loss) if loss < np.inf else None
            for row, loss in zip(coef, losses.tolist(), strict=True)
        ]

    def _compute_steps(self, masks: np.ndarray, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each model's Newton step, and the decrease that its quadratic model predicts."""
        family, y, weights, offset = self._design.observations
        eta = (coef @ self._X.T + offset).clip(-_MAX_PREDICTOR, _MAX_PREDICTOR)
        residuals, variances = family.compute_derivatives(y, eta)
        gradients = masks * ((residuals * weights) @ self._X - self._ridge_weights * coef)
        identity = np.eye(masks.shape[1])
        hessians = ((variances * weights) @ self._products).reshape(-1, *identity.shape)
        is_used = masks[:, :, None] & masks[:, None, :]
        hessians = np.where(is_used, hessians + np.diag(self._ridge_weights), identity)
        try:
            steps = np.linalg.solve(hessians, gradients[:, :, None])[:, :, 0]
        except np.linalg.LinAlgError:
            return np.zeros_like(coef), np.full(len(coef), np.inf)
        return steps, (steps * gradients).sum(axis=1)
