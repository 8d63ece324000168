"""What is known between the rounds of one solve, and the next round that follows from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pyomo_subset.results.solution import Solution
from pyomo_subset.runtime.deadline import read_clock
from pyomo_subset.runtime.progress import TracePoint
from pyomo_subset.solving.adapters.base import Adapter, SolverResult
from pyomo_subset.solving.canonical.parent_constraints import (
    ParentConstraint,
    get_bounds,
    propagate_bounds,
)
from pyomo_subset.solving.handlers.base import Coefficients
from pyomo_subset.solving.reformulation.options import ReformulatedBlock, ReformulationOptions
from pyomo_subset.solving.verification.refitting import Assignments, compute_key
from pyomo_subset.solving.verification.verifier import SolutionVerifier


@dataclass(frozen=True)
class SolveState:
    """The progress of one solve on one solver. Bounds are on a Solution's objective value.

    Attributes:
        trivial_bound: The bound that needs no solver.
        counts_only_solver: Whether the trace omits that bound and the heuristics' solutions.
        bound_points: The solver's bounds that nothing has contradicted.
        incumbent_points: Each improvement of `incumbent`.
        solver_points: The verified values of the solver's own incumbents.
        incumbent: The best verified solution.
        solver_solution: The best of the verified solutions at which the solver ended a round.
        visited: For each visited solution, every Block's coefficients.
        returned_keys: The keys of the assignments that the solver has returned.
        excluded: By key, the assignments that are cut off, since their best value is known.
        root_cuts: Constraints from the root of the built-in search, until a check fails.
        blocks: The Blocks as the last round wrote them.
        failure_count: How often the solver failed, or a check contradicted it.
        repair_count: How many rounds were repeated for numerical reasons.
        previous_node_count: The nodes before the last round. A round has at least its root.
        round_end_time: When the solver ended the last round, by `read_clock`.
        message: Why the last round gave no proof.
    """

    trivial_bound: float
    counts_only_solver: bool = False
    bound_points: tuple[TracePoint, ...] = ()
    incumbent_points: tuple[TracePoint, ...] = ()
    solver_points: tuple[TracePoint, ...] = ()
    incumbent: Solution | None = None
    solver_solution: Solution | None = None
    visited: tuple[Sequence[Coefficients], ...] = ()
    returned_keys: frozenset[bytes] = frozenset()
    excluded: Mapping[bytes, Assignments] = field(default_factory=dict)
    root_cuts: Sequence[ParentConstraint] = ()
    blocks: Sequence[ReformulatedBlock] = ()
    failure_count: int = 0
    repair_count: int = 0
    round_count: int = 0
    node_count: int | None = None
    previous_node_count: int = 0
    round_end_time: float = 0.0
    variable_count: int | None = None
    constraint_count: int | None = None
    solve_time: float = 0.0
    used_warm_start: bool = False
    message: str | None = None

    @property
    def solver_bound(self) -> float:
        """The best of the solver's own bounds."""
        return max((point.bound for point in self.bound_points), default=-math.inf)

    @property
    def dual_bound(self) -> float:
        """The best bound that nothing has contradicted."""
        return max(self.trivial_bound, self.solver_bound)

    def is_proved(self, verifier: SolutionVerifier) -> bool:
        """Return whether `dual_bound` proves `incumbent` optimal."""
        if self.incumbent is None:
            return False
        value = self.incumbent.objective_value
        tolerance = verifier.compute_gap_tolerance(self.incumbent)
        return value == -math.inf or value - self.dual_bound <= tolerance

    def convert_node_count(self, round_node_count: int) -> int:
        """Return the nodes over all rounds, at `round_node_count` nodes into the last one."""
        return min(self.previous_node_count + max(round_node_count, 1), self.node_count or 0)

    def discard_bounds(self) -> "SolveState":
        """Return the state without the solver's bounds, after one was found invalid."""
        return replace(self, bound_points=())

    def add_solution(self, solution: Solution | None) -> "SolveState":
        """Return the state after visiting `solution`, which replaces a worse incumbent."""
        if solution is None:
            return self
        coefficients = [regression.fit[:2] for regression in solution.regressions]
        state, value = (
            replace(self, visited=(*self.visited, coefficients)),
            solution.objective_value,
        )
        if self.incumbent is not None and not value < self.incumbent.objective_value:
            return state
        point = TracePoint(read_clock(), value, -math.inf, self.node_count or 0)
        return replace(state, incumbent=solution, incumbent_points=(*self.incumbent_points, point))

    def add_solver_solution(self, solution: Solution | None) -> "SolveState":
        """Return the state after the solver has ended a round at `solution`."""
        candidates = filter(None, (solution, self.solver_solution))
        best = min(candidates, key=lambda candidate: candidate.objective_value, default=None)
        return replace(self.add_solution(solution), solver_solution=best)

    def add_round(self, result: SolverResult, used_warm_start: bool) -> "SolveState":
        """Return the state after the solver has run once more."""
        return replace(
            self,
            round_count=self.round_count + 1,
            solve_time=self.solve_time + result.seconds,
            node_count=self.node_count
            if result.nodes is None
            else (self.node_count or 0) + max(result.nodes, 1),
            previous_node_count=self.node_count or 0,
            round_end_time=read_clock(),
            variable_count=result.variable_count,
            constraint_count=result.constraint_count,
            used_warm_start=self.used_warm_start or used_warm_start,
        )

    def add_failure(self, reason: str) -> "SolveState":
        """Return the state after the solver failed, or was contradicted, for `reason`."""
        return replace(self, message=reason, failure_count=self.failure_count + 1)

    def tighten(
        self, assignments: Assignments | None, is_sound: bool, optimal_values: Mapping[bytes, float]
    ) -> "SolveState":
        """Return the state for another round, after one that returned `assignments` unproved."""
        key = None if assignments is None else compute_key(assignments)
        is_new = key is not None and key not in self.returned_keys
        is_refinement = is_sound and is_new and any(block.is_approximate for block in self.blocks)
        state = replace(self, repair_count=self.repair_count + (not is_refinement))
        if assignments is None or key is None:
            return state
        state = replace(state, returned_keys=state.returned_keys | {key})
        is_incumbent = self.incumbent is not None and key == compute_key(self.incumbent.assignments)
        if key in optimal_values and not (is_incumbent and (is_new or state.repair_count < 2)):
            return replace(state, excluded={**state.excluded, key: assignments})
        return state


