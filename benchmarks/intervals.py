"""Measure `Fit.compute_intervals`: its coverage, and its speed against a loop over lmSubsets."""

import math
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from harness import BenchmarkSkipped, filter_names, main, make_parser, print_table, report_ratios
from scipy import stats

import pyomo_subset as ps
from pyomo_subset.search.inference.competitors import CompetitorSearch

# Rows, columns, the correlation of neighbouring columns, the non-zero slopes, and the criterion.
COVERAGE_CASES = [
    (n, p, correlation, slopes, criterion)
    for n, p, correlation, slopes in [
        (15, 6, 0.0, ()),
        (25, 8, 0.7, ()),
        (100, 10, 0.0, ()),
        (100, 20, 0.7, (0.3,)),
    ]
    for criterion in ("aic", "bic")
]
SPEED_CASES = [
    (200, p, 0.5, (0.4,) * 5, criterion) for p in (20, 30, 40, 50) for criterion in ("aic", "bic")
]


def filter_cases(args, cases):
    named_cases = {"n={} p={} rho={} {}".format(*case[:3], case[4]): case for case in cases}
    return {name: named_cases[name] for name in filter_names(args, named_cases)}


def draw_data(rng, n, p, correlation, slopes):
    """Return X, the true mean, and y with standard normal errors."""
    covariance = correlation ** np.abs(np.subtract.outer(range(p), range(p)))
    X = rng.normal(size=(n, p)) @ np.linalg.cholesky(covariance).T
    mean = X[:, : len(slopes)] @ np.array(slopes)
    return X, mean, mean + rng.normal(size=n)


def compute_contrasts(X, fit):
    """Return the rows that map a response to the selected model's slopes."""
    return np.linalg.pinv(X[:, fit.selected] - X[:, fit.selected].mean(axis=0))


def simulate_fit(rng, n, p, correlation, slopes, criterion):
    """Return a record for each selected column of one simulated data set."""
    X, mean, y = draw_data(rng, n, p, correlation, slopes)
    fit = ps.best_subset(X, y, criterion, threads=1)
    table, contrasts = fit.compute_intervals(), compute_contrasts(X, fit)
    estimates, lower, upper, _ = table.to_numpy().T
    targets, df = contrasts @ mean, n - 1 - fit.size
    errors = np.linalg.norm(contrasts, axis=1) * math.sqrt(fit.rss / df)
    half_widths = stats.t.ppf(0.975, df) * errors
    return np.column_stack(
        [
            np.array(fit.selected) >= len(slopes),
            np.abs(estimates - targets) <= half_widths,
            (lower <= targets) & (targets <= upper),
            (upper - lower) / (2 * half_widths),
        ]
    )


def measure_coverage(args):
    """Coverage of 95% intervals, in percent."""
    rows = []
    for name, case in filter_cases(args, COVERAGE_CASES).items():
        rng, samples, count = np.random.default_rng(args.seed), [], 0
        while count < args.intervals:
            samples.append(simulate_fit(rng, *case))
            count += len(samples[-1])
        records = np.vstack(samples)
        noise, naive, selective = records[:, :3].mean(axis=0)
        # The intervals of one data set are dependent, so the standard error is by data set.
        deviations = [np.sum(sample[:, 2] - selective) for sample in samples]
        rows.append(
            {
                "instance": name,
                "intervals": count,
                "noise": 100 * noise,
                "naive": 100 * naive,
                "selective": 100 * selective,
                "standard error": 100 * np.linalg.norm(deviations) / count,
                "median width ratio": np.median(records[:, 3]),
            }
        )
    print_table(pd.DataFrame(rows))


def record_searches(X, y, fit):
    """Return the response of each search of `compute_intervals`, and its gap in criterion points.

    A search that ends at a better subset has a gap of 0, and needs only the optimum.
    """
    (n, p), contrasts = X.shape, compute_contrasts(X, fit)
    variance = np.linalg.lstsq(np.insert(X, 0, 1, axis=1), y, rcond=None)[1][0] / (n - p - 1)
    directions = math.sqrt(variance) * contrasts / np.linalg.norm(contrasts, axis=1)[:, None]
    responses, gaps, search_point = [], [], CompetitorSearch.search_point

    def record_search(search, line, position):
        radius = search_point(search, line, position)
        responses.append(y + position * directions[line])
        gaps.append(n * math.log1p((radius or 0.0) ** 2 * variance / fit.rss))
        return radius

    # lmSubsets cannot search a whole line, so its loop is always that of the point searches.
    with (
        mock.patch("pyomo_subset.search.inference.intervals.compute_regions", return_value=None),
        mock.patch.object(CompetitorSearch, "search_point", record_search),
    ):
        fit.compute_intervals()
    return np.array(responses), np.array(gaps)


def time_lmsubsets(args, X, fit, responses, gaps):
    """Return the CPU seconds and the count of the searches that R ran; its optima must agree."""
    if not shutil.which(args.rscript):
        raise BenchmarkSkipped(f"{args.rscript} is not installed")
    penalty = math.log(len(X)) if fit.criterion == "bic" else 2
    with tempfile.TemporaryDirectory() as working_directory:
        data_path = Path(working_directory, "data")
        np.concatenate([X.T.ravel(), gaps, responses.ravel()]).tofile(data_path)
        arguments = map(str, [data_path, *X.shape, len(gaps), penalty, args.time_limit])
        command = [args.rscript, "--vanilla", Path(__file__).with_suffix(".R"), *arguments]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    if not output:
        raise BenchmarkSkipped("R package lmSubsets is not installed")
    seconds, *values = map(float, output.split())
    np.testing.assert_allclose(np.array(values)[gaps[: len(values)] > 0], fit.value, atol=1e-6)
    return seconds, len(values)


def measure_speed(args):
    """CPU seconds of all intervals, and of their searches alone in lmSubsets.

    Where R has not finished all searches within the time limit, the ratio is a lower bound.
    """
    rows = []
    for name, (*shape, criterion) in filter_cases(args, SPEED_CASES).items():
        X, _, y = draw_data(np.random.default_rng(args.seed), *shape)
        fit = ps.best_subset(X, y, criterion, threads=1)
        responses, gaps = record_searches(X, y, fit)
        fit.compute_intervals()  # Loads the kernel, which record_searches bypasses.
        start = time.process_time()
        fit.compute_intervals()
        seconds = time.process_time() - start
        peer_seconds, peer_search_count = time_lmsubsets(args, X, fit, responses, gaps)
        rows.append(
            {
                "instance": name,
                "size": fit.size,
                "searches": len(gaps),
                "pyomo_subset": seconds,
                "lmSubsets": peer_seconds,
                "finished": peer_search_count,
            }
        )
    table = pd.DataFrame(rows)
    table["ratio"] = table["lmSubsets"] / table["pyomo_subset"]
    print_table(table)
    report_ratios("lmSubsets / pyomo_subset", table["ratio"])


if __name__ == "__main__":
    benchmarks = {"speed": measure_speed, "coverage": measure_coverage}
    parser = make_parser(__doc__, benchmarks)
    parser.add_argument("--intervals", type=int, default=3000, help="intervals per coverage case")
    parser.add_argument("--time-limit", type=float, default=10, help="CPU seconds of R per case")
    main(parser, benchmarks)
