"""The arguments that the commands share: file parsing options and the regression's definition."""

import argparse
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyomo_subset.cli.input.cells import match_column_name
from pyomo_subset.cli.input.reader import ExpectedColumns, ParsedTable, read_table
from pyomo_subset.cli.output import print_note
from pyomo_subset.data.input.response import FAMILY_NAMES
from pyomo_subset.data.input.tables import convert_to_vector
from pyomo_subset.data.request import build_specification
from pyomo_subset.data.transforms.quoting import split_unquoted
from pyomo_subset.errors import create_unknown_name_error, format_names

_DECIMAL_MARKS = {"point": ".", "comma": ",", ".": ".", ",": ","}
_DELIMITERS = {"tab": "\t", r"\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def add_table_command(subcommands: Any, name: str, **help_texts: str) -> argparse.ArgumentParser:
    """Add and return the parser of a command that fits a regression to one file."""
    parser = subcommands.add_parser(
        name,
        usage="%(prog)s FILE (--target NAME | --formula FORMULA) [options]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        **help_texts,
    )
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="delimited text, a workbook or Parquet"
    )
    add_model_arguments(parser)
    return parser


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that disambiguate the file format, for `read_regression`."""
    group = parser.add_argument_group("file format (required only if an error message names one)")
    group.add_argument("--delimiter", type=_parse_delimiter, help="a character, or tab or space")
    group.add_argument("--quote", type=_parse_character, help="the quote character")
    group.add_argument("--escape", type=_parse_character, help="the escape character, such as \\")
    group.add_argument(
        "--decimal", choices=_DECIMAL_MARKS, metavar="{point,comma}", help="the decimal mark"
    )
    group.add_argument("--encoding", default="utf-8-sig", help="if not UTF-8: cp1252, utf-16, ...")
    group.add_argument("--header-row", type=int, metavar="LINE", help="the line of column names")
    group.add_argument("--data-row", type=int, metavar="LINE", help="the first line of data")
    group.add_argument("--sheet", help="the sheet of a workbook")
    group.add_argument(
        "--missing",
        action="append",
        metavar="TEXT",
        help="a missing-value marker besides an empty cell, replacing NA, ?, null, etc.; "
        "may be repeated; '' means only an empty cell",
    )


def read_file(
    path: Path, arguments: argparse.Namespace, expected: ExpectedColumns | None = None
) -> ParsedTable:
    """Read a file with the options of `add_file_arguments`, and report the skipped lines."""
    table = read_table(
        path,
        delimiter=arguments.delimiter,
        quote=arguments.quote,
        escape=arguments.escape,
        decimal=_DECIMAL_MARKS.get(arguments.decimal),
        encoding=arguments.encoding,
        header_row=arguments.header_row,
        data_row=arguments.data_row,
        sheet=arguments.sheet,
        missing=arguments.missing,
        expected=expected,
    )
    for text in table.notes:
        print_note(text)
    return table


def read_regression(path: Path, arguments: argparse.Namespace) -> tuple[Any, Any, dict]:
    """Read a file into an entry point's `X`, `y` and options."""
    table = read_file(path, arguments)
    X, y, options = build_regression_inputs(table.frame, arguments)
    if table.ambiguous_columns:
        specification = build_specification(
            X,
            y,
            {name: options.get(name) for name in ("weights", "offset")},
            options.get("exclude", []),
        )
        referenced_names = {
            name for term in specification.products for variable in term for name in variable.inputs
        }
        referenced_names.update(*(variable.inputs for variable in specification.fixed_variables))
        if names := [name for name in table.ambiguous_columns if name in referenced_names]:
            raise ValueError(
                f"in column {format_names(names)} of {path}, NA may be a code like the others or a "
                "missing value; pass --missing '' if it is a code, or --missing NA if it is not"
            )
    return X, y, options


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the response and the options of every entry point, for `build_regression_inputs`."""
    group = parser.add_argument_group(
        "the regression", "NAMES are separated by spaces or commas, and may be given repeatedly."
    )
    response = group.add_mutually_exclusive_group()
    response.add_argument("--target", metavar="NAME", help="the column to predict from the others")
    response.add_argument("--formula", help="instead of --target: 'log(y) ~ (a + b + C(c))**2'")
    name_list_options: dict[str, Any] = {"nargs": "+", "metavar": "NAMES", "default": []}
    group.add_argument(
        "--include", action="extend", help="always select these", **name_list_options
    )
    group.add_argument(
        "--exclude", action="extend", help="ignore these columns", **name_list_options
    )
    group.add_argument(
        "--categorical", action="extend", help="treat these as factors", **name_list_options
    )
    group.add_argument(
        "--factors",
        choices=("whole", "levels"),
        default="whole",
        help="select a factor whole (the default) or level by level",
    )
    group.add_argument(
        "--group",
        "--groups",
        action="append",
        help="select all of these or none",
        **name_list_options,
    )
    group.add_argument(
        "--requires",
        action="append",
        default=[],
        metavar="CHILD=PARENTS",
        help="select CHILD only with its PARENTS; these rules add to a formula's hierarchy",
    )
    hierarchy = group.add_mutually_exclusive_group()
    hierarchy.add_argument(
        "--hierarchy",
        choices=("strong", "weak", "none"),
        help="an interaction needs all its parents (the default), one of them, or none",
    )
    hierarchy.add_argument(
        "--no-hierarchy",
        action="store_const",
        const="none",
        dest="hierarchy",
        help="the same as --hierarchy none",
    )
    group.add_argument("--min-size", type=int, metavar="K", help="at least K slopes")
    group.add_argument("--max-size", type=int, metavar="K", help="at most K slopes")
    group.add_argument("--weights", metavar="NAME", help="the column of row weights")
    group.add_argument("--no-intercept", action="store_true", help="fit through the origin")
    group.add_argument("--index", metavar="NAME", help="the column that labels the rows")


def add_loss_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--family`, `--offset`, `--ridge` and `--variance`."""
    add_argument = parser.add_argument_group("the loss").add_argument
    add_argument(
        "--family",
        type=str.lower,
        choices=FAMILY_NAMES,
        help="binomial for a logistic regression, poisson for counts; by default least squares",
    )
    add_argument(
        "--offset",
        metavar="NAME",
        help="the column to add to a family's linear predictor, or 'log(NAME)' for an exposure",
    )
    add_argument("--ridge", type=float, metavar="R", help="the weight of a ridge term, such as 0.1")
    add_argument(
        "--variance",
        type=float,
        metavar="V",
        help="a known error variance or dispersion; for cp, by default the full model's",
    )


