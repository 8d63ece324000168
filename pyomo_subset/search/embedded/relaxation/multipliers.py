"""Newton's method for the multipliers of the perspective bound on binaries with several columns.

Let coefficients c cost `(c - a)' inv(H) (c - a)`, and let binary j have the price `s_j^2`. Column j
of P holds a multiplier for each of that binary's columns, and is 0 elsewhere. Selected or not,
the binary costs at least `2 s_j (P'c)_j - (P'c)_j^2`. If `K = I - P'HP` is positive definite,
minimising over c bounds the total cost from below by

    s's - b' inv(K) b,    b = P'a - s.

This is concave in P. Since a binary has one direction, and not one per column, columns of
different binaries are coupled only as far as their directions agree.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from pyomo_subset.runtime.cancellation import is_cancelled
from pyomo_subset.runtime.jit import kernel

# The final barrier parameter times the number of binaries, in units of their mean price.
_MIN_BARRIER = 0.6
# Steps end once the next promises less than this many mean prices.
_CONVERGED = 0.2
_MAX_BACKTRACKS = 8


class DualPoint(NamedTuple):
    """The bound at given multipliers. `shift` is `inv(K) b`, and `factor` K's Cholesky factor."""

    multipliers: np.ndarray
    value: float
    log_det: float
    shift: np.ndarray
    factor: np.ndarray
    products: np.ndarray  # P'H

    def compute_merit(self, barrier: float) -> float:
        """Return the objective of Newton's method."""
        return self.value + barrier * self.log_det

    def invert(self) -> np.ndarray:
        """Return inv(K)."""
        root = lapack.dtrtri(self.factor)[0]
        return root @ root.T


class PerspectiveDual(NamedTuple):
    """H, a and s, and the position of each column's binary."""

    covariance: np.ndarray
    coef: np.ndarray
    slopes: np.ndarray
    owners: np.ndarray

    def evaluate(self, multipliers: np.ndarray) -> DualPoint | None:
        """Return the bound at `multipliers`, or None if K is not positive definite."""
        count = len(self.slopes)
        products = multiply_by_multipliers(multipliers, self.owners, count, self.covariance)
        coupling = multiply_by_multipliers(-multipliers, self.owners, count, products.T.copy())
        coupling.flat[:: count + 1] += 1.0
        factor, failure = lapack.dpotrf(coupling.T, overwrite_a=True)
        if failure:
            return None
        residual = np.bincount(self.owners, self.coef * multipliers) - self.slopes
        shift = lapack.dpotrs(factor, residual)[0]
        value = float(self.slopes @ self.slopes - residual @ shift)
        log_det = 2 * float(np.log(factor.diagonal()).sum())
        return DualPoint(multipliers, value, log_det, shift, factor, products)

    def maximize(
        self, multipliers: np.ndarray, barrier: float, step_count: int
    ) -> tuple[DualPoint, float]:
        """Take up to `step_count` steps; return the last point and the next barrier parameter."""
        price = float(self.slopes @ self.slopes) / len(self.slopes)
        min_barrier = min(_MIN_BARRIER / len(self.slopes), 0.05)
        point, barrier = self._recenter(multipliers, max(barrier, min_barrier), price)
        for _ in range(step_count):
            if is_cancelled():
                break
            direction, increase = self._compute_direction(point, barrier * price)
            better = self._search_line(point, direction, increase, barrier * price)
            point = better or point
            if better is None or (barrier <= min_barrier and increase < _CONVERGED * price):
                break
            if increase < 4 * barrier * price:
                barrier = max(0.3 * barrier, min_barrier)
        return point, barrier

    def _recenter(
        self, multipliers: np.ndarray, barrier: float, price: float
    ) -> tuple[DualPoint, float]:
        """Shrink P while that helps: near a singular K, new prices would stall Newton's method."""
        while (point := self.evaluate(multipliers)) is None:
            multipliers = np.nan_to_num(multipliers) / 2
        factor = 0.98
        while factor > 0.1 and (trial := self.evaluate(factor * point.multipliers)):
            gain = trial.compute_merit(barrier * price) - point.compute_merit(barrier * price)
            if not gain > 0:
                break
            point, factor = trial, factor**2
            barrier = min(2 * barrier, 1.0) if gain > price else barrier
        return point, barrier

    def _compute_direction(self, point: DualPoint, barrier: float) -> tuple[np.ndarray, float]:
        """Return the Newton step, and its first-order increase of the merit.

        With t the shift, `c = a + HPt`, `W = HP inv(K)` and `M = H + W P'H`, all indexed by column,
        half the gradient is `-t c - barrier diag(W)`.
        """
        inverse, shift = point.invert(), point.shift[self.owners]
        coef, weighted = self.coef + point.shift @ point.products, point.products.T @ inverse
        hessian = self.covariance + weighted @ point.products
        _complete_hessian(hessian, inverse, weighted, coef, shift, self.owners, barrier)
        gradient = -shift * coef - barrier * weighted[np.arange(len(coef)), self.owners]
        _, direction, failure = lapack.dposv(hessian.T, gradient, lower=True, overwrite_a=True)
        return direction, 0.0 if failure else 2 * float(gradient @ direction)

    def _search_line(
        self, point: DualPoint, direction: np.ndarray, increase: float, barrier: float
    ) -> DualPoint | None:
        if not increase > 0:
            return None
        length, merit = min(1.0, 3 * math.sqrt(barrier / increase)), point.compute_merit(barrier)
        for _ in range(_MAX_BACKTRACKS):
            trial = self.evaluate(point.multipliers + length * direction)
            if trial and trial.compute_merit(barrier) > merit + 0.1 * length * increase:
                return trial
            length /= 2
        return None


@kernel
def multiply_by_multipliers(
    multipliers: np.ndarray, owners: np.ndarray, count: int, matrix: np.ndarray
) -> np.ndarray:
    """Return `P' matrix`, for the P with `count` columns and `P[i, owners[i]] = multipliers[i]`."""
    product = np.zeros((count, matrix.shape[1]))
    for i in range(len(owners)):
        target, source, multiplier = product[owners[i]], matrix[i], multipliers[i]
        for j in range(len(source)):
            target[j] += multiplier * source[j]
    return product


@kernel
def _complete_hessian(
    moments: np.ndarray,
    inverse: np.ndarray,
    weighted: np.ndarray,
    coef: np.ndarray,
    shift: np.ndarray,
    owners: np.ndarray,
    barrier: float,
) -> None:
    """Overwrite the upper triangle of M, `moments`, with half the negated Hessian.

    Elementwise, that is `(cc' + barrier M) inv(K) + tt' M + tc' W + ct' W' + barrier W W'`.
    """
    for i in range(len(owners)):
        for j in range(i, len(owners)):
            forward, backward = weighted[i, owners[j]], weighted[j, owners[i]]
            moments[i, j] = (
                (coef[i] * coef[j] + barrier * moments[i, j]) * inverse[owners[i], owners[j]]
                + shift[i] * shift[j] * moments[i, j]
                + shift[i] * coef[j] * forward
                + coef[i] * shift[j] * backward
                + barrier * forward * backward
            )
