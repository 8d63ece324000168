"""Every pair of a formulation, a solver and a kind of constraint, against enumeration."""

import functools
import math

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from pyomo_subset.solving import UnsupportedModelError
from tests.sampling import select_share
from tests.solving.support import (
    SOLVER_NAMES,
    SOLVERS,
    build_loss_model,
    compute_aic,
    compute_constrained_rss,
    list_subsets,
    select_solver_share,
    solve_and_read_fit,
)
from tests.truth import CRITERIA, KINDS, enumerate_ranked_subsets, generate_problem

pytestmark = pytest.mark.filterwarnings("error")

N, P = 30, 6
TERM_COSTS = [3, 1, 4, 1, 5, 2]
FORMULATIONS = ["conic", "log", "quadratic", "linear", "outer"]
DEFAULT_FORMULATIONS = dict.fromkeys(SOLVER_NAMES, "quadratic") | {"scip": "log", "highs": "linear"}
SUPPORTED_FORMULATIONS = {
    "scip": {"conic", "log", "quadratic", "linear", "outer"},
    "highs": {"linear", "outer"},
    **dict.fromkeys(
        ["gurobi", "cplex", "xpress"], frozenset({"conic", "quadratic", "linear", "outer"})
    ),
}


@functools.cache
def generate_data():
    rng = np.random.default_rng(4)
    X = rng.standard_normal((N, P)) + rng.standard_normal((N, 1))
    return X, 2 + X @ [1.0, -0.8, 0.6, 0.0, -0.35, 0.1] + 0.7 * rng.standard_normal(N)


def create_unit_vector(index, sign=1.0):
    return sign * np.eye(P + 1)[index]


def build_cost_expression(model):
    return sum(TERM_COSTS[j] * model.reg.selected[j] for j in model.reg.features)


def compute_cost(subset):
    return sum(TERM_COSTS[j] for j in subset)


def set_objective(model, expression, sense=pyo.minimize):
    model.objective.set_value(expression)
    model.objective.sense = sense


class Unconstrained:
    """A scenario: its constraints on the Pyomo model, and its equivalent for enumeration."""

    inequalities = ()

    def add_constraints(self, model):
        pass

    def compute_objective(self, subset, rss):
        return compute_aic(rss, len(subset), N)

    def read_objective(self, fit, result):
        return fit.value


class BudgetConstraint(Unconstrained):
    def add_constraints(self, model):
        model.budget = pyo.Constraint(expr=build_cost_expression(model) <= 6)

    def compute_objective(self, subset, rss):
        return super().compute_objective(subset, rss) if compute_cost(subset) <= 6 else math.inf


class LogicalConstraints(Unconstrained):
    def add_constraints(self, model):
        model.reg.selected[3].fix(1)
        model.equal_selection = pyo.Constraint(expr=model.reg.selected[0] == model.reg.selected[5])
        model.reg.size.setub(4)

    def compute_objective(self, subset, rss):
        is_feasible = 3 in subset and (0 in subset) == (5 in subset) and len(subset) <= 4
        return super().compute_objective(subset, rss) if is_feasible else math.inf


class SignConstraints(Unconstrained):
    inequalities = tuple((create_unit_vector(j, -1), 0.0) for j in (1, 2, 4))

    def add_constraints(self, model):
        model.reg.coef[1].setlb(0)
        model.reg.coef[2].domain = pyo.NonNegativeReals
        model.sign = pyo.Constraint(expr=-3 * model.reg.coef[4] <= 0)


class BoxConstraints(Unconstrained):
    inequalities = (
        (create_unit_vector(0), 0.5),
        (create_unit_vector(3, -1), -0.2),
        (create_unit_vector(1), -0.4),
        (create_unit_vector(1, -1), 0.4),
    )

    def add_constraints(self, model):
        model.reg.coef[0].setub(0.5)
        model.reg.coef[3].setlb(0.2)
        model.reg.coef[1].fix(-0.4)


class SumAndIntercept(Unconstrained):
    inequalities = ((np.append(-np.ones(P), 0), -1.5), (create_unit_vector(P), 1.5))

    def add_constraints(self, model):
        model.total = pyo.Constraint(expr=sum(model.reg.coef.values()) >= 1.5)
        model.reg.intercept.setub(1.5)


