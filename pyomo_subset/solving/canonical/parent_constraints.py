"""The parent model's constraints and objective over indexed variables, evaluated on vectors."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.contrib.fbbt.fbbt import compute_bounds_on_expr
from pyomo.core.base.var import VarData
from pyomo.core.expr import LinearExpression, MonomialTermExpression
from pyomo.core.expr.calculus.derivatives import differentiate
from pyomo.core.expr.calculus.diff_with_pyomo import DifferentiationException
from pyomo.core.expr.visitor import ExpressionReplacementVisitor, IdentifyVariableVisitor
from pyomo.repn.linear import LinearRepnVisitor
from pyomo.repn.util import InvalidNumber

from pyomo_subset.problem.constraints import CONSTRAINT_TOLERANCE
from pyomo_subset.runtime.precision import SUM_ROUNDING

_PROPAGATION_PASSES = 3
_CONTINUOUS_ROUNDING = 1e-13
_DIFFERENCE_STEP = 1e-4


@dataclass(frozen=True, eq=False)
class NonlinearTerm:
    """An expression over private copies of variables, so that evaluating it changes no model.

    Attributes:
        variables: Each copy, by the index of its original.
    """

    expression: Any
    variables: dict[int, VarData]

    def evaluate(self, point: np.ndarray) -> float:
        """Return the value at `point`; NaN where it is undefined."""
        for index, variable in self.variables.items():
            variable.set_value(float(point[index]), skip_validation=True)
        try:
            return float(self.expression())
        except (ArithmeticError, TypeError, ValueError):
            return math.nan

    def compute_gradient(self, point: np.ndarray) -> np.ndarray:
        """Return the derivative in each of `variables` at `point`; NaN where it is undefined."""
        self.evaluate(point)
        try:
            slopes = differentiate(self.expression, wrt_list=list(self.variables.values()))
            return np.array(slopes, dtype=float)
        except (ArithmeticError, TypeError, ValueError, DifferentiationException):
            return np.full(len(self.variables), math.nan)

    def estimate_sensitivity(self, point: np.ndarray, index: int, unit: float) -> float:
        """Return how much the value changes when variable `index` moves by `unit`."""
        value, moved = self.evaluate(point), point.copy()
        for step in (_DIFFERENCE_STEP, -_DIFFERENCE_STEP):
            moved[index] = point[index] + step * unit
            if math.isfinite(change := abs((self.evaluate(moved) - value) / step)):
                return change
        return 0.0


@dataclass(eq=False)
class ParentConstraint:
    """`lower <= constant + sum(coef * x[index]) + nonlinear <= upper`, at the Params' values.

    Attributes:
        coefs: Each linear coefficient, by its variable's index.
    """

    name: str
    coefs: dict[int, float]
    lower: float
    upper: float
    constant: float = 0.0
    nonlinear: NonlinearTerm | None = None

    @cached_property
    def indices(self) -> list[int]:
        """The index of every variable; one that is also in the nonlinear term comes twice."""
        return [*self.coefs, *(self.nonlinear.variables if self.nonlinear else ())]

    @property
    def constant_magnitude(self) -> float:
        """The largest distance from `constant` to a finite limit."""
        limits = (self.lower, self.upper)
        return max((abs(x - self.constant) for x in limits if math.isfinite(x)), default=0.0)

    def evaluate(self, point: np.ndarray) -> float:
        """Return the body at `point`; NaN if a value is missing or the body is undefined."""
        total = self.constant + (self.nonlinear.evaluate(point) if self.nonlinear else 0.0)
        return float(total + sum(coef * point[index] for index, coef in self.coefs.items()))

    def compute_sensitivities(self, point: np.ndarray, units: np.ndarray) -> list[float]:
        """Return how much the body changes when each variable moves by its entry of `units`."""
        changes = [abs(coef) * units[index] for index, coef in self.coefs.items()]
        if term := self.nonlinear:
            changes += [term.estimate_sensitivity(point, i, units[i]) for i in term.variables]
        return changes

    def is_satisfied_at(
        self, point: np.ndarray, tolerances: np.ndarray, is_integer: np.ndarray
    ) -> bool:
        """Return whether `point` is feasible up to `tolerances` on the variables, and rounding.

        Integers have no tolerance, so their coefficients widen nothing, however large they are.
        """
        total = self.evaluate(point)
        if self.lower <= total <= self.upper or not math.isfinite(total):
            return self.lower <= total <= self.upper
        steps = [abs(coef) for index, coef in self.coefs.items() if is_integer[index] and coef]
        slack = max(self.compute_sensitivities(point, tolerances), default=0.0)
        slack += CONSTRAINT_TOLERANCE * min(steps, default=0.0)
        slack += _CONTINUOUS_ROUNDING * (abs(self.constant) + abs(total))
        for index, coef in self.coefs.items():
            rounding = SUM_ROUNDING if is_integer[index] else _CONTINUOUS_ROUNDING
            slack += rounding * abs(coef * point[index])
        return self.lower - slack <= total <= self.upper + slack

    def find_lock_directions(self, index: int) -> set[str]:
        """Return whether the constraint may need variable `index` `"lower"` or `"higher"`."""
        min_slope = max_slope = self.coefs.get(index, 0.0)
        if (term := self.nonlinear) and index in term.variables:
            slope = differentiate(
                term.expression, wrt=term.variables[index], mode="reverse_symbolic"
            )
            lower, upper = compute_bounds_on_expr(slope)
            min_slope += -math.inf if lower is None else lower
            max_slope += math.inf if upper is None else upper
        has_upper, has_lower = self.upper < math.inf, self.lower > -math.inf
        locks = {
            "lower": (max_slope > 0 and has_upper) or (min_slope < 0 and has_lower),
            "higher": (min_slope < 0 and has_upper) or (max_slope > 0 and has_lower),
        }
        return {direction for direction, is_locked in locks.items() if is_locked}

    def generate_inequalities(
        self, bounds: list[list[float]]
    ) -> Iterator[tuple[dict[int, float], float]]:
        """Yield the inequalities `sum(coef * x) <= limit` that it implies within `bounds`."""
        lower, upper = 0.0, 0.0
        if self.nonlinear:
            for index, variable in self.nonlinear.variables.items():
                variable.bounds = bounds[index]
            lower, upper = compute_bounds_on_expr(self.nonlinear.expression)
        if self.upper < math.inf and lower is not None:
            yield self.coefs, self.upper - self.constant - lower
        if self.lower > -math.inf and upper is not None:
            yield {i: -coef for i, coef in self.coefs.items()}, self.constant + upper - self.lower


class ConstraintMatrix:
    """The linear parts of `constraints` in coordinate form, to test them all at once."""

    def __init__(self, constraints: Sequence[ParentConstraint]) -> None:
        self.constraints = constraints
        self.rows = np.repeat(np.arange(len(constraints)), [len(c.coefs) for c in constraints])
        chain, count = itertools.chain.from_iterable, len(self.rows)
        self.columns = np.fromiter(chain(c.coefs for c in constraints), np.int64, count)
        self.coefs = np.fromiter(chain(c.coefs.values() for c in constraints), float, count)
        self.lower = np.array(
            [math.nan if c.nonlinear else c.lower - c.constant for c in constraints]
        )
        self.upper = np.array([c.upper - c.constant for c in constraints])

    def compute_violations(self, point: np.ndarray) -> np.ndarray:
        """Return how far `point` is beyond each constraint's limits; NaN for a nonlinear one."""
        totals = np.bincount(self.rows, self.coefs * point[self.columns], len(self.constraints))
        with np.errstate(invalid="ignore"):
            return np.maximum(self.lower - totals, totals - self.upper)

    def find_candidate_violations(self, point: np.ndarray) -> list[ParentConstraint]:
        """Return the nonlinear constraints, and those that `point` violates without a tolerance."""
        is_satisfied = self.compute_violations(point) <= 0
        return [self.constraints[row] for row in np.flatnonzero(~is_satisfied).tolist()]


