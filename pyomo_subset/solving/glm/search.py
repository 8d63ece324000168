"""The built-in search on a model that is more than the loss of one Block with a family."""

from dataclasses import replace

import numpy as np

from pyomo_subset.errors import SolverFailedError
from pyomo_subset.problem.problem import Problem
from pyomo_subset.results.solution import BackendResult, Solution
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions
from pyomo_subset.search.backend import run_exact_search
from pyomo_subset.solving.canonical.parent_constraints import get_bounds
from pyomo_subset.solving.glm.tree import ConstrainedTree
from pyomo_subset.solving.handlers.glm import GLMHandler
from pyomo_subset.solving.verification.verifier import SolutionVerifier

# The tree has no linear relaxation, so it may enumerate the parent's binaries.
MAX_PARENT_BINARIES, MAX_CONSTRAINTS = 20, 2000


def find_unsupported_feature(verifier: SolutionVerifier) -> str | None:
    """Return why `solve_model` cannot take a model that has a Block with a family, if it cannot."""
    model, handler = verifier.model, next(h for h in verifier.handlers if h.block.family)
    prefix = f"{handler.block.name} has a family, and"
    if len(verifier.handlers) > 1:
        return f"{prefix} the model has other Blocks"
    for constraint in (*model.linking_constraints, model.objective):
        if constraint.nonlinear:
            return f"{constraint.name} is not linear"
    for sos in model.sets:
        return f"{sos.constraint.name} is an SOS constraint"
    if not handler.has_exact_refit:
        return f"{prefix} constraints tie its coefficients to other variables or dependent columns"
    for variable in model.parent_variables:
        lower, upper = get_bounds(variable)
        if not (variable.is_integer() and upper - lower <= 1):
            return f"{prefix} {variable.name} is not binary"
    if len(model.parent_variables) > MAX_PARENT_BINARIES:
        return f"{prefix} the model has more than {MAX_PARENT_BINARIES} binaries of its own"
    if (
        len(model.linking_constraints) - len(handler.usage.coefficient_constraints or ())
        > MAX_CONSTRAINTS
    ):
        return f"{prefix} the model has more than {MAX_CONSTRAINTS:,} constraints"
    return None


def solve_model(
    verifier: SolutionVerifier, options: SolveOptions, deadline: Deadline, start: Solution | None
) -> BackendResult:
    """Solve by the compiled search if the model only prices terms, and else by ConstrainedTree."""
    if (priced := _create_priced_problem(verifier)) is None:
        return ConstrainedTree(verifier, options, deadline).solve_model(start)
    (problem, unit), (handler,) = priced, verifier.handlers
    result = run_exact_search(problem, options, deadline, starts=start.assignments if start else ())
    regression = handler.fit_assignment(result.solutions[0].assignments[0])
    if (solution := verifier.verify_solution([regression], np.empty(0))) is None:
        raise SolverFailedError("The search's subset violates the model; use solver='scip'.")
    bound = result.dual_bounds[0] and unit * result.dual_bounds[0]
    is_proved = bound is not None and (
        solution.objective_value - bound <= verifier.compute_gap_tolerance(solution)
    )
    status = (deadline.stop_reason or "feasible") if result.status == "optimal" else result.status
    points = tuple(
        point._replace(incumbent=unit * point.incumbent, bound=unit * point.bound)
        for point in result.trace_points
    )
    statuses = ("optimal" if is_proved else status,)
    return BackendResult(
        (solution,), (bound,), statuses, result.node_count, result.run_info, points
    )


def _create_priced_problem(verifier: SolutionVerifier) -> tuple[Problem, float] | None:
    """Return a Problem and a unit whose product is the objective, if there are such."""
    model, (handler,) = verifier.model, verifier.handlers
    assert isinstance(handler, GLMHandler)
    usage, problem, dispersion = handler.usage, handler.problem, handler.block.reference_variance
    costs = np.zeros(len(model.variables))
    costs[list(model.objective.coefs)] = list(model.objective.coefs.values())
    rss_cost, criterion_cost = costs[[usage.get_measure_index(m) for m in ("rss", "criterion")]]
    unit, prices = float(criterion_cost + rss_cost * dispersion), costs[usage.binary_indices]
    is_constrained = model.linking_constraints or model.parent_variables
    if is_constrained or not usage.is_least_squares or unit <= 0 or (prices < 0).any():
        return None
    terms = problem.schema.term_of_column
    if prices[np.bincount(terms, minlength=len(prices)) == 0].any():
        return None
    penalties = problem.criterion_penalties.copy()
    sizes = np.flatnonzero(np.isfinite(penalties))
    size_costs = costs[usage.size_index] * sizes + model.objective.constant
    penalties[sizes] = (criterion_cost * penalties[sizes] + size_costs) / unit
    design = handler.design.add_prices(
        prices[terms] / np.bincount(terms)[terms] * dispersion / unit
    )
    return replace(problem, design=design, criterion_penalties=penalties), unit
