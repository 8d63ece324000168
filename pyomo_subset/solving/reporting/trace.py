"""Convert a solver's samples to verified trace points, in the units of the objective value."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pyomo_subset.formulations.components import set_values
from pyomo_subset.results.solution import Solution
from pyomo_subset.runtime.deadline import read_clock
from pyomo_subset.runtime.progress import TracePoint
from pyomo_subset.solving.adapters.base import SolverResult
from pyomo_subset.solving.reformulation.working_model import WorkingModel
from pyomo_subset.solving.solve_state import SolveState
from pyomo_subset.solving.verification.refitting import Refitter
from pyomo_subset.solving.verification.verifier import SolutionVerifier

# The relative difference within which a sample's objective is that of the round's last solution.
_SAME_OBJECTIVE_TOLERANCE = 1e-9


def get_min_bound(state: SolveState, working: WorkingModel) -> float:
    """Return the bound that any finite bound of the solver on `working` implies.

    The conversion of Dinkelbach's objective ignores that the solver's squares are non-negative.
    """
    loss = working.objective_block and working.objective_block.loss
    return state.trivial_bound if loss and loss.is_approximate else -math.inf


def convert_bounds(
    state: SolveState, working: WorkingModel, result: SolverResult, final_bound: float
) -> Iterator[TracePoint]:
    """Yield the bounds of the last round of `state`, latest first. None exceeds a later one."""
    min_bound = get_min_bound(state, working)
    bound = final_bound if result.bound == -math.inf else max(final_bound, min_bound)
    yield TracePoint(read_clock(), math.inf, bound, state.node_count or 0)
    for sample in reversed(result.bounds):
        if sample.bound == -math.inf:
            return
        bound = min(bound, max(working.convert_bound(sample.bound), min_bound))
        yield TracePoint(sample.time, math.inf, bound, state.convert_node_count(sample.nodes))


def add_solver_incumbents(
    state: SolveState,
    refitter: Refitter,
    working: WorkingModel,
    result: SolverResult,
    last_solution: Solution | None,
) -> SolveState:
    """Return `state` with a point for each of the last round's incumbents that passes the checks.

    The solver's own objective may be an approximation, so each is refitted; `last_solution` is
    the refit of the last one. This overwrites the values in `working`.
    """
    if result.objective is None:
        return state
    verifier, points = refitter.verifier, []
    last_objective = result.objective + _SAME_OBJECTIVE_TOLERANCE * max(abs(result.objective), 1)
    last_time, last_node_count = state.round_end_time, state.node_count or 0
    for sample in result.incumbents:
        node_count = state.convert_node_count(sample.nodes)
        if sample.objective <= last_objective:
            last_time, last_node_count = sample.time, node_count
            break
        set_values(zip(result.variables, sample.values, strict=True))
        if (solution := _verify_sample(verifier, working)) is None:
            continue
        points.append(TracePoint(sample.time, solution.objective_value, -math.inf, node_count))
        best_value = state.incumbent.objective_value if state.incumbent else math.inf
        if solution.objective_value < best_value - verifier.compute_gap_tolerance(solution):
            state = state.add_solution(refitter.refit_solver_solution(working) or solution)
    if last_solution is not None:
        value = last_solution.objective_value
        points.append(TracePoint(last_time, value, -math.inf, last_node_count))
    return replace(state, solver_points=(*state.solver_points, *points))


def _verify_sample(verifier: SolutionVerifier, working: WorkingModel) -> Solution | None:
    """Return the refit of the values in `working`, or else those values; call no solver."""
    blocks = [(h, h.drop_redundant_terms(working.read_assignment(h))) for h in verifier.handlers]
    if not all(handler.is_feasible_assignment(assignment) for handler, assignment in blocks):
        return None
    parent_values = working.read_parent_values()
    # Evaluating the solver's coefficients costs more than the refit, so it comes second.
    return verifier.verify_solution(
        [handler.fit_assignment(assignment) for handler, assignment in blocks], parent_values
    ) or verifier.verify_solution(
        [h.fit_assignment(a, working.read_block(h)[1]) for h, a in blocks], parent_values
    )


def merge_points(points: Iterable[TracePoint]) -> tuple[TracePoint, ...]:
    """Return the best values so far, at each time at which one of `points` improves them."""
    merged: list[TracePoint] = []
    incumbent, bound = math.inf, -math.inf
    for point in sorted(points):
        if point.incumbent < incumbent or point.bound > bound:
            incumbent, bound = min(incumbent, point.incumbent), max(bound, point.bound)
            merged.append(TracePoint(point.time, incumbent, bound, point.nodes))
    return tuple(merged)
