import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import pyomo_subset as ps
from pyomo_subset.lts.compression import compress_from_gram
from pyomo_subset.lts.heuristic.multistart import MultistartSearch
from pyomo_subset.lts.instances import bad_leverage, shifted_responses
from pyomo_subset.problem.trimmed import load_trimmed_problem
from pyomo_subset.results.trimmed import compress_kept_rows
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.thread_pool import ThreadPool
from tests.lts import truth


def test_heuristic_finds_reference_optima_for_several_seeds(data_dir):
    for X, y, case in truth.load_reference_cases(data_dir):
        for seed in range(5):
            fit = ps.sparse_lts(X, y, case.keep, case.max_size, seed=seed)
            assert fit.rss == pytest.approx(case.best_rss, rel=1e-9), case
            assert fit.selected == case.support.split()
            assert (fit.status, fit.bound, fit.n) == ("feasible", None, case.keep)


@pytest.mark.parametrize("kind", truth.PROBLEM_KINDS)
def test_small_cases_match_enumeration(kind):
    for seed in range(6):
        X, y = truth.generate_small_problem(seed, kind)
        size = 1 + seed % 4
        expected_rss = truth.compute_min_trimmed_rss(X, y, 9, truth.list_supports(4, size))
        assert ps.sparse_lts(X, y, 9, size).rss == pytest.approx(expected_rss, rel=1e-7)


def test_fit_is_least_squares_on_rows_with_smallest_residuals():
    X, y, *_ = shifted_responses(900, 30, seed=1)
    weights = np.random.default_rng(0).uniform(0.5, 2, 900)
    fit = ps.sparse_lts(X, y, 700, 5, weights=weights)
    model = sm.WLS(y[fit.kept], sm.add_constant(X[fit.kept, :5]), weights[fit.kept]).fit()
    assert fit.selected == [0, 1, 2, 3, 4]
    assert [fit.intercept, *fit.coef[:5]] == pytest.approx(model.params)
    assert fit.rss == pytest.approx(model.ssr)
    assert fit.residuals.to_numpy() == pytest.approx(y - fit.predict(X))
    squares = weights * fit.residuals.to_numpy() ** 2
    assert squares[fit.kept].max() <= squares[~fit.kept].min()


@pytest.mark.parametrize("size", [22, 30])
@pytest.mark.parametrize("seed", range(3))
def test_large_fit_keeps_rows_with_smallest_residuals(size, seed):
    X, y, *_ = bad_leverage(4000, 30, seed=seed)
    fit = ps.sparse_lts(X, y, 0.7, size)
    model = sm.OLS(y[fit.kept], sm.add_constant(X[fit.kept][:, fit.selected])).fit()
    assert [fit.intercept, *fit.coef[fit.selected]] == pytest.approx(model.params, abs=1e-12)
    assert fit.rss == pytest.approx(model.ssr, rel=1e-12)
    magnitudes = np.abs(y - fit.predict(X))
    assert magnitudes[fit.kept].max() <= magnitudes[~fit.kept].min()


def compress_best_fit(X, y, **options):
    """Return the Designs of the best fit from the search's Gram matrix, and by QR."""
    problem = load_trimmed_problem(X, y, None, options)
    search = MultistartSearch(problem, ThreadPool(1, Deadline()), 0)
    candidate = search.find_best_fit(600, X.shape[1])
    expected = compress_kept_rows(problem.dataset, candidate.rows[0], np.arange(X.shape[1]))
    return compress_from_gram(search, candidate), expected


@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"weights": np.logspace(1, 3, 800)}])
def test_design_from_gram_matches_qr(options):
    X, y, slopes, _ = shifted_responses(800, 24)
    X, y = (X + 1) * np.logspace(-4, 4, 24), y + 1000 * (X + 1) @ slopes
    design, expected = compress_best_fit(X, y + slopes.sum(), **options)
    for name in ("n", "total_weight", "x_mean", "x_scale", "y_mean", "y_scale", "rank"):
        assert getattr(design, name) == pytest.approx(getattr(expected, name), rel=1e-11)
    assert np.abs(design.R.T @ design.R - expected.R.T @ expected.R).max() < 1e-13
    assert design.R.T @ design.r == pytest.approx(expected.R.T @ expected.r, abs=1e-13)
    assert design.r0 == pytest.approx(expected.r0, rel=1e-10, abs=0)


