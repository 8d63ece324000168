"""Maximum likelihood under limits on the coefficients, and on linear functions of them."""

from typing import NamedTuple

import numpy as np

from pyomo_subset.errors import SolverFailedError
from pyomo_subset.problem.design import LeastSquares
from pyomo_subset.problem.glm.design import GLMDesign

_MAX_ITERATIONS, _MAX_HALVINGS = 500, 60
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 1e-10, 1e-15
# Relative to each column's norm. Damping changes the steps, but not their fixed point.
_DAMPINGS = (1e-10, 1e-7, 1e-5, 1e-3, 1e-1)
# For constraints of norm 1 on the scaled coefficients.
_FEASIBILITY_TOLERANCE = 1e-9


class CoefficientLimits(NamedTuple):
    """`lower <= coef <= upper` and `row_lower <= rows @ [*coef, intercept] <= row_upper`."""

    lower: np.ndarray
    upper: np.ndarray
    rows: np.ndarray
    row_lower: np.ndarray
    row_upper: np.ndarray

    def contains(self, fit: LeastSquares, columns: np.ndarray) -> bool:
        """Return whether `fit`, whose other coefficients than `columns` are 0, is feasible."""
        activities = self.rows @ np.append(fit.coef, fit.intercept)
        return bool(
            ((self.lower <= fit.coef) & (fit.coef <= self.upper))[columns].all()
            and ((self.row_lower <= activities) & (activities <= self.row_upper)).all()
        )

    def allows_ray(self, direction: np.ndarray) -> bool:
        """Return whether `[*coef, intercept]` can move without limit along `direction`."""
        changes = self.rows @ direction
        changes[np.abs(changes) <= 1e-9 * (np.abs(self.rows) @ np.abs(direction))] = 0.0
        changes = np.append(direction[:-1], changes)
        sides = np.append(self.upper, self.row_upper), np.append(self.lower, self.row_lower)
        return not np.isfinite(np.where(changes > 0, *sides)[changes != 0]).any()


def fit_within_limits(
    design: GLMDesign,
    columns: np.ndarray,
    limits: CoefficientLimits,
    start: LeastSquares | None = None,
) -> LeastSquares | None:
    """Return the best fit on `columns` within `limits`, or None if they are infeasible.

    Each Newton step minimises the quadratic model within the limits, so every iterate is feasible.
    """
    X, observations = design.select_model_matrix(columns), design.observations
    matrix, sides = _scale_limits(design, columns, limits)
    box, offset = sides[:, : X.shape[1]], int(design.intercept)
    ridge_weights = np.append(np.zeros(offset), np.full(len(columns), design.ridge_weight))

    def evaluate(coef: np.ndarray) -> tuple[float, np.ndarray]:
        coef = np.clip(coef, *box)
        return observations.compute_deviance(X @ coef) + ridge_weights @ coef**2, coef

    starts = (design.scale_coefficients(fit, columns) for fit in (design.null_fit, start) if fit)
    value, coef = min(map(evaluate, starts), key=lambda trial: trial[0])
    if (feasible := _find_feasible_point(matrix, sides, coef)) is None:
        return None
    value, coef = evaluate(feasible)
    for _ in range(_MAX_ITERATIONS if (box[0] < box[1]).any() else 0):
        factor = _factorize_quadratic_model(design, X, ridge_weights, coef)
        step = _compute_step(factor, matrix, sides - matrix @ coef)
        change = factor[:, :-1] @ step
        tolerance = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * value
        for count in range(_MAX_HALVINGS):
            if (trial := evaluate(coef + step / 2**count))[0] <= value + tolerance:
                break
        else:
            break
        is_converged = change @ (2 * factor[:, -1] - change) < tolerance or trial[0] >= value
        value, coef = trial
        if is_converged:
            break
    fit = design.unscale_coefficients(coef, columns, max(float(value), 0.0) + design.min_deviance)
    # A coefficient at a limit must equal it exactly in the user's units too.
    is_at_limit = np.abs(coef - box)[:, offset:] <= 1e-13 * (1 + np.abs(coef[offset:]))
    values = [limits.lower[columns], limits.upper[columns]]
    fit.coef[columns] = np.select(list(is_at_limit), values, fit.coef[columns])
    return fit


def _scale_limits(
    design: GLMDesign, columns: np.ndarray, limits: CoefficientLimits
) -> tuple[np.ndarray, np.ndarray]:
    """Return the identity above the rows, with norm 1 or 0, and their lower and upper limits."""
    scales, offset = design.x_scale[columns], int(design.intercept)
    intercepts = limits.rows[:, -1:]
    slopes = (limits.rows[:, columns] - intercepts * design.x_mean[columns]) / scales
    rows = np.hstack([intercepts[:, :offset], slopes])
    norms = np.linalg.norm(rows, axis=1)
    norms[norms == 0] = 1.0
    sides = [
        np.tile([[-np.inf], [np.inf]], offset),
        np.array([limits.lower, limits.upper])[:, columns] * scales,
        np.array([limits.row_lower, limits.row_upper]) / norms,
    ]
    return np.vstack([np.eye(rows.shape[1]), rows / norms[:, None]]), np.hstack(sides)


