"""A logistic or Poisson regression in a solver's units, with a proven quadratic minorant."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from pyomo_subset.formulations.scaled_problem import INTERCEPT, ScaledProblem
from pyomo_subset.problem.design import LeastSquares
from pyomo_subset.problem.glm.design import GLMDesign
from pyomo_subset.problem.problem import Problem

_MAX_ITERATIONS, _RADIUS_GROWTH = 60, 1.15
# A linear predictor that may move further than this counts as unbounded.
_MAX_RADIUS = 1e7
# In criterion points, so that the level set has an interior.
_LEVEL_MARGIN = 1e-4


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledGLM(ScaledProblem):
    """`deviance / variance = constant + sum(f_i(s_i))` with `s = base + matrix @ a`.

    `variance` is the dispersion, so the sum is in criterion points, and one unit of `a` is about
    a standard error. The summands are the distinct rows' deviances, and then a ridge term's
    squares. `r0 + |r - R a|**2` is only a lower bound; R has no rows unless `add_minorant` ran.
    """

    is_exact: ClassVar[bool] = False
    design: GLMDesign
    matrix: np.ndarray
    base: np.ndarray

    @property
    def base_intercept(self) -> float:
        return self.design.null_fit.intercept

    @property
    def constant(self) -> float:
        """The deviance within identical rows, in criterion points."""
        return self.design.min_deviance / self.variance

    def compute_arguments(self, slopes: np.ndarray) -> np.ndarray:
        """Return s at the scaled `slopes`."""
        return self.base + self.matrix @ slopes

    def evaluate_summands(self, arguments: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each f at `arguments`, its derivative, and half its second derivative."""
        family, y, weights, _ = self.design.observations
        eta, ridge_roots = np.split(arguments, [len(y)])
        residuals, variances = family.compute_derivatives(y, eta)
        weights = weights / self.variance
        return (
            np.append(weights * family.compute_deviances(y, eta), ridge_roots**2),
            np.append(-2 * weights * residuals, 2 * ridge_roots),
            np.append(weights * variances, np.ones(len(ridge_roots))),
        )


class _QuadraticModel(NamedTuple):
    """`value + gradient @ step + curvatures @ (matrix @ step)**2`, for `step = a - center`."""

    center: np.ndarray
    value: float
    gradient: np.ndarray
    matrix: np.ndarray
    curvatures: np.ndarray


def compute_standard_errors(design: GLMDesign, dispersion: float) -> np.ndarray:
    """Return the standard error of each slope alone at the empty fit, and then the intercept's."""
    family, y, weights, offset = design.observations
    variances = family.compute_derivatives(y, design.null_fit.intercept + offset)[1]
    information = max(weights @ variances, 0.25 * min(design.total_weight / design.n, 1.0))
    slope_information = information / design.total_weight + design.ridge_weight
    return np.sqrt(dispersion / np.append(slope_information * design.x_scale**2, information))


def scale_glm(problem: Problem, columns: np.ndarray, min_rss: float) -> ScaledGLM:
    """Return `problem` on the encoded `columns`, whose deviance is at least `min_rss`."""
    design, dispersion = problem.design, problem.variance or 1.0
    assert isinstance(design, GLMDesign)
    indices = np.append(columns, np.full(int(design.intercept), INTERCEPT))
    units = compute_standard_errors(design, dispersion)[indices]
    scales = units * np.append(design.x_scale, 1.0)[indices]
    matrix = np.roll(design.select_model_matrix(columns), -int(design.intercept), axis=1) * scales
    base = design.observations.offset + design.null_fit.intercept
    circuits: tuple[tuple[int, ...], ...] = ()
    if design.ridge:
        ridge_rows = np.diag(scales * np.sqrt(design.ridge_weight / dispersion))[: len(columns)]
        matrix, base = np.vstack([matrix, ridge_rows]), np.pad(base, (0, len(columns)))
        basis = np.arange(len(columns))
    else:
        span = design.compute_column_span(columns)
        basis, circuits = span.basis, span.circuits
    return ScaledGLM(
        problem=problem,
        variance=dispersion,
        R=np.zeros((0, len(indices))),
        r=np.zeros(0),
        r0=min_rss / dispersion,
        columns=indices,
        terms=np.append(problem.schema.term_of_column, INTERCEPT)[indices],
        coef_units=units,
        basis=np.append(basis, np.arange(len(columns), len(indices))),
        circuits=circuits,
        design=design,
        matrix=matrix,
        base=base,
    )


