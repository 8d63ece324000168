"""Scheduling of a study's runs, sequentially or on an executor."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from typing import Any

import cloudpickle
import numpy as np

from pyomo_subset.study.models import ModelInstance
from pyomo_subset.study.plan import PlannedRun
from pyomo_subset.study.run import execute_run
from pyomo_subset.study.store import RunRecord

# Each submitted run includes its data, so the queue is limited in bytes and in runs.
MAX_QUEUED_BYTES = 2**31
MIN_QUEUE_SIZE = 16
MAX_QUEUE_SIZE = 4096


def execute_runs(planned_runs: list[PlannedRun], executor: Any) -> Generator[RunRecord, None, None]:
    """Yield each run's row on completion, with status `"lost"` if the executor raised an error."""
    from pyomo_subset.study.execution.isolation import cancel_study

    study_id = uuid.uuid4().hex
    if executor is None:
        for planned_run in planned_runs:
            yield planned_run.row | planned_run.specification.redact_columns(
                execute_run(*_build_arguments(planned_run, study_id))
            )
        return
    if hasattr(executor, "get_executor"):
        executor = executor.get_executor(pure=False)
    max_byte_count = max(map(_estimate_data_bytes, planned_runs), default=0)
    queue_size = min(max(MAX_QUEUED_BYTES // (max_byte_count + 1), MIN_QUEUE_SIZE), MAX_QUEUE_SIZE)
    pending_runs = iter(planned_runs)
    submitted_runs: dict[Future[RunRecord], PlannedRun] = {}
    try:
        while True:
            for planned_run in itertools.islice(pending_runs, queue_size - len(submitted_runs)):
                submitted_runs[_submit_run(executor, planned_run, study_id)] = planned_run
            if not submitted_runs:
                return
            for future in wait(submitted_runs, return_when=FIRST_COMPLETED).done:
                planned_run = submitted_runs.pop(future)
                yield planned_run.row | planned_run.specification.redact_columns(
                    _get_future_result(future)
                )
    finally:
        for future in submitted_runs:
            future.cancel()
        if submitted_runs:
            cancel_study(study_id)


def _estimate_data_bytes(planned_run: PlannedRun) -> int:
    if isinstance(planned_run.data, ModelInstance):
        return len(planned_run.data.pickled_source)
    return 8 * sum(int(np.size(part)) for part in planned_run.data)


def _build_arguments(planned_run: PlannedRun, study_id: str) -> tuple[Any, ...]:
    specification = planned_run.specification
    limits: dict[str, Any] = {
        "timeout": specification.hard_limit,
        "memory_limit": specification.memory_limit,
        "thread_count": specification.threads,
        "returns_files": specification.saves_files,
    }
    limits |= {"preload": specification.preload, "study_id": study_id}
    return cloudpickle.dumps(specification), planned_run.data, planned_run.row["solver"], limits


def _submit_run(executor: Any, planned_run: PlannedRun, study_id: str) -> Future[RunRecord]:
    try:
        return executor.submit(execute_run, *_build_arguments(planned_run, study_id))
    except BrokenExecutor as error:
        failed_future: Future[RunRecord] = Future()
        failed_future.set_exception(error)
        return failed_future


def _get_future_result(future: Future[RunRecord]) -> RunRecord:
    try:
        return future.result()
    except Exception as error:
        return {"status": "lost", "message": f"{type(error).__name__}: {error}"}
