"""From a raw table to a validated, saved model of fuel use.

The table has a text column, missing values and an identifier. Cross-validation chooses the size,
and three analyses show how certain each choice is.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import pyomo_subset as ps

rng = np.random.default_rng(0)
cars = pd.DataFrame(rng.uniform(size=(400, 4)), columns=["weight", "power", "length", "age"])
cars["origin"] = rng.choice(["asia", "europe", "usa"], len(cars))
cars["fuel"] = 5 + 4 * cars.weight**2 + cars.power + (cars.origin == "usa")
cars["fuel"] += rng.normal(scale=0.3, size=len(cars))
cars.loc[::50, "age"] = np.nan
cars["plate"] = [f"X{number}" for number in cars.index]
training, new_cars = cars[:300], cars[300:]

formula = "fuel ~ poly(weight, 2) + power * origin + length + age"
fit = ps.cross_validate_size(formula, data=training, rule="1se")
print(fit, fit.cv.round(3), sep="\n\n")

training = training.drop(fit.dropped)
certainty = {
    "inclusion": ps.average_models(formula, training, "bic").inclusion,
    "importance": ps.compute_importance(formula, training, "bic"),
    "stability": ps.compute_stability(formula, training, "bic", resamples=20),
}
print(f"\n{pd.DataFrame(certainty).round(2)}")

with tempfile.TemporaryDirectory() as directory:
    fit.save(Path(directory, "fuel.json"))
    predictions = ps.load_fit(Path(directory, "fuel.json")).predict(new_cars)
squared_error = np.mean((new_cars.fuel - predictions) ** 2)
print(f"\nMean squared error on 100 new cars: {squared_error:.3f}")

assert fit.selected == ["poly(weight, 2)", "power", "origin"] and fit.status == "optimal"
assert abs(squared_error - fit.cv.loc[fit.size, "loss"]) < 0.03
