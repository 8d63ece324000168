"""Expansion of the arguments of `compare` into a list of runs."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from pyomo_subset.data.request import resolve_data_argument
from pyomo_subset.errors import create_unknown_name_error
from pyomo_subset.problem.criteria import create_unsupported_loss_error, get_criterion_name
from pyomo_subset.problem.objective import LossOptions
from pyomo_subset.problem.problem import SharedOptions
from pyomo_subset.runtime.options import validate_integer
from pyomo_subset.study.environment import get_package_versions
from pyomo_subset.study.identity.fingerprint import compute_fingerprint
from pyomo_subset.study.identity.libraries import compute_source_digests, get_library_digest
from pyomo_subset.study.identity.module_state import ModuleState, capture_module_state
from pyomo_subset.study.identity.references import DeferredImport
from pyomo_subset.study.instances import Instance, read_linereg
from pyomo_subset.study.methods import Method
from pyomo_subset.study.models import PERMUTATION_PARAMETER, ModelInstance, is_pyomo_model
from pyomo_subset.study.run import RunSpecification
from pyomo_subset.study.store import RunRecord

GOAL_AXES = ("criteria", "sizes", "keep", "max_size")
_OTHER_AXES = ("solvers", "formulations", "methods", "seeds", "permutations")
_ARGUMENTS_BY_GOAL = {
    "criterion": "criteria with (X, y) instances",
    "size": "sizes with (X, y) instances",
    "keep": "keep and max_size with (X, y) instances",
    "model": "a model as an instance",
}


@dataclass(frozen=True)
class PlannedRun:
    """A run's specification, data and initial row, which has the digests `problem` and `run`."""

    specification: RunSpecification
    data: tuple[Any, Any] | ModelInstance
    row: RunRecord


class _Problem(NamedTuple):
    """An instance with one of its goals."""

    data: tuple[Any, Any] | ModelInstance
    options: Mapping[str, Any]
    goal: Mapping[str, Any]
    digest: str
    module_state: ModuleState


def convert_to_list(value: Any) -> list[Any]:
    """Return the axis `value` as a list; a scalar becomes a list of one item."""
    is_scalar = isinstance(value, str | Mapping) or not isinstance(value, Iterable)
    values = [value] if is_scalar else list(value)
    return [item.item() if isinstance(item, np.generic) else item for item in values]


