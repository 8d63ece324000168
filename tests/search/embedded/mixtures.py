"""Seeded embedded models that mix every supported feature, and their optima by enumeration.

The reference works on standardised data with one quadratic program per assignment; the model gets
the same data in other units. `python -m tests.search.embedded.mixtures 0 10000` runs many seeds.
"""

import collections
import itertools
import math
import sys
import warnings
from types import SimpleNamespace

import daqp
import numpy as np
import pandas as pd
import pyomo.environ as pyo

import pyomo_subset as ps
from tests.truth import compute_penalty

COEFFICIENT_FEATURES = ("signs", "boxes", "min_share", "equality", "predictions")
FEATURES = (*COEFFICIENT_FEATURES, "stations", "crews", "overrun", "epigraph", "budget", "scaled")
INFINITY = 1e30


def generate_case(seed):
    rng = np.random.default_rng([seed, 13])
    case = SimpleNamespace(row_count=int(rng.choice([25, 100, 600])))
    case.goal = str(rng.choice(["loss", "criterion", "rss", "price"]))
    case.criterion = str(rng.choice(["aic", "bic", "aicc", "ebic"]))
    case.second = str(rng.choice(["", "", "shared", "apart", "budget", "linked"]))
    case.features = {name for name in FEATURES if rng.random() < 0.3}
    if case.goal == "loss":
        case.second, case.features = "", case.features - {"overrun", "epigraph"}
    if case.second == "linked":
        case.goal = "rss"
    case.limit = case.goal == "price" or (case.second != "linked" and rng.random() < 0.2)
    case.limit = case.limit and str(rng.choice(["rss", "criterion"]))
    case.term_count = 4 if case.second in ("apart", "budget", "linked") else int(rng.integers(5, 8))
    _generate_data(case, rng)
    _generate_limits(case, rng)
    case.prices, case.station_prices = rng.uniform(-1, 8, case.term_count), rng.uniform(0, 9, 2)
    case.stations = rng.integers(0, 2, case.term_count)
    is_scaled = "scaled" in case.features
    case.y_unit, case.cost_unit = 10 ** (rng.uniform(-6, 6, 2) * is_scaled)
    case.cost_unit *= rng.choice([-1, 1])
    case.x_units = np.where(
        case.is_level, 1.0, 10 ** (rng.uniform(-6, 6, len(case.owners)) * is_scaled)
    )
    return case


def _generate_data(case, rng):
    n, count = case.row_count, case.term_count
    X = rng.normal(size=(n, count)) + rng.choice([0, 1, 4]) * rng.normal(size=(n, 1))
    case.kind = str(rng.choice(["plain", "plain", "duplicate", "sum", "factor", "nested"]))
    case.owners, case.levels = np.arange(count), rng.permutation(n) % 3
    if case.kind in ("duplicate", "sum"):
        X[:, 2] = X[:, 0] + (case.kind == "sum") * X[:, 1]
    if case.kind in ("factor", "nested"):
        X[:, 0] = case.levels == 1 if case.kind == "nested" else X[:, 0]
        X = np.column_stack([X[:, :-1], case.levels == 1, case.levels == 2])
        case.owners = np.append(case.owners, count - 1)
    case.is_level = (case.owners == count - 1) & (len(case.owners) > count)
    case.design = np.column_stack([X, np.ones(n)])
    case.responses = [
        X @ (rng.normal(size=X.shape[1]) * (rng.random(X.shape[1]) < 0.6))
        + rng.choice([0.05, 1, 3]) * rng.normal(size=n)
        for _ in range(1 + bool(case.second))
    ]
    case.fits = [np.linalg.lstsq(case.design, y, rcond=1e-10)[0] for y in case.responses]
    residuals = np.array(case.responses) - np.array(case.fits) @ case.design.T
    case.min_rss = (residuals**2).sum(axis=1)


