"""`read_fit`: one Block's Fit, from the results of `solve` or from the values in its model."""

import math
import warnings
import weakref
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData

from pyomo_subset.blocks.base import SCALING_FACTORS, RegressionBlockData
from pyomo_subset.blocks.unscaling import UnscaledCopy
from pyomo_subset.errors import (
    UNBOUNDED_MESSAGE,
    InfeasibleError,
    SolverFailedError,
    UnsupportedModelError,
)
from pyomo_subset.results.fit import Fit
from pyomo_subset.results.result import Result, StoredSolution
from pyomo_subset.results.solution import BackendResult, RegressionSolution, RunSummary, Solution
from pyomo_subset.runtime.blas import limit_blas_threads
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions, Status
from pyomo_subset.solving.adapters.base import SolverResult
from pyomo_subset.solving.adapters.generic import read_results
from pyomo_subset.solving.canonical.block_usage import BlockUsage
from pyomo_subset.solving.canonical.validation import validate_binaries, validate_model
from pyomo_subset.solving.dispatch import find_unsupported_feature, run_search
from pyomo_subset.solving.handlers import create_handler
from pyomo_subset.solving.handlers.base import BlockHandler
from pyomo_subset.solving.reformulation.disjunctive.bounds import read_model
from pyomo_subset.solving.reformulation.plain import results as plain_results
from pyomo_subset.solving.search_backend import SearchBackend
from pyomo_subset.solving.verification.refitting import Refitter
from pyomo_subset.solving.verification.staleness import (
    Snapshot,
    find_stale_reason,
    get_stale_reason,
)
from pyomo_subset.solving.verification.verifier import SolutionVerifier

# The budget of the search that checks a plain solver. The seconds only bound a large model's nodes.
_CHECK_NODE_LIMIT, _CHECK_SECONDS = 2_000, 5.0
_CHECK_ERRORS = (InfeasibleError, SolverFailedError, TimeoutError, UnsupportedModelError)
_INTEGRALITY_TOLERANCE = 1e-4
# A solver called directly has looser tolerances than the verification in `solve`.
_DIRECT_SOLVE_TOLERANCE = 1e-4
# Verifying a direct solve yields every Block's Fit; each is cached here until it is read.
_unread_fits: weakref.WeakKeyDictionary[BlockData, Any] = weakref.WeakKeyDictionary()


def read_fit(block: RegressionBlockData, results: Any = None) -> Fit:
    """Return the Fit of a solved Block. The model is not modified.

    The results of `solve` store their Fits, so a sweep can read them later. If the model has
    changed since its last solve so that the solution violates it, that Fit's status is `"stale"`.
    For other results the subset is read from the model, and refitted where it is least squares.
    If the solver was called directly, the built-in search checks the answer within 2,000 nodes.
    Where that settles nothing, the status is optimal only if the model suits a solver's tolerances,
    the bound matches the refitted value, and no add, drop or swap move improves it.

    Args:
        block: A regression Block, or one member of an indexed one.
        results: The return value of `solve` or of any Pyomo solver. Without it the status is
            `"feasible"`, because no bound is known.

    Examples:
        >>> import numpy as np
        >>> import pyomo.environ as pyo
        >>> import pyomo_subset as ps
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(50, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=50)
        >>> model = pyo.ConcreteModel()
        >>> model.reg = ps.criterion_block(X, y, "bic")
        >>> model.objective = pyo.Objective(expr=model.reg.loss)
        >>> fit = ps.read_fit(model.reg, ps.solve(model, "highs"))
        >>> fit.selected, fit.status, fit.solver
        ([0, 2], 'optimal', 'highs')
    """
    if not isinstance(block, RegressionBlockData):
        raise TypeError(
            f"read_fit takes one regression Block, like model.reg or model.reg[i], not {block!r}."
        )
    # The two solver plugins wrap a Result.
    results = getattr(getattr(results, "extra_info", results), "subset_result", None) or results
    if isinstance(results, Result):
        return _find_fit(results, block)
    results_reference, values, snapshot, fit = _unread_fits.pop(block, (lambda: None, *[None] * 3))
    is_cached = results is not None and results_reference() is results
    if is_cached and values == _read_values(block) and snapshot.is_current(block):
        return fit
    model = read_model(_find_solved_model(block))
    usage = next((usage for usage in model.usages if usage.block is block), None)
    if results is None or usage is None:
        handler = create_handler(usage or BlockUsage(block, 0))
        return handler.create_fit(_read_solution(handler), RunSummary(status="feasible"), None)
    verifier = SolutionVerifier(model, [create_handler(usage) for usage in model.usages])
    snapshot = Snapshot(block)
    for handler, fit in zip(
        verifier.handlers, _verify_reported_result(verifier, results), strict=True
    ):
        values, fit = (
            _read_values(handler.block),
            plain_results.mark_unchosen_fit(handler.block, fit),
        )
        _unread_fits[handler.block] = weakref.ref(results), values, snapshot, fit
    return _unread_fits.pop(block)[-1]


