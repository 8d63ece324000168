"""Read a Parquet file, whose columns already have names and types."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd

from pyomo_subset.cli.input.cells import is_number
from pyomo_subset.data.input.limits import MAX_ADDED_CELLS
from pyomo_subset.data.input.tables import convert_to_dataframe

PARQUET_SUFFIXES = {".parquet", ".parq", ".pq"}


def import_pyarrow(path: Path) -> Any:
    """Import and return the optional module `pyarrow`, which is required to read `path`."""
    try:
        import pyarrow
    except ImportError as error:
        raise ImportError(f"reading {path} requires pyarrow: pip install pyarrow") from error
    return pyarrow


def read_parquet(path: Path, missing: Collection[str]) -> pd.DataFrame:
    """Return the table in a file or a partitioned directory, with the values `missing` as NaN."""
    pyarrow = import_pyarrow(path)
    from pyarrow.dataset import dataset

    path.stat()  # pyarrow's error for a nonexistent file does not state the cause.
    try:
        source = dataset(path, format="parquet", partitioning="hive")
        if (cell_count := source.count_rows() * len(source.schema)) > MAX_ADDED_CELLS:
            raise ValueError(
                f"{path} has {cell_count:,} cells; the limit is {MAX_ADDED_CELLS:,}. "
                "Save fewer rows or columns."
            )
        frame = convert_to_dataframe(source.to_table())
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None
    frame = frame.set_axis([str(name) for name in frame.columns], axis=1)
    if not missing:
        return frame
    sentinels = pd.to_numeric([text for text in missing if is_number(text)], errors="coerce")
    return frame.apply(lambda column: _mask_values(column, [*missing, *sentinels.tolist()]))


def _mask_values(column: pd.Series, values: list[Any]) -> pd.Series:
    if column.dtype.kind == "b" or not (is_missing := column.isin(values)).any():
        return column
    # Masking would turn an integer column into floats, which merges long codes.
    return (column.astype(object) if column.dtype.kind in "iu" else column).mask(is_missing)
