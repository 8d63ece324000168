"""The backend of Pyomo solvers: solve, verify, tighten and repeat, until the gap is closed."""

import copy
import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np

from pyomo_subset.errors import (
    INFEASIBLE_MESSAGE,
    UNBOUNDED_MESSAGE,
    InfeasibleError,
    SizeLimitError,
    SolverFailedError,
    UnsupportedModelError,
)
from pyomo_subset.formulations.least_squares import LINEAR
from pyomo_subset.results.solution import BackendResult, Solution
from pyomo_subset.runtime.cancellation import MIN_SETUP_SECONDS, SetupCancelledError, cancel_at
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions, Status
from pyomo_subset.solving.adapters.base import Adapter, SolverParameters, SolverResult
from pyomo_subset.solving.reformulation.working_model import WorkingModel
from pyomo_subset.solving.reporting.files import RunLog, write_model_file
from pyomo_subset.solving.reporting.result import create_backend_result
from pyomo_subset.solving.reporting.trace import add_solver_incumbents, convert_bounds
from pyomo_subset.solving.search_backend import SearchBackend
from pyomo_subset.solving.solve_state import SolveState, plan_next_round
from pyomo_subset.solving.verification.refitting import Assignments, Refitter, compute_key
from pyomo_subset.solving.verification.verifier import SolutionVerifier

_TIGHT_TOLERANCE = 1e-9
# Rounds allowed for numerical repairs; approximations refine for as long as they progress.
_MAX_REPAIRS, _MAX_FAILURES = 40, 2
# Solvers are asked for this share of the gap that counts as optimal.
_GAP_SHARE = 0.4
# Past this many variables, completing a heuristic's subset is the parent's whole problem.
_MAX_HEURISTIC_PARENT_VARIABLES = 200
# Past this many constraints each neighbour is costly, so the warm start's local search ends after
# a few in a row fail.
_MAX_FULL_SEARCH_CONSTRAINTS, _MAX_WARM_START_FAILURES = 2000, 2
# Solvers ignore a gain below about 1e-6, whatever gap they are asked for.
_MIN_VISIBLE_GAP = 1e-5
# The factor by which a round's units may be off for its bound to count.
MAX_SCALE_RATIO = 10.0
# Translation for the solver cannot be cancelled, and takes this multiple of the writing time.
_TRANSLATION_RATIO = 2.0
# In a model with more than one loss, the rest of the time limit is for a last local search.
_SOLVER_TIME_SHARE = 0.9


def is_valid_scale(reference_rss: float, incumbent_rss: float) -> bool:
    """Return whether `incumbent_rss` is within a factor of `MAX_SCALE_RATIO` of `reference_rss`."""
    return reference_rss / MAX_SCALE_RATIO <= incumbent_rss <= reference_rss * MAX_SCALE_RATIO


