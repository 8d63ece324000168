"""Methods with controlled failures, in their own module so that a run imports no test module."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import threadpoolctl
from pyomo.common import dependencies
from pyomo.common.tee import capture_output


def select_columns(X, y, *, columns=(0,), status="feasible", **_):
    return {"selected": list(columns), "status": status}


def log_call(X, y, *, log_path, seed, blocking_seed=None, **_):
    """Append each call to `log_path`. Block on `blocking_seed` while the `.block` file exists."""
    with open(log_path, "a") as stream:
        print(seed, os.getpid(), file=stream)
    while seed == blocking_seed and Path(f"{log_path}.block").exists():
        time.sleep(0.02)
    return {"selected": [seed % 3]}


def block_with_gil(X, y, *, log_path, **_):
    """Start a child process, then block while holding the GIL and Pyomo's output lock."""
    _start_sleeping_child(log_path)
    dependencies.capture_output_lock.acquire()
    ctypes.PyDLL(None).sleep(60)


def _start_sleeping_child(log_path):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    with open(log_path, "a") as stream:
        stream.write(f"0 {os.getpid()}\n0 {child.pid}\n")


def raise_segfault(X, y, *, log_path, **_):
    _start_sleeping_child(log_path)
    print("final output", flush=True)
    os.kill(os.getpid(), signal.SIGSEGV)


def allocate_memory(X, y, **_):
    array = np.ones(400 * 2**17)
    time.sleep(20)
    return {"nodes": len(array)}


def write_large_output(X, y, **_):
    with capture_output():
        os.write(1, b"x" * 2**20)
    return {}


def raise_key_error(X, y, **_):
    raise KeyError("missing key")


def report_thread_counts(X, y, **_):
    return {"details": [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]}
