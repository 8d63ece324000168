"""Read a table column as numeric or categorical, and reject invalid factors."""

import math
import re
import sys
import unicodedata
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyomo_subset.data.input.frames import convert_arrow
from pyomo_subset.data.input.limits import MAX_INFERRED_LEVELS, MAX_LEVELS

_NUMERIC_INFERRED_TYPES = {
    "floating",
    "integer",
    "mixed-integer-float",
    "decimal",
    "boolean",
    "empty",
}
_TEMPORAL_INFERRED_TYPES = {
    "datetime64",
    "datetime",
    "date",
    "timedelta64",
    "timedelta",
    "time",
    "period",
}
_DIGITS_PATTERN = r"[(+\-\N{MINUS SIGN}$€£¥ ]*[.,]?\d[\d.,' \xa0\u202f]*(?:[eE][+-]?\d+)?"
_NUMBER_PATTERN = re.compile(rf"{_DIGITS_PATTERN}[)\-%$€£¥ ]*")
_QUANTITY_PATTERN = re.compile(rf"{_DIGITS_PATTERN}(\D+\d?)")
# A bin's label, as from `pd.cut` or R's `cut`. `(1,200)` is an accountant's negative number.
_INTERVAL_PATTERN = re.compile(r"\(.+[,;].+\]|\(.+[,;] .+\)")
_MONTH_PATTERN = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_PATTERN = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}\b|(?:19|20)\d\d[-/][01]\d$|\d{1,2}:\d\d(?::\d\d|$)|\d{4}年\d"
    rf"|\d{{1,2}}[-. ]+{_MONTH_PATTERN}[-, ]+\d\d|{_MONTH_PATTERN} \d{{1,2}},? \d{{4}}",
    re.IGNORECASE,
)
_MAX_INSPECTED_LEVELS = 200
_SMALL_LEVEL_COUNT = 10
# From this magnitude on, different integers round to the same float.
_FLOAT_INTEGER_LIMIT = 2**53


@dataclass(frozen=True, eq=False)
class CategoricalColumn:
    """A categorical column: `codes` are indexes into `levels`, and -1 is a missing value."""

    codes: np.ndarray
    levels: pd.Index

    def __getitem__(self, row_mask: np.ndarray) -> "CategoricalColumn":
        return CategoricalColumn(self.codes[row_mask], self.levels)

    def remove_unused_levels(self) -> "CategoricalColumn":
        """Drop unused levels and sort the rest, in category order if any. Requires codes >= 0."""
        used_codes = np.flatnonzero(np.bincount(self.codes, minlength=len(self.levels)))
        levels = self.levels[used_codes]
        try:
            order = levels.argsort()
        except TypeError:
            order = levels.map(str).argsort()
        code_map = np.zeros(len(self.levels), dtype=np.int16)
        code_map[used_codes[order]] = np.arange(len(order))
        return CategoricalColumn(code_map[self.codes], levels[order])


# An array contains floats, or Python integers if floats would round them; NaN is a missing value.
ColumnValues = np.ndarray | CategoricalColumn


def convert_to_categorical(column: Any) -> CategoricalColumn:
    """Return `column` with one level per distinct value; a blank string is a missing value."""
    codes, uniques = pd.factorize(column)
    levels = pd.Index(uniques, tupleize_cols=False)
    if levels.dtype.kind == "O" and len(levels) <= MAX_LEVELS:
        for index, level in enumerate(levels):
            if isinstance(level, str) and not level.strip():
                codes[codes == index] = -1
    return CategoricalColumn(codes, levels)


def read_column(name: Hashable, column: pd.Series, is_categorical: bool = False) -> ColumnValues:
    """Return an array if `column` is numeric or boolean, else a `CategoricalColumn`."""
    if isinstance(column.dtype, pd.ArrowDtype):
        column = convert_arrow(column.array.__arrow_array__())
    if column.dtype.kind == "c":
        raise ValueError(f"Column {name!r} contains complex numbers; convert them to real numbers.")
    if not is_categorical and _is_numeric(column):
        return _read_numbers(column)
    try:
        return convert_to_categorical(column)
    except TypeError:
        raise TypeError(
            f"Column {name!r} contains lists or other containers; use one number or label per cell."
        ) from None


def _is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "fiub" or (
        column.dtype == object and pd.api.types.infer_dtype(column) in _NUMERIC_INFERRED_TYPES
    )


def _read_numbers(column: pd.Series) -> np.ndarray:
    kind = column.dtype.kind
    if isinstance(column.dtype, np.dtype) and kind != "O":
        floats = column.to_numpy(dtype=float)
    elif column.dtype == object:
        floats = convert_to_floats(column.to_numpy(na_value=np.nan))
    else:
        floats = column.to_numpy(dtype=float, na_value=np.nan)
    if kind in "fb" or not exceeds_float_precision(floats):
        return floats
    is_present = ~np.isnan(floats)
    present_values = column[is_present].tolist()
    if np.isinf(floats).any() or any(isinstance(value, float) for value in present_values):
        return floats
    integers = np.full(len(column), np.nan, dtype=object)
    integers[is_present] = np.array([int(value) for value in present_values], dtype=object)
    return integers if integers[is_present].tolist() == present_values else floats


def exceeds_float_precision(values: np.ndarray) -> bool:
    """Return whether any of `values` is so large that consecutive integers share a float."""
    largest = np.fmax.reduce(values, axis=None, initial=0)
    smallest = np.fmin.reduce(values, axis=None, initial=0)
    return max(float(largest), -float(smallest)) >= _FLOAT_INTEGER_LIMIT


