"""Solve a single problem on a Pyomo solver, for `best_subset` and `sparse_lts`."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyomo.environ as pyo

from pyomo_subset.blocks.subset import ExactFitError, create_subset_block
from pyomo_subset.blocks.trimmed import TrimmedModelData, create_trimmed_block, extract_link
from pyomo_subset.data.dataset import Dataset
from pyomo_subset.errors import InfeasibleError
from pyomo_subset.formulations.options import FormulationOptions
from pyomo_subset.problem.constraints import make_mask
from pyomo_subset.problem.problem import Problem
from pyomo_subset.problem.trimmed import TrimmedProblem
from pyomo_subset.results.solution import (
    BackendResult,
    RunInfo,
    Solution,
    TrimmedSolution,
    create_solution,
)
from pyomo_subset.runtime.cancellation import MIN_SETUP_SECONDS, cancel_at
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions
from pyomo_subset.solving.adapters import choose_adapter
from pyomo_subset.solving.dispatch import prepare_model, run_backend


def solve_problem(
    dataset: Dataset, problem: Problem, options: SolveOptions, deadline: Deadline
) -> BackendResult:
    """Return the best subset of `problem` by the Pyomo solver in `options`, or else by SCIP.

    Examples:
        >>> import numpy as np
        >>> from pyomo_subset.problem.problem import build_problem, load_inputs
        >>> from pyomo_subset.runtime.deadline import Deadline
        >>> from pyomo_subset.runtime.options import SolveOptions
        >>> from pyomo_subset.solving import solve_problem
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(50, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=50)
        >>> dataset, constraints = load_inputs(X, y, {})
        >>> problem = build_problem(dataset, constraints, "bic")
        >>> result = solve_problem(dataset, problem, SolveOptions(solver="highs"), Deadline())
        >>> result.solutions[0].regressions[0].selected.tolist()
        [True, False, True, False]
    """
    options = replace(options, solver="scip" if options.solver is None else options.solver)
    requested_options = FormulationOptions.extract(dict(vars(options)))
    solver_name = choose_adapter(options.solver).name

    def solve_variant(variant: Problem, node_limit: int | None) -> BackendResult:
        # The backend writes its own copy, so only the paper's model must be built as requested.
        with cancel_at(deadline.create_subdeadline(min_seconds=MIN_SETUP_SECONDS)):
            block = create_subset_block(
                dataset,
                variant,
                requested_options if requested_options.uses_rows else FormulationOptions(),
            )
        block.formulation_options = requested_options
        return _minimize_loss(block, replace(options, node_limit=node_limit), deadline)

    try:
        return solve_variant(problem, options.node_limit)
    except ExactFitError as error:
        selected = error.selected
    if options.log_file is not None:
        # Each solve for a smaller exact fit replaces this, but there may be none.
        text = "pyomo_subset: the fit is exact, and no solver was needed\n"
        Path(options.log_file).write_text(text, encoding="utf-8")
    return _find_smallest_exact_fit(
        problem, selected, solve_variant, solver_name, options.node_limit
    )


def solve_trimmed_problem(
    problem: TrimmedProblem, start: TrimmedSolution, options: SolveOptions, deadline: Deadline
) -> BackendResult:
    """Return the best fit with the limits of `start`, by the Pyomo solver in `options`.

    Examples:
        >>> import numpy as np
        >>> from pyomo_subset.blocks.trimmed import find_heuristic_solution
        >>> from pyomo_subset.problem.trimmed import load_trimmed_problem
        >>> from pyomo_subset.runtime.deadline import Deadline
        >>> from pyomo_subset.runtime.options import SolveOptions
        >>> from pyomo_subset.solving import solve_trimmed_problem
        >>> x = np.arange(10.0)
        >>> y = 2 * x + np.sin(x)
        >>> y[3] += 30
        >>> problem = load_trimmed_problem(x, y, 1, {})
        >>> start = find_heuristic_solution(problem, 9, 1, 1, Deadline())
        >>> solve_trimmed_problem(problem, start, SolveOptions(solver="scip"), Deadline()).status
        'optimal'
    """
    link = extract_link(dict(vars(options)))
    block = create_trimmed_block(TrimmedModelData.from_start(problem, start), link)
    return _minimize_loss(block, options, deadline)


def _minimize_loss(block: Any, options: SolveOptions, deadline: Deadline) -> BackendResult:
    model = pyo.ConcreteModel()
    model.reg = block
    model.objective = pyo.Objective(expr=model.reg.loss)
    return run_backend(prepare_model(model, options, deadline), options, deadline)


def _find_smallest_exact_fit(
    problem: Problem,
    selected: np.ndarray,
    solve_variant: Callable[[Problem, int | None], BackendResult],
    solver_name: str,
    node_limit: int | None,
) -> BackendResult:
    """Shrink the exact fit on `selected` until no smaller subset is an exact fit."""
    penalties = np.where(np.isfinite(problem.criterion_penalties), 0.0, np.inf)
    fixed_size = problem.compute_size(make_mask(len(selected), problem.constraints.fixed_in))
    bounding_result = BackendResult(
        (), (), ("optimal",), None, RunInfo(solver=solver_name, solve_time=0.0)
    )
    node_count = 0
    while True:
        for term in np.flatnonzero(selected)[::-1]:
            reduced_subset = selected & (np.arange(len(selected)) != term)
            selected = (
                reduced_subset if problem.evaluate_subset(reduced_subset) == -math.inf else selected
            )
        size = problem.compute_size(selected)
        if size <= max(problem.objective.sizes[0], fixed_size):
            break
        constraints = replace(problem.constraints, max_size=size - 1)
        try:
            result = solve_variant(
                replace(problem, criterion_penalties=penalties, constraints=constraints),
                None if node_limit is None else max(node_limit - node_count, 0),
            )
        except InfeasibleError:
            break
        node_count += result.node_count or 0
        if result.solutions[0].objective_value > -math.inf:
            # Its trace is of the smaller subsets, which are not exact fits.
            bounding_result = replace(result, node_count=node_count or None, trace_points=())
            break
        selected = result.solutions[0].regressions[0].selected
    solution = Solution.from_regression(create_solution(problem, selected))
    return replace(bounding_result, solutions=(solution,), dual_bounds=(-math.inf,))
