import pickle

import formulaic
import numpy as np
import pandas as pd
import pytest

import pyomo_subset as ps
from pyomo_subset.data.dataset import load_dataset
from pyomo_subset.problem.problem import load_inputs
from tests.data.test_encoding import fit_full_model


@pytest.mark.parametrize(
    "formula",
    [
        "mpg ~ (weight + power + C(origin))**2",
        "mpg ~ (weight + origin + C(gears))^3 - weight:origin:C(gears)",
        "mpg ~ .",
        "log(mpg) ~ . - noise + I(weight / power) + {power**2}",
        "mpg ~ origin / weight",
        "mpg ~ power + weight %in% origin",
        "mpg ~ origin:C(gears)",
        "mpg ~ 0 + origin + weight",
        "mpg ~ -1 + weight",
        "mpg ~ weight * power - 1",
        "mpg ~ 1",
        "np.sqrt(mpg) ~ poly(weight, 3) + bs(power, df=4) + center(noise):scale(weight)",
        "mpg ~ cr(power, df=3) + I(origin == 'usa') + C(weight > 1500)",
    ],
)
def test_full_model_matches_formulaic(cars, formula):
    y, X = formulaic.model_matrix(formula, cars)
    fitted = X.to_numpy(float) @ np.linalg.lstsq(X.to_numpy(float), y.to_numpy()[:, 0])[0]
    fit = pickle.loads(pickle.dumps(fit_full_model(formula, cars)))
    np.testing.assert_allclose(fit.predict(cars), fitted, rtol=1e-6)
    # Means and knots come from the fitted rows, not from the new ones.
    np.testing.assert_allclose(fit.predict(cars[5:7]), fitted[5:7], rtol=1e-6)
    assert fit.expression(cars.iloc[5]) == pytest.approx(fitted[5])


def test_interactions_require_their_parents(cars):
    schema = load_dataset("mpg ~ weight * power * C(gears)", cars).schema
    assert schema.parents["weight:C(gears)"] == ("weight", "C(gears)")
    assert len(schema.parents["weight:power:C(gears)"]) == 3
    by_level = load_dataset("mpg ~ weight * origin", cars, factors="levels").schema
    assert by_level.parents["weight:origin[usa]"] == ("weight", "origin[usa]")
    constraints = load_inputs("mpg ~ weight * power", cars, {"hierarchy": None})[1]
    assert constraints.linear_form == ()


def test_term_lookup_accepts_equivalent_spellings(cars):
    schema = load_dataset("mpg ~ weight * C(gears) + I(power ** 2) + I(power^2)", cars).schema
    assert schema.terms == ("weight", "C(gears)", "I(power ** 2)", "weight:C(gears)")
    for name, index in {"gears": 1, "I(power**2)": 2, "gears:weight": 3}.items():
        assert schema.get_term_indexes(name, "include") == [index]


def test_exclude_removes_dependent_terms(cars):
    cars.loc[0, "power"] = np.nan
    formula = "mpg ~ weight * power + log(power)"
    dataset = load_dataset(formula, cars, exclude="power")
    assert (dataset.schema.terms, len(dataset.y)) == (("weight",), 80)
    with pytest.raises(ps.InfeasibleError, match="needs 'power', which is excluded"):
        load_inputs(formula, cars, {"exclude": "power", "include": "weight:power"})


def test_non_identifier_names_are_never_executed(cars, tmp_path):
    code = f"""x"] + open(r'{tmp_path / "ran"}', 'w') + ["x"""
    names = {"weight": code, "power": "Air.Flow", "noise": "a:b", "gears": "温度", "turbo": "µ"}
    table = cars.rename(columns=names)
    assert code in load_dataset("mpg ~ .**2", table).schema.terms
    fit = fit_full_model(
        f"mpg ~ center(`{code}`) + log(Air.Flow) + `a:b` + Q('温度') + I(µ)", table
    )
    expected = fit_full_model("mpg ~ weight + log(power) + noise + gears + turbo", cars)
    assert fit.rss == pytest.approx(expected.rss)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("mpg ~ wieght", "Did you mean 'weight'"),
        ("mpg ~ log(wieght)", "Did you mean 'weight'"),
        ("weight + power", "one response"),
        ("", "one response"),
        ("mpg + power ~ weight", "one response"),
        ("mpg ~ (weight", "formula"),
        ("mpg ~ weight +", "formula"),
        ("mpg ~ weight power", "formula"),
        ("mpg ~ weight | power", "not supported"),
        ("mpg ~ mpg + weight", "also a term"),
        ("mpg ~ weight**0.5", "positive integer"),
        ("mpg ~ weight + weight^2", r"write I\(weight\*\*2\)"),
        ("mpg ~ log(noise)", r"'log\(noise\)' contains NaN"),
        ("mpg ~ log(origin)", "'origin' must be numeric"),
        ("mpg ~ I(weight * 9**9**9**9)", "infinity"),
        ("mpg ~ I(2)", "references no column"),
        ("mpg ~ poly(weight, 10000000)", "limit of 100"),
        ("mpg ~ poly(weight, nonsense=1)", "failed"),
        ("mpg ~ print(weight)", "not supported"),
        ("mpg ~ {weight.sum()}", "not supported"),
        ("mpg ~ I([w for w in weight])", "not supported"),
        ("origin ~ weight", "must be numeric"),
    ],
)
def test_invalid_formula_error_names_cause(cars, formula, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(formula, cars)


def test_formula_of_numeric_columns_shares_memory():
    table = pd.DataFrame(np.random.default_rng(0).standard_normal((30, 4)), columns=list("abcy"))
    assert np.shares_memory(load_dataset("y ~ .", table).X, table["a"].to_numpy())
    reordered = load_dataset("y ~ c + a + b", table.drop(columns="y").assign(y=1.0))
    assert np.array_equal(reordered.X, table[["c", "a", "b"]])


@pytest.mark.parametrize(
    "text", ["10^6", "a`b`", "x ~ y + z", "(a", "b]", "it's", 'a "b"', "a\\b", "50%", "a:b", "a  b"]
)
def test_quoted_text_is_not_syntax(cars, text):
    table = cars.replace({"origin": {"usa": text}}).rename(columns={"power": text})
    data = load_dataset(f"mpg ~ I(origin == {text!r}) + I(Q({text!r})^2)", table)
    np.testing.assert_allclose(data.X, np.column_stack([cars.origin == "usa", cars.power**2]))


@pytest.mark.parametrize(
    ("term", "level"),
    [('origin == "USA"', "'USA'"), ('"mars" != origin', "'mars'"), ("gears == 7", "7")],
)
def test_comparison_with_unknown_level_is_rejected(cars, term, level):
    with pytest.raises(ValueError, match=f"compares with {level}, which none"):
        load_dataset(f"mpg ~ I({term})", cars)


def test_new_rows_may_omit_compared_level(cars):
    schema = load_dataset('mpg ~ I(origin == "usa") + I(gears != 5)', cars).schema
    rows = {"origin": ["asia", "mars"], "gears": [4, 7]}
    assert schema.encode_rows(rows, np.arange(2)).tolist() == [[0, 1], [0, 1]]
