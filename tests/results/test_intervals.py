"""Selective intervals, against enumeration on the raw rows and numerical integration."""

import itertools
import math
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, stats

import pyomo_subset as ps
from pyomo_subset.search.inference import intervals, parametric
from pyomo_subset.search.inference.pivot import Pivot
from tests.truth import compute_penalty, generate_problem


class Oracle:
    """The exact pivot of each coefficient, from the residuals of every feasible subset."""

    def __init__(self, X, y, selected, criterion, *, terms=None, allowed=None, **options):
        n, intercept = len(y), options.get("intercept", True)
        roots = np.sqrt(options.get("weights", np.ones(n)))
        X, self.y = np.c_[np.ones(n), X] * roots[:, None], y * roots
        X /= (scales := np.linalg.norm(X, axis=0))
        terms = terms or [[column] for column in range(X.shape[1] - 1)]

        def get_columns(subset):
            return [0] * intercept + [1 + column for term in subset for column in terms[term]]

        def project(subset):
            U, singular_values, _ = np.linalg.svd(X[:, get_columns(subset)], full_matrices=False)
            U = U[:, singular_values > 1e-9]
            return np.eye(n) - U @ U.T, U.shape[1] - intercept

        full_projection, rank = project(range(len(terms)))
        self.df, self.full_rss = n - intercept - rank, self.y @ full_projection @ self.y
        self.known_variance = options.get("variance")
        variance = self.known_variance or self.full_rss / self.df
        self.sigma, is_linear = math.sqrt(variance), self.known_variance or criterion == "cp"
        projection, size = project(selected)
        rss = self.y @ projection @ self.y

        def compute_cutoff(other_size):
            if (
                not options.get("size", 0)
                <= other_size
                <= options.get("size", options.get("max_size", n))
            ):
                return -math.inf
            name, p = "aic" if criterion == "cp" else criterion, X.shape[1] - 1
            first, second = (compute_penalty(name, k, n, p, intercept) for k in (size, other_size))
            return (
                rss + (first - second) * variance
                if is_linear
                else rss * math.exp((first - second) / n)
            )

        self.max_gain = max(compute_cutoff(size - 1) - rss, 0)
        self.reference_rss = self.full_rss if is_linear else rss
        subsets = (
            s for k in range(len(terms) + 1) for s in itertools.combinations(range(len(terms)), k)
        )
        pairs = [project(subset) for subset in subsets if not allowed or allowed(set(subset))]
        self.projections = np.array([matrix for matrix, _ in pairs])
        self.cutoffs = np.array([compute_cutoff(other_size) for _, other_size in pairs])
        columns = get_columns(selected)
        self.contrasts = np.linalg.pinv(X[:, columns], 1e-9) / scales[columns, None]

    def find_region(self, direction):
        """Return the segments between all roots whose midpoints select the model."""
        e, v = self.projections @ self.y, self.projections @ direction
        a, b, c = (v * v).sum(1), (e * v).sum(1), (e * e).sum(1) - self.cutoffs
        crosses = (a > 1e-14) & (c < np.inf)
        crosses[crosses] = b[crosses] ** 2 > a[crosses] * c[crosses]
        a, b, c = a[crosses], b[crosses], c[crosses]
        roots = [(-b + sign * np.sqrt(b * b - a * c)) / a for sign in (-1, 1)]
        ends = np.unique(np.concatenate([*roots, [-1e9 * self.sigma, 0, 1e9 * self.sigma]]))
        middles = (ends[:-1] + ends[1:])[:, None] / 2
        is_selected = (a * middles**2 + 2 * b * middles + c > 0).all(axis=1)
        return ends[:-1][is_selected], ends[1:][is_selected]

    def compute_pivot(self, region, mean):
        lower, upper = region
        if self.known_variance:
            law = stats.norm(mean, self.sigma)
        else:
            distance = np.maximum(np.maximum(lower - mean, mean - upper), 0).min()
            bias = min(distance**2, self.max_gain) / self.reference_rss
            radius = math.sqrt(self.full_rss * (1 + bias) + mean**2)
            # One coordinate of a uniform point on a sphere.
            law = stats.beta(self.df / 2, self.df / 2, mean - radius, 2 * radius)
        masses = np.where(
            lower > mean, -np.diff(law.sf(region), axis=0), np.diff(law.cdf(region), axis=0)
        )[0]
        return masses[upper <= 0].sum() / masses.sum()

    def assert_matches(self, table, level=0.95):
        """Assert that the limits have the nominal pivots; `table` includes the intercept."""
        for contrast, row in zip(self.contrasts, table.itertuples(), strict=True):
            if math.isnan(row.estimate):
                continue
            assert row.estimate == pytest.approx(contrast @ self.y)
            norm = np.linalg.norm(contrast)
            region = self.find_region(contrast / norm)
            means = (np.array([row.lower, row.upper, 0]) - row.estimate) / norm
            lower, upper, zero = (self.compute_pivot(region, mean) for mean in means)
            assert [1 - lower, upper] == pytest.approx([(1 - level) / 2] * 2, rel=1e-5)
            assert row.p_value == pytest.approx(2 * min(zero, 1 - zero), rel=1e-5, abs=1e-9)


