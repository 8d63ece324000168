"""The log and the model file of a run, which are saved beside the study's results."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from pyomo_subset.runtime.atomic_file import write_atomically
from pyomo_subset.study.store import RunRecord

MODEL_FORMATS = ("lp", "mps", "nl")
SOLVER_LOG_NAME = "solver.log"
OUTPUT_LOG_NAME = "output.log"
MODEL_FILE_STEM = "model"
MAX_LOG_BYTES = 2**24
_MAX_NAME_LENGTH = 40
_HEADER_COLUMNS = (
    *("instance", "criterion", "fixed_size", "keep", "max_size", "method", "seed", "permutation"),
    *("status", "message", "value", "bound", "nodes", "time", "solver_version", "machine", "run"),
)


def collect_files(working_directory: Path) -> RunRecord:
    """Return the logs and the model that a run wrote, even a killed one, and delete its own."""
    solver_log_path = working_directory / SOLVER_LOG_NAME
    files: RunRecord = {
        "solver_log": _read_log(solver_log_path),
        "output_log": _read_log(working_directory / OUTPUT_LOG_NAME),
    }
    solver_log_path.unlink(missing_ok=True)
    for model_format in MODEL_FORMATS:
        if (path := working_directory / f"{MODEL_FILE_STEM}.{model_format}").exists():
            files["model"] = model_format, path.read_bytes()
            path.unlink()
    return files


def save_files(row: RunRecord, results_path: Path | None) -> RunRecord:
    """Write the `files` of `row`, and return the row with their paths relative to the results."""
    row = dict(row)
    files = row.pop("files", None)
    if results_path is None or files is None:
        return row
    contents = {"log": ("log", _format_log(row, files).encode(errors="backslashreplace"))}
    if "model" in files:
        contents["model"] = files["model"]
    for kind, (suffix, content) in contents.items():
        directory = results_path.with_name(f"{results_path.stem}_{kind}s")
        directory.mkdir(exist_ok=True)
        file_name = f"{format_file_stem(row['instance'], row['method'])}-{row['run']}.{suffix}"
        write_atomically(directory / file_name, content)
        row[f"{kind}_file"] = f"{directory.name}/{file_name}"
    return row


def format_file_stem(*names: str) -> str:
    """Return the user's `names` as part of a file name that is valid on every system."""
    parts = (re.sub(r"[^A-Za-z0-9]+", "_", name)[:_MAX_NAME_LENGTH] for name in names)
    return "-".join(part or "_" for part in parts)


def _format_log(row: RunRecord, files: RunRecord) -> str:
    header = "".join(
        f"{name}: {json.dumps(row[name])}\n"
        for name in _HEADER_COLUMNS
        if row.get(name) is not None
    )
    sections = {"Solver log": files["solver_log"], "Process output": files["output_log"]}
    return header + "".join(f"\n== {title} ==\n{text}" for title, text in sections.items() if text)


def _read_log(path: Path) -> str:
    """Return the text at `path`; of a long log, the whole lines at its start and end."""
    if not path.exists():
        return ""
    with open(path, "rb") as stream:
        if os.fstat(stream.fileno()).st_size <= MAX_LOG_BYTES:
            return stream.read().decode(errors="replace")
        head = stream.read(MAX_LOG_BYTES // 2).rpartition(b"\n")[0]
        stream.seek(-MAX_LOG_BYTES // 2, os.SEEK_END)
        tail = stream.read().partition(b"\n")[2]
    return b"\n".join([head, b"[lines omitted]", tail]).decode(errors="replace")
