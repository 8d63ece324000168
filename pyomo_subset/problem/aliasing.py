"""Detect the coefficients and predictions that are not estimable from the fitted rows."""

from dataclasses import dataclass

import numpy as np

from pyomo_subset.problem.design import Design
from pyomo_subset.problem.wide.design import WideDesign
from pyomo_subset.runtime.precision import EPSILON

_RELATIVE_TOLERANCE = 1e-8


@dataclass(frozen=True, eq=False)
class NullSpace:
    """The null space of the selected columns: coefficient changes that preserve the fit.

    The prediction at x is estimable if `(x - column_means) @ vectors` is 0.

    Attributes:
        vectors: A row per selected column, in the user's units, and a column per direction.
        column_means: The selected columns' means; 0 without an intercept.
        absolute_errors: The rounding error of each selected column's values.
        relative_error: The rounding error of `vectors`.
    """

    vectors: np.ndarray
    column_means: np.ndarray
    absolute_errors: np.ndarray
    relative_error: float

    @property
    def aliased(self) -> np.ndarray:
        """A mask of the selected columns whose coefficients are not estimable."""
        return np.count_nonzero(self.vectors, axis=1) > 0

    def find_inestimable_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return a mask of the `rows`, over the selected columns, with no estimable prediction."""
        centered_rows = rows - self.column_means
        errors = self.relative_error * np.abs(centered_rows) + self.absolute_errors
        return (np.abs(centered_rows @ self.vectors) > errors @ np.abs(self.vectors)).any(axis=1)


def find_null_space(design: Design, columns: np.ndarray) -> NullSpace | None:
    """Return the null space of the columns at the indices `columns`; None if they have none."""
    if design.ridge:
        return None
    if isinstance(design, WideDesign):
        design, columns = design.select_columns(columns), np.arange(len(columns))
    if design.compute_rank(columns) == len(columns):
        return None
    circuits = design.compute_column_span(columns).circuits
    R, column_scales, column_means = (
        design.R[:, columns],
        design.x_scale[columns],
        design.x_mean[columns],
    )
    vectors = np.zeros((len(columns), len(circuits)))
    for vector, circuit in zip(vectors.T, map(list, circuits), strict=True):
        vector[circuit] = np.linalg.svd(R[:, circuit])[2][-1] if len(circuit) > 1 else 1.0
    relative_error = max(_RELATIVE_TOLERANCE, 100 * float(design.rank_tolerances[columns].max()))
    standard_deviations = np.where(R.any(axis=0), column_scales / np.sqrt(design.total_weight), 0.0)
    absolute_errors = relative_error * standard_deviations + 64 * EPSILON * np.abs(column_means)
    return NullSpace(
        vectors / column_scales[:, None], column_means, absolute_errors, relative_error
    )
