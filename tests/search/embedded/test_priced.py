"""The priced search against enumeration."""

import itertools
import math

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from pyomo_subset.search.embedded import node
from pyomo_subset.search.embedded.priced.problem import PricedProblem, fit_rational_bound
from pyomo_subset.search.embedded.priced.search import PricedSearch

COUNT = 10
MASKS = np.array(list(itertools.product([False, True], repeat=COUNT)))


def compute_cost(problem, selected):
    pairs = zip(problem.covariances, problem.coef[:, ~selected], strict=True)
    drop_cost = sum(a @ np.linalg.solve(H[np.ix_(~selected, ~selected)], a) for H, a in pairs)
    return problem.constant + drop_cost + problem.prices[selected].sum()


@pytest.mark.parametrize("seed", range(6))
def test_leaves_are_exactly_the_assignments_below_the_cutoff(seed):
    rng, regression_count = np.random.default_rng(seed), 1 + seed % 3
    roots = rng.normal(size=(regression_count, COUNT, COUNT + 3))
    coef, multipliers = rng.normal(size=(2, regression_count, COUNT))
    prices = rng.uniform(0.2, 3, COUNT) * regression_count
    covariances = roots @ roots.transpose(0, 2, 1) / COUNT
    problem = PricedProblem(np.arange(COUNT), 7.0, prices, covariances, coef, multipliers)
    costs = np.array([compute_cost(problem, mask) for mask in MASKS])
    cutoff = np.sort(costs)[4:6].mean()
    search, leaves = PricedSearch(problem), {}
    while search.find_leaf(cutoff, math.inf, math.inf):
        cost, bounds = search.pop_node(np.array([[0.0] * COUNT, [1.0] * COUNT]))
        leaves[tuple(bounds[0] > 0)] = cost
    expected = {tuple(mask): cost for mask, cost in zip(MASKS, costs, strict=True) if cost < cutoff}
    assert leaves == pytest.approx(expected)
    assert search.node_count < len(MASKS) / 8


@pytest.mark.parametrize("weight", [0.0, 0.3, 50.0])
@pytest.mark.parametrize("contact", [1e-3, 0.2, 30.0])
def test_rational_bound_is_below_the_loss_and_touches_it(weight, contact):
    slope, curvature = fit_rational_bound(2.0, weight, contact)
    x = np.append(np.geomspace(1e-6, 1e4, 200), contact)
    ratios = slope * x / (1 + curvature * x) / (2 * np.log1p(x) + weight * x)
    assert ratios.max() <= 1 + 1e-9
    assert ratios[-1] == pytest.approx(1)


@pytest.mark.parametrize("seed", range(4))
def test_shared_support_with_different_columns_matches_enumeration(seed, monkeypatch):
    monkeypatch.setattr(node, "_MIN_NODES_BEFORE_PRICING", 0)
    rng, row_count = np.random.default_rng(seed), 30
    tables = rng.normal(size=(3, row_count, COUNT)) + rng.normal(size=(3, row_count, 1))
    responses = tables[:, :, :3].sum(axis=2) + 3 * rng.normal(size=(3, row_count))
    model = pyo.ConcreteModel()
    model.reg = ps.CriterionBlock(
        range(3), rule=lambda _, r: ps.criterion_block(tables[r], responses[r], "aic")
    )
    model.same = pyo.Constraint(
        [1, 2], range(COUNT), rule=lambda m, r, j: m.reg[r].selected[j] == m.reg[0].selected[j]
    )
    model.objective = pyo.Objective(expr=sum(block.criterion for block in model.reg.values()))

    def compute_value(mask):
        designs = (np.c_[np.ones(row_count), table[:, mask]] for table in tables)
        rss = [np.linalg.lstsq(A, y)[1][0] for A, y in zip(designs, responses, strict=True)]
        return row_count * np.log(np.divide(rss, row_count)).sum() + 6 * mask.sum()

    result = ps.solve(model, "subset_bnb", strengthen=False)
    assert result.status == "optimal"
    assert result.objective == pytest.approx(min(map(compute_value, MASKS)), abs=1e-6)
