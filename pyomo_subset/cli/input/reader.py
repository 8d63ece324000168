"""Read a delimited text file, a workbook or a Parquet file into a DataFrame."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from pyomo_subset.cli.input.cells import (
    MISSING_MARKERS,
    CellBuffer,
    convert_columns,
    convert_to_levels,
    has_ambiguous_na,
    match_column_name,
    normalize_cell,
)
from pyomo_subset.cli.input.parquet import PARQUET_SUFFIXES, read_parquet
from pyomo_subset.cli.input.table_detection import (
    find_first_summary_row,
    find_header_line,
    find_table,
)
from pyomo_subset.cli.input.text_files import open_rows

_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}


@dataclass(frozen=True)
class ParsedTable:
    """The table parsed from a file.

    Attributes:
        notes: A message for each non-empty line that was omitted from `frame`.
        ambiguous_columns: The columns in which NA was parsed as missing, but may be a code.
    """

    frame: pd.DataFrame
    notes: tuple[str, ...]
    ambiguous_columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class ExpectedColumns:
    """The columns that a saved fit reads, by normalized name.

    Attributes:
        levels: The fitted levels of each column that must stay text, so that 01 is not 1.
    """

    names: tuple[str, ...]
    levels: Mapping[str, Collection[str]]


def read_table(
    path: str | Path,
    *,
    delimiter: str | None = None,
    quote: str | None = None,
    escape: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    header_row: int | None = None,
    data_row: int | None = None,
    sheet: str | None = None,
    missing: Collection[str] | None = None,
    expected: ExpectedColumns | None = None,
) -> ParsedTable:
    """Read the table in a file. Its rows are labelled from 1, or by an unnamed first column.

    Args:
        path: A delimited text file, which may be compressed, a workbook or a Parquet file.
        delimiter: The field separator; detected by default.
        quote: The quote character; detected by default.
        escape: The character that escapes a quote or a separator; detected by default.
        decimal: "." or ","; inferred from the numbers by default.
        encoding: The text encoding.
        header_row: The 1-based line number of the column names; detected by default.
        data_row: The first line of data; by default the first below the header and its units.
        sheet: The sheet of a workbook; required if several sheets contain a table.
        missing: The strings that denote a missing value, besides ""; by default `MISSING_MARKERS`.
        expected: The columns of rows to predict. Their names identify the header.

    Raises:
        ValueError: If the file is ambiguous or is not a table. The message names the remedy.
    """
    path = Path(path)
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return _label_parquet_rows(read_parquet(path, missing or ()))
    missing_markers = MISSING_MARKERS if missing is None else {"", *missing}
    names, levels = (expected.names, expected.levels) if expected else ((), {})
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        from pyomo_subset.cli.input.workbooks import (
            fill_merged_columns,
            fill_merged_rows,
            read_sheet,
        )

        rows, ranges = read_sheet(path, sheet)
        fill_merged_rows(rows, ranges)
        header_row = header_row or find_header_line(rows, names)
        fill_merged_columns(rows, ranges, header_row)
        layout = find_table(rows, header_row, data_row, missing_markers, names)
    else:
        with open_rows(path, encoding, delimiter, quote, escape, names) as reader:
            layout = find_table(reader, header_row, data_row, missing_markers, names)
            delimiter = reader.dialect.delimiter
    cells, notes = layout.columns, layout.notes
    row_labels = cells.pop("", None)
    levels = {match_column_name(name, list(cells)): items for name, items in levels.items()}

    def convert(cells: Mapping[str, CellBuffer]) -> dict[str, Any]:
        columns = convert_columns(
            {name: column for name, column in cells.items() if name not in levels},
            decimal=decimal,
            missing=missing_markers,
            assume_decimal_point=delimiter not in (";", "\t"),
        )
        for name in cells.keys() & levels.keys():
            columns[name] = convert_to_levels(cells[name], levels[name], missing_markers)
        return {name: columns[name] for name in cells}

    frame = pd.DataFrame(convert(cells))
    # In a grid of rows to predict, the last one may well be the sum of the others.
    needs_label = expected is not None
    if summary_index := find_first_summary_row(frame, layout.last_lines, needs_label):
        notes.append(
            f"skipped the totals from line {layout.last_lines[summary_index - len(frame)][0]} on"
        )
        # The label "Total" may have been the only non-numeric cell of its column.
        cells = {name: CellBuffer(islice(column, summary_index)) for name, column in cells.items()}
        frame = pd.DataFrame(convert(cells))
    index: Any = pd.RangeIndex(1, len(frame) + 1)
    if row_labels is not None:
        notes.append("used the unnamed first column as the row labels")
        texts = map(normalize_cell, islice(row_labels, len(frame)))
        index = [int(text) if text.isdecimal() and len(text) < 100 else text for text in texts]
    text_columns = [] if missing is not None else frame.select_dtypes(exclude="number").columns
    ambiguous_columns = tuple(name for name in text_columns if has_ambiguous_na(cells[name]))
    return ParsedTable(frame.set_axis(index), tuple(notes), ambiguous_columns)


def _label_parquet_rows(frame: pd.DataFrame) -> ParsedTable:
    if frame.index.equals(pd.RangeIndex(len(frame))) and frame.index.name is None:
        return ParsedTable(frame.set_axis(pd.RangeIndex(1, len(frame) + 1)), ())
    if None not in frame.index.names:
        # A named index is a column, as it is when the same table is saved as text.
        return _label_parquet_rows(frame.reset_index(allow_duplicates=True))
    return ParsedTable(frame, ("used the stored pandas index as the row labels",))