class ConstraintReader:
    """Reads Pyomo expressions as ParentConstraints; `get_index` numbers their variables.

    It has walkers of its own: `identify_variables` and `generate_standard_repn(quadratic=False)`
    keep their state in globals, which would corrupt the work of other threads.
    """

    def __init__(self, get_index: Callable[[VarData], int]) -> None:
        self._get_index = get_index
        self._linear = LinearRepnVisitor({})
        self._variables = IdentifyVariableVisitor(include_fixed=False)

    def read_constraint(
        self, name: str, body: Any, lower: float | None, upper: float | None
    ) -> ParentConstraint:
        """Return `lower <= body <= upper`, in which fixed variables and Params are constants."""
        repn = self._linear.walk_expression(body)
        terms = [(self._linear.var_map[key], coef) for key, coef in repn.linear.items()]
        for variable, number in [*terms, (None, repn.constant), (None, repn.nonlinear)]:
            if _is_invalid_number(number):
                location = "" if variable is None else f" on {variable.name}"
                raise ValueError(
                    f"{name} has a NaN or infinite number{location}. Give it a finite value; to "
                    "rule a term out, fix its `selected` at 0."
                )
        return ParentConstraint(
            name,
            {self._get_index(variable): float(coef) for variable, coef in terms},
            *fill_bounds(lower, upper),
            float(repn.constant),
            None if repn.nonlinear is None else self._copy_nonlinear_term(repn.nonlinear),
        )

    def _copy_nonlinear_term(self, expression: Any) -> NonlinearTerm:
        originals = list(self._variables.walk_expression(expression))
        copies = {id(variable): create_variable(variable.bounds) for variable in originals}
        copied = ExpressionReplacementVisitor(copies).walk_expression(expression)
        return NonlinearTerm(copied, {self._get_index(v): copies[id(v)] for v in originals})