@pytest.fixture(params=["default", "point_searches"])
def each_algorithm(request, monkeypatch):
    if request.param == "point_searches":
        monkeypatch.setattr(parametric, "_MAX_COLUMNS", 0)


def generate_weak_problem(seed, kind, n=24, p=7):
    X, y = generate_problem(seed, kind, n, p)
    return X, y + y.std() * np.random.default_rng(seed + 100).normal(size=n)


@pytest.mark.usefixtures("each_algorithm")
@pytest.mark.parametrize(
    ("kind", "criterion", "options"),
    [
        ("plain", "aic", {}),
        ("correlated", "aic", {"weights": np.linspace(0.2, 3, 24)}),
        ("correlated", "bic", {"intercept": False}),
        ("dependent", "aic", {}),
        ("dummies", "aicc", {}),
        ("badly_scaled", "ebic", {"max_size": 3}),
        ("correlated", "aic", {"size": 3}),
        ("plain", "cp", {}),
        ("plain", "aic", {"variance": 3.0}),
        ("correlated", math.sqrt, {}),
    ],
)
def test_intervals_match_enumeration(kind, criterion, options):
    X, y = generate_weak_problem(1, kind)
    fit = ps.best_subset(X, y, criterion, **options)
    assert fit.selected
    table = fit.compute_intervals(0.9, intercept=True)
    Oracle(X, y, fit.selected, criterion, **options).assert_matches(table, 0.9)


@pytest.mark.usefixtures("each_algorithm")
@pytest.mark.parametrize(("seed", "options"), [(0, {"size": 3}), (3, {}), (7, {})])
def test_competitors_that_win_only_on_short_segments_are_found(seed, options):
    X, y = generate_weak_problem(seed, "correlated", 14, 9)
    fit = ps.best_subset(X, y, "bic", **options)
    table = fit.compute_intervals(intercept=True)
    Oracle(X, y, fit.selected, "bic", **options).assert_matches(table)


@pytest.mark.parametrize("options", [{}, {"size": 4}, {"include": [3], "min_size": 2}])
def test_parametric_search_matches_its_fallback_at_the_work_limit(options, monkeypatch):
    fit = ps.best_subset(*generate_weak_problem(2, "correlated", 60, 18), "aic", **options)
    with monkeypatch.context() as patch:
        patch.delattr(intervals, "CompetitorSearch")
        table = fit.compute_intervals(intercept=True)
    monkeypatch.setattr(parametric, "_MAX_WORK_PER_LINE", 10)
    search_class = Mock(wraps=intervals.CompetitorSearch)
    monkeypatch.setattr(intervals, "CompetitorSearch", search_class)
    pd.testing.assert_frame_equal(table, fit.compute_intervals(intercept=True), rtol=1e-5)
    search_class.assert_called_once()


def test_intervals_of_formula_with_factor_and_hierarchy_match_enumeration(cars):
    cars = cars.iloc[:40].assign(mpg=lambda table: table.mpg + table.noise)
    fit = ps.best_subset("mpg ~ weight * origin + power + turbo", cars)
    assert "weight:origin" in fit.selected
    names, schema = fit.schema.terms, fit.schema
    child, parents = names.index("weight:origin"), {names.index("weight"), names.index("origin")}
    oracle = Oracle(
        fit.dataset.X,
        cars.mpg.to_numpy(),
        [names.index(name) for name in fit.selected],
        "aic",
        terms=[np.flatnonzero(schema.term_of_column == term) for term in range(len(names))],
        allowed=lambda subset: child not in subset or parents <= subset,
    )
    oracle.assert_matches(fit.compute_intervals(intercept=True))


def test_aliased_coefficients_are_nan_and_rules_restrict_the_competitors():
    X, y = generate_weak_problem(1, "correlated")
    X[:, 1] = 2 * X[:, 0]
    y += 3 * (X[:, 2] - X[:, 5])
    fit = ps.best_subset(X, y, include=[0, 1], groups=[[2, 3]])
    table = fit.compute_intervals(intercept=True)
    assert table.index[table.isna().all(axis=1)].tolist() == [0, 1] and len(table) > 3
    oracle = Oracle(
        X, y, fit.selected, "aic", allowed=lambda s: {0, 1} <= s and (2 in s) == (3 in s)
    )
    oracle.assert_matches(table)


