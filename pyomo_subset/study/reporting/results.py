"""Conversion of rows to a DataFrame, with the columns that compare runs of one problem."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from pyomo_subset.runtime.precision import OPTIMALITY_TOLERANCE
from pyomo_subset.study.reporting import traces
from pyomo_subset.study.store import (
    RunRecord,
    load_rows,
    report_malformed_rows,
    resolve_results_path,
)

FAILURE_STATUSES = (
    "timeout",
    "memory_limit",
    "crashed",
    "unavailable",
    "unsupported",
    "error",
    "lost",
)
# For a model's own objective: ten times the tolerance of `solve`, which feasibility also has.
_RELATIVE_TOLERANCE = 1e-5
_ABSOLUTE_TOLERANCE = 1e-9

COLUMN_DTYPES = {
    "instance": object,
    "criterion": object,
    "fixed_size": "Int64",
    "keep": object,
    "max_size": "Int64",
    "method": object,
    "seed": "Int64",
    "status": object,
    "value": float,
    "bound": float,
    "gap": float,
    "rss": float,
    "size": "Int64",
    "selected": object,
    "nodes": "Int64",
    "time": float,
    "build_time": float,
    "solve_time": float,
    "wall_time": float,
    "calls": "Int64",
    "peak_memory": float,
    "message": object,
    "details": object,
    "solver": object,
    "formulation": object,
    "link": object,
    "sos1_size": object,
    "big_m": float,
    "strengthen": object,
    "cuts": object,
    "options": object,
    "threads": "Int64",
    "time_limit": float,
    "memory_limit": float,
    "tag": object,
    "versions": object,
    "machine": object,
    "finished": object,
    "problem": object,
    "run": object,
    "permutation": "Int64",
    "sense": object,
    "n": "Int64",
    "p": "Int64",
    "variable_count": "Int64",
    "constraint_count": "Int64",
    "rounds": "Int64",
    "iterations": "Int64",
    "node_limit": "Int64",
    "solver_version": object,
    "trace": object,
    "log_file": object,
    "model_file": object,
    "family": object,
}


def read_results(out: str | os.PathLike[str]) -> pd.DataFrame:
    """Return every run saved at `out`, as `compare` does. The study may still be running.

    Examples:
        >>> import tempfile
        >>> from pyomo_subset.study import compare, make_instance, read_results
        >>> instances = {"small": make_instance(30, 5)}
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     _ = compare(instances, methods="search", out=directory, progress=False)
        ...     read_results(directory)["status"].tolist()
        ['optimal']
    """
    path = resolve_results_path(out).resolve()
    rows = load_rows(path)[0].values()
    with report_malformed_rows(path):
        return build_results_table(rows, results_path=path)


def build_results_table(
    rows: Iterable[RunRecord],
    reference_rows: Iterable[RunRecord] = (),
    results_path: Path | None = None,
) -> pd.DataFrame:
    """Return `rows` as a typed DataFrame, compared with each other and with `reference_rows`.

    `best` marks a run that reached the best value known for its problem. `beaten` marks one
    that claims an optimum or a bound which another run's model disproves. The saved
    paths of files are relative to the directory of `results_path`.
    """
    requested_rows = list(rows)
    all_rows = [*requested_rows, *reference_rows]
    table = pd.DataFrame(
        {
            name: pd.Series([row.get(name) for row in all_rows], dtype=dtype)
            for name, dtype in COLUMN_DTYPES.items()
        }
    )
    table["permutation"] = table["permutation"].fillna(0)
    signs, best_values = traces.get_signs(table), traces.find_best_values(table)
    is_criterion = table["sense"].isna()
    tolerances = (_RELATIVE_TOLERANCE * best_values.abs() + _ABSOLUTE_TOLERANCE).mask(
        is_criterion, OPTIMALITY_TOLERANCE
    )
    threshold = best_values + tolerances
    claimed_bounds = table["bound"].mask(
        is_criterion & (table["status"] == "optimal"), table["value"]
    )
    column_index = table.columns.get_loc("status") + 1
    table.insert(column_index, "beaten", signs * claimed_bounds > threshold)
    table.insert(column_index, "best", signs * table["value"] <= threshold)
    records = table[["trace", "nodes"]].to_dict("records")
    table["root_bound"] = pd.Series(map(traces.find_root_bound, records), dtype=float)
    table["time_to_best"] = pd.Series(
        map(traces.find_time_to_best, records, tolerances), dtype=float
    )
    table["primal_dual_integral"] = traces.compute_primal_dual_integrals(table)
    if results_path is not None:
        for name in ("log_file", "model_file"):
            paths = [path and str(results_path.parent / path) for path in table[name]]
            table[name] = pd.Series(paths, dtype=object)
    return table.iloc[: len(requested_rows)].copy()
