import numpy as np
import pytest

import pyomo_subset as ps
from pyomo_subset.analysis.context import AnalysisContext
from tests.analysis.reference import FAMILIES, OPTION_CASES, fit_all_models, generate_glm
from tests.truth import KINDS, generate_problem


def compute_costs(models, term_count):
    reversed_values = (
        [model.value for model in models if (term in model.terms) != (term in models[0].terms)]
        for term in range(term_count)
    )
    return [min(values, default=np.inf) - models[0].value for values in reversed_values]


@pytest.mark.parametrize(
    ("kind", "case"), [(k, "default") for k in KINDS] + [("correlated", c) for c in OPTION_CASES]
)
def test_importance_matches_enumeration_in_both_searches(kind, case, monkeypatch):
    X, y = generate_problem(4, kind, p=7)
    options, reference_options = OPTION_CASES[case]
    expected = compute_costs(fit_all_models(X, y, "bic", **reference_options), 7)
    attrs = {"status": "optimal", "unproved": {}}
    attrs["selected"] = ps.best_subset(X, y, "bic", **options).selected
    for _ in range(2):
        importance = ps.compute_importance(X, y, "bic", threads=2, **options)
        assert importance.tolist() == pytest.approx(expected, abs=1e-5)
        assert importance.attrs == attrs
        monkeypatch.setattr(AnalysisContext, "allows_batch_search", False)


@pytest.mark.parametrize("family", FAMILIES)
def test_glm_importance_matches_statsmodels(family):
    X, y, options = generate_glm(family)
    expected = compute_costs(fit_all_models(X, y, **options), 4)
    assert ps.compute_importance(X, y, **options).tolist() == pytest.approx(expected, abs=1e-5)


def test_exact_fit_has_infinite_and_zero_costs():
    X, _ = generate_problem(0, p=6)
    importance = ps.compute_importance(X, X[:, 0] - X[:, 3])
    assert importance.tolist() == [np.inf, 0, 0, np.inf, 0, 0]


def test_stopped_run_brackets_each_cost(monkeypatch):
    X, y = generate_problem(0, n=100, p=12)
    expected = ps.compute_importance(X, y)
    monkeypatch.setattr(AnalysisContext, "allows_batch_search", False)
    with pytest.warns(RuntimeWarning, match="are lower bounds"):
        stopped = ps.compute_importance(X, y, time_limit=0)
    assert stopped.attrs["status"] == "time_limit" and len(stopped.attrs["unproved"]) == 12
    for term, upper in stopped.attrs["unproved"].items():
        assert stopped[term] <= expected[term] <= upper
