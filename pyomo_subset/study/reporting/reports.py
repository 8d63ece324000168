"""Summaries of a study: solved counts, shifted geometric means and performance profiles."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pyomo_subset.errors import create_unknown_name_error
from pyomo_subset.study.reporting.results import FAILURE_STATUSES

CASE_COLUMNS = ["instance", "problem", "seed", "permutation"]
NODE_SHIFT = 100
MIN_TIME_SECONDS = 1e-6
# Smaller values count as these, so that every ratio is finite.
PROFILE_MINIMA = {"time": MIN_TIME_SECONDS, "nodes": 1, "primal_dual_integral": 1e-6}


def shifted_geometric_mean(values: ArrayLike, shift: float = 1.0) -> float:
    """Return `exp(mean(log(values + shift))) - shift`; `shift` limits the weight of small values.

    Examples:
        >>> from pyomo_subset.study import shifted_geometric_mean
        >>> round(shifted_geometric_mean([1, 7], shift=1), 6)
        3.0
    """
    shifted = np.asarray(values, dtype=float) + shift
    if np.any(shifted <= 0):
        raise ValueError(f"Every value plus the shift ({shift}) must be positive.")
    if not shifted.size:
        return np.nan
    # Divide by the minimum, so that the mean of equal values has no rounding error.
    minimum = shifted.min()
    return float(minimum * np.exp(np.log(shifted / minimum).mean()) - shift)


def is_solved(runs: pd.DataFrame) -> pd.Series:
    """Return whether each run is `optimal`, within its time limit and not `beaten`."""
    return (runs["status"] == "optimal") & ~runs["beaten"] & (runs["time"] <= runs["time_limit"])


def compute_proof_times(runs: pd.DataFrame) -> pd.Series:
    """Return each run's time if it is solved, and its time limit otherwise."""
    return runs["time"].where(is_solved(runs), runs["time_limit"])


def compute_final_gaps(runs: pd.DataFrame) -> pd.Series:
    """Return each run's gap: 0 if it is `optimal`, and infinite without a valid bound."""
    gaps = runs["gap"].clip(lower=0).mask(runs["status"] == "optimal", 0.0)
    return gaps.mask(runs["beaten"]).fillna(np.inf)


def summarize(
    runs: pd.DataFrame, *, by: str | list[str] = "method", shift: float = 1.0
) -> pd.DataFrame:
    """Return counts and shifted geometric means for each method, with the fastest first.

    Args:
        runs: The result of `compare` or `read_results`.
        by: The column or columns to group by.
        shift: The shift of the mean times, in seconds. Node counts are shifted by 100.

    Returns:
        The counts `runs`, `solved`, `best`, `beaten` and `failed`; the means `proof_time`
        (unsolved runs count at their limit), `time` (elapsed, of the runs that did not fail)
        and `nodes` (of the solved runs). Of the runs that did not fail: the arithmetic mean `gap`
        and the `max_gap`, both infinite if a run has no valid bound, and the mean
        `primal_dual_integral` (shifted by 1). `time_spread` and `node_spread` are the largest
        `proof_time` or node count over the seeds and permutations of a problem, divided by the
        smallest; they are geometric means over the problems that a method ran more than once.

    Examples:
        >>> from pyomo_subset.study import compare, make_instance, summarize
        >>> runs = compare({"small": make_instance(30, 5)}, methods="search", progress=False)
        >>> summarize(runs)[["runs", "solved", "failed"]].to_dict("index")
        {'search': {'runs': 1, 'solved': 1, 'failed': 0}}
    """
    group_columns = [by] if isinstance(by, str) else list(by)
    _check_one_run_per_case(runs, group_columns)
    runs = runs.reset_index(drop=True)
    is_failed = runs["status"].isin(FAILURE_STATUSES)
    annotated_runs = runs.assign(
        solved=is_solved(runs),
        failed=is_failed,
        proof_time=compute_proof_times(runs),
        time=runs["time"].mask(is_failed),
        nodes=runs["nodes"].astype(float).where(is_solved(runs)),
        gap=compute_final_gaps(runs).mask(is_failed),
    )
    problem_keys = [runs[name] for name in {"instance", "problem", "method", *group_columns}]
    annotated_runs["time_spread"] = _compute_spreads(
        annotated_runs["proof_time"].mask(is_failed).clip(lower=MIN_TIME_SECONDS), problem_keys
    )
    annotated_runs["node_spread"] = _compute_spreads(
        annotated_runs["nodes"].clip(lower=1), problem_keys
    )

    def create_mean(column: str, column_shift: float) -> tuple[str, Callable[[pd.Series], float]]:
        return column, lambda values: shifted_geometric_mean(values.dropna(), column_shift)

    summary = annotated_runs.groupby(by, sort=False, dropna=False).agg(
        runs=("status", "size"),
        **{name: (name, "sum") for name in ("solved", "best", "beaten", "failed")},
        proof_time=create_mean("proof_time", shift),
        time=create_mean("time", shift),
        nodes=create_mean("nodes", NODE_SHIFT),
        gap=("gap", lambda gaps: gaps.mean()),
        max_gap=("gap", "max"),
        primal_dual_integral=create_mean("primal_dual_integral", 1),
        **{name: create_mean(name, 0) for name in ("time_spread", "node_spread")},
    )
    return summary.sort_values(["proof_time", "time"], kind="stable")


