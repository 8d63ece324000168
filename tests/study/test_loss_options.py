"""`ridge`, `variance` and Cp in studies and in the `compare` command."""

import json

import numpy as np
import pandas as pd
import pytest

import pyomo_subset as ps
from pyomo_subset.cli import main
from pyomo_subset.study import make_instance
from pyomo_subset.study.methods import NAMED_METHODS
from pyomo_subset.study.outcomes import parse_result
from pyomo_subset.study.permutations import RunInputs
from pyomo_subset.study.plan import plan_runs

X, y = make_instance(30, 5)


def compute_problem_digest(**options):
    limits = {"time_limit": 1, "hard_limit": 2, "memory_limit": None, "repeat_for": 0}
    limits |= {"tag": None, "node_limit": None}
    (run,) = plan_runs({"a": (X, y)}, [NAMED_METHODS["search"]], options, [0], [1], **limits)
    return run.row["problem"], run.row["run"]


def test_only_active_loss_options_change_a_run_identity():
    assert compute_problem_digest(ridge=0, variance=None) == compute_problem_digest()
    assert compute_problem_digest(ridge=1) == compute_problem_digest(ridge=1.0)
    variants = [{}, {"ridge": 1}, {"ridge": 2}, {"variance": 1}]
    assert len({compute_problem_digest(**options) for options in variants}) == len(variants)


def test_invalid_loss_options_raise_before_any_run():
    with pytest.raises(ValueError, match="ridge must be"):
        compute_problem_digest(ridge=[0.1, 0.2])
    with pytest.raises(ValueError, match="variance is not supported in a trimmed"):
        compute_problem_digest(variance=1, keep=25, max_size=2)


def test_user_method_is_refitted_with_the_loss_options():
    inputs = RunInputs((X, y), {"ridge": 0.5, "variance": 2.0})
    row = parse_result({"selected": [1]}, {"criterion": "aic"}, inputs, is_built_in=False)
    explained_ss = np.corrcoef(X[:, 1], y)[0, 1] ** 2 * (tss := 30 * y.var())
    assert row["value"] == pytest.approx((tss - explained_ss / 1.5) / 2 + 2)
    assert row["rss"] == pytest.approx(tss - explained_ss * (2 / 1.5 - 1 / 1.5**2))


def test_compare_command_passes_the_loss_options(tmp_path, capsys):
    pd.DataFrame(X).assign(y=y).to_csv(path := tmp_path / "data.csv", index=False)
    options = "--target y --criteria cp --ridge 0.5 --variance 2 --methods search --json --quiet"
    main(["compare", str(path), *options.split()])
    (row,) = json.loads(capsys.readouterr().out)
    expected = ps.best_subset(X, y, "cp", ridge=0.5, variance=2)
    assert (row["status"], row["criterion"], row["p"]) == ("optimal", "cp", 5)
    assert (row["value"], row["rss"]) == pytest.approx((expected.value, expected.rss))