def check_exact_levels(name: Hashable, levels: Iterable[Hashable]) -> None:
    """Raise ValueError if a level is a float so large that rounding may have merged codes."""
    for level in levels:
        if isinstance(level, float) and _FLOAT_INTEGER_LIMIT <= abs(level) < math.inf:
            raise ValueError(
                f"The factor {name!r} has the floating-point level {level}, so rounding may have "
                "merged its codes. Store the codes as text or as integers."
            )


def find_missing_values(values: ColumnValues) -> np.ndarray | None:
    """Return the boolean mask of the missing entries of `values`, or None if there are none."""
    if isinstance(values, CategoricalColumn):
        return values.codes < 0 if values.codes.min(initial=0) < 0 else None
    values = convert_to_floats(values)
    return np.isnan(values) if np.isnan(values.min(initial=0.0)) else None


def read_floats(name: Hashable, values: Any) -> Any:
    """Return `values` as floats, or raise a ValueError that quotes a non-numeric value."""
    return convert_to_floats(read_exact_numbers(name, values))


def read_exact_numbers(name: Hashable, values: Any) -> Any:
    """Return a column or a scalar as numbers, without rounding long integers."""
    if isinstance(values, CategoricalColumn):
        levels = pd.Series(np.asarray(values.levels))
        if _is_numeric(levels):
            return np.append(_read_numbers(levels), np.nan)[values.codes]
        values = _find_non_numeric_level(values.levels)
    if isinstance(values, str):
        raise ValueError(
            f"Column {name!r} must be numeric, but it contains the text {values!r}. "
            "Correct or clear such cells, and convert the column to a numeric type."
        )
    return int(values) if isinstance(values, np.integer) else values


def convert_to_floats(values: Any) -> Any:
    """Return an array or a scalar in floating point, and a Pyomo expression unchanged."""
    if isinstance(values, np.ndarray):
        try:
            return values.astype(float, copy=False)
        except OverflowError:
            return np.vectorize(convert_to_floats, otypes=[float])(values)
    if isinstance(values, int) and abs(values) > sys.float_info.max:
        return np.float64(math.inf if values > 0 else -math.inf)
    return values if hasattr(values, "is_expression_type") else np.float64(values)


def check_factor(name: Hashable, column: CategoricalColumn, is_declared: bool) -> None:
    """Raise ValueError if `column` is not a plausible factor; if declared, only for its size."""
    level_count, row_count = len(column.levels), len(column.codes)
    if not is_declared and not isinstance(column.levels, pd.CategoricalIndex):
        _check_level_formats(name, column.levels)
    elif isinstance(column.levels, pd.CategoricalIndex) or level_count > MAX_LEVELS:
        level_count = int(np.count_nonzero(np.bincount(column.codes + 1)[1:]))
    if is_declared:
        if level_count > MAX_LEVELS:
            raise ValueError(
                f"Column {name!r} has {level_count:,} levels; the limit is {MAX_LEVELS:,}. "
                "Merge levels, or exclude it."
            )
    elif (
        level_count > MAX_INFERRED_LEVELS
        or level_count == row_count > 2
        or level_count > max(row_count / 2, _SMALL_LEVEL_COUNT)
    ):
        raise ValueError(
            f"Column {name!r} has {level_count:,} distinct values in {row_count:,} rows, like an "
            "identifier. Exclude it, or name it in categorical if it is a factor."
        )


def _check_level_formats(name: Hashable, levels: pd.Index) -> None:
    """Raise ValueError for dates, numbers stored as text, or two spellings of one level."""
    texts = [str(level).strip() for level in levels[:_MAX_INSPECTED_LEVELS]]
    texts = [text for text in texts if text]
    majority_threshold = len(texts) / 2
    alternative_remedy = "exclude it, or name it in categorical if it is a factor."
    if (
        levels.inferred_type in _TEMPORAL_INFERRED_TYPES
        or sum(bool(_DATE_PATTERN.match(t)) for t in texts) > majority_threshold
    ):
        raise ValueError(
            f"Column {name!r} contains dates or times, such as {texts[0]!r}. "
            f"Convert them to numbers, {alternative_remedy}"
        )
    texts = [text for text in texts if not _INTERVAL_PATTERN.fullmatch(text)]
    units = [match[1] for text in texts if (match := _QUANTITY_PATTERN.fullmatch(text))]
    if sum(bool(_NUMBER_PATTERN.fullmatch(text)) for text in texts) > majority_threshold or (
        len(units) > max(majority_threshold, _SMALL_LEVEL_COUNT / 2) and len(set(units)) == 1
    ):
        raise ValueError(
            f"Column {name!r} contains numbers stored as text, such as "
            f"{_find_non_numeric_level(levels)!r}. Convert them to a numeric type, "
            f"{alternative_remedy}"
        )
    if len(levels) > MAX_INFERRED_LEVELS:
        return
    levels_by_key: dict[str, Hashable] = {}
    for level in levels:
        key = " ".join(unicodedata.normalize("NFKC", str(level)).casefold().split()).rstrip(".")
        if key and levels_by_key.setdefault(key, level) != level:
            raise ValueError(
                f"Column {name!r} has the levels {levels_by_key[key]!r} and {level!r}. Use one "
                "spelling, or name the column in categorical if they are distinct levels."
            )


def _find_non_numeric_level(levels: pd.Index) -> str:
    """Return a level to quote in an error message, preferably a non-numeric one."""
    texts = levels[: 100 * _MAX_INSPECTED_LEVELS].map(str)
    unparsed_texts = texts[pd.to_numeric(texts, errors="coerce").isna()]
    non_numeric_texts = (text for text in unparsed_texts if not _NUMBER_PATTERN.fullmatch(text))
    return next(non_numeric_texts, None) or [*unparsed_texts[:1], *texts[:1], ""][0]
