"""The kernel cache's invalidation, and the clock that excludes compilation."""

import importlib
import sys
import time

import numba
import pytest

import pyomo_subset as ps
from pyomo_subset.runtime import jit
from pyomo_subset.runtime.deadline import run_clock
from pyomo_subset.search.gram.method import GramSearch
from tests.truth import generate_problem

MODULES = {
    "__init__.py": "",
    "search/__init__.py": "",
    "search/kernels.py": (
        "from pyomo_subset.runtime.jit import kernel\n"
        "from nested.search.offsets import (  # (A comment.)\n    OFFSET as SHIFT,\n)\n"
        "@kernel\ndef add_offset(x):\n    return x + SHIFT\n"
    ),
    "search/offsets.py": (
        "import os, nested.first as first\nfrom .. import second\nfrom ..data import THIRD\n"
        "OFFSET = first.FIRST + second.SECOND + THIRD\n"
    ),
    "first.py": "FIRST = 1\n",
    "second.py": "SECOND = 1\n",
    "data/__init__.py": "from .third import *\n",
    "data/third.py": "THIRD = 1\n",
    "search/unrelated.py": "UNUSED = 1\n",
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    for name, source in MODULES.items():
        (tmp_path / "nested" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "nested" / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return tmp_path / "nested"


def import_kernel():
    """Import the kernel as a new process would."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "nested"]:
        del sys.modules[name]
    for function in (jit._compute_source_digest, jit._scan_module, jit._find_source_file):
        function.cache_clear()
    return importlib.import_module("nested.search.kernels").add_offset


def test_cache_is_invalidated_by_transitive_imports_only(package):
    assert import_kernel()(0) == 3
    for expected, name in enumerate(["first.py", "second.py", "data/third.py"], start=4):
        (package / name).write_text(MODULES[name].replace("1", "2"))
        assert import_kernel()(0) == expected
    (package / "search/unrelated.py").write_text("UNUSED = 2\n")
    kernel = import_kernel()
    assert kernel(0) == 6 and kernel.stats.cache_hits and not kernel.stats.cache_misses


def test_kernel_runs_when_saving_to_the_cache_fails(package, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile.save", raise_disk_full)
    assert import_kernel()(0) == 3


def test_run_clock_excludes_nested_uncached_compilation_once(monkeypatch):
    now, readings = [time.perf_counter()], []
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(run_clock, "_state", (0.0, None))

    def advance_time():
        pass

    @numba.extending.overload(advance_time)
    def compile_slowly():
        now[0] += 100
        readings.append(run_clock.read_time())
        return lambda: None

    inner = jit.subkernel(lambda: advance_time())
    outer = numba.njit(lambda: inner())
    start_time = run_clock.read_time()
    outer()
    now[0] += 1
    assert readings and readings == pytest.approx([start_time] * len(readings), abs=1e-3)
    assert run_clock.read_time() - start_time == pytest.approx(1)


@pytest.mark.parametrize("solver", [None, "subset_bnb", "scip"])
def test_reported_times_exclude_compilation(solver, monkeypatch):
    read_counter, create_heuristic, offset = time.perf_counter, GramSearch.create_heuristic, [0.0]

    def compile_for_an_hour(*arguments):
        run_clock.pause_clock()
        offset[0] += 3600
        run_clock.resume_clock()
        return create_heuristic(*arguments)

    monkeypatch.setattr(time, "perf_counter", lambda: read_counter() + offset[0])
    monkeypatch.setattr(run_clock, "_state", (0.0, None))
    monkeypatch.setattr(GramSearch, "create_heuristic", compile_for_an_hour)
    fit = ps.best_subset(*generate_problem(0, p=28), solver=solver, node_limit=1)
    assert offset[0] and min(fit.build_time, fit.solve_time) > 0
    assert fit.build_time + fit.solve_time == pytest.approx(fit.seconds) and fit.seconds < 600
    # A point on the wrong clock would be clamped to the end of the trace.
    assert 0 < fit.trace.time.iloc[0] <= fit.trace.time.iloc[-2] < fit.seconds
