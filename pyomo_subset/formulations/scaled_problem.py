"""A regression in the scaled units of the solver's model."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from pyomo_subset.formulations.components import ScaledPoint
from pyomo_subset.problem.dependencies import compute_span
from pyomo_subset.problem.design import Design
from pyomo_subset.problem.neighborhood import get_least_squares_design
from pyomo_subset.problem.objective import SelectionObjective
from pyomo_subset.problem.problem import Problem
from pyomo_subset.results.solution import RegressionSolution
from pyomo_subset.runtime.precision import EPSILON

# The term index of the column that shifts the intercept from its least-squares value.
INTERCEPT = -1
_ZERO_TOLERANCE = 1e-13
_MAX_COLUMN_SCALE = 100.0
# The largest factor between a known variance and the unit of the RSS, where the data allow it.
_MAX_VARIANCE_RATIO = 100.0


@dataclass(frozen=True, eq=False)
class ScaledProblem:
    """`RSS = variance * (r0 + |r - R a|**2)`, where every column of R has norm 1 or 0.

    A good fit has `RSS / variance` near n. A solver's absolute tolerances are then criterion
    points, and one unit of `a` is about one standard error.

    Attributes:
        columns: For each column of R, its index among the encoded columns, or INTERCEPT.
        terms: For each column of R, the index of its term, or INTERCEPT.
        coef_units: For each column of R, the coefficient in the user's units at `a = 1`.
        basis: Independent columns of R that span the rest; `R[:, basis]` is upper triangular
            unless there are `ridge_rows`.
        circuits: For each other column of R, a minimal dependent set that contains it.
        ridge_rows: If the ridge term is separated, its row of R for each encoded column. These
            rows follow the data's, and have one entry each. r is still in the span of R.
        is_exact: Whether the loss equals this quadratic; otherwise it is at least that.
    """

    is_exact: ClassVar[bool] = True
    problem: Problem
    variance: float
    R: np.ndarray
    r: np.ndarray
    r0: float
    columns: np.ndarray
    terms: np.ndarray
    coef_units: np.ndarray
    basis: np.ndarray
    circuits: tuple[tuple[int, ...], ...]
    ridge_rows: range = range(0)

    def __deepcopy__(self, memo: dict[int, object]) -> "ScaledProblem":
        return self

    @property
    def base_intercept(self) -> float:
        """The intercept at `a = 0`."""
        return self.problem.design.y_mean

    @property
    def has_quadratic(self) -> bool:
        """Whether R describes the loss; a deviance that has no minorant leaves it without rows."""
        return self.is_exact or bool(len(self.r) or not len(self.basis))

    @property
    def explained_ss(self) -> float:
        """`|r|**2`: no least-squares fit has a larger residual."""
        return float(self.r @ self.r)

    @property
    def max_residual_norm(self) -> float:
        """A limit on `|r - R a|**2` under least squares.

        The empty fit attains `explained_ss`, and solver rounding can cut off a point on a bound.
        """
        return self.explained_ss * (1 + 1e-6) + 1e-2

    @cached_property
    def objective(self) -> SelectionObjective:
        """The problem's objective for an RSS in these units; see its `rescale`."""
        return self.problem.objective.rescale(self.variance)

    @cached_property
    def inverse(self) -> np.ndarray:
        """The map from a fitted vector to slopes that use only the basis."""
        inverse = np.zeros(self.R.shape[::-1])
        if len(self.basis) and self.ridge_rows:
            Q, triangular_factor = np.linalg.qr(self.R[:, self.basis])
            inverse[self.basis] = np.linalg.solve(triangular_factor, Q.T)
        elif len(self.basis):
            inverse[self.basis] = np.linalg.inv(self.R[:, self.basis])
        return inverse

    @cached_property
    def inflation(self) -> np.ndarray:
        """For each basis column, one over its distance from the span of the others."""
        return np.linalg.norm(self.inverse, axis=1)

    def compute_slopes(self, coef: np.ndarray, intercept: float) -> np.ndarray:
        """Return `a` at `coef` and `intercept`, which are in the user's units."""
        shift = intercept - self.base_intercept + float(self.problem.design.x_mean @ coef)
        return np.append(coef, shift)[self.columns] / self.coef_units

    def create_point(self, solution: RegressionSolution) -> ScaledPoint:
        """Return `solution` in these units."""
        slopes = self.compute_slopes(*solution.fit[:2])
        return ScaledPoint(solution.assignment, solution.size, slopes, self.r - self.R @ slopes)