def _generate_limits(case, rng):
    """Draw the first response's limits: `lower` and `upper` hold for selected columns."""
    count, features = len(case.owners), case.features
    case.lower, case.upper = np.full(count, -INFINITY), np.full(count, INFINITY)
    case.lower[(rng.random(count) < 0.6) & ("signs" in features)] = 0.0
    for column in rng.choice(count, 2 * ("boxes" in features), replace=False):
        case.lower[column], case.upper[column] = rng.uniform(0.2, 1.5, 2) * [-1, 1]
    case.shares = rng.choice(count, 2 * ("min_share" in features), replace=False)
    case.lower[case.shares], case.upper[case.shares] = 0.3, 1.2
    rows = [np.append(rng.normal(size=count), 0.0)] * ("equality" in features)
    case.rows = np.reshape(
        [*rows, *case.design[: 3 * ("predictions" in features)]], (-1, count + 1)
    )
    case.row_upper = case.rows @ case.fits[0] + rng.normal(-0.2, 0.6, len(case.rows))
    case.row_lower = np.where(np.arange(len(case.rows)) < len(rows), case.row_upper, -INFINITY)
    case.rss_limits = case.min_rss * (1 + 10 ** rng.uniform(-1, 1.5))
    case.criterion_limits = case.row_count * np.log(case.rss_limits / case.row_count) + 12


def _solve_least_squares(design, response, lower, upper, rows, row_lower, row_upper):
    """Return the coefficients that minimise the RSS within the limits, or None."""
    if not len(rows) and (upper - lower >= 2 * INFINITY).all():
        return np.linalg.lstsq(design, response, rcond=1e-10)[0]
    is_void = ~rows.any(axis=1)
    if (row_lower[is_void] > 0).any() or (row_upper[is_void] < 0).any():
        return None
    lower, upper = np.append(lower, row_lower[~is_void]), np.append(upper, row_upper[~is_void])
    scale, coef = len(design), np.zeros(design.shape[1])
    hessian = design.T @ design / scale + 1e-7 * np.eye(len(coef))
    senses = np.where(lower == upper, 5, 0).astype(np.intc)
    # Proximal iterations, since dependent columns make the Hessian singular.
    for _ in range(6):
        gradient = -design.T @ response / scale - 1e-7 * coef
        matrix = np.ascontiguousarray(rows[~is_void])
        coef, _, flag, _ = daqp.solve(
            hessian, gradient, matrix, upper, lower, senses, primal_tol=1e-10
        )
        if flag < 1:
            return None
    return coef


def _compute_rss(case, subsets, indices):
    """Return the RSS of the responses `indices` at their best joint coefficients, or None."""
    weights = np.sqrt(case.min_rss[indices[0]] / case.min_rss[indices])
    masks = [np.append(np.isin(case.owners, subsets[index]), True) for index in indices]
    width, mask = case.design.shape[1], np.concatenate(masks)
    design = np.kron(np.diag(weights), case.design)
    response = np.concatenate(
        [w * case.responses[i] for w, i in zip(weights, indices, strict=True)]
    )
    lower, upper = np.full(len(mask), -INFINITY), np.full(len(mask), INFINITY)
    rows, limits = np.zeros((0, len(mask))), np.zeros((2, 0))
    if indices[0] == 0:
        lower[: width - 1], upper[: width - 1] = case.lower, case.upper
        rows = np.pad(case.rows, ((0, 0), (0, len(mask) - width)))
        limits = np.array([case.row_lower, case.row_upper])
    if len(indices) == 2:
        link = np.eye(len(mask))[1] + np.eye(len(mask))[width + 1]
        rows, limits = np.vstack([rows, link]), np.column_stack([limits, [0, 0]])
    coef = _solve_least_squares(
        design[:, mask], response, lower[mask], upper[mask], rows[:, mask], *limits
    )
    if coef is None:
        return None
    return ((response - design[:, mask] @ coef).reshape(len(indices), -1) ** 2).sum(
        axis=1
    ) / weights**2


