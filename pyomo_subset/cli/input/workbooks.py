"""Read the rows of a workbook's sheet, with a merged cell's value in every cell that it covers."""

import inspect
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

from pyomo_subset.cli.input.cells import is_number
from pyomo_subset.cli.input.headers import find_filled_columns
from pyomo_subset.cli.input.table_detection import SAMPLE_ROW_COUNT

_ODS_TABLE_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"

SheetRows = list[list[Any]]
# The first and the last cell, each as (row, column) from 0.
CellRange = tuple[tuple[int, int], tuple[int, int]]


def read_sheet(path: Path, sheet_name: str | None) -> tuple[SheetRows, list[CellRange]]:
    """Return the rows and merged ranges of `sheet_name`, or of the only sheet with a table."""
    is_ods = path.suffix.lower() == ".ods"
    try:
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        # The releases for Python 3.10 lack this option, and always load merged cells.
        has_option = "load_merged_cells" in inspect.signature(workbook.get_sheet_by_name).parameters
        options = {"load_merged_cells": not is_ods} if has_option else {}
        sheets = {
            item.name: workbook.get_sheet_by_name(item.name, **options)
            for item in workbook.sheets_metadata
            if item.typ == SheetTypeEnum.WorkSheet
        }
        sheet = sheets[_select_sheet(path, sheets, sheet_name)]
        ranges = list(_read_ods_ranges(path, sheet.name)) if is_ods else sheet.merged_cell_ranges
    except (CalamineError, zipfile.BadZipFile, KeyError, ElementTree.ParseError) as error:
        raise ValueError(f"{path} cannot be read as a workbook: {error}") from None
    return sheet.to_python(skip_empty_area=False), ranges or []


def _select_sheet(path: Path, sheets: dict[str, Any], sheet_name: str | None) -> str:
    names = [name for name, sheet in sheets.items() if sheet.height]
    if not names:
        raise ValueError("the file has no rows of data")
    if sheet_name is None:
        # A sheet that contains only notes is not a candidate.
        names = [name for name in names if _contains_table(sheets[name])] or names
        sheet_name = names[0] if len(names) == 1 else None
    if sheet_name is None or sheet_name not in names:
        raise ValueError(f"{path} has the sheets {names}; choose one with --sheet")
    return sheet_name


def _contains_table(sheet: Any) -> bool:
    rows = sheet.to_python(nrows=SAMPLE_ROW_COUNT)
    return sheet.width > 1 and sum(any(map(is_number, row)) for row in rows) > 1


def _read_ods_ranges(path: Path, sheet_name: str) -> Iterator[CellRange]:
    """Yield the merged ranges of an OpenDocument sheet, which Calamine does not report."""

    def get_count(element: ElementTree.Element, attribute: str) -> int:
        # pandas writes a span of 0 for the first column.
        return max(1, int(element.get(f"{_ODS_TABLE_NAMESPACE}number-{attribute}", 1)))

    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as content:
        row, current_name = 0, None
        for event, element in ElementTree.iterparse(content, ("start", "end")):
            if (event, element.tag) == ("start", f"{_ODS_TABLE_NAMESPACE}table"):
                row, current_name = 0, element.get(f"{_ODS_TABLE_NAMESPACE}name")
            if (event, element.tag) != ("end", f"{_ODS_TABLE_NAMESPACE}table-row"):
                continue
            column = 0
            for cell in element if current_name == sheet_name else ():
                height, width = get_count(cell, "rows-spanned"), get_count(cell, "columns-spanned")
                if height * width > 1:
                    yield (row, column), (row + height - 1, column + width - 1)
                column += get_count(cell, "columns-repeated")
            row += get_count(element, "rows-repeated")
            element.clear()


def fill_merged_rows(rows: SheetRows, ranges: list[CellRange]) -> None:
    """Copy each merged value down the first column of its range.

    An empty row stays empty: it is the lower half of a record or a title that spans two rows.
    No value is overwritten, because the ranges that pandas writes to `.ods` files are too large.
    """
    for (top, left), (bottom, _) in ranges:
        for index in range(top + 1, min(bottom + 1, len(rows))):
            row = rows[index]
            if left >= len(row) or row[left] != "":
                break
            if any(cell != "" for cell in row):
                row[left] = rows[top][left]


def fill_merged_columns(rows: SheetRows, ranges: list[CellRange], header_line: int) -> None:
    """Copy each merged value across its range, in the rows below the header.

    A row with a single value is a heading or a footnote, and is not filled.
    """
    for (top, left), (bottom, right) in ranges:
        for row in rows[max(top, header_line) : bottom + 1] if right > left else ():
            if len(find_filled_columns(row)) > 1:
                for column in range(left + 1, min(right + 1, len(row))):
                    if row[column] != "":
                        break
                    row[column] = row[left]