class SolverBackend:
    """One solve on one solver. Only `state` changes, so Ctrl-C always finds a consistent one."""

    def __init__(
        self,
        verifier: SolutionVerifier,
        adapter: Adapter,
        options: SolveOptions,
        deadline: Deadline,
        search: SearchBackend | None = None,
    ) -> None:
        self.verifier, self.adapter = verifier, adapter
        self.options, self.deadline = options, deadline
        self.refitter = Refitter(verifier, deadline)
        self.is_baseline = any(handler.is_baseline for handler in verifier.handlers)
        self.strengthen = options.strengthen and not self.is_baseline
        self.search = search if self.strengthen else None
        self._searched_incumbent: Solution | None = None
        self._has_partial_search = len(verifier.model.constraints) > _MAX_FULL_SEARCH_CONSTRAINTS
        handler = verifier.objective_handler
        trivial_bound = handler.compute_min_value() if handler else -math.inf
        self.state = SolveState(trivial_bound, counts_only_solver=not self.strengthen)

    def solve_model(self, start: Solution | None = None) -> BackendResult:
        """Return the best verified solution, and what is proved about it."""
        path, tee = self.options.log_file, self.options.tee or self.adapter.tee
        with nullcontext() if path is None else open(path, "w", encoding="utf-8") as stream:
            self.log = RunLog(self.verifier, stream, tee)
            status = self._run_rounds(start)
            uses_solver_solution = self._uses_solver_solution(status)
            result = create_backend_result(
                self.state, self.verifier, self.adapter.name, status, uses_solver_solution
            )
            self.log.write_result(result)
        return result

    def _run_rounds(self, start: Solution | None) -> Status:
        status: Status | None = None
        deadline = self.deadline
        if self.strengthen and (self.search or self.refitter.needs_solver):
            self.deadline = deadline.create_subdeadline(_SOLVER_TIME_SHARE)
        try:
            with self._cancel_at_deadline():
                self._find_initial_solution(start)
            while status is None:
                status = self._run_round()
            is_proved = self.state.is_proved(self.verifier)
            if status in ("time_limit", "feasible") and not (
                is_proved or self.deadline is deadline
            ):
                self._search_whole_neighborhood(deadline)
        except SetupCancelledError:
            status = "time_limit"
        except KeyboardInterrupt:
            if self.state.incumbent is None:
                raise
            status = "interrupted"
        return status

    def _uses_solver_solution(self, status: Status) -> bool:
        """Return whether to report the solver's own solution: a baseline gets no heuristic's."""
        if status != "optimal":
            return not self.options.strengthen or (self.is_baseline and status != "feasible")
        # An approximation can prove the incumbent while its own optimum is a worse solution.
        solution = self.state.solver_solution
        if self.strengthen or solution is None:
            return False
        max_gap = max(self._user_gap, self.verifier.compute_gap_tolerance(solution))
        return solution.objective_value - self.state.dual_bound <= max_gap

    def _cancel_at_deadline(self) -> AbstractContextManager[None]:
        return cancel_at(self.deadline.create_subdeadline(min_seconds=MIN_SETUP_SECONDS))

    def _find_initial_solution(self, start: Solution | None) -> None:
        """Find an incumbent. Even unstrengthened, it sets the scale and tests the proof."""
        if self.search:
            max_failures = _MAX_WARM_START_FAILURES if self._has_partial_search else math.inf
            deadline = self.deadline.create_subdeadline(0.25)
            self._run_heuristic(self.search, deadline, start, max_failures)
            cuts = self.search.find_root_cuts(self.deadline.create_subdeadline(0.1))
            self.state = replace(self.state, root_cuts=cuts)
        elif start:
            given = self.verifier.verify_solution(start.regressions, start.parent_values)
            completed = self.refitter.complete_assignments(start.assignments, start.parent_values)
            self.state = self.state.add_solution(given).add_solution(completed)
        if not (self.search and self.state.incumbent):
            self._complete_proposals()

    def _run_heuristic(
        self, search: SearchBackend, deadline: Deadline, start: Solution | None, max_failures: float
    ) -> None:
        # The heuristic keeps to its own deadline, and still needs a first solution after it.
        with cancel_at(Deadline()):
            self.state = self.state.add_solution(
                search.run_heuristic(deadline, start, max_failures)
            )
        self._searched_incumbent = None if deadline.is_expired() else self.state.incumbent

    def _search_whole_neighborhood(self, deadline: Deadline) -> None:
        """Move the incumbent until no add, drop or swap improves it, or until `deadline`."""
        is_searched = self.state.incumbent is self._searched_incumbent
        if self.search and (self._has_partial_search or not is_searched):
            self._run_heuristic(self.search, deadline, self.state.incumbent, math.inf)
        while not self.search and self.state.incumbent:
            if (
                better := self.refitter.search_neighborhood(self.state.incumbent, deadline)
            ) is None:
                return
            self.state = self.state.add_solution(better)

    def _complete_proposals(self) -> None:
        model, refitter, threads = self.verifier.model, self.refitter, self.options.threads
        proposals = [
            list(h.propose_assignments(self.deadline, threads)) for h in self.verifier.handlers
        ]
        candidates = list(zip(*proposals, strict=False))
        best = candidates[0] if candidates else ()
        if len(best) > 1 and len({len(assignment) for assignment in best}) == 1:
            # Blocks often share one support.
            shared = [np.logical_or.reduce(best), np.logical_and.reduce(best), *best]
            candidates += [(assignment,) * len(best) for assignment in shared]
        if (
            refitter.has_parent_integers
            and len(model.parent_variables) > _MAX_HEURISTIC_PARENT_VARIABLES
        ):
            candidates = []
        parent_values = model.read_parent_values()
        tries_all = self.verifier.objective_index is None and bool(model.objective.indices)
        for assignments in candidates:
            if self.state.incumbent is None or (tries_all and not self.deadline.is_expired()):
                self.state = self.state.add_solution(
                    refitter.complete_assignments(assignments, parent_values)
                )
        if not refitter.needs_solver:
            self._run_local_search()

    def _run_local_search(self) -> None:
        while self.state.incumbent and not self.deadline.is_expired():
            if self.state.incumbent is self._searched_incumbent:
                return
            if (better := self.refitter.find_better_neighbor(self.state.incumbent)) is None:
                return
            self.state = self.state.add_solution(better)

    def _run_round(self) -> Status | None:
        """Run the solver once; return the status, or None for another round."""
        previous = self.state.incumbent
        if previous and previous.objective_value == -math.inf:
            return "optimal"
        if self.state.round_count and self.deadline.is_expired():
            return "time_limit"
        if self._remaining_node_count == 0:
            return "node_limit"
        try:
            working, result, requested_gap = self._run_solver()
        except SolverFailedError as error:
            return self._recover_from_failure(str(error), None)
        condition, previous = result.termination_condition, self.state.incumbent
        stop_status: Status | None = (
            condition if condition in ("time_limit", "node_limit", "interrupted") else None
        )
        if reason := next(filter(None, (b.bound_rejection_reason for b in working.blocks)), None):
            # Only the solution counts. A better one brings cuts that may remove the reason.
            self.state = replace(self.state, message=reason)
            self._accept_solution(working, result, -math.inf)
            return stop_status or ("feasible" if self.state.incumbent is previous else None)
        if condition == "unbounded":
            raise UnsupportedModelError(UNBOUNDED_MESSAGE)
        if condition == "infeasible" and previous is None:
            raise InfeasibleError(INFEASIBLE_MESSAGE)
        bound = math.inf if condition == "infeasible" else working.convert_bound(result.bound)
        bound = min([bound, *(self.refitter.optimal_values[key] for key in self.state.excluded)])
        assignments = self._accept_solution(working, result, bound)
        is_improved = self.state.incumbent is not previous
        if condition == "finished" and is_improved and not self._has_valid_scale(working):
            return None
        is_sound = self._accept_bound(working, result, bound)
        if stop_status:
            return stop_status
        own_gap = math.inf if result.objective is None else result.objective - result.bound
        stopped_early = condition != "infeasible" and own_gap > max(2 * requested_gap, 1e-6)
        if self.state.is_proved(self.verifier):
            # The result is still optimal if the bound proves the solution that is reported.
            return "feasible" if stopped_early and not self.options.strengthen else "optimal"
        if condition == "stopped":
            if self._may_stop_early:
                return "feasible"
            return self._recover_from_failure("the solver stopped before a proof", assignments)
        if is_sound and (incumbent := self.state.incumbent) and result.objective is not None:
            if result.bound == -math.inf:
                self.state = replace(self.state, message="the solver gave no bound")
                return "feasible"
            gap = incumbent.objective_value - self.state.dual_bound
            if gap <= self._user_gap or (self._may_stop_early and stopped_early):
                return "feasible"
        if is_sound:
            message = "the solver's objective does not match a refit of its subset"
            self.state = replace(self.state, message=message)
        return self._prepare_repair(assignments, is_sound)

    @property
    def _may_stop_early(self) -> bool:
        """Whether options that we do not control may stop the solver before a proof."""
        return bool(
            self.options.solver_options or self.adapter.options or not self.adapter.is_native
        )

    @property
    def _remaining_node_count(self) -> int | None:
        limit = self.options.node_limit
        return None if limit is None else max(limit - (self.state.node_count or 0), 0)

    @property
    def _user_gap(self) -> float:
        magnitude = abs(self.state.incumbent.objective_value) if self.state.incumbent else 0.0
        return max(self.options.abs_gap, self.options.rel_gap * magnitude)

    @property
    def _max_objective_scale(self) -> float:
        """The largest unit of the objective in which a solver sees the gap that counts."""
        incumbent = self.state.incumbent
        tolerance = self.verifier.compute_gap_tolerance(incumbent) if incumbent else 0.0
        return tolerance / _MIN_VISIBLE_GAP or math.inf

    def _accept_solution(
        self, working: WorkingModel, result: SolverResult, bound: float
    ) -> Assignments | None:
        """Verify the solver's solution and improve the incumbent; return the solver's binaries."""
        assignments = None
        if result.objective is not None:
            handlers = self.verifier.handlers
            binaries, coefficients = zip(*map(working.read_block, handlers), strict=True)
            assignments = [
                h.drop_redundant_terms(a) for h, a in zip(handlers, binaries, strict=True)
            ]
            solution = self.refitter.refit_solver_solution(working, bound)
            visited = (*self.state.visited, coefficients)
            self.state = replace(self.state, visited=visited).add_solver_solution(solution)
            self.state = add_solver_incumbents(self.state, self.refitter, working, result, solution)
        self._run_local_search()
        return assignments

    def _has_valid_scale(self, working: WorkingModel) -> bool:
        """Return whether a round's units, set before the incumbent was known, can prove it."""
        incumbent, index = self.state.incumbent, self.verifier.objective_index
        if self.is_baseline or incumbent is None:
            return True
        if index is None:
            return working.objective_scale <= MAX_SCALE_RATIO * self._max_objective_scale
        reference_rss = working.blocks[index].reference_rss
        return reference_rss is None or is_valid_scale(
            reference_rss, incumbent.regressions[index].fit.rss
        )

    def _accept_bound(self, working: WorkingModel, result: SolverResult, bound: float) -> bool:
        """Record a round's `bound`, and return True, unless the incumbent contradicts it."""
        points = convert_bounds(self.state, working, result, bound)
        state = replace(self.state, bound_points=(*self.state.bound_points, *points))
        incumbent, tolerance = state.incumbent, self.verifier.compute_gap_tolerance(state.incumbent)
        if incumbent and state.dual_bound > incumbent.objective_value + tolerance:
            state = state.add_failure("a feasible solution is better than the solver's bound")
            self.state = state.discard_bounds()
            return False
        self.state = state
        return True

    def _recover_from_failure(self, reason: str, assignments: Assignments | None) -> Status | None:
        self.state = self.state.add_failure(reason)
        return self._prepare_repair(assignments, False) if self.state.incumbent else "feasible"

    def _prepare_repair(self, assignments: Assignments | None, is_sound: bool) -> Status | None:
        """Return None if another round can help, and `"feasible"` if not."""
        if self.is_baseline or self.state.failure_count > _MAX_FAILURES:
            return "feasible"
        self.state = self.state.tighten(assignments, is_sound, self.refitter.optimal_values)
        return None if self.state.repair_count <= _MAX_REPAIRS else "feasible"

    def _write_working_model(self) -> WorkingModel:
        model, incumbent = self.verifier.model, self.state.incumbent
        block_options = plan_next_round(self.state, self.verifier, self.adapter, self.strengthen)
        values = incumbent.parent_values if incumbent else model.read_parent_values()
        return WorkingModel(
            model,
            self.verifier.handlers,
            block_options,
            values,
            None,
            self._max_objective_scale,
            self.adapter.supports_matrix_rows,
        )

    def _run_solver(self) -> tuple[WorkingModel, SolverResult, float]:
        """Write and solve one round; return its model, its result and its requested gap."""
        stopwatch, model = Deadline(), self.verifier.model
        with self._cancel_at_deadline():
            try:
                working = self._write_working_model()
            except UnsupportedModelError:
                is_plain = not model.linking_constraints and all(
                    u.is_least_squares for u in model.usages
                )
                if self.state.incumbent is not None or is_plain:
                    raise
                self.state = self.state.add_solution(self.refitter.find_any_solution())
                working = self._write_working_model()
        working.validate_for(self.adapter)
        cuts = () if self.state.failure_count else self.state.root_cuts
        self.state = replace(self.state, blocks=working.blocks, root_cuts=cuts)
        try:
            for cut in cuts:
                working.add_cut(cut)
            for assignments in self.state.excluded.values():
                working.add_no_good_cut(assignments)
        except InfeasibleError:
            return working, SolverResult("infeasible"), 0.0
        translation_seconds = _TRANSLATION_RATIO * stopwatch.get_elapsed_seconds()
        if self.options.model_file is not None:
            write_model_file(working, self.options.model_file, self.adapter.name)
        reserve = translation_seconds if translation_seconds > MIN_SETUP_SECONDS else 0.0
        is_late = self.deadline.get_remaining_seconds() <= reserve
        if is_late and self.state.round_count == 0 and self.state.incumbent:
            return working, SolverResult("time_limit"), 0.0
        parameters = self._choose_parameters(working)
        self.log.write_round(self.state, self.adapter.name, working)
        try:
            result = self.adapter.run(working.model, parameters)
        except SizeLimitError:
            is_requested = any(handler.options.formulation for handler in self.verifier.handlers)
            if is_requested or self.adapter.formulation.degree == 1:
                raise
            # Free licences allow far larger linear models than quadratic ones.
            self.adapter = copy.copy(self.adapter)
            self.adapter.formulation, self.adapter.has_size_limit = LINEAR, True
            return self._run_solver()
        self.state = self.state.add_round(result, parameters.start)
        return working, result, parameters.abs_gap

    def _choose_parameters(self, working: WorkingModel) -> SolverParameters:
        state, options, has_loss = self.state, self.options, working.objective_block is not None
        tolerance = self.verifier.compute_gap_tolerance(state.incumbent)
        has_start = (
            state.incumbent is not None
            and compute_key(state.incumbent.assignments) not in state.excluded
        )
        start = has_start and self.strengthen and self.adapter.is_native
        is_linear = not any(constraint.nonlinear for constraint in self.verifier.model.constraints)
        return SolverParameters(
            deadline=self.deadline,
            threads=options.threads,
            seed=options.seed,
            abs_gap=max(_GAP_SHARE * tolerance, 0.9 * self._user_gap) * working.objective_slope,
            rel_gap=0.0 if state.incumbent or has_loss else options.rel_gap,
            tolerance=_TIGHT_TOLERANCE if state.repair_count else None,
            start=start,
            emphasize_proof=start
            and has_loss
            and is_linear
            and not self.refitter.has_parent_integers,
            use_default_strategy=self.is_baseline,
            tee=options.tee,
            options=options.solver_options,
            node_limit=self._remaining_node_count,
            log=self.log.stream,
            is_monitored=True,
            matrix_rows=working.matrix_rows,
        )
