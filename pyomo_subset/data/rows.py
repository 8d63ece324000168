"""Select the rows to fit, which are complete and have a positive weight, and check finiteness."""

import inspect
import warnings
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd

from pyomo_subset.data.input.columns import ColumnValues, find_missing_values
from pyomo_subset.errors import format_names


class DroppedRowsWarning(UserWarning):
    """Rows with missing values were dropped from the fit."""


def select_usable_rows(
    named_columns: list[tuple[Hashable, ColumnValues]],
    weights: np.ndarray | None,
    row_labels: pd.Index,
    can_drop_rows: bool,
) -> tuple[np.ndarray | None, pd.Index, dict[Hashable, int]]:
    """Return the row mask (None for all), the dropped labels, and the missing count per column."""
    if len(row_labels) == 0:
        raise ValueError("Too few rows: the data are empty.")
    missing_masks = [
        (name, missing_mask)
        for name, values in named_columns
        if (missing_mask := find_missing_values(values)) is not None
    ]
    missing_counts = {name: int(missing_mask.sum()) for name, missing_mask in missing_masks}
    if missing_masks and not can_drop_rows:
        name, missing_mask = missing_masks[0]
        raise ValueError(
            f"Column {name!r} contains NaN, first in row {missing_mask.argmax()}. Remove such "
            "rows, or pass a DataFrame to have them dropped."
        )
    if empty_columns := [
        name for name, count in missing_counts.items() if count == len(row_labels)
    ]:
        raise ValueError(f"Column {format_names(empty_columns)} has no values; fill or exclude it.")
    row_mask, dropped_labels = None, row_labels[:0]
    if missing_masks:
        row_mask = ~np.logical_or.reduce([missing_mask for _, missing_mask in missing_masks])
        dropped_labels = row_labels[~row_mask]
        if not row_mask.any():
            raise ValueError(
                f"No row is complete; missing: {_format_missing_counts(missing_counts)}. "
                "Exclude the columns with the most missing values."
            )
    if weights is not None and not weights.min() > 0:
        if (is_negative := weights < 0).any():
            row_index = is_negative.argmax()
            raise ValueError(
                f"weights must be non-negative; got {weights[row_index]} in row "
                f"{row_labels[row_index]}."
            )
        row_mask = (weights > 0) if row_mask is None else row_mask & (weights > 0)
        if not row_mask.any():
            raise ValueError("All weights are zero; assign a positive weight to some rows.")
    return row_mask, dropped_labels, missing_counts


def find_nonfinite_candidates(matrix: np.ndarray) -> np.ndarray:
    """Return the indexes of the columns whose sum is not finite, without copying `matrix`."""
    # Unlike `sum`, einsum is fast in either memory order, and does not warn about overflow.
    return (~np.isfinite(np.einsum("ij->j", matrix))).nonzero()[0]


def check_finite(matrix: np.ndarray, names: Sequence[Hashable], row_labels: pd.Index) -> None:
    """Raise a ValueError that names the first column and row with NaN or infinity, if any."""
    for index in find_nonfinite_candidates(matrix):
        name, column = names[index], matrix[:, index]
        if (is_nonfinite := ~np.isfinite(column)).any():
            row_index = is_nonfinite.argmax()
            description = "NaN" if np.isnan(column[row_index]) else "infinity"
            raise ValueError(
                f"Column {name!r} contains {description} in {is_nonfinite.sum()} of "
                f"{len(row_labels)} rows, first in row {row_labels[row_index]}. Correct or remove "
                "those rows, or change the transform."
            )


def _format_missing_counts(missing_counts: Mapping[Hashable, int]) -> str:
    sorted_names = sorted(missing_counts, key=lambda name: -missing_counts[name])
    text = ", ".join(f"{name} ({missing_counts[name]})" for name in sorted_names[:8])
    return f"{text}, ..." if len(sorted_names) > 8 else text


def warn_dropped_rows(
    dropped_count: int, row_count: int, missing_counts: Mapping[Hashable, int]
) -> None:
    """Issue a `DroppedRowsWarning`."""
    counts = _format_missing_counts(missing_counts)
    message = f"Dropped {dropped_count} of {row_count} rows as incomplete; missing: {counts}."
    warn_caller(message, DroppedRowsWarning)


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning at the first stack frame outside this package and Pyomo."""
    frame, stack_level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("pyomo"):
        frame, stack_level = frame.f_back, stack_level + 1
    warnings.warn(message, category, stacklevel=stack_level)
