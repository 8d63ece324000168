"""Select columns on fixed rows: forward selection, then swaps until none decreases the RSS."""

import numpy as np

from pyomo_subset.lts.heuristic.gram import cache_column
from pyomo_subset.lts.heuristic.regression import DEPENDENCE_TOLERANCE, IMPROVEMENT_TOLERANCE
from pyomo_subset.lts.heuristic.workspace import GramCache, SweepTableau, TermClosures
from pyomo_subset.lts.order_statistics import ZERO
from pyomo_subset.runtime.jit import subkernel

_MAX_PASSES = 20


@subkernel
def select_columns(
    gram: GramCache, closures: TermClosures, tableau: SweepTableau, mask: np.ndarray
) -> bool:
    """Improve the model `mask` in place, within `closures.size_limit`; return whether it changed.

    A move drops one closure, or inserts a closure that exceeds the size slack, and then runs
    forward selection. It is accepted if the RSS decreases.
    """
    width, closure_count = len(mask), len(closures.offsets) - 1
    trial_mask = tableau.masks[0]
    tableau.size[0] = 0
    for j in range(width):
        tableau.is_active[j] = False
        tableau.residual_squares[j] = gram.squares[j]
        tableau.residual_products[j] = gram.products[gram.column_slots[width - 1], j]
    rss_tolerance = 1e-14 * gram.squares[width - 1]
    rss, has_changed = np.inf, False
    # Move `closure_count` is forward selection alone, and runs first.
    move, nonimproving_count = closure_count, 0
    for _ in range(_MAX_PASSES * (closure_count + 1)):
        if _propose_move(closures, mask, move, trial_mask) and not _is_nonimproving_drop(
            gram, closures, tableau, mask, move
        ):
            _run_forward_selection(gram, closures, tableau, trial_mask, rss_tolerance)
            if (
                tableau.residual_squares[width - 1]
                < rss * (1.0 - IMPROVEMENT_TOLERANCE) - rss_tolerance
            ):
                rss, nonimproving_count = max(tableau.residual_squares[width - 1], 0.0), 0
                for j in range(width):
                    has_changed |= mask[j] != trial_mask[j]
                    mask[j] = trial_mask[j]
        nonimproving_count += 1
        if nonimproving_count > closure_count:
            break
        move = (move + 1) % (closure_count + 1)
    for j in range(width):
        if mask[j] and not gram.is_cached[j]:
            cache_column(gram, j, mask)
    return has_changed


@subkernel
def compute_added_size(closures: TermClosures, closure_index: int, mask: np.ndarray) -> int:
    """Return the size increase from adding closure `closure_index` to the model `mask`."""
    cost = 0
    for index in range(closures.offsets[closure_index], closures.offsets[closure_index + 1]):
        column = closures.columns[index]
        cost += 0 if mask[column] else closures.column_costs[column]
    if len(closures.corrections):
        cost -= _compute_nullity(closures, closure_index, mask) - _compute_nullity(
            closures, ZERO - 1, mask
        )
    return cost


@subkernel
def _compute_nullity(closures: TermClosures, closure_index: int, mask: np.ndarray) -> int:
    """Return the total cost minus the rank of `mask`, with closure `closure_index` unless -1."""
    nullity = 0
    start, stop = (
        (closures.offsets[closure_index], closures.offsets[closure_index + 1])
        if closure_index >= 0
        else (ZERO, ZERO)
    )
    for entries in closures.corrections:
        is_complete = True
        for column in entries[2 : 2 + entries[1]]:
            is_present = mask[column]
            for index in range(start, stop):
                is_present |= closures.columns[index] == column
            is_complete &= is_present
        nullity += entries[0] * is_complete
    return nullity


@subkernel
def add_closure(closures: TermClosures, closure_index: int, mask: np.ndarray) -> None:
    """Add the columns of closure `closure_index` to `mask`."""
    for index in range(closures.offsets[closure_index], closures.offsets[closure_index + 1]):
        mask[closures.columns[index]] = True


