"""The built-in search on a model that is more than one Block's loss."""

import math
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from pyomo_subset.errors import INFEASIBLE_MESSAGE, InfeasibleError, SolverFailedError
from pyomo_subset.results.solution import ROUNDING_MESSAGE, BackendResult, RunInfo, Solution
from pyomo_subset.runtime.cancellation import MIN_SETUP_SECONDS, cancel_at
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import BUILT_IN, SolveOptions, Status
from pyomo_subset.runtime.precision import OPTIMALITY_TOLERANCE
from pyomo_subset.runtime.progress import Progress
from pyomo_subset.search.embedded.model import EmbeddedModel
from pyomo_subset.solving.canonical.parent_constraints import ParentConstraint
from pyomo_subset.solving.embedding import Embedding
from pyomo_subset.solving.handlers.subset import SubsetHandler
from pyomo_subset.solving.verification.verifier import RELATIVE_TOLERANCE, SolutionVerifier

if TYPE_CHECKING:
    from pyomo_subset.search.embedded.driver import EmbeddedDriver

# Per component. A node's algebra is dense, and the tree has no cuts for the parent's integers.
MAX_COLUMNS, MAX_PARENT_VARIABLES, MAX_PARENT_INTEGERS, MAX_ENTRIES = 1_000, 500, 100, 5_000_000
_GAP_SHARE = 0.2
UNRESOLVED_MESSAGE = (
    "the search could not close every node; the model may be unbounded or badly scaled"
)