def scale_problem(
    problem: Problem,
    rss: float,
    *,
    fixed_out: np.ndarray | None = None,
    projected_out: np.ndarray | None = None,
    shift: bool = False,
    separates_ridge: bool = False,
) -> ScaledProblem:
    """Scale a problem so that the given RSS becomes n.

    Args:
        problem: The regression.
        rss: A good fit's RSS in the user's units.
        fixed_out: A mask of the terms to exclude.
        projected_out: A mask of terms that are fixed in. They are eliminated, which assumes
            least-squares coefficients for them.
        shift: Whether to add a column that shifts the intercept from its least-squares value.
        separates_ridge: Whether a ridge term gets `ridge_rows`. It gets them in any case where
            that makes R sparser, and never with `projected_out`.
    """
    design, term_of_column = get_least_squares_design(problem), problem.schema.term_of_column
    empty_mask = np.zeros(len(problem.costs), dtype=bool)
    fixed_out = empty_mask if fixed_out is None else fixed_out
    projected_out = empty_mask if projected_out is None else projected_out
    columns = problem.get_columns(~fixed_out & ~projected_out)
    variance = _choose_rss_unit(problem, rss)
    response_scale = design.y_scale / np.sqrt(variance)
    R, r, tolerances = design.R[:, columns], design.r, design.rank_tolerances[columns]
    column_norms, r0, basis, circuits = (
        np.ones(len(columns)),
        design.r0,
        design.basis,
        design.circuits,
    )
    if len(columns) < len(term_of_column):
        R, r, tolerances = _project_out_columns(
            problem, problem.get_columns(projected_out), R, r, tolerances
        )
        span = compute_span(R, tolerances)
        column_norms = np.linalg.norm(span.R, axis=0)
        column_norms[column_norms == 0] = 1.0
        r0 += float(np.sum((r - span.Q @ (span.Q.T @ r)) ** 2))
        R, r, basis, circuits = span.R / column_norms, span.Q.T @ r, span.basis, span.circuits
    ridge_rows = range(0)
    is_sparser = 2 * len(design.data_factor) < len(columns)
    if design.ridge and (separates_ridge or is_sparser) and not projected_out.any():
        R, r = _separate_ridge_rows(design, columns, R, r, basis)
        ridge_rows = range(len(r) - len(columns), len(r))
    R = np.where(np.abs(R) < _ZERO_TOLERANCE, 0.0, R)
    terms = term_of_column[columns]
    coef_units = np.sqrt(variance) / (design.x_scale[columns] * column_norms)
    if shift and design.intercept:
        padded = np.pad(R, (0, 1))
        padded[-1, -1] = 1.0
        R, r, basis = padded, np.append(r, 0.0), np.append(basis, len(columns))
        columns, terms = np.append(columns, INTERCEPT), np.append(terms, INTERCEPT)
        coef_units = np.append(coef_units, np.sqrt(variance / design.total_weight))
    return ScaledProblem(
        problem,
        variance,
        R,
        r * response_scale,
        r0 * response_scale**2,
        columns,
        terms,
        coef_units,
        basis,
        circuits,
        ridge_rows,
    )


def _choose_rss_unit(problem: Problem, rss: float) -> float:
    """Return `rss / n`, moved towards a known variance: that is the RSS of one criterion point."""
    design, unit = problem.design, rss / problem.design.n
    if problem.variance is None:
        return unit
    min_unit = min(problem.variance / _MAX_VARIANCE_RATIO, (design.tss or 1.0) / design.n)
    return max(min(unit, problem.variance), unit / _MAX_VARIANCE_RATIO, min_unit)


def _separate_ridge_rows(
    design: Design, columns: np.ndarray, R: np.ndarray, r: np.ndarray, basis: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return A, the data's rows above the ridge rows, and b with `|b - A a| = |r - R a|`.

    A has the Gram matrix of R, so b is A times the full model's slopes. On wide data, A is far
    sparser than R.
    """
    from scipy.linalg import solve_triangular

    data_rows, slopes = design.data_factor[:, columns], np.zeros(len(columns))
    if len(data_rows) > len(columns):
        data_rows = np.asarray(np.linalg.qr(data_rows, mode="r"))
    weights = np.sqrt(design.ridge / (1 + design.ridge)) * data_rows.any(axis=0)
    if len(basis):
        slopes[basis] = solve_triangular(R[:, basis], r)
    A = np.vstack([data_rows, np.diag(weights)])
    return A, A @ slopes


def rescale_for_branching(scaled: ScaledProblem) -> ScaledProblem:
    """Rescale the columns so that `a[j]**2` approximates the drop cost of column j.

    Solvers branch on the SOS1 set with the largest value, which then raises the bound most.
    The columns no longer have norm 1.
    """
    inverse = scaled.inverse if scaled.ridge_rows else np.linalg.pinv(scaled.R, rcond=1e-9)
    column_scales = np.linalg.norm(inverse, axis=1)
    column_scales = np.clip(column_scales, 1 / _MAX_COLUMN_SCALE**0.5, _MAX_COLUMN_SCALE)
    return replace(scaled, R=scaled.R * column_scales, coef_units=scaled.coef_units * column_scales)


def _project_out_columns(
    problem: Problem, columns: np.ndarray, R: np.ndarray, r: np.ndarray, tolerances: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return R, r and the rank tolerances, projected orthogonally to the span of `columns`."""
    columns = problem.design.find_independent_columns(columns)
    if len(columns) == 0:
        return R, r, tolerances
    Q, triangular_factor = np.linalg.qr(problem.design.R[:, columns], mode="complete")
    complement_basis = Q[:, len(columns) :].T
    return (
        complement_basis @ R,
        complement_basis @ r,
        tolerances + 8 * EPSILON / np.abs(np.diag(triangular_factor)).min(),
    )
