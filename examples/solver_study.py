"""From a Pyomo model of your own to a paper's table and figures.

The model chooses sensors by BIC within a budget, with non-negative gains. Two settings of SCIP,
HiGHS and the built-in search solve it under several column orders. By default the study has one
tiny instance; `--full` has three larger ones and adds the installed commercial solvers.
"""

import argparse
import itertools
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyomo.environ as pyo
from scipy.optimize import nnls

import pyomo_subset as ps
from pyomo_subset import plots, study
from pyomo_subset.solving import installed_solvers

ROW_COUNT = 60
SETTINGS = {
    "SCIP": {"solver": "scip"},
    "SCIP, no cuts": {"solver": "scip", "solver_options": {"separating/maxroundsroot": 0}},
    "HiGHS": {"solver": "highs"},
}


def generate_data(sensor_count):
    """Return the readings, the response, each sensor's price and the budget."""
    X, y = study.make_instance(ROW_COUNT, sensor_count, nonzero=sensor_count // 2, seed=3)
    prices = 1 + np.arange(sensor_count) % 3
    return X, y, prices, int(prices.sum()) // 3


def build_model(sensor_count, permute_columns):
    """Return the model. `permute_columns` reorders the columns and keeps their names."""
    X, y, prices, budget = generate_data(sensor_count)
    model = pyo.ConcreteModel()
    model.reg = ps.criterion_block(permute_columns(X), y, "bic")
    cost = sum(int(prices[j]) * model.reg.selected[j] for j in model.reg.features)
    model.budget = pyo.Constraint(expr=cost <= budget)
    model.reg.coef.setlb(0)
    model.objective = pyo.Objective(expr=model.reg.loss)
    return model


def enumerate_optimum(sensor_count):
    X, y, prices, budget = generate_data(sensor_count)
    X, y, values = X - X.mean(axis=0), y - y.mean(), []
    for mask in map(np.array, itertools.product([False, True], repeat=sensor_count)):
        if prices[mask].sum() <= budget:
            rss = nnls(X[:, mask], y)[1] ** 2 if mask.any() else y @ y
            values.append(ROW_COUNT * np.log(rss / ROW_COUNT) + mask.sum() * np.log(ROW_COUNT))
    return min(values)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--full", action="store_true", help="larger instances, and every solver")
parser.add_argument("--time-limit", type=float, default=60, help="seconds for each run")
parser.add_argument("--out", type=Path, help="the directory to save to and resume from")
args = parser.parse_args()
output_directory = args.out or Path(tempfile.mkdtemp(prefix="solver_study_"))
sensor_counts = (12, 18, 24) if args.full else (6,)
other_solvers = sorted(set(installed_solvers()) - {"scip", "highs"}) if args.full else []

runs = ps.compare(
    {f"{count} sensors": partial(build_model, count) for count in sensor_counts},
    solvers=[SETTINGS, *other_solvers],
    methods="search",
    permutations=5 if args.full else 2,
    time_limit=args.time_limit,
    out=output_directory,
    model_format="lp",
)

columns = ["variable_count", "constraint_count", "root_bound", "value", "time_to_best", "status"]
print(study.to_markdown(runs[runs["permutation"] == 0].set_index(["instance", "method"])[columns]))
columns = ["solved", "proof_time", "nodes", "max_gap", "primal_dual_integral", "time_spread"]
summary = study.summarize(runs)[columns]
print(f"\n{study.to_markdown(summary)}\n")

# A new directory, so that no earlier report is overwritten.
report_directory = Path(tempfile.mkdtemp(prefix="report_", dir=output_directory))
(report_directory / "summary.tex").write_text(study.to_latex(summary))
plots.save(study.plot_profile(runs), report_directory / "profile.pdf")
largest_runs = runs[(runs["p"] == sensor_counts[-1]) & (runs["permutation"] == 0)]
plots.save(study.plot_traces(largest_runs), report_directory / "traces.pdf")
print(f"Solver versions: {dict(runs[['solver', 'solver_version']].dropna().to_numpy())}")
print(f"Machine: {runs['machine'][0]}")
print(f"The table and figures are in {report_directory}, beside the runs' logs and models.")

smallest_runs = runs[(runs["p"] == sensor_counts[0]) & (runs["status"] == "optimal")]
assert set(smallest_runs["method"]) >= {*SETTINGS, "search"} and not runs["beaten"].any()
assert np.allclose(smallest_runs["value"], enumerate_optimum(sensor_counts[0]), rtol=0, atol=1e-3)
