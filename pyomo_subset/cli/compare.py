"""`pyomo-subset compare`: run a study, or report on a saved one."""

import argparse
import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from pyomo_subset import study
from pyomo_subset.cli import options, output
from pyomo_subset.cli.input.text_files import COMPRESSION_SUFFIXES
from pyomo_subset.cli.lts import parse_count_or_fraction
from pyomo_subset.runtime.options import validate_integer
from pyomo_subset.study.methods import NAMED_METHODS
from pyomo_subset.study.reporting.reports import PROFILE_MINIMA
from pyomo_subset.study.reporting.results import FAILURE_STATUSES
from pyomo_subset.study.run_files import MODEL_FORMATS, format_file_stem

_EXAMPLES = """examples:
  pyomo-subset compare *.linereg --solvers scip highs --methods search --out study
  pyomo-subset compare cars.csv --target mpg --solvers scip --formulations log conic --seeds 0 1 2
  pyomo-subset compare --out study --format latex --plot profile.pdf     (report only)
"""
_FORWARDED_OPTIONS = (
    *("criteria", "sizes", "keep", "solvers", "formulations", "link", "big_m", "sos1_size"),
    *("strengthen", "methods", "seeds", "threads", "time_limit", "hard_limit", "memory_limit"),
    *("repeat_for", "out", "retry", "tag", "permutations", "node_limit", "model_format"),
)


