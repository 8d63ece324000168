"""Fit: one fitted subset, with its status and lower bound."""

import copy
import math
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from numbers import Real
from os import PathLike
from typing import Any, Protocol

import numpy as np
import pandas as pd

from pyomo_subset.data.dataset import Dataset
from pyomo_subset.data.schema import Schema
from pyomo_subset.errors import format_names
from pyomo_subset.problem.aliasing import NullSpace
from pyomo_subset.problem.design import Design, LeastSquares
from pyomo_subset.problem.problem import Problem, load_search_inputs
from pyomo_subset.results import report
from pyomo_subset.results.rows import read_columns
from pyomo_subset.results.solution import RegressionSolution, RunSummary
from pyomo_subset.results.statsmodels_export import fit_statsmodels
from pyomo_subset.results.storage.document import save_fit
from pyomo_subset.results.trace import create_trace_table
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import Status
from pyomo_subset.runtime.progress import TracePoint

_STATUS_DESCRIPTIONS = {
    "optimal": "optimal (proved)",
    "time_limit": "time limit reached; not proved",
    "node_limit": "node limit reached; not proved",
    "interrupted": "interrupted; not proved",
    "feasible": "feasible; not proved",
    "stale": "stale; the model has changed",
}
_INTERNAL_FIELDS = (
    "schema",
    "basic_fit",
    "null_space",
    "trace_points",
    "separation",
    "dataset",
    "selection",
)


class Selection(Protocol):
    """A picklable record of the search that chose a Fit, which a later layer implements."""

    def compute_intervals(
        self, estimates: dict[int, float], level: float, deadline: Deadline
    ) -> np.ndarray:
        """Return a row with the lower limit, upper limit and p-value of each of the `estimates`.

        Their keys are column indices, or -1 for the intercept.
        """


