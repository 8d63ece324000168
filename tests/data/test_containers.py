"""The same data produce the same fit in every container, through every entry point."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import pyomo_subset as ps
from pyomo_subset.data.dataset import load_dataset
from pyomo_subset.estimators import BestSubsetRegressor

pytestmark = pytest.mark.filterwarnings("ignore::pyomo_subset.DroppedRowsWarning")

DOSES = ["none", "low", "high"]
LONG_CODE = 10**17


def convert_to_polars(table):
    return pl.from_pandas(table).cast({"dose": pl.String}).cast({"dose": pl.Enum(DOSES)})


TABLE_CONVERTERS = {
    "nullable": lambda t: t.convert_dtypes(),
    "pandas on Arrow": lambda t: pa.table(t).to_pandas(types_mapper=pd.ArrowDtype),
    "Arrow table": pa.table,
    "Arrow batch": pa.RecordBatch.from_pandas,
    "polars": convert_to_polars,
    "dict of Series": dict,
    "dict of Arrow arrays": lambda t: {name: pa.array(t[name]) for name in t},
    "dict of polars Series": lambda t: convert_to_polars(t).to_dict(),
}
MATRIX_CONVERTERS = {
    "list": np.ndarray.tolist,
    "object": lambda a: a.astype(object),
    "float32": lambda a: a.astype(np.float32),
    "big-endian": lambda a: a.astype(">f8"),
    "masked": np.ma.asarray,
    "matrix": lambda a: sparse.csr_matrix(a).todense(),
    "csr_matrix": sparse.csr_matrix,
    "coo_array": sparse.coo_array,
    "dok_matrix": sparse.dok_matrix,
    "sparse DataFrame": lambda a: pd.DataFrame(a).astype(pd.SparseDtype(float, 0)),
    "structured": lambda a: np.rec.fromarrays(a.T),
    "records": lambda a: pd.DataFrame(a, columns=list("abc")).to_dict("records"),
}
VECTOR_CONVERTERS = {
    "list": np.ndarray.tolist,
    "tuple": tuple,
    "masked": np.ma.asarray,
    "sparse column": lambda v: sparse.csr_matrix(v[:, None]),
    "Index": pd.Index,
    "nullable": lambda v: pd.array(v, dtype="Float64"),
    "DataFrame": pd.DataFrame,
    "pandas on Arrow": lambda v: pd.Series(v, dtype="float64[pyarrow]"),
    "Arrow array": pa.array,
    "Arrow chunks": lambda v: pa.chunked_array([v[:5], v[5:]]),
    "polars Series": pl.Series,
    "polars DataFrame": lambda v: pl.DataFrame({"v": v}),
}


@pytest.fixture
def incomplete_table():
    """Return a table in which rows 1 to 5 each have a missing value in a different dtype."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "x": rng.normal(size=40),
            "visits": pd.array(rng.integers(0, 9, 40), dtype="Int64"),
            "smoker": pd.array(rng.random(40) < 0.5, dtype="boolean"),
            "site": rng.choice(["b", "a"], 40),
            "dose": pd.Categorical(rng.choice(DOSES, 40), DOSES),
            "y": rng.normal(size=40),
        }
    )
    for row, name in enumerate(table.columns[:-1], 1):
        table.loc[row, name] = None
    return table


@pytest.fixture
def regression_arrays():
    rng = np.random.default_rng(1)
    X = rng.integers(0, 4, (30, 3)).astype(float)
    return X, X @ [2, -3, 4] + rng.normal(size=30), rng.uniform(1, 2, 30)


def solve_least_squares(X, y, weights=None):
    """Return the slopes and the fitted values of the full model."""
    design = np.column_stack([np.ones(len(y)), X]).astype(float)
    sqrt_weights = np.sqrt(np.ones(len(y)) if weights is None else weights)
    solution = np.linalg.lstsq(design * sqrt_weights[:, None], y * sqrt_weights, rcond=None)[0]
    return solution[1:], design @ solution


