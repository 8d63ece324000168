import signal
import sys
import threading

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.interpolate import BSpline
from sklearn import model_selection

import pyomo_subset as ps
from pyomo_subset.analysis.batch import runner
from pyomo_subset.analysis.context import AnalysisContext, TaskBudget
from pyomo_subset.analysis.resampling import selector
from pyomo_subset.analysis.resampling.folds import create_folds
from pyomo_subset.data.dataset import load_dataset
from tests.analysis.reference import FAMILIES, OPTION_CASES, fit_all_models, generate_glm
from tests.truth import generate_problem


def select_rows(options, rows):
    return {k: v[rows] if isinstance(v, np.ndarray) else v for k, v in options.items()}


def compute_curve(X, y, folds, **options):
    """Return the mean held-out loss by size, and its standard error."""
    row_weights, losses, weights = options.get("weights", np.ones(len(y))), [], []
    for train, test in folds:
        models = fit_all_models(X[train], y[train], **select_rows(options, train))
        coef = np.array([m.coef for _, m in sorted({m.size: m for m in models[::-1]}.items())])
        eta = coef[:, :1] + coef[:, 1:] @ X[test].T
        errors = (y[test] - eta) ** 2
        if family := FAMILIES.get(options.get("family")):
            means = family.fitted(eta + options["offset"][test])
            errors = [family.resid_dev(y[test], mean) ** 2 for mean in means]
        losses.append(np.average(errors, axis=1, weights=row_weights[test]))
        weights.append(row_weights[test].sum())
    mean = np.average(losses, axis=0, weights=weights)
    variance = np.average((losses - mean) ** 2, axis=0, weights=weights)
    return mean, np.sqrt(variance / (len(losses) - 1))


def generate_routes(monkeypatch):
    """Yield once for each way to solve a sample: batch, compressed search and plain search."""
    yield
    monkeypatch.setattr(runner, "_NODES_PER_RECORD", dict.fromkeys(range(3), 0))
    yield
    monkeypatch.setattr(AnalysisContext, "allows_batch_search", False)
    monkeypatch.setattr(selector, "_MIN_NODES_PER_START", 0)
    yield


