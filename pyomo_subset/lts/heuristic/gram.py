"""Update the cross products of a row set, in time proportional to the number of changed rows."""

import numpy as np

from pyomo_subset.lts.heuristic.workspace import GramCache
from pyomo_subset.lts.order_statistics import ZERO
from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    broadcast_scalar,
    load_vector,
    multiply_add,
    store_vector,
)

# Subtracting a large row causes cancellation; rebuild if a sum of squares drops by this factor.
_MAX_CANCELLATION_RATIO = 1e3


@inlined
def update_gram(
    gram: GramCache, rows: np.ndarray, mask: np.ndarray, extra_mask: np.ndarray, needs_rebuild: bool
) -> None:
    """Update `gram` to `rows`, and cache the response and the columns `mask` and `extra_mask`."""
    Z, kept, is_cached, changed_rows = gram.Z, gram.kept, gram.is_cached, gram.row_indices
    n, width = Z.shape
    row_count = added_count = kept_count = ZERO
    if not needs_rebuild:
        for i in range(n):
            changed_rows[row_count] = i
            row_count += rows[i] & ~kept[i]
            kept_count += rows[i]
        added_count = row_count
        for i in range(n):
            if kept[i] & ~rows[i]:
                changed_rows[row_count] = i
                row_count += 1
        # A rebuild treats all columns in one symmetric pass, so it is cheaper per row.
        needs_rebuild = 8 * row_count >= 7 * kept_count
    if not needs_rebuild:
        _add_squares(Z, changed_rows, added_count, row_count, gram.squares)
        for j in range(width):
            gram.max_squares[j] = max(gram.max_squares[j], gram.squares[j])
            needs_rebuild |= not gram.squares[j] * _MAX_CANCELLATION_RATIO >= gram.max_squares[j]
    for i in range(n):
        kept[i] = rows[i]
    # Update the cached columns by the changed rows, then compute the others from all kept rows.
    for is_full_pass in (False, True):
        target_count = ZERO
        for j in range(width):
            is_required = mask[j] | extra_mask[j] | (j == width - 1)
            is_cached[j] &= is_required & (not needs_rebuild)
            if is_required and is_cached[j] != is_full_pass:
                gram.target_columns[target_count] = j
                target_count += 1
        if target_count == 0:
            continue
        if is_full_pass:
            row_count = added_count = _reset_products(gram, target_count, mask)
        if target_count >= 4 and row_count >= 8:
            _add_blocks(gram, added_count, row_count, target_count)
        else:
            _add_rows(gram, added_count, row_count, target_count)
    if needs_rebuild:
        for j in range(width):
            gram.squares[j] = 0.0
        _add_squares(Z, changed_rows, row_count, row_count, gram.squares)
        for j in range(width):
            gram.max_squares[j] = gram.squares[j]


@subkernel
def cache_column(gram: GramCache, column: int, mask: np.ndarray) -> None:
    """Compute the products of `column`. Columns outside `mask` may be evicted."""
    gram.target_columns[0] = column
    row_count = _reset_products(gram, ZERO + 1, mask)
    _add_rows(gram, row_count, row_count, ZERO + 1)


@subkernel
def _allocate_slot(gram: GramCache, column: int, mask: np.ndarray) -> None:
    """Assign `column` a row of `products`: a stale one if possible, else one outside `mask`."""
    selected_slot = 0
    for index in range(len(gram.slot_columns)):
        cached_column = gram.slot_columns[index]
        if not (
            gram.is_cached[cached_column]
            and (mask[cached_column] or cached_column == len(mask) - 1)
        ):
            selected_slot = index
            if not gram.is_cached[cached_column]:
                break
    gram.is_cached[gram.slot_columns[selected_slot]] = False
    gram.slot_columns[selected_slot], gram.column_slots[column] = column, selected_slot


@inlined
def _reset_products(gram: GramCache, target_count: int, mask: np.ndarray) -> int:
    """Zero the target columns' products, list the kept rows and return their count."""
    for t in range(target_count):
        column = gram.target_columns[t]
        if (
            gram.column_slots[column] >= len(gram.slot_columns)
            or gram.slot_columns[gram.column_slots[column]] != column
        ):
            _allocate_slot(gram, column, mask)
        gram.is_cached[column] = True
        index = gram.column_slots[column]
        for j in range(len(gram.is_cached)):
            gram.products[index, j] = 0.0
    row_count = 0
    for i in range(len(gram.kept)):
        gram.row_indices[row_count] = i
        row_count += gram.kept[i]
    return row_count


