"""Seeded random problems with constraints and dependent columns, solved by enumeration."""

import functools
from dataclasses import replace

import numpy as np

from pyomo_subset.data.dataset import load_dataset
from pyomo_subset.problem.constraints import (
    Group,
    Implication,
    LinearConstraint,
    SelectionConstraints,
)
from pyomo_subset.problem.problem import build_problem
from tests import truth


def compute_nonmonotone_penalty(size):
    return 2.0 * size + 3.0 * (size % 3 == 1)


def enumerate_fits(X, y):
    """Return the RSS and rank of each subset of `X`'s columns, by bit mask, using Gram-Schmidt."""
    ranks = np.zeros(1, dtype=int)
    # The axes are the column, the coordinate and the subset, so inner loops are long.
    residuals = np.linalg.qr(np.column_stack([X, y]), mode="r").T[:, :, None]
    for _ in range(X.shape[1]):
        column, excluded = residuals[0], residuals[1:]
        squared_norms = np.einsum("is,is->s", column, column)
        is_independent = squared_norms > 1e-18
        slopes = np.einsum("cis,is->cs", excluded, column)
        slopes /= np.where(is_independent, squared_norms, np.inf)
        residuals = np.empty((*excluded.shape[:2], 2 * len(ranks)))
        residuals[..., : len(ranks)], included = excluded, residuals[..., len(ranks) :]
        np.subtract(excluded, np.multiply(slopes[:, None], column, out=included), out=included)
        ranks = np.concatenate([ranks, ranks + is_independent])
    return np.einsum("is,is->s", residuals[0], residuals[0]), ranks


@functools.cache
def create_subset_masks(term_count):
    """Return every subset as a row of booleans; row i holds the bits of i."""
    return (np.arange(1 << term_count)[:, None] >> np.arange(term_count) & 1).astype(bool)


def compute_subset_sums(term_values):
    """Return the sum of `term_values` over each row of `create_subset_masks`."""
    sums = np.zeros(1, dtype=np.asarray(term_values).dtype)
    for value in term_values:
        sums = np.concatenate([sums, sums + value])
    return sums


def generate_data(rng):
    # The optimal-diagonal bound needs 14 free columns, so a third of the cases have more.
    p = int(rng.choice([6, 7, 8, 9, 10, 11, 15, 16, 16]))
    n = p + int(rng.choice([7, 30, 150]))
    X, y = truth.generate_problem(int(rng.integers(1 << 30)), rng.choice(truth.KINDS), n, p)
    y = y + y.std() * rng.choice([0, 1, 3]) * rng.standard_normal(n)
    i, j, k = rng.permutation(p)[:3]
    variant = rng.integers(8)
    if variant == 0:
        X[:, i] = X[:, j] / X[:, j].std() + X[:, k] / X[:, k].std()
    elif variant == 1:
        direction = rng.standard_normal(n)
        X[:, i] = X[:, j] + 10.0 ** rng.integers(-5, -1) * X[:, j].std() * direction
        y = y + y.std() * direction * rng.integers(2)
    elif variant == 2:
        X[:, i] = 3.0
    elif variant == 3:
        y = y / y.std() + 10.0 ** rng.integers(2, 6) * X[:, i] / X[:, i].std()
    elif variant == 4:
        # Overlapping circuits, whose members belong to several terms.
        for column in rng.permutation(p)[: rng.integers(2, 6)]:
            sources = rng.permutation(p)[: rng.integers(1, 4)]
            X[:, column] = (
                X[:, sources] / X[:, sources].std(axis=0) @ rng.choice([-2, 1, 3], len(sources))
            )
    # With near dependence or near-exact fits, rounding error decides the order of equal values.
    return X, y, variant not in (1, 3)


def generate_constraints(rng, term_count):
    groups, implications, linear_constraints = [], [], []
    order = rng.permutation(term_count).tolist()

    def sample_terms():
        return tuple(rng.permutation(term_count)[: rng.choice([2, 2, 3])].tolist())

    for _ in range(rng.choice([0, 0, 0, 0, 1, 1, 2])):
        groups.append(Group(sample_terms()))
    for _ in range(rng.choice([0, 0, 0, 1, 3])):
        child, *parents = sample_terms()
        implications.append(Implication(child, tuple(parents)))
    if rng.random() < 0.25:
        coefs = tuple(rng.integers(-2, 6, term_count).astype(float).tolist())
        lower = rng.choice([-np.inf, 3.0])
        linear_constraints.append(
            LinearConstraint(tuple(range(term_count)), coefs, lower, float(rng.integers(3, 10)))
        )
    size, mode = int(rng.integers(2, term_count + 1)), rng.integers(5)
    return SelectionConstraints(
        fixed_in=frozenset(order[: rng.choice([0, 0, 0, 1, 2])]),
        fixed_out=frozenset(order[2 : 2 + rng.choice([0, 0, 0, 1])]),
        groups=tuple(groups),
        implications=tuple(implications),
        linear_constraints=tuple(linear_constraints),
        min_size=size if mode == 0 else 0,
        max_size=size if mode < 2 else None,
    )


