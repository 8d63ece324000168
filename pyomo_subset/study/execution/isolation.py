"""Execution of a task in an isolated process, from any thread, worker or notebook.

Starting Python and loading compiled code takes seconds, so a supervisor (`supervisor.py`) does that
once and forks a child per task. The supervisor is a plain subprocess: it needs no `__main__` guard
in the user's script, can be started by a daemonic Dask worker, and inherits no lock or thread.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from pyomo_subset.study.execution.supervisor import (
    TASK_FILE_NAME,
    kill_process_group,
    read_log_tail,
)
from pyomo_subset.study.run_files import OUTPUT_LOG_NAME, collect_files

IDLE_TIMEOUT_SECONDS = 10.0
THREAD_COUNT_VARIABLES = (
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_BOOTSTRAP_CODE = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[3:]; "
    "from pyomo_subset.study.execution.supervisor import serve_requests; "
    "serve_requests(*sys.argv[1:3])"
)


class SupervisorProcess:
    """The caller's handle to one supervisor process, which runs one task at a time."""

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self.thread_environment = dict.fromkeys(THREAD_COUNT_VARIABLES, str(thread_count))
        self.working_directory = Path(tempfile.mkdtemp(prefix="pyomo_subset_"))
        self.idle_timer: threading.Timer | None = None
        with open(self.working_directory / OUTPUT_LOG_NAME, "ab") as log_file:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _BOOTSTRAP_CODE,
                    *map(str, (self.working_directory, os.getpid(), *sys.path)),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                env=os.environ | self.thread_environment,
                start_new_session=True,
            )
        assert self.process.stdin and self.process.stdout
        self.request_pipe, self.response_pipe = self.process.stdin, self.process.stdout

    def run_task(self, task: bytes, data: Any, request: dict[str, Any]) -> dict[str, Any]:
        with open(self.working_directory / TASK_FILE_NAME, "wb") as task_file:
            for payload in (
                (os.getcwd(), sys.path, os.environ | self.thread_environment),
                task,
                data,
            ):
                pickle.dump(payload, task_file, protocol=pickle.HIGHEST_PROTOCOL)
        with contextlib.suppress(BrokenPipeError):
            self.request_pipe.write(json.dumps(request).encode() + b"\n")
            self.request_pipe.flush()
        response = self.response_pipe.readline()
        if response.endswith(b"\n"):
            return json.loads(response)
        self.process.wait()
        message = "The supervisor process exited."
        return {
            "status": "crashed",
            "message": message,
            "output": read_log_tail(self.working_directory),
        }

    def close(self) -> None:
        kill_process_group(self.process.pid)
        self.process.wait()
        self.close_pipes()
        shutil.rmtree(self.working_directory, ignore_errors=True)

    def close_pipes(self) -> None:
        for pipe in (self.request_pipe, self.response_pipe):
            with contextlib.suppress(OSError):
                pipe.close()


class SupervisorPool:
    """Idle supervisors, each of which is closed after `IDLE_TIMEOUT_SECONDS` without a task."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.supervisors: list[SupervisorProcess] = []

    def acquire_supervisor(self, thread_count: int) -> SupervisorProcess:
        for supervisor in list(self.supervisors):
            if supervisor.thread_count == thread_count and self._try_remove_supervisor(supervisor):
                if supervisor.process.poll() is None:
                    return supervisor
                supervisor.close()
        return SupervisorProcess(thread_count)

    def release_supervisor(self, supervisor: SupervisorProcess) -> None:
        with self.lock:
            self.supervisors.append(supervisor)
            supervisor.idle_timer = threading.Timer(
                IDLE_TIMEOUT_SECONDS, self._close_if_idle, [supervisor]
            )
            supervisor.idle_timer.daemon = True
            supervisor.idle_timer.start()

    def close_supervisors(self) -> None:
        for supervisor in list(self.supervisors):
            self._close_if_idle(supervisor)

    def detach_supervisors(self) -> None:
        """In a forked child, drop the handles without terminating the parent's supervisors."""
        for supervisor in self.supervisors:
            supervisor.close_pipes()
        self.lock, self.supervisors = threading.Lock(), []

    def _try_remove_supervisor(self, supervisor: SupervisorProcess) -> bool:
        with self.lock:
            if supervisor not in self.supervisors:
                return False
            self.supervisors.remove(supervisor)
            if supervisor.idle_timer:
                supervisor.idle_timer.cancel()
            return True

    def _close_if_idle(self, supervisor: SupervisorProcess) -> None:
        if self._try_remove_supervisor(supervisor):
            supervisor.close()


_idle_supervisors = SupervisorPool()
_study_id_by_supervisor: dict[SupervisorProcess, str] = {}
_cancelled_study_ids: set[str] = set()
atexit.register(_idle_supervisors.close_supervisors)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_supervisors.detach_supervisors)


def cancel_study(study_id: str) -> None:
    """Kill the tasks of `study_id` that this process's threads are waiting for."""
    _cancelled_study_ids.add(study_id)
    for supervisor, owner_id in _study_id_by_supervisor.copy().items():
        if owner_id == study_id:
            kill_process_group(supervisor.process.pid)


def run_isolated_task(
    task: bytes,
    data: Any,
    *,
    study_id: str,
    preload: str | None,
    thread_count: int,
    timeout: float,
    memory_limit: float | None,
    returns_files: bool,
) -> dict[str, Any]:
    """Run `task` in a new process, and return its result or a failure status.

    Args:
        task: A pickled object whose `execute(data, working_directory, enter_phase)` returns a
            JSON-serializable dict. It calls `enter_phase` with each of the `PHASES` that it starts.
        data: The first argument of `execute`.
        study_id: The identifier by which `cancel_study` finds the task.
        preload: A function, as `module:name`, that the supervisor calls once before it forks.
        thread_count: The size of every numerical library's thread pool.
        timeout: Seconds in a limited phase after which the process tree is killed.
        memory_limit: Resident MiB above which the process tree is killed. None means
            `DEFAULT_MEMORY_FRACTION` of the machine's memory.
        returns_files: Whether to add the task's logs and model file to the result, as `files`.

    Returns:
        The task's dict, or a `status` and a `message`; and `peak_memory` in MiB. After a crash,
        `output` holds the tail of the process's log.
    """
    supervisor = _idle_supervisors.acquire_supervisor(thread_count)
    _study_id_by_supervisor[supervisor] = study_id
    try:
        if study_id in _cancelled_study_ids:
            kill_process_group(supervisor.process.pid)
        result = supervisor.run_task(
            task, data, {"preload": preload, "timeout": timeout, "memory_limit": memory_limit}
        )
        if returns_files:
            result["files"] = collect_files(supervisor.working_directory)
    except BaseException:
        supervisor.close()
        raise
    finally:
        del _study_id_by_supervisor[supervisor]
    if supervisor.process.poll() is not None:
        supervisor.close()
    else:
        _idle_supervisors.release_supervisor(supervisor)
    return result
