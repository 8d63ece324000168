"""The built-in search against lmSubsets and leaps, on the reference data and on generated data."""

import contextlib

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

import pyomo_subset as ps
from pyomo_subset.study import Method, make_instance
from pyomo_subset.study.methods import SEARCH_PRELOAD

CRITERIA = ["aic", "bic"]
CASE_COLUMNS = ["instance", "criterion"]
WEAK_SIGNAL, STRONG_SIGNAL = {"snr": 0.5}, {"snr": 10}
LOW_CORRELATION, HIGH_CORRELATION = {"correlation": 0.2}, {"correlation": 0.9}
SUBSET_GRID = {
    "100x20 high weak": (100, 20, HIGH_CORRELATION | WEAK_SIGNAL),
    "100x40 low strong": (100, 40, LOW_CORRELATION | STRONG_SIGNAL),
    "200x40 high weak": (200, 40, HIGH_CORRELATION | WEAK_SIGNAL),
    "500x40 dummies weak": (500, 40, LOW_CORRELATION | WEAK_SIGNAL | {"dummies": 20}),
    "500x50 interactions strong": (
        500,
        50,
        HIGH_CORRELATION | STRONG_SIGNAL | {"interactions": 35},
    ),
    "1000x60 low weak": (1000, 60, LOW_CORRELATION | WEAK_SIGNAL),
    "1000x60 high strong": (1000, 60, HIGH_CORRELATION | STRONG_SIGNAL),
    "5000x80 interactions weak": (5000, 80, LOW_CORRELATION | WEAK_SIGNAL | {"interactions": 40}),
    "10000x30 dummies strong": (10_000, 30, HIGH_CORRELATION | STRONG_SIGNAL | {"dummies": 12}),
    "10000x100 low strong": (10_000, 100, LOW_CORRELATION | STRONG_SIGNAL),
    "100000x20 high weak": (100_000, 20, HIGH_CORRELATION | WEAK_SIGNAL),
    "100000x200 low strong": (100_000, 200, LOW_CORRELATION | STRONG_SIGNAL),
}
PATH_GRID = {
    "100x20 low strong": (100, 20, LOW_CORRELATION | STRONG_SIGNAL),
    "200x32 high weak": (200, 32, HIGH_CORRELATION | WEAK_SIGNAL),
    "1000x36 interactions strong": (
        1000,
        36,
        LOW_CORRELATION | STRONG_SIGNAL | {"interactions": 20},
    ),
    "1000x40 low weak": (1000, 40, LOW_CORRELATION | WEAK_SIGNAL),
    "100000x30 high strong": (100_000, 30, HIGH_CORRELATION | STRONG_SIGNAL),
}
DEPENDENCY_IMPORTS = "import numba, numpy, pandas, scipy.linalg"


def generate_instances(args, grid):
    return {
        name: make_instance(n, p, seed=args.seed * 1000 + index, **options)
        for index, (name, (n, p, options)) in enumerate(grid.items())
        if name in harness.filter_names(args, grid)
    }


def read_reference_instances(args):
    ozone = pd.read_csv(harness.get_data_directory(args, "raw") / "ozone44.csv")
    response = ozone.pop("upo3").to_numpy(float)
    instances = harness.read_uci_instances(args) | {"ozone44": (ozone.to_numpy(), response)}
    return harness.filter_instances(args, instances)


def run_search(args, instances, time_limit, threads=1):
    options = {"criteria": CRITERIA, "threads": threads, "time_limit": time_limit}
    return run_study(args, instances, methods="search", **options).set_index(CASE_COLUMNS)