@subkernel
def compute_size_slack(closures: TermClosures, mask: np.ndarray) -> int:
    """Return `closures.size_limit` minus the size of `mask`."""
    size_slack = closures.size_limit + _compute_nullity(closures, ZERO - 1, mask)
    for j in range(len(mask)):
        size_slack -= closures.column_costs[j] * mask[j]
    return size_slack


@subkernel
def _propose_move(
    closures: TermClosures, mask: np.ndarray, move: int, trial_mask: np.ndarray
) -> bool:
    """Write the initial model of `move` to `trial_mask`; return False if the move is skipped."""
    closure_count = len(closures.offsets) - 1
    first_column = closures.columns[closures.offsets[move]] if move < closure_count else -1
    is_insertion = move < closure_count and not mask[first_column]
    if first_column >= 0 and (
        closures.forced_mask[first_column]
        or (is_insertion and compute_added_size(closures, move, mask) < 2)
    ):
        return False
    for j in range(len(mask)):
        trial_mask[j] = closures.forced_mask[j]
    if is_insertion:
        add_closure(closures, move, trial_mask)
        return compute_size_slack(closures, trial_mask) >= 0
    for closure_index in range(closure_count):
        if mask[closures.columns[closures.offsets[closure_index]]]:
            is_retained = True
            for index in range(
                closures.offsets[closure_index], closures.offsets[closure_index + 1]
            ):
                # A term with alternative parents also has closures outside the model.
                is_retained &= mask[closures.columns[index]]
                is_retained &= closures.columns[index] != first_column
            if is_retained:
                add_closure(closures, closure_index, trial_mask)
    return True


@subkernel
def _is_nonimproving_drop(
    gram: GramCache, closures: TermClosures, tableau: SweepTableau, mask: np.ndarray, move: int
) -> bool:
    """Return whether forward selection would only restore the column that `move` drops.

    This applies to a model at the size limit whose closures are single columns. The gains after
    the drop follow from one row of the tableau, without a sweep.
    """
    closure_count, response_column = len(closures.offsets) - 1, len(mask) - 1
    if (
        move == closure_count
        or len(closures.columns) != closure_count
        or compute_size_slack(closures, mask) != 0
    ):
        return False
    _synchronize_tableau(gram, tableau, mask)
    for index in range(tableau.size[0]):
        if tableau.active[index] == closures.columns[move]:
            slopes, pivot = tableau.slopes[index], 1.0 / tableau.inverse[index, index]
            rss_increase, improving_count = pivot * slopes[response_column] ** 2, 0
            for j in range(response_column):
                residual_product = (
                    tableau.residual_products[j] + pivot * slopes[j] * slopes[response_column]
                )
                residual_squares = tableau.residual_squares[j] + pivot * slopes[j] ** 2
                improving_count += (
                    residual_product * residual_product > rss_increase * residual_squares
                ) & ~tableau.is_active[j]
            return improving_count == 0
    return False


@subkernel
def _run_forward_selection(
    gram: GramCache,
    closures: TermClosures,
    tableau: SweepTableau,
    mask: np.ndarray,
    rss_tolerance: float,
) -> None:
    """Add the closure with the largest RSS decrease per cost, while any feasible one improves."""
    residual_squares, extended_mask = tableau.residual_squares, tableau.masks[1]
    response_column = len(mask) - 1
    while True:
        _synchronize_tableau(gram, tableau, mask)
        size_slack, rss = compute_size_slack(closures, mask), residual_squares[response_column]
        if size_slack <= 0:
            return
        best_closure, best_gain = ZERO - 1, rss_tolerance
        for closure_index in range(len(closures.offsets) - 1):
            first_column = closures.columns[closures.offsets[closure_index]]
            if mask[first_column]:
                continue
            gain, cost = 0.0, compute_added_size(closures, closure_index, mask)
            if closures.offsets[closure_index + 1] - closures.offsets[closure_index] == 1:
                if (
                    residual_squares[first_column]
                    > DEPENDENCE_TOLERANCE * gram.squares[first_column]
                ):
                    gain = (
                        tableau.residual_products[first_column]
                        * tableau.residual_products[first_column]
                        / residual_squares[first_column]
                    )
            elif 0 < cost <= size_slack:
                for j in range(len(mask)):
                    extended_mask[j] = mask[j]
                add_closure(closures, closure_index, extended_mask)
                _synchronize_tableau(gram, tableau, extended_mask)
                gain = (rss - residual_squares[response_column]) / cost
                _synchronize_tableau(gram, tableau, mask)
            if gain > best_gain:
                best_closure, best_gain = closure_index, gain
        if best_closure < 0:
            return
        add_closure(closures, best_closure, mask)


