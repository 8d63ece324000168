"""Format a Fit as text, as HTML and as built-in types."""

from collections.abc import Mapping
from html import escape
from typing import Any

import numpy as np
import pandas as pd


class UnquotedText(str):
    """A string whose `repr` has no quotes or escapes, for display in a REPL or notebook."""

    def __repr__(self) -> str:
        return str(self)


class TextTable(pd.DataFrame):
    """A DataFrame whose labels a notebook does not render as mathematics."""

    def _repr_html_(self) -> str | None:
        html = super()._repr_html_()
        return html and _disable_mathjax(html)


def format_text(summary_fields: Mapping[str, str], coefficients: list[tuple[str, str]]) -> str:
    """Return `summary_fields` and then `coefficients`, in aligned columns."""
    label_width = max(map(len, summary_fields))
    output_lines = [f"{label:<{label_width}}  {value}" for label, value in summary_fields.items()]
    table = [("term", "coefficient"), *coefficients]
    name_width, value_width = (max(map(len, column)) for column in zip(*table, strict=True))
    output_lines += [
        "",
        *(f"{name:<{name_width}}  {value:>{value_width}}" for name, value in table),
    ]
    return "\n".join(output_lines)


def format_html(summary_fields: Mapping[str, str], coefficients: list[tuple[str, str]]) -> str:
    """Return `summary_fields` and `coefficients` as HTML tables, with all text escaped."""

    def format_rows(pairs: Any, alignment: str) -> str:
        return "".join(
            f'<tr><th style="text-align:left">{escape(label)}</th>'
            f'<td style="text-align:{alignment}">{escape(value)}</td></tr>'
            for label, value in pairs
        )

    header_row = '<tr><th style="text-align:left">term</th><th>coefficient</th></tr>'
    summary_rows = format_rows(summary_fields.items(), "left")
    coefficient_rows = format_rows(coefficients, "right")
    return _disable_mathjax(
        f"<table>{summary_rows}</table><table><thead>{header_row}</thead>{coefficient_rows}</table>"
    )


def _disable_mathjax(html: str) -> str:
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def convert_to_builtin(value: Any) -> Any:
    """Return `value` converted recursively to None, bool, int, float, str, list and dict."""
    if isinstance(value, Mapping | pd.Series | pd.DataFrame):
        return {_convert_key(key): convert_to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray | pd.Index):
        return [convert_to_builtin(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return value if isinstance(value, bool | int | float | str | None) else str(value)


def _convert_key(key: Any) -> Any:
    return str(key) if isinstance(key, tuple) else convert_to_builtin(key)
