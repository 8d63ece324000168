"""The public functions for subset selection."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

from pyomo_subset.data.dataset import Dataset
from pyomo_subset.errors import create_unknown_name_error
from pyomo_subset.problem.criteria import (
    CriterionLike,
    get_criterion_name,
)
from pyomo_subset.problem.objective import LossOptions
from pyomo_subset.problem.problem import (
    Problem,
    SharedOptions,
    build_problem,
    load_inputs,
    load_search_inputs,
    resolve_positional_criterion,
)
from pyomo_subset.problem.wide.problem import build_wide_problem
from pyomo_subset.results.factory import make_fit
from pyomo_subset.results.fit import Fit, Selection
from pyomo_subset.results.solution import (
    RegressionSolution,
    RunSummary,
    create_solution,
)
from pyomo_subset.runtime.cancellation import SetupCancelledError
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SEARCH_OPTIONS, SolveOptions, validate_integer
from pyomo_subset.search.backend import should_use_wide_search
from pyomo_subset.search.inference.selection import record_selection
from pyomo_subset.search.request import SubsetRequest
from pyomo_subset.search.stepwise import run_stepwise_selection

if TYPE_CHECKING:
    from typing_extensions import Unpack


def best_subset(
    X: Any,
    y: Any = None,
    criterion: CriterionLike = "aic",
    *,
    size: int | None = None,
    solver: Any = None,
    formulation: str | None = None,
    link: str | None = None,
    big_m: float | None = None,
    sos1_size: bool = False,
    strengthen: bool = True,
    solver_options: dict[str, Any] | None = None,
    seed: int | None = None,
    tee: bool = False,
    model_file: str | PathLike[str] | None = None,
    time_limit: float | None = None,
    node_limit: int | None = None,
    log_file: str | PathLike[str] | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    executor: Executor | None = None,
    **options: "Unpack[SharedOptions]",
) -> Fit:
    """Find the subset of terms that minimises `n log(RSS/n) + penalty(size)`, with proof.

    Args:
        X: A DataFrame, an array whose columns are named 0, 1, ..., or a formula.
        y: The response, its column's name, or the formula's DataFrame, which `data` may name.
        criterion: "aic", "bic", "aicc", "hq", "ric", "adj_r2", "ebic" or "cp"; or your own
            penalty per size, as a function, list or dict.
        size: Minimise the RSS at exactly this size.
        solver: A Pyomo solver's name or object. The default is the built-in search, or SCIP if
            an option below needs a Pyomo model.
        formulation: The model to give that solver; by default its fastest.
        link: "sos1" or "big_m", to link coefficients to their binaries.
        big_m: A user-defined bound on the coefficients, instead of a proven one.
        sos1_size: Declare the size indicators as an SOS1 set.
        strengthen: False disables cuts and the warm start, or the search's heuristic.
        solver_options: The solver's own options, by their native names.
        seed: The solver's random seed. The built-in search's answer never depends on it.
        tee: Show the solver's log.
        model_file: Write the model that the solver receives to this `.lp`, `.mps` or `.nl` file.
        time_limit: Seconds for the whole call, after which the incumbent is returned
            with a valid bound. Ctrl-C does the same.
        node_limit: Stop in the same way after this many branch-and-bound nodes.
        log_file: Write the solver's or the search's log to this file.
        threads: The number of threads; by default one per core.
        progress: Show the search's progress; by default on a terminal or in a notebook.
        executor: Distribute the built-in search over this Executor's or Dask Client's workers.
        **options: The `SharedOptions`.

    Raises:
        InfeasibleError: No subset satisfies the selection constraints.

    Examples:
        >>> import numpy as np
        >>> import pyomo_subset as ps
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(50, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=50)
        >>> fit = ps.best_subset(X, y, "bic")
        >>> fit.selected, fit.status
        ([0, 2], 'optimal')
    """
    deadline = Deadline(time_limit)
    solve_options = SolveOptions.create(
        solver=solver,
        formulation=formulation,
        link=link,
        big_m=big_m,
        sos1_size=sos1_size,
        strengthen=strengthen,
        solver_options=solver_options,
        seed=seed,
        tee=tee,
        model_file=model_file,
        node_limit=node_limit,
        log_file=log_file,
        threads=threads,
        progress=progress,
        executor=executor,
    )
    return _select_subsets(X, y, criterion, options, size, solve_options, deadline)[0]


def best_subsets(
    X: Any,
    y: Any = None,
    criterion: CriterionLike = "aic",
    *,
    top: int = 10,
    size: int | None = None,
    time_limit: float | None = None,
    node_limit: int | None = None,
    log_file: str | PathLike[str] | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    executor: Executor | None = None,
    **options: "Unpack[SharedOptions]",
) -> list[Fit]:
    """Find the `top` best subsets, best first, in one search.

    Subsets with the same span count once. Each Fit's `bound` is valid for its rank in the list. The
    other arguments are those of `best_subset`.

    Examples:
        >>> import numpy as np
        >>> import pyomo_subset as ps
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(50, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=50)
        >>> [fit.selected for fit in ps.best_subsets(X, y, size=1, top=2)]
        [[0], [2]]
    """
    deadline = Deadline(time_limit)
    top = validate_integer("top", top, 1)
    solve_options = SolveOptions.create(
        node_limit=node_limit,
        log_file=log_file,
        threads=threads,
        progress=progress,
        executor=executor,
    )
    return _select_subsets(X, y, criterion, options, size, solve_options, deadline, top=top)


def subset_path(
    X: Any,
    y: Any = None,
    criterion: CriterionLike = "aic",
    *,
    time_limit: float | None = None,
    node_limit: int | None = None,
    log_file: str | PathLike[str] | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    executor: Executor | None = None,
    **options: "Unpack[SharedOptions]",
) -> dict[int, Fit]:
    """Find the minimum-RSS subset of each feasible size, in one search.

    `criterion` sets only the units of each Fit's `value` and `bound`, and omits the sizes at
    which it is undefined. The other arguments are those of `best_subset`.

    Examples:
        >>> import numpy as np
        >>> import pyomo_subset as ps
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(50, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=50)
        >>> {size: fit.selected for size, fit in ps.subset_path(X, y, max_size=2).items()}
        {0: [], 1: [0], 2: [0, 2]}
    """
    deadline = Deadline(time_limit)
    solve_options = SolveOptions.create(
        node_limit=node_limit,
        log_file=log_file,
        threads=threads,
        progress=progress,
        executor=executor,
    )
    fits = _select_subsets(X, y, criterion, options, None, solve_options, deadline, per_size=True)
    return {fit.size: fit for fit in fits}


def stepwise(
    X: Any,
    y: Any = None,
    criterion: CriterionLike = "aic",
    *,
    start: str = "empty",
    **options: "Unpack[SharedOptions]",
) -> Fit:
    """Add or remove the best term until no step improves the criterion; a heuristic baseline.

    `start` is "empty" or "full". The other arguments are those of `best_subset`.

    Examples:
        >>> import numpy as np
        >>> import pyomo_subset as ps
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(50, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=50)
        >>> fit = ps.stepwise(X, y, "bic")
        >>> fit.selected, fit.status
        ([0, 2], 'feasible')
    """
    deadline = Deadline()
    if start not in ("empty", "full"):
        raise create_unknown_name_error("start", start, ("empty", "full"))
    y, criterion = resolve_positional_criterion(X, y, criterion, options)
    loss_options = LossOptions.from_options(options)
    # The full model is a square matrix in any case.
    width_options = loss_options if start == "empty" else replace(loss_options, ridge=0.0)
    is_wide = partial(should_use_wide_search, loss_options=width_options)
    dataset, constraints = load_search_inputs(X, y, options, None, is_wide)
    if not is_wide(dataset.X.shape):
        problem = build_problem(dataset, constraints, criterion, loss_options)
    elif start == "empty":
        problem = build_wide_problem(dataset, constraints, criterion, loss_options)
    else:
        column_count = dataset.X.shape[1]
        raise ValueError(f"start='full' cannot fit {column_count:,} columns; use start='empty'.")
    solution = create_solution(problem, run_stepwise_selection(problem, start))
    summary = RunSummary(
        status="feasible", solver="stepwise", seconds=deadline.get_elapsed_seconds()
    )
    reason = "stepwise does not select the optimum; use best_subset"
    return _create_fit(dataset, problem, solution, summary, reason)


def _create_fit(
    dataset: Dataset,
    problem: Problem,
    solution: RegressionSolution,
    summary: RunSummary,
    selection: Selection | str,
    bound: float | None = None,
) -> Fit:
    """Return the Fit of `solution`, whose `value` includes the ridge term but not its `rss`."""
    if problem.design.ridge:
        solution = replace(solution, fit=problem.design.remove_ridge_term(solution.fit))
    return make_fit(problem, solution, summary, bound, dataset=dataset, selection=selection)


def _select_subsets(
    X: Any,
    y: Any,
    criterion: CriterionLike,
    shared_options: Mapping[str, Any],
    size: int | None,
    options: SolveOptions,
    deadline: Deadline,
    **search_options: Any,
) -> list[Fit]:
    """Load the data, run the backend that `options` select, and return its Fits."""
    unsupported_option = options.find_unsupported_option(SEARCH_OPTIONS)
    if unsupported_option and options.requests_built_in:
        raise ValueError(
            f"The built-in search has no {unsupported_option}; remove it, or set solver."
        )
    uses_search = options.requests_built_in or (options.solver is None and not unsupported_option)
    y, criterion = resolve_positional_criterion(X, y, criterion, shared_options)
    loss_options = LossOptions.from_options(shared_options)
    get_criterion_name(criterion, allows_cp=True)
    is_wide = partial(should_use_wide_search, loss_options=loss_options)
    if uses_search:
        dataset, constraints = load_search_inputs(X, y, shared_options, size, is_wide)
    else:
        dataset, constraints = load_inputs(X, y, shared_options, size)
    request = SubsetRequest(dataset, constraints, criterion, loss_options, **search_options)
    try:
        if uses_search:
            problem, result = request.run_search(options, deadline)
        else:
            from pyomo_subset.solving import solve_problem

            problem = request.build_compressed_problem(deadline)
            result = solve_problem(dataset, problem, options, deadline)
    except SetupCancelledError:
        problem, result = request.run_fallback(options, deadline)
    fits = []
    for index, bound in enumerate(result.dual_bounds):
        solution, summary = (
            result.solutions[index].regressions[0],
            result.summarize_run(index, deadline),
        )
        rank = 0 if request.per_size else index
        selection = record_selection(problem, solution, loss_options, rank, request.per_size)
        fits.append(_create_fit(dataset, problem, solution, summary, selection, bound))
    return fits
