"""`pyomo-subset predict`: apply a saved fit to the rows of a file."""

import argparse
import csv
import io
import math
import sys
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import pyomo_subset as ps
from pyomo_subset.cli import options, output
from pyomo_subset.cli.input.cells import is_number, normalize_cell
from pyomo_subset.cli.input.reader import ExpectedColumns
from pyomo_subset.errors import create_unknown_name_error, format_names
from pyomo_subset.runtime.atomic_file import write_atomically

# A spreadsheet evaluates a cell that starts with one of these.
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_EXAMPLES = """examples:
  pyomo-subset select cars.csv --target mpg --save fit.json
  pyomo-subset predict fit.json new_cars.csv --index name --output predictions.csv
"""


def add_parser(subcommands: Any) -> None:
    """Add the `predict` parser to `subcommands`."""
    parser = subcommands.add_parser(
        "predict",
        help="predict a table's rows with a saved fit",
        description="Write each row's label and prediction as CSV. Rows are numbered from 1 below "
        "the header,\nunless --index names a column of labels.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("fit", type=Path, metavar="FIT", help="a file from --save or Fit.save")
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="delimited text, a workbook or Parquet"
    )
    parser.add_argument("--index", metavar="NAME", help="the column that labels the rows")
    parser.add_argument(
        "--offset", metavar="NAME", help="a family's offset column; by default the fitted one"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="by default standard output")
    options.add_file_arguments(parser)
    parser.set_defaults(run_command=run_command)


def run_command(arguments: argparse.Namespace) -> None:
    """Load the fit, read the file, and write the predictions."""
    output.check_output_file("--output", arguments.output, arguments.file, arguments.fit)
    fit = ps.load_fit(arguments.fit)
    offset = _resolve_offset(fit, arguments.offset)
    levels = fit.schema.get_input_levels(fit.selected_columns)
    if offset is not None:
        levels.setdefault(offset, None)
    elif offset_schema := fit.schema.offset_schema:
        levels = offset_schema.get_input_levels([0]) | levels
    names = {normalize_cell(name): name for name in levels}
    text_levels = {text: levels[name] for text, name in names.items() if levels[name] is not None}
    if arguments.index is not None and normalize_cell(arguments.index) not in names:
        text_levels[normalize_cell(arguments.index)] = ()
    expected = ExpectedColumns(tuple(names), text_levels)
    frame = options.read_file(arguments.file, arguments, expected).frame
    labels = frame.index.rename("row") if frame.index.nlevels == 1 else frame.index
    columns = {normalize_cell(name): name for name in frame.columns}
    if arguments.index is not None:
        if (index_name := columns.get(normalize_cell(arguments.index))) is None:
            raise create_unknown_name_error("--index", arguments.index, frame.columns)
        labels = pd.Index(frame[index_name].convert_dtypes())
    if missing_names := [text for text in names if text not in columns]:
        raise ValueError(
            f"{arguments.file} lacks the fit's columns {format_names(missing_names)}; it has "
            f"{format_names(frame.columns)}"
        )
    if len(names) < len(levels):
        raise ValueError("the fit's column names differ only in type or spacing; rename them")
    if names:
        new_names = pd.Index(list(levels), tupleize_cols=False)
        frame = frame[[columns[text] for text in names]].set_axis(new_names, axis=1)
    predictions = fit.predict(frame, **{} if offset is None else {"offset": offset})
    if nan_count := int(np.isnan(predictions).sum()):
        output.print_note(
            f"{nan_count} of {len(frame)} rows have no prediction, first row "
            f"{labels[np.isnan(predictions).argmax()]}: a value is missing, or the fit is "
            "undefined there"
        )
    text = _format_csv(labels, predictions)
    if arguments.output:
        write_atomically(arguments.output, text.encode())
    else:
        sys.stdout.write(text)


def _resolve_offset(fit: ps.Fit, name: str | None) -> str | None:
    """Return the name of the offset's column; None if the fit needs none or computes its own."""
    if name is not None and not isinstance(fit, ps.GLMFit):
        raise ValueError("--offset needs a binomial or Poisson fit; remove it")
    name = fit.schema.offset_column if name is None else name
    if name is None and fit.schema.has_offset and fit.schema.offset_variable is None:
        raise ValueError("the fit has an offset; name its column with --offset")
    return name


def _format_csv(labels: pd.Index, predictions: np.ndarray) -> str:
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow([_format_label(labels.name or "row"), "prediction"])
    cells = ("" if math.isnan(value) else repr(value) for value in predictions.tolist())
    writer.writerows(zip(map(_format_label, labels), cells, strict=True))
    return stream.getvalue()


def _format_label(label: Hashable) -> Any:
    """Return a label as a cell, after an apostrophe if a spreadsheet would evaluate it."""
    if type(label) is int:
        return label
    text = "" if pd.isna(label) is True else normalize_cell(label)
    return f"'{text}" if text.startswith(_FORMULA_PREFIXES) and not is_number(text) else text
