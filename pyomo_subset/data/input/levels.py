"""Match a factor's levels across types, which change when a table is saved and read again."""

import datetime
from collections.abc import Hashable, Sequence
from decimal import Decimal, InvalidOperation

import pandas as pd

from pyomo_subset.errors import format_names

_BOOLEANS = {"true": Decimal(1), "false": Decimal(0)}


def match_levels(
    name: Hashable, values: Sequence[Hashable], levels: Sequence[Hashable]
) -> list[int | None]:
    """Return the index in `levels` of each of `values`, or None if it is not a level.

    A number, boolean or date also matches its text: 4 matches "4" and "04". Two different texts
    never match.

    Raises:
        ValueError: If a value matches several levels of the factor `name`, and equals none.
    """
    indexes = {level: index for index, level in enumerate(levels)}
    if all(value in indexes for value in values):
        return [indexes[value] for value in values]
    equivalents: dict[Hashable, list[Hashable]] = {}
    for level in levels:
        equivalents.setdefault(_normalize_level(level), []).append(level)

    def find_index(value: Hashable) -> int | None:
        if value in indexes:
            return indexes[value]
        matches = equivalents.get(_normalize_level(value), [])
        if isinstance(value, str):
            matches = [level for level in matches if not isinstance(level, str)]
        if len(matches) > 1:
            raise ValueError(
                f"The value {value!r} of {name!r} matches the levels {format_names(matches)}. "
                "Read the column as text."
            )
        return indexes[matches[0]] if matches else None

    return [find_index(value) for value in values]


def _normalize_level(level: Hashable) -> Hashable:
    if isinstance(level, datetime.date):
        return str(pd.Timestamp(level)).removesuffix(" 00:00:00")
    text = str(level)
    try:
        number = _BOOLEANS[text.lower()] if text.lower() in _BOOLEANS else Decimal(text)
    except InvalidOperation:
        return text
    # Decimal reads the label 1_2 as twelve.
    return number if number.is_finite() and "_" not in text else text
