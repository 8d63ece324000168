"""The arrays and records that the least-squares kernels share.

A node of the tree has fixed-in columns F and m free columns U. It holds one symmetric matrix over
U, from which F is projected out, in one of two forms:

* backward: H, the inverse of the Gram matrix, with the coefficients a and the RSS of the fit on
  F and U together. Fixing a column out is a rank-one update, and fixing it in is a deletion.
* forward: the Gram matrix G, with U's products g with the residual and the RSS of the fit on F.
  Fixing a column in is the update, and fixing it out is the deletion.

A size is a rank, and a cardinality is a number of selected free columns. Any subset of U has an
independent subset with the same span, so a bound for cardinality t holds at size `rank(F) + t`.
The up branch fixes a term in, and the down branch fixes it out.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

# The outcome of applying a bound to a node.
PRUNED, TIGHTENED, UNCHANGED = 0, 1, 2
# The dominance reduction that the constraints permit for a term that other terms span.
NO_REDUCTION, DROPPABLE, EXCHANGEABLE = 0, 1, 2

NODE_STATE_DTYPE = np.dtype(
    [
        ("free_count", np.int64),  # the number of free columns; -1 if the node has no matrix
        ("fixed_rank", np.int64),  # the rank of the fixed-in columns
        ("min_size", np.int64),  # the range of open sizes, which are those not yet pruned
        ("max_size", np.int64),
        ("nullity", np.int64),  # the number of null vectors of the free columns
        ("bound_skip_count", np.int64),  # how many times to skip the optimal-diagonal bound
        ("pending_count", np.int64),  # updates of the relaxation that its matrix still lacks
        ("cut_count", np.int64),  # the relaxation's rank-one cuts
        ("rss", np.float64),
        ("initial_rss", np.float64),  # `rss` at the last factorization
        ("relative_error", np.float64),  # rounding errors of the residual's norm
        ("absolute_error", np.float64),
        ("cardinality_multiplier", np.float64),  # in RSS per column, for the perspective bounds
        ("barrier_parameter", np.float64),  # of the last optimal-diagonal bound; 0 if none ran
        ("q0", np.float64),  # the relaxation's scalars, which `bounds/relaxation.py` defines
        ("q1", np.float64),
        ("q2", np.float64),
        ("has_relaxation", np.bool_),
        ("is_forward", np.bool_),
        ("is_up_branch_first", np.bool_),
        ("is_ill_conditioned", np.bool_),  # children are refactorized instead of updated
        ("is_stale", np.bool_),  # the matrix must be refactorized
    ],
    align=True,
)


class ColumnData(NamedTuple):
    """The compressed data. A term's cost is its number of orthonormal columns."""

    vectors: ndarray  # a row per column, then the response
    term_of_column: ndarray
    term_costs: ndarray
    column_group: ndarray  # the first column of each column's group; empty if there are no groups
    term_reductions: ndarray  # NO_REDUCTION, DROPPABLE or EXCHANGEABLE, by term
    rank: int
    r0: float  # the scaled RSS of the fit on all columns
    degrees_of_freedom: int  # this many independent columns fit any response exactly
    span_tolerance: float  # the largest distance of a spanned column; 0 if all are independent


# Rows of `Node.vectors`. BORDER is a or g, which borders the matrix. The null vectors, from
# NULL_START on, are in reduced echelon form, and IS_PIVOT marks their pivot columns.
BORDER, PERSPECTIVE_MULTIPLIERS, GROUP_WEIGHTS, IS_PIVOT, NULL_START = range(5)
# A forward node has no multipliers, and uses their row for G's diagonal at the last factorization.
INITIAL_DIAGONAL = PERSPECTIVE_MULTIPLIERS


class ScratchSpace(NamedTuple):
    """Temporary arrays. The constants below index the rows of `buffers`."""

    matrices: ndarray
    buffers: ndarray
    residuals: ndarray


# By free column; a penalty is the bound's increase in the down or the up branch.
DROP_COST, BRANCHING_SCORE, DOWN_PENALTY, UP_PENALTY = range(4)
# By cardinality: the largest RSS increase within the cutoff, and a lower bound on the increase.
MAX_RSS_INCREASE, RSS_INCREASE_BOUND = 4, 5
# The first of four general-purpose rows, and of the two rows of `average_over_groups`.
TEMPORARY = 6
GROUP_SUMS = TEMPORARY + 4
BUFFER_COUNT = GROUP_SUMS + 2
