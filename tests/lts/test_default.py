"""The default `sparse_lts(X, y)` on contaminated, small and tied data with known ground truth."""

import numpy as np
import pandas as pd
import pytest

import pyomo_subset as ps
from pyomo_subset.lts.instances import shifted_responses


def generate_cluster_data(seed, row_count=200, column_count=12, shift=15.0):
    """Return X, y and the mask of a distant cluster, whose response is shifted by `shift`."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count))
    in_cluster = np.arange(row_count) % 6 == 0
    X[in_cluster] = 0.1 * X[in_cluster] + 5 * rng.choice([-1, 1], column_count)
    y = X[:, :3] @ [2.0, -2.0, 2.0] + rng.normal(size=row_count) + shift * in_cluster
    return X, y, in_cluster


def assert_cluster_is_trimmed(fit, in_cluster):
    assert not fit.kept[in_cluster].any()
    assert fit.kept[~in_cluster].mean() > 0.85
    assert fit.coef[[0, 1, 2]].to_numpy() == pytest.approx([2, -2, 2], abs=0.6)


@pytest.mark.parametrize("shape", [(50, 5), (200, 12), (100, 70), (80, 160), (25_000, 8)])
@pytest.mark.parametrize("seed", range(2))
def test_bad_leverage_cluster_is_trimmed(shape, seed):
    X, y, in_cluster = generate_cluster_data(seed, *shape)
    assert_cluster_is_trimmed(ps.sparse_lts(X, y), in_cluster)


@pytest.mark.parametrize(
    "options",
    [
        {"keep": 0.75},
        {"max_size": 6},
        {"intercept": False},
        {"weights": np.linspace(0.5, 2, 200)},
        {"groups": [[0, 5]], "requires": {1: [6]}, "include": [7], "exclude": [8]},
        {"criterion": "aic"},
    ],
)
def test_screening_applies_with_every_option(options):
    X, y, in_cluster = generate_cluster_data(2)
    assert_cluster_is_trimmed(ps.sparse_lts(X, y, **options), in_cluster)


def test_rare_level_is_kept_while_cluster_is_trimmed():
    X, y, in_cluster = generate_cluster_data(3)
    is_rare = np.arange(200) % 24 == 1
    table = pd.DataFrame(X).assign(site=np.where(is_rare, "b", "a"))
    fit = ps.sparse_lts(table, y + 20 * is_rare)
    assert_cluster_is_trimmed(fit, in_cluster)
    assert "site" in fit.selected and fit.kept[is_rare].all()


def test_keep_and_max_size_disable_leverage_screening():
    X, y, in_cluster = generate_cluster_data(0)
    optimum, screened = (
        ps.sparse_lts(X, y, 160, 12),
        ps.sparse_lts(X[~in_cluster], y[~in_cluster], 160, 12),
    )
    assert optimum.kept[in_cluster].mean() > 0.5
    assert optimum.rss < screened.rss


@pytest.mark.parametrize("seed", range(3))
def test_good_leverage_points_are_kept(seed):
    X, y, in_cluster = generate_cluster_data(seed, shift=0.0)
    assert ps.sparse_lts(X, y).kept[in_cluster].mean() > 0.9


def test_tails_of_skewed_columns_are_kept():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X = rng.lognormal(size=(200, 8))
        assert ps.sparse_lts(X, X[:, :3].sum(axis=1) + rng.normal(size=200)).n >= 196


def test_screening_is_independent_of_thread_count():
    X, y, _ = generate_cluster_data(0, 3000, 40)
    serial_fit, parallel_fit = (ps.sparse_lts(X, y, threads=threads) for threads in (1, 3))
    assert (
        np.array_equal(serial_fit.kept, parallel_fit.kept)
        and serial_fit.selected == parallel_fit.selected
    )


@pytest.mark.parametrize(("row_count", "column_count"), [(15, 3), (30, 10), (40, 25)])
def test_small_clean_samples_have_low_overtrimming_rate(row_count, column_count):
    samples = (
        shifted_responses(row_count, column_count, relevant=3, share=0, seed=seed)
        for seed in range(30)
    )
    assert sum(ps.sparse_lts(X, y).n < 0.9 * row_count for X, y, *_ in samples) <= 1


@pytest.mark.parametrize(
    "transform",
    [
        lambda latent: np.maximum(0, np.round(latent)),
        lambda latent: np.maximum(0, latent - 2),
        lambda latent: np.minimum(7, latent + 8),
        lambda latent: 1.0 * (latent > 2),
    ],
)
def test_response_with_majority_tie_is_modelled(transform):
    data = np.random.default_rng(5).normal(size=(300, 6))
    y = transform(2 * data[:, 0] + data[:, 5])
    fit = ps.sparse_lts(data[:, :5], y)
    assert 0 in fit.selected
    assert fit.kept[y != np.median(y)].mean() > 0.8


@pytest.mark.parametrize("seed", range(10))
def test_constant_response_with_outliers_gives_exact_fit(seed):
    X, y = np.random.default_rng(seed).normal(size=(100, 8)), np.full(100, 3.0)
    y[:5] = [50, -80, 120, 1e4, -300]
    fit = ps.sparse_lts(X, y)
    assert (fit.selected, list(fit.outliers), fit.value) == ([], list(range(5)), -np.inf)


def test_discrete_response_gives_exact_fit():
    X = np.random.default_rng(0).integers(0, 2, size=(120, 4)).astype(float)
    y = 3 * X[:, 0]
    y[:10] += np.arange(20, 30)
    fit = ps.sparse_lts(X, y)
    assert (fit.selected, list(fit.outliers), fit.value) == ([0], list(range(10)), -np.inf)


def test_timeout_skips_column_selection_for_large_max_size():
    X, y, *_ = shifted_responses(400, 150)
    fit = ps.sparse_lts(X, y, 0.9, 120, time_limit=0)
    assert (fit.status, fit.n, fit.size) == ("time_limit", 360, 0)
