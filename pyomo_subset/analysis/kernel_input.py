"""A Problem's terms, constraints and Design, as the arrays that the analyses' kernels read."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pyomo_subset.problem.design import Design
from pyomo_subset.problem.problem import Problem
from pyomo_subset.search.common.trail import (
    CURSOR_DTYPE,
    ConstraintTable,
    Trail,
)
from pyomo_subset.search.gram.kernel_input import build_constraint_table, create_root_status

# The kernels only read a table, and most calls have the same constraints, or none.
_get_constraint_table = lru_cache(maxsize=4)(build_constraint_table)


class TermTable(NamedTuple):
    """The terms and constraints of one Problem. Any number of threads may share it."""

    starts: np.ndarray  # each term's first encoded column, then the column count
    root_status: np.ndarray
    constraint_table: ConstraintTable

    @classmethod
    def from_problem(cls, problem: Problem) -> "TermTable":
        """Return the TermTable of `problem`."""
        constraints, term_count = problem.constraints, problem.term_count
        root_status = create_root_status(problem)
        starts = problem.schema.term_of_column.searchsorted(np.arange(term_count + 1))
        return cls(starts, root_status, _get_constraint_table(constraints.linear_form, term_count))

    def create_trail(self) -> Trail:
        """Return the root's Trail. Its one entry is the sentinel term of every constraint."""
        term_count, cursor = len(self.root_status), np.zeros(1, CURSOR_DTYPE)[0]
        fixed_terms = np.zeros(term_count + 1, np.int64)
        fixed_terms[0], cursor["fixed_count"] = term_count, 1
        return Trail(self.root_status.copy(), fixed_terms, cursor)


def build_factor_rows(design: Design) -> np.ndarray:
    """Return rows that have the Gram matrix of the scaled columns and response of `design`."""
    rows = np.zeros((design.rank + 1, len(design.x_scale) + 1))
    rows[:-1, :-1], rows[:-1, -1], rows[-1, -1] = design.R, design.r, design.r0**0.5
    return rows