class FixedIntercept(Unconstrained):
    inequalities = ((create_unit_vector(P), 1.0), (create_unit_vector(P, -1), -1.0))

    def add_constraints(self, model):
        model.reg.intercept.fix(1)


class PredictionConstraint(Unconstrained):
    inequalities = ((np.append(np.arange(P) - 2.0, 1), -3.0),)

    def add_constraints(self, model):
        model.prediction = pyo.Var(bounds=(None, -3))
        model.prediction_link = pyo.Constraint(
            expr=model.reg.predict(np.arange(P) - 2.0) == model.prediction
        )


class CustomObjective(Unconstrained):
    def read_objective(self, fit, result):
        return result.objective


class TradeOff(CustomObjective):
    def add_constraints(self, model):
        set_objective(model, model.reg.criterion + 2 * build_cost_expression(model))

    def compute_objective(self, subset, rss):
        return compute_aic(rss, len(subset), N) + 2 * compute_cost(subset)


class SignedTradeOff(SignConstraints):
    def add_constraints(self, model):
        super().add_constraints(model)
        set_objective(model, -model.reg.rss - 0.5 * build_cost_expression(model), pyo.maximize)

    def compute_objective(self, subset, rss):
        return rss + 0.5 * compute_cost(subset)

    def read_objective(self, fit, result):
        return -result.objective


class MinimumCost(CustomObjective):
    def add_constraints(self, model):
        set_objective(model, build_cost_expression(model))
        model.rss_limit = pyo.Constraint(expr=model.reg.rss <= np.float64(30))

    def compute_objective(self, subset, rss):
        return compute_cost(subset) if rss <= 30 else math.inf


class ParentVariables(CustomObjective):
    def add_constraints(self, model):
        model.error, model.setup = pyo.Var(), pyo.Var(domain=pyo.Binary)
        model.epigraph = pyo.Constraint(expr=model.error >= model.reg.rss)
        model.setup_link = pyo.Constraint(
            expr=model.reg.selected[2] + model.reg.selected[4] <= 2 * model.setup
        )
        set_objective(model, model.error + 4 * model.setup + model.reg.size)

    def compute_objective(self, subset, rss):
        return rss + 4 * (2 in subset or 4 in subset) + len(subset)


SCENARIOS = [
    *(
        Unconstrained,
        BudgetConstraint,
        LogicalConstraints,
        SignConstraints,
        BoxConstraints,
        SumAndIntercept,
        FixedIntercept,
        PredictionConstraint,
    ),
    *(TradeOff, SignedTradeOff, MinimumCost, ParentVariables),
]


@functools.cache
def enumerate_optimum(scenario, size=None):
    X, y = generate_data()
    fits = [
        (s, compute_constrained_rss(X, y, s, scenario.inequalities))
        for s in list_subsets(P)
        if size in (None, len(s))
    ]
    return min(scenario().compute_objective(s, rss) for s, rss in fits if rss < math.inf)


def assert_matches_enumeration(scenario, block, solver, size=None, **options):
    model = build_loss_model(block)
    scenario().add_constraints(model)
    result = ps.solve(model, solver, threads=1, **options)
    fit = ps.read_fit(model.reg, result)
    assert result.status == fit.status == "optimal"
    assert scenario().read_objective(fit, result) == pytest.approx(
        enumerate_optimum(scenario, size), abs=5e-5
    )
    assert pyo.value(model.objective) == pytest.approx(result.objective, abs=1e-7)
    X, y = generate_data()
    assert np.sum((y - fit.predict(X)) ** 2) == pytest.approx(fit.rss)
    for a, b in scenario.inequalities:
        assert a @ [*fit.coef, fit.intercept] <= b + 1e-7
    return result


def test_scenarios_have_distinct_optima():
    assert len({round(enumerate_optimum(scenario), 3) for scenario in SCENARIOS}) == len(SCENARIOS)


