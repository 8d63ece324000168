"""Detect that a model has changed since its last solve, so that the solution violates it."""

import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData

from pyomo_subset.blocks.base import RegressionBlockData
from pyomo_subset.results.result import StoredSolution
from pyomo_subset.solving.canonical.canonicalize import CanonicalModel
from pyomo_subset.solving.handlers import create_handler
from pyomo_subset.solving.verification.verifier import SolutionVerifier

# What feasibility depends on. Expressions are immutable, so their identity stands for them.
_STATE_READERS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    pyo.Var: lambda v: (v._lb, v._ub, v._domain, v._fixed, v._fixed and v._value),
    pyo.Param: lambda item: (getattr(item, "_value", item),),
    pyo.Constraint: operator.attrgetter("expr", "active"),
    pyo.Expression: lambda expression: (expression.expr,),
    pyo.SOSConstraint: lambda sos: (sos.active, *sos.get_variables()),
}
# Past this many Blocks, only the first check of a loop in the model's order covers the other
# Blocks, so that reading all takes linear time.
_MAX_COMPARED_BLOCKS = 20


class Snapshot:
    """The state of a model, as objects that all keep their identity until it changes."""

    def __init__(self, block: BlockData) -> None:
        self._states = _read_states(block)
        self._indexes = {key: index for index, key in enumerate(self._states)}
        self._last_index = len(self._states)

    def is_current(self, block: BlockData) -> bool:
        """Return whether the model around `block` is unchanged."""
        index = self._indexes.get(id(block), 0)
        continues_loop, self._last_index = index > self._last_index, index
        has_many_blocks = len(self._states) - 1 > _MAX_COMPARED_BLOCKS
        states = _read_states(block, continues_loop and has_many_blocks)
        pairs = ((items, self._states.get(key, ())) for key, items in states.items())
        return all(len(a) == len(b) and all(map(operator.is_, a, b)) for a, b in pairs)


@dataclass
class _SolveRecord:
    """A model's last solution, and why it was stale at `snapshot`, if it was."""

    identifier: int
    snapshot: Snapshot
    stale_reason: str | None = None


_last_solves: weakref.WeakKeyDictionary[BlockData, _SolveRecord] = weakref.WeakKeyDictionary()


def _read_states(block: BlockData, omits_others: bool = False) -> dict[int | None, list[Any]]:
    """Return each regression Block's state by its `id`, and at None the rest of the model's."""
    regressions: list[BlockData] = []
    states: dict[int | None, list[Any]] = {}
    states[None] = _extend_snapshot(block.model() or block, [], regressions)
    for regression in [block] if omits_others else regressions:
        states[id(regression)] = _extend_snapshot(regression, [], regressions)
    return states


def _extend_snapshot(
    block: BlockData, snapshot: list[Any], regressions: list[BlockData]
) -> list[Any]:
    """Add the state of `block` to `snapshot`, and the regression Blocks in it to `regressions`."""
    formulation = block.formulation if isinstance(block, RegressionBlockData) else None
    snapshot.append(block.active)
    for component in block.component_objects(descend_into=False):
        if read_state := _STATE_READERS.get(component.ctype):
            is_param = component.ctype is pyo.Param
            for item in component.sparse_values() if is_param else component.values():
                snapshot += read_state(item)
        elif isinstance(component, pyo.Block) and component is not formulation:
            for child in component._data.values():
                if isinstance(child, RegressionBlockData):
                    snapshot.append(child.active)
                    regressions.append(child)
                else:
                    _extend_snapshot(child, snapshot, regressions)
    return snapshot


def record_solve(model: CanonicalModel, stored: StoredSolution) -> None:
    """Record that `stored` is the last solution of each Block of `model`."""
    record = _SolveRecord(stored.identifier, Snapshot(model.pyomo_model))
    for usage in model.usages:
        _last_solves[usage.block] = record


def get_stale_reason(
    block: RegressionBlockData, stored: StoredSolution, verify: Callable[[], str | None]
) -> str | None:
    """Return `verify()` if `stored` is the Block's last solution; it runs once for each change."""
    if (record := _last_solves.get(block)) is None:  # A copy of the solved Block.
        return verify()
    if record.identifier != stored.identifier:
        return None
    if not record.snapshot.is_current(block):
        record.stale_reason, record.snapshot = verify(), Snapshot(block)
    return record.stale_reason


def find_stale_reason(model: CanonicalModel, stored: StoredSolution) -> str | None:
    """Return what in `model` the solution `stored` does not satisfy, if anything."""
    regressions = []
    for usage in model.usages:
        if (regression := stored.find_regression(usage.block.token, usage.block.name)) is None:
            return f"has no values for {usage.block.name}"
        regressions.append(regression)
    verifier = SolutionVerifier(model, [create_handler(usage) for usage in model.usages])
    # A Var that was fixed, unused or absent in the solve has its current value.
    values = [stored.parent_values.get(v.name, v.value) for v in model.parent_variables]
    point = verifier.build_point(regressions, np.array(values, dtype=float))
    point[list(model.integer_coefficients.values())] = point[list(model.integer_coefficients)]
    violated_name = verifier.find_violation(regressions, point[model.parent_start :])
    return violated_name and f"does not satisfy {violated_name}"
