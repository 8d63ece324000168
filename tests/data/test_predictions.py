"""`Block.predict` and `Fit.expression` agree with numeric predictions."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyomo.environ as pyo
import pytest
from scipy import sparse

import pyomo_subset as ps
from pyomo_subset.data.transforms.operations import ELEMENTWISE_FUNCTIONS
from tests.solving.support import QUIET_SCIP_OPTIONS

NON_UNARY_OR_ROUNDING = ("minimum", "maximum", "floor", "ceil")
BLOCK_FACTORIES = {
    "criterion": lambda X, y: ps.criterion_block(X, y, "aic"),
    "fixed size": lambda X, y: ps.fixed_size_block(X, y, 1),
    "trimmed": lambda X, y: ps.trimmed_block(X, y, 0.9, 1),
}


def build_model(X, y, block_type="criterion"):
    """Return a model whose Block has the intercept 7 and the coefficients 1, 2, ..."""
    model = pyo.ConcreteModel()
    model.reg = BLOCK_FACTORIES[block_type](X, y)
    model.reg.intercept.set_value(7, skip_validation=True)
    for value, coefficient in enumerate(model.reg.coef.values(), 1):
        coefficient.set_value(value, skip_validation=True)
    return model


def evaluate_expressions(expressions):
    assert isinstance(expressions, list)
    return [pyo.value(expression) for expression in expressions]


@pytest.mark.parametrize("block_type", BLOCK_FACTORIES)
def test_predict_returns_one_expression_per_table_row(cars, block_type):
    model = build_model(cars[["power", "origin"]], cars.mpg, block_type)
    expected = 7 + cars.power + cars.origin.map({"asia": 0, "europe": 2, "usa": 3, "zealand": 4})
    for table in (
        cars.iloc[:, ::-1],
        pl.from_pandas(cars),
        pa.table(cars),
        cars.to_dict(),
        cars.to_dict("list"),
        cars.to_dict("records"),
        cars[["power", "origin"]].to_numpy(),
    ):
        np.testing.assert_allclose(evaluate_expressions(model.reg.predict(table)), expected)
    assert evaluate_expressions(model.reg.predict(cars[:1])) == pytest.approx([expected[0]])
    assert model.reg.predict(cars[:0]) == []
    for row in (cars.iloc[3], dict(cars.iloc[3]), list(cars.itertuples())[3]):
        assert pyo.value(model.reg.predict(row)) == pytest.approx(expected[3])


def test_array_dimension_distinguishes_row_from_table(cars):
    X = cars[["power", "noise"]].to_numpy()
    model, expected = build_model(X, cars.mpg), 7 + X @ [1, 2]
    for table in (X, X.tolist(), sparse.csr_matrix(X), pd.DataFrame(X)):
        np.testing.assert_allclose(evaluate_expressions(model.reg.predict(table)), expected)
    for row in (X[0], X[0].tolist(), pd.Series(X[0]), dict(enumerate(X[0]))):
        assert pyo.value(model.reg.predict(row)) == pytest.approx(expected[0])
    with pytest.raises(ValueError, match="expected 2 columns"):
        model.reg.predict(np.ones((4, 3)))


def test_series_of_single_input_is_treated_as_column(cars):
    model = build_model(cars[["power"]], cars.mpg)
    np.testing.assert_allclose(evaluate_expressions(model.reg.predict(cars.power)), 7 + cars.power)
    assert pyo.value(model.reg.predict(cars.iloc[2])) == pytest.approx(7 + cars.power[2])


def test_predict_accepts_pyomo_variables(cars):
    model = build_model(cars[["power", "noise"]], cars.mpg)
    model.x = pyo.Var(["power", "noise"], initialize={"power": 10, "noise": 100})
    model.path = pyo.Var(range(3), initialize=lambda _, index: index)
    assert pyo.value(model.reg.predict(model.x)) == 217
    assert evaluate_expressions(model.reg.predict({"power": model.path, "noise": 1})) == [9, 10, 11]


def test_missing_value_error_names_column_and_row(cars):
    model = build_model(cars[["power", "noise"]], cars.mpg)
    cars.loc[5, "noise"] = np.nan
    with pytest.raises(ValueError, match=r"'noise' is missing .* row 5"):
        model.reg.predict(cars)


def test_expression_requires_single_row(cars):
    fit = ps.best_subset(cars, "mpg")
    assert fit.expression(cars[3:4]) == pytest.approx(fit.predict(cars)[3])
    with pytest.raises(ValueError, match="80 rows"):
        fit.expression(cars)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    "term",
    [
        *(f"{name}(power)" for name in ("log2", "log1p", "square", "sqrt", "scale", "floor")),
        "minimum(power, 90)",
        "maximum(power, 90)",
        "I(power % 7)",
        "poly(power, 4)",
        "poly(power, 2, raw=True)",
        "bs(power, df=6)",
        "cr(power, df=4)",
        "cc(power, df=4)",
    ],
)
def test_transform_expression_matches_prediction(cars, term, intercept):
    fit = ps.best_subset(f"mpg ~ {term}", cars, include=term, intercept=intercept)
    model = pyo.ConcreteModel()
    is_range_limited = term.startswith("bs(")
    model.power = pyo.Var(bounds=(cars.power.min(), cars.power.max()) if is_range_limited else None)
    expression = fit.expression({"power": model.power})
    for power, expected in zip(cars.power[:10], fit.predict(cars[:10]), strict=True):
        model.power.set_value(power)
        assert pyo.value(expression) == pytest.approx(expected)


@pytest.mark.parametrize("term", ["I(power > 99)", "bs(power, df=3, degree=0)"])
def test_discontinuous_term_in_pyomo_variable_is_rejected(cars, term):
    fit = ps.best_subset(f"mpg ~ {term}", cars, include=term)
    model = pyo.ConcreteModel()
    model.power = pyo.Var(bounds=(50, 150))
    with pytest.raises(ValueError, match=r"no Pyomo form.*discontinuous"):
        fit.expression({"power": model.power})


@pytest.mark.parametrize("bounds", [None, (-200, 500)])
def test_periodic_spline_expression_matches_prediction_beyond_its_knots(cars, bounds):
    fit = ps.best_subset("mpg ~ cc(power, df=4)", cars, include="cc(power, df=4)")
    model = pyo.ConcreteModel()
    model.power = pyo.Var(bounds=bounds)
    expression = fit.expression({"power": model.power})
    for power in np.linspace(-200, 500, 15):
        model.power.set_value(power)
        assert pyo.value(expression) == pytest.approx(fit.predict({"power": power})[0])


@pytest.mark.parametrize(
    "term",
    [
        *(f"{name}(x)" for name in ELEMENTWISE_FUNCTIONS if name not in NON_UNARY_OR_ROUNDING),
        *("minimum(x, 0.7)", "maximum(x, 0.7)", "scale(x)", "I(2**x + x**x + x**-1.5)"),
        *("poly(x, 4)", "poly(x, 3, raw=True)", "cr(x, df=4)", "cc(x, df=4)"),
        *("bs(x, df=5)", "bs(x, df=3, degree=1)", "bs(log(x), df=4, extrapolation='clip')"),
    ],
)
def test_scip_optimum_of_expression_matches_grid(term):
    x = np.linspace(0.2, 1.4, 40)
    fit = ps.stepwise(f"y ~ {term}", {"x": x, "y": np.sin(5 * x) + x}, include=term)
    assert_scip_minimum_matches_grid(fit, 0.2, 1.4)


@pytest.mark.parametrize("lower", [1e5, -1e6])
@pytest.mark.parametrize("term", ["poly(x, 5)", "poly(x, 5, raw=True)", None])
def test_scip_optimum_is_right_with_monomials_beyond_its_infinity(term, lower):
    x = np.linspace(lower, 1e6, 40)
    data = {"x": x, "y": np.cos(5 * (x - lower) / (1e6 - lower))}
    X, y = (f"y ~ {term}", data) if term else (ps.make_basis(data, degree=4), "y")
    assert_scip_minimum_matches_grid(ps.stepwise(X, y, include=term or "x^4"), lower, 1e6)


def test_quadratic_in_large_units_stays_quadratic():
    x = np.linspace(1e8, 1e9, 40)
    fit = ps.stepwise(ps.make_basis({"x": x}), np.cos(x / 2e8), include="x^2")
    model = pyo.ConcreteModel()
    model.x = pyo.Var(["x"], bounds=(1e8, 1e9))
    assert fit.expression(model.x).polynomial_degree() == 2


def assert_scip_minimum_matches_grid(fit, lower, upper):
    grid_predictions = fit.predict({"x": np.linspace(lower, upper, 1201)})
    model = pyo.ConcreteModel()
    model.x = pyo.Var(bounds=(lower, upper))
    model.objective = pyo.Objective(expr=fit.expression({"x": model.x}))
    options = {**QUIET_SCIP_OPTIONS, "limits/absgap": 1e-3, "limits/time": 20}
    pyo.SolverFactory("scip_direct", options=options).solve(model)
    assert pyo.value(model.objective) == pytest.approx(grid_predictions.min(), abs=2e-3)
