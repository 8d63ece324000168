"""The weighted sums over the models that an average counts."""

from typing import NamedTuple

import numpy as np

from pyomo_subset.problem.problem import Problem
from pyomo_subset.results.solution import RegressionSolution


class WeightSums(NamedTuple):
    """Sums with the weights `exp(-(value - reference)/2)`, for one reference value.

    Attributes:
        weight: The weight of the counted models.
        omitted_weight: An upper bound on the weight of all others.
        term_weights: By term, the weight of the counted models that contain it.
        coefficients: The weighted sum of their intercepts, then of their slopes.
        models: The best of them in order, as (value, size, mask of terms).
        has_aliased_model: Whether one of them has dependent columns.
        is_infinite: A mask of the `coefficients` that diverge in one of them.
        components: For a GLM, each one's weight, intercept and slopes, as a row.
    """

    weight: float
    omitted_weight: float
    term_weights: np.ndarray
    coefficients: np.ndarray
    models: list[tuple[float, int, np.ndarray]]
    has_aliased_model: bool
    is_infinite: np.ndarray | None = None
    components: np.ndarray | None = None

    @property
    def omitted_fraction(self) -> float:
        """An upper bound on the omitted models' fraction of the total weight."""
        return 1 / (1 + self.weight / self.omitted_weight) if self.omitted_weight else 0.0


def sum_solutions(
    problem: Problem, solutions: list[RegressionSolution], reference: float, omitted_weight: float
) -> WeightSums:
    """Return the WeightSums of `solutions`, which are in order."""
    weights = np.exp(-0.5 * (np.array([item.value for item in solutions]) - reference))
    coefficients = np.array([np.append(item.fit.intercept, item.fit.coef) for item in solutions])
    return WeightSums(
        float(weights.sum()),
        omitted_weight,
        weights @ np.array([item.selected for item in solutions]),
        weights @ coefficients,
        [(item.value, item.size, item.selected) for item in solutions],
        any(item.size < len(problem.get_columns(item.selected)) for item in solutions),
        components=np.column_stack([weights, coefficients]),
    )


def compute_min_penalties(problem: Problem) -> np.ndarray:
    """Return by size the least penalty of that size or a larger one."""
    return np.minimum.accumulate(problem.objective.size_penalties[::-1])[::-1]
