"""Studies of the library's own methods, through the function and the command."""

import contextlib
import itertools
import json
import math
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import psutil
import pytest

import pyomo_subset as ps
from pyomo_subset.cli import main
from pyomo_subset.study import make_instance, read_results
from pyomo_subset.study.methods import create_solver_methods
from tests import truth

X, y = make_instance(30, 5, nonzero=2, correlation=0.7)


def test_exact_methods_match_enumeration_for_criteria_and_sizes():
    options = {"solvers": ["scip", "highs"], "methods": ["search", "stepwise"]}
    runs = ps.compare({"a": (X, y)}, criteria="bic", sizes=3, **options)
    optimum = truth.enumerate_ranked_subsets(X, y, "bic")[0]
    size_three_optimum = truth.enumerate_ranked_subsets(X, y, allowed=lambda _, size: size == 3)[0]
    exact_runs = runs[runs["method"] != "stepwise"]
    assert len(runs) == 7 and set(exact_runs["status"]) == {"optimal"} and not runs["beaten"].any()
    assert exact_runs["value"].tolist() == pytest.approx(
        [optimum[0]] * 3 + [size_three_optimum[0]] * 3
    )
    assert (
        exact_runs["selected"].tolist()
        == [list(optimum[2])] * 3 + [list(size_three_optimum[2])] * 3
    )
    assert (exact_runs["gap"] <= 1e-4).all() and (runs["peak_memory"] > 0).all()
    scip = runs.iloc[0]
    assert scip.formulation == "log" and "pyscipopt" in scip.versions and "scip" in scip.solver
    assert 0 < scip.build_time + scip.solve_time <= scip.time <= scip.wall_time


def test_row_records_the_formulation_or_the_failure_reason():
    formulations = ["conic", {"formulation": "paper", "big_m": 0.01}]
    options = {"formulations": formulations, "strengthen": False, "methods": "search"}
    runs = ps.compare({"a": (X, y)}, solvers=["scip", "highs"], **options)
    conic, paper, highs, _, search = runs.itertuples()
    assert (conic.status, conic.formulation, conic.link) == ("optimal", "conic", "sos1")
    assert (paper.formulation, paper.link, paper.big_m) == ("paper", "big_m", 0.01)
    assert paper.method == "scip paper big_m=0.01 strengthen=False"
    assert paper.best or paper.beaten or paper.status != "optimal"
    assert highs.status == "unsupported" and "conic" in highs.message
    assert search.best and conic.best


def test_unlicensed_solver_is_recorded_and_retried(tmp_path, monkeypatch):
    monkeypatch.setenv("MOSEKLM_LICENSE_FILE", str(tmp_path / "absent.lic"))
    first, second = (ps.compare({"a": (X, y)}, solvers="mosek", out=tmp_path).iloc[0] for _ in "12")
    assert first.status == "unavailable" and "mosek" in first.message.lower()
    assert second.wall_time != first.wall_time and len(read_results(tmp_path)) == 1


def test_killed_solver_is_recorded_and_retry_replaces_its_row(tmp_path):
    instances = {"hard": make_instance(80, 50, correlation=0.9, snr=0.5)}
    run_study = partial(ps.compare, instances, solvers="scip", time_limit=1.5, out=tmp_path)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_study)
        while not future.done():
            for child in psutil.Process().children():
                with contextlib.suppress(psutil.Error):
                    if "study.execution.supervisor" in " ".join(child.cmdline()):
                        for run_process in child.children():
                            if run_process.cpu_times().user > 0.05:
                                run_process.kill()
            time.sleep(0.05)
    assert future.result()["status"].tolist() == ["crashed"]
    assert run_study(retry=True)["status"].tolist() == ["time_limit"]
    assert len((tmp_path / "runs.jsonl").read_text().splitlines()) == 1


def test_inapplicable_axes_create_no_duplicate_methods():
    axes = {"formulation": [None], "link": ["sos1", "big_m"], "big_m": [None, 10.0]}
    assert [method.name for method in create_solver_methods(["scip", "subset_bnb"], axes)] == [
        *("scip link=sos1", "scip link=big_m", "scip link=big_m big_m=10", "subset_bnb")
    ]


