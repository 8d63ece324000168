"""Pyomo solvers on the reference data, against the published formulation; and Block building."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import harness
import numpy as np
import pandas as pd
import pyomo.environ as pyo
from harness import (
    format_values,
    get_elapsed_times,
    print_table,
    report_ratios,
    report_versions,
    run_study,
)

import pyomo_subset as ps
from pyomo_subset.solving.adapters import ADAPTERS, installed_solvers
from pyomo_subset.solving.reformulation.subset import SubsetWriter
from pyomo_subset.study import Method, make_instance, summarize

MAX_SMALL_COLUMN_COUNT = 26
PAPER_FORMULATION = {"formulation": "paper", "big_m": 10, "strengthen": False}


def run_solvers(args, instances, time_limit, **options):
    with ThreadPoolExecutor(args.workers) as pool:
        executor = pool if args.workers > 1 else None
        return run_study(args, instances, time_limit=time_limit, executor=executor, **options)


def read_small_instances(args):
    return harness.filter_instances(args, harness.read_uci_instances(args, MAX_SMALL_COLUMN_COUNT))


def is_proved_optimum(args, runs):
    known_optima = (
        harness.read_uci_optima(args).query("criterion == 'aic'").set_index("instance")["value"]
    )
    is_at_optimum = (runs["value"] - runs["instance"].map(known_optima)).abs() < 1e-4
    return is_at_optimum & (runs["status"] == "optimal")


def benchmark_paper_formulation(args):
    """SCIP: `solve` against the published formulation with M = 10, no cuts and no warm start."""
    default_runs, paper_runs = (
        run_solvers(
            args, read_small_instances(args), args.time_limit, solvers="scip", formulations=model
        )
        for model in (None, PAPER_FORMULATION)
    )
    table = pd.DataFrame(
        {
            "instance": default_runs["instance"],
            "solve, s": get_elapsed_times(default_runs),
            "proved": is_proved_optimum(args, default_runs),
            "paper, s": get_elapsed_times(paper_runs),
            "paper's status": paper_runs["status"],
            "paper's gap": paper_runs["gap"],
            "ratio": get_elapsed_times(paper_runs) / get_elapsed_times(default_runs),
        }
    )
    print_table(table)
    report_ratios("Speed-up, an unfinished run counting at its limit", table["ratio"])
    report_versions(default_runs)


def benchmark_installed_solvers(args):
    """Every installed solver on the six small instances, in seconds."""
    runs = run_solvers(args, read_small_instances(args), args.time_limit)
    cells = format_values(runs["time"], 3).where(
        is_proved_optimum(args, runs), "not proved: " + runs["status"]
    )
    table = runs.assign(cell=cells).pivot(index="instance", columns="method", values="cell")
    print_table(table.loc[runs["instance"].unique(), runs["method"].unique()])
    print_table(summarize(runs))
    report_versions(runs)


def benchmark_breastcancer(args):
    """SCIP on breastcancer."""
    instances = {"breastcancer": harness.read_uci_instances(args)["breastcancer"]}
    runs = run_solvers(
        args, harness.filter_instances(args, instances), args.long_limit, solvers="scip"
    )
    table = runs[["instance", "status", "gap", "nodes", "time"]]
    print_table(
        table.assign(value=format_values(runs["value"]), proved=is_proved_optimum(args, runs))
    )


def time_solve(data, solver, node_limit):
    """Return the CPU seconds and the Fit of an unstrengthened solve, which has many incumbents."""
    start_time = time.process_time()
    fit = ps.best_subset(*data, solver=solver, strengthen=False, node_limit=node_limit, threads=1)
    return time.process_time() - start_time, fit


def benchmark_trace_overhead(args):
    """The trace's share of a solve: the least CPU time with the solver's callbacks and without."""
    rng = np.random.default_rng(args.seed)
    X = rng.normal(size=(60, 30)) + rng.normal(size=(60, 1))
    data, rows = (X, 0.2 * X @ rng.normal(size=30) + rng.normal(size=60)), []
    for solver in harness.filter_names(args, installed_solvers()):
        time_solve(data, solver, 1)
        traced_times, untraced_times = [], []
        for _ in range(args.repeats):
            seconds, fit = time_solve(data, solver, args.node_limit)
            traced_times.append(seconds)
            with mock.patch.object(ADAPTERS[solver], "attach_monitor"):
                seconds, untraced_fit = time_solve(data, solver, args.node_limit)
            untraced_times.append(seconds)
        traced, untraced = min(traced_times), min(untraced_times)
        times = {"traced, s": traced, "untraced, s": untraced}
        counts = {
            "nodes": fit.nodes,
            "untraced nodes": untraced_fit.nodes,
            "points": len(fit.trace),
        }
        # Consecutive solves share the machine's slow phases, which their ratio cancels.
        excesses = 100 * (np.divide(traced_times, untraced_times) - 1)
        overheads = {
            "overhead, %": 100 * (traced / untraced - 1),
            "median of pairs, %": np.median(excesses),
            "its standard error": 1.25 * np.std(excesses) / np.sqrt(len(excesses)),
        }
        rows.append({"solver": solver, **counts, **times, **overheads})
    print_table(pd.DataFrame(rows))


def time_ridge_solve(data, options, solver, is_perspective, time_limit):
    """Return the CPU seconds and the Fit of a solve, with the ridge term's perspective or not."""

    def prefers_perspective(writer):
        return is_perspective and not writer.is_fixed

    with mock.patch.object(SubsetWriter, "_prefers_perspective", prefers_perspective):
        start_time = time.process_time()
        fit = ps.best_subset(*data, solver=solver, time_limit=time_limit, threads=1, **options)
        return time.process_time() - start_time, fit


