"""One run of a study: its specification, its measurement and its row."""

from __future__ import annotations

import pkgutil
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from pyomo_subset.errors import SolverUnavailableError, UnsupportedModelError
from pyomo_subset.problem.criteria import get_criterion_name
from pyomo_subset.problem.objective import LossOptions
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.search.backend import should_use_wide_search
from pyomo_subset.study import environment, models, outcomes
from pyomo_subset.study.credentials import (
    find_setting_secrets,
    redact_json,
    redact_logs,
    redact_settings,
)
from pyomo_subset.study.identity.module_state import ModuleState
from pyomo_subset.study.methods import (
    GLM_PRELOAD,
    LTS_PRELOAD,
    MODEL_AXES,
    SEARCH_PRELOAD,
    Method,
    load_glm_kernels,
    load_lts_kernels,
    load_wide_kernels,
)
from pyomo_subset.study.permutations import ROW_VECTOR_OPTIONS, RunInputs, permute_inputs
from pyomo_subset.study.reporting.results import FAILURE_STATUSES
from pyomo_subset.study.run_files import MODEL_FILE_STEM, SOLVER_LOG_NAME
from pyomo_subset.study.store import RunRecord

MAX_CALL_COUNT = 200
_STATUSES_AFTER_ACCEPTED_OPTIONS = (*outcomes.RESULT_STATUSES, "timeout", "memory_limit")


