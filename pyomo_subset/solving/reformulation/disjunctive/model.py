"""Read a model that has Disjuncts as a CanonicalModel, without changing it."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData
from pyomo.core.expr import SumExpression
from pyomo.core.expr.visitor import replace_expressions
from pyomo.gdp import Disjunct, Disjunction

from pyomo_subset.blocks.base import SIZE_LIMITS, RegressionBlockData
from pyomo_subset.errors import UnsupportedModelError
from pyomo_subset.formulations.components import build_range
from pyomo_subset.formulations.links import create_sos_constraint
from pyomo_subset.solving.canonical.block_usage import MEASURES
from pyomo_subset.solving.canonical.canonicalize import CanonicalModel
from pyomo_subset.solving.canonical.parent_constraints import ParentConstraint

# The Block that `proxies.py` adds to a model before `gdp.bigm` or `gdp.hull` transforms it.
PROXY_BLOCK_NAME = "regression_proxies"
# A slack's value where its constraint is not enforced, so that no refit can violate that.
_RELAXED_SLACK = 1e100

# The Disjuncts around a component, outermost first.
DisjunctPath = tuple[Any, ...]


class ConditionalRow(NamedTuple):
    """`body <= 0`, enforced if every Disjunct of `path` is chosen; one side of `source`.

    `sign` is 1 for its upper bound, and -1 for its lower bound.
    """

    name: str
    body: Any
    path: DisjunctPath
    source: Any
    sign: int


class DisjunctiveStructure:
    """A model's components, each with the Disjuncts around it.

    Disjunctions that were transformed over proxies are read in their original form, since their
    transformed constraints hold bounds that may no longer be valid.

    Attributes:
        blocks: The regression Blocks.
        unconditional: The constraints, SOS constraints and objectives outside all Disjuncts.
        conditional: The constraints inside Disjuncts.
        visited: Every Block, Disjunct and Disjunction that was read, and `conditional`.
    """

    def __init__(self, model: BlockData) -> None:
        self.model, self.proxy_block = model, model.component(PROXY_BLOCK_NAME)
        sources = () if self.proxy_block is None else self.proxy_block.sources
        self._source_ids = set(map(id, sources))
        self.blocks: list[tuple[RegressionBlockData, DisjunctPath]] = []
        self.disjunctions: list[tuple[Any, DisjunctPath]] = []
        self.conditional: list[tuple[Any, DisjunctPath]] = []
        self.unconditional: list[Any] = []
        self.visited: list[Any] = []
        self._read_block(model, ())
        if self.proxy_block is not None:
            self.unconditional += [x for x in self.proxy_block.size_limits.values() if x.active]

    def _list_children(self, block: BlockData, ctype: Any, is_transformed: Any) -> Iterator[Any]:
        """Yield the active children, and those that only a transformation has deactivated."""
        for child in block.component_data_objects(ctype, descend_into=False):
            if child.active or (id(child) in self._source_ids and is_transformed(child)):
                yield child

    def _read_block(self, block: BlockData, path: DisjunctPath) -> None:
        self.visited.append(block)
        if isinstance(block, RegressionBlockData):
            self._add_regression_block(block, path)
            return
        for component in block.component_objects(active=True, descend_into=False):
            _validate_component(component, path)
        if path:
            is_transformed = path[-1].transformation_block is not None
            for constraint in self._list_children(block, pyo.Constraint, lambda _: is_transformed):
                self.conditional.append((constraint, path))
                self.visited.append(constraint)
        else:
            ctypes = (pyo.Constraint, pyo.SOSConstraint, pyo.Objective)
            self.unconditional += block.component_data_objects(ctypes, True, descend_into=False)
        for disjunction in self._list_children(
            block, Disjunction, lambda item: item.algebraic_constraint is not None
        ):
            self.disjunctions.append((disjunction, path))
            self.visited.append(disjunction)
        for disjunct in self._list_children(
            block, Disjunct, lambda item: item.transformation_block is not None
        ):
            self._read_block(disjunct, (*path, disjunct))
        for child in self._list_children(block, pyo.Block, lambda _: False):
            if not self._is_generated(child):
                self._read_block(child, path)

    def _is_generated(self, block: BlockData) -> bool:
        if self.proxy_block is None or id(block) in self._source_ids:
            return False
        return block is self.proxy_block or block.local_name.startswith("_pyomo_gdp_")

    def _add_regression_block(self, block: RegressionBlockData, path: DisjunctPath) -> None:
        for constraint in block.component_objects(pyo.Constraint, descend_into=False):
            if path and constraint.local_name not in SIZE_LIMITS:
                raise UnsupportedModelError(
                    f"{constraint.name} is declared on a regression Block inside a Disjunct. "
                    f"Declare it on {path[-1].name} instead."
                )
        self.blocks.append((block, path))

    def list_rows(self) -> list[ConditionalRow]:
        """Return the conditional constraints and the nested Disjunctions, one side at a time."""
        # A measure maps to itself, or the replacement would expand it.
        measures = (block.get_measure(name) for block, _ in self.blocks for name in MEASURES)
        originals = {id(measure): measure for measure in measures}
        for proxy in () if self.proxy_block is None else self.proxy_block.proxies:
            originals[id(proxy.variable)] = proxy.original
        ranges = [
            (item, path, item.lb, replace_expressions(item.body, originals), item.ub)
            for item, path in self.conditional
        ]
        ranges += [(item, path, *build_choice(item)) for item, path in self.disjunctions if path]
        rows = []
        for source, path, lower, body, upper in ranges:
            if upper is not None:
                # Pyomo's operators would append to the argument list of the user's own sum.
                rows.append(
                    ConditionalRow(source.name, SumExpression([body, -upper]), path, source, 1)
                )
            if lower is not None:
                name = source.name + " (lower bound)" * (upper is not None)
                rows.append(ConditionalRow(name, lower - body, path, source, -1))
        return rows


def _validate_component(component: Any, path: DisjunctPath) -> None:
    type_name = component.ctype.__name__
    is_unsupported = type_name in ("LogicalConstraint", "Complementarity") or (
        path and type_name in ("SOSConstraint", "Objective")
    )
    if is_unsupported and any(item.active for item in component.values()):
        remedy = {
            "LogicalConstraint": "Transform it first, with 'contrib.logical_to_disjunctive'",
            "Complementarity": "Transform it first, with 'mpec.simple_disjunction'",
        }.get(type_name, f"Declare it outside {path[0].name}" if path else "")
        raise UnsupportedModelError(f"{component.name} is a {type_name}. {remedy}.")


def build_choice(disjunction: Any) -> tuple[int, Any, int | None]:
    """Return the lower limit, the number of chosen Disjuncts, and the upper limit."""
    chosen_count = pyo.quicksum(item.binary_indicator_var for item in disjunction.disjuncts)
    return 1, chosen_count, 1 if disjunction.xor else None


def is_chosen(path: DisjunctPath) -> bool:
    """Return whether every Disjunct of `path` is chosen in the model's current values."""
    return all((disjunct.binary_indicator_var.value or 0) > 0.5 for disjunct in path)


