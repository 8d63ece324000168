"""Concentration steps: refit on the kept rows, then keep the rows of smallest residual."""

import numpy as np

from pyomo_subset.lts.heuristic.columns import select_columns
from pyomo_subset.lts.heuristic.gram import update_gram
from pyomo_subset.lts.heuristic.regression import (
    ALL_ROWS,
    IMPROVEMENT_TOLERANCE,
    exchange_rows,
    fit_least_squares,
    is_outside_band,
)
from pyomo_subset.lts.heuristic.workspace import (
    GramCache,
    RegressionWorkspace,
    SweepTableau,
    TermClosures,
)
from pyomo_subset.lts.order_statistics import trim_residuals
from pyomo_subset.runtime.jit import inlined, kernel, subkernel

# Flags of `run_concentration_steps`.
EXCHANGE_ROWS = 1  # try row exchanges when the steps stall
REUSE_GRAM = 2  # the GramCache of the previous call is valid, so update only the changed rows
FIX_COLUMNS = 4
OVER_RELAX = 8  # extrapolate each step until the rows stop changing; see `_take_relaxed_step`
_RELAXATION_FACTOR, _MAX_RELAXED_STEPS = 1.95, 30
# The later steps together seldom move a residual by this multiple of a step's largest change.
_BAND_WIDTH_FACTOR = 3.0
# Once the stop flag is set, column selection is skipped above this size limit.
_MAX_SIZE_AFTER_STOP = 100


@kernel
def run_concentration_steps(
    gram: GramCache,
    fit: RegressionWorkspace,
    tableau: SweepTableau,
    closures: TermClosures,
    row_sets: np.ndarray,
    masks: np.ndarray,
    values: np.ndarray,
    keep_count: int,
    max_steps: int,
    flags: int,
    stop_flag: np.ndarray,
) -> None:
    """Improve each start, a row set and a mask, by up to `max_steps` steps, and record its value.

    Neither half of a plain step can increase the trimmed sum of squares, and the last step is
    always plain. Starts are independent, so the result does not depend on their assignment to
    threads. Once `stop_flag[0]` is set, the first start gets one step and the others get an
    infinite value.
    """
    n = len(gram.kept)
    for start_index in range(len(values)):
        rows, mask, value = row_sets[start_index], masks[start_index], np.inf
        is_relaxed, band = flags & OVER_RELAX != 0, ALL_ROWS
        for step in range(max_steps if start_index == 0 or not stop_flag[0] else 0):
            row_count = 0
            for i in range(n):
                row_count += rows[i]
            # A random start has too few rows for column selection.
            selects_columns = (step > 0 or 2 * row_count >= keep_count) and not flags & FIX_COLUMNS
            selects_columns &= not (stop_flag[0] and closures.size_limit > _MAX_SIZE_AFTER_STOP)
            if selects_columns and closures.allows_all_terms:
                for index in range(len(closures.columns)):
                    mask[closures.columns[index]] = True
            selects_columns &= not closures.allows_all_terms
            needs_rebuild = step == 0 and not flags & REUSE_GRAM
            update_gram(
                gram, rows, mask, closures.compound_mask if selects_columns else mask, needs_rebuild
            )
            has_new_columns = selects_columns and select_columns(gram, closures, tableau, mask)
            is_last_step = stop_flag[0] or step == max_steps - 1
            is_relaxed &= not is_last_step and step < _MAX_RELAXED_STEPS
            is_restart = step == 0 or has_new_columns
            if is_restart or not is_relaxed:
                band = ALL_ROWS
            rank = fit_least_squares(gram, mask, fit, band)
            if is_relaxed:
                band = _take_relaxed_step(fit, keep_count, rows, band, is_restart)
                is_relaxed = _has_changed_rows(gram, rows)
                continue
            previous_value = value
            value = trim_residuals(fit.residuals, keep_count, rows, fit.scratch)
            if is_last_step or not value < previous_value * (1.0 - IMPROVEMENT_TOLERANCE):
                break
            if not (
                _has_changed_rows(gram, rows)
                or (flags & EXCHANGE_ROWS and exchange_rows(gram.Z, rank, fit, rows, value))
            ):
                break
        values[start_index] = value


@inlined
def _has_changed_rows(gram: GramCache, rows: np.ndarray) -> bool:
    has_changed = False
    for i in range(len(rows)):
        has_changed |= rows[i] != gram.kept[i]
    return has_changed


@subkernel
def _take_relaxed_step(
    fit: RegressionWorkspace,
    keep_count: int,
    rows: np.ndarray,
    band: tuple[float, float],
    is_restart: bool,
) -> tuple[float, float]:
    """Select `rows` by residuals extrapolated past the fit; return the band for the next step.

    The RSS of the kept rows is a quadratic, so a step of less than twice the distance to its
    minimum still decreases it. Such steps converge faster, and pass over shallow local minima.
    As they shrink, only a band of rows around the trimming threshold needs new residuals.
    """
    residuals, relaxed = fit.residuals, fit.relaxed_residuals
    max_change, threshold = np.inf if is_restart else 0.0, 0.0
    for i in range(len(rows)):
        is_fixed = is_restart | is_outside_band(residuals[i], band)
        change = 0.0 if is_fixed else residuals[i] - relaxed[i]
        relaxed[i] = residuals[i] + (_RELAXATION_FACTOR - 1.0) * change
        max_change = max(max_change, abs(change))
    trim_residuals(relaxed, keep_count, rows, fit.scratch)
    for i in range(len(rows)):
        threshold = max(threshold, abs(relaxed[i]) * rows[i])
    return threshold - _BAND_WIDTH_FACTOR * max_change, threshold + _BAND_WIDTH_FACTOR * max_change
