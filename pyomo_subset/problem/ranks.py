"""The size of a subset of terms: the rank of its columns beyond the intercept."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pyomo_subset.data.dataset import Dataset
from pyomo_subset.problem.constraints import SelectionConstraints, make_mask
from pyomo_subset.problem.dependencies import find_connected_components
from pyomo_subset.problem.design import Design, compress_design
from pyomo_subset.runtime.precision import OFFSET_NOISE

# Per connected component. Each cyclic set may need a variable and a few constraints.
MAX_CYCLIC_SETS = 255
_NULL_TOLERANCE = 1e-8


class RankCorrection(NamedTuple):
    """If all `terms` are selected, the size is `weight` below the sum of the terms' costs."""

    terms: tuple[int, ...]
    weight: int


@dataclass(frozen=True, eq=False)
class RankFunction:
    """The rank of every subset of terms.

    Attributes:
        costs: Each term's own rank.
        term_of_column: The index of the term of each of `design`'s columns.
        design: The Design of all rows, or None if the costs are additive. A term that has no
            column in it counts as independent of all others.
    """

    costs: np.ndarray
    term_of_column: np.ndarray
    design: Design | None

    @classmethod
    def from_design(
        cls, design: Design, term_of_column: np.ndarray, term_count: int
    ) -> "RankFunction":
        """Return the rank function of `count` terms with the columns of `design`."""
        costs = np.bincount(term_of_column, minlength=term_count)
        if design.circuits:
            multi_column_terms = np.flatnonzero(costs > 1)
            costs[term_of_column[~design.R.any(axis=0)]] = 0
            for term in multi_column_terms:
                costs[term] = design.compute_rank(np.flatnonzero(term_of_column == term))
        return cls(costs, term_of_column, design if costs.sum() > design.rank else None)

    @property
    def is_additive(self) -> bool:
        """Whether every subset's size is the sum of its terms' costs."""
        return self.design is None

    @cached_property
    def dependent_terms(self) -> np.ndarray:
        """A mask of the terms that have a column in some circuit."""
        mask = np.zeros(len(self.costs), dtype=bool)
        if self.design is not None:
            mask[self.term_of_column[self.design.find_dependent_columns()]] = True
        return mask

    def compute_size(self, selected: np.ndarray) -> int:
        """Return the rank of the columns of the terms in the mask `selected`."""
        if self.design is None:
            return int(self.costs.dot(selected))
        columns = (selected & self.dependent_terms)[self.term_of_column].nonzero()[0]
        independent_size = self.costs @ (selected & ~self.dependent_terms)
        return int(independent_size) + self.design.compute_rank(columns)

    def drop_redundant_terms(
        self,
        selected: np.ndarray,
        constraints: SelectionConstraints,
        locked: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return `selected` without the terms that add no rank, the last ones first.

        A term is retained if `constraints` require it, or if it is in the mask `locked`.
        """
        size, reduced = self.compute_size(selected), selected.copy()
        candidates = (self.costs == 0) | (self.dependent_terms & (self.costs @ selected > size))
        if locked is not None:
            candidates &= ~locked
        # Dropping a child can make its parent droppable, so iterate to a fixed point.
        selected_count = 0
        while selected_count != (selected_count := int(reduced.sum())):
            for term in np.flatnonzero(candidates & reduced)[::-1]:
                reduced[term] = False
                reduced[term] = not (
                    constraints.is_feasible_subset(reduced) and self.compute_size(reduced) == size
                )
        return reduced

    def find_indivisible_terms(self, constraints: SelectionConstraints) -> np.ndarray:
        """Return a mask of the terms that cannot be dropped whenever one column is redundant.

        Any other term in a circuit can be dropped at the same span. It is therefore exact to
        compute the rank of these terms only, and to add the other terms' costs.
        """
        term_count = len(self.costs)
        return ((self.costs > 1) | ~constraints.find_droppable_terms(term_count)) & ~make_mask(
            term_count, constraints.fixed_out
        )

    def find_corrections(self, terms: np.ndarray) -> tuple[RankCorrection, ...] | None:
        """Return the rank of the subsets of the mask `terms` as a polynomial in their binaries.

        A subset's nullity is that of the largest cyclic set (union of circuits) inside it. So
        `rank = costs @ z - sum(weight * prod(z[terms]))`, where the weights are the Moebius
        inversion of the nullity over the cyclic sets.

        Returns:
            The terms of that sum, or None if a component has over `MAX_CYCLIC_SETS` cyclic sets.
        """
        if self.design is None or self.compute_size(terms) == self.costs @ terms:
            return ()
        bases = [
            self.design.find_independent_columns(np.flatnonzero(self.term_of_column == term))
            for term in np.flatnonzero(terms & self.dependent_terms)
        ]
        columns = np.concatenate(bases)
        circuits = self.design.compute_column_span(columns).circuits
        weights: dict[tuple[int, ...], int] = {}
        for component in find_connected_components(circuits):
            component_circuits = [
                columns[list(circuit)] for circuit in circuits if circuit[0] in component
            ]
            nullities = self._find_cyclic_sets(self.design, component_circuits, columns[component])
            if nullities is None:
                return None
            moebius_weights: dict[frozenset[int], int] = {}
            for cyclic_set in sorted(nullities, key=len):
                subset_weight = sum(
                    weight for other, weight in moebius_weights.items() if other < cyclic_set
                )
                moebius_weights[cyclic_set] = nullities[cyclic_set] - subset_weight
                key = tuple(sorted(cyclic_set))
                weights[key] = weights.get(key, 0) + moebius_weights[cyclic_set]
        return tuple(RankCorrection(*item) for item in sorted(weights.items()) if item[1])

    def _find_cyclic_sets(
        self, design: Design, circuits: list[np.ndarray], columns: np.ndarray
    ) -> dict[frozenset[int], int] | None:
        """Return the nullity of each cyclic set of terms within one component's `columns`.

        Removing one term from a cyclic set leaves the null vectors that vanish on its columns.
        """
        column_terms = self.term_of_column[columns]
        if len(circuits) > MAX_CYCLIC_SETS.bit_length() * np.bincount(column_terms).max():
            return None
        null_basis = np.linalg.svd(design.R[:, columns])[2][len(columns) - len(circuits) :].T
        tolerance = max(_NULL_TOLERANCE, 10 * design.rank_tolerances[columns].max())
        pending = [(frozenset(column_terms.tolist()), null_basis)]
        nullities = {pending[0][0]: len(circuits)}
        while pending and len(nullities) <= MAX_CYCLIC_SETS:
            cyclic_set, basis = pending.pop()
            for term in cyclic_set if basis.shape[1] > 1 else ():
                _, singular_values, rotation = np.linalg.svd(basis[column_terms == term])
                remaining = basis @ rotation[np.count_nonzero(singular_values > tolerance) :].T
                cyclic_subset = frozenset(
                    column_terms[np.linalg.norm(remaining, axis=1) > tolerance].tolist()
                )
                if cyclic_subset and cyclic_subset not in nullities:
                    nullities[cyclic_subset] = remaining.shape[1]
                    pending.append((cyclic_subset, remaining))
        return nullities if len(nullities) <= MAX_CYCLIC_SETS else None


def compute_term_costs(dataset: Dataset) -> np.ndarray:
    """Return each term's own rank, without a factorisation of all columns."""
    X, term_of_column = dataset.X, dataset.schema.term_of_column
    costs = np.bincount(term_of_column, minlength=len(dataset.schema.terms))
    if len(X) == 0:
        return costs
    # A column that varies within its first rows has rank 1.
    baseline = X[0] * dataset.intercept
    may_be_constant = np.abs(X[:64] - baseline).max(axis=0) <= 64 * OFFSET_NOISE * np.abs(baseline)
    if len(costs) == len(may_be_constant) and not may_be_constant.any():
        return costs
    for term in {*(costs > 1).nonzero()[0], *term_of_column[may_be_constant]}:
        columns = X[:, term_of_column == term]
        costs[term] = compress_design(columns, np.zeros(len(X)), None, dataset.intercept).rank
    return costs
