"""The exact LTS search: prove the incumbent optimal, improve it, or return a dual bound.

Four tasks share the work. The proof shows for each maximal support that no RSS is below the
incumbent's. So that a stopped search has a bound, two others show the same for increasing
fractions of that RSS: one for each support, and one for all candidate columns at once. The fourth
gives a weaker bound much sooner, from all supports on small sets of rows.
"""

import itertools
import math
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from pyomo_subset.lts.exact.box_tree import BoxTree
from pyomo_subset.lts.exact.row_groups import RowCovering, SubsetTree
from pyomo_subset.lts.exact.row_tree import RowCycle, RowTree
from pyomo_subset.lts.exact.scheduler import PROBE_BATCH_SIZE, TreeScheduler, TreeSolution
from pyomo_subset.lts.exact.supports import Support, generate_maximal_supports
from pyomo_subset.lts.heuristic.concentration import EXCHANGE_ROWS
from pyomo_subset.lts.heuristic.multistart import (
    MAX_CONCENTRATION_STEPS,
    MultistartSearch,
    TrimmedCandidates,
)
from pyomo_subset.lts.heuristic.workspace import build_term_closures
from pyomo_subset.problem.objective import compute_log_loss
from pyomo_subset.results.trimmed import compress_kept_rows
from pyomo_subset.runtime.cancellation import SetupCancelledError, cancel_at
from pyomo_subset.runtime.precision import EPSILON, OPTIMALITY_TOLERANCE
from pyomo_subset.runtime.simd import LANE_COUNT

# Only a relative improvement above this counts, so that the incumbent is not found again.
_MIN_RELATIVE_IMPROVEMENT = 1e-9
_OVERFIT_ROUNDING_ERROR = 32 * EPSILON
_BATCH_SIZE = 512
_ROOT_WORK_LIMIT = 1_000_000_000
# If the heuristic leaves no time, data of up to this many cells still get this work for a bound.
_MAX_SMALL_CELLS, _MIN_ROOT_WORK = 20_000, 20_000_000
# A secondary task starts with this charge, so that a small problem never runs it.
_TASK_DELAY_WORK = 1e7
# The tasks get equal work until the bound is this fraction of the cutoff; then the proof gets more.
_EQUAL_WORK_FRACTION, _PROOF_WORK_RATIO = 0.1, 6
# The row sets give the first bound soonest, so until then they get this multiple of the work.
_ROW_SET_WORK_RATIO = 4
_MAX_BOUND_FRACTION = 0.99
# A sweep's work is about proportional to the support count times the row count. Above the first
# value, one covering by row sets precedes it; above the second, larger ones run along with it.
_MIN_SWEEP_ROWS_FOR_COVERING, _MIN_SWEEP_ROWS_FOR_LARGER_COVERINGS = 100_000, 5_000_000
_MAX_SUBSET_COUNT = 10**12
# The residual degrees of freedom of the first row sets; with fewer, the bound is rounding error.
_MIN_RESIDUAL_ROWS = 2

# A task yields after each round of slices.
Task = Generator[None, None, None]


class TrimmedSearchResult(NamedTuple):
    """The incumbent, a lower bound on the RSS in the original units, and the node count."""

    incumbent: TrimmedCandidates
    rss_bound: float
    is_proved: bool
    node_count: int


def compile_trees() -> None:
    """Compile or load the kernels."""
    for tree_type in (RowTree, BoxTree):
        tree_type.create_root(np.eye(2), 2, 1.0, 0, 1).resume_search(0)
    SubsetTree.create_root(np.zeros((LANE_COUNT, 3, 3)), 0, 2).resume_search(0)


