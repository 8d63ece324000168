"""Every interface to subset selection, each with the signature `(X, y, criterion, **options)`."""

import contextlib
import io
import json
import math
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pyomo.environ as pyo

import pyomo_subset as ps
from pyomo_subset.cli import main
from pyomo_subset.estimators import BestSubsetRegressor
from pyomo_subset.solving import installed_solvers


def select_by_formula(X, y, criterion, **options):
    return ps.best_subset("y ~ .", X.assign(y=y), criterion, **options)


def select_by_ranking(X, y, criterion, **options):
    return ps.best_subsets(X, y, criterion, top=3, **options)[0]


def select_by_path(X, y, criterion, size=None, **options):
    fits = ps.subset_path(X, y, criterion, max_size=size, **options)
    return fits[size] if size else min(fits.values(), key=lambda fit: fit.value)


def select_by_estimator(X, y, criterion, weights=None, **options):
    return BestSubsetRegressor(criterion, **options).fit(X, y, weights=weights).fit_


def select_by_cli(X, y, criterion, weights=None, requires=None, **options):
    arguments = ["--target", "y", "--criterion", criterion, "--json"]
    for name, value in options.items():
        arguments += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    for child, parents in (requires or {}).items():
        arguments += ["--requires", f"{child}={','.join(parents)}"]
    if weights is not None:
        X, arguments = X.assign(w=weights), [*arguments, "--weights", "w"]
    stdout, stderr = io.StringIO(), io.StringIO()
    with tempfile.TemporaryDirectory() as directory:
        X.assign(y=y).to_csv(csv_path := Path(directory, "data.csv"), index=False)
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            if main(["select", str(csv_path), *arguments]):
                raise ValueError(stderr.getvalue())
    fit = SimpleNamespace(**json.loads(stdout.getvalue()))
    fit.value = -math.inf if fit.value is None else fit.value
    return fit


def select_by_block(create_solver, X, y, criterion, size=None, **options):
    model = pyo.ConcreteModel()
    if size:
        model.reg = ps.fixed_size_block(X, y, size, **options)
    else:
        model.reg = ps.criterion_block(X, y, criterion, **options)
    model.objective = pyo.Objective(expr=model.reg.loss)
    return ps.read_fit(model.reg, create_solver().solve(model))


SEARCHES = {
    "search": ps.best_subset,
    "formula": select_by_formula,
    "top": select_by_ranking,
    "path": select_by_path,
    "estimator": select_by_estimator,
    "command": select_by_cli,
}
SOLVERS = {
    solver: partial(ps.best_subset, solver=solver)
    for solver in sorted({"scip", "highs", *installed_solvers()})
}
BLOCKS = {
    "plain scip": partial(
        select_by_block, lambda: pyo.SolverFactory("scip_direct", options={"display/verblevel": 0})
    ),
    "subset": partial(select_by_block, lambda: pyo.SolverFactory("subset", solver="scip")),
    "subset_bnb": partial(select_by_block, lambda: pyo.SolverFactory("subset_bnb")),
}
INTERFACES = SEARCHES | SOLVERS | BLOCKS
