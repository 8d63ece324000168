"""The state of a branch and bound for any loss: term statuses, linear constraints and cutoffs."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

# A term's status. The opposite of a fixed status is `1 - status`.
FIXED_OUT, FIXED_IN, FREE = 0, 1, 2

CURSOR_DTYPE = np.dtype(
    [
        ("fixed_count", np.int64),  # length of the trail
        ("propagated_count", np.int64),
        ("depth", np.int64),
        ("base_depth", np.int64),  # branches at lower depths are finished or split off
        ("node_count", np.int64),
        ("work_nanoseconds", np.float64),  # a deterministic estimate of the time spent
        ("is_cancelled", np.bool_),  # set by another thread; the slice's result is discarded
    ],
    align=True,
)


class Trail(NamedTuple):
    """Each term's status, and the fixed terms in chronological order, for backtracking."""

    status: ndarray
    fixed_terms: ndarray
    cursor: Any  # a record of CURSOR_DTYPE


class ConstraintTable(NamedTuple):
    """The linear constraints as a compressed sparse matrix, both by row and by term."""

    row_start: ndarray
    terms: ndarray
    coefs: ndarray
    limits: ndarray  # lower and upper, by row
    term_start: ndarray
    row_indices: ndarray
    term_coefs: ndarray


class Cutoffs(NamedTuple):
    """By size, the conditions under which a subset can enter the solution pool."""

    max_rss: ndarray  # -inf for an excluded size
    suffix_max_cutoffs: ndarray  # the maximum of `max_rss[size:]`
    tie_indices: ndarray  # where only a tie is possible, a row of `tied_incumbents`; otherwise -1
    tied_incumbents: ndarray  # the term masks that a tied subset must precede
