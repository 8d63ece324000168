"""One round of ascent on the cuts: it adds cuts, divides the shares s^2 anew, and updates each u.

`cuts.py` and `coordinate_ascent.py` define the symbols. With `q = y' inv(M) y` over its columns, a
unit of share raises a cut's contribution by `q / (q + mu)`. The best shares are therefore a
fractional matching, whose dual price for a column is that column's relaxed selection variable. A
round takes one entropic proximal step on the matching.
"""

from math import exp, log, sqrt

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.linalg import clear_row
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    broadcast_scalar,
    divide_vectors,
    load_vector,
    multiply_add,
    multiply_vectors,
    store_vector,
)
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.gram.bounds.coordinate_ascent import (
    compute_scaled_center,
    compute_step,
    maximize_coordinate,
)
from pyomo_subset.search.gram.bounds.cuts import (
    COLUMNS,
    NEXT_SHARE,
    VECTOR,
    WEIGHT,
    add_contribution,
    compute_covariance,
    compute_cut_variance,
    delete_cut,
    get_cut_size,
    get_cuts,
    remove_contribution,
)
from pyomo_subset.search.gram.bounds.relaxation import (
    DIAGONAL,
    IS_ACTIVE,
    MATRIX_START,
    PRICE,
    apply_pending_updates,
    gather_stored_row,
    get_relaxation,
)
from pyomo_subset.search.gram.workspace import GROUP_WEIGHTS, TEMPORARY, ScratchSpace

# Rows of `buffers`, by column; `add_contribution` overwrites the first two.
_CENTER, _SCORE, _SCALE, _OWN_SHARE = range(TEMPORARY, TEMPORARY + 4)
# Added to the correlations' diagonal, which limits the cancellation in u'Mu.
_RIDGE = 1e-6
# A new cut needs this reduced gain. Shares below the minimum could take many rounds to grow.
_MIN_REDUCED_GAIN, _INITIAL_SHARE, _MIN_SHARE = 0.24, 0.05, 0.02
_STEP_SIZE, _SCALING_ITERATIONS = 4.0, 3


@subkernel
def run_cut_round(node: Node, scratch: ScratchSpace) -> None:
    """Improve the cuts and the multipliers of all active columns."""
    rows, cuts = get_relaxation(node), get_cuts(node.matrix, len(node.columns))
    apply_pending_updates(node.state, rows, scratch.matrices)
    for j in range(node.state.free_count):
        gather_stored_row(rows, j)
        y = scratch.buffers[_CENTER, j] = compute_scaled_center(node, j)
        if node.state.cut_count == 0:
            rows[PRICE, j] = _compute_unit_gain(node, y * y / rows[DIAGONAL, j])
    _propose_shares(node, scratch, cuts)
    _normalize_shares(node, scratch.buffers, cuts)
    for j in range(node.state.free_count):
        if rows[IS_ACTIVE, j]:
            maximize_coordinate(node, scratch, j, sqrt(scratch.buffers[_OWN_SHARE, j]))
    for index in range(node.state.cut_count - 1, -1, -1):
        if not _maximize_cut(node, scratch, cuts[index]):
            delete_cut(node, cuts, index)


@inlined
def _compute_unit_gain(node: Node, q: float) -> float:
    return q / (q + node.state.barrier_parameter)


@subkernel
def _solve_cut_system(
    node: Node, pending: ndarray, cut: ndarray
) -> tuple[float, float, float, float]:
    """Return `inv(M) y` over the columns of `cut`, by an LDL' factorization, and then q."""
    i, j, k = int(cut[COLUMNS]), int(cut[COLUMNS + 1]), int(cut[COLUMNS + 2])
    diagonal, m_ij = get_relaxation(node)[DIAGONAL], compute_covariance(node, pending, i, j)
    inverse_i, r_i = 1 / diagonal[i], compute_scaled_center(node, i)
    l_ji = m_ij * inverse_i
    inverse_j = 1 / ((1 + _RIDGE) * diagonal[j] - l_ji * m_ij)
    r_j = compute_scaled_center(node, j) - l_ji * r_i
    l_ki = l_kj = r_k = x_k = 0.0
    if k >= 0:
        m_ik = compute_covariance(node, pending, i, k)
        m_jk = compute_covariance(node, pending, j, k) - l_ji * m_ik
        l_ki, l_kj = m_ik * inverse_i, m_jk * inverse_j
        r_k = compute_scaled_center(node, k) - l_ki * r_i - l_kj * r_j
        x_k = r_k / ((1 + _RIDGE) * diagonal[k] - l_ki * m_ik - l_kj * m_jk)
    x_j = r_j * inverse_j - l_kj * x_k
    q = r_i * r_i * inverse_i + r_j * r_j * inverse_j + r_k * x_k
    return r_i * inverse_i - l_ji * x_j - l_ki * x_k, x_j, x_k, q


