"""Copy many linear constraints to a working model at once, by a sparse matrix product."""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np
from pyomo.core.expr import LinearExpression, MonomialTermExpression
from pyomo.repn import generate_standard_repn
from scipy import sparse

from pyomo_subset.formulations.components import build_range, pause_garbage_collection
from pyomo_subset.runtime.cancellation import raise_if_cancelled
from pyomo_subset.solving.adapters.base import MatrixRows
from pyomo_subset.solving.canonical.parent_constraints import ConstraintMatrix, ParentConstraint

# For fewer constraints, Pyomo's expression walkers are as fast.
_MIN_CONSTRAINT_COUNT = 50


def translate_linear_constraints(
    constraints: Sequence[ParentConstraint], get_image: Callable[[int], Any]
) -> tuple[MatrixRows | None, list[ParentConstraint]]:
    """Return those `constraints` that stay linear, scaled as by `add_constraint`, and the rest."""
    linear = [c for c in constraints if c.coefs and not c.nonlinear]
    if len(linear) < _MIN_CONSTRAINT_COUNT:
        return None, list(constraints)
    entries = ConstraintMatrix(linear)
    indices, columns = np.unique(entries.columns, return_inverse=True)
    variables, transform, shift = _read_images([get_image(index) for index in indices.tolist()])
    rows = sparse.csr_array((entries.coefs, (entries.rows, columns)), (len(linear), len(indices)))
    matrix, offsets = sparse.csr_array(rows @ transform), rows @ shift
    matrix.eliminate_zeros()
    matrix.sort_indices()
    is_integer = np.array([variable.is_integer() for variable in variables], dtype=bool)
    scales = _compute_scales(matrix, is_integer)
    lower, upper = ((limit - offsets) / scales for limit in (entries.lower, entries.upper))
    matrix.data /= np.repeat(scales, lengths := np.diff(matrix.indptr))
    # A comparison with NaN is false, so this also leaves out a nonlinear image.
    is_kept = (lengths > 0) & ((lower > -math.inf) | (upper < math.inf))
    kept, matrix = set(compress(linear, is_kept)), matrix[np.flatnonzero(is_kept)]
    used = np.unique(matrix.indices)
    return (
        MatrixRows([variables[i] for i in used], matrix[:, used], lower[is_kept], upper[is_kept]),
        [constraint for constraint in constraints if constraint not in kept],
    )


def add_matrix_rows(target: Any, rows: MatrixRows) -> None:
    """Add `rows` to the ConstraintList `target`."""
    starts, variables = rows.matrix.indptr.tolist(), rows.variables
    with pause_garbage_collection():
        columns = map(variables.__getitem__, rows.matrix.indices.tolist())
        terms = list(
            map(MonomialTermExpression, zip(rows.matrix.data.tolist(), columns, strict=True))
        )
        for row, limits in enumerate(zip(rows.lower.tolist(), rows.upper.tolist(), strict=True)):
            raise_if_cancelled()
            body = LinearExpression(terms[starts[row] : starts[row + 1]])
            target.add(build_range(limits[0], body, limits[1]))


def _read_images(images: Sequence[Any]) -> tuple[list[Any], sparse.csr_array, np.ndarray]:
    """Return `x`, `T` and `shift` with `images = T @ x + shift`; NaN shifts a nonlinear image."""
    variables: dict[int, tuple[int, Any]] = {}
    coefs, columns, starts, shift = [], [], [0], []
    for repn in map(generate_standard_repn, images):
        coefs += repn.linear_coefs
        columns += [variables.setdefault(id(v), (len(variables), v))[0] for v in repn.linear_vars]
        starts.append(len(columns))
        shift.append(repn.constant if repn.is_linear() else math.nan)
    shape = len(images), len(variables)
    transform = sparse.csr_array((coefs, columns, starts), shape, dtype=float)
    return [variable for _, variable in variables.values()], transform, np.array(shift, dtype=float)


def _compute_scales(matrix: sparse.csr_array, is_integer: np.ndarray) -> np.ndarray:
    """Return `compute_constraint_scale` of each row."""
    entries, row_count = matrix.tocoo(), matrix.shape[0]
    largest, least = np.zeros(row_count), np.full(row_count, math.inf)
    np.maximum.at(largest, entries.row, np.abs(entries.data) * ~is_integer[entries.col])
    np.minimum.at(least, entries.row, np.abs(entries.data))
    return np.where(largest > 0, largest, np.where(least < math.inf, least, 1.0))
