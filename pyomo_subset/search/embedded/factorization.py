"""Least squares on the columns that a node has not fixed out, in whitened coordinates."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from pyomo_subset.runtime.precision import EPSILON
from pyomo_subset.search.embedded.model import EmbeddedRegression


@dataclass(frozen=True, eq=False)
class Factorization:
    """Any coefficients are `coef + whitening @ u + null_basis @ v`, with RSS `rss + |u|**2`.

    Attributes:
        unwhitening: The map from coefficients to u; it inverts `whitening`.
        spanned_columns: The column whose coefficient each entry of v is.
        is_dependent: A mask of the coefficients that are in a circuit.
        deviations: The norm of each row of `whitening`.
        rss_error: A bound on the rounding error of `rss`.
    """

    coef: np.ndarray
    rss: float
    rank: int
    whitening: np.ndarray
    unwhitening: np.ndarray
    null_basis: np.ndarray
    spanned_columns: np.ndarray
    is_dependent: np.ndarray
    deviations: np.ndarray
    rss_error: float


def factorize_columns(regression: EmbeddedRegression, columns: np.ndarray) -> Factorization:
    """Return the Factorization of `regression` on the encoded columns at the indices `columns`."""
    design, count = regression.problem.design, len(regression.coefficients)
    basis, spanned, is_dependent = columns, columns[:0], np.zeros(count, dtype=bool)
    if design.circuits:
        span = design.compute_column_span(columns)
        basis, spanned = columns[span.basis], np.delete(columns, span.basis)
        is_dependent[columns[[column for circuit in span.circuits for column in circuit]]] = True
    rank = len(basis)
    whitening, null_basis = np.zeros((count, rank + 1)), np.zeros((count, len(spanned)))
    whitening[-1, -1] = design.intercept
    unwhitening = whitening.T.copy()
    null_basis[spanned, np.arange(len(spanned))] = 1.0
    coef, residual = np.zeros(count), design.r
    if rank:
        packed, scalars = lapack.dgeqrf(design.R[:, basis], lwork=32 * rank)[:2]
        targets = np.column_stack([design.r, design.R[:, spanned]])
        rotated = lapack.dormqr("L", "T", packed, scalars, targets, 32 * targets.shape[1])[0]
        triangle, residual = np.triu(packed[:rank]), rotated[rank:, 0]
        solutions = lapack.dtrtrs(triangle, rotated[:rank])[0]
        whitening[basis, :-1] = lapack.dtrtri(triangle)[0]
        unwhitening[:-1, basis], unwhitening[:-1, spanned] = triangle, rotated[:rank, 1:]
        coef[basis] = regression.scale * solutions[:, 0]
        null_basis[basis] = -solutions[:, 1:] * is_dependent[basis, None]
    rss = regression.scale**2 * (design.r0 + float(residual @ residual))
    perturbation = 4 * EPSILON * (regression.scale + float(np.abs(coef).sum()))
    deviations = np.sqrt(np.einsum("ij,ij->i", whitening, whitening))
    rss_error = 2 * perturbation * rss**0.5
    return Factorization(
        coef,
        rss,
        rank,
        whitening,
        unwhitening,
        null_basis,
        spanned,
        is_dependent,
        deviations,
        rss_error,
    )
