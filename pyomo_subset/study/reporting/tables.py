"""Formatting of a DataFrame as a Markdown or LaTeX table, with special characters escaped."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

# An underscore between letters or digits is not Markdown syntax, so it needs no escape.
_MARKDOWN_SPECIAL_PATTERN = re.compile(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])")
_HTML_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;"})
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row these would be read as arguments of the line break before it.
        "[": "{[}",
        "*": "{*}",
    }
)


def to_markdown(table: pd.DataFrame, *, digits: int = 3) -> str:
    """Return `table` in Markdown. A named index becomes the first columns.

    Args:
        table: Any DataFrame, such as the result of `summarize`.
        digits: Significant digits of floats. Digits before the point are never dropped.

    Examples:
        >>> import pandas as pd
        >>> from pyomo_subset.study import to_markdown
        >>> print(to_markdown(pd.DataFrame({"method": ["scip"], "time": [1.2345]})))
        | method | time |
        | --- | ---: |
        | scip | 1.23 |
    """
    header, body, numeric_flags = _format_cells(table, digits, _escape_markdown)
    delimiter_row = ["---:" if is_numeric else "---" for is_numeric in numeric_flags]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, delimiter_row, *body))


def to_latex(table: pd.DataFrame, *, digits: int = 3) -> str:
    r"""Return `table` as a LaTeX `tabular` that requires no package. See `to_markdown`.

    Examples:
        >>> import pandas as pd
        >>> from pyomo_subset.study import to_latex
        >>> print(to_latex(pd.DataFrame({"big_m": [10], "time": [1.2345]})))
        \begin{tabular}{rr}
        \hline
        big\_m & time \\
        \hline
        10 & 1.23 \\
        \hline
        \end{tabular}
    """
    header, body, numeric_flags = _format_cells(
        table, digits, lambda text: text.translate(_LATEX_ESCAPES)
    )
    header_line, *rows = (" & ".join(row) + r" \\" for row in (header, *body))
    alignment = "".join("r" if is_numeric else "l" for is_numeric in numeric_flags)
    begin, end = rf"\begin{{tabular}}{{{alignment}}}", r"\end{tabular}"
    return "\n".join([begin, r"\hline", header_line, r"\hline", *rows, r"\hline", end])


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL_PATTERN.sub(r"\\\g<0>", text).translate(_HTML_ESCAPES)


def _format_cells(
    table: pd.DataFrame, digits: int, escape: Callable[[str], str]
) -> tuple[list[str], list[list[str]], list[bool]]:
    if any(name is not None for name in table.index.names):
        table = table.reset_index()

    def format_cell(value: object) -> str:
        return escape(" ".join(_format_value(value, digits).split()))

    header = [format_cell(name) for name in table.columns]
    body = [[format_cell(value) for value in row] for row in table.itertuples(index=False)]
    return header, body, [pd.api.types.is_numeric_dtype(dtype) for dtype in table.dtypes]


def _format_value(value: object, digits: int) -> str:
    if isinstance(value, tuple | list):
        return " ".join(_format_value(part, digits) for part in value)
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, float | np.floating):
        return (
            f"{value:.0f}" if 10**digits - 1 <= abs(float(value)) < 1e15 else f"{value:.{digits}g}"
        )
    return str(value)
