"""Kato's proximal DC iteration for cardinality-constrained least trimmed squares.

With `T(b)` the sum of the `keep_count` smallest squared residuals and `|b|_K` the sum of the K
largest absolute slopes, it minimises `f(b) = T(b) + rho (|b|_1 - |b|_K)`. For L above the largest
eigenvalue of `A'A`, `f` is `L |b|^2 + rho |b|_1` minus a convex function. A step linearises that
function and minimises the result by soft thresholding, so `f` is non-increasing.

A row with an extreme value would dominate L, the centers and the initial point, and reduce the
other rows to rounding error. Such rows count in `f`, but only the refit that tests convergence
uses their values.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from pyomo_subset.data.dataset import Dataset
from pyomo_subset.problem.design import Design, LeastSquares, compress_design
from pyomo_subset.runtime.cancellation import (
    SetupCancelledError,
    raise_if_cancelled,
    run_cancellable,
)
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import Status

T = TypeVar("T")
_SAFETY_FACTOR = 1 + 1e-6
# In units of a column's robust scale.
_EXTREME_DISTANCE = 1e4
_SAMPLE_ROWS = 400
_MAX_MAGNITUDE = 1e300
# A refit that lowers the objective by more than this fraction disproves convergence.
_MIN_REFIT_GAIN = 1e-6
_MAX_SVD_SIZE = 200
# Below this cell count, a factorisation is too short to need a cancellable thread.
_MIN_CANCELLABLE_CELLS = 100_000


@dataclass(frozen=True)
class DCParameters:
    """The validated iteration options of `dc_lts`."""

    rho: float | None
    standardize: bool
    extrapolate: bool
    relative: bool
    tolerance: float
    max_iter: int
    deadline: Deadline


class DCResult(NamedTuple):
    """The last iterate, its kept rows, the objective history and the termination status."""

    coefficients: LeastSquares
    rows: np.ndarray
    history: np.ndarray
    converged: bool
    rho: float
    status: Status


class _DCIterate(NamedTuple):
    b: np.ndarray
    residuals: np.ndarray


def _find_extreme_rows(dataset: Dataset, keep_count: int) -> np.ndarray:
    """Return whether each row has an extreme value or weight; at most half of the rows do.

    The scale of the response is its `keep_count`-th smallest absolute deviation from the median.
    That of a column is its median non-zero absolute deviation.
    """
    X, y = dataset.X, dataset.y
    distances = np.abs(y - np.median(y) * dataset.intercept)
    distances /= max(np.partition(distances, keep_count - 1)[keep_count - 1], 1 / _MAX_MAGNITUDE)
    sample = X[:: max(len(X) // _SAMPLE_ROWS, 1)]
    center = np.sort(sample, axis=0)[len(sample) // 2] * dataset.intercept
    deviations = np.sort(np.abs(sample - center), axis=0)
    median_indices = len(sample) - 1 - np.count_nonzero(deviations, axis=0) // 2
    scale = deviations[median_indices, np.arange(len(center))]
    scale[scale == 0] = np.inf
    max_deviations = np.maximum(X.max(axis=0) - center, center - X.min(axis=0))
    for j in (max_deviations > _EXTREME_DISTANCE * scale).nonzero()[0]:
        np.maximum(distances, np.abs(X[:, j] - center[j]) / scale[j], out=distances)
    if dataset.weights is not None:
        distances = np.maximum(distances, np.sqrt(dataset.weights / np.median(dataset.weights)))
    return distances > max(_EXTREME_DISTANCE, float(np.median(distances)))


def _compute_spectral_norm(matrix: np.ndarray) -> float:
    """Return the largest singular value; of a large `matrix`, by Lanczos iteration."""
    if min(matrix.shape) <= _MAX_SVD_SIZE:
        return float(np.linalg.norm(matrix, 2))

    from scipy.sparse.linalg import svds

    start = np.random.default_rng(0).standard_normal(min(matrix.shape))
    return float(svds(matrix, 1, tol=1e-4, v0=start, return_singular_vectors=False)[0])


class _DCObjective:
    """`f` and its proximal step, in the units of the iteration; `b[0]` is the intercept."""

    def __init__(
        self,
        dataset: Dataset,
        keep_count: int,
        penalized_columns: np.ndarray,
        max_nonzeros: int,
        parameters: DCParameters,
    ) -> None:
        X, y, weights = dataset.X, dataset.y, dataset.weights
        self.is_extreme = _find_extreme_rows(dataset, keep_count)
        rows = ~self.is_extreme if self.is_extreme.any() else slice(None)
        row_weights = None if weights is None else weights[rows]
        self.design = design = compress_design(X[rows], y[rows], row_weights, dataset.intercept)
        self.keep_count, self.penalized_indices, self.max_nonzeros = (
            keep_count,
            1 + penalized_columns,
            max_nonzeros,
        )
        p, root_total_weight = X.shape[1], math.sqrt(design.total_weight)
        self.center, self.y_center, self.scale = np.zeros(p), 0.0, np.ones(p)
        if parameters.standardize:
            self.center, self.y_center = design.x_mean, design.y_mean
            self.scale = design.x_scale / root_total_weight
        self.A = np.empty((len(y), 1 + p), order="F")
        self.A[:, 0] = dataset.intercept
        np.subtract(X, self.center, out=self.A[:, 1:])
        self.A[:, 1:] /= self.scale
        if parameters.standardize:
            self.A[:, 1:][:, ~design.R.any(axis=0)] = 0.0
        self.y = y - self.y_center
        if weights is not None:
            self.A *= np.sqrt(weights)[:, None]
            self.y *= np.sqrt(weights)
        self.A[self.is_extreme] = self.A[self.is_extreme].clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        # The compressed rows have the same cross products as the rows of A that are not extreme.
        mean_row = root_total_weight * np.append(
            dataset.intercept, (design.x_mean - self.center) / self.scale
        )
        compressed = np.vstack(
            [mean_row, np.pad(design.R * design.x_scale / self.scale, [(0, 0), (1, 0)])]
        )
        raise_if_cancelled()
        self.lipschitz_constant = _SAFETY_FACTOR * _compute_spectral_norm(compressed) ** 2 or 1.0
        # An excess slope is stationary only if |2 x'r| = rho, and |r|^2 <= TSS at a fixed point.
        default_rho = (
            2 * _SAFETY_FACTOR * np.linalg.norm(compressed, axis=0).max() * math.sqrt(design.tss)
        )
        self.rho = float(default_rho or 1.0) if parameters.rho is None else parameters.rho
        self.has_default_rho = parameters.rho is None
        self.rounding_error = design.exact_rss * design.y_scale**2

    def create_iterate(self, b: np.ndarray) -> _DCIterate:
        return _DCIterate(b, self.y - self.A @ b)

    def scale_coefficients(self, coef: np.ndarray, intercept: float) -> np.ndarray:
        return np.append(intercept + self.center @ coef - self.y_center, coef * self.scale)

    def unscale_coefficients(self, iterate: _DCIterate) -> LeastSquares:
        coef = iterate.b[1:] / self.scale
        intercept = float(iterate.b[0] + self.y_center - self.center @ coef)
        return LeastSquares(coef, intercept, self.compute_trimmed_rss(iterate))

    def find_trimmed_rows(self, iterate: _DCIterate) -> np.ndarray:
        return np.abs(iterate.residuals).argpartition(self.keep_count - 1)[self.keep_count :]

    def find_kept_rows(self, iterate: _DCIterate) -> np.ndarray:
        rows = np.ones(len(self.y), dtype=bool)
        rows[self.find_trimmed_rows(iterate)] = False
        return rows

    def compute_trimmed_rss(self, iterate: _DCIterate) -> float:
        return float(
            np.partition(iterate.residuals**2, self.keep_count - 1)[: self.keep_count].sum()
        )

    def sort_by_magnitude(self, b: np.ndarray) -> np.ndarray:
        """Return the indices of the penalised slopes, by decreasing magnitude."""
        return self.penalized_indices[np.argsort(-np.abs(b[self.penalized_indices]), kind="stable")]

    def compute_excess_norm(self, b: np.ndarray) -> float:
        """Return `|b|_1 - |b|_K`, which is 0 if and only if at most K slopes are non-zero."""
        return float(np.abs(b[self.sort_by_magnitude(b)[self.max_nonzeros :]]).sum())

    def compute_value(self, iterate: _DCIterate) -> float:
        return self.compute_trimmed_rss(iterate) + self.rho * self.compute_excess_norm(iterate.b)

    def compute_proximal_step(
        self, iterate: _DCIterate, linearization_point: np.ndarray
    ) -> _DCIterate:
        """Return the step from `iterate`, with `|b|_K` linearised at `linearization_point`."""
        residuals = np.where(self.is_extreme, 0.0, iterate.residuals)
        residuals[self.find_trimmed_rows(iterate)] = 0.0
        b = iterate.b + residuals @ self.A / self.lipschitz_constant
        threshold = self.rho / (2 * self.lipschitz_constant)
        signs = np.zeros(len(b))
        largest_indices = self.sort_by_magnitude(linearization_point)[: self.max_nonzeros]
        signs[largest_indices] = np.sign(linearization_point[largest_indices])
        u, s = b[self.penalized_indices], signs[self.penalized_indices]
        shifted = u + threshold * s
        thresholded = np.sign(shifted) * np.maximum(np.abs(shifted) - threshold, 0.0)
        # Adding and removing a large threshold would round a slope that keeps its sign.
        b[self.penalized_indices] = np.where(u * s > 0, u, thresholded)
        return self.create_iterate(b)

    def enforce_size_limit(self, iterate: _DCIterate) -> _DCIterate:
        """Return `iterate` with at most K penalised slopes, unless a given `rho` allows more."""
        if not (self.has_default_rho and self.compute_excess_norm(iterate.b) > 0):
            return iterate
        b = iterate.b.copy()
        b[self.sort_by_magnitude(b)[self.max_nonzeros :]] = 0.0
        return self.create_iterate(b)

    def refit_coefficients(self, iterate: _DCIterate) -> _DCIterate:
        """Return the least-squares fit of the kept rows, over the slopes with zero penalty."""
        rows = self.find_kept_rows(iterate).nonzero()[0]
        is_free = np.ones(len(iterate.b), dtype=bool)
        is_free[self.penalized_indices] = iterate.b[self.penalized_indices] != 0
        is_free[self.sort_by_magnitude(iterate.b)[self.max_nonzeros :]] = False
        iterate = self.enforce_size_limit(iterate)
        design = compress_design(
            self.A[np.ix_(rows, is_free)], iterate.residuals[rows], intercept=False
        )
        b = iterate.b.copy()
        b[is_free] += design.refit_coefficients(np.arange(np.count_nonzero(is_free))).coef
        return self.create_iterate(b)


def _fit_minimum_norm(design: Design) -> tuple[np.ndarray, float]:
    """Return the minimum-norm least-squares fit, which is symmetric in dependent columns."""
    if 0 < design.rank == design.R.shape[1]:
        from scipy.linalg import solve_triangular

        coef = np.empty(design.rank)
        coef[design.basis] = solve_triangular(design.R[:, design.basis], design.r)
    else:
        coef = np.linalg.lstsq(design.R, design.r, rcond=None)[0]
    coef *= design.y_scale / design.x_scale
    coef[~design.R.any(axis=0)] = 0.0
    return coef, design.y_mean - float(design.x_mean @ coef)


def _initialize_iteration(
    dataset: Dataset,
    keep_count: int,
    penalized_columns: np.ndarray,
    max_nonzeros: int,
    start: tuple[np.ndarray, float] | None,
    parameters: DCParameters,
) -> tuple[_DCObjective, _DCIterate]:
    """Return the objective and the first iterate. This factorises the data."""
    objective = _DCObjective(dataset, keep_count, penalized_columns, max_nonzeros, parameters)
    raise_if_cancelled()
    initial_coefficients = start or _fit_minimum_norm(objective.design)
    return objective, objective.create_iterate(objective.scale_coefficients(*initial_coefficients))


def _run_factorization(task: Callable[[], T], dataset: Dataset, deadline: Deadline) -> T:
    """Return `task()`; on a large `dataset`, raise SetupCancelledError at the limit or Ctrl-C."""
    if dataset.X.size < _MIN_CANCELLABLE_CELLS:
        return task()
    return run_cancellable(np.errstate(over="ignore", invalid="ignore")(task), deadline)


def _create_constant_result(
    dataset: Dataset, keep_count: int, parameters: DCParameters
) -> DCResult:
    """Return the median response as the fit of a run that was stopped during its set-up."""
    intercept = float(np.median(dataset.y)) * dataset.intercept
    squares = (dataset.y - intercept) ** 2 * (1.0 if dataset.weights is None else dataset.weights)
    rows = np.zeros(len(squares), dtype=bool)
    rows[squares.argpartition(keep_count - 1)[:keep_count]] = True
    fit = LeastSquares(np.zeros(dataset.X.shape[1]), intercept, float(squares[rows].sum()))
    rho = math.nan if parameters.rho is None else parameters.rho
    status = parameters.deadline.stop_reason or "interrupted"
    return DCResult(fit, rows, np.array([fit.rss]), False, rho, status)


@np.errstate(over="ignore", invalid="ignore")
def run_dc_iteration(
    dataset: Dataset,
    keep_count: int,
    penalized_columns: np.ndarray,
    max_nonzeros: int,
    start: tuple[np.ndarray, float] | None,
    parameters: DCParameters,
) -> DCResult:
    """Run the DC iteration until convergence, `max_iter` or the deadline.

    Args:
        dataset: The data.
        keep_count: The number of kept rows.
        penalized_columns: The indices of the columns that the size limit applies to.
        max_nonzeros: The maximum number of non-zero slopes among those columns.
        start: The initial slopes and intercept; None for least squares.
        parameters: The iteration options.
    """
    deadline = parameters.deadline
    try:
        initialize = partial(
            _initialize_iteration,
            dataset,
            keep_count,
            penalized_columns,
            max_nonzeros,
            start,
            parameters,
        )
        objective, current_iterate = _run_factorization(initialize, dataset, deadline)
    except (KeyboardInterrupt, SetupCancelledError):
        return _create_constant_result(dataset, keep_count, parameters)
    previous_iterate, history, momentum_steps, converged = (
        current_iterate,
        [objective.compute_value(current_iterate)],
        0,
        False,
    )
    status: Status = "feasible"
    try:
        while not converged and len(history) <= parameters.max_iter:
            if deadline.is_expired():
                status = "time_limit"
                break
            # Nesterov's momentum; residuals are linear in b, so they need no matrix product.
            momentum = momentum_steps / (momentum_steps + 3)
            extrapolated = _DCIterate(
                *(
                    a + momentum * (a - b)
                    for a, b in zip(current_iterate, previous_iterate, strict=True)
                )
            )
            next_iterate = objective.compute_proximal_step(extrapolated, current_iterate.b)
            value = objective.compute_value(next_iterate)
            min_decrease = (
                parameters.tolerance * history[-1] + objective.rounding_error
                if parameters.relative
                else parameters.tolerance
            )
            is_stalled = not history[-1] - value > min_decrease
            if is_stalled and momentum_steps > 0:
                # Only a step without momentum may terminate the iteration.
                momentum_steps = 0
                continue
            if not value <= history[-1]:
                # The step ignored an extreme row that is kept, or is rounding error.
                next_iterate, value = current_iterate, history[-1]
            if is_stalled and value > objective.rounding_error:
                # Steps are also small if the kept rows' curvature is far below L.
                refitted_iterate = _run_factorization(
                    partial(objective.refit_coefficients, next_iterate), dataset, deadline
                )
                if (
                    objective.compute_value(refitted_iterate)
                    < (1 - _MIN_REFIT_GAIN) * value - min_decrease
                ):
                    current_iterate = next_iterate = refitted_iterate
                    value, is_stalled = objective.compute_value(refitted_iterate), False
            previous_iterate, current_iterate = current_iterate, next_iterate
            history.append(value)
            converged, momentum_steps = is_stalled, (momentum_steps + 1) * parameters.extrapolate
    except (KeyboardInterrupt, SetupCancelledError):
        status = deadline.stop_reason or "interrupted"
    # A run that stopped before the penalty took effect must still meet the size limit.
    current_iterate = objective.enforce_size_limit(current_iterate)
    rows = objective.find_kept_rows(current_iterate)
    return DCResult(
        objective.unscale_coefficients(current_iterate),
        rows,
        np.array(history),
        converged,
        objective.rho,
        status,
    )
