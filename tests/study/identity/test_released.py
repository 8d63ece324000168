"""A study that version 0.1.0 saved opens whole, and resumes without repeating a finished run."""

import json
import sys
from concurrent.futures import Executor, Future
from pathlib import Path

import pytest

import pyomo_subset as ps
from pyomo_subset.study import performance_profile, read_results, summarize
from pyomo_subset.study.identity import released
from tests.study import released_study
from tests.study.released_study import INSTANCES, OPTIONS

SAVED_TEXT = Path(released_study.__file__).with_suffix(".jsonl").read_text()
SAVED_ROWS = list(map(json.loads, SAVED_TEXT.splitlines()))
ALL_METHODS = {row["method"] for row in SAVED_ROWS}
pytestmark = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="The saved digests cover Python 3.11's bytecode."
)


class FailingExecutor(Executor):
    def submit(self, *_):
        future = Future()
        future.set_exception(ConnectionError())
        return future


@pytest.fixture
def out(tmp_path, monkeypatch):
    """Return a copy of the saved study, on a machine where only this library has been upgraded."""
    versions = {row["solver"] == "highs": row["versions"] for row in SAVED_ROWS}
    monkeypatch.setattr(
        released,
        "get_package_versions",
        lambda solver: versions[solver == "highs"] | {"pyomo_subset": "9.0"},
    )
    (tmp_path / "runs.jsonl").write_text(SAVED_TEXT)
    return tmp_path


def test_released_study_opens_whole_and_repeats_no_run(out):
    resumed_runs = ps.compare(INSTANCES, out=out, **OPTIONS)
    assert (out / "runs.jsonl").read_text() == SAVED_TEXT
    for runs in (resumed_runs, read_results(out)):
        for row, saved_row in zip(runs.to_dict("records"), SAVED_ROWS, strict=True):
            expected = {k: v for k, v in saved_row.items() if v is not None and k != "format"}
            assert {name: row[name] for name in expected} == expected
        assert summarize(runs)["solved"].sum() == 4


def test_released_study_is_extended_and_retried(out):
    rows = [SAVED_ROWS[0], SAVED_ROWS[1] | {"status": "crashed"}, *SAVED_ROWS[2:]]
    (out / "runs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:-1]))
    for _ in range(2):
        runs = ps.compare(INSTANCES, out=out, retry=True, **OPTIONS)
        is_new = ~runs["run"].isin([row["run"] for row in SAVED_ROWS])
        assert runs.index[is_new].tolist() == [1, 7]
    saved_runs = read_results(out)
    assert saved_runs["run"].tolist() == runs["run"].tolist()
    assert saved_runs["problem"].nunique() == 2
    assert performance_profile(saved_runs)["search"].iloc[-1] == 1


@pytest.mark.filterwarnings("ignore:The executor lost runs")
def test_changed_run_is_not_reused(out, monkeypatch):
    def find_repeated_methods(**changes):
        runs = ps.compare(INSTANCES, out=out, executor=FailingExecutor(), **OPTIONS | changes)
        return set(runs["method"][(runs["status"] == "lost") & (runs["criterion"] == "bic")])

    highs = "highs strengthen=False"
    for changes in ({"time_limit": 9}, {"node_limit": 9}, {"tag": "b"}, {"repeat_for": 5}):
        assert find_repeated_methods(**changes) == ALL_METHODS
    assert find_repeated_methods(solver_options={"highs": {"mip_max_nodes": 9}}) == {highs}
    labelled_settings = {"solver": "highs", "formulation": "outer", "strengthen": False}
    assert find_repeated_methods(solvers={highs: labelled_settings}) == {highs}
    monkeypatch.setattr(released_study, "WEIGHT", 4)
    assert find_repeated_methods() == {"select_first_columns"}
    monkeypatch.setattr(released, "get_package_versions", lambda solver: {"numpy": "99"})
    assert find_repeated_methods() == ALL_METHODS
