"""What a study keeps of each run: its trace, log and model, under the user's own labels."""

import json
import os
import re
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import psutil
import pyscipopt
import pytest

import pyomo_subset as ps
from pyomo_subset.study import Method, make_instance, read_results, run_files
from pyomo_subset.study.credentials import redact_logs
from tests import truth

X, y = make_instance(30, 8, nonzero=4, correlation=0.8, snr=1)
LABEL = "../../a b/\\*:ü\n" + "x" * 300


def test_labelled_settings_keep_their_traces_logs_and_models(tmp_path):
    solvers = {
        LABEL: {"solver": "scip", "solver_options": {"separating/maxroundsroot": 0}},
        "conic": {"solver": "scip", "formulation": "conic"},
    }
    options = {"solvers": solvers, "methods": "search", "strengthen": False, "node_limit": 1}
    runs = ps.compare({LABEL: (X, y)}, model_format="lp", out=tmp_path / "out", **options)
    assert runs["method"].tolist()[:2] == [f"{label} strengthen=False" for label in solvers]
    assert runs["options"][0] == {"solver_options": {"separating/maxroundsroot": 0}}
    solver_runs, optimum = runs[:2], truth.enumerate_ranked_subsets(X, y)[0][0]
    assert set(solver_runs["status"]) == {"node_limit"} and (solver_runs["rounds"] >= 1).all()
    assert (solver_runs["root_bound"] == solver_runs["bound"]).all()
    for run in runs.itertuples():
        trace = pd.DataFrame(run.trace)
        assert trace.iloc[-1].tolist() == [run.time, run.value, run.bound, run.nodes]
        assert trace["bound"].max() - 1e-6 <= optimum <= trace["incumbent"].min() + 1e-6
        assert len(trace) > 1 and 0 < run.time_to_best <= run.time and (run.n, run.p) == (30, 8)

    scip = pyscipopt.Model()
    scip.hideOutput()
    scip.readProblem(runs["model_file"][1])
    # SCIP receives the objective as one more variable and constraint.
    assert runs["variable_count"][1] == scip.getNVars() + 1
    assert runs["constraint_count"][1] == scip.getNConss() + 1
    assert runs["model_file"][0].endswith(".nl") and runs["model_file"][2] is None
    assert runs["solver_version"][0].startswith(f"{scip.getMajorVersion()}.")
    assert f"{psutil.virtual_memory().total / 2**30:.1f} GiB" in runs["machine"][0]

    shutil.move(tmp_path / "out", tmp_path / "moved")
    log_paths = list(map(Path, read_results(tmp_path / "moved")["log_file"]))
    assert os.listdir(tmp_path) == ["moved"] and len(set(log_paths)) == 3
    assert all(re.fullmatch(r"[\w-]{,110}\.log", path.name, re.ASCII) for path in log_paths)
    assert ["SCIP Status" in path.read_text() for path in log_paths] == [True, True, False]
    assert f"instance: {json.dumps(LABEL)}" in log_paths[2].read_text()


def test_requesting_a_model_file_replaces_only_the_solver_runs(tmp_path):
    run_study = partial(ps.compare, {"a": (X[:, :3], y)}, solvers="highs", methods="stepwise")
    first = run_study(out=tmp_path)
    second, third = (run_study(out=tmp_path, model_format=name) for name in ("mps", None))
    assert (first["wall_time"] == second["wall_time"]).tolist() == [False, True]
    assert "ENDATA" in Path(second["model_file"][0]).read_text()
    pd.testing.assert_frame_equal(third, second)
    pd.testing.assert_frame_equal(read_results(tmp_path), second)


def test_log_keeps_the_output_of_a_crashed_run_and_of_no_other(tmp_path):
    def print_and_exit(X, y, *, seed, **_):
        print(f"output of seed {seed}")
        os._exit(1)

    runs = ps.compare({"a": (X, y)}, methods=print_and_exit, seeds=[1, 2], out=tmp_path)
    logs = [Path(path).read_text().partition("== Process output ==")[2] for path in runs.log_file]
    assert logs == ["\noutput of seed 1\n", "\noutput of seed 2\n"]


def test_trace_of_a_user_method_ends_at_its_refitted_value():
    trace = {"time": [1, 2], "incumbent": [1e3, -1e3]}
    result = {"selected": [0], "time": 3, "trace": trace}
    run = ps.compare({"a": (X, y)}, methods=Method("a", lambda *_, **__: result)).iloc[0]
    assert run.trace["incumbent"] == [1e3, run.value, run.value] and run.time_to_best == 2


def test_long_log_keeps_whole_lines_of_its_start_and_end(tmp_path, monkeypatch):
    monkeypatch.setattr(run_files, "MAX_LOG_BYTES", 20)
    (tmp_path / run_files.SOLVER_LOG_NAME).write_text("".join(f"line {i}\n" for i in range(9)))
    assert run_files.collect_files(tmp_path)["solver_log"] == "line 0\n[lines omitted]\nline 8\n"


@pytest.mark.parametrize("are_accepted", [False, True])
def test_log_has_no_hidden_value_even_if_the_solver_truncates_it(are_accepted):
    options = {"Phrase": "hunter2-long", "LicenseID": 987654, "NodeLimit": 5000}
    solver_log = "Set PHRASE to hunter2...\nuser hunter2-long, id 987654\n5000 nodes\n"
    files = {"solver_log": solver_log, "output_log": "hunt"}
    text = str(redact_logs(files, {"solver_options": options}, are_accepted))
    assert "hunt" not in text and "987654" not in text
    assert "nodes" in text and ("5000" in text) == are_accepted
