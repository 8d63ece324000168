"""A study's results on disk: a JSON Lines file with one finished run on each line."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pyomo_subset.runtime.atomic_file import (
    append_atomically,
    remove_temporary_files,
    write_atomically,
)

FORMAT_VERSION = "pyomo_subset.study/1"
RESULTS_FILE_NAME = "runs.jsonl"
_LINE_PREFIX = b'{"format": "pyomo_subset.study/'
_TABLE_SUFFIXES = {".csv", ".json", ".parquet", ".tsv", ".txt", ".xlsx"}

RunRecord = dict[str, Any]


def resolve_results_path(out: str | os.PathLike[str]) -> Path:
    """Return `out` if it is a file, or its `runs.jsonl` if it is a directory."""
    path = Path(out).expanduser()
    if path.is_dir():
        return path / RESULTS_FILE_NAME
    if path.is_file() or path.suffix.lower() == ".jsonl":
        return path
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise ValueError(
            f"A study is saved as JSON Lines, not as {path.name}. Pass a directory or a name "
            "that ends in .jsonl, and convert the table with pandas afterwards."
        )
    return path / RESULTS_FILE_NAME


def load_rows(path: Path) -> tuple[dict[str, RunRecord], int]:
    """Return the saved rows by run digest, and their total length in bytes.

    A last line that an interrupted write truncated is ignored.
    """
    rows, byte_count = {}, 0
    with open(path, "rb") as lines:
        for line_number, line in enumerate(lines, start=1):
            if line.strip():
                try:
                    row = json.loads(line)
                    version, run_digest = row["format"], row["run"]
                    hash(run_digest)
                except (ValueError, KeyError, TypeError, RecursionError):
                    prefix = line[: len(_LINE_PREFIX)]
                    if not line.endswith(b"\n") and _LINE_PREFIX.startswith(prefix):
                        break
                    raise ValueError(
                        f"{path} is not a study file: line {line_number} is not a saved run. "
                        "The file was not modified; choose another `out`."
                    ) from None
                if version != FORMAT_VERSION:
                    raise ValueError(
                        f"{path} is in format {version!r}, and this version reads "
                        f"{FORMAT_VERSION!r}. Choose another `out`, or use the version that "
                        "wrote it."
                    )
                rows[run_digest] = row
            byte_count += len(line)
    return rows, byte_count


@contextlib.contextmanager
def report_malformed_rows(path: Path | None) -> Iterator[None]:
    """Raise ValueError if code that only reads the rows saved at `path` fails on their values."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise ValueError(
            f"{path} has a run with a malformed value ({str(error)[:200]}). Restore the file, or "
            "choose another `out`."
        ) from error


class RunStore:
    """The finished runs of a study, each written to `path` as soon as it is added."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.rows: dict[str, RunRecord] = {}
        if path and path.exists():
            self.rows, byte_count = load_rows(path)
            _truncate_partial_line(path, byte_count)

    def add_row(self, row: RunRecord) -> None:
        """Save `row`, replacing any earlier row with the same run digest."""
        if self.path and row["run"] in self.rows:
            write_atomically(self.path, _encode_rows((self.rows | {row["run"]: row}).values()))
        elif self.path:
            append_atomically(self.path, _encode_rows([row]))
        self.rows[row["run"]] = row


@contextlib.contextmanager
def open_store(out: str | os.PathLike[str] | None) -> Iterator[RunStore]:
    """Yield the store at `out` under an exclusive file lock, or an in-memory store for None."""
    if out is None:
        yield RunStore(None)
        return
    import filelock

    path = resolve_results_path(out).resolve()
    if path.exists():
        load_rows(path)  # Reject an unrecognized file before creating the lock file.
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(
            f"Another study is writing to {path}. Wait for it, or choose another `out`."
        ) from None
    try:
        remove_temporary_files(path)
        yield RunStore(path)
    finally:
        lock.release()


def _encode_rows(rows: Iterable[RunRecord]) -> bytes:
    return "".join(json.dumps({"format": FORMAT_VERSION} | row) + "\n" for row in rows).encode()


def _truncate_partial_line(path: Path, byte_count: int) -> None:
    with open(path, "r+b") as stream:
        stream.truncate(byte_count)
        stream.seek(max(byte_count - 1, 0))
        if stream.read(1) not in (b"", b"\n"):
            stream.write(b"\n")
