"""The multistart heuristic: many short runs, then more steps for successively fewer of them."""

import copy
from typing import Any, NamedTuple

import numpy as np

from pyomo_subset.lts.heuristic.concentration import (
    EXCHANGE_ROWS,
    OVER_RELAX,
    REUSE_GRAM,
    run_concentration_steps,
)
from pyomo_subset.lts.heuristic.starts import (
    HALF_SAMPLE_COUNT,
    find_half_samples,
    generate_random_starts,
)
from pyomo_subset.lts.heuristic.workspace import (
    TermClosures,
    allocate_workspaces,
    build_term_closures,
)
from pyomo_subset.lts.scaling import scale_data
from pyomo_subset.problem.trimmed import TrimmedProblem
from pyomo_subset.runtime.thread_pool import ThreadPool

_SAMPLE_ROWS = 600
_ROWS_PER_COLUMN = 6
_SAMPLE_GROWTH_FACTOR = 5
# A sample may have a higher outlier fraction than the data.
_MAX_SAMPLE_KEEP_FRACTION = 0.75
_MIN_STARTS, _MAX_STARTS = 40, 500
# The start count times the cell count: small problems get more starts.
_START_CELLS = 2_400_000
_ELITE_COUNT = 10
_RESTART_CELLS, _MAX_RESTARTS, _RESTART_FRACTION = 4_500_000, 30, 0.7
MAX_CONCENTRATION_STEPS = 1000
# On all rows, a candidate with this multiple of the best value is not refined.
_MAX_VALUE_RATIO = 10
# The start count times the cell count below which thread overhead exceeds the speed-up.
_MIN_CELLS_PER_THREAD = 400_000
# Up to this size, some random start is outlier-free with high probability.
_SMALL_MODEL_SIZE = 6


class TrimmedCandidates(NamedTuple):
    """Row sets, the masks of their models, and their trimmed sums of squares in `Z`'s units."""

    rows: np.ndarray
    masks: np.ndarray
    values: np.ndarray

    def select_best(self, candidate_count: int) -> "TrimmedCandidates":
        """Return the `candidate_count` candidates of lowest value, sorted, without duplicates."""
        order = self.values.argsort(kind="stable")
        if candidate_count > 1:
            values = self.values[order]
            is_new = np.ones(len(order), dtype=bool)
            is_new[1:] = values[1:] * (1 - 1e-9) > values[:-1]
            order = order[is_new]
        order = order[:candidate_count]
        return TrimmedCandidates(self.rows[order], self.masks[order], self.values[order])


