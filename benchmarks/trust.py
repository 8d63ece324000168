"""Check seeded random problems against independent enumeration, on every route, loss and solver.

Each seed is one problem. It runs on each route with that route's share as the probability, and on
the default route if there is no other; or on all of `--routes`. Counts are appended to `--out`, so
a repeated command resumes; use a new file after a change of the code. The exit status is 1 if any
run is wrong or is an error: an exception, a crash or a hang. A problem is well-conditioned if its
standardised columns and response have a condition number of at most 300, apart from exact
dependencies.
"""

import argparse
import gc
import json
import math
import sys
import threading
import time
import traceback
import warnings
import zlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import highspy
import numpy as np
import pandas as pd
import pyomo.environ as pyo
from threadpoolctl import threadpool_limits
from trust_cases import FAMILIES, LOSS_SHARES, generate_case
from trust_reference import compute_condition_number, compute_kept_loss, enumerate_subsets
from trust_workers import Worker, start_task

import pyomo_subset as ps
from pyomo_subset.solving import SizeLimitError, UnsupportedModelError, installed_solvers
from pyomo_subset.study import to_markdown

BATCH_SIZE = 250
TIME_LIMIT = 10
# The seconds after which a run counts as a hang; compiling a kernel takes less.
TIMEOUT = 90
MAX_CONDITION_NUMBER = 300
# The least share of all problems that a route runs: above 1,000 of 100,000, by three deviations.
MIN_SHARE = 0.011
LIMITS = {"threads": 1, "time_limit": TIME_LIMIT}
# The 1e-4 criterion points of a proof, and as much again for rounding in the rescaled table.
ABSOLUTE_TOLERANCE = 2e-4
# That rounding also changes the estimated variance of Cp, which divides the whole RSS.
RELATIVE_TOLERANCE = 1e-7
CRASH_REASON = f"the process crashed, or hung for {TIMEOUT} seconds"
# How Xpress and Gurobi refuse a model that exceeds their free licence.
SIZE_LIMIT_MESSAGES = ("too many rows and columns", "size-limited license")
ILL_CONDITIONED = "unproved, ill-conditioned"
VERDICTS = ("right", "wrong", "unproved", ILL_CONDITIONED, "error", "refused")
SMALL_LOSSES = tuple(loss for loss in LOSS_SHARES if loss != "wide")
SUBSET_LOSSES = tuple(loss for loss in SMALL_LOSSES if loss != "trimmed")
BLOCK_KINDS = ("best", "size", "budget", "prices")
# Each plain interface, with the options for one thread, a time limit and a closed gap.
PLAIN_INTERFACES = {
    "scip": (
        "scip_direct",
        {
            "limits/time": 3,
            "limits/nodes": 2000,
            "limits/absgap": 1e-5,
            "display/verblevel": 0,
            "constraints/nonlinear/tightenlpfeastol": False,
            # On problems this small, the defaults below take most of the time.
            "separating/maxrounds": 3,
            "separating/maxroundsroot": 10,
            "separating/aggregation/freq": -1,
            "propagating/obbt/freq": -1,
            **{
                f"heuristics/{name}/freq": -1
                for name in ("alns", "mpec", "multistart", "nlpdiving", "rens", "undercover")
            },
        },
    ),
    "highs": ("highs", {"threads": 1, "time_limit": TIME_LIMIT, "mip_rel_gap": 0}),
    "gurobi": ("gurobi_direct", {"Threads": 1, "TimeLimit": TIME_LIMIT, "MIPGap": 0}),
    "cplex": ("cplex_direct", {"threads": 1, "timelimit": TIME_LIMIT, "mip_tolerances_mipgap": 0}),
    "xpress": (
        "xpress_direct",
        {
            "threads": 1,
            "timelimit": TIME_LIMIT,
            "miprelstop": 0,
            "miprelcutoff": 0,
            "mipaddcutoff": 0,
        },
    ),
}


class Query(NamedTuple):
    """What is asked of a case. `prices` are limited by `budget`, or else added to the criterion."""

    top: int = 1
    per_size: bool = False
    size: int | None = None
    prices: np.ndarray | None = None
    budget: float | None = None

    @property
    def has_priced_objective(self):
        return self.prices is not None and self.budget is None