def _find_fit(result: Result, block: RegressionBlockData) -> Fit:
    """Return the Fit that `result` holds for `block`, or for the one Block that it is a copy of."""
    if (stored := result._solution) is None:
        raise ValueError(
            "These results are from a relaxed model, whose values stand for no subset. Restore "
            f"the Binary domain of {block.name}.selected, and solve again."
        )
    if (fit := stored.find_fit(block.token, block.name)) is None:
        raise ValueError(
            f"These results are from a solve that did not include {block.name}. Pass the results "
            "of solving its own model."
        )
    verify = partial(_verify_stored_solution, block, stored)
    if not block.active or (reason := get_stale_reason(block, stored, verify)) is None:
        return fit
    message = f"the model has changed since it was solved, and this solution {reason}"
    warnings.warn(f"The fit of {block.name} is stale: {message}. Solve it again.", stacklevel=3)
    return replace(fit, status="stale", bound=None, message=message)


def _verify_stored_solution(block: RegressionBlockData, stored: StoredSolution) -> str | None:
    """Return why `stored` is no solution of the model around `block`, or None if it is one."""
    model = _find_solved_model(block)
    try:
        model = UnscaledCopy(model).model if hasattr(model, SCALING_FACTORS) else model
        return find_stale_reason(read_model(model), stored)
    except ValueError as error:
        return f"cannot be verified ({error})"


def _read_values(block: RegressionBlockData) -> list[float | None]:
    return [variable.value for variable in block.get_public_variables()]


def _find_solved_model(block: BlockData) -> BlockData:
    """Return the outermost Block around `block` that has at most one active objective."""
    while (parent := block.parent_block()) is not None:
        if len(list(islice(parent.component_data_objects(pyo.Objective, active=True), 2))) > 1:
            break
        block = parent
    return block


def _read_solution(handler: BlockHandler) -> RegressionSolution:
    """Return the solution in the Block's Vars: rounded, and refitted where the model implies it."""
    usage, block = handler.usage, handler.block
    validate_binaries(usage)
    binaries = usage.variables[: usage.binary_count]
    values = [variable.value for variable in binaries]
    # A solver omits the binary of a constant column, which is in no constraint.
    for term in np.flatnonzero(handler.problem.costs == 0):
        values[term] = values[term] or 0.0
    if None in values or block.size.value is None:
        raise ValueError(
            f"{block.name} has no solution: its variables have no values. Solve the "
            "model, and load the solution, before read_fit."
        )
    for variable, value in zip(binaries, values, strict=True):
        if min(abs(value), abs(value - 1)) > _INTEGRALITY_TOLERANCE:
            raise ValueError(
                f"{variable.name} is {value:g}, not 0 or 1: these are the values of "
                "a relaxed model. Solve it with its binaries before read_fit."
            )
    assignment = np.array(values) > 0.5
    if handler.has_exact_refit and "lower" in usage.lock_directions:
        return handler.fit_assignment(handler.drop_redundant_terms(assignment))
    # A solver omits a coefficient that is in no constraint.
    coef = np.array([variable.value or 0.0 for variable in block.coef.values()], dtype=float)
    return handler.fit_assignment(assignment, (coef, float(block.intercept.value or 0.0)))


def _read_parent_values(
    verifier: SolutionVerifier, regressions: list[RegressionSolution]
) -> np.ndarray:
    """Return the parent's values, with its integers rounded where they are within tolerance."""
    model = verifier.model
    point = verifier.build_point(regressions, model.read_parent_values())
    point[list(model.integer_coefficients.values())] = point[list(model.integer_coefficients)]
    values, is_integer = point[model.parent_start :], model.is_integer[model.parent_start :]
    is_integral = is_integer & (np.abs(values - values.round()) <= _INTEGRALITY_TOLERANCE)
    return np.where(is_integral, values.round(), values)


def _read_reported_result(refitter: Refitter, results: Any) -> SolverResult:
    """Return the result that a solver reported; raise if it is infeasible or unbounded."""
    reported = read_results(results, refitter.model.objective_sense)
    reported = plain_results.interpret_result(refitter.verifier, reported)
    condition = reported.termination_condition
    if condition == "infeasible_or_unbounded":
        may_be_unbounded = refitter.verifier.objective_handler is None
        condition = "unbounded" if may_be_unbounded and refitter.has_solution() else "infeasible"
    if condition == "infeasible" and _run_check_search(refitter.verifier, None):
        raise SolverFailedError(
            "The solver found the model infeasible, but it has a solution. Use pyomo_subset.solve, "
            "which scales the model for the solver."
        )
    if condition == "infeasible":
        raise InfeasibleError("The solver found the model infeasible, so there is no fit to read.")
    if condition == "unbounded":
        raise UnsupportedModelError(UNBOUNDED_MESSAGE)
    return reported


