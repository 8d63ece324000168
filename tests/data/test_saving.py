"""A saved fit loads as the same fit, and a bad file gets a clear error."""

import dataclasses
import datetime
import enum
import json
import pickle
import subprocess
import sys
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import pyomo_subset as ps
from pyomo_subset.data.uncopied import create_plain_schema
from pyomo_subset.results.storage import document
from pyomo_subset.results.storage.values import TABLE

STORED_PATH = Path(__file__).with_name("fit_version_1.json")
BASES = "poly(weight, 2) + ns(power, 3) + cr(noise, df=3, constraints='center') + cc(gears, df=2)"


def fit_every_term(formula, table, **options):
    terms = ps.stepwise(formula, table, max_size=0, **options).schema.terms
    return ps.stepwise(formula, table, include=terms, **options)


FITTERS = {
    "table": lambda t: ps.best_subset(t, "mpg", exclude="noise", categorical="gears"),
    "bases": lambda t: fit_every_term(f"mpg ~ {BASES} + bs(log(power), df=4)", t),
    "transforms": lambda t: fit_every_term(
        "log(mpg) ~ scale(weight) * relevel(origin, 'usa') + I(center(power) > 0)"
        " + I(origin == 'asia'):noise + poly(noise, 2, raw=TRUE) + ns(power)",
        t,
    ),
    "levels": lambda t: ps.stepwise("mpg ~ weight * origin", t, factors="levels"),
    "basis": lambda t: ps.stepwise(ps.make_basis(t[["weight", "power"]], functions="log"), t.mpg),
    "aliased": lambda t: fit_every_term("mpg ~ weight + I(2 * weight) + origin:C(gears)", t),
    "exact": lambda t: ps.stepwise(t[["weight", "power"]], 2 * t.power),
    "empty": lambda t: ps.stepwise("mpg ~ 1", t),
    "offset": lambda t: ps.stepwise("gears ~ power + offset(log(weight))", t, family="poisson"),
    "column": lambda t: ps.stepwise("gears ~ power", t, family="poisson", offset="noise"),
    "separated": lambda t: ps.stepwise(
        t[["power"]], np.where(t.power > 99, "yes", "no"), family="binomial"
    ),
    "trimmed": lambda t: ps.sparse_lts(t, "mpg", 0.9, 5),
    "dc": lambda t: ps.dc_lts("mpg ~ weight + power", t, 0.9, 1),
}


def round_trip(fit, directory):
    fit.save(directory / "fit.json")
    return ps.load_fit(directory / "fit.json")


@pytest.mark.filterwarnings("ignore:Dropped", "ignore:.* separate the fitted rows")
@pytest.mark.parametrize("name", FITTERS)
def test_loaded_fit_equals_the_saved_one(cars, tmp_path, name):
    cars.index = pd.date_range("2024-01-01", periods=len(cars))
    cars.loc["2024-01-03", "weight"] = np.nan
    fit = FITTERS[name](cars)
    loaded = round_trip(fit, tmp_path)
    assert (type(loaded), str(loaded)) == (type(fit), str(fit))
    np.testing.assert_equal(*(item.to_dict() | {"residuals": None} for item in (loaded, fit)))
    np.testing.assert_array_equal(loaded.predict(cars[:9]), fit.predict(cars[:9]))
    pd.testing.assert_frame_equal(loaded.trace, fit.trace)
    if name != "separated":
        assert loaded.expression(cars.iloc[5]) == fit.expression(cars.iloc[5])
    text = (tmp_path / "fit.json").read_text()
    assert json.loads(text, parse_constant=pytest.fail)["format"] == "pyomo_subset.fit/1"
    loaded.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == text


def test_new_process_predicts_the_same_digits(cars, tmp_path):
    fit = FITTERS["transforms"](cars)
    fit.save(tmp_path / "fit.json")
    cars.to_csv(tmp_path / "cars.csv", index=False)
    command = [sys.executable, "-m", "pyomo_subset.cli", "predict", "fit.json", "cars.csv"]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert [float(line.split(",")[1]) for line in lines[1:]] == fit.predict(cars).tolist()


class Color(str, enum.Enum):
    RED = "red"
    BLUE = "blue"


@pytest.mark.parametrize(
    "labels",
    [
        ["1", 1, 1.5, np.inf],
        [True, False],
        [2**70, 2**70 + 1],
        ['\u2028"', "温度\0"],
        [("a", 1), ("a", (2, None))],
        [b"\xff", frozenset([1]), uuid.UUID(int=1), Decimal("1.10"), Fraction(1, 3)],
        [np.float32(0.1), np.int8(3), np.str_("a")],
        [datetime.date(2024, 1, 1), datetime.time(1, 2), datetime.datetime(1500, 1, 1, 1)],
        list(pd.date_range("2024-03-31", periods=2, freq="1ns", tz="Europe/Paris")),
        list(pd.to_timedelta([-1, 10**15])),
        list(pd.period_range("2024", periods=2, freq="Q")),
        list(pd.interval_range(0.5, 2.5, periods=2)),
        list(Color),
    ],
)
def test_names_and_levels_keep_their_types(tmp_path, labels):
    levels = pd.Series(labels * 9, dtype=object)
    table = pd.concat([levels, pd.Series(np.arange(len(levels)) % 5)], axis=1)
    table.columns = pd.Index(labels[:2], dtype=object, tupleize_cols=False)
    y = np.sin(np.arange(len(levels)))
    fit = ps.stepwise(table, y, categorical=labels[:1], include=labels[:2])
    loaded = round_trip(fit, tmp_path)
    assert loaded.selected == labels[:2]
    assert loaded.schema.variables[0].levels == fit.schema.variables[0].levels
    np.testing.assert_array_equal(loaded.predict(table), fit.predict(table))


