"""Build the Design of a large final fit from the cross products that the search already has."""

import numpy as np
from scipy.linalg import lapack

from pyomo_subset.lts.heuristic.concentration import (
    FIX_COLUMNS,
    REUSE_GRAM,
    run_concentration_steps,
)
from pyomo_subset.lts.heuristic.multistart import MultistartSearch, TrimmedCandidates
from pyomo_subset.problem.design import Design, create_design
from pyomo_subset.runtime.blas import limit_blas_threads

# With fewer columns, a QR factorisation of the rows is about as fast.
_MIN_COLUMN_COUNT = 20
# A Gram matrix squares the condition number, so it must be well conditioned and the fit inexact.
_MAX_CONDITION_NUMBER, _MIN_RSS_FRACTION = 1e4, 1e-10
# A larger sum of squares may include a value that the scaling clipped.
_MAX_SQUARES = 1e100


def compress_from_gram(search: MultistartSearch, candidate: TrimmedCandidates) -> Design | None:
    """Return the Design of the first candidate, or None if that needs a QR factorisation.

    The columns' factor is the Cholesky factor R of their Gram matrix. With the fit's coefficients
    b and residuals e, the response's column is `R b + inv(R') Z'e`. That is a step of iterative
    refinement, so the coefficients and the RSS are as accurate as by QR.
    """
    problem, scaled_data = search.problem, search.scaled_data
    rows, mask, offset = candidate.rows[0], candidate.masks[0], int(problem.dataset.intercept)
    columns, selected = mask.nonzero()[0], search.find_selected_terms(candidate)
    if search.refinement_arguments is None or len(columns) < _MIN_COLUMN_COUNT:
        return None
    gram, fit, *_ = search.refinement_arguments
    has_same_columns = np.array_equal(columns[offset:] - offset, problem.get_columns(selected))
    if len(columns) > len(fit.pivots) or not has_same_columns:
        return None
    start, stop_flag = candidate.select_best(1), search.thread_pool.deadline.stop_flag
    run_concentration_steps(
        *search.refinement_arguments, *start, 1, 1, REUSE_GRAM | FIX_COLUMNS, stop_flag
    )
    products, residuals = (
        gram.products[gram.column_slots[columns]][:, columns],
        np.where(rows, fit.residuals, 0.0),
    )
    norms = np.sqrt(products.diagonal())
    if not (norms.min() > 0 and gram.squares[[*columns, -1]].max() < _MAX_SQUARES):
        return None
    products /= np.outer(norms, norms)
    with limit_blas_threads():
        R, is_indefinite = lapack.dpotrf(products)
        if (
            is_indefinite
            or lapack.dpocon(R, np.abs(products).sum(axis=0).max())[0] < 1 / _MAX_CONDITION_NUMBER
            or not residuals @ residuals > _MIN_RSS_FRACTION * gram.squares[-1]
        ):
            return None
        factor = np.pad(R * norms, (0, 1))
        correction = lapack.dtrtrs(R, (residuals @ scaled_data.Z)[columns] / norms, trans=1)[0]
        factor[:-1, -1] = correction - factor[:-1, :-1] @ fit.coef[columns]
        factor[-1, -1] = np.sqrt(residuals @ residuals - correction @ correction)
        indices, weights = [*columns[offset:], -1], problem.dataset.weights
        scale, mean = scaled_data.scale[indices], scaled_data.center[indices]
        if offset:
            mean += scale * factor[0, 1:] / factor[0, 0]
        factor = factor[offset:, offset:] * (scale * np.sqrt(scaled_data.weight_unit))
        row_count = int(rows.sum())
        total_weight = float(row_count if weights is None else weights[rows].sum())
        return create_design(factor, mean, row_count, total_weight, bool(offset), 0.0)
