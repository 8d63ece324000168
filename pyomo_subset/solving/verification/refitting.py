"""No solver is believed: fix its integers, refit, and try the neighbours of the result."""

import contextlib
import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from pyomo_subset.errors import (
    INFEASIBLE_MESSAGE,
    UNBOUNDED_MESSAGE,
    InfeasibleError,
    SolverFailedError,
    UnsupportedModelError,
)
from pyomo_subset.results.solution import RegressionSolution, Solution
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.solving.adapters.base import SolverParameters, SolverResult
from pyomo_subset.solving.adapters.scip import Scip
from pyomo_subset.solving.reformulation.options import ReformulationOptions
from pyomo_subset.solving.reformulation.working_model import WorkingModel
from pyomo_subset.solving.verification.verifier import SolutionVerifier

Assignments = Sequence[np.ndarray]
# A refit may overrun the time limit by this much, or a solver's last solution would be lost.
_GRACE_SECONDS = 1.0
# How many neighbours to try when each needs a solver.
_MAX_COSTLY_NEIGHBORS = 10
# A refit is convex as a rule: past a few nodes SCIP is only branching on rounding error.
_REFIT_NODE_LIMIT, _REFIT_GAP = 20, 1e-5
# A deviance sums the errors of its rows, so SCIP would only branch in vain for a smaller gap.
_DEVIANCE_GAP = 2e-6
_MAX_CACHED_REFITS = 10_000
# With more constraints than this, a refit starts without those on coefficients alone.
_MAX_EAGER_CONSTRAINTS = 200
# How many of the violated ones each round adds.
_LAZY_BATCH_SIZE = 50


def compute_key(assignments: Assignments) -> bytes:
    """Return an assignment of all the Blocks' binaries in hashable form."""
    return np.concatenate(assignments).tobytes()


