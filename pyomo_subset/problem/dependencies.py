"""Detect linear dependencies among columns, up to their rounding error."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pyomo_subset.problem.compression import (
    CANCELLABLE_COLUMNS,
    apply_reflectors,
    compute_centred_factor,
    extract_upper_triangle,
)
from pyomo_subset.runtime.cancellation import raise_if_cancelled

# Beyond this many rows and columns, one LAPACK factorisation would delay a cancellation.
_MAX_SINGLE_CALL_ORDER = 1000
_PIVOT_PANEL_WIDTH = 32
_POWER_ITERATION_COUNT = 5


@dataclass(frozen=True, eq=False)
class Span:
    """Columns in the coordinates of an orthonormal basis of their span.

    Attributes:
        Q: The orthonormal basis; `Q @ R` is the input up to rounding error.
        R: The coordinates, one row per dimension. `R[:, basis]` is upper triangular.
        basis: Independent columns that span all the others.
        circuits: For each other column, itself and the basis columns that it depends on.
    """

    Q: np.ndarray
    R: np.ndarray
    basis: np.ndarray
    circuits: tuple[tuple[int, ...], ...]


def factorize_with_pivoting(
    matrix: np.ndarray, tolerances: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Return the packed QR of `matrix / tolerances`, its pivots, Householder scalars and rank.

    After scaling by its tolerance, a column is dependent if its distance is at most 1.
    """
    from scipy.linalg import lapack

    if min(matrix.shape) > _MAX_SINGLE_CALL_ORDER and (dlaqps := _load_dlaqps()):
        packed_qr = np.divide(matrix, tolerances, order="F", dtype=float)
        pivots, householder_scalars = _pivot_by_panels(packed_qr, dlaqps)
    else:
        packed_qr, pivots, householder_scalars, *_ = lapack.dgeqp3(
            matrix / tolerances, lwork=34 * (len(tolerances) + 1)
        )
    return (
        packed_qr,
        pivots - 1,
        householder_scalars,
        int(np.count_nonzero(np.abs(packed_qr.diagonal()) > 1)),
    )


def _load_dlaqps() -> Callable[..., None] | None:
    """Return LAPACK's dlaqps, which SciPy exports only to Cython; None unless it takes C ints."""
    from scipy.linalg import cython_lapack

    capsule, api = ctypes.py_object(cython_lapack.__pyx_capi__["dlaqps"]), ctypes.pythonapi
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p)(("PyCapsule_GetName", api))(capsule)
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyCapsule_GetPointer", api))(capsule, signature)
    return ctypes.CFUNCTYPE(None)(address) if signature.startswith(b"void (int *") else None


def _pivot_by_panels(
    matrix: np.ndarray, dlaqps: Callable[..., None]
) -> tuple[np.ndarray, np.ndarray]:
    """Run the loop of dgeqp3 on `matrix`, in place; return its pivots and Householder scalars."""
    row_count, column_count = matrix.shape
    pivots = np.arange(1, column_count + 1, dtype=np.intc)
    scalars, norms = np.empty(min(matrix.shape)), np.linalg.norm(matrix, axis=0)
    exact_norms, work = norms.copy(), np.empty((_PIVOT_PANEL_WIDTH + 1, column_count))
    start, step = 0, np.zeros(1, np.intc)
    while start < len(scalars):
        raise_if_cancelled()
        width, remaining_count = min(_PIVOT_PANEL_WIDTH, len(scalars) - start), column_count - start
        vectors = [vector[start:] for vector in (pivots, scalars, norms, exact_norms)]
        arguments = [row_count, remaining_count, start, width, step, matrix[:, start:], row_count]
        arguments += [*vectors, work[0], work[1:], remaining_count]
        arrays = [np.array(x, np.intc) if isinstance(x, int) else x for x in arguments]
        dlaqps(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))
        start += int(step[0])
    return pivots, scalars


def _form_basis(packed_qr: np.ndarray, householder_scalars: np.ndarray) -> np.ndarray:
    """Return the Q of a packed QR factorisation, with a column for each Householder scalar."""
    from scipy.linalg import lapack

    row_count, order = len(packed_qr), len(householder_scalars)
    if order <= _MAX_SINGLE_CALL_ORDER:
        return lapack.dorgqr(packed_qr[:, :order], householder_scalars, lwork=32 * row_count)[0]
    Q = np.eye(row_count, order, order="F")
    for start in range(0, order, CANCELLABLE_COLUMNS):
        # Later reflectors leave these columns of the identity unchanged.
        stop = start + CANCELLABLE_COLUMNS
        Q[:, start:stop] = apply_reflectors(
            packed_qr, householder_scalars[:stop], Q[:, start:stop], "N"
        )
    return Q