def add_run_arguments(parser: argparse.ArgumentParser) -> Any:
    """Add `--solver`, `--time-limit` and `--threads`, and return their group."""
    group = parser.add_argument_group("the search")
    group.add_argument("--solver", help="scip, highs, gurobi, ...; by default the built-in search")
    group.add_argument(
        "--time-limit",
        type=float,
        metavar="SECONDS",
        help="on timeout, report the best model found",
    )
    group.add_argument("--threads", type=int, metavar="N", help="by default all cores")
    return group


def build_regression_inputs(
    table: pd.DataFrame, arguments: argparse.Namespace
) -> tuple[Any, Any, dict]:
    """Return an entry point's `X`, `y` and shared options, omitting the unspecified options."""
    columns = list(table.columns)
    if arguments.index is not None:
        labels = table[_resolve_column("--index", arguments.index, columns)]
        table = table.drop(columns=labels.name).set_axis(pd.Index(labels.convert_dtypes()))
        columns.remove(labels.name)
    requires = {}
    for rule in arguments.requires:
        *child_parts, parents = split_unquoted(rule, "=")
        child = "=".join(child_parts)
        if not child or not parents:
            raise ValueError(f"--requires must be CHILD=PARENTS, such as a:b=a,b; got {rule!r}")
        requires[match_column_name(child, columns)] = _parse_names([parents], columns)
    options = {
        "include": _parse_names(arguments.include, columns),
        "exclude": _parse_names(arguments.exclude, columns),
        "categorical": _parse_names(arguments.categorical, columns),
        "requires": requires,
        "min_size": arguments.min_size,
        "groups": [_parse_names(group, columns) for group in arguments.group],
        "weights": arguments.weights and _resolve_column("--weights", arguments.weights, columns),
    }
    options = {name: value for name, value in options.items() if value}
    options.update(factors=arguments.factors, intercept=not arguments.no_intercept)
    if arguments.hierarchy:
        options["hierarchy"] = None if arguments.hierarchy == "none" else arguments.hierarchy
    if arguments.max_size is not None:
        options["max_size"] = arguments.max_size
    for name in ("family", "ridge", "variance"):
        if (value := getattr(arguments, name, None)) is not None:
            options[name] = value
    if arguments.formula is not None:
        response = split_unquoted(arguments.formula, "~")[0].strip().strip("`")
    elif arguments.target is not None:
        response = _resolve_column("--target", arguments.target, columns)
    else:
        raise ValueError(f"specify --formula, or --target with one of the columns {columns[:30]}")
    if arguments.family == "binomial" and response in columns:
        table = table.copy(deep=False)
        table[response] = _merge_letter_cases(table[response])
    if arguments.offset is not None:
        table, options["offset"] = _resolve_offset(table, arguments)
    if arguments.formula is not None:
        return arguments.formula, table, options
    return table, response, options