def benchmark_perspective(args):
    """The ridge term's perspective against its plain square, in CPU seconds and nodes."""
    tall = make_instance(100, 36, nonzero=18, correlation=0.5, snr=1, seed=args.seed)
    wide = make_instance(20, 40, nonzero=10, correlation=0.3, snr=1, seed=args.seed)
    cases = {
        "100x36 size=10 ridge=0.03": (tall, {"size": 10, "ridge": 0.03}),
        "100x36 size=10 ridge=0.5": (tall, {"size": 10, "ridge": 0.5}),
        "20x40 size=6 ridge=0.3": (wide, {"size": 6, "ridge": 0.3}),
    }
    rows, solvers = [], harness.filter_names(args, installed_solvers())
    for solver, (name, (data, options)) in itertools.product(solvers, cases.items()):
        # This loads the solver, untimed.
        ps.best_subset(*make_instance(12, 2), solver=solver, threads=1)
        optimum, row = ps.best_subset(*data, **options).value, {"solver": solver, "case": name}
        for label in ("plain", "perspective"):
            seconds, fit = time_ridge_solve(
                data, options, solver, label == "perspective", args.perspective_limit
            )
            is_proved = fit.status == "optimal"
            if is_proved and abs(fit.value - optimum) > 1e-4:
                raise AssertionError(f"{solver} proved {fit.value} on {name}, not {optimum}.")
            row |= {f"{label}, s": seconds, f"{label} nodes": fit.nodes}
            row[f"{label} gap"] = 0.0 if is_proved else fit.gap
        rows.append(row | {"formulation": fit.formulation})
    print_table(pd.DataFrame(rows))


def build_block(X, y, **_):
    model = pyo.ConcreteModel()
    model.regression = ps.criterion_block(X, y, "aic")
    return {"details": {"variables": model.nvariables(), "constraints": model.nconstraints()}}


def compute_qr(X, y, **_):
    np.linalg.qr(X, mode="r")
    return {}


def run_baseline(X, y, **_):
    return {}


def run_warmup(function, X, y):
    function(X[:200], y[:200])


def benchmark_block_construction(args):
    """Building a Block, against one QR factorisation of the data."""
    methods = [
        Method(function.__name__, function, prepare=partial(run_warmup, function))
        for function in (build_block, compute_qr, run_baseline)
    ]
    rows = []
    for n in (1000, args.rows):
        data = make_instance(n, 100, seed=args.seed)
        runs = run_study(args, {f"{n}x100": data}, methods=methods, time_limit=args.time_limit)
        block, qr, baseline = runs.itertuples()
        extra_memory = block.peak_memory - baseline.peak_memory
        times = {"Block, s": block.time, "QR, s": qr.time, "ratio": block.time / qr.time}
        memory = {"data, MiB": data.X.nbytes / 2**20, "extra memory, MiB": extra_memory}
        rows.append({"n": n, **times, **memory, **(block.details or {})})
    print_table(pd.DataFrame(rows))


BENCHMARKS = {
    "block": benchmark_block_construction,
    "solvers": benchmark_installed_solvers,
    "paper": benchmark_paper_formulation,
    "breastcancer": benchmark_breastcancer,
    "overhead": benchmark_trace_overhead,
    "perspective": benchmark_perspective,
}

if __name__ == "__main__":
    parser = harness.make_parser(__doc__, BENCHMARKS)
    add_argument = parser.add_argument
    add_argument("--time-limit", type=float, default=300, help="seconds for each small instance")
    add_argument("--long-limit", type=float, default=900, help="seconds for breastcancer")
    add_argument("--rows", type=int, default=1_000_000, help="rows of the large Block")
    add_argument("--node-limit", type=int, default=5000, help="nodes of each overhead run")
    add_argument("--perspective-limit", type=float, default=3, help="seconds for each ridge run")
    add_argument("--repeats", type=int, default=5, help="overhead runs of each kind")
    add_argument("--workers", type=int, default=1, help="solver runs at a time, each on one thread")
    harness.main(parser, BENCHMARKS)