def generate_matrix_cases():
    """Yield every scenario for a solver's default formulation; divide them for the others."""
    for offset, formulation in enumerate(FORMULATIONS):
        others = [name for name in SOLVER_NAMES if DEFAULT_FORMULATIONS[name] != formulation]
        supported = [name for name in others if formulation in SUPPORTED_FORMULATIONS[name]]
        for solver, name in zip(SOLVERS, SOLVER_NAMES, strict=True):
            scenarios = SCENARIOS
            if name in others:
                group = supported if name in supported else others
                share_count = max(len(group), 4)
                scenarios = select_share(SCENARIOS, group.index(name) + offset, share_count)
            for scenario in scenarios:
                yield pytest.param(name, formulation, scenario, marks=getattr(solver, "marks", ()))


@pytest.mark.parametrize(("solver", "formulation", "scenario"), list(generate_matrix_cases()))
def test_formulation_solver_constraint(solver, formulation, scenario):
    block = ps.criterion_block(*generate_data())
    if formulation in SUPPORTED_FORMULATIONS[solver]:
        assert_matches_enumeration(scenario, block, solver, formulation=formulation)
    else:
        with pytest.raises(UnsupportedModelError, match="solver='scip'"):
            assert_matches_enumeration(scenario, block, solver, formulation=formulation)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("solver", [*SOLVERS, "subset_bnb"])
def test_without_cuts_or_warm_start(solver, scenario):
    result = assert_matches_enumeration(
        scenario, ps.criterion_block(*generate_data()), solver, strengthen=False
    )
    assert set(result.cuts) <= {"incumbent", "no_good"}
    assert "incumbent" not in result.cuts or (scenario.inequalities and result.link == "big_m")


@pytest.mark.parametrize(
    "scenario",
    [
        Unconstrained,
        BudgetConstraint,
        LogicalConstraints,
        SignConstraints,
        SumAndIntercept,
        TradeOff,
    ],
)
@pytest.mark.parametrize("solver", [*SOLVERS, "subset_bnb"])
def test_fixed_size(solver, scenario):
    assert_matches_enumeration(scenario, ps.fixed_size_block(*generate_data(), 3), solver, size=3)


@pytest.mark.parametrize("scenario", [Unconstrained, BudgetConstraint, SignConstraints])
@pytest.mark.parametrize("link", ["sos1", "big_m"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_explicit_link(solver, link, scenario):
    block = ps.criterion_block(*generate_data(), link=link, sos1_size=solver != "highs")
    if link == "sos1" and solver in ("highs", "xpress"):
        with pytest.raises(UnsupportedModelError, match="link='sos1'"):
            assert_matches_enumeration(scenario, block, solver)
    else:
        assert assert_matches_enumeration(scenario, block, solver).link == link


@pytest.mark.parametrize("data_kind", KINDS)
@pytest.mark.parametrize("solver", SOLVERS)
def test_every_criterion_and_size_on_random_data(solver, data_kind):
    # Each pair of a solver, a kind of data and a criterion or size occurs at least once.
    select_cases = functools.partial(
        select_solver_share, solver=solver, share_count=3, offset=KINDS.index(data_kind)
    )
    criteria = [*CRITERIA, lambda k: 3.0 * abs(k - 3)]
    for seed, criterion in select_cases(enumerate(criteria)):
        X, y = generate_problem(seed, data_kind)
        fit = solve_and_read_fit(build_loss_model(ps.criterion_block(X, y, criterion)), solver)
        assert fit.status == "optimal"
        assert fit.value == pytest.approx(enumerate_ranked_subsets(X, y, criterion)[0][0], abs=1e-4)
        assert fit.value - 1e-4 <= fit.bound <= fit.value
    X, y = generate_problem(len(CRITERIA), data_kind)
    ranking = enumerate_ranked_subsets(X, y)
    full_rank = max(size for _, size, _ in ranking)
    for size in select_cases([0, 1, 4, full_rank - 1, full_rank]):
        fit = solve_and_read_fit(build_loss_model(ps.fixed_size_block(X, y, size)), solver)
        assert (fit.status, fit.size) == ("optimal", size)
        assert fit.value == pytest.approx(min(v for v, k, _ in ranking if k == size), abs=1e-4)
