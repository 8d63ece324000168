"""The SearchMethod for a Problem on a WideDesign."""

from math import inf

import numpy as np

from pyomo_subset.problem.problem import Problem
from pyomo_subset.problem.wide.problem import get_wide_design
from pyomo_subset.runtime.cancellation import raise_if_cancelled
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.search.common.protocols import Subproblem
from pyomo_subset.search.common.trail import FIXED_IN, FIXED_OUT
from pyomo_subset.search.gram.kernel_input import build_constraint_table, create_root_status
from pyomo_subset.search.solution_pool import SolutionPool
from pyomo_subset.search.wide.heuristic import ScreeningHeuristic
from pyomo_subset.search.wide.node import LinearBound, WideNode
from pyomo_subset.search.wide.propagation import Propagator
from pyomo_subset.search.wide.worker import WideWorker
from pyomo_subset.search.wide.working_set import WorkingSet

# With more rows than columns, and up to this many, the Gram matrix is smaller than the data.
_MAX_FULL_GRAM_COLUMNS = 5_000
_INVERSE_ITERATIONS = 12


class WideSearch:
    """The root's term statuses and, with more rows than columns, the whole Gram matrix."""

    has_short_slices = False
    is_best_first = True

    def __init__(self, problem: Problem, may_form_gram: bool = True) -> None:
        constraints, design = problem.constraints, get_wide_design(problem)
        self.has_bounds = design.ridge > 0
        is_droppable = constraints.find_droppable_terms(problem.term_count)
        self._root_status = create_root_status(problem, (problem.costs == 0) & is_droppable)
        self._constraint_table = None
        if constraints.linear_form:
            rows = constraints.linear_form
            self._constraint_table = build_constraint_table(rows, problem.term_count)
        self._gram, self._shift = None, 0.0
        is_tall = design.matrix.column_count <= min(design.n - 2, _MAX_FULL_GRAM_COLUMNS)
        if is_tall and self.has_bounds and may_form_gram:
            self._gram = design.matrix.compute_full_gram()
            self._shift = _bound_least_eigenvalue(self._gram, design.matrix.is_constant)

    def create_root(self, rss_lower_bounds: np.ndarray) -> Subproblem:
        """Return the root of the sizes at which `rss_lower_bounds` is finite."""
        sizes = np.flatnonzero(rss_lower_bounds < inf)
        fixed_in = np.flatnonzero(self._root_status == FIXED_IN)
        bound = LinearBound(float(rss_lower_bounds.min()), 0.0)
        root = WideNode(fixed_in, fixed_in[:0], 0, int(sizes[0]), int(sizes[-1]), bound)
        return Subproblem([root], rss_lower_bounds)

    def create_worker(self, pool: SolutionPool) -> WideWorker:
        """Return a worker whose working set starts with the terms most correlated with y."""
        problem, status = pool.problem, self._root_status
        design = get_wide_design(problem)
        working_set = WorkingSet(
            design, problem.costs, status != FIXED_OUT, self._gram, self._shift
        )
        for solution in pool.get_solutions()[-1:]:
            working_set.add_terms(np.flatnonzero(solution.selected))
        scores = design.matrix.sum_by_term(design.matrix.correlations**2)
        working_set.add_best_terms(scores / np.maximum(problem.costs, 1), 0.0)
        table = self._constraint_table
        propagator = None if table is None else Propagator(table, status)
        return WideWorker(pool, working_set, status, propagator, self._shift)

    def create_heuristic(self, pool: SolutionPool, deadline: Deadline) -> ScreeningHeuristic:
        """Return a heuristic that adds its solutions to `pool`."""
        return ScreeningHeuristic(pool, self._root_status != FIXED_OUT, deadline)


def _bound_least_eigenvalue(gram: np.ndarray, is_constant: np.ndarray) -> float:
    """Return a lower bound on the least eigenvalue over the columns that are not constant.

    Inverse iteration estimates it, and a Cholesky factorisation of the shifted matrix proves it.
    """
    from scipy.linalg import lapack

    def factorize_shifted(shift: float) -> np.ndarray | None:
        raise_if_cancelled()
        shifted = gram.copy()
        shifted.flat[:: len(gram) + 1] += is_constant - shift
        factor, info = lapack.dpotrf(shifted.T, lower=True, overwrite_a=True, clean=False)
        return None if info else factor

    if (factor := factorize_shifted(0.0)) is None:
        return 0.0
    vector, estimate = np.random.default_rng(0).standard_normal(len(gram)), 0.0
    for _ in range(_INVERSE_ITERATIONS):
        vector = lapack.dpotrs(factor, vector / np.linalg.norm(vector), lower=True)[0]
        estimate = 1 / float(np.linalg.norm(vector))
    for fraction in (0.93, 0.8, 0.5):
        if factorize_shifted(fraction * estimate) is not None:
            return max(fraction * estimate - 1e-13 * len(gram), 0.0)
    return 0.0
