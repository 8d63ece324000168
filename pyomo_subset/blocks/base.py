"""The components that every regression Block has, in the user's names and units."""

import uuid
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.common.collections import ComponentMap
from pyomo.core.base.block import BlockData
from pyomo.core.base.var import VarData

from pyomo_subset.blocks.prediction import build_derivatives, build_predictions, map_link
from pyomo_subset.errors import UnsupportedModelError
from pyomo_subset.formulations.components import (
    FormulationComponents,
    ScaledPoint,
    add_constraints,
    build_range,
    build_weighted_sum,
)
from pyomo_subset.formulations.size import add_size_definition
from pyomo_subset.problem.glm.design import GLMDesign
from pyomo_subset.problem.problem import Problem
from pyomo_subset.results.solution import RegressionSolution

# In the order of `get_public_variables`.
PUBLIC_COMPONENTS = ("selected", "kept", "size", "coef", "intercept")
# The Constraints that hold the mutable limits on `size`.
SIZE_LIMITS = ("size_limit", "max_size_limit")
# The attribute that `core.scale_model` leaves on a model.
SCALING_FACTORS = "component_scaling_factor_map"


class RegressionBlockData(BlockData):
    """A regression inside a Pyomo model. It has no objective: the parent model defines it.

    Attributes:
        features: The terms: a column, or a whole factor.
        columns: The encoded columns.
        selected: A binary Var per term; 1 permits a non-zero coefficient.
        size: An integer Var, the rank of the selected terms' columns beyond the intercept.
        coef: A Var per encoded column.
        intercept: A Var; it is 0 if no intercept is fitted.
        loss: The objective term. Its units are the formulation's own, so it is valid only as the
            whole objective.
        rss: The residual sum of squares, for constraints and trade-offs.
        criterion: `n log(rss/n) + penalty(size)`, for constraints and trade-offs.
        formulation: A sub-Block with the formulation's own variables and constraints.
        formulation_components: Those variables, with their value functions.
        problem: The immutable Problem that the Block represents.
        corrections: The dependencies that the formulation subtracts from the terms' costs.
        has_exact_size: Whether `corrections` is complete; if not, `size` may exceed the rank.
        reference_variance: The residual variance of the heuristic fit that sets the Block's scale.
        token: An identifier that copies of the Block share.
        assumptions: What `subset.formulate` assumed about the model, if it rewrote the Block.
    """

    assumptions: Any = None
    problem: Problem
    reference_variance: float

    @property
    def family(self) -> str | None:
        """`"binomial"` or `"poisson"`; None for least squares."""
        design = self.problem.design
        return design.observations.family.name if isinstance(design, GLMDesign) else None

    def declare_common(self, problem: Problem) -> None:
        """Declare the public Vars, the selection constraints and an empty `formulation`."""
        if self.component("selected") is not None:
            raise ValueError(f"The Block {self.name!r} is already built; create a new Block.")
        self.problem, self.token = problem, uuid.uuid4().int
        schema, constraints = problem.schema, problem.constraints
        self.features = pyo.Set(initialize=list(schema.terms), dimen=None)
        self.columns = pyo.Set(initialize=list(schema.columns), dimen=None)
        self.selected = pyo.Var(self.features, domain=pyo.Binary)
        self.size = pyo.Var(domain=pyo.NonNegativeIntegers)
        self.coef = pyo.Var(self.columns)
        self.intercept = pyo.Var()
        self.formulation = pyo.Block()
        selected, ranks = list(self.selected.values()), problem.ranks
        self.formulation_components = FormulationComponents(self.formulation, selected, self.size)
        corrections = ranks.find_corrections(np.ones(len(selected), dtype=bool))
        self.has_exact_size = corrections is not None
        if corrections is None:
            corrections = ranks.find_corrections(ranks.find_indivisible_terms(constraints))
        self.corrections = corrections or ()
        add_size_definition(self.formulation_components, problem.costs, self.corrections)
        expressions = self.build_selection_constraints(problem.objective.sizes)
        if not problem.design.intercept:
            expressions.append(self.intercept == 0)
        add_constraints(self.formulation, "selection_constraints", expressions)

    def build_selection_constraints(self, sizes: np.ndarray) -> list[Any]:
        """Return the Block's own constraints on `selected`, and `size` within `sizes`."""
        selected, constraints = list(self.selected.values()), self.problem.constraints
        expressions = [selected[term] == 1 for term in sorted(constraints.fixed_in)]
        expressions += [selected[term] == 0 for term in sorted(constraints.fixed_out)]
        expressions += [self.size >= int(sizes[0]), self.size <= int(sizes[-1])]
        for constraint in constraints.linear_form:
            body = build_weighted_sum(constraint.coefs, [selected[t] for t in constraint.terms])
            expressions.append(build_range(constraint.lower, body, constraint.upper))
        return expressions

    def move_formulation(self, owner: BlockData, name: str) -> None:
        """Make `formulation` the component `name` of `owner`; the attribute still refers to it."""
        formulation = self.formulation
        formulation.parent_block().del_component(formulation)
        owner.add_component(name, formulation)
        object.__setattr__(self, "formulation", formulation)  # Pyomo's would add it to this Block.

    def replace_formulation(self, components: FormulationComponents) -> None:
        """Replace `formulation`, wherever it is declared, with the Block of `components`."""
        owner, name = self.formulation.parent_block(), self.formulation.local_name
        owner.del_component(name)
        owner.add_component(name, components.block)
        object.__setattr__(self, "formulation", components.block)
        self.formulation_components = components

    def get_public_variables(self) -> list[VarData]:
        """Return the Vars that the parent model may use."""
        self._validate_unscaled()
        components = map(self.component, PUBLIC_COMPONENTS)
        return [item for var in components if var is not None for item in var.values()]

    def get_measure(self, name: str) -> Any:
        """Return the Expression `loss`, `rss` or `criterion`; the RSS includes any ridge term."""
        return self.component(name)

    def _validate_unscaled(self) -> None:
        """Reject a Block that `core.scale_model` has rewritten: its units are no longer known."""
        owner, size = self, self.formulation_components.size
        while owner is not None:
            if size in getattr(owner, SCALING_FACTORS, ComponentMap()):
                raise UnsupportedModelError(
                    f"core.scale_model has rewritten {self.name}. Apply other transformations "
                    "before it. After a plain solver, call propagate_solution, and then read_fit "
                    "on the original model's Block."
                )
            owner = owner.parent_block()

    def create_point(self, solution: RegressionSolution) -> ScaledPoint:
        """Return `solution` in the units of the Block's formulation."""
        raise NotImplementedError

    def compute_values(self, solution: RegressionSolution) -> Iterator[tuple[VarData, float]]:
        """Yield every Var of the Block with its value at `solution`."""
        yield from zip(
            self.get_public_variables(), list_public_values(solution).tolist(), strict=True
        )
        yield from self.formulation_components.compute_values(self.create_point(solution))

    def predict(self, x: Any, offset: Any = None) -> Any:
        """Return the prediction at `x[name]` as an expression in `coef` and `intercept`.

        For a table or a two-dimensional array, return a list with one expression for each row.
        With a family it is the mean, which is nonlinear; `predict_link` describes `offset`.
        """
        links = self.predict_link(x, offset)
        return map_link(self.family, links) if self.family else links

    def predict_link(self, x: Any, offset: Any = None) -> Any:
        """Return the linear predictor, shaped like `predict(x)`. It is linear in `coef`.

        `offset` is a number, a vector or a column name; by default the fitted offset's column.
        """
        if offset is not None and not self.family:
            raise ValueError(f"offset needs a family, and {self.name} has none; remove it.")
        coefficients = list(self.coef.values())
        return build_predictions(self.problem.schema, self.intercept, coefficients, x, offset)

    def predict_derivative(self, x: Any, name: Hashable, offset: Any = None) -> Any:
        """Return the exact derivative of `predict(x)` in the input `name`, in the same shape."""
        slopes = self.predict_link_derivative(x, name)
        if not self.family and offset is None:
            return slopes
        return map_link(self.family, self.predict_link(x, offset), slopes)

    def predict_link_derivative(self, x: Any, name: Hashable) -> Any:
        """Return the derivative of `predict_link(x)`: linear, and with the sign of the mean's."""
        return build_derivatives(self.problem.schema, list(self.coef.values()), x, name)


def list_public_values(solution: RegressionSolution) -> np.ndarray:
    """Return the values of a Block's `get_public_variables` at `solution`."""
    fit = solution.fit
    return np.concatenate([solution.assignment, [solution.size], fit.coef, [fit.intercept]])
