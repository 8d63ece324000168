"""The ranks and circuits of a node's active columns, and the basis in which it is fitted."""

from math import sqrt

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.linalg import (
    add_scaled_row,
    clear_row,
    compute_dot_product,
    copy_scaled_row,
)
from pyomo_subset.search.common.trail import FIXED_IN, FREE
from pyomo_subset.search.glm.products import combine_columns
from pyomo_subset.search.glm.workspace import (
    IN_CIRCUIT,
    INDEPENDENT,
    SPANNED_BY_FIXED,
    WORK_MATRIX,
    GLMData,
    GLMScratch,
)

# A spanned column depends on a basis column if it loses this distance without it.
_CIRCUIT_TOLERANCE = 1e-11


@subkernel
def list_active_columns(data: GLMData, status: ndarray, scratch: GLMScratch) -> int:
    """List the fixed-in columns and then the free ones; return the number of the former."""
    count = fixed_count = data.first_columns[0]
    scratch.active_columns[0] = 0
    for listed_status in (FIXED_IN, FREE):
        fixed_count = count
        for term in range(len(status)):
            if status[term] == listed_status:
                for column in range(data.first_columns[term], data.first_columns[term + 1]):
                    scratch.active_columns[count], scratch.positions[column] = column, count
                    scratch.column_kinds[count] = INDEPENDENT
                    count += 1
    scratch.fit.active_count = scratch.fit.dimension = count
    return fixed_count


@subkernel
def orthogonalize_columns(data: GLMData, scratch: GLMScratch, fixed_count: int) -> int:
    """Factorise the compressed active columns; return the rank of the first `fixed_count`.

    Gram-Schmidt, applied twice, gives `coordinates` T, and `functionals` the inverse of its
    independent rows. A column within `span_tolerance` of the earlier ones adds no dimension.
    """
    count, rank, dimension, fixed_rank = scratch.fit.active_count, data.rank, 0, 0
    vectors, inverse = scratch.orthonormal_vectors, scratch.matrices[WORK_MATRIX]
    for position in range(count):
        residual, coordinates = vectors[dimension], scratch.coordinates[position]
        copy_scaled_row(residual, 1.0, data.vectors[scratch.active_columns[position]], rank)
        clear_row(coordinates, min(count, rank))
        for index in range(2 * dimension):
            k = index if index < dimension else index - dimension
            projection = compute_dot_product(vectors[k], residual, rank)
            add_scaled_row(residual, -projection, vectors[k], rank)
            coordinates[k] += projection
        distance = sqrt(compute_dot_product(residual, residual, rank))
        if distance > data.span_tolerance and dimension < rank:
            copy_scaled_row(residual, 1 / distance, residual, rank)
            clear_row(inverse[dimension], count)
            for k in range(dimension):
                add_scaled_row(inverse[dimension], -coordinates[k] / distance, inverse[k], count)
            coordinates[dimension], inverse[dimension, position] = distance, 1 / distance
            dimension += 1
        else:
            scratch.column_kinds[position] = SPANNED_BY_FIXED
        fixed_rank = dimension if position < fixed_count else fixed_rank
    for position in range(count):
        for k in range(dimension):
            scratch.functionals[position, k] = inverse[k, position]
    scratch.fit.dimension = dimension
    for position in range(count - 1, fixed_count - 1, -1):
        if scratch.column_kinds[position] == SPANNED_BY_FIXED:
            _mark_circuit(scratch, position, fixed_count)
    return fixed_rank


@inlined
def _mark_circuit(scratch: GLMScratch, spanned_position: int, fixed_count: int) -> None:
    """Mark the free columns that the column at `spanned_position` depends on, and then itself."""
    dimension, coordinates = scratch.fit.dimension, scratch.coordinates[spanned_position]
    for position in range(fixed_count, spanned_position):
        functional = scratch.functionals[position]
        norm = sqrt(compute_dot_product(functional, functional, dimension))
        if abs(compute_dot_product(functional, coordinates, dimension)) > _CIRCUIT_TOLERANCE * norm:
            scratch.column_kinds[position] = scratch.column_kinds[spanned_position] = IN_CIRCUIT


@subkernel
def build_basis(data: GLMData, scratch: GLMScratch) -> None:
    """Set the basis: the active columns themselves, or else from `orthogonalize_columns`."""
    count, dimension = scratch.fit.active_count, scratch.fit.dimension
    if data.is_orthogonalized:
        inverse, indices = scratch.matrices[WORK_MATRIX], scratch.active_columns
        combine_columns(
            inverse[:dimension], data.columns, indices, count, data.row_count, scratch.basis
        )
    for k in range(dimension):
        scratch.basis_rows[k] = k if data.is_orthogonalized else scratch.active_columns[k]
        if not data.is_orthogonalized:
            clear_row(scratch.coordinates[k], dimension)
            clear_row(scratch.functionals[k], dimension)
            scratch.coordinates[k, k] = scratch.functionals[k, k] = 1.0


@subkernel
def convert_to_basis(scratch: GLMScratch, by_column: ndarray, coefficients: ndarray) -> None:
    """Write the active columns' coefficients `by_column` in terms of the basis."""
    clear_row(coefficients, scratch.fit.dimension)
    for position in range(scratch.fit.active_count):
        weight = by_column[scratch.active_columns[position]]
        add_scaled_row(coefficients, weight, scratch.coordinates[position], scratch.fit.dimension)


@subkernel
def convert_to_columns(scratch: GLMScratch, coefficients: ndarray, by_column: ndarray) -> None:
    """Write the basis's `coefficients` to the active entries of `by_column`."""
    for position in range(scratch.fit.active_count):
        by_column[scratch.active_columns[position]] = compute_dot_product(
            scratch.functionals[position], coefficients, scratch.fit.dimension
        )
