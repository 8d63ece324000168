"""The software and hardware that a run uses."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

SOLVER_PACKAGES = {
    "scip": "pyscipopt",
    "highs": "highspy",
    "gurobi": "gurobipy",
    "cplex": "cplex",
    "xpress": "xpress",
    "mosek": "mosek",
}
_LIBRARIES = ("pyomo_subset", "pyomo", "numpy", "numba")
_BYTES_PER_GIB = 2**30


@functools.cache
def get_package_versions(solver: str | None) -> dict[str, str]:
    """Return the versions of Python and of the installed packages that a run on `solver` uses."""
    packages = [package for name, package in SOLVER_PACKAGES.items() if name in (solver or "")]
    versions = {"python": platform.python_version()}
    for package in (*_LIBRARIES, *packages):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def find_solver_version(solver: str | None) -> str | None:
    """Return the version that `solver` itself reports; None unless it is in `SOLVER_PACKAGES`."""
    if solver in SOLVER_PACKAGES:
        with contextlib.suppress(Exception):  # The run itself reports a missing solver.
            from pyomo_subset.solving.adapters import get_solver_version

            return get_solver_version(solver)
    return None


@functools.cache
def describe_machine() -> str:
    """Return the operating system, the core count, the CPU model and the memory."""
    import psutil

    return (
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} logical cores, "
        f"{_read_cpu_model()}, {psutil.virtual_memory().total / _BYTES_PER_GIB:.1f} GiB"
    )


def _read_cpu_model() -> str:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if sys.platform == "darwin":
            command = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
        if match := re.search(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return match[1]
    return platform.processor() or "unknown CPU model"
