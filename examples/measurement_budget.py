"""Choose the best diabetes predictors that a clinic can afford to measure.

Each measurement has a price, and the six blood tests also share the price of drawing blood. The
prices are fictional; the data are those that scikit-learn ships.
"""

import itertools

import numpy as np
import pyomo.environ as pyo
from sklearn.datasets import load_diabetes

import pyomo_subset as ps

BLOOD_TEST_PRICES = {"s1": 4, "s2": 6, "s3": 5, "s4": 7, "s5": 9, "s6": 3}
PRICES = {"age": 0, "sex": 0, "bmi": 2, "bp": 3, **BLOOD_TEST_PRICES}
BLOOD_DRAW_PRICE = 10

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)

model = pyo.ConcreteModel()
model.reg = ps.criterion_block(X, y, "bic")
model.is_blood_drawn = pyo.Var(domain=pyo.Binary)
model.requires_blood_draw = pyo.Constraint(
    list(BLOOD_TEST_PRICES), rule=lambda model, j: model.reg.selected[j] <= model.is_blood_drawn
)
model.total_cost = pyo.Expression(
    expr=BLOOD_DRAW_PRICE * model.is_blood_drawn
    + sum(PRICES[j] * model.reg.selected[j] for j in model.reg.features)
)
model.budget = pyo.Param(mutable=True, initialize=0)
model.budget_constraint = pyo.Constraint(expr=model.total_cost <= model.budget)
model.objective = pyo.Objective(expr=model.reg.loss)

print("budget      BIC     R2  status   measurements")
fits = {}
for budget in (5, 25, 40):
    model.budget = budget
    fit = fits[budget] = ps.read_fit(model.reg, ps.solve(model, "highs"))
    print(f"{budget:6} {fit.value:8.1f} {fit.r2:6.3f}  {fit.status}  {', '.join(fit.selected)}")

# Alternatively, minimise a weighted sum: one BIC point equals one unit of cost.
model.budget_constraint.deactivate()
model.objective.set_value(model.reg.criterion + model.total_cost)
fit = ps.read_fit(model.reg, ps.solve(model, "highs"))
total_cost = pyo.value(model.total_cost)
print(f"Trading BIC against cost spends {total_cost:g} on {', '.join(fit.selected)}.")


def compute_cost(columns):
    """Return the price of `columns`, with the blood draw if any of them requires it."""
    has_blood_test = any(j in BLOOD_TEST_PRICES for j in columns)
    return BLOOD_DRAW_PRICE * has_blood_test + sum(PRICES[j] for j in columns)


def compute_bic(columns):
    """Return the BIC of the least-squares fit on `columns`, computed with NumPy alone."""
    design = np.column_stack([np.ones(len(y)), X[list(columns)]])
    residuals = y - design @ np.linalg.lstsq(design, y, rcond=None)[0]
    return len(y) * np.log(np.mean(residuals**2)) + len(columns) * np.log(len(y))


# Enumeration of all 1,024 subsets gives the same selections.
subsets = [subset for size in range(11) for subset in itertools.combinations(X, size)]
bic = {subset: compute_bic(subset) for subset in subsets}
for budget, budget_fit in fits.items():
    feasible_subsets = [subset for subset in subsets if compute_cost(subset) <= budget]
    assert tuple(budget_fit.selected) == min(feasible_subsets, key=bic.get)
expected = min(subsets, key=lambda subset: bic[subset] + compute_cost(subset))
assert tuple(fit.selected) == expected