def add_minorant(
    scaled: ScaledGLM, fit: LeastSquares, max_rss: float, limits: np.ndarray | None = None
) -> ScaledGLM:
    """Return `scaled` with a minorant that holds wherever the deviance is at most `max_rss`.

    `fit` is the best fit on all its columns, within `limits`: a lower and an upper row by encoded
    column, which every solution obeys. Under separation there may be no minorant, and `scaled` is
    returned unchanged.
    """
    center = scaled.compute_slopes(fit.coef, fit.intercept)
    values, derivatives, curvatures = scaled.evaluate_summands(scaled.compute_arguments(center))
    gradient, value = derivatives @ scaled.matrix, scaled.constant + float(values.sum())
    level = max(max_rss / scaled.variance, value) + _LEVEL_MARGIN
    steps = np.full((2, len(fit.coef) + 1), [[-np.inf], [np.inf]])
    if limits is not None:
        steps[:, :-1] = limits - fit.coef
    lower, upper = steps[:, scaled.columns] / scaled.coef_units
    # At an active limit, the gradient only adds to the deviance.
    gradient[np.where(gradient > 0, lower, upper) == 0] = 0.0
    model = _QuadraticModel(center, value, gradient, scaled.matrix, curvatures)
    if minorant := _fit_minorant(scaled, model, level):
        return minorant
    # Two limits give curvature that the data may lack: `(step - lower) * (step - upper) <= 0`.
    if not (is_boxed := np.isfinite(upper - lower)).any():
        return scaled
    lower, upper, rows = lower[is_boxed], upper[is_boxed], np.eye(len(center))[is_boxed]
    weights = 1 / np.maximum(upper - lower, 1.0) ** 2
    model = _QuadraticModel(
        center,
        value + weights @ (lower * upper),
        gradient - (weights * (lower + upper)) @ rows,
        np.vstack([scaled.matrix, rows]),
        np.append(curvatures, weights),
    )
    return _fit_minorant(scaled, model, level) or scaled


def _fit_minorant(scaled: ScaledGLM, model: _QuadraticModel, level: float) -> ScaledGLM | None:
    """Lower the curvatures of the data's rows until `model` is a minorant on the level set.

    In both families, moving a linear predictor by t divides its row's curvature by at most
    `exp(|t|)`. Within `|t| <= radius`, the row's deviance is therefore above the quadratic with
    `2 (exp(-radius) + radius - 1) / radius**2` times its curvature. If the ellipsoid on which
    their sum is at most `level` lies inside every radius, then by convexity it contains the level
    set. The radii grow until it does; under separation they diverge.
    """
    from scipy.linalg import solve_triangular

    B, row_count = model.matrix[:, scaled.basis], len(scaled.design.X)
    radii = np.zeros(len(B))
    for _ in range(_MAX_ITERATIONS if level < np.inf and 0 < B.shape[1] <= len(B) else 0):
        roots = np.sqrt(model.curvatures * _compute_curvature_factors(radii))[:, None]
        Q, T = np.linalg.qr(roots * B)
        if not np.abs(np.diag(T)).min() > 1 / _MAX_RADIUS**2:
            break
        # The minorant is `r0 + |T (a - center) + shift|**2` on the basis.
        shift = solve_triangular(T, model.gradient[scaled.basis] / 2, trans="T")
        r0, maps = model.value - shift @ shift, solve_triangular(T, B[:row_count].T, trans="T")
        reach = np.abs(shift @ maps) + np.sqrt(level - r0) * np.linalg.norm(maps, axis=0)
        if (reach <= radii[:row_count]).all():
            R = Q.T @ (roots * model.matrix)
            R[:, scaled.basis] = T
            return replace(scaled, R=R, r=R @ model.center - shift, r0=float(r0))
        if not reach.max() < _MAX_RADIUS:
            break
        radii[:row_count] = np.maximum(radii[:row_count], _RADIUS_GROWTH * reach)
    return None


def _compute_curvature_factors(radii: np.ndarray) -> np.ndarray:
    """Return `2 (exp(-r) + r - 1) / r**2`; near 0, its lower bound `1 - r / 3`."""
    large = np.maximum(radii, 1e-3)
    return np.where(radii < large, 1 - radii / 3, 2 * (np.expm1(-large) + large) / large**2)