@pytest.mark.parametrize("container", TABLE_CONVERTERS)
def test_tables_preserve_labels_level_order_and_missing_values(incomplete_table, container):
    rows, names = incomplete_table.dropna(), list(incomplete_table.columns[:-1])
    dummies = pd.get_dummies(rows[names], drop_first=True)
    slopes, fitted = solve_least_squares(dummies, rows.y.to_numpy())
    expected = pd.Series(fitted, rows.index).reindex(incomplete_table.index)
    table, X = (
        TABLE_CONVERTERS[container](incomplete_table),
        TABLE_CONVERTERS[container](incomplete_table[names]),
    )
    estimator = BestSubsetRegressor(include=names).fit(X, incomplete_table.y)
    for fit in (
        ps.best_subset(table, "y", include=names),
        ps.best_subset("y ~ .", table, include=names),
        estimator.fit_,
    ):
        assert list(fit.coef.index) == [*names[:3], "site[b]", "dose[low]", "dose[high]"]
        assert list(fit.dropped) == [1, 2, 3, 4, 5]
        np.testing.assert_allclose(fit.coef, slopes)
        np.testing.assert_allclose(fit.predict(table), expected)
    np.testing.assert_allclose(estimator.predict(table), expected)
    assert list(estimator.feature_names_in_) == list(estimator.transform(X).columns) == names


@pytest.mark.parametrize("container", MATRIX_CONVERTERS)
def test_matrix_containers_match_least_squares(regression_arrays, container):
    slopes, fitted = solve_least_squares(*regression_arrays[:2])
    X, y = MATRIX_CONVERTERS[container](regression_arrays[0]), regression_arrays[1]
    fit, estimator = ps.best_subset(X, y), BestSubsetRegressor().fit(X, y)
    np.testing.assert_allclose([fit.coef, estimator.coef_], [slopes] * 2)
    np.testing.assert_allclose([fit.predict(X), estimator.predict(X)], [fitted] * 2)
    assert estimator.transform(X).shape == (30, 3)


@pytest.mark.parametrize("container", VECTOR_CONVERTERS)
def test_vector_containers_match_weighted_least_squares(regression_arrays, container):
    X, (y, weights) = regression_arrays[0], map(VECTOR_CONVERTERS[container], regression_arrays[1:])
    slopes, _ = solve_least_squares(*regression_arrays)
    np.testing.assert_allclose(ps.best_subset(X, y, weights=weights).coef, slopes)
    estimator = BestSubsetRegressor().fit(X, y, weights)
    np.testing.assert_allclose(estimator.coef_, slopes)
    assert estimator.score(X, y, weights) == estimator.score(*regression_arrays)


def test_masked_entry_drops_row(regression_arrays):
    X, y = np.ma.array(regression_arrays[0]), np.ma.array(regression_arrays[1])
    X[0, 1] = y[1] = np.ma.masked
    slopes, _ = solve_least_squares(regression_arrays[0][2:], regression_arrays[1][2:])
    np.testing.assert_allclose(ps.best_subset(X, y).coef, slopes)
    np.testing.assert_allclose(BestSubsetRegressor().fit(X, y).coef_, slopes)


def test_lazy_frame_is_rejected(incomplete_table):
    with pytest.raises(TypeError, match="collect"):
        ps.best_subset(convert_to_polars(incomplete_table).lazy(), "y")


@pytest.mark.parametrize("formula", [None, "y ~ C(code)", "y ~ C(code % 10)"])
@pytest.mark.parametrize(
    "convert", [dict, pl.DataFrame, pa.table, lambda columns: pd.DataFrame(columns, dtype=object)]
)
def test_long_integer_codes_remain_distinct(convert, formula):
    codes = [None, *(LONG_CODE + index % 3 for index in range(12))]
    y = [0.0, *(index % 3 * 10.0 + (-1) ** index for index in range(12))]
    table = convert({"code": codes, "y": y})
    if formula is None:
        fit = ps.best_subset(table, "y", categorical="code")
    else:
        fit = ps.best_subset(formula, table)
    np.testing.assert_allclose(fit.predict(table), [np.nan, *[0, 10, 20] * 4], atol=1e-9)


def test_rounded_float_codes_are_rejected():
    table = pd.DataFrame({"code": LONG_CODE + np.arange(12) % 3 * 10.0, "y": np.arange(12)})
    with pytest.raises(ValueError, match="rounding may have merged"):
        load_dataset(table, "y", categorical="code")


@pytest.mark.parametrize("levels", [["4", "5"], ["04", "05"], ["False", "True"], ["1.5", "2"]])
def test_levels_match_after_csv_round_trip(levels):
    table = pd.DataFrame({"code": levels * 4, "y": [1, 11, -1, 9] * 2})
    fit = ps.best_subset(table, "y", categorical="code")
    restored = pd.read_csv(io.StringIO(table.to_csv(index=False)))
    np.testing.assert_allclose(fit.predict(restored), [0, 10] * 4, atol=1e-9)


def test_number_matching_two_levels_is_rejected():
    table = pd.DataFrame({"code": ["4", "04"] * 4, "y": [1, 11, -1, 9] * 2})
    with pytest.raises(ValueError, match="matches the levels"):
        ps.best_subset(table, "y", categorical="code").predict({"code": 4})
