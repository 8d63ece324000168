"""Selective intervals (Lee, Sun, Sun and Taylor 2016) for the optimum of a Problem."""

import math
from collections.abc import Iterator

import numpy as np

from pyomo_subset.problem.design import Design
from pyomo_subset.problem.problem import Problem
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.search.inference.competitors import CompetitorSearch
from pyomo_subset.search.inference.line import Line, SearchedLine
from pyomo_subset.search.inference.parametric import compute_regions
from pyomo_subset.search.inference.pivot import Pivot


def compute_selective_intervals(
    problem: Problem,
    selected: np.ndarray,
    estimates: dict[int, float],
    is_variance_known: bool,
    level: float,
    deadline: Deadline,
) -> np.ndarray:
    """Return a row with the lower limit, upper limit and p-value of each of the `estimates`.

    Their keys are the indices of estimable columns of `selected`, or -1 for the intercept.
    """
    design, objective = problem.design, problem.objective.rescale(problem.design.y_scale**2)
    columns = design.find_independent_columns(problem.get_columns(selected))
    size, rss = problem.compute_size(selected), design.fit_scaled(columns)[1]
    cutoffs = objective.compute_loss_cutoffs(objective.compute_value(rss, size))
    if is_variance_known and objective.variance:
        variance, pivot = objective.variance, Pivot(math.inf)
    else:
        degrees_of_freedom = design.n - design.intercept - design.rank
        variance = design.r0 / degrees_of_freedom
        # The gain that a column needs is proportional to this RSS: Cp's is the full model's.
        reference_rss = design.r0 if objective.variance else rss
        min_gain = max(float(cutoffs[size - 1]) - rss, 0.0) if size else 0.0
        pivot = Pivot(degrees_of_freedom, variance / reference_rss, min_gain / reference_rss)
    contrasts, norms = _compute_contrasts(design, columns, list(estimates))
    directions = contrasts * (math.sqrt(variance) / norms)
    lines = _generate_lines(problem, cutoffs, directions, variance, deadline, pivot)
    standard_errors = (math.sqrt(variance) * design.y_scale * norms).tolist()
    log_odds = math.log((1 + level) / (1 - level))
    rows = []
    for line, estimate, error in zip(lines, estimates.values(), standard_errors, strict=True):
        limits = (estimate + error * line.find_limit(odds) for odds in (log_odds, -log_odds))
        rows.append((*limits, line.compute_p_value(-estimate / error)))
    return np.array(rows)


def _generate_lines(
    problem: Problem,
    cutoffs: np.ndarray,
    directions: np.ndarray,
    variance: float,
    deadline: Deadline,
    pivot: Pivot,
) -> Iterator[Line]:
    """Yield each direction's Line, which starts from the competitors found on the earlier ones."""
    if regions := compute_regions(problem, cutoffs, directions, variance, deadline):
        yield from (Line(region, pivot) for region in regions)
        return
    search = CompetitorSearch(problem, cutoffs, directions, variance, deadline)
    radius = search.search_point(0, 0.0)
    assert radius is not None  # No competitor removes the observed response from a region.
    for index in range(directions.shape[1]):
        yield SearchedLine(search, index, pivot, radius)


def _compute_contrasts(
    design: Design, columns: np.ndarray, targets: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the vectors c with `estimate = y_scale * c @ r`, and their norms over all rows.

    The intercept also depends on the mean response, which adds to its norm but selects nothing.
    """
    basis, triangle = np.linalg.qr(design.R[:, columns])
    slopes = np.linalg.solve(triangle, basis.T).T / design.x_scale[columns]
    vectors = dict(zip(columns.tolist(), slopes.T, strict=True))
    vectors[-1] = -slopes @ design.x_mean[columns]
    contrasts = np.column_stack([vectors[target] for target in targets])
    mean_norms = (np.array(targets) < 0) / math.sqrt(design.total_weight)
    return contrasts, np.hypot(np.hypot.reduce(contrasts, axis=0, initial=0.0), mean_norms)
