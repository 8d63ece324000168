"""A study from when `requires` replaced a formula's hierarchy resumes only with that meaning."""

import json
from pathlib import Path

import pytest

import pyomo_subset as ps
from pyomo_subset.study import read_results
from pyomo_subset.study.identity import released
from tests.data.released_formula_study import INSTANCES, OPTIONS, TABLE
from tests.study.identity.test_released import FailingExecutor

SAVED_TEXT = Path(__file__).with_name("released_formula_study.jsonl").read_text()
SAVED_ROWS = list(map(json.loads, SAVED_TEXT.splitlines()))
pytestmark = pytest.mark.filterwarnings("ignore:The executor lost runs", "ignore:requires=")


@pytest.fixture
def resume_study(tmp_path, monkeypatch):
    """Return a function that resumes the saved study; a run that would be repeated is "lost"."""
    monkeypatch.setattr(released, "get_package_versions", lambda _: SAVED_ROWS[0]["versions"])
    (tmp_path / "runs.jsonl").write_text(SAVED_TEXT)
    assert read_results(tmp_path)["selected"].tolist() == [row["selected"] for row in SAVED_ROWS]
    return lambda instances, **options: ps.compare(
        instances, out=tmp_path, executor=FailingExecutor(), **OPTIONS, **options
    )


def test_runs_with_requires_become_new_problems(resume_study):
    runs = resume_study(INSTANCES)
    assert runs["status"].tolist() == ["feasible", "lost", "lost"]
    assert runs["problem"].isin([row["problem"] for row in SAVED_ROWS]).sum() == 1


def test_upgraded_options_resume(resume_study):
    formula = INSTANCES["default"][0]
    instances = {"empty": formula, "rule": (formula, None, INSTANCES["rule"][2])}
    runs = resume_study(instances, data=TABLE, hierarchy=None)
    assert runs["run"].tolist() == [row["run"] for row in SAVED_ROWS[1:]]
    assert resume_study({"default": formula}, data=TABLE, hierarchy="weak").status[0] == "lost"
