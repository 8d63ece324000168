"""Stepwise selection: apply the best single addition or removal until none improves the value."""

from collections.abc import Callable, Iterator, Set
from typing import NamedTuple

import numpy as np

from pyomo_subset.errors import InfeasibleError
from pyomo_subset.problem.constraints import make_mask
from pyomo_subset.problem.glm.design import GLMDesign
from pyomo_subset.problem.glm.duality import NeighborBounds
from pyomo_subset.problem.problem import Problem
from pyomo_subset.problem.wide.design import WideDesign
from pyomo_subset.runtime.blas import limit_blas_threads

# A step must improve the criterion by more than this; ties go to the lowest term index.
_TIE_TOLERANCE = 1e-7
# On a WideDesign, this many of the best single columns are refitted in each step.
_REFITTED_COLUMN_COUNT = 8


class _StepwiseCandidate(NamedTuple):
    selected: np.ndarray
    size: int
    rss: float


@limit_blas_threads()
def run_stepwise_selection(problem: Problem, start: str) -> np.ndarray:
    """Return the local optimum reached from `start`, which is `"empty"` or `"full"`.

    A step also adds or removes the terms that groups and implications link to its term.
    """
    constraints = problem.constraints
    closures = {
        term: constraints.compute_closure([term])
        for term in {term for constraint in constraints.linear_form for term in constraint.terms}
    }
    if start == "empty":
        closure = next(constraints.generate_closures(constraints.fixed_in), constraints.fixed_in)
        selected = make_mask(problem.term_count, closure)
    else:
        selected = ~make_mask(problem.term_count, _find_dependents(closures, constraints.fixed_out))
        selected &= (problem.costs > 0) | ~problem.constraints.find_droppable_terms(len(selected))
    rss = problem.fit_subset(selected).rss
    current = _StepwiseCandidate(selected, problem.compute_size(selected), rss)
    while True:
        neighbors, cost = (
            _evaluate_neighbors(problem, current, closures),
            problem.costs @ current.selected,
        )
        # As in R, terms that add no rank are removed first; that does not change the value.
        redundant = (
            neighbor
            for neighbor in neighbors
            if neighbor.size == current.size and problem.costs @ neighbor.selected < cost
        )
        if candidate := next(redundant, None):
            current = candidate
            continue
        scores = [_compute_score(problem, candidate) for candidate in neighbors]
        score = _compute_score(problem, current)
        best_score = min(scores, default=score)
        if _is_tie(best_score, score) or best_score > score:
            break
        current = next(
            candidate
            for candidate, other_score in zip(neighbors, scores, strict=True)
            if _is_tie(best_score, other_score)
        )
    selected = current.selected
    if not problem.is_feasible_subset(selected):
        raise InfeasibleError(
            f"Stepwise selection from start={start!r} reaches no subset that satisfies the "
            "constraints and size limits. "
            "Use the other value of start, or best_subset."
        )
    return selected


def _find_dependents(closures: dict[int, list[int]], terms: Set[int]) -> list[int]:
    """Return `terms`, and the terms whose closure contains one of them."""
    return [*terms, *(term for term, closure in closures.items() if not terms.isdisjoint(closure))]


def _compute_score(problem: Problem, candidate: _StepwiseCandidate) -> tuple[float, float, float]:
    """Return a sort key: distance from the feasible sizes, then criterion (size for exact fits)."""
    _, size, rss = candidate
    if problem.objective.size_penalties[size] == np.inf:
        # Move towards the feasible sizes, by the step with the lowest RSS.
        return (
            1.0,
            float(np.abs(problem.objective.sizes - size).min()),
            float(np.log(max(rss, 1e-300))),
        )
    value = problem.objective.compute_value(rss, size)
    return (0.0, -1.0, size) if value == -np.inf else (0.0, 0.0, value)


def _is_tie(best_score: tuple[float, ...], other_score: tuple[float, ...]) -> bool:
    return (
        best_score[:2] == other_score[:2] and abs(other_score[2] - best_score[2]) <= _TIE_TOLERANCE
    )


