"""The SOS1 and big-M constraints that force a value to 0 unless its indicator is 1."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData

from pyomo_subset.formulations.components import FormulationComponents, ScaledPoint, add_constraints

LINKS = ("sos1", "big_m")


def create_sos_constraint(link_indices: Iterable[int], level: int) -> pyo.SOSConstraint:
    """Return an empty indexed SOSConstraint without a rule, so that the Block is picklable."""
    return pyo.SOSConstraint(link_indices, var={}, index={}, sos=level)


def add_link(
    components: FormulationComponents,
    block: BlockData,
    values: Sequence[Any],
    binaries: Sequence[Any],
    indices: np.ndarray,
    bounds: Any,
    is_negated: bool = False,
) -> None:
    """Make `values[i]` 0 unless its indicator, `binaries[indices[i]]` or its negation, is 1.

    With `bounds`, a lower and an upper array, the link is `lower z <= value <= upper z`. With
    None, the value and `1 - z` form an SOS1 set, which needs no bound.
    """
    indicators = [1 - binaries[i] if is_negated else binaries[i] for i in indices]
    if bounds is not None:
        lower, upper = (np.asarray(side, dtype=float).tolist() for side in bounds)
        pairs = list(enumerate(zip(values, indicators, strict=True)))
        add_constraints(block, "link_lower", (x >= lower[i] * z for i, (x, z) in pairs))
        add_constraints(block, "link_upper", (x <= upper[i] * z for i, (x, z) in pairs))
        return
    link_indices = range(len(values))
    block.negation = pyo.Var(link_indices, bounds=(0, 1))
    components.register(block.negation.values(), partial(_compute_complements, indices, is_negated))
    add_constraints(
        block, "complement", (block.negation[i] + indicators[i] == 1 for i in link_indices)
    )
    if values:
        block.link = create_sos_constraint(link_indices, 1)
    for i in link_indices:
        block.link.add(i, [values[i], block.negation[i]])


def _compute_complements(indices: np.ndarray, is_negated: bool, point: ScaledPoint) -> np.ndarray:
    return point.assignment[indices] == is_negated
