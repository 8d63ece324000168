"""No value of a solver option that may be a credential reaches a study's file."""

import os

import pytest

import pyomo_subset as ps
from pyomo_subset.study import Method, make_instance

INSTANCES = {"small": make_instance(30, 5, nonzero=2)}
SECRET = "hunter2"


def read_all_files(directory):
    assert list(directory.glob("*/*.log"))
    return "".join(path.read_text() for path in directory.rglob("*") if path.is_file())


def test_rejected_value_is_redacted_and_accepted_number_is_saved(tmp_path):
    options = {"scip": {"pin": 987654, "phrase": SECRET}, "highs": {"mip_max_nodes": 5000}}
    runs = ps.compare(INSTANCES, solvers=list(options), solver_options=options, out=tmp_path)
    assert list(runs["status"]) == ["error", "optimal"] and "'pin'" in runs["message"][0]
    assert [row["solver_options"] for row in runs["options"]] == [
        {"pin": "hidden", "phrase": "hidden"},
        options["highs"],
    ]
    assert "987654" not in runs["message"][0]
    assert SECRET not in read_all_files(tmp_path)


def test_accepted_text_option_of_a_labelled_setting_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # HiGHS writes the file that the option names.
    solvers = {"a": {"solver": "highs", "solver_options": {"solution_file": SECRET}}}
    runs = ps.compare(INSTANCES, solvers=solvers, out=tmp_path / "out")
    saved_text = read_all_files(tmp_path / "out")
    assert runs["status"][0] == "optimal" and "Solver log" in saved_text
    assert SECRET not in saved_text


@pytest.mark.parametrize("status", ["error", "crashed", "feasible"])
def test_user_method_cannot_leak_credentials(tmp_path, status):
    def echo_options(X, y, *, solver_options, api_token, **_):
        text = f"{solver_options} {api_token}"
        print(text, flush=True)
        if status == "error":
            raise ValueError(text)
        if status == "crashed":
            os._exit(1)
        return {"message": text, "details": {"log": [text]}}

    settings = {"solver_options": {"phrase": SECRET}, "api_token": "swordfish"}
    runs = ps.compare(INSTANCES, methods=Method("quote", echo_options, settings), out=tmp_path)
    saved_text = read_all_files(tmp_path)
    assert (
        runs["status"][0] == status and SECRET not in saved_text and "swordfish" not in saved_text
    )