def _evaluate_neighbors(
    problem: Problem, current: _StepwiseCandidate, closures: dict[int, list[int]]
) -> list[_StepwiseCandidate]:
    """Return the neighbours. With a family, the RSS of one that cannot be next is a lower bound."""
    design, selected = problem.design, current.selected
    if not isinstance(design, GLMDesign):
        refit = design.refit_coefficients
        return list(_generate_neighbors(problem, selected, closures, lambda c: refit(c).rss))
    columns = problem.get_columns(selected)
    fit = design.refit_coefficients(columns)
    bounds = NeighborBounds(design, columns, fit)
    neighbors = list(_generate_neighbors(problem, selected, closures, bounds.compute_bound))
    scores = [_compute_score(problem, neighbor) for neighbor in neighbors]
    best_score = _compute_score(problem, current)
    for index in sorted(range(len(scores)), key=scores.__getitem__):
        neighbor, score = neighbors[index], scores[index]
        if score < best_score or _is_tie(best_score, score) or neighbor.size == current.size:
            rss = design.refit_coefficients(problem.get_columns(neighbor.selected), fit).rss
            neighbors[index] = neighbor._replace(rss=rss)
            best_score = min(best_score, _compute_score(problem, neighbors[index]))
    return neighbors


def _generate_neighbors(
    problem: Problem,
    selected: np.ndarray,
    closures: dict[int, list[int]],
    compute_rss: Callable[[np.ndarray], float],
) -> Iterator[_StepwiseCandidate]:
    """Yield each subset one step from `selected` that satisfies `problem.constraints`."""
    columns = problem.get_columns(selected)
    term_of_column = problem.schema.term_of_column
    column_counts = np.bincount(term_of_column, minlength=len(selected))
    first_column = (column_counts.cumsum() - column_counts).tolist()
    is_tried, flips = np.ones(len(selected), dtype=bool), None
    if isinstance(problem.design, WideDesign):
        is_tried = selected | (column_counts > 1) | make_mask(len(selected), closures)
        gains = problem.design.estimate_gains(columns, len(columns))
        gains[
            (is_tried | make_mask(len(selected), problem.constraints.fixed_out))[term_of_column]
        ] = 0
        is_tried[term_of_column[np.argsort(-gains, kind="stable")[:_REFITTED_COLUMN_COUNT]]] = True
    elif not isinstance(problem.design, GLMDesign):
        flips = _evaluate_flips(problem, columns)
    selected_terms = set(selected.nonzero()[0].tolist())
    steps = (
        (term, changed_terms)
        for term in is_tried.nonzero()[0].tolist()
        for changed_terms in (
            [_find_dependents(closures, {term})]
            if term in selected_terms
            else problem.constraints.generate_closures([term], selected_terms)
        )
    )
    for term, changed_terms in steps:
        neighbor_mask = selected.copy()
        for changed_term in changed_terms:
            neighbor_mask[changed_term] = term not in selected_terms
        if not problem.constraints.is_feasible_subset(neighbor_mask):
            continue
        if flips and column_counts[term] == 1 and np.count_nonzero(neighbor_mask != selected) == 1:
            rss, size = flips[first_column[term]]
            # The ridge rows raise a factor's rank above its cost.
            size = problem.compute_size(neighbor_mask) if problem.design.ridge else size
            yield _StepwiseCandidate(neighbor_mask, size, rss)
        else:
            yield _StepwiseCandidate(
                neighbor_mask,
                problem.compute_size(neighbor_mask),
                compute_rss(problem.get_columns(neighbor_mask)),
            )


def _evaluate_flips(problem: Problem, columns: np.ndarray) -> list[tuple[float, int]]:
    """Return the RSS and the size after adding each other column, or removing one of `columns`."""
    design = problem.design
    span = design.compute_column_span(columns)
    coordinates = span.Q.T @ design.r
    residual, residual_columns = (
        design.r - span.Q @ coordinates,
        design.R - span.Q @ (span.Q.T @ design.R),
    )
    norms = np.linalg.norm(residual_columns, axis=0)
    directions = residual_columns / np.where(norms > design.rank_tolerances, norms, np.inf)
    rss = design.r0 + np.sum(
        (residual[:, None] - directions * (residual @ directions)) ** 2, axis=0
    )
    sizes = len(span.basis) + (norms > design.rank_tolerances)
    rss[columns], sizes[columns] = design.r0 + residual @ residual, len(span.basis)
    if len(span.basis):
        inverse = np.linalg.inv(span.R[:, span.basis])
        drop_costs = (inverse @ coordinates) ** 2 / np.sum(inverse**2, axis=1)
        members = (member for circuit in span.circuits for member in circuit)
        replaceable = make_mask(len(columns), members)[span.basis]
        rss[columns[span.basis]] += np.where(replaceable, 0.0, drop_costs)
        sizes[columns[span.basis]] -= ~replaceable
    return list(zip((rss * design.y_scale**2).tolist(), sizes.tolist(), strict=True))