def benchmark_proofs(args):
    """Optimality proofs of the ten UCI instances, for AIC and BIC."""
    instances = harness.filter_instances(args, harness.read_uci_instances(args))
    runs = run_search(args, instances, args.time_limit, args.threads)
    known_optima = (
        harness.read_uci_optima(args).set_index(CASE_COLUMNS)["value"].reindex(runs.index)
    )
    is_proved = (runs["status"] == "optimal") & ((runs["value"] - known_optima).abs() < 1e-4)
    table = runs[["status", "size", "gap", "nodes", "time"]].assign(proved=is_proved)
    table.insert(1, "value", format_values(runs["value"]))
    print_table(table)
    print(
        f"- Proved at the known value on {args.threads} threads: {is_proved.sum()} of {len(runs)}"
    )
    print(f"- AIC together: {get_elapsed_times(runs).xs('aic', level='criterion').sum():.3g} s")
    print(f"- All together: {get_elapsed_times(runs).sum():.3g} s")


def benchmark_threads(args):
    """One thread against several, where one takes over half a second."""
    instances = harness.filter_instances(args, harness.read_uci_instances(args))
    serial_runs, parallel_runs = (
        run_search(args, instances, args.time_limit, thread_count)
        for thread_count in (1, args.threads)
    )
    table = pd.DataFrame(
        {
            "1 thread, s": get_elapsed_times(serial_runs),
            f"{args.threads} threads, s": get_elapsed_times(parallel_runs),
        }
    )
    both_proved = (serial_runs["status"] == "optimal") & (parallel_runs["status"] == "optimal")
    table["ratio"] = (get_elapsed_times(serial_runs) / get_elapsed_times(parallel_runs)).where(
        both_proved
    )
    table["same subset"] = serial_runs["selected"] == parallel_runs["selected"]
    table = table[get_elapsed_times(serial_runs) > 0.5]
    print_table(table)
    report_ratios("Speed-up where both finished", table["ratio"])


def benchmark_lmselect(args):
    """Against lmSelect, on one thread."""
    search_runs, peer_runs = [], []
    for load_instances, time_limit in (
        (read_reference_instances, args.time_limit),
        (lambda args: generate_instances(args, SUBSET_GRID), args.peer_limit),
    ):
        try:
            instances = load_instances(args)
        except harness.BenchmarkSkipped as reason:
            print(f"Some instances are skipped: {reason}.\n")
            continue
        search_runs.append(run_search(args, instances, time_limit))
        options = {"criteria": CRITERIA, "time_limit": args.peer_limit}
        runs = run_study(
            args,
            instances,
            is_peer=True,
            methods=create_peer_method("lmSelect", args.rscript),
            **options,
        )
        peer_runs.append(runs.set_index(CASE_COLUMNS))
    if not search_runs:
        return
    search_runs, peer_runs = pd.concat(search_runs), pd.concat(peer_runs)
    table = build_comparison_table(search_runs, peer_runs, "lmSelect")
    table["lmSelect's excess"] = (peer_runs["value"] - search_runs["value"]).round(4) + 0.0
    print_table(table)
    ratio, peer_times = table["ratio"], get_elapsed_times(peer_runs)
    report_ratios("lmSelect up to 0.1 s", ratio[peer_times <= 0.1])
    report_ratios("lmSelect over 0.1 s", ratio[peer_times > 0.1])
    report_ratios("lmSelect over 1 s", ratio[peer_times > 1])
    report_ratios(
        "lmSelect finished, over 0.1 s", ratio[(peer_times > 0.1) & is_optimal(peer_runs)]
    )
    print("- An unfinished run counts at its limit, so a ratio beside one is only a bound.")
    report_versions(search_runs, peer_runs)


def is_optimal(runs):
    return runs["status"] == "optimal"


def build_comparison_table(search_runs, peer_runs, name):
    table = pd.DataFrame(
        {"ours, s": get_elapsed_times(search_runs), f"{name}, s": get_elapsed_times(peer_runs)}
    )
    table["ratio"] = get_elapsed_times(peer_runs) / get_elapsed_times(search_runs)
    pairs = zip(
        is_optimal(search_runs), is_optimal(peer_runs.reindex(search_runs.index)), strict=True
    )
    labels = {(True, True): "", (True, False): name, (False, True): "ours", (False, False): "both"}
    table["unfinished"] = pd.Series([labels[pair] for pair in pairs], index=search_runs.index)
    return table


