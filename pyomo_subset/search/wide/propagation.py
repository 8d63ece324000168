"""Propagation of the linear constraints at a node that is given by its fixed terms."""

import numpy as np
from numpy import ndarray

from pyomo_subset.runtime.jit import kernel
from pyomo_subset.search.common.propagation import fix_term, propagate_constraints, undo_fixings
from pyomo_subset.search.common.trail import CURSOR_DTYPE, FIXED_IN, ConstraintTable, Trail


class Propagator:
    """Extends a node's fixed terms by those that the constraints imply."""

    def __init__(self, constraint_table: ConstraintTable, root_status: ndarray) -> None:
        self._constraint_table = constraint_table
        self._trail = Trail(
            root_status.copy(),
            np.zeros(len(root_status) + 1, np.int64),
            np.zeros(1, CURSOR_DTYPE)[0],
        )
        # The sentinel term is in every row, so that all constraints are propagated at the root.
        self._trail.fixed_terms[0], self._trail.cursor["fixed_count"] = len(root_status), 1
        self._is_feasible = _propagate_fixings(
            self._trail, constraint_table, 0, *[np.arange(0)] * 2
        )
        self._root_length = int(self._trail.cursor["fixed_count"])
        self._root_terms = np.flatnonzero(root_status == FIXED_IN)

    def extend_fixings(
        self, fixed_in: ndarray, fixed_out: ndarray
    ) -> tuple[ndarray, ndarray] | None:
        """Return all terms that are fixed in and out, or None if the node is infeasible."""
        trail, table = self._trail, self._constraint_table
        if not (
            self._is_feasible
            and _propagate_fixings(trail, table, self._root_length, fixed_in, fixed_out)
        ):
            return None
        terms = np.append(self._root_terms, trail.fixed_terms[1 : trail.cursor["fixed_count"]])
        is_in = trail.status[terms] == FIXED_IN
        return terms[is_in], terms[~is_in]


@kernel
def _propagate_fixings(
    trail: Trail, table: ConstraintTable, root_length: int, fixed_in: ndarray, fixed_out: ndarray
) -> bool:
    """Return to `root_length` unless it is 0, then fix the terms; return False if infeasible."""
    if root_length:
        undo_fixings(trail, root_length)
    is_feasible = True
    for index in range(len(fixed_in) + len(fixed_out)):
        is_in = index < len(fixed_in)
        term = fixed_in[index] if is_in else fixed_out[index - len(fixed_in)]
        is_feasible &= fix_term(trail, term, FIXED_IN if is_in else 1 - FIXED_IN)
    return is_feasible and propagate_constraints(trail, table)
