"""Tables 4.2 to 4.5 of the LTS paper: our times and errors beside the published ones.

The paper is Momo Kato, "A DC optimization algorithm for cardinality-constrained LTS regression
problem". Its generated data have an outlier fraction l, n rows, q relevant columns among 100, and
an outlier distance d. By default this times its first setting, and cross-validates on a tenth of
its rows; `--full` runs every setting at its size.

Times: Tables 4.2 and 4.3 arrange the same runs in two ways; the published figures here are those
of Table 4.3. Table 4.4 has a size limit that the paper does not define, so the true size stands in.

Errors: the paper chooses K by five-fold cross-validation and kappa by AIC, and gives neither the
grids, the formula nor the folds. This uses `n log(T / kappa) + 2K`, with T the trimmed sum of
squares, and contiguous folds for the real data. Their files are in github.com/k-kimura1224/MAIC.
"""

import argparse
import os
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold

import pyomo_subset as ps
from pyomo_subset.lts.instances import shifted_responses
from pyomo_subset.study import read_linereg

# By (l, n, q, d): all rows with K = q, all rows with K = 100, and the clean rows (Table 4.4).
PUBLISHED_SECONDS = {
    (0.01, 5000, 5, 0.9): (0.23, 0.019, 0.60),
    (0.01, 5000, 5, 0.1): (0.11, 0.018, 0.31),
    (0.01, 5000, 50, 0.9): (0.60, 0.019, 0.90),
    (0.01, 5000, 50, 0.1): (0.20, 0.021, 0.77),
    (0.01, 50_000, 5, 0.9): (0.46, 0.28, 7.92),
    (0.01, 50_000, 5, 0.1): (1.50, 0.27, 5.18),
    (0.01, 50_000, 50, 0.9): (0.67, 0.17, 11.17),
    (0.01, 50_000, 50, 0.1): (2.47, 0.17, 9.43),
    (0.03, 5000, 5, 0.9): (0.38, 0.020, 0.70),
    (0.03, 5000, 5, 0.1): (0.21, 0.027, 0.49),
    (0.03, 5000, 50, 0.9): (0.70, 0.024, 1.06),
    (0.03, 5000, 50, 0.1): (0.39, 0.025, 0.83),
    (0.03, 50_000, 5, 0.9): (3.20, 0.27, 8.96),
    (0.03, 50_000, 5, 0.1): (1.38, 0.17, 7.18),
    (0.03, 50_000, 50, 0.9): (5.27, 0.17, 12.22),
    (0.03, 50_000, 50, 0.1): (2.24, 0.17, 10.01),
}
# Table 4.5: the mean squared errors of the DC algorithm and of least squares.
PUBLISHED_ERRORS = {
    "forestfires": (88.31, 88.32),
    "housing": (43.13, 42.93),
    "aaaa": (5.58, 5.70),
    "aaab": (1.05, 1.08),
    "aaba": (3475.79, 3519.83),
}
# The files are standardised. These restore the responses: log(1 + area), and thousands of dollars.
RESPONSE_SCALES = {"forestfires": 1.398436, "housing": 9.197104}
# The letters give Table 4.1's level of l, n, q and d; the values are q and d.
GENERATED_SETTINGS = {"aaaa": (5, 0.9), "aaab": (5, 0.1), "aaba": (50, 0.9)}
PAPER_OPTIONS = {"standardize": False, "extrapolate": False, "relative": False, "tolerance": 1e-4}
TIMED_METHODS = {
    "paper's form": partial(ps.dc_lts, max_iter=3000, **PAPER_OPTIONS),
    "dc_lts": ps.dc_lts,
    "sparse_lts": ps.sparse_lts,
}


def measure_times(settings):
    """Return the seconds of each method on each problem of Tables 4.2 to 4.4."""
    ps.sparse_lts(*shifted_responses(700, 10)[:2], 600, 5)  # Loads the compiled code.
    records = {}
    for setting in settings:
        outlier_fraction, n, q, d = setting
        X, y, _, is_clean = shifted_responses(n, relevant=q, share=outlier_fraction, distance=d)
        limits = {"K = q": (n, q), "K = 100": (n, 100), "trimmed": (int(is_clean.sum()), q)}
        for (problem, limit), seconds in zip(
            limits.items(), PUBLISHED_SECONDS[setting], strict=True
        ):
            fits = {name: method(X, y, *limit) for name, method in TIMED_METHODS.items()}
            records[(*setting, problem)] = {
                "published": seconds,
                **{name: fit.seconds for name, fit in fits.items()},
                "paper's iterations": fits["paper's form"].iterations,
                "converged": fits["paper's form"].converged,
            }
        # With the true limits, sparse_lts leaves the noise, whose variance is 1.
        assert 0.9 < fits["sparse_lts"].rss / fits["sparse_lts"].n < 1.1
    return pd.DataFrame.from_dict(records, "index").rename_axis([*"lnqd", "problem"])