@pytest.mark.parametrize("kind", ["collinear", "duplicate", "exact"])
def test_ill_conditioned_design_is_left_to_qr(kind):
    X, y, slopes, _ = shifted_responses(800, 24)
    columns = {"collinear": X[:, 0] + 1e-3 * X[:, -1], "duplicate": X[:, 0]}
    X[:, -1] = columns.get(kind, X[:, -1])
    assert compress_best_fit(X, X @ slopes if kind == "exact" else y)[0] is None


@pytest.mark.parametrize("seed", range(3))
def test_default_trims_bad_leverage_with_correlated_columns(seed):
    X, y, slopes, clean = bad_leverage(seed=seed)
    fit = ps.sparse_lts(X, y)
    assert fit.selected == list(np.flatnonzero(slopes))
    assert not fit.kept[~clean].any()
    test_data = bad_leverage(20_000, share=0, seed=99)
    reference_fit = sm.OLS(y[clean], sm.add_constant(X[clean][:, fit.selected])).fit()
    reference_errors = test_data.y - reference_fit.predict(
        sm.add_constant(test_data.X[:, fit.selected])
    )
    assert np.mean((test_data.y - fit.predict(test_data.X)) ** 2) < 1.02 * np.mean(
        reference_errors**2
    )


def test_default_finds_known_outliers_of_reference_datasets(data_dir):
    expected_outliers = {
        "stackloss": [1, 3, 4, 21],
        "wood": [4, 6, 8, 19],
        "hbk": list(range(1, 11)),
        "starsCYG": [11, 20, 30, 34],
    }
    for name, rows in expected_outliers.items():
        table = pd.read_csv(data_dir / "lts" / f"{name}.csv")
        assert list(ps.sparse_lts(table, "y").outliers + 1) == rows


@pytest.mark.parametrize(("n", "p"), [(20, 5), (100, 20), (1000, 3)])
def test_default_keeps_over_95_percent_of_clean_rows(n, p):
    data = [shifted_responses(n, p, relevant=3, share=0, seed=seed) for seed in range(10)]
    assert np.mean([ps.sparse_lts(d.X, d.y).n for d in data]) > 0.95 * n


def test_sparse_lts_supports_more_columns_than_rows():
    X, y, _, clean = shifted_responses(100, 300, relevant=4, share=0.1)
    for fit in ps.sparse_lts(X, y), ps.sparse_lts(X, y, 0.75, 4):
        assert fit.selected[:4] == [0, 1, 2, 3]
        assert fit.size <= 6
        assert not fit.kept[~clean].any()


def test_gram_cache_eviction_does_not_change_fit(monkeypatch):
    X, y, *_ = bad_leverage(120, 150, relevant=6)
    fits = []
    for extra_slots in (2, 999):
        monkeypatch.setattr("pyomo_subset.lts.heuristic.workspace._EXTRA_SLOTS", extra_slots)
        fits.append(ps.sparse_lts(X, y, 90, 12, groups=[[0, 1]]))
    assert (fits[0].selected, fits[0].rss) == (fits[1].selected, pytest.approx(fits[1].rss))


def test_sparse_lts_avoids_constant_columns_and_saturated_models():
    X, y = truth.generate_small_problem(0)
    assert ps.sparse_lts(np.column_stack([np.ones(12), X]), y, 9, 4).selected == [1, 2, 3, 4]
    for seed in range(20):
        assert ps.sparse_lts(*truth.generate_small_problem(seed, n=5, p=3)).value > -np.inf


def test_sparse_lts_trims_cluster_of_35_percent_of_rows():
    X, y, slopes, clean = bad_leverage(share=0.35)
    fit = ps.sparse_lts(X, y, 0.6, 10)
    assert fit.selected == list(np.flatnonzero(slopes))
    assert not fit.kept[~clean].any()


def test_screening_size_increases_for_large_true_model():
    X, y, _, clean = shifted_responses(700, 210, relevant=45, share=0.1)
    fit = ps.sparse_lts(X, y)
    assert fit.selected == list(range(45))
    assert not fit.kept[~clean].any()


def test_fit_matches_keep_and_max_size():
    X, y, *_ = shifted_responses(100, 8)
    for keep, expected_count in [
        (0.55, 55),
        (0.57, 57),
        (np.int64(60), 60),
        (1.0, 100),
        (100, 100),
    ]:
        fit = ps.sparse_lts(X, y, keep)
        assert fit.n == fit.kept.sum() == 100 - len(fit.outliers) == expected_count
        assert type(fit.n) is int
    for size in (0, 2, 7):
        assert ps.sparse_lts(X, y, max_size=size).size == size