def _compute_spreads(values: pd.Series, keys: list[pd.Series]) -> pd.Series:
    """Return max/min of each group that has several `values`, in the group's first row only."""
    groups = values.groupby(keys, dropna=False)
    is_reported = (groups.cumcount() == 0) & (groups.transform("count") > 1)
    return (groups.transform("max") / groups.transform("min")).where(is_reported)


def performance_profile(runs: pd.DataFrame, *, metric: str = "time") -> pd.DataFrame:
    """Return Dolan and Moré's performance profile, with a column for each method.

    Each row gives, for the ratio in its index, the fraction of cases that a method solved within
    that multiple of the best `metric`. A case is an instance, a goal, a seed and a permutation.

    Args:
        runs: The result of `compare` or `read_results`.
        metric: `"time"`, `"nodes"` or `"primal_dual_integral"`. The integral also ranks the runs
            that are not solved.

    Examples:
        >>> from pyomo_subset.study import compare, make_instance, performance_profile
        >>> instances = {"small": make_instance(30, 5)}
        >>> runs = compare(instances, methods=["search", "stepwise"], progress=False)
        >>> performance_profile(runs).to_dict("index")
        {1.0: {'search': 1.0, 'stepwise': 0.0}}
    """
    if metric not in PROFILE_MINIMA:
        raise create_unknown_name_error("metric", metric, PROFILE_MINIMA)
    is_ranked = ~runs["beaten"] if metric == "primal_dual_integral" else is_solved(runs)
    values = runs[metric].astype(float).clip(lower=PROFILE_MINIMA[metric]).where(is_ranked)
    table = _pivot_by_case(runs, values)
    ratios = table.div(table.min(axis=1), axis=0)
    return _compute_cumulative_fractions(ratios, min_threshold=1.0).rename_axis("ratio")


def gap_profile(runs: pd.DataFrame) -> pd.DataFrame:
    """Return, for each gap in the index, the fraction of cases that a method ended within it.

    A run that has no bound or is `beaten` is within no gap.

    Examples:
        >>> from pyomo_subset.study import compare, gap_profile, make_instance
        >>> instances = {"small": make_instance(30, 5)}
        >>> runs = compare(instances, methods=["search", "stepwise"], progress=False)
        >>> gap_profile(runs).to_dict("index")
        {0.0: {'search': 1.0, 'stepwise': 0.0}}
    """
    gaps = _pivot_by_case(runs, compute_final_gaps(runs))
    return _compute_cumulative_fractions(gaps, min_threshold=0.0).rename_axis("gap")


def _pivot_by_case(runs: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
    _check_one_run_per_case(runs, [])
    pivot_table = runs.assign(measured=values).pivot(
        index=CASE_COLUMNS, columns="method", values="measured"
    )
    return pivot_table[runs["method"].unique()]


def _compute_cumulative_fractions(metrics: pd.DataFrame, min_threshold: float) -> pd.DataFrame:
    values = metrics.to_numpy(dtype=float)
    thresholds = np.unique(np.append(values[np.isfinite(values)], min_threshold))
    counts = [np.searchsorted(np.sort(column), thresholds, side="right") for column in values.T]
    return pd.DataFrame(
        np.transpose(counts) / len(values), index=thresholds, columns=metrics.columns
    )


def _check_one_run_per_case(runs: pd.DataFrame, group_columns: list[str]) -> None:
    if runs.empty:
        raise ValueError("There are no runs to report on.")
    duplicates = runs[runs.duplicated(list({*CASE_COLUMNS, "method", *group_columns}))]
    if len(duplicates):
        duplicate = duplicates.iloc[0]
        raise ValueError(
            f"{duplicate['method']!r} ran more than once on {duplicate['instance']!r}, under "
            "different limits, options, tags or versions. Keep the rows of one setting, as in "
            "runs[runs.time_limit == 60]."
        )
