"""Read the names and constant arguments of a call in a formula, in Python's or R's spelling."""

import ast
import re
from typing import Any

_R_CONSTANTS = {"TRUE": True, "FALSE": False, "T": True, "F": False, "NULL": None}


def is_string_literal(node: ast.expr) -> bool:
    """Return whether `node` is quoted text."""
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def get_function_name(node: ast.expr) -> str:
    """Return the name that `node` calls, without a NumPy prefix; empty if it is no call."""
    name = get_node_name(node.func, []) if isinstance(node, ast.Call) else None
    return (name or "").removeprefix("np.").removeprefix("numpy.")


def get_node_name(node: ast.expr, quoted_names: list[str]) -> str | None:
    """Return the name in `node` (plain, dotted as in R, in backticks or in `Q("...")`), or None."""
    if isinstance(node, ast.Name):
        match = re.fullmatch(r"_quoted_(\d{1,9})", node.id)
        return (
            quoted_names[int(match[1])] if match and int(match[1]) < len(quoted_names) else node.id
        )
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name | ast.Attribute):
        prefix = get_node_name(node.value, quoted_names)
        return prefix and f"{prefix}.{node.attr}"
    if (
        isinstance(node, ast.Call)
        and get_function_name(node) == "Q"
        and list(map(is_string_literal, node.args)) == [1]
    ):
        return ast.literal_eval(node.args[0])
    return None


def read_constant(node: ast.expr, text: str) -> Any:
    """Return the value of a literal, such as `[1, 2]` or `c(1, 2)`, in the transform `text`."""
    if isinstance(node, ast.Name) and node.id in _R_CONSTANTS:
        return _R_CONSTANTS[node.id]
    if isinstance(node, ast.List | ast.Tuple):
        return [read_constant(item, text) for item in node.elts]
    if isinstance(node, ast.Call) and get_function_name(node) == "c" and not node.keywords:
        return [read_constant(item, text) for item in node.args]
    if isinstance(node, ast.Constant | ast.UnaryOp):
        try:
            if isinstance(value := ast.literal_eval(node), str | int | float | None):
                return value
        except ValueError:
            pass
    raise ValueError(f"formula: the options in {text!r} must be constants; put text in quotes.")