def cross_validate(method, X, y, folds):
    """Return the mean squared error over the held-out rows, outliers included."""
    residuals = []
    for train, test in folds.split(X):
        # A fold can miss a dummy's level, for which `predict` gives NaN.
        fit = method(X[train], y[train])
        residuals.append(y[test] - X[test] @ fit.basic_coef.to_numpy() - fit.basic_intercept)
    return np.mean(np.concatenate(residuals) ** 2)


def fit_best_keep_fraction(X, y, size, keep_fractions):
    fits = [ps.dc_lts(X, y, keep, size, tolerance=1e-6) for keep in keep_fractions]
    return min(fits, key=lambda fit: len(y) * np.log(fit.rss / fit.n) + 2 * size)


def fit_with_paper_tuning(X, y, folds, is_full):
    p, keep_fractions = X.shape[1], (0.9, 0.95, 1.0) if is_full else (0.95,)
    sizes = sorted({max(p // 20, 1), p // 4, p // 2, p}) if is_full else (5, p)
    methods = [
        partial(fit_best_keep_fraction, size=size, keep_fractions=keep_fractions) for size in sizes
    ]
    return min(methods, key=lambda method: cross_validate(method, X, y, folds))(X, y)


def generate_datasets(paths, is_full):
    """Yield the name, X, y and folds of each row of Table 4.5."""
    for path in paths:
        name = next((name for name in RESPONSE_SCALES if name in path.stem), path.stem)
        X, y = read_linereg(path)
        yield name, X, y * RESPONSE_SCALES.get(name, 1), KFold(5)
    shape = (5000, 100) if is_full else (500, 50)
    for name, (q, d) in GENERATED_SETTINGS.items():
        X, y, *_ = shifted_responses(*shape, relevant=q, share=0.01, distance=d)
        yield name, X, y, KFold(5, shuffle=True, random_state=0)


def measure_errors(paths, is_full):
    """Return the cross-validated errors of Table 4.5."""
    records = {}
    for name, X, y, folds in generate_datasets(paths, is_full):
        methods = {
            "DC": partial(fit_with_paper_tuning, folds=folds, is_full=is_full),
            "OLS": partial(ps.sparse_lts, keep=1.0, max_size=X.shape[1]),
            **({"sparse_lts": ps.sparse_lts} if is_full else {}),
        }
        published_errors = PUBLISHED_ERRORS.get(name, (np.nan, np.nan))
        records[name] = dict(zip(["published DC", "published OLS"], published_errors, strict=True))
        records[name] |= {label: cross_validate(f, X, y, folds) for label, f in methods.items()}
    return pd.DataFrame.from_dict(records, "index")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="every setting, at the paper's size")
    parser.add_argument("files", nargs="*", type=Path, help="housing's and forestfires' .linereg")
    arguments = parser.parse_args()
    paths = arguments.files
    if not paths and (data_directory := os.environ.get("PYOMO_SUBSET_DATA")):
        names = RESPONSE_SCALES if arguments.full else ["housing"]
        paths = [path for name in names for path in Path(data_directory).glob(f"uci/*{name}*")]
    warnings.filterwarnings("ignore", "dc_lts did not converge")

    times = measure_times(list(PUBLISHED_SECONDS)[: None if arguments.full else 1])
    print("Tables 4.2 to 4.4: seconds. The published ones are from another machine.")
    print(times.round(3).to_string())
    errors = measure_errors(paths, arguments.full)
    print(f"\nTable 4.5: cross-validated mean squared errors.\n{errors.round(2).to_string()}")
    if "forestfires" in errors.index:
        print("The paper does not say which response forestfires has; this is log(1 + area).")

    generated = errors.loc[list(GENERATED_SETTINGS)]
    assert np.allclose(generated["DC"], generated["published DC"], rtol=0.2)
    assert (generated["DC"] < generated["OLS"]).all()


if __name__ == "__main__":
    main()
