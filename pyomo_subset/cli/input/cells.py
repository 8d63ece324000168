"""Convert columns of cells to numbers and labels, with one decimal mark for the entire file."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from pyomo_subset.data.input.columns import exceeds_float_precision

MISSING_MARKERS = frozenset(
    {"", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>"}
)

# Missing values in a numeric column; in a text column they may be levels.
_NUMERIC_MISSING_MARKERS = frozenset(
    {"-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "..", "None", "na"}
    | {"#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"}
)
_ASCII_PUNCTUATION_TABLE = str.maketrans(
    "\u2212\uff0d\uff0e\uff0c\u2019", "--.,'"
)  # typographic, full-width
_DECIMAL_OPTION_HINT = "specify the decimal mark with --decimal point or --decimal comma"
_CELL_SEPARATOR = "\x1f"
# From this cell count on, pandas converts a column faster than `float`, despite its call overhead.
_MIN_BULK_CELL_COUNT = 4096
_BATCH_CHUNK_COUNT = 128  # Limits the size of pandas' buffers.
# Since pandas 3.1, numbers are always rounded correctly, and the option is deprecated.
_PANDAS_VERSION = tuple(map(int, pd.__version__.split(".")[:2]))
_EXACT_FLOAT_OPTIONS = {"float_precision": "round_trip"} if _PANDAS_VERSION < (3, 1) else {}
_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
_THOUSANDS_SEPARATORS = {".": ",", ",": "."}
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{other} ']\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][+-]?\d+)?|[+-]?(?:\d+[.,]|(?i:inf|infinity))"
    )
    for mark, other in _THOUSANDS_SEPARATORS.items()
}
_CODE_PATTERN = re.compile("[A-Z]{2,5}")
_BOOLEAN_LABELS = {"TRUE", "FALSE", "YES", "NO"}
_CURRENCY_PATTERN = "[$€£¥]"
# Accounting number formats: $1.50, (1.50), 1.50- or -1,50 €.
_AMOUNT_PATTERN = re.compile(
    rf"(?P<minus>-)?(?:{_CURRENCY_PATTERN} ?)?(?P<bracket>\()?(?:{_CURRENCY_PATTERN} ?)?"
    rf"(?P<number>-?\d(?:[\d.,' ]*\d)?)(?P<trailing>-)?(?: ?{_CURRENCY_PATTERN})?(?(bracket)\))"
)


def normalize_cell(cell: Any) -> str:
    """Return `cell` as NFC-normalized text with collapsed whitespace."""
    # A larger float does not preserve the digits of the original integer.
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16:
        cell = int(cell)
    return unicodedata.normalize("NFC", " ".join(str(cell).replace("\0", "").split()))


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def match_column_name(name: str, columns: Sequence[str]) -> str:
    """Return the unique column that equals `name` up to case and spacing, or else `name`."""
    if name in columns:
        return name
    matches = [column for column in columns if _normalize_name(column) == _normalize_name(name)]
    return matches[0] if len(matches) == 1 else name.strip()


def is_number(cell: Any) -> bool:
    """Return whether `cell` parses as a number with either decimal mark."""
    text = (
        _simplify_amount(_normalize_numeric_text(cell))
        if _is_amount(normalize_cell(cell))
        else _normalize_numeric_text(cell)
    )
    return any(pattern.fullmatch(text) for pattern in _NUMBER_PATTERNS.values())


def is_text(cell: Any) -> bool:
    """Return whether `cell` is neither a number nor a missing value."""
    text = normalize_cell(cell)
    return (
        text not in MISSING_MARKERS and text not in _NUMERIC_MISSING_MARKERS and not is_number(text)
    )


def _normalize_numeric_text(cell: Any) -> str:
    return normalize_cell(cell).translate(_ASCII_PUNCTUATION_TABLE)


def _is_amount(text: str) -> bool:
    """Return whether `text` has a decimal mark or currency sign; (1) and 2- alone are labels."""
    return bool(re.search(rf"\d[.,]\d|{_CURRENCY_PATTERN}", text))


def _simplify_amount(text: str) -> str:
    """Return an amount without its currency sign and with a leading minus, else `text`."""
    if not (match := _AMOUNT_PATTERN.fullmatch(text)):
        return text
    return "-" * sum(map(bool, match.group("minus", "bracket", "trailing"))) + match["number"]


def has_ambiguous_na(cells: "CellBuffer") -> bool:
    """Return whether NA occurs among codes such as EU or APAC, and so may be one of them."""
    texts = set(cells.normalized_texts.values())
    if "NA" not in texts or (labels := texts - MISSING_MARKERS) <= _BOOLEAN_LABELS:
        return False
    codes = [label for label in labels if _CODE_PATTERN.fullmatch(label)]
    return any(len(code) == 2 for code in codes) or 2 * len(codes) >= len(labels)


class CellBuffer:
    """The cells of a column. Chunks of strings are stored joined, in a tenth of the memory."""

    def __init__(self, cells: Iterable[Any] = ()) -> None:
        self._chunks: list[str | tuple[Any, ...]] = []
        self._cell_count = 0
        if chunk := tuple(cells):
            self.extend(chunk)

    def extend(self, chunk: tuple[Any, ...]) -> None:
        """Append the cells of `chunk`."""
        self._cell_count += len(chunk)
        with suppress(TypeError):
            joined = _CELL_SEPARATOR.join(chunk)
            if joined.count(_CELL_SEPARATOR) == len(chunk) - 1:
                self._chunks.append(joined)
                return
        self._chunks.append(chunk)

    def contains_character(self, character: str) -> bool:
        """Return whether any string cell contains `character`; numeric cells are ignored."""
        chunks = ((chunk,) if isinstance(chunk, str) else chunk for chunk in self._chunks)
        return any(
            isinstance(text, str) and character in text for chunk in chunks for text in chunk
        )

    @cached_property
    def normalized_texts(self) -> dict[Any, str]:
        """The normalized text of each distinct cell, once the column is complete."""
        return {cell: normalize_cell(cell) for cell in set(self)}

    def replace_commas(self) -> "CellBuffer":
        """Return the cells with a point for each comma."""
        result = CellBuffer()
        result._cell_count = self._cell_count
        result._chunks = [*map(_replace_commas, self._chunks)]
        return result

    def parse_floats(self, missing: Collection[str]) -> np.ndarray:
        """Return the cells as `float` parses them, with NaN for the markers in `missing`.

        Raises:
            TypeError, ValueError: If a cell is neither a number nor a marker.
        """
        with suppress(TypeError, ValueError):
            if self._cell_count < _MIN_BULK_CELL_COUNT:
                return np.fromiter(map(float, self), float)
            starts = range(0, len(self._chunks), _BATCH_CHUNK_COUNT)
            batches = (self._chunks[start : start + _BATCH_CHUNK_COUNT] for start in starts)
            return np.concatenate([_parse_joined_floats(batch, missing) for batch in batches])
        return np.array([np.nan if cell in missing else float(cell) for cell in self])

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(
            chunk.split(_CELL_SEPARATOR) if isinstance(chunk, str) else chunk
            for chunk in self._chunks
        )


def _replace_commas(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_replace_commas, value))
    return value.replace(",", ".") if isinstance(value, str) else value


def _parse_joined_floats(chunks: list[Any], missing: Collection[str]) -> np.ndarray:
    """Return the numbers in `chunks` of joined cells, without creating an object per cell."""
    # The leading 0 fixes the field count at one, and stops pandas from accepting booleans.
    text = _CELL_SEPARATOR.join(["0", *chunks, ""])
    frame = pd.read_csv(
        io.BytesIO(text.encode()),
        sep="\0",  # A cell with this character is an error; pandas would otherwise truncate it.
        lineterminator=_CELL_SEPARATOR,
        quoting=csv.QUOTE_NONE,
        header=None,
        dtype=float,
        na_values=[marker for marker in missing if not is_number(marker)],
        keep_default_na=False,
        skip_blank_lines=False,
        low_memory=False,
        **_EXACT_FLOAT_OPTIONS,
    )
    return frame.to_numpy()[1:, 0]


class _ColumnParser:
    """A column's cells and the decimal marks with which all of them parse as numbers."""

    def __init__(self, cells: CellBuffer, missing: Collection[str]) -> None:
        self.cells = cells
        self.missing = missing
        self.missing_markers = _NUMERIC_MISSING_MARKERS.union(missing)
        if all(cell in self.missing_markers for cell in cells):
            self.missing_markers = frozenset(missing)
        self.punctuation = {character for character in ".,_" if cells.contains_character(character)}
        # `float` would parse the label 1_2 as 12.
        self.parsed_floats = None if "_" in self.punctuation else self._parse_floats()
        self.decimal_marks = {mark for mark in _NUMBER_PATTERNS if self._is_numeric_with(mark)}

    def _parse_floats(self) -> np.ndarray | None:
        """Return the cells parsed by `float`, with a decimal comma replaced, or None on failure."""
        cells = self.cells.replace_commas() if self.punctuation == {","} else self.cells
        with suppress(TypeError, ValueError):
            return cells.parse_floats(self.missing_markers)
        return None

    def _iterate_texts(self) -> Iterator[str]:
        texts = (
            _normalize_numeric_text(cell) for cell in self.cells if type(cell) not in (int, float)
        )
        return (text for text in texts if text not in self.missing_markers)

    def _is_float_parsable(self, decimal: str) -> bool:
        return (
            self.parsed_floats is not None
            and _THOUSANDS_SEPARATORS[decimal] not in self.punctuation
        )

    def _is_numeric_with(self, mark: str) -> bool:
        return self._is_float_parsable(mark) or all(
            map(_NUMBER_PATTERNS[mark].fullmatch, self._iterate_texts())
        )

    def find_ambiguous_number(self, assume_decimal_point: bool) -> str | None:
        """Return a cell such as 1,234 if the column is valid with both decimal marks, else None."""
        separators = self.punctuation.intersection("," if assume_decimal_point else ",.")
        if len(self.decimal_marks) < 2 or not separators:
            return None
        return next((text for text in self._iterate_texts() if separators.intersection(text)), None)

    def convert_cells(self, decimal: str) -> np.ndarray:
        """Return floats for numbers and booleans, else labels; missing values are NaN or None."""
        if decimal not in self.decimal_marks:
            labels = self.cells.normalized_texts
            present_labels = {
                cell: text for cell, text in labels.items() if text not in self.missing
            }
            if present_labels and all(
                text.lower() in _BOOLEAN_VALUES for text in present_labels.values()
            ):
                booleans = {
                    cell: _BOOLEAN_VALUES[text.lower()] for cell, text in present_labels.items()
                }
                return np.array(list(map(booleans.get, self.cells)), dtype=float)
            return np.array(list(map(present_labels.get, self.cells)), dtype=object)
        translation_table = str.maketrans(decimal, ".", f"{_THOUSANDS_SEPARATORS[decimal]} '")

        def parse_number(cell: Any) -> float:
            if not isinstance(cell, str):
                return cell
            text = _normalize_numeric_text(cell)
            return (
                np.nan if text in self.missing_markers else float(text.translate(translation_table))
            )

        values = self.parsed_floats
        if values is None or not self._is_float_parsable(decimal):
            values = np.fromiter(map(parse_number, self.cells), float)
        # A missing-value sentinel such as -999 is matched by value, regardless of its format.
        for sentinel in filter(_NUMBER_PATTERNS[decimal].fullmatch, self.missing):
            values[values == float(sentinel.translate(translation_table))] = np.nan
        if exceeds_float_precision(values):
            with suppress(ValueError):
                return self._read_integers(np.isnan(values), translation_table)
        return values

    def _read_integers(
        self, is_missing: np.ndarray, translation_table: Mapping[int, Any]
    ) -> np.ndarray:
        """Return the cells as Python integers, because floats would merge long codes."""
        pairs = zip(self.cells, is_missing, strict=True)
        integers = [
            np.nan
            if is_missing_cell
            else int(_normalize_numeric_text(c).translate(translation_table))
            for c, is_missing_cell in pairs
        ]
        return np.array(integers, dtype=object)


