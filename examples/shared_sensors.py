"""Install the three sensors that best predict three quantities of a plant at once."""

import itertools

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import pyomo_subset as ps

rng = np.random.default_rng(0)
latent_state = rng.standard_normal((120, 4))
readings = pd.DataFrame(
    latent_state @ rng.standard_normal((4, 8)) + 0.4 * rng.standard_normal((120, 8)),
    columns=[f"sensor_{i}" for i in range(8)],
)
targets = pd.DataFrame(
    latent_state @ rng.standard_normal((4, 3)) + 0.3 * rng.standard_normal((120, 3)),
    columns=["purity", "yield", "emissions"],
)

model = pyo.ConcreteModel()
model.targets = pyo.Set(initialize=list(targets))
model.sensors = pyo.Set(initialize=list(readings))
model.installed = pyo.Var(model.sensors, domain=pyo.Binary)
model.reg = ps.CriterionBlock(
    model.targets, rule=lambda _, target: ps.criterion_block(readings, targets[target], "bic")
)
model.requires_installation = pyo.Constraint(
    model.targets,
    model.sensors,
    rule=lambda model, target, sensor: (
        model.reg[target].selected[sensor] <= model.installed[sensor]
    ),
)
model.sensor_limit = pyo.Constraint(expr=sum(model.installed.values()) <= 3)
model.objective = pyo.Objective(expr=sum(model.reg[target].criterion for target in model.targets))

result = ps.solve(model, "scip")
installed_sensors = [sensor for sensor in model.sensors if model.installed[sensor].value > 0.5]
print(f"Install {installed_sensors} ({result.status})")
for target in model.targets:
    fit = ps.read_fit(model.reg[target], result)
    print(f"{target:10} R2 {fit.r2:.3f} from {fit.selected}")


def compute_total_bic(sensors):
    """Return the sum of each target's minimum BIC over the subsets of `sensors`."""
    row_count, bic_values = len(targets), []
    for size in range(len(sensors) + 1):
        for columns in itertools.combinations(sensors, size):
            design = np.column_stack([np.ones(row_count), readings[list(columns)]])
            rss = np.linalg.lstsq(design, targets, rcond=None)[1]
            bic_values.append(row_count * np.log(rss / row_count) + size * np.log(row_count))
    return np.min(bic_values, axis=0).sum()


assert tuple(installed_sensors) == min(itertools.combinations(readings, 3), key=compute_total_bic)
