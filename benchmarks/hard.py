"""The built-in search on generated problems at the limit of what it proves, on one thread."""

import itertools

import harness
import numpy as np
from harness import print_table, run_study

from pyomo_subset.study import make_instance


def generate_library(rng, input_count, snr, has_transforms=False):
    """Return a surrogate library of cubic monomials on 300 rows, and a smooth noisy response."""
    inputs = rng.uniform(1, 3, (input_count, 300))
    columns = [
        np.prod(factors, axis=0)
        for degree in (1, 2, 3)
        for factors in itertools.combinations_with_replacement(inputs, degree)
    ]
    if has_transforms:
        ratios = itertools.starmap(np.divide, itertools.permutations(inputs, 2))
        columns += [*np.log(inputs), *np.exp(inputs), *ratios]
    signal = inputs[0] * np.exp(-inputs[1] / inputs[2]) + np.sqrt(inputs[3:].sum(axis=0))
    return np.column_stack(columns), rng.normal(signal, signal.std() / np.sqrt(snr))


def report_runs(args, instances, criterion):
    options = {"criteria": [criterion], "threads": 1, "time_limit": args.time_limit}
    runs = run_study(args, harness.filter_instances(args, instances), methods="search", **options)
    print_table(runs[["instance", "status", "size", "gap", "nodes", "time"]])


def benchmark_libraries(args):
    """Surrogate libraries with correlations near 1, by BIC."""
    shapes = {"library-83": (6, 1e2), "library-85": (5, 1e4, True), "library-119": (7, 1e4)}
    instances = {
        name: generate_library(np.random.default_rng(args.seed), *shape)
        for name, shape in shapes.items()
    }
    report_runs(args, instances, "bic")


def benchmark_chains(args):
    """Serially correlated columns and a weak signal, by AIC."""
    instances = {
        f"chain-{p}": make_instance(
            1000, p, nonzero=p // 10, correlation=0.8, snr=1, seed=args.seed
        )
        for p in (150, 200)
    }
    report_runs(args, instances, "aic")


BENCHMARKS = {"libraries": benchmark_libraries, "chains": benchmark_chains}

if __name__ == "__main__":
    parser = harness.make_parser(__doc__, BENCHMARKS)
    parser.add_argument("--time-limit", type=float, default=60, help="seconds for each problem")
    harness.main(parser, BENCHMARKS)