def test_untrimmed_fit_of_vector_input_is_least_squares():
    X, y, *_ = shifted_responses(40, 1, relevant=1)
    fit = ps.sparse_lts(X[:, 0], y, 40, 1)
    assert fit.rss == pytest.approx(sm.OLS(y, sm.add_constant(X)).fit().ssr)
    assert len(fit.outliers) == 0


def test_noise_response_gives_empty_model():
    rng = np.random.default_rng(1)
    assert ps.sparse_lts(rng.standard_normal((300, 12)), rng.standard_normal(300)).selected == []


def test_sparse_lts_detects_exact_fits():
    X = np.random.default_rng(0).standard_normal((60, 5))
    y = 2 * X[:, 1] + 1e3
    y[:9] += np.arange(1, 10)
    fit = ps.sparse_lts(X, y)
    assert (fit.selected, list(fit.outliers), fit.value) == ([1], list(range(9)), -np.inf)
    constant_fit = ps.sparse_lts(X, np.full(60, 3.0))
    assert (constant_fit.selected, constant_fit.n, constant_fit.intercept) == (
        [],
        60,
        pytest.approx(3.0),
    )


@pytest.mark.parametrize("extreme_value", [1e9, 1e30, 1e300])
def test_sparse_lts_trims_rows_with_extreme_values(extreme_value):
    X, y, *_ = shifted_responses(200, 8, share=0)
    expected = ps.sparse_lts(X[2:], y[2:])
    X[0, 1] = y[1] = extreme_value
    fit = ps.sparse_lts(X, y)
    assert list(fit.outliers) == [0, 1, *(expected.outliers + 2)]
    assert fit.coef.to_numpy() == pytest.approx(expected.coef.to_numpy())


@pytest.mark.parametrize("row_count", [30, 200, 1000])
def test_extreme_value_in_zero_response_is_trimmed(row_count):
    X, y = np.random.default_rng(0).normal(size=(row_count, 3)), np.zeros(row_count)
    y[3] = 1e200
    fit = ps.sparse_lts(X, y)
    assert (fit.selected, list(fit.outliers), fit.intercept, fit.rss) == ([], [3], 0, 0)


def test_untrimmed_extreme_value_raises_overflow_message():
    X, y = np.random.default_rng(0).normal(size=(30, 3)), np.zeros(30)
    y[3] = 1e200
    with pytest.raises(ValueError, match="float64"):
        ps.sparse_lts(X, y, keep=1.0)


def test_fit_is_invariant_to_shift_and_scale():
    X, y, *_ = bad_leverage(300, 10, relevant=3)
    fit, scales = ps.sparse_lts(X, y), np.logspace(-6, 6, 10)
    transformed_fit = ps.sparse_lts((X + 50) * scales, 1e3 * y + 1e8)
    assert (transformed_fit.selected, list(transformed_fit.outliers)) == (
        fit.selected,
        list(fit.outliers),
    )
    assert (transformed_fit.coef * scales / 1e3).to_numpy() == pytest.approx(fit.coef.to_numpy())


@pytest.mark.parametrize("limits", [(0.75, 60), (0.75, 7), (None, None)])
def test_fit_is_independent_of_thread_count_and_concurrent_calls(limits):
    X, y, *_ = bad_leverage(4000, 60)
    with ThreadPoolExecutor(3) as executor:
        fits = list(
            executor.map(lambda t: ps.sparse_lts(X, y, *limits, threads=t, seed=3), [1, 2, 5])
        )
    for fit in fits[1:]:
        assert np.array_equal(fit.kept, fits[0].kept)
        assert fit.selected == fits[0].selected