class MultistartSearch:
    """The scaled data of one call, and the searches on it.

    Attributes:
        refinement_arguments: The workspaces and closures of the last refinement on all rows.
    """

    def __init__(self, problem: TrimmedProblem, thread_pool: ThreadPool, seed: int | None) -> None:
        self.problem, self.thread_pool = problem, thread_pool
        self.scaled_data = scale_data(problem)
        self.rng = np.random.default_rng(seed)
        self.refinement_arguments: tuple[Any, ...] | None = None

    def compile_kernels(self) -> None:
        """Compile or load the kernels."""
        if not run_concentration_steps.signatures:
            Z, closures = (
                self.scaled_data.Z[:2],
                build_term_closures(self.problem, self.problem.full_size),
            )
            rows, masks = generate_random_starts(2, closures, 1, np.random.default_rng(0))
            self.improve_candidates(Z, closures, TrimmedCandidates(rows, masks, np.empty(1)), 1, 0)

    def find_selected_terms(self, candidate: TrimmedCandidates) -> np.ndarray:
        """Return the term mask of the first candidate."""
        return self.find_terms(candidate.masks[0])

    def find_terms(self, mask: np.ndarray) -> np.ndarray:
        """Return the model `mask` as a boolean per term."""
        dataset, selected = self.problem.dataset, self.problem.forced_mask.copy()
        columns = mask[int(dataset.intercept) : -1]
        selected[dataset.schema.term_of_column[columns]] = True
        return selected

    def find_best_fit(
        self,
        keep_count: int,
        size_limit: int,
        warm_start: TrimmedCandidates | None = None,
        max_steps: int = MAX_CONCENTRATION_STEPS,
    ) -> TrimmedCandidates:
        """Return the best candidate found with `keep_count` rows and a size within `size_limit`.

        With many rows, the starts run on a small sample, the elite candidates on a superset of
        it, and only the best candidate on all rows, for at most `max_steps` steps.
        """
        Z, closures = self.scaled_data.Z, build_term_closures(self.problem, size_limit)
        n, sample_size = len(Z), max(_SAMPLE_ROWS, _ROWS_PER_COLUMN * size_limit)
        if n <= sample_size:
            candidates = _concatenate_candidates(
                self._evaluate_starts(Z, closures, keep_count).select_best(_ELITE_COUNT), warm_start
            )
            return self.improve_candidates(
                Z, closures, candidates, keep_count, MAX_CONCENTRATION_STEPS, EXCHANGE_ROWS
            ).select_best(1)
        sample_indices = self.rng.choice(
            n, min(n, _SAMPLE_GROWTH_FACTOR * sample_size), replace=False
        )
        data, keep_fraction = Z[sample_indices], min(keep_count / n, _MAX_SAMPLE_KEEP_FRACTION)
        candidates = self._evaluate_starts(
            data[:sample_size], closures, int(keep_fraction * sample_size)
        )
        # Values on a small sample are biased towards fits that can keep outliers too, so the
        # half-samples are retained regardless of their values.
        half_samples = TrimmedCandidates(
            *(array[1 : 1 + HALF_SAMPLE_COUNT] for array in candidates)
        )
        candidates = _concatenate_candidates(
            candidates.select_best(_ELITE_COUNT // 2), half_samples
        ).select_best(_ELITE_COUNT + HALF_SAMPLE_COUNT)
        candidates = _expand_candidates(candidates, np.arange(sample_size), len(data))
        for candidate_count, step_count in ((3, 3), (2, 8)):
            if not self.thread_pool.deadline.stop_flag[0]:
                candidates = self.improve_candidates(
                    data,
                    closures,
                    candidates,
                    int(keep_fraction * len(data)),
                    step_count,
                    OVER_RELAX,
                ).select_best(candidate_count)
        if keep_fraction < keep_count / n:
            # With more outliers than trimmed rows, the optimum is closer to least squares.
            candidates = _concatenate_candidates(
                candidates,
                TrimmedCandidates(np.ones((1, len(data)), bool), candidates.masks[:1], np.zeros(1)),
            )
        candidates = _concatenate_candidates(
            _expand_candidates(candidates, sample_indices, n), warm_start
        )
        candidates = self.improve_candidates(Z, closures, candidates, keep_count, 1)
        return (
            candidates.select_best(1)
            if self.thread_pool.deadline.stop_flag[0]
            else self._refine_with_restarts(closures, candidates, keep_count, max_steps)
        )

    def find_best_fit_on_rows(
        self,
        indices: np.ndarray,
        keep_count: int,
        size_limit: int,
        warm_start: TrimmedCandidates | None = None,
        max_steps: int = MAX_CONCENTRATION_STEPS,
    ) -> TrimmedCandidates:
        """Run `find_best_fit` with the kept rows restricted to the sorted `indices`."""
        Z = self.scaled_data.Z
        if len(indices) == len(Z):
            return self.find_best_fit(keep_count, size_limit, warm_start, max_steps)
        restricted = copy.copy(self)
        restricted.scaled_data = self.scaled_data._replace(Z=Z[indices])
        if warm_start is not None:
            warm_start = warm_start._replace(rows=warm_start.rows.take(indices, axis=1))
        return _expand_candidates(
            restricted.find_best_fit(keep_count, size_limit, warm_start, max_steps), indices, len(Z)
        )

    def _refine_with_restarts(
        self, closures: TermClosures, candidates: TrimmedCandidates, keep_count: int, max_steps: int
    ) -> TrimmedCandidates:
        """Iterate the best candidate on all rows, then restart it from random subsets of its rows.

        A kept row near the trimming threshold biases the fit towards itself, so there are many
        local minima of similar value. They differ less with more rows, so fewer restarts are made.
        """
        Z, stop_flag = self.scaled_data.Z, self.thread_pool.deadline.stop_flag
        self.refinement_arguments = arguments = *allocate_workspaces(Z, closures, False), closures
        # The candidates share most of their rows, so one Gram matrix is updated for all of them.
        flags, values = REUSE_GRAM | OVER_RELAX, candidates.values
        incumbent = candidates.select_best(int(np.sum(values <= _MAX_VALUE_RATIO * values.min())))
        for step_count in (2, max_steps):
            run_concentration_steps(
                *arguments, *incumbent, keep_count, step_count, flags, stop_flag
            )
            incumbent = incumbent.select_best(1)
        restart_count = (
            min(_RESTART_CELLS // (Z.size + len(Z) * closures.size_limit), _MAX_RESTARTS)
            if max_steps == MAX_CONCENTRATION_STEPS
            else 0
        )
        for _ in range(restart_count if keep_count < len(Z) else 0):
            rows = incumbent.rows & (self.rng.random(len(Z)) < _RESTART_FRACTION)
            trial = TrimmedCandidates(rows, incumbent.masks.copy(), np.empty(1))
            run_concentration_steps(*arguments, *trial, keep_count, max_steps, flags, stop_flag)
            incumbent = trial if trial.values[0] < incumbent.values[0] else incumbent
        return incumbent

    def _evaluate_starts(
        self, Z: np.ndarray, closures: TermClosures, keep_count: int
    ) -> TrimmedCandidates:
        """Run three steps from each start: all rows, the half-samples and the random starts."""
        start_count = min(max(_START_CELLS // Z.size, _MIN_STARTS), _MAX_STARTS)
        if closures.allows_all_terms:
            start_count = min(
                start_count, max(len(Z) << min(closures.size_limit, _SMALL_MODEL_SIZE), _MIN_STARTS)
            )
        rows, masks = generate_random_starts(len(Z), closures, start_count, self.rng)
        if (
            Z.shape[1] > _SMALL_MODEL_SIZE + 2 or len(Z) > 100
        ) and not self.thread_pool.deadline.stop_flag[0]:
            half_samples = find_half_samples(Z, self.scaled_data.is_discrete)
            rows[1 : 1 + len(half_samples)], masks[1 : 1 + len(half_samples)] = (
                half_samples,
                closures.forced_mask,
            )
        return self.improve_candidates(
            Z, closures, TrimmedCandidates(rows, masks, np.empty(start_count)), keep_count, 3
        )

    def improve_candidates(
        self,
        Z: np.ndarray,
        closures: TermClosures,
        candidates: TrimmedCandidates,
        keep_count: int,
        max_steps: int,
        flags: int = 0,
    ) -> TrimmedCandidates:
        """Run up to `max_steps` concentration steps on each of `candidate_mask`, in place."""
        candidate_count = len(candidates.values)
        thread_count = min(
            self.thread_pool.thread_count,
            candidate_count,
            candidate_count * Z.size // _MIN_CELLS_PER_THREAD,
        )

        def improve_slice(index_slice: slice) -> None:
            workspaces = allocate_workspaces(Z, closures, bool(flags & EXCHANGE_ROWS))
            starts = (array[index_slice] for array in candidates)
            run_concentration_steps(
                *workspaces,
                closures,
                *starts,
                keep_count,
                max_steps,
                flags,
                self.thread_pool.deadline.stop_flag,
            )

        if thread_count > 1:
            slices = [
                slice(
                    t * candidate_count // thread_count, (t + 1) * candidate_count // thread_count
                )
                for t in range(thread_count)
            ]
            self.thread_pool.map(improve_slice, slices)
        else:
            improve_slice(slice(None))
        return candidates


def _concatenate_candidates(
    first: TrimmedCandidates, second: TrimmedCandidates | None
) -> TrimmedCandidates:
    if second is None:
        return first
    return TrimmedCandidates(*(np.concatenate(pair) for pair in zip(first, second, strict=True)))


def _expand_candidates(
    candidates: TrimmedCandidates, sample_indices: np.ndarray, n: int
) -> TrimmedCandidates:
    """Convert `candidate_mask` on the rows at `sample_indices` to candidates on all `n` rows."""
    rows = np.zeros((len(candidates.rows), n), dtype=bool)
    rows[:, sample_indices] = candidates.rows
    return TrimmedCandidates(rows, candidates.masks, candidates.values)
