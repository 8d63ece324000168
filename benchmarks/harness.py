"""Shared code of the benchmark scripts: options, reference data and output."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd

import pyomo_subset as ps
from pyomo_subset.study import Method, read_linereg, shifted_geometric_mean, to_markdown
from pyomo_subset.study.reporting.results import FAILURE_STATUSES

REPEAT_SECONDS = 0.2


def make_parser(description, benchmarks):
    """Return a parser with the options common to all scripts."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_argument = parser.add_argument
    add_argument(
        "--parts",
        nargs="+",
        choices=list(benchmarks),
        default=list(benchmarks),
        help="what to measure",
    )
    add_argument(
        "--only", default="", metavar="REGEX", help="only the instances whose name matches"
    )
    add_argument("--seed", type=int, default=0, help="seed of the generated data")
    add_argument(
        "--data", default=os.environ.get("PYOMO_SUBSET_DATA"), help="reference data directory"
    )
    add_argument("--out", default=Path(__file__).with_name("results"), help="where runs are saved")
    add_argument(
        "--tag", help="change it to time this library again; the peers' runs are still reused"
    )
    add_argument("--retry", action="store_true", help="repeat the saved runs that failed")
    add_argument(
        "--rscript", default=os.environ.get("RSCRIPT", "Rscript"), help="the peers' Rscript"
    )
    return parser


def main(parser, benchmarks):
    """Run the benchmarks named by `--parts`, each a function of the parsed options."""
    args = parser.parse_args()
    for name in args.parts:
        print(f"\n## {benchmarks[name].__doc__.splitlines()[0].rstrip('.')}\n", flush=True)
        try:
            benchmarks[name](args)
        except BenchmarkSkipped as reason:
            print(f"Skipped: {reason}.")


class BenchmarkSkipped(Exception):
    """A benchmark has no instances to measure."""


def filter_names(args, names):
    """Return the `names` that match `--only`."""
    names = [name for name in names if re.search(args.only, name)]
    if not names:
        raise BenchmarkSkipped("no instance matches --only")
    return names


def get_data_directory(args, name):
    if not args.data:
        raise BenchmarkSkipped(
            "it requires the reference data; pass --data or set PYOMO_SUBSET_DATA"
        )
    return Path(args.data, name)


def read_uci_optima(args):
    """Return the known optima of the ten UCI instances, with short names in `instance`."""
    optima = pd.read_csv(get_data_directory(args, "uci") / "optima.csv")
    return optima.assign(instance=optima["file"].str.extract(r"_(.*)\.linereg")[0])


def read_uci_instances(args, max_column_count=None):
    optima = read_uci_optima(args)
    rows = optima if max_column_count is None else optima[optima["p"] <= max_column_count]
    files = dict(zip(rows["instance"], rows["file"], strict=True))
    return {
        name: read_linereg(get_data_directory(args, "uci") / file) for name, file in files.items()
    }


def filter_instances(args, instances):
    return {name: instances[name] for name in filter_names(args, instances)}


def run_study(args, instances, *, is_peer=False, **options):
    """Call `ps.compare` with the script's options, and print the failed runs."""
    options = {"repeat_for": REPEAT_SECONDS, "retry": args.retry} | options
    runs = ps.compare(instances, out=args.out, tag=None if is_peer else args.tag, **options)
    if runs.attrs["interrupted"]:
        sys.exit(130)
    failed_runs = runs[runs["status"].isin(FAILURE_STATUSES)]
    for (method, status, message), group in failed_runs.groupby(["method", "status", "message"]):
        print(f"{method} on {', '.join(group['instance'].unique())}: {status}. {message}\n")
    return runs


def get_elapsed_times(runs):
    """Return each run's time: its time limit if it reached that, and NaN if it failed."""
    reached_limit = runs["status"].isin(["time_limit", "timeout"])
    return runs["time"].where(~reached_limit, runs["time_limit"])


def print_table(table, digits=3):
    print(to_markdown(table, digits=digits), end="\n\n", flush=True)


def format_values(values, digits=8):
    """Format `values` as strings with `digits` significant digits."""
    return values.map(lambda value: "" if pd.isna(value) else f"{value:.{digits}g}")


def report_ratios(label, ratios):
    """Print the minimum and the geometric mean of `ratios`."""
    ratios = ratios.dropna()
    if ratios.empty:
        print(f"- {label}: no such case")
    else:
        minimum, mean = ratios.min(), shifted_geometric_mean(ratios, 0)
        print(f"- {label}: minimum {minimum:.3g}, geometric mean {mean:.3g} ({len(ratios)} cases)")


def report_versions(*tables):
    runs = pd.concat(tables)
    package_versions = {k: v for versions in runs["versions"].dropna() for k, v in versions.items()}
    version_list = ", ".join(f"{name} {version}" for name, version in package_versions.items())
    print(f"\n{runs['machine'].iloc[0]}; {version_list}.")


def create_python_runner(*arguments):
    """Return a function that runs Python with `arguments` in a subprocess."""

    def run_python(*_, **__):
        process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(process.stderr.strip()[-300:])
        return {"message": process.stderr.strip()}

    return run_python


def create_command_method(name, *arguments, has_warmup=False):
    """Return a method that runs Python, after one untimed run if `has_warmup`."""
    return Method(
        name,
        create_python_runner(*arguments),
        prepare=create_python_runner(*arguments) if has_warmup else None,
    )
