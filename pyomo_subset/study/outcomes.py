"""Conversion of a method's result to the columns of its run, in the same units for every method."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pyomo_subset.errors import create_unknown_name_error
from pyomo_subset.problem.objective import LossOptions, compute_log_loss
from pyomo_subset.problem.problem import build_problem, load_search_inputs
from pyomo_subset.problem.trimmed import load_trimmed_problem
from pyomo_subset.problem.wide.problem import build_wide_problem
from pyomo_subset.results.result import Result
from pyomo_subset.results.trace import complete_trace
from pyomo_subset.results.trimmed import TrimmedFit
from pyomo_subset.runtime.progress import TracePoint
from pyomo_subset.search.backend import should_use_wide_search
from pyomo_subset.study.models import list_regression_blocks
from pyomo_subset.study.permutations import RunInputs
from pyomo_subset.study.store import RunRecord

RESULT_STATUSES = ("optimal", "time_limit", "node_limit", "interrupted", "feasible")
METHOD_STATUSES = (*RESULT_STATUSES, "unavailable", "unsupported")
_FLOAT_FIELDS = ("value", "bound", "gap", "rss", "time", "build_time", "solve_time")
_INTEGER_FIELDS = ("size", "nodes", "rounds", "iterations", "variable_count", "constraint_count")
RESULT_FIELDS = (
    *("status", *_FLOAT_FIELDS, *_INTEGER_FIELDS, "selected", "trace"),
    *("message", "details", "versions", "solver", "formulation", "link", "cuts"),
)


def parse_result(
    result: Any, goal: Mapping[str, Any], inputs: RunInputs, is_built_in: bool
) -> RunRecord:
    """Return the columns for a method's `result`. The subset of a user's method is refitted."""
    row = _read_model_result(result, *inputs.arguments) if "model" in goal else _read_fields(result)
    if row["status"] not in METHOD_STATUSES:
        raise create_unknown_name_error("the method's status", row["status"], METHOD_STATUSES)
    row["trace"] = _read_trace(row.get("trace"))
    if "keep" in goal and row.get("rss") is not None:
        row |= _remove_size_penalty(row, getattr(result, "n", None) or _count_kept(goal, inputs))
    elif goal.keys() & {"criterion", "size"} and not is_built_in and row["selected"] is not None:
        row |= _refit_subset(row["selected"], goal, inputs)
    row["selected"] = inputs.restore_names(row["selected"])
    if getattr(result, "converged", None) is False and row["status"] == "feasible":
        row["message"] = "The iteration did not converge within max_iter."
    for names, convert in ((_FLOAT_FIELDS, float), (_INTEGER_FIELDS, int)):
        row |= {name: None if row.get(name) is None else convert(row[name]) for name in names}
    if row["gap"] is None and row["value"] is not None and row["bound"] is not None:
        row["gap"] = max(0.0, row["value"] - row["bound"])
    return row


def build_trace_columns(row: RunRecord, time_scale: float) -> dict[str, list[float]] | None:
    """Return the trace of `row` by column. It is monotone, and ends at the row's own values."""
    if row["value"] is None:
        return None
    sign = -1 if row.get("sense") == "maximize" else 1
    bound = -math.inf if row["bound"] is None else sign * row["bound"]
    final_point = TracePoint(row["time"], sign * row["value"], bound, row["nodes"] or 0)
    points = [
        TracePoint(min(time * time_scale, row["time"]), sign * incumbent, sign * dual_bound, nodes)
        for time, incumbent, dual_bound, nodes in row["trace"]
    ]
    completed_points = complete_trace(points, 0.0, final_point)
    times, incumbents, bounds, node_counts = zip(*completed_points, strict=True)
    return {
        "time": list(times),
        "incumbent": [sign * value for value in incumbents],
        "bound": [sign * value for value in bounds],
        "nodes": list(node_counts),
    }


def measure_dimensions(goal: Mapping[str, Any], inputs: RunInputs) -> RunRecord:
    """Return `n`, the complete rows, and `p`, the encoded columns; for a model, over its Blocks."""
    if "model" in goal:
        blocks = list_regression_blocks(*inputs.arguments)
        return {
            "n": sum(len(getattr(block, "rows", ())) or block.problem.design.n for block in blocks),
            "p": sum(len(block.coef) for block in blocks),
        }
    # The run itself reports invalid data, unless a user's method accepts them.
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        X, y = inputs.arguments
        is_wide = partial(
            should_use_wide_search, loss_options=LossOptions.from_options(inputs.options)
        )
        dataset = load_search_inputs(X, y, inputs.options, None, is_wide)[0]
        return dict(zip("np", dataset.X.shape, strict=True))
    return {}


