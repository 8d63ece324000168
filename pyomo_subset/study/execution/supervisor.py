"""The supervisor process, which starts each run as a child and enforces its limits.

Limits are enforced from outside the run because a hung solver may hold the GIL indefinitely.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import pickle
import pkgutil
import shutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.study.run_files import OUTPUT_LOG_NAME

TASK_FILE_NAME = "job"
BYTES_PER_MIB = 2**20
POLL_INTERVAL_SECONDS = 0.05
POLLS_PER_SCAN = 10  # Listing a process's descendants reads the whole process table.
PREPARE_TIMEOUT_SECONDS = 600.0
# Each phase of a task has its own deadline: the task's timeout, except for "preparing".
PHASES = ("preparing", "building", "running")
DEFAULT_MEMORY_FRACTION = 0.8
# Apple's system libraries are not safe to use after a fork.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


def serve_requests(directory_name: str, caller_pid: str) -> None:
    """Execute one task per request line on standard input, until the caller exits."""
    working_directory = Path(directory_name)
    request_pipe, response_pipe = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # Output goes to a file, which cannot fill up and block as a pipe does.
    if START_METHOD == "fork":
        os.register_at_fork(after_in_child=response_pipe.close)
    # Import Pyomo once, so that no run's time includes the import.
    importlib.import_module("pyomo_subset.solving")
    _replace_output_lock()
    # The bootstrap code disabled the collector for the imports. Freezing their objects stops each
    # run from traversing them, which would also copy the pages that it shares with this process.
    gc.freeze()
    gc.enable()
    completed_preloads = {None}
    with contextlib.suppress(BrokenPipeError, psutil.NoSuchProcess):
        caller = psutil.Process(int(caller_pid))
        for line in request_pipe:
            request = json.loads(line)
            if START_METHOD == "fork" and request["preload"] not in completed_preloads:
                pkgutil.resolve_name(request["preload"])()
                completed_preloads.add(request["preload"])
                gc.freeze()
            os.ftruncate(2, 0)
            result = _supervise_task(
                working_directory, caller, request["timeout"], request["memory_limit"]
            )
            response_pipe.write(json.dumps(result).encode() + b"\n")
            response_pipe.flush()
    shutil.rmtree(working_directory, ignore_errors=True)
    kill_process_group(os.getpid())


def kill_process_group(group_id: int) -> None:
    """Kill the supervisor `group_id` and all its descendants, including orphans."""
    if sys.platform == "win32":
        _kill_process_tree(group_id)
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group_id, signal.SIGKILL)


def read_log_tail(working_directory: Path) -> str:
    """Return the last 300 bytes of the log in `working_directory`, as one line."""
    with contextlib.suppress(OSError), open(working_directory / OUTPUT_LOG_NAME, "rb") as log_file:
        log_file.seek(max(0, os.fstat(log_file.fileno()).st_size - 300))
        return " ".join(log_file.read().decode(errors="replace").split())
    return ""


def _supervise_task(
    working_directory: Path, caller: psutil.Process, timeout: float, memory_limit: float | None
) -> dict[str, Any]:
    memory_limit = (
        memory_limit or DEFAULT_MEMORY_FRACTION * psutil.virtual_memory().total / BYTES_PER_MIB
    )
    context: Any = multiprocessing.get_context(START_METHOD)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_run_child, args=(working_directory, sender))
    child.start()
    sender.close()
    deadline, peak_memory, poll_count = Deadline(PREPARE_TIMEOUT_SECONDS), 0.0, 0
    phase = "preparing"
    result: dict[str, Any] | None = None
    while result is None:
        if poll_count % POLLS_PER_SCAN == 0:
            process_tree = _get_process_tree(child.pid)
        poll_count += 1
        peak_memory = max(peak_memory, _sum_resident_memory_mib(process_tree))
        has_exited = child.exitcode is not None
        message = _receive_message(receiver)
        if message in PHASES:
            phase = message
            deadline = Deadline(PREPARE_TIMEOUT_SECONDS if phase == "preparing" else timeout)
        elif isinstance(message, dict):
            result = message
            peak_memory = max(peak_memory, result["peak_memory"])
        elif has_exited:
            result = _create_failure_result("crashed", _describe_exit_code(child.exitcode))
            result["output"] = read_log_tail(working_directory)
        elif deadline.is_expired():
            result = _create_failure_result("timeout", _describe_timeout(phase, timeout))
        elif not _is_alive(caller):
            result = _create_failure_result("crashed", "The calling process exited.")
        if peak_memory > memory_limit:
            result = _create_failure_result(
                "memory_limit", f"Exceeded memory_limit={memory_limit:.0f} MiB."
            )
    _kill_process_tree(child.pid)
    _kill_orphans()
    child.join()
    receiver.close()
    return result | {"peak_memory": round(peak_memory, 1)}


def _receive_message(receiver: Any) -> Any:
    """Return the child's next message, or None if none arrives within the poll interval."""
    try:
        return json.loads(receiver.recv_bytes()) if receiver.poll(POLL_INTERVAL_SECONDS) else None
    except (EOFError, OSError):
        time.sleep(POLL_INTERVAL_SECONDS)
        return None


