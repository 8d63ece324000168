"""The study that version 0.1.0 saved as `released_formula_study.jsonl`. Never edit it."""

import numpy as np

a, b, c = (np.arange(72).reshape(24, 3) ** 3 % 31 - 15.0).T
TABLE = {"a": a, "b": b, "c": c, "y": a * b + np.arange(24) ** 2 % 7}
INSTANCES = {
    "default": ("y ~ a * b + c", TABLE),
    "empty": ("y ~ a * b + c", TABLE, {"requires": {}}),
    "rule": ("y ~ a * b + c", TABLE, {"requires": {"c": "a"}}),
}
OPTIONS = {"criteria": "bic", "methods": "stepwise", "time_limit": 30, "repeat_for": 0}
