"""The perspective cut of regressions that share binaries, and the curvature that it leaves out.

In whitened coordinates u, the free columns have coefficients `a + T u`, and a regression's RSS is
`rss + |u|^2`. For a tangent w, `RSS - 2 w'u` is least squares again, centred on `a + T w`. So
`multipliers.py` bounds the regressions' weighted sum of it, plus the prices of the binaries:

    sum(weight * (RSS - 2 w'u)) + s^2 @ z >= sum(weight * (rss - |w|^2)) + dual value.

The cut is tight at `s z = s + t` and `u = w + T'P t / sqrt(weight)`, where t is the dual's shift.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from pyomo_subset.search.embedded.factorization import Factorization
from pyomo_subset.search.embedded.model import EmbeddedRegression
from pyomo_subset.search.embedded.relaxation.multipliers import (
    PerspectiveDual,
    multiply_by_multipliers,
)

# A column whose drop cost is this multiple of its price is branched on, and not cut.
_MAX_DROP_COST_RATIO = 1e6
# The least relaxed selection in the curvature, which damps the steps of the prices.
_MIN_SELECTION = 0.1
_MAX_RELATIVE_ERROR = 1e-12


class CutParameters(NamedTuple):
    """What a node's children inherit, by model variable.

    Attributes:
        multipliers: Each coefficient's entry of P; 0 if it has not been in a cut.
        gradient: The RSS's gradient g in the coefficients, for the tangent `w = T'g / 2`.
        prices: The price of each binary, and the weight of each RSS.
        barriers: At each RSS, its cut's barrier parameter.
    """

    multipliers: np.ndarray
    gradient: np.ndarray
    prices: np.ndarray
    barriers: np.ndarray


class PerspectiveCut:
    """One cut at one node. Set `prices`, `weights` and `tangent`, and then `update` it.

    Attributes:
        is_linked: Whether some row has a coefficient, so that u is among the node's variables.
        binaries: The free binaries that are in the cut, and `prices` their squared slopes s.
        whitening: All the coefficients' rows of T, and `rows` those of the columns in the cut.
        spans: Each regression's slice of u.
        constants, slopes: The cut, split by regression: `RSS >= constant + 2 w'u - slopes @ z`.
            Only their sum by `weights` is valid, unless there is one regression or no binary.
        contact, center: `s z` and u where the cut is tight.
    """

    def __init__(
        self,
        regressions: Sequence[EmbeddedRegression],
        factorizations: Sequence[Factorization],
        is_free: np.ndarray,
        parameters: CutParameters,
    ) -> None:
        self.regressions, self.factorizations = regressions, factorizations
        self.is_linked = any(regression.is_linked for regression in regressions)
        self.rss_variables = [regression.rss for regression in regressions]
        self.coefficients = np.concatenate([regression.coefficients for regression in regressions])
        self.whitening = _join_blocks([item.whitening for item in factorizations])
        stops = np.cumsum([0, *(item.rank + 1 for item in factorizations)]).tolist()
        self.spans = [slice(*pair) for pair in pairwise(stops)]
        self.weights = parameters.prices[self.rss_variables]
        self.tangent = parameters.gradient[self.coefficients] @ self.whitening / 2
        self._choose_columns(is_free, parameters.prices)
        self.prices = parameters.prices[self.binaries]
        parts = [self.rows[self.members == i, span] for i, span in enumerate(self.spans)]
        self.covariance = _join_blocks([part @ part.T for part in parts])
        self.multipliers = parameters.multipliers[self.coefficients[self.columns]]
        self.barrier = float(parameters.barriers[self.rss_variables[0]])
        self.is_cold_start = not self.multipliers.all()
        if self.is_cold_start:
            # Diagonal dominance keeps K positive definite.
            row_sums = np.abs(self.covariance) @ (1 / self.deviations) * self.deviations
            counts = np.bincount(self.owners)[self.owners]
            self.multipliers = np.copysign(0.7 / np.sqrt(row_sums * counts), self.coef)
            self.barrier = 1.0
        self.constants, self.slopes = np.zeros(len(regressions)), np.zeros((len(regressions), 0))
        self.contact, self.center, self.inverse = self.prices, self.tangent, np.zeros((0, 0))
        self._coupling = np.zeros((0, len(self.tangent)))

    def _choose_columns(self, is_free: np.ndarray, prices: np.ndarray) -> None:
        """Take the free columns that are in no circuit, and whose drop cost is not huge."""
        coef, deviations, is_dependent = (
            np.concatenate([getattr(item, name) for item in self.factorizations])
            for name in ("coef", "deviations", "is_dependent")
        )
        counts = [len(regression.coefficients) for regression in self.regressions]
        members = np.repeat(np.arange(len(counts)), counts)
        # The intercept has no binary, so it takes itself, which is never free.
        binaries = np.concatenate(
            [part for r in self.regressions for part in (r.column_binaries, r.coefficients[-1:])]
        )
        max_squares = _MAX_DROP_COST_RATIO * prices[binaries] * deviations**2
        is_cut = is_free[binaries] & ~is_dependent & (self.weights[members] * coef**2 < max_squares)
        self.columns = columns = np.flatnonzero(is_cut)
        self.binaries, self.owners = np.unique(binaries[columns], return_inverse=True)
        self.members, self.rows = members[columns], self.whitening[columns]
        self.coef, self.deviations = coef[columns], deviations[columns]

    @property
    def is_joint(self) -> bool:
        """Whether only the weighted sum of the regressions' parts is valid."""
        return len(self.regressions) > 1 and len(self.binaries) > 0

    @property
    def selection(self) -> np.ndarray:
        """The relaxed values of `binaries` at which the cut is tight."""
        return self.contact / np.sqrt(self.prices)

    def expand(self, values: np.ndarray) -> np.ndarray:
        """Return each regression's entry of `values` for each of its coordinates in u."""
        return np.repeat(values, [span.stop - span.start for span in self.spans])

    def update(self, step_count: int) -> None:
        """Take up to `step_count` Newton steps on the multipliers, and recompute the cut."""
        pairs = list(zip(self.factorizations, self.spans, strict=True))
        self.center = tangent = self.tangent
        self.constants = np.array([item.rss - tangent[s] @ tangent[s] for item, s in pairs])
        if len(self.binaries) == 0:
            return
        coef = np.sqrt(self.weights)[self.members] * (self.coef + self.rows @ tangent)
        dual = PerspectiveDual(self.covariance, coef, np.sqrt(self.prices), self.owners)
        point, self.barrier = dual.maximize(self.multipliers, self.barrier, step_count)
        self.multipliers, self.inverse = point.multipliers, point.invert()
        self._coupling = multiply_by_multipliers(
            point.multipliers, self.owners, len(self.prices), self.rows
        )
        step = point.shift @ self._coupling / np.sqrt(self.expand(self.weights))
        self.contact, self.center = dual.slopes + point.shift, tangent + step

        shares = np.full((len(pairs), len(self.binaries)), 1e-300)
        np.add.at(shares, (self.members, self.owners), (point.multipliers * self.deviations) ** 2)
        shares /= shares.sum(axis=0) * self.weights[:, None]
        gains = shares @ (self.prices - point.shift**2) + [step[s] @ step[s] for s in self.spans]
        error = _MAX_RELATIVE_ERROR * self.inverse.trace() * (self.prices.sum() - point.value)
        gains += (point.value - error - self.weights @ gains) / self.weights.sum()
        self.constants += gains - [item.rss_error for item in self.factorizations]
        self.slopes = shares * self.prices

    def compute_curvature(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `(W, B, C)`: the weighted relaxed RSS exceeds the cut by about `e'We + d'Cd`.

        Here `d = u - center` and `e = s z - contact - B d`. Unless the cut `is_linked`, u is
        minimised out, and B and C are empty.
        """
        selection = np.clip(self.selection, _MIN_SELECTION, 1.0)
        if self.is_linked:
            weights = self.expand(self.weights)
            coupling = self._coupling * np.sqrt(weights)
            return np.diag(1 / selection), coupling, np.diag(weights) - coupling.T @ coupling
        root = self.inverse
        if len(selection):
            root = lapack.dtrtri(lapack.dpotrf(self.inverse + np.diag(selection - 1))[0])[0]
        return root @ root.T, np.zeros((len(selection), 0)), np.zeros((0, 0))

    def compute_penalties(self) -> np.ndarray:
        """Return by binary how much a new slope raises the cut, at 0 (row 0) and at 1 (row 1)."""
        diagonal, shift = self.inverse.diagonal(), self.contact - np.sqrt(self.prices)
        return np.array([self.contact**2 / (diagonal - 1 + 1e-9), shift**2 / diagonal])

    def compute_branching_scores(self) -> np.ndarray:
        """Return by binary its drop cost plus price, times its correlations with likely terms.

        Fixing a strongly correlated column lets the others' multipliers grow.
        """
        weights = (0.15 + np.sqrt(np.minimum(np.abs(self.selection), 1.0)))[self.owners]
        coupling = np.abs(self.covariance) @ (weights / self.deviations) / self.deviations
        ratios = (self.coef + self.rows @ self.tangent) / self.deviations
        price_shares = (self.prices / np.bincount(self.owners))[self.owners]
        scores = (self.weights[self.members] * ratios**2 + 4 * price_shares) * coupling
        return np.bincount(self.owners, scores, len(self.binaries))

    def store_parameters(self, parameters: CutParameters) -> None:
        """Write into `parameters` what a child's cut starts from."""
        parameters.multipliers[self.coefficients[self.columns]] = self.multipliers
        parameters.prices[self.binaries] = self.prices
        parameters.prices[self.rss_variables] = self.weights
        parameters.barriers[self.rss_variables] = self.barrier
        for item, factorization, span in zip(
            self.regressions, self.factorizations, self.spans, strict=True
        ):
            parameters.gradient[item.coefficients] = (
                2 * self.tangent[span] @ factorization.unwhitening
            )

    def build_null_basis(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients' null directions, and the variable that each coordinate is."""
        pairs = zip(self.regressions, self.factorizations, strict=True)
        spanned = np.concatenate([r.coefficients[item.spanned_columns] for r, item in pairs])
        return _join_blocks([item.null_basis for item in self.factorizations]), spanned


def _join_blocks(matrices: Sequence[np.ndarray]) -> np.ndarray:
    if len(matrices) == 1:
        return matrices[0]
    joined = np.zeros(np.sum([matrix.shape for matrix in matrices], axis=0))
    row = column = 0
    for matrix in matrices:
        joined[row : row + len(matrix), column : column + matrix.shape[1]] = matrix
        row, column = row + len(matrix), column + matrix.shape[1]
    return joined
