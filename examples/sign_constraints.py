"""Find the substances in a spectrum, with non-negative fractions that sum to one."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import pyomo_subset as ps

rng = np.random.default_rng(3)
wavelengths = np.linspace(0, 1, 80)
reference_spectra = pd.DataFrame(
    {
        f"substance_{i}": np.exp(-(((wavelengths - peak) / 0.13) ** 2))
        for i, peak in enumerate(np.linspace(0.1, 0.9, 10))
    }
)
true_fractions = pd.Series({"substance_2": 0.5, "substance_3": 0.2, "substance_7": 0.3})
spectrum = reference_spectra[true_fractions.index] @ true_fractions + 0.03 * rng.standard_normal(80)

model = pyo.ConcreteModel()
model.reg = ps.criterion_block(reference_spectra, spectrum, "aic", intercept=False)
model.objective = pyo.Objective(expr=model.reg.loss)
unconstrained_fit = ps.read_fit(model.reg, ps.solve(model, "scip"))

model.reg.coef.setlb(0)
model.sum_to_one = pyo.Constraint(expr=sum(model.reg.coef.values()) == 1)
constrained_fit = ps.read_fit(model.reg, ps.solve(model, "scip"))

fractions = pd.DataFrame(
    {"true": true_fractions, "free": unconstrained_fit.coef, "constrained": constrained_fit.coef}
)
print(fractions.fillna(0).round(3))
print(
    f"AIC {unconstrained_fit.value:.2f} ({unconstrained_fit.status}) "
    f"and {constrained_fit.value:.2f} ({constrained_fit.status})"
)

# The constraints hold, and the fit recovers the true mixture.
assert constrained_fit.coef.min() >= -1e-6 and abs(constrained_fit.coef.sum() - 1) < 1e-6
assert constrained_fit.coef.sub(true_fractions, fill_value=0).abs().max() < 0.05
