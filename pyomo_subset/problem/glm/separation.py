"""Separation: rows that are fitted exactly only in the limit of infinite coefficients."""

from dataclasses import dataclass

import numpy as np

from pyomo_subset.problem.design import LeastSquares
from pyomo_subset.problem.glm.design import GLMDesign
from pyomo_subset.runtime.blas import limit_blas_threads

# Newton's method leaves every separated row with a weighted deviance far below this.
_MAX_SEPARATED_DEVIANCE = 1e-6
_RANK_TOLERANCE = 1e-9
# Separated rows have a margin of at least 1.
_MARGIN_TOLERANCE = 1e-7


@dataclass(frozen=True, eq=False)
class Separation:
    """The direction in which a fit's coefficients diverge. Index 0 is the intercept.

    Attributes:
        direction: The intercept and the selected columns' slopes, in the user's units, that
            separate the rows by the widest margin.
        is_infinite: A mask of those coefficients that have no finite estimate.
        is_unique: Whether no other direction separates the rows.
    """

    direction: np.ndarray
    is_infinite: np.ndarray
    is_unique: bool

    def compute_signs(self, rows: np.ndarray) -> np.ndarray:
        """Return the sign of the limit of each row's linear predictor; 0 if that is finite."""
        margins = self.direction[0] + rows @ self.direction[1:]
        return np.sign(margins) * (np.abs(margins) > _MARGIN_TOLERANCE)


@limit_blas_threads()
def find_separation(design: GLMDesign, columns: np.ndarray, fit: LeastSquares) -> Separation | None:
    """Return the Separation of the converged `fit` on `columns`; None if its minimum is finite."""
    independent = design.find_independent_columns(columns)
    # With a ridge term, only the intercept can diverge.
    independent = independent[: 0 if design.ridge else None]
    family, y, weights, offset = design.observations
    eta = design.compute_predictor(fit.coef, fit.intercept) + offset
    signs = family.find_boundary_signs(y)
    signs[weights * family.compute_deviances(y, eta) > _MAX_SEPARATED_DEVIANCE] = 0.0
    if not (signs.any() and design.intercept + len(independent)):
        return None
    basis, triangle = np.linalg.qr(design.select_model_matrix(independent))
    if (cone := _find_widest_direction(basis, signs)) is None:
        return None
    vectors = np.linalg.solve(triangle, cone)
    unscaled = [design.unscale_coefficients(vector, independent) for vector in vectors.T]
    table = np.array([[item.intercept, *item.coef[columns]] for item in unscaled])
    # Each coefficient's largest effect on a row's linear predictor, for which 1 is of order one.
    spreads = np.abs(design.X[:, columns]).max(axis=0) * design.x_scale[columns]
    effects = np.abs(table[1:]).max(axis=0) * np.append(1.0, spreads)
    is_infinite = effects > _MARGIN_TOLERANCE * effects.max()
    return Separation(table[0] * is_infinite, is_infinite, len(table) == 2)


def _find_widest_direction(basis: np.ndarray, signs: np.ndarray) -> np.ndarray | None:
    """Return a separating direction d, then a basis of all such directions, as columns.

    d has the least norm with `signs * (basis @ d) >= 1` on as many rows as possible, and
    `basis @ d = 0` on the others. That least-distance problem is the dual of a non-negative
    least-squares fit (Lawson and Hanson 1974), whose support is inseparable if it is infeasible.
    """
    from scipy.linalg import null_space
    from scipy.optimize import nnls

    while signs.any():
        fixed_rows = np.vstack([basis[signs == 0], np.zeros(basis.shape[1])])
        directions = null_space(np.linalg.qr(fixed_rows, mode="r"), _RANK_TOLERANCE)
        margins = signs[:, None] * (basis @ directions)
        signs[np.abs(margins).max(axis=1, initial=0.0) <= _RANK_TOLERANCE] = 0.0
        if len(rows := np.flatnonzero(signs)) == 0:
            break
        matrix = np.vstack([margins[rows].T, np.ones(len(rows))])
        multipliers, distance = nnls(matrix, np.eye(len(matrix))[-1], maxiter=100 * matrix.size)
        support = rows[multipliers > _RANK_TOLERANCE]
        if distance > _RANK_TOLERANCE:
            widest = np.linalg.lstsq(margins[support], np.ones(len(support)), rcond=None)[0]
            return np.column_stack([directions @ widest, directions])
        signs[support] = 0.0
    return None
