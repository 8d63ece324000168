"""A dense linear program, its Lagrangian bound, and the two solvers that find multipliers for it.

A linear program's bound is computed from the multipliers, and holds for any of them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import daqp
import highspy
import numpy as np
from scipy import sparse

# A reduced cost below this share of the terms that cancel in it is rounding error.
_CANCELLATION = 1e-10
_INFINITY = 1e30
_EQUALITY = 5
_HIGHS_OPTIONS = {
    "output_flag": False,
    "presolve": "off",
    "primal_feasibility_tolerance": 1e-9,
    "dual_feasibility_tolerance": 1e-9,
    "mip_feasibility_tolerance": 1e-9,
    "mip_abs_gap": 0.0,
    "mip_rel_gap": 0.0,
}


@dataclass(eq=False)
class LinearProgram:
    """Minimise `offset + cost @ x`, with `matrix @ x` within `limits` and x within `bounds`.

    `limits` and `bounds` hold the lower values in row 0 and the upper values in row 1. A positive
    multiplier belongs to a row's upper limit.
    """

    matrix: np.ndarray
    limits: np.ndarray
    bounds: np.ndarray
    cost: np.ndarray
    offset: float

    def compute_bound(
        self, multipliers: np.ndarray, cost_weight: float = 1.0
    ) -> tuple[float, np.ndarray]:
        """Return the minimum of the Lagrangian over `bounds`, and the reduced costs."""
        limits = np.where(multipliers > 0, self.limits[1], self.limits[0])
        # A multiplier that is rounding error would put a slope on an unbounded variable.
        is_significant = np.abs(multipliers) > _CANCELLATION * np.abs(multipliers).max(initial=0.0)
        multipliers = np.where(np.isfinite(limits) & is_significant, multipliers, 0.0)
        reduced = cost_weight * self.cost + multipliers @ self.matrix
        corner = np.where(reduced > 0, self.bounds[0], self.bounds[1])
        if (is_unbounded := np.isinf(corner)).any():
            magnitudes = np.abs(cost_weight * self.cost) + np.abs(multipliers) @ np.abs(self.matrix)
            is_zero = is_unbounded & (np.abs(reduced) <= _CANCELLATION * magnitudes)
            corner[is_zero] = reduced[is_zero] = 0.0
        is_active = multipliers != 0
        bound = reduced @ corner - multipliers[is_active] @ limits[is_active]
        return float(cost_weight * self.offset + bound), reduced

    def solve_regularized(
        self,
        hessian: np.ndarray,
        gradient: np.ndarray,
        center: np.ndarray,
        bounded_count: int,
        settings: Mapping[str, float],
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Add `gradient @ d + d' hessian d / 2` for `d = x - center`; return x and multipliers.

        Only the first `bounded_count` variables keep their bounds. None means that DAQP failed.
        """
        limits = np.where(self.matrix.any(axis=1), self.limits, [[-np.inf], [np.inf]])
        shifted = np.hstack(
            [(self.bounds - center)[:, :bounded_count], limits - self.matrix @ center]
        )
        # DAQP reads its arrays as contiguous, whatever their strides.
        lower, upper = np.ascontiguousarray(np.clip(shifted, -_INFINITY, _INFINITY))
        senses = np.where(lower == upper, _EQUALITY, 0).astype(np.intc)
        arrays = hessian, self.cost + gradient, np.ascontiguousarray(self.matrix), upper, lower
        step, _, flag, info = daqp.solve(*arrays, senses, eps_prox=0, zero_tol=1e-30, **settings)
        if flag < 1 or not np.isfinite(step).all():
            return None
        return center + step, np.array(info["lam"][bounded_count:])

    def solve(self, seconds: float) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return x and the multipliers by HiGHS; without x, they may prove infeasibility."""
        solver = self._load_highs(seconds)
        solver.run()
        if solver.getModelStatus() == highspy.HighsModelStatus.kOptimal:
            solution = solver.getSolution()
            return np.array(solution.col_value), -np.array(solution.row_dual)
        if solver.getModelStatus() == highspy.HighsModelStatus.kTimeLimit:
            return None, None
        _, has_ray, ray = solver.getDualRay()
        return None, -np.array(ray) if has_ray else None

    def solve_integer(
        self, is_integer: np.ndarray, seconds: float
    ) -> tuple[np.ndarray | None, float]:
        """Return the best x that is integral at `is_integer`, and HiGHS's own bound."""
        solver, indices = self._load_highs(seconds), np.flatnonzero(is_integer)
        solver.changeColsIntegrality(len(indices), indices, np.ones(len(indices), np.uint8))
        solver.run()
        status, solution = solver.getModelStatus(), solver.getSolution()
        if status == highspy.HighsModelStatus.kInfeasible:
            return None, math.inf
        if status not in (highspy.HighsModelStatus.kOptimal, highspy.HighsModelStatus.kTimeLimit):
            return None, -math.inf
        point = np.array(solution.col_value) if solution.value_valid else None
        return point, self.offset + solver.getInfo().mip_dual_bound

    def _load_highs(self, seconds: float) -> Any:
        rows, solver = sparse.csr_array(self.matrix), cast(Any, highspy.Highs())
        for name, value in (_HIGHS_OPTIONS | {"time_limit": seconds}).items():
            solver.setOptionValue(name, value)
        solver.addVars(len(self.cost), *self.bounds)
        solver.changeColsCost(len(self.cost), np.arange(len(self.cost)), self.cost)
        solver.addRows(
            len(self.matrix), *self.limits, rows.nnz, rows.indptr, rows.indices, rows.data
        )
        return solver
