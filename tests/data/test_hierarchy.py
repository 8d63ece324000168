"""`data`, `hierarchy` and `min_size` on every entry point, against enumeration."""

import itertools
import json

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from pyomo_subset.cli import main
from pyomo_subset.estimators import BestSubsetRegressor
from pyomo_subset.problem.problem import load_inputs
from tests.lts.truth import compute_min_trimmed_rss
from tests.truth import enumerate_ranked_subsets

FORMULA = "y ~ a * b * c"
TERMS = ["a", "b", "c", "a:b", "a:c", "b:c", "a:b:c"]
PARENTS = {3: (0, 1), 4: (0, 2), 5: (1, 2), 6: (3, 4, 5)}
RULES = {"strong": all, "weak": any, None: lambda _: True}


def generate_table(seed=0, row_count=30):
    rng = np.random.default_rng(seed)
    a, b, c, noise = rng.normal(size=(4, row_count))
    table = pd.DataFrame({"a": a, "b": b, "c": c, "y": 3 * b * c + 2 * a * b * c + noise})
    return table, np.column_stack([table[term.split(":")].prod(axis=1) for term in TERMS])


def is_hierarchical(subset, hierarchy):
    rule = RULES[hierarchy]
    return all(rule(p in subset for p in PARENTS[term]) for term in subset if term in PARENTS)


def get_subset(fit):
    return tuple(map(TERMS.index, fit.selected))


def rank_subsets(hierarchy, is_allowed=lambda subset: True, seed=0):
    table, X = generate_table(seed)
    return table, enumerate_ranked_subsets(
        X, table.y, "bic", allowed=lambda s, _: is_hierarchical(s, hierarchy) and is_allowed(s)
    )


def solve_block(block, solver=None):
    model = pyo.ConcreteModel()
    model.reg = block
    model.objective = pyo.Objective(expr=block.loss)
    return ps.read_fit(block, ps.solve(model, solver))


@pytest.mark.parametrize("hierarchy", RULES)
@pytest.mark.parametrize(
    ("options", "is_allowed"),
    [
        ({}, lambda s: True),
        ({"requires": {"c": "a"}}, lambda s: 2 not in s or 0 in s),
        ({"min_size": 5}, lambda s: len(s) >= 5),
        ({"include": "a:c", "max_size": 4}, lambda s: 4 in s and len(s) <= 4),
    ],
)
def test_selection_matches_enumeration(hierarchy, options, is_allowed):
    table, ranking = rank_subsets(hierarchy, is_allowed)
    options = options | {"data": table, "hierarchy": hierarchy}
    fits = ps.best_subsets(FORMULA, "bic", top=4, **options)
    assert [fit.value for fit in fits] == pytest.approx([item[0] for item in ranking[:4]])
    assert get_subset(solve_block(ps.criterion_block(FORMULA, "bic", **options))) == ranking[0][2]
    values = {subset: value for value, _, subset in ranking}
    for start in ("empty", "full"):
        fit = ps.stepwise(FORMULA, "bic", start=start, **options)
        subset = set(get_subset(fit))
        neighbors = [values.get(tuple(sorted(subset ^ {term})), np.inf) for term in range(7)]
        assert fit.value == pytest.approx(values[get_subset(fit)])
        assert fit.value <= min(neighbors)


def test_weak_hierarchy_on_a_solver_and_a_path():
    table, ranking = rank_subsets("weak")
    assert len({rank_subsets(hierarchy)[1][0][2] for hierarchy in RULES}) == 3
    options = {"data": table, "hierarchy": "weak"}
    assert get_subset(ps.best_subset(FORMULA, "bic", solver="highs", **options)) == ranking[0][2]
    expected = {size: subset for _, size, subset in reversed(ranking)}
    assert {k: get_subset(f) for k, f in ps.subset_path(FORMULA, **options).items()} == expected
    assert get_subset(solve_block(ps.fixed_size_block(FORMULA, size=2, **options))) == expected[2]


def test_min_size_survives_mutable_limits():
    table, ranking = rank_subsets(None, lambda s: len(s) >= 4)
    model = pyo.ConcreteModel()
    model.limit = pyo.Param(initialize=6, mutable=True)
    options = {"data": table, "hierarchy": None, "min_size": 4}
    model.reg = ps.CriterionBlock(X=FORMULA, criterion="bic", max_size=model.limit, **options)
    model.objective = pyo.Objective(expr=model.reg.loss)
    assert get_subset(ps.read_fit(model.reg, ps.solve(model))) == ranking[0][2]
    block = ps.fixed_size_block(FORMULA, size=5, at_most=True, **options)
    assert block.problem.objective.sizes.tolist() == [4, 5]


