"""Solve one model on every installed solver: through the plugin, and through its own interface."""

import itertools

import numpy as np
import pyomo.environ as pyo
from sklearn.datasets import load_diabetes

import pyomo_subset as ps
from pyomo_subset.solving import installed_solvers

CHOLESTEROL = ("s1", "s2", "s3")

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)

model = pyo.ConcreteModel()
model.reg = ps.criterion_block(X, y, "aic")
model.cholesterol_limit = pyo.Constraint(expr=sum(model.reg.selected[j] for j in CHOLESTEROL) <= 1)
model.objective = pyo.Objective(expr=model.reg.loss)

print(f"{'interface':18}{'formulation':13}{'AIC':>9}  {'status':9}selected")
fits = []


def print_fit(interface_name, block, results):
    """Verify `results`, and print the Block's fit."""
    fits.append(fit := ps.read_fit(block, results))
    selected = ", ".join(fit.selected)
    print(f"{interface_name:18}{fit.formulation:13}{fit.value:9.3f}  {fit.status:9}{selected}")


for solver in installed_solvers():
    print_fit(
        f"subset ({solver})", model.reg, pyo.SolverFactory("subset", solver=solver).solve(model)
    )

    name = "highs" if solver == "highs" else f"{solver}_direct"
    options = {"display/verblevel": 0} if solver == "scip" else {}
    plain = pyo.TransformationFactory("subset.formulate").create_using(model, solver=name)
    print_fit(name, plain.reg, pyo.SolverFactory(name, options=options).solve(plain))


def compute_aic(columns):
    """Return the AIC of the least-squares fit on `columns`, computed with NumPy alone."""
    design = np.column_stack([np.ones(len(y)), X[list(columns)]])
    residuals = y - design @ np.linalg.lstsq(design, y, rcond=None)[0]
    return len(y) * np.log(np.mean(residuals**2)) + 2 * len(columns)


# Every solver returns the subset that enumeration finds.
subsets = [subset for size in range(11) for subset in itertools.combinations(X, size)]
feasible_subsets = [subset for subset in subsets if sum(j in subset for j in CHOLESTEROL) <= 1]
assert {tuple(fit.selected) for fit in fits} == {min(feasible_subsets, key=compute_aic)}