@inlined
def _propose_shares(node: Node, scratch: ScratchSpace, cuts: ndarray) -> None:
    """Multiply each share by the exponential of its reduced gain, and add the best extensions."""
    rows, buffers, cut_count = get_relaxation(node), scratch.buffers, node.state.cut_count
    for j in range(node.state.free_count):
        buffers[_OWN_SHARE, j] = 1.0
        if rows[IS_ACTIVE, j]:
            gain = _compute_unit_gain(node, buffers[_CENTER, j] ** 2 / rows[DIAGONAL, j])
            share = node.vectors[GROUP_WEIGHTS, j] ** 2 * exp(_STEP_SIZE * (gain - rows[PRICE, j]))
            buffers[_OWN_SHARE, j] = max(share, _MIN_SHARE)
            _add_best_extension(node, buffers, cuts, j, -1)
    for index in range(cut_count):
        cut = cuts[index]
        gain = _compute_unit_gain(node, _solve_cut_system(node, scratch.matrices, cut)[3])
        for position in range(get_cut_size(cut)):
            gain -= rows[PRICE, int(cut[COLUMNS + position])]
        share = cut[WEIGHT] ** 2 * exp(_STEP_SIZE * gain)
        cut[NEXT_SHARE] = share if share > _MIN_SHARE or gain > 0 else 0.0
        if get_cut_size(cut) == 2 and share > _MIN_SHARE:
            _add_best_extension(node, buffers, cuts, int(cut[COLUMNS]), int(cut[COLUMNS + 1]))


@subkernel
def _add_best_extension(node: Node, buffers: ndarray, cuts: ndarray, i: int, j: int) -> None:
    """Add the cut on `i`, `j` (unless it is -1) and the column with the largest reduced gain."""
    state, rows, scores = node.state, get_relaxation(node), buffers[_SCORE]
    min_score = _MIN_REDUCED_GAIN + rows[PRICE, i] + (rows[PRICE, j] if j >= 0 else 0.0)
    if min_score >= 1 or state.cut_count == len(cuts):
        return
    _score_extensions(node, buffers[_CENTER], scores, i, j)
    best_column = -1
    for k in range(state.free_count):
        if scores[k] > min_score and rows[IS_ACTIVE, k] and k != i and k != j:
            best_column, min_score = k, scores[k]
    if best_column >= 0 and not _has_cut(cuts, state.cut_count, i, best_column, j):
        cut = cuts[state.cut_count]
        state.cut_count += 1
        clear_row(cut, LANE_COUNT)
        cut[COLUMNS], cut[COLUMNS + 1], cut[COLUMNS + 2] = i, best_column, j
        cut[NEXT_SHARE] = _INITIAL_SHARE


@inlined
def _score_extensions(node: Node, y: ndarray, scores: ndarray, i: int, j: int) -> None:
    """Write the unit gain of the cut on `i`, `j` and k, less k's price, for each column k.

    Column k adds `r^2 / d` to q, where r and d are y_k and M_kk after eliminating `i` and `j`.
    """
    rows, inverse_j, l_ji, r_j = get_relaxation(node), 0.0, 0.0, 0.0
    row_i, row_j = rows[MATRIX_START + i], rows[MATRIX_START + (j if j >= 0 else i)]
    inverse_i = 1 / rows[DIAGONAL, i]
    if j >= 0:
        l_ji = row_i[j] * inverse_i
        inverse_j = 1 / ((1 + _RIDGE) * rows[DIAGONAL, j] - l_ji * row_i[j])
        r_j = y[j] - l_ji * y[i]
    q = broadcast_scalar(y[i] * y[i] * inverse_i + r_j * r_j * inverse_j)
    for offset in range(0, node.state.free_count, LANE_COUNT):
        m_ik = load_vector(row_i, offset)
        m_jk = multiply_add(broadcast_scalar(-l_ji), m_ik, load_vector(row_j, offset))
        r = multiply_add(broadcast_scalar(-inverse_i * y[i]), m_ik, load_vector(y, offset))
        r = multiply_add(broadcast_scalar(-inverse_j * r_j), m_jk, r)
        d = multiply_vectors(broadcast_scalar(1 + _RIDGE), load_vector(rows[DIAGONAL], offset))
        d = multiply_add(broadcast_scalar(-inverse_i), multiply_vectors(m_ik, m_ik), d)
        d = multiply_add(broadcast_scalar(-inverse_j), multiply_vectors(m_jk, m_jk), d)
        scaled_q = multiply_add(q, d, multiply_vectors(r, r))
        total = multiply_add(broadcast_scalar(node.state.barrier_parameter), d, scaled_q)
        prices, gains = load_vector(rows[PRICE], offset), divide_vectors(scaled_q, total)
        store_vector(scores, offset, multiply_add(broadcast_scalar(-1.0), prices, gains))


