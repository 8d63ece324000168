"""Pyomo Params as the integer options of a Block."""

from typing import Any

import pyomo.environ as pyo

from pyomo_subset.data.transforms.operations import is_symbolic


def read_parameter(parameter_name: str, option: Any) -> tuple[Any, Any]:
    """Return the current value of `option`, and `option` itself if it is mutable or else None."""
    if getattr(option, "is_indexed", bool)():
        raise TypeError(
            f"{parameter_name} is the indexed component {option.name}; pass one of its members."
        )
    if not is_symbolic(option):
        return option, None
    # A named Expression reports itself as potentially variable, whatever it holds.
    expression = option.expr if option.is_named_expression_type() else option
    if expression.is_potentially_variable():
        raise TypeError(
            f"{parameter_name} must be a number or a Param; got the variable expression {option}. "
            "To make the size a decision, constrain the Block's size Var."
        )
    value = pyo.value(expression, exception=False)
    if value is None:
        raise ValueError(f"{parameter_name}={option} has no value; initialize the Param.")
    # An expression in Params evaluates to a float, but a float `keep` up to 1.0 is a fraction.
    if isinstance(value, float) and value.is_integer() and (parameter_name, value) != ("keep", 1):
        value = int(value)
    return value, None if expression.is_constant() else expression