@pytest.mark.parametrize("n", [200, 3000])
@pytest.mark.parametrize("seed", range(3))
def test_rare_level_with_large_effect_is_kept(n, seed):
    table = truth.generate_factor_table(seed, n)
    fit = ps.sparse_lts(table, "y")
    assert (fit.selected, fit.size, fit.trimmed_levels) == (["x", "f"], 4, {})
    assert set(table.index[: n // 10]) <= set(fit.outliers)
    assert len(fit.outliers) < 0.12 * n


@pytest.mark.parametrize("level", ["a", "d"])
def test_fully_trimmed_level_is_reported(level):
    table = truth.generate_factor_table()
    table["f"] = np.where(np.arange(200) < 20, level, np.where(table["u"] > 0, "b", "c"))
    table["y"] = table["x"] + 0.1 * table["v"] + 50 * (table["f"] == level)
    fit = ps.sparse_lts(table, "y", 0.8, 1)
    assert fit.trimmed_levels == {"f": [level]}
    assert f"f: '{level}'" in fit.summary()


def test_dropped_rows_are_neither_kept_nor_outliers():
    table = truth.generate_factor_table()
    table.loc["r50", "x"] = np.nan
    with pytest.warns(ps.DroppedRowsWarning):
        fit = ps.sparse_lts("y ~ x + u + f", table, 150)
    assert (len(fit.kept), fit.kept.sum(), len(fit.outliers)) == (200, 150, 49)
    assert not fit.kept[50]
    assert "r50" not in fit.outliers
    assert json.loads(json.dumps(fit.to_dict()))["outliers"] == list(fit.outliers)
    assert pickle.loads(pickle.dumps(fit)).rss == fit.rss


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("options", "is_feasible"),
    [
        ({"include": [3]}, lambda s: 3 in s),
        ({"exclude": [0]}, lambda s: 0 not in s),
        ({"groups": [[0, 4], [1, 2]]}, lambda s: (0 in s) == (4 in s) and (1 in s) == (2 in s)),
        ({"requires": {0: [1], 1: [2]}}, lambda s: (0 in s) <= (1 in s) <= (2 in s)),
        ({"requires": {0: [1]}, "exclude": [1]}, lambda s: not {0, 1} & set(s)),
        ({"requires": {0: [4]}, "include": [0]}, lambda s: {0, 4} <= set(s)),
        ({"intercept": False}, lambda s: True),
        ({"weights": np.linspace(0.1, 5, 11)}, lambda s: True),
    ],
)
def test_shared_options_match_enumeration(options, is_feasible, exact):
    data = {name: options[name] for name in ("intercept", "weights") if name in options}
    for seed in range(4):
        X, y = truth.generate_small_problem(seed, n=11, p=5)
        size = 2 + seed % 2
        supports = [s for k in range(size + 1) for s in truth.list_supports(5, k) if is_feasible(s)]
        fit = ps.sparse_lts(X, y, 9, size, exact=exact, **options)
        assert tuple(fit.selected) in supports
        assert fit.rss == pytest.approx(truth.compute_min_trimmed_rss(X, y, 9, supports, **data))


def test_factor_size_equals_its_rank():
    table = truth.generate_factor_table()
    assert "f" not in ps.sparse_lts(table, "y", 0.85, 2).selected
    assert ps.sparse_lts(table, "y", 0.85, 3).selected == ["f"]
    assert ps.sparse_lts(table, "y", 0.85, 4).selected == ["x", "f"]
    assert ps.sparse_lts(table, "y", 1.0, 1, factors="levels").selected == ["f[d]"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"keep": keep}, "from 2 to 12, or a fraction") for keep in (0, 1, 13, 1.5, -0.5, 0.01)),
        *(({"keep": keep}, "from 2 to 12") for keep in (True, "9", float("nan"))),
        *(({"max_size": size}, "from 0 to 4") for size in (-1, 2.5, "2")),
        ({"keep": 4, "max_size": 3}, "max_size from 0 to 2, or keep from 5 to 12"),
        ({"max_size": 1, "include": [0, 1]}, "from 2 to 4"),
        ({"threads": 0}, "threads must be"),
        ({"seed": -1}, "seed must be"),
        ({"time_limit": -1}, "time_limit must be"),
        ({"criterion": "bik"}, "Did you mean 'bic'"),
        ({"link": "big_m"}, "needs a solver"),
    ],
)
def test_invalid_option_error_states_valid_range(arguments, message):
    with pytest.raises(ValueError, match=message):
        ps.sparse_lts(*truth.generate_small_problem(0), **arguments)


def test_included_term_with_alternative_parents_is_rejected():
    options = {"factors": "levels", "requires": {"x": "f"}, "include": "x"}
    with pytest.raises(ValueError, match="include one of them"):
        ps.sparse_lts(truth.generate_factor_table(), "y", 0.8, 3, **options)


@pytest.mark.parametrize("limits", [(0.75, 10), (None, None)])
def test_zero_time_limit_returns_valid_fit(limits):
    X, y, *_ = bad_leverage(3000, 40)
    fit = ps.sparse_lts(X, y, *limits, time_limit=0)
    assert fit.status == "time_limit"
    assert fit.n == fit.kept.sum() == (2250 if limits[0] else fit.n)
    assert fit.rss == pytest.approx(np.sum((y - fit.predict(X))[fit.kept] ** 2))
