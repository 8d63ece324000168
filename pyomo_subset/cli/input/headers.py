"""Detect the header of a table in its first lines, and any subheader lines below it."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from itertools import chain
from typing import Any

from pyomo_subset.cli.input.cells import MISSING_MARKERS, is_number, is_text, normalize_cell

_LOOKAHEAD_ROW_COUNT = 20
_MAX_SUBHEADERS = 3
_YEAR_PATTERN = re.compile(r"(?:19|20)\d\d|2100")

CellRow = Sequence[Any]
# The line number and cells of a non-empty row.
NumberedRow = tuple[int, CellRow]


def find_filled_columns(row: CellRow) -> set[int]:
    """Return the indexes of the cells that are not blank."""
    return {index for index, cell in enumerate(row) if str(cell).replace("\0", "").strip()}


def find_header(sample: list[NumberedRow], expected_names: Collection[str] = ()) -> int:
    """Return the first line number that has all `expected_names`, if there is one.

    Otherwise return the first that names every mostly filled column, except the first.
    """
    for line_number, row in sample[:-1] if expected_names else ():
        if set(map(normalize_cell, row)).issuperset(expected_names):
            return line_number
    filled_columns = [find_filled_columns(row) for _, row in sample]
    counts = Counter(chain.from_iterable(filled_columns))
    max_count = max(counts.values(), default=0)
    data_columns = sorted(index for index, count in counts.items() if 2 * count >= max_count)
    if len(data_columns) < 2:
        raise ValueError(
            "the file parses as a single column; specify its separator with --delimiter"
        )
    rows = [row for _, row in sample]
    for index, (line_number, row) in enumerate(sample[:-1]):
        following_rows = rows[index + 1 : index + 1 + _LOOKAHEAD_ROW_COUNT]
        if omits_row_label_name(row, following_rows) and not _is_header(
            following_rows[0], following_rows[1:]
        ):
            if _is_header(["", *row], following_rows):
                return line_number
        elif filled_columns[index].issuperset(data_columns[1:]):
            break
    else:
        index = 0
    if not _is_header(rows[index], rows[index + 1 : index + _LOOKAHEAD_ROW_COUNT]):
        raise ValueError(
            f"found no header above the data on line {sample[index][0]}; name each column, "
            "or specify the header line with --header-row"
        )
    return sample[index][0]


def omits_row_label_name(header: CellRow, following_rows: Sequence[CellRow]) -> bool:
    """Return whether `header` has no field for a first column of row labels, as R writes it."""
    if len(find_filled_columns(header)) != len(header):
        return False
    if any(len(row) != len(header) + 1 for row in following_rows):
        return False
    labels = [normalize_cell(row[0]) for row in following_rows]
    # An empty last field is a trailing separator, and a column of fractions is data.
    return (
        any(normalize_cell(row[-1]) for row in following_rows)
        and len(set(labels)) == len(labels)
        and sum(is_number(label) and not label.isdecimal() for label in labels) <= len(labels) / 2
    )


def _is_header(row: CellRow, following_rows: Sequence[CellRow]) -> bool:
    if not following_rows:
        return False
    is_numeric = partial(_is_numeric_column, following_rows)
    if any(map(is_numeric, range(max(map(len, following_rows))))):
        return any(is_text(cell) and is_numeric(index) for index, cell in enumerate(row))
    return sum(map(is_text, row)) > min(sum(map(is_text, other)) for other in following_rows)


def _is_numeric_column(rows: Sequence[CellRow], index: int) -> bool:
    """Return whether column `index` has numeric cells, and at least as many as text cells."""
    cells = [row[index] for row in rows if index < len(row)]
    return sum(map(is_number, cells)) >= max(1, sum(map(is_text, cells)))


def count_subheaders(lines: list[NumberedRow], missing: Collection[str]) -> int:
    """Return how many leading `lines`, which follow the header, contain units instead of data.

    Raises:
        ValueError: If a line is ambiguous, such as a line of years.
    """
    rows = [row for _, row in lines]
    for subheader_count, (line_number, row) in enumerate(
        lines[: min(_MAX_SUBHEADERS, len(lines) - 1)]
    ):
        following_rows = rows[subheader_count + 1 :]
        is_numeric = partial(_is_numeric_column, following_rows[:_LOOKAHEAD_ROW_COUNT])
        texts = {i: text for i, cell in enumerate(row) if (text := normalize_cell(cell))}
        texts = {
            i: text
            for i, text in texts.items()
            if text not in missing and text not in MISSING_MARKERS
        }
        number_indexes = {index for index, text in texts.items() if is_number(text)}
        if not number_indexes and any(map(is_numeric, texts)):
            continue
        text_indexes = {
            index for index, text in texts.items() if is_text(text) and is_numeric(index)
        }
        if number_indexes and (
            len(text_indexes) >= len(number_indexes)
            or _contains_only_years(row, number_indexes, following_rows)
        ):
            examples = ", ".join(
                repr(texts[index]) for index in sorted(number_indexes | text_indexes)[:4]
            )
            raise ValueError(
                f"line {line_number} ({examples}) may be a second header row; skip it with "
                f"--data-row {lines[subheader_count + 1][0]}, or fit it as data with "
                f"--data-row {line_number}"
            )
        return subheader_count
    return min(_MAX_SUBHEADERS, len(lines) - 1)


def _contains_only_years(
    row: CellRow, columns: set[int], following_rows: Sequence[CellRow]
) -> bool:
    """Return whether `row` has a year in each of `columns`, unlike the data below it."""

    def has_years(cells: CellRow) -> bool:
        return all(
            i < len(cells) and _YEAR_PATTERN.fullmatch(normalize_cell(cells[i])) for i in columns
        )

    # The next lines may be header rows too.
    data = following_rows[_MAX_SUBHEADERS - 1 :] or following_rows
    return has_years(row) and not any(map(has_years, data))
