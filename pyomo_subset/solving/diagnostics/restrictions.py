"""Split a copy of a model into the restrictions that the user wrote, each of which can be off."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo
from pyomo.common.modeling import unique_component_name
from pyomo.core.base.block import BlockData
from pyomo.core.base.var import VarData
from pyomo.gdp import Disjunct

from pyomo_subset.blocks.base import RegressionBlockData
from pyomo_subset.blocks.trimmed import TrimmedBlockData
from pyomo_subset.formulations.components import build_range, build_weighted_sum
from pyomo_subset.formulations.options import FormulationOptions
from pyomo_subset.problem.constraints import SelectionConstraints
from pyomo_subset.problem.criteria import ALL_CRITERIA, compute_size_penalties
from pyomo_subset.solving.canonical.canonicalize import (
    find_parent_components,
    find_regression_blocks,
)
from pyomo_subset.solving.canonical.parent_constraints import get_bounds
from pyomo_subset.solving.reformulation.disjunctive.bounds import read_model
from pyomo_subset.solving.reformulation.disjunctive.model import (
    PROXY_BLOCK_NAME,
    DisjunctiveModel,
    DisjunctiveStructure,
    has_disjunctions,
)

_CONSTRAINT_TYPES = (pyo.Constraint, pyo.SOSConstraint)


class Restriction(NamedTuple):
    """A constraint, the bounds and fixing of a Var, or an option of a Block.

    Attributes:
        detail: What an error message shows after `name`.
        is_infeasible: Whether it is a lower bound above its upper bound.
    """

    name: str
    set_enabled: Callable[[bool], None]
    detail: str = ""
    is_infeasible: bool = False


def extract_restrictions(model: BlockData) -> list[Restriction]:
    """Rewrite `model` in place as a feasibility problem, and return its restrictions."""
    structure = _read_disjunctive_structure(model)
    if structure is None:
        blocks = find_regression_blocks(model)
        components = [
            x for ctype in _CONSTRAINT_TYPES for x in find_parent_components(model, ctype)
        ]
    else:
        blocks, components = [block for block, _ in structure.blocks], _list_components(structure)
    restrictions = [_extract_constraint(component, model) for component in components]
    for objective in list(find_parent_components(model, pyo.Objective)):
        objective.deactivate()
    for block in blocks:
        for variable in block.get_public_variables():
            if variable.parent_component().local_name in ("selected", "kept"):
                variable.domain = pyo.Binary
    private_ids = {id(v) for b in blocks for v in b.formulation.component_data_objects(pyo.Var)}
    # The size is never negative, so its default bound restricts nothing.
    private_ids |= {id(b.size) for b in blocks if b.size.bounds == (0, None) and not b.size.fixed}
    root = model.model() or model
    for variable in root.component_data_objects(pyo.Var, descend_into=(pyo.Block, Disjunct)):
        if id(variable) not in private_ids:
            restrictions += _extract_bounds(variable)
    option_constraints = pyo.ConstraintList()
    model.add_component(unique_component_name(model, "block_options"), option_constraints)
    for block in blocks:
        constraints_by_name = defaultdict(list)
        for label, expression in _generate_option_constraints(block):
            constraints_by_name[f"{block.name}: {label}"].append(option_constraints.add(expression))
        restrictions += [
            Restriction(name, partial(_set_active, constraints))
            for name, constraints in constraints_by_name.items()
        ]
        _remove_options(block)
    return restrictions


def _read_disjunctive_structure(model: BlockData) -> DisjunctiveStructure | None:
    """Return the structure of a model with Disjuncts, and drop its equalities' redundant sides.

    Such a side is recognised by the objective, which a feasibility problem lacks.
    """
    if not (has_disjunctions(model) and isinstance(read := read_model(model), DisjunctiveModel)):
        return None
    side_counts = Counter(id(row.source) for row in read.rows)
    for row in read.rows:
        is_constraint = row.source.ctype is pyo.Constraint
        if is_constraint and row.source.equality and side_counts[id(row.source)] == 1:
            row.source.set_value(row.body <= 0)
    return read.structure


def _list_components(structure: DisjunctiveStructure) -> list[Any]:
    """Return the user's constraints and Disjunctions, inside Disjuncts and outside."""
    components = [item for item in structure.unconditional if item.ctype is not pyo.Objective]
    for block, _ in structure.blocks:
        components += [
            x for ctype in _CONSTRAINT_TYPES for x in find_parent_components(block, ctype)
        ]
    return components + [item for item, _ in (*structure.conditional, *structure.disjunctions)]


