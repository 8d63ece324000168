"""Time the analyses against the same loops over R's lmSubsets and MuMIn, on one thread.

Both sides get the same folds and resamples. The script fails if their answers differ. lmSubsets
is timed through its usual formula interface, and through its low-level matrix functions.
"""

import math
import shutil
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import harness
import numpy as np
import pandas as pd

import pyomo_subset as ps

R_SCRIPT_PATH = Path(__file__).with_suffix(".R")
INTERFACES = {"lmSubsets": "formula", "lmSubsets_fit": "fit"}
# Rows and columns.
SHAPES = [(200, 12), (1000, 30), (1000, 50), (100_000, 30)]


def generate_data(args, row_count, column_count, family=None):
    """Return equicorrelated columns, and a response on five of them with t-values from 2 to 10."""
    rng = np.random.default_rng(args.seed)
    X = rng.normal(size=(row_count, column_count)) + 0.7 * rng.normal(size=(row_count, 1))
    signal = X[:, :5] @ np.arange(2, 11, 2) / math.sqrt(row_count)
    if family:
        return X, (signal + rng.logistic(size=row_count) > 0) * 1.0
    return X, signal + rng.normal(size=row_count)


def time_function(function):
    """Return the least elapsed and CPU seconds of a call after a warm-up, and its answer."""
    answer, times, end_time = function(), [], time.perf_counter() + 0.5
    while len(times) < 20 and time.perf_counter() < end_time:
        start = np.array([time.perf_counter(), time.process_time()])
        function()
        times.append([time.perf_counter(), time.process_time()] - start)
    return np.min(times, axis=0), answer


def time_peer(args, tool, X, y, row_numbers, penalty, interface):
    """Return `time_function` of a tool of `analysis.R`, or None if it is not installed."""
    if not shutil.which(args.rscript):
        return None
    with tempfile.TemporaryDirectory() as working_directory:
        path = Path(working_directory, "data")
        np.concatenate([X.T.ravel(), y, np.ravel(row_numbers)]).tofile(path)
        command = [
            args.rscript,
            "--vanilla",
            R_SCRIPT_PATH,
            tool,
            path,
            *X.shape,
            penalty,
            interface,
        ]
        output = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout
    values = np.array(output.split(), dtype=float)
    return (values[:2], values[2:]) if len(values) else None


def compare_case(args, name, function, tool, *peer_arguments, tolerance=1e-6):
    """Return a row of the table, after checking that both answers agree to `tolerance`."""
    times, answer = time_function(function)
    row, differences = {"case": name, "seconds": times[args.cpu_time]}, []
    for peer, interface in ({"MuMIn": "formula"} if tool == "dredge" else INTERFACES).items():
        if (peer_result := time_peer(args, tool, *peer_arguments, interface)) is None:
            print(f"{name}: {peer} is not installed.\n")
            continue
        peer_times, peer_answer = peer_result
        differences.append(np.abs(answer - peer_answer).max())
        if not differences[-1] <= tolerance:
            raise AssertionError(f"{name}: {peer} differs by {differences[-1]:.3g}.")
        row[f"{peer} seconds"] = peer_times[args.cpu_time]
        row[f"{peer} ratio"] = peer_times[args.cpu_time] / row["seconds"]
    return row | {"difference": f"{max(differences, default=math.nan):.0e}"}


def generate_cases(args, shapes):
    cases = {f"{n} x {p} {' '.join(labels)}".strip(): (n, p, *labels) for n, p, *labels in shapes}
    for name, (row_count, column_count, *labels) in harness.filter_instances(args, cases).items():
        family = "binomial" if "binomial" in labels else None
        criterion, penalty = ("bic", math.log(row_count)) if "bic" in labels else ("aic", 2)
        yield name, *generate_data(args, row_count, column_count, family), criterion, penalty


def benchmark_cv(args):
    """Ten-fold cross-validation of the size."""
    rows = []
    for name, X, y, *_ in generate_cases(args, [*SHAPES[:2], (1000, 45), SHAPES[3]]):
        labels = np.arange(len(y)) % 10
        folds = [(np.flatnonzero(labels != k), np.flatnonzero(labels == k)) for k in range(10)]

        def compute_curve(X=X, y=y, folds=folds):
            return ps.cross_validate_size(X, y, folds, threads=1).cv.to_numpy()[:, 0]

        rows.append(compare_case(args, name, compute_curve, "cv", X, y, labels, 0))
    harness.print_table(pd.DataFrame(rows).set_index("case"))


def benchmark_importance(args):
    """Importance by AIC."""
    rows = []
    for name, X, y, criterion, penalty in generate_cases(args, SHAPES):
        function = partial(ps.compute_importance, X, y, criterion, threads=1)
        rows.append(compare_case(args, name, function, "importance", X, y, [], penalty))
    harness.print_table(pd.DataFrame(rows).set_index("case"))


def benchmark_stability(args):
    """Stability by AIC, over 100 bootstrap resamples; 20 at 50 columns or 100,000 rows."""
    rows = []
    for name, X, y, criterion, penalty in generate_cases(args, SHAPES):
        shape = (100 if X.size <= 30_000 else 20, len(y))
        resamples = np.random.default_rng(args.seed).integers(len(y), size=shape)
        function = partial(ps.compute_stability, X, y, criterion, resamples=resamples, threads=1)
        rows.append(compare_case(args, name, function, "stability", X, y, resamples + 1, penalty))
    harness.print_table(pd.DataFrame(rows).set_index("case"))


def benchmark_averaging(args):
    """Model averaging: inclusion weights and coefficients.

    MuMIn fits every model, and so does this library beside it. lmSubsets has no bound on the weight
    that it omits, so it is told how many models hold 99%, rounded up to a power of 2.
    """
    rows, shapes = [], [(200, 10, "all"), (10_000, 10, "all"), (500, 10, "all", "binomial")]
    shapes += [(200, 12), (1000, 20), (1000, 30, "bic"), (100_000, 20)]
    for name, X, y, criterion, penalty in generate_cases(args, shapes):
        tolerance, family = 0.01 * ("all" not in name), "binomial" if "binomial" in name else None
        options = {"tolerance": tolerance, "family": family, "threads": 1}

        def compute_average(arguments=(X, y, criterion), options=options):
            average = ps.average_models(*arguments, **options)
            return np.concatenate([average.inclusion, [average.intercept], average.coef])

        count = count_models(X, y, criterion) if tolerance else 0
        peer_arguments = "nbest" if tolerance else "dredge", X, y, np.full(len(y), count), penalty
        rows.append(
            compare_case(args, name, compute_average, *peer_arguments, tolerance=tolerance + 1e-6)
        )
    harness.print_table(pd.DataFrame(rows).set_index("case"))


def count_models(X, y, criterion):
    """Return the least power of 2 such that so many models hold 99% of the weight."""
    weights = ps.average_models(X, y, criterion, top=1 << 16).models["weight"]
    return 2 ** math.ceil(math.log2(weights.cumsum().searchsorted(0.99) + 1))


BENCHMARKS = {
    "cv": benchmark_cv,
    "importance": benchmark_importance,
    "stability": benchmark_stability,
    "averaging": benchmark_averaging,
}

if __name__ == "__main__":
    parser = harness.make_parser(__doc__, BENCHMARKS)
    parser.add_argument(
        "--cpu-time", action="store_const", const=1, default=0, help="report CPU time, not elapsed"
    )
    harness.main(parser, BENCHMARKS)
