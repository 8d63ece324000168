"""Regressions inside a mixed-integer linear model, as arrays in scaled units."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pyomo_subset.problem.constraints import CONSTRAINT_TOLERANCE
from pyomo_subset.problem.objective import SelectionObjective
from pyomo_subset.problem.problem import Problem

# In the variables' units, and a tenth of what the final verification allows.
_CONTINUOUS_TOLERANCE = 1e-7
_ROUNDING = 1e-14
_MAX_STEP_MULTIPLE = 1e6


@dataclass(frozen=True, eq=False)
class EmbeddedRegression:
    """One regression, and the indices of its variables.

    With slopes b in standard errors and the offset c from their best intercept, the scaled RSS
    is `RSS / variance = (r0 + |r - R b / scale|**2) * scale**2 + c**2`.

    Attributes:
        variance: The unit of the RSS. The criterion variable omits `criterion_offset`.
        binaries: By term. Terms that are selected together share a binary.
        coefficients: By encoded column, and then the intercept's offset.
        size_row: The row `costs @ binaries - size`, which equals the selected terms' nullity.
        own_row_count: How many rows state the size and the constraints of `problem`.
        is_least_squares: Whether least squares is best for every subset.
        is_linked: Whether any row has a coefficient.
        uses_criterion: Whether any row has the criterion.
    """

    problem: Problem
    variance: float
    binaries: np.ndarray
    coefficients: np.ndarray
    size: int
    rss: int
    criterion: int
    size_row: int
    own_row_count: int
    is_least_squares: bool
    is_linked: bool
    uses_criterion: bool

    @cached_property
    def scale(self) -> float:
        """The norm of the centred response, in standard deviations of the noise."""
        return self.problem.design.y_scale / math.sqrt(self.variance)

    @cached_property
    def column_binaries(self) -> np.ndarray:
        """The index of each encoded column's binary."""
        return self.binaries[self.problem.schema.term_of_column]

    @cached_property
    def objective(self) -> SelectionObjective:
        """The criterion variable as a function of the scaled RSS and the size."""
        return self.problem.objective.rescale(self.variance)

    @property
    def criterion_offset(self) -> float:
        """The problem's criterion minus the criterion variable."""
        return self.problem.objective.compute_rescaling_offset(self.variance)

    def compute_criterion(self, rss: float, size: int) -> float:
        """Return the criterion variable at the scaled `rss`."""
        return self.objective.compute_loss(rss) + self.objective.size_penalties[size]

    def reindex(self, variables: np.ndarray, rows: np.ndarray) -> "EmbeddedRegression":
        """Return this regression with variable i moved to `variables[i]`, and rows likewise."""
        return replace(
            self,
            binaries=variables[self.binaries],
            coefficients=variables[self.coefficients],
            size=int(variables[self.size]),
            rss=int(variables[self.rss]),
            criterion=int(variables[self.criterion]),
            size_row=int(rows[self.size_row]),
        )


