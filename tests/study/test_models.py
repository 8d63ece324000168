"""A Pyomo model, or a function that builds one, as an instance."""

import os
import time
from functools import partial

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from pyomo_subset.study import Method, make_instance
from pyomo_subset.study.models import ModelInstance
from tests import truth

X, y = make_instance(30, 4, nonzero=3)


def build_model(permute_columns=np.asarray, **options):
    model = pyo.ConcreteModel()
    model.reg = ps.criterion_block(permute_columns(X), y, "bic", **options)
    model.limit = pyo.Param(initialize=1, mutable=True)
    model.budget = pyo.Constraint(rule=lambda m: sum(m.reg.selected.values()) <= m.limit)
    model.objective = pyo.Objective(expr=model.reg.loss)
    return model


def test_model_and_builder_are_solved_in_criterion_points_and_resume(tmp_path):
    value, _, subset = truth.enumerate_ranked_subsets(X, y, "bic", allowed=lambda _, k: k <= 1)[0]
    model = build_model()
    run_study = partial(ps.compare, solvers="highs", methods="search", out=tmp_path)
    runs = run_study({"model": model, "builder": build_model})
    assert set(runs["status"]) == {"optimal"} and runs["value"].tolist() == pytest.approx(
        [value] * 4
    )
    assert runs["selected"].tolist() == [list(subset)] * 4
    assert runs[["n", "p", "criterion"]].drop_duplicates().to_numpy().tolist() == [[30, 4, "bic"]]
    assert model.reg.size.value is None
    pd.testing.assert_frame_equal(run_study({"model": build_model(), "builder": build_model}), runs)


def test_digest_covers_what_a_solve_reads_and_not_the_last_solution():
    def compute_digest(change=lambda model: None, **options):
        model = build_model(**options)
        change(model)
        return ModelInstance.create("model", model).digest

    digests = [
        compute_digest(),
        compute_digest(lambda model: model.limit.set_value(2)),
        compute_digest(lambda model: model.budget.deactivate()),
        compute_digest(lambda model: model.reg.coef[0].setlb(0)),
        compute_digest(lambda model: model.reg.selected[1].fix(0)),
        compute_digest(lambda model: model.objective.set_value(model.reg.rss)),
        compute_digest(formulation="conic"),
        compute_digest(permute_columns=lambda X: X * [1, 1, 1, 1 + 1e-9]),
    ]
    assert len(set(digests)) == len(digests)
    assert compute_digest(ps.solve) == digests[0]


def test_maximized_objective_ranks_the_larger_value_first():
    rss_limit = truth.compute_subset_rss(*truth.standardize_data(X, y), [0, 1, 2, 3]) * (1 + 1e-4)
    model = build_model()
    model.budget.deactivate()
    model.accurate = pyo.Constraint(expr=model.reg.rss <= 100 * rss_limit)
    model.profit = pyo.Var(domain=pyo.Integers, bounds=(0, 7))
    model.objective.set_value(model.profit - model.reg.size)
    model.objective.sense = pyo.maximize

    def solve_restricted(model, **settings):
        model.profit.setub(5)
        return ps.solve(model, **settings)

    methods = ["search", Method("restricted", solve_restricted, goals=("model",))]
    runs = ps.compare({"model": model}, methods=methods)
    assert runs["value"].tolist() == [7, 5] and set(runs["sense"]) == {"maximize"}
    assert runs["best"].tolist() == [True, False] and runs["beaten"].tolist() == [False, True]
    trace = pd.DataFrame(runs["trace"][0])
    assert trace["incumbent"].is_monotonic_increasing and trace["bound"].min() >= 7


def test_builder_receives_each_column_order():
    def report_order(model, **settings):
        raise ValueError(list(model.reg.features))

    methods = ["search", Method("order", report_order, goals=("model",))]
    runs = ps.compare({"builder": build_model}, methods=methods, permutations=2)
    assert runs["selected"][0] == runs["selected"][2] and runs["best"][[0, 2]].all()
    assert "[0, 1, 2, 3]" in runs["message"][1] and "[0, 1, 2, 3]" not in runs["message"][3]


def test_failing_builder_becomes_a_row():
    instances = {
        "raises": lambda: 1 / 0,
        "returns data": lambda: (1, 2),
        "exits": lambda: os._exit(3),
    }
    runs = ps.compare(instances, methods="search")
    assert runs["status"].tolist() == ["error", "error", "crashed"]
    assert "got a tuple" in runs["message"][1]
    limits = {"time_limit": 0.2, "hard_limit": 0.2}
    row = ps.compare({"hangs": lambda: time.sleep(60)}, methods="search", **limits).iloc[0]
    assert row.status == "timeout" and "building" in row.message


@pytest.mark.parametrize(
    ("create_instance", "options", "message"),
    [
        (build_model, {"permutations": 2}, "takes permute_columns"),
        (build_model, {"criteria": "aic"}, "criteria does not apply to a model"),
        (build_model, {"methods": "stepwise"}, "supports none of the goals"),
        (pyo.ConcreteModel, {}, "no active regression Block"),
        (pyo.AbstractModel, {}, "create_instance"),
    ],
)
def test_invalid_model_study_is_rejected(create_instance, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ps.compare({"model": create_instance()}, **{"methods": "search"} | options)
