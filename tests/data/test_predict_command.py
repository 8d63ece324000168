"""`--save` and `pyomo-subset predict`."""

import csv
import io

import numpy as np
import pandas as pd
import pytest

import pyomo_subset as ps
from pyomo_subset.cli import main


@pytest.fixture
def run_predict(tmp_path, monkeypatch, capsys):
    """Return a function that predicts the rows in `text`, and returns the cells or the error."""
    monkeypatch.chdir(tmp_path)

    def run(text, *arguments):
        capsys.readouterr()
        (tmp_path / "new.csv").write_text(text)
        status = main(["predict", "fit.json", "new.csv", *arguments])
        captured = capsys.readouterr()
        return captured.err if status else list(csv.reader(io.StringIO(captured.out)))

    return run


def get_predictions(rows):
    return [float(row[1] or "nan") for row in rows[1:]]


@pytest.mark.parametrize("command", ["select", "lts"])
def test_saved_fit_predicts_its_own_file(cars, run_predict, command):
    cars["gears"] = "0" + cars.gears.astype(str)
    cars.to_csv("cars.csv", index=False, sep=";", decimal=",")
    arguments = [command, "cars.csv", "--target", "mpg", "--categorical", "gears"]
    assert main([*arguments, "--include", "gears,turbo", "--save", "fit.json"]) == 0
    rows = run_predict("A title\n" + cars.to_csv(index=False, sep=";", decimal=","))
    assert get_predictions(rows) == ps.load_fit("fit.json").predict(cars).tolist()
    assert [row[0] for row in rows[:3]] == ["row", "1", "2"]
    assert main([*arguments, "--save", "./cars.csv"]) == 1
    assert pd.read_csv("cars.csv", sep=";").shape == cars.shape


@pytest.mark.parametrize("term", ["g", "I(g == '01') + I(g == 'NA') + I(g == 'a  b')"])
def test_levels_are_read_as_they_were_fitted(run_predict, term):
    table = pd.DataFrame(
        {"g": pd.Categorical(["01", "1", "NA", "a  b"] * 3), "y": [1, 2, 3, 4] * 3}
    )
    ps.stepwise(f"y ~ {term}", table, start="full").save("fit.json")
    assert get_predictions(run_predict("g\n01\n1\n")) == pytest.approx([1, 2])
    rows = run_predict("g,note\nNA,x\n,y\na b,z\n")
    np.testing.assert_allclose(get_predictions(rows), [3, np.nan, 4])
    if term == "g":
        assert "levels that the fitted rows lack: '001'" in run_predict("g\n001\n")


def test_grid_single_column_and_array_names(run_predict):
    X = np.random.default_rng(0).normal(size=(20, 2))
    ps.stepwise(X, X @ [1, 2]).save("fit.json")
    assert get_predictions(run_predict("0,1\n0,0\n1,0\n0,1\n1,1\n")) == pytest.approx([0, 1, 2, 3])
    assert "lacks the fit's columns '1'" in run_predict("0,b\n1,2\n")
    ps.stepwise({"x": X[:, 0]}, 2 * X[:, 0]).save("fit.json")
    assert get_predictions(run_predict("x\n1,5\n2,25\n")) == pytest.approx([3, 4.5])
    ps.stepwise("y ~ 1", {"y": [1, 2, 3]}).save("fit.json")
    assert get_predictions(run_predict("a,b\n1,2\n3,4\n")) == [2, 2]


def test_offset_is_read_from_the_file(cars, run_predict):
    text = cars.to_csv(index=False)
    for formula, offset in [("gears ~ offset(noise)", None), ("gears ~ 1", "noise")]:
        fit = ps.stepwise(formula, cars, family="poisson", offset=offset)
        fit.save("fit.json")
        assert get_predictions(run_predict(text)) == fit.predict(cars).tolist()
    ps.stepwise("gears ~ 1", cars, family="poisson", offset=cars.noise).save("fit.json")
    assert "--offset" in run_predict(text)
    assert get_predictions(run_predict(text, "--offset", "noise")) == fit.predict(cars).tolist()


def test_labels_stay_text_and_inputs_are_not_overwritten(run_predict, tmp_path):
    ps.stepwise({"x": [1, 2, 3]}, [2, 4, 6]).save("fit.json")
    text = '=id,x\n007,1\n=1+2,1\n-5,1\n"@a,""b""",1\n'
    assert run_predict(text, "--index", "=id", "--output", "out.csv") == []
    labels = [row[0] for row in csv.reader((tmp_path / "out.csv").read_text().splitlines())]
    assert labels == ["'=id", "007", "'=1+2", "-5", '\'@a,"b"']
    (tmp_path / "link.csv").symlink_to("new.csv")
    for name in ("new.csv", "link.csv", "fit.json"):
        assert "would overwrite an input" in run_predict(text, "--output", name)
    assert (tmp_path / "new.csv").read_text() == text
