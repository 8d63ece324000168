"""Read the response and the offset, and check them against the family's range."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from pyomo_subset.data.input.columns import CategoricalColumn, ColumnValues, read_floats
from pyomo_subset.errors import create_unknown_name_error, format_names

FAMILY_NAMES = ("gaussian", "binomial", "poisson")
# The logarithm of any real exposure is far below this.
_MAX_OFFSET = 100.0
_SAMPLE_ROW_COUNT = 16


def validate_family(family: object) -> str | None:
    """Return "binomial" or "poisson", or None for least squares."""
    name = family.lower() if isinstance(family, str) else family
    if name is not None and not (isinstance(name, str) and name in FAMILY_NAMES):
        raise create_unknown_name_error("family", family, FAMILY_NAMES)
    return None if name in (None, "gaussian") else str(name)


def encode_response(
    name: Hashable, values: ColumnValues, family: str | None, has_weights: bool
) -> tuple[np.ndarray, tuple[Hashable, ...] | None]:
    """Return the complete `values` as floats, and their levels if there are exactly two.

    A binomial response's second level, in sorted or category order, is coded 1.
    """
    if isinstance(values, CategoricalColumn):
        factor = values.remove_unused_levels()
        levels = tuple(factor.levels.tolist())
        has_text = any(isinstance(level, str) for level in levels)
        if family == "binomial" and len(levels) == 2:
            # Letter case must not decide which level is modelled, as in "Yes" and "no".
            is_sorted_text = has_text and not isinstance(values.levels, pd.CategoricalIndex)
            if is_sorted_text and str(levels[0]).casefold() > str(levels[1]).casefold():
                return 1.0 - factor.codes, levels[::-1]
            return factor.codes.astype(float), levels
        if family == "binomial" and has_text:
            raise ValueError(
                f"The response {name!r} has the levels {format_names(levels)}, but "
                "family='binomial' needs exactly two. Use one spelling of each, or pass booleans."
            )
        if len(levels) == 2 and has_text:
            raise ValueError(
                f"The response {name!r} must be numeric, but it has the two text levels "
                f"{format_names(levels)}. Set family='binomial' for a logistic regression."
            )
    y = read_floats(name, values)
    if y.ndim != 1:
        raise ValueError(f"formula: the response {name!r} must be a single column.")
    two_values = _find_two_values(y)
    # With weights, values outside [0, 1] may be counts of successes rather than class labels.
    if family == "binomial" and two_values and not has_weights and not 0 <= y.min() <= y.max() <= 1:
        return (y == two_values[1]).astype(float), two_values
    return y, two_values if family is None else None


def _find_two_values(y: np.ndarray) -> tuple[float, float] | None:
    if len(set(y[:_SAMPLE_ROW_COUNT].tolist())) > 2:
        return None
    low, high = float(y.min()), float(y.max())
    is_binary = -np.inf < low < high < np.inf and ((y == low) | (y == high)).all()
    return (low, high) if is_binary else None


def check_response_range(
    name: Hashable, y: np.ndarray, family: str | None, row_labels: pd.Index
) -> None:
    """Raise ValueError if a value of `y` is impossible in `family`."""
    if family is None or not (is_invalid := (y < 0) | ((y > 1) & (family == "binomial"))).any():
        return
    remedy = {
        "binomial": "Pass 0 or 1, two labels, or proportions with the trial counts as weights.",
        "poisson": "Pass counts, which are never negative.",
    }[family]
    index = is_invalid.argmax()
    raise ValueError(
        f"The response {name!r} is {y[index]:g} in row {row_labels[index]}, which is outside the "
        f"range of family={family!r}. {remedy}"
    )


def check_offset_range(offset: np.ndarray, row_labels: pd.Index) -> None:
    """Raise ValueError if `offset` is too large to be on the scale of the linear predictor."""
    if (is_invalid := np.abs(offset) > _MAX_OFFSET).any():
        index = is_invalid.argmax()
        raise ValueError(
            f"offset is {offset[index]:g} in row {row_labels[index]}; the limit is "
            f"{_MAX_OFFSET:g} in absolute value. It is added to the linear predictor, so pass the "
            "logarithm of an exposure."
        )
