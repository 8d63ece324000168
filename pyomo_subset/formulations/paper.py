"""Miyashiro and Takano's models as published: the raw data, and a residual per observation."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import pyomo.environ as pyo

from pyomo_subset.data.dataset import Dataset
from pyomo_subset.formulations.components import (
    FormulationComponents,
    add_constraints,
    build_sum_of_squares,
    build_weighted_sum,
)
from pyomo_subset.formulations.least_squares import Formulation, LossContext
from pyomo_subset.formulations.losses import LossTransform, add_cone
from pyomo_subset.formulations.size import add_size_indicators

# About a gigabyte of Pyomo expressions.
MAX_CELLS = 5_000_000


@dataclass(frozen=True)
class PaperFormulation(Formulation):
    """The fixed-size MIQP, or the MISOCP `min f` with a rotated or a standard cone."""

    uses_rows: bool = True
    has_standard_cone: bool = False

    def add_block_loss(
        self, components: FormulationComponents, context: LossContext
    ) -> tuple[Any, LossTransform]:
        row_count, sizes = context.scaled.problem.design.n, context.sizes
        if len(sizes) == 1:
            transform = LossTransform(row_count, 1.0, float(context.penalties[0]))
            return build_sum_of_squares(components.residuals), transform
        transform = LossTransform(row_count, 1.0, 0.0)
        add_size_indicators(components, components.block, sizes, context.sos1_size)
        weights = transform.compute_weights(context.penalties)
        return add_cone(components, weights, 0.0, self.has_standard_cone), transform


PAPER = PaperFormulation("paper")
PAPER_STANDARD = PaperFormulation("paper_standard", has_standard_cone=True)


def add_observations(
    components: FormulationComponents, dataset: Dataset, coefficients: list[Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Declare `e = b - A @ coefficients`, which end with the intercept, and return A and b.

    Their rows are those of the data, times the square roots of the weights.
    """
    block, row_count = components.block, len(dataset.y)
    if (cell_count := row_count * len(coefficients)) > MAX_CELLS:
        raise ValueError(
            f"formulation='paper' supports at most {MAX_CELLS:,} data cells; "
            f"these data have {cell_count:,}. Use the default formulation, whose size does not "
            "depend on the rows."
        )
    sqrt_weights = np.ones(row_count) if dataset.weights is None else np.sqrt(dataset.weights)
    A, b = (
        np.column_stack([dataset.X, np.ones(row_count)]) * sqrt_weights[:, None],
        dataset.y * sqrt_weights,
    )
    block.e = pyo.Var(range(row_count))
    components.residuals = components.register(block.e.values(), attrgetter("residuals"))
    rows = zip(A.tolist(), components.residuals, b.tolist(), strict=True)
    equations = (build_weighted_sum([*x, 1.0], [*coefficients, e]) == y for x, e, y in rows)
    add_constraints(block, "residual", equations)
    return A, b
