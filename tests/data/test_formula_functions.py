"""Reference levels, natural splines, a spline's range, and offsets inside a formula."""

import numpy as np
import pandas as pd
import patsy
import pyomo.environ as pyo
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.interpolate import CubicSpline

import pyomo_subset as ps
from pyomo_subset.data.dataset import load_dataset


@pytest.mark.parametrize(
    "term",
    [
        "C(origin, Treatment('usa'))",
        'C(origin, Treatment(reference="usa"))',
        "C(origin, Treatment(2))",
        "C(origin, Treatment(-2))",
        "C(origin, contr.treatment('usa'))",
        "C(origin, contr.treatment(base='usa'))",
        "C(origin, contr.treatment(4, base=3))",
        "C(origin, base=3)",
        "C(origin, levels=['usa', 'asia', 'europe', 'zealand'])",
        "relevel(origin, 'usa')",
        "relevel(as.factor(origin), ref = 3)",
        'relevel(factor(origin), ref = "usa")',
        "factor(origin, levels = c('usa', 'mars', 'asia', 'europe', 'zealand'))",
    ],
)
def test_reference_level_matches_statsmodels(cars, term):
    expected = smf.ols("mpg ~ C(origin, Treatment('usa'))", cars).fit()
    fit = ps.stepwise(f"mpg ~ {term}", data=cars, include="origin")
    assert fit.coef.index.tolist() == [f"{term}[{k}]" for k in ("asia", "europe", "zealand")]
    np.testing.assert_allclose([fit.intercept, *fit.coef], expected.params)
    np.testing.assert_allclose(fit.predict(cars[:9]), expected.fittedvalues[:9])


def test_numeric_reference_is_a_level_not_a_position(cars):
    cars["gears"] -= 4
    for term in ("relevel(factor(gears), ref=1)", "relevel(factor(gears), ref='1')"):
        assert load_dataset(f"mpg ~ {term}", cars).schema.variables[0].levels == (1, 0, 2)


def compute_natural_splines(knots, x):
    """Return SciPy's natural splines that are 1 at one knot, extended linearly."""
    spline = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
    clipped = np.clip(x, knots[0], knots[-1])
    return spline(clipped) + spline(clipped, 1) * (x - clipped)[:, None], spline(clipped, 1)


@pytest.mark.parametrize(
    ("arguments", "get_knots", "first_column"),
    [
        ("", lambda x: np.quantile(x, [0, 1]), 1),
        (", 3", lambda x: np.quantile(x, np.linspace(0, 1, 4)), 1),
        (", df = 4, intercept = TRUE", lambda x: np.quantile(x, np.linspace(0, 1, 4)), 0),
        (", knots=c(9, 4), Boundary.knots=c(1, 15)", lambda x: np.array([1, 4, 9, 15]), 1),
    ],
)
def test_natural_spline_and_its_pyomo_forms_match_scipy(arguments, get_knots, first_column):
    x = np.random.default_rng(0).poisson(6, 60).astype(float)
    schema = load_dataset(f"y ~ ns(x{arguments})", {"x": x, "y": np.sin(x)}).schema
    grid, columns = np.linspace(-5, 25, 13), np.arange(len(schema.columns))
    model = pyo.ConcreteModel()
    model.x = pyo.Var()
    for name, basis in zip((None, "x"), compute_natural_splines(get_knots(x), grid), strict=True):
        expected = basis[:, first_column:]
        rows = schema.encode_rows({"x": grid}, columns, name)
        np.testing.assert_allclose(rows, expected, atol=1e-9)
        expressions = schema.encode_point({"x": model.x}, columns, name)
        for value, row in zip(grid, expected, strict=True):
            model.x.set_value(value)
            np.testing.assert_allclose(list(map(pyo.value, expressions)), row, atol=1e-9)


def test_natural_spline_has_the_span_of_patsy():
    x = np.random.default_rng(0).exponential(size=50)
    basis = np.asarray(patsy.dmatrix("0 + cr(x, df=5)", {"x": x}))
    fit = ps.stepwise("y ~ ns(x, df=4)", data={"x": x, "y": np.sin(x)})
    assert fit.size == 4
    np.testing.assert_allclose(fit.predict({"x": x}), sm.OLS(np.sin(x), basis).fit().fittedvalues)


def test_b_spline_outside_its_range_names_the_range_and_remedies():
    x = np.linspace(1, 2, 30)
    fit = ps.stepwise("y ~ bs(x, df=4)", data={"x": x, "y": np.sin(5 * x)})
    model = pyo.ConcreteModel()
    model.x = pyo.Var(bounds=(1, 2.5))
    for call in (lambda: fit.predict({"x": [1.5, 2.5]}), lambda: fit.expression({"x": model.x})):
        with pytest.raises(ValueError, match=r"reaches 2.5, outside .* from 1.0 to 2.0.* ns\(\)"):
            call()


def test_formula_offset_matches_statsmodels():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=60), "t": rng.uniform(1, 9, 60), "u": 0.5})
    table["y"] = rng.poisson(table.t * np.exp(table.a))
    table.loc[0, "t"] = np.nan
    with pytest.warns(ps.DroppedRowsWarning):
        fit = ps.stepwise("y ~ . + offset(log(t)) + offset(u)", data=table, family="poisson")
    offset = np.log(table.t[1:]) + 0.5
    expected = smf.glm("y ~ a", table[1:], family=sm.families.Poisson(), offset=offset).fit()
    assert fit.schema.terms == ("a",)
    np.testing.assert_allclose([fit.intercept, *fit.coef], expected.params)
    np.testing.assert_allclose(fit.predict(table), [np.nan, *expected.fittedvalues])
    model = pyo.ConcreteModel()
    model.x = pyo.Var(["a", "t", "u"], initialize=table.iloc[1, :3].to_dict())
    assert pyo.value(fit.expression(model.x)) == pytest.approx(expected.fittedvalues[1])
    assert fit.predict({"a": 0}, offset=0) == pytest.approx([np.exp(fit.intercept)])
    with pytest.raises(ValueError, match="lacks the model's columns 't'"):
        fit.predict({"a": 0, "u": 0})


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("C(origin, Treatment('USA'))", {}, "'USA', which none.* Use one of 'asia'"),
        ("C(origin, Treatment(4))", {}, "is 4, which none"),
        ("C(origin, Sum)", {}, "has treatment coding"),
        ("relevel(origin, ref=usa)", {}, "put text in quotes"),
        ("C(origin, levels=['usa', 'asia'])", {}, "omits 'europe', 'zealand'"),
        ("ns(gears, df=8)", {}, "knots must increase.* Reduce df"),
        ("ns(power, df=0)", {}, "df must be an integer from 1"),
        ("weight + offset(power)", {}, "offset needs family"),
        ("weight:offset(power)", {"family": "poisson"}, "can only be added"),
        ("weight - offset(power)", {"family": "poisson"}, "can only be added"),
        ("offset(log(noise))", {"family": "poisson"}, r"'offset\(log\(noise\)\)' contains NaN"),
        ("offset(origin)", {"family": "poisson"}, "must be numeric"),
        ("offset(noise)", {"family": "poisson", "offset": "noise"}, "given twice"),
    ],
)
def test_invalid_term_error_names_cause(cars, terms, options, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(f"I(turbo * 2) ~ {terms}", cars, **options)
