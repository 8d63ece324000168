"""The result of a solve on a Pyomo solver, from its final state."""

import math
from collections.abc import Iterable
from dataclasses import replace

from pyomo_subset.errors import SolverFailedError
from pyomo_subset.results.solution import BackendResult, RunInfo
from pyomo_subset.runtime.options import Status
from pyomo_subset.solving.reporting.trace import merge_points
from pyomo_subset.solving.solve_state import SolveState
from pyomo_subset.solving.verification.verifier import SolutionVerifier


def create_backend_result(
    state: SolveState,
    verifier: SolutionVerifier,
    solver_name: str,
    status: Status,
    uses_solver_solution: bool,
) -> BackendResult:
    """Return the incumbent or, if `uses_solver_solution`, the solver's own where it has one."""
    solution, message = state.incumbent, state.message if status == "feasible" else None
    incumbent_points = state.solver_points
    if uses_solver_solution and state.solver_solution:
        solution = state.solver_solution
    elif uses_solver_solution:
        message = message or "the solver found no subset; this is a heuristic's"
    elif not state.counts_only_solver:
        incumbent_points += state.incumbent_points
    if solution is None:
        reason = state.message if status == "feasible" and state.message else status
        raise SolverFailedError(
            f"{solver_name} stopped ({reason}) without a solution that meets the model's "
            f"constraints. Allow more {'nodes' if status == 'node_limit' else 'time'}, or try "
            "solver='scip'."
        )
    if rejection_reason := verifier.find_bound_rejection_reason(solution, is_plain=False):
        state, message = state.discard_bounds(), rejection_reason
    if replace(state, incumbent=solution).is_proved(verifier):
        status = "optimal"
    elif status == "optimal":
        status = "feasible"
    value, bound_points = solution.objective_value, state.bound_points
    bound = min(state.dual_bound, value)
    has_bound = math.isfinite(bound) or bound == value
    is_bound_suspect = rejection_reason is not None or state.failure_count > 0
    if uses_solver_solution and status != "optimal" and not is_bound_suspect:
        bound = min(state.solver_bound, value)
    elif not state.counts_only_solver and incumbent_points:
        bound_points += (min(incumbent_points)._replace(bound=state.trivial_bound),)
    # The refit of an earlier incumbent of the solver may be better than that of its last one.
    min_value = value - verifier.compute_gap_tolerance(solution)
    points = [*(point for point in incumbent_points if point.incumbent >= min_value), *bound_points]
    return BackendResult(
        (solution,),
        (bound if has_bound else None,),
        (status,),
        state.node_count,
        _create_run_info(state, solver_name, message),
        merge_points(points),
    )


def _create_run_info(state: SolveState, solver_name: str, message: str | None) -> RunInfo:
    cuts = [cut for block in state.blocks for cut in block.cuts]
    cuts += ["no_good"] * bool(state.excluded) + ["warm_start"] * state.used_warm_start
    return RunInfo(
        solver=solver_name,
        formulation=join_names(block.formulation.name for block in state.blocks),
        link=join_names(block.link for block in state.blocks),
        cuts=tuple(dict.fromkeys(cuts)),
        rounds=state.round_count,
        solve_time=state.solve_time,
        message=message,
        variable_count=state.variable_count,
        constraint_count=state.constraint_count,
    )


def join_names(names: Iterable[str]) -> str | None:
    """Return the distinct `names` joined by `+`, or None if there are none."""
    return "+".join(dict.fromkeys(names)) or None
