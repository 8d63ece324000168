"""Recognition of the runs that version 0.1.0 saved, whose digests were computed differently.

Its digest of a built-in method covered that version's bytecode, so those runs are recognised by
their saved columns. Its digest of a user's function is recomputed here; that encoding is frozen.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import pickle
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle

from pyomo_subset.study.credentials import is_credential_name
from pyomo_subset.study.environment import get_package_versions
from pyomo_subset.study.identity.fingerprint import compute_fingerprint, generate_chunks
from pyomo_subset.study.identity.references import list_code_objects
from pyomo_subset.study.methods import NAMED_METHODS, format_method_name
from pyomo_subset.study.models import ModelInstance
from pyomo_subset.study.outcomes import convert_to_json
from pyomo_subset.study.plan import PlannedRun
from pyomo_subset.study.run import RunSpecification
from pyomo_subset.study.store import RunRecord, RunStore

_KEY_COLUMNS = ("instance", "method", "seed", "threads", "tag", "time_limit", "memory_limit")
_LIMIT_NAMES = ("time_limit", "hard_limit", "memory_limit", "repeat_for", "tag")


def adopt_released_rows(planned_runs: list[PlannedRun], store: RunStore) -> None:
    """Index each released row of `store` by the digest of the planned run that it completes.

    Every planned run of a released problem takes that problem's digest, so that `best`, `beaten`
    and the profiles compare the new runs with the saved ones.
    """
    rows_by_problem = defaultdict(list)
    for row in store.rows.values():
        if "permutation" not in row:
            rows_by_problem[row.get("problem")].append(row)
    if not rows_by_problem:
        return
    problem_digests: dict[str, str] = {}
    new_digests = {}
    for run in planned_runs:
        specification, problem = run.specification, run.row["problem"]
        if isinstance(run.data, ModelInstance):
            continue
        if problem not in problem_digests:
            options = _convert_to_released_options(run.data[0], specification.options)
            data_digest = _compute_released_digest(run.data, options)
            problem_digests[problem] = _compute_released_digest(data_digest, specification.goal)
        for row in rows_by_problem.get(problem_digests[problem], ()):
            run.row["problem"] = row["problem"]
            if run.row["run"] not in store.rows and _is_same_run(run, row):
                new_digests[row["run"]] = run.row["run"]
    store.rows = {new_digests.get(digest, digest): row for digest, row in store.rows.items()}


def _convert_to_released_options(X: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the options that meant the same when `requires` replaced a formula's hierarchy.

    If none did, they keep the key `hierarchy`, which no released study has.
    """
    requires = options.get("requires")
    hierarchy = options.get("hierarchy", "strong" if isinstance(X, str) else None)
    other_options = {name: value for name, value in options.items() if name != "hierarchy"}
    if hierarchy is None and "hierarchy" in options:
        return other_options | {"requires": requires or {}}
    if hierarchy is None or (hierarchy == "strong" and isinstance(X, str) and requires is None):
        return other_options
    return other_options | {"hierarchy": hierarchy}


def _is_same_run(run: PlannedRun, row: RunRecord) -> bool:
    specification, method = run.specification, run.specification.method
    if specification.permutation or specification.node_limit:
        return False
    if any(row.get(name) != run.row[name] for name in _KEY_COLUMNS):
        return False
    saved_versions = row.get("versions", {})
    versions = {
        name: saved_versions.get(name) if name == "pyomo_subset" else version
        for name, version in get_package_versions(run.row["solver"]).items()
    }
    if not method.is_built_in:
        return row["run"] == _compute_released_digest(
            *(row[column] for column in ("instance", "problem", "seed", "threads")),
            _compute_released_digest(method),
            {name: getattr(specification, name) for name in _LIMIT_NAMES},
            versions,
        )
    # A label does not determine the settings, as a generated name does.
    is_unlabelled = method == NAMED_METHODS.get(method.name) or (
        method.is_exact and method.name == format_method_name(method.settings)
    )
    return (
        is_unlabelled
        and versions.items() <= saved_versions.items()
        and _has_same_solver_options(specification, row)
        and _is_consistent_with_limits(specification, row)
    )


def _has_same_solver_options(specification: RunSpecification, row: RunRecord) -> bool:
    """Compare the options; of a credential only the name, because its value was not saved."""
    options = convert_to_json(specification.method.settings.get("solver_options", {}))
    saved_options = row.get("options", {}).get("solver_options", {})
    return options.keys() == saved_options.keys() and all(
        value == options[name] or (value == "hidden" and is_credential_name(name))
        for name, value in saved_options.items()
    )


def _is_consistent_with_limits(specification: RunSpecification, row: RunRecord) -> bool:
    """Return whether `row` could result from `hard_limit` and `repeat_for`, which it omits."""
    if row["status"] == "timeout":
        return row["wall_time"] >= specification.hard_limit
    if row.get("calls") == 1:
        return row["time"] >= min(specification.repeat_for, specification.time_limit / 2)
    return row.get("calls") is None or specification.repeat_for > 0


def _compute_released_digest(*values: Any) -> str:
    return compute_fingerprint(*values, encode_object=_generate_object_chunks)


def _generate_object_chunks(value: Any, ancestor_ids: tuple[int, ...]) -> Iterator[Any]:
    if isinstance(value, str | bytes | int | float | os.PathLike):
        yield repr(value)
    elif (components := _list_components(value)) is not None:
        yield f"{type(value).__name__}:{len(components)}"
        for component in components:
            yield from generate_chunks(
                component, (*ancestor_ids, id(value)), _generate_object_chunks
            )
    else:
        try:
            yield cloudpickle.dumps(value, protocol=pickle.HIGHEST_PROTOCOL)
        except (TypeError, pickle.PicklingError):
            yield repr(value)


def _list_components(value: Any) -> list[Any] | None:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: repr(item[0]))
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = value.__defaults__, value.__kwdefaults__
        return [value.__code__, *defaults, cells, list(_generate_globals(value))]
    if isinstance(value, type):
        return [value.__qualname__, *filter(inspect.isfunction, [vars(value).get("__call__")])]
    if dataclasses.is_dataclass(value):
        return [type(value), *(getattr(value, field.name) for field in dataclasses.fields(value))]
    return None


def _generate_globals(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the globals that `function` names; another module's definitions by name only."""
    code_objects = list_code_objects(function.__code__)
    for name in sorted({name for code in code_objects for name in code.co_names}):
        if (item := function.__globals__.get(name)) is not None:
            is_definition = inspect.isroutine(item) or inspect.isclass(item)
            is_external = is_definition and item.__module__ != function.__module__
            yield name, item.__qualname__ if is_external else item
