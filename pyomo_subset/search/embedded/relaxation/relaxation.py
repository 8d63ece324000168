"""The convex relaxation of a node, solved by sequential quadratic programming.

Its linear program has the model's rows, and for each regression a perspective cut and a chord
under the criterion. Adding the cuts' curvature gives a quadratic program, whose multipliers price
the terms and the coefficients. The cuts then move to those prices, and the Lagrangian of the
linear program is the bound. Where no term is free, the iterates converge to the node's optimum.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pyomo_subset.runtime.cancellation import MIN_SETUP_SECONDS
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.search.embedded.factorization import Factorization
from pyomo_subset.search.embedded.model import EmbeddedModel
from pyomo_subset.search.embedded.presolve import compute_radius
from pyomo_subset.search.embedded.relaxation.chords import compute_chord
from pyomo_subset.search.embedded.relaxation.cuts import CutParameters, PerspectiveCut
from pyomo_subset.search.embedded.relaxation.linear_program import LinearProgram

# The proximal term makes the quadratic program strictly convex, and vanishes as it converges.
_PROXIMAL_SHARE = 0.01
# One iteration lowers the weight of an RSS by at most this factor, and never below the minimum.
_MIN_WEIGHT_RATIO, _MIN_WEIGHT = 0.6, 1e-5
# With the first settings, DAQP can take nearly parallel rows for infeasible.
_QP_SETTINGS, _LENIENT_QP_SETTINGS = {"primal_tol": 1e-9}, {"primal_tol": 1e-7, "sing_tol": 1e-16}
_MIN_PRICE_SHARE = _DISTANCE_MARGIN = 1e-3
_INFEASIBILITY_MARGIN = _NULL_TOLERANCE = 1e-9


class _CutLayout(NamedTuple):
    """Where a cut is in the program: its regressions' rows, counted from the end, and u and v."""

    rows: np.ndarray
    whitened: slice
    coordinates: slice
    basis: np.ndarray
    spanned: np.ndarray


class PartialLagrangian(NamedTuple):
    """`constant + prices @ z + gradient @ u`, plus each regression's loss, for one cut's z and u.

    Attributes:
        loss_weights: By regression, the weights of `n log(RSS / n)` and of the RSS.
    """

    constant: float
    prices: np.ndarray
    gradient: np.ndarray
    loss_weights: np.ndarray


