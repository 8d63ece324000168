"""Run the batch search on Gram matrices of scaled columns, then the response."""

from typing import NamedTuple

import numpy as np

from pyomo_subset.analysis.batch.root import invert_grams
from pyomo_subset.analysis.batch.search import search_batch
from pyomo_subset.analysis.batch.workspace import (
    BEST,
    BEST_BY_SIZE,
    BEST_BY_TERM,
    Records,
    Settings,
    allocate_records,
    allocate_workspace,
)
from pyomo_subset.analysis.kernel_input import TermTable, build_factor_rows
from pyomo_subset.analysis.objective import build_objective
from pyomo_subset.problem.problem import Problem
from pyomo_subset.runtime.simd import allocate_padded

# In criterion points: the rounding error that a Gram matrix may cause, and the width of a tie.
_MAX_VALUE_ERROR, _TIE_WIDTH = 1e-6, 3e-6
# About the nodes that take as long as the overhead of the general search, per subset returned.
_NODES_PER_RECORD = {BEST: 8000, BEST_BY_SIZE: 1500, BEST_BY_TERM: 1000}
# A search cannot be stopped, so past this column count its node limit falls as a node's cost rises.
_MAX_FULL_LIMIT_COLUMNS = 64


class FullFits(NamedTuple):
    """For each of several Gram matrices, the fit on all columns."""

    inverses: np.ndarray  # the backward matrices, with the response last
    is_accurate: np.ndarray  # whether the Gram matrix determines the criterion of every subset


def fit_all_columns(problem: Problem, grams: np.ndarray) -> FullFits:
    """Return the FullFits of `grams`, which are scaled as the Design of `problem` is."""
    design, width = problem.design, grams.shape[1]
    inverses, errors = np.zeros(grams.shape), np.empty(len(grams))
    invert_grams(grams, inverses, errors, allocate_padded(3, width, width))
    loss_scale = max(design.n, design.tss / problem.variance if problem.variance else 0.0)
    return FullFits(inverses, errors < _MAX_VALUE_ERROR / loss_scale)


def find_best_subsets(
    terms: TermTable,
    grams: np.ndarray,
    fits: FullFits,
    objectives: np.ndarray,
    goal: int,
    row_count: int,
) -> tuple[Records, np.ndarray]:
    """Return the Records of `goal` for `grams`, and a mask of those that are proved.

    The general search must decide the others: if the matrix is inaccurate, at the node limit, which
    takes milliseconds, if no subset is feasible, or at a tie.
    """
    counts = term_count, column_count = len(terms.root_status), grams.shape[1] - 1
    record_count = {BEST: 1, BEST_BY_SIZE: column_count + 1, BEST_BY_TERM: 2 * term_count}[goal]
    share = min(_MAX_FULL_LIMIT_COLUMNS / column_count, 1.0) ** 2
    limits = int(share * _NODES_PER_RECORD[goal] * record_count), 1 + _TIE_WIDTH / row_count
    settings = Settings(goal, *limits, terms.starts, terms.root_status)
    records = allocate_records((len(grams), record_count), *counts)
    state = terms.constraint_table, terms.create_trail(), allocate_workspace(*counts)
    is_proved = np.zeros(len(grams), dtype=bool)
    search_batch(
        grams, fits.inverses, objectives, settings, *state, records, fits.is_accurate, is_proved
    )
    return records, is_proved


def search_all_rows(problem: Problem, goal: int) -> Records | None:
    """Return the Records of `goal` for `problem` itself, or None if they are not proved."""
    design, rows = problem.design, build_factor_rows(problem.design)
    fits = fit_all_columns(problem, grams := (rows.T @ rows)[None])
    variance = problem.variance and problem.variance / design.y_scale**2
    objective = build_objective(problem.objective.size_penalties, design.n, variance, design.rank)
    records, is_proved = find_best_subsets(
        TermTable.from_problem(problem), grams, fits, objective[None], goal, design.n
    )
    return Records(*(field[0] for field in records)) if is_proved[0] else None