def _compute_parent_cost(case, subsets, sizes):
    features, subset = case.features, list(subsets[0])
    is_over_budget = "budget" in features and case.prices[subset].sum() > 9
    if is_over_budget or (case.second == "budget" and sum(sizes) > 3):
        return math.inf
    cost = case.prices[subset].sum() + ("overrun" in features) * 3 * max(sizes[0] - 2.5, 0)
    cost += ("stations" in features) * case.station_prices[np.unique(case.stations[subset])].sum()
    if "crews" in features:
        cost += 2.5 * math.ceil(len(subset) / 2) if len(subset) <= 4 else math.inf
    return cost


def evaluate_assignment(case, subsets, cache):
    """Return the best objective with the terms `subsets`, in standard units."""
    n, indices = case.row_count, list(range(len(subsets)))
    for subset in subsets:
        if subset not in cache:
            columns = np.append(np.isin(case.owners, subset), True)
            cache[subset] = np.linalg.matrix_rank(case.design[:, columns], tol=1e-8) - 1
    sizes = [cache[subset] for subset in subsets]
    if (cost := _compute_parent_cost(case, subsets, sizes)) == math.inf:
        return math.inf
    parts = []
    for group in [indices] if case.second == "linked" else [[index] for index in indices]:
        if (key := tuple((index, subsets[index]) for index in group)) not in cache:
            cache[key] = _compute_rss(case, subsets, group)
        if cache[key] is None:
            return math.inf
        parts += cache[key].tolist()
    rss = np.array(parts)
    penalties = [compute_penalty(case.criterion, size, n, len(case.owners)) for size in sizes]
    criteria = n * np.log(rss / n) + penalties
    if (
        case.limit
        and (
            rss > case.rss_limits if case.limit == "rss" else criteria > case.criterion_limits
        ).any()
    ):
        return math.inf
    fit_costs = {"criterion": criteria.sum(), "rss": n * (rss / case.min_rss).sum(), "price": 0.0}
    return criteria[0] if case.goal == "loss" else fit_costs[case.goal] + cost


def enumerate_optimum(case, cache):
    terms = range(case.term_count)
    subsets = [s for size in range(len(terms) + 1) for s in itertools.combinations(terms, size)]
    assignments = itertools.product(subsets, repeat=len(case.responses))
    if case.second == "shared":
        assignments = zip(subsets, subsets, strict=True)
    return min(evaluate_assignment(case, assignment, cache) for assignment in assignments)


def _create_block(case, index):
    table = dict(enumerate((case.design[:, :-1] * case.x_units).T[~case.is_level]))
    if case.is_level.any():
        table["level"] = np.array(["a", "b", "c"])[case.levels]
    return ps.criterion_block(
        pd.DataFrame(table), case.responses[index] * case.y_unit, case.criterion
    )


def _add_coefficient_limits(model, case):
    block, units = model.reg[0], case.y_unit / case.x_units
    coef, selected = list(block.coef.values()), list(block.selected.values())
    for column, variable in enumerate(coef):
        lower, upper = case.lower[column], case.upper[column]
        if column in case.shares:
            model.rows.add(variable >= lower * units[column] * selected[case.owners[column]])
            model.rows.add(variable <= upper * units[column] * selected[case.owners[column]])
        else:
            variable.bounds = [
                None if abs(x) == INFINITY else x * units[column] for x in (lower, upper)
            ]
    for row, lower, upper in zip(case.rows, case.row_lower, case.row_upper, strict=True):
        body = pyo.quicksum(
            float(a) * x for a, x in zip(row[:-1] * case.x_units, coef, strict=True)
        )
        body += row[-1] * block.intercept
        model.rows.add(
            body == upper * case.y_unit if lower == upper else body <= upper * case.y_unit
        )
    if case.second == "linked":
        model.rows.add(coef[1] == -list(model.reg[1].coef.values())[1])


