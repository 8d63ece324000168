"""Undo what `core.scale_model` does to regression Blocks, on a copy of the scaled model.

It renames and scales their Vars, and expands `loss`, `rss` and `criterion` wherever they are used.
The parent's Vars and constraints stay scaled, which changes no solution.
"""

import math
from dataclasses import replace
from typing import Any

import pyomo.environ as pyo
from pyomo.common.collections import ComponentMap
from pyomo.core.base.block import BlockData
from pyomo.core.expr.visitor import (
    ExpressionReplacementVisitor,
    replace_expressions,
)
from pyomo.gdp import Disjunct
from pyomo.repn import generate_standard_repn

from pyomo_subset.blocks.base import SCALING_FACTORS, RegressionBlockData
from pyomo_subset.blocks.measures import MeasureReplacer
from pyomo_subset.errors import UnsupportedModelError
from pyomo_subset.results.result import Result


class UnscaledCopy:
    """A copy of a scaled model, whose regression Blocks are as they were before scaling.

    Attributes:
        model: The copy.
        objective_factor: The scaled model's objective per unit of the copy's.
    """

    def __init__(self, scaled: BlockData) -> None:
        for disjunct in scaled.component_objects(Disjunct):
            raise UnsupportedModelError(
                f"core.scale_model does not scale the Disjunct {disjunct.name}. Pass the original "
                "model to solve and to read_fit."
            )
        self.model = scaled.clone()
        self._factors = vars(self.model).pop(SCALING_FACTORS)
        self._unscaled: dict[int, float] = {}
        self._variable_pairs, self._constraint_pairs = (
            list(zip(*(m.component_data_objects(ctype) for m in (scaled, self.model)), strict=True))
            for ctype in (pyo.Var, pyo.Constraint)
        )
        blocks = [b for b in self.model.block_data_objects() if isinstance(b, RegressionBlockData)]
        for block in blocks:
            self._restore_variables(block)
        self._restore_expressions(blocks)
        self.objective_factor = 1.0
        for objective in self.model.component_data_objects(pyo.Objective, active=True):
            self._restore_objective(objective, blocks)

    def _restore_variables(self, block: RegressionBlockData) -> None:
        for component in list(block.component_objects((pyo.Var, pyo.Constraint))):
            name, owner = component.local_name, component.parent_block()
            if name.startswith("scaled_"):
                owner.del_component(component)
                owner.add_component(name.removeprefix("scaled_"), component)
        for variable in block.component_data_objects(pyo.Var):
            if (factor := self._factors.get(variable, 1.0)) == 1:
                continue
            if variable.is_integer():
                raise UnsupportedModelError(
                    f"core.scale_model has scaled the integer {variable.name} by {factor:g}, which "
                    "changes the model. Give scaling factors to continuous variables only."
                )
            self._unscaled[id(variable)] = factor
            *bounds, value = (x and x / factor for x in (*variable.bounds, variable.value))
            variable.bounds = bounds if factor > 0 else bounds[::-1]
            variable.set_value(value, skip_validation=True)

    def _restore_expressions(self, blocks: list[RegressionBlockData]) -> None:
        variables = [v for block in blocks for v in block.component_data_objects(pyo.Var)]
        factors = {id(v): self._unscaled.get(id(v), 1.0) for v in variables}
        scaled_images = {id(v): v / factors[id(v)] for v in variables}
        images = {id(v): factors[id(v)] * v for v in variables}
        private_restorer, expansions = ExpressionReplacementVisitor(dict(images)), []
        measures = (m for b in blocks for m in (b.criterion, b.get_measure("rss"), b.rss, b.loss))
        for measure in {id(m): m for m in measures}.values():
            if measure.expr.is_variable_type():
                images[id(measure.expr)] = factors[id(measure.expr)] * measure
            elif (
                expansion := replace_expressions(measure.expr, scaled_images)
            ).is_expression_type():
                expansions.append((expansion, measure))
        restorer = MeasureReplacer(images, expansions)
        private_ids = {id(b) for block in blocks for b in block.formulation.block_data_objects()}
        for item in self.model.component_data_objects((pyo.Constraint, pyo.Objective)):
            if item in self._factors:  # Otherwise it was added after scaling.
                visitor = private_restorer if id(item.parent_block()) in private_ids else restorer
                item.set_value(visitor.walk_expression(item.expr))

    def _restore_objective(self, objective: Any, blocks: list[RegressionBlockData]) -> None:
        """Remove the factor from an objective that is a Block's loss, which must stand alone."""
        factor = self._factors.get(objective, 1.0)
        (placeholder := pyo.Var()).construct()
        for block in blocks:
            expression = replace_expressions(objective.expr, {id(block.loss): placeholder})
            repn = generate_standard_repn(expression)
            is_loss = [*map(id, repn.linear_vars)] == [id(placeholder)] and repn.is_linear()
            if (
                is_loss
                and factor > 0
                and not repn.constant
                and math.isclose(repn.linear_coefs[0], factor)
            ):
                objective.expr, self.objective_factor = block.loss, factor

    def copy_values_back(self) -> None:
        """Give the scaled model's Vars the copy's values."""
        for original, copy in self._variable_pairs:
            value = copy.value and copy.value * self._unscaled.get(id(copy), 1)
            original.set_value(value, skip_validation=True)

    def convert_result(self, result: Result) -> Result:
        """Return the copy's `result` in the units of the scaled model's objective."""
        factor = self.objective_factor
        points = tuple(
            point._replace(incumbent=factor * point.incumbent, bound=factor * point.bound)
            for point in result.trace_points
        )
        bound = result.bound and factor * result.bound
        return replace(
            result, objective=factor * result.objective, bound=bound, trace_points=points
        )

    def convert_multipliers(self, duals: ComponentMap, costs: ComponentMap) -> list[ComponentMap]:
        """Return the copy's duals and reduced costs as those of the scaled model.

        `propagate_solution` needs a dual for every constraint, so one that has none gets NaN.
        """
        factor = self.objective_factor
        return [
            ComponentMap(
                (original, factor * duals.get(copy, math.nan))
                for original, copy in self._constraint_pairs
            ),
            ComponentMap(
                (original, factor * costs[copy] / self._unscaled.get(id(copy), 1))
                for original, copy in self._variable_pairs
                if copy in costs
            ),
        ]
