"""Sparse LTS against robustbase and robustHD on one thread, its growth, and its proofs."""

import os

import harness
import numpy as np
import pandas as pd
from harness import (
    format_values,
    get_elapsed_times,
    print_table,
    report_ratios,
    report_versions,
    run_study,
)
from peers import create_peer_method

from pyomo_subset import sparse_lts
from pyomo_subset.lts.instances import bad_leverage, shifted_responses


def generate_shifted_responses(n, p, *, distance=0.9, **options):
    """Return Kato's data as the paper prints them: columns and shifts in units of 10."""
    data = shifted_responses(n, p, distance=0.0, **options)
    X = 10**0.5 * data.X
    shifts = ~data.clean * distance * 10 * (data.slopes @ data.slopes + 1) ** 0.5
    return data._replace(X=X, y=data.y + (X - data.X) @ data.slopes + shifts)


# Generator, row count, options, true size, and a lambda at which sparseLTS reaches that size.
CASES = {
    "A": (generate_shifted_responses, 5000, {}, 5, 0.001),
    "B": (generate_shifted_responses, 5000, {"relevant": 50, "distance": 0.1}, 50, 0.0001),
    "C": (generate_shifted_responses, 50_000, {}, 5, 0.0003),
    "D": (bad_leverage, 5000, {}, 10, 0.05),
}


def generate_case(args, name, *, sparse, n=None):
    generator, row_count, options, size, _ = CASES[name]
    n = n or round(row_count * args.scale)
    data = generator(n, args.columns, seed=args.seed, **options)
    keep = (3 * n + args.columns) // 4
    return data.X, data.y, {"keep": keep, "max_size": size if sparse else args.columns}


def compare_with_peer(args, instances, peer_method):
    limit_options = {"time_limit": args.time_limit}
    own_runs = run_study(args, instances, methods="sparse_lts", seeds=args.seed, **limit_options)
    peer_runs = run_study(args, instances, methods=peer_method, is_peer=True, **limit_options)
    columns = {
        "instance": own_runs["instance"],
        "keep": own_runs["keep"],
        "ours, s": get_elapsed_times(own_runs),
        f"{peer_method.name}, s": get_elapsed_times(peer_runs),
        "ratio": get_elapsed_times(peer_runs) / get_elapsed_times(own_runs),
        "our RSS": format_values(own_runs["rss"]),
        "its RSS": format_values(peer_runs["rss"]),
        "our size": own_runs["size"],
        "its size": peer_runs["size"],
        "no worse": (own_runs["rss"] <= peer_runs["rss"] * (1 + 1e-9)).where(
            peer_runs["rss"].notna()
        ),
    }
    return pd.DataFrame(columns), pd.concat([own_runs, peer_runs])


def benchmark_dense(args):
    """Against ltsReg, with every column allowed."""
    instances = {
        name: generate_case(args, name, sparse=False) for name in harness.filter_names(args, CASES)
    }
    table, runs = compare_with_peer(args, instances, create_peer_method("ltsReg", args.rscript))
    table.insert(1, "n", [len(y) for _, y, _ in instances.values()])
    print_table(table)
    for n, group in table.groupby("n"):
        report_ratios(f"Speed-up at n = {n}", group["ratio"])
    report_versions(runs)


def benchmark_classic(args):
    """Against ltsReg on the classic data sets."""
    data_directory = harness.get_data_directory(args, "lts")
    optima = pd.read_csv(data_directory / "optima.csv").query("max_size == p")
    instances = {}
    for name in harness.filter_names(args, optima["name"].unique()):
        table = pd.read_csv(data_directory / f"{name}.csv").astype(float)
        y = table.pop("y").to_numpy()
        keep = optima.loc[optima["name"] == name, "keep"].tolist()
        instances[name] = (table.to_numpy(), y, {"keep": keep, "max_size": table.shape[1]})
    table, runs = compare_with_peer(args, instances, create_peer_method("ltsReg", args.rscript))
    print_table(table.drop(columns=["our size", "its size"]))
    report_ratios("Speed-up", table["ratio"])
    report_versions(runs)


def benchmark_sparse(args):
    """With a size limit, against one sparseLTS fit, whose lasso shrinks and so raises its RSS."""
    comparisons = [
        compare_with_peer(
            args,
            {name: generate_case(args, name, sparse=True)},
            create_peer_method("sparseLTS", args.rscript_robusthd or args.rscript, CASES[name][-1]),
        )
        for name in harness.filter_names(args, ["A", "B", "D"])
    ]
    table = pd.concat(table for table, _ in comparisons).drop(columns="no worse")
    print_table(table)
    report_ratios("Speed-up", table["ratio"])
    report_versions(*(runs for _, runs in comparisons))


def benchmark_growth(args):
    """Growth with the rows, on the data of case A."""
    run_tables = []
    for n in args.rows:
        X, y, fit_options = generate_case(args, "A", sparse=True, n=n)
        fit_options["max_size"] = [fit_options["max_size"], args.columns]
        options = {"methods": "sparse_lts", "seeds": args.seed, "time_limit": args.time_limit}
        runs = run_study(args, {f"A{n}": (X, y, fit_options)}, **options)
        run_tables.append(runs.assign(n=n, data=X.nbytes / 2**20))
    table = pd.concat(run_tables).sort_values(["max_size", "n"], ignore_index=True)
    table["microseconds a row"] = 1e6 * table["time"] / table["n"]
    table = table.rename(columns={"data": "data, MiB", "peak_memory": "peak, MiB"})
    print_table(table[["max_size", "n", "time", "microseconds a row", "data, MiB", "peak, MiB"]])


def benchmark_exact(args):
    """Proofs over thousands of column sets, with a fifth trimmed and a tenth outliers."""
    records = []
    for n, p, size in ((30, 4, 2), (100, 20, 5), (500, 30, 3)):
        rng = np.random.default_rng(args.seed)
        X = rng.normal(size=(n, p))
        for j in range(1, p):
            X[:, j] = 0.5 * X[:, j - 1] + 0.75**0.5 * X[:, j]
        signal = X[:, :size].sum(axis=1)
        y = signal + rng.normal(size=n) * signal.std() / 3 + 10 * (np.arange(n) < n // 10)
        fit = sparse_lts(X, y, 0.8, size, exact=True, threads=1, time_limit=args.time_limit)
        records.append((n, p, size, fit.status, fit.nodes, fit.seconds))
    # The first problem only loads the kernels.
    print_table(pd.DataFrame(records[1:], columns=["n", "p", "size", "status", "nodes", "time"]))


PARTS = {
    "dense": benchmark_dense,
    "classic": benchmark_classic,
    "sparse": benchmark_sparse,
    "growth": benchmark_growth,
    "exact": benchmark_exact,
}

if __name__ == "__main__":
    parser = harness.make_parser(__doc__, PARTS)
    add = parser.add_argument
    add("--time-limit", type=float, default=40, help="seconds for each run")
    add("--scale", type=float, default=1, help="multiplies the rows of cases A to D")
    add("--rows", type=int, nargs="+", default=[5000, 50_000, 500_000], help="rows for growth")
    add("--columns", type=int, default=100, help="columns of the generated data, at least 50")
    add(
        "--rscript-robusthd",
        default=os.environ.get("RSCRIPT_ROBUSTHD"),
        help="the Rscript that has robustHD, if it is another one",
    )
    harness.main(parser, PARTS)