def plan_next_round(
    state: SolveState, verifier: SolutionVerifier, adapter: Adapter, strengthen: bool
) -> list[ReformulationOptions]:
    """Return how to write each Block, with the limits that the incumbent and the model imply."""
    # The incumbent's limits are also the best cure for a badly scaled model.
    has_failed, incumbent = state.failure_count > 0, state.incumbent
    upper_bounds = _compute_implied_upper_bounds(verifier, incumbent)
    block_options = []
    for index, handler in enumerate(verifier.handlers):
        max_rss, max_value = (
            upper_bounds.get(handler.usage.get_measure_index(measure), math.inf)
            for measure in ("rss", "criterion")
        )
        if incumbent is not None and index == verifier.objective_index:
            max_value = min(max_value, incumbent.objective_value)
        options = ReformulationOptions(
            adapter,
            strengthen=strengthen or has_failed,
            incumbent=None if incumbent is None else incumbent.regressions[index],
            max_rss=max_rss,
            max_value=max_value,
            numerical_emphasis=has_failed,
            visited=tuple(coefficients[index] for coefficients in state.visited),
        )
        block_options.append(options)
    return block_options


def _compute_implied_upper_bounds(
    verifier: SolutionVerifier, incumbent: Solution | None
) -> dict[int, float]:
    """Return by index each variable's upper bound among solutions as good as `incumbent`."""
    model, constraints = verifier.model, verifier.model.linking_constraints
    if all(usage.is_only_minimized for usage in model.usages):
        return {}
    if incumbent is not None and verifier.objective_index is None:
        cutoff = incumbent.objective_value + verifier.compute_gap_tolerance(incumbent)
        constraints = [*constraints, replace(model.objective, upper=cutoff)]
    bounds = [get_bounds(variable) for variable in model.variables]
    for handler in verifier.handlers:
        bounds[handler.usage.get_measure_index("rss")][0] = handler.compute_min_rss()
        bounds[handler.usage.get_measure_index("criterion")][0] = handler.compute_min_value()
    propagate_bounds(constraints, bounds)
    return {index: upper for index, (_, upper) in enumerate(bounds)}
