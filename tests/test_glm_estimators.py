"""The classifier and the regressor's families, against statsmodels."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.metrics import d2_tweedie_score
from sklearn.model_selection import cross_val_score

import pyomo_subset as ps
from pyomo_subset.estimators import BestSubsetClassifier, BestSubsetRegressor

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(120, 4)), columns=list("abcd"))
OFFSET = rng.normal(0, 0.5, 120)
IS_EVENT = 1.5 * X.a - X.c + rng.logistic(size=120) > 0
COUNTS = rng.poisson(np.exp(0.6 * X.b + OFFSET))


def fit_reference(y, columns, family, **options):
    return sm.GLM(y, sm.add_constant(X[list(columns)]), family, **options).fit()


@pytest.mark.parametrize("dtype", [object, "category", "string"])
def test_classifier_matches_enumeration(dtype):
    y = IS_EVENT.map({True: "yes", False: "no"}).astype(dtype)
    model = BestSubsetClassifier().fit(X, y, offset=OFFSET)
    subsets = (s for size in range(5) for s in itertools.combinations("abcd", size))
    fits = (fit_reference(IS_EVENT, s, sm.families.Binomial(), offset=OFFSET) for s in subsets)
    expected = min(fits, key=lambda fit: fit.aic)
    assert model.classes_.tolist() == ["no", "yes"]
    assert "is yes, against no" in model.fit_.summary()
    assert model.get_feature_names_out().tolist() == expected.params.index[1:].tolist()
    np.testing.assert_allclose(model.coef_, [expected.params.reindex(X.columns).fillna(0)], 1e-6)
    np.testing.assert_allclose(model.intercept_, expected.params[["const"]], 1e-6)
    np.testing.assert_allclose(model.predict_proba(X, OFFSET)[:, 1], expected.mu, 1e-6)
    assert model.score(X, y, offset=OFFSET) == np.mean((expected.mu > 0.5) == IS_EVENT)


@pytest.mark.parametrize("criterion", ["bic", "aicc", "ebic"])
def test_sample_weight_repeats_rows(criterion):
    weights = np.arange(120) % 5
    weighted = BestSubsetClassifier(criterion).fit(X, IS_EVENT, weights).fit_
    rows = X.index.repeat(weights)
    repeated = BestSubsetClassifier(criterion).fit(X.loc[rows], IS_EVENT[rows]).fit_
    assert (weighted.criterion, weighted.selected) == (criterion, repeated.selected)
    assert weighted.value == pytest.approx(repeated.value)


def test_separable_classes_have_finite_ordered_scores_and_no_finite_slope():
    model = BestSubsetClassifier().fit(X, X.b > 0.2)
    with pytest.warns(RuntimeWarning, match="separate"):
        scores, labels = model.decision_function(X), model.predict(X)
    assert np.isfinite(scores).all()
    np.testing.assert_array_equal(np.argsort(scores), np.argsort(X.b))
    np.testing.assert_array_equal(labels, X.b > 0.2)
    assert np.isfinite(model.coef_[0]).tolist() == [True, False, True, True]


def test_quasi_separation_keeps_the_other_rows_probabilities():
    table = pd.DataFrame({"treated": [1] * 10 + [0] * 20})
    model = BestSubsetClassifier().fit(table, [1] * 15 + [0] * 15)
    assert model.coef_.tolist() == [[np.inf]]
    np.testing.assert_allclose(model.predict_proba(table)[[0, -1], 1], [1, 0.25])
    assert np.isfinite(model.predict_log_proba(table)).all()


def test_missing_labels_are_dropped_and_incomplete_rows_have_no_class():
    with pytest.warns(ps.DroppedRowsWarning):
        model = BestSubsetClassifier().fit(X, IS_EVENT.astype("boolean").mask(X.index < 3))
    assert (model.fit_.n, model.classes_.dtype) == (117, bool)
    incomplete = X.mask(X > 2)
    assert np.isnan(model.predict_proba(incomplete)).any()
    with pytest.raises(ValueError, match="has no class"):
        model.predict(incomplete)


@pytest.mark.parametrize(
    ("y", "weights", "message"),
    [
        (np.arange(120) % 3, None, "Only binary.*0, 1, 2"),
        (X.a.abs() / 9, None, "continuous"),
        (IS_EVENT, IS_EVENT * 1.0, "one class"),
        (IS_EVENT, np.full(120, 1 / 120), "its sum is 1"),
        (IS_EVENT[::-1], None, "different indexes"),
    ],
)
def test_classifier_rejects_invalid_targets_and_weights(y, weights, message):
    with pytest.raises(ValueError, match=message):
        BestSubsetClassifier().fit(X, y, weights)


def test_poisson_regressor_takes_an_offset_as_a_vector_or_a_column():
    expected = fit_reference(COUNTS, "b", sm.families.Poisson(), offset=OFFSET)
    model = BestSubsetRegressor("bic", family="poisson").fit(X, COUNTS, offset=OFFSET)
    np.testing.assert_allclose(model.predict(X, OFFSET), expected.mu, 1e-6)
    with pytest.raises(ValueError, match="pass offset"):
        model.predict(X)
    table = X.assign(exposure=OFFSET)[["a", "exposure", "b", "c", "d"]]
    model = pickle.loads(pickle.dumps(model.set_params(offset="exposure").fit(table, COUNTS)))
    np.testing.assert_allclose(model.predict(table.iloc[:, ::-1]), expected.mu, 1e-6)
    with pytest.warns(UserWarning, match="feature names"):
        np.testing.assert_allclose(model.predict(table.to_numpy()), expected.mu, 1e-6)
    assert model.support_.tolist() == [False, False, True, False, False]
    assert model.score(table, COUNTS) == pytest.approx(
        d2_tweedie_score(COUNTS, expected.mu, power=1)
    )
    assert cross_val_score(model, table, COUNTS, cv=2).min() > 0
    with pytest.raises(ValueError, match="do not pass it to fit"):
        model.fit(table, COUNTS, offset=OFFSET)


def test_binomial_regressor_fits_proportions():
    trials = np.arange(120) % 7 + 1
    shares = np.random.default_rng(1).binomial(trials, 1 / (1 + np.exp(-X.d))) / trials
    model = BestSubsetRegressor(size=1, family="binomial").fit(X, shares, trials)
    expected = fit_reference(shares, "d", sm.families.Binomial(), var_weights=trials)
    np.testing.assert_allclose(model.predict(X), expected.mu, 1e-6)
    explained = 1 - expected.deviance / expected.null_deviance
    assert model.score(X, shares, trials) == pytest.approx(explained)


def test_least_squares_regressor_rejects_an_offset():
    with pytest.raises(ValueError, match="offset needs family"):
        BestSubsetRegressor().fit(X, COUNTS).predict(X, OFFSET)