def convert_to_levels(
    cells: CellBuffer, levels: Collection[str], missing: Collection[str]
) -> np.ndarray:
    """Return the cells as text, spelled as in `levels`; a level is never a missing value."""
    exact_levels = {level: level for level in levels}
    labels = dict.fromkeys(missing) | {normalize_cell(level): level for level in levels}
    texts = cells.normalized_texts
    values = {cell: exact_levels.get(cell, labels.get(text, text)) for cell, text in texts.items()}
    return np.array(list(map(values.get, cells)), dtype=object)


def _create_column_parser(cells: CellBuffer, missing: Collection[str]) -> _ColumnParser:
    """Return a parser for `cells`, with currency formats removed if they use one currency."""
    column = _ColumnParser(cells, missing)
    if column.decimal_marks:
        return column
    texts, amounts = {}, []
    for cell in cells.normalized_texts:
        if isinstance(cell, str):
            text = texts[cell] = _normalize_numeric_text(cell)
            if text not in column.missing_markers:
                if not _AMOUNT_PATTERN.fullmatch(text):
                    return column
                amounts.append(text)
    if not any(map(_is_amount, amounts)):
        return column
    currencies = set(re.findall(_CURRENCY_PATTERN, "".join(amounts)))
    if len(currencies) > 1:
        return column
    simplified = _ColumnParser(
        CellBuffer(_simplify_amount(texts[c]) if c in texts else c for c in cells), missing
    )
    return simplified if simplified.decimal_marks else column


