"""The criterion by size, as the array that the analyses' kernels read."""

import numpy as np

# Its rows. `RSS * SCALE + SHIFT` is a non-negative score that increases with the criterion. For
# weights, `MIN_PENALTY` is the least `PENALTY` from that size on, and `WEIGHT_RATIO` is `exp(-d/2)`
# for its increase d to the next size.
SCALE, SHIFT, PENALTY, MIN_PENALTY, WEIGHT_RATIO = range(5)


def build_objective(
    penalties: np.ndarray, row_count: int, variance: float | None, column_count: int
) -> np.ndarray:
    """Return the array with the rows of the score, for a scaled `variance`."""
    objective = np.full((5, column_count + 1), np.inf)
    excess, sizes = penalties - penalties.min(), slice(len(penalties))
    with np.errstate(over="ignore"):
        objective[SCALE, sizes] = 1 / variance if variance else np.exp(excess / row_count)
    objective[SHIFT, sizes] = excess if variance else 0.0
    return objective
