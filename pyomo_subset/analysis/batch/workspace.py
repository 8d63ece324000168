"""The arrays of the batch search.

The terms have one order. A node at `level` has decided all but the first `level` terms, whose m
columns are at the positions 1 to m; position 0 is the response. The node has the lower triangles of
two symmetric matrices, after the selected columns are projected out:

* forward: the Gram matrix G, bordered by the products g with the residual. [0, 0] is the RSS
  without any undecided term.
* backward: H = inv(G), bordered by the coefficients a. [0, 0] is minus the RSS with all of them.

Selecting the last term eliminates its columns from the forward matrix, and dropping it eliminates
them from the backward matrix. The leading rows of the other matrix stay valid.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from pyomo_subset.runtime.simd import allocate_padded
from pyomo_subset.search.common.trail import FIXED_IN, FIXED_OUT

# What a search records: the best subset, that of each size, or that of each status of each term.
# For a term's status, the record is `2 * term + status`.
BEST, BEST_BY_SIZE, BEST_BY_TERM = range(3)
# The two forms, numbered as the status that updates each.
FORWARD, BACKWARD = FIXED_IN, FIXED_OUT
# The columns of `Records.values`.
SCORE, SECOND_SCORE, RSS = range(3)
# The rows of `Workspace.buffers`. GAINS and EXCESS_SUMS are the first of a row for each form.
GAINS, EXCESS_SUMS, DIAGONAL, INVERSE_DIAGONAL, EIGENVALUE_BOUNDS, COEFFICIENTS = 0, 2, 4, 5, 6, 7

_NODE_DTYPE = np.dtype(
    [
        ("column_count", np.int64),  # m
        ("size", np.int64),  # of the selected terms
        ("min_size", np.int64),  # the range of the sizes that are not pruned
        ("max_size", np.int64),
        ("forward_slot", np.int64),  # indexes of `Workspace.matrices`
        ("backward_slot", np.int64),
        ("trail_length", np.int64),
        ("branch_count", np.int64),  # the branches taken so far
    ]
)


class Settings(NamedTuple):
    """What the searches of one batch share."""

    goal: int
    node_limit: int
    tie_factor: float  # a score within this factor of the best may be a tie
    term_starts: ndarray  # each term's first encoded column, then the column count
    root_status: ndarray


class Workspace(NamedTuple):
    """The path from the root."""

    nodes: ndarray  # by level
    term_order: ndarray  # the most important term is last
    columns: ndarray  # the column of the Gram matrix at each position
    free_terms: ndarray  # the term of each entry of the GAINS
    matrices: ndarray  # by level, the matrix that the node updated; the root has the last two
    pivot_rows: ndarray  # by position, the eliminated row over its pivot
    buffers: ndarray


class Records(NamedTuple):
    """The output, by search and then by record."""

    values: ndarray
    sizes: ndarray
    selected: ndarray
    coefficients: ndarray  # for BEST_BY_SIZE: by column, then -1 for the response


def allocate_workspace(term_count: int, column_count: int) -> Workspace:
    """Return a Workspace, which consecutive searches may share."""
    width = column_count + 1
    matrices = allocate_padded(term_count + 3, width, width)
    return Workspace(
        nodes=np.zeros(term_count + 1, _NODE_DTYPE),
        term_order=np.zeros(term_count, np.int64),
        columns=np.zeros(width, np.int64),
        free_terms=np.zeros(width, np.int64),
        matrices=matrices[1:],
        pivot_rows=matrices[0],
        buffers=allocate_padded(COEFFICIENTS + 1, width),
    )


def allocate_records(shape: tuple[int, int], term_count: int, column_count: int) -> Records:
    """Return empty records, whose values are infinite, for `shape` searches by records."""
    return Records(
        values=np.full((*shape, 3), np.inf),
        sizes=np.zeros(shape, np.int64),
        selected=np.zeros((*shape, term_count), dtype=bool),
        coefficients=np.zeros((*shape, column_count + 1)),
    )
