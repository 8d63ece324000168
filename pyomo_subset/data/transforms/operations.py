"""The operators and elementwise functions of a formula, on numbers and on Pyomo expressions."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pyomo_subset.data.input.columns import convert_to_floats

COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
# These keep long integers exact; the others would let a Python integer grow without limit.
_EXACT_NODES = (ast.Add, ast.Sub, ast.FloorDiv, ast.Mod, ast.USub, ast.UAdd)
_EXACT_OPERATORS = {*(OPERATORS[node] for node in _EXACT_NODES), *COMPARISONS.values()}
_PYOMO_FUNCTIONS = ("log", "log10", "exp", "sqrt", "sin", "cos", "tan", "tanh", "floor", "ceil")
_DERIVED_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": lambda x: _build_absolute_value(x),
    "log1p": lambda x: apply_function("log", 1 + x),
    "log2": lambda x: apply_function("log", x) / math.log(2),
    "square": lambda x: _build_power(x, 2),
    "minimum": lambda a, b: (a + b - _build_absolute_value(a - b)) / 2,
    "maximum": lambda a, b: (a + b + _build_absolute_value(a - b)) / 2,
}
ELEMENTWISE_FUNCTIONS = (*_PYOMO_FUNCTIONS, *_DERIVED_FUNCTIONS)


class DiscontinuityError(ValueError):
    """A transform is discontinuous, so it has no algebraic form in a Pyomo variable."""


def is_symbolic(value: Any) -> bool:
    """Return whether `value` is a Pyomo variable, parameter or expression."""
    return hasattr(value, "is_expression_type")


def apply_operator(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply one of `OPERATORS` or `COMPARISONS`. A comparison returns 1.0 or 0.0."""
    is_division = function in (operator.floordiv, operator.mod)
    is_comparison = function in COMPARISONS.values()
    if any(map(is_symbolic, operands)):
        if is_comparison:
            raise DiscontinuityError("a comparison is discontinuous")
        operands = _convert_constants(operands)
        if function is operator.pow:
            return _build_power(*operands)
        if not is_division:
            return function(*operands)
        dividend, divisor = operands
        quotient = apply_function("floor", dividend / divisor)
        return quotient if function is operator.floordiv else dividend - divisor * quotient
    is_exact = function in _EXACT_OPERATORS and all(map(_is_exact_integer, operands))
    if not is_exact or (is_division and not np.all(operands[1])):
        operands = tuple(map(convert_to_floats, operands))
    return function(*operands) * 1.0 if is_comparison else function(*operands)


def apply_function(name: str, *arguments: Any) -> Any:
    """Apply one of `ELEMENTWISE_FUNCTIONS`."""
    if not any(map(is_symbolic, arguments)):
        return getattr(np, name)(*map(convert_to_floats, arguments))
    import pyomo.core.expr

    function = _DERIVED_FUNCTIONS.get(name) or getattr(pyomo.core.expr, name)
    return function(*_convert_constants(arguments))


def compute_range(expression: Any) -> tuple[float, float]:
    """Return the interval in which the bounds of its variables keep `expression`."""
    from pyomo.contrib.fbbt.fbbt import compute_bounds_on_expr

    # A fixed variable may be unfixed after the expression is built.
    minimum, maximum = compute_bounds_on_expr(expression, ignore_fixed=True)
    return -math.inf if minimum is None else minimum, math.inf if maximum is None else maximum


def _build_power(base: Any, exponent: Any) -> Any:
    """Return `base**exponent` with a positive factor outside, where it merges with the slope."""
    from pyomo.core.expr import ProductExpression

    if type(base) is ProductExpression and not is_symbolic(exponent):
        factor, operand = base.args
        if not is_symbolic(factor) and factor > 0:
            return factor**exponent * operand**exponent
    return base**exponent


def _build_absolute_value(expression: Any) -> Any:
    from pyomo.contrib.solver.solvers.scip import base as scip_interface
    from pyomo.core.expr import numeric_expr

    # Pyomo 6.11's SCIP interface has a handler for abs, but does not map these node types to it.
    # The portable sqrt(x**2) is no substitute: it turns a tolerance of 1e-6 into 1e-3.
    handlers = scip_interface._operator_map
    for node_type in (numeric_expr.AbsExpression, numeric_expr.NPV_AbsExpression):
        handlers.setdefault(node_type, handlers[numeric_expr.UnaryFunctionExpression])
    return abs(expression)


def _convert_constants(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        value if is_symbolic(value) else float(convert_to_floats(value)) for value in values
    )


def _is_exact_integer(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, np.ndarray) and value.dtype == object)
