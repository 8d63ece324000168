"""`average_models` and its result."""

import math
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyomo_subset.analysis.averaging.glm import GLMAverager
from pyomo_subset.analysis.averaging.sums import WeightSums, sum_solutions
from pyomo_subset.analysis.context import AnalysisContext
from pyomo_subset.analysis.reporting import create_table, create_term_series, warn_unproved
from pyomo_subset.problem.criteria import CriterionLike
from pyomo_subset.problem.design import LeastSquares
from pyomo_subset.problem.glm.families import FAMILIES
from pyomo_subset.problem.problem import Problem, SharedOptions
from pyomo_subset.results import report
from pyomo_subset.results.factory import make_fit
from pyomo_subset.results.fit import Fit
from pyomo_subset.results.glm import GLMFit
from pyomo_subset.results.solution import RegressionSolution, RunSummary, create_solution
from pyomo_subset.runtime.options import Status, validate_integer
from pyomo_subset.runtime.precision import OPTIMALITY_TOLERANCE

if TYPE_CHECKING:
    from typing_extensions import Unpack

DEFAULT_TIME_LIMIT = 30.0
# The traversal keeps a square factor for each term: 200 MB at this limit.
_MAX_COLUMNS = 300
_PREDICTION_BLOCK_CELLS = 1 << 20


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ModelAverage:
    """The average of the feasible subsets, weighted by `exp(-value/2)`.

    Attributes:
        models: The best models, as a DataFrame with `selected`, `size`, `value` and `weight`.
        inclusion: By term, the weight of the models that contain it. It is within
            `omitted_weight_bound` of the value over all models.
        coef: The averaged coefficients, with 0 in a model that lacks the term; NaN if a counted
            model leaves it aliased or infinite.
        intercept: The averaged intercept.
        omitted_weight_bound: A proven upper bound on the fraction of the total weight that is in
            the models left out. The weights of the counted models sum to 1.
        status: "optimal" if that bound is within `tolerance` and `models` are proved the best;
            otherwise "time_limit", "interrupted", or "feasible" if rounding error is too large.
        criterion: The criterion's name.
    """

    models: pd.DataFrame
    inclusion: pd.Series
    coef: pd.Series
    intercept: float
    omitted_weight_bound: float
    status: Status
    criterion: str
    # A Fit with the averaged coefficients, and for a GLM `WeightSums.components` relative to it.
    _fit: Fit = field(repr=False)
    _components: np.ndarray | None = field(repr=False)

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the weighted average of the models' predicted means, as `Fit.predict` takes rows.

        `offset` is that of `GLMFit.predict`.
        """
        fit, components = self._fit, self._components
        if not isinstance(fit, GLMFit) or components is None:
            if offset is not None:
                raise ValueError("offset needs family='binomial' or 'poisson'; remove it.")
            return fit.predict(X)
        columns, center = fit.selected_columns, fit.predict_link(X, offset)
        rows, means = fit.schema.encode_rows(X, columns), np.zeros(len(center))
        block_count = min(
            len(components) * len(rows) // _PREDICTION_BLOCK_CELLS + 1, len(components)
        )
        for block in np.array_split(components, block_count):
            predictors = center[:, None] + block[:, 1] + rows @ block[:, 2 + columns].T
            means += FAMILIES[fit.family].compute_mean(predictors) @ block[:, 0]
        return means

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as built-in lists, dicts, strings and numbers."""
        names = ("inclusion", "coef", "intercept", "omitted_weight_bound", "status", "criterion")
        values = {name: getattr(self, name) for name in names}
        values["models"] = self.models.to_dict("records")
        return {name: report.convert_to_builtin(value) for name, value in values.items()}

    def __repr__(self) -> str:
        return (
            f"ModelAverage(criterion={self.criterion!r}, "
            f"omitted_weight_bound={self.omitted_weight_bound:.3g}, status={self.status!r})"
        )

    def __str__(self) -> str:
        inclusion = self.inclusion.to_numpy()[self._fit.schema.term_of_column]
        table = pd.DataFrame({"inclusion": inclusion, "coef": self.coef})
        return (
            f"Average by {self.criterion}; the omitted weight is at most "
            f"{self.omitted_weight_bound:.2%}\nIntercept {self.intercept:.6g}\n\n"
            + table.to_string(formatters=["{:.3f}".format, "{:.6g}".format])
        )


