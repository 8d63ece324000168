"""Solve the independent components of an EmbeddedModel within one deadline."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pyomo_subset.runtime.cancellation import SetupCancelledError, cancel_at
from pyomo_subset.runtime.deadline import Deadline, StopReason
from pyomo_subset.runtime.options import SolveOptions
from pyomo_subset.search.embedded.component import ComponentSearch
from pyomo_subset.search.embedded.model import EmbeddedModel

# Each phase gives the trees this share of the remaining time, and then checks the neighbourhoods.
_TREE_SHARES = (0.85, 0.8)
_CUT_MARGIN = 1e-6
# Receives the incumbent's objective, the bound and the node count.
ProgressCallback = Callable[[float, float, int], None]


class EmbeddedResult(NamedTuple):
    """The incumbent, if there is one, and a bound. A bound of infinity proves infeasibility."""

    point: np.ndarray | None
    bound: float
    node_count: int
    stop_reason: StopReason | None


class RootCut(NamedTuple):
    """`lower <= coefs @ x[variables] <= upper`, for every solution as good as the incumbent."""

    name: str
    variables: np.ndarray
    coefs: np.ndarray
    lower: float
    upper: float


class EmbeddedDriver:
    """Minimises the sum of `components`, each given with its variables, within `tolerance`."""

    def __init__(
        self,
        components: Sequence[tuple[EmbeddedModel, np.ndarray]],
        tolerance: float,
        deadline: Deadline,
    ) -> None:
        self._deadline, self._variables = deadline, [variables for _, variables in components]
        share = tolerance / len(components)
        self._searches = [ComponentSearch(model, share, deadline) for model, _ in components]
        self._on_progress: ProgressCallback | None = None
        self._is_past_root = False

    @property
    def bound(self) -> float:
        """The sum of the components' bounds."""
        bounds = [search.bound for search in self._searches]
        return math.inf if math.inf in bounds else sum(bounds)

    @property
    def node_count(self) -> int:
        """The number of nodes; the components' roots count as one."""
        counts = [search.processor.node_count for search in self._searches]
        return sum(max(count - 1, 0) for count in counts) + any(counts)

    def add_starts(self, points: Sequence[np.ndarray], deadline: Deadline) -> None:
        """Complete the binaries of each of `points`; past `deadline`, only to find a solution."""
        for search, variables in zip(self._searches, self._variables, strict=True):
            for start in (point[variables] for point in points):
                if search.processor.incumbent is None or not deadline.is_expired():
                    search.heuristic.complete_assignment(start[search.model.binaries] > 0.5, start)

    def run_local_search(self, deadline: Deadline, max_failures: float = math.inf) -> None:
        """Move each unproved incumbent to a local optimum, within `deadline` and `max_failures`."""
        pending = self._list_pending()
        for index, search in enumerate(pending):
            search.heuristic.run_local_search(
                deadline.create_subdeadline(1 / (len(pending) - index)), max_failures
            )

    def run_branch_and_bound(
        self, starts: Sequence[np.ndarray], options: SolveOptions, on_progress: ProgressCallback
    ) -> None:
        """Search until every component is finished, a limit is reached, or Ctrl-C."""
        self._on_progress, node_limit = on_progress, options.node_limit or math.inf
        for search in self._searches:
            search.processor.on_improvement = self._report_progress
        try:
            self.add_starts(starts, self._deadline)
            for share in _TREE_SHARES:
                phase = self._deadline.create_subdeadline(share)
                # All roots come first, so that the sum has a bound. The last pass shares out the
                # time that finished components have left.
                for limit in (1, node_limit, node_limit):
                    self._is_past_root |= (
                        limit > 1 and self.node_count > 0 and bool(self._list_pending())
                    )
                    self._run_trees(options, phase, limit)
                self.run_local_search(self._deadline)
        except KeyboardInterrupt:
            self._deadline.request_stop("interrupted")
        self._report_progress()
        self._on_progress = None
        if self._list_pending():
            is_at_limit = self.node_count >= node_limit
            self._deadline.request_stop("node_limit" if is_at_limit else "time_limit")

    def _list_pending(self) -> list[ComponentSearch]:
        if self._deadline.stop_reason or self.bound == math.inf:
            return []
        return [search for search in self._searches if not search.is_finished]

    def _run_trees(self, options: SolveOptions, deadline: Deadline, node_limit: float) -> None:
        pending = self._list_pending()
        for index, search in enumerate(pending):
            processor = search.processor
            share = deadline.create_subdeadline(1 / (len(pending) - index))
            remaining_count = max(node_limit - max(self.node_count, 1), 0)
            processor.node_limit = max(processor.node_count, 1) + remaining_count
            with contextlib.suppress(SetupCancelledError), cancel_at(share):
                while processor.node_count < processor.node_limit and not (
                    search.is_finished or share.is_expired() or self._deadline.stop_reason
                ):
                    search.run_step(options, share)
                    self._report_progress()
            if search.bound == math.inf:
                return

    def _report_progress(self) -> None:
        if self._on_progress:
            value = sum(search.value for search in self._searches)
            # A node is counted when it ends, but work after the root belongs to the second node.
            self._on_progress(value, self.bound, max(self.node_count, 2 * self._is_past_root))

    def find_root_cuts(self, deadline: Deadline) -> Iterator[RootCut]:
        """Yield the fixed binaries and the perspective cuts at the components' roots."""
        for search, variables in zip(self._searches, self._variables, strict=True):
            if deadline.is_expired() or (relaxation := search.tighten_root(deadline)) is None:
                continue
            model, (lower, upper) = search.model, relaxation.bounds
            for index in model.binaries[
                ((lower == upper) & (model.lower < model.upper))[model.binaries]
            ]:
                yield RootCut(
                    "root_fixing", variables[[index]], np.ones(1), lower[index], upper[index]
                )
            for cut in relaxation.cuts:
                regression, *others = cut.regressions
                # Measured, it helps solvers under a limit on the RSS, and not under a criterion.
                if len(cut.binaries) and not (others or cut.is_linked or regression.uses_criterion):
                    indices = variables[[regression.rss, *cut.binaries]]
                    limit = cut.constants[0] - _CUT_MARGIN * abs(cut.constants[0])
                    yield RootCut(
                        "perspective", indices, np.append(1.0, cut.slopes[0]), limit, math.inf
                    )

    def get_result(self) -> EmbeddedResult:
        """Return the components' incumbents as one point, and the sum of their bounds."""
        point, parts = None, [search.refit_incumbent() for search in self._searches]
        if all(part is not None for part in parts):
            point = np.zeros(sum(map(len, self._variables)))
            for variables, part in zip(self._variables, parts, strict=True):
                point[variables] = part
        return EmbeddedResult(point, self.bound, self.node_count, self._deadline.stop_reason)
