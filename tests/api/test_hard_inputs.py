"""Numerically difficult inputs on every interface. Solver-only cases are in `solving/`."""

import math

import numpy as np
import pandas as pd
import pytest

import pyomo_subset as ps
from tests.api.interfaces import BLOCKS, INTERFACES, SEARCHES, SOLVERS
from tests.solving.test_hard_inputs import PERTURBATIONS, generate_perturbed_data
from tests.truth import enumerate_ranked_subsets


def parametrize_interfaces(interfaces):
    return pytest.mark.parametrize("select_subset", interfaces.values(), ids=list(interfaces))


def create_table(matrix, names=None):
    return pd.DataFrame(matrix, columns=names or [f"x{j + 1}" for j in range(matrix.shape[1])])


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def assert_matches_enumeration(fit, ranking):
    assert (fit.status, fit.size) == ("optimal", ranking[0][1])
    assert fit.value == pytest.approx(ranking[0][0], abs=1e-4)


@parametrize_interfaces(SEARCHES | {"subset_bnb": BLOCKS["subset_bnb"]})
def test_bad_scaling_low_noise_and_near_duplicate_columns(select_subset):
    for perturbation in PERTURBATIONS:
        X, y = generate_perturbed_data(0, perturbation)
        assert_matches_enumeration(
            select_subset(create_table(X), y, "aic"), enumerate_ranked_subsets(X, y)
        )


@parametrize_interfaces(INTERFACES)
def test_large_cancelling_slopes(select_subset):
    u, v, *noise = sample_normal(0, 5, 200)
    X = create_table(np.column_stack([u, u + 0.001 * v, v + 0.5 * noise[0], noise[1]]))
    fit = select_subset(X, v + 0.01 * noise[2], "aic", size=2)
    assert list(dict(fit.coef).values()) == pytest.approx([-1000, 1000, 0, 0], rel=0.01)


@parametrize_interfaces(
    {name: select_subset for name, select_subset in INTERFACES.items() if name != "formula"}
)
def test_include_with_special_characters_in_names(select_subset):
    X = create_table(sample_normal(1, 50, 5), ["x1", "x10", "log(x)", "a:b", "温度"])
    y = 5 * X["温度"] + sample_normal(2, 50)
    assert select_subset(X, y, "aic", include=["x1", "a:b"], size=3).selected == [
        "x1",
        "a:b",
        "温度",
    ]
    assert select_subset(X, y, "aic", include="log(x)", size=2).selected == ["log(x)", "温度"]
    with pytest.raises(ValueError, match="'x2'"):
        select_subset(X, y, "aic", include="x2")
    with pytest.raises(ValueError, match="has size 2, more than"):
        select_subset(X, y, "aic", include=["x1", "x10"], size=1)


@parametrize_interfaces(INTERFACES)
def test_four_level_factor_has_size_three(select_subset):
    levels = np.arange(40) % 4
    X = create_table(sample_normal(3, 40, 2)).assign(kind=np.array(list("abcd"))[levels])
    y = levels + sample_normal(4, 40)
    encoded = np.column_stack([X[["x1", "x2"]], np.eye(4)[levels]])
    fit = select_subset(X, y, "bic")
    assert_matches_enumeration(
        fit, enumerate_ranked_subsets(encoded, y, "bic", terms=[[0], [1], [2, 3, 4, 5]])
    )
    assert (fit.selected, fit.size) == (["kind"], 3)


@parametrize_interfaces(SEARCHES | SOLVERS)
def test_exact_fits(select_subset):
    X, x = create_table(sample_normal(5, 21, 5)), np.arange(21.0)
    powers = create_table(np.column_stack([x**k for k in range(1, 6)] + [np.cos(x)]))
    for data, y, size in [(X, 2 * X.x1, 1), (X, x * 0 + 3, 0), (powers, np.polyval([1] * 6, x), 5)]:
        fit = select_subset(data, np.asarray(y), "aic")
        assert (fit.selected, fit.value) == (list(data.columns[:size]), -math.inf)
        assert fit.status == "optimal"


@parametrize_interfaces(INTERFACES)
def test_aicc_with_one_row_more_than_columns(select_subset):
    X, y = sample_normal(6, 12, 11), sample_normal(7, 12)
    assert_matches_enumeration(
        select_subset(create_table(X), y, "aicc"), enumerate_ranked_subsets(X, y, "aicc")
    )


@parametrize_interfaces(SEARCHES | {"subset_bnb": BLOCKS["subset_bnb"]})
def test_nearly_dependent_constant_and_duplicate_columns(select_subset):
    for distance in (0, 1e-12, 1e-8, 1e-4):
        X = sample_normal(8, 50, 6)
        X[:, 2], X[:, 3], X[:, 4] = (
            X[:, 0] + X[:, 1] + distance * sample_normal(9, 50),
            7.0,
            X[:, 0],
        )
        y = X[:, 0] - X[:, 1] + sample_normal(10, 50)
        assert_matches_enumeration(
            select_subset(create_table(X), y, "bic"), enumerate_ranked_subsets(X, y, "bic")
        )


@parametrize_interfaces(INTERFACES)
def test_interaction_with_excluded_parent(select_subset):
    X = create_table(sample_normal(11, 60, 2), ["a", "b"]).eval("ab = a * b")
    y, constraints = X.ab + sample_normal(12, 60), {"requires": {"ab": ["a", "b"]}, "exclude": "a"}
    assert "ab" not in select_subset(X, y, "aic", **constraints).selected
    with pytest.raises(ValueError, match="'ab' is included, but it needs 'a'"):
        select_subset(X, y, "aic", include="ab", **constraints)


@parametrize_interfaces(INTERFACES)
def test_one_column_with_and_without_signal(select_subset):
    x, noise = sample_normal(5, 2, 50)
    assert select_subset(create_table(x[:, None]), x + noise, "bic").selected == ["x1"]
    assert select_subset(create_table(x[:, None]), noise, "bic").selected == []


@parametrize_interfaces(SEARCHES | {"subset_bnb": BLOCKS["subset_bnb"]})
@pytest.mark.filterwarnings("ignore::pyomo_subset.DroppedRowsWarning")
def test_missing_values_and_single_level_factor(select_subset, data_dir):
    cars = pd.read_csv(data_dir / "raw" / "automobile.csv")
    names = ["normalized_losses", "body_style", "engine_location", "bore", "width", "price"]
    cars = cars[names].dropna(subset="price")
    complete = cars.dropna()
    expected = ps.best_subset(complete, "price", "bic")
    fit = select_subset(cars.drop(columns="price"), cars.price, "bic")
    assert (fit.n, len(fit.dropped)) == (len(complete), len(cars) - len(complete))
    assert (fit.selected, fit.value) == (expected.selected, pytest.approx(expected.value))
    assert "engine_location" not in fit.selected
