"""The arrays and records that the GLM kernels share.

A node fits all terms that are not fixed out, which are the active ones. Fixing a term in leaves
that fit unchanged, so the up branch is searched first, and one fit serves a whole chain of nodes.
A ridge term is an extra row with squared loss for each column.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

# Rows are padded to a multiple of this, with zero weights.
ROW_BLOCK = 16


class GLMData(NamedTuple):
    """The rows, and each term's orthonormal columns. The intercept, if any, is column 0."""

    columns: ndarray  # by column, the observations and then the ridge rows
    vectors: ndarray  # by column, its compressed coordinates
    observations: ndarray  # the rows RESPONSE to SATURATED
    first_columns: ndarray  # by term, and the column count at the end
    term_costs: ndarray
    is_droppable: ndarray
    term_prices: ndarray  # in units of the deviance
    observation_count: int  # with padding
    row_count: int  # with the ridge rows
    rank: int  # the length of `vectors`
    max_fitted_columns: int  # a fit on more columns is saturated, or too slow to pay
    is_binomial: bool
    is_orthogonalized: bool  # whether nodes need an orthonormal basis, and the ranks that it gives
    span_tolerance: float
    total_weight: float
    null_intercept: float
    min_deviance: float  # a constant that the kernels' deviances omit
    deviance_unit: float  # of the scaled cutoffs and bounds
    resolution: float  # a difference in deviance that matters, such as one criterion point
    rounding_error: float


# SATURATED is minus the row's least loss, so that its deviance is 0 at a perfect fit.
RESPONSE, PRIOR_WEIGHT, OFFSET, SATURATED = range(4)

NODE_STATE_DTYPE = np.dtype(
    [
        ("free_count", np.int64),  # the number of free terms; -1 if the node has no arrays
        ("fixed_rank", np.int64),
        ("min_size", np.int64),  # the range of open sizes
        ("max_size", np.int64),
        ("branching_term", np.int64),  # the term that DOWN_START omits, or -1
        ("fit_number", np.int64),  # of the fit on this node's active terms, or -1
        ("fitted_cost", np.int64),  # the sum of those terms' costs
        ("deviance_bound", np.float64),
        ("has_circuits", np.bool_),
        ("is_up_branch_first", np.bool_),
    ],
    align=True,
)
# Rows of `Node.vectors`: coefficients by column, for this node and for its down branch; and by
# term, a lower bound on the deviance without it.
START, DOWN_START, DROP_BOUND = range(3)
NODE_VECTOR_COUNT = 3

FIT_DTYPE = np.dtype(
    [
        ("active_count", np.int64),  # the number of active columns
        ("dimension", np.int64),  # their rank
        ("iteration_count", np.int64),
        ("number", np.int64),  # counts the worker's fits
        ("deviance", np.float64),  # at the last iterate, less that of the omitted rows
        ("jitter", np.float64),  # the constant that was added to the Hessian's diagonal
        ("step_scale", np.float64),  # the factor by which damping shortens a dual step
        ("has_dual_point", np.bool_),
    ],
    align=True,
)


class GLMScratch(NamedTuple):
    """One worker's last fit, and temporary arrays."""

    fit: Any  # a record of FIT_DTYPE
    free_terms: ndarray
    is_in_circuit: ndarray  # by term
    term_ranks: ndarray  # by term, the number of its columns that are in no circuit
    active_columns: ndarray
    positions: ndarray  # by column, its index in `active_columns`
    column_kinds: ndarray  # by position
    basis_rows: ndarray  # the rows of `basis` that span the fit
    basis: ndarray  # `GLMData.columns` itself, unless nodes orthogonalise
    orthonormal_vectors: ndarray
    coordinates: ndarray  # by position, the column in terms of the basis
    functionals: ndarray  # by position, the column's coefficient in terms of the basis
    matrices: ndarray  # HESSIAN to WORK_MATRIX
    buffers: ndarray  # COEFFICIENTS to WORK_VECTOR
    rows: ndarray  # PREDICTOR to WEIGHTED_PAIR
    direction_indices: ndarray  # by term, its index among the last fit's free terms
    drop_steps: ndarray  # by that index, the step in the basis that makes its coefficients zero
    directions: ndarray  # that step's change of each row's linear predictor


INDEPENDENT, IN_CIRCUIT, SPANNED_BY_FIXED = range(3)
HESSIAN, LOWER_INVERSE, INVERSE, WORK_MATRIX = range(4)
COEFFICIENTS, STEP, TRIAL, TERM_GAIN, BRANCHING_SCORE, SIZE_BOUND, WORK_VECTOR = range(7)
BUFFER_COUNT = WORK_VECTOR + 2
# By row. A dual step d changes the mean by the fraction `UP_SLOPE * d` of itself, and one minus
# the mean by the fraction `DOWN_SLOPE * d`. A mass is that mean times the prior weight.
PREDICTOR, STEP_DIRECTION, TAIL, DEVIANCE, RESIDUAL, WEIGHT = range(6)
UP_MASS, DOWN_MASS, UP_SLOPE, DOWN_SLOPE, WEIGHTED_PAIR = range(6, 11)
ROW_VECTOR_COUNT = WEIGHTED_PAIR + 2
