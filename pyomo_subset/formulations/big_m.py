"""Proven bounds on scaled coefficients, given a limit on the residual."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from pyomo_subset.errors import format_names
from pyomo_subset.formulations.scaled_problem import ScaledProblem
from pyomo_subset.problem.dependencies import find_connected_components

# The maximum number of matrix entries computed over the bases of one dependent component.
_MAX_BASIS_WORK = 1e8
_BATCH_SIZE = 2000
_RELATIVE_MARGIN = 1e-6
# Far above solver tolerances: with a big-M near 1e-6, HiGHS's presolve cuts off solutions.
_ABSOLUTE_MARGIN = 1e-3


class CoefficientBounds(NamedTuple):
    """A lower and an upper bound per column, with `lower <= 0 <= upper`."""

    lower: np.ndarray
    upper: np.ndarray


def compute_coefficient_bounds(
    scaled: ScaledProblem, max_norm: float, least_squares: bool = True
) -> CoefficientBounds:
    """Return bounds on `a` where `|r - R a|**2 <= max_norm` and its support is independent.

    A least-squares solution with independent support always exists. The bounds of a dependent
    component are the widest over its bases, and infinite if it has too many bases.
    """
    lower, upper = compute_functional_bounds(scaled, scaled.inverse, max_norm, least_squares)
    for component in find_connected_components(scaled.circuits):
        lower[component], upper[component] = _compute_component_bounds(
            scaled, component, max_norm, least_squares
        )
    return CoefficientBounds(lower, upper)


def compute_functional_bounds(
    scaled: ScaledProblem, H: np.ndarray, max_norm: float, least_squares: bool
) -> CoefficientBounds:
    """Return bounds on `H @ f` over the fitted vectors f with `|r - f|**2 <= max_norm`.

    These form a ball. A least-squares fit also lies on the sphere `f'f = r'f`, which leaves a
    cap. With `A = h'r`, `B = sqrt(|h|^2 |r|^2 - A^2)` and `t` the smaller of `atan2(B, A)` and
    the cap's angle, the largest `h'f` is `(A (1 + cos t) + B sin t) / 2`.
    """
    centers, row_norms = H @ scaled.r, np.linalg.norm(H, axis=-1)
    explained_ss = scaled.explained_ss

    def compute_upper_bounds(A: np.ndarray) -> np.ndarray:
        if least_squares and scaled.is_exact:
            B = np.sqrt(np.maximum(row_norms**2 * explained_ss - A**2, 0.0) + 1e-15 * A**2)
            cap_angle = (
                2 * math.asin(math.sqrt(max_norm / explained_ss))
                if max_norm < explained_ss
                else math.pi
            )
            angle = np.minimum(np.arctan2(B, A), cap_angle)
            maximum = (A * (1 + np.cos(angle)) + B * np.sin(angle)) / 2
        else:
            maximum = A + row_norms * math.sqrt(max_norm)
        return np.maximum(maximum, 0.0) * (1 + _RELATIVE_MARGIN) + _ABSOLUTE_MARGIN * row_norms

    return CoefficientBounds(-compute_upper_bounds(-centers), compute_upper_bounds(centers))


def _compute_component_bounds(
    scaled: ScaledProblem, component: list[int], max_norm: float, least_squares: bool
) -> CoefficientBounds:
    """Return the widest bounds over all bases; each zeroes some slopes along the null space."""
    H = scaled.inverse[component]
    nonbasic_indices = [i for i, column in enumerate(component) if column not in scaled.basis]
    null_basis = (np.eye(len(component)) - H @ scaled.R[:, component])[:, nonbasic_indices]
    null_basis = np.linalg.qr(null_basis)[0]
    lower, upper = np.zeros(len(component)), np.zeros(len(component))
    if math.comb(len(component), len(nonbasic_indices)) * H.size > _MAX_BASIS_WORK:
        return CoefficientBounds(lower - np.inf, upper + np.inf)
    index_sets = itertools.combinations(range(len(component)), len(nonbasic_indices))
    while len(zero_indices := np.array(list(itertools.islice(index_sets, _BATCH_SIZE)))):
        zero_indices = zero_indices[
            np.linalg.svd(null_basis[zero_indices], compute_uv=False)[:, -1] > 1e-11
        ]
        if len(zero_indices):
            slope_maps = H - null_basis @ np.linalg.solve(null_basis[zero_indices], H[zero_indices])
            batch_bounds = compute_functional_bounds(scaled, slope_maps, max_norm, least_squares)
            lower = np.minimum(lower, batch_bounds.lower.min(axis=0))
            upper = np.maximum(upper, batch_bounds.upper.max(axis=0))
    return CoefficientBounds(lower, upper)


def scale_big_m(scaled: ScaledProblem, big_m: float) -> CoefficientBounds:
    """Return the user's limit `big_m` on every coefficient as bounds on `a`."""
    return CoefficientBounds(-big_m / scaled.coef_units, big_m / scaled.coef_units)


def format_unbounded_columns(scaled: ScaledProblem, bounds: CoefficientBounds) -> str:
    """Return the names of the columns that lack a finite bound, for a message."""
    columns = scaled.columns[~np.isfinite(bounds.upper - bounds.lower) & (scaled.columns >= 0)]
    return format_names(scaled.problem.schema.columns[column] for column in columns)
