"""The variables of one formulation, and helpers that write constraints onto a Block."""

import gc
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData
from pyomo.core.base.var import VarData
from pyomo.core.expr import LinearExpression, MonomialTermExpression

from pyomo_subset.runtime.cancellation import raise_if_cancelled

# In criterion points: the error of an approximation that no later round refines.
APPROXIMATION_ERROR = 1e-6


class ScaledPoint(NamedTuple):
    """A solution in the scaled units of a formulation.

    Attributes:
        assignment: A boolean per term and then, in a trimmed model, per row.
    """

    assignment: np.ndarray
    size: int
    slopes: np.ndarray
    residuals: np.ndarray

    @property
    def residual_norm(self) -> float:
        """`|e|**2`."""
        return float(self.residuals @ self.residuals)


class RidgeRow(NamedTuple):
    """The residual `target - weight * a[column]`, whose slope is 0 unless `binary` is 1."""

    column: int
    weight: float
    target: float
    binary: Any


ValueFunction = Callable[[ScaledPoint], Iterable[float]]


class FormulationComponents:
    """The Vars that a formulation has declared on `block`, each with its value function.

    Attributes:
        selected: Each term's binary Var, or the number 0 or 1 where it is fixed.
        size: The integer Var of the size.
        slopes: The scaled slopes `a`.
        residuals: The scaled residuals `e`.
        residual_norm: The Var q that represents `|e|**2`, if there is one.
        size_indicators: The binary `w[k]` of each size k, if there are any.
        perspective_rows: By residual index, the ridge rows whose squares take their perspective.
        has_reliable_units: Whether the unit conversion is within a solver's numerical range.
    """

    def __init__(self, block: BlockData, selected: Sequence[Any], size: VarData) -> None:
        self.block, self.selected, self.size = block, list(selected), size
        self.slopes: list[VarData] = []
        self.residuals: list[VarData] = []
        self.residual_norm: Any = None
        self.size_indicators: dict[int, VarData] = {}
        self.perspective_rows: dict[int, RidgeRow] = {}
        self.has_reliable_units = True
        self._value_functions: list[tuple[list[VarData], ValueFunction]] = []

    def register(self, variables: Iterable[VarData], function: ValueFunction) -> list[VarData]:
        """Return `variables`, whose values the picklable `function` computes."""
        self._value_functions.append((list(variables), function))
        return self._value_functions[-1][0]

    def compute_values(self, point: ScaledPoint) -> Iterator[tuple[VarData, float]]:
        """Yield each registered Var with its value at `point`."""
        for variables, function in self._value_functions:
            yield from zip(variables, map(float, function(point)), strict=True)


def set_values(values: Iterable[tuple[VarData, float]]) -> None:
    """Assign each unfixed Var its value, even if rounding error puts it just outside a bound."""
    for variable, value in values:
        if not variable.fixed:
            variable.set_value(value, skip_validation=True)


def build_weighted_sum(weights: Iterable[float], variables: Iterable[Any]) -> Any:
    """Return the sum without Python-level operator calls; entries of `variables` may be numbers."""
    terms = [
        float(weight) * item
        if isinstance(item, int | float)
        else MonomialTermExpression((float(weight), item))
        for weight, item in zip(weights, variables, strict=True)
        if weight
    ]
    return LinearExpression(terms)


def build_sum_of_squares(variables: Iterable[Any]) -> Any:
    """Return the sum of the squares of `variables`."""
    return pyo.quicksum(x * x for x in variables)


def build_range(lower: float, body: Any, upper: float) -> tuple[Any, ...]:
    """Return `lower <= body <= upper` as a Constraint tuple; a missing bound is infinite."""
    if lower == upper:
        return body, upper
    return None if lower == -math.inf else lower, body, None if upper == math.inf else upper


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Suspend the cyclic collector. Pyomo's `PauseGC` raises if two threads' pauses overlap."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@pause_garbage_collection()
def add_constraints(block: BlockData, name: str, expressions: Iterable[Any]) -> None:
    """Add an indexed Constraint without a rule function, so that the Block is picklable."""
    constraints = pyo.ConstraintList(starting_index=0)
    block.add_component(name, constraints)
    for expression in expressions:
        raise_if_cancelled()
        constraints.add(expression)