@pytest.mark.parametrize("case", OPTION_CASES)
def test_curve_and_rules_match_enumeration(case, monkeypatch):
    X, y = generate_problem(5, "correlated", p=6)
    options, reference_options = OPTION_CASES[case]
    splitter = model_selection.KFold(3, shuffle=True, random_state=0)
    losses, errors = compute_curve(X, y, splitter.split(X), **reference_options)
    for _ in generate_routes(monkeypatch):
        fit = ps.cross_validate_size(X, y, splitter, threads=2, **options)
        assert fit.cv["loss"].tolist() == pytest.approx(losses)
        assert fit.cv["standard_error"].tolist() == pytest.approx(errors)
        assert (fit.size, fit.status) == (fit.cv.index[losses.argmin()], "optimal")
    expected = ps.best_subset(X, y, size=fit.size, **options)
    assert [fit.rss, fit.value, *fit.coef] == pytest.approx(
        [expected.rss, expected.value, *expected.coef]
    )
    is_within = losses <= (losses + errors)[losses.argmin()]
    assert (
        ps.cross_validate_size(X, y, splitter, "1se", **options).size == fit.cv.index[is_within][0]
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_glm_curve_and_stability_match_statsmodels(family):
    X, y, options = generate_glm(family, n=120, p=3)
    folds = list(model_selection.KFold(3).split(X))
    fit = ps.cross_validate_size(X, y, folds, **options)
    assert fit.cv["loss"].tolist() == pytest.approx(compute_curve(X, y, folds, **options)[0])
    resamples = np.random.default_rng(0).integers(120, size=(3, 120))
    best = [fit_all_models(X[r], y[r], **select_rows(options, r))[0].terms for r in resamples]
    stability = ps.compute_stability(X, y, resamples=resamples, **options)
    assert stability.tolist() == pytest.approx([np.mean([j in s for s in best]) for j in range(3)])


@pytest.mark.parametrize("case", OPTION_CASES)
def test_stability_matches_enumeration(case, monkeypatch):
    X, y = generate_problem(6, "correlated", p=6)
    options, reference_options = OPTION_CASES[case]
    resamples = [
        np.random.default_rng(count).integers(40, size=count) for count in (25, 40, 40, 90)
    ]
    models = [
        fit_all_models(X[r], y[r], "bic", **select_rows(reference_options, r)) for r in resamples
    ]
    expected = [np.mean([term in ranking[0].terms for ranking in models]) for term in range(6)]
    for _ in generate_routes(monkeypatch):
        assert (
            ps.compute_stability(X, y, "bic", resamples=resamples, **options).tolist() == expected
        )


def test_stability_follows_the_rules_of_best_subset_for_cp_and_ties():
    X, y = generate_problem(0, "dependent")
    resamples = np.random.default_rng(0).integers(40, size=(6, 40))
    tied = np.kron(np.eye(4), np.ones((10, 1)))
    for data, response, options, samples in (
        (X[:, :4], y, {"criterion": "cp", "ridge": 0.1}, resamples),
        (X, y, {}, resamples),
        (
            tied[:, :3],
            tied[:, :3].sum(axis=1) + np.tile([0.1, -0.1], 20),
            {"max_size": 2},
            [range(40)],
        ),
    ):
        fits = [ps.best_subset(data[rows], response[rows], **options) for rows in samples]
        expected = [np.mean([j in fit.selected for fit in fits]) for j in range(data.shape[1])]
        assert (
            ps.compute_stability(data, response, resamples=samples, **options).tolist() == expected
        )


def test_draws_depend_on_the_seed_and_not_on_threads():
    X, y = generate_problem(0)
    for options in ({}, {"fraction": 0.6}):
        first, second, third = (
            ps.compute_stability(X, y, resamples=150, seed=seed, threads=threads, **options)
            for seed, threads in ((0, 1), (0, 3), (1, 1))
        )
        assert first.equals(second) and not first.equals(third)


def test_spline_knots_come_from_the_training_rows():
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 3, 60))
    table = pd.DataFrame({"x": x, "y": np.sin(2 * x) + 0.1 * rng.normal(size=60)})
    train, test = np.arange(40), np.arange(40, 60)
    knots = [*[x[0]] * 4, np.median(x[train]), *[x[39]] * 4]
    basis = BSpline.design_matrix(x.clip(max=x[39]), knots, 3).toarray()
    errors = table.y[test] - basis[test] @ np.linalg.lstsq(basis[train], table.y[train])[0]
    fit = ps.cross_validate_size("y ~ bs(x, df=4)", data=table, cv=[(train, test)])
    assert fit.cv["loss"][4] == pytest.approx(np.mean(errors**2))


@pytest.mark.parametrize("level", ["asia", "usa"])
def test_unseen_level_gets_the_mean_effect_of_the_training_rows(cars, level):
    train, test = cars[cars.origin != level], cars[cars.origin == level]
    design = pd.get_dummies(train[["weight", "origin"]]).to_numpy(float)
    slope = np.linalg.lstsq(design, train.mpg)[0][0]
    errors = test.mpg - train.mpg.mean() - slope * (test.weight - train.weight.mean())
    fit = ps.cross_validate_size("mpg ~ weight + origin", cars, [(train.index, test.index)])
    assert fit.cv["loss"][4] == pytest.approx(np.mean(errors**2))


def test_splitter_positions_and_groups_refer_to_the_input_rows(cars):
    table = cars[["weight", "noise", "gears", "mpg"]].assign(noise=cars.noise.mask(cars.index < 9))
    complete = table.dropna()
    X, y = complete[["weight", "noise"]].to_numpy(), complete.mpg.to_numpy()
    expected = compute_curve(X, y, model_selection.LeaveOneGroupOut().split(X, y, complete.gears))[
        0
    ]
    for cv in (3, model_selection.GroupKFold(3), model_selection.LeaveOneGroupOut()):
        with pytest.warns(ps.DroppedRowsWarning):
            fit = ps.cross_validate_size(table, "mpg", cv, cv_groups="gears")
        assert fit.cv["loss"].tolist() == pytest.approx(expected)


def test_integer_folds_shuffle_sorted_rows_and_spread_rare_events():
    X, y = np.arange(200.0)[:, None], (np.arange(200) % 40 == 0) * 1.0
    folds = create_folds(load_dataset(X, y, family="binomial"), 5, None, X, 0)
    assert [y[fold.test].sum() for fold in folds] == [1] * 5
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(200))
    assert all(np.ptp(fold.test) > 150 for fold in folds)
    fit = ps.cross_validate_size(X, X[:, 0] == 7, cv=3, family="binomial")
    assert np.isfinite(fit.cv.to_numpy()).all()