def find_disjuncts(component: Any) -> DisjunctPath:
    """Return the Disjuncts around `component`."""
    parent = component.parent_block()
    if parent is None:
        return ()
    return (*find_disjuncts(parent), *[parent] * (parent.ctype is Disjunct))


def has_disjunctions(model: BlockData) -> bool:
    """Return whether `model` must be read as a DisjunctiveModel."""
    if not isinstance(model, BlockData) or not model.parent_component().is_constructed():
        return False
    components = model.component_data_objects((Disjunct, Disjunction), active=True)
    return next(components, None) is not None or model.component(PROXY_BLOCK_NAME) is not None


class DisjunctiveModel(CanonicalModel):
    """A model with Disjuncts, over the user's own Vars, with each of `rows` made unconditional.

    A row becomes `body <= M (1 - y)` if `big_ms` has a finite M for it. Otherwise it becomes
    `body <= slack`, with the slack and y in an SOS1 set. A regression Block's own constraints can
    always be satisfied, so they hold whether or not its Disjunct is chosen.

    Attributes:
        slacks: By its position in `rows`, the slack of each row that has one.
    """

    def __init__(
        self,
        structure: DisjunctiveStructure,
        rows: Sequence[ConditionalRow],
        big_ms: Sequence[float] | None = None,
        extra_constraints: Sequence[Any] = (),
    ) -> None:
        self.structure, self.rows = structure, rows
        self.slacks: dict[int, Any] = {}
        self._rows_by_id: dict[int, ConditionalRow] = {}
        self._view = view = pyo.ConcreteModel()
        view._slack, view._enforced = pyo.VarList(bounds=(0, None)), pyo.VarList(bounds=(0, 1))
        view._links = pyo.ConstraintList()
        if structure.blocks:
            view._blocks = pyo.Reference([block for block, _ in structure.blocks])
        self._add_unconditional_components()
        for position, row in enumerate(rows):
            self._add_row(position, row, big_ms[position] if big_ms else math.inf)
        for expression in extra_constraints:
            view._links.add(expression)
        super().__init__(view)

    def _add_unconditional_components(self) -> None:
        view, components = self._view, self.structure.unconditional
        for ctype in (pyo.Constraint, pyo.Objective):
            if items := [item for item in components if item.ctype is ctype]:
                view.add_component(f"_{ctype.__name__}", pyo.Reference(items))
        for sos in (item for item in components if item.ctype is pyo.SOSConstraint):
            self._add_set(sos.name, sos.level, *zip(*sos.get_items(), strict=True))
        for disjunction, path in self.structure.disjunctions:
            lower, chosen_count, upper = build_choice(disjunction)
            if not path:
                choice = build_range(lower, chosen_count, upper or math.inf)
                self._add_named(disjunction.name, pyo.Constraint(expr=choice))
            elif disjunction.active:
                for child in disjunction.disjuncts:
                    view._links.add(child.binary_indicator_var <= path[-1].binary_indicator_var)

    def _add_named(self, name: str, component: Any) -> None:
        """Add `component` under the user's `name`, which messages then show."""
        while hasattr(self._view, name):
            name += "_"
        self._view.add_component(name, component)

    def _add_set(self, name: str, level: int, variables: Any, weights: Any) -> None:
        self._add_named(name, sos := create_sos_constraint([0], level))
        sos.add(0, list(variables), list(weights))

    def _add_row(self, position: int, row: ConditionalRow, big_m: float) -> None:
        view = self._view
        unchosen_count = pyo.quicksum(1 - disjunct.binary_indicator_var for disjunct in row.path)
        if big_m < math.inf:
            self._add_relaxed_row(row, big_m * unchosen_count)
            return
        slack = self.slacks[position] = view._slack.add()
        slack.set_value(0.0 if is_chosen(row.path) else _RELAXED_SLACK)
        self._add_relaxed_row(row, slack)
        indicator = row.path[0].binary_indicator_var
        if len(row.path) > 1:
            indicator = view._enforced.add()
            indicator.set_value(float(is_chosen(row.path)))
            view._links.add(indicator + unchosen_count >= 1)
        self._add_set(f"{row.name} (indicator)", 1, [slack, indicator], [1, 2])

    def _add_relaxed_row(self, row: ConditionalRow, allowance: Any) -> None:
        self._add_named(row.name, constraint := pyo.Constraint(expr=row.body - allowance <= 0))
        self._rows_by_id[id(constraint)] = row

    def list_constraint_sources(self, point: np.ndarray) -> list[tuple[Any, int]]:
        def get_value(variable: Any) -> float:
            index = self._indices.get(id(variable))
            return variable.value or 0 if index is None else point[index]

        sources = []
        for constraint in self.pyomo_constraints:
            if (row := self._rows_by_id.get(id(constraint))) is not None:
                is_enforced = all(get_value(item.binary_indicator_var) > 0.5 for item in row.path)
                sources.append((row.source, row.sign * is_enforced))
            else:
                sources.append((None, 0) if constraint.model() is self._view else (constraint, 1))
        return sources

    def has_reduced_cost(self, index: int) -> bool:
        # An indicator's would depend on the big-M values.
        variable = self.variables[index]
        is_indicator = variable is getattr(variable.parent_block(), "binary_indicator_var", None)
        is_auxiliary = is_indicator or variable.model() is self._view
        return not is_auxiliary and super().has_reduced_cost(index)

    @cached_property
    def slack_constraints(self) -> dict[int, tuple[int, ParentConstraint]]:
        """By its position in `rows`, the index of each slack and the constraint that has it."""
        positions = {id(slack): position for position, slack in self.slacks.items()}
        return {
            positions[id(self.variables[index])]: (index, constraint)
            for constraint in self.linking_constraints
            for index in constraint.coefs
            if id(self.variables[index]) in positions
        }
