"""Worker processes for `trust.py`, which survive a task that crashes or hangs its process."""

import faulthandler
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context

_MAX_NAME_LENGTH = 200
# In a worker process: its shared task name, its timeout, and a copy of its standard error.
_watchdog = None


def _initialize_process(task_name, timeout):
    global _watchdog
    # Pyomo redirects descriptor 2 into a pipe, which blocks the watchdog once it is full.
    _watchdog = task_name, timeout, os.dup(2)


def start_task(name):
    """In a worker process, record the task `name`, and exit if it exceeds the timeout."""
    if _watchdog:
        task_name, timeout, descriptor = _watchdog
        task_name.value = name.encode()
        # This timer needs no GIL, so it also ends a hang in a solver or a kernel.
        faulthandler.dump_traceback_later(timeout, exit=True, file=descriptor)


def _call_function(function, failed_tasks):
    try:
        return function(failed_tasks)
    finally:
        faulthandler.cancel_dump_traceback_later()


class Worker:
    """One process, which is replaced when it dies. Each task has `timeout` seconds."""

    def __init__(self, timeout):
        self._context, self._timeout = get_context("spawn"), timeout
        self._task_name = self._context.RawArray("c", _MAX_NAME_LENGTH)
        self._executor = self._create_executor()

    def _create_executor(self):
        arguments = self._task_name, self._timeout
        return ProcessPoolExecutor(1, self._context, _initialize_process, arguments)

    def run_function(self, function):
        """Return `function(failed_tasks)`, which must skip those tasks: each ended a process."""
        failed_tasks = []
        while True:
            self._task_name.value = b""
            try:
                return self._executor.submit(_call_function, function, failed_tasks).result()
            except BrokenProcessPool:
                if (name := self._task_name.value.decode()) in ("", *failed_tasks):
                    raise
                failed_tasks.append(name)
                self.close()
                self._executor = self._create_executor()

    def close(self):
        self._executor.shutdown()
