import gc
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import pyomo_subset as ps
from pyomo_subset.cli import main
from tests.truth import enumerate_ranked_subsets

AUTO_MPG_FLAGS = "--target mpg --exclude car_name --categorical cylinders,model_year,origin"
RAW_TABLE_FLAGS = {
    "servo": "--target rise_time --categorical motor screw pgain vgain",
    "auto_mpg": AUTO_MPG_FLAGS,
    "automobile": "--target price",
    "forestfires": "--formula log1p(area)~.",
    "ozone44": "--target upo3",
}


@pytest.fixture
def csv_path(cars, tmp_path):
    cars.to_csv(tmp_path / "cars.csv", index=False)
    return tmp_path / "cars.csv"


@pytest.fixture
def run_json_command(capsys):
    def run_json_command(command, csv_path, options):
        assert main([command, str(csv_path), *options.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run_json_command


@pytest.mark.parametrize("variance", [None, 2.0])
def test_select_passes_ridge_and_variance(run_json_command, csv_path, variance):
    flags = "--target mpg --criterion cp --ridge 0.5" + " --variance 2" * bool(variance)
    expected = ps.best_subset(pd.read_csv(csv_path), "mpg", "cp", ridge=0.5, variance=variance)
    assert run_json_command("select", csv_path, flags)["value"] == pytest.approx(expected.value)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--criterion BIC", {"criterion": "bic"}),
        ("--size 2 --include Noise", {"size": 2, "include": "noise"}),
        ("--exclude weight,turbo --exclude power", {"exclude": ["weight", "turbo", "power"]}),
        ("--categorical gears --factors levels", {"categorical": "gears", "factors": "levels"}),
        ("--group weight noise", {"groups": [["weight", "noise"]]}),
        ("--requires weight=noise,power", {"requires": {"weight": ["noise", "power"]}}),
        ("--weights power --max-size 4", {"weights": "power", "max_size": 4}),
        ("--no-intercept", {"intercept": False}),
        ("--solver scip --time-limit 60 --threads 1", {}),
    ],
)
def test_select_matches_best_subset(cars, csv_path, run_json_command, flags, options):
    actual = run_json_command("select", csv_path, f"--target MPG {flags}")
    fit = ps.best_subset(cars, "mpg", **options)
    assert (actual["selected"], actual["status"]) == (fit.selected, "optimal")
    assert actual["value"] == pytest.approx(fit.value)


def test_select_top_matches_best_subsets_for_formula(cars, csv_path, run_json_command):
    actual = run_json_command(
        "select", csv_path, "--formula mpg~weight*origin --no-hierarchy --top 3"
    )
    fits = ps.best_subsets("mpg ~ weight * origin", cars, "aic", top=3, hierarchy=None)
    assert [model["selected"] for model in actual] == [fit.selected for fit in fits]


def test_lts_reports_outlier_labels(cars, csv_path, run_json_command):
    cars.loc[[4, 9], "mpg"] += 70
    cars.assign(id=range(100, 180)).to_csv(csv_path, index=False)
    assert run_json_command("lts", csv_path, "--target mpg --exclude id --keep 78")["outliers"] == [
        5,
        10,
    ]
    exact_result = run_json_command(
        "lts", csv_path, "--formula mpg~weight --keep 78 --exact --no-progress"
    )
    assert (exact_result["status"], exact_result["outliers"]) == ("optimal", [5, 10])
    assert run_json_command("lts", csv_path, "--target mpg --index id --keep 97.5%")[
        "outliers"
    ] == [104, 109]


def test_exact_fit_serializes_as_strict_json(csv_path, run_json_command):
    csv_path.write_text("a,b,y\n1,5,2\n2,3,4\n3,8,6\n4,1,8\n5,5,10\n")
    actual = run_json_command("select", csv_path, "--target y")
    assert (actual["selected"], actual["value"]) == (["a"], None)


