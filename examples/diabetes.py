"""The best model of diabetes progression, proved by the built-in search and by SCIP.

The data are those of Efron, Hastie, Johnstone and Tibshirani (2004), as scikit-learn ships them.
"""

import itertools

import numpy as np
import pyomo.environ as pyo
from sklearn.datasets import load_diabetes

import pyomo_subset as ps

X, y = load_diabetes(return_X_y=True, as_frame=True)
products = {f"{a}:{b}": X[a] * X[b] for a, b in itertools.combinations(X.columns, 2)}
squares = {f"{a}^2": X[a] ** 2 for a in X.columns.drop("sex")}
quadratic_features = X.assign(**products, **squares)

print(f"The best of 2^{quadratic_features.shape[1]} subsets, with squares and products:\n")
fit = ps.best_subset(quadratic_features, y, "bic")
print(fit.summary())
stepwise_fit = ps.stepwise(quadratic_features, y, "bic", start="full")
print(f"\nStepwise from the full model: {stepwise_fit.value:.4f}")

print("\nThe ten measurements alone, as a Block on plain SCIP:\n")
model = pyo.ConcreteModel()
model.reg = ps.criterion_block(X, y, "bic")
model.objective = pyo.Objective(expr=model.reg.loss)
results = pyo.SolverFactory("scip_direct", options={"display/verblevel": 0}).solve(model)
block_fit = ps.read_fit(model.reg, results)
print(block_fit.summary())


def compute_bic(features, columns):
    """Return the BIC of the least-squares fit on `columns`, computed with NumPy alone."""
    design = np.column_stack([np.ones(len(y)), features[list(columns)]])
    residuals = y - design @ np.linalg.lstsq(design, y, rcond=None)[0]
    return len(y) * np.log(np.mean(residuals**2)) + len(columns) * np.log(len(y))


assert fit.status == "optimal" and fit.value < stepwise_fit.value
assert np.isclose(fit.value, compute_bic(quadratic_features, fit.selected))
subsets = [subset for size in range(11) for subset in itertools.combinations(X, size)]
assert block_fit.selected == list(min(subsets, key=lambda subset: compute_bic(X, subset)))
