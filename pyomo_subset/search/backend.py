"""The search's entry points. The kernels, and with them Numba, load on the first call."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from pyomo_subset.errors import InfeasibleError, format_names
from pyomo_subset.problem.glm.design import GLMDesign
from pyomo_subset.problem.objective import LossOptions
from pyomo_subset.problem.problem import Problem
from pyomo_subset.problem.wide.design import WideDesign
from pyomo_subset.results.solution import (
    ROUNDING_MESSAGE,
    BackendResult,
    RegressionSolution,
    RunInfo,
    Solution,
)
from pyomo_subset.runtime.blas import limit_blas_threads
from pyomo_subset.runtime.cancellation import SetupCancelledError, run_cancellable
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import BUILT_IN, SolveOptions, Status
from pyomo_subset.runtime.precision import OPTIMALITY_TOLERANCE

if TYPE_CHECKING:
    from pyomo_subset.search.common.protocols import SearchMethod
    from pyomo_subset.search.driver import SearchDriver

# The Gram search allocates a few square matrices over the columns: 200 MB each at this limit.
MAX_SEARCH_COLUMNS = 5_000
# Beyond this, the Gram search's stronger bounds no longer pay for their cubic cost.
_MAX_RIDGE_GRAM_COLUMNS = 150
# With more rows than columns those bounds are stronger still, which multiplies the limit.
_TALL_FACTOR = 5
_NO_BOUND_MESSAGE = (
    f"a proof on more than {MAX_SEARCH_COLUMNS:,} columns needs a ridge term; set ridge, such as "
    "ridge=0.1"
)


def should_use_wide_search(shape: tuple[int, ...], loss_options: LossOptions) -> bool:
    """Return whether data of this `shape` are faster, or only possible, on a WideDesign."""
    row_count, column_count = shape
    ridge_limit = _MAX_RIDGE_GRAM_COLUMNS * (_TALL_FACTOR if row_count > column_count else 1)
    column_limit = ridge_limit if loss_options.ridge else MAX_SEARCH_COLUMNS
    return column_count > column_limit and not loss_options.family


def _create_driver(
    problem: Problem,
    deadline: Deadline,
    top: int = 1,
    per_size: bool = False,
    use_heuristic: bool = True,
) -> "SearchDriver":
    from pyomo_subset.search.driver import SearchDriver
    from pyomo_subset.search.gram.kernel_input import build_kernel_input
    from pyomo_subset.search.gram.method import GramSearch

    method: SearchMethod
    if isinstance(problem.design, GLMDesign):
        from pyomo_subset.search.glm.kernel_input import build_glm_input
        from pyomo_subset.search.glm.method import GLMSearch

        method = GLMSearch(build_glm_input(problem))
    elif isinstance(problem.design, WideDesign):
        from pyomo_subset.search.wide.method import WideSearch

        try:
            method = run_cancellable(partial(WideSearch, problem), deadline)
        except SetupCancelledError:
            method = WideSearch(problem, may_form_gram=False)
    else:
        method = GramSearch(build_kernel_input(problem))
    return SearchDriver(problem, method, deadline, top, per_size, use_heuristic)


def run_local_search(problem: Problem, deadline: Deadline) -> np.ndarray | None:
    """Return the best feasible subset that tabu search finds for `problem`, or None."""
    driver = _create_driver(problem, deadline)
    driver.run_heuristic()
    return next((solution.selected for solution in driver.pool.get_solutions()), None)


def run_exact_search(
    problem: Problem,
    options: SolveOptions,
    deadline: Deadline,
    *,
    top: int = 1,
    per_size: bool = False,
    is_cancellable: bool = False,
    starts: Sequence[np.ndarray] = (),
) -> BackendResult:
    """Return the `top` best subsets, or the best of each size, by branch and bound.

    At the deadline or the node limit, or on Ctrl-C, it returns the incumbents with valid bounds.

    Raises:
        InfeasibleError: No subset is feasible.
        TimeoutError: A limit was reached before any feasible subset was found.
        SetupCancelledError: With `is_cancellable`, if the search was stopped before it could start.
    """
    stopwatch = Deadline()
    design = problem.design
    row_count = design.n if isinstance(design, GLMDesign) else design.rank or design.n
    with limit_blas_threads(len(design.x_scale) * row_count):
        create_driver = partial(
            _create_driver, problem, deadline, top, per_size, options.strengthen
        )
        driver = run_cancellable(create_driver, deadline) if is_cancellable else create_driver()
        status = driver.run_branch_and_bound(options, starts)
    ranking = driver.ranked_solutions
    if not ranking and status == "optimal":
        raise InfeasibleError(
            f"No subset satisfies all of these constraints: {_format_constraints(problem)}. "
            "Relax one of them."
        )
    if not ranking and status == "feasible":
        raise ValueError(f"The heuristic found no feasible subset, and {_NO_BOUND_MESSAGE}.")
    if not ranking:
        raise TimeoutError(f"No feasible subset was found within {status}. Increase {status}.")
    unproved_status: Status = "feasible" if status == "optimal" else status
    message = {"optimal": ROUNDING_MESSAGE, "feasible": _NO_BOUND_MESSAGE}.get(status)
    regressions = (
        RegressionSolution(solution.selected, solution.fit, solution.size, value)
        for solution, value, _ in ranking
    )
    return BackendResult(
        solutions=tuple(map(Solution.from_regression, regressions)),
        dual_bounds=tuple(item.dual_bound for item in ranking),
        statuses=tuple(
            "optimal" if item.dual_bound >= item.value - OPTIMALITY_TOLERANCE else unproved_status
            for item in ranking
        ),
        node_count=driver.final_node_count,
        run_info=RunInfo(
            solver=BUILT_IN,
            solve_time=stopwatch.get_elapsed_seconds(),
            message=message,
        ),
        trace_points=driver.trace_points,
    )


def _format_constraints(problem: Problem) -> str:
    constraints, terms, sizes = problem.constraints, problem.schema.terms, problem.objective.sizes
    size_description = f"size {sizes[0]}" + (f" to {sizes[-1]}" if len(sizes) > 1 else "")
    if problem.costs.max(initial=0) > 1:
        size_description += (
            f" from whole terms that cost {format_names(np.unique(problem.costs).tolist())}"
        )
    fixed = {"with": constraints.fixed_in, "without": constraints.fixed_out}
    descriptions = [
        f"{preposition} {format_names(terms[t] for t in sorted(fixed[preposition]))}"
        for preposition in fixed
        if fixed[preposition]
    ]
    labels = list(dict.fromkeys(constraint.label for constraint in constraints.linear_form))
    return "; ".join([size_description, *descriptions, *labels[:6], *["..."] * (len(labels) > 6)])
