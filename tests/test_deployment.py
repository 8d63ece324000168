"""Compiled kernels in subprocesses, and with read-only cache directories."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

import pyomo_subset as ps
from tests import truth

CALLER_SOURCE = """
from pyomo_subset.runtime.jit import kernel
from sample_package.callee import get_offset

@kernel
def add_offset(x):
    return x + get_offset()
"""
CALLEE_TEMPLATE = """
from pyomo_subset.runtime.jit import subkernel

@subkernel
def get_offset():
    return {}
"""


@pytest.fixture
def package_directory(tmp_path):
    package = tmp_path / "sample_package"
    package.mkdir()
    (package / "caller.py").write_text(CALLER_SOURCE)
    (package / "callee.py").write_text(CALLEE_TEMPLATE.format(1))
    return package


def run_kernel(package_directory):
    """Return the kernel's result in a new process, and whether it was compiled there."""
    environment = {**os.environ, "XDG_CACHE_HOME": str(package_directory.parent / "user_cache")}
    environment.pop("NUMBA_CACHE_DIR", None)
    code = "from sample_package.caller import add_offset; print(add_offset(1))"
    command = [sys.executable, "-B", "-c", code]
    process = subprocess.run(
        command, cwd=package_directory.parent, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return int(process.stdout), "compiling" in process.stderr


def test_read_only_install_uses_user_cache_and_detects_source_changes(package_directory):
    # A regular file at the cache directory's path blocks writes, even by root.
    (package_directory / "__pycache__").touch()
    assert [run_kernel(package_directory), run_kernel(package_directory)] == [(2, True), (2, False)]
    (package_directory / "callee.py").write_text(CALLEE_TEMPLATE.format(10))
    assert run_kernel(package_directory) == (11, True)


def test_kernels_run_without_writable_cache(package_directory):
    (package_directory / "__pycache__").touch()
    (package_directory.parent / "user_cache").touch()
    assert run_kernel(package_directory)[0] == 2


def test_subprocess_results_match_main_process():
    problems = [truth.generate_problem(seed, "dummies", p=20) for seed in range(4)]
    expected = [ps.best_subset(X, y).selected for X, y in problems]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        fits = pool.map(ps.best_subset, *zip(*problems, strict=True))
        assert [fit.selected for fit in fits] == expected
        assert ps.best_subset(*problems[0], executor=pool, strengthen=False).selected == expected[0]
