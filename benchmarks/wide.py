"""Ridge regression on thousands of columns: proofs and incumbents beside peers, and scaling."""

import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import harness
import numpy as np
import pandas as pd

import pyomo_subset as ps

# Rows, columns, correlation of neighbours, true size, signal-to-noise ratio, and options.
PROOF_CASES = {
    "strong ridge": (1000, 10_000, 0.3, 10, 5, {"ridge": 0.2, "variance": 0.012}),
    "weak ridge": (400, 5000, 0.5, 8, 5, {"ridge": 0.05, "variance": 0.015}),
    "weaker ridge": (400, 5000, 0.5, 8, 5, {"ridge": 0.035, "variance": 0.015}),
    "weakest ridge": (400, 5000, 0.5, 8, 5, {"ridge": 0.027, "variance": 0.015}),
    "weak signal": (400, 5000, 0.5, 8, 1.5, {"ridge": 0.2, "variance": 0.01}),
    "fixed size, wide": (400, 2000, 0.5, 8, 5, {"ridge": 0.05, "size": 8}),
    "fixed size, tall": (5000, 1000, 0.5, 10, 5, {"ridge": 0.001, "size": 10}),
}
INCUMBENT_CASES = {
    "easy": (500, 10_000, 0.3, 10, 5, {"ridge": 0.01, "size": 10}),
    "correlated": (300, 10_000, 0.9, 15, 2, {"ridge": 0.01, "size": 15}),
    "noisy": (200, 20_000, 0.5, 20, 1, {"ridge": 0.05, "size": 20}),
    "large size": (1000, 10_000, 0.7, 80, 3, {"ridge": 0.01, "size": 80}),
    "no ridge": (300, 10_000, 0.7, 15, 2, {"ridge": 0.0, "size": 15}),
    "no ridge, 3,000 columns": (300, 3000, 0.7, 15, 2, {"ridge": 0.0, "size": 15}),
}
WARM_UP_CASE = (400, 200, 0.3, 3, 5)
SCALING_ROWS = 250
SINGLE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OPENBLAS", "OMP", "MKL", "NUMBA")}


def generate_data(seed, row_count, column_count, correlation, true_size, snr):
    """Return centred columns of unit length, correlated as `correlation^|i-j|`, and a response."""
    rng = np.random.default_rng([seed, column_count])
    columns = rng.standard_normal((column_count, row_count))
    for j in range(1, column_count):
        columns[j] = correlation * columns[j - 1] + (1 - correlation**2) ** 0.5 * columns[j]
    y = columns[rng.choice(column_count, true_size, replace=False)].sum(axis=0)
    y += rng.standard_normal(row_count) * y.std() / snr**0.5
    X, y = columns.T - columns.mean(axis=1), y - y.mean()
    return np.ascontiguousarray(X / np.linalg.norm(X, axis=0)), y / np.linalg.norm(y)


def fit_ridge(X, y, columns, ridge, variance=0.0, size=None):
    """Return `RSS + ridge |b|^2 + 2 variance size` on `columns`, and all coefficients."""
    A, coef = X[:, columns], np.zeros(X.shape[1])
    coef[columns] = np.linalg.solve(A.T @ A + ridge * np.eye(len(columns)), A.T @ y)
    return y @ y - y @ A @ coef[columns] + 2 * variance * len(columns), coef


def run_peer(args, peer_name, cases):
    """Return the peer's result for each of `cases`, or an empty list if it is not installed."""
    probe = subprocess.run([args.peer_python, "-c", f"import {peer_name}"], capture_output=True)
    if probe.returncode:
        print(f"{peer_name} is not installed for {args.peer_python}; see --peer-python.\n")
        return []
    warm_up = (*generate_data(0, *WARM_UP_CASE), {**cases[0][2], "ridge": 0.2})
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.npz") for index in range(len(cases) + 1)]
        for path, (X, y, options) in zip(paths, [warm_up, *cases], strict=True):
            columns = ps.stepwise(X, y, **options).selected if peer_name == "l0bnb" else []
            np.savez(path, X=X, y=y, start=fit_ridge(X, y, columns, **options)[1], **options)
        script = Path(__file__).with_name("wide_peers.py")
        command = [args.peer_python, script, peer_name, str(args.time_limit), *paths]
        output = subprocess.check_output(command, text=True, env=os.environ | SINGLE_THREAD)
    return [json.loads(line[7:]) for line in output.splitlines() if line.startswith("result ")][1:]


def load_cases(args, definitions):
    for ridge in (0.0, 0.2):
        ps.best_subset(*generate_data(0, *WARM_UP_CASE), size=2, ridge=ridge)
    return {
        name: (*generate_data(args.seed, *definitions[name][:-1]), definitions[name][-1])
        for name in harness.filter_names(args, definitions)
    }


