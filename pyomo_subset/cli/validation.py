"""`pyomo-subset select --cv`: choose the size by cross-validation."""

import argparse
from typing import Any

import pyomo_subset as ps
from pyomo_subset.analysis.cross_validation import RULES
from pyomo_subset.cli import output


def add_cv_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--cv` and its options."""
    group = parser.add_argument_group(
        "cross-validation, instead of a criterion", "--plot then saves the held-out loss by size."
    )
    group.add_argument("--cv", type=int, metavar="K", help="choose the size with K folds")
    group.add_argument(
        "--rule", choices=RULES, help="the least loss (the default), or within one standard error"
    )
    group.add_argument("--cv-groups", metavar="NAME", help="rows with one value here share a fold")
    group.add_argument("--seed", type=int, help="of the shuffle; by default 0")


def check_cv_arguments(arguments: argparse.Namespace) -> None:
    """Raise ValueError if a flag would be ignored with, or without, `--cv`."""
    has_cv = arguments.cv is not None
    ignored = ("size", "top", "solver", "formulation") if has_cv else ("rule", "cv_groups", "seed")
    for name in ignored:
        if getattr(arguments, name) is not None:
            relation = "cannot be used with" if has_cv else "requires"
            raise ValueError(f"--{name.replace('_', '-')} {relation} --cv")
    if has_cv and arguments.criterion != "aic":
        raise ValueError("--criterion cannot be used with --cv")


def run_cross_validation(
    X: Any, y: Any, shared_options: dict[str, Any], arguments: argparse.Namespace
) -> ps.Fit:
    """Return the cross-validated Fit, for the options that `select` passes to `best_subset`."""
    options = {k: v for k, v in shared_options.items() if k not in ("criterion", "progress")}
    options.update(cv_groups=arguments.cv_groups, seed=arguments.seed or 0)
    with output.show_elapsed_time(arguments.progress):
        return ps.cross_validate_size(X, y, arguments.cv, arguments.rule or "min", **options)
