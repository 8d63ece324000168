"""The figures that are derived from a run's trace."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

MAX_GAP_POINTS = 100.0


def find_root_bound(run: Mapping[str, Any]) -> float:
    """Return the bound of the last trace point with at most one node; NaN if it has none."""
    if not run["trace"] or pd.isna(run["nodes"]):
        return math.nan
    points = zip(run["trace"]["bound"], run["trace"]["nodes"], strict=True)
    return [math.nan, *(bound for bound, node_count in points if node_count <= 1)][-1]


def find_time_to_best(run: Mapping[str, Any], tolerance: float) -> float:
    """Return the first time at which the incumbent was within `tolerance` of the run's value."""
    if not run["trace"]:
        return math.nan
    points = zip(run["trace"]["time"], run["trace"]["incumbent"], strict=True)
    return next(
        time
        for time, incumbent in points
        if math.isclose(incumbent, run["trace"]["incumbent"][-1], rel_tol=0, abs_tol=tolerance)
    )


def compute_primal_dual_integrals(runs: pd.DataFrame, max_gap: float | None = None) -> pd.Series:
    """Return the integral of `min(|incumbent - bound|, max_gap)` from 0 to each run's time limit.

    The gap is `max_gap` while there is no incumbent or no bound, and throughout a `beaten` run.
    After the run has ended it is 0 if the run is optimal, and the final gap otherwise, so stopping
    early gains nothing. A run without a trace has NaN.

    Args:
        runs: The result of `compare` or `read_results`.
        max_gap: By default 100 criterion points. For a model's own objective it is the magnitude
            of the best value among `runs`, or 1 if that is 0.

    Examples:
        >>> from pyomo_subset.study import compare, compute_primal_dual_integrals, make_instance
        >>> runs = compare({"small": make_instance(30, 5)}, methods="stepwise", time_limit=10)
        >>> compute_primal_dual_integrals(runs, max_gap=5).round(6).tolist()
        [50.0]
    """
    if max_gap is None:
        magnitudes = find_best_values(runs).abs().replace(0, 1)
        max_gaps = magnitudes.where(runs["sense"].notna(), MAX_GAP_POINTS).tolist()
    elif 0 < max_gap < math.inf:
        max_gaps = [max_gap] * len(runs)
    else:
        raise ValueError(f"max_gap must be a positive, finite number; got {max_gap!r}.")
    records = runs[["trace", "status", "beaten", "time_limit"]].to_dict("records")
    return pd.Series(list(map(_integrate_gap, records, max_gaps)), runs.index, dtype=float)


def get_signs(runs: pd.DataFrame) -> pd.Series:
    """Return the factor, 1 or -1, that makes each run's `value` one to minimise."""
    return 1 - 2 * (runs["sense"] == "maximize")


def find_best_values(runs: pd.DataFrame) -> pd.Series:
    """Return the best value that any run reached on each run's problem, times `get_signs`."""
    return (get_signs(runs) * runs["value"]).groupby(runs["problem"]).transform("min")


@np.errstate(invalid="ignore")
def _integrate_gap(run: Mapping[str, Any], max_gap: float) -> float:
    if not run["trace"]:
        return math.nan
    if run["beaten"]:
        return max_gap * run["time_limit"]
    incumbents, bounds = np.array(run["trace"]["incumbent"]), np.array(run["trace"]["bound"])
    gaps = np.where(incumbents == bounds, 0.0, np.abs(incumbents - bounds)).clip(max=max_gap)
    if run["status"] == "optimal":
        gaps[-1] = 0.0
    times = np.clip([0.0, *run["trace"]["time"], run["time_limit"]], 0.0, run["time_limit"])
    return float(np.diff(times) @ np.append(max_gap, gaps))
