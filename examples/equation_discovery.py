"""Recover the Lorenz equations from a trajectory, with energy conservation as constraints."""

from itertools import combinations_with_replacement

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from scipy.integrate import solve_ivp

import pyomo_subset as ps

STATES = "xyz"
TRUE_EQUATIONS = {
    "x": {"x": -10, "y": 10},
    "y": {"x": 28, "y": -1, "x*z": -1},
    "z": {"z": -8 / 3, "x*y": 1},
}


def compute_derivatives(_, state):
    x, y, z = state
    return [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]


times = np.linspace(0, 10, 1000)
trajectory = solve_ivp(compute_derivatives, (0, 10), [-8, 7, 27], t_eval=times).y
library = ps.make_basis(dict(zip(STATES, trajectory, strict=True)), degree=4)
rng = np.random.default_rng(0)
derivatives = {
    state: exact + 1e-6 * exact.std() * rng.standard_normal(len(times))
    for state, exact in zip(STATES, compute_derivatives(0, trajectory), strict=True)
}

model = pyo.ConcreteModel()
model.reg = ps.CriterionBlock(
    list(STATES), rule=lambda _, s: ps.criterion_block(library, derivatives[s], "bic")
)


def get_cofactor(factors, state):
    """Return the name of the quadratic term whose product with `state` is that of `factors`."""
    a, b = "".join(factors).replace(state, "", 1)
    return f"{a}^2" if a == b else f"{a}*{b}"


@model.Constraint(list(combinations_with_replacement(STATES, 3)))
def conserves_energy(model, *factors):
    """The quadratic terms add nothing to `x x' + y y' + z z'`, so each cubic monomial cancels."""
    return sum(model.reg[s].coef[get_cofactor(factors, s)] for s in sorted(set(factors))) == 0


model.objective = pyo.Objective(expr=sum(block.criterion for block in model.reg.values()))
result = ps.solve(model)
print(f"{result.status} by {result.solver}, {result.nodes} nodes")

fits = {state: ps.read_fit(model.reg[state], result) for state in STATES}
for state, fit in fits.items():
    print(f"{state}' =", " ".join(f"{fit.coef[m]:+.5g} {m}" for m in fit.selected))

# Every coefficient is the true one, to the precision that the noise allows.
assert result.status == "optimal"
for state, fit in fits.items():
    expected = pd.Series(TRUE_EQUATIONS[state]).reindex(library.columns, fill_value=0.0)
    assert np.allclose(fit.coef, expected, atol=1e-4)
