"""Keep the monomials of a Pyomo expression below the magnitude that a solver treats as infinite.

SCIP's interface expands every polynomial in the model's variables, however it is factored. A term
such as `1e-24 * P**4` at `P = 1e6` then exceeds SCIP's infinity of 1e20, and SCIP reports a wrong
optimum. No interface expands a function, so each input is scaled inside an identity function.
"""

import math
from typing import Any

from pyomo_subset.data.transforms.operations import apply_function, compute_range, is_symbolic

# SCIP's `numerics/hugeval`.
_MAX_MONOMIAL = 1e15


def has_large_monomial(column: Any) -> bool:
    """Return whether expanding `column` gives a monomial too large for a solver."""
    # A quadratic keeps its form, which quadratic solvers need.
    return (
        is_symbolic(column)
        and column.polynomial_degree() not in (0, 1, 2)
        and _compute_largest_monomial(column) > _MAX_MONOMIAL
    )


def needs_scaled_inputs(column: Any) -> bool:
    """Return whether `column` is scaled once any column has a large monomial.

    Polynomials cancel each other, so they share one form. `scale_input` rounds a tiny input, which
    a logarithm or a reciprocal would magnify.
    """
    return is_symbolic(column) and (bool(column.polynomial_degree()) or has_large_monomial(column))


def scale_input(x: Any) -> Any:
    """Return `scale * log(exp(x / scale))`, or `x` if it has no finite bounds."""
    if not (is_symbolic(x) and x.is_potentially_variable()):
        return x
    lower, upper = compute_range(x)
    if not 1 < (scale := max(-lower, upper)) < math.inf:
        return x
    return scale * apply_function("log", apply_function("exp", x / scale))


def _compute_largest_monomial(node: Any) -> float:
    """Return the largest product of bounded variables in the expansion of `node`, at least 1."""
    if not (is_symbolic(node) and node.is_potentially_variable()):
        return 1.0
    if node.is_variable_type():
        return max([1.0, *(abs(bound) for bound in node.bounds if bound is not None)])
    if node.is_named_expression_type():
        return _compute_largest_monomial(node.expr)
    magnitudes, operation = list(map(_compute_largest_monomial, node.args)), node.getname()
    if operation in ("prod", "mon"):
        return math.prod(magnitudes)
    if operation == "pow" and not is_symbolic(exponent := node.args[1]):
        return math.exp(min(max(exponent, 1) * math.log(magnitudes[0]), 700))
    return max(magnitudes, default=1.0)
