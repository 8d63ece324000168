"""Choose the best logistic model of severe diabetes that a clinic can afford to measure.

The prices are fictional; the data are those that scikit-learn ships.
"""

import pyomo.environ as pyo
from sklearn.datasets import load_diabetes

import pyomo_subset as ps

PRICES = {"age": 0, "sex": 0, "bmi": 2, "bp": 3, "s1": 4, "s3": 5, "s5": 9, "s6": 3}

X, progression = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
is_severe = progression > 150

model = pyo.ConcreteModel()
model.reg = ps.criterion_block(X[list(PRICES)], is_severe, "aic", family="binomial")
model.cost = pyo.Expression(expr=sum(PRICES[j] * model.reg.selected[j] for j in PRICES))
model.budget = pyo.Param(mutable=True, initialize=0)
model.budget_constraint = pyo.Constraint(expr=model.cost <= model.budget)
model.objective = pyo.Objective(expr=model.reg.loss)
# Neither body mass nor blood pressure may lower the predicted risk.
model.reg.coef["bmi"].setlb(0)
model.reg.coef["bp"].setlb(0)

print("budget      AIC  status   measurements")
for budget in (2, 10, 20):
    model.budget = budget
    fit = ps.read_fit(model.reg, ps.solve(model))
    print(f"{budget:6} {fit.value:8.1f}  {fit.status}  {', '.join(fit.selected)}")
print(f"The median patient's risk is {fit.predict(X.median())[0]:.0%}.")

# HiGHS proves the same model, from tangents of the deviance.
assert ps.read_fit(model.reg, ps.solve(model, "highs")).selected == fit.selected