@pytest.mark.parametrize("command", ["select", "select --top 3", "lts"])
def test_command_prints_summary_and_saves_plot(csv_path, tmp_path, capsys, command):
    name, *flags = command.split()
    plot_path = tmp_path / "plot.png"
    assert main([name, str(csv_path), "--target", "mpg", *flags, "--plot", str(plot_path)]) == 0
    assert "origin[usa]" in capsys.readouterr().out
    assert plot_path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--target with one of the columns"),
        ("--target mgp", "Did you mean 'mpg'"),
        ("--target origin", "must be numeric"),
        ("--target mpg --max-size -1", "--max-size must be"),
        ("--target mpg --requires weight", "CHILD=PARENTS"),
        ("--target mpg --plot out.txt", ".png"),
        ("--target mpg --plot nowhere/out.png", "does not exist"),
        ("--target mpg --solver nonsense", "nonsense"),
        ("--target mpg --encoding nonsense", "--encoding"),
        ("--target mpg --top 2 --size 99", "size"),
        ("--formula mpg~(weight", "--formula"),
    ],
)
def test_input_error_prints_one_line(csv_path, capsys, flags, message):
    assert main(["select", str(csv_path), *flags.split()]) == 1
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err


def test_startup_defers_slow_imports():
    command = [sys.executable, "-X", "importtime", "-m", "pyomo_subset.cli", "lts", "no.csv"]
    process = subprocess.run(command, capture_output=True, text=True)
    *imports, error = process.stderr.splitlines()
    assert (process.returncode, error) == (
        1,
        "pyomo-subset: error: no.csv: No such file or directory",
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in imports}
    assert "pandas" in imported_modules
    assert not imported_modules & {"numba", "scipy", "formulaic", "matplotlib", "sklearn"}
    assert not imported_modules & {"pyomo", "pyomo_subset.study.runner"}


def test_call_with_arguments_leaves_garbage_collector_unchanged():
    thresholds, freeze_count = gc.get_threshold(), gc.get_freeze_count()
    assert main(["lts", "no.csv"]) == 1
    assert gc.get_threshold() == thresholds
    # The count falls whenever a frozen object is released.
    assert gc.get_freeze_count() <= freeze_count


@pytest.mark.parametrize("name", RAW_TABLE_FLAGS)
def test_raw_table_fit_is_independent_of_file_format(data_dir, tmp_path, run_json_command, name):
    source, options = data_dir / "raw" / f"{name}.csv", f"{RAW_TABLE_FLAGS[name]} --criterion bic"
    expected = run_json_command("select", source, options)
    assert expected["status"] == "optimal"
    table = pd.read_csv(source).rename(columns=lambda column: f" {column} ")
    semicolon_csv = table.to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n")
    (tmp_path / "t.csv").write_bytes(
        f"Données, 2024\r\n\r\n{semicolon_csv};;\r\n".encode("utf-8-sig")
    )
    table.to_excel(tmp_path / "t.xlsx", index=False, startrow=2)
    for file_name in ("t.csv", "t.xlsx"):
        actual = run_json_command("select", tmp_path / file_name, options)
        assert actual["selected"] == expected["selected"]
        assert actual["value"] == pytest.approx(expected["value"])


@pytest.mark.parametrize("criterion", ["aic", "bic"])
@pytest.mark.parametrize(
    ("name", "instance_name"), [("servo", "d2_servo"), ("auto_mpg", "d3_auto-mpg")]
)
def test_raw_table_fit_matches_published_optimum_and_enumeration(
    data_dir, run_json_command, name, instance_name, criterion
):
    source, options = (
        data_dir / "raw" / f"{name}.csv",
        f"{RAW_TABLE_FLAGS[name]} --criterion {criterion}",
    )
    optima = pd.read_csv(data_dir / "uci" / "optima.csv", index_col=["file", "criterion"])
    by_level = run_json_command("select", source, f"{options} --factors levels")
    assert len(by_level["selected"]) == optima["size"][f"{instance_name}.linereg", criterion]

    table = pd.read_csv(source).drop(columns="car_name", errors="ignore").dropna()
    y = table.pop(options.split()[1])
    factors = options.replace(",", " ").partition("--categorical")[2].split()
    blocks = [pd.get_dummies(table[c]) if c in factors else table[[c]] for c in table]
    end_indexes = np.cumsum([block.shape[1] for block in blocks])
    terms = [list(range(end - b.shape[1], end)) for end, b in zip(end_indexes, blocks, strict=True)]
    value, _, subset = enumerate_ranked_subsets(np.hstack(blocks), y, criterion, terms=terms)[0]
    by_factor = run_json_command("select", source, options)
    assert by_factor["selected"] == list(table.columns[list(subset)])
    assert by_factor["value"] == pytest.approx(value)


def test_error_message_reports_dropped_rows(cars, csv_path, capsys):
    cars.assign(rare=cars.noise[:4]).to_csv(csv_path, index=False)
    assert main(["select", str(csv_path), "--target", "mpg"]) == 1
    assert "missing: rare (76)" in capsys.readouterr().err