@pytest.mark.parametrize(("seed", "size"), [(0, 2), (1, 3), (2, 4)])
def test_trimmed_fit_under_weak_hierarchy_matches_enumeration(seed, size):
    table, X = generate_table(seed, 11)
    subsets = [s for s in itertools.combinations(range(7), size) if is_hierarchical(s, "weak")]
    expected_rss = compute_min_trimmed_rss(X, table.y, 9, subsets)
    options = {"data": table, "hierarchy": "weak", "keep": 9, "max_size": size}
    fits = [ps.sparse_lts(FORMULA, exact=True, **options)]
    fits += [solve_block(ps.trimmed_block(FORMULA, **options))] if size == 2 else []
    for fit in fits:
        assert (fit.status, fit.rss) == ("optimal", pytest.approx(expected_rss))
    assert get_subset(ps.sparse_lts(FORMULA, **options)) in subsets


def test_default_trimmed_fit_honours_weak_hierarchy_and_min_size():
    table, _ = generate_table(row_count=60)
    fit = ps.sparse_lts(FORMULA, data=table, hierarchy="weak")
    assert fit.selected[-2:] == ["b:c", "a:b:c"]
    assert is_hierarchical(get_subset(fit), "weak")
    assert not is_hierarchical(get_subset(fit), "strong")
    assert ps.sparse_lts(FORMULA, data=table, hierarchy=None, min_size=5).size == 5


def test_weak_hierarchy_by_level_survives_one_excluded_parent(cars):
    options = {"factors": "levels", "exclude": "origin[usa]", "include": "weight:origin[usa]"}
    fit = ps.best_subset("mpg ~ weight * origin", cars, hierarchy="weak", max_size=2, **options)
    assert fit.selected == ["weight", "weight:origin[usa]"]
    with pytest.raises(ps.InfeasibleError, match="which is excluded"):
        ps.best_subset("mpg ~ weight * origin", cars, **options)


def test_hierarchy_applies_to_the_monomials_of_a_basis():
    table, _ = generate_table()
    basis = ps.make_basis(table[["a", "b"]], degree=3, functions=["sin"])
    y = 50 * table.a**2 * table.b + table.c
    assert ps.best_subset(basis, y, "ebic").selected == ["a^2*b"]
    fit = BestSubsetRegressor("ebic", hierarchy="strong", min_size=1).fit(basis, y).fit_
    assert fit.selected == ["a", "b", "a^2", "a*b", "a^2*b"]
    assert ps.best_subset(basis, y, "ebic", hierarchy="weak").size == 3


def test_requires_adds_to_the_default_hierarchy():
    table, ranking = rank_subsets("strong", lambda s: 2 not in s or 0 in s)
    assert get_subset(ps.best_subset(FORMULA, table, "bic", requires={"c": "a"})) == ranking[0][2]
    with pytest.warns(UserWarning, match="Pass hierarchy=None"):
        assert len(load_inputs(FORMULA, table, {"requires": {}})[1].implications) == 9


def test_command_line_takes_hierarchy_and_min_size(tmp_path, capsys):
    table, ranking = rank_subsets("weak", lambda s: len(s) >= 4)
    table.to_csv(path := tmp_path / "table.csv", index=False)
    arguments = ["--criterion", "bic", "--hierarchy", "weak", "--min-size", "4", "--json"]
    assert main(["select", str(path), "--formula", FORMULA, *arguments]) == 0
    assert json.loads(capsys.readouterr().out)["value"] == pytest.approx(ranking[0][0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: ps.best_subset(t, "y", data=t), "data needs a formula"),
        (lambda t: ps.best_subset(FORMULA, t, data=t), "y must be omitted"),
        (lambda t: ps.best_subset(FORMULA, "bic", "hq", data=t), "second argument is 'bic'"),
        (lambda t: ps.sparse_lts(FORMULA, 0.8, data=t), "by name"),
        (lambda t: ps.best_subset(FORMULA), "or as data"),
        (lambda t: ps.best_subset(t), "y is missing"),
        (lambda t: ps.best_subset(FORMULA, t, hierarchy=True), "'strong', 'weak' or None"),
        (lambda t: ps.best_subset(t, "y", hierarchy="weak"), "needs a formula"),
        (lambda t: ps.best_subset(t, "y", min_size=4), "min_size=4 is too large"),
        (lambda t: ps.best_subset(t, "y", min_size=2, size=1), "min_size=2 exceeds size=1"),
        (lambda t: ps.sparse_lts(t, "y", 0.8, 1, min_size=2), "exceeds max_size=1"),
        (lambda t: ps.dc_lts(t, "y", 0.8, 2, min_size=1), "does not support min_size"),
        (lambda t: ps.dc_lts(FORMULA, t, 0.8, 2, hierarchy="weak"), "hierarchy=None"),
    ],
)
def test_invalid_option_is_refused_by_name(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(generate_table()[0])