def _merge_letter_cases(response: pd.Series) -> pd.Series:
    """Return a text response as a factor whose levels, and their order, ignore letter case."""
    if pd.api.types.infer_dtype(response) != "string":
        return response
    spellings = {text.casefold(): text for text in sorted(response.dropna().unique())}
    levels = pd.CategoricalDtype([spellings[key] for key in sorted(spellings)])
    return response.str.casefold().map(spellings).astype(levels)


def _resolve_offset(table: pd.DataFrame, arguments: argparse.Namespace) -> tuple[pd.DataFrame, str]:
    """Return `table` and the offset's column, which is computed if `--offset` is `log(NAME)`."""
    columns = list(table.columns)
    match = re.fullmatch(r"\s*log\((.+)\)\s*", arguments.offset)
    if match is None or match_column_name(arguments.offset, columns) in columns:
        return table, _resolve_column("--offset", arguments.offset, columns)
    name = _resolve_column("--offset", match[1], columns)
    exposures = convert_to_vector("offset", table[name], len(table))
    if (is_invalid := exposures <= 0).any():
        index = is_invalid.argmax()
        raise ValueError(
            f"--offset: column {name!r} is {exposures[index]:g} in row {table.index[index]}, "
            "which has no logarithm; remove the rows without a positive exposure"
        )
    table = table.assign(**{f"log({name})": np.log(exposures)})
    # An exposure is no candidate, unless a formula makes it one.
    return table if arguments.formula else table.drop(columns=name), f"log({name})"


def _parse_delimiter(text: str) -> str:
    if len(delimiter := _DELIMITERS.get(text, text)) != 1:
        raise argparse.ArgumentTypeError(f"expected one character, tab or space; got {text!r}")
    return delimiter


def _parse_character(text: str) -> str:
    if len(text) != 1:
        raise argparse.ArgumentTypeError(f"expected one character; got {text!r}")
    return text


def _resolve_column(option: str, name: str, columns: Sequence[str]) -> str:
    if (column := match_column_name(name, columns)) not in columns:
        raise create_unknown_name_error(option, name, columns)
    return column


def _parse_names(tokens: Iterable[str], columns: Sequence[str]) -> list[str]:
    """Split `tokens` at commas, except within a column name or brackets, as in poly(x, 2)."""
    names: list[str] = []
    for token in tokens:
        is_column_name = match_column_name(token, columns) in columns
        names += [token] if is_column_name else split_unquoted(token, ",")
    return [match_column_name(name, columns) for name in names if name.strip()]
