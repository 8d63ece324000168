"""Choose the size of the best subset by cross-validation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyomo_subset.analysis.context import AnalysisContext
from pyomo_subset.analysis.reporting import create_table
from pyomo_subset.analysis.resampling.folds import create_folds
from pyomo_subset.analysis.resampling.samples import (
    Sample,
    SampleEncoder,
    SampleSelection,
    read_table,
)
from pyomo_subset.analysis.resampling.selector import SampleSelector, get_max_size
from pyomo_subset.data.schema import normalize_names
from pyomo_subset.errors import create_unknown_name_error
from pyomo_subset.problem.problem import SharedOptions
from pyomo_subset.results.factory import make_fit
from pyomo_subset.results.fit import Fit
from pyomo_subset.results.solution import RunSummary, create_solution
from pyomo_subset.runtime.options import BUILT_IN, validate_integer

if TYPE_CHECKING:
    from typing_extensions import Unpack

RULES = ("min", "1se")
# Losses that differ by less than this fraction of the first are rounding errors of a tie.
_TIE_TOLERANCE = 1e-12


def cross_validate_size(
    X: Any,
    y: Any = None,
    cv: Any = 10,
    rule: str = "min",
    *,
    cv_groups: Any = None,
    seed: int | None = 0,
    time_limit: float | None = None,
    threads: int | None = None,
    **options: "Unpack[SharedOptions]",
) -> Fit:
    """Return the best subset of the size that predicts held-out rows best.

    Each fold repeats the selection at every size. The Fit's `cv` is a DataFrame by size, with the
    held-out `loss` (mean squared error or deviance), its `standard_error`, and the number of
    `unproved_folds`. Its `status` is "optimal" only if every search is proved.

    Args:
        X: As for `best_subset`.
        y: As for `best_subset`.
        cv: A number of shuffled folds, a scikit-learn splitter, or (train, test) pairs of row
            positions. A number stratifies a binary or count response.
        rule: "min" for the least loss, or "1se" for the smallest size within one standard error
            of it.
        cv_groups: A label per row, or its column's name. Rows with one label share a fold; a
            splitter receives the labels as its `groups`.
        seed: The seed of the shuffle.
        time_limit: Seconds for all folds together. Ctrl-C also returns the best answer so far.
        threads: The number of threads; by default one per core.
        **options: The `SharedOptions`.

    Examples:
        >>> import numpy as np
        >>> import pyomo_subset as ps
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(50, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=50)
        >>> fit = ps.cross_validate_size(X, y, rule="1se")
        >>> fit.selected, fit.cv.index.tolist()
        ([0, 2], [0, 1, 2, 3, 4])
    """
    if not (isinstance(rule, str) and rule in RULES):
        raise create_unknown_name_error("rule", rule, RULES)
    seed = None if seed is None else validate_integer("seed", seed, 0)
    if isinstance(cv_groups, str):
        table = read_table(X, y, options)
        if cv_groups not in table.columns:
            raise create_unknown_name_error("cv_groups", cv_groups, table.columns)
        if not isinstance(X, str):
            options["exclude"] = [*normalize_names(options.get("exclude")), cv_groups]
        cv_groups = table[cv_groups]
    context = AnalysisContext.load(X, y, "aic", options, time_limit, threads)
    dataset = context.dataset
    rows = read_table(X, y, options) if isinstance(X, str) and hasattr(cv, "split") else X
    folds = create_folds(dataset, cv, cv_groups, rows, seed)
    samples = [Sample(np.arange(len(dataset.y))), *folds]
    encoder = SampleEncoder(dataset, X, y, options)
    selector = SampleSelector(context, encoder, samples.__getitem__, per_size=True)
    path, *selections = selector.select_subsets(len(samples), required_count=2)
    assert path is not None
    sizes = path.sizes
    for fold, selection in zip(folds, selections, strict=True):
        # The batch search accepts no fold that a model interpolates.
        if selection is None or selection.result:
            sizes = sizes[sizes <= get_max_size(context, fold.train)]
    curve = _compute_curve(context, sizes, folds, selections)
    fit = _create_fit(context, path, _choose_size_index(curve, rule), selections)
    # The Fit is not shared yet, and `replace` would read and copy every field.
    object.__setattr__(fit, "cv", create_table(curve, pd.Index(sizes, name="size", copy=False)))
    return fit


def _compute_curve(
    context: AnalysisContext,
    sizes: np.ndarray,
    folds: list[Sample],
    selections: Sequence[SampleSelection | None],
) -> dict[str, np.ndarray]:
    """Return the columns of `Fit.cv` at `sizes`. A fold that lacks a size uses its next smaller."""
    row_weights, totals, weights = context.dataset.weights, [], []
    unproved_counts = np.zeros(len(sizes), dtype=np.int64)
    for fold, selection in zip(folds, selections, strict=True):
        if selection is None:
            unproved_counts += 1
            continue
        indexes = selection.sizes[1:].searchsorted(sizes, "right")
        totals.append(selection.test_losses[indexes])
        weights.append(len(fold.test) if row_weights is None else row_weights[fold.test].sum())
        if selection.result:
            unproved_counts += np.array(selection.statuses)[indexes] != "optimal"
    fold_weights = np.array(weights, dtype=float)
    fold_losses, shares = totals / fold_weights[:, None], fold_weights / fold_weights.sum()
    losses = shares @ fold_losses
    variances = shares @ (fold_losses - losses) ** 2 / (len(shares) - 1 or np.nan)
    return {"loss": losses, "standard_error": np.sqrt(variances), "unproved_folds": unproved_counts}


def _choose_size_index(curve: dict[str, np.ndarray], rule: str) -> int:
    losses, standard_errors = curve["loss"], curve["standard_error"]
    best = losses.argmin()
    margin = standard_errors[best] if rule == "1se" and standard_errors[best] > 0 else 0.0
    return int((losses <= losses[best] + margin + _TIE_TOLERANCE * losses[0]).argmax())


def _create_fit(
    context: AnalysisContext,
    path: SampleSelection,
    index: int,
    selections: Sequence[SampleSelection | None],
) -> Fit:
    """Return the Fit of subset `index` of `path`, with the status of all the searches."""
    problem = context.problem
    solution = create_solution(problem, path.selected[index])
    statuses = [
        context.combine_statuses(selection.statuses if selection else ["time_limit"])
        for selection in selections
    ]
    message = None
    if unproved_count := sum(status != "optimal" for status in statuses):
        message = (
            f"the size rests on {unproved_count} of {len(statuses)} folds that are not proved; "
            f"{sum(selection is None for selection in selections)} of them are left out"
        )
    summary = RunSummary(
        status=context.combine_statuses([path.statuses[index], *statuses]),
        solver=BUILT_IN,
        seconds=context.deadline.get_elapsed_seconds(),
        message=message,
    )
    bound = path.result.dual_bounds[index] if path.result else solution.value
    solution = replace(solution, fit=problem.design.remove_ridge_term(solution.fit))
    return make_fit(problem, solution, summary, bound, dataset=context.dataset)
