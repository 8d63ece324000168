"""Tighten a node's bounds by the rows, and by what each regression's factorisation implies."""

import itertools
import math
from functools import lru_cache

import numpy as np
from scipy import sparse

from pyomo_subset.search.embedded.factorization import Factorization, factorize_columns
from pyomo_subset.search.embedded.model import EmbeddedModel, EmbeddedRegression
from pyomo_subset.search.embedded.propagation import propagate_rows

# Relative. Derived bounds are widened by this, so that rounding cuts off no feasible point.
_MARGIN = 1e-11
_MAX_ROUNDS = 6


class NodePresolver:
    """Holds the rows in the kernel's form. The last row is the objective, with the cutoff.

    Attributes:
        min_criteria: By regression, a bound on its criterion at every node. It tightens other
            variables only: as a bound of the relaxation, it would take the weight off the cut.
    """

    def __init__(self, model: EmbeddedModel) -> None:
        self.model = model
        rows = sparse.csr_array(model.dense_matrix)
        self._rows = rows.indptr.astype(np.int64), rows.indices.astype(np.int64), rows.data
        tolerances = np.append(model.row_tolerances, 0.0)
        limits = np.column_stack([[model.row_lower, model.row_upper], [-np.inf, np.inf]])
        self._limits = limits + np.outer([-2, 2], tolerances)
        self._criteria = [regression.criterion for regression in model.regressions]
        self.min_criteria = np.full(len(model.regressions), -np.inf)
        self._factorize = lru_cache(8 * len(model.regressions))(_factorize_mask)
        self._compute_rss = lru_cache(8 * len(model.regressions))(_compute_subset_rss)

    def propagate_bounds(self, bounds: np.ndarray, cutoff: float) -> bool:
        """Tighten `bounds` by the rows and `cutoff`; return False if they are infeasible."""
        self._limits[1, -1], own_minima = cutoff, bounds[0, self._criteria]
        bounds[0, self._criteria] = np.maximum(own_minima, self.min_criteria)
        is_feasible = propagate_rows(*self._rows, self._limits, self.model.is_integer, bounds)
        is_feasible = is_feasible and bool((bounds[0] <= bounds[1]).all())
        bounds[0, self._criteria] = own_minima
        return is_feasible

    def tighten_bounds(self, bounds: np.ndarray, cutoff: float) -> list[Factorization] | None:
        """Tighten `bounds`; return the regressions' factorisations, or None if it is infeasible.

        Each factorisation has exactly the columns that `bounds` do not fix out.
        """
        model, criteria = self.model, self._criteria
        is_feasible = self.propagate_bounds(bounds, cutoff)
        for round_count in itertools.count(1):
            if not is_feasible:
                break
            binaries, max_criteria = bounds[:, model.binaries], bounds[1, criteria]
            factorizations = [
                self._factorize(item, (bounds[1, item.column_binaries] > 0).tobytes())
                for item in model.regressions
            ]
            for regression, factorization in zip(model.regressions, factorizations, strict=True):
                self._bound_least_squares(regression, bounds)
                if not _tighten_measures(regression, factorization, bounds):
                    return None
                _tighten_coefficients(regression, factorization, bounds)
            is_feasible = self.propagate_bounds(bounds, cutoff)
            is_settled = (
                round_count >= _MAX_ROUNDS or (bounds[1, criteria] >= max_criteria - 1).all()
            )
            if is_feasible and is_settled and np.array_equal(binaries, bounds[:, model.binaries]):
                return factorizations
        return None

    def _bound_least_squares(self, regression: EmbeddedRegression, bounds: np.ndarray) -> None:
        """No subset fits worse than its fixed-in terms; a narrow range keeps the chord tight."""
        if regression.is_least_squares and regression.uses_criterion:
            rss = self._compute_rss(regression, (bounds[0, regression.binaries] > 0).tobytes())
            bounds[1, regression.rss] = min(bounds[1, regression.rss], rss * (1 + 1e-6))


def _factorize_mask(regression: EmbeddedRegression, mask: bytes) -> Factorization:
    return factorize_columns(regression, np.flatnonzero(np.frombuffer(mask, dtype=bool)))


def _compute_subset_rss(regression: EmbeddedRegression, mask: bytes) -> float:
    return regression.problem.fit_subset(np.frombuffer(mask, dtype=bool)).rss / regression.variance


def _tighten_measures(
    regression: EmbeddedRegression, factorization: Factorization, bounds: np.ndarray
) -> bool:
    """Tighten the size, RSS and criterion by each other; return False if they are infeasible."""
    lower, upper = bounds
    problem, rss, size = regression.problem, regression.rss, regression.size
    fixed_in = lower[regression.binaries] > 0
    is_leaf = np.array_equal(fixed_in, upper[regression.binaries] > 0)
    min_size = max(problem.compute_size(fixed_in), int(lower[size]))
    max_size = min(factorization.rank, int(upper[size]))
    min_rss = max(lower[rss], factorization.rss - (0.0 if is_leaf else factorization.rss_error))
    max_rss = upper[rss]
    if regression.is_least_squares and is_leaf:
        max_rss = min(max_rss, factorization.rss)
    penalties = problem.objective.size_penalties[min_size : max_size + 1]
    is_open = penalties < math.inf
    if regression.uses_criterion:
        objective, criterion = regression.objective, regression.criterion
        min_loss = objective.compute_loss(min_rss)
        margin = _MARGIN * max(objective.row_count, min_loss if objective.variance else 0.0)
        is_open &= penalties <= upper[criterion] - min_loss + margin
    if not is_open.any():
        return False
    if regression.uses_criterion:
        min_penalty, max_penalty = penalties[is_open].min(), penalties[is_open].max()
        max_rss = min(max_rss, objective.invert_loss(upper[criterion] - min_penalty + margin))
        lower[criterion] = max(lower[criterion], min_loss + min_penalty)
        max_value = objective.compute_loss(max(min_rss, max_rss)) + max_penalty
        upper[criterion] = max(min(upper[criterion], max_value), lower[criterion])
    bounds[:, size] = min_size + np.flatnonzero(is_open)[[0, -1]]
    bounds[:, rss] = min_rss, max(min_rss, max_rss)
    return min_rss <= max_rss * (1 + _MARGIN) + factorization.rss_error


def compute_radius(factorization: Factorization, max_rss: float) -> float:
    """Return the largest norm of the whitened coordinates at which the RSS is within `max_rss`."""
    slack = max(max_rss - factorization.rss, 0.0)
    return math.sqrt(slack + factorization.rss_error + _MARGIN * max_rss)


def _tighten_coefficients(
    regression: EmbeddedRegression, factorization: Factorization, bounds: np.ndarray
) -> None:
    """Bound the coefficients by the RSS's ellipsoid, and fix in those that cannot be 0."""
    lower, upper = bounds
    indices, deviations = regression.coefficients, factorization.deviations
    radius = compute_radius(factorization, upper[regression.rss])
    widths = np.where(deviations > 0, radius, 0.0) * deviations * (1 + 1e-4)
    widths[factorization.is_dependent] = np.inf
    lower[indices] = np.maximum(lower[indices], factorization.coef - widths)
    upper[indices] = np.minimum(upper[indices], factorization.coef + widths)
    is_nonzero = (lower[indices] > 0) | (upper[indices] < 0)
    lower[regression.column_binaries[is_nonzero[:-1]]] = 1.0