def validate_positive_number(
    option_name: str, value: Any, unit: str, lower_bound: float = 0, upper_bound: float = 1e9
) -> float:
    """Return `value` as a float in (`lower_bound`, `upper_bound`], or raise ValueError."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not lower_bound < float(value) <= upper_bound
    ):
        raise ValueError(
            f"{option_name} must be a number of {unit} above {lower_bound:g} "
            f"and at most {upper_bound:g}; got {value!r}."
        )
    return float(value)


def plan_runs(
    instances: Mapping[str, Any],
    methods: list[Method],
    options: Mapping[str, Any],
    seeds: list[int],
    thread_counts: list[int],
    permutation_count: int = 1,
    file_options: Mapping[str, Any] | None = None,
    **limits: Any,
) -> list[PlannedRun]:
    """Return the distinct runs.

    `options` holds the `GOAL_AXES` and the shared options. `file_options` say which files a run
    writes; unlike `limits`, they are no part of its digest.
    """
    if not isinstance(instances, Mapping) or not instances:
        raise TypeError('instances must be a dict with at least one entry, like {"name": (X, y)}.')
    get_library_digest.cache_clear()
    methods_by_name: dict[str, Method] = {}
    for method in methods:
        if methods_by_name.setdefault(method.name, method) != method:
            raise ValueError(f"Two methods are named {method.name!r}; method names must be unique.")
    references = {name: _list_references(method) for name, method in methods_by_name.items()}
    digests = {name: compute_fingerprint(*values) for name, values in references.items()}
    method_states = {name: capture_module_state(values) for name, values in references.items()}
    if all(map(_is_model_source, instances.values())):
        for option_name in (name for name, value in options.items() if value is not None):
            raise TypeError(
                f"{option_name} does not apply to a model, which has its own objective and "
                "options. Remove it, or pass it to the model's Block."
            )
    planned_runs = {}
    for name, instance in instances.items():
        for problem, seed, permutation, method, thread_count in itertools.product(
            _generate_problems(name, instance, options, permutation_count),
            seeds,
            range(permutation_count),
            methods_by_name.values(),
            thread_counts,
        ):
            if problem.goal.keys().isdisjoint(method.goals):
                continue
            specification = RunSpecification(
                instance_name=str(name),
                goal=problem.goal,
                options=problem.options,
                method=method,
                seed=seed,
                permutation=permutation,
                threads=thread_count,
                module_states=(method_states[method.name], problem.module_state),
                **limits,
                **(file_options or {}),
            )
            row = specification.build_initial_row() | {"problem": problem.digest}
            row["run"] = compute_fingerprint(
                *(row[key] for key in ("instance", "problem", "seed", "permutation", "threads")),
                *(digests[method.name], limits, get_package_versions(row["solver"])),
                _compute_import_digests(specification),
            )
            planned_runs[row["run"]] = PlannedRun(specification, problem.data, row)
    _check_nothing_is_unused(planned_runs.values(), instances, methods_by_name)
    return list(planned_runs.values())


def _check_nothing_is_unused(
    planned_runs: Iterable[PlannedRun], instances: Mapping[str, Any], methods: Mapping[str, Method]
) -> None:
    specifications = [run.specification for run in planned_runs]
    for name in methods.keys() - {item.method.name for item in specifications}:
        raise ValueError(
            f"The method {name!r} supports none of the goals: pass "
            f"{' or '.join(_ARGUMENTS_BY_GOAL[goal] for goal in methods[name].goals)}."
        )
    model_names = {str(name) for name, item in instances.items() if _is_model_source(item)}
    for name in model_names - {item.instance_name for item in specifications}:
        raise ValueError(f"No method takes the model {name!r}: pass solvers, or methods='search'.")


def _is_model_source(instance: Any) -> bool:
    return is_pyomo_model(instance) or callable(instance)


def _generate_problems(
    name: str, instance: Any, options: Mapping[str, Any], permutation_count: int
) -> Iterator[_Problem]:
    if _is_model_source(instance):
        model = ModelInstance.create(name, instance)
        if permutation_count > 1 and not model.is_permutable:
            raise ValueError(
                f"permutations cannot reorder the Blocks of the instance {name!r}. Pass a function "
                f"that takes {PERMUTATION_PARAMETER} and builds them on {PERMUTATION_PARAMETER}(X)."
            )
        module_state = capture_module_state(None if is_pyomo_model(instance) else instance)
        yield _Problem(model, {}, {"model": True}, model.digest, module_state)
        return
    is_formula = isinstance(instance, str) and options.get("data") is not None
    (X, y), instance_options = _unpack_instance(name, (instance, None) if is_formula else instance)
    shared_options = {**options, **instance_options}
    table = shared_options.pop("data", None)
    data = (X, y if table is None else resolve_data_argument(X, y, table))
    goals = _build_goals(**{axis: shared_options.pop(axis, None) for axis in GOAL_AXES})
    for option_name in shared_options.keys() - SharedOptions.__annotations__.keys():
        valid_names = [*GOAL_AXES, *SharedOptions.__annotations__, *_OTHER_AXES]
        raise TypeError(str(create_unknown_name_error("option", option_name, valid_names)))
    shared_options = _normalize_loss_options(shared_options, goals)
    # The digest depends on the order of a dict's columns, but not on that of the options.
    ordered_data = tuple(list(part.items()) if type(part) is dict else part for part in data)
    data_digest = compute_fingerprint(ordered_data, shared_options)
    if isinstance(X, str) and shared_options.get("requires") is not None:
        # In version 0.1.0, these same options replaced the formula's hierarchy.
        data_digest = compute_fingerprint(data_digest, "requires adds to hierarchy")
    for goal in goals:
        digest = compute_fingerprint(data_digest, goal)
        module_state = capture_module_state(goal.get("criterion"))
        yield _Problem(data, shared_options, goal, digest, module_state)


def _normalize_loss_options(options: dict[str, Any], goals: list[dict[str, Any]]) -> dict[str, Any]:
    """Validate the `LossOptions`, and omit their defaults, which must not change a digest."""
    loss_options = LossOptions.from_options(options)
    if (option := loss_options.find_active_option()) and any("keep" in goal for goal in goals):
        raise create_unsupported_loss_error(option)
    values = vars(loss_options)
    omitted_names = {*values, *(["offset"] if options.get("offset") is None else [])}
    other_options = {name: value for name, value in options.items() if name not in omitted_names}
    return other_options | {name: value for name, value in values.items() if value}


def _list_references(method: Method) -> list[Any]:
    """Return the method, and the module that its `preload` names."""
    return [method, DeferredImport(method.preload.partition(":")[0]) if method.preload else None]


def _compute_import_digests(specification: RunSpecification) -> list[bytes]:
    """Hash the user's source files, unless the run restores the caller's module state."""
    if specification.restores_modules:
        return []
    return compute_source_digests(
        key[0] for state in specification.module_states for key in state.attributes
    )


def _unpack_instance(name: str, instance: Any) -> tuple[tuple[Any, Any], Mapping[str, Any]]:
    if isinstance(instance, str | os.PathLike):
        return read_linereg(instance), {}
    if isinstance(instance, Instance):
        return (instance.X, instance.y), {}
    match instance:
        case (X, y):
            return (X, y), {}
        case (X, y, Mapping() as options):
            return (X, y), options
    raise TypeError(
        f"The instance {name!r} must be (X, y), (X, y, options), the path of a .linereg file, "
        f"a Pyomo model or a function that builds one, not a {type(instance).__name__}."
    )


def _build_goals(criteria: Any, sizes: Any, keep: Any, max_size: Any) -> list[dict[str, Any]]:
    if criteria is None and sizes is None and keep is None:
        criteria = "aic"
    if keep is not None and max_size is None:
        raise ValueError(
            "keep requires max_size in a study, so that every method has the same goal."
        )
    criteria, sizes, keep = (
        [] if axis is None else convert_to_list(axis) for axis in (criteria, sizes, keep)
    )
    size_limits = [
        {} if size_limit is None else {"max_size": validate_integer("max_size", size_limit)}
        for size_limit in convert_to_list(max_size)
    ]
    criteria = [
        get_criterion_name(name, allows_cp=True) if isinstance(name, str) else name
        for name in criteria
    ]
    for criterion in criteria:
        if isinstance(criterion, Real):
            raise TypeError(
                "criteria must not contain numbers; nest a list of penalties in a list."
            )
    for keep_value in keep:
        validate_positive_number("keep", keep_value, "rows, or a fraction of them,")
    goals = [
        *(
            {"criterion": criterion} | size_limit
            for criterion in criteria
            for size_limit in size_limits
        ),
        *({"size": validate_integer("sizes", size)} for size in sizes),
        *({"keep": keep_value} | size_limit for keep_value in keep for size_limit in size_limits),
    ]
    if not goals:
        raise ValueError("The study has no runs: criteria, sizes or keep is empty.")
    return goals
