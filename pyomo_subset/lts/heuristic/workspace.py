"""The arrays that the concentration kernels read and write.

The kernels read one matrix `Z`: the constant column if there is an intercept, the encoded
columns, and the response last. A model is a boolean per column of `Z`, called its mask.
"""

from typing import NamedTuple

import numpy as np

from pyomo_subset.problem.trimmed import TrimmedProblem
from pyomo_subset.runtime.simd import allocate_padded

# Rows per pass of a Gram update.
_BLOCK_ROWS = 32
_EXTRA_SLOTS = 128


class TermClosures(NamedTuple):
    """The closure of each candidate term: the term and all terms that its constraints imply.

    Attributes:
        offsets: Closure c has `columns[offsets[c]:offsets[c + 1]]`, its own term's columns first.
        column_costs: A term's cost on its first column, and 0 on the others.
        corrections: A row per RankCorrection: its weight, its number of terms, and their first
            columns.
        forced: The mask of the smallest feasible model.
        compound_mask: Whether each column belongs to a closure of several columns.
        size_limit: The maximum model size.
        allows_all_terms: Whether `size_limit` admits all closures, so no selection is needed.
    """

    offsets: np.ndarray
    columns: np.ndarray
    column_costs: np.ndarray
    corrections: np.ndarray
    forced_mask: np.ndarray
    compound_mask: np.ndarray
    size_limit: int
    allows_all_terms: bool


def build_term_closures(problem: TrimmedProblem, size_limit: int) -> TermClosures:
    """Translate the terms and selection constraints into column indices of `Z`."""
    dataset, offset = problem.dataset, int(problem.dataset.intercept)
    term_of_column = dataset.schema.term_of_column
    width = offset + len(term_of_column) + 1
    allows_all_terms = size_limit >= problem.full_size
    column_costs = np.zeros(width, dtype=np.int64)
    forced, compound_mask = np.zeros((2, width), dtype=bool)
    forced[:offset] = True
    forced[offset:-1] = problem.forced_mask[term_of_column]
    first_columns = (
        offset + term_of_column.searchsorted(np.arange(len(problem.costs) + 1))
    ).tolist()
    offsets, columns = [0], []
    for term, closure in problem.closures:
        column_costs[first_columns[term]] = problem.costs[term]
        closure_columns = [c for t in closure for c in range(*first_columns[t : t + 2])]
        if len(closure_columns) > 1:
            compound_mask[closure_columns] = True
        columns += closure_columns
        offsets.append(len(columns))
    indices = np.array(offsets, dtype=np.int64), np.array(columns, dtype=np.int64)
    max_term_count = max((len(terms) for terms, _ in problem.rank_corrections), default=0)
    corrections = np.zeros((len(problem.rank_corrections), 2 + max_term_count), dtype=np.int64)
    for entries, (terms, weight) in zip(corrections, problem.rank_corrections, strict=True):
        entries[: 2 + len(terms)] = weight, len(terms), *(first_columns[term] for term in terms)
    return TermClosures(
        *indices, column_costs, corrections, forced, compound_mask, size_limit, allows_all_terms
    )


class GramCache(NamedTuple):
    """Cross products over the rows `kept`, cached only for the columns that a model needs.

    Attributes:
        products: Row `column_slots[j]` is `Z[kept, j] @ Z[kept]` if `is_cached[j]`.
        slot_columns: The column last stored in each row of `products`. Wide data reuse the slots.
        squares: Each column's sum of squares.
        max_squares: The maximum of `squares` since the last rebuild; it bounds the rounding error.
        row_indices, target_columns, row_block: Scratch space for an update.
    """

    Z: np.ndarray
    kept: np.ndarray
    products: np.ndarray
    column_slots: np.ndarray
    slot_columns: np.ndarray
    is_cached: np.ndarray
    squares: np.ndarray
    max_squares: np.ndarray
    row_indices: np.ndarray
    target_columns: np.ndarray
    row_block: np.ndarray


class RegressionWorkspace(NamedTuple):
    """The arrays of a least-squares fit on the kept rows.

    Attributes:
        columns: The model's columns, then the response.
        pivots: The indices in `columns` of the independent ones.
        factor: The upper Cholesky factor, with a row per pivot and an entry per index in `columns`.
        coef: The coefficients negated, then 1, so that `Z @ coef` is `residuals`.
        vector, direction, direction_values, scratch, whitened, relaxed_residuals: Scratch space.
    """

    columns: np.ndarray
    pivots: np.ndarray
    factor: np.ndarray
    coef: np.ndarray
    residuals: np.ndarray
    vector: np.ndarray
    direction: np.ndarray
    direction_values: np.ndarray
    scratch: np.ndarray
    whitened: np.ndarray
    relaxed_residuals: np.ndarray


class SweepTableau(NamedTuple):
    """The regression of every column on the `size[0]` columns `active`.

    Attributes:
        slopes: Row i holds each column's coefficient on `active[i]`.
        inverse: The inverse Gram matrix of the active columns.
        residual_squares: Each column's residual sum of squares; the last is the model's RSS.
        residual_products: The product of each column's residual with the response.
        masks: Scratch space for three masks.
    """

    size: np.ndarray
    active: np.ndarray
    is_active: np.ndarray
    slopes: np.ndarray
    inverse: np.ndarray
    residual_squares: np.ndarray
    residual_products: np.ndarray
    masks: np.ndarray


def allocate_workspaces(
    Z: np.ndarray, closures: TermClosures, exchanges_rows: bool
) -> tuple[GramCache, RegressionWorkspace, SweepTableau]:
    """Allocate the arrays of one thread."""
    n, width = Z.shape
    max_rank = min(closures.size_limit + 1, width)
    slot_count = width
    if width > _EXTRA_SLOTS and not closures.allows_all_terms:
        slot_count = min(
            width,
            max_rank
            + np.count_nonzero(closures.forced_mask | closures.compound_mask)
            + _EXTRA_SLOTS,
        )
    column_buffers, flags = np.zeros((6, width)), np.zeros((5, width), dtype=bool)
    row_buffers = np.empty((4, n))
    padded_rows = allocate_padded(slot_count + _BLOCK_ROWS + max_rank + 2, width)
    gram = GramCache(
        Z,
        np.zeros(n, dtype=bool),
        padded_rows[:slot_count],
        np.arange(width),
        np.arange(slot_count),
        flags[0],
        column_buffers[0],
        column_buffers[1],
        np.empty(n, dtype=np.int64),
        np.empty(width, dtype=np.int64),
        padded_rows[slot_count : slot_count + _BLOCK_ROWS],
    )
    regression = RegressionWorkspace(
        np.empty(width, dtype=np.int64),
        np.empty(max_rank, dtype=np.int64),
        padded_rows[slot_count + _BLOCK_ROWS : -1],
        column_buffers[2],
        row_buffers[0],
        padded_rows[-1],
        column_buffers[3],
        row_buffers[1],
        row_buffers[2],
        np.empty((max_rank, n if exchanges_rows else 1)),
        row_buffers[3],
    )
    tableau = SweepTableau(
        np.zeros(1, dtype=np.int64),
        np.empty(max_rank, dtype=np.int64),
        flags[1],
        np.empty((max_rank, width)),
        np.empty((max_rank, max_rank)),
        column_buffers[4],
        column_buffers[5],
        flags[2:],
    )
    return gram, regression, tableau
