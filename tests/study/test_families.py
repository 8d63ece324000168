"""`family` and `offset` in studies."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import pyomo_subset as ps
from pyomo_subset.study import read_results
from pyomo_subset.study.methods import GLM_PRELOAD, NAMED_METHODS
from pyomo_subset.study.outcomes import parse_result
from pyomo_subset.study.permutations import permute_inputs
from pyomo_subset.study.plan import plan_runs

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(80, 3)), columns=list("abc"))
OFFSET = rng.normal(0, 0.5, 80)
COUNTS = rng.poisson(np.exp(X.b + OFFSET))


def plan_run(**options):
    limits = {"time_limit": 1, "hard_limit": 2, "memory_limit": None, "repeat_for": 0, "tag": None}
    return plan_runs({"a": (X, COUNTS)}, [NAMED_METHODS["search"]], options, [0], [1], **limits)[0]


def compute_deviance(y, family, offset=None):
    return sm.GLM(y, sm.add_constant(X.b), family, offset=offset).fit().deviance


def test_only_an_active_family_or_offset_changes_a_run_identity():
    assert plan_run(family="gaussian", offset=None).row == plan_run().row
    assert plan_run(family="Poisson").row == plan_run(family="poisson").row
    runs = [plan_run(), plan_run(family="binomial")]
    runs += [plan_run(family="poisson", offset=offset) for offset in (None, OFFSET, -OFFSET)]
    assert len({run.row["problem"] for run in runs}) == len(runs)
    assert runs[-1].row["options"] == {"family": "poisson", "offset": "given"}
    assert runs[-1].specification.preload == GLM_PRELOAD


def test_trimmed_goal_rejects_a_family_before_any_run():
    with pytest.raises(ValueError, match="family is not supported in a trimmed"):
        plan_run(family="poisson", keep=70, max_size=2)


def test_user_method_is_refitted_on_a_permuted_formula_with_an_offset_column():
    table, options = X.assign(y=COUNTS, time=OFFSET), {"family": "poisson", "offset": "time"}
    inputs = permute_inputs("y ~ .", table, options, 1)
    assert "time" not in inputs.arguments[0]
    row = parse_result({"selected": ["b"], "value": 0}, {"criterion": "aic"}, inputs, False)
    deviance = compute_deviance(COUNTS, sm.families.Poisson(), OFFSET)
    assert (row["rss"], row["value"]) == pytest.approx((deviance, deviance + 2))


def test_study_of_two_families_is_saved_and_resumed(tmp_path):
    instances = {
        "counts": (X, COUNTS, {"family": "poisson", "offset": OFFSET}),
        "labels": (X, np.where(COUNTS > 1, "many", "few")),
    }
    options = {"family": "binomial", "sizes": 1, "methods": "search", "out": tmp_path}
    runs = ps.compare(instances, **options)
    assert runs["family"].tolist() == ["poisson", "binomial"]
    assert runs["status"].tolist() == ["optimal"] * 2
    expected = [
        compute_deviance(COUNTS, sm.families.Poisson(), OFFSET),
        compute_deviance(COUNTS > 1, sm.families.Binomial()),
    ]
    assert runs["rss"].tolist() == pytest.approx(expected)
    assert ps.compare(instances, **options)["wall_time"].equals(runs["wall_time"])
    assert read_results(tmp_path)["family"].equals(runs["family"])