class Refitter:
    """Finds the best verified solution that has given binaries.

    Attributes:
        optimal_values: By key, the best objective value of each assignment for which it is known.
    """

    def __init__(self, verifier: SolutionVerifier, deadline: Deadline) -> None:
        self.verifier, self.deadline = verifier, deadline
        self.model, self.handlers = verifier.model, verifier.handlers
        self.has_parent_variables = bool(self.model.parent_variables)
        self.has_parent_integers = bool(self.model.is_integer[self.model.parent_start :].any())
        self.is_separable = all(handler.has_exact_refit for handler in self.handlers)
        self.optimal_values: dict[bytes, float] = {}
        self._optimal_solutions: dict[bytes, Solution] = {}
        self._refits: dict[tuple[int, bytes], RegressionSolution] = {}
        self._local_optimum: Solution | None = None
        self._is_omitted = self._find_lazy_constraints()

    def _find_lazy_constraints(self) -> np.ndarray:
        """Return a mask of the constraints that a refit omits until they are violated."""
        model, matrix = self.model, self.model.constraint_matrix
        # Only the loss keeps a refit bounded without them.
        if len(model.constraints) <= _MAX_EAGER_CONSTRAINTS or not self.verifier.objective_handler:
            return np.zeros(len(model.constraints), dtype=bool)
        indices = [index for usage in model.usages for index in usage.coefficient_indices]
        is_lazy = np.bincount(matrix.rows, minlength=len(model.constraints)) > 1
        is_lazy[matrix.rows[~np.isin(matrix.columns, indices)]] = False
        return is_lazy & ~np.isnan(matrix.lower)

    def _add_violated_constraints(
        self, regressions: Sequence[RegressionSolution], parent_values: np.ndarray
    ) -> bool:
        """Stop omitting the most violated constraints; return whether there are any."""
        if not self._is_omitted.any():
            return False
        point = self.verifier.build_point(regressions, parent_values)
        violations = self.model.constraint_matrix.compute_violations(point)
        rows = np.flatnonzero(self._is_omitted & (violations > 0))
        self._is_omitted[rows[np.argsort(-violations[rows])[:_LAZY_BATCH_SIZE]]] = False
        return bool(len(rows))

    @property
    def needs_solver(self) -> bool:
        """Whether completing an assignment may take a solver, and not only least squares."""
        return self.has_parent_variables or not self.is_separable

    def _fit_blocks(self, assignments: Assignments) -> list[RegressionSolution]:
        """Return each Block's refit; a neighbour shares all but one with its origin."""
        if len(self._refits) > _MAX_CACHED_REFITS:
            self._refits.clear()
        keys = [(index, assignment.tobytes()) for index, assignment in enumerate(assignments)]
        for key, handler, assignment in zip(keys, self.handlers, assignments, strict=True):
            if key not in self._refits:
                self._refits[key] = handler.fit_assignment(assignment)
        return [self._refits[key] for key in keys]

    def _is_feasible(self, assignments: Assignments) -> bool:
        pairs = zip(self.handlers, assignments, strict=True)
        return all(handler.is_feasible_assignment(assignment) for handler, assignment in pairs)

    def complete_assignments(
        self, assignments: Assignments, parent_values: np.ndarray, fix_integers: bool = False
    ) -> Solution | None:
        """Return the best solution with these binaries, and with the parent's integers if fixed."""
        key = compute_key(assignments)
        if key in self._optimal_solutions:
            return self._optimal_solutions[key]
        if not self._is_feasible(assignments):
            self.optimal_values[key] = math.inf
            return None
        regressions = self._fit_blocks(assignments)
        fix_integers = fix_integers and self.has_parent_integers
        if self.has_parent_variables:
            best, is_optimal = self._optimize(regressions, parent_values, fix_integers, False)
        else:
            best, is_optimal = self.verifier.verify_solution(regressions, parent_values), True
        if not self.is_separable and not (best and self.verifier.objective_handler):
            moved, is_optimal = self._optimize(regressions, parent_values, fix_integers, True)
            margin = 1e-3 * self.verifier.compute_gap_tolerance(best)
            if moved and not (best and best.objective_value <= moved.objective_value + margin):
                best = moved
        if is_optimal and not fix_integers:
            self.optimal_values[key] = best.objective_value if best else math.inf
            if best:
                self._optimal_solutions[key] = best
        return best

    def _optimize(
        self,
        regressions: Sequence[RegressionSolution],
        parent_values: np.ndarray,
        fix_integers: bool,
        frees_coefficients: bool,
    ) -> tuple[Solution | None, bool]:
        """Let SCIP set what a refit leaves open; return its solution, and whether it is proved."""
        model, point = self.model, self.verifier.build_point(regressions, parent_values)
        is_constant = (
            model.is_integer & (np.arange(len(point)) >= model.parent_start) & fix_integers
        )
        block_options: list[ReformulationOptions | None] = []
        for handler, regression in zip(self.handlers, regressions, strict=True):
            usage = handler.usage
            if frees_coefficients and not handler.has_exact_refit:
                block_options.append(ReformulationOptions(Scip(), fixed_solution=regression))
            elif regression.value == -math.inf and "criterion" in usage.measures:
                return None, False
            else:
                block_options.append(None)
                is_constant[usage.start : usage.start + len(usage.variables)] = True
        constants = {index: float(point[index]) for index in np.flatnonzero(is_constant).tolist()}
        if any(block_options) and self._is_omitted.any():
            model = copy.copy(model)
            model.constraints = list(itertools.compress(model.constraints, ~self._is_omitted))
        try:
            working = WorkingModel(model, self.handlers, block_options, parent_values, constants)
        except InfeasibleError:
            return None, True
        if len(working.model.x) == 0 and not working.blocks:
            return self.verifier.verify_solution(regressions, parent_values), True
        has_free_integers = self.has_parent_integers and not fix_integers
        node_limit = _REFIT_NODE_LIMIT * (20 if has_free_integers else 1)
        result = self._run_scip(working, {"limits/nodes": node_limit})
        if result.objective is None:
            return None, result.termination_condition == "infeasible"
        parent_values = working.read_parent_values()
        regressions = [
            handler.fit_assignment(item.assignment, working.read_block(handler)[1])
            if options
            else item
            for handler, item, options in zip(
                self.handlers, regressions, block_options, strict=True
            )
        ]
        solution = self.verifier.verify_solution(regressions, parent_values)
        is_relaxed = model is not self.model
        if (
            solution is None
            and is_relaxed
            and self._add_violated_constraints(regressions, parent_values)
        ):
            return self._optimize(regressions, parent_values, fix_integers, frees_coefficients)
        if solution is None and working.blocks and self.has_parent_variables:
            return self._optimize(regressions, parent_values, fix_integers, False)[0], False
        return solution, solution is not None and result.objective - result.bound <= _REFIT_GAP

    def _run_scip(self, working: WorkingModel, options: dict[str, int]) -> SolverResult:
        deadline = self.deadline.create_subdeadline(min_seconds=_GRACE_SECONDS)
        has_deviance = working.blocks and any(handler.block.family for handler in self.handlers)
        abs_gap = _DEVIANCE_GAP if has_deviance else 1e-8
        tight = SolverParameters(
            deadline, abs_gap=abs_gap, rel_gap=1e-11, tolerance=1e-9, options=options
        )
        result = SolverResult("stopped")
        # SCIP's LP solver can fail at the tight tolerance; no answer proves nothing.
        for parameters in (tight, replace(tight, tolerance=None)):
            with contextlib.suppress(SolverFailedError):
                result = Scip().run(working.model, parameters)
                break
        if result.termination_condition == "interrupted":
            raise KeyboardInterrupt
        if result.termination_condition == "unbounded":
            raise UnsupportedModelError(UNBOUNDED_MESSAGE)
        return result

    def _write_whole_model(self) -> WorkingModel:
        block_options = [ReformulationOptions(Scip())] * len(self.handlers)
        return WorkingModel(
            self.model, self.handlers, block_options, self.model.read_parent_values()
        )

    def has_solution(self) -> bool:
        """Return whether SCIP finds the model's constraints feasible."""
        working = self._write_whole_model()
        working.model.objective.set_value(0)
        return (
            self._run_scip(working, {"limits/solutions": 1}).termination_condition != "infeasible"
        )

    def find_any_solution(self) -> Solution | None:
        """Return the first solution that SCIP finds, for a solver whose bounds need one."""
        working = self._write_whole_model()
        result = self._run_scip(working, {"limits/solutions": 1})
        if result.termination_condition == "infeasible":
            raise InfeasibleError(INFEASIBLE_MESSAGE)
        return None if result.objective is None else self.refit_solver_solution(working)

    def refit_solver_solution(
        self, working: WorkingModel, bound: float = -math.inf
    ) -> Solution | None:
        """Return the best verified solution with the integers that a solver left in `working`.

        A plain refit that reaches `bound` ends the work early.
        """
        values = [working.read_block(handler) for handler in self.handlers]
        assignments = [
            h.drop_redundant_terms(v[0]) for h, v in zip(self.handlers, values, strict=True)
        ]
        parent_values, verifier = working.read_parent_values(), self.verifier
        candidates: list[Solution | None] = []
        if self.needs_solver and self._is_feasible(assignments):
            if self.has_parent_variables:
                refit = verifier.verify_solution(self._fit_blocks(assignments), parent_values)
                if (
                    refit
                    and refit.objective_value <= bound + verifier.compute_gap_tolerance(refit) / 2
                ):
                    return refit
                candidates.append(refit)
            triples = zip(self.handlers, assignments, values, strict=True)
            regressions = [handler.fit_assignment(a, value[1]) for handler, a, value in triples]
            candidates.append(verifier.verify_solution(regressions, parent_values))
        fallback = min(
            filter(None, candidates), key=lambda item: item.objective_value, default=None
        )
        return self.complete_assignments(assignments, parent_values, fix_integers=True) or fallback

    def find_better_neighbor(self, incumbent: Solution) -> Solution | None:
        """Return a better add, drop or swap among the most promising, at the parent's integers."""
        if incumbent is self._local_optimum or not self.model.objective.indices:
            return None
        limit = _MAX_COSTLY_NEIGHBORS if self.needs_solver else None
        neighbors = itertools.islice(self._rank_neighbors(incumbent), limit)
        if (better := self._find_improvement(incumbent, neighbors, fix_integers=True)) is None:
            self._local_optimum = incumbent
        return better

    def search_neighborhood(self, incumbent: Solution, deadline: Deadline) -> Solution | None:
        """Return any better add, drop or swap that is found before `deadline`."""
        neighbors = itertools.takewhile(
            lambda _: not deadline.is_expired(), self._rank_neighbors(incumbent)
        )
        return self._find_improvement(incumbent, neighbors, fix_integers=False)

    def _compute_cutoff(self, incumbent: Solution) -> float:
        return incumbent.objective_value - self.verifier.compute_gap_tolerance(incumbent) / 10

    def _find_improvement(
        self, incumbent: Solution, neighbors: Iterator[Assignments], fix_integers: bool
    ) -> Solution | None:
        cutoff = self._compute_cutoff(incumbent)
        for neighbor in neighbors if cutoff > -math.inf else ():
            if self.optimal_values.get(compute_key(neighbor), -math.inf) < cutoff:
                found = self.complete_assignments(neighbor, incumbent.parent_values, fix_integers)
                if found and found.objective_value < cutoff:
                    return found
        return None

    def _rank_neighbors(self, incumbent: Solution) -> Iterator[Assignments]:
        if self.verifier.objective_handler:
            yield from self._generate_neighbors(incumbent, self._compute_cutoff(incumbent))
            return
        neighbors = self._generate_neighbors(incumbent, math.inf)
        if self.needs_solver:
            neighbors = iter(sorted(neighbors, key=lambda n: self._estimate_value(n, incumbent)))
        yield from neighbors

    def _generate_neighbors(self, incumbent: Solution, cutoff: float) -> Iterator[Assignments]:
        """Yield moves in the objective's Block, or else in any; a shared support moves as one."""
        assignments, objective_index = incumbent.assignments, self.verifier.objective_index
        is_shared = len(assignments) > 1 and len({a.tobytes() for a in assignments}) == 1
        for index in range(len(assignments)) if objective_index is None else [objective_index]:
            for neighbor in self.handlers[index].generate_neighbors(
                incumbent.regressions[index], cutoff
            ):
                if objective_index is None and self.deadline.is_expired():
                    return
                if is_shared and index == (objective_index or 0):
                    yield [neighbor] * len(assignments)
                yield [*assignments[:index], neighbor, *assignments[index + 1 :]]

    def _estimate_value(self, assignments: Assignments, incumbent: Solution) -> float:
        """Return the objective after a plain refit, with the parent's values of `incumbent`."""
        if not self._is_feasible(assignments):
            return math.inf
        solution = self.verifier.create_solution(
            self._fit_blocks(assignments), incumbent.parent_values
        )
        return math.inf if math.isnan(solution.objective_value) else solution.objective_value
