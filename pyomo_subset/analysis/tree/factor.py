"""Updates of the square-root-free QR factor that `workspace.py` describes."""

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.linalg import compute_dot_product
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    add_vectors,
    broadcast_scalar,
    load_vector,
    multiply_vectors,
    store_vector,
)


@subkernel
def add_row(
    source: ndarray, target: ndarray, row: ndarray, weight: float, count: int, tolerance: float
) -> None:
    """Write to `target` the factor of `source` and a weighted `row`, up to position `count`.

    These are Givens rotations without square roots (Gentleman 1973). `row` is overwritten. A
    dependent column stays so unless its squared distance becomes greater than `tolerance`.
    """
    for i in range(count, 0, -1):
        entry, distance = row[i], source[i, i]
        new_distance = distance + weight * entry * entry
        if distance == 0 and new_distance <= tolerance:
            entry, new_distance, cosine, sine = 0.0, 0.0, 1.0, 0.0
        else:
            inverse = 1 / new_distance
            cosine, sine = distance * inverse, weight * entry * inverse
        for offset in range(0, i, LANE_COUNT):
            old, new = load_vector(source[i], offset), load_vector(row, offset)
            rotated = add_vectors(
                multiply_vectors(broadcast_scalar(cosine), old),
                multiply_vectors(broadcast_scalar(sine), new),
            )
            store_vector(target[i], offset, rotated)
            store_vector(
                row, offset, add_vectors(new, multiply_vectors(broadcast_scalar(-entry), old))
            )
        target[i, i] = new_distance
        weight *= cosine
    target[0, 0] = source[0, 0] + weight * row[0] * row[0]


@inlined
def substitute_rows(factor: ndarray, coefficients: ndarray, first: int, last: int) -> None:
    """Solve for the `coefficients` at the positions `first` to `last`, given the earlier ones.

    The map is linear, so it also holds for a weighted sum of such vectors.
    """
    for i in range(first, last + 1):
        coefficients[i] = -compute_dot_product(factor[i], coefficients, i)


@inlined
def compute_selected_rss(factor: ndarray, count: int) -> float:
    """Return the RSS without any of the `count` undecided columns."""
    rss = factor[0, 0]
    for i in range(1, count + 1):
        rss += factor[i, i] * factor[i, 0] * factor[i, 0]
    return rss
