"""Prepare a model's regression Blocks for `gdp.bigm` and `gdp.hull`.

Those transformations need a bound on every variable in a Disjunct, and take no SOS constraint.
So a Block's formulation is moved out of its Disjunct, and Disjuncts refer to its components
through proxies: variables with proven bounds. The Block's own Vars keep the user's bounds.
"""

import math
from itertools import chain
from typing import Any, NamedTuple

import pyomo.environ as pyo
from pyomo.core.base.block import BlockData
from pyomo.core.expr.visitor import identify_variables, replace_expressions
from pyomo.gdp import Disjunct

from pyomo_subset.blocks.base import SIZE_LIMITS, RegressionBlockData
from pyomo_subset.errors import UnsupportedModelError
from pyomo_subset.results.solution import Solution
from pyomo_subset.solving.canonical.block_usage import MEASURES
from pyomo_subset.solving.canonical.parent_constraints import get_bounds
from pyomo_subset.solving.canonical.validation import validate_model
from pyomo_subset.solving.reformulation.disjunctive.bounds import (
    BoundPropagator,
    create_verifier,
    find_incumbent,
    read_model,
)
from pyomo_subset.solving.reformulation.disjunctive.model import (
    PROXY_BLOCK_NAME,
    DisjunctiveModel,
    DisjunctiveStructure,
    find_disjuncts,
)
from pyomo_subset.solving.verification.verifier import SolutionVerifier

# A proxy's bounds are widened by this many units, so that no optimum lies on one.
_MARGIN = 1e-2


class Proxy(NamedTuple):
    """A bounded `variable` that is at least the measure, or equal to the Var, `original`."""

    variable: Any
    original: Any


def prepare_disjuncts(instance: BlockData, has_big_m: bool) -> None:
    """Prepare the model of `instance`; with `has_big_m`, a bound that is not proved is omitted."""
    has_objective = any(True for _ in instance.component_data_objects(pyo.Objective, active=True))
    root = instance if has_objective else instance.model()
    containers = list(root.block_data_objects(active=True, descend_into=(pyo.Block, Disjunct)))
    blocks = [block for block in containers if isinstance(block, RegressionBlockData)]
    has_big_m = has_big_m or any(block.component("BigM") is not None for block in containers)
    is_required = any(map(find_disjuncts, blocks)) or root.component(PROXY_BLOCK_NAME) is not None
    if not (is_required or (not has_big_m and _has_unbounded_use(containers, blocks))):
        return
    if isinstance(model := read_model(root), DisjunctiveModel):
        indices = _find_unbounded_indices(model)
        _add_proxies(model, _compute_proxy_bounds(model, indices, has_big_m) if indices else {})


def _has_unbounded_use(containers: list[BlockData], blocks: list[RegressionBlockData]) -> bool:
    """Return whether a Disjunct's constraint has a variable of `blocks` that lacks a bound."""
    variables = (variable for block in blocks for variable in block.component_data_objects(pyo.Var))
    unbounded_ids = {id(variable) for variable in variables if None in variable.bounds}
    return any(
        id(variable) in unbounded_ids
        for disjunct in containers
        if unbounded_ids and disjunct.ctype is Disjunct
        for constraint in disjunct.component_data_objects(pyo.Constraint, active=True)
        for variable in identify_variables(constraint.body)
    )


def _find_unbounded_indices(model: DisjunctiveModel) -> list[int]:
    """Return the variables without a bound or a proxy, in those Disjunct rows that use a Block."""
    proxy_block = model.structure.proxy_block
    proxied_ids = set() if proxy_block is None else {id(p.original) for p in proxy_block.proxies}
    indices = {
        index
        for slack_index, constraint in model.slack_constraints.values()
        if min(constraint.indices) < model.parent_start
        for index in constraint.indices
        if index != slack_index
    }
    return [
        index
        for index in sorted(indices)
        if None in model.variables[index].bounds
        and id(_get_component(model, index)) not in proxied_ids
    ]