def convert_columns(
    cells: Mapping[str, CellBuffer],
    *,
    decimal: str | None,
    missing: Collection[str],
    assume_decimal_point: bool,
) -> dict[str, np.ndarray]:
    """Convert each column to numbers if all its cells are numeric or missing, else to labels.

    Args:
        cells: The cells of each column, by name.
        decimal: The decimal mark, or None to infer it from the cells.
        missing: The strings that denote a missing value.
        assume_decimal_point: Whether 1.234 is a fraction if no cell determines the decimal mark.

    Raises:
        ValueError: If a value depends on the decimal mark, and the cells do not determine the mark.
    """
    columns = {name: _create_column_parser(column, missing) for name, column in cells.items()}
    non_numeric_names = [name for name, column in columns.items() if not column.decimal_marks]
    if "NA" not in missing and any(has_ambiguous_na(cells[name]) for name in non_numeric_names):
        # `missing` keeps NA as a code in that column; among numbers it is still a missing value.
        for name in non_numeric_names:
            if (column := _create_column_parser(cells[name], {*missing, "NA"})).decimal_marks:
                columns[name] = column
    if decimal is not None:
        return {name: column.convert_cells(decimal) for name, column in columns.items()}
    columns_by_mark = {
        min(c.decimal_marks): name for name, c in columns.items() if len(c.decimal_marks) == 1
    }
    if len(columns_by_mark) > 1:
        raise ValueError(
            f"column {columns_by_mark['.']!r} has decimal points but {columns_by_mark[',']!r} has "
            f"decimal commas; {_DECIMAL_OPTION_HINT}"
        )
    if not columns_by_mark:
        for name, column in columns.items():
            if text := column.find_ambiguous_number(assume_decimal_point):
                raise ValueError(
                    f"column {name!r} contains {text!r}, where the mark may separate decimals or "
                    f"thousands; {_DECIMAL_OPTION_HINT}"
                )
    return {
        name: column.convert_cells(min(columns_by_mark, default="."))
        for name, column in columns.items()
    }
