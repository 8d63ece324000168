"""Tighten the bounds of integer and continuous variables by linear rows."""

from math import ceil, floor, inf

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, kernel

_MAX_PROPAGATION_PASSES = 20
_ROUNDING = 1e-13


@kernel
def propagate_rows(
    starts: ndarray,
    indices: ndarray,
    coefs: ndarray,
    limits: ndarray,
    is_integer: ndarray,
    bounds: ndarray,
) -> bool:
    """Tighten `bounds` by the CSR rows within `limits`; return False if they are infeasible.

    Both arrays hold the lower values in row 0 and the upper values in row 1.
    """
    for _ in range(_MAX_PROPAGATION_PASSES):
        change_count = 0
        for row in range(len(starts) - 1):
            entries = slice(starts[row], starts[row + 1])
            for side in range(2):
                sign = 2.0 * side - 1.0
                if sign * limits[side, row] < inf:
                    count = _propagate_inequality(
                        indices[entries],
                        coefs[entries],
                        sign,
                        limits[side, row],
                        is_integer,
                        bounds,
                    )
                    if count < 0:
                        return False
                    change_count += count
        if change_count == 0:
            break
    return True


@inlined
def _propagate_inequality(
    indices: ndarray,
    coefs: ndarray,
    sign: float,
    limit: float,
    is_integer: ndarray,
    bounds: ndarray,
) -> int:
    """Apply `sign * (coefs @ x - limit) <= 0`; return the count of large changes, -1 if infeasible.

    With every other variable at the end that minimises the sum, each may use up the slack.
    """
    slack, unbounded_count, change_count = sign * limit, 0, 0
    for k in range(len(indices)):
        minimum = sign * coefs[k] * bounds[int(sign * coefs[k] < 0), indices[k]]
        if minimum == -inf:
            unbounded_count += 1
        else:
            slack += _ROUNDING * abs(minimum) - minimum
    if unbounded_count == 0 and slack < 0:
        return -1
    for k in range(len(indices) if unbounded_count < 2 else 0):
        index, side = indices[k], int(sign * coefs[k] > 0)
        start, direction = bounds[1 - side, index], 2.0 * side - 1.0
        if unbounded_count == (abs(start) == inf):
            implied = (0.0 if unbounded_count else start) + slack / (sign * coefs[k])
            if is_integer[index] and abs(implied) < 1e15:
                implied = floor(implied + 1e-9) if side else ceil(implied - 1e-9)
            gain = direction * (bounds[side, index] - implied)
            if gain > 0:
                bounds[side, index] = implied
                change_count += (
                    is_integer[index] or gain > 0.1 * abs(implied - start) or gain == inf
                )
    return change_count
