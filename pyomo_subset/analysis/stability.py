"""How often each term is selected when the rows are resampled."""

from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyomo_subset.analysis.context import AnalysisContext
from pyomo_subset.analysis.reporting import create_term_series, warn_unproved
from pyomo_subset.analysis.resampling.folds import convert_row_indexes
from pyomo_subset.analysis.resampling.samples import Sample, SampleEncoder
from pyomo_subset.analysis.resampling.selector import SampleSelector, get_max_size
from pyomo_subset.problem.criteria import CriterionLike
from pyomo_subset.problem.problem import SharedOptions
from pyomo_subset.runtime.options import SolveOptions, validate_integer

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The repeated rows of a bootstrap would select noise about twice as often as new data do.
_DEFAULT_FRACTION = 0.5


def compute_stability(
    X: Any,
    y: Any = None,
    criterion: CriterionLike = "aic",
    *,
    resamples: Any = 100,
    fraction: float = _DEFAULT_FRACTION,
    seed: int | None = 0,
    time_limit: float | None = None,
    threads: int | None = None,
    **options: "Unpack[SharedOptions]",
) -> pd.Series:
    """Return by term the fraction of resamples whose best subset contains it.

    The Series' `attrs` hold the `status`, the `resample_count` that finished, and the
    `unproved_count` among them.

    Args:
        X: As for `best_subset`.
        y: As for `best_subset`.
        criterion: As for `best_subset`.
        resamples: Their number, or a vector of row positions for each.
        fraction: The fraction of the rows that each resample draws, without replacement.
        seed: The seed of the draws.
        time_limit: Seconds for all resamples together. Ctrl-C also returns the answer so far.
        threads: The number of threads; by default one per core.
        **options: The `SharedOptions`.

    Warns:
        RuntimeWarning: If a resample is unfinished or unproved.

    Examples:
        >>> import numpy as np
        >>> import pyomo_subset as ps
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(50, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=50)
        >>> (ps.compute_stability(X, y, "bic") > 0.9).tolist()
        [True, False, True, False]
    """
    seed = SolveOptions.create(seed=seed).seed
    context = AnalysisContext.load(X, y, criterion, options, time_limit, threads)
    count, get_sample = _create_resamples(context, resamples, fraction, seed)
    encoder = SampleEncoder(context.dataset, X, y, options)
    selections = SampleSelector(context, encoder, get_sample, False).select_subsets(count, 1)
    finished = [selection for selection in selections if selection]
    status = context.combine_statuses([s.statuses[0] if s else "time_limit" for s in selections])
    unproved_count = sum(selection.statuses[0] != "optimal" for selection in finished)
    if status != "optimal":
        warn_unproved(
            status,
            f"{len(finished)} of {count} resamples finished, and {unproved_count} of those are "
            "not proved",
        )
    return create_term_series(
        context.problem,
        np.concatenate([selection.selected for selection in finished]).mean(axis=0),
        "stability",
        status=status,
        resample_count=len(finished),
        unproved_count=unproved_count,
    )


def _create_resamples(
    context: AnalysisContext, resamples: Any, fraction: Any, seed: int | None
) -> tuple[int, Callable[[int], Sample]]:
    """Return the number of resamples, and a function that returns each one, on any thread."""
    if isinstance(resamples, Iterable) and not isinstance(resamples, str | Integral):
        samples = list(map(Sample, convert_row_indexes(context.dataset, resamples, "resamples")))
        if fraction != _DEFAULT_FRACTION or not (samples and all(len(s.train) for s in samples)):
            raise ValueError("Given resamples must each have rows, and take no fraction.")
        return len(samples), samples.__getitem__
    count, row_count = validate_integer("resamples", resamples, 1), len(context.dataset.y)
    if not (isinstance(fraction, Real) and 0 < float(fraction) < 1):
        raise ValueError(f"fraction must be between 0 and 1; got {fraction!r}.")
    sample_size = max(round(float(fraction) * row_count), 1)
    max_size = get_max_size(context, np.arange(sample_size))
    if max_size < context.problem.objective.sizes[-1]:
        raise ValueError(
            f"Too few rows: fraction={fraction} draws {sample_size} of {row_count} rows, which "
            f"models larger than {max(max_size, 0)} fit exactly. Use a lower max_size, a higher "
            "fraction, or ridge=0.1."
        )
    entropy = np.random.SeedSequence(seed).entropy

    def draw_sample(index: int) -> Sample:
        rng = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(index,)))
        return Sample(rng.permutation(row_count)[:sample_size])

    return count, draw_sample