@inlined
def _has_cut(cuts: ndarray, cut_count: int, i: int, j: int, k: int) -> bool:
    """Return whether a cut has these columns, in any order."""
    for index in range(cut_count):
        x, y, z = cuts[index, COLUMNS], cuts[index, COLUMNS + 1], cuts[index, COLUMNS + 2]
        if x + y + z == i + j + k and min(x, y, z) == min(i, j, k) and max(x, y, z) == max(i, j, k):
            return True
    return False


@inlined
def _normalize_shares(node: Node, buffers: ndarray, cuts: ndarray) -> None:
    """Scale the proposed shares until each column's sum to 1, and move the prices accordingly.

    Sinkhorn's iteration is damped by a square root, because a cut is scaled by all its columns. The
    last step only shrinks the cuts, and leaves the remainder to each column's own multiplier.
    """
    free_count, prices = node.state.free_count, get_relaxation(node)[PRICE]
    own_shares, scales, sums = buffers[_OWN_SHARE], buffers[_SCALE], buffers[_SCORE]
    for j in range(free_count):
        scales[j] = 1.0
    for _ in range(_SCALING_ITERATIONS):
        _sum_shares(node, cuts, own_shares, sums)
        for j in range(free_count):
            sums[j] = 1 / sqrt(sums[j])
            own_shares[j], scales[j] = own_shares[j] * sums[j], scales[j] * sums[j]
        for index in range(node.state.cut_count):
            for position in range(get_cut_size(cuts[index])):
                cuts[index, NEXT_SHARE] *= sums[int(cuts[index, COLUMNS + position])]
    _sum_shares(node, cuts, own_shares, sums)
    for j in range(free_count):
        own_shares[j], prices[j] = 1.0, min(max(prices[j] - log(scales[j]) / _STEP_SIZE, 0.0), 1.0)
    for index in range(node.state.cut_count):
        cut, max_sum = cuts[index], 1.0
        for position in range(get_cut_size(cut)):
            max_sum = max(max_sum, sums[int(cut[COLUMNS + position])])
        cut[NEXT_SHARE] /= max_sum
        for position in range(get_cut_size(cut)):
            j = int(cut[COLUMNS + position])
            own_shares[j] = max(own_shares[j] - cut[NEXT_SHARE], 0.0)


@subkernel
def _sum_shares(node: Node, cuts: ndarray, own_shares: ndarray, sums: ndarray) -> None:
    for j in range(node.state.free_count):
        sums[j] = own_shares[j]
    for index in range(node.state.cut_count):
        for position in range(get_cut_size(cuts[index])):
            sums[int(cuts[index, COLUMNS + position])] += cuts[index, NEXT_SHARE]


@inlined
def _maximize_cut(node: Node, scratch: ScratchSpace, cut: ndarray) -> bool:
    """Give `cut` its next share and the best u for it; return False if it contributes nothing.

    The barrier depends on u'Mu alone, so the best u is parallel to `inv(M) y` without the cut.
    """
    previous_step = sqrt(remove_contribution(node, scratch, cut))
    if not cut[NEXT_SHARE] > 0:
        return False
    cut[VECTOR], cut[VECTOR + 1], cut[VECTOR + 2], q = _solve_cut_system(
        node, scratch.matrices, cut
    )
    cut[WEIGHT] = sqrt(cut[NEXT_SHARE])
    variance, magnitude = compute_cut_variance(node, scratch.matrices, cut)
    norm = sqrt(variance)
    step = compute_step(cut[WEIGHT], q / norm, previous_step, node.state.barrier_parameter)
    if not 0 < step < 1:
        return False
    for position in range(3):
        cut[VECTOR + position] *= step / norm
    add_contribution(node, scratch, cut, 1.0, step * step, magnitude * (step / norm) ** 2)
    return True
