"""Choose the backend for a model, and run it. The model's Vars are not touched."""

import math
import warnings
from dataclasses import replace

from pyomo.core.base.block import BlockData

from pyomo_subset.blocks.subset import reject_exact_fit
from pyomo_subset.errors import SolverFailedError, UnsupportedModelError
from pyomo_subset.formulations.options import FormulationOptions
from pyomo_subset.results.solution import BackendResult, Solution
from pyomo_subset.runtime.blas import limit_blas_threads
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SOLVER_OPTIONS, SolveOptions
from pyomo_subset.solving.adapters import choose_adapter
from pyomo_subset.solving.backend import SolverBackend
from pyomo_subset.solving.canonical.validation import validate_model
from pyomo_subset.solving.glm import search as glm_search
from pyomo_subset.solving.handlers import create_handler
from pyomo_subset.solving.handlers.subset import SubsetHandler
from pyomo_subset.solving.reformulation.disjunctive.bounds import linearize_model
from pyomo_subset.solving.search_backend import UNRESOLVED_MESSAGE, SearchBackend
from pyomo_subset.solving.verification.verifier import SolutionVerifier
from pyomo_subset.solving.verification.warm_start import read_warm_start

_FORMULATION_REASON = "it uses no formulation, link, big_m or sos1_size"


def prepare_model(
    pyomo_model: BlockData, options: SolveOptions, deadline: Deadline
) -> SolutionVerifier:
    """Read and validate `pyomo_model`; return its verifier, which holds its Blocks' handlers."""
    formulation = FormulationOptions.extract({"formulation": options.formulation}).formulation
    model = linearize_model(pyomo_model, deadline)
    validate_model(model)
    return SolutionVerifier(model, [create_handler(usage, formulation) for usage in model.usages])


def run_backend(
    verifier: SolutionVerifier, options: SolveOptions, deadline: Deadline
) -> BackendResult:
    """Solve on the solver that `options` name; by default on the built-in search, or else SCIP."""
    with limit_blas_threads():
        result = _dispatch_model(verifier, options, deadline)
    for handler, solution in zip(verifier.handlers, result.solutions[0].regressions, strict=True):
        is_ranked = isinstance(handler, SubsetHandler) and handler.usage.measures - {"rss"}
        if is_ranked and solution.value == -math.inf:
            reject_exact_fit(handler.problem, solution.selected)
    if result.run_info.message and result.status == "feasible":
        warnings.warn(
            f"The solution is not proved optimal: {result.run_info.message}.", stacklevel=3
        )
    return result


def _dispatch_model(
    verifier: SolutionVerifier, options: SolveOptions, deadline: Deadline
) -> BackendResult:
    start = read_warm_start(verifier) if options.warmstart else None
    search = SearchBackend(verifier, options, deadline)
    if not (options.solver is None or options.requests_built_in):
        return _run_solver(search, start, None)
    has_formulation = any(handler.options != FormulationOptions() for handler in verifier.handlers)
    if reason := _FORMULATION_REASON if has_formulation else find_unsupported_feature(search):
        if options.requests_built_in:
            raise UnsupportedModelError(
                f"The built-in search cannot take this: {reason}. Use solver='scip'."
            )
        return _run_solver(search, start, reason)
    try:
        result = run_search(search, start)
    except SolverFailedError:
        if options.requests_built_in or not search.is_unresolved:
            raise
        return _run_solver(search, start, UNRESOLVED_MESSAGE)
    if options.requests_built_in or not search.is_unresolved:
        return result
    return _run_solver(search, result.solutions[0], UNRESOLVED_MESSAGE)


def run_search(search: SearchBackend, start: Solution | None) -> BackendResult:
    """Run the built-in search that suits the model, which has no unsupported feature."""
    verifier, options, deadline = search.verifier, search.options, search.deadline
    if _is_lone_regression(verifier):
        return verifier.handlers[0].run_search(options, deadline, start)
    if verifier.handlers[0].block.family:
        return glm_search.solve_model(verifier, options, deadline, start)
    return search.solve_model(start)


def _run_solver(
    search: SearchBackend, start: Solution | None, fallback_reason: str | None
) -> BackendResult:
    """Solve on a Pyomo solver, with the heuristic of `search` where that takes the model."""
    verifier, options = search.verifier, search.options
    if name := options.find_unsupported_option(SOLVER_OPTIONS):
        raise ValueError(f"Only the built-in search takes {name}; drop it or the solver.")
    adapter = choose_adapter("scip" if options.solver is None else options.solver)
    is_embedded = options.strengthen and not _is_lone_regression(verifier)
    heuristic = search if is_embedded and not search.unsupported_feature else None
    backend = SolverBackend(verifier, adapter, options, search.deadline, heuristic)
    result = backend.solve_model(start)
    return replace(result, run_info=replace(result.run_info, fallback_reason=fallback_reason))


def _is_lone_regression(verifier: SolutionVerifier) -> bool:
    """Return whether the model is one Block's loss, with constraints on its selection alone."""
    model, (handler, *others) = verifier.model, verifier.handlers
    is_linked = others or model.linking_constraints or model.sets
    return bool(handler.usage.objective) and not (is_linked or handler.usage.has_coefficient_bounds)


def find_unsupported_feature(search: SearchBackend) -> str | None:
    """Return why the built-in search cannot take this model or these options, if it cannot."""
    for handler in search.verifier.handlers:
        if reason := handler.find_unsupported_feature(search.options):
            return reason
    if _is_lone_regression(search.verifier):
        return None
    if any(handler.block.family for handler in search.verifier.handlers):
        return glm_search.find_unsupported_feature(search.verifier)
    return search.unsupported_feature
