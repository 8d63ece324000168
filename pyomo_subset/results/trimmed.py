"""The result of a trimmed regression: a Fit on the kept rows, and the row partition."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pyomo_subset.data.dataset import Dataset
from pyomo_subset.errors import format_names
from pyomo_subset.problem.aliasing import find_null_space
from pyomo_subset.problem.criteria import CriterionLike, compute_size_penalties, get_criterion_name
from pyomo_subset.problem.design import Design, LeastSquares, compress_design
from pyomo_subset.problem.objective import compute_log_loss, invert_log_loss
from pyomo_subset.problem.trimmed import TrimmedProblem
from pyomo_subset.results.fit import Fit, collect_fit_fields
from pyomo_subset.results.rows import record_checksums
from pyomo_subset.results.solution import RunSummary, TrimmedSolution


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TrimmedFit(Fit):
    """A Fit with outliers trimmed. `n`, `rss`, `tss` and `value` are over the kept rows.

    `bound` is `value` with `rss_bound` in place of `rss`.

    Attributes:
        kept: A boolean for each row given; False for outliers and for dropped rows.
        outliers: The labels of the trimmed rows.
        stored_residuals: The `residuals` at the time of the fit; None in a saved file.
        trimmed_levels: For each factor that has any, the levels whose rows were all trimmed.
        rss_bound: A lower bound on the RSS of any feasible fit of `n` rows; None if not proved.
    """

    kept: np.ndarray
    outliers: pd.Index
    stored_residuals: pd.Series | None = None
    trimmed_levels: Mapping[Hashable, list[Hashable]]
    rss_bound: float | None = None

    @cached_property
    def residuals(self) -> pd.Series:
        """The response minus the prediction for every complete row, by label.

        It is NaN where the kept rows do not determine the prediction.
        """
        return super().residuals if self.stored_residuals is None else self.stored_residuals

    def _compute_means(self, dataset: Dataset, matrix: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            means = self._compute_linear_predictor(matrix)
            if self.null_space:
                is_trimmed = ~self._get_fitted_mask(dataset)
                means[is_trimmed & self.null_space.find_inestimable_rows(matrix)] = np.nan
        return means

    def _get_fitted_mask(self, dataset: Dataset) -> np.ndarray:
        has_dropped_rows = dataset.row_mask is not None and len(dataset.row_mask) == len(self.kept)
        return self.kept[dataset.row_mask] if has_dropped_rows else self.kept

    def facts(self) -> dict[str, str]:
        """Return the summary's header fields, by label."""
        lines = super().facts()
        lines["Rows"] = f"{self.n} kept of {self.n + len(self.outliers)}"
        lines["Outliers"] = format_names(self.outliers.tolist()) or "none"
        if self.trimmed_levels:
            levels = (
                f"{name}: {format_names(factor_levels)}"
                for name, factor_levels in self.trimmed_levels.items()
            )
            lines["Wholly trimmed"] = "; ".join(levels)
        return lines

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as built-in lists, dicts, strings and numbers."""
        values = super().to_dict()
        values["residuals"] = values.pop("stored_residuals")
        return values


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class DCFit(TrimmedFit):
    """The last iterate of the DC algorithm.

    Attributes:
        history: The penalised objective at the start and after each iteration.
        converged: Whether the convergence criterion was met.
        rho: The penalty's weight.
    """

    history: np.ndarray
    converged: bool
    rho: float

    @property
    def iterations(self) -> int:
        """The number of iterations."""
        return len(self.history) - 1

    def facts(self) -> dict[str, str]:
        """Return the summary's header fields, by label."""
        lines = super().facts()
        lines.pop("Coefficients", None)
        convergence = "converged" if self.converged else "NOT converged"
        lines["Iterations"] = f"{self.iterations}, {convergence}; rho = {self.rho:.6g}"
        return lines


def compress_kept_rows(dataset: Dataset, rows: np.ndarray, columns: np.ndarray) -> Design:
    """Return the Design of the row mask `rows` and the column indices `columns`."""
    X = dataset.X if len(columns) == dataset.X.shape[1] else dataset.X[:, columns]
    weights = None if dataset.weights is None else dataset.weights[rows]
    return compress_design(X[rows], dataset.y[rows], weights, dataset.intercept)