def _extract_constraint(component: Any, model: BlockData) -> Restriction:
    if component.active:
        return Restriction(component.name, partial(_set_active, [component]))
    # A GDP transformation has deactivated it, so it is read only while it is listed as a source.
    proxy_block = model.component(PROXY_BLOCK_NAME)

    def set_enabled(is_enabled: bool) -> None:
        others = [source for source in proxy_block.sources if source is not component]
        proxy_block.sources = others + [component] * is_enabled

    return Restriction(component.name, set_enabled)


def _set_active(constraints: list[Any], is_active: bool) -> None:
    for constraint in constraints:
        (constraint.activate if is_active else constraint.deactivate)()


def _extract_bounds(variable: VarData) -> list[Restriction]:
    """Return the restriction of a bounded or fixed Var. It stays integer or binary without it."""
    bounds, is_fixed = variable.bounds, variable.fixed
    is_binary = variable.domain is pyo.Binary or variable.domain is pyo.Boolean
    free_bounds = (0, 1) if is_binary else (None, None)
    if (variable.value is None) if is_fixed else bounds == free_bounds:
        return []
    lower, upper = get_bounds(variable)
    detail = f" (fixed at {variable.value:g})" if is_fixed else f" (bounds {lower:g}, {upper:g})"
    if not is_binary:
        variable.domain = pyo.Integers if variable.is_integer() else pyo.Reals

    def set_enabled(is_enabled: bool) -> None:
        variable.bounds = bounds if is_enabled else free_bounds
        variable.fixed = is_fixed and is_enabled

    set_enabled(True)
    return [Restriction(variable.name, set_enabled, detail, lower > upper and not is_fixed)]


def _generate_option_constraints(block: RegressionBlockData) -> Iterator[tuple[str, Any]]:
    """Yield each option of `block` that restricts it, as a label and a constraint expression."""
    constraints, terms = block.problem.constraints, block.problem.schema.terms
    selected = list(block.selected.values())
    for term in sorted(constraints.fixed_in):
        yield f"include={terms[term]!r}", selected[term] == 1
    for term in sorted(constraints.fixed_out):
        yield f"exclude (which rules out {terms[term]!r})", selected[term] == 0
    for item in constraints.linear_form:
        body = build_weighted_sum(item.coefs, [selected[term] for term in item.terms])
        yield item.label, build_range(item.lower, body, item.upper)
    if constraints.min_size == constraints.max_size:
        yield f"size={constraints.min_size}", block.size == constraints.min_size
    else:
        if constraints.min_size:
            yield f"min_size={constraints.min_size}", block.size >= constraints.min_size
        if constraints.max_size is not None:
            yield f"max_size={constraints.max_size}", block.size <= constraints.max_size
    if not isinstance(block, TrimmedBlockData) and (big_m := block.formulation_options.big_m):
        for coefficient in block.coef.values():
            yield f"big_m={big_m:g}", (-big_m, coefficient, big_m)


def _remove_options(block: RegressionBlockData) -> None:
    """Free `block` from the options that `_generate_option_constraints` yields."""
    free = SelectionConstraints()
    problem = replace(block.problem, constraints=free, criterion_penalties=_extend_penalties(block))
    block.problem = problem
    if not isinstance(block, TrimmedBlockData):
        block.formulation_options = FormulationOptions()
        return
    data, block.link = block.model_data, None
    trimmed_problem = replace(data.trimmed_problem, constraints=free)
    block.model_data = replace(data, problem=problem, trimmed_problem=trimmed_problem)
    for constraint in block.formulation.selection_constraints.values():
        if constraint.body is not block.intercept:
            constraint.deactivate()


def _extend_penalties(block: RegressionBlockData) -> np.ndarray:
    """Return the Block's penalties, continued beyond its size limit."""
    problem = block.problem
    penalties, design = problem.criterion_penalties, problem.design
    max_size = problem.compute_size(np.ones(problem.term_count, dtype=bool))
    if isinstance(block, TrimmedBlockData) or problem.criterion not in ALL_CRITERIA:
        # A custom penalty is known only up to the limit, so its last value is repeated.
        return np.pad(penalties, (0, max(max_size + 1 - len(penalties), 0)), mode="edge")
    extended = compute_size_penalties(
        problem.criterion,
        design.n,
        int(problem.costs.sum()),
        design.intercept,
        max_size,
        has_variance=True,
        family=block.family,
    )
    return np.append(penalties, extended[len(penalties) :])
