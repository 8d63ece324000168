"""Duals and reduced costs of a solution, in the model with its integers fixed.

They are the multipliers of the stationarity condition `grad f = sum(dual * grad c)` over the
active constraints and bounds. It is solved at the verified solution, so it needs no solver's duals.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyomo.environ as pyo
from pyomo.common.collections import ComponentMap
from pyomo.core.base.block import BlockData
from scipy import sparse

from pyomo_subset.errors import SolverFailedError
from pyomo_subset.results.solution import RegressionSolution, Solution
from pyomo_subset.solving.canonical.parent_constraints import (
    ConstraintMatrix,
    ParentConstraint,
    fill_bounds,
)
from pyomo_subset.solving.handlers.base import BlockHandler
from pyomo_subset.solving.verification.verifier import SolutionVerifier

# In the verifier's units. A looser one is tried only if the tighter leaves a residual.
_ACTIVITY_TOLERANCES = (1e-7, 1e-5, 1e-3)
# Relative residuals. A gap of 1e-4 criterion points allows an error of 1e-2 in a gradient.
_TARGET_RESIDUAL, _MAX_RESIDUAL = 1e-4, 2e-2
# The cost of a multiplier, which stops a gradient that is only rounding error from being used.
_MULTIPLIER_COST = 1e-6


class Multipliers(NamedTuple):
    """The derivatives of the model's objective, under the names of their Suffixes.

    Attributes:
        dual: With respect to the bound of each Constraint.
        rc: With respect to the active bound of each continuous Var, or an integer Var's value.
    """

    dual: ComponentMap
    rc: ComponentMap


def compute_multipliers(verifier: SolutionVerifier, solution: Solution) -> Multipliers:
    """Return the multipliers at `solution`; raise SolverFailedError if it is not stationary."""
    model, values = verifier.model, (solution.regressions, solution.parent_values)
    point, units = verifier.build_point(*values), verifier.compute_units(*values)
    units[(units == 0) & ~model.is_integer] = 1.0
    constraints = [*model.constraints] + [
        ParentConstraint("", {index: 1.0}, *fill_bounds(*variable.bounds))
        for index, variable in enumerate(model.parent_variables, model.parent_start)
    ]
    jacobian = _compute_jacobian(constraints, point)
    gradient = _compute_objective_gradient(verifier, solution, point)
    directions = _build_directions(verifier, solution, point, units)
    if not all(np.isfinite(x).all() for x in (jacobian.data, gradient, directions.data)):
        raise SolverFailedError("the model is not differentiable at its solution")
    row_scales = abs(jacobian * units).max(axis=1).toarray().ravel()
    sources = model.list_constraint_sources(point)
    # An infinite scale keeps a row out of the active set.
    row_scales[row_scales == 0] = math.inf
    row_scales[[row for row, (_, sign) in enumerate(sources) if not sign]] = math.inf
    objective_scale = np.abs(gradient * units).max() or 1.0
    bodies = np.array([constraint.evaluate(point) for constraint in constraints])
    slacks = np.array(
        [bodies - [c.lower for c in constraints], [c.upper for c in constraints] - bodies]
    )
    matrix = sparse.diags_array(1 / row_scales) @ jacobian @ directions
    attempts = []
    for tolerance in _ACTIVITY_TOLERANCES:
        is_active = (slacks <= tolerance * row_scales) & np.isfinite(row_scales)
        attempts.append(
            _solve_stationarity(matrix, gradient @ directions / objective_scale, is_active)
        )
        if attempts[-1][0] <= _TARGET_RESIDUAL:
            break
    residual, scaled_duals = min(attempts, key=lambda attempt: attempt[0])
    if residual > _MAX_RESIDUAL:
        raise SolverFailedError(
            "the solution is not a stationary point of the model with its integers fixed"
        )
    duals = scaled_duals * objective_scale / row_scales
    count = len(model.pyomo_constraints)
    reduced_costs = np.where(
        model.is_integer,
        gradient - duals[:count] @ jacobian[:count],
        duals[count:] @ jacobian[count:],
    )
    indices = [index for usage in model.usages for index in usage.coefficient_indices]
    indices += range(model.parent_start, len(point))
    # Adding 0.0 turns a negative zero into zero.
    duals, reduced_costs = (model.objective_sense * x + 0.0 for x in (duals, reduced_costs))
    source_duals = ComponentMap()
    for (source, sign), dual in zip(sources, duals[:count].tolist(), strict=True):
        if source is not None:
            source_duals[source] = source_duals.get(source, 0.0) + sign * dual
    return Multipliers(
        source_duals,
        ComponentMap(
            (model.variables[index], float(reduced_costs[index]))
            for index in indices
            if model.has_reduced_cost(index)
        ),
    )


def _compute_jacobian(
    constraints: Sequence[ParentConstraint], point: np.ndarray
) -> sparse.csr_array:
    entries = ConstraintMatrix(constraints)
    parts = [(entries.coefs, entries.rows, entries.columns)]
    for row, constraint in enumerate(constraints):
        if term := constraint.nonlinear:
            indices = np.array(list(term.variables))
            parts.append((term.compute_gradient(point), np.full(len(indices), row), indices))
    coefs, rows, columns = map(np.concatenate, zip(*parts, strict=True))
    return sparse.csr_array((coefs, (rows, columns)), (len(constraints), len(point)))


def _compute_objective_gradient(
    verifier: SolutionVerifier, solution: Solution, point: np.ndarray
) -> np.ndarray:
    """Return the gradient of the minimised objective; a loss is a function of its RSS."""
    handler, index = verifier.objective_handler, verifier.objective_index
    if handler is None or index is None or handler.usage.objective != "loss":
        return _compute_jacobian([verifier.model.objective], point).toarray()[0]
    transform, regression = handler.loss_transform, solution.regressions[index]
    slope = 1 / transform.variance
    if regression.value > -math.inf and not transform.known_variance:
        loss = transform.convert_to_loss(regression.value) + transform.offset
        slope = (transform.row_count if transform.is_logarithmic else loss) / regression.fit.rss
    return slope * (np.arange(len(point)) == handler.usage.get_measure_index("rss"))


def _build_directions(
    verifier: SolutionVerifier, solution: Solution, point: np.ndarray, units: np.ndarray
) -> sparse.csr_array:
    """Return a column for each free variable: the change of the point when it moves one unit."""
    model = verifier.model
    is_free = ~model.is_integer & [not variable.fixed for variable in model.variables]
    for _, indices in model.sets:
        is_free[indices] &= np.abs(point[indices]) > _ACTIVITY_TOLERANCES[1] * units[indices]
    blocks = []
    for handler, regression in zip(verifier.handlers, solution.regressions, strict=True):
        usage = handler.usage
        rows = slice(usage.start, usage.start + len(usage.variables))
        blocks.append(_build_block_directions(handler, regression, units[rows], is_free[rows]))
    parent_units = (units * is_free)[model.parent_start :]
    if len(parent_units):
        blocks.append(sparse.diags_array(parent_units))
    return sparse.csr_array(sparse.block_diag(blocks))


def _build_block_directions(
    handler: BlockHandler, regression: RegressionSolution, units: np.ndarray, is_free: np.ndarray
) -> np.ndarray:
    """Return the directions of one Block's coefficients, with their effect on its measures."""
    usage, design = handler.usage, handler.problem.design
    rows = np.array(usage.coefficient_indices) - usage.start
    is_selected = regression.selected[handler.problem.schema.term_of_column]
    steps = units[rows] * is_free[rows] * np.append(is_selected, design.intercept)
    moves = np.diag(steps)
    if steps[-1]:
        # Slopes pivot on the means: otherwise all directions are nearly the intercept's.
        moves[-1, :-1] = -design.x_mean * steps[:-1]
    directions = np.zeros((len(units), len(rows)))
    directions[rows] = moves
    rss_change = handler.compute_rss_gradient(regression) @ moves
    directions[usage.get_measure_index("rss") - usage.start] = rss_change
    variance = handler.problem.variance or units[usage.get_measure_index("rss") - usage.start]
    directions[usage.get_measure_index("criterion") - usage.start] = rss_change / variance
    return directions


