"""Table 2 of the MISOCP paper: our stepwise and minimum AIC beside the published ones.

The paper is Ryuhei Miyashiro and Yuichi Takano, "Variable selection in regression by mixed integer
second-order cone programming" (in Japanese). Its exact method is CPLEX 12.5 on 8 threads, stopped
after 10,000 s; its stepwise method is MATLAB's.

Pass a directory of `.linereg` files, such as `data` in github.com/k-kimura1224/MAIC, for the whole
table. Without one, this takes the seven smallest instances from `$PYOMO_SUBSET_DATA/uci`, or else
the diabetes data, which the paper does not have.
"""

import argparse
import math
import os
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression

import pyomo_subset as ps
from pyomo_subset.study import make_instance, read_linereg

MAX_DEFAULT_COLUMNS = 32
# The AIC, k and seconds of stepwise from empty, stepwise from full and the exact method.
PUBLISHED_ROWS = {
    "housing": [(776.36, 11, 1.31), (776.36, 11, 0.51), (776.36, 11, 10.62)],
    "servo": [(258.66, 9, 1.85), (266.36, 14, 0.75), (258.66, 9, 8.41)],
    "auto-mpg": [(333.22, 15, 3.96), (339.44, 19, 1.59), (333.22, 15, 51.23)],
    "solarflareC": [(2816.34, 9, 3.09), (2819.73, 13, 4.02), (2816.34, 9, 227.25)],
    "solarflareM": [(2926.93, 7, 2.38), (2926.93, 7, 5.99), (2926.93, 7, 92.18)],
    "solarflareX": [(2882.81, 3, 1.20), (2882.81, 3, 7.59), (2882.81, 3, 10.73)],
    "breastcancer": [(509.72, 8, 3.07), (510.58, 14, 8.13), (508.73, 10, "> 10000")],
    "forestfires": [(1429.81, 12, 9.56), (1429.81, 12, 71.19), (1430.25, 13, "> 10000")],
    "automobile": [(-26.87, 21, 14.20), (-47.50, 38, 24.75), (-58.49, 32, "> 10000")],
    "crime": [(3424.26, 41, 84.94), (3410.92, 50, 312.82), (3419.65, 51, "> 10000")],
}


def compute_table_aic(fit):
    """Return the table's "AIC" column, although its models minimise `n log(RSS/n) + 2k`."""
    n, k = fit.n, fit.size
    return n * math.log(2 * math.pi * fit.rss / (n - k - 1)) + n + k + 1


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", nargs="?", type=Path)
parser.add_argument("--solver", help="a Pyomo solver, in place of the built-in search")
parser.add_argument("--time-limit", type=float, default=600, help="seconds for each proof")
args = parser.parse_args()

directory = args.directory
if directory is None and os.environ.get("PYOMO_SUBSET_DATA"):
    directory = Path(os.environ["PYOMO_SUBSET_DATA"], "uci")
instances = {"diabetes": load_diabetes(return_X_y=True)}
if directory:
    paths = sorted(directory.glob("*.linereg"), key=lambda path: path.name.split("_")[0].zfill(4))
    if not paths:
        parser.error(f"{directory} contains no .linereg files")
    instances = {
        path.stem: (X, y)
        for path, (X, y) in zip(paths, map(read_linereg, paths), strict=True)
        if args.directory or X.shape[1] <= MAX_DEFAULT_COLUMNS
    }

ps.best_subset(*make_instance(12, 2), solver=args.solver)  # Loads the code, untimed.
rows, fits_by_instance = [], {}
for name, (X, y) in instances.items():
    fits = fits_by_instance[name] = {
        "stepwise from empty": ps.stepwise(X, y, "aic", start="empty"),
        "stepwise from full": ps.stepwise(X, y, "aic", start="full"),
        "exact": ps.best_subset(X, y, "aic", solver=args.solver, time_limit=args.time_limit),
    }
    published_rows = PUBLISHED_ROWS.get(name.rpartition("_")[2], [(math.nan,) * 3] * 3)
    for (method, fit), published_row in zip(fits.items(), published_rows, strict=True):
        own_row = compute_table_aic(fit), fit.size, fit.seconds, fit.status
        rows.append((name, *X.shape, method, *own_row, *published_row))

index_columns = ["data", "n", "p", "method"]
published_columns = ["published AIC", "published k", "published seconds"]
table = pd.DataFrame(
    rows, columns=[*index_columns, "AIC", "k", "seconds", "status", *published_columns]
)
print(table.set_index(index_columns).to_string(float_format="{:.2f}".format, na_rep=""))

# No published model is better than a proved one.
proved_rows = table[table["status"] == "optimal"]
assert not (proved_rows["AIC"] > proved_rows["published AIC"] + 0.005).any()

for name, fits in fits_by_instance.items():
    X, y = instances[name]
    exact_fit = fits["exact"]
    # scikit-learn reproduces the RSS, and no stepwise fit is below a proved optimum.
    selected_X = np.column_stack([np.ones(len(y)), X[:, exact_fit.selected]])
    residuals = y - LinearRegression().fit(selected_X, y).predict(selected_X)
    assert math.isclose(exact_fit.rss, residuals @ residuals, rel_tol=1e-6)
    if exact_fit.status == "optimal":
        assert exact_fit.value <= min(fit.value for fit in fits.values()) + 1e-4