def read_flat_terms(body: Any, indices: Mapping[int, int]) -> tuple[dict[int, float], float] | None:
    """Return the coefficients and constant of a flat sum, several times faster than a walker.

    It returns None unless the terms are finite numbers times distinct, unfixed variables whose
    `id` is in `indices`.
    """
    if type(body) is not LinearExpression:
        return None
    coefs, constant = {}, 0.0
    for term in body.args:
        if type(term) in (float, int):
            constant += term
            continue
        coef, variable = term.args if type(term) is MonomialTermExpression else (1.0, term)
        index = indices.get(id(variable))
        if index is None or index in coefs or variable.fixed or type(coef) not in (float, int):
            return None
        coefs[index] = float(coef)
    if 0.0 in coefs.values():
        coefs = {index: coef for index, coef in coefs.items() if coef}
    return (coefs, constant) if math.isfinite(constant + sum(coefs.values())) else None


def _is_invalid_number(item: Any) -> bool:
    return isinstance(item, InvalidNumber) or (isinstance(item, Real) and not math.isfinite(item))


def propagate_bounds(constraints: Sequence[ParentConstraint], bounds: list[list[float]]) -> None:
    """Tighten `bounds`, a `[lower, upper]` for each variable, by what `constraints` imply."""
    # Two variables without any bound in a constraint leave it nothing to imply.
    free = {index for index, interval in enumerate(bounds) if interval == [-math.inf, math.inf]}
    for _ in range(_PROPAGATION_PASSES):
        pending = [c for c in constraints if len(free.intersection(c.coefs)) < 2]
        _propagate_once([item for c in pending for item in c.generate_inequalities(bounds)], bounds)
        free = {index for index in free if bounds[index] == [-math.inf, math.inf]}


def _propagate_once(
    inequalities: Sequence[tuple[dict[int, float], float]], bounds: list[list[float]]
) -> None:
    for coefs, limit in inequalities:
        minima = [coef * bounds[index][coef < 0] for index, coef in coefs.items()]
        unbounded_count = minima.count(-math.inf)
        total = sum(minimum for minimum in minima if minimum > -math.inf)
        for (index, coef), minimum in zip(coefs.items(), minima, strict=True):
            if unbounded_count == (minimum == -math.inf):
                implied = (limit - total + (0.0 if unbounded_count else minimum)) / coef
                tighten = min if coef > 0 else max
                bounds[index][coef > 0] = tighten(bounds[index][coef > 0], implied)


def create_variable(bounds: Any = (None, None), domain: Any = pyo.Reals) -> VarData:
    """Return a variable that belongs to no model."""
    variable = pyo.Var(bounds=bounds, domain=domain)
    variable.construct()
    return variable


def get_bounds(variable: VarData) -> list[float]:
    """Return the variable's `[lower, upper]`, with infinity for a missing one."""
    return list(fill_bounds(*variable.bounds))


def fill_bounds(lower: float | None, upper: float | None) -> tuple[float, float]:
    """Return `lower` and `upper`, with infinity for None."""
    return -math.inf if lower is None else lower, math.inf if upper is None else upper
