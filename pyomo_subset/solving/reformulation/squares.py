"""Give each squared linear expression a variable, so that a solver sees a sum of squares."""

from typing import Any

import pyomo.environ as pyo
from pyomo.core.expr import PowExpression
from pyomo.core.expr.visitor import ExpressionReplacementVisitor
from pyomo.repn import generate_standard_repn

from pyomo_subset.solving.reformulation.copying import ModelCopier


class SquareLifter(ExpressionReplacementVisitor):
    """Replaces `base**2` by `(unit * x)**2`, and adds `unit * x == base` to the copier's target.

    Expanded, the `rss` of a ridge Block is a dense quadratic on which SCIP finds no bound.
    """

    def __init__(self, copier: ModelCopier, constraint_name: str) -> None:
        super().__init__()
        self.copier, self.constraint_name = copier, constraint_name

    def beforeChild(self, node: Any, child: Any, child_idx: int) -> tuple[bool, Any]:
        if isinstance(child, PowExpression) and pyo.is_constant(child.arg(1)) and child.arg(1) == 2:
            base = child.arg(0)
            repn = generate_standard_repn(base)
            if repn.is_linear() and len(repn.linear_vars) > 1:
                unit, variable = max(map(abs, repn.linear_coefs)), self.copier.target.x.add()
                if all(item.value is not None for item in repn.linear_vars):
                    variable.set_value(pyo.value(base) / unit)
                body = base / unit - variable
                self.copier.add_constraint(self.constraint_name, 0.0, body, 0.0, rescale=False)
                return False, (unit * variable) ** 2
        return super().beforeChild(node, child, child_idx)