class Relaxation:
    """A node's relaxation. Its variables are the model's free ones, then each linked cut's u and v.

    Attributes:
        point: The last iterate, in the model's variables.
        bound: The last Lagrangian bound, and `reduced_costs` its slopes by model variable.
        cut_multipliers, chord_multipliers: Those of the last bound, by regression.
    """

    def __init__(
        self,
        model: EmbeddedModel,
        bounds: np.ndarray,
        factorizations: Sequence[Factorization],
        start: np.ndarray,
        parameters: CutParameters,
        deadline: Deadline,
    ) -> None:
        self._deadline = deadline
        self.model, self.bounds, self.factorizations = model, bounds, factorizations
        is_free = (bounds[0] < bounds[1]) & ~model.is_coefficient
        self.free, self.positions = np.flatnonzero(is_free), np.cumsum(is_free) - 1
        self.point, self.origin = np.clip(start, *bounds), np.where(is_free, 0.0, bounds[0])
        for regression, factorization in zip(model.regressions, factorizations, strict=True):
            self.origin[regression.coefficients] = factorization.coef
        self.chords = [
            compute_chord(item, bounds, self.point[item.size]) if item.uses_criterion else None
            for item in model.regressions
        ]
        self.cuts: list[PerspectiveCut] = []
        self._layouts: list[_CutLayout] = []
        for group in model.support_groups:
            members = [model.regressions[i] for i in group], [factorizations[i] for i in group]
            self._add_cut(PerspectiveCut(*members, is_free, parameters), group)
        self.program = self._build_program()
        self._cut_limits = self.program.limits[1, -len(factorizations) :].copy()
        self.bound, self.reduced_costs = -math.inf, np.zeros(len(model.cost))
        self.cut_multipliers = self.chord_multipliers = np.zeros(len(factorizations))
        self._multipliers = np.zeros(len(self.program.matrix))

    def _add_cut(self, cut: PerspectiveCut, group: list[int]) -> None:
        start = self._layouts[-1].coordinates.stop if self._layouts else len(self.free)
        width, basis, spanned = 0, cut.whitening[:, :0], cut.coefficients[:0]
        if cut.is_linked:
            null_basis, spanned = cut.build_null_basis()
            width, basis = len(cut.tangent), np.hstack([cut.whitening, null_basis])
        else:
            self.point[cut.coefficients] = self.origin[cut.coefficients]
        spans = slice(start, start + width), slice(start, start + basis.shape[1])
        self.cuts.append(cut)
        self._layouts.append(_CutLayout(np.array(group) - len(self.chords), *spans, basis, spanned))

    def _build_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the model's rows, its objective, the chords and the cuts' RSS, with limits."""
        model, count = self.model, len(self.chords)
        rows = np.vstack([model.dense_matrix, np.zeros((2 * count, len(model.cost)))])
        limits = np.full((2, len(rows)), [[-np.inf], [np.inf]])
        limits[:, : len(model.row_lower)] = model.row_lower, model.row_upper
        for index, (item, chord) in enumerate(zip(model.regressions, self.chords, strict=True)):
            rows[index - count, item.rss], limits[1, index - count] = -1.0, 0.0
            if chord:
                variables = [item.rss, item.size, item.criterion]
                rows[index - 2 * count, variables] = chord.rss_slope, chord.size_slope, -1.0
                limits[1, index - 2 * count] = -chord.rss_constant - chord.size_constant
            if not (problem := item.problem).ranks.is_additive:
                fixed_in, candidates = self.bounds[:, item.binaries] > 0
                ranks = [problem.compute_size(fixed_in), self.factorizations[index].rank]
                limits[:, item.size_row] = [fixed_in, candidates] @ problem.costs - ranks
        return rows, limits - rows @ self.origin

    def _build_program(self) -> LinearProgram:
        (rows, limits), objective = self._build_rows(), len(self.model.row_lower)
        parts, boxes = [rows[:, self.free]], [self.bounds[:, self.free]]
        for cut, layout in zip(self.cuts, self._layouts, strict=True):
            if cut.is_linked:
                parts.append(
                    _multiply_rows(rows[:, cut.coefficients], layout.basis, len(layout.spanned))
                )
                for item, rss in zip(cut.factorizations, cut.rss_variables, strict=True):
                    radius = compute_radius(item, self.bounds[1, rss])
                    boxes.append(np.full((2, item.rank + 1), [[-radius], [radius]]))
                boxes.append(self.bounds[:, layout.spanned])
        matrix, box = np.hstack(parts), np.hstack(boxes)
        is_kept = _find_binding_rows(matrix, limits, box, len(self.free))
        is_kept[objective], is_kept[objective + 1 :] = False, True
        norms = np.abs(matrix).max(axis=1, initial=0.0)
        norms[objective:] = 1.0
        kept = matrix[is_kept] / norms[is_kept, None], limits[:, is_kept] / norms[is_kept]
        return LinearProgram(*kept, box, matrix[objective], float(self.model.cost @ self.origin))

    def update_cuts(self, step_count: int) -> None:
        """Take up to `step_count` Newton steps on each cut, and write it into the program."""
        matrix, limits = self.program.matrix, self.program.limits
        for cut, layout in zip(self.cuts, self._layouts, strict=True):
            cut.update(step_count)
            matrix[layout.rows[:, None], self.positions[cut.binaries]] = -cut.slopes
            limits[1, layout.rows] = self._cut_limits[layout.rows] - cut.constants
            for row, span in zip(layout.rows, cut.spans, strict=True) if cut.is_linked else ():
                matrix[row, layout.whitened][span] = 2 * cut.tangent[span]

    def run_iteration(self, step_count: int, cutoff: float) -> bool:
        """Solve one quadratic program, move the cuts, and compute `bound`; False on a failure."""
        center = self._compute_center()
        hessian, gradient = self._build_quadratic_term(center)
        problem = hessian, gradient, center, len(self.free)
        solved = self.program.solve_regularized(*problem, _QP_SETTINGS)
        if solved is None:
            self.solve_linear_program()
            if self.bound < cutoff:
                solved = self.program.solve_regularized(*problem, _LENIENT_QP_SETTINGS)
        if solved is None:
            return False
        values, multipliers = solved
        self._load_point(values)
        for cut, layout in zip(self.cuts, self._layouts, strict=True):
            self._move_cut(cut, layout, multipliers)
        self.update_cuts(step_count)
        self._set_bound(multipliers)
        return True

    def solve_linear_program(self) -> None:
        """Compute `bound` from the multipliers that are best for the current cuts."""
        program, count = self.program, len(self.chords)
        sums = np.eye(count)
        for cut, layout in zip(self.cuts, self._layouts, strict=True):
            if cut.is_joint:
                sums[np.ix_(layout.rows, layout.rows)] = cut.weights
        matrix, limits = program.matrix.copy(), program.limits.copy()
        matrix[-count:], limits[1, -count:] = sums @ matrix[-count:], sums @ limits[1, -count:]
        seconds = max(self._deadline.get_remaining_seconds(), MIN_SETUP_SECONDS)
        values, multipliers = replace(program, matrix=matrix, limits=limits).solve(seconds)
        if multipliers is None:
            return
        multipliers[-count:] = np.maximum(multipliers[-count:], 0.0) @ sums
        if values is not None:
            if self.bound == -math.inf:
                self._load_point(values)
            self._set_bound(multipliers)
            return
        margin = _INFEASIBILITY_MARGIN * (np.abs(multipliers) @ np.abs(program.matrix)).max()
        if program.compute_bound(multipliers, 0.0)[0] > margin:
            self.bound = math.inf

    def _set_bound(self, multipliers: np.ndarray) -> None:
        count = len(self.chords)
        self.bound, reduced_costs = self.program.compute_bound(multipliers)
        self._multipliers = multipliers
        self.reduced_costs[self.free] = reduced_costs[: len(self.free)]
        self.chord_multipliers = np.maximum(multipliers[-2 * count : -count], 0.0)
        self.cut_multipliers = np.maximum(multipliers[-count:], 0.0)

    def _compute_center(self) -> np.ndarray:
        parts = [self.point[self.free]]
        for cut, layout in zip(self.cuts, self._layouts, strict=True):
            parts += [cut.center, self.point[layout.spanned]] if cut.is_linked else []
        return np.concatenate(parts)

    def _build_quadratic_term(self, center: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the Hessian and the gradient at `center` of the curvature and proximal terms."""
        hessian, gradient = np.diag(self._compute_proximal_weights(center)), np.zeros(len(center))
        for cut, layout in zip(self.cuts, self._layouts, strict=True):
            weights, coupling, convex_part = cut.compute_curvature()
            positions, slopes = self.positions[cut.binaries], np.sqrt(cut.prices)
            jacobian = np.zeros((len(slopes), len(center)))
            jacobian[np.arange(len(slopes)), positions] = slopes
            jacobian[:, layout.whitened] = -coupling
            weighted = 2 * weights @ jacobian
            hessian[layout.whitened, layout.whitened] = 2 * convex_part
            hessian += jacobian.T @ weighted
            gradient += (slopes * center[positions] - cut.contact) @ weighted
        return hessian, gradient

    def _compute_proximal_weights(self, center: np.ndarray) -> np.ndarray:
        """Return weights that change each variable's slope by `_PROXIMAL_SHARE` over its range."""
        program, slopes = self.program, np.abs(self.model.cost)
        for cut in self.cuts:
            slopes[cut.rss_variables] = cut.weights
        slopes = np.append(slopes[self.free], np.zeros(len(center) - len(self.free)))
        widths = np.clip(program.bounds[1] - program.bounds[0], 1.0, 10 * np.abs(center) + 100)
        return _PROXIMAL_SHARE * np.maximum(slopes, 1 / widths) / widths

    def _load_point(self, values: np.ndarray) -> None:
        self.point = self.origin.copy()
        self.point[self.free] = np.clip(values[: len(self.free)], *self.bounds[:, self.free])
        for cut, layout in zip(self.cuts, self._layouts, strict=True):
            self.point[cut.coefficients] += layout.basis @ values[layout.coordinates]

    def _move_cut(self, cut: PerspectiveCut, layout: _CutLayout, multipliers: np.ndarray) -> None:
        """Balance the cut against the rows' `multipliers`; a joint cut's become its weights."""
        program, count = self.program, len(self.chords)
        prices = program.cost + multipliers[:-count] @ program.matrix[:-count]
        own, previous = np.maximum(multipliers[layout.rows], 0.0), cut.weights
        row_counts = [regression.problem.design.n for regression in cut.regressions]
        min_weights = _MIN_WEIGHT * np.divide(row_counts, self.point[cut.rss_variables])
        cut.weights = np.maximum(own, np.maximum(_MIN_WEIGHT_RATIO * previous, min_weights))
        if cut.is_linked:
            # With a vanishing multiplier, the tangent moves to the iterate instead.
            divisors = np.where(own >= _MIN_WEIGHT_RATIO * previous, own, previous)
            imbalance = prices[layout.whitened] / 2 + cut.expand(own) * cut.tangent
            cut.tangent = cut.tangent - imbalance / cut.expand(divisors)
        if len(cut.binaries):
            prices = prices[self.positions[cut.binaries]]
            typical_price = max(np.abs(prices).mean(), 0.1 * cut.prices.mean())
            cut.prices = np.maximum(prices, _MIN_PRICE_SHARE * typical_price)
        if cut.is_joint:
            multipliers[layout.rows] = cut.weights

    def compute_penalties(self) -> np.ndarray:
        """Return by variable how much `bound` rises at its lower bound (row 0) and at its upper."""
        widths = np.where(self.reduced_costs != 0, self.bounds[1] - self.bounds[0], 0.0)
        penalties = np.maximum([-self.reduced_costs * widths, self.reduced_costs * widths], 0.0)
        for cut, layout in zip(self.cuts, self._layouts, strict=True):
            share = self.cut_multipliers[layout.rows[0]] / cut.weights[0]
            penalties[:, cut.binaries] += share * cut.compute_penalties()
        return penalties

    def compute_partial_lagrangian(self, cut: PerspectiveCut) -> PartialLagrangian:
        """Return the Lagrangian of the last bound, minimised over all but the z and u of `cut`.

        The exact RSS replaces the cut, and unless it `is_linked`, the logarithm replaces the chord.
        """
        program, layout = self.program, self._layouts[self.cuts.index(cut)]
        multipliers, positions = self._multipliers.copy(), self.positions[cut.binaries]
        loss_weights, constant = np.column_stack([0 * cut.weights, cut.weights]), 0.0
        multipliers[layout.rows] = cut.weights
        for weights, row in zip(loss_weights, layout.rows, strict=True):
            log_weight = self.chord_multipliers[row]
            # With a known variance, the chord is the loss itself.
            uses_logarithm = not (cut.is_linked or self.model.regressions[row].problem.variance)
            if (chord := self.chords[row]) and log_weight > 0 and uses_logarithm:
                multipliers[row] = max(multipliers[row], log_weight * chord.rss_slope)
                weights[:] = log_weight, multipliers[row] - log_weight * chord.rss_slope
                constant -= log_weight * chord.rss_constant
        matrix, limits, box = program.matrix.copy(), program.limits.copy(), program.bounds.copy()
        matrix[layout.rows[:, None], positions] = matrix[layout.rows, layout.whitened] = 0.0
        limits[1, layout.rows] = self._cut_limits[layout.rows]
        box[:, positions] = box[:, layout.whitened] = 0.0
        rest = replace(program, matrix=matrix, limits=limits, bounds=box)
        minimum, slopes = rest.compute_bound(multipliers)
        gradient = slopes[layout.whitened] if cut.is_linked else 0 * cut.tangent
        return PartialLagrangian(constant + minimum, slopes[positions], gradient, loss_weights)

    def tighten_min_rss(self, bounds: np.ndarray) -> None:
        """Raise the RSS's lower bounds by the rows on coefficients, which narrows the chords.

        By their multipliers those rows sum to `g'u + c <= 0`, so `|u|^2 >= c^2 / |g|^2` if c > 0.
        """
        for cut, layout in zip(self.cuts, self._layouts, strict=True):
            if not cut.is_linked or len(cut.regressions) > 1:
                continue
            (factorization,), (index,) = cut.factorizations, cut.rss_variables
            multipliers = self._multipliers * self.program.matrix[:, layout.whitened].any(axis=1)
            multipliers[-len(self.chords) :] = 0.0
            box = self.program.bounds.copy()
            box[:, layout.whitened] = 0.0
            constant, slopes = replace(self.program, bounds=box).compute_bound(multipliers, 0.0)
            if constant > 0 and (norm := np.linalg.norm(slopes[layout.whitened])) > 0:
                distance = constant / norm - _DISTANCE_MARGIN * (1 + constant / norm)
                min_rss = factorization.rss - factorization.rss_error + max(distance, 0.0) ** 2
                bounds[0, index] = np.clip(min_rss, *bounds[:, index])

    def compute_rss(self) -> list[float]:
        """Return each regression's RSS at the coefficients of `point`."""
        pairs = zip(self.model.regressions, self.factorizations, strict=True)
        steps = [(f, f.unwhitening @ (self.point[r.coefficients] - f.coef)) for r, f in pairs]
        return [factorization.rss + float(step @ step) for factorization, step in steps]


def _multiply_rows(rows: np.ndarray, basis: np.ndarray, null_count: int) -> np.ndarray:
    """Return `rows @ basis`, in which rounding error gives no row a slope along a null vector."""
    product = rows @ basis
    if null_count:
        slopes, magnitudes = product[:, -null_count:], np.abs(rows) @ np.abs(basis[:, -null_count:])
        slopes[np.abs(slopes) < _NULL_TOLERANCE * magnitudes] = 0.0
    return product


def _find_binding_rows(
    matrix: np.ndarray, limits: np.ndarray, bounds: np.ndarray, bounded_count: int
) -> np.ndarray:
    """Return a mask of the rows that the first `bounded_count` variables' bounds do not imply.

    Propagation has already checked the rows without a free variable.
    """
    rows = matrix[:, :bounded_count]
    lower, upper = np.clip(bounds[:, :bounded_count], -1e100, 1e100)
    positive, negative = np.maximum(rows, 0.0), np.minimum(rows, 0.0)
    can_violate = positive @ lower + negative @ upper < limits[0]
    can_violate |= positive @ upper + negative @ lower > limits[1]
    return (can_violate & rows.any(axis=1)) | matrix[:, bounded_count:].any(axis=1)
