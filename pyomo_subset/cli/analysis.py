"""`pyomo-subset average`, `importance` and `stability`: how certain the selection is."""

import argparse
from collections.abc import Callable
from typing import Any

import pandas as pd

import pyomo_subset as ps
from pyomo_subset.analysis.averaging.average import DEFAULT_TIME_LIMIT
from pyomo_subset.cli import options, output
from pyomo_subset.problem.criteria import ALL_CRITERIA
from pyomo_subset.results.report import convert_to_builtin

# The parsed arguments that are the function's own, where they are given.
_FORWARDED_NAMES = ("time_limit", "threads", "tolerance", "top", "resamples", "fraction", "seed")


def add_parser(subcommands: Any) -> None:
    """Add the three parsers to `subcommands`."""
    description = "average all models by their Akaike or BIC weights"
    group = _add_command(subcommands, "average", description, ps.average_models, "inclusion")
    group.description = f"The default time limit is {DEFAULT_TIME_LIMIT:g} seconds."
    group.add_argument("--tolerance", type=float, help="the weight to leave out; by default 0.01")
    group.add_argument("--top", type=int, metavar="N", help="with --json, list the N best models")
    description = "find the cost in criterion points of reversing each term's choice"
    _add_command(subcommands, "importance", description, ps.compute_importance, "importance")
    description = "count how often resamples of the rows select each term"
    group = _add_command(subcommands, "stability", description, ps.compute_stability, "stability")
    group.add_argument("--resamples", type=int, metavar="N", help="by default 100")
    group.add_argument("--fraction", type=float, help="of the rows to draw; by default 0.5")
    group.add_argument("--seed", type=int, help="by default 0")


def _add_command(
    subcommands: Any, name: str, description: str, function: Callable[..., Any], quantity: str
) -> Any:
    """Add the command that calls `function`, and return the group for its own options."""
    parser = options.add_table_command(subcommands, name, help=description, description=description)
    options.add_loss_arguments(parser)
    group = parser.add_argument_group("the analysis")
    group.add_argument(
        "--criterion", type=str.lower, choices=ALL_CRITERIA, default="aic", help="by default aic"
    )
    group.add_argument(
        "--time-limit", type=float, metavar="SECONDS", help="on timeout, report what is proved"
    )
    group.add_argument("--threads", type=int, metavar="N", help="by default all cores")
    output.add_output_arguments(parser, f"the {quantity} by term")
    options.add_file_arguments(parser)
    parser.set_defaults(run_command=run_command, function=function, quantity=quantity)
    return group


def run_command(arguments: argparse.Namespace) -> None:
    """Run the analysis, print it, and save the plot if `--plot` is set."""
    output.check_plot_file(arguments.plot)
    X, y, shared_options = options.read_regression(arguments.file, arguments)
    given = {k: v for k, v in vars(arguments).items() if k in _FORWARDED_NAMES and v is not None}
    with output.show_elapsed_time(arguments.progress):
        result = arguments.function(X, y, arguments.criterion, **shared_options, **given)
    if not isinstance(result, pd.Series):
        output.print_json(result.to_dict()) if arguments.json else print(result)
    elif arguments.json:
        output.print_json(convert_to_builtin({arguments.quantity: result, **result.attrs}))
    else:
        table = result.to_frame()
        if "selected" in result.attrs:
            table["selected"] = [term in result.attrs["selected"] for term in result.index]
        print(table.sort_values(arguments.quantity, ascending=False).round(4).to_string())
    if arguments.plot is not None:
        from pyomo_subset import plots

        plots.save(getattr(plots, f"plot_{arguments.quantity}")(result), arguments.plot)
