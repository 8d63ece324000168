import pickle
import re

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
import scipy.sparse
import statsmodels.formula.api as smf

import pyomo_subset as ps
from pyomo_subset.data.dataset import load_dataset
from pyomo_subset.problem.problem import build_problem, load_inputs
from pyomo_subset.results.factory import make_fit
from pyomo_subset.results.solution import RunSummary, create_solution


def fit_full_model(X, y, **options):
    problem = build_problem(*load_inputs(X, y, options))
    solution = create_solution(problem, np.ones(len(problem.costs), bool))
    return make_fit(problem, solution, RunSummary(status="feasible"))


def test_factor_is_one_term_with_cost_equal_to_rank(cars):
    problem = build_problem(*load_inputs(cars, "mpg", {"categorical": "gears"}))
    costs = dict(zip(problem.schema.terms, problem.costs, strict=True))
    assert costs == {"weight": 1, "power": 1, "noise": 1, "origin": 3, "gears": 2, "turbo": 1}


def test_coefficients_match_statsmodels(cars):
    fit = fit_full_model(cars, "mpg", categorical=["gears"])
    expected = smf.ols("mpg ~ weight + power + noise + origin + C(gears) + turbo", cars).fit()
    assert fit.rss == pytest.approx(expected.ssr)
    assert fit.coef["origin[usa]"] == pytest.approx(expected.params["origin[T.usa]"])
    assert fit.coef["gears[5]"] == pytest.approx(expected.params["C(gears)[T.5]"])
    assert fit.coef["turbo"] == pytest.approx(expected.params["turbo[T.True]"])
    np.testing.assert_allclose(fit.predict(cars.iloc[:, ::-1]), expected.fittedvalues)


def test_factors_levels_creates_one_term_per_level(cars):
    schema = load_dataset(cars, "mpg", factors="levels", exclude="origin[usa]").schema
    levels = [schema.terms[t] for t in schema.get_term_indexes("origin", "include")]
    assert levels == ["origin[asia]", "origin[europe]", "origin[zealand]"]


def test_factor_encodes_all_levels_without_intercept(cars):
    fit = fit_full_model(cars[["origin"]], cars.mpg, intercept=False)
    np.testing.assert_allclose(fit.coef, cars.groupby("origin").mpg.mean())


@pytest.mark.parametrize(
    "convert_table",
    [
        lambda t: t.astype({"origin": "category"}),
        lambda t: t.astype(
            {"origin": pd.CategoricalDtype(["zealand", "usa", "x", "europe", "asia"])}
        ),
        lambda t: t.astype(object),
        lambda t: t.convert_dtypes(),
        lambda t: t.to_dict("list"),
        lambda t: t.to_records(index=False),
        lambda t: t.sample(frac=1, random_state=1).iloc[:, ::-1],
    ],
)
def test_fit_is_invariant_to_container_dtype_and_order(cars, convert_table):
    expected, fit = fit_full_model(cars, "mpg"), fit_full_model(convert_table(cars), "mpg")
    assert fit.size == expected.size
    np.testing.assert_allclose(fit.predict(cars), expected.predict(cars))


def test_object_sparse_and_dense_arrays_are_encoded(cars):
    X, y = cars[["weight", "gears", "origin"]], cars.mpg.to_numpy()
    expected = fit_full_model(X, y, categorical="gears")
    for array in (X.to_numpy(), X.to_numpy().tolist()):
        fit = fit_full_model(array, y[:, None], categorical=1)
        np.testing.assert_allclose(fit.predict(array), expected.predict(X))
    numeric_matrix = X.iloc[:, :2].to_numpy()
    assert (
        fit_full_model(scipy.sparse.csr_array(numeric_matrix), y).rss
        == fit_full_model(numeric_matrix, y).rss
    )
    assert np.shares_memory(load_dataset(numeric_matrix, y).X, numeric_matrix)


