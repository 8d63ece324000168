"""The derivatives of a formula's operators and functions, on numbers and on Pyomo expressions."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pyomo_subset.data.transforms.operations import (
    DiscontinuityError,
    apply_function,
    apply_operator,
    is_symbolic,
)

# Each rule takes the operands' values, and returns the partial derivative in one operand.
PartialDerivatives = tuple[Callable[..., Any], ...]


def _compute_sign(x: Any) -> Any:
    if is_symbolic(x):
        raise DiscontinuityError("the derivative of abs, minimum or maximum is discontinuous")
    return np.sign(x)


def _differentiate_base(base: Any, exponent: Any) -> Any:
    # At an exponent of 0, `base**-1` would make the derivative NaN where the base is 0.
    lower_exponent = exponent - 1 if is_symbolic(exponent) else exponent - (exponent != 0)
    power = apply_operator(operator.pow, base, lower_exponent)
    return apply_operator(operator.mul, exponent, power)


def _differentiate_exponent(base: Any, exponent: Any) -> Any:
    power = apply_operator(operator.pow, base, exponent)
    # A power of 0 is constant in a positive exponent.
    logarithm = apply_function("log", base if is_symbolic(base) else base + (base == 0))
    return apply_operator(operator.mul, power, logarithm)


# By syntax node type or function name. An operation that is absent is discontinuous.
PARTIAL_DERIVATIVES: dict[type | str, PartialDerivatives] = {
    ast.UAdd: (lambda a: 1.0,),
    ast.USub: (lambda a: -1.0,),
    ast.Add: (lambda a, b: 1.0, lambda a, b: 1.0),
    ast.Sub: (lambda a, b: 1.0, lambda a, b: -1.0),
    ast.Mult: (lambda a, b: b, lambda a, b: a),
    ast.Div: (lambda a, b: 1 / b, lambda a, b: -a / b / b),
    ast.Pow: (_differentiate_base, _differentiate_exponent),
    "I": (lambda x: 1.0,),
    "log": (lambda x: 1 / x,),
    "log2": (lambda x: 1 / (x * math.log(2)),),
    "log10": (lambda x: 1 / (x * math.log(10)),),
    "log1p": (lambda x: 1 / (1 + x),),
    "exp": (lambda x: apply_function("exp", x),),
    "sqrt": (lambda x: 0.5 / apply_function("sqrt", x),),
    "square": (lambda x: 2 * x,),
    "sin": (lambda x: apply_function("cos", x),),
    "cos": (lambda x: -apply_function("sin", x),),
    "tan": (lambda x: 1 + apply_function("tan", x) ** 2,),
    "tanh": (lambda x: 1 - apply_function("tanh", x) ** 2,),
    "abs": (_compute_sign,),
    "minimum": (
        lambda a, b: (1 - _compute_sign(a - b)) / 2,
        lambda a, b: (1 + _compute_sign(a - b)) / 2,
    ),
    "maximum": (
        lambda a, b: (1 + _compute_sign(a - b)) / 2,
        lambda a, b: (1 - _compute_sign(a - b)) / 2,
    ),
}