def convert_to_json(value: Any) -> Any:
    """Return `value` in JSON types; an object of any other type becomes its text."""
    if isinstance(value, Mapping):
        return {str(name): convert_to_json(item) for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [convert_to_json(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _read_fields(result: Any) -> RunRecord:
    if not isinstance(result, Mapping):
        return {name: getattr(result, name, None) for name in RESULT_FIELDS}
    for name in result.keys() - set(RESULT_FIELDS):
        raise create_unknown_name_error("the method's result", name, RESULT_FIELDS)
    return {**dict.fromkeys(RESULT_FIELDS), "status": "feasible", **result}


def _read_trace(trace: Any) -> list[TracePoint]:
    """Return the points of a DataFrame, a dict of columns or a list of rows."""
    table = pd.DataFrame(trace, columns=list(TracePoint._fields)).astype(float)
    table = table.fillna({"incumbent": math.inf, "bound": -math.inf, "nodes": 0})
    if not (table["time"].ge(0).all() and table["time"].is_monotonic_increasing):
        raise ValueError("The method's trace needs a column 'time' of non-decreasing seconds.")
    return list(map(TracePoint._make, table.astype({"nodes": int}).itertuples(index=False)))


def _read_model_result(result: Any, model: Any) -> RunRecord:
    """Return the columns in criterion points if a loss is the objective, or else in its units."""
    import pyomo.environ as pyo

    from pyomo_subset.solving import read_fit

    if not isinstance(result, Result):
        raise TypeError(
            f"A method on a model must return the result of solve; got a {type(result).__name__}."
        )
    fits = {block.name: read_fit(block, result) for block in list_regression_blocks(model)}
    row = _read_fields(result) | {"size": sum(fit.size for fit in fits.values())}
    row["selected"] = {name: fit.selected for name, fit in fits.items()}
    if len(fits) == 1:
        (fit,) = fits.values()
        row |= {"selected": fit.selected, "rss": fit.rss}
    # Only the Block whose loss is the objective has a trace.
    objective_fit = next((fit for fit in fits.values() if fit.trace_points), None)
    if objective_fit is None:
        objective = next(model.component_data_objects(pyo.Objective, active=True))
        sense = "minimize" if objective.is_minimizing() else "maximize"
        return row | {"value": result.objective, "sense": sense}
    row |= {name: getattr(objective_fit, name) for name in ("value", "bound", "gap")}
    row |= {"trace": list(objective_fit.trace_points), "criterion": objective_fit.criterion}
    if isinstance(objective_fit, TrimmedFit):
        row |= _remove_size_penalty(row | {"rss": objective_fit.rss}, objective_fit.n)
    return row


def _count_kept(goal: Mapping[str, Any], inputs: RunInputs) -> int:
    X, y = inputs.arguments
    problem = load_trimmed_problem(X, y, goal["max_size"], inputs.options)
    return problem.resolve_keep_count(goal["keep"])


def _remove_size_penalty(row: RunRecord, keep_count: int) -> RunRecord:
    """Return `value`, `bound` and `trace` of a trimmed problem, whose objective is the RSS."""
    if row["value"] == -math.inf:
        return {}
    value = compute_log_loss(keep_count, row["rss"])
    if row["value"] is None or value == -math.inf:
        return {"value": value}
    penalty = row["value"] - value
    return {
        "value": value,
        "bound": None if row["bound"] is None else row["bound"] - penalty,
        "trace": [
            point._replace(incumbent=point.incumbent - penalty, bound=point.bound - penalty)
            for point in row["trace"]
        ],
    }


def _refit_subset(selected: Any, goal: Mapping[str, Any], inputs: RunInputs) -> RunRecord:
    """Return the value, RSS or deviance, and size of the fit on `selected`."""
    X, y = inputs.arguments
    options = {**inputs.options, "max_size": goal.get("max_size")}
    loss_options = LossOptions.from_options(options)
    is_wide = partial(should_use_wide_search, loss_options=loss_options)
    dataset, constraints = load_search_inputs(X, y, options, goal.get("size"), is_wide)
    build = build_wide_problem if is_wide(dataset.X.shape) else build_problem
    problem = build(dataset, constraints, goal.get("criterion", "aic"), loss_options)
    terms, selected_terms = problem.schema.terms, set(selected)
    for name in selected_terms - set(terms):
        raise create_unknown_name_error("selected", name, terms)
    mask = np.array([term in selected_terms for term in terms], dtype=bool)
    if not problem.is_feasible_subset(mask):
        raise ValueError(
            f"The subset {list(selected)} violates the selection constraints or the size."
        )
    fit, size = problem.fit_subset(mask), problem.compute_size(mask)
    value = problem.objective.compute_value(fit.rss, size)
    return {"value": value, "rss": problem.design.remove_ridge_term(fit).rss, "size": size}
