"""The published instances, and NIST's certified fits."""

import math

import numpy as np
import pandas as pd
import pytest

import pyomo_subset as ps
from pyomo_subset.study import read_linereg
from tests import truth

# Miyashiro and Takano's Table 2: the value and size of stepwise selection for each `start`.
TABLE_2 = {
    1: {"empty": (776.36, 11), "full": (776.36, 11)},
    2: {"empty": (258.66, 9), "full": (266.36, 14)},
    3: {"empty": (333.22, 15), "full": (339.44, 19)},
    4: {"empty": (2816.34, 9), "full": (2819.73, 13)},
    5: {"empty": (2926.93, 7), "full": (2926.93, 7)},
    6: {"empty": (2882.81, 3), "full": (2882.81, 3)},
    7: {"empty": (509.72, 8), "full": (510.58, 14)},
    8: {"empty": (1429.81, 12), "full": (1429.81, 12)},
    9: {"empty": (-26.87, 21), "full": (-47.5, 38)},
    10: {"empty": (3424.26, 41), "full": (3410.92, 50)},
}


def load_uci_instance(data_dir, number):
    return read_linereg(next((data_dir / "uci").glob(f"d{number}_*.linereg")))


@pytest.mark.parametrize("criterion", ["aic", "bic"])
@pytest.mark.parametrize("number", TABLE_2)
def test_best_subset_proves_known_optimum(data_dir, number, criterion):
    optima = pd.read_csv(data_dir / "uci" / "optima.csv")
    expected = optima[optima.file.str.startswith(f"d{number}_") & (optima.criterion == criterion)]
    fit = ps.best_subset(*load_uci_instance(data_dir, number), criterion)
    assert (fit.status, fit.size, fit.gap) == ("optimal", expected["size"].item(), 0)
    assert fit.value == pytest.approx(expected["value"].item(), abs=1e-4)


@pytest.mark.parametrize(
    ("criterion", "value", "size"), [("aic", 897.5745, 12), ("bic", 934.3585, 6)]
)
def test_best_subset_matches_ozone_optimum(data_dir, criterion, value, size):
    fit = ps.best_subset(pd.read_csv(data_dir / "raw" / "ozone44.csv"), "upo3", criterion)
    assert (fit.value, fit.size) == (pytest.approx(value, abs=1e-4), size)


@pytest.mark.parametrize("start", ["empty", "full"])
@pytest.mark.parametrize("number", TABLE_2)
def test_stepwise_reproduces_table_2(data_dir, number, start):
    fit = ps.stepwise(*load_uci_instance(data_dir, number), start=start)
    n, k = fit.n, fit.size
    published_aic = n * math.log(2 * math.pi * fit.rss / (n - k - 1)) + n + k + 1
    assert (round(published_aic, 2), k) == TABLE_2[number][start]


def load_nist_dataset(data_dir, name):
    table = pd.read_csv(data_dir / "nist" / f"nist_{name}.csv")
    certified = pd.read_csv(data_dir / "nist" / "nist_certified_coefficients.csv")
    certified = certified[certified.dataset == name].set_index("term").estimate
    slopes = certified.index.drop("intercept", errors="ignore")
    columns = {t: table[t] if t in table else table.x ** float(t.split("^")[1]) for t in slopes}
    return pd.DataFrame(columns), table.y, certified


def count_correct_digits(estimate, certified):
    return -np.log10(np.max(np.abs(np.divide(estimate, certified.to_numpy()) - 1)) + 1e-15)


@pytest.mark.parametrize(
    "name",
    ["norris", "pontius", "noint1", "noint2", "filip", "longley"]
    + [f"wampler{number}" for number in range(1, 6)],
)
def test_nist_coefficients_are_as_accurate_as_a_qr_fit(data_dir, name):
    X, y, certified = load_nist_dataset(data_dir, name)
    intercept = "intercept" in certified
    actual_digits, qr_digits = [], []
    # The last digit of a stable fit depends on rounding, so compare medians over row permutations.
    for seed in range(21):
        rows = np.random.default_rng(seed).permutation(len(y))
        A, b = X.to_numpy()[rows], y.to_numpy()[rows]
        fit = ps.best_subset(A, b, size=X.shape[1], intercept=intercept)
        actual_digits.append(
            count_correct_digits([fit.intercept, *fit.coef] if intercept else fit.coef, certified)
        )
        Q, R = np.linalg.qr(np.column_stack([np.ones(len(b)), A]) if intercept else A)
        qr_digits.append(count_correct_digits(np.linalg.solve(R, Q.T @ b), certified))
    assert np.median(actual_digits) >= np.median(qr_digits) - 0.5


@pytest.mark.parametrize("name", ["filip", "longley", "wampler3", "wampler5"])
def test_nist_paths_match_enumeration(data_dir, name):
    X, y, _ = load_nist_dataset(data_dir, name)
    values = {
        tuple(X.columns[list(s)]): value for value, _, s in truth.enumerate_ranked_subsets(X, y)
    }
    for size, fit in ps.subset_path(X, y).items():
        expected = min(value for subset, value in values.items() if len(subset) == size)
        assert (fit.value, values[tuple(fit.selected)]) == pytest.approx(
            (expected, expected), abs=1e-4
        )


def test_wampler1_is_an_exact_fit(data_dir):
    X, y, _ = load_nist_dataset(data_dir, "wampler1")
    fit = ps.best_subset(X.assign(extra=np.cos(X.x)), y)
    assert (fit.selected, fit.value, fit.gap) == (list(X.columns), -math.inf, 0)
