"""Minimise a deviance by damped Newton steps, each a weighted least-squares fit by QR."""

from typing import NamedTuple

import numpy as np

from pyomo_subset.problem.compression import compute_centred_factor
from pyomo_subset.problem.glm.families import Family

# Under separation the deviance converges linearly, by a factor of e in each step.
_MAX_ITERATIONS = 500
_MAX_HALVINGS = 60
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 1e-10, 1e-15
# After a step this small, quadratic convergence leaves an error of about its square.
_PREDICTOR_TOLERANCE = 1e-4
# A floor on the working weights changes the steps, but not their fixed point.
_MIN_RELATIVE_VARIANCE = 1e-15


class Observations(NamedTuple):
    """The response, weight and offset of each row."""

    family: Family
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray

    def compute_deviance(self, predictor: np.ndarray) -> float:
        """Return the weighted deviance at the linear `predictor`, which excludes the offset."""
        return float(self.weights @ self.family.compute_deviances(self.y, predictor + self.offset))

    def estimate_intercept(self) -> float:
        """Return a finite start for the intercept of the model without slopes."""
        total_weight = self.weights.sum()
        mean = max(self.weights @ self.y / total_weight, 1e-12) * (1 - 1e-12)
        shift = self.weights @ self.offset / total_weight
        return float(self.family.compute_link(np.asarray(mean)) - shift)


def minimize_deviance(
    observations: Observations, X: np.ndarray, ridge_weights: np.ndarray, starts: list[np.ndarray]
) -> tuple[np.ndarray, float]:
    """Return the b that minimises `deviance(X b) + ridge_weights @ b**2`, and that minimum.

    It starts from the best of `starts`. The columns of `X` must be independent, unless they have
    ridge weights. Under separation, b is finite, and its value is the infimum to the tolerance.
    """

    def evaluate(coef: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        predictor = X @ coef
        return observations.compute_deviance(predictor) + ridge_weights @ coef**2, coef, predictor

    value, coef, predictor = min(map(evaluate, starts), key=lambda trial: trial[0])
    for _ in range(_MAX_ITERATIONS if len(coef) else 0):
        step, decrease = _compute_newton_step(observations, X, ridge_weights, coef, predictor)
        tolerance = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * value
        trials = (evaluate(coef + step / 2**count) for count in range(_MAX_HALVINGS))
        trial = next((trial for trial in trials if trial[0] <= value + tolerance), None)
        if trial is None:
            break
        has_stalled = decrease < tolerance or trial[0] >= value
        is_small = np.abs(trial[2] - predictor).max() < _PREDICTOR_TOLERANCE
        is_last = has_stalled or (is_small and np.array_equal(trial[1], coef + step))
        value, coef, predictor = trial
        if is_last:
            break
    return coef, max(float(value), 0.0)


def factorize_quadratic_model(
    observations: Observations, X: np.ndarray, predictor: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the factor of weighted `X` and working residuals, then `y - mean` and variances."""
    family, y, weights, offset = observations
    residuals, variances = family.compute_derivatives(y, predictor + offset)
    floor = _MIN_RELATIVE_VARIANCE * (np.abs(residuals) + variances.mean()) + 1e-300
    variances = np.maximum(variances, floor)
    factor = compute_centred_factor(X, residuals / variances, weights * variances, False)[0]
    return factor, residuals, variances


def _compute_newton_step(
    observations: Observations,
    X: np.ndarray,
    ridge_weights: np.ndarray,
    coef: np.ndarray,
    predictor: np.ndarray,
) -> tuple[np.ndarray, float]:
    """Return the Newton step from `coef`, and the decrease that its quadratic model predicts."""
    from scipy.linalg import lapack

    factor = factorize_quadratic_model(observations, X, predictor)[0]
    if ridge_weights.any():
        roots = np.sqrt(ridge_weights)
        ridge_rows = np.column_stack([np.diag(roots), -roots * coef])
        factor = np.asarray(np.linalg.qr(np.vstack([factor, ridge_rows]), mode="r"))
    coordinates = factor[: len(coef), -1]
    step = lapack.dtrtrs(factor[: len(coef), :-1], coordinates)[0]
    return step, float(coordinates @ coordinates)