@subkernel
def _synchronize_tableau(gram: GramCache, tableau: SweepTableau, mask: np.ndarray) -> None:
    """Make the tableau's active columns a basis of the columns `mask`."""
    for index in range(tableau.size[0] - 1, -1, -1):
        if not mask[tableau.active[index]]:
            _deactivate_column(tableau, index)
    for j in range(len(mask)):
        if (
            mask[j] & ~tableau.is_active[j]
            and tableau.residual_squares[j] > DEPENDENCE_TOLERANCE * gram.squares[j]
            and tableau.size[0] < len(tableau.active)
        ):
            if not gram.is_cached[j]:
                cache_column(gram, j, mask)
            _activate_column(gram.products[gram.column_slots[j]], tableau, j)


@subkernel
def _activate_column(products: np.ndarray, tableau: SweepTableau, column: int) -> None:
    """Sweep `column` into the tableau, given its `products` with every column."""
    slopes, inverse, new_index = tableau.slopes, tableau.inverse, tableau.size[0]
    width = len(tableau.residual_squares)
    for j in range(width):
        slopes[new_index, j] = products[j]
    for a in range(new_index):
        weight = products[tableau.active[a]]
        for j in range(width):
            slopes[new_index, j] -= weight * slopes[a, j]
    pivot, residual_product = tableau.residual_squares[column], slopes[new_index, width - 1]
    for j in range(width):
        slope = slopes[new_index, j] / pivot
        tableau.residual_squares[j] -= slope * slopes[new_index, j]
        tableau.residual_products[j] -= slope * residual_product
        slopes[new_index, j] = slope
    for a in range(new_index):
        inverse[new_index, a] = inverse[a, new_index] = -slopes[a, column] / pivot
    inverse[new_index, new_index] = 1.0 / pivot
    for a in range(new_index):
        weight = slopes[a, column]
        for b in range(new_index):
            inverse[a, b] -= weight * inverse[new_index, b]
        for j in range(width):
            slopes[a, j] -= weight * slopes[new_index, j]
    tableau.active[new_index], tableau.is_active[column], tableau.size[0] = (
        column,
        True,
        new_index + 1,
    )


@subkernel
def _deactivate_column(tableau: SweepTableau, index: int) -> None:
    """Sweep out the active column at `index`, and move the last active column to `index`."""
    slopes, inverse, last_index = tableau.slopes, tableau.inverse, tableau.size[0] - 1
    width = len(tableau.residual_squares)
    pivot, response_slope = 1.0 / inverse[index, index], slopes[index, width - 1]
    for j in range(width):
        tableau.residual_squares[j] += pivot * slopes[index, j] * slopes[index, j]
        tableau.residual_products[j] += pivot * slopes[index, j] * response_slope
    for a in range(last_index + 1):
        if a != index:
            weight = pivot * inverse[a, index]
            for j in range(width):
                slopes[a, j] -= weight * slopes[index, j]
            for b in range(last_index + 1):
                inverse[a, b] -= weight * inverse[index, b]
    for j in range(width):
        slopes[index, j] = slopes[last_index, j]
    for a in range(last_index + 1):
        inverse[index, a] = inverse[last_index, a]
    for a in range(last_index + 1):
        inverse[a, index] = inverse[a, last_index]
    tableau.is_active[tableau.active[index]] = False
    tableau.active[index], tableau.size[0] = tableau.active[last_index], last_index
