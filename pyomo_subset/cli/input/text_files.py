"""Read the rows of a delimited text file, which may be compressed."""

import csv
import importlib
import io
import zipfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from pyomo_subset.cli.input.parquet import import_pyarrow
from pyomo_subset.data.input.limits import MAX_LINE_LENGTH

_COMPRESSION_MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
COMPRESSION_SUFFIXES = {*_COMPRESSION_MODULES, ".zip", ".zst"}
_DIALECT_SAMPLE_LENGTH = 10_000  # characters; the dialect search is slow on a large file


@contextmanager
def open_rows(
    path: Path,
    encoding: str,
    delimiter: str | None,
    quote: str | None,
    escape: str | None,
    expected_names: Collection[str] = (),
) -> Iterator[Any]:
    """Yield a `csv.reader` of `path`. A character that is None is detected.

    Raises:
        ValueError: If the text cannot be decompressed, decoded or split into fields.
    """
    try:
        with ExitStack() as stack:
            lines = _read_lines(_open_text(path, encoding, stack))
            sample_lines = _read_sample(lines)
            if sample_lines and sample_lines[0].strip().strip('"') in expected_names:
                # A single column has no delimiter, so a sniffer would choose the decimal mark.
                delimiter = delimiter or "\t"
            dialect = _detect_dialect("".join(sample_lines), delimiter)
            # Any other character that a sniffer proposes is far more likely to be data.
            is_single_quoted = getattr(dialect, "quotechar", None) == "'"
            is_escaped = getattr(dialect, "escapechar", None) == "\\"
            reader = csv.reader(
                chain(sample_lines, lines),
                delimiter=delimiter or getattr(dialect, "delimiter", None) or ",",
                quotechar=quote or ("'" if is_single_quoted else '"'),
                escapechar=escape or ("\\" if is_escaped else None),
                skipinitialspace=True,
                strict=True,
            )
            yield reader
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding.removesuffix('-sig')} text; specify its encoding, such as "
            "--encoding cp1252 (Excel's CSV), utf-16 (Excel's Unicode text) or cp932"
        ) from None
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {reader.line_num}: {error}; check its quotation marks, or specify "
            "--delimiter, --quote or --escape"
        ) from None
    except Exception as error:
        # Each decompressor has its own exception type for a truncated or corrupt stream.
        is_other_error = isinstance(error, ValueError | ImportError | MemoryError)
        is_compressed = path.suffix.lower() in COMPRESSION_SUFFIXES
        if not is_compressed or is_other_error or getattr(error, "filename", None):
            raise
        raise ValueError(f"{path} cannot be decompressed: {error}") from None


def _open_text(path: Path, encoding: str, stack: ExitStack) -> IO[str]:
    suffix = path.suffix.lower()
    if suffix == ".tgz" or ".tar" in path.suffixes[-2:]:
        raise ValueError(f"{path} is a tar archive; extract the table from it")
    stream: Any = stack.enter_context(path.open("rb"))
    if suffix in _COMPRESSION_MODULES:
        stream = importlib.import_module(_COMPRESSION_MODULES[suffix]).open(stream)
    elif suffix == ".zst":
        stream = import_pyarrow(path).input_stream(stream, compression="zstd")
    elif suffix == ".zip":
        archive = stack.enter_context(zipfile.ZipFile(stream))
        # macOS adds a metadata entry for each file.
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX/" not in n]
        if len(names) != 1:
            raise ValueError(f"{path} contains {len(names)} files; extract the table from it")
        stream = archive.open(names[0])
    try:
        return stack.enter_context(io.TextIOWrapper(stream, encoding=encoding, newline=""))
    except (LookupError, ValueError):
        raise ValueError(f"--encoding {encoding} is not a known text encoding") from None


def _read_lines(file: IO[str]) -> Iterator[str]:
    while line := file.readline(MAX_LINE_LENGTH):
        if len(line) == MAX_LINE_LENGTH:
            raise ValueError(
                f"a line reaches the limit of {MAX_LINE_LENGTH:,} characters; check that the "
                "file is a table with one row per line"
            )
        yield line


def _read_sample(lines: Iterator[str]) -> list[str]:
    sample, length = [], 0
    for line in lines:
        sample.append(line)
        if (length := length + len(line)) > _DIALECT_SAMPLE_LENGTH:
            break
    return sample


def _detect_dialect(sample: str, delimiter: str | None) -> Any:
    """Return CleverCSV's dialect, or None if it finds none."""
    import clevercsv

    sample = sample[: 2 * _DIALECT_SAMPLE_LENGTH].replace("\0", "")
    return clevercsv.Sniffer().detect(sample, delimiters=[delimiter] if delimiter else None)
