"""The study that version 0.1.0 saved as `released_study.jsonl`. Never edit it: add a new one."""

import numpy as np

WEIGHT = 3
X = (np.arange(120).reshape(24, 5) ** 3 % 31).astype(float)
y = X[:, 0] - 2 * X[:, 2] + np.arange(24) ** 2 % 7


def compute_penalty(size):
    return WEIGHT * size


def select_first_columns(X, y, *, seed, **_):
    return {"selected": list(range(seed + WEIGHT))}


INSTANCES = {"small": (X, y, {"include": [0]})}
OPTIONS = {
    "criteria": ["bic", compute_penalty],
    "solvers": "highs",
    "strengthen": False,
    "solver_options": {"highs": {"mip_max_nodes": 5000}},
    "methods": ["search", "stepwise", select_first_columns],
    "time_limit": 30,
}
