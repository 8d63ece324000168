"""The working model that is passed to a solver instead of the user's model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData
from pyomo.core.expr import LinearExpression
from pyomo.repn import generate_standard_repn

from pyomo_subset.errors import UnsupportedModelError
from pyomo_subset.formulations.components import build_weighted_sum
from pyomo_subset.solving.adapters.base import Adapter
from pyomo_subset.solving.canonical.canonicalize import CanonicalModel
from pyomo_subset.solving.canonical.parent_constraints import ParentConstraint, get_bounds
from pyomo_subset.solving.glm.writer import GLMWriter
from pyomo_subset.solving.handlers.base import BlockHandler, Coefficients
from pyomo_subset.solving.handlers.glm import GLMHandler
from pyomo_subset.solving.handlers.subset import SubsetHandler
from pyomo_subset.solving.handlers.trimmed import TrimmedHandler
from pyomo_subset.solving.reformulation.copying import ModelCopier, compute_objective_scale
from pyomo_subset.solving.reformulation.linear_rows import (
    add_matrix_rows,
    translate_linear_constraints,
)
from pyomo_subset.solving.reformulation.options import ReformulatedBlock, ReformulationOptions
from pyomo_subset.solving.reformulation.squares import SquareLifter
from pyomo_subset.solving.reformulation.subset import SubsetWriter
from pyomo_subset.solving.reformulation.verbatim import copy_block, write_trimmed_block

_ZERO_TOLERANCE = 1e-12


class WorkingModel:
    """The reformulated Blocks, and the parent's constraints in their scaled variables.

    A Block whose options are None is not written, so `constants`, which maps the model's indices
    to values, must hold its variables. The parent's variables start at `parent_values`.

    Attributes:
        matrix_rows: With `keeps_matrix`, the bulk of the linear constraints, which `model` lacks.
        objective_block: The Block whose loss is the objective, if there is one.
        objective_scale: Otherwise, the parent's objective per unit of the working one.
    """

    def __init__(
        self,
        canonical: CanonicalModel,
        handlers: Sequence[BlockHandler],
        block_options: Sequence[ReformulationOptions | None],
        parent_values: np.ndarray,
        constants: Mapping[int, float] | None = None,
        max_objective_scale: float = math.inf,
        keeps_matrix: bool = False,
    ) -> None:
        self.canonical, self._parent_values, constants = canonical, parent_values, constants or {}
        self.model = model = pyo.ConcreteModel()
        units = {id(canonical.variables[i]): unit for i, unit in canonical.parent_units.items()}
        self.copier = copier = ModelCopier(model, units)
        model.formulations = pyo.Block(range(len(handlers)))
        self.blocks = [
            self._write_block(handler, block, options)
            for handler, block, options in zip(
                handlers, model.formulations.values(), block_options, strict=True
            )
            if options is not None
        ]
        self.objective_block = next((block for block in self.blocks if block.loss), None)
        self.objective_scale = 1.0
        copier.substitute.update({id(canonical.variables[i]): x for i, x in constants.items()})
        # The verifier checks a constraint on constants only, in the user's units.
        constraints = [
            constraint
            for constraint in canonical.constraints
            if not (constraint.indices and all(i in constants for i in constraint.indices))
        ]
        rows, constraints = translate_linear_constraints(constraints, self._get_image)
        self.matrix_rows = rows if keeps_matrix else None
        if rows is not None and not keeps_matrix:
            add_matrix_rows(model.rows, rows)
        for constraint in constraints:
            body = self._translate_body(constraint)
            copier.add_constraint(constraint.name, constraint.lower, body, constraint.upper, True)
        for sos in canonical.sets:
            copier.add_sos_constraint(sos.constraint)
        self._add_objective(max_objective_scale)
        copier.set_start_values(
            zip(canonical.parent_variables, parent_values.tolist(), strict=True)
        )

    def _write_block(
        self, handler: BlockHandler, block: BlockData, options: ReformulationOptions
    ) -> ReformulatedBlock:
        if isinstance(handler, TrimmedHandler):
            return write_trimmed_block(handler, self.copier, options)
        if isinstance(handler, GLMHandler):
            return GLMWriter(handler, block, self.copier, options).write_block()
        is_verbatim = handler.options.uses_rows and options.fixed_solution is None
        if isinstance(handler, SubsetHandler) and not is_verbatim:
            return SubsetWriter(handler, block, self.copier, options).write_block()
        return copy_block(handler, handler.block, self.copier, options)

    def _get_image(self, index: int) -> Any:
        return self.copier.resolve_image(self.canonical.variables[index])

    def _translate_body(self, constraint: ParentConstraint) -> Any:
        """Return the body of `constraint` over the working variables."""
        linear = pyo.quicksum(coef * self._get_image(i) for i, coef in constraint.coefs.items())
        if constraint.nonlinear is None:
            return constraint.constant + linear
        for index, variable in constraint.nonlinear.variables.items():
            self.copier.substitute[id(variable)] = self._get_image(index)
        nonlinear = self.copier.walk_expression(constraint.nonlinear.expression)
        if any(usage.block.problem.design.ridge for usage in self.canonical.usages):
            nonlinear = SquareLifter(self.copier, constraint.name).walk_expression(nonlinear)
        return constraint.constant + linear + nonlinear

    def _add_objective(self, max_scale: float) -> None:
        if self.objective_block and self.objective_block.loss:
            self.model.objective = pyo.Objective(expr=self.objective_block.loss.expression)
            return
        body = self._translate_body(self.canonical.objective)
        self.objective_scale = min(compute_objective_scale(generate_standard_repn(body)), max_scale)
        self.model.objective = pyo.Objective(expr=body / self.objective_scale)
        self.copier.labels[id(self.model.objective)] = self.canonical.objective.name

    @property
    def objective_slope(self) -> float:
        """The approximate increase of the working objective per unit of `objective_value`."""
        loss = self.objective_block and self.objective_block.loss
        return loss.slope if loss else 1 / self.objective_scale

    def convert_bound(self, bound: float) -> float:
        """Return the bound on a Solution's objective value that a working `bound` gives."""
        loss = self.objective_block and self.objective_block.loss
        if bound == -math.inf:
            return bound
        return loss.convert_bound(bound) if loss else bound * self.objective_scale

    @contextmanager
    def include_matrix_rows(self) -> Iterator[None]:
        """Give `model` the constraints of `matrix_rows` inside this context."""
        self.model.bulk_rows = pyo.ConstraintList()
        try:
            if self.matrix_rows is not None:
                add_matrix_rows(self.model.bulk_rows, self.matrix_rows)
            yield
        finally:
            self.model.del_component("bulk_rows")

    def add_cut(self, cut: ParentConstraint) -> None:
        """Add a linear `cut` over the model's variables."""
        self.copier.add_constraint(cut.name, cut.lower, self._translate_body(cut), cut.upper, True)

    def add_no_good_cut(self, assignments: Sequence[np.ndarray]) -> None:
        """Cut off one assignment of all the Blocks' binaries."""
        values = np.concatenate(assignments)
        images = [
            self._get_image(i) for usage in self.canonical.usages for i in usage.binary_indices
        ]
        distance = build_weighted_sum(np.where(values, -1.0, 1.0), images) + int(values.sum())
        self.copier.add_constraint("a no-good cut", 1.0, distance, math.inf, False)

    def validate_for(self, adapter: Adapter) -> None:
        """Raise UnsupportedModelError if the solver of `adapter` does not support a constraint."""
        model, labels = self.model, self.copier.labels
        sets = model.component_data_objects(pyo.SOSConstraint)
        for component in [*model.rows.values(), model.objective, *sets]:
            validate_component(adapter, component, labels.get(id(component), "the formulation"))

    def read_block(self, handler: BlockHandler) -> tuple[np.ndarray, Coefficients]:
        """Return a Block's assignment and coefficients in the solver's solution."""
        values = self._read_values(handler.usage.coefficient_indices)
        return self.read_assignment(handler), (values[:-1], float(values[-1]))

    def read_assignment(self, handler: BlockHandler) -> np.ndarray:
        """Return a Block's assignment in the solver's solution."""
        return self._read_values(handler.usage.binary_indices) > 0.5

    def _read_values(self, indices: Sequence[int]) -> np.ndarray:
        # A variable that is in no constraint has no value, and any value is feasible.
        values = [pyo.value(self._get_image(i), exception=False) or 0.0 for i in indices]
        return np.array(values, float)

    def read_parent_values(self) -> np.ndarray:
        """Return the parent's values in the solver's solution, within their domains."""
        values = self._parent_values.copy()
        for index, variable in enumerate(self.canonical.parent_variables):
            if id(variable) in self.copier.copies and not variable.fixed:
                value = self.copier.copies[id(variable)][1].value or 0.0
                value *= self.copier.units.get(id(variable), 1.0) * (abs(value) > _ZERO_TOLERANCE)
                values[index] = project_onto_domain(variable, value)
        return values


