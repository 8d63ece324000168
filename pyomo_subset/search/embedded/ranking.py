"""Solve a model whose objective is one fit by ranking subsets with the least-squares search.

Dropping the other constraints gives a relaxation. Its best subsets are completed in order, until
the relaxed value of the last is no better than the incumbent. This wins where few terms are
selected, since perspective bounds are weak there and the compiled search enumerates quickly.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from pyomo_subset.problem.design import compress_design
from pyomo_subset.problem.problem import Problem
from pyomo_subset.results.solution import BackendResult
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions
from pyomo_subset.runtime.precision import OPTIMALITY_TOLERANCE
from pyomo_subset.search.backend import run_exact_search
from pyomo_subset.search.embedded.heuristics import PrimalHeuristic
from pyomo_subset.search.embedded.model import EmbeddedModel, EmbeddedRegression
from pyomo_subset.search.embedded.node import NodeProcessor

_RANKING_LENGTHS = (16, 256, 4096)
# Smaller trees are solved sooner than the compiled search loads.
_MIN_TERM_COUNT = 16
_MAX_SELECTED_SHARE, _MAX_SUBSET_COUNT = 0.25, 1e12
# The weight of an equality's squared residual, against the unit norm of the columns.
_EQUALITY_WEIGHT = 1e3


def choose_ranking_lengths(model: EmbeddedModel) -> tuple[int, ...]:
    """Return how many subsets to rank in each attempt; none if ranking does not suit `model`."""
    regression, *others = model.regressions
    problem, measures = regression.problem, np.flatnonzero(model.cost).tolist()
    if others or measures not in ([regression.rss], [regression.criterion]) or model.cost.min() < 0:
        return ()
    if regression.is_least_squares and len(model.row_lower) <= regression.own_row_count:
        return (1,)
    count, max_size = problem.term_count, int(problem.objective.sizes[-1])
    is_sparse = (
        max_size <= _MAX_SELECTED_SHARE * count and math.comb(count, max_size) < _MAX_SUBSET_COUNT
    )
    # The search ranks one subset per column span, and constraints may tell those apart.
    is_independent = not problem.design.circuits and problem.costs.sum() == problem.design.rank
    return _RANKING_LENGTHS if is_sparse and is_independent and count >= _MIN_TERM_COUNT else ()


def rank_subsets(
    heuristic: PrimalHeuristic, length: int, options: SolveOptions, deadline: Deadline
) -> float:
    """Complete the `length` best relaxed subsets; return a bound on the objective of all others."""
    model, processor = heuristic.model, heuristic.processor
    (regression,) = model.regressions
    result = run_quiet_search(_relax_model(model), processor, options, deadline, top=length)
    if result is None:
        return -math.inf
    bound = -math.inf
    for solution, dual_bound in zip(result.solutions, result.dual_bounds, strict=True):
        bound = _convert_criterion(model, -math.inf if dual_bound is None else dual_bound)
        if bound >= processor.cutoff or (processor.incumbent is not None and deadline.is_expired()):
            break
        assignment = np.isin(model.binaries, regression.binaries[solution.regressions[0].selected])
        if not heuristic.complete_assignment(assignment):
            break
    else:
        if result.status == "optimal" and len(result.solutions) < length:
            bound = math.inf
    return bound


def bound_criterion(
    regression: EmbeddedRegression,
    processor: NodeProcessor,
    options: SolveOptions,
    deadline: Deadline,
) -> float:
    """Return a bound on the criterion variable of `regression`, from solving it alone."""
    if not regression.uses_criterion:
        return -math.inf
    result = run_quiet_search(regression.problem, processor, options, deadline)
    if result is None or (bound := result.dual_bounds[0]) is None:
        return -math.inf
    return bound - regression.criterion_offset - OPTIMALITY_TOLERANCE


def run_quiet_search(
    problem: Problem,
    processor: NodeProcessor,
    options: SolveOptions,
    deadline: Deadline,
    **pool_options: Any,
) -> BackendResult | None:
    """Run the least-squares search within the node limit of `processor`; None if it fails."""
    remaining_count = processor.node_limit - processor.node_count
    if remaining_count < 1 or processor.deadline.stop_reason:
        return None
    node_limit = int(remaining_count) if remaining_count < math.inf else None
    # The search has its own stop flag, and its log would show the relaxed problem's values.
    quiet = replace(options, tee=False, progress=False, log_file=None, node_limit=node_limit)
    try:
        result = run_exact_search(problem, quiet, deadline.create_subdeadline(), **pool_options)
    except TimeoutError:
        return None
    processor.node_count += result.node_count or 0
    if result.status == "interrupted":
        processor.deadline.request_stop("interrupted")
    return result


def _convert_criterion(model: EmbeddedModel, value: float) -> float:
    """Return the model's objective at the criterion `value` of the relaxed problem."""
    (regression,) = model.regressions
    scaled_value = value - regression.criterion_offset
    if model.cost[regression.criterion]:
        return float(model.cost[regression.criterion] * scaled_value)
    return float(model.cost[regression.rss] * regression.objective.invert_loss(scaled_value))


def _relax_model(model: EmbeddedModel) -> Problem:
    """Return the regression alone, with each equality on its coefficients as a heavy observation.

    The observation's residual is 0 at every feasible point, so no feasible value changes.
    """
    (regression,) = model.regressions
    problem, design = regression.problem, regression.problem.design
    if not model.cost[regression.criterion]:
        penalties = np.where(np.isfinite(problem.criterion_penalties), 0.0, np.inf)
        problem = replace(problem, criterion_penalties=penalties)
    matrix = model.dense_matrix[:-1]
    rows = matrix[:, regression.coefficients]
    is_used = (model.row_lower == model.row_upper) & ~matrix[:, ~model.is_coefficient].any(axis=1)
    is_used &= rows[:, :-1].any(axis=1) & (rows[:, -1] == 0)
    if not is_used.any():
        return problem
    weights = _EQUALITY_WEIGHT / np.linalg.norm(rows[is_used], axis=1)
    X = np.vstack([design.R, weights[:, None] * rows[is_used, :-1], np.zeros(design.R.shape[1])])
    targets = weights * model.row_upper[is_used] / regression.scale
    y = np.concatenate([design.r, targets, [math.sqrt(design.r0)]]) * design.y_scale
    augmented = compress_design(X, y, None, intercept=False)
    return replace(problem, design=replace(augmented, n=design.n))