def test_wide_sparse_data_match_dense_data():
    rng = np.random.default_rng(0)
    X = sparse.random(30, 160, density=0.4, format="csc", rng=rng)
    y, options = 9 * X[:, 3].toarray()[:, 0] + rng.normal(size=30), {"ridge": 1.0, "max_size": 1}
    folds = list(model_selection.KFold(2).split(X))
    errors = [
        y[test] - ps.best_subset(X.toarray()[train], y[train], size=1, **options).predict(X[test])
        for train, test in folds
    ]
    fit = ps.cross_validate_size(X, y, folds, **options)
    assert fit.cv["loss"][1] == pytest.approx(np.mean(np.square(errors)))


def test_sizes_that_interpolate_a_fold_are_left_out():
    X, y = generate_problem(0, n=12, p=8)
    assert ps.cross_validate_size(X, y, cv=2).cv.index.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match=r"6 of 12 rows.*larger than 4.*max_size.*fraction"):
        ps.compute_stability(X, y)
    with pytest.raises(ValueError, match=r"distinct rows.*max_size"):
        ps.compute_stability(X, y, resamples=[[0, 1, 2, 3] * 3])
    for options in ({"max_size": 4}, {"fraction": 0.85}, {"ridge": 0.1}):
        assert ps.compute_stability(X, y, resamples=3, **options).attrs["status"] == "optimal"


def test_stability_selects_noise_as_often_as_new_data():
    tables = np.random.default_rng(0).normal(size=(20, 400, 11))
    rates = [ps.compute_stability(t[:, 1:], t[:, 0], resamples=20, threads=1) for t in tables]
    # AIC selects a noise column if its chi-squared statistic exceeds 2.
    assert np.mean(rates) == pytest.approx(0.157, abs=0.04)


def test_time_limit_reports_the_unfinished_samples():
    X, y = generate_problem(0, "dependent")
    fit = ps.cross_validate_size(X, y, time_limit=0)
    assert fit.status == "time_limit" and "9 of them are left out" in fit.message
    assert fit.cv["unproved_folds"].min() >= 9
    with pytest.warns(RuntimeWarning, match="1 of 100 resamples finished"):
        assert ps.compute_stability(X, y, time_limit=0).attrs["status"] == "time_limit"


def test_interrupt_returns_the_finished_resamples(monkeypatch):
    run_search, calls = TaskBudget.run_search, []

    def interrupt_third_search(budget, *arguments):
        calls.append(budget)
        if len(calls) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while not budget.deadline.is_expired():
                threading.Event().wait(0.001)
        return run_search(budget, *arguments)

    monkeypatch.setattr(TaskBudget, "run_search", interrupt_third_search)
    with pytest.warns(RuntimeWarning, match="interrupted"):
        stability = ps.compute_stability(*generate_problem(0, "dependent"), threads=1)
    assert stability.attrs["status"] == "interrupted" and stability.attrs["resample_count"] in (
        2,
        3,
    )


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (ps.cross_validate_size, {"cv": 1}, "cv must be an integer of at least 2"),
        (ps.cross_validate_size, {"cv": 41}, "exceeds the 40 complete rows"),
        (ps.cross_validate_size, {"cv": "loo"}, "cv must be a number of folds"),
        (ps.cross_validate_size, {"cv": [([0, 1], [40])]}, "positions from 0 to 39"),
        (ps.cross_validate_size, {"cv": [([0, -1, 5], [2])]}, "positions from 0 to 39"),
        (ps.cross_validate_size, {"cv_groups": [1, 2]}, "40 labels"),
        (ps.cross_validate_size, {"rule": "2se"}, "1se"),
        (ps.compute_stability, {"resamples": 0}, "resamples must be an integer"),
        (ps.compute_stability, {"fraction": 1}, "fraction must be"),
    ],
)
def test_invalid_arguments_are_named(function, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(*generate_problem(0), **options)


def test_integer_cv_does_not_import_sklearn(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "sklearn"]:
        monkeypatch.setitem(sys.modules, name, None)
    assert ps.cross_validate_size(*generate_problem(0)).status == "optimal"