class _CoefficientField:
    """A required field that accepts an array, and converts it to a Series on the first read.

    The Series and its index take longer to create than all other fields together.
    """

    def __set__(self, fit: "Fit", coef: Any) -> None:
        vars(fit)["coef"] = coef

    def __get__(self, fit: "Fit | None", owner: type) -> pd.Series:
        if fit is None:
            raise AttributeError("coef has no default.")
        if isinstance(coef := vars(fit)["coef"], np.ndarray):
            vars(fit)["coef"] = pd.Series(coef, fit.schema.column_index, name="coef", copy=False)
        return vars(fit)["coef"]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Fit:
    """A fitted subset, in the user's names and units.

    Attributes:
        selected: The selected terms, in the data's order.
        coef: A coefficient for every encoded column; 0 where its term is not selected, and NaN
            where it is `aliased`.
        intercept: The intercept; 0 if none was fitted, and NaN if the data do not determine it.
        rss: The (weighted) residual sum of squares.
        value: `n log(rss/n) + penalty(size)`; `-inf` for an exact fit. `ridge` adds its term to
            the RSS here, and `variance` replaces the logarithm by `rss/variance`.
        bound: A lower bound on the value of every feasible subset; None if none is proved.
        status: `"optimal"` (proved), `"time_limit"`, `"node_limit"`, `"interrupted"` or
            `"feasible"` (no proof); from `read_fit`, `"stale"` if it violates a changed model.
        size: The rank of the selected terms' columns beyond the intercept.
        n: The number of rows fitted.
        tss: The RSS of the empty model.
        has_intercept: Whether an intercept was fitted.
        criterion: The name of the criterion that `value` is in.
        ridge: The weight of the ridge term.
        variance: The error variance or dispersion that divides the loss in `value`, if one does.
        solver: The name of the solver or algorithm that found the fit.
        formulation: The formulation that a Pyomo solver was given.
        link: The constraint type that links coefficients to their binaries.
        cuts: The names of the cuts that strengthened the formulation.
        message: Why a solver's claim of optimality was not accepted.
        nodes: Branch-and-bound nodes visited.
        rounds: The number of solver runs.
        seconds: Wall time of the whole call.
        build_time: The part of it spent preparing the data and the model.
        solve_time: The part of it spent searching.
        variable_count: The number of variables that a Pyomo solver received.
        constraint_count: The number of constraints that it received.
        least_squares: False if constraints or the objective changed the coefficients.
        dropped: The labels of the incomplete rows that were dropped.
        missing: The number of missing values in each variable.
        cv: From `cross_validate_size`, the held-out loss by size.
        dataset: The encoded training data, which may share memory with the caller's. It is None
            for a Block that keeps no rows, and after saving or pickling; see `attach_data`.
        selection: What `compute_intervals` conditions on, or the reason why it cannot.
    """

    selected: list[Hashable]
    coef: pd.Series = _CoefficientField()
    intercept: float
    rss: float
    value: float
    bound: float | None = None
    status: Status
    size: int
    n: int
    tss: float
    has_intercept: bool
    criterion: str
    ridge: float = 0.0
    variance: float | None = None
    solver: str | None = None
    formulation: str | None = None
    link: str | None = None
    cuts: tuple[str, ...] = ()
    message: str | None = None
    nodes: int | None = None
    rounds: int = 1
    seconds: float | None = None
    build_time: float | None = None
    solve_time: float | None = None
    variable_count: int | None = None
    constraint_count: int | None = None
    trace_points: tuple[TracePoint, ...] = ()
    least_squares: bool = True
    dropped: pd.Index = field(default_factory=lambda: pd.Index([]))
    missing: Mapping[Hashable, int] = field(default_factory=dict)
    cv: pd.DataFrame | None = None
    schema: Schema
    basic_fit: LeastSquares
    null_space: NullSpace | None = None
    dataset: Dataset | None = None
    selection: Selection | str | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields without the training data, which a pickle must not carry along."""
        return {item.name: getattr(self, item.name) for item in fields(self)} | {"dataset": None}

    def __copy__(self) -> "Fit":
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fit":
        state = copy.deepcopy(self.__getstate__(), memo)
        state["dataset"] = self.dataset
        return replace(self, **state)

    @property
    def gap(self) -> float | None:
        """`value - bound`: the absolute optimality gap, in criterion points."""
        if self.bound is None:
            return None
        return 0.0 if self.value <= self.bound else self.value - self.bound

    @property
    def trace(self) -> pd.DataFrame:
        """The `incumbent` value, `bound` and `nodes` over `time`, in seconds since the call.

        It is empty if no search ran, or if this Block's loss was not the objective.
        """
        return create_trace_table(self.trace_points)

    @property
    def r2(self) -> float:
        """The fraction of `tss` that the fit explains."""
        return 1 - self.rss / self.tss if self.tss > 0 else math.nan

    @property
    def adj_r2(self) -> float:
        """The usual adjusted R2."""
        degrees_of_freedom = self.n - self.has_intercept
        if degrees_of_freedom <= self.size:
            return math.nan
        return 1 - (1 - self.r2) * degrees_of_freedom / (degrees_of_freedom - self.size)

    @property
    def selected_columns(self) -> np.ndarray:
        """The indices in `coef` of the selected terms' columns."""
        selected_terms = set(self.selected)
        is_selected = np.array([term in selected_terms for term in self.schema.terms], dtype=bool)
        return np.flatnonzero(is_selected[self.schema.term_of_column])

    @property
    def aliased(self) -> list[Hashable]:
        """The selected columns whose coefficients the data do not determine."""
        return self.coef.index[self.coef.isna()].tolist()

    @property
    def basic_coef(self) -> pd.Series:
        """A basic solution: `coef` with finite, non-unique values for the aliased columns."""
        return pd.Series(self.basic_fit.coef, index=self.coef.index, name="coef")

    @property
    def basic_intercept(self) -> float:
        """The intercept that corresponds to `basic_coef`."""
        return self.basic_fit.intercept

    @cached_property
    def fitted_values(self) -> pd.Series:
        """The predicted mean of each fitted row, by label.

        Raises:
            ValueError: If the Fit has no data, or they were modified in place after the fit.
        """
        dataset, matrix = self._read_rows()
        return pd.Series(self._compute_means(dataset, matrix), dataset.rows, name="fitted")

    @cached_property
    def residuals(self) -> pd.Series:
        """The response minus `fitted_values`, by label."""
        dataset, matrix = self._read_rows()
        residuals = dataset.y - self._compute_means(dataset, matrix)
        return pd.Series(residuals, dataset.rows, name="residual")

    @cached_property
    def deviance_residuals(self) -> pd.Series:
        """The signed square root of each row's weighted squared residual, or of its deviance."""
        dataset, matrix = self._read_rows()
        losses = self._compute_losses(dataset, matrix)
        losses *= 1.0 if dataset.weights is None else dataset.weights
        values = np.copysign(np.sqrt(losses), dataset.y - self._compute_means(dataset, matrix))
        return pd.Series(values, dataset.rows, name="deviance_residual")

    def _read_rows(self) -> tuple[Dataset, np.ndarray]:
        """Return the unmodified training data, and a dense copy of their selected columns."""
        if self.dataset is None:
            raise ValueError(
                "This Fit has no training rows: a Block, a saved file and a pickle keep none. "
                "Supply X and y with fit = fit.attach_data(X, y), or use fit.predict(X)."
            )
        return self.dataset, read_columns(self.dataset, self.selected_columns)

    def _compute_linear_predictor(self, rows: np.ndarray) -> np.ndarray:
        return rows @ self.basic_fit.coef[self.selected_columns] + self.basic_intercept

    def _compute_means(self, dataset: Dataset, matrix: np.ndarray) -> np.ndarray:
        return self._compute_linear_predictor(matrix)

    def _compute_losses(self, dataset: Dataset, matrix: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return (dataset.y - self._compute_means(dataset, matrix)) ** 2

    def _get_fitted_mask(self, dataset: Dataset) -> np.ndarray:
        """Return a mask of the rows of `dataset` that count in `rss`."""
        return np.ones(len(dataset.y), dtype=bool)

    def attach_data(self, X: Any, y: Any = None, **options: Any) -> "Fit":
        """Return a copy of this Fit that shares its training data again, for the residuals.

        The arguments are those of the original call, with any options that describe the data,
        such as `weights`, `offset` and `categorical`.

        Raises:
            ValueError: If the data do not reproduce the Fit's columns, row count and `rss`.

        Examples:
            >>> import pickle
            >>> import pyomo_subset as ps
            >>> X, y = {"a": [1, 2, 3, 4]}, [2.0, 4.5, 5.5, 8.0]
            >>> fit = pickle.loads(pickle.dumps(ps.best_subset(X, y)))
            >>> fit.attach_data(X, y).residuals.round(2).tolist()
            [-0.15, 0.45, -0.45, 0.15]
        """
        defaults = {
            "intercept": self.has_intercept,
            "exclude": self.schema.excluded,
            "family": getattr(self, "family", None),
            "offset": self.schema.offset_column,
        }
        dataset = load_search_inputs(X, y, defaults | options, None, lambda _: True)[0]
        row_mask = self._get_fitted_mask(dataset)
        if dataset.schema.columns != self.schema.columns:
            difference = f"their columns are {format_names(dataset.schema.columns)}"
        elif row_mask.sum() != self.n or len(row_mask) != len(dataset.y):
            difference = f"they have {len(dataset.y):,} complete rows"
        else:
            fit = replace(self, dataset=dataset)
            rss = float(np.sum(fit.deviance_residuals.to_numpy()[row_mask] ** 2))
            # The second term is the rounding error of an exact fit, or of a separated one.
            if abs(rss - self.rss) <= 1e-6 * self.rss + 1e-10 * self.tss + 1e-20:
                return fit
            difference = f"they give rss {rss:.8g} instead of {self.rss:.8g}"
        raise ValueError(
            f"X and y are not this Fit's training data: {difference}. Pass the data and options "
            "of the original call, such as weights."
        )

    def to_statsmodels(self) -> Any:
        """Return the selected model as fitted statsmodels results: OLS, WLS or GLM, with names.

        Their standard errors, p-values and intervals ignore selection, and are too optimistic;
        `compute_intervals` gives valid ones. A trimmed fit gives the model of its kept rows.

        Raises:
            ValueError: If statsmodels would report other coefficients: under `ridge`, constraints,
                aliasing or separation.

        Examples:
            >>> import pyomo_subset as ps
            >>> fit = ps.best_subset({"a": [1, 2, 3, 4]}, [2.0, 4.5, 5.5, 8.0])
            >>> fit.to_statsmodels().params.round(2).to_dict()
            {'const': 0.25, 'a': 1.9}
        """
        if reason := self._find_export_rejection_reason():
            raise ValueError(f"statsmodels cannot reproduce this Fit: {reason}.")
        dataset, matrix = self._read_rows()
        coef, row_mask = self.coef.iloc[self.selected_columns], self._get_fitted_mask(dataset)
        return fit_statsmodels(dataset, matrix, coef, self.intercept, row_mask, self.variance)

    def _find_export_rejection_reason(self) -> str | None:
        if self.ridge:
            return "ridge shrinks its coefficients; fit again without ridge"
        if not self.least_squares:
            return "constraints or a penalty set its coefficients; refit its terms with include"
        if self.aliased or self.size < len(self.selected_columns):
            names = format_names(self.aliased or self.selected)
            return f"{names} have aliased coefficients; exclude a redundant term, or merge levels"
        if not (self.size or self.has_intercept):
            return "it has no coefficient and no intercept"
        return None

    def compute_intervals(
        self, level: float = 0.95, *, intercept: bool = False, time_limit: float | None = None
    ) -> pd.DataFrame:
        """Return confidence intervals that are valid given that this model was selected.

        The table has a row for each selected column, with its `estimate`, `lower` and `upper`
        limits, and the selective `p_value` of a zero coefficient; NaN if it is aliased. It assumes
        independent normal errors, whose variance is `variance` or is estimated from all columns.

        Args:
            level: The coverage of each interval, between 0 and 1.
            intercept: Add a first row for the intercept, if one was fitted.
            time_limit: Seconds for the searches, of which each coefficient needs about ten.

        Raises:
            ValueError: Unless this is a proved least-squares optimum of `best_subset`,
                `best_subsets` or `subset_path`.
            TimeoutError: If `time_limit` expires.

        Examples:
            >>> import numpy as np
            >>> import pyomo_subset as ps
            >>> rng = np.random.default_rng(0)
            >>> X = rng.normal(size=(50, 4))
            >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=50)
            >>> ps.best_subset(X, y, "bic").compute_intervals().round(2)
               estimate  lower  upper  p_value
            0      2.96   2.57   3.34      0.0
            2     -1.96  -2.31  -1.60      0.0
        """
        deadline = Deadline(time_limit)
        if not (isinstance(level, Real) and 0 < level < 1):
            raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level!r}.")
        selection = self._get_selection()
        columns = self.selected_columns
        estimates = {-1: self.intercept} if intercept and self.has_intercept else {}
        names = ["(intercept)"] * len(estimates) + self.coef.index[columns].tolist()
        estimates |= zip(columns.tolist(), self.coef.iloc[columns].tolist(), strict=True)
        table = np.full((len(names), 4), math.nan)
        table[:, 0] = list(estimates.values())
        if estimable := {key: value for key, value in estimates.items() if not math.isnan(value)}:
            rows = selection.compute_intervals(estimable, float(level), deadline)
            table[~np.isnan(table[:, 0]), 1:] = rows
        index = pd.Index(names, tupleize_cols=False)
        return report.TextTable(table, index, ["estimate", "lower", "upper", "p_value"])

    def _get_selection(self) -> Selection:
        if isinstance(self.selection, str):
            reason = self.selection
        elif self.selection is None:
            reason = (
                "it does not record how it was chosen, as with a Block, cross-validation or a "
                "saved file; call best_subset on the data"
            )
        elif self.status != "optimal":
            reason = f"its status is {self.status!r}; they need a proved optimum"
        else:
            return self.selection
        raise ValueError(f"This Fit has no selective intervals: {reason}.")

    def predict(self, X: Any) -> np.ndarray:
        """Predict new rows. A table's columns are matched by name; only selected ones are read.

        Warns:
            RuntimeWarning: If a prediction depends on an aliased coefficient; it is then NaN.
        """
        return self._predict_encoded(self.schema.encode_rows(X, self.selected_columns))

    def _predict_encoded(self, rows: np.ndarray) -> np.ndarray:
        """Return the linear predictor of `rows`, which hold the selected columns."""
        predictions = self._compute_linear_predictor(rows)
        if self.null_space and (inestimable := self.null_space.find_inestimable_rows(rows)).any():
            predictions[inestimable] = math.nan
            message = (
                f"{inestimable.sum()} of {len(rows)} predictions are NaN, first at position "
                f"{inestimable.argmax()}: no fitted row has such a combination of values, so they "
                f"depend on the aliased coefficients {format_names(self.aliased)}."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return predictions

    def expression(self, x: Any) -> Any:
        """Return the prediction at `x[name]`, which may be Pyomo variables, with constant slopes.

        Raises:
            ValueError: If the prediction may depend on an aliased coefficient.
        """
        columns = self.selected_columns
        slopes = self.basic_fit.coef[columns].tolist()
        values = self.schema.encode_point(x, columns)
        if self.null_space:
            row = np.array([value if isinstance(value, Real) else math.nan for value in values])
            row = np.where(self.null_space.aliased, row, 0.0)
            rows = _span_symbolic_bases(row, self.schema.find_partitions_of_unity(columns))
            if np.isnan(rows).any() or self.null_space.find_inestimable_rows(rows).any():
                raise ValueError(
                    f"The prediction at x may depend on the aliased coefficients "
                    f"{format_names(self.aliased)}. Give those columns values that the fitted rows "
                    "combine, or exclude a redundant term and fit again."
                )
        pairs = zip(slopes, values, strict=True)
        return self.basic_intercept + sum(slope * value for slope, value in pairs)

    def facts(self) -> dict[str, str]:
        """Return the summary's header fields, as text by label."""
        return _format_summary_fields(self)

    def summary(self) -> str:
        """Return the fit as text. It has no p-values, which selection invalidates."""
        return report.UnquotedText(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as built-in lists, dicts, strings and numbers."""
        names = [item.name for item in fields(self) if item.name not in _INTERNAL_FIELDS]
        names += ["gap", "r2", "adj_r2", "aliased"]
        return {name: report.convert_to_builtin(getattr(self, name)) for name in names}

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit, without training rows, to a JSON file that `load_fit` reads."""
        save_fit(self, path)

    def _format_coefficients(self) -> list[tuple[str, str]]:
        rows = [("(intercept)", self.intercept)] if self.has_intercept else []
        rows += self.coef.iloc[self.selected_columns].items()
        return [
            (str(name), "aliased" if np.isnan(value) else f"{value:.6g}") for name, value in rows
        ]

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(selected={self.selected}, {self.criterion}={self.value:.6g}, "
            f"status={self.status!r})"
        )

    def __str__(self) -> str:
        return report.format_text(self.facts(), self._format_coefficients())

    def _repr_html_(self) -> str:
        return report.format_html(self.facts(), self._format_coefficients())


def _format_summary_fields(fit: Fit) -> dict[str, str]:
    """Return the status, criterion, bound and goodness of fit, as text by label."""
    summary_fields = {"Status": _STATUS_DESCRIPTIONS[fit.status]}
    if fit.message:
        summary_fields["Reason"] = fit.message
    if fit.schema.response is not None:
        summary_fields["Response"] = str(fit.schema.response)
    exact_fit_note = " (an exact fit)" if fit.value == -np.inf else ""
    summary_fields["Criterion"] = f"{fit.criterion} = {fit.value:.4f}{exact_fit_note}"
    if fit.bound is not None and fit.status != "optimal":
        meaning = (
            f"no subset is better by more than {fit.gap:.4g} criterion points"
            if fit.bound > -math.inf
            else "a better subset may exist, by any margin"
        )
        summary_fields["Bound"] = f"{fit.bound:.4f} (gap {fit.gap:.4f}): {meaning}"
    summary_fields["Selected"] = (
        f"{len(fit.selected)} of {len(fit.schema.terms)} terms, size {fit.size}"
    )
    if fit.cv is not None:
        loss, error = fit.cv.loc[fit.size, ["loss", "standard_error"]]
        summary_fields["Validation"] = f"held-out loss {loss:.6g}, standard error {error:.3g}"
    summary_fields["Rows"] = str(fit.n)
    if len(fit.dropped):
        missing_counts = ", ".join(f"{name} ({count})" for name, count in fit.missing.items())
        summary_fields["Dropped"] = f"{len(fit.dropped)} incomplete rows; missing: {missing_counts}"
    summary_fields["Fit"] = f"RSS {fit.rss:.6g}, R2 {fit.r2:.4f}, adjusted R2 {fit.adj_r2:.4f}"
    if fit.aliased:
        summary_fields["Aliased"] = "the data determine some coefficients only in combination"
    if not fit.least_squares:
        summary_fields["Coefficients"] = "set by the surrounding model, not least squares"
    if fit.schema.response_levels:
        summary_fields["Note"] = (
            "the response has two values; for a logistic regression, set family='binomial'"
        )
    run_details = [
        fit.solver,
        fit.formulation and f"{fit.formulation} formulation",
        None if fit.nodes is None else f"{fit.nodes:,} nodes",
        None if fit.seconds is None else f"{fit.seconds:.3f} s",
    ]
    if any(run_details):
        summary_fields["Solved by"] = ", ".join(detail for detail in run_details if detail)
    return summary_fields


def collect_fit_fields(
    source: Problem | Dataset,
    design: Design,
    solution: RegressionSolution,
    null_space: NullSpace | None,
    summary: RunSummary,
) -> dict[str, Any]:
    """Return the fields that every Fit subclass derives from `solution` on `design`."""
    schema, fit = source.schema, solution.fit
    coef, intercept = fit.coef.copy(), fit.intercept
    if null_space is not None:
        columns = np.flatnonzero(solution.selected[schema.term_of_column])
        coef[columns[null_space.aliased]] = math.nan
        if null_space.find_inestimable_rows(np.zeros((1, len(columns))))[0]:
            intercept = math.nan
    return {
        "selected": [schema.terms[term] for term in solution.selected.nonzero()[0].tolist()],
        "coef": coef,
        "intercept": intercept,
        "rss": fit.rss,
        "size": solution.size,
        "n": design.n,
        "tss": design.tss,
        "has_intercept": design.intercept,
        "least_squares": solution.is_least_squares,
        "dropped": source.dropped,
        "missing": source.missing,
        "schema": schema,
        "basic_fit": fit,
        "null_space": null_space,
        **vars(summary),
    }


def _span_symbolic_bases(row: np.ndarray, partitions: list[list[int]]) -> np.ndarray:
    """Return rows whose affine span holds `row` at any values of its NaN `partitions` of unity."""
    symbolic = [positions for positions in partitions if np.isnan(row[positions]).all()]
    rows = np.tile(row, (1 + sum(map(len, symbolic)), 1))
    start = 1
    for positions in symbolic:
        rows[:, positions] = 1 / len(positions)
        rows[start : start + len(positions), positions] = np.eye(len(positions))
        start += len(positions)
    return rows
