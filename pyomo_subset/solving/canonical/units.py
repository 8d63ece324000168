"""The unit of each of the parent's continuous variables, derived from the model alone.

A unit changes in proportion when the user rescales a variable or a constraint. Tolerances and
working variables that are measured in it therefore do not depend on the user's choice of units.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from pyomo_subset.solving.canonical.parent_constraints import ParentConstraint

# A unit is at least this share of the constants beside its variable, to keep scaled values small.
_MIN_CONSTANT_SHARE = 1e-6


def derive_parent_units(
    constraints: Iterable[ParentConstraint],
    bounds: Mapping[int, list[float]],
    known_units: Mapping[int, float],
    is_integer: np.ndarray,
) -> dict[int, float]:
    """Return a power of 2 by index, for those variables in `bounds` that anything gives a scale.

    Units spread through the linear `constraints` from `known_units`, those of the Blocks. A
    variable that they do not reach gets the median scale of the constants beside it, or a bound.
    """
    constraints_of: dict[int, list[ParentConstraint]] = defaultdict(list)
    for constraint in constraints:
        for index in () if constraint.nonlinear else constraint.coefs:
            constraints_of[index].append(constraint)
    units, pending = dict(known_units), dict(bounds)
    _propagate_units(list(units), units, pending, constraints_of)
    anchored = {}
    for index, interval in pending.items():
        scales = [
            scale / abs(constraint.coefs[index])
            for constraint in constraints_of[index]
            if constraint.coefs[index] and (scale := _find_constant_scale(constraint, is_integer))
        ] or [abs(bound) for bound in interval if 0 < abs(bound) < math.inf][-1:]
        if scales:
            anchored[index] = _round_unit(statistics.median_low(scales), interval)
    units.update(anchored)
    pending = {index: interval for index, interval in pending.items() if index not in anchored}
    _propagate_units(list(anchored), units, pending, constraints_of)
    return {index: unit for index, unit in units.items() if index not in known_units}


def _propagate_units(
    frontier: list[int],
    units: dict[int, float],
    pending: dict[int, list[float]],
    constraints_of: Mapping[int, list[ParentConstraint]],
) -> None:
    """Move variables from `pending` to `units`, breadth first; the finest candidate unit wins."""
    while frontier and pending:
        candidates: dict[int, float] = {}
        for constraint in dict.fromkeys(c for i in frontier for c in constraints_of.get(i, ())):
            scale = max(abs(coef) * units.get(i, 0.0) for i, coef in constraint.coefs.items())
            scale = max(scale, _MIN_CONSTANT_SHARE * constraint.constant_magnitude)
            for index, coef in constraint.coefs.items():
                if index in pending and coef and scale:
                    candidates[index] = min(candidates.get(index, math.inf), scale / abs(coef))
        for index, unit in candidates.items():
            units[index] = _round_unit(unit, pending.pop(index))
        frontier = list(candidates)


def _find_constant_scale(constraint: ParentConstraint, is_integer: np.ndarray) -> float:
    """Return the constant, or else the least coefficient on an integer; 0 if there is neither."""
    steps = [abs(coef) for index, coef in constraint.coefs.items() if is_integer[index] and coef]
    return constraint.constant_magnitude or min(steps, default=0.0)


def _round_unit(unit: float, interval: list[float]) -> float:
    """Return the power of 2 below `unit`, and below the width of `interval`."""
    lower, upper = interval
    return math.ldexp(0.5, math.frexp(min(unit, upper - lower) if lower < upper else unit)[1])