@inlined
def _add_squares(
    Z: np.ndarray, rows: np.ndarray, added_count: int, row_count: int, out: np.ndarray
) -> None:
    for r in range(row_count):
        i, sign = rows[r], 1.0 if r < added_count else -1.0
        for j in range(len(out)):
            out[j] += sign * Z[i, j] * Z[i, j]


@inlined
def _add_rows(gram: GramCache, added_count: int, row_count: int, target_count: int) -> None:
    """Add the products of the first `added_count` of `gram.row_indices`; subtract the rest."""
    Z, rows, products = gram.Z, gram.row_indices, gram.products
    last_index = row_count - 1
    for r in range(0, row_count, 4):
        i0, i1, i2, i3 = (
            rows[r],
            rows[min(r + 1, last_index)],
            rows[min(r + 2, last_index)],
            rows[min(r + 3, last_index)],
        )
        s0, s1 = (
            _get_update_sign(r, added_count, row_count),
            _get_update_sign(r + 1, added_count, row_count),
        )
        s2, s3 = (
            _get_update_sign(r + 2, added_count, row_count),
            _get_update_sign(r + 3, added_count, row_count),
        )
        for t in range(target_count):
            c = gram.target_columns[t]
            slot = gram.column_slots[c]
            a0, a1, a2, a3 = s0 * Z[i0, c], s1 * Z[i1, c], s2 * Z[i2, c], s3 * Z[i3, c]
            for j in range(Z.shape[1]):
                products[slot, j] += a0 * Z[i0, j] + a1 * Z[i1, j] + a2 * Z[i2, j] + a3 * Z[i3, j]


@subkernel
def _get_update_sign(index: int, added_count: int, row_count: int) -> float:
    return 1.0 if index < added_count else -1.0 if index < row_count else 0.0


@subkernel
def _add_blocks(gram: GramCache, added_count: int, row_count: int, target_count: int) -> None:
    """Do the update of `_add_rows` for many columns, by tiles of a cache-sized block of rows.

    BLAS is no faster at these sizes, and its threads would compete with the thread pool.
    """
    Z, rows, block, products = gram.Z, gram.row_indices, gram.row_block, gram.products
    width = Z.shape[1]
    is_symmetric = target_count == width
    start_index = ZERO
    while start_index < row_count:
        end_index = added_count if start_index < added_count else row_count
        block_length = min(end_index - start_index, len(block))
        for r in range(block_length):
            i = rows[start_index + r]
            for j in range(width):
                block[r, j] = Z[i, j]
        sign = _get_update_sign(start_index, added_count, row_count)
        for j in range(0, width, LANE_COUNT):
            for t in range(j if is_symmetric else 0, target_count, 4):
                _add_tile(gram, block_length, sign, t, target_count, j)
        start_index += block_length
    if is_symmetric:
        for c in range(width):
            for j in range(c):
                products[j, c] = products[c, j]


@inlined
def _add_tile(
    gram: GramCache, block_length: int, sign: float, t: int, target_count: int, j: int
) -> None:
    """Add the products of four target columns from `t` and one SIMD vector of columns from `j`."""
    block, columns, last_index = gram.row_block, gram.target_columns, target_count - 1
    c0, c1 = np.uint64(columns[t]), np.uint64(columns[min(t + 1, last_index)])
    c2, c3 = np.uint64(columns[min(t + 2, last_index)]), np.uint64(columns[min(t + 3, last_index)])
    s0 = s1 = s2 = s3 = broadcast_scalar(0.0)
    for r in range(block_length):
        values = load_vector(block[r], j)
        s0 = multiply_add(broadcast_scalar(block[r, c0]), values, s0)
        s1 = multiply_add(broadcast_scalar(block[r, c1]), values, s1)
        s2 = multiply_add(broadcast_scalar(block[r, c2]), values, s2)
        s3 = multiply_add(broadcast_scalar(block[r, c3]), values, s3)
    sums = s0, s1, s2, s3
    for a in range(4):
        if t + a < target_count:
            row = gram.products[np.uint64(gram.column_slots[np.uint64(columns[t + a])])]
            store_vector(row, j, multiply_add(broadcast_scalar(sign), sums[a], load_vector(row, j)))