def compute_feasibility_mask(constraints, subsets, sizes):
    is_feasible = (constraints.min_size <= sizes) & (sizes <= (constraints.max_size or np.inf))
    is_feasible &= subsets[:, list(constraints.fixed_in)].all(axis=1)
    is_feasible &= ~subsets[:, list(constraints.fixed_out)].any(axis=1)
    for group in constraints.groups:
        members = subsets[:, list(group.terms)]
        is_feasible &= members.all(axis=1) | ~members.any(axis=1)
    for child, parents, _ in constraints.implications:
        is_feasible &= ~subsets[:, child] | subsets[:, list(parents)].any(axis=1)
    for row in constraints.linear_constraints:
        activity = subsets[:, list(row.terms)] @ row.coefs
        is_feasible &= (row.lower <= activity) & (activity <= row.upper)
    return is_feasible


class EnumeratedCase:
    """A problem, and its feasible `subsets` with their `values` and `sizes`, best first.

    `bit_masks` holds each of `subsets` as an integer.
    """

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        X, y, self.has_exact_ties = generate_data(rng)
        starts_term = rng.random(X.shape[1]) < rng.choice([1.0, 1.0, 0.6])
        starts_term[[0, 2, 4]] = True
        self.term_of_column, term_count = np.cumsum(starts_term) - 1, starts_term.sum()
        self.constraints = generate_constraints(rng, term_count)
        criteria = [*truth.CRITERIA, compute_nonmonotone_penalty]
        self.criterion = criteria[rng.integers(len(criteria))]
        options = {"intercept": bool(rng.random() < 0.85)}
        if rng.random() < 0.2:
            options["weights"] = rng.uniform(0.2, 3, len(y))
        dataset = load_dataset(X, y, **options)
        terms = {"terms": tuple(range(term_count)), "term_of_column": self.term_of_column}
        self.dataset = replace(dataset, schema=replace(dataset.schema, **terms))
        self.X, self.y = truth.standardize_data(X, y, **options)
        self.costs = np.array(
            [self.compute_rank(singleton) for singleton in np.eye(term_count, dtype=bool)]
        )
        self._enumerate_subsets()

    def create_problem(self):
        return build_problem(self.dataset, self.constraints, self.criterion)

    def compute_rank(self, subset):
        columns = self.X[:, subset[self.term_of_column]]
        return np.linalg.matrix_rank(columns, tol=1e-9) if columns.size else 0

    def _enumerate_subsets(self):
        n, term_count = len(self.y), len(self.costs)
        subsets = create_subset_masks(term_count)
        column_bits = 2.0 ** np.arange(len(self.term_of_column))
        masks = compute_subset_sums(np.bincount(self.term_of_column, column_bits).astype(int))
        rss, sizes = (by_mask[masks] for by_mask in enumerate_fits(self.X, self.y))
        rows = np.flatnonzero(compute_feasibility_mask(self.constraints, subsets, sizes))
        sizes, rss = sizes[rows], rss[rows]
        p = self.costs.sum() - self.costs[list(self.constraints.fixed_out)].sum()
        intercept = self.dataset.intercept
        penalties = np.array(
            [truth.compute_penalty(self.criterion, k, n, p, intercept) for k in range(p + 1)]
        )
        values = n * np.log(rss / n) + penalties[sizes]
        term_keys = 2.0 ** -np.arange(1, term_count + 1) * (self.costs > 0)
        # Integer parts order by size, then by cost; the fraction prefers the first terms.
        tie_keys = (self.costs.sum() + 1) * sizes + compute_subset_sums(self.costs - term_keys)[
            rows
        ]
        order = np.lexsort((tie_keys, np.round(values / 1e-6)))
        self.bit_masks, self.sizes, self.values = rows[order], sizes[order], values[order]
        self.subsets = subsets.take(self.bit_masks, axis=0)
