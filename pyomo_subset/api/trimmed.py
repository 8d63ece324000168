"""The one-call functions for sparse least trimmed squares."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from os import PathLike
from typing import Any, cast

import numpy as np
import pandas as pd

from pyomo_subset.errors import create_unknown_name_error, format_names
from pyomo_subset.lts import dc
from pyomo_subset.problem.criteria import CriterionLike, get_criterion_name
from pyomo_subset.problem.trimmed import TrimmedProblem, load_trimmed_problem
from pyomo_subset.results.fit import Fit
from pyomo_subset.results.solution import BackendResult, RunSummary, TrimmedSolution
from pyomo_subset.results.trimmed import (
    DCFit,
    TrimmedFit,
    collect_trimmed_fields,
    create_trimmed_solution,
)
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import TRIMMED_SEARCH_OPTIONS, SolveOptions, validate_integer

_SOLVER_KEYWORDS = (
    "formulation",
    "link",
    "big_m",
    "sos1_size",
    "strengthen",
    "tee",
    "solver_options",
)


def sparse_lts(
    X: Any,
    y: Any = None,
    keep: int | float | None = None,
    max_size: int | None = None,
    *,
    exact: bool = False,
    solver: Any = None,
    criterion: CriterionLike | None = None,
    time_limit: float | None = None,
    node_limit: int | None = None,
    log_file: str | PathLike[str] | None = None,
    model_file: str | PathLike[str] | None = None,
    threads: int | None = None,
    seed: int | None = 0,
    progress: bool | None = None,
    **options: Any,
) -> TrimmedFit:
    """Select columns and trim outliers: least trimmed squares with a size limit.

    It minimises the RSS over any `keep` rows and any model of at most `max_size`, by a
    multistart search. The status is `"feasible"` unless a proof was requested and completed.
    At the time limit, or on Ctrl-C, it returns the incumbent.

    Args:
        X: A table, an array, or a formula whose table is `y`.
        y: The response.
        keep: The number of kept rows, or a float for a fraction of the complete rows. By
            default, those within three standard deviations of a fit robust to outliers in
            the response and bad leverage points.
        max_size: The maximum size (rank). By default `criterion` selects it on the screened rows.
        exact: Prove the fit optimal for its number of rows and size limit; at most 5,000 rows.
        solver: A Pyomo solver to prove optimality, instead of the built-in search.
        criterion: The criterion that selects the size and defines `value`. The default is `"bic"`
            for up to ten candidate columns and `"ebic"` for more.
        time_limit: The time limit in seconds.
        node_limit: Stop the proof after this many nodes. It needs `exact` or a `solver`.
        log_file: Write the proof's log to this file. It needs `exact` or a `solver`.
        model_file: Write the model that `solver` receives to this `.lp`, `.mps` or `.nl` file.
        threads: The thread count, by default all cores. The result does not depend on it.
        seed: The seed of the random starts; None for a nondeterministic seed.
        progress: Show the built-in proof's progress; by default on a terminal or in a notebook.
        **options: The shared options (`intercept`, `weights`, `include`, `exclude`, `groups`,
            `requires`, `hierarchy`, `min_size`, `data`, `categorical`, `factors`). With a `solver`,
            also `link`, `strengthen`, `tee` and `solver_options`.

    Examples:
        >>> from pyomo_subset import sparse_lts
        >>> from pyomo_subset.lts.instances import shifted_responses
        >>> data = shifted_responses(50, 6, relevant=2, share=0.06)
        >>> fit = sparse_lts(data.X, data.y, keep=47, max_size=2)
        >>> fit.selected, fit.outliers.tolist()
        ([0, 1], [47, 48, 49])
    """
    deadline = Deadline(time_limit)
    solve_options = SolveOptions.create(
        solver=solver,
        node_limit=node_limit,
        log_file=log_file,
        model_file=model_file,
        threads=threads,
        seed=seed,
        progress=progress,
        **{name: options.pop(name) for name in _SOLVER_KEYWORDS if name in options},
    )
    is_built_in = solver is None or solve_options.requests_built_in
    if is_built_in and (name := solve_options.find_unsupported_option(TRIMMED_SEARCH_OPTIONS)):
        raise ValueError(f"{name} needs a solver; pass one, such as solver='scip'.")
    for name, value in (("node_limit", node_limit), ("log_file", log_file)):
        if value is not None and not exact and solver is None:
            raise ValueError(f"{name} applies only to a proof; pass exact=True or a solver.")
    problem = load_trimmed_problem(X, y, max_size, options)
    if exact or solver is not None:
        problem.validate_exact_row_count()
    if criterion is not None:
        get_criterion_name(criterion)
    keep_count = None if keep is None else problem.resolve_keep_count(keep)
    size_limit = None if max_size is None else problem.resolve_size_limit(keep_count)

    from pyomo_subset.lts.backend import search_trimmed
    from pyomo_subset.lts.screening.size_selection import get_default_criterion

    if criterion is None:
        criterion = get_default_criterion(problem)
    exact = is_built_in and (exact or solver is not None)
    result = search_trimmed(
        problem, keep_count, size_limit, solve_options, deadline, criterion=criterion, exact=exact
    )
    if not is_built_in and result.status != "interrupted":
        from pyomo_subset.solving import solve_trimmed_problem

        result = solve_trimmed_problem(problem, _get_solution(result), solve_options, deadline)
    if (size := _get_solution(result).size) < problem.constraints.min_size:
        raise ValueError(
            f"The search found no fit of at least min_size={problem.constraints.min_size}; its "
            f"best has size {size}. Widen the size limits, or use trimmed_block."
        )
    summary, bound = result.summarize_run(0, deadline), result.dual_bounds[0]
    fields = collect_trimmed_fields(problem, _get_solution(result), summary, bound, criterion)
    return TrimmedFit(**fields)


def _get_solution(result: BackendResult) -> TrimmedSolution:
    return cast(TrimmedSolution, result.solutions[0].regressions[0])


def dc_lts(
    X: Any,
    y: Any = None,
    keep: int | float | None = None,
    max_size: int | None = None,
    *,
    rho: float | None = None,
    start: Any = None,
    standardize: bool = True,
    extrapolate: bool = True,
    relative: bool = True,
    tolerance: float = 1e-9,
    max_iter: int = 10_000,
    time_limit: float | None = None,
    **options: Any,
) -> DCFit:
    """Run Kato's proximal DC iteration for least trimmed squares with a size limit.

    It finds a stationary point near its start, and from least squares that is often not the
    optimum: `sparse_lts` is the function for data analysis. For the paper's own form, pass
    `standardize=False, extrapolate=False, relative=False`.

    Args:
        X: A table, an array, or a formula whose table is `y`.
        y: The response.
        keep: The number of kept rows, or a float for a fraction of the complete rows.
        max_size: The maximum number of non-zero slopes, the paper's K. None sets no limit.
        rho: The weight of the penalty on excess slopes. The default is large enough to leave
            at most `max_size`; a smaller one lets columns enter but may leave more.
        start: A Fit; or slopes by column name, or in order, optionally after an intercept.
            The default is least squares on all rows and columns.
        standardize: Iterate on centred columns of unit variance, for scale invariance.
        extrapolate: Use momentum, restarted whenever the objective would not decrease.
        relative: Measure `tolerance` relative to the objective, not in its units.
        tolerance: Stop when a step without momentum decreases the objective by at most this.
        max_iter: The iteration limit.
        time_limit: The time limit in seconds.
        **options: `intercept`, `weights`, `include`, `exclude`, `categorical` and `factors`.
            The penalty counts single columns, so with a size limit it rejects `groups`,
            `requires` and whole factors.

    Warns:
        RuntimeWarning: If `max_iter` is reached, or a given `rho` leaves too many slopes.

    Examples:
        >>> from pyomo_subset import dc_lts
        >>> from pyomo_subset.lts.instances import shifted_responses
        >>> data = shifted_responses(50, 6, relevant=2, share=0.06)
        >>> fit = dc_lts(data.X, data.y, keep=47, max_size=2)
        >>> fit.converged, fit.selected, fit.outliers.tolist()
        (True, [0, 1], [47, 48, 49])
    """
    parameters = dc.DCParameters(
        rho=None if rho is None else _validate_non_negative("rho", rho),
        standardize=bool(standardize),
        extrapolate=bool(extrapolate),
        relative=bool(relative),
        tolerance=_validate_non_negative("tolerance", tolerance),
        max_iter=validate_integer("max_iter", max_iter),
        deadline=Deadline(time_limit),
    )
    problem = load_trimmed_problem(X, y, max_size, options)
    keep_count = problem.resolve_keep_count(keep)
    size_limit = problem.resolve_size_limit(keep_count)
    _validate_separable_constraints(problem, size_limit)
    penalized_columns = (
        problem.get_columns(~problem.forced_mask)
        if size_limit < problem.full_size
        else np.arange(0)
    )
    initial_coefficients = None if start is None else _parse_start(problem, start)
    max_nonzeros = size_limit - problem.min_size
    result = dc.run_dc_iteration(
        problem.dataset,
        keep_count,
        penalized_columns,
        max_nonzeros,
        initial_coefficients,
        parameters,
    )
    selected = problem.forced_mask.copy()
    if size_limit == problem.full_size and result.status == "feasible":
        selected |= problem.costs > 0
    selected[problem.dataset.schema.term_of_column[result.coefficients.coef != 0]] = True
    solution = create_trimmed_solution(problem, selected, result.rows, result.coefficients[:2])
    seconds = parameters.deadline.get_elapsed_seconds()
    summary = RunSummary(status=result.status, solver="DC iteration", seconds=seconds)
    fields = collect_trimmed_fields(problem, replace(solution, is_least_squares=False), summary)
    fit = DCFit(**fields, history=result.history, converged=result.converged, rho=result.rho)
    if not fit.converged and fit.status == "feasible":
        message = f"dc_lts did not converge in max_iter={max_iter} iterations; increase max_iter."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if fit.size > size_limit:
        message = (
            f"rho={rho} left {fit.size} slopes, above max_size={max_size}; increase or omit rho."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return fit


def _validate_non_negative(parameter_name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{parameter_name} must be a finite non-negative number; got {value!r}.")
    return float(value)


def _validate_separable_constraints(problem: TrimmedProblem, size_limit: int) -> None:
    """Raise ValueError for constraints that a penalty on single columns cannot express."""
    constraints, schema = problem.constraints, problem.dataset.schema
    if constraints.min_size:
        raise ValueError("dc_lts does not support min_size; use sparse_lts, or remove it.")
    if constraints.fixed_out or (constraints.linear_form and size_limit < problem.full_size):
        raise ValueError(
            "dc_lts selects single columns, so it does not support groups, requires or a "
            "formula's hierarchy. Use sparse_lts, or remove the constraint "
            "(hierarchy=None for a formula)."
        )
    is_multicolumn = (
        np.bincount(schema.term_of_column, minlength=len(schema.terms)) > 1
    ) & ~problem.forced_mask
    if is_multicolumn.any() and size_limit < problem.full_size:
        names = format_names(schema.terms[term] for term in is_multicolumn.nonzero()[0])
        raise ValueError(
            f"dc_lts selects single columns, so it cannot select {names} whole. Use sparse_lts, "
            "include them, or pass factors='levels'."
        )


def _parse_start(problem: TrimmedProblem, start: Any) -> tuple[np.ndarray, float]:
    """Return a slope per encoded column and an intercept, by default the median residual."""
    dataset, columns = problem.dataset, problem.dataset.schema.columns
    intercept = None
    if isinstance(start, Fit):
        start, intercept = start.basic_coef, start.basic_intercept
    if isinstance(start, Mapping | pd.Series):
        slopes_by_name = dict(start.items())
        for name in set(slopes_by_name).difference(columns):
            raise create_unknown_name_error("start", name, columns)
        start = [slopes_by_name.get(name, 0.0) for name in columns]
    coef = np.array(start, dtype=float)
    if dataset.intercept and coef.shape == (len(columns) + 1,):
        intercept, coef = float(coef[0]), coef[1:]
    if coef.shape != (len(columns),) or not np.isfinite([*coef, intercept or 0.0]).all():
        raise ValueError(
            f"start must contain {len(columns)} finite slopes, optionally after an intercept."
        )
    if not dataset.intercept:
        return coef, 0.0
    return coef, float(np.median(dataset.y - dataset.X @ coef)) if intercept is None else intercept