def _solve_stationarity(
    matrix: sparse.csr_array, gradient: np.ndarray, is_active: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the relative residual, and the duals that minimise `|gradient - duals @ matrix|_1`.

    `is_active` has a mask of the active lower bounds, whose duals are positive, and of the upper.
    """
    from scipy.optimize import linprog

    sides, rows = np.nonzero(is_active)
    signs, identity = 1.0 - 2.0 * sides, sparse.eye_array(len(gradient))
    active = sparse.diags_array(signs, shape=(len(rows),) * 2) @ sparse.csr_array(matrix)[rows]
    costs = np.append(np.full(len(rows), _MULTIPLIER_COST), np.ones(2 * len(gradient)))
    result = linprog(costs, A_eq=sparse.hstack([active.T, identity, -identity]), b_eq=gradient)
    if result.x is None:
        return math.inf, np.zeros(matrix.shape[0])
    multipliers, residuals = np.split(result.x, [len(rows)])
    magnitude = max(1.0, (multipliers @ abs(active)).max())
    return residuals.max() / magnitude, np.bincount(rows, signs * multipliers, matrix.shape[0])


def clear_import_suffixes(model: BlockData) -> list[pyo.Suffix]:
    """Clear and return the active Suffixes of `model` that expect values from the solver."""
    suffixes = [s for s in model.component_objects(pyo.Suffix, active=True) if s.import_enabled()]
    for suffix in suffixes:
        suffix.clear()
    return suffixes


def load_import_suffixes(model: BlockData, get_multipliers: Callable[[], Multipliers]) -> None:
    """Fill the import Suffixes of `model`, and warn about each one that stays empty."""
    for suffix in clear_import_suffixes(model):
        try:
            if suffix.local_name not in Multipliers._fields:
                raise SolverFailedError("only those named 'dual' and 'rc' are filled")
            suffix.update(getattr(get_multipliers(), suffix.local_name))
        except SolverFailedError as error:
            warnings.warn(f"The import Suffix {suffix.name} is left empty: {error}.", stacklevel=3)
