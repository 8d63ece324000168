"""Logistic and Poisson selection against R's BranchGLM, on one thread.

The default parts take about five minutes. `--parts german` runs only this library, on an
instance that is open in the literature.
"""

import math

import numpy as np
import pandas as pd
from harness import (
    filter_instances,
    format_values,
    get_data_directory,
    get_elapsed_times,
    main,
    make_parser,
    print_table,
    report_ratios,
    report_versions,
    run_study,
)
from peers import create_peer_method

import pyomo_subset as ps
from pyomo_subset.study import make_instance
from pyomo_subset.study.methods import load_glm_kernels

GOALS = (("binomial", "aic"), ("binomial", "bic"), ("poisson", "aic"), ("poisson", "bic"))
# By row count, the columns for each of GOALS at which BranchGLM takes a few seconds on seed 0.
COLUMN_COUNTS = {
    200: (30, 30, 27, 40),
    2000: (21, 27, 22, 33),
    20_000: (16, 20, 16, 21),
    100_000: (12, 14, 12, 15),
}
# The first type is the fastest. Which of the first two fitting methods is faster varies.
PEER_TYPES = ("switch branch and bound", "branch and bound", "backward branch and bound")
PEER_FITTING_METHODS = ("Fisher", "LBFGS", "BFGS")
MIN_PEER_SECONDS = 1.0


def generate_instance(family, criterion, row_count, column_count, seed):
    """Return correlated columns, a third of which have effects near the criterion's threshold."""
    shape = row_count, column_count
    instance = make_instance(*shape, nonzero=column_count // 3, correlation=0.5, seed=seed)
    rng = np.random.default_rng([seed, *shape])
    threshold = math.sqrt(math.log(row_count) if criterion == "bic" else 2)
    z_scores = np.sign(instance.coef) * rng.uniform(1, 4, column_count) * threshold
    signal = instance.X @ z_scores / math.sqrt(row_count)
    # The variance of y at a signal of 0, 1/4 or 4, converts the z-scores to slopes.
    if family == "binomial":
        y = rng.binomial(1, 1 / (1 + np.exp(-2 * signal)))
    else:
        y = rng.poisson(4 * np.exp(signal / 2))
    return instance.X, y, {"family": family, "criteria": criterion}


def read_published_instance(args, name):
    table = pd.read_csv(get_data_directory(args, "glm") / f"{name}.csv")
    return table.drop(columns="y").to_numpy(), table["y"].to_numpy(), {"family": "binomial"}


def compare_with_peer(args, instances, known_values=None):
    """Print both tools' times and the ratios, and exit with an error if their optima differ."""
    instances = filter_instances(args, instances)
    peers = [
        create_peer_method("BranchGLM", args.rscript, kind, method, name=f"{kind}, {method}")
        for kind in args.peer_types
        for method in args.peer_methods
    ]
    own_runs = run_study(args, instances, methods="search", time_limit=args.time_limit)
    peer_runs = run_study(args, instances, methods=peers, time_limit=args.time_limit, is_peer=True)
    own = own_runs.set_index("instance")
    peer = peer_runs.assign(elapsed=get_elapsed_times(peer_runs)).sort_values("elapsed")
    peer = peer.drop_duplicates("instance").set_index("instance").reindex(own.index)
    is_proved, is_peer_proved = own["status"] == "optimal", peer["status"] == "optimal"
    ratios = peer["elapsed"] / get_elapsed_times(own)
    prefixes = is_peer_proved.map({True: "", False: "> "}).where(ratios.notna(), "")
    # The study refits the peer's subset, so both values are in the same units.
    references = peer["value"].where(is_peer_proved).fillna(pd.Series(known_values, dtype=float))
    differences = (own["value"] - references).where(is_proved)
    columns = {
        "n": own["n"],
        "p": own["p"],
        "status": own["status"],
        "value": format_values(own["value"]),
        "same optimum": (differences.abs() < 1e-3).map({True: "yes", False: "no"}),
        "seconds": own["time"],
        "BranchGLM": prefixes + format_values(peer["elapsed"], 3),
        "ratio": prefixes + format_values(ratios.where(is_proved), 4),
    }
    table = pd.DataFrame(columns)
    table.loc[differences.isna(), "same optimum"] = "not checked"
    print_table(table)
    is_counted = peer["elapsed"] > MIN_PEER_SECONDS
    label = f"BranchGLM's time over ours, where it takes over {MIN_PEER_SECONDS:g} s"
    if timeout_count := (is_counted & ~is_peer_proved).sum():
        report_ratios(f"{label} and finishes", ratios[is_counted & is_proved & is_peer_proved])
        label += f" (lower bounds, since it reached the time limit in {timeout_count} cases)"
    report_ratios(label, ratios[is_counted & is_proved])
    if not is_proved.all():
        print(f"- Left out, since we did not prove them: {', '.join(own.index[~is_proved])}")
    report_versions(own_runs, peer_runs)
    if len(mismatches := table.index[table["same optimum"] == "no"]):
        raise SystemExit(f"The optima differ on {', '.join(mismatches)}.")


def benchmark_generated(args):
    """Generated data, from 200 to 100,000 rows."""
    instances = {
        f"{family} {criterion} {row_count}": generate_instance(
            family, criterion, row_count, column_count, args.seed
        )
        for row_count, column_counts in COLUMN_COUNTS.items()
        for (family, criterion), column_count in zip(GOALS, column_counts, strict=True)
    }
    compare_with_peer(args, instances)


def benchmark_published(args):
    """Published logistic instances, by AIC; a timeout is checked against the known optimum."""
    optima = pd.read_csv(get_data_directory(args, "glm") / "optima.csv", index_col="name")
    known_values = optima.loc[optima["proved"], "value"]
    instances = {name: read_published_instance(args, name) for name in known_values.index}
    compare_with_peer(args, instances, known_values)


def benchmark_german(args):
    """The open instance german, by AIC."""
    X, y, options = read_published_instance(args, "german")
    load_glm_kernels()
    fit = ps.best_subset(X, y, **options, time_limit=args.german_seconds, threads=args.threads)
    print(
        f"{fit.status} after {fit.seconds:.1f} s and {fit.nodes:,} nodes on {args.threads} "
        f"thread(s): value {fit.value:.4f}, bound {fit.bound:.4f}, gap {fit.gap:.4f}"
    )


BENCHMARKS = {
    "generated": benchmark_generated,
    "published": benchmark_published,
    "german": benchmark_german,
}

if __name__ == "__main__":
    parser = make_parser(__doc__, BENCHMARKS)
    parser.set_defaults(parts=["generated", "published"])
    add_argument = parser.add_argument
    add_argument("--time-limit", type=float, default=20, help="seconds for each compared run")
    variant_options = {"nargs": "+", "help": "BranchGLM's variants; the fastest one counts"}
    add_argument("--peer-types", choices=PEER_TYPES, default=PEER_TYPES[:1], **variant_options)
    add_argument(
        "--peer-methods",
        choices=PEER_FITTING_METHODS,
        default=PEER_FITTING_METHODS[:2],
        **variant_options,
    )
    add_argument("--german-seconds", type=float, default=600, help="the time limit for german")
    add_argument("--threads", type=int, default=1, help="the thread count for german")
    main(parser, BENCHMARKS)
