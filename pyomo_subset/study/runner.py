"""`compare`, the entry point that plans, executes and saves a study."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Mapping
from typing import Any

import pandas as pd

from pyomo_subset.errors import create_unknown_name_error
from pyomo_subset.runtime.options import validate_integer
from pyomo_subset.study.execution.scheduling import execute_runs
from pyomo_subset.study.identity.released import adopt_released_rows
from pyomo_subset.study.methods import (
    MODEL_AXES,
    apply_dc_options,
    create_solver_methods,
    resolve_methods,
)
from pyomo_subset.study.plan import PlannedRun, convert_to_list, plan_runs, validate_positive_number
from pyomo_subset.study.reporting.results import FAILURE_STATUSES, build_results_table
from pyomo_subset.study.run_files import MODEL_FORMATS, save_files
from pyomo_subset.study.store import RunRecord, RunStore, open_store, report_malformed_rows


def compare(
    instances: Mapping[str, Any],
    *,
    criteria: Any = None,
    sizes: Any = None,
    keep: Any = None,
    max_size: Any = None,
    solvers: Any = None,
    formulations: Any = None,
    link: Any = None,
    sos1_size: Any = False,
    big_m: Any = None,
    strengthen: Any = True,
    methods: Any = (),
    seeds: Any = 0,
    threads: Any = 1,
    permutations: int = 1,
    solver_options: Mapping[str, Mapping[str, Any]] | None = None,
    time_limit: float = 60.0,
    node_limit: int | None = None,
    hard_limit: float | None = None,
    memory_limit: float | None = None,
    repeat_for: float = 0.0,
    out: str | os.PathLike[str] | None = None,
    model_format: str | None = None,
    retry: bool = False,
    tag: str | None = None,
    executor: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Run every method on every problem, each run in an isolated process.

    The arguments from `criteria` to `threads` are axes: each takes one value or a list.

    Args:
        instances: Names to `(X, y)`, to `(X, y, options)`, to the path of a `.linereg` file, or to
            a Pyomo model or a function that builds one. An instance's own options may be shared
            options or any of the next four arguments, none of which applies to a model.
        criteria: Criteria to minimise. AIC if neither `sizes` nor `keep` is given.
        sizes: Fixed sizes at which to minimise the RSS or the deviance.
        keep: Rows to keep in trimmed problems, as counts or fractions. It requires `max_size`.
        max_size: Size limits, for criteria and trimmed problems.
        solvers: Solver names, or `{label: settings}` where the settings are `solver`, and any of
            `solver_options`, `formulation` and the four axes after it. By default every installed
            solver, unless only `methods` are given.
        formulations: Names, None for each solver's own choice, or dicts that also fix some of
            the next four axes, such as `{"formulation": "paper", "big_m": 10}`.
        link: `"sos1"` or `"big_m"`.
        sos1_size: Whether the size indicators are declared as an SOS1.
        big_m: Bounds on the coefficients. They do not apply where `link` is `"sos1"`.
        strengthen: Whether to add cuts and a warm start.
        methods: `"search"`, `"stepwise"`, `"stepwise_full"`, `"dc"`, `"dc_paper"`, `"sparse_lts"`,
            functions or `Method`s; or `{name: function}`.
        seeds: Random seeds. A method that takes none is simply repeated.
        threads: The thread count of each run.
        permutations: The number of column orders; the first is the given order.
        solver_options: Each solver's native options, by solver name.
        time_limit: The time limit of each run, in seconds.
        node_limit: The limit on each run's branch-and-bound nodes.
        hard_limit: Seconds after which a run is killed; by default 10% and 10 s later.
        memory_limit: MiB at which a run is killed; by default 80% of the machine's memory.
        repeat_for: Repeat a short call for this many seconds, and report the median time.
        out: A directory or a `.jsonl` file to which each finished run is appended. Runs already
            saved there, with the same data, settings and versions, are not repeated. Each run's
            log is saved beside it.
        model_format: `"lp"`, `"mps"` or `"nl"`, to save the model that each solver received.
        retry: Repeat the saved runs that failed, and replace their rows.
        tag: Text that is saved with each run. Runs under another tag are not reused.
        executor: A `concurrent.futures.Executor` or a Dask `Client`.
        progress: Whether to show a progress bar; by default, on a terminal or in a notebook.
        **options: Shared options for every instance, such as `include`, `ridge` or `family`.
            With a DC method, also the iteration options of `dc_lts`, such as `standardize`.

    Returns:
        One row for each run. After Ctrl-C, the finished ones, with `attrs["interrupted"]` true.

    Examples:
        >>> from pyomo_subset.study import compare, make_instance
        >>> runs = compare({"small": make_instance(30, 5)}, methods="search", progress=False)
        >>> runs[["instance", "method", "status"]].to_numpy().tolist()
        [['small', 'search', 'optimal']]
    """
    axes = {"criteria": criteria, "sizes": sizes, "keep": keep, "max_size": max_size}
    model_values = (formulations, link, sos1_size, big_m, strengthen)
    model_axes = {
        axis: convert_to_list(value) for axis, value in zip(MODEL_AXES, model_values, strict=True)
    }
    additional_methods = resolve_methods(
        methods if isinstance(methods, Mapping) else convert_to_list(methods or ())
    )
    if solvers is None:
        solvers = (
            []
            if additional_methods and model_values == (None, None, False, None, True)
            else _list_installed_solvers()
        )
    all_methods = [
        *create_solver_methods(convert_to_list(solvers), model_axes, solver_options),
        *apply_dc_options(additional_methods, options),
    ]
    seeds = [validate_integer("seeds", seed) for seed in convert_to_list(seeds)]
    threads = [
        validate_integer("threads", thread_count, 1) for thread_count in convert_to_list(threads)
    ]
    if not (all_methods and seeds and threads):
        raise ValueError("The study has no runs: solvers, methods or another axis is empty.")
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"executor must be an Executor or a Dask Client; got {executor!r}.")
    planned_runs = plan_runs(
        instances,
        all_methods,
        axes | options,
        seeds,
        threads,
        validate_integer("permutations", permutations, 1),
        _validate_file_options(out, model_format),
        tag=None if tag is None else str(tag),
        **_validate_limits(time_limit, node_limit, hard_limit, memory_limit, repeat_for),
    )

    with open_store(out) as store:
        with report_malformed_rows(store.path):
            if store.rows:
                # Before the runs, whose results would otherwise be tabulated with these rows.
                build_results_table(store.rows.values(), results_path=store.path)
            adopt_released_rows(planned_runs, store)
            pending_runs = [run for run in planned_runs if not _is_complete(run, store, retry)]
        lost_rows, is_interrupted = _execute_and_save_runs(
            pending_runs, len(planned_runs), store, executor, progress
        )
    rows = lost_rows | store.rows
    table = build_results_table(
        (rows[run.row["run"]] for run in planned_runs if run.row["run"] in rows),
        store.rows.values(),
        store.path,
    )
    table.attrs["interrupted"] = is_interrupted
    if is_interrupted or lost_rows:
        cause = "The study was interrupted" if is_interrupted else "The executor lost runs"
        completed_count = (table["status"] != "lost").sum()
        remedy = " Run it again to resume." if out is not None else ""
        warnings.warn(
            f"{cause}: {completed_count} of {len(planned_runs)} runs are complete.{remedy}",
            stacklevel=2,
        )
    return table


