"""The arrays and records of the priced search. Prices are divided by their mean."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

STATE_DTYPE = np.dtype(
    [
        ("free_count", np.int64),
        ("value", np.float64),  # the prices and drop costs of the fixed binaries
        ("bound", np.float64),
        ("barrier_parameter", np.float64),
        ("cardinality_multiplier", np.float64),  # the mean price, 1
    ],
    align=True,
)
COUNTER_DTYPE = np.dtype(
    [("open_count", np.int64), ("node_count", np.int64), ("work_nanoseconds", np.float64)],
    align=True,
)
# Rows of a node's `vectors`, which hold one entry per free binary.
COEF, MULTIPLIERS, SLOPES, STEP, TRIAL = range(5)


class OpenNodes(NamedTuple):
    """A stack of open nodes. The first axis of each array is the position in the stack."""

    states: ndarray
    statuses: ndarray  # by binary
    binaries: ndarray  # the free ones
    covariances: ndarray  # by regression, H over the free binaries
    vectors: ndarray  # by row and then by regression; SLOPES are the roots of the prices
