"""Fit a monotone, bounded surrogate to samples of a reactor, then optimise a flowsheet on it."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import pyomo_subset as ps

RANGES = {"celsius": (60, 120), "hours": (0.5, 4)}
MIN_TOTAL_CONVERSION = 0.95


def simulate_conversion(x):
    """Return the conversion of a first-order reaction. It stands for an expensive simulation."""
    return 1 - np.exp(-np.exp(14.2 - 5400 / (x["celsius"] + 273)) * x["hours"])


def compute_cost(x):
    """Return the cost of heating a reactor's feed, and of its volume."""
    return 0.08 * (x["celsius"] - 25) + 1.5 * x["hours"]


def create_grid(point_count):
    axes = [np.linspace(*limits, point_count) for limits in RANGES.values()]
    return pd.MultiIndex.from_product(axes, names=list(RANGES)).to_frame(index=False)


def has_required_shape(fit):
    """Return whether the predictions on `grid` are from 0 to 1, and rise with each input."""
    values = fit.predict(grid)
    increments = [fit.predict(grid.assign(**{name: grid[name] + 1e-4})) - values for name in RANGES]
    return values.min() > -1e-6 and values.max() < 1 + 1e-6 and np.min(increments) > -1e-8


rng = np.random.default_rng(0)
samples = pd.DataFrame({name: rng.uniform(*limits, 80) for name, limits in RANGES.items()})
conversion = simulate_conversion(samples) + 0.01 * rng.standard_normal(len(samples))
basis = ps.make_basis(samples, degree=3, functions={"log": "hours", "ratio": "hours"})

# On a grid, the conversion is between 0 and 1, and rises with both inputs.
grid = create_grid(7)
model = pyo.ConcreteModel()
model.reg = ps.criterion_block(basis, conversion, "bic")
model.shape = pyo.ConstraintList()
for prediction in model.reg.predict(grid):
    model.shape.add((0, prediction, 1))
for name in RANGES:
    for slope in model.reg.predict_derivative(grid, name):
        model.shape.add(slope >= 0)
model.objective = pyo.Objective(expr=model.reg.loss)
fit = ps.read_fit(model.reg, ps.solve(model))
print(fit.summary())

# Two reactors in series. The coefficients are constants now; the settings are the decisions.
plant = pyo.ConcreteModel()
plant.reactors = pyo.Block([1, 2])
for reactor in plant.reactors.values():
    reactor.x = pyo.Var(list(RANGES), bounds=RANGES)
    reactor.unconverted = pyo.Var(bounds=(0, 1))
    reactor.surrogate = pyo.Constraint(expr=reactor.unconverted == 1 - fit.expression(reactor.x))
first, second = plant.reactors.values()
plant.purity = pyo.Constraint(
    expr=first.unconverted * second.unconverted <= 1 - MIN_TOTAL_CONVERSION
)
plant.cost = pyo.Objective(expr=compute_cost(first.x) + compute_cost(second.x))
pyo.SolverFactory(
    "scip_direct", options={"display/verblevel": 0, "limits/gap": 1e-3, "limits/time": 10}
).solve(plant)

settings = pd.DataFrame([reactor.x.extract_values() for reactor in (first, second)])
true_conversion = 1 - (1 - simulate_conversion(settings)).prod()
print(settings.round(2))
print(f"Cost {pyo.value(plant.cost):.2f}, true total conversion {true_conversion:.3f}")

# The surrogate has the required shape, which the unconstrained fit lacks.
assert fit.status == "optimal"
assert has_required_shape(fit)
assert not has_required_shape(ps.best_subset(basis, conversion, "bic"))

# The design nearly meets the target in the simulation, at close to the least cost that does.
designs = create_grid(30)
unconverted, costs = 1 - simulate_conversion(designs).to_numpy(), compute_cost(designs).to_numpy()
is_feasible = np.outer(unconverted, unconverted) <= 1 - MIN_TOTAL_CONVERSION
assert abs(true_conversion - MIN_TOTAL_CONVERSION) < 0.01
assert abs(pyo.value(plant.cost) / np.add.outer(costs, costs)[is_feasible].min() - 1) < 0.03
