"""Command output: results on standard output, diagnostics on standard error."""

import argparse
import json
import math
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def add_output_arguments(parser: argparse.ArgumentParser, plot_description: str) -> None:
    """Add `--json`, `--save`, `--plot` and `--progress`."""
    group = parser.add_argument_group("output")
    group.add_argument("--json", action="store_true", help="print the fit's fields as JSON")
    group.add_argument("--save", type=Path, metavar="FILE", help="save the best fit, for predict")
    group.add_argument(
        "--plot", type=Path, metavar="FILE", help=f"save {plot_description} as .png, .svg or .pdf"
    )
    group.add_argument(
        "--progress", action=argparse.BooleanOptionalAction, help="by default only on a terminal"
    )


def check_plot_file(path: Path | None) -> None:
    """Raise ValueError if a plot cannot be saved to `path`, before the search starts."""
    if path is None:
        return
    import pyomo_subset.plots  # noqa: F401 (its ImportError explains how to install matplotlib)

    if path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".eps"):
        raise ValueError(f"--plot {path}: the extension must be .png, .svg or .pdf")
    check_output_file("--plot", path)


def check_output_file(flag: str, path: Path | None, *input_paths: Path) -> None:
    """Raise ValueError if `path` is one of `input_paths` or cannot be a file, before any work."""
    if path is None:
        return
    if not path.parent.is_dir():
        raise ValueError(f"{flag} {path}: the directory {path.parent} does not exist")
    if path.is_dir():
        raise ValueError(f"{flag} {path} is a directory; name a file")
    if path.is_file() and any(other.exists() and path.samefile(other) for other in input_paths):
        raise ValueError(f"{flag} {path} would overwrite an input; choose another name")


def print_note(text: str) -> None:
    """Print the diagnostic `text` as one line on standard error."""
    print("note:", " ".join(text.split()), file=sys.stderr)


@contextmanager
def show_elapsed_time(progress: bool | None) -> Iterator[None]:
    """Display the elapsed time during a search that has no progress reporting."""
    if not (sys.stderr.isatty() if progress is None else progress):
        yield
        return
    from tqdm import tqdm

    stop_event = threading.Event()

    def refresh_display() -> None:
        with tqdm(bar_format="searching for {elapsed}", delay=1, leave=False) as progress_bar:
            while not stop_event.wait(0.5):
                progress_bar.update()

    display_thread = threading.Thread(target=refresh_display, daemon=True)
    display_thread.start()
    try:
        yield
    finally:
        stop_event.set()
        display_thread.join()


def print_json(value: Any) -> None:
    """Print strict JSON, in which an infinite or undefined number is null."""
    print(json.dumps(_replace_nonfinite(value), indent=2, allow_nan=False), flush=True)


def _replace_nonfinite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_nonfinite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
