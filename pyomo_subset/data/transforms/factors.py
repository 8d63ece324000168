"""A factor's reference level and level order, as R, patsy and Formulaic spell them."""

import ast
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyomo_subset.data.input.levels import match_levels
from pyomo_subset.data.transforms.arguments import (
    get_function_name,
    get_node_name,
    read_constant,
)
from pyomo_subset.errors import format_names

# The parameters after the data. `as.factor` is read as `factor`.
_PARAMETERS = {
    "C": ("contrast", "levels"),
    "factor": ("levels",),
    "relevel": ("ref",),
}
_CONTRASTS = ("Treatment", "contr.treatment")
_REFERENCE_KEYWORDS = ("ref", "reference", "base")


@dataclass(frozen=True)
class FactorOptions:
    """The order of a factor's levels, of which the first is the reference.

    Attributes:
        reference: The level to put first. Among text levels, an integer is a position.
        first_position: The position of the first level: 0 in patsy, 1 in R; None for no position.
        levels: The levels in order; by default sorted, or in category order.
    """

    reference: Hashable = None
    first_position: int | None = 1
    levels: tuple[Hashable, ...] | None = None

    def compute_order(self, name: Hashable, levels: Sequence[Hashable]) -> list[int]:
        """Return the indexes of `levels`, the fitted levels of the factor `name`, in order."""
        order = list(range(len(levels)))
        if self.levels is not None:
            matches = match_levels(name, self.levels, levels)
            order = list(dict.fromkeys(index for index in matches if index is not None))
            if omitted := sorted(set(range(len(levels))).difference(order)):
                raise ValueError(
                    f"formula: levels in {name!r} omits {format_names(levels[i] for i in omitted)}"
                    ". List every level, or remove those rows."
                )
        if self.reference is None:
            return order
        [index] = match_levels(name, [self.reference], levels)
        is_text = all(isinstance(level, str) for level in levels)
        first = self.first_position
        if index is None and is_text and isinstance(self.reference, int) and first is not None:
            position, min_position = self.reference - first, 0 if first else -len(order)
            index = order[position] if min_position <= position < len(order) else None
        if index is None:
            raise ValueError(
                f"formula: the reference level of {name!r} is {self.reference!r}, which none of "
                f"the fitted rows has. Use one of {format_names(levels)}."
            )
        return [index, *(other for other in order if other != index)]


def parse_factor(node: ast.expr, text: str) -> tuple[ast.expr, FactorOptions | None]:
    """Return the data inside the factor calls around `node`, and their options; None if no call."""
    function = get_function_name(node)
    if not (isinstance(node, ast.Call) and function in _PARAMETERS and node.args):
        return node, None
    data, inner_options = parse_factor(node.args[0], text)
    options, names = inner_options or FactorOptions(), _PARAMETERS[function]
    if len(node.args) > 1 + len(names):
        raise _create_usage_error(text)
    arguments = dict(zip(names, node.args[1:], strict=False))
    for name, value in (arguments | {str(k.arg): k.value for k in node.keywords}).items():
        if name in ("contrast", "contrasts", "contr"):
            options = _parse_contrast(value, options, text)
        elif name in _REFERENCE_KEYWORDS:
            options = replace(options, reference=_read_level(value, text), first_position=1)
        elif name == "levels" and isinstance(levels := read_constant(value, text), list):
            if any(isinstance(level, list) for level in levels):
                raise _create_usage_error(text)
            options = replace(options, levels=tuple(levels))
        else:
            raise _create_usage_error(text)
    return data, options


def _parse_contrast(node: Any, options: FactorOptions, text: str) -> FactorOptions:
    name = get_function_name(node) or get_node_name(node, [])
    if name not in _CONTRASTS:
        raise _create_usage_error(text)
    if not isinstance(node, ast.Call):
        return options
    # In R's contr.treatment(n, base), the reference is the last argument too.
    arguments = [*node.args, *(item.value for item in node.keywords)]
    has_valid_keywords = all(item.arg in _REFERENCE_KEYWORDS for item in node.keywords)
    if len(arguments) > (1 if name == "Treatment" else 2) or not has_valid_keywords:
        raise _create_usage_error(text)
    if not arguments:
        return options
    if name != "Treatment" and len(arguments) == 1 and not node.keywords:
        # A lone number is R's level count, so it is no position.
        return replace(options, reference=_read_level(arguments[0], text), first_position=None)
    reference = _read_level(arguments[-1], text)
    return replace(options, reference=reference, first_position=int(name != "Treatment"))


def _read_level(node: ast.expr, text: str) -> Hashable:
    if isinstance(level := read_constant(node, text), list):
        raise _create_usage_error(text)
    return level


def _create_usage_error(text: str) -> ValueError:
    return ValueError(
        f"formula: {text!r} is not supported. A factor has treatment coding, and takes a "
        "reference level or an order, as in C(g, Treatment('a')) or C(g, levels=['b', 'a'])."
    )
