import itertools
import time

import numpy as np
import pytest
import statsmodels.api as sm

import pyomo_subset as ps
from pyomo_subset.lts.instances import bad_leverage, shifted_responses
from pyomo_subset.runtime.cancellation import raise_if_cancelled
from tests.lts import truth

PAPER_OPTIONS = {"standardize": False, "extrapolate": False, "relative": False}
pytestmark = pytest.mark.filterwarnings("ignore:(dc_lts did not|rho=):RuntimeWarning")


@pytest.mark.parametrize(
    ("relevant", "distance", "published_mse"), [(5, 0.9, 5.70), (5, 0.1, 1.08), (50, 0.9, 3519.83)]
)
def test_generator_reproduces_published_least_squares_errors(relevant, distance, published_mse):
    """Table 4.5's cross-validated errors, against those of the true slopes."""
    X, y, slopes, _ = shifted_responses(relevant=relevant, share=0.01, distance=distance)
    assert np.mean((y - X @ slopes) ** 2) == pytest.approx(published_mse, rel=0.07)
    assert X.var() == pytest.approx(10, rel=0.01)


def test_dc_steps_match_published_formulas():
    """The subgradient and closed form of section 3, written out with explicit matrices."""
    X, y = truth.generate_small_problem(0, n=30, p=6)
    keep, size, rho = 24, 2, 20.0
    A = np.column_stack([np.ones(30), X])
    L = np.linalg.eigvalsh(A.T @ A)[-1] * (1 + 1e-6)
    b, objective = np.linalg.lstsq(A, y)[0], []
    for _ in range(25):
        squares, magnitudes = np.sort((y - A @ b) ** 2), np.sort(np.abs(b[1:]))
        objective.append(squares[:keep].sum() + rho * magnitudes[:-size].sum())
        kept = (y - A @ b) ** 2 <= squares[keep - 1]
        largest = np.append(0, np.sign(b[1:]) * (np.abs(b[1:]) >= magnitudes[-size]))
        sigma = 2 * L * b - 2 * A[kept].T @ (A[kept] @ b - y[kept]) + rho * largest
        thresholded = np.sign(sigma) * np.maximum(np.abs(sigma) - rho, 0)
        b = np.append(sigma[0], thresholded[1:]) / (2 * L)
    fit = ps.dc_lts(X, y, keep, size, rho=rho, max_iter=25, **PAPER_OPTIONS)
    assert fit.history[:25] == pytest.approx(objective)
    assert [fit.intercept, *fit.coef] == pytest.approx(b)


@pytest.mark.parametrize("kind", truth.PROBLEM_KINDS)
def test_objective_is_nonincreasing(kind):
    option_grid = itertools.product([False, True], [False, True], [None, 0.5, 30.0])
    for seed, (standardize, extrapolate, rho) in enumerate(option_grid):
        X, y = truth.generate_small_problem(seed, kind, n=30, p=6)
        options = {"standardize": standardize, "extrapolate": extrapolate, "rho": rho}
        fit = ps.dc_lts(X, y, 22, seed % 6, max_iter=150, **options)
        assert np.all(np.diff(fit.history) <= 1e-10 * fit.history[0])
        assert fit.rss == pytest.approx(
            np.sort((y - X @ fit.basic_coef - fit.basic_intercept) ** 2)[:22].sum()
        )
        assert rho is not None or np.count_nonzero(fit.coef) <= seed % 6


def test_dc_lts_converges_to_least_squares_on_kept_rows():
    X, y, _, clean = shifted_responses(1000, 20)
    fit = ps.dc_lts(X, y, 970, 5, tolerance=1e-13)
    assert fit.converged
    assert fit.selected == [0, 1, 2, 3, 4]
    assert np.array_equal(fit.kept, clean)
    A = np.column_stack([np.ones(970), X[clean, :5]])
    assert fit.history[-1] == pytest.approx(np.linalg.lstsq(A, y[clean])[1][0])
    assert fit.rss == pytest.approx(fit.history[-1])


def test_standardize_and_extrapolate_reduce_iteration_count():
    X, y, *_ = shifted_responses(1000, 20)
    paper_fit = ps.dc_lts(X, y, 970, 5, **PAPER_OPTIONS)
    extrapolated_fit = ps.dc_lts(X, y, 970, 5, standardize=False)
    assert (
        ps.dc_lts(X, y, 970, 5).iterations < extrapolated_fit.iterations < paper_fit.iterations / 3
    )


def test_standardized_fit_is_scale_invariant():
    X, y, *_ = shifted_responses(300, 8)
    fit, transformed_fit = (
        ps.dc_lts(X, y, 280, 5),
        ps.dc_lts(X * np.logspace(3, -5, 8) + 1, y + 1e6, 280, 5),
    )
    assert (transformed_fit.selected, transformed_fit.rss) == (fit.selected, pytest.approx(fit.rss))


def test_dc_lts_reports_nonconvergence():
    with pytest.warns(RuntimeWarning, match="did not converge"):
        fit = ps.dc_lts(*truth.load_stackloss(), 13, 3, max_iter=500, **PAPER_OPTIONS)
    assert (fit.converged, fit.iterations) == (False, 500)
    assert "NOT converged" in fit.summary()
    timed_out_fit = ps.dc_lts(*truth.load_stackloss(), 13, 1, time_limit=0)
    assert (timed_out_fit.converged, timed_out_fit.status, timed_out_fit.size) == (
        False,
        "time_limit",
        1,
    )


