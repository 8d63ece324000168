"""Regressions inside larger models: the built-in search against every installed Pyomo solver."""

import time
import warnings

import harness
import numpy as np
import pandas as pd
import pyomo.environ as pyo

import pyomo_subset as ps
from pyomo_subset.solving import SolverUnavailableError, UnsupportedModelError, installed_solvers

ROW_COUNT = 500


def generate_data(rng, column_count, response_count=1):
    """Return columns correlated as 0.7^|i-j|, and responses on a sixth of them at an SNR of 2."""
    indices = np.arange(column_count)
    root = np.linalg.cholesky(0.7 ** np.abs(indices[:, None] - indices))
    X = rng.standard_normal((ROW_COUNT, column_count)) @ root.T
    support = rng.permutation(column_count)[: column_count // 6]
    signals = rng.choice([-1, 1], (response_count, len(support)), p=[0.25, 0.75]) @ X[:, support].T
    noise = rng.standard_normal(signals.shape) * signals.std(axis=1, keepdims=True) / 2**0.5
    return X, signals + noise


def create_model(rng, column_count):
    X, (y,) = generate_data(rng, column_count)
    model = pyo.ConcreteModel()
    model.reg, model.rows = ps.criterion_block(X, y), pyo.ConstraintList()
    model.objective = pyo.Objective(expr=model.reg.loss)
    return model, X, y


def sum_prices(prices, binaries):
    return sum(price * z for price, z in zip(prices, binaries.values(), strict=True))


def build_prices(rng, column_count):
    model, _, _ = create_model(rng, column_count)
    cost = sum_prices(rng.uniform(0, 6, column_count), model.reg.selected)
    model.objective.set_value(model.reg.criterion + cost)
    return model


def build_rss_limit(rng, column_count):
    model, X, y = create_model(rng, column_count)
    min_rss = np.linalg.lstsq(np.column_stack([X, np.ones(len(y))]), y, rcond=None)[1][0]
    model.rows.add(model.reg.rss <= 1.1 * min_rss / (1 - column_count / ROW_COUNT))
    model.objective.set_value(sum_prices(rng.uniform(1, 6, column_count), model.reg.selected))
    return model


def build_parent_binaries(rng, column_count):
    model, _, _ = create_model(rng, column_count)
    model.is_open = pyo.Var(range(column_count // 5), domain=pyo.Binary)
    for selected in model.reg.selected.values():
        model.rows.add(selected <= model.is_open[rng.integers(len(model.is_open))])
    cost = sum_prices(rng.uniform(2, 12, len(model.is_open)), model.is_open)
    model.objective.set_value(model.reg.criterion + cost)
    return model


def build_signs(rng, column_count):
    model, _, _ = create_model(rng, column_count)
    model.reg.coef.setlb(0)
    return model


def build_prediction_limits(rng, column_count):
    model, _, y = create_model(rng, column_count)
    lower, upper = np.quantile(y, [0.1, 0.9])
    for prediction in model.reg.predict(pd.DataFrame(generate_data(rng, column_count)[0][:30])):
        model.rows.add((lower, prediction, upper))
    return model


def build_shared_support(rng, column_count):
    X, responses = generate_data(rng, column_count, 3)
    model = pyo.ConcreteModel()
    model.reg = ps.CriterionBlock(range(3), rule=lambda _, r: ps.criterion_block(X, responses[r]))
    model.same = pyo.Constraint(
        [1, 2],
        range(column_count),
        rule=lambda m, r, j: m.reg[r].selected[j] == m.reg[0].selected[j],
    )
    model.objective = pyo.Objective(expr=sum(block.criterion for block in model.reg.values()))
    return model


def build_index_tracking(rng, column_count):
    loadings = np.vstack(
        [rng.uniform(0.5, 1.5, column_count), rng.normal(0, 0.4, (3, column_count))]
    )
    specific = rng.standard_normal((250, column_count)) * rng.uniform(0.7, 2, column_count)
    returns = 0.01 * (rng.standard_normal((250, 4)) @ loadings + specific)
    index = returns @ rng.dirichlet([0.5] * column_count) + 0.001 * rng.standard_normal(250)
    model = pyo.ConcreteModel()
    model.reg, model.rows = (
        ps.fixed_size_block(returns, index, 5, intercept=False),
        pyo.ConstraintList(),
    )
    model.rows.add(sum(model.reg.coef.values()) == 1)
    for j, share in model.reg.coef.items():
        model.rows.add(share >= 0.05 * model.reg.selected[j])
        model.rows.add(share <= 0.4 * model.reg.selected[j])
    model.objective = pyo.Objective(expr=model.reg.loss)
    return model


FAMILIES = {
    name.removeprefix("build_"): build
    for name, build in globals().copy().items()
    if name.startswith("build_")
}


def time_solve(args, family, column_count, solver):
    """Return the seconds of one solve and its result; NaN and None if `solver` refuses it."""
    model = FAMILIES[family](np.random.default_rng([args.seed, column_count]), column_count)
    start_time = time.perf_counter()
    try:
        result = ps.solve(model, solver, time_limit=args.time_limit, threads=1)
    except (SolverUnavailableError, UnsupportedModelError):
        return np.nan, None
    return time.perf_counter() - start_time, result


def benchmark_families(args):
    """Seconds to a proof on one thread; an unproved run counts at the time limit."""
    solvers, rows = (
        ["subset_bnb", *(installed_solvers() if args.solvers is None else args.solvers)],
        [],
    )
    for solver in solvers:
        time_solve(args, "index_tracking", 20 if solver == "subset_bnb" else 6, solver)
    for family in harness.filter_names(args, FAMILIES):
        for column_count in args.columns:
            row, optima = {"family": family, "columns": column_count, "unproved": ""}, []
            for solver in solvers:
                row[solver], result = time_solve(args, family, column_count, solver)
                if result and result.status == "optimal":
                    optima.append(result.objective)
                elif result:
                    row[solver], row["unproved"] = args.time_limit, f"{row['unproved']} {solver}"
            if not np.allclose(optima, optima[:1], rtol=1e-5, atol=1e-3):
                raise RuntimeError(f"The proved optima of {family} differ: {optima}.")
            rows.append(row)
    table = pd.DataFrame(rows)
    harness.print_table(table)
    fastest = table[solvers[1:]].min(axis=1)
    ratios = (fastest / table["subset_bnb"])[fastest > 1]
    harness.report_ratios("Speed-up over the fastest solver, where that needs over 1 s", ratios)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    benchmarks = {"families": benchmark_families}
    parser = harness.make_parser(__doc__, benchmarks)
    parser.add_argument("--columns", type=int, nargs="+", default=[40, 60])
    parser.add_argument("--time-limit", type=float, default=30)
    parser.add_argument("--solvers", nargs="*", help="by default, all that are installed")
    harness.main(parser, benchmarks)