def average_models(
    X: Any,
    y: Any = None,
    criterion: CriterionLike = "aic",
    *,
    tolerance: float = 0.01,
    top: int = 10,
    time_limit: float | None = DEFAULT_TIME_LIMIT,
    threads: int | None = None,
    **options: "Unpack[SharedOptions]",
) -> ModelAverage:
    """Average all feasible subsets by their Akaike or BIC weights, with a bound on the error.

    Args:
        X: As for `best_subset`.
        y: As for `best_subset`.
        criterion: As for `best_subset`. A model's weight is proportional to `exp(-value/2)`.
        tolerance: The fraction of the total weight that may be left out; 0 counts every model.
        top: The number of rows of `models`. It does not limit the average.
        time_limit: Seconds, after which the average so far is returned with its own bound. Ctrl-C
            does the same. There is a default, because each weak term can double the time.
        threads: The number of threads; by default one per core.
        **options: The `SharedOptions`.

    Warns:
        RuntimeWarning: If the run stopped before it met `tolerance`.

    Examples:
        >>> import numpy as np
        >>> import pyomo_subset as ps
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(50, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=50)
        >>> average = ps.average_models(X, y, "bic")
        >>> (average.inclusion > 0.99).tolist(), average.omitted_weight_bound < 0.01
        ([True, False, True, False], True)
    """
    if isinstance(tolerance, bool) or not (isinstance(tolerance, Real) and 0 <= tolerance < 1):
        raise ValueError(f"tolerance must be at least 0 and below 1; got {tolerance!r}.")
    top = validate_integer("top", top, 1)
    context = AnalysisContext.load(X, y, criterion, options, time_limit, threads, _MAX_COLUMNS)
    context = replace(context, problem=_exclude_constant_terms(context.problem))
    problem, best = context.problem, _find_best_solution(context)
    rounding_error = problem.estimate_rounding_error(best.fit)
    if best.value == -math.inf or rounding_error > 1:
        raise ValueError(
            "A model fits the response exactly or to rounding error, so the weights are undefined. "
            "Use best_subset, or give variance or ridge."
        )
    if not problem.term_count:
        sums, is_complete = sum_solutions(problem, [best], best.value, 0.0), True
    elif context.dataset.family:
        sums, is_complete = GLMAverager(context, best, top).compute_sums(tolerance)
    else:
        from pyomo_subset.analysis.averaging.least_squares import LeastSquaresAverager

        sums, is_complete = LeastSquaresAverager(context, best, top).compute_sums(tolerance)
    status = context.combine_statuses([] if is_complete else ["time_limit"])
    if not is_complete:
        warn_unproved(
            status,
            f"the models left out may have up to {sums.omitted_fraction:.2%} of the weight, and "
            "better models than those listed. Raise time_limit, or use 'bic' or max_size",
        )
    elif rounding_error > OPTIMALITY_TOLERANCE:
        status = "feasible"
        warn_unproved(status, f"each value may be off by {rounding_error:.2g}")
    return _create_average(problem, sums, best.value, status)


def _exclude_constant_terms(problem: Problem) -> Problem:
    """Return `problem` without the terms of rank 0, which would only duplicate every model."""
    if problem.costs.all():
        return problem
    constraints = problem.constraints
    is_constant = (problem.costs == 0) & constraints.find_droppable_terms(problem.term_count)
    fixed_out = constraints.fixed_out.union(np.flatnonzero(is_constant).tolist())
    return replace(problem, constraints=replace(constraints, fixed_out=fixed_out))


def _find_best_solution(context: AnalysisContext) -> RegressionSolution:
    if context.allows_batch_search:
        from pyomo_subset.analysis.batch import runner, workspace

        if records := runner.search_all_rows(context.problem, workspace.BEST):
            return create_solution(context.problem, records.selected[0])
    return context.search_best_subset().solutions[0].regressions[0]


def _create_average(
    problem: Problem, sums: WeightSums, reference: float, status: Status
) -> ModelAverage:
    coefficients, terms = sums.coefficients / sums.weight, problem.schema.terms
    selected, averaged = sums.term_weights > 0, LeastSquares(coefficients[1:], coefficients[0], 0.0)
    solution = RegressionSolution(selected, averaged, problem.compute_size(selected), math.nan)
    fit = make_fit(problem, solution, RunSummary(status=status), None, not sums.has_aliased_model)
    reported, components = np.append(fit.intercept, fit.coef.to_numpy()), None
    if isinstance(fit, GLMFit) and sums.components is not None:
        fit, components = (
            replace(fit, separation=None),
            sums.components - np.append(0, coefficients),
        )
        components[:, 0] /= sums.weight
        if sums.is_infinite is not None:
            reported[sums.is_infinite] = math.nan
    values, sizes, masks = zip(*sums.models, strict=True)
    models = {
        "selected": [[terms[term] for term in mask.nonzero()[0].tolist()] for mask in masks],
        "size": np.array(sizes),
        "value": np.array(values),
        "weight": np.exp(-0.5 * (np.array(values) - reference)) / sums.weight,
    }
    inclusion = np.minimum(sums.term_weights / sums.weight, 1.0)
    return ModelAverage(
        models=create_table(models),
        inclusion=create_term_series(problem, inclusion, "inclusion"),
        coef=pd.Series(reported[1:], index=fit.coef.index, name="coef"),
        intercept=float(reported[0]),
        omitted_weight_bound=sums.omitted_fraction,
        status=status,
        criterion=problem.criterion,
        _fit=fit,
        _components=components,
    )
