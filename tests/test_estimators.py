import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import pyomo_subset as ps
from pyomo_subset.estimators import BestSubsetClassifier, BestSubsetRegressor, SparseLTSRegressor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator", [BestSubsetRegressor(), BestSubsetClassifier(), SparseLTSRegressor()], ids=repr
)
def test_estimator_passes_sklearn_checks(estimator):
    results = check_estimator(estimator, on_fail=None)
    assert len(results) > 40
    assert not {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}


def test_estimator_takes_ridge_and_variance_on_sparse_data_without_a_dense_copy():
    rng = np.random.default_rng(0)
    X = sparse.random(2000, 20_000, density=0.002, format="csr", dtype=np.float32, rng=rng)
    y = 20 * X[:, [3, 700]].toarray().sum(axis=1) + 0.01 * rng.normal(size=2000)
    model = BestSubsetRegressor(ridge=0.5, variance=40, threads=1)
    model.fit(X[:, :1000], y)  # Loads the kernels before the measurement.
    tracemalloc.start()
    try:
        predictions = model.fit(X, y).predict(X)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2000 * 20_000 * 4 / 4
    assert np.flatnonzero(model.support_).tolist() == [3, 700]
    A = X[:, [3, 700]].toarray().astype(float)
    A -= A.mean(axis=0)
    slopes = np.linalg.solve(A.T @ A + 0.5 * np.diag(np.sum(A**2, axis=0)), A.T @ y)
    np.testing.assert_allclose(predictions, y.mean() + A @ slopes, atol=1e-5)
    assert model.fit_.value == pytest.approx(np.sum((y - y.mean()) * (y - predictions)) / 40 + 4)


def test_estimator_matches_best_subset(cars):
    X, y = cars.drop(columns="mpg"), cars.mpg
    weights = np.linspace(1, 3, 80)
    model = BestSubsetRegressor("bic", categorical="gears").fit(X, y, weights)
    fit = ps.best_subset(X, y, "bic", categorical="gears", weights=weights)
    np.testing.assert_allclose(model.fit_.coef, fit.coef)
    np.testing.assert_allclose(model.predict(cars.iloc[:, ::-1]), fit.predict(X))
    assert list(model.get_feature_names_out()) == fit.selected
    assert model.transform(X).equals(X[fit.selected])
    with pytest.raises(ValueError, match="weight"):
        model.predict(X.drop(columns="weight"))


def test_selected_level_selects_its_input_column(cars):
    model = BestSubsetRegressor(size=1, factors="levels", exclude="weight")
    model.fit(cars.drop(columns="mpg"), cars.mpg)
    assert model.fit_.selected == ["origin[usa]"]
    assert list(model.get_feature_names_out()) == ["origin"]


def test_pipelines_and_grid_search():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120, 6))
    y = 3 * X[:, 1] - 2 * X[:, 4] + 0.3 * rng.normal(size=120)
    pipeline = make_pipeline(StandardScaler(), BestSubsetRegressor(), LinearRegression())
    search = GridSearchCV(pipeline, {"bestsubsetregressor__size": [1, 2]}, cv=3).fit(X, y)
    assert list(search.best_estimator_[1].get_support(indices=True)) == [1, 4]
    y[:9] += 40
    search = GridSearchCV(
        make_pipeline(StandardScaler(), SparseLTSRegressor(keep=0.8)),
        {"sparseltsregressor__max_size": [1, 2]},
        scoring="neg_median_absolute_error",
        cv=3,
    ).fit(X, y)
    lts_estimator = search.best_estimator_[1]
    assert list(np.flatnonzero(lts_estimator.coef_)) == [1, 4]
    assert not lts_estimator.inlier_mask_[:9].any()


@pytest.mark.parametrize("estimator_class", [BestSubsetRegressor, SparseLTSRegressor])
def test_coefficients_align_with_input_columns(cars, estimator_class):
    X = cars[["noise", "origin", "weight", "turbo"]]
    model = estimator_class(exclude=["noise", "origin"]).fit(X, cars.mpg)
    numeric_matrix = X.assign(origin=1).to_numpy(float)
    np.testing.assert_allclose(numeric_matrix @ model.coef_ + model.intercept_, model.predict(X))
    model = estimator_class(exclude="noise", include=["origin", "turbo"]).fit(X, cars.mpg)
    np.testing.assert_array_equal(model.coef_, [0, np.nan, *model.fit_.coef[["weight", "turbo"]]])


@pytest.mark.parametrize("estimator_class", [BestSubsetRegressor, SparseLTSRegressor])
def test_misaligned_indexes_are_rejected(cars, estimator_class):
    X, shuffled = cars[["weight", "power"]], cars.mpg.sample(frac=1, random_state=0)
    model = estimator_class()
    with pytest.raises(ValueError, match="X and y have different indexes"):
        model.fit(X, shuffled)
    with pytest.raises(ValueError, match="X and weights have different indexes"):
        model.fit(X, cars.mpg, shuffled)
    with pytest.raises(ValueError, match="y and weights have different indexes"):
        model.fit(X.to_numpy(), cars.mpg, shuffled)
    with pytest.raises(ValueError, match="X and y have different indexes"):
        model.fit(X, cars.mpg).score(X, shuffled)


def test_permuted_integer_labels_are_rejected(cars):
    X = pd.DataFrame(cars[["weight", "power", "noise"]].to_numpy())
    for training_data in (X, X.to_numpy()):
        model = BestSubsetRegressor().fit(training_data, cars.mpg)
        np.testing.assert_allclose(model.predict(X), X @ model.coef_ + model.intercept_)
        with pytest.raises(ValueError, match="fitted order"):
            model.predict(X[[2, 0, 1]])