def _get_component(model: DisjunctiveModel, index: int) -> Any:
    """Return the Var or the measure at `index`."""
    role = model.get_role(index)
    return (
        role[0].block.get_measure(role[1])
        if role and role[1] in MEASURES
        else model.variables[index]
    )


def _compute_proxy_bounds(
    model: DisjunctiveModel, indices: list[int], has_big_m: bool
) -> dict[int, list[float]]:
    """Return by index the bounds of each proxy. A parent's variable gets one only if bounded."""
    if any(_get_component(model, index).ctype is pyo.Expression for index in indices):
        validate_model(model)  # A proxy stands for a measure only where that is bounded above.
    verifier = create_verifier(model)
    propagator = BoundPropagator(verifier)
    bounds = propagator.compute_bounds()
    if any(math.isinf(limit) for index in indices for limit in bounds[index]):
        bounds = propagator.compute_bounds(find_incumbent(verifier))
    block_units = (u.compute_units(u.block.reference_variance).tolist() for u in model.usages)
    units = dict(enumerate(chain(*block_units))) | model.parent_units
    intervals = {}
    for index in indices:
        component, (lower, upper) = _get_component(model, index), bounds[index]
        is_measure, margin = component.ctype is pyo.Expression, _MARGIN * units.get(index, 0.0)
        if upper - lower < math.inf or (is_measure and has_big_m):
            intervals[index] = [lower - margin, upper + margin]
        # A user's bound on one side may be all that `gdp.bigm` needs.
        elif (
            index < model.parent_start
            and not has_big_m
            and (is_measure or component.bounds == (None, None))
        ):
            raise UnsupportedModelError(
                f"A Disjunct uses {component.name}, which has no proven bounds: its Block's rss "
                "has no upper limit, or its columns are dependent or fit exactly. Bound the rss "
                "or that coefficient, or pass the untransformed model to pyomo_subset.solve, "
                "which needs no bounds."
            )
    return intervals


def _add_proxies(model: DisjunctiveModel, intervals: dict[int, list[float]]) -> None:
    structure: DisjunctiveStructure = model.structure
    if (owner := structure.proxy_block) is None:
        structure.model.add_component(PROXY_BLOCK_NAME, owner := pyo.Block())
        owner.variables, owner.definitions = pyo.VarList(), pyo.ConstraintList()
        owner.size_limits, owner.proxies = pyo.ConstraintList(), []
    owner.sources = structure.visited
    for block, path in structure.blocks:
        if path and block.formulation.parent_block() is block:
            block.move_formulation(owner, f"formulation_{len(owner.component_map())}")
            for limit in map(block.component, SIZE_LIMITS):
                if limit is not None and limit.active:
                    owner.size_limits.add(limit.expr)
                    limit.deactivate()
    for index, interval in intervals.items():
        variable, original = owner.variables.add(), _get_component(model, index)
        variable.bounds = interval
        # A measure is only ever bounded above, and an equality with it would be nonconvex.
        is_measure = original.ctype is pyo.Expression
        owner.definitions.add(variable >= original if is_measure else variable == original)
        owner.proxies.append(Proxy(variable, original))
    images = {id(proxy.original): proxy.variable for proxy in owner.proxies}
    for constraint, _ in structure.conditional:
        if constraint.active:
            constraint.set_value(replace_expressions(constraint.expr, images))


def find_invalid_proxy(verifier: SolutionVerifier, incumbent: Solution | None) -> str | None:
    """Return the name of a component whose proxy's bounds are no longer proved, if there is one."""
    model = verifier.model
    if not isinstance(model, DisjunctiveModel) or model.structure.proxy_block is None:
        return None
    bounds = BoundPropagator(verifier).compute_bounds(incumbent)
    indices = {id(_get_component(model, index)): index for index in range(len(model.variables))}
    for variable, original in model.structure.proxy_block.proxies:
        unbounded = [-math.inf, math.inf]
        lower, upper = bounds[indices[id(original)]] if id(original) in indices else unbounded
        proxy_lower, proxy_upper = get_bounds(variable)
        if lower < proxy_lower or upper > proxy_upper:
            return original.name
    return None