def _replace_output_lock() -> None:
    """Replace Pyomo's inter-process output lock with a process-local lock.

    Unless the default start method is fork, that lock is a named semaphore, which would outlive a
    killed process. And a run that was killed while holding a shared lock would block later runs.
    """
    from pyomo.common import dependencies

    dependencies.multiprocessing.Lock  # noqa: B018 (Pyomo creates its lock on this first use)
    dependencies.capture_output_lock = threading.Lock()


def _run_child(working_directory: Path, sender: Any) -> None:
    _replace_output_lock()
    with open(working_directory / TASK_FILE_NAME, "rb") as task_file:
        caller_directory, sys.path[:], environment = pickle.load(task_file)
        os.chdir(caller_directory)
        os.environ.clear()
        os.environ.update(environment)
        # Temporary files are deleted with the supervisor's directory, even if the run is killed.
        tempfile.tempdir = os.environ["TMPDIR"] = str(working_directory)
        task, data = pickle.loads(pickle.load(task_file)), pickle.load(task_file)
    (working_directory / TASK_FILE_NAME).unlink()

    def send_message(message: Any) -> None:
        sender.send_bytes(json.dumps(message).encode())

    # The process is killed even after a success, so buffered output would be lost.
    with open(1, "w", buffering=1, errors="backslashreplace", closefd=False) as sys.stdout:
        result = task.execute(data, working_directory, send_message)
    send_message(result | {"peak_memory": _get_peak_memory_mib()})
    # Delay the exit, so that the supervisor can still enumerate this process's descendants.
    time.sleep(5)
    os._exit(0)


def _create_failure_result(status: str, message: str) -> dict[str, Any]:
    return {"status": status, "message": message.strip()}


def _describe_timeout(phase: str, timeout: float) -> str:
    if phase == "preparing":
        return f"Killed after {PREPARE_TIMEOUT_SECONDS:g} s of untimed preparation."
    detail = " while building the instance" if phase == "building" else ""
    return f"Killed at hard_limit={timeout:g} s{detail}."


def _describe_exit_code(exit_code: int) -> str:
    if exit_code < 0:
        return (
            f"The process was terminated by signal {-exit_code} ({signal.strsignal(-exit_code)})."
        )
    return f"The process exited with code {exit_code}."


def _get_peak_memory_mib() -> float:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / BYTES_PER_MIB
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / BYTES_PER_MIB


def _get_process_tree(pid: int) -> list[psutil.Process]:
    try:
        process = psutil.Process(pid)
        return [*process.children(recursive=True), process]
    except psutil.NoSuchProcess:
        return []


def _kill_process_tree(pid: int) -> None:
    for process in _get_process_tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _kill_orphans() -> None:
    """Kill the orphans of a terminated run: all other members of this process group."""
    if START_METHOD == "fork":
        for pid in set(psutil.pids()) - {os.getpid()}:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if os.getpgid(pid) == os.getpid():
                    os.kill(pid, signal.SIGKILL)


def _sum_resident_memory_mib(process_tree: list[psutil.Process]) -> float:
    total_bytes = 0
    for process in process_tree:
        with contextlib.suppress(psutil.Error):
            total_bytes += process.memory_info().rss
    return total_bytes / BYTES_PER_MIB


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