def _run_check_search(verifier: SolutionVerifier, start: Solution | None) -> BackendResult | None:
    """Return the built-in search's result within its budget; None if it has no solution."""
    options = SolveOptions(node_limit=_CHECK_NODE_LIMIT, threads=1, progress=False)
    search = SearchBackend(verifier, options, Deadline(_CHECK_SECONDS))
    with limit_blas_threads(), suppress(*_CHECK_ERRORS):
        validate_model(verifier.model)
        if find_unsupported_feature(search) is None:
            if (result := run_search(search, start)).status == "interrupted":
                raise KeyboardInterrupt
            return result
    return None


def _find_local_optimum(refitter: Refitter, solution: Solution) -> float:
    """Return the least objective of `solution`, its neighbours, and one Block's heuristic."""
    candidates = [solution, refitter.find_better_neighbor(solution)]
    handlers = refitter.verifier.handlers
    if len(handlers) == 1 and not refitter.needs_solver:
        candidates += [
            refitter.complete_assignments([assignment], solution.parent_values, fix_integers=True)
            for assignment in islice(handlers[0].propose_assignments(Deadline(), None), 1)
        ]
    return min(candidate.objective_value for candidate in candidates if candidate)


def _find_rejection_reason(verifier: SolutionVerifier, solution: Solution) -> str | None:
    """Return why the model that the solver received does not support any bound."""
    for block in (handler.block for handler in verifier.handlers):
        if not block.formulation_components.has_reliable_units:
            return (
                f"the coefficients of {block.name} are too large or too small for a solver's "
                "tolerances; rescale the data, or use pyomo_subset.solve"
            )
    reason = verifier.find_bound_rejection_reason(solution, is_plain=True)
    return reason or plain_results.find_invalid_assumption(verifier, solution)


def _verify_bound(
    refitter: Refitter, solution: Solution, reported: SolverResult
) -> tuple[float, str | None]:
    """Return a valid bound on the objective, and any known reason why it proves nothing."""
    verifier, bound = refitter.verifier, reported.bound
    if handler := verifier.objective_handler:
        bound = handler.loss_transform.convert_to_criterion(bound)
    best_value, tolerance = solution.objective_value, verifier.compute_gap_tolerance(solution)
    is_interrupted = reported.termination_condition == "interrupted"
    if result := None if is_interrupted else _run_check_search(verifier, solution):
        proved_bound = result.dual_bounds[0]
        if proved_bound is not None and proved_bound >= best_value - tolerance:
            return min(proved_bound, best_value), None
        best_value = min(best_value, result.solutions[0].objective_value)
    if reason := _find_rejection_reason(verifier, solution):
        return -math.inf, reason
    if not (result and result.status == "optimal"):
        best_value = min(best_value, _find_local_optimum(refitter, solution))
    is_suboptimal = solution.objective_value > best_value + tolerance
    claims_proof = bound >= solution.objective_value - tolerance
    if bound > best_value + tolerance or (is_suboptimal and claims_proof):
        return -math.inf, "a feasible solution is better than the solver's bound"
    return bound, "a better solution exists; use pyomo_subset.solve" if is_suboptimal else None


def _verify_reported_result(verifier: SolutionVerifier, results: Any) -> list[Fit]:
    """Return each Block's Fit, with the reported status and bound if verification confirms them."""
    refitter = Refitter(verifier, Deadline())
    reported = _read_reported_result(refitter, results)
    if reported.objective is None:
        raise SolverFailedError(
            f"The solver stopped ({reported.termination_condition}) without a solution; any values "
            "in the model predate this solve."
        )
    regressions = [_read_solution(handler) for handler in verifier.handlers]
    parent_values = _read_parent_values(verifier, regressions)
    if violated_name := verifier.find_violation(
        regressions, parent_values, _DIRECT_SOLVE_TOLERANCE
    ):
        raise SolverFailedError(
            f"The solver's solution, once its binaries are rounded, violates {violated_name}. Use "
            "pyomo_subset.solve, which scales the constraints and verifies them."
        )
    solution = verifier.create_solution(regressions, parent_values)
    bound, message = _verify_bound(refitter, solution, reported)
    value, tolerance = solution.objective_value, verifier.compute_gap_tolerance(solution)
    status: Status = "optimal"
    if message or not (value == -math.inf or value - bound <= tolerance):
        condition = reported.termination_condition
        status = condition if condition in ("time_limit", "interrupted") else "feasible"
    message = message or "the solver's bound does not match a refit of its subset"
    name = getattr(results, "solver_name", None) or getattr(results.solver, "name", None)
    return [
        handler.create_fit(
            regression,
            RunSummary(
                status=status,
                solver=name if isinstance(name, str) else None,
                formulation=plain_results.get_formulation_name(handler),
                message=message if status == "feasible" else None,
            ),
            bound if bound > -math.inf and handler.usage.objective == "loss" else None,
        )
        for handler, regression in zip(verifier.handlers, regressions, strict=True)
    ]
