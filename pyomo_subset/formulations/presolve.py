"""Presolve reductions from an incumbent and from dependencies. Callers check their validity."""

from dataclasses import dataclass

import numpy as np

from pyomo_subset.formulations.scaled_problem import ScaledProblem

# Above this variance inflation, drop costs are too inaccurate for variable fixing.
_MAX_RELIABLE_INFLATION = 1e7


@dataclass(frozen=True, eq=False)
class PresolveResult:
    """The reductions that hold for every solution at least as good as the cutoff.

    Attributes:
        max_rss: For each size, their largest RSS in the user's units; `-inf` if none has it.
        fixed_in: The terms that all of them select.
    """

    max_rss: np.ndarray
    fixed_in: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        """The sizes that remain feasible."""
        return np.flatnonzero(self.max_rss > -np.inf)


def compute_drop_costs(scaled: ScaledProblem) -> np.ndarray:
    """Return for each term a lower bound on `|r - R a|**2` over the subsets that exclude it."""
    costs = np.zeros(len(scaled.problem.costs))
    if scaled.inflation.max(initial=0.0) > _MAX_RELIABLE_INFLATION:
        return costs
    is_independent = scaled.terms >= 0
    is_independent[[column for circuit in scaled.circuits for column in circuit]] = False
    for term in np.unique(scaled.terms[is_independent]):
        Q = np.linalg.qr(scaled.inverse[is_independent & (scaled.terms == term)].T)[0]
        costs[term] = np.sum((scaled.r @ Q) ** 2) * (1 - 1e-7)
    return costs


def fix_terms_by_drop_cost(scaled: ScaledProblem, presolved: PresolveResult) -> PresolveResult:
    """Fix in the terms whose drop cost exceeds the cutoff, and exclude sizes, to a fixed point.

    Keeping only t of the undecided terms costs at least their (t+1)-th largest drop cost.
    Constraints on the coefficients only raise the RSS, so this holds under any of them.
    """
    rss_without = scaled.variance * (scaled.r0 + compute_drop_costs(scaled))
    max_rss, fixed_in = presolved.max_rss.copy(), presolved.fixed_in.copy()
    while True:
        remaining_size = np.arange(len(max_rss)) - scaled.problem.compute_size(fixed_in)
        sorted_rss = np.append(np.sort(rss_without[~fixed_in])[::-1], scaled.variance * scaled.r0)
        min_rss = sorted_rss[np.clip(remaining_size, 0, len(sorted_rss) - 1)]
        max_rss[(remaining_size < 0) | (min_rss > max_rss)] = -np.inf
        newly_fixed = ~fixed_in & (rss_without > max_rss.max())
        if not newly_fixed.any():
            return PresolveResult(max_rss, fixed_in)
        fixed_in |= newly_fixed


def find_dependency_cuts(
    scaled: ScaledProblem, droppable: np.ndarray, order: np.ndarray | None
) -> list[tuple[list[int], int]]:
    """Return sets of terms, each with the maximum number that an optimal subset must contain.

    Some optimal subset contains no complete circuit that has a droppable single-column term. If all
    members are interchangeable, `order` defines a unique basis per span, which contains no broken
    circuit either: a circuit without its first member.
    """
    is_single_column = (
        np.bincount(scaled.problem.schema.term_of_column, minlength=len(droppable)) == 1
    )
    cuts = []
    for circuit in scaled.circuits:
        terms = np.unique(scaled.terms[list(circuit)]).tolist()
        is_removable = (is_single_column & droppable)[terms]
        if order is not None and len(terms) > 1 and is_removable.all():
            terms.remove(min(terms, key=order.__getitem__))
        if is_removable.any():
            cuts.append((terms, len(terms) - 1))
    return cuts


def compute_gradient_bound(scaled: ScaledProblem, presolved: PresolveResult) -> float:
    """Return a bound on `|R_j'e|` at the optimum, where no added term improves the criterion.

    Adding column j reduces the RSS by at least `(R_j'e)**2`. The bound is infinite if some addition
    is infeasible.
    """
    problem = scaled.problem
    sizes = presolved.sizes
    full_size = min(problem.design.rank, problem.costs.sum())
    reachable_sizes = np.minimum(
        sizes[:, None] + np.arange(problem.costs.max(initial=0) + 1), full_size
    )
    penalty_increases = (
        problem.objective.size_penalties[reachable_sizes]
        - problem.objective.size_penalties[sizes, None]
    ).max(axis=1, initial=0.0)
    if not np.isfinite(penalty_increases).all():
        return np.inf
    if scaled.objective.variance:
        max_rss_reductions = penalty_increases * scaled.objective.variance
    else:
        fractions = -np.expm1(-penalty_increases / problem.design.n)
        max_rss_reductions = presolved.max_rss[sizes] / scaled.variance * fractions
    return float(np.sqrt(max_rss_reductions.max())) * (1 + 1e-6) + 1e-6
