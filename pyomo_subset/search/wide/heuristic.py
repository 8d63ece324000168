"""The primal heuristic for many columns: tabu search on a few terms, chosen by their gains."""

import numpy as np

from pyomo_subset.problem.constraints import make_mask
from pyomo_subset.problem.wide.problem import get_wide_design, restrict_problem
from pyomo_subset.runtime.deadline import Deadline, read_clock
from pyomo_subset.search.gram.kernel_input import build_kernel_input
from pyomo_subset.search.gram.primal_heuristic import TabuHeuristic
from pyomo_subset.search.solution_pool import SolutionPool

_MIN_NEW_TERMS = 64
_MAX_NEW_TERMS = 256
_MAX_ROUNDS = 12
# Each round extends a path to larger sizes, which must not delay the proof of the small ones.
_MAX_PATH_ROUNDS = 2
# After the first pass, gains are exact for subsets of up to this many columns.
_MAX_EXACT_GAIN_COLUMNS = 32
# Unless the incumbent is clear, a restart goes on until this many perturbations fail in a row.
_MAX_FAILED_PERTURBATIONS, _MAX_PERTURBATIONS = 3, 20


class ScreeningHeuristic:
    """Alternates a search on screened terms with a pass over X that screens the next ones."""

    def __init__(self, pool: SolutionPool, is_candidate: np.ndarray, deadline: Deadline) -> None:
        self._deadline = deadline
        self._pool, self._problem, self._is_candidate = pool, pool.problem, is_candidate
        self._design = get_wide_design(pool.problem)
        self._rng = np.random.default_rng(0)
        self._searched_terms, self._search_count = np.arange(0), 0
        self.restart_count, self.restart_seconds = 0, 0.0

    def run_restart(self) -> None:
        """Descend from the incumbent, and from random parts of it while that pays."""
        start_time = read_clock()
        failure_count = 0
        for attempt in range(_MAX_PERTURBATIONS):
            start, previous_keys = self._get_incumbent_terms(), self._get_pool_keys()
            if self.restart_count or attempt:
                start = start[self._rng.random(len(start)) < self._rng.uniform(0.4, 0.9)]
            is_clear = self._descend_from(start)
            failure_count = failure_count + 1 if previous_keys == self._get_pool_keys() else 0
            max_failure_count = 1 if self.restart_count else _MAX_FAILED_PERTURBATIONS
            is_finished = is_clear or self._pool.per_size or failure_count >= max_failure_count
            if is_finished or self._deadline.is_expired():
                break
        self.restart_count += 1
        self.restart_seconds = (read_clock() - start_time) / (attempt + 1)

    def _descend_from(self, start: np.ndarray) -> bool:
        """Screen and search until the pool stops changing; return True if no term comes close."""
        for round_index in range(_MAX_PATH_ROUNDS if self._pool.per_size else _MAX_ROUNDS):
            if round_index and self._deadline.is_expired():
                break
            previous_keys = self._get_pool_keys()
            terms, has_new_leader = self._screen_terms(start)
            if round_index and not has_new_leader:
                return True
            self._search_terms(terms)
            if previous_keys == self._get_pool_keys():
                break
            start = self._get_incumbent_terms()
        return False

    def _get_pool_keys(self) -> list[tuple[float, int]]:
        return [solution[:2] for solution in self._pool.get_solutions()]

    def _get_incumbent_terms(self) -> np.ndarray:
        """Return the terms of the best solution, or of a path's largest one."""
        solutions = self._pool.get_solutions()
        if not solutions:
            return np.array(sorted(self._problem.constraints.fixed_in), dtype=np.int64)
        return np.flatnonzero(solutions[-1 if self._pool.per_size else 0].selected)

    def _screen_terms(self, incumbent: np.ndarray) -> tuple[np.ndarray, bool]:
        """Return the terms to search, and whether a term outside `incumbent` may improve it."""
        problem, matrix = self._problem, self._design.matrix
        max_vector_count = _MAX_EXACT_GAIN_COLUMNS if self._search_count > 1 else 0
        gains = self._design.estimate_gains(matrix.get_term_columns(incumbent), max_vector_count)
        gains = matrix.sum_by_term(gains)
        gains = np.where(self._is_candidate, gains / np.maximum(problem.costs, 1), -1.0)
        count = min(max(_MIN_NEW_TERMS, len(incumbent)), _MAX_NEW_TERMS)
        count = min(max(count, 2 * problem.objective.sizes[0] - len(incumbent)), len(gains))
        best_terms = np.argpartition(-gains, count - 1)[:count]
        terms = {*best_terms[gains[best_terms] >= 0].tolist(), *problem.constraints.fixed_in}
        for solution in self._pool.get_solutions():
            terms.update(np.flatnonzero(solution.selected).tolist())
        implications = problem.constraints.implications
        terms.update([parents[0] for child, parents, _ in implications if child in terms])
        terms = set(problem.constraints.compute_closure(terms)) - problem.constraints.fixed_out
        gains[self._searched_terms] = 0.0
        return np.array(sorted(terms), dtype=np.int64), self._may_improve(incumbent, gains.max())

    def _may_improve(self, incumbent: np.ndarray, gain: float) -> bool:
        """Return whether a new term's `gain` is a sizeable part of the weakest selected term's."""
        solutions = self._pool.get_solutions()
        if len(solutions) != 1 or len(incumbent) == 0:
            return True
        design, columns = self._design, self._design.matrix.get_term_columns(incumbent)
        slopes = solutions[0].fit.coef[columns] * design.x_scale[columns] / design.y_scale
        return bool(gain > 0.15 * np.min(slopes**2))

    def _search_terms(self, terms: np.ndarray) -> None:
        """Run tabu search on `terms` from the incumbent, and add its solutions to the pool."""
        self._searched_terms = terms
        self._search_count += 1
        problem = restrict_problem(self._problem, terms)
        if len(problem.objective.sizes) == 0:
            return
        pool = SolutionPool(problem, self._pool.top, self._pool.per_size)
        starts = [solution.selected[terms] for solution in self._pool.get_solutions()]
        for selected in starts:
            pool.add_solution(selected)
        heuristic = TabuHeuristic(build_kernel_input(problem), pool)
        # The count seeds the tabu tenures, and selects the longer runs.
        heuristic.restart_count = self._search_count - 1
        heuristic.run_restart(starts[0] if starts and not pool.per_size else None)
        for solution in pool.get_solutions():
            self._pool.add_solution(make_mask(self._problem.term_count, terms[solution.selected]))