def _is_feasible(activities: np.ndarray, sides: np.ndarray) -> bool:
    tolerance = _FEASIBILITY_TOLERANCE
    return bool(((sides[0] - tolerance <= activities) & (activities <= sides[1] + tolerance)).all())


def _project_point(matrix: np.ndarray, sides: np.ndarray, point: np.ndarray) -> np.ndarray | None:
    """Return the x nearest to `point` with `matrix @ x` within `sides`; None if DAQP finds none."""
    import daqp

    norms = np.linalg.norm(matrix, axis=1)
    is_used = (norms > 0) & np.isfinite(sides).any(axis=0)
    lower, upper = np.ascontiguousarray(np.clip(sides[:, is_used] / norms[is_used], -1e30, 1e30))
    rows = np.ascontiguousarray(matrix[is_used] / norms[is_used, None])
    senses = np.zeros(len(rows), dtype=np.intc)
    arrays = np.eye(len(point)), -point, rows, upper, lower, senses
    x, _, flag, _ = daqp.solve(*arrays, primal_tol=1e-12) if len(rows) else (point, 0, 1, 0)
    return np.array(x) if flag > 0 else None


def _find_feasible_point(
    matrix: np.ndarray, sides: np.ndarray, start: np.ndarray
) -> np.ndarray | None:
    """Return a feasible point near `start`. Only a linear program proves that there is none."""
    from scipy.optimize import LinearConstraint, milp

    if _is_feasible(matrix @ start, sides):
        return start
    if (sides[0] > sides[1]).any() or not len(start):
        return None
    point = _project_point(matrix, sides, start)
    if point is not None and _is_feasible(matrix @ point, sides):
        return point
    constraints = LinearConstraint(matrix, *sides)
    result = milp(np.zeros(len(start)), constraints=constraints, bounds=(-np.inf, np.inf))
    if result.x is None and result.status != 2:
        raise SolverFailedError("The constraints on the coefficients are too badly scaled to fit.")
    return result.x


def _factorize_quadratic_model(
    design: GLMDesign, X: np.ndarray, ridge_weights: np.ndarray, coef: np.ndarray
) -> np.ndarray:
    """Return `[T, t]`, with the loss at `coef + step` near a constant plus `|T step - t|**2`."""
    family, y, weights, offset = design.observations
    residuals, variances = family.compute_derivatives(y, X @ coef + offset)
    variances = np.maximum(variances, 1e-15 * (np.abs(residuals) + variances.mean()) + 1e-300)
    rows = np.column_stack([X, residuals / variances]) * np.sqrt(weights * variances)[:, None]
    return _append_diagonal(rows, np.sqrt(ridge_weights), -np.sqrt(ridge_weights) * coef)


def _append_diagonal(rows: np.ndarray, diagonal: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the triangular factor of `rows` above `[diag(diagonal), targets]`."""
    stacked = np.vstack([rows, np.column_stack([np.diag(diagonal), targets])])
    return np.asarray(np.linalg.qr(stacked, mode="r"))[: len(diagonal)]


def _compute_step(factor: np.ndarray, matrix: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Return the minimiser of `|T step - t|` with `matrix @ step` within `sides`, or near it."""
    from scipy.optimize import lsq_linear

    norms, step = np.linalg.norm(factor[:, :-1], axis=0), np.zeros(len(factor))
    norms[norms == 0] = 1.0
    # The current point is feasible only to within a tolerance.
    sides = np.array([np.minimum(sides[0], 0.0), np.maximum(sides[1], 0.0)])
    for damping in _DAMPINGS:
        T, target = np.hsplit(_append_diagonal(factor, damping * norms, step), [len(step)])
        inverse = np.linalg.inv(T)
        point = _project_point(matrix @ inverse, sides, target[:, 0])
        if point is not None and _is_feasible(matrix @ (inverse @ point), sides):
            return inverse @ point
        # Bounded-variable least squares is slower, but needs no damping on dependent columns.
        if len(matrix) == len(step):
            is_free = sides[0] < sides[1]
            bounds, columns = tuple((sides * norms)[:, is_free]), (T / norms)[:, is_free]
            step[is_free] = lsq_linear(
                columns, target[:, 0], bounds, "bvls", 1e-14, max_iter=1000
            ).x
            return step / norms
    raise SolverFailedError("The constraints on the coefficients are too badly scaled to fit.")
