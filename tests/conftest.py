import gc
import os
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock, Timeout

import pyomo_subset as ps
from pyomo_subset.study.execution import isolation

# Starting a study's supervisor takes seconds, so one serves the whole session.
isolation.IDLE_TIMEOUT_SECONDS = 600.0


def pytest_collection_finish():
    """Exempt the imported modules and the test items from garbage collection, and run it less."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def data_dir():
    """Return the directory of reference data, which is not in the repository."""
    directory = os.environ.get("PYOMO_SUBSET_DATA")
    if not directory:
        pytest.skip("set PYOMO_SUBSET_DATA to the directory of reference data")
    return Path(directory)


@pytest.fixture(scope="session", autouse=True)
def restore_sigint_handler():
    """Restore the SIGINT handler, which a shell's background job and its subprocesses ignore."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def cars():
    """Return a small table with numeric columns, two factors and a boolean."""
    rng = np.random.default_rng(0)
    row_count = 80
    table = pd.DataFrame(
        {
            "weight": rng.uniform(900, 2500, row_count).round(),
            "power": rng.uniform(40, 200, row_count).round(1),
            "noise": rng.normal(size=row_count).round(2),
            "origin": rng.choice(["asia", "europe", "usa", "zealand"], row_count),
            "gears": rng.choice([4, 5, 6], row_count),
            "turbo": rng.random(row_count) < 0.4,
        }
    )
    slope = np.where(table.origin == "usa", -0.012, -0.006)
    mpg = 50 + slope * table.weight - 3 * table.turbo + 2 * (table.gears == 5)
    return table.assign(mpg=(mpg + rng.normal(size=row_count)).round(2))


def compile_subset_kernels(X, y):
    ps.best_subset(X, y)


def compile_glm_kernels(X, y):
    ps.best_subset(X, y > 0, family="binomial", strengthen=False)


def compile_trimmed_kernels(X, y):
    ps.sparse_lts(X, y)
    ps.sparse_lts(X, y, len(y) - 1, 1, exact=True)


def compile_wide_kernels(X, y):
    ps.best_subset(np.tile(X, 100), y, size=1, ridge=1.0, strengthen=False)


def compile_analysis_kernels(X, y):
    ps.compute_importance(X, y)


def compile_priced_kernels(*_):
    from pyomo_subset.search.embedded.priced.problem import PricedProblem
    from pyomo_subset.search.embedded.priced.search import PricedSearch

    ones = np.ones((1, 1))
    PricedSearch(PricedProblem(np.arange(1), 0.0, ones[0], ones[None], ones, ones)).find_leaf(
        0, 0, 0
    )


COMPILATION_TASKS = (
    compile_subset_kernels,
    compile_trimmed_kernels,
    compile_glm_kernels,
    compile_priced_kernels,
    compile_wide_kernels,
    compile_analysis_kernels,
)


@pytest.fixture(scope="session", autouse=True)
def share_compilation(tmp_path_factory):
    """Let parallel workers compile different kernels, and load the others' from the disk cache."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        return
    directory, rng = tmp_path_factory.getbasetemp().parent, np.random.default_rng(0)
    X, y = rng.normal(size=(20, 3)), rng.normal(size=20)
    for timeout in (0, -1):
        for task in COMPILATION_TASKS:
            with suppress(Timeout), FileLock(directory / f"{task.__name__}.lock", timeout):
                task(X, y)