@dataclass(frozen=True, kw_only=True)
class RunSpecification:
    """All inputs of one run except the data.

    Attributes:
        goal: `{"criterion": c}`, `{"size": k}`, `{"keep": h, "max_size": k}` or `{"model": True}`.
        options: The shared options, such as `include` and `weights`.
        permutation: The number of the column order; 0 is the given order.
        module_states: The caller's values in the modules that the method and the goal refer to.
        saves_files: Whether the study has a directory for the run's log.
        model_format: The suffix of the model file to write, if any.
    """

    instance_name: str
    goal: Mapping[str, Any]
    options: Mapping[str, Any]
    method: Method
    seed: int
    permutation: int
    threads: int
    module_states: tuple[ModuleState, ...]
    time_limit: float
    hard_limit: float
    memory_limit: float | None
    repeat_for: float
    tag: str | None
    node_limit: int | None = None
    saves_files: bool = False
    model_format: str | None = None

    @property
    def preload(self) -> str | None:
        """The function, as `module:name`, that the supervisor calls before this run."""
        if self.method.preload != SEARCH_PRELOAD:
            return self.method.preload
        if "keep" in self.goal:
            return LTS_PRELOAD
        return GLM_PRELOAD if self.options.get("family") else SEARCH_PRELOAD

    @property
    def restores_modules(self) -> bool:
        """Whether `module_states` are applied. They would undo a user's `preload`."""
        return self.preload in (None, SEARCH_PRELOAD, GLM_PRELOAD, LTS_PRELOAD)

    def build_initial_row(self) -> RunRecord:
        """Return the columns that are known before the run."""
        settings = {**self.options, **self.method.settings}
        row = {name: settings.get(name) for name in ("family", "solver", *MODEL_AXES)}
        criterion = self.goal.get("criterion")
        return row | {
            "instance": self.instance_name,
            "criterion": None
            if criterion is None
            else get_criterion_name(criterion, allows_cp=True),
            "fixed_size": self.goal.get("size"),
            "keep": self.goal.get("keep"),
            "max_size": self.goal.get("max_size"),
            "method": self.method.name + (f" threads={self.threads}" if self.threads > 1 else ""),
            "options": self._serialize_options(are_accepted=False),
            **{name: getattr(self, name) for name in ("seed", "permutation", "threads", "tag")},
            **{name: getattr(self, name) for name in ("time_limit", "node_limit", "memory_limit")},
            "model_format": self.model_format if self.method.uses_solver else None,
        }

    def redact_columns(self, measured_columns: RunRecord) -> RunRecord:
        """Return `measured_columns` and the column `options`, with credentials redacted."""
        row, settings = dict(measured_columns), self.method.settings
        secrets = find_setting_secrets(settings)
        # Output may hold any part of a secret, so it cannot be redacted.
        if (output := row.pop("output", None)) and not secrets:
            row["message"] += f" {output}"
        for name in row.keys() & {"message", "details"}:
            row[name] = redact_json(row[name], secrets)
        solver_tokens = str(settings.get("solver")).lower().split("_")
        is_native = self.method.is_built_in and environment.SOLVER_PACKAGES.keys() & solver_tokens
        are_accepted = bool(is_native) and row["status"] in _STATUSES_AFTER_ACCEPTED_OPTIONS
        if "files" in row:
            row["files"] = redact_logs(row["files"], settings, are_accepted)
        return row | {"options": self._serialize_options(are_accepted)}

    def _serialize_options(self, are_accepted: bool) -> RunRecord:
        """Return the settings as JSON, without credentials, row weights and offsets."""
        settings = {**self.options, **redact_settings(self.method.settings, are_accepted)}
        for name in ROW_VECTOR_OPTIONS:
            if not isinstance(settings.get(name), str | None):
                settings[name] = "given"
        return outcomes.convert_to_json(
            {k: v for k, v in settings.items() if k not in ("solver", *MODEL_AXES)}
        )

    def execute(
        self, data: Any, working_directory: Path, enter_phase: Callable[[str], None]
    ) -> RunRecord:
        """Load the code and the instance, untimed, and then measure the method."""
        if self.restores_modules:
            for state in self.module_states:
                state.restore_attributes()
        if self.preload:
            pkgutil.resolve_name(self.preload)()
        enter_phase("building")
        try:
            inputs = self._load_inputs(data)
        except Exception as error:
            return _describe_exception(error)
        enter_phase("preparing")
        self._prepare_method(inputs)
        enter_phase("running")
        try:
            row = self._measure_method(inputs, working_directory)
        except Exception as error:
            row = _describe_exception(error)
        enter_phase("preparing")
        row |= outcomes.measure_dimensions(self.goal, inputs)
        if self.method.uses_solver:
            solver = row.get("solver") or self.method.settings["solver"]
            row["solver_version"] = environment.find_solver_version(solver)
        return {k: outcomes.convert_to_json(v) for k, v in row.items() if v is not None}

    def _load_inputs(self, data: Any) -> RunInputs:
        if isinstance(data, models.ModelInstance):
            return RunInputs((data.build_model(self.permutation),), {})
        X, y = data
        return permute_inputs(X, y, self.options, self.permutation)

    def _prepare_method(self, inputs: RunInputs) -> None:
        if self.method.prepare:
            self.method.prepare(*inputs.arguments)
        if self.options.get("ridge") and self.method.is_built_in:
            shape = tuple(outcomes.measure_dimensions(self.goal, inputs).values())
            if shape and should_use_wide_search(shape, LossOptions.from_options(self.options)):
                load_wide_kernels()
        if "model" in self.goal and self.method.is_built_in:
            models.load_embedded_search(self.threads)
            blocks = models.list_regression_blocks(*inputs.arguments)
            if any(hasattr(block, "kept") for block in blocks):
                load_lts_kernels()
            if any(map(models.get_glm_design, blocks)):
                load_glm_kernels()

    def _measure_method(self, inputs: RunInputs, working_directory: Path) -> RunRecord:
        """Call the method, repeatedly for `repeat_for` seconds, and report the median time."""
        settings = self._build_settings(inputs, working_directory)
        run_stopwatch = Deadline()
        call_times: list[float] = []
        while not call_times or (
            sum(call_times) < self.repeat_for
            and len(call_times) < MAX_CALL_COUNT
            and run_stopwatch.get_elapsed_seconds() <= self.time_limit / 2
        ):
            result, seconds = self._call_method(inputs, settings)
            call_times.append(seconds)
        row = outcomes.parse_result(result, self.goal, inputs, self.method.is_built_in)
        if row["status"] in FAILURE_STATUSES:
            return row | {"trace": None}
        row |= {"time": statistics.median(call_times), "calls": len(call_times)}
        # The trace is the last call's, so its times are scaled to the median call.
        time_scale = row["time"] / seconds if seconds > 0 else 1.0
        return row | {"trace": outcomes.build_trace_columns(row, time_scale)}

    def _build_settings(self, inputs: RunInputs, working_directory: Path) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in ("time_limit", "threads", "seed")}
        if self.node_limit is not None:
            settings["node_limit"] = self.node_limit
        if self.saves_files and self.method.is_exact:
            settings["log_file"] = working_directory / SOLVER_LOG_NAME
        if self.model_format and self.method.uses_solver:
            settings["model_file"] = working_directory / f"{MODEL_FILE_STEM}.{self.model_format}"
        goal = {} if "model" in self.goal else self.goal
        return {**goal, **settings, **inputs.options, **self.method.settings}

    def _call_method(self, inputs: RunInputs, settings: dict[str, Any]) -> tuple[Any, float]:
        """Return the method's result, and the seconds that it took or reports."""
        stopwatch = Deadline()
        try:
            result = self.method.function(*inputs.arguments, **settings)
        except UnsupportedModelError:
            path = settings.get("model_file") if self.method.uses_solver else None
            if path is None or path.suffix == ".nl":
                raise
            # LP and MPS files cannot hold a logarithm, which must not fail the run.
            path.unlink(missing_ok=True)
            settings["model_file"] = path.with_suffix(".nl")
            return self._call_method(inputs, settings)
        seconds = stopwatch.get_elapsed_seconds()
        return result, result.get("time", seconds) if isinstance(result, Mapping) else seconds


def execute_run(
    pickled_run: bytes, data: Any, solver: str | None, limits: Mapping[str, Any]
) -> RunRecord:
    """Execute one run in an isolated process, and return the measured columns and its `files`."""
    from pyomo_subset.study.execution.isolation import run_isolated_task

    stopwatch = Deadline()
    row = run_isolated_task(pickled_run, data, **limits)
    solver = row.get("solver") or solver
    versions = {solver: row["solver_version"]} if "solver_version" in row else {}
    return row | {
        "wall_time": stopwatch.get_elapsed_seconds(),
        "versions": versions | environment.get_package_versions(solver) | row.get("versions", {}),
        "machine": environment.describe_machine(),
        "finished": datetime.now(timezone.utc).isoformat(timespec="seconds"),
    }


def _describe_exception(error: Exception) -> RunRecord:
    statuses = {
        MemoryError: "memory_limit",
        SolverUnavailableError: "unavailable",
        UnsupportedModelError: "unsupported",
    }
    status = next((name for cls, name in statuses.items() if isinstance(error, cls)), "error")
    return {"status": status, "message": f"{type(error).__name__}: {error}"}
