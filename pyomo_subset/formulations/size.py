"""The size as the rank of the selected terms, its indicators, and its penalty."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData

from pyomo_subset.formulations.components import (
    FormulationComponents,
    ScaledPoint,
    add_constraints,
    build_weighted_sum,
)
from pyomo_subset.problem.ranks import RankCorrection


def add_size_definition(
    components: FormulationComponents, costs: np.ndarray, corrections: Sequence[RankCorrection]
) -> None:
    """Write `size = costs @ selected - sum(weight * overlap)`.

    `overlap[i]` is the product of the binaries of the terms of `corrections[i]`.
    """
    block, selected = components.block, components.selected
    block.overlap = pyo.Var(range(len(corrections)), bounds=(0, 1))
    overlaps = components.register(block.overlap.values(), partial(_compute_overlaps, corrections))
    constraints = []
    for overlap, (terms, _) in zip(overlaps, corrections, strict=True):
        constraints += [overlap <= selected[term] for term in terms]
        constraints.append(overlap >= pyo.quicksum(selected[t] for t in terms) - (len(terms) - 1))
    add_constraints(block, "overlaps", constraints)
    weights = [*costs, *(-weight for _, weight in corrections)]
    rank = build_weighted_sum(weights, [*selected, *overlaps])
    block.count = pyo.Constraint(expr=components.size == rank)


def _compute_overlaps(corrections: Sequence[RankCorrection], point: ScaledPoint) -> list[float]:
    return [float(point.assignment[list(terms)].all()) for terms, _ in corrections]


def add_size_indicators(
    components: FormulationComponents, block: BlockData, sizes: np.ndarray, sos1: bool
) -> list[Any]:
    """Declare and return `w[k]` on `block`, which is 1 exactly when the size is k."""
    block.w = pyo.Var(sizes.tolist(), domain=pyo.Binary)
    indicators = components.register(block.w.values(), partial(compute_size_indicators, sizes))
    if block is components.block:
        components.size_indicators = dict(block.w.items())
    block.size_choice = pyo.Constraint(expr=pyo.quicksum(indicators) == 1)
    if len(sizes) > 1:
        size = build_weighted_sum(sizes, indicators)
        block.size_link = pyo.Constraint(expr=size == components.size)
        if sos1:
            block.size_set = pyo.SOSConstraint(var=block.w, sos=1)
    return indicators


def compute_size_indicators(sizes: np.ndarray, point: ScaledPoint) -> np.ndarray:
    """Return a mask of the entry of `sizes` that is the point's size."""
    return sizes == point.size


def add_penalty(
    components: FormulationComponents,
    block: BlockData,
    sizes: np.ndarray,
    penalties: np.ndarray,
    sos1: bool,
) -> Any:
    """Return the penalty as a linear expression; a nonlinear one adds indicators to `block`."""
    penalty_increment = (penalties[-1] - penalties[0]) / max(len(sizes) - 1, 1)
    is_linear = np.allclose(np.diff(penalties), penalty_increment, rtol=0, atol=1e-11)
    if is_linear and sizes[-1] - sizes[0] == len(sizes) - 1 and not sos1:
        return float(penalties[0]) + float(penalty_increment) * (components.size - int(sizes[0]))
    return build_weighted_sum(penalties, add_size_indicators(components, block, sizes, sos1))
