"""Forward selection and one-move neighbours in NumPy, for scaling and for verifying bounds.

They do not use the compiled search, so building or verifying a Block never triggers compilation.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from pyomo_subset.problem.design import Design
from pyomo_subset.problem.glm.design import GLMDesign
from pyomo_subset.problem.problem import Problem
from pyomo_subset.runtime.cancellation import is_cancelled

# A column within this distance of the selected columns' span is treated as dependent.
_SPAN_TOLERANCE = 1e-9


def get_least_squares_design(problem: Problem) -> Design:
    """Return the design for code that reads `R` and `r` as the loss, which a deviance is not."""
    if isinstance(problem.design, GLMDesign):
        raise TypeError("A least-squares routine received a problem with a family.")
    return problem.design


def run_forward_selection(problem: Problem) -> tuple[np.ndarray | None, float]:
    """Return the best feasible subset on the greedy path (or None), and a reference RSS.

    The RSS is that of the path's best inexact fit, which may violate the linear constraints.
    """
    design = get_least_squares_design(problem)
    term_of_column, costs = problem.schema.term_of_column, problem.costs
    R, r = design.R.copy(), design.r.copy()
    selected = np.zeros(len(costs), dtype=bool)
    is_excluded = np.isin(np.arange(len(costs)), list(problem.constraints.fixed_out)) | (costs == 0)
    pending_fixed_terms = sorted(problem.constraints.fixed_in)
    best_subset, best_value, reference_rss, reference_value = (
        None,
        math.inf,
        design.tss or 1.0,
        math.inf,
    )
    min_rss = design.r0 * design.y_scale**2
    min_loss = problem.objective.compute_loss(0.0 if design.is_exact_fit(min_rss) else min_rss)
    while True:
        size = problem.compute_size(selected)
        rss = (design.r0 + float(r @ r)) * design.y_scale**2
        if not pending_fixed_terms and problem.objective.size_penalties[size] < math.inf:
            value = problem.objective.compute_value(rss, size)
            if -math.inf < value < reference_value:
                reference_rss, reference_value = rss, value
            if value < best_value and problem.constraints.is_feasible_subset(selected):
                best_subset, best_value = (
                    problem.ranks.drop_redundant_terms(selected, problem.constraints),
                    value,
                )
        is_candidate = ~selected & ~is_excluded & (size + costs <= problem.objective.sizes[-1])
        # No larger subset has a value below that of the full model's RSS at the least penalty.
        min_value = min_loss + problem.objective.size_penalties[size:].min()
        is_candidate &= min_value <= max(best_value, reference_value)
        if not (pending_fixed_terms or is_candidate.any()) or (
            best_subset is not None and is_cancelled()
        ):
            return best_subset, reference_rss
        rss_reductions = np.bincount(
            term_of_column, _compute_rss_reductions(R, r), len(costs)
        ) / np.maximum(costs, 1)
        term = (
            pending_fixed_terms.pop()
            if pending_fixed_terms
            else int(np.argmax(np.where(is_candidate, rss_reductions, -1.0)))
        )
        selected[term] = True
        for column in np.flatnonzero(term_of_column == term):
            norm = np.linalg.norm(R[:, column])
            if norm > _SPAN_TOLERANCE:
                direction = R[:, column] / norm
                R -= np.outer(direction, direction @ R)
                r -= direction * (direction @ r)


def _compute_rss_reductions(R: np.ndarray, r: np.ndarray) -> np.ndarray:
    """Return each column's RSS reduction; `R` and `r` are orthogonal to the selected columns."""
    squared_norms = np.einsum("ij,ij->j", R, R)
    return (r @ R) ** 2 / np.where(squared_norms > _SPAN_TOLERANCE**2, squared_norms, np.inf)


def generate_improving_neighbors(
    problem: Problem, selected: np.ndarray, value: float
) -> Iterator[np.ndarray]:
    """Yield the feasible add, drop and swap neighbours that improve on `value`, best first."""
    moves: list[tuple[float, Any, Any]] = []
    for dropped_term in [None, *np.flatnonzero(selected)]:
        if is_cancelled():
            break
        base_subset = selected.copy()
        if dropped_term is not None:
            base_subset[dropped_term] = False
        base_value, estimates = _estimate_addition_values(problem, base_subset)
        if dropped_term is not None and base_value < value:
            moves.append((base_value, dropped_term, None))
        moves += [
            (estimates[j], dropped_term, j) for j in np.flatnonzero(~selected & (estimates < value))
        ]
    for _, dropped_term, added_term in sorted(moves, key=lambda move: move[0]):
        neighbor = selected.copy()
        neighbor[[term for term in (dropped_term, added_term) if term is not None]] ^= True
        if problem.evaluate_subset(neighbor) < value:
            yield neighbor


def _estimate_addition_values(problem: Problem, kept: np.ndarray) -> tuple[float, np.ndarray]:
    """Estimate the criterion of `kept`, and of it plus each term, without constraints."""
    rss, sizes = estimate_additions(problem, problem.schema.term_of_column, kept)
    values = problem.objective.compute_loss(rss, np.log) + problem.objective.size_penalties[sizes]
    return float(values[-1]), values[:-1]


def estimate_additions(
    problem: Problem, group_of_column: np.ndarray, kept: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the RSS and size of the groups `kept` with each other group, and last of `kept` alone.

    The RSS allows for cancellation, so it is never too high.
    """
    design = get_least_squares_design(problem)
    basis = design.find_independent_columns(np.flatnonzero(kept[group_of_column]))
    Q = np.linalg.qr(design.R[:, basis])[0]
    R, r = design.R - Q @ (Q.T @ design.R), design.r - Q @ (Q.T @ design.r)
    gains = np.bincount(group_of_column, _compute_rss_reductions(R, r), len(kept) + 1)
    is_independent = (np.linalg.norm(R, axis=0) > design.rank_tolerances) & ~kept[group_of_column]
    steps = np.bincount(group_of_column[is_independent], minlength=len(kept) + 1)
    for group in np.flatnonzero((np.bincount(group_of_column, minlength=len(kept)) > 1) & ~kept):
        U, singular_values, _ = np.linalg.svd(R[:, group_of_column == group], full_matrices=False)
        gains[group] = np.sum((r @ U[:, singular_values > _SPAN_TOLERANCE]) ** 2)
        steps[group] = np.count_nonzero(singular_values > _SPAN_TOLERANCE)
    scaled_rss = design.r0 + np.maximum(float(r @ r) * (1 - 1e-12) - gains, 0.0)
    sizes = len(basis) + steps
    if design.ridge:
        # The ridge rows make all columns independent, but a term's size is still its own rank.
        terms, first_columns = np.unique(problem.schema.term_of_column, return_index=True)
        costs = np.bincount(group_of_column[first_columns], problem.costs[terms], len(kept) + 1)
        sizes = (costs[:-1] @ kept + costs * np.append(~kept, False)).astype(np.int64)
    return np.maximum(scaled_rss * design.y_scale**2, np.finfo(float).tiny), sizes
