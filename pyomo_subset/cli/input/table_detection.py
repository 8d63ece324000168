"""Locate the header and data among a file's rows, and skip titles, footnotes and totals."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, dropwhile, islice

import numpy as np
import pandas as pd

from pyomo_subset.cli.input.cells import CellBuffer, is_text, normalize_cell
from pyomo_subset.cli.input.headers import (
    CellRow,
    NumberedRow,
    count_subheaders,
    find_filled_columns,
    find_header,
    omits_row_label_name,
)

SAMPLE_ROW_COUNT = 200
_CHUNK_ROW_COUNT = 512
_MAX_SUMMARY_ROWS = 3
_SUMMARY_LABEL_PATTERN = re.compile(
    r"(grand |sub)?(totals?|sum|summe|gesamt|mean|average|合計)\W*", re.I
)


@dataclass(frozen=True)
class TableLayout:
    """The cells by column name, where "" is an unnamed first column as pandas and R write it."""

    columns: dict[str, CellBuffer]
    last_lines: list[NumberedRow]
    notes: list[str]


def find_header_line(rows: Iterable[CellRow], expected_names: Collection[str] = ()) -> int:
    """Return the line number of the header among `rows`."""
    return find_header(_read_sample(_enumerate_nonempty_rows(rows)), expected_names)


def _enumerate_nonempty_rows(rows: Iterable[CellRow]) -> Iterator[NumberedRow]:
    for line in enumerate(rows, 1):
        for cell in line[1]:  # Several times as fast as `any`, because the first cell decides.
            if str(cell).strip():
                yield line
                break


def _read_sample(lines: Iterator[NumberedRow]) -> list[NumberedRow]:
    if len(sample := list(islice(lines, SAMPLE_ROW_COUNT))) < 2:
        raise ValueError("the file has no rows of data")
    return sample


def find_table(
    rows: Iterable[CellRow],
    header_row: int | None,
    data_row: int | None,
    missing: Collection[str],
    expected_names: Collection[str] = (),
) -> TableLayout:
    """Return the table in `rows`, which are consumed in chunks to limit memory use."""
    lines = _enumerate_nonempty_rows(rows)
    sample = _read_sample(lines)
    header_line = header_row or find_header(sample, expected_names)
    if data_row is not None and data_row <= header_line:
        raise ValueError(f"--data-row {data_row} must be below the header on line {header_line}")
    lines = dropwhile(lambda line: line[0] < header_line, chain(sample, lines))
    header_lines, chunk = list(islice(lines, 1)), list(islice(lines, _CHUNK_ROW_COUNT))
    if not chunk or header_lines[0][0] != header_line:
        raise ValueError(f"--header-row {header_line} is empty or has no rows below it")
    notes = []
    if sample[0][0] < header_line:
        notes.append(f"used line {header_line} as the header and skipped the lines above it")
    if data_row is None:
        subheader_count = count_subheaders(chunk[:SAMPLE_ROW_COUNT], missing)
        notes += [
            f"skipped line {n}, which has no numbers, as a row of units"
            for n, _ in chunk[:subheader_count]
        ]
    elif (subheader_count := sum(line_number < data_row for line_number, _ in chunk)) == len(chunk):
        raise ValueError(f"--data-row {data_row} is past the last row, or too far from the header")
    subheaders, chunk = chunk[:subheader_count], chunk[subheader_count:]
    names = _build_names(header_lines[0][1], subheaders, chunk)
    columns = [CellBuffer() for _ in names]
    while len(next_chunk := list(islice(lines, _CHUNK_ROW_COUNT))) == _CHUNK_ROW_COUNT:
        _append_chunk(columns, chunk, header_line)
        chunk = next_chunk
    chunk += next_chunk
    while len(chunk) > 1 and len(names) > 1 and _is_footnote(chunk[-1][1]):
        notes.append(f"skipped the footnote on line {chunk.pop()[0]}")
    _append_chunk(columns, chunk, header_line)
    return TableLayout(
        _map_columns_by_name(names, columns, header_line), chunk[-_MAX_SUMMARY_ROWS:], notes
    )


def _build_names(
    header: CellRow, subheaders: list[NumberedRow], chunk: list[NumberedRow]
) -> list[str]:
    """Return the column names; a duplicate name is suffixed with its cells in `subheaders`."""
    names = [
        normalize_cell(cell) for cell in header[: max(find_filled_columns(header), default=0) + 1]
    ]
    if omits_row_label_name(header, [row for _, row in chunk]):
        names.insert(0, "")
    counts = Counter(names)
    for index, name in enumerate(names):
        if name and counts[name] > 1:
            suffixes = (normalize_cell(row[index]) for _, row in subheaders if index < len(row))
            names[index] = normalize_cell(" ".join([name, *suffixes]))
    return names


def _is_footnote(row: CellRow) -> bool:
    filled_columns = find_filled_columns(row)
    return len(filled_columns) == 1 and is_text(row[min(filled_columns)])


def _append_chunk(columns: list[CellBuffer], chunk: list[NumberedRow], header_line: int) -> None:
    width = len(columns)
    for line_number, row in chunk:
        if len(row) != width and (len(row) < width or find_filled_columns(row[width:])):
            raise ValueError(
                f"line {line_number} has {len(row)} fields but the header on line {header_line} "
                f"names {width}; correct that line, or specify --delimiter or --header-row"
            )
    for column, cells in zip(columns, zip(*[row for _, row in chunk], strict=False), strict=False):
        column.extend(cells)


def _map_columns_by_name(
    names: list[str], columns: list[CellBuffer], header_line: int
) -> dict[str, CellBuffer]:
    columns_by_name: dict[str, CellBuffer] = {}
    for column_number, (name, cells) in enumerate(zip(names, columns, strict=True), 1):
        if not name and not any(map(normalize_cell, cells)):
            continue
        if not name and columns_by_name:
            raise ValueError(
                f"column {column_number} has no name on line {header_line}; add a name"
            )
        if name in columns_by_name:
            raise ValueError(f"two columns are named {name!r} on line {header_line}; rename one")
        columns_by_name[name] = cells
    return columns_by_name


def find_first_summary_row(
    frame: pd.DataFrame, last_lines: list[NumberedRow], needs_label: bool = False
) -> int | None:
    """Return the index of the first trailing row of column totals or means, or None."""
    numbers = frame.select_dtypes("number").to_numpy()
    for row_index, (_, row) in enumerate(last_lines, len(frame) - len(last_lines)):
        has_summary_label = any(
            _SUMMARY_LABEL_PATTERN.fullmatch(normalize_cell(cell)) for cell in row
        )
        if row_index < 3 or not (
            has_summary_label or (row_index == len(frame) - 1 and not needs_label)
        ):
            continue
        is_nonzero = np.isfinite(numbers[row_index]) & (numbers[row_index] != 0)
        values = numbers[row_index, is_nonzero]
        columns = [numbers[:row_index, index] for index in is_nonzero.nonzero()[0]]
        totals = np.array([np.nansum(column) for column in columns])
        counts = np.array([max(1, np.count_nonzero(np.isfinite(column))) for column in columns])
        is_total = np.isclose(values, totals, rtol=1e-3, atol=0)
        is_mean = np.isclose(values, totals / counts, rtol=1e-3, atol=0)
        if has_summary_label and (is_total.any() or (is_nonzero.any() and is_mean.all())):
            return row_index
        if row_index == len(frame) - 1 and is_nonzero.sum() > 1 and is_total.all():
            return row_index
    return None
