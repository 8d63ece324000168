"""The `pyomo-subset` command.

A subcommand is a module with `add_parser(subcommands)`, which sets the default `run_command`.
"""

import argparse
import atexit
import gc
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from pyomo_subset.cli import analysis, lts, predict, select
from pyomo_subset.cli.output import print_note
from pyomo_subset.data.rows import DroppedRowsWarning

# The net number of new container objects that starts a garbage collection.
_GC_THRESHOLD = 100_000
_EXIT_USAGE_ERROR = 2
_EXIT_INTERRUPTED = 130
# Library messages name keyword arguments; these substitutions replace them with flags.
_FLAG_SUBSTITUTIONS = {
    r"(?<!['\w-])(min|max|time)_(size|limit)\b=?(?!')": r"--\1-\2 ",
    r"^(include|exclude|categorical|requires|hierarchy|formula|keep|threads|top|offset)\b": r"--\1",
    r"\b([Ee])xclude it, or name it in categorical": r"\1xclude it (--exclude), or name it in "
    "--categorical",
    r"\bcolumn in categorical": "column in --categorical",
    r"factors='levels'": "--factors levels",
    r"\bfamily='binomial' or 'poisson'": "--family binomial or poisson",
    r"\bfamily='(\w+)'": r"--family \1",
    r"(--)?hierarchy='(strong|weak)'": r"--hierarchy \2",
    r" +(?=[ .,])": "",
}


class _CommandParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_EXIT_USAGE_ERROR, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(parser.prog, version("pyomo_subset"))
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return the exit status. An input error is reported on one line."""
    if argv is None:  # The process runs nothing but this command.
        argv = sys.argv[1:]
        _configure_garbage_collector()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A character that the terminal cannot encode must not abort the output.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = _parse_arguments(argv)
    # A fit's summary reports dropped rows; an error message needs them appended as a cause.
    dropped_rows_message = ""

    def show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        nonlocal dropped_rows_message
        if category is DroppedRowsWarning:
            dropped_rows_message = f" ({message})"
        else:
            print_note(str(message))

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", DroppedRowsWarning)
            warnings.showwarning = show_warning
            status = arguments.run_command(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        print("pyomo-subset: interrupted", file=sys.stderr)
        return _EXIT_INTERRUPTED
    except (ValueError, TypeError, OSError, RuntimeError, ImportError, MemoryError) as error:
        cause = dropped_rows_message if "rows" in str(error) else ""
        print(f"pyomo-subset: error: {_format_error(error)}{cause}", file=sys.stderr)
        return 1
    return status


def _configure_garbage_collector() -> None:
    """Stop the collector from traversing the imported modules repeatedly, and again at exit."""
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = _CommandParser(
        prog="pyomo-subset", description="Find the best variables for a regression."
    )
    parser.add_argument(
        "--version", action=_VersionAction, nargs=0, help="show the version and exit"
    )
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for subcommand in (select, analysis, lts, predict):
        subcommand.add_parser(subcommands)
    if not argv or argv[0] not in subcommands.choices:
        # Its parser imports the study package, which the other commands do not need.
        from pyomo_subset.cli import compare

        compare.add_parser(subcommands)
    return parser.parse_args(argv)


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    message = " ".join(str(error).split()) or type(error).__name__
    for pattern, replacement in _FLAG_SUBSTITUTIONS.items():
        message = re.sub(pattern, replacement, message)
    return message