class ExactTrimmedSearch:
    """One exact search. An RSS of `Z` must be below `cutoff` to improve on `incumbent`.

    `on_progress` receives the primal and dual bounds on the log loss, and the node count.
    """

    def __init__(
        self,
        search: MultistartSearch,
        incumbent: TrimmedCandidates,
        size_limit: int,
        node_limit: int | None = None,
        on_progress: Callable[[float, float, int], None] = lambda *_: None,
    ) -> None:
        self.on_progress, self._lock = on_progress, threading.Lock()
        self.search, self.problem = search, search.problem
        self.size_limit, self.closures = size_limit, build_term_closures(search.problem, size_limit)
        self.keep_count = int(incumbent.rows.sum())
        # The first target bound, as a fraction of the cutoff.
        self.root_fraction = 0.25 / self.keep_count
        min_work = _MIN_ROOT_WORK if search.scaled_data.Z.size <= _MAX_SMALL_CELLS else 0
        self.scheduler = TreeScheduler(search.thread_pool, self.keep_count, node_limit, min_work)
        self.rss = self.cutoff = math.inf
        self.lower_bound, self.has_exact_fit = 0.0, False
        self._update_incumbent(incumbent)
        # The proof has closed the first `visited_count` supports, except for `open_supports`.
        self.visited_count = 0
        self.open_supports: list[Support] = []

    def _prepare_data(self) -> None:
        """Find the dependencies among the columns, and order the rows for the trees."""
        problem, rows, mask = self.problem, self.incumbent.rows[0], self.incumbent.masks[0]
        self.full_design = problem.compress_all_rows(np.arange(problem.dataset.X.shape[1]))
        # The trees take a preliminary fit from the last `keep_count` rows.
        self.row_order = np.argsort(rows, kind="stable")
        self.data = self.search.scaled_data.Z[self.row_order]
        self.cycle = RowCycle.from_fit(self.data, self.keep_count, mask[:-1].nonzero()[0])

    def find_best_fit(self) -> TrimmedSearchResult:
        """Search until optimality is proved or the stop flag is set."""
        deadline = self.search.thread_pool.deadline
        try:
            with nullcontext() if self.scheduler.min_work else cancel_at(deadline):
                self._prepare_data()
            self._run_tasks()
        except SetupCancelledError:
            deadline.request_stop("time_limit")
        self.report_progress()
        bound = self._compute_rss_bound()
        min_loss = compute_log_loss(self.keep_count, self.rss) - OPTIMALITY_TOLERANCE
        is_gap_closed = compute_log_loss(self.keep_count, bound) >= min_loss
        return TrimmedSearchResult(
            self.incumbent, bound, self.has_exact_fit or is_gap_closed, self.scheduler.node_count
        )

    def _run_tasks(self) -> None:
        """Resume the task that has had the least of its share of the work, until the proof ends."""
        scheduler, proof = self.scheduler, self._prove_cutoff()
        support_task, relaxation_task = self._raise_support_bound(), self._raise_relaxation_bound()
        row_set_task = self._raise_row_set_bound()
        charged_work = {row_set_task: 0.0, support_task: 0.0, relaxation_task: _TASK_DELAY_WORK}
        while not (self.has_exact_fit or self.lower_bound >= self.cutoff or scheduler.is_stopped()):
            if scheduler.is_root and (self._has_root_bound() or scheduler.work > _ROOT_WORK_LIMIT):
                scheduler.is_root = False
                charged_work = {proof: 0.0} | dict.fromkeys(charged_work, _TASK_DELAY_WORK)
                continue
            task = min(charged_work, key=charged_work.__getitem__)
            initial_work, initial_bound = scheduler.work, self.lower_bound
            is_finished = next(task, True)
            share = self._get_proof_share() if task is proof else 1.0
            if task is row_set_task and initial_bound == 0:
                share = _ROW_SET_WORK_RATIO
            charged_work[task] += (scheduler.work - initial_work) / share
            if is_finished:
                del charged_work[task]
            if task is support_task and self.lower_bound > initial_bound:
                # The relaxation was slower, and its cost grows faster with the bound.
                charged_work.pop(relaxation_task, None)
            if self._has_root_bound():
                charged_work.pop(row_set_task, None)

    def _has_root_bound(self) -> bool:
        """Return whether the first target bound is proved."""
        return self.lower_bound >= self.root_fraction * self.cutoff

    def _get_proof_share(self) -> float:
        """Return the proof's work relative to another task's: low bounds are cheap, so go first."""
        if not self._has_root_bound():
            return 1 / _PROOF_WORK_RATIO
        return _PROOF_WORK_RATIO if self.lower_bound > _EQUAL_WORK_FRACTION * self.cutoff else 1.0

    def _prove_cutoff(self) -> Task:
        """Close every support at the cutoff: first the easy ones, then each of the others."""
        for batch in self._split_into_batches(self._generate_supports()):
            self.open_supports += yield from self._find_open_supports(batch, math.inf)
            self.visited_count += len(batch)
        while self.open_supports:
            yield from self._close_support(self.open_supports[0], math.inf)
            del self.open_supports[0]
        self._update_bound(self.cutoff)

    def _raise_support_bound(self) -> Task:
        """Prove increasing bounds for each support that the proof has not closed."""
        while (target_bound := self._select_target_bound()) is not None:
            unvisited = itertools.islice(self._generate_supports(), self.visited_count, None)
            for batch in self._split_into_batches(
                itertools.chain([*self.open_supports], unvisited)
            ):
                for support in (yield from self._find_open_supports(batch, target_bound)):
                    yield from self._close_support(support, target_bound)
                if self.lower_bound >= target_bound:
                    break
            self._update_bound(target_bound)
            yield

    def _raise_relaxation_bound(self) -> Task:
        """Prove increasing bounds without the size limit, until one has a counterexample."""
        columns = self.problem.get_columns(self.problem.candidate_mask)
        column_count = len(columns) + self.problem.dataset.intercept
        if self.size_limit >= self.problem.full_size or not self.scheduler.can_search(column_count):
            return
        data = self._extract_data(columns)
        while (target_bound := self._select_target_bound()) is not None:
            if (yield from self.scheduler.search_completely(data, target_bound)):
                return
            self._update_bound(target_bound)
            yield

    def _raise_row_set_bound(self) -> Task:
        """Prove bounds from coverings by increasingly large row sets, ignoring the implications."""
        problem = self.problem
        forced = self.full_design.find_independent_columns(problem.get_columns(problem.forced_mask))
        free = problem.get_columns(problem.candidate_mask & ~problem.forced_mask)
        size, forced_count = self.size_limit - len(forced), len(forced) + problem.dataset.intercept
        subset_count = math.comb(len(free), size) if size >= 2 else 0
        sweep_rows = subset_count * problem.n
        if sweep_rows < _MIN_SWEEP_ROWS_FOR_COVERING or subset_count > _MAX_SUBSET_COUNT:
            return
        data = self._extract_data(np.concatenate([forced, free]))[self.cycle.row_indices]
        parameter_count = set_size = forced_count + size
        while set_size < self.keep_count:
            residual_rows = max(5 * (set_size - parameter_count) // 4 + 1, _MIN_RESIDUAL_ROWS)
            set_size = min(parameter_count + residual_rows, self.keep_count)
            covering = RowCovering.find_smallest(problem.n, problem.n - self.keep_count, set_size)
            bound = yield from self.scheduler.bound_subsets(
                data, covering, forced_count, size, self.lower_bound
            )
            self._update_bound(bound)
            if self.lower_bound > 0 and sweep_rows < _MIN_SWEEP_ROWS_FOR_LARGER_COVERINGS:
                return
            set_size = covering.set_size
            yield

    def _select_target_bound(self) -> float | None:
        """Return the next bound to prove, or None if it would be close to the cutoff."""
        fraction = self.lower_bound / self.cutoff
        fraction = min(16 * fraction, fraction + 0.1, (fraction + 1) / 2)
        if not self._has_root_bound():
            fraction = self.root_fraction
        return fraction * self.cutoff if fraction < _MAX_BOUND_FRACTION else None

    def _update_bound(self, bound: float) -> None:
        """Record a proved bound, unless a stop may have truncated the supports."""
        if bound > self.lower_bound and not self.scheduler.is_stopped():
            self.lower_bound, self.scheduler.min_work = bound, 0
            self.report_progress()

    def _compute_rss_bound(self) -> float:
        """Return the proved lower bound on the RSS, in the original units."""
        if self.has_exact_fit or self.lower_bound == 0:
            return 0.0
        bound = min(self.lower_bound, self.cutoff) * self.search.scaled_data.rss_unit
        error = self._estimate_rounding_error()
        return bound * math.exp(-error / self.keep_count) if error > OPTIMALITY_TOLERANCE else bound

    def _estimate_rounding_error(self) -> float:
        """Return the error in criterion points at the incumbent or at an overfitted solution.

        Such a solution may use the nearest dependency among the columns, at a few standard errors.
        """
        design = self.full_design
        distance = np.abs(design.R[:, design.basis].diagonal()).min(initial=1.0)
        return max(self.incumbent_rounding_error, _OVERFIT_ROUNDING_ERROR / float(distance))

    def report_progress(self) -> None:
        """Call `on_progress`, from the search's thread or another."""
        with self._lock:
            rss_bounds = 0.0 if self.has_exact_fit else self.rss, self._compute_rss_bound()
            value, bound = (compute_log_loss(self.keep_count, rss) for rss in rss_bounds)
            self.on_progress(value, bound, self.scheduler.node_count)

    def _generate_supports(self) -> Iterator[Support]:
        supports = generate_maximal_supports(self.problem, self.size_limit)
        return itertools.takewhile(lambda _: not self.scheduler.is_stopped(), supports)

    @staticmethod
    def _split_into_batches(supports: Iterator[Support]) -> Iterable[list[Support]]:
        return iter(lambda: list(itertools.islice(supports, _BATCH_SIZE)), [])

    def _find_open_supports(
        self, supports: list[Support], target_bound: float
    ) -> Generator[None, None, list[Support]]:
        """Return the supports that brief searches cannot close at `target_bound` or the cutoff."""
        offset = int(self.problem.dataset.intercept)
        open_supports: list[Support] = []
        for _, group in itertools.groupby(sorted(supports, key=len), len):
            members = list(group)
            columns = np.zeros((len(members), offset + len(members[0]) + 1), dtype=np.int64)
            columns[:, offset:-1], columns[:, -1] = np.add(members, offset), self.data.shape[1] - 1
            cutoff = min(target_bound, self.cutoff)
            is_open = yield from self.scheduler.sweep_supports(self.cycle, columns, cutoff)
            open_supports += itertools.compress(members, is_open)
        is_open = []
        for start in range(0, len(open_supports), PROBE_BATCH_SIZE):
            members = open_supports[start : start + PROBE_BATCH_SIZE]
            results = self.scheduler.probe_supports(
                [self._extract_basis_data(support) for support in members],
                min(target_bound, self.cutoff),
            )
            for support, (tree_solution, is_closed) in zip(members, results, strict=True):
                if tree_solution is not None:
                    self._refine_solution(support, tree_solution)
                is_open.append(not is_closed)
            # If this completes the proof, another task's turn would be wasted.
            if len(is_open) < len(open_supports) or any(is_open):
                yield
        return list(itertools.compress(open_supports, is_open))

    def _close_support(self, support: Support, target_bound: float) -> Task:
        """Prove an RSS of at least `min(target_bound, self.cutoff)`."""
        data = self._extract_basis_data(support)
        while tree_solution := (
            yield from self.scheduler.search_completely(data, min(target_bound, self.cutoff))
        ):
            self._refine_solution(support, tree_solution)
            yield

    def _extract_basis_data(self, support: Support) -> np.ndarray:
        columns = np.array(support, dtype=np.int64)
        return self._extract_data(self.full_design.find_independent_columns(columns))

    def _extract_data(self, columns: np.ndarray) -> np.ndarray:
        """Return the intercept, `columns` and the response, in `row_order`."""
        offset = int(self.problem.dataset.intercept)
        return self.data[:, [*range(offset), *(columns + offset), -1]]

    def _refine_solution(self, support: Support, tree_solution: TreeSolution) -> None:
        """Refit and improve `tree_solution`. A refit above the tree's RSS weakens the bound."""
        tree_rss, row_indices = tree_solution
        rows, mask = (
            np.zeros((1, self.problem.n), dtype=bool),
            self.closures.forced_mask[None].copy(),
        )
        rows[0, self.row_order[row_indices]] = True
        mask[0, np.array(support, dtype=np.int64) + self.problem.dataset.intercept] = True
        self._update_incumbent(TrimmedCandidates(rows.copy(), mask.copy(), np.zeros(1)))
        start, Z = TrimmedCandidates(rows, mask, np.zeros(1)), self.search.scaled_data.Z
        self._update_incumbent(
            self.search.improve_candidates(
                Z, self.closures, start, self.keep_count, MAX_CONCENTRATION_STEPS, EXCHANGE_ROWS
            )
        )
        self.cutoff = min(self.cutoff, tree_rss * (1 - _MIN_RELATIVE_IMPROVEMENT))
        self.report_progress()

    def _update_incumbent(self, candidate: TrimmedCandidates) -> None:
        columns = self.problem.get_columns(self.search.find_selected_terms(candidate))
        design = compress_kept_rows(self.problem.dataset, candidate.rows[0], columns)
        fit = design.refit_coefficients(np.arange(len(columns)))
        if (rss := fit.rss) < self.rss:
            self.incumbent_rounding_error = design.estimate_rounding_error(fit)
            self.incumbent, self.rss, self.has_exact_fit = candidate, rss, design.is_exact_fit(rss)
            self.cutoff = min(
                self.cutoff,
                rss / self.search.scaled_data.rss_unit * (1 - _MIN_RELATIVE_IMPROVEMENT),
            )
