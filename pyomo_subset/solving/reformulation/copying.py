"""Copy expressions of the user's model to a working model, which has separate variables."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import pyomo.environ as pyo
from pyomo.common.numeric_types import native_types
from pyomo.core.base.block import BlockData
from pyomo.core.base.var import VarData
from pyomo.core.expr.visitor import ExpressionReplacementVisitor
from pyomo.repn import generate_standard_repn

from pyomo_subset.errors import InfeasibleError
from pyomo_subset.formulations.components import build_range
from pyomo_subset.formulations.links import create_sos_constraint


class ModelCopier(ExpressionReplacementVisitor):
    """Substitutes a working-model expression (its image) for each variable, or else a new copy.

    Attributes:
        substitute: The image of each variable, by its `id`.
        units: By `id`, the value of an original per unit of its copy, where that is not 1.
        copies: By `id`, each original and its copy.
        labels: The user's name for each copied constraint, by its `id`.
    """

    def __init__(self, target: BlockData, units: Mapping[int, float] | None = None) -> None:
        super().__init__()
        self.target, self.units = target, units or {}
        self.copies: dict[int, tuple[VarData, VarData]] = {}
        self.labels: dict[int, str] = {}
        target.x = pyo.VarList()
        target.rows = pyo.ConstraintList()

    def beforeChild(self, node: Any, child: Any, child_idx: int) -> tuple[bool, Any]:
        if type(child) in native_types:
            return False, child
        if child.is_expression_type():
            return True, None
        if not child.is_potentially_variable() or child.fixed:
            return False, pyo.value(child)
        return False, self.resolve_image(child)

    def resolve_image(self, variable: VarData) -> Any:
        """Return the image of `variable`; copy the variable first if it has no image."""
        if id(variable) not in self.substitute:
            copy, unit = self.target.x.add(), self.units.get(id(variable), 1.0)
            self.substitute[id(variable)] = copy if unit == 1 else unit * copy
            if variable.is_integer():
                copy.domain = pyo.Binary if variable.is_binary() else pyo.Integers
            bounds = (variable.value,) * 2 if variable.fixed else variable.bounds
            *copy.bounds, value = (x if x is None else x / unit for x in (*bounds, variable.value))
            copy.set_value(value, skip_validation=True)
            self.copies[id(variable)] = variable, copy
        return self.substitute[id(variable)]

    def set_start_values(self, values: Iterable[tuple[VarData, float]]) -> None:
        """Give the copies of the original variables in `values` those values, where they exist."""
        for variable, value in values:
            if id(variable) in self.copies and not math.isnan(value):
                scaled = value / self.units.get(id(variable), 1.0)
                self.copies[id(variable)][1].set_value(scaled, skip_validation=True)

    def add_constraint(
        self, name: str, lower: float, body: Any, upper: float, rescale: bool
    ) -> None:
        """Add a constraint on working variables, divided by its scale if `rescale` is set."""
        repn = generate_standard_repn(body)
        lower, upper = lower - repn.constant, upper - repn.constant
        if repn.is_constant():
            tolerance = 1e-9 * abs(repn.constant)
            if not lower - tolerance <= 0 <= upper + tolerance:
                raise InfeasibleError(f"The model is infeasible: {name} cannot be satisfied.")
        elif lower > -math.inf or upper < math.inf:
            scale = compute_constraint_scale(repn) if rescale else 1.0
            repn.constant = 0
            repn.linear_coefs = [coef / scale for coef in repn.linear_coefs]
            repn.quadratic_coefs = [coef / scale for coef in repn.quadratic_coefs]
            if repn.nonlinear_expr is not None:
                repn.nonlinear_expr = repn.nonlinear_expr / scale
            constraint = self.target.rows.add(
                build_range(lower / scale, repn.to_expression(), upper / scale)
            )
            self.labels[id(constraint)] = name

    def add_sos_constraint(self, sos: Any) -> None:
        """Copy an SOS constraint; a member whose image is no variable gets one."""
        members, weights = [], []
        for variable, weight in sos.get_items():
            image = self.resolve_image(variable)
            if id(variable) in self.units and not isinstance(image, VarData | float):
                image = image.args[1]
            elif not isinstance(image, VarData):
                member = self.target.x.add()
                member.set_value(variable.value, skip_validation=True)
                self.add_constraint(sos.name, 0.0, member - image, 0.0, rescale=False)
                image = member
            members.append(image)
            weights.append(pyo.value(weight))
        # Declared only when needed: an empty one still writes a section that some solvers reject.
        name = f"sos{sos.level}"
        if self.target.component(name) is None:
            self.target.add_component(
                name, create_sos_constraint(pyo.NonNegativeIntegers, sos.level)
            )
        sos_constraints, index = self.target.component(name), len(self.labels)
        sos_constraints.add(index, members, weights)
        self.labels[id(sos_constraints[index])] = sos.name

    def add_block(self, block: BlockData) -> None:
        """Copy the active constraints of `block` without rescaling."""
        for constraint in block.component_data_objects(pyo.Constraint, active=True):
            lower = -math.inf if constraint.lb is None else constraint.lb
            upper = math.inf if constraint.ub is None else constraint.ub
            self.add_constraint(
                constraint.name, lower, self.walk_expression(constraint.body), upper, rescale=False
            )
        for sos in block.component_data_objects(pyo.SOSConstraint, active=True):
            self.add_sos_constraint(sos)


def compute_constraint_scale(repn: Any) -> float:
    """Return the largest coefficient on a continuous variable, or else the least on an integer.

    A solver's tolerance then equals the verifier's, regardless of the constraint's scale.
    """
    if repn.nonlinear_expr is not None:
        return 1.0
    linear = [(abs(c), v) for c, v in zip(repn.linear_coefs, repn.linear_vars, strict=True) if c]
    continuous = [magnitude for magnitude, variable in linear if not variable.is_integer()]
    continuous += [abs(coef) for coef in repn.quadratic_coefs if coef]
    return (
        max(continuous) if continuous else min((magnitude for magnitude, _ in linear), default=1.0)
    )


def compute_objective_scale(repn: Any) -> float:
    """Return the number nearest to 1 within the range of the coefficient magnitudes of `repn`."""
    magnitudes = [abs(coef) for coef in (*repn.linear_coefs, *repn.quadratic_coefs) if coef]
    if repn.nonlinear_expr is not None or not magnitudes:
        return 1.0
    return min(max(1.0, min(magnitudes)), max(magnitudes))