def _is_complete(run: PlannedRun, store: RunStore, retry: bool) -> bool:
    """Return whether `store` has a row for `run` that is not to be repeated."""
    row = store.rows.get(run.row["run"])
    if row is None:
        return False
    if row["status"] in FAILURE_STATUSES:
        # Always retry unavailable solvers: the check is cheap, and a licence may now exist.
        return not retry and row["status"] != "unavailable"
    return run.row["model_format"] in (None, row.get("model_format"))


def _execute_and_save_runs(
    pending_runs: list[PlannedRun],
    total_count: int,
    store: RunStore,
    executor: Any,
    progress: bool | None,
) -> tuple[dict[str, RunRecord], bool]:
    """Execute and save `pending_runs`. Return the lost rows, and whether Ctrl-C was pressed."""
    from tqdm.auto import tqdm

    lost_rows = {}
    is_progress_disabled = None if progress is None else not progress
    with (
        tqdm(
            total=total_count,
            initial=total_count - len(pending_runs),
            unit="run",
            disable=is_progress_disabled,
        ) as progress_bar,
        contextlib.closing(execute_runs(pending_runs, executor)) as rows,
    ):
        try:
            for row in rows:
                if row["status"] == "lost":
                    lost_rows[row["run"]] = row
                else:
                    store.add_row(save_files(row, store.path))
                progress_bar.set_postfix_str(
                    f"{row['instance']}, {row['method']}: {row['status']}", False
                )
                progress_bar.update()
        except KeyboardInterrupt:
            return lost_rows, True
    return lost_rows, False


def _validate_file_options(out: Any, model_format: Any) -> dict[str, Any]:
    if model_format not in (None, *MODEL_FORMATS):
        raise create_unknown_name_error("model_format", model_format, MODEL_FORMATS)
    if model_format and out is None:
        raise ValueError("model_format requires out, the directory for the model files.")
    return {"saves_files": out is not None, "model_format": model_format}


def _validate_limits(
    time_limit: Any, node_limit: Any, hard_limit: Any, memory_limit: Any, repeat_for: Any
) -> dict[str, Any]:
    time_limit = validate_positive_number("time_limit", time_limit, "seconds")
    if hard_limit is None:
        hard_limit = 1.1 * time_limit + 10
    elif validate_positive_number("hard_limit", hard_limit, "seconds") < time_limit:
        raise ValueError(f"hard_limit={hard_limit} is below time_limit={time_limit}; increase it.")
    if memory_limit is not None:
        memory_limit = validate_positive_number(
            "memory_limit", memory_limit, "MiB", lower_bound=64, upper_bound=1e8
        )
    return {
        "time_limit": time_limit,
        "node_limit": None if node_limit is None else validate_integer("node_limit", node_limit, 1),
        "hard_limit": float(hard_limit),
        "memory_limit": memory_limit,
        "repeat_for": validate_positive_number("repeat_for", repeat_for, "seconds")
        if repeat_for
        else 0.0,
    }


def _list_installed_solvers() -> list[str]:
    from pyomo_subset.solving import installed_solvers

    return list(installed_solvers())
