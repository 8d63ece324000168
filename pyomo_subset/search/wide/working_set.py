"""The terms on which relaxations are solved, and the pricing of all the others."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pyomo_subset.problem.wide.design import WideDesign
from pyomo_subset.problem.wide.matrix import ColumnBlock
from pyomo_subset.search.common.trail import FIXED_IN, FIXED_OUT, FREE
from pyomo_subset.search.wide.relaxation import NodeParameters, TermArrays, solve_relaxation

# Two square matrices of this order are 64 MB. Only terms that a node fixes in go beyond it.
MAX_WORKING_COLUMNS = 2048
_MIN_ADDED_TERMS = 128
# Coordinate descent converges for steps of up to twice the exact one.
_OVER_RELAXATION = 1.3


class Relaxation(NamedTuple):
    """A node's relaxation: `intercept - threshold**2 / diagonal * free cost` bounds its loss.

    Attributes:
        term_count: The bound covers only this many terms of the working set, until it is priced.
        terms: The free terms with nonzero slopes, and `magnitudes` their scaled norms.
        columns: The columns with nonzero `slopes`.
    """

    intercept: float
    threshold: float
    objective: float
    cost: float
    term_count: int
    terms: np.ndarray
    magnitudes: np.ndarray
    columns: np.ndarray
    slopes: np.ndarray


class WorkingSet:
    """A growing list of terms with their Gram matrix; with `full_gram`, it holds all terms."""

    def __init__(
        self,
        design: WideDesign,
        costs: np.ndarray,
        is_candidate: np.ndarray,
        full_gram: np.ndarray | None,
        shift: float,
    ) -> None:
        self._matrix, self._response = design.matrix, design.response
        self._costs, self._is_candidate, self._shift = costs, is_candidate, shift
        self.diagonal = design.ridge + shift
        self.is_complete = full_gram is not None
        # The index in the working set of each term and column; -1 outside it.
        self._term_indices = np.full(len(costs), -1, np.int32)
        self._column_indices = np.full(self._matrix.column_count, -1, np.int32)
        self._terms, self._columns = np.arange(0), np.arange(0)
        self._blocks: list[ColumnBlock] = []
        # By term of the working set, the number of relaxations in which it was nonzero.
        self._usage = np.zeros(0)
        self._gram = np.empty((0, 0)) if full_gram is None else full_gram
        self._active_gram = np.empty(self._gram.shape)
        self._append_terms(np.arange(len(costs) * self.is_complete))

    def add_terms(self, terms: np.ndarray) -> None:
        """Add those of the distinct indices `terms` that are not in the working set."""
        terms = np.sort(terms[self._term_indices[terms] < 0])
        if len(terms) == 0:
            return
        block = self._matrix.take_columns(self._matrix.get_term_columns(terms))
        old_count = len(self._columns)
        new_count = old_count + len(block.offsets)
        if new_count > len(self._gram):
            capacity = max(new_count + 64, min(3 * new_count, MAX_WORKING_COLUMNS + 8))
            gram, self._active_gram = np.empty((2, capacity, capacity))
            gram[:old_count, :old_count] = self._gram[:old_count, :old_count]
            self._gram = gram
        self._blocks.append(block)
        rows = np.hstack([block.compute_gram(other) for other in self._blocks])
        self._gram[old_count:new_count, :new_count] = rows
        self._gram[:new_count, old_count:new_count] = rows.T
        self._append_terms(terms)

    def add_best_terms(self, scores: np.ndarray, min_score: float) -> bool:
        """Add the best outside terms that score over `min_score`; return whether any do."""
        terms = np.flatnonzero((scores > min_score) & self._is_candidate & (self._term_indices < 0))
        count = max(_MIN_ADDED_TERMS, len(self._terms) // 2)
        if len(terms) > count:
            terms = terms[np.argpartition(-scores[terms], count)[:count]]
        terms = terms[np.argsort(-scores[terms])]
        column_counts = len(self._columns) + np.cumsum(self._matrix.term_widths[terms])
        terms = terms[column_counts <= MAX_WORKING_COLUMNS]
        self.add_terms(terms)
        return len(terms) > 0

    def evict_unused_terms(self) -> None:
        """If the set is almost full, retain the half that relaxations have used most often."""
        if self.is_complete or len(self._columns) < 0.95 * MAX_WORKING_COLUMNS:
            return
        indices = np.sort(np.argsort(-self._usage, kind="stable")[: len(self._terms) // 2])
        retained, usage = self._terms[indices], self._usage[indices]
        columns = self._matrix.get_term_columns(retained)
        rows = self._column_indices[columns]
        self._gram[: len(rows), : len(rows)] = self._gram[rows][:, rows]
        self._term_indices[self._terms] = self._column_indices[self._columns] = -1
        self._terms, self._blocks = self._terms[:0], [self._matrix.take_columns(columns)]
        self._append_terms(retained)
        self._usage = usage / 4

    def solve_node(
        self,
        fixed_in: np.ndarray,
        fixed_out: np.ndarray,
        start: Relaxation | None,
        parameters: NodeParameters,
    ) -> Relaxation:
        """Return the relaxation of the node with these fixed terms, from the slopes of `start`."""
        if (self._term_indices[fixed_in] < 0).any():
            self.add_terms(fixed_in)
        arrays = self._arrays
        # The index -1 of an outside term or column refers to a spare last entry.
        self._status[:-1], self._slopes[:] = self._root_status, 0.0
        self._status[self._term_indices[fixed_out]] = FIXED_OUT
        self._status[self._term_indices[fixed_in]] = FIXED_IN
        if start is not None:
            self._slopes[self._column_indices[start.columns]] = start.slopes
        scalars = solve_relaxation(arrays, self._active, self._correlations, parameters)
        terms, columns = (arrays.magnitudes > 0).nonzero()[0], (arrays.slopes != 0).nonzero()[0]
        self._usage[terms] += 1
        return Relaxation._make(
            (
                *scalars,
                len(self._terms),
                self._terms[terms],
                arrays.magnitudes[terms],
                self._columns[columns],
                arrays.slopes[columns],
            )
        )

    def compute_loss(self, terms: np.ndarray) -> float:
        """Return the scaled loss on `terms` from the Gram matrix; 0 if any is outside the set."""
        indices = self._column_indices[self._matrix.get_term_columns(terms)]
        if (indices < 0).any():
            return 0.0
        gram, correlations = self._gram[np.ix_(indices, indices)], self._correlations[indices]
        gram.flat[:: len(gram) + 1] += self.diagonal - self._shift + 1e-12
        tss = self._response @ self._response
        return float(tss - correlations @ np.linalg.solve(gram, correlations))

    def price_terms(
        self, relaxations: Sequence[Relaxation], is_cancelled: Callable[[], bool]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each bound's decrease from the terms that it omitted, after one pass over X.

        Also returns, by term, the largest ratio of `|g_t|^2` to `threshold^2 * cost_t`.
        """
        residuals, matrix = self._compute_residuals(relaxations), self._matrix
        limits = np.array([[max(item.threshold**2, 1e-100)] for item in relaxations])
        term_counts = np.array([[item.term_count] for item in relaxations])
        ratios = np.zeros(len(self._costs))

        def price_block(terms: slice, columns: slice) -> np.ndarray:
            if is_cancelled():
                return np.full(len(limits), np.inf)
            squares = matrix.multiply_block(residuals, columns)
            squares *= squares
            costs, squares = self._costs[terms], matrix.sum_by_term(squares, terms)
            squares /= limits
            ratios[terms] = squares.max(axis=0) / np.maximum(costs, 1)
            violated = np.flatnonzero((ratios[terms] > 1) & self._is_candidate[terms])
            excess = np.maximum(squares[:, violated] - costs[violated], 0.0) * limits
            indices = self._term_indices[terms][violated]
            return (excess * ((indices < 0) | (indices >= term_counts))).sum(axis=1)

        return np.sum(matrix.map_blocks(price_block), axis=0) / self.diagonal, ratios

    def _compute_residuals(self, relaxations: Sequence[Relaxation]) -> np.ndarray:
        slopes = np.zeros((len(relaxations), len(self._columns)))
        for row, item in zip(slopes, relaxations, strict=True):
            row[self._column_indices[item.columns]] = item.slopes
        residuals, start = np.tile(self._response, (len(slopes), 1)), 0
        for values, offsets in self._blocks:
            block_slopes = slopes[:, start : start + len(offsets)]
            residuals -= block_slopes @ values
            if offsets.any():
                residuals += np.outer(block_slopes @ offsets, self._matrix.constant_column)
            start += len(offsets)
        return residuals

    def _append_terms(self, terms: np.ndarray) -> None:
        """Index `terms`, whose rows of the Gram matrix are filled, and resize the work arrays."""
        matrix, old_count = self._matrix, len(self._terms)
        self._usage = np.append(self._usage[:old_count], np.zeros(len(terms)))
        self._terms = np.append(self._terms, terms)
        self._columns = matrix.get_term_columns(self._terms)
        term_count, column_count = len(self._terms), len(self._columns)
        self._term_indices[self._terms] = np.arange(term_count)
        self._column_indices[self._columns] = np.arange(column_count)
        self._correlations = matrix.correlations[self._columns]
        widths = matrix.term_widths[self._terms]
        starts, curvatures = np.append(0, np.cumsum(widths)), np.ones(term_count)
        for index in np.flatnonzero(widths > 1):
            columns = slice(starts[index], starts[index + 1])
            curvatures[index] = np.abs(self._gram[columns, columns]).sum(axis=1).max(initial=1.0)
        self._root_status = np.where(self._is_candidate[self._terms], FREE, FIXED_OUT)
        self._status, self._slopes = np.empty(term_count + 1, np.int8), np.empty(column_count + 1)
        self._arrays = TermArrays(
            gram=self._gram,
            starts=starts,
            costs=self._costs[self._terms].astype(float),
            curvatures=(curvatures - self._shift) / _OVER_RELAXATION,
            status=self._status[:-1],
            slopes=self._slopes[:-1],
            gradient=np.empty(column_count),
            steps=np.empty(column_count),
            magnitudes=np.empty(term_count),
            squares=np.empty(term_count),
        )
        self._active = TermArrays(self._active_gram, *map(np.copy, self._arrays[1:]))
