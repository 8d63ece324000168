"""`pyomo-subset select`: the best subset of a table's columns."""

import argparse
from typing import Any

import pyomo_subset as ps
from pyomo_subset.cli import options, output, validation
from pyomo_subset.problem.criteria import ALL_CRITERIA
from pyomo_subset.runtime.options import BUILT_IN

_EXTRA_PATH_SIZES = 5
_DEFAULT_PATH_TIME_LIMIT = 10
_EXAMPLES = """examples:
  pyomo-subset select houses.csv --target price --criterion bic
  pyomo-subset select cars.xlsx --target mpg --exclude name --categorical origin --top 5
  pyomo-subset select cars.csv --formula 'log(mpg) ~ (weight + power + C(origin))**2' --json
  pyomo-subset select policies.csv --target claims --family poisson --offset 'log(years)'
"""


def add_parser(subcommands: Any) -> None:
    """Add the `select` parser to `subcommands`."""
    parser = options.add_table_command(
        subcommands,
        "select",
        help="find the provably best subset of a table's columns",
        description="Find the subset of a table's columns with the best information criterion.",
        epilog=_EXAMPLES,
    )
    options.add_loss_arguments(parser)
    search_group = options.add_run_arguments(parser)
    search_group.add_argument(
        "--criterion", type=str.lower, choices=ALL_CRITERIA, default="aic", help="by default aic"
    )
    search_group.add_argument(
        "--size", type=int, metavar="K", help="the best model of exactly K slopes"
    )
    search_group.add_argument("--top", type=int, metavar="N", help="list the N best models")
    search_group.add_argument("--formulation", help="the formulation to pass to --solver")
    validation.add_cv_arguments(parser)
    output.add_output_arguments(parser, "the criterion by size (with --top: the models' terms)")
    options.add_file_arguments(parser)
    parser.set_defaults(run_command=run_command)


def run_command(arguments: argparse.Namespace) -> None:
    """Run the search, print the fits, and save the plot if `--plot` is set."""
    output.check_plot_file(arguments.plot)
    output.check_output_file("--save", arguments.save, arguments.file)
    X, y, shared_options = options.read_regression(arguments.file, arguments)
    shared_options.update(
        criterion=arguments.criterion,
        time_limit=arguments.time_limit,
        threads=arguments.threads,
    )
    solver_options = {"solver": arguments.solver, "formulation": arguments.formulation}
    uses_search = arguments.solver in (None, BUILT_IN) and not arguments.formulation
    shared_options["progress"] = arguments.progress if uses_search else None
    validation.check_cv_arguments(arguments)
    if arguments.cv is not None:
        fits = [validation.run_cross_validation(X, y, shared_options, arguments)]
    elif arguments.top is None:
        with output.show_elapsed_time(False if uses_search else arguments.progress):
            fits = [ps.best_subset(X, y, size=arguments.size, **solver_options, **shared_options)]
    elif not uses_search:
        raise ValueError("--top requires the built-in search; remove --solver")
    else:
        fits = ps.best_subsets(X, y, top=arguments.top, size=arguments.size, **shared_options)
    if arguments.save:
        fits[0].save(arguments.save)
    _print_fits(fits, arguments)
    if arguments.plot is None:
        return
    from pyomo_subset import plots

    ax = (
        plots.plot_models(fits)
        if arguments.top
        else plots.plot_cv(fits[0])
        if arguments.cv
        else plots.plot_path(_compute_path(fits[0], X, y, shared_options))
    )
    plots.save(ax, arguments.plot)


def _print_fits(fits: list[ps.Fit], arguments: argparse.Namespace) -> None:
    if arguments.json:
        output.print_json([fit.to_dict() for fit in fits] if arguments.top else fits[0].to_dict())
        return
    print(str(fits[0]).replace("set family='binomial'", "set --family binomial"), flush=True)
    if arguments.top:
        print(f"\nrank  {fits[0].criterion:>12}  size  change from the best")
        for rank, fit in enumerate(fits, 1):
            added = [f"+{term}" for term in fit.selected if term not in fits[0].selected]
            removed = [f"-{term}" for term in fits[0].selected if term not in fit.selected]
            line = f"{rank:>4}  {fit.value:>12.4f}  {fit.size:>4}  {' '.join(added + removed)}"
            print(line.rstrip(), flush=True)


def _compute_path(
    best_fit: ps.Fit, X: Any, y: Any, shared_options: dict[str, Any]
) -> dict[int, ps.Fit]:
    """Return the best fit per size, with size and time limits because a full path is slow."""
    limits = {
        "max_size": shared_options.get("max_size", best_fit.size + _EXTRA_PATH_SIZES),
        "time_limit": shared_options["time_limit"] or _DEFAULT_PATH_TIME_LIMIT,
    }
    limits["max_size"] = max(
        best_fit.size, min(limits["max_size"], best_fit.n - best_fit.has_intercept - 1)
    )
    return {**ps.subset_path(X, y, **{**shared_options, **limits}), best_fit.size: best_fit}
