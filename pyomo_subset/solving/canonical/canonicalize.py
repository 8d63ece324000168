"""Read a Pyomo model once. Everything that `solve` assumes about it is established here."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData
from pyomo.core.base.var import VarData

from pyomo_subset.blocks.base import RegressionBlockData
from pyomo_subset.blocks.measures import MeasureReplacer
from pyomo_subset.blocks.subset import SubsetBlockData
from pyomo_subset.errors import UnsupportedModelError
from pyomo_subset.formulations.components import pause_garbage_collection
from pyomo_subset.problem.constraints import LinearConstraint
from pyomo_subset.solving.canonical.block_usage import MEASURES, BlockUsage
from pyomo_subset.solving.canonical.parent_constraints import (
    ConstraintMatrix,
    ConstraintReader,
    ParentConstraint,
    create_variable,
    fill_bounds,
    get_bounds,
    read_flat_terms,
)
from pyomo_subset.solving.canonical.units import derive_parent_units

_COEFFICIENTS = ("coef", "intercept")
_DEFAULT_BOUNDS = {"selected": (0, 1), "kept": (0, 1), "size": (0, None)}


class SpecialOrderedSet(NamedTuple):
    """An SOS constraint of the parent, with its variables' indices ordered by weight."""

    constraint: Any
    indices: list[int]


def find_regression_blocks(model: BlockData) -> list[RegressionBlockData]:
    """Return the active regression Blocks of `model`."""
    blocks = model.block_data_objects(active=True)
    return [block for block in blocks if isinstance(block, RegressionBlockData)]


def find_parent_components(model: BlockData, ctype: type) -> Iterator[Any]:
    """Yield the active components of type `ctype` that are in no Block's formulation."""
    private_blocks = {id(block.formulation) for block in find_regression_blocks(model)}
    for block in model.block_data_objects(active=True):
        if id(block) in private_blocks or id(block.parent_block()) in private_blocks:
            private_blocks.add(id(block))
        else:
            yield from block.component_data_objects(ctype, active=True, descend_into=False)


def validate_concrete_model(model: Any) -> None:
    """Raise TypeError unless `model` is a constructed Block."""
    if not isinstance(model, BlockData) or not model.parent_component().is_constructed():
        raise TypeError("Give a ConcreteModel, or an AbstractModel's create_instance().")


