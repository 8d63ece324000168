"""`Block.predict_derivative` against finite differences, and monotone fits against enumeration."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.core.expr import LinearExpression

import pyomo_subset as ps
from tests.data.test_predictions import build_model, evaluate_expressions
from tests.solving.support import (
    SOLVERS,
    build_loss_model,
    compute_aic,
    compute_constrained_rss,
    list_subsets,
    solve_and_read_fit,
)

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
DATA = pd.DataFrame(RNG.uniform(0.2, 1.4, (60, 3)), columns=["a", "b", "y"])
DATA["g"] = RNG.choice(["u", "v", "w"], 60)
POINTS = pd.DataFrame({"a": [0.31, 0.62, 0.93, 1.27], "b": [1.1, 0.4, 0.8, 0.5], "g": list("uvwv")})
OUTSIDE_POINTS = POINTS.assign(a=[-1.3, 0.05, 1.6, 3.1])
SMOOTH_TERMS = [
    " + ".join(f"{name}(a * b)" for name in ("log", "log2", "log10", "log1p", "exp", "sqrt")),
    " + ".join(f"np.{name}(a / b)" for name in ("square", "sin", "cos", "tanh")),
    "tan(a) + center(a) + scale(a * a) + I(-a + (+b) - 1 / a)",
    "I(a**b) + I(2**a) + I(a^-1.5) + I((a - 1)**3) + I(b * a**0)",
    "a * b * g + a:log(a) + a:I(g == 'u')",
    "poly(a, 5):b + poly(log(a), 3, raw=True)",
    "bs(a, df=6):g",
    "bs(a * a, df=4, degree=2)",
    "cr(a, df=5):cr(b, df=3)",
    "cc(a, df=4)",
]
PIECEWISE_TERMS = ["abs(a - 1) + minimum(a, b) + maximum(b, a * a)", "bs(a, df=4, degree=1)"]


def compute_finite_differences(block, points, name, step=1e-6):
    upper, lower = (
        np.array(evaluate_expressions(block.predict(points.assign(**{name: points[name] + h}))))
        for h in (step, -step)
    )
    return (upper - lower) / (2 * step)


def assert_derivatives_match(model, points, name, is_smooth=True):
    expected = pytest.approx(compute_finite_differences(model.reg, points, name), 1e-6, 1e-6)
    assert evaluate_expressions(model.reg.predict_derivative(points, name)) == expected
    rows = points.to_dict("records")
    assert [pyo.value(model.reg.predict_derivative(row, name)) for row in rows] == expected
    if is_smooth:
        variable = pyo.Var(bounds=(points[name].min(), points[name].max()))
        model.add_component(f"variable_{name}", variable)
        values = []
        for row in rows:
            expression = model.reg.predict_derivative(row | {name: variable}, name)
            variable.set_value(row[name])
            values.append(pyo.value(expression))
        assert values == expected


@pytest.mark.parametrize("terms", SMOOTH_TERMS + PIECEWISE_TERMS)
def test_formula_derivative_matches_finite_differences(terms):
    model = build_model(f"y ~ b + {terms}", DATA)
    assert_derivatives_match(model, POINTS, "a", terms in SMOOTH_TERMS)
    assert_derivatives_match(model, POINTS, "b", terms in SMOOTH_TERMS)


@pytest.mark.parametrize(
    ("term", "is_smooth"),
    [
        ("bs(a, df=5, extrapolation='extend')", True),
        ("bs(a, df=5, extrapolation='clip')", False),
        ("bs(a, df=5, extrapolation='zero')", False),
        ("cr(a, df=4)", True),
        ("cc(a, df=4)", True),
    ],
)
def test_spline_derivative_outside_knots(term, is_smooth):
    assert_derivatives_match(build_model(f"y ~ a + {term}", DATA), OUTSIDE_POINTS, "a", is_smooth)


@pytest.mark.parametrize("block_type", ["criterion", "fixed size"])
def test_basis_derivative_matches_finite_differences(block_type):
    basis = ps.make_basis(DATA, degree=3, functions=["log", "exp", "ratio", "reciprocal"])
    assert_derivatives_match(build_model(basis, "y", block_type), POINTS, "a")


def test_table_gives_flat_linear_expressions():
    model = build_model(ps.make_basis(DATA[["a", "b"]]), DATA.y)
    expressions = model.reg.predict(POINTS) + model.reg.predict_derivative(POINTS, "a")
    assert {type(expression) for expression in expressions} == {LinearExpression}
    assert [len(expression.linear_vars) for expression in expressions] == [6] * 4 + [3] * 4


def test_zero_derivative_is_a_valid_constraint_body():
    model = build_model("y ~ b + I(a**2)", DATA)
    model.limit = pyo.Constraint(expr=model.reg.predict_derivative({"a": 0.0}, "a") >= 0)
    assert pyo.value(model.limit.body) == 0


@pytest.mark.parametrize(
    ("terms", "x", "name", "message"),
    [
        ("a", POINTS, "aa", "'aa' is unknown. Did you mean 'a'"),
        ("a", POINTS, "b", "No term depends on 'b'"),
        ("a * g", POINTS, "g", "'g' has no derivative.*factor"),
        ("I(a > 1)", POINTS, "a", r"'I\(a > 1\)' has no derivative.*discontinuous"),
        ("floor(3 * a)", POINTS, "a", "no derivative.*discontinuous"),
        ("bs(a, df=3, degree=0)", POINTS, "a", "no derivative.*discontinuous at the knot"),
        ("bs(a, df=4)", OUTSIDE_POINTS, "a", "outside the spline's range"),
        ("log(a)", OUTSIDE_POINTS, "a", r"'log\(a\)' is missing or not finite in row 0"),
        ("log(a)", {"a": -1}, "a", r"'log\(a\)' is missing or not finite in x"),
        ("sqrt(a)", {"a": 0}, "a", "not finite in x, so it has no derivative in 'a'"),
        ("a:b", POINTS.assign(b=[1, np.nan, 1, 1]), "a", "'b' is missing or not finite in row 1"),
        ("a:b", {"a": 1}, "a", "lacks the model's columns 'b'"),
    ],
)
def test_undefined_derivative_is_rejected(terms, x, name, message):
    with pytest.raises(ValueError, match=message):
        build_model(f"y ~ {terms}", DATA).reg.predict_derivative(x, name)


@pytest.mark.parametrize("term", ["abs(a - 1)", "bs(a, df=4, degree=1)"])
def test_discontinuous_derivative_in_variable_is_rejected(term):
    model = build_model(f"y ~ {term}", DATA)
    model.a = pyo.Var(bounds=(0.5, 1.2))
    with pytest.raises(ValueError, match=r"derivative.* is discontinuous"):
        model.reg.predict_derivative({"a": model.a}, "a")


@pytest.mark.parametrize("solver", [None, *SOLVERS])
def test_monotone_fit_matches_enumeration(solver):
    a, points = DATA.a.to_numpy(), np.array([0.2, 0.6, 1.0, 1.4])
    y = np.sin(2 * a) + 0.1 * DATA.y.to_numpy()
    model = build_loss_model(ps.criterion_block(ps.make_basis({"a": a}, degree=3), y))
    slopes = model.reg.predict_derivative({"a": points}, "a")
    model.increasing = pyo.Constraint(range(4), rule=lambda _, index: slopes[index] >= 0)
    X, limits = a[:, None] ** [1, 2, 3], [([-1, -2 * t, -3 * t * t, 0], 0) for t in points]
    expected = min(
        compute_aic(compute_constrained_rss(X, y, subset, limits), len(subset), len(y))
        for subset in list_subsets(3)
    )
    fit = solve_and_read_fit(model, solver)
    assert (fit.status, fit.least_squares) == ("optimal", False)
    assert fit.value == pytest.approx(expected, abs=1e-3)
