"""`make_basis` against terms computed with NumPy, in every entry point."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyomo.environ as pyo
import pytest
from sklearn.model_selection import cross_val_predict

import pyomo_subset as ps
from pyomo_subset.estimators import BestSubsetRegressor, SparseLTSRegressor
from tests.solving.support import build_loss_model, solve_and_read_fit
from tests.truth import enumerate_ranked_subsets

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
INPUTS = pd.DataFrame(RNG.uniform(1, 4, (40, 2)), columns=["a", "b"])
NEW_INPUTS = pd.DataFrame(RNG.uniform(1, 4, (5, 2)), columns=["a", "b"])
Y = 2 * INPUTS.a / INPUTS.b + 3 * np.log(INPUTS.b) + 0.05 * RNG.standard_normal(40)
FUNCTIONS = {"log": ["a", "b"], "exp": "a", "ratio": "b"}
BASIS = ps.make_basis(INPUTS, functions=FUNCTIONS)


def compute_terms(inputs):
    a, b = inputs.a, inputs.b
    monomials = {"a": a, "b": b, "a^2": a * a, "a*b": a * b, "b^2": b * b}
    others = {"log(a)": np.log(a), "log(b)": np.log(b), "exp(a)": np.exp(a), "a/b": a / b}
    return pd.DataFrame(monomials | others)


def assert_fit_takes_original_inputs(fit):
    expected = fit.intercept + compute_terms(NEW_INPUTS)[fit.coef.index] @ fit.coef
    np.testing.assert_allclose(fit.predict(NEW_INPUTS), expected)
    np.testing.assert_allclose(fit.predict(NEW_INPUTS.to_numpy()), expected)
    model = pyo.ConcreteModel()
    model.x = pyo.Var(["a", "b"], initialize=NEW_INPUTS.iloc[0].to_dict())
    assert pyo.value(fit.expression(model.x)) == pytest.approx(expected[0])


def test_basis_matches_numpy_terms():
    pd.testing.assert_frame_equal(pd.DataFrame(BASIS), compute_terms(INPUTS))
    assert BASIS.equals(ps.make_basis(pl.from_pandas(INPUTS), functions=FUNCTIONS))
    basis = ps.make_basis(INPUTS.to_numpy(), degree=1, functions=[np.sqrt, "reciprocal", "ratio"])
    a, b = INPUTS.to_numpy().T
    np.testing.assert_allclose(basis.T, [a, b, a**0.5, b**0.5, 1 / a, 1 / b, a / b, b / a])
    assert list(basis.columns[[0, 2, -1]]) == [0, "sqrt(x[0])", "x[1]/x[0]"]
    assert list(ps.make_basis(INPUTS, degree=3).columns[5:]) == ["a^3", "a^2*b", "a*b^2", "b^3"]


@pytest.mark.parametrize("solver", [None, "highs"])
def test_best_subset_of_basis_matches_enumeration(solver):
    value, _, subset = enumerate_ranked_subsets(compute_terms(INPUTS), Y, "bic")[0]
    fit = ps.best_subset(BASIS, Y, "bic", solver=solver, threads=1)
    assert (fit.selected, fit.value) == (list(BASIS.columns[list(subset)]), pytest.approx(value))
    assert_fit_takes_original_inputs(fit)


ENTRY_POINTS = {
    "best_subsets": lambda: ps.best_subsets(BASIS, Y, top=2)[1],
    "subset_path": lambda: ps.subset_path(BASIS, Y)[2],
    "stepwise": lambda: ps.stepwise(BASIS, Y),
    "sparse_lts": lambda: ps.sparse_lts(BASIS, Y, 36, 2),
    "dc_lts": lambda: ps.dc_lts(BASIS, Y, 36, 2),
    "block": lambda: solve_and_read_fit(build_loss_model(ps.fixed_size_block(BASIS, Y, 2)), None),
    "pickled": lambda: pickle.loads(
        pickle.dumps(ps.stepwise(pickle.loads(pickle.dumps(BASIS)), Y))
    ),
    "rows": lambda: ps.stepwise(BASIS[::2], Y[::2]),
    "lost input": lambda: ps.stepwise(BASIS[["a/b", "log(b)", "b"]][::2], Y[::2]),
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_fit_of_each_entry_point_takes_original_inputs(name):
    fit = ENTRY_POINTS[name]()
    assert not set(fit.selected) <= {"a", "b"}
    assert_fit_takes_original_inputs(fit)
    terms = BASIS[list(fit.coef.index)]
    np.testing.assert_allclose(fit.predict(terms), fit.intercept + terms @ fit.coef)


@pytest.mark.parametrize("estimator", [BestSubsetRegressor("bic"), SparseLTSRegressor(36, 2)])
def test_estimator_coefficients_align_with_basis(estimator):
    estimator.fit(BASIS, Y)
    expected = estimator.intercept_ + compute_terms(NEW_INPUTS) @ estimator.coef_
    np.testing.assert_allclose(estimator.predict(NEW_INPUTS), expected)
    np.testing.assert_allclose(estimator.predict(compute_terms(NEW_INPUTS)), expected)
    with pytest.raises(ValueError, match="lacks the basis's inputs 'b'"):
        estimator.predict(NEW_INPUTS[["a"]])


def test_estimator_selects_and_cross_validates_basis():
    estimator = BestSubsetRegressor(size=2).fit(BASIS, Y)
    assert list(estimator.get_feature_names_out()) == ["log(b)", "a/b"]
    assert estimator.transform(NEW_INPUTS).equals(compute_terms(NEW_INPUTS)[["log(b)", "a/b"]])
    expected = cross_val_predict(estimator, compute_terms(INPUTS), Y, cv=2)
    np.testing.assert_allclose(cross_val_predict(estimator, BASIS, Y, cv=2), expected)


def test_no_term_reads_response_weights_factor_or_excluded_column(cars):
    basis = ps.make_basis(cars.assign(precision=np.linspace(1, 2, 80)))
    options = {"weights": "precision", "categorical": "gears", "exclude": ["noise", "power^2"]}
    assert list(ps.criterion_block(basis, "mpg", **options).features) == [
        *("weight", "power", "origin", "gears", "turbo", "weight^2", "weight*power")
    ]
    with pytest.raises(ValueError, match="X contains the response 'mpg'"):
        ps.stepwise(basis, cars.mpg)
    with pytest.raises(ValueError, match=r"y='mpg\^2' is a derived term"):
        ps.stepwise(basis, "mpg^2")


def test_missing_input_drops_its_row():
    inputs = INPUTS.astype("Float64")
    inputs.loc[3, "b"] = pd.NA
    with pytest.warns(ps.DroppedRowsWarning, match=r"missing: b \(1\)"):
        fit = ps.stepwise(ps.make_basis(inputs, functions=FUNCTIONS), Y)
    assert fit.value == pytest.approx(ps.stepwise(compute_terms(INPUTS).drop(3), Y.drop(3)).value)


@pytest.mark.parametrize("names", [("a + b", "log(`{0}`)"), ("x1", "x0"), (("t", 1), 2.5)])
def test_column_names_are_not_parsed(names):
    inputs, new_inputs = (
        table.set_axis(pd.Index(names, tupleize_cols=False), axis=1)
        for table in (INPUTS, NEW_INPUTS)
    )
    options = {"degree": 2, "functions": ["log", "ratio"]}
    fit = ps.stepwise(ps.make_basis(inputs, **options), Y)
    expected = ps.stepwise(ps.make_basis(INPUTS, **options), Y).predict(NEW_INPUTS)
    np.testing.assert_allclose(fit.predict(new_inputs), expected)


@pytest.mark.parametrize(
    "basis",
    [
        BASIS.assign(**{"a*b": BASIS["a*b"] / 2}),
        BASIS.assign(a=1.0),
        BASIS[["a/b"]][::-1].reset_index(drop=True),
    ],
    ids=["scaled", "replaced input", "relabelled"],
)
def test_modified_basis_is_rejected(basis):
    with pytest.raises(ValueError, match="no longer equals its definition"):
        ps.stepwise(basis, Y)


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        ({"a": [1, 2], "b": [0, 1]}, {"functions": "log"}, "positive values, but column 'b'"),
        ({"a": [-1, 2]}, {"functions": ["sqrt"]}, "non-negative values, but column 'a'"),
        ({"a": [1, 2], "b": [-1, 1]}, {"functions": ["ratio"]}, "excludes 0, but column 'b'"),
        ({"a": [0, 2]}, {"functions": ["reciprocal"]}, "excludes 0, but column 'a'"),
        ({"p": [1, 1e5]}, {"functions": ["exp"]}, r"'exp\(p\)' overflows in row 1, where 'p'"),
        ({"p": [1, 1e200]}, {}, r"'p\^2' overflows"),
        ({"p": [1, np.inf]}, {}, "'p' contains infinity"),
        (np.ones((2, 30)), {"degree": 9}, "degree=9 in 30 columns has 211,915,131 terms"),
        (INPUTS, {"degree": 0}, "degree must be an integer of at least 1"),
        (INPUTS, {"functions": ["ln"]}, "'ln' is unknown. Choose from log,"),
        (INPUTS, {"functions": {"log": "c"}}, "'c' is unknown"),
        ({"a": [1], "a^2": [1]}, {}, r"duplicate names 'a\^2'"),
        ({"a": ["u", "v"]}, {}, "no numeric column"),
        (BASIS, {}, "already a basis"),
    ],
)
def test_invalid_basis_is_rejected(X, options, message):
    with pytest.raises(ValueError, match=message):
        ps.make_basis(X, **options)