def time_search(X, y, **options):
    """Return the Fit on one thread, and its CPU seconds."""
    start_time = time.process_time()
    return ps.best_subset(X, y, threads=1, **options), time.process_time() - start_time


def benchmark_proofs(args):
    """CPU seconds to a proof on one thread; `>` marks a run that reached the time limit."""
    cases, rows, objectives = load_cases(args, PROOF_CASES), {}, {}
    for name, (X, y, options) in cases.items():
        fit, seconds = time_search(X, y, time_limit=args.time_limit, **options)
        is_proved = fit.status == "optimal"
        objectives[name] = fit_ridge(X, y, fit.selected, **options)[0] if is_proved else -np.inf
        rows[name] = {
            "case": name,
            "nodes": fit.nodes,
            "ours": f"{'>' * (not is_proved)}{seconds:.2f}",
        }
    for peer_name, option in (("l0bnb", "variance"), ("el0ps", "variance"), ("okridge", "size")):
        names = [name for name in cases if option in cases[name][2]]
        results = run_peer(args, peer_name, [cases[name] for name in names]) if names else []
        for name, result in zip(names, results, strict=False):
            (X, y, options), seconds = cases[name], result["seconds"]
            rows[name][peer_name] = result.get(
                "error", f"{'>' * result['is_stopped']}{seconds:.2f}"
            )
            peer_objective = fit_ridge(X, y, result.get("columns", []), **options)[0]
            if peer_objective < objectives[name] * (1 - 1e-6):
                raise RuntimeError(f"{peer_name} improves on the proved optimum of {name!r}.")
    harness.print_table(pd.DataFrame(rows.values()).fillna(""))


def benchmark_incumbents(args):
    """The objective of a run whose time limit is abess's time, beside abess's objective."""
    cases, rows = load_cases(args, INCUMBENT_CASES), []
    results = run_peer(args, "abess", list(cases.values()))
    if not results:
        raise harness.BenchmarkSkipped("abess is not installed")
    for (name, (X, y, options)), result in zip(cases.items(), results, strict=True):
        fit, seconds = time_search(X, y, time_limit=result["seconds"], **options)
        peer_objective = fit_ridge(X, y, result["columns"], **options)[0]
        peer_value = fit.value + fit.n * np.log(
            peer_objective / fit_ridge(X, y, fit.selected, **options)[0]
        )
        match_seconds = fit.trace.time[fit.trace.incumbent <= peer_value + 1e-6].min()
        rows.append(
            {
                "case": name,
                "abess seconds": f"{result['seconds']:.3f}",
                "our seconds": f"{seconds:.3f}",
                "seconds to match": f"{match_seconds:.3f}",
                "objective over abess's": f"{np.exp((fit.value - peer_value) / fit.n):.4f}",
            }
        )
    harness.print_table(pd.DataFrame(rows))


def benchmark_scaling(args):
    """Time and memory of a proof on float32 data, by the number of columns."""
    ps.best_subset(*generate_data(0, *WARM_UP_CASE), size=3, ridge=0.2)
    rows = []
    for column_count in args.columns:
        rng = np.random.default_rng(args.seed)
        X = rng.standard_normal((SCALING_ROWS, column_count), dtype=np.float32)
        y = X[:, :: column_count // 4].sum(axis=1) + rng.standard_normal(SCALING_ROWS) / 2
        options = {"size": 4, "ridge": 0.5, "time_limit": 4 * args.time_limit}
        fit, cpu_seconds = time_search(X, y, **options)
        parallel_seconds = ps.best_subset(X, y, **options).seconds
        tracemalloc.start()
        time_search(X, y, **options)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows.append(
            {
                "columns": f"{column_count:,}",
                "status": fit.status,
                "nodes": fit.nodes,
                "CPU seconds, one thread": f"{cpu_seconds:.2f}",
                "seconds, all cores": f"{parallel_seconds:.2f}",
                "data MB": f"{X.nbytes / 1e6:.0f}",
                "added MB": f"{peak_bytes / 1e6:.0f}",
            }
        )
    harness.print_table(pd.DataFrame(rows))


if __name__ == "__main__":
    benchmarks = {
        "proofs": benchmark_proofs,
        "incumbents": benchmark_incumbents,
        "scaling": benchmark_scaling,
    }
    parser = harness.make_parser(__doc__, benchmarks)
    parser.add_argument("--time-limit", type=float, default=15, help="seconds for each proof")
    parser.add_argument("--columns", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument(
        "--peer-python", default=sys.executable, help="has l0bnb, el0ps, okridge and abess"
    )
    harness.main(parser, benchmarks)