class SearchBackend:
    """One solve of a linear model around criterion and fixed-size Blocks.

    Attributes:
        is_unresolved: Whether `solve_model` ended with nodes that it could not close.
    """

    def __init__(
        self, verifier: SolutionVerifier, options: SolveOptions, deadline: Deadline
    ) -> None:
        self.verifier, self.options, self.deadline = verifier, options, deadline
        self.is_unresolved, self._has_default_starts = False, False

    @cached_property
    def embedding(self) -> Embedding:
        """The model in the search's form."""
        return Embedding(self.verifier)

    @cached_property
    def components(self) -> list[tuple[EmbeddedModel, np.ndarray]]:
        """The parts of `embedding` that are solved apart."""
        return list(self.embedding.model.split_components())

    @cached_property
    def _driver(self) -> "EmbeddedDriver":
        from pyomo_subset.search.embedded.driver import EmbeddedDriver

        return EmbeddedDriver(self.components, self._choose_tolerance(), self.deadline)

    @cached_property
    def unsupported_feature(self) -> str | None:
        """Why the search cannot take this model, if it cannot."""
        model = self.verifier.model
        for constraint in (*model.linking_constraints, model.objective):
            if constraint.nonlinear:
                return f"{constraint.name} is not linear"
        for sos in model.sets:
            return f"{sos.constraint.name} is an SOS constraint"
        for handler in self.verifier.handlers:
            name, design = handler.block.name, handler.problem.design
            if not isinstance(handler, SubsetHandler):
                return f"{name} is a trimmed Block inside a larger model"
            if handler.block.family:
                return f"{name} has a family"
            if design.r0 <= design.exact_rss:
                return f"the columns of {name} can fit its response exactly"
        if len(model.parent_variables) > MAX_PARENT_VARIABLES * len(model.usages):
            count = len(model.parent_variables)
            return _format_excess("variables of its own", count, MAX_PARENT_VARIABLES)
        for component, _ in self.components:
            if reason := _find_size_excess(component):
                return reason
        return None

    def solve_model(self, start: Solution | None) -> BackendResult:
        """Return the best verified solution, and what is proved about it.

        Raises:
            SolverFailedError: If there is neither a solution nor a proof that none exists.
        """
        stopwatch, convert_bound = Deadline(), self.embedding.convert_bound
        starts = self._list_starts(self.deadline, start)
        with closing(Progress(self.options)) as progress:
            self._driver.run_branch_and_bound(
                starts,
                self.options,
                lambda value, bound, count: progress.update(
                    convert_bound(value), convert_bound(bound), count
                ),
            )
        result, message = self._driver.get_result(), None
        if (
            result.point is None
            and result.stop_reason == "node_limit"
            and not self._has_default_starts
        ):
            self._driver.add_starts(self._create_default_starts(Deadline()), self.deadline)
            result = result._replace(point=self._driver.get_result().point)
            message = "the search found no subset; this is a heuristic's"
        if result.bound == math.inf:
            raise InfeasibleError(INFEASIBLE_MESSAGE)
        solution = self._choose_best(result.point, start)
        if solution is None and result.stop_reason == "interrupted":
            raise KeyboardInterrupt
        if solution is None:
            self.is_unresolved = result.stop_reason is None
            reason = (
                UNRESOLVED_MESSAGE if self.is_unresolved else f"it reached {result.stop_reason}"
            )
            raise SolverFailedError(
                f"{BUILT_IN} stopped without a solution that meets the model's constraints: "
                f"{reason}. Allow more time, or try solver='scip'."
            )
        bound = convert_bound(result.bound)
        tolerance = self.verifier.compute_gap_tolerance(solution)
        if self._has_rounding_error(solution):
            bound, message = -math.inf, ROUNDING_MESSAGE
        elif bound > solution.objective_value + tolerance:
            bound = -math.inf
        status: Status = result.stop_reason or "feasible"
        if solution.objective_value - bound <= tolerance:
            status = "optimal"
        elif status == "feasible" and message is None:
            self.is_unresolved, message = True, UNRESOLVED_MESSAGE
        info = RunInfo(solver=BUILT_IN, solve_time=stopwatch.get_elapsed_seconds(), message=message)
        dual_bound = min(bound, solution.objective_value) if bound > -math.inf else None
        points = tuple(progress.trace.points)
        return BackendResult((solution,), (dual_bound,), (status,), result.node_count, info, points)

    def run_heuristic(
        self, deadline: Deadline, start: Solution | None, max_failures: float = math.inf
    ) -> Solution | None:
        """Return the best verified solution that local search finds, from `start` and elsewhere."""
        self._driver.add_starts(self._list_starts(deadline, start), deadline)
        self._driver.run_local_search(deadline, max_failures)
        return self._choose_best(self._driver.get_result().point, start)

    def find_root_cuts(self, deadline: Deadline) -> list[ParentConstraint]:
        """Return constraints that keep every optimum, if the heuristic has a verified solution."""
        solution = self._choose_best(self._driver.get_result().point, None)
        if solution is None or self.is_unresolved or self._has_rounding_error(solution):
            return []
        cuts = map(self.embedding.convert_cut, self._driver.find_root_cuts(deadline))
        rss_indices = {
            u.get_measure_index("rss")
            for u in self.verifier.model.usages
            if "rss" not in u.measures
        }
        # A solver's model has an RSS variable only if the parent uses it.
        return [cut for cut in cuts if rss_indices.isdisjoint(cut.coefs)]

    def _has_rounding_error(self, solution: Solution) -> bool:
        pairs = zip(self.verifier.handlers, solution.regressions, strict=True)
        errors = (h.problem.estimate_rounding_error(item.fit) for h, item in pairs)
        return max(errors) > OPTIMALITY_TOLERANCE

    def _choose_best(self, point: np.ndarray | None, start: Solution | None) -> Solution | None:
        found = None if point is None else self.embedding.read_solution(point)
        given = start and self.verifier.verify_solution(start.regressions, start.parent_values)
        return min(filter(None, (found, given)), key=lambda s: s.objective_value, default=None)

    def _list_starts(self, deadline: Deadline, start: Solution | None) -> list[np.ndarray]:
        """Return `start` as a point, and once also the default starts."""
        points = (
            [self.embedding.create_start(start.assignments, start.parent_values)] if start else []
        )
        if self.options.strengthen and not self._has_default_starts:
            points += self._create_default_starts(deadline)
        return points

    def _create_default_starts(self, deadline: Deadline) -> list[np.ndarray]:
        """Return forward selection, all terms and none, as points."""
        self._has_default_starts = True
        handlers = [h for h in self.verifier.handlers if isinstance(h, SubsetHandler)]
        with cancel_at(deadline.create_subdeadline(0.25, MIN_SETUP_SECONDS)):
            greedy = [h.forward_selection[0] for h in handlers]
        candidates = [
            (h.fixed_in if subset is None else subset, ~h.fixed_out, h.fixed_in)
            for h, subset in zip(handlers, greedy, strict=True)
        ]
        zeros = np.zeros(len(self.verifier.model.parent_variables))
        return [self.embedding.create_start(item, zeros) for item in zip(*candidates, strict=True)]

    def _choose_tolerance(self) -> float:
        """Return a gap of the embedded objective that the verifier accepts at any solution."""
        costs = np.abs(self.embedding.model.cost)
        if handler := self.verifier.objective_handler:
            # A criterion point is at least this share of the variance.
            min_rss = handler.compute_min_rss() / handler.block.reference_variance
            is_flat = handler.problem.objective.is_flat
            point = max(min_rss / handler.problem.design.n, 1e-3) if is_flat else 1.0
            if is_flat and handler.problem.variance:
                point = min(point, handler.problem.variance / handler.block.reference_variance)
            return _GAP_SHARE * OPTIMALITY_TOLERANCE * point * float(costs.max())
        return (
            _GAP_SHARE * RELATIVE_TOLERANCE * float(costs[costs > 0].min(initial=math.inf))
            if costs.any()
            else 1.0
        )


def _find_size_excess(component: EmbeddedModel) -> str | None:
    """Return which limit of the search `component` exceeds, if any."""
    is_parent = ~component.is_coefficient & (component.lower < component.upper)
    for item in component.regressions:
        is_parent[[*item.binaries, item.size, item.rss, item.criterion]] = False
    counts = {
        "linked columns": (sum(len(r.column_binaries) for r in component.regressions), MAX_COLUMNS),
        "variables of its own": (is_parent.sum(), MAX_PARENT_VARIABLES),
        "integer variables of its own": (
            component.is_integer[is_parent].sum(),
            MAX_PARENT_INTEGERS,
        ),
        "rows times variables": (math.prod(component.matrix.shape), MAX_ENTRIES),
    }
    for name, (count, limit) in counts.items():
        if count > limit:
            return _format_excess(name, count, limit)
    return None


def _format_excess(name: str, count: int, limit: int) -> str:
    return f"the model has {count:,} {name}, and the search takes at most {limit:,}"
