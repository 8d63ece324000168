"""`pyomo-subset lts`: select columns by sparse least trimmed squares."""

import argparse
from typing import Any

import pyomo_subset as ps
from pyomo_subset.cli import options, output
from pyomo_subset.problem.criteria import CRITERIA

_MAX_SUMMARY_OUTLIERS = 8
_MAX_LISTED_OUTLIERS = 200
_EXAMPLES = """examples:
  pyomo-subset lts plant.csv --target loss --plot residuals.png
  pyomo-subset lts plant.csv --target loss --index day --keep 0.8 --max-size 2 --exact
"""


def add_parser(subcommands: Any) -> None:
    """Add the `lts` parser to `subcommands`."""
    parser = options.add_table_command(
        subcommands,
        "lts",
        help="choose columns and find outliers by sparse least trimmed squares",
        description="Select columns and trim the largest residuals. Rows are numbered from 1 "
        "below the header,\nunless --index names a column of labels.",
        epilog=_EXAMPLES,
    )
    search_group = options.add_run_arguments(parser)
    search_group.add_argument(
        "--keep",
        type=parse_count_or_fraction,
        help="the rows to fit, as a count (80) or a fraction (0.8); by default all but outliers",
    )
    search_group.add_argument(
        "--criterion",
        type=str.lower,
        choices=CRITERIA,
        help="selects the size; by default bic, or ebic above ten columns",
    )
    search_group.add_argument(
        "--exact", action="store_true", help="prove optimality; for small tables"
    )
    search_group.add_argument(
        "--seed", type=int, default=0, help="for the random starts; by default 0"
    )
    for flag in ("--family", "--offset"):
        parser.add_argument(flag, help=argparse.SUPPRESS)
    output.add_output_arguments(parser, "the residuals, with the outliers labelled,")
    options.add_file_arguments(parser)
    parser.set_defaults(run_command=run_command)


def parse_count_or_fraction(text: str) -> int | float:
    """Parse a count such as 80, or a fraction such as 0.8 or 80%."""
    try:
        if text.endswith("%"):
            return float(text[:-1]) / 100
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a count or a fraction; got {text!r}") from None


def run_command(arguments: argparse.Namespace) -> None:
    """Run `sparse_lts`, print the fit, and save the plot if `--plot` is set."""
    for name in ("family", "offset"):
        if getattr(arguments, name) is not None:
            raise ValueError(f"lts fits least squares only; remove --{name}, or use select")
    output.check_plot_file(arguments.plot)
    output.check_output_file("--save", arguments.save, arguments.file)
    X, y, shared_options = options.read_regression(arguments.file, arguments)
    reports_progress = arguments.exact and arguments.solver is None
    with output.show_elapsed_time(False if reports_progress else arguments.progress):
        fit = ps.sparse_lts(
            X,
            y,
            arguments.keep,
            criterion=arguments.criterion,
            exact=arguments.exact,
            solver=arguments.solver,
            time_limit=arguments.time_limit,
            threads=arguments.threads,
            progress=arguments.progress if reports_progress else None,
            seed=arguments.seed,
            **shared_options,
        )
    if arguments.save:
        fit.save(arguments.save)
    if arguments.json:
        output.print_json(fit.to_dict())
    else:
        print(fit, flush=True)
        _print_outliers(fit.outliers)
    if arguments.plot:
        from pyomo_subset import plots

        plots.save(plots.plot_residuals(fit), arguments.plot)


def _print_outliers(outliers: Any) -> None:
    """Print the labels of `outliers` if the fit's summary truncates them."""
    if len(outliers) > _MAX_SUMMARY_OUTLIERS:
        labels = ", ".join(map(str, outliers[:_MAX_LISTED_OUTLIERS]))
        truncation_suffix = (
            ", ... (--json lists all)" if len(outliers) > _MAX_LISTED_OUTLIERS else ""
        )
        print(f"\n{len(outliers)} outliers: {labels}{truncation_suffix}", flush=True)