def compute_subset_path(X, y, *, time_limit, threads, **_):
    path = ps.subset_path(X, y, time_limit=time_limit, threads=threads)
    is_proved = all(fit.status == "optimal" for fit in path.values())
    rss = [fit.rss for size, fit in sorted(path.items()) if size > 0]
    return {"status": "optimal" if is_proved else "time_limit", "details": {"rss": rss}}


def benchmark_leaps(args):
    """subset_path against leaps::regsubsets, on one thread."""
    # regsubsets reorders and drops dependent columns, so only full-rank data is comparable.
    instances = {}
    with contextlib.suppress(harness.BenchmarkSkipped):
        full_rank = ("housing", "breastcancer", "ozone44")
        instances |= {
            name: data for name, data in read_reference_instances(args).items() if name in full_rank
        }
    with contextlib.suppress(harness.BenchmarkSkipped):
        instances |= generate_instances(args, PATH_GRID)
    instances = harness.filter_instances(args, instances)
    search_runs, peer_runs = (
        run_study(args, instances, methods=method, is_peer=is_peer, time_limit=args.peer_limit)
        for method, is_peer in (
            (Method("subset_path", compute_subset_path, preload=SEARCH_PRELOAD), False),
            (create_peer_method("regsubsets", args.rscript), True),
        )
    )
    search_runs, peer_runs = search_runs.set_index("instance"), peer_runs.set_index("instance")
    table = build_comparison_table(search_runs, peer_runs, "regsubsets")
    table["same RSS"] = [
        np.allclose(search_details["rss"], peer_details["rss"], rtol=1e-7)
        if search_details and peer_details
        else None
        for search_details, peer_details in zip(
            search_runs["details"], peer_runs["details"], strict=True
        )
    ]
    print_table(table)
    report_ratios("regsubsets over 0.1 s", table["ratio"][get_elapsed_times(peer_runs) > 0.1])
    report_versions(search_runs, peer_runs)


def benchmark_startup(args):
    """Start-up and first compilation."""
    housing = harness.get_data_directory(args, "uci") / "d1_housing.linereg"
    solve_code = (
        "import sys, pyomo_subset as ps; from pyomo_subset.study import read_linereg; "
        "ps.best_subset(*read_linereg(sys.argv[1]))"
    )
    cold_cache_code = (
        "import os, tempfile; cache = tempfile.TemporaryDirectory(); "
        f"os.environ['NUMBA_CACHE_DIR'] = cache.name; {solve_code}"
    )
    methods = [
        harness.create_command_method(
            "import the dependencies", "-c", DEPENDENCY_IMPORTS, has_warmup=True
        ),
        harness.create_command_method(
            "answer, warm cache", "-c", solve_code, housing, has_warmup=True
        ),
        harness.create_command_method("answer, empty cache", "-c", cold_cache_code, housing),
    ]
    options = {"threads": args.threads, "repeat_for": 8, "time_limit": 180}
    runs = run_study(args, {"housing": housing}, methods=methods, **options)
    print_table(runs[["method", "time", "calls", "message"]])
    import_seconds, warm_seconds, cold_seconds = runs["time"]
    print(
        f"- A new process answers {warm_seconds - import_seconds:.2f} s "
        "after its dependencies are imported"
    )
    print(f"- The first compilation takes {cold_seconds - warm_seconds:.1f} s")


BENCHMARKS = {
    "proofs": benchmark_proofs,
    "threads": benchmark_threads,
    "lmselect": benchmark_lmselect,
    "leaps": benchmark_leaps,
    "startup": benchmark_startup,
}

if __name__ == "__main__":
    parser = harness.make_parser(__doc__, BENCHMARKS)
    add_argument = parser.add_argument
    add_argument(
        "--time-limit", type=float, default=90, help="seconds for the search on reference data"
    )
    add_argument(
        "--peer-limit", type=float, default=10, help="seconds for peers, and on generated data"
    )
    add_argument("--threads", type=int, default=2, help="threads of the proofs")
    harness.main(parser, BENCHMARKS)