def test_unsupported_label_leaves_the_previous_file(cars, tmp_path):
    (tmp_path / "fit.json").write_text("previous")
    with pytest.raises(TypeError, match="type object, which cannot be saved"):
        ps.stepwise(cars.rename(columns={"noise": object()}), "mpg").save(tmp_path / "fit.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]


def test_small_table_round_trips():
    table = pd.DataFrame({"mean": [0.1, np.nan], "selected": [[], ["a", 1]], "count": [1, 2]})
    table = table.set_axis(pd.Index([0, 3], name="size"))
    text = json.dumps(TABLE.encode(table), allow_nan=False)
    pd.testing.assert_frame_equal(TABLE.decode(json.loads(text)), table)


def test_file_holds_no_training_rows(cars, tmp_path):
    cars["mpg"] += np.random.default_rng(0).normal(size=len(cars))
    fit = FITTERS["trimmed"](cars)
    fit.save(tmp_path / "fit.json")
    text = (tmp_path / "fit.json").read_text()
    assert not any(repr(value) in text for value in (*cars.mpg, *fit.residuals))


@pytest.mark.parametrize("create_name", [int, "x{}".format])
def test_file_size_does_not_grow_with_numbered_columns(tmp_path, create_name):
    X = np.random.default_rng(0).normal(size=(20, 3))
    fit = ps.stepwise(X, X[:, 1] + X[:, 2] / 9, max_size=1)
    names = tuple(map(create_name, range(50_000)))
    slopes = np.pad(fit.coef, (0, len(names) - 3))
    wide_fit = dataclasses.replace(
        fit,
        selected=[names[1]],
        schema=create_plain_schema(names, inputs=names),
        coef=pd.Series(slopes, names),
        basic_fit=fit.basic_fit._replace(coef=slopes),
    )
    loaded = round_trip(wide_fit, tmp_path)
    assert (tmp_path / "fit.json").stat().st_size < 2000
    assert loaded.coef.equals(wide_fit.coef)
    assert loaded.predict({names[1]: X[:, 1]}).tolist() == fit.predict(X).tolist()


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
def test_stored_version_1_file_loads():
    """The file was saved from `generate_stored_table`. Never edit it: add one for a new version."""
    table = generate_stored_table()
    expected = smf.ols("y ~ cr(x, df=3) + g * z + I(z**2)", table).fit().fittedvalues
    fit = ps.load_fit(STORED_PATH)
    assert (fit.schema.formula, fit.status) == (STORED_FORMULA, "feasible")
    np.testing.assert_allclose(fit.predict(table[3:9]), expected[3:9], rtol=1e-10)


STORED_FORMULA = "y ~ ns(x, 2) + relevel(g, 'b') * scale(z) + poly(z, 2)"


def generate_stored_table():
    x = np.arange(24.0)
    return pd.DataFrame({"x": x, "z": x**3 % 11, "g": list("abc") * 8, "y": x**2 % 17})


def write_signed(path, content):
    checksum = document.compute_checksum(content)
    path.write_text(
        json.dumps({"format": "pyomo_subset.fit/1", "checksum": checksum, "fit": content})
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-20], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"[" * 100_000, "not a saved fit"),
        (lambda data: pickle.dumps(data), "not a saved fit"),
        (lambda data: data.replace(b"fit/1", b"fit/2"), "'pyomo_subset.fit/2'.* upgrade"),
        (lambda data: data.replace(b'"n": 24', b'"n": 25'), "checksum does not match"),
        (lambda data: data + b" " * 200_000, "exceeds 150,000 bytes"),
    ],
)
def test_bad_file_is_refused(tmp_path, monkeypatch, damage, message):
    monkeypatch.setattr(document, "MAX_FILE_BYTES", 150_000)
    (tmp_path / "fit.json").write_bytes(damage(STORED_PATH.read_bytes()))
    with pytest.raises(ValueError, match=message):
        ps.load_fit(tmp_path / "fit.json")


def test_loading_runs_no_code_and_expands_no_huge_range(tmp_path):
    content = json.loads(STORED_PATH.read_text())["fit"]
    expression = content["schema"]["encoding"]["variables"][0]["expression"]
    expression["text"] = f"open({str(tmp_path / 'ran')!r}, 'w')"
    write_signed(tmp_path / "fit.json", content)
    with pytest.raises(ValueError, match=r"damaged.* not supported"):
        ps.load_fit(tmp_path / "fit.json")
    assert not (tmp_path / "ran").exists()
    content["schema"]["inputs"] = {"prefix": None, "start": 0, "count": 10**12}
    write_signed(tmp_path / "fit.json", content)
    with pytest.raises(ValueError, match="too large"):
        ps.load_fit(tmp_path / "fit.json")