def test_dc_lts_warns_if_rho_is_too_small():
    with pytest.warns(RuntimeWarning, match="above max_size=1"):
        assert ps.dc_lts(*truth.load_stackloss(), 17, 1, rho=1e-3).size == 3


def test_start_accepts_fit_sequence_and_mapping():
    X, y, slopes, _ = bad_leverage(400, 10, relevant=3, correlation=0.2)
    reference_fit = ps.sparse_lts(X, y, 300, 3)
    for start in reference_fit, [reference_fit.intercept, *reference_fit.coef]:
        assert ps.dc_lts(X, y, 300, 3, start=start).rss == pytest.approx(reference_fit.rss)
    for start in slopes, {0: 1, 3: -1, 6: 1}:
        assert ps.dc_lts(X, y, 300, 3, start=start).rss < 1.05 * reference_fit.rss
    for start in [1.0], {"z": 1.0}, [np.nan] * 10:
        with pytest.raises(ValueError, match="start"):
            ps.dc_lts(X, y, 300, 3, start=start)


def test_shared_options_are_applied_or_rejected():
    X, y, *_ = shifted_responses(200, 8)
    weights = np.linspace(1, 3, 200)
    fit = ps.dc_lts(X, y, 180, 3, include=[7], exclude=[4], intercept=False, weights=weights)
    assert (fit.selected, fit.intercept) == ([2, 3, 7], 0)
    assert fit.rss == pytest.approx(np.sort(weights * (y - fit.predict(X)) ** 2)[:180].sum())
    with pytest.raises(ValueError, match="does not support groups"):
        ps.dc_lts(X, y, 180, 3, groups=[[0, 1]])
    with pytest.raises(ValueError, match="cannot select 'f' whole"):
        ps.dc_lts(truth.generate_factor_table(), "y", 0.8, 4)
    assert ps.dc_lts(truth.generate_factor_table(), "y", 0.8, 4, include="f").selected == ["x", "f"]
    assert ps.dc_lts(truth.generate_factor_table(), "y", 0.8, 4, factors="levels").size == 4


@pytest.mark.parametrize("magnitude", [1e3, 1e6, 1e15, 1e20, 1e300])
@pytest.mark.parametrize("location", ["y", "relevant", "irrelevant", "both", "weight"])
def test_converged_fit_is_least_squares_with_extreme_value(location, magnitude):
    X, y = truth.generate_small_problem(0, n=200, p=5)
    y = 2 * X[:, 0] - X[:, 1] + np.random.default_rng(1).normal(size=200)
    weights = np.ones(200)
    if location in ("y", "both"):
        y[0] = magnitude
    if location == "weight":
        weights[0] = magnitude
    elif location != "y":
        X[0, 4 if location == "irrelevant" else 0] = -magnitude
    for size, standardize in itertools.product([2, 5], [True, False]):
        fit = ps.dc_lts(X, y, 0.9, size, standardize=standardize, weights=weights)
        root_weights = np.sqrt(weights[fit.kept])
        A = sm.add_constant(X[fit.kept][:, fit.selected]) * root_weights[:, None]
        expected = sm.OLS(y[fit.kept] * root_weights, A / np.abs(A).max(axis=0)).fit().ssr
        assert fit.converged and fit.size <= size
        assert fit.rss == pytest.approx(expected, rel=1e-5)
        assert np.all(np.diff(fit.history) <= 0)
        if magnitude >= 1e6:
            assert fit.selected[:2] == [0, 1] and fit.rss < 200


def test_extreme_value_in_constant_response_is_trimmed():
    X, _ = truth.generate_small_problem(0, n=30)
    fit = ps.dc_lts(X, np.append(1e200, np.full(29, 2.0)), 0.8, 2)
    assert fit.converged and not fit.kept[0]
    assert fit.predict(X) == pytest.approx(2.0)


def test_large_design_converges_to_least_squares():
    X, y, _, clean = shifted_responses(500, 220)
    fit = ps.dc_lts(X, y, 485, None, start=np.append(np.arange(1.0, 6), np.zeros(215)))
    assert fit.rss == pytest.approx(sm.OLS(y[clean], sm.add_constant(X[clean])).fit().ssr, rel=1e-5)


def test_interrupt_during_setup_returns_median(monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("pyomo_subset.lts.dc.compress_design", raise_interrupt)
    X, y = truth.load_stackloss()
    fit = ps.dc_lts(X, y, 13, 2)
    assert (fit.status, fit.converged, fit.selected) == ("interrupted", False, [])
    assert fit.rss == pytest.approx(np.sort((y - np.median(y)) ** 2)[:13].sum())


def test_time_limit_cancels_setup(monkeypatch):
    def wait_for_cancellation(*arguments):
        for _ in range(500):
            raise_if_cancelled()
            time.sleep(0.01)

    monkeypatch.setattr("pyomo_subset.lts.dc.compress_design", wait_for_cancellation)
    fit = ps.dc_lts(*shifted_responses(2000, 50)[:2], 0.9, None, time_limit=0)
    assert (fit.status, fit.converged, fit.selected, fit.n) == ("time_limit", False, [], 1800)
