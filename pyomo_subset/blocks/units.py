"""The equations that convert the scaled slopes to coefficients in the user's units.

They are a Block's only badly scaled rows, so they must not affect the rest of its model.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo

from pyomo_subset.blocks.base import RegressionBlockData
from pyomo_subset.formulations.components import (
    FormulationComponents,
    ScaledPoint,
    add_constraints,
    build_weighted_sum,
)
from pyomo_subset.formulations.scaled_problem import INTERCEPT, ScaledProblem
from pyomo_subset.formulations.trimmed.model import ScaledRows

# Solvers drop matrix entries below about this.
_MIN_ENTRY = 1e-9
# A slope's largest entry in a row: the target, and the limit of a reliable solve.
_TARGET_ENTRY, _MAX_ENTRY = 1e2, 1e4
# A row is well scaled if its unit and its largest weight are within this factor of 1.
_MAX_SCALE = 1e3
# SCIP's presolve eliminates a variable that is at most 1e6 times another.
_MAX_FACTOR_EXPONENT = 19
# In a larger unit, a variable's reduced cost is below the dual tolerance far from the optimum.
_MAX_UNIT = 1e5


class _Conversion(NamedTuple):
    """`weights @ slopes[indices] + constant`, in which a change of `unit` is a standard error."""

    indices: list[int]
    weights: np.ndarray
    constant: float
    unit: float

    @property
    def max_weight(self) -> float:
        """The largest weight, where the constant counts as that of a large slope."""
        return float(np.abs(self.weights).max(initial=abs(self.constant) / _MAX_ENTRY))

    def divide(self, factor: float) -> "_Conversion":
        """Return the conversion whose value is `factor` times smaller."""
        weights, constant = self.weights / factor, self.constant / factor
        return _Conversion(self.indices, weights, constant, self.unit / factor)

    def compute_values(self, point: ScaledPoint) -> list[float]:
        """Return its one value at `point`."""
        return [self.weights @ point.slopes[self.indices] + self.constant]


def add_unit_conversion(
    block: RegressionBlockData,
    components: FormulationComponents,
    scaled: ScaledProblem | ScaledRows,
) -> None:
    """Equate `coef` and `intercept` with the slopes of `components`; without a slope, with 0."""
    variables, columns, units = (
        [*block.coef.values(), block.intercept],
        scaled.columns,
        scaled.coef_units,
    )
    if isinstance(scaled, ScaledRows):
        x_mean, base_intercept = np.zeros(len(block.coef)), scaled.y_mean
        x_mean[columns] = scaled.x_mean
        columns = np.append(columns, INTERCEPT)[: len(units)]
    else:
        x_mean, base_intercept = block.problem.design.x_mean, scaled.base_intercept
    slope_indices = {column % len(variables): j for j, column in enumerate(columns.tolist())}
    equations: list[Any] = []
    for index, variable in enumerate(variables):
        indices = [slope_indices[index]] if index in slope_indices else []
        row = _Conversion(indices, units[indices], 0.0, float(units[indices].sum()))
        if variable is block.intercept:
            weights = np.append(-x_mean, 1.0)[columns] * units
            row = _Conversion(list(range(len(units))), weights, base_intercept, row.unit)
        row = row._replace(unit=row.unit or row.max_weight or 1.0)
        equations += _generate_equations(components, f"multiple_{index}", variable, row)
    add_constraints(components.block, "units", equations)


def _generate_equations(
    components: FormulationComponents, name: str, variable: Any, row: _Conversion
) -> Iterator[Any]:
    """Yield the equations of `variable == row`; they may need a further Var, called `name`.

    A variable in a large unit becomes a power of 2 times that Var, so that presolve can remove it.
    Dividing by the square root of the unit keeps both sides' entries above `_MIN_ENTRY`. Large
    weights need a larger divisor: if a row's rounding error exceeds the feasibility tolerance, a
    solver discards the solution and still prunes its node.
    """
    is_badly_scaled = row.unit < 1 / _MAX_SCALE or row.max_weight > _MAX_SCALE
    if row.unit > _MAX_SCALE:
        factor = 2.0 ** min(int(math.log2(row.unit)), _MAX_FACTOR_EXPONENT)
        row, multiple = row.divide(factor), pyo.Var()
        components.block.add_component(name, multiple)
        components.register([multiple], row.compute_values)
        yield variable / factor == multiple
        variable = multiple
    divisor = min(max(math.sqrt(row.unit), row.max_weight / _TARGET_ENTRY), 0.1 / _MIN_ENTRY)
    has_valid_entries = row.unit / divisor > _MIN_ENTRY and row.max_weight / divisor <= _MAX_ENTRY
    components.has_reliable_units &= has_valid_entries and row.unit <= _MAX_UNIT
    entries = [1.0, *-row.weights]
    variables = [variable, *(components.slopes[j] for j in row.indices)]
    if is_badly_scaled:
        entries.append(row.unit)
        variables.append(_declare_implicit_zero(components))
    yield build_weighted_sum(np.divide(entries, divisor), variables) == row.constant / divisor


def _declare_implicit_zero(components: FormulationComponents) -> Any:
    """Return a free Var that is 0 in every relaxation, though no single row bounds it.

    In a row it stops two presolve steps that cut off solutions on badly scaled data. One replaces
    a slope with its coefficient. The other propagates bounds to a coefficient near 1e-9, rounds
    them to 0, and propagates that back to the slope.
    """
    block = components.block
    if block.component("zero") is None:
        block.zero = pyo.Var(range(2))
        x, y = components.register(block.zero.values(), _compute_zeros)
        # The left sides sum to 0, so all three are 0.
        add_constraints(block, "zero_rows", [x + y >= 0, y - 2 * x >= 0, x - 2 * y >= 0])
    return block.zero[0]


def _compute_zeros(point: ScaledPoint) -> tuple[float, float]:
    return 0.0, 0.0