class CanonicalModel:
    """A model's Blocks, and the rest of it as constraints over one vector of variables.

    Attributes:
        usages: One for each active regression Block.
        variables: The Var at each index: the Blocks' first, and from `parent_start` the parent's.
        constraints: The parent's constraints, and the bounds and fixings of the Blocks' Vars.
        pyomo_constraints: The Constraint behind each of the first `constraints`.
        measure_indices: The indices of the placeholders for the Blocks' MEASURES.
        linking_constraints: Those that no BlockUsage has absorbed as a limit of its own.
        integer_coefficients: For the index of each coefficient with an integer domain, the index
            of the integer variable that a constraint equates it with.
        objective: What to minimise: `objective_sense` times the model's objective.
    """

    def __init__(self, model: BlockData) -> None:
        validate_concrete_model(model)
        self.pyomo_model = model
        self.usages: list[BlockUsage] = []
        self.variables: list[VarData] = []
        self._roles: list[tuple[BlockUsage, str, int]] = []
        for block in find_regression_blocks(model):
            self.usages.append(usage := BlockUsage(block, len(self.variables)))
            self.variables += usage.variables
            self._roles += [(usage, *role) for role in usage.roles]
        measures = {
            usage.get_measure_index(measure): usage.block.get_measure(measure)
            for usage in self.usages
            for measure in MEASURES
        }
        self.measure_indices, self.parent_start = frozenset(measures), len(self.variables)
        self._indices = {id(variable): index for index, variable in enumerate(self.variables)}
        # `criterion` first: a sum may start with another measure's terms.
        self._substitute = self._create_replacer(list(reversed(measures.items()))).walk_expression
        self._read = ConstraintReader(self._get_index).read_constraint

        self.pyomo_constraints = list(self._find_parent_components(pyo.Constraint))
        with pause_garbage_collection():
            self.constraints = [self._read_constraint(c) for c in self.pyomo_constraints]
        self.constraints += self._read_block_bounds()
        self.integer_coefficients: dict[int, int] = {}
        self.constraints += self._read_integer_coefficients()
        self.sets = [self._read_set(sos) for sos in self._find_parent_components(pyo.SOSConstraint)]
        self.objective_sense, self.objective = self._read_objective()
        self.linking_constraints = [c for c in self.constraints if not self._absorb_constraint(c)]
        self._record_usage()
        self._record_unpenalized_rss(measures)

    @property
    def parent_variables(self) -> list[VarData]:
        """The parent's own variables."""
        return self.variables[self.parent_start :]

    @cached_property
    def is_integer(self) -> np.ndarray:
        """A mask of the integer variables; a coefficient's integer domain is a constraint."""
        is_discrete = [role in _DEFAULT_BOUNDS for _, role, _ in self._roles]
        return np.array(
            [*is_discrete, *(v.is_integer() for v in self.parent_variables)], dtype=bool
        )

    @cached_property
    def constraint_matrix(self) -> ConstraintMatrix:
        """The linear parts of `constraints`."""
        return ConstraintMatrix(self.constraints)

    @cached_property
    def parent_units(self) -> dict[int, float]:
        """The unit of the parent's continuous variables by index, where the model implies one."""
        continuous = self.parent_start + np.flatnonzero(~self.is_integer[self.parent_start :])
        bounds = {index: get_bounds(self.variables[index]) for index in continuous.tolist()}
        if not bounds:
            return {}
        block_units = np.concatenate(
            [u.compute_units(u.block.reference_variance) for u in self.usages]
        )
        known = {index: unit for index, unit in enumerate(block_units.tolist()) if unit}
        with_objective = [*self.linking_constraints, replace(self.objective, constant=0.0)]
        # The objective is a weaker guide than a constraint: a cost may be small by design.
        units = derive_parent_units(with_objective, bounds, known, self.is_integer)
        return units | derive_parent_units(self.linking_constraints, bounds, known, self.is_integer)

    def read_parent_values(self) -> np.ndarray:
        """Return the values in the parent's Vars; NaN where there is none."""
        return np.array([variable.value for variable in self.parent_variables], dtype=float)

    def get_role(self, index: int) -> tuple[BlockUsage, str, int] | None:
        """Return a Block variable's usage, component name and position; None for the parent's."""
        return self._roles[index] if index < self.parent_start else None

    def list_constraint_sources(self, point: np.ndarray) -> list[tuple[Any, int]]:
        """Return for each of `pyomo_constraints` the user's Constraint, if any, and a sign.

        The sign converts a dual to the user's; it is 0 for a row that `point` does not enforce.
        """
        return [(constraint, 1) for constraint in self.pyomo_constraints]

    def has_reduced_cost(self, index: int) -> bool:
        """Return whether the coefficient or parent variable at `index` is a user's free Var."""
        return not (self.variables[index].fixed or index in self.integer_coefficients.values())

    def _get_index(self, variable: VarData) -> int:
        if id(variable) not in self._indices:
            self._indices[id(variable)] = len(self.variables)
            self.variables.append(variable)
        return self._indices[id(variable)]

    def _create_replacer(self, measures: list[tuple[int, Any]]) -> MeasureReplacer:
        """Return the visitor that replaces each Expression by the variable at its index."""
        pairs = [(measure, self.variables[index]) for index, measure in measures]
        return MeasureReplacer(
            {id(measure): placeholder for measure, placeholder in pairs},
            [(measure.expr, placeholder) for measure, placeholder in pairs],
        )

    def _find_parent_components(self, ctype: type) -> Iterator[Any]:
        return find_parent_components(self.pyomo_model, ctype)

    def _read_constraint(self, constraint: Any) -> ParentConstraint:
        lower, body, upper = constraint.to_bounded_expression(evaluate_bounds=True)
        if (terms := read_flat_terms(body, self._indices)) is None:
            return self._read(constraint.name, self._substitute(body), lower, upper)
        return ParentConstraint(constraint.name, terms[0], *fill_bounds(lower, upper), terms[1])

    def _read_block_bounds(self) -> Iterator[ParentConstraint]:
        """Yield the fixings of the Blocks' Vars, and those bounds that the user set."""
        for index, (_, role, _) in enumerate(self._roles):
            variable, default = self.variables[index], _DEFAULT_BOUNDS.get(role, (None, None))
            if variable.fixed and variable.value is None:
                raise ValueError(f"{variable.name} is fixed, but has no value.")
            limits = [] if role in MEASURES or variable.bounds == default else [variable.bounds]
            for lower, upper in limits + [(variable.value,) * 2] * bool(variable.fixed):
                lower = -math.inf if lower is None or lower == default[0] else lower
                upper = math.inf if upper is None or upper == default[1] else upper
                yield ParentConstraint(variable.name, {index: 1.0}, lower, upper)

    def _read_integer_coefficients(self) -> Iterator[ParentConstraint]:
        for index in (index for usage in self.usages for index in usage.coefficient_indices):
            variable = self.variables[index]
            if variable.is_integer() and not variable.fixed:
                copy = self._get_index(create_variable(domain=pyo.Integers))
                self.integer_coefficients[index] = copy
                name = f"the domain of {variable.name}"
                yield ParentConstraint(name, {index: 1.0, copy: -1.0}, 0.0, 0.0)

    def _read_set(self, sos: Any) -> SpecialOrderedSet:
        members = sorted(sos.get_items(), key=lambda item: pyo.value(item[1]))
        return SpecialOrderedSet(sos, [self._get_index(variable) for variable, _ in members])

    def _read_objective(self) -> tuple[int, ParentConstraint]:
        objectives = list(self._find_parent_components(pyo.Objective))
        if len(objectives) > 1:
            raise UnsupportedModelError("The model has several active objectives; keep one.")
        if not objectives:
            return 1, ParentConstraint("the objective", {}, -math.inf, 0.0)
        sense = 1 if objectives[0].is_minimizing() else -1
        body = sense * self._substitute(objectives[0].expr)
        return sense, self._read(objectives[0].name, body, None, 0.0)

    def _absorb_constraint(self, constraint: ParentConstraint) -> bool:
        """Record a limit on one Block's selection or on one coefficient; return if it is one."""
        if constraint.nonlinear or max(constraint.coefs, default=-1) >= self.parent_start:
            return False
        if not constraint.coefs:
            return constraint.is_satisfied_at(np.empty(0), np.empty(0), np.empty(0))
        if len(constraint.coefs) > 1 and self._roles[max(constraint.coefs)][1] in _COEFFICIENTS:
            return False
        roles, coefs = [self._roles[i] for i in constraint.coefs], list(constraint.coefs.values())
        usage, role, position = roles[0]
        lower, upper = (
            constraint.lower - constraint.constant,
            constraint.upper - constraint.constant,
        )
        if len(roles) == 1 and role == "coef":
            lower, upper = sorted([lower / coefs[0], upper / coefs[0]])
            usage.lower[position] = max(usage.lower[position], lower)
            usage.upper[position] = min(usage.upper[position], upper)
            return True
        if len(roles) == 1 and role == "size":
            usage.restrict_size(constraint.name, coefs[0], lower, upper)
            return True
        problem = usage.block.problem
        linear_roles = ("selected", "size") if problem.ranks.is_additive else ("selected",)
        if any(owner is not usage or role not in linear_roles for owner, role, _ in roles):
            return False
        by_term = np.zeros(problem.term_count)
        for (_, role, position), coef in zip(roles, coefs, strict=True):
            if role == "size":
                by_term += coef * problem.costs
            else:
                by_term[position] += coef
        terms = tuple(np.flatnonzero(by_term).tolist())
        term_coefs = tuple(by_term[list(terms)].tolist())
        usage.selection_constraints.append(
            LinearConstraint(terms, term_coefs, lower, upper, constraint.name)
        )
        return True

    def _record_unpenalized_rss(self, measures: dict[int, Any]) -> None:
        """Add the lock directions of each `rss` that omits a ridge term, and so is no measure."""
        usages = {
            u.get_measure_index("rss"): u for u in self.usages if u.block.problem.design.ridge
        }
        if not usages:
            return
        for block in (usage.block for usage in usages.values() if usage.block.family):
            if id(block.formulation.component("unpenalized")) in self._indices:
                raise UnsupportedModelError(
                    f"The model uses {block.name}.rss or its deviance, which omits the ridge term "
                    f"of a family. Use {block.name}.penalized_rss or {block.name}.criterion."
                )
        rss_expressions = [(index, usage.block.rss) for index, usage in usages.items()]
        replacer = self._create_replacer([*reversed(measures.items()), *rss_expressions])
        bodies = [
            constraint.to_bounded_expression(evaluate_bounds=True)
            for constraint, parsed in zip(self.pyomo_constraints, self.constraints, strict=False)
            if parsed.nonlinear
        ]
        for objective in self._find_parent_components(pyo.Objective):
            bodies.append((None, self.objective_sense * objective.expr, 0.0))
        for lower, body, upper in bodies:
            parsed = self._read("", replacer.walk_expression(body), lower, upper)
            for index in usages.keys() & parsed.indices:
                usages[index].lock_directions |= parsed.find_lock_directions(index)

    def _find_coefficient_constraints(self, usage: BlockUsage) -> list[ParentConstraint] | None:
        indices = set(usage.coefficient_indices)
        found = [c for c in self.linking_constraints if not indices.isdisjoint(c.indices)]
        others = [self.objective.indices, *(item.indices for item in self.sets)]
        is_own = all(not c.nonlinear and indices.issuperset(c.coefs) for c in found)
        return found if is_own and all(map(indices.isdisjoint, others)) else None

    def _record_usage(self) -> None:
        """Note in each BlockUsage what the linking constraints, sets and objective do with it."""
        sets = (
            ParentConstraint("", {i: 1.0 for i in indices if not self.variables[i].fixed}, 0.0, 0.0)
            for _, indices in self.sets
        )
        # A coefficient's first mention records all that there is to know about it.
        recorded = set(range(self.parent_start, len(self.variables)))
        for constraint in (*self.linking_constraints, *sets, self.objective):
            for index in filterfalse(recorded.__contains__, constraint.indices):
                usage, role, position = self._roles[index]
                if role == "selected":
                    usage.locked[position] |= constraint.find_lock_directions(index) != {"lower"}
                if role in MEASURES:
                    usage.measures.add(role)
                    usage.mention_count += 1
                    usage.lock_directions |= constraint.find_lock_directions(index)
                if role in _COEFFICIENTS:
                    usage.has_linked_coefficients = True
                    recorded.add(index)
                usage.has_linked_selection |= role in _DEFAULT_BOUNDS
        for usage in (usage for usage in self.usages if usage.block.family):
            usage.coefficient_constraints = self._find_coefficient_constraints(usage)
        objective = self.objective
        is_single = list(objective.coefs.values()) == [1] and not (
            objective.nonlinear or objective.constant
        )
        if is_single and (found := self.get_role(objective.indices[0])):
            usage, role, _ = found
            ranks_alike = role == "criterion" or (
                role == "rss" and usage.block.problem.objective.is_flat
            )
            if role == "loss" or (ranks_alike and isinstance(usage.block, SubsetBlockData)):
                usage.objective = role
