"""Choose how to split a node: on a term, a parent's integer, a size, or a range of the RSS."""

import math
from typing import NamedTuple

import numpy as np

from pyomo_subset.search.embedded.relaxation.relaxation import Relaxation

INTEGRALITY_TOLERANCE = 1e-7
# A chord is split before any integer if it causes this share of the gap to the cutoff.
_MIN_CHORD_SHARE = 1.0
_MIN_RANGE_SHARE = 0.02
# Puts the cost of rounding a parent's integer on the scale of the terms' scores.
_PARENT_WEIGHT = 10.0


class Branch(NamedTuple):
    """One child has `variable <= down_limit`, and the other `variable >= up_limit`."""

    variable: int
    down_limit: float
    up_limit: float
    is_up_first: bool


def choose_branch(relaxation: Relaxation, bounds: np.ndarray, gap: float) -> Branch | None:
    """Return the split of `bounds`, whose bound is `gap` below the cutoff, if there is one."""
    model, point = relaxation.model, relaxation.point
    is_free, is_uncut = model.is_integer & (bounds[0] < bounds[1]), np.zeros(len(point), dtype=bool)
    is_uncut[model.binaries] = is_free[model.binaries]
    # Until such a binary is fixed, its big-M leaves the regression's bound without effect.
    if (is_open := is_free & model.is_measure_indicator).any():
        return _branch_on_integer(int(np.argmax(np.where(is_open, point, -np.inf))), point, bounds)
    fractions = np.abs(point - point.round())
    fractions[fractions <= INTEGRALITY_TOLERANCE] = 0.0
    scores = _PARENT_WEIGHT * (fractions * (np.abs(model.cost) + 1e-3)) ** 2
    scores[[regression.size for regression in model.regressions]] = 0.0
    for cut in relaxation.cuts:
        is_uncut[cut.binaries], scores[cut.binaries] = False, cut.compute_branching_scores()
    # One group of regressions is finished at a time, or their trees would multiply.
    open_cuts = [cut for cut in relaxation.cuts if is_free[cut.binaries].any()]
    for cut in sorted(open_cuts, key=lambda cut: len(cut.binaries))[1:]:
        scores[cut.binaries] = 0.0
    if is_uncut.any():
        return _branch_on_uncut_term(relaxation, is_uncut)
    chord_gap, chord_branch = find_largest_chord_gap(relaxation, bounds)
    if chord_gap <= _MIN_CHORD_SHARE * gap and scores[is_free].any():
        return _branch_on_integer(int(np.argmax(np.where(is_free, scores, -1.0))), point, bounds)
    is_free &= bounds[1] - bounds[0] < np.inf
    if chord_branch is None and is_free.any():
        return _branch_on_integer(int(is_free.argmax()), point, bounds)
    return chord_branch


def _branch_on_integer(variable: int, point: np.ndarray, bounds: np.ndarray) -> Branch:
    (lower, upper), value = bounds[:, variable], point[variable]
    limit = min(max(math.floor(value), lower), upper - 1)
    return Branch(variable, limit, limit + 1, bool(value > limit + 0.5))


def _branch_on_uncut_term(relaxation: Relaxation, is_uncut: np.ndarray) -> Branch:
    """No cut sees a term that is in a circuit or has a huge drop cost; take the strongest."""
    strengths = np.zeros(len(is_uncut))
    for item, factorization in zip(
        relaxation.model.regressions, relaxation.factorizations, strict=True
    ):
        coef, deviations = factorization.coef[:-1], factorization.deviations[:-1]
        ratios = np.abs(coef) / np.where(deviations > 0, deviations, np.inf)
        np.maximum.at(strengths, item.column_binaries, ratios)
    return Branch(int(np.argmax(np.where(is_uncut, strengths, -1.0))), 0.0, 1.0, True)


def find_largest_chord_gap(
    relaxation: Relaxation, bounds: np.ndarray
) -> tuple[float, Branch | None]:
    """Return what the chords take off the objective at the relaxed point, and the best split."""
    model, point, candidates = relaxation.model, relaxation.point, []
    is_leaf = np.array_equal(*bounds[:, model.binaries])
    triples = zip(model.regressions, relaxation.chords, relaxation.chord_multipliers, strict=True)
    for item, chord, multiplier in triples:
        if chord is None:
            continue
        (rss_gap, size_gap), weight = chord.compute_gaps(item, point), max(multiplier, 1e-6)
        rss, (min_rss, max_rss) = point[item.rss], relaxation.bounds[:, item.rss]
        if rss_gap > 1e-12 * item.problem.design.n:
            limit = 2 * rss
            if max_rss < math.inf:
                margin = 0.0 if is_leaf else _MIN_RANGE_SHARE * (max_rss - min_rss)
                limit = min(max(rss, min_rss + margin), max_rss - margin)
            candidates.append((weight * rss_gap, Branch(item.rss, limit, limit, False)))
        if size_gap > 1e-9 and bounds[0, item.size] < bounds[1, item.size]:
            candidates.append((weight * size_gap, _branch_on_integer(item.size, point, bounds)))
    return (sum(gap for gap, _ in candidates), max(candidates)[1]) if candidates else (0.0, None)