def validate_component(adapter: Adapter, component: Any, name: str) -> None:
    """Raise UnsupportedModelError unless the solver supports this constraint, SOS or expression."""
    if component.ctype is pyo.SOSConstraint:
        is_bounded = all(None not in variable.bounds for variable in component.get_variables())
        if not (adapter.supports_sos and (is_bounded or adapter.supports_unbounded_sos)):
            description = "has an SOS set" + " on unbounded variables" * adapter.supports_sos
            raise create_support_error(adapter, name, description)
    else:
        body = component.body if component.ctype is pyo.Constraint else component.expr
        validate_degree(adapter, body, name)


def validate_degree(adapter: Adapter, expression: Any, name: str) -> None:
    """Raise UnsupportedModelError if the degree of `expression` is too high for the solver."""
    if adapter.degree is not None:
        degree = 1 if type(expression) is LinearExpression else pyo.polynomial_degree(expression)
        if degree is None or degree > adapter.degree:
            raise create_support_error(
                adapter, name, "is quadratic" if degree == 2 else "is nonlinear"
            )


def create_support_error(adapter: Adapter, name: str, description: str) -> UnsupportedModelError:
    """Return the error for the component `name`, which the solver does not support."""
    return UnsupportedModelError(
        f"{adapter.name} does not support {name}, which {description}. Use solver='scip'."
    )


def project_onto_domain(variable: Any, value: float) -> float:
    """Return the value nearest to `value` within the bounds and the domain of `variable`."""
    lower, upper = get_bounds(variable)
    if variable.is_integer():
        return float(np.clip(np.round(value), np.ceil(lower), np.floor(upper)))
    return min(max(value, lower), upper)
