"""The rating factors that best explain claim counts, by Poisson regression with exposures.

The policies are simulated: young drivers claim more in powerful cars, and the region matters.
"""

import numpy as np
import pandas as pd

import pyomo_subset as ps

rng = np.random.default_rng(0)
policies = pd.DataFrame(rng.normal(size=(2000, 3)), columns=["power", "mileage", "car_age"])
policies["young"] = rng.random(2000) < 0.3
policies["region"] = rng.choice(["city", "suburb", "country"], 2000)
policies["log_years"] = np.log(rng.uniform(0.5, 5, 2000))
log_rates = policies.region.map({"city": -1.0, "suburb": -1.4, "country": -1.8})
log_rates += 0.2 * policies.power + policies.young * (0.5 + 0.4 * policies.power)
policies["claims"] = rng.poisson(np.exp(log_rates + policies.log_years))

formula = "claims ~ (power + mileage + car_age + young + region)**2"
fit = ps.best_subset(formula, policies, "bic", family="poisson", offset="log_years")
print(fit.summary())

print("\nRate ratios:\n")
print(np.exp(fit.coef[fit.coef != 0]).round(2).to_string())
print("\nExpected claims a year:", fit.predict(policies.head(3), offset=0).round(2))

assert fit.status == "optimal" and fit.selected == ["power", "young", "region", "power:young"]