def test_incomplete_rows_are_dropped_once_and_reported(cars):
    cars.index += 100
    cars.loc[[101, 102], "power"] = np.nan
    cars.loc[[102, 103], "origin"] = [None, " "]
    cars.loc[104, "mpg"] = np.nan
    cars.loc[105, "noise"] = np.nan
    with pytest.warns(ps.DroppedRowsWarning, match=r"4 of 80 .* power \(2\)") as warning_records:
        fit = fit_full_model(cars, "mpg", exclude="noise")
    assert warning_records[0].filename == __file__
    assert list(fit.dropped) == [101, 102, 103, 104]
    assert fit.missing == {"power": 2, "origin": 2, "mpg": 1}
    assert fit.rss == pytest.approx(
        fit_full_model(cars.drop(fit.dropped), "mpg", exclude="noise").rss
    )
    assert list(cars.index[np.isnan(fit.predict(cars))]) == [101, 102, 103]


def test_single_level_factor_has_zero_cost(cars):
    cars["side"] = ["rear"] + ["front"] * 79
    cars.loc[0, "power"] = np.nan
    with pytest.warns(ps.DroppedRowsWarning):
        assert build_problem(*load_inputs(cars, "mpg", {})).costs[-1] == 0


def test_zero_weights_remove_rows(cars):
    cars["w"] = np.arange(80) % 3
    fit = fit_full_model(cars, "mpg", weights="w")
    repeated = cars.loc[cars.index.repeat(cars.w)].drop(columns="w")
    assert fit.n == (cars.w > 0).sum()
    np.testing.assert_allclose(fit.coef, fit_full_model(repeated, "mpg").coef)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([f"car {i}" for i in range(80)], "like an identifier"),
        (pd.Categorical([f"car {i}" for i in range(80)]), "like an identifier"),
        (pd.date_range("2020-01-01", periods=80), "dates"),
        (["2020-01-31", "2020-02-29"] * 40, "dates"),
        (["31.01.2020", "29.02.2020"] * 40, "dates"),
        (["3 Mar 2020", "March 4, 2020"] * 40, "dates"),
        (["1.5", "2", "3", "?"] * 20, "stored as text, such as '?'"),
        (["1,5", "2,5"] * 40, "stored as text, such as '1,5'"),
        (["$1,200", "$900"] * 40, "stored as text"),
        (["(1,200)", "(3,400)"] * 40, "stored as text"),
        ([1.5, 2.5, 3.5, "n.a."] * 20, "stored as text, such as 'n.a.'"),
        ([f"{i % 8} kg" for i in range(80)], "stored as text"),
        (["gas", "Gas ", "diesel", "gas"] * 20, "'gas' and 'Gas '"),
        ([np.nan] * 80, "has no values"),
        ([1.0] * 79 + [np.inf], "infinity in 1 of 80 rows, first in row 79"),
        ([1j] * 80, "complex"),
        ([[1]] * 80, "containers"),
    ],
)
def test_invalid_column_error_names_column(cars, values, message):
    cars["extra"] = values
    with pytest.raises((ValueError, TypeError), match=f"'extra'.*{re.escape(message)}"):
        load_dataset(cars, "mpg")
    assert "extra" not in load_dataset(cars, "mpg", exclude="extra").schema.terms


@pytest.mark.parametrize("template", ["({}, {}]", "({},{}]", "[{}, {})", "({}, {})", "[{}, {}]"])
def test_interval_labels_are_factors(cars, template):
    labels = [template.format(index + 0.306, index + 1.306) for index in range(10)]
    columns = load_dataset(cars.assign(extra=labels * 8), "mpg").schema.columns
    assert f"extra[{labels[1]}]" in columns


@pytest.mark.parametrize(
    "levels", [["4wd", "fwd"], ["1st", "2nd"], ["10-19", "20-29"], ["mar", "may"], ["+", "-"]]
)
def test_labels_resembling_numbers_or_dates_are_factors(cars, levels):
    assert (
        f"extra[{levels[1]}]" in load_dataset(cars.assign(extra=levels * 40), "mpg").schema.columns
    )


