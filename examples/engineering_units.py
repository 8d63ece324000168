"""Fit a conversion in kelvin and pascal, with the prediction between 0 and 1 at every sample."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import pyomo_subset as ps

rng = np.random.default_rng(0)
T, P = rng.uniform(300, 600, 200), rng.uniform(1e5, 1e6, 200)
true_conversion = 1 - np.exp(-np.exp(9 - 4000 / T) * (P / 1e6) ** 0.5)
measured_conversion = true_conversion + 0.01 * rng.standard_normal(len(T))

# The terms range from 1e-6 to 1e24, and need no scaling.
samples = pd.DataFrame({"T": T, "P": P})
terms = ps.make_basis(samples, degree=4, functions=["reciprocal", "ratio"])

model = pyo.ConcreteModel()
model.reg = ps.criterion_block(terms, measured_conversion, "bic")
model.is_physical = pyo.ConstraintList()
for prediction in model.reg.predict(samples):
    model.is_physical.add((0, prediction, 1))
model.objective = pyo.Objective(expr=model.reg.loss)

result = ps.solve(model)
fit = ps.read_fit(model.reg, result)
print(fit.summary())

constrained = fit.predict(samples)
unconstrained = ps.best_subset(terms, measured_conversion, "bic").predict(samples)
print(f"Predictions: {constrained.min():.4f} to {constrained.max():.4f}")
print(f"Without the limits: {unconstrained.min():.4f} to {unconstrained.max():.4f}")

# The limits hold and matter, and the surrogate stays close to the truth.
assert result.status == "optimal"
assert constrained.min() > -1e-7 and constrained.max() < 1 + 1e-7
assert unconstrained.min() < 0 or unconstrained.max() > 1
assert np.sqrt(np.mean((constrained - true_conversion) ** 2)) < 0.02
