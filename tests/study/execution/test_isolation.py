"""The supervisor process releases its operating-system resources."""

import os
import sys
from pathlib import Path

import pytest

from pyomo_subset.study.execution import isolation


@pytest.mark.skipif(sys.platform != "linux", reason="Named semaphores are files only on Linux.")
def test_killed_supervisor_leaks_no_semaphore(tmp_path, monkeypatch):
    # Locks are named semaphores under any start method but fork, the default until Python 3.14.
    (tmp_path / "sitecustomize.py").write_text(
        "import multiprocessing\n"
        "multiprocessing.set_start_method('spawn')\n"
        f"multiprocessing.current_process()._config['semprefix'] = '/test{os.getpid()}'\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    supervisor = isolation.SupervisorProcess(thread_count=1)
    try:
        result = supervisor.run_task(
            b"", None, {"preload": None, "timeout": 60, "memory_limit": None}
        )
    finally:
        supervisor.close()
    leaked_paths = list(Path("/dev/shm").glob(f"sem.test{os.getpid()}-*"))
    for path in leaked_paths:
        path.unlink()
    assert "exited with code 1" in result["message"]  # The empty task cannot be unpickled.
    assert leaked_paths == []
