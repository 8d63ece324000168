"""The primal heuristic: restarts of the tabu search, which add incumbents to the pool."""

import numpy as np

from pyomo_subset.runtime.simd import allocate_padded
from pyomo_subset.search.common.trail import FIXED_IN, FREE
from pyomo_subset.search.gram.kernel_input import KernelInput
from pyomo_subset.search.gram.tabu import TabuState, run_tabu_search
from pyomo_subset.search.solution_pool import SolutionPool

# Matrix entries that one restart may update: under a second, so that time limits are respected.
_MAX_UPDATES_PER_RESTART = 3e8
_MOVES_PER_SIZE = 8
_SIZE_VIOLATION_PENALTY = 50.0
_INITIAL_UNIFORM_SAMPLES = np.random.default_rng(0).random(1024)


class TabuHeuristic:
    """A multistart tabu search, whose restarts are interleaved with the branch and bound."""

    def __init__(self, kernel_input: KernelInput, pool: SolutionPool) -> None:
        self._kernel_input, self._pool = kernel_input, pool
        self.restart_count, self.restart_seconds = 0, 2e-4
        data = kernel_input.data
        column_count, term_count = len(data.term_of_column), len(data.term_costs)
        gram = allocate_padded(column_count + 1, column_count + 1)
        np.matmul(data.vectors, data.vectors.T, out=gram[:, : column_count + 1])
        gram[column_count, column_count] += data.r0
        max_term_cost = int(data.term_costs.max(initial=0))
        self._tabu_state = TabuState(
            gram=gram,
            swept=allocate_padded(column_count + 1, column_count + 1),
            block=allocate_padded(max_term_cost, max_term_cost),
            first_columns=np.cumsum(data.term_costs) - data.term_costs,
            selected=kernel_input.root_status == FIXED_IN,
            is_swept=np.zeros(column_count + 1, dtype=bool),
            tabu_until=np.zeros(term_count, dtype=np.int64),
            row_activities=np.zeros(len(kernel_input.constraint_table.limits)),
            best_rss=np.full(column_count + 1, np.inf),
            best_subsets=np.zeros((column_count + 1, term_count), dtype=bool),
        )

    def run_restart(self, start: np.ndarray | None = None) -> None:
        """Run one tabu search, and update the pool.

        It starts from the mask `start`, or else first from the fixed-in terms and then at random.
        """
        kernel_input, tabu_state, pool = self._kernel_input, self._tabu_state, self._pool
        term_count, max_size = len(kernel_input.root_status), int(pool.problem.objective.sizes[-1])
        uniform_samples, move_count = _INITIAL_UNIFORM_SAMPLES, min(term_count, 4 * max_size) + 10
        if self.restart_count:
            rng = np.random.default_rng(self.restart_count)
            uniform_samples, move_count = rng.random(len(_INITIAL_UNIFORM_SAMPLES)), 3 * move_count
            random_subset = (
                rng.random(term_count) * len(tabu_state.best_rss) < max_size * rng.random()
            )
            tabu_state.selected[:] = np.where(
                kernel_input.root_status == FREE,
                random_subset,
                kernel_input.root_status == FIXED_IN,
            )
        if start is not None:
            tabu_state.selected[:] = start
        max_move_count = max(int(_MAX_UPDATES_PER_RESTART / len(tabu_state.best_rss) ** 2), 1)
        size_penalties = self._compute_size_penalties(max(max_move_count // _MOVES_PER_SIZE, 1))
        move_count = min(max(move_count // len(size_penalties), _MOVES_PER_SIZE), max_move_count)
        self.restart_count += 1
        previous_rss = tabu_state.best_rss.copy()
        run_tabu_search(
            kernel_input.data,
            kernel_input.constraint_table,
            kernel_input.root_status,
            tabu_state,
            size_penalties,
            move_count,
            uniform_samples,
        )
        sizes = np.flatnonzero(tabu_state.best_rss < previous_rss)
        scores = tabu_state.best_rss[sizes] * np.exp(np.minimum(size_penalties[0, sizes], 100))
        for size in sizes[np.argsort(scores)]:
            if pool.is_within_cutoff(size, tabu_state.best_rss[size]):
                pool.add_solution(tabu_state.best_subsets[size])

    def _compute_size_penalties(self, max_row_count: int) -> np.ndarray:
        """Return penalties on log RSS by size: one row, or up to `max_row_count` for single sizes.

        The penalty increases steeply outside the target sizes, so the search swaps terms at their
        boundary.
        """
        problem = self._pool.problem
        all_sizes, feasible_sizes = (
            np.arange(len(problem.objective.size_penalties)),
            problem.objective.sizes,
        )
        if self._pool.per_size:
            target_sizes = feasible_sizes[:max_row_count][:: -1 if self.restart_count % 2 else 1]
            return _SIZE_VIOLATION_PENALTY * np.abs(all_sizes - target_sizes[:, None])
        solutions = self._pool.get_solutions() if problem.variance else []
        reference = (solutions[0].fit.rss, solutions[0].size) if solutions else None
        penalty = problem.objective.compute_log_penalties(*reference or (problem.design.tss, 0))
        size_violations = np.maximum(
            np.maximum(feasible_sizes[0] - all_sizes, all_sizes - feasible_sizes[-1]), 0
        )
        return (
            np.interp(all_sizes, feasible_sizes, penalty)
            + _SIZE_VIOLATION_PENALTY * size_violations
        )[None, :]