def test_trimmed_methods_share_one_objective():
    X, y = make_instance(12, 2, outliers=0.2)
    min_rss = min(
        truth.compute_subset_rss(*truth.standardize_data(X[list(rows)], y[list(rows)]), [column])
        for rows in itertools.combinations(range(12), 9)
        for column in range(2)
    )

    def claim_false_optimum(X, y, **_):
        return {"rss": 2 * min_rss, "status": "optimal"}

    options = {"solvers": "scip", "methods": ["search", "sparse_lts", "dc", claim_false_optimum]}
    runs = ps.compare({"a": (X, y)}, keep=0.75, max_size=1, **options)
    assert runs["status"].tolist() == ["optimal", "optimal", "feasible", "feasible", "optimal"]
    assert runs["value"][:3].tolist() == pytest.approx([9 * math.log(min_rss / 9)] * 3)
    assert runs["value"].tolist() == pytest.approx(9 * np.log(runs["rss"] / 9))
    assert runs["beaten"].tolist() == [False] * 4 + [True]
    for trace in runs["trace"][:2]:
        assert max(trace["bound"]) - 1e-6 <= runs["value"][0] == min(trace["incumbent"])
        assert trace["bound"][-1] == pytest.approx(runs["value"][0], abs=1e-4)


def test_dc_options_reach_the_iteration_and_its_count_is_reported():
    X, y = make_instance(40, 3, outliers=0.1)
    options = {"standardize": False, "tolerance": 1e-6}
    runs = ps.compare({"a": (X, y)}, keep=36, max_size=2, methods=["dc", "dc_paper"], **options)
    assert runs["method"][0] == "dc standardize=False tolerance=1e-06"
    assert runs["iterations"].tolist() == [
        ps.dc_lts(X, y, 36, 2, **options).iterations,
        ps.dc_lts(X, y, 36, 2, extrapolate=False, relative=False, **options).iterations,
    ]


def test_cli_runs_resumes_and_reports_without_overwriting_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savetxt("a.linereg", np.column_stack([y, X]), header="#\n30\n5\n1", comments="")
    pd.DataFrame(X).add_prefix("x").assign(Price=y).to_csv("b.csv", sep=";", index=False)
    (tmp_path / "profile.png").write_text("existing content")
    command_line = (
        "compare a.linereg b.csv --target price --criteria aic,bic --methods search --out s"
    )
    assert main([*command_line.split(), "--json", "--workers", "2"]) == 0
    rows = json.loads(capsys.readouterr().out)
    expected_values = [
        truth.enumerate_ranked_subsets(X, y, criterion)[0][0] for criterion in ("aic", "bic")
    ]
    assert [row["value"] for row in rows] == pytest.approx(expected_values * 2)

    assert main(command_line.split()) == 0
    assert "| search | 4 | 4 |" in capsys.readouterr().out and len(read_results("s")) == 4
    assert main(["compare", "--out", "s", "--format", "latex", "--plot", "profile.png"]) == 0
    assert "search & 4 & 4 &" in capsys.readouterr().out
    assert (tmp_path / "profile.png").read_text() == "existing content"
    assert (tmp_path / "profile-2.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "settings.json").write_text('{"mine": {"solver": "highs"}}')
    command_line = (
        "compare a.linereg --solver-settings settings.json --permutations 2 --node-limit 99 "
        "--model-format lp --out t --trace-plot traces.svg"
    )
    assert main(command_line.split()) == 0
    assert "| mine | 2 | 2 |" in capsys.readouterr().out and (tmp_path / "traces.svg").exists()
    assert (
        set(read_results("t")["node_limit"]) == {99} and len(list(tmp_path.glob("t/*/*.lp"))) == 2
    )

    assert main(["compare", "a.linereg", "--out", "a.linereg"]) == 1
    assert "not a study" in capsys.readouterr().err