def solve_minimum_norm(matrix: np.ndarray, target: np.ndarray, rcond: float) -> np.ndarray:
    """Return the least x with `matrix @ x = target`, omitting singular values below `rcond`.

    `rcond` is relative to the largest one, and the rows must be nonzero. An SVD cannot be
    cancelled, so a large matrix A is damped instead: `x = A' (A A' + cutoff^2 I)^-1 target`.
    """
    from scipy.linalg import lapack

    row_count = len(matrix)
    if row_count <= _MAX_SINGLE_CALL_ORDER:
        return np.linalg.lstsq(matrix, target, rcond=rcond)[0]
    vector = matrix[0]
    for _ in range(_POWER_ITERATION_COUNT):
        vector = matrix @ (vector / np.linalg.norm(vector)) @ matrix
    cutoff = rcond * np.linalg.norm(vector) ** 0.5
    stacked = np.hstack([matrix, cutoff * np.eye(row_count)]).T
    factor = compute_centred_factor(stacked, np.zeros(len(stacked)), None, False)[0]
    return lapack.dpotrs(factor[:-1, :-1], target)[0] @ matrix


def find_connected_components(circuits: tuple[tuple[int, ...], ...]) -> list[list[int]]:
    """Return the sorted sets of columns that overlapping `circuits` connect."""
    components: list[set[int]] = []
    for circuit in circuits:
        merged = set(circuit).union(*(c for c in components if not c.isdisjoint(circuit)))
        components = [other for other in components if other.isdisjoint(merged)] + [merged]
    return [sorted(component) for component in components]


def compute_span(matrix: np.ndarray, tolerances: np.ndarray) -> Span:
    """Factorise `matrix`; column j is dependent if within `tolerances[j]` of the others' span."""
    from scipy.linalg import lapack

    row_count, column_count = matrix.shape
    if row_count == 0 or column_count == 0:
        circuits = tuple((column,) for column in range(column_count))
        return Span(np.zeros((row_count, 0)), np.zeros((0, column_count)), np.arange(0), circuits)
    raise_if_cancelled()
    packed_qr, pivots, householder_scalars, rank = factorize_with_pivoting(matrix, tolerances)
    Q = _form_basis(packed_qr, householder_scalars)
    pivoted_factor = extract_upper_triangle(packed_qr[:rank])
    detected_circuits = []
    if rank < column_count:
        basis_factor = pivoted_factor[:, :rank]
        inverse = lapack.dtrtri(basis_factor)[0] if rank else basis_factor
        distances = 1 / np.linalg.norm(inverse, axis=1)
        for index in range(rank, column_count):
            raise_if_cancelled()
            support = np.abs(inverse @ pivoted_factor[:, index]) * distances > 1
            support = _project_onto_support(pivoted_factor[:, index], basis_factor, support)
            detected_circuits.append(
                tuple(sorted([int(pivots[index]), *pivots[:rank][support].tolist()]))
            )
    R = np.empty((rank, column_count))
    R[:, pivots] = pivoted_factor * tolerances[pivots]
    return Span(Q[:, :rank], R, pivots[:rank].astype(np.int64), tuple(detected_circuits))


def _project_onto_support(
    column: np.ndarray, basis_factor: np.ndarray, support: np.ndarray
) -> np.ndarray:
    """Project `column` in place onto the basis columns in the mask `support`; return the mask.

    Without the projection, rounding error would make a small circuit appear independent. If the
    basis is too ill-conditioned to identify the support, the mask covers the whole basis.
    """
    from scipy.linalg import lapack

    support_size = np.count_nonzero(support)
    if support_size == len(support):
        return support
    support_columns = basis_factor[:, support]
    projection = (
        support_columns @ lapack.dgels(support_columns, column)[1][:support_size]
        if support_size
        else 0.0
    )
    residual = column - projection
    if residual.dot(residual) ** 0.5 > 1 + support_size**0.5:
        return np.ones_like(support)
    column[:] = projection
    return support