def create_trimmed_solution(
    problem: TrimmedProblem,
    selected: np.ndarray,
    kept: np.ndarray,
    coefficients: tuple[np.ndarray, float] | None = None,
    drop_redundant: bool = False,
    design: Design | None = None,
) -> TrimmedSolution:
    """Return the solution on the masks `selected` and `kept`: by QR, or at `coefficients`.

    `design` is the Design of those masks, if the caller has it.
    """
    dataset, columns = problem.dataset, problem.get_columns(selected)
    design = design or compress_kept_rows(dataset, kept, columns)
    size = design.rank
    if size < len(columns):
        # Trimming never changes a size, so it is the rank on all rows.
        ranks = problem.compute_ranks(selected)
        size = ranks.compute_size(selected)
        if drop_redundant:
            selected = ranks.drop_redundant_terms(selected, problem.constraints)
            columns = problem.get_columns(selected)
            design = compress_kept_rows(dataset, kept, columns)
    slopes, intercept, min_rss = design.refit_coefficients(np.arange(len(columns)))
    fit = LeastSquares(np.zeros(len(dataset.schema.columns)), intercept, min_rss)
    fit.coef[columns] = slopes
    if coefficients is not None and not np.array_equal(
        np.append(*coefficients), np.append(*fit[:2])
    ):
        rss = design.compute_rss(coefficients[0][columns], coefficients[1])
        fit = LeastSquares(*coefficients, rss)
    value = -math.inf if design.is_exact_fit(fit.rss) else compute_log_loss(design.n, fit.rss)
    is_least_squares = fit.rss <= min_rss * (1 + 1e-12)
    return TrimmedSolution(selected, fit, size, value, is_least_squares, kept=kept, design=design)


def collect_trimmed_fields(
    problem: TrimmedProblem,
    solution: TrimmedSolution,
    summary: RunSummary,
    bound: float | None = None,
    criterion: CriterionLike = "aic",
    is_constrained: bool = False,
) -> dict[str, Any]:
    """Return the fields of a TrimmedFit; `bound` is on the solution's value, which has no penalty.

    If a model's constraints decide the coefficients, none is NaN.
    """
    dataset, design, rows, size = problem.dataset, solution.design, solution.kept, solution.size
    columns = problem.get_columns(solution.selected)
    record_checksums(dataset, columns)
    null_space = None if is_constrained else find_null_space(design, np.arange(len(columns)))
    penalties = compute_size_penalties(
        criterion, design.n, problem.total_cost, design.intercept, size
    )
    kept = rows
    if dataset.row_mask is not None:
        kept = dataset.row_mask.copy()
        kept[dataset.row_mask] = rows
    with np.errstate(over="ignore", invalid="ignore"):
        residuals = dataset.y - solution.fit.intercept - dataset.X @ solution.fit.coef
        if null_space is not None:
            trimmed = np.flatnonzero(~rows)
            inestimable = null_space.find_inestimable_rows(dataset.X[trimmed][:, columns])
            residuals[trimmed[inestimable]] = np.nan
    fields = collect_fit_fields(dataset, design, solution, null_space, summary)
    if bound is not None:
        fields["bound"] = min(bound, solution.value) + float(penalties[size])
        fields["rss_bound"] = min(float(invert_log_loss(design.n, bound)), solution.fit.rss)
    penalty = float(penalties[size])
    return fields | {
        "value": solution.value + penalty,
        "trace_points": tuple(
            point._replace(incumbent=point.incumbent + penalty, bound=point.bound + penalty)
            for point in summary.trace_points
        ),
        "criterion": get_criterion_name(criterion),
        "dataset": dataset,
        "selection": "they do not account for trimming rows; use best_subset",
        "kept": kept,
        "outliers": dataset.rows.take((~rows).nonzero()[0]),
        "stored_residuals": pd.Series(residuals, dataset.rows, name="residual", copy=False),
        "trimmed_levels": _find_trimmed_levels(dataset, rows),
    }


def _find_trimmed_levels(dataset: Dataset, rows: np.ndarray) -> dict[Hashable, list[Hashable]]:
    """Return each factor's levels that have no row in `rows`; all-zero dummies are the baseline."""
    trimmed_levels = {}
    for variable_index, variable in enumerate(dataset.schema.variables):
        if variable.levels is None:
            continue
        has_kept_rows, is_baseline = {}, rows.copy()
        for column, parts in enumerate(dataset.schema.column_components):
            if len(parts) == 1 and parts[0][0] == variable_index:
                is_present = (dataset.X[:, column] != 0) & rows
                has_kept_rows[parts[0][1]] = is_present.any()
                is_baseline &= ~is_present
        has_kept_baseline = len(has_kept_rows) == 0 or is_baseline.any()
        levels = [
            level
            for k, level in enumerate(variable.levels)
            if not has_kept_rows.get(k, has_kept_baseline)
        ]
        if levels:
            trimmed_levels[variable.name] = levels
    return trimmed_levels