def test_more_columns_than_rows_need_a_variance():
    X, y = generate_problem(0, n=7, p=8)
    with pytest.raises(ValueError, match="fit again with variance"):
        ps.best_subset(X, y, max_size=2).compute_intervals()
    fit = ps.best_subset(X, y, max_size=2, variance=1.0)
    oracle = Oracle(X, y, fit.selected, "aic", max_size=2, variance=1.0)
    oracle.assert_matches(fit.compute_intervals(intercept=True))


@pytest.mark.usefixtures("each_algorithm")
@pytest.mark.parametrize("noise", [1.0, 1e-7])
def test_intervals_without_a_choice_are_students(noise):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12, 3))
    fit = ps.best_subset(X, X @ [1, 0.5, 2] + noise * rng.normal(size=12), include=[0, 1, 2])
    table, expected = fit.compute_intervals(intercept=True), fit.to_statsmodels()
    limits = table[["lower", "upper"]].to_numpy()
    assert limits == pytest.approx(expected.conf_int().to_numpy(), abs=1e-6 * noise, rel=0)
    assert table.p_value.to_numpy() == pytest.approx(expected.pvalues.to_numpy(), rel=1e-5, abs=0)


def test_path_ranking_and_solver_condition_like_best_subset():
    X, y = generate_weak_problem(1, "plain")
    for fit, expected in [
        (ps.subset_path(X, y)[2], ps.best_subset(X, y, size=2)),
        (ps.best_subsets(X, y, top=3)[0], ps.best_subset(X, y)),
        (ps.best_subset(X[:, :3], y, solver="highs"), ps.best_subset(X[:, :3], y)),
    ]:
        pd.testing.assert_frame_equal(fit.compute_intervals(), expected.compute_intervals())


@pytest.mark.usefixtures("each_algorithm")
def test_empty_model_has_an_empty_table():
    X, y = generate_problem(0)
    fit = ps.best_subset(X, y, size=0)
    assert fit.compute_intervals().shape == (0, 4)
    expected = stats.t.interval(
        0.95, 31, y.mean(), math.sqrt(ps.best_subset(X, y, size=8).rss / 31 / 40)
    )
    assert fit.compute_intervals(intercept=True).iloc[0, 1:3].tolist() == pytest.approx(expected)


@pytest.mark.usefixtures("each_algorithm")
def test_tie_with_a_competitor_gives_no_evidence():
    X = np.array(list(itertools.product([-1.0, 1.0], repeat=3)))
    fit = ps.best_subset(X, X[:, 0] + X[:, 1] + X.prod(axis=1), size=1)
    (row,) = fit.compute_intervals().itertuples()
    assert row.lower < 0 < row.upper and row.p_value == pytest.approx(1)


@pytest.mark.parametrize("df", [3, 500, 1e6])
@pytest.mark.parametrize("x", [29.0, 31.0, 2000.0])
def test_log_tail_matches_quadrature(df, x):
    scale = (df + x * x) / (df * x)
    ratio, _ = integrate.quad(
        lambda s: (1 + s * scale * (2 * x + s * scale) / (df + x * x)) ** (-(df + 1) / 2), 0, np.inf
    )
    expected = stats.t.logpdf(x, df) + math.log(scale * ratio)
    assert Pivot(df)._compute_log_tail(x) == pytest.approx(expected, abs=1e-7, rel=0)


def test_estimate_near_a_boundary_has_a_distant_finite_limit():
    # Far above its mean, a truncated normal is exponential.
    expected = optimize.brentq(lambda mean: math.exp(1e-3 * mean) - 0.025, -1e5, 0)
    mean, is_found = Pivot(math.inf).find_mean([(-1e-3, math.inf)], math.log(39))
    assert is_found and mean == pytest.approx(expected, rel=1e-6)


def test_unsupported_fits_are_refused_by_name():
    X, y = generate_problem(0)
    fit = ps.best_subset(X, y)
    for refused_fit, message in [
        (ps.best_subset(X, y, ridge=0.1), "ridge"),
        (ps.stepwise(X, y), "stepwise"),
        (ps.best_subsets(X, y, top=2)[1], "subset 2 of best_subsets"),
        (ps.sparse_lts(X, y), "trimming"),
        (ps.stepwise(X, y > 0, family="binomial"), "least squares only"),
        (ps.best_subset(X, X[:, 0]), "exactly"),
        (replace(fit, status="time_limit"), "'time_limit'"),
    ]:
        with pytest.raises(ValueError, match=message):
            refused_fit.compute_intervals()
    for level in (95, 0, "0.9", math.nan):
        with pytest.raises(ValueError, match="level must be"):
            fit.compute_intervals(level)
    with pytest.raises(TimeoutError, match="time_limit"):
        fit.compute_intervals(time_limit=1e-9)
