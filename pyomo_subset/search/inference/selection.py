"""The record of how a Fit was selected, from which its intervals are computed on demand."""

from dataclasses import dataclass, replace

import numpy as np

from pyomo_subset.problem.objective import LossOptions
from pyomo_subset.problem.problem import Problem
from pyomo_subset.problem.wide.design import WideDesign
from pyomo_subset.results.fit import Selection
from pyomo_subset.results.solution import RegressionSolution
from pyomo_subset.runtime.blas import limit_blas_threads
from pyomo_subset.runtime.deadline import Deadline


@dataclass(frozen=True, eq=False)
class OptimalSelection:
    """The mask `selected` is the optimum of the compressed `problem`, which holds no rows."""

    problem: Problem
    selected: np.ndarray
    is_variance_known: bool
    is_size_fixed: bool

    def compute_intervals(
        self, estimates: dict[int, float], level: float, deadline: Deadline
    ) -> np.ndarray:
        """Return the lower limit, upper limit and p-value of each of the `estimates`."""
        from pyomo_subset.search.inference.intervals import compute_selective_intervals

        problem = self.problem
        if self.is_size_fixed:
            size = problem.compute_size(self.selected)
            constraints = replace(problem.constraints, min_size=size, max_size=size)
            problem = replace(problem, constraints=constraints)
        with limit_blas_threads(problem.design.R.size):
            return compute_selective_intervals(
                problem, self.selected, estimates, self.is_variance_known, level, deadline
            )


def record_selection(
    problem: Problem,
    solution: RegressionSolution,
    loss_options: LossOptions,
    rank: int,
    is_size_fixed: bool,
) -> Selection | str:
    """Return the Selection of the `rank`-th best `solution`, from 0, or why it has no intervals."""
    design = problem.design
    if loss_options.family:
        return "they are defined for least squares only"
    if loss_options.ridge:
        return "ridge biases the estimates; fit again without ridge"
    if isinstance(design, WideDesign):
        return "only a heuristic ran on these columns; exclude some, or increase time_limit"
    if rank:
        return f"this is subset {rank + 1} of best_subsets, which was not selected; use the first"
    is_saturated = design.rank + design.intercept >= design.n or design.r0 <= design.exact_rss
    if is_saturated and not loss_options.variance:
        return (
            f"all {len(design.x_scale):,} columns together fit the {design.n:,} rows exactly, so "
            "the error variance has no estimate; fit again with variance"
        )
    return OptimalSelection(
        problem, solution.selected, loss_options.variance is not None, is_size_fixed
    )