def _add_parent(model, case):
    """Add the parent's variables and the constraints on the selection; return their cost."""
    features, selected = case.features, list(model.reg[0].selected.values())
    cost = pyo.quicksum(float(price) * z for price, z in zip(case.prices, selected, strict=True))
    if "budget" in features:
        model.rows.add(cost <= 9)
    if "stations" in features:
        model.is_open = pyo.Var(range(2), domain=pyo.Binary)
        for z, station in zip(selected, case.stations, strict=True):
            model.rows.add(z <= model.is_open[station])
        cost = cost + sum(case.station_prices[i] * model.is_open[i] for i in range(2))
    if "crews" in features:
        model.crew_count = pyo.Var(domain=pyo.Integers, bounds=(None, 2))
        model.rows.add(2 * model.crew_count >= sum(selected))
        cost = cost + 2.5 * model.crew_count
    if "overrun" in features:
        model.overrun = pyo.Var(bounds=(0, None))
        model.rows.add(model.overrun >= model.reg[0].size - 2.5)
        cost = cost + 3 * model.overrun
    if case.second == "shared":
        for first, second in zip(selected, model.reg[1].selected.values(), strict=True):
            model.rows.add(first == second)
    if case.second == "budget":
        model.rows.add(model.reg[0].size + model.reg[1].size <= 3)
    return cost


def build_model(case):
    """Return the model, whose objective is `cost_unit * (value + offset)`, and that offset."""
    model, n, indices = pyo.ConcreteModel(), case.row_count, range(len(case.responses))
    model.reg = ps.CriterionBlock(indices, rule=lambda _, index: _create_block(case, index))
    model.rows, shift = pyo.ConstraintList(), 2 * n * math.log(case.y_unit)
    _add_coefficient_limits(model, case)
    total = _add_parent(model, case)
    for index, block in model.reg.items():
        if case.limit == "rss":
            model.rows.add(block.rss <= case.rss_limits[index] * case.y_unit**2)
        if case.limit == "criterion":
            model.rows.add(block.criterion <= case.criterion_limits[index] + shift)
        scaled_rss = n * block.rss / (case.min_rss[index] * case.y_unit**2)
        total = total + {"criterion": block.criterion, "rss": scaled_rss}.get(case.goal, 0)
    if "epigraph" in case.features:
        model.total = pyo.Var()
        model.rows.add(model.total == total if case.row_count == 100 else model.total >= total)
        total = model.total
    if case.goal == "loss":
        model.objective = pyo.Objective(expr=model.reg[0].loss)
    else:
        model.objective = pyo.Objective(
            expr=case.cost_unit * total, sense=int(np.sign(case.cost_unit))
        )
    return model, shift * len(indices) * (case.goal in ("loss", "criterion"))


def classify_seed(seed, solver="subset_bnb"):
    """Return `"right"`, `"wrong"` or `"unproved"`, and the values behind it."""
    case, cache = generate_case(seed), {}
    expected, (model, offset) = enumerate_optimum(case, cache), build_model(case)
    try:
        result = ps.solve(model, solver, threads=1, time_limit=60)
    except ps.InfeasibleError:
        return "right" if expected == math.inf else "wrong", f"infeasible; expected {expected}"
    except ps.solving.SolverFailedError as error:
        return "unproved", f"{error}; expected {expected}"
    value, bound = result.objective, result.bound
    if case.goal == "loss":
        fit = ps.read_fit(model.reg[0], result)
        value, bound, case.cost_unit = fit.value, fit.bound, 1.0
    value, bound = (-math.inf if x is None else x / case.cost_unit - offset for x in (value, bound))
    subsets = [
        tuple(term for term, z in enumerate(block.selected.values()) if z.value)
        for block in model.reg.values()
    ]
    tolerance = 2e-4 + 1e-7 * abs(value)
    is_wrong = value < evaluate_assignment(case, subsets, cache) - tolerance
    is_wrong |= (value if result.status == "optimal" else bound) > expected + tolerance
    outcome = "wrong" if is_wrong else "right" if result.status == "optimal" else "unproved"
    return outcome, f"{result.status} {value} >= {bound}; expected {expected}; {result.message}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        outcome, details = classify_seed(seed)
        counts[outcome] += 1
        if outcome != "right":
            case = generate_case(seed)
            settings = case.goal, case.kind, case.second, case.limit, *sorted(case.features)
            print(seed, outcome, *settings, "|", details, flush=True)
    print(dict(counts))
