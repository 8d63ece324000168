"""The arrays of the traversal.

The terms have one order. A node at `level` has decided all but the first `level` terms, whose m
columns are at the positions 1 to m; position 0 is the response. The node's factor is the
square-root-free QR factorisation of those columns, after the selected ones are projected out. Row
i holds at [i, i] the squared distance d_i of column i from the later columns, and before it the
coefficients on that residual. So d_0 is the RSS with all undecided terms.

Selecting the last term leaves the leading rows unchanged. Dropping it is a rank-one update.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from pyomo_subset.runtime.simd import allocate_padded

# The columns of `Records.values`.
VALUE, SIZE = range(2)
# The entries of `Records.totals`.
OMITTED_WEIGHT, ALIASED_WEIGHT = range(2)
# The rows of `Workspace.buffers`.
ROW, TERM_INCREASE, BY_SIZE = range(3)

_NODE_DTYPE = np.dtype(
    [
        ("column_count", np.int64),  # m
        ("depth", np.int64),  # the number of selected terms
        ("slot", np.int64),  # the index of the factor: the level of the last drop
        ("size", np.int64),
        ("is_aliased", np.int64),  # whether the selected columns are dependent
        ("trail_length", np.int64),
        ("branch_count", np.int64),  # the branches taken so far; 2 if the node is pruned
    ]
)


class TreeData(NamedTuple):
    """One regression on scaled columns."""

    rows: ndarray  # any factor of the Gram matrix of the encoded columns, then the response
    curvatures: ndarray  # dropping columns raises the RSS by at least `curvatures @ coef**2`
    objective: ndarray
    term_order: ndarray  # the most important term is last
    term_starts: ndarray  # each term's first encoded column, then the column count
    min_costs: ndarray  # the least size that each term adds
    is_additive: bool  # whether each term adds exactly its `min_costs`
    rank_tolerance: float  # a squared distance up to this is zero


class Settings(NamedTuple):
    """The parameters of one traversal."""

    node_limit: int
    max_score: float  # a subtree is omitted if no subset in it can have a lower score
    row_count: float
    variance: float  # if not 0, the loss is `RSS/variance` instead of `n log(RSS)`
    split_level: int = 0  # the subtrees at this level are dealt to `part_count` traversals
    part_index: int = 0
    part_count: int = 1


class Workspace(NamedTuple):
    """The path from the root. Vectors of coefficients are by position, with -1 at position 0."""

    nodes: ndarray  # by level
    columns: ndarray  # the column of `TreeData.rows` at each position
    factors: ndarray  # by slot
    coefficients: ndarray  # by slot, of the fit with all undecided terms
    sums: ndarray  # by depth, the weighted sum of the coefficients of the subsets below
    buffers: ndarray


class Records(NamedTuple):
    """The output: a row for each of the best few subsets, and the sums."""

    values: ndarray
    selected: ndarray
    coefficients: ndarray  # their weighted sum, by column of `TreeData.rows`
    term_weights: ndarray
    totals: ndarray
    heap: ndarray  # the records, with the largest value first


def allocate_workspace(term_count: int, column_count: int) -> Workspace:
    """Return a Workspace for one traversal."""
    return Workspace(
        nodes=np.zeros(term_count + 1, _NODE_DTYPE),
        columns=np.zeros(column_count + 1, np.int64),
        factors=allocate_padded(term_count + 1, column_count + 1, column_count + 1),
        coefficients=allocate_padded(term_count + 1, column_count + 1),
        sums=allocate_padded(term_count + 1, column_count + 1),
        buffers=allocate_padded(3, column_count + 1),
    )


def allocate_records(record_count: int, term_count: int, column_count: int) -> Records:
    """Return `record_count` empty records, whose values are infinite."""
    return Records(
        values=np.full((record_count, 2), np.inf),
        selected=np.zeros((record_count, term_count), dtype=bool),
        coefficients=np.zeros(column_count + 1),
        term_weights=np.zeros(term_count),
        totals=np.zeros(2),
        heap=np.arange(record_count),
    )
