"""Input size limits. Each is checked before the corresponding memory is allocated."""

MAX_COLUMNS = 10_000
# The maximum level counts of an inferred factor and of a factor declared in `categorical`.
MAX_INFERRED_LEVELS = 100
MAX_LEVELS = 2_000
# The number of cells that encoding may add to those of the input table: 4 GB.
MAX_ADDED_CELLS = 500_000_000
MAX_FORMULA_LENGTH = 100_000
MAX_BASIS_COLUMNS = 100
# Characters in one line of a text file, after decompression.
MAX_LINE_LENGTH = 10_000_000


def check_matrix_size(
    row_count: int, column_count: int, input_column_count: int, widest_term: object = None
) -> None:
    """Raise ValueError if encoding `input_column_count` columns in this shape exceeds a limit."""
    cause = "" if widest_term is None else f" The widest term is {widest_term!r}."
    # A table that is this wide before encoding is for the wide search.
    if column_count > max(MAX_COLUMNS, 2 * input_column_count):
        raise ValueError(
            f"The encoded data have {column_count:,} columns; the limit is {MAX_COLUMNS:,}.{cause} "
            "Exclude columns, or merge levels."
        )
    if row_count * (column_count - input_column_count) > MAX_ADDED_CELLS:
        raise ValueError(
            f"Encoding produces {column_count:,} columns of {row_count:,} rows; the limit is "
            f"{MAX_ADDED_CELLS:,} new cells.{cause} Exclude columns, merge levels "
            "or use fewer rows."
        )
