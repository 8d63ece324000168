"""The driver of benchmarks/trust.py must detect wrong answers, and resume a run."""

import ctypes
import importlib
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest


@pytest.fixture
def trust(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("trust")


@pytest.mark.parametrize(
    ("solver", "seed"), [("highs", 500766), ("scip", 600035), ("xpress", 640352)]
)
def test_plain_solver_is_right_on_badly_scaled_case(trust, solver, seed):
    if solver == "xpress":
        pytest.importorskip("xpress")
    name = f"plain_{solver}"
    route = trust.create_routes([solver])[name]._replace(share=1)
    assert [run[3] for run in trust.check_seeds([seed], {name: route})] == ["right"]


def test_driver_detects_planted_faults_and_resumes(trust, monkeypatch, tmp_path):
    route = trust.create_routes([])["best_subset"]

    def plant_fault(transform_fits):
        def run(case, query):
            return transform_fits(*trust.run_function(case, query._replace(top=2)))

        return route._replace(run=run)

    routes = {
        "unchanged": plant_fault(lambda best, _: [best]),
        "suboptimal": plant_fault(lambda _, second: [replace(second, bound=None)]),
        "false_bound": plant_fault(lambda _, second: [replace(second, status="feasible")]),
        "false_value": plant_fault(lambda best, _: [replace(best, value=best.value - 1e-3)]),
        "false_infeasibility": plant_fault(lambda *_: []),
        "no_proof": plant_fault(lambda best, _: [replace(best, status="feasible")]),
        "exception": plant_fault(lambda *_: 1 / 0),
    }
    seeds, path = range(2, 3), tmp_path / "trust.jsonl"
    records = trust.run_batches(routes, seeds, path, job_count=0)
    verdicts = [verdict for _, _, verdict, _ in records[0]["counts"]]
    assert verdicts == ["right", *["wrong"] * 4, trust.ILL_CONDITIONED, "error"]
    assert not trust.report_records(records)

    complete_lines = path.read_text()
    path.write_text(complete_lines + '{"key": "trunc')
    monkeypatch.setattr(trust, "check_batch", lambda *_: pytest.fail("The batch ran again."))
    assert trust.run_batches(routes, seeds, path, job_count=0) == records
    assert path.read_text() == complete_lines


def run_failing_tasks(failed_tasks):
    """Run a task that crashes and one that hangs while holding the GIL, unless they failed."""
    from trust_workers import start_task

    tasks = {"crash": lambda: os._exit(1), "hang": lambda: ctypes.PyDLL(None).pause()}
    for name, run_task in tasks.items():
        if name not in failed_tasks:
            start_task(name)
            run_task()
    return failed_tasks


@pytest.mark.skipif(os.name != "posix", reason="needs pause()")
def test_worker_survives_a_crash_and_a_hang(trust):
    with closing(trust.Worker(timeout=0.1)) as worker:
        assert worker.run_function(run_failing_tasks) == ["crash", "hang"]