def add_parser(subcommands: Any) -> None:
    """Add the `compare` parser to `subcommands`."""
    parser = subcommands.add_parser(
        "compare",
        help="compare solvers, formulations and heuristics",
        description="Run every method on every file, each run in a separate process, and print "
        "a summary.\nThe columns of a .linereg file are named x1, x2, ...",
        usage="%(prog)s [FILE ...] [options]",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("files", type=Path, nargs="*", metavar="FILE", help=".linereg, or a table")
    axes_group = parser.add_argument_group("axes", "Values are separated by spaces or commas.")
    for names, parse_value, help_text in (
        ("--criteria --criterion", str, "aic (the default), bic, cp, ..."),
        ("--sizes --size", int, "fixed sizes"),
        ("--keep", parse_count_or_fraction, "rows to keep in trimmed problems; needs --max-size"),
        ("--solvers --solver", str, "by default all installed, unless only --methods are given"),
        (
            "--formulations --formulation",
            parse_formulation,
            "auto (the default), conic, log, paper, ...",
        ),
        ("--link", str, "sos1, big_m"),
        ("--big-m", float, "bounds on the coefficients"),
        ("--sos1-size", parse_boolean, "no (the default), yes"),
        ("--strengthen", parse_boolean, "yes (the default), no"),
        ("--methods", str, ", ".join(NAMED_METHODS)),
        ("--seeds", int, "by default 0"),
        ("--threads", int, "of each run; by default 1"),
    ):
        axes_group.add_argument(
            *names.split(),
            type=_create_list_parser(parse_value),
            nargs="+",
            action="extend",
            metavar="V",
            help=help_text,
        )
    axes_group.add_argument(
        "--permutations", type=int, metavar="N", help="the number of column orders; by default 1"
    )
    axes_group.add_argument(
        "--solver-settings",
        type=Path,
        metavar="FILE",
        help='JSON such as {"label": {"solver": "scip", "solver_options": {...}}}',
    )
    options.add_loss_arguments(parser)
    add_argument = parser.add_argument_group("running").add_argument
    add_argument("--time-limit", type=float, metavar="SECONDS", help="of each run; by default 60")
    add_argument("--node-limit", type=int, metavar="N", help="of each run")
    add_argument("--hard-limit", type=float, metavar="SECONDS", help="kill a run after this time")
    add_argument(
        "--memory-limit", type=float, metavar="MIB", help="kill a run above this memory use"
    )
    add_argument(
        "--repeat-for", type=float, metavar="SECONDS", help="repeat short calls for this duration"
    )
    add_argument(
        "--out", type=Path, metavar="DIRECTORY", help="save each run there, and resume from it"
    )
    add_argument("--model-format", choices=MODEL_FORMATS, help="save each model under --out")
    add_argument("--retry", action="store_true", help="repeat the saved runs that failed")
    add_argument("--tag", help="text saved with each run; runs under another tag are not reused")
    execution_group = parser.add_argument_group("parallel execution").add_mutually_exclusive_group()
    execution_group.add_argument(
        "--workers", type=int, default=1, metavar="N", help="concurrent runs"
    )
    execution_group.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    add_argument = parser.add_argument_group("output (no file is ever overwritten)").add_argument
    add_argument(
        "--format", choices=("markdown", "latex"), default="markdown", help="of the summary"
    )
    add_argument("--json", action="store_true", help="print every run as JSON instead")
    add_argument("--plot", type=Path, metavar="FILE", help="save the performance profile")
    add_argument("--metric", choices=list(PROFILE_MINIMA), default="time", help="of that profile")
    add_argument("--trace-plot", type=Path, metavar="FILE", help="save each problem's traces")
    add_argument("--gap-plot", type=Path, metavar="FILE", help="save the profile of final gaps")
    add_argument("--quiet", action="store_true", help="show no progress")
    options.add_model_arguments(parser)
    options.add_file_arguments(parser)
    parser.set_defaults(run_command=run_command)


def parse_formulation(text: str) -> str | None:
    """Return the formulation name, or None for `auto`, which lets `solve` select it."""
    return None if text == "auto" else text


def parse_boolean(text: str) -> bool:
    """Parse yes, no, true or false, case-insensitively."""
    return ["no", "yes", "false", "true"].index(text.lower()) % 2 == 1


def run_command(arguments: argparse.Namespace) -> None:
    """Run or load the study, print its summary, and save the requested plots."""
    for path in (arguments.plot, arguments.gap_plot, arguments.trace_plot):
        output.check_plot_file(path)
    if arguments.files:
        runs = _run_study(arguments)
    elif arguments.out:
        runs = study.read_results(arguments.out)
        if arguments.tag is not None:
            runs = runs[runs["tag"] == arguments.tag]
    else:
        raise ValueError("pass files to run a study on, or --out to report on a saved study")
    failed_runs = runs[runs["status"].isin(FAILURE_STATUSES)]
    for (method, status, message), group in failed_runs.groupby(["method", "status", "message"]):
        output.print_note(
            f"{method} on {', '.join(group['instance'].unique())}: {status}. {message}"
        )
    for row in runs[runs["beaten"]].itertuples():
        output.print_note(
            f"the result of {row.method} on {row.instance} is contradicted by another run"
        )
    if arguments.json:
        output.print_json(runs.to_dict("records"))
    elif len(runs):
        format_table = study.to_latex if arguments.format == "latex" else study.to_markdown
        print(format_table(study.summarize(runs)), flush=True)
    if runs.attrs.get("interrupted"):
        raise KeyboardInterrupt
    for draw_plot, path in _list_plots(runs, arguments):
        from pyomo_subset import plots

        plots.save(draw_plot(), _find_unused_path(path))
    if len(failed_runs) == len(runs):
        raise RuntimeError("no run returned a result")


def _list_plots(
    runs: pd.DataFrame, arguments: argparse.Namespace
) -> list[tuple[Callable[[], Any], Path]]:
    """Return a function that draws each requested plot, and the plot's path."""
    plots = [
        (partial(study.plot_profile, runs, metric=arguments.metric), arguments.plot),
        (partial(study.plot_gaps, runs), arguments.gap_plot),
    ]
    if path := arguments.trace_plot:
        problems = runs[runs["trace"].notna()].groupby(["instance", "problem"], sort=False)
        if not len(problems):
            output.print_note(f"no run has a trace, so {path} is not written")
        for (instance, _), group in problems:
            suffix = f"-{format_file_stem(instance)}" if len(problems) > 1 else ""
            plots.append((partial(study.plot_traces, group), path.with_stem(path.stem + suffix)))
    return [(draw_plot, path) for draw_plot, path in plots if path]


def _read_solver_settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"--solver-settings: {path} is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"--solver-settings: {path} must map each label to its settings")
    return settings


def _run_study(arguments: argparse.Namespace) -> pd.DataFrame:
    stems = [_strip_suffixes(path) for path in arguments.files]
    instances = {
        stem if stems.count(stem) == 1 else str(path): _read_instance(path, arguments)
        for path, stem in zip(arguments.files, stems, strict=True)
    }
    study_options: dict[str, Any] = {
        name: list(itertools.chain(*value)) if isinstance(value, list) else value
        for name in _FORWARDED_OPTIONS
        if (value := getattr(arguments, name)) is not None
    }
    if arguments.solver_settings:
        labelled_settings = _read_solver_settings(arguments.solver_settings)
        study_options["solvers"] = [*study_options.get("solvers", ()), labelled_settings]
    with _open_executor(arguments) as executor:
        progress = False if arguments.quiet else None
        return study.compare(instances, executor=executor, progress=progress, **study_options)


def _strip_suffixes(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() in COMPRESSION_SUFFIXES else path.stem


def _read_instance(path: Path, arguments: argparse.Namespace) -> tuple[Any, Any, dict]:
    if path.suffix.lower() != ".linereg":
        return options.read_regression(path, arguments)
    X, y = study.read_linereg(path)
    table = pd.DataFrame(X, columns=[f"x{j + 1}" for j in range(X.shape[1])]).assign(y=y)
    return options.build_regression_inputs(
        table, argparse.Namespace(**vars(arguments) | {"target": "y"})
    )


@contextlib.contextmanager
def _open_executor(arguments: argparse.Namespace) -> Iterator[Any]:
    if arguments.scheduler:
        try:
            from distributed import Client
        except ImportError as error:
            raise ImportError("--scheduler requires Dask: pip install distributed") from error
        with Client(arguments.scheduler) as client:
            yield client
    elif validate_integer("--workers", arguments.workers, 1) == 1:
        yield None
    else:
        with ThreadPoolExecutor(arguments.workers) as pool:
            yield pool


def _create_list_parser(parse_value: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def parse_values(text: str) -> list[Any]:
        return [parse_value(token.strip()) for token in text.split(",") if token.strip()]

    # argparse uses this as the type name in its error message.
    parse_values.__name__ = parse_value.__name__.removeprefix("parse_")
    return parse_values


def _find_unused_path(path: Path) -> Path:
    """Return `path`, with a numeric suffix if it already exists."""
    numbered_paths = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    unused_path = next(
        name for name in itertools.chain([path], numbered_paths) if not name.exists()
    )
    if unused_path != path:
        output.print_note(f"{path} exists, so the plot is saved as {unused_path}")
    return unused_path