@dataclass(frozen=True, eq=False)
class EmbeddedModel:
    """Minimise `cost @ x` over `row_lower <= matrix @ x <= row_upper` and `lower <= x <= upper`.

    Each regression ties its size, RSS and criterion to its binaries and coefficients.
    """

    regressions: tuple[EmbeddedRegression, ...]
    matrix: sparse.csr_array
    row_lower: np.ndarray
    row_upper: np.ndarray
    cost: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    is_integer: np.ndarray

    @cached_property
    def dense_matrix(self) -> np.ndarray:
        """`matrix`, with `cost` as an additional last row."""
        return np.vstack([self.matrix.toarray(), self.cost])

    @cached_property
    def binaries(self) -> np.ndarray:
        """The indices of the regressions' binaries."""
        return np.unique(np.concatenate([[], *(r.binaries for r in self.regressions)])).astype(int)

    @cached_property
    def support_groups(self) -> list[list[int]]:
        """The positions in `regressions` of each set of them that shared binaries connect."""
        edges = [(r.rss, binary) for r in self.regressions for binary in r.binaries.tolist()]
        labels = _label_components(np.array(edges, int).reshape(-1, 2), len(self.cost), "weak")
        groups: dict[int, list[int]] = {}
        for position, regression in enumerate(self.regressions):
            groups.setdefault(labels[regression.rss], []).append(position)
        return list(groups.values())

    @cached_property
    def is_coefficient(self) -> np.ndarray:
        """A mask of the regressions' coefficients."""
        mask = np.zeros(len(self.cost), dtype=bool)
        for regression in self.regressions:
            mask[regression.coefficients] = True
        return mask

    @cached_property
    def is_measure_indicator(self) -> np.ndarray:
        """A mask of the parent's binaries that act as a big-M switch on an RSS or a criterion.

        In such a row, one binary's coefficient exceeds those of the parent's others together.
        """
        is_binary = self.is_integer & (self.upper - self.lower == 1)
        is_binary[[*self.binaries, *(r.size for r in self.regressions)]] = False
        measures = [index for r in self.regressions for index in (r.rss, r.criterion)]
        rows = self.dense_matrix[:-1]
        magnitudes = np.abs(rows[rows[:, measures].any(axis=1)]) * is_binary
        return (2 * magnitudes > magnitudes.sum(axis=1, keepdims=True)).any(axis=0)

    @cached_property
    def row_tolerances(self) -> np.ndarray:
        """The violation that each row allows; no large coefficient of an integer widens it."""
        magnitudes = np.abs(self.dense_matrix[:-1])
        steps = np.where(self.is_integer & (magnitudes > 0), magnitudes, np.inf).min(axis=1)
        continuous = (magnitudes * ~self.is_integer).max(axis=1)
        integer = np.where(steps < np.inf, steps, 0.0)
        return _CONTINUOUS_TOLERANCE * continuous + CONSTRAINT_TOLERANCE / 2 * integer

    @cached_property
    def objective_step(self) -> float:
        """A step of which every difference of two objective values is a multiple; 0 if unknown."""
        costs = np.abs(self.cost[self.cost != 0])
        if len(costs) and self.is_integer[self.cost != 0].all():
            for denominator in range(1, 101):
                multiples = costs * (denominator / costs.min())
                is_whole = np.allclose(multiples, multiples.round(), rtol=1e-13, atol=0)
                if is_whole and multiples.max() < _MAX_STEP_MULTIPLE:
                    return float(costs.min() / denominator)
        return 0.0

    def is_feasible(self, point: np.ndarray) -> bool:
        """Return whether `point` satisfies every row but the regressions' `size_row`."""
        matrix = self.dense_matrix[:-1]
        activity = matrix @ point
        violations = np.maximum(self.row_lower - activity, activity - self.row_upper)
        violations[[regression.size_row for regression in self.regressions]] = 0.0
        tolerances = self.row_tolerances + _ROUNDING * (np.abs(matrix) @ np.abs(point))
        return bool((violations <= tolerances).all())

    def merge_equal_binaries(self) -> tuple["EmbeddedModel", np.ndarray]:
        """Return the model with one binary for each cycle of implications, and the new indices."""
        is_binary = self.is_integer & (self.lower >= 0) & (self.upper <= 1)
        is_binary[[regression.size for regression in self.regressions]] = False
        rows = np.flatnonzero(np.diff(self.matrix.indptr) == 2)
        entries = self.matrix.indptr[rows, None] + [0, 1]
        pairs, coefs = self.matrix.indices[entries], self.matrix.data[entries]
        edges = []
        for first, second in ((0, 1), (1, 0)):
            # The row forbids selecting the first binary alone.
            activity, margin = coefs[:, first], 1e-6 * np.abs(coefs).min(axis=1, initial=np.inf)
            is_forbidden = activity > self.row_upper[rows] + margin
            is_forbidden |= activity < self.row_lower[rows] - margin
            edges.append(pairs[is_forbidden & is_binary[pairs].all(axis=1)][:, [first, second]])
        labels = _label_components(np.vstack(edges), len(self.cost), "strong")
        count = labels.max() + 1
        merging = sparse.csr_array((np.ones(len(labels)), (np.arange(len(labels)), labels)))
        lower, upper = np.full(count, -np.inf), np.full(count, np.inf)
        np.maximum.at(lower, labels, self.lower)
        np.minimum.at(upper, labels, self.upper)
        matrix, row_indices = self.matrix @ merging, np.arange(len(self.row_lower))
        matrix.eliminate_zeros()
        merged = replace(
            self,
            regressions=tuple(r.reindex(labels, row_indices) for r in self.regressions),
            matrix=matrix,
            cost=self.cost @ merging,
            lower=lower,
            upper=upper,
            is_integer=self.is_integer @ merging > 0,
        )
        return merged, labels

    def split_components(self) -> Iterator[tuple["EmbeddedModel", np.ndarray]]:
        """Yield the parts that no row links, each with the indices of its variables.

        The first part also takes the variables that are linked to no regression.
        """
        count, entries = len(self.cost), self.matrix.tocoo()
        edges = [np.column_stack([entries.row + count, entries.col])]
        for item in self.regressions:
            members = [*item.binaries, *item.coefficients, item.size, item.criterion]
            edges.append(np.column_stack([members, np.full(len(members), item.rss)]))
        labels = _label_components(np.vstack(edges), count + len(self.row_lower), "weak")
        parts = list(dict.fromkeys(labels[regression.rss] for regression in self.regressions))
        is_satisfied = (self.row_lower <= 0) & (self.row_upper >= 0)
        is_void = np.append(
            np.zeros(count, bool), is_satisfied & ~np.diff(self.matrix.indptr).astype(bool)
        )
        labels[~np.isin(labels, parts)] = parts[0]
        for part in parts:
            is_member = (labels == part) & ~is_void
            variables, rows = np.flatnonzero(is_member[:count]), np.flatnonzero(is_member[count:])
            indices = np.cumsum(is_member[:count]) - 1, np.cumsum(is_member[count:]) - 1
            regressions = (r.reindex(*indices) for r in self.regressions if labels[r.rss] == part)
            yield (
                EmbeddedModel(
                    tuple(regressions),
                    self.matrix[rows][:, variables],
                    *(limits[rows] for limits in (self.row_lower, self.row_upper)),
                    *(a[variables] for a in (self.cost, self.lower, self.upper, self.is_integer)),
                ),
                variables,
            )


def _label_components(edges: np.ndarray, count: int, connection: str) -> np.ndarray:
    graph = sparse.csr_matrix((np.ones(len(edges)), tuple(edges.T)), shape=(count, count))
    return connected_components(graph, connection=connection)[1]