class Route(NamedTuple):
    """`run(case, query)` returns Fits; the query is of a random one of `query_kinds`.

    A default route runs only the problems that no other route runs.
    """

    run: Callable
    query_kinds: tuple
    losses: tuple
    share: float
    is_default: bool = False


def generate_query(rng, kind, case):
    prices = rng.integers(0, 6, len(case.terms))
    size = int(rng.integers(1, min(case.options.get("max_size", 4), 4) + 1))
    if case.keep and kind in ("size", "prices"):
        kind = "best"
    return {
        "best": Query(),
        "top": Query(top=int(rng.integers(2, 7))),
        "path": Query(per_size=True),
        "size": Query(size=size),
        "budget": Query(prices=prices, budget=int(prices.sum() // 2)),
        "prices": Query(prices=prices),
    }[kind]


def run_function(case, query):
    arguments, options = (case.table, case.y, case.criterion), case.options | LIMITS
    if case.keep:
        return [ps.sparse_lts(case.table, case.y, case.keep, exact=True, **options)]
    if query.per_size:
        return list(ps.subset_path(*arguments, **options).values())
    if query.top > 1:
        return ps.best_subsets(*arguments, top=query.top, **options)
    return [ps.best_subset(*arguments, size=query.size, **options)]


def build_model(case, query):
    model = pyo.ConcreteModel()
    if case.keep:
        model.reg = ps.trimmed_block(case.table, case.y, case.keep, **case.options)
    elif query.size is None:
        model.reg = ps.criterion_block(case.table, case.y, case.criterion, **case.options)
    else:
        criterion = {"criterion": "cp"} if case.criterion == "cp" else {}
        model.reg = ps.fixed_size_block(case.table, case.y, query.size, **criterion, **case.options)
    model.objective = pyo.Objective(expr=model.reg.loss)
    if query.prices is not None:
        pairs = zip(case.terms, query.prices.tolist(), strict=True)
        model.cost = pyo.Expression(expr=sum(price * model.reg.selected[j] for j, price in pairs))
        if query.has_priced_objective:
            model.objective.set_value(model.reg.criterion + model.cost)
        else:
            model.budget = pyo.Constraint(expr=model.cost <= query.budget)
    return model


def run_solve(solver, case, query):
    model = build_model(case, query)
    return [ps.read_fit(model.reg, ps.solve(model, solver, **LIMITS))]


def run_plain_solver(solver, case, query):
    model, (interface, options) = build_model(case, query), PLAIN_INTERFACES[solver]
    if solver in ("highs", "xpress") or (solver != "scip" and query.has_priced_objective):
        pyo.TransformationFactory("subset.formulate").apply_to(model, solver=interface)
    if solver == "highs":
        # HiGHS fails if `threads` differs from that of an earlier solve on this thread.
        highspy.Highs.resetGlobalScheduler(True)
    if solver == "scip" and case.keep:
        options = options | {"nlp/disable": True}
    results = pyo.SolverFactory(interface, options=options).solve(model, load_solutions=False)
    if len(results.solution):
        results.solver.status = pyo.SolverStatus.ok  # Otherwise Pyomo logs a warning, or raises.
        model.solutions.load_from(results)
    return [ps.read_fit(model.reg, results)]


def create_solver_route(run, losses):
    return Route(run, BLOCK_KINDS, losses, MIN_SHARE / sum(map(LOSS_SHARES.get, losses)))


def create_routes(solvers):
    """Return the routes by name. A slower route has a smaller share of the problems."""
    routes = {
        "best_subset": Route(run_function, ("best",), SUBSET_LOSSES, 1, is_default=True),
        "best_subsets": Route(run_function, ("top",), SUBSET_LOSSES, 0.03),
        "subset_path": Route(run_function, ("path",), SUBSET_LOSSES, 0.03),
        "fixed_size": Route(run_function, ("size",), SUBSET_LOSSES, 0.03),
        "wide_search": Route(run_function, ("best", "top", "path", "size"), ("wide",), 1),
        "exact_trimming": Route(run_function, ("best",), ("trimmed",), 1, is_default=True),
        "solve_search": Route(partial(run_solve, "subset_bnb"), BLOCK_KINDS, SMALL_LOSSES, 0.02),
    }
    for solver in solvers:
        losses = SUBSET_LOSSES if solver == "highs" else SMALL_LOSSES
        routes[f"solve_{solver}"] = create_solver_route(partial(run_solve, solver), losses)
        if solver in PLAIN_INTERFACES:
            losses = tuple(loss for loss in losses if solver == "scip" or loss not in FAMILIES)
            run = partial(run_plain_solver, solver)
            routes[f"plain_{solver}"] = create_solver_route(run, losses)
    return routes


def compute_objectives(enumeration, query):
    """Return each subset's objective under `query`; `inf` if it is infeasible."""
    values, costs = enumeration.values, 0
    if query.size is not None:
        values = np.where(enumeration.sizes == query.size, values, math.inf)
    if query.prices is not None:
        costs = enumeration.masks @ query.prices
    if query.budget is None:
        return values + costs
    return np.where(costs <= query.budget, values, math.inf)


def find_expected_indices(enumeration, objectives, query):
    """Return the optimal subsets: the best of each size, or the best of the `top` spans."""
    order = np.argsort(objectives)[: np.count_nonzero(objectives < math.inf)]
    if query.per_size:
        return order[np.unique(enumeration.sizes[order], return_index=True)[1]]
    indices, keys = [], enumeration.span_keys
    while len(order) and len(indices) < query.top:
        indices.append(order[0])
        order = order[np.abs(keys[order] - keys[order[0]]) > 1e-9]
    return indices


def judge_fits(case, enumeration, query, fits):
    """Return a verdict and its reason. An unproved fit needs a true value and bound, too."""
    objectives = compute_objectives(enumeration, query)
    expected_indices = find_expected_indices(enumeration, objectives, query)
    if len(fits) != len(expected_indices):
        return "wrong", f"{len(fits)} fits, expected {len(expected_indices)}"
    for fit, expected_index in zip(fits, expected_indices, strict=True):
        mask = [name in fit.selected for name in case.terms]
        matches = np.flatnonzero((enumeration.masks == mask).all(axis=1) & (objectives < math.inf))
        if not len(matches) or sum(mask) != len(fit.selected):
            return "wrong", f"{fit.selected} is infeasible"
        index, optimum = matches[0], objectives[expected_index]
        size, value = enumeration.sizes[index], enumeration.values[index]
        # A trimmed fit and a fixed-size Block report AIC, whatever the case's criterion is.
        shift = 0
        if fit.criterion != (case.criterion if isinstance(case.criterion, str) else "custom"):
            shift = enumeration.penalties[index] - 2 * size
        if case.keep:
            shift = case.keep * math.log(fit.rss / case.keep) - fit.value
            # An unproved fit may keep other rows than the best ones for its subset.
            if fit.status != "optimal":
                value = compute_kept_loss(case, mask, fit.outliers)
        tolerance = ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * abs(value)
        if fit.size != size or not abs(fit.value + shift - value) <= tolerance:
            claim = f"size {fit.size} and value {fit.value + shift}"
            return "wrong", f"{fit.selected} has {claim}, expected {size} and {value}"
        if fit.bound is not None and not fit.bound + shift <= optimum + tolerance:
            return "wrong", f"bound {fit.bound + shift} exceeds the optimum {optimum}"
        tolerance += 1e-6 * abs(optimum) * query.has_priced_objective
        if fit.status == "optimal" and objectives[index] > optimum + tolerance:
            return "wrong", f"{fit.selected} has objective {objectives[index]}, expected {optimum}"
    for fit in fits:
        if fit.status != "optimal":
            return "unproved", f"{fit.status} with gap {fit.gap}: {fit.message}"
    return "right", ""


def check_route(route, case, enumeration, query, is_verbose):
    """Run `route` once, and return a verdict and its reason."""
    try:
        with warnings.catch_warnings(record=not is_verbose):
            try:
                fits = route.run(case, query)
            except ps.InfeasibleError:
                fits = []
        if is_verbose:
            print(query, *(fit.summary() for fit in fits), sep="\n")
        return judge_fits(case, enumeration, query, fits)
    except Exception as error:
        if is_verbose:
            traceback.print_exc()
        is_refusal = isinstance(error, UnsupportedModelError | SizeLimitError)
        is_refusal |= any(message in str(error) for message in SIZE_LIMIT_MESSAGES)
        return "refused" if is_refusal else "error", repr(error)


def select_runs(seed, case, routes):
    """Yield the name and query of each route that runs `case`."""
    draws = np.random.default_rng([seed, 0]).random(len(routes))
    names = [
        name
        for (name, route), draw in zip(routes.items(), draws, strict=True)
        if case.loss in route.losses and draw < route.share
    ]
    for name in [name for name in names if not routes[name].is_default] or names:
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        rng.random()
        yield name, generate_query(rng, rng.choice(routes[name].query_kinds), case)


def compute_reference(seed, case, failed_tasks):
    """Return the Enumeration of `case`, or a message that says why there is none."""
    if (task := f"{seed} reference") in failed_tasks:
        return f"in the reference: {CRASH_REASON}"
    start_task(task)
    try:
        return enumerate_subsets(case)
    except Exception as error:
        return f"in the reference: {error!r}"


def check_seeds(seeds, routes, failed_tasks=(), is_verbose=False):
    """Yield the seed, route, loss, verdict, reason and CPU seconds of each run.

    Runs of one route and loss are consecutive, so that their code stays in the CPU's caches.
    """
    cases = {seed: generate_case(seed) for seed in seeds}
    runs = [(*run, seed) for seed in seeds for run in select_runs(seed, cases[seed], routes)]
    runs.sort(key=lambda run: (list(routes).index(run[0]), cases[run[2]].loss))
    references = {
        seed: compute_reference(seed, cases[seed], failed_tasks)
        for seed in dict.fromkeys(run[2] for run in runs)
    }
    for name, query, seed in runs:
        case, reference, start_time = cases[seed], references[seed], time.process_time()
        if isinstance(reference, str):
            verdict, reason = "error", reference
        elif (task := f"{seed} {name}") in failed_tasks:
            verdict, reason = "error", CRASH_REASON
        else:
            start_task(task)
            verdict, reason = check_route(routes[name], case, reference, query, is_verbose)
        if verdict == "unproved" and compute_condition_number(case) > MAX_CONDITION_NUMBER:
            verdict = ILL_CONDITIONED
        yield seed, name, case.loss, verdict, reason, time.process_time() - start_time


@cache
def prepare_process():
    """Limit BLAS to one thread, and make garbage collection rare and skip the imported modules."""
    threadpool_limits(1)
    gc.freeze()
    gc.set_threshold(20_000)


def check_batch(routes, seeds, failed_tasks=()):
    """Return the record of `seeds`: the counts, and each run that was not right."""
    start_time, counts, seconds, failures = time.process_time(), Counter(), Counter(), []
    for seed, name, loss, verdict, reason, run_seconds in check_seeds(seeds, routes, failed_tasks):
        counts[name, loss, verdict] += 1
        seconds[name] += run_seconds
        if verdict != "right":
            failures.append(f"{verdict}: --replay {seed} --routes {name}: {loss}: {reason}")
    return {
        "key": make_batch_key(routes, seeds),
        "problem_count": len(seeds),
        "counts": [[*key, count] for key, count in counts.items()],
        "route_seconds": seconds,
        "seconds": time.process_time() - start_time,
        "failures": failures,
    }


def check_batch_in_worker(routes, seeds, failed_tasks):
    record = check_batch(routes, seeds, failed_tasks)
    prepare_process()  # After the first batch, which imports Numba, SciPy and the solvers.
    return record


def make_batch_key(routes, seeds):
    return " ".join([str(seeds), *(f"{name}={route.share}" for name, route in routes.items())])


def run_batches(routes, seeds, path, job_count, max_seconds=math.inf):
    """Return the records of the batches of `seeds`; compute and append those that `path` lacks.

    No batch starts after `max_seconds`. If `job_count` is 0, they run in this process.
    """
    end_time, lock = time.monotonic() + max_seconds, threading.Lock()
    batches = [seeds[start : start + BATCH_SIZE] for start in range(0, len(seeds), BATCH_SIZE)]
    batches = {make_batch_key(routes, batch): batch for batch in batches}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(0)
        # An interrupted write leaves a last line without its newline.
        *lines, incomplete_line = file.read().split(b"\n")
        file.truncate(file.tell() - len(incomplete_line))
        records = {record["key"]: record for record in map(json.loads, lines)}
        pending = iter([batch for key, batch in batches.items() if key not in records])

        def run_job(_):
            with closing(Worker(TIMEOUT)) as worker:
                while time.monotonic() < end_time and (batch := next(pending, None)):
                    if job_count:
                        record = worker.run_function(partial(check_batch_in_worker, routes, batch))
                    else:
                        record = check_batch(routes, batch)
                    with lock:
                        records[record["key"]] = record
                        file.write(json.dumps(record).encode() + b"\n")
                        file.flush()

        with ThreadPoolExecutor(job_count or 1) as executor:
            try:
                list(executor.map(run_job, range(job_count or 1)))
            finally:
                end_time = -math.inf  # After Ctrl-C, the jobs start no further batch.
    return [records[key] for key in batches if key in records]


def report_records(records):
    """Print the failures, and the counts by route and by loss. Return whether the run passed."""
    print(*sorted(failure for record in records for failure in record["failures"]), sep="\n")
    rows = [row for record in records for row in record["counts"]]
    counts = pd.DataFrame(rows, columns=["route", "loss", "verdict", "count"])
    route_seconds = sum((Counter(record["route_seconds"]) for record in records), Counter())
    for index in ("route", "loss"):
        table = counts.pivot_table("count", index, "verdict", "sum", fill_value=0)
        table = table.reindex(columns=VERDICTS, fill_value=0)
        if index == "route":
            table["CPU ms per run"] = (1000 * pd.Series(route_seconds) / table.sum(axis=1)).round()
        table = table.rename(columns={"unproved": "unproved, well-conditioned"})
        print(f"\n{to_markdown(table.astype(int))}")
    problem_count = sum(record["problem_count"] for record in records)
    seconds = sum(record["seconds"] for record in records)
    print(
        f"\n{problem_count:,} problems, {counts['count'].sum():,} runs, {seconds:.0f} CPU seconds"
    )
    return not counts.verdict.isin(["wrong", "error"]).any()


if __name__ == "__main__":
    routes = create_routes(installed_solvers())
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_argument = parser.add_argument
    add_argument("--seed", type=int, default=0, help="the first seed")
    add_argument("--count", type=int, default=100_000, help="the number of problems")
    add_argument("--routes", nargs="+", choices=list(routes), help="run these on every problem")
    add_argument("--jobs", type=int, default=1, help="the number of processes")
    add_argument("--minutes", type=float, default=math.inf, help="start no batch after this")
    add_argument("--replay", type=int, metavar="SEED", help="print one problem and its fits")
    default_path = Path(__file__).with_name("results") / "trust.jsonl"
    add_argument("--out", type=Path, default=default_path, help="where the counts are appended")
    args = parser.parse_args()
    for name in ("count", "jobs", "minutes"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name} must be positive; got {getattr(args, name)}.")
    if args.routes:
        routes = {name: routes[name]._replace(share=1, is_default=False) for name in args.routes}
    if args.replay is None:
        seeds = range(args.seed, args.seed + args.count)
        records = run_batches(routes, seeds, args.out, args.jobs, 60 * args.minutes)
        sys.exit(not report_records(records))
    case = generate_case(args.replay)
    print(f"{case.loss}, criterion {case.criterion}, {case.options}\n{pd.DataFrame(case.table)}")
    runs = list(check_seeds([args.replay], routes, is_verbose=True))
    for _, name, _, verdict, reason, _ in runs:
        print(f"{name}: {verdict} {reason}")
    sys.exit(any(run[3] in ("wrong", "error") for run in runs))