def test_categorical_option_skips_level_format_checks(cars):
    cars["extra"] = ["1", "2", "a", "A"] * 20
    assert load_dataset(cars, "mpg", categorical="extra").X.shape == (80, 11)


@pytest.mark.parametrize(
    ("build_arguments", "message"),
    [
        (
            lambda t: (np.array([[1, 2], [3, np.nan]]), [1, 2], {}),
            "Column 1 contains NaN, first in row 1",
        ),
        (lambda t: (np.eye(2), [1, np.inf], {}), "'y' contains infinity"),
        (lambda t: (np.ma.masked_equal(np.eye(2), 1), [1, 2], {}), "No row is complete"),
        (lambda t: (t, t.mpg[1:], {}), "80 rows but y has 79"),
        (lambda t: (t, t.mpg, {}), "X contains the response 'mpg'"),
        (lambda t: (t, t.mpg[::-1], {}), "different indexes"),
        (lambda t: (t[["power", "power"]], t.mpg, {}), "duplicate column names 'power'"),
        (lambda t: (t, "origin", {}), "'origin' must be numeric"),
        (lambda t: (t, "mgp", {}), "Did you mean 'mpg'"),
        (lambda t: (t, None, {}), "one number per row"),
        (lambda t: (t, t[["mpg", "power"]], {}), "one number per row"),
        (lambda t: (t[:0], "mpg", {}), "Too few rows"),
        (lambda t: (t, "mpg", {"weights": -np.ones(80)}), "negative"),
        (lambda t: (t, "mpg", {"weights": np.zeros(80)}), "All weights are zero"),
        (lambda t: (t, "mpg", {"exclude": "pwer"}), "Did you mean 'power'"),
        (lambda t: (t, "mpg", {"categorical": "gear"}), "Did you mean 'gears'"),
        (lambda t: (t, "mpg", {"include": "origin[usa]"}), "selected as a unit"),
        (lambda t: (t, "mpg", {"factors": "all"}), "'whole' or 'levels'"),
        (lambda t: (t.assign(**{"origin[usa]": 1.0}), "mpg", {}), "duplicate names"),
    ],
)
def test_invalid_input_error_names_cause(cars, build_arguments, message):
    with pytest.raises(ValueError, match=message):
        load_inputs(*build_arguments(cars))


def test_predict_encodes_raw_rows_and_reports_invalid_input(cars):
    fit = pickle.loads(pickle.dumps(fit_full_model(cars, "mpg", categorical="gears")))
    expected = fit.predict(cars)[3]
    row = cars.drop(columns="mpg").iloc[3]
    for single_row in (row, dict(row), list(row), cars[3:4].astype({"gears": float})):
        assert fit.predict(single_row) == pytest.approx([expected])
    with pytest.raises(ValueError, match=r"'origin'.*'mars'"):
        fit.predict(cars.assign(origin="mars"))
    with pytest.raises(ValueError, match="lacks the model's columns 'power'"):
        fit.predict(cars.drop(columns="power"))
    with pytest.raises(
        ValueError, match="'power' must be numeric, but it contains the text 'high'"
    ):
        fit.predict(cars.assign(power="high"))


def test_expression_accepts_levels_or_indicators(cars):
    fit = fit_full_model("mpg ~ log(weight) * origin + scale(power)", cars)
    model = pyo.ConcreteModel()
    model.x = pyo.Var(["weight", "power"], initialize={"weight": 1500, "power": 90})
    expected = fit.predict({"weight": 1500, "power": 90, "origin": "usa"})[0]
    indicators = {"origin[europe]": 0, "origin[usa]": 1, "origin[zealand]": 0}
    for origin in ({"origin": "usa"}, indicators):
        assert pyo.value(fit.expression({**model.x, **origin})) == pytest.approx(expected)
    with pytest.raises(ValueError, match="is a factor"):
        fit.expression({**model.x, "origin": model.x["power"]})
