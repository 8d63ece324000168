"""A sample of the rows: its own encoding, and the loss of its models on the held-out rows."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyomo_subset.data.dataset import Dataset
from pyomo_subset.data.input.columns import ColumnValues, read_column
from pyomo_subset.data.request import build_specification
from pyomo_subset.data.schema import normalize_names
from pyomo_subset.data.uncopied import is_sparse_matrix
from pyomo_subset.data.variables import RegressionVariable, build_matrix
from pyomo_subset.problem.aliasing import find_null_space
from pyomo_subset.problem.glm.families import FAMILIES
from pyomo_subset.problem.problem import Problem
from pyomo_subset.results.solution import BackendResult, RegressionSolution
from pyomo_subset.runtime.options import Status

# Under separation, a held-out row's deviance is infinite. Predicted means are therefore kept within
# this factor of the range of the response.
_MEAN_MARGIN = 1e-5


class Sample(NamedTuple):
    """Indices of the Dataset's rows. Those in `train` may repeat."""

    train: np.ndarray
    test: np.ndarray = np.arange(0)


class SampleSelection(NamedTuple):
    """A sample's best subset, or that of each size, with their losses on its held-out rows.

    `result` is the general search's; it is None if the batch search proved the subsets.
    """

    sizes: np.ndarray
    selected: np.ndarray
    test_losses: np.ndarray
    result: BackendResult | None = None

    @property
    def statuses(self) -> Sequence[Status]:
        """The status of each subset."""
        return self.result.statuses if self.result else ["optimal"] * len(self.sizes)


def read_table(X: Any, y: Any, options: Mapping[str, Any]) -> pd.DataFrame:
    """Return the input table of an entry point's valid arguments, with all of its rows."""
    y = y if options.get("data") is None else options["data"]
    return build_specification(X, y, {}, normalize_names(options.get("exclude"))).table


class SampleEncoder:
    """Encodes all rows with the knots, means and scales of a sample, and the levels of all rows."""

    def __init__(self, dataset: Dataset, X: Any, y: Any, options: Mapping[str, Any]) -> None:
        self._dataset, variables = dataset, dataset.schema.variables
        self._refitted = {
            index: variable
            for index, variable in enumerate(variables)
            if variable.expression and variable.expression.state and variable.levels is None
        }
        if self._refitted:
            table, mask = read_table(X, y, options), dataset.row_mask
            table = table if mask is None else table[mask]
            names = dataset.schema.get_input_names(range(dataset.X.shape[1]))
            self._columns = {name: read_column(name, table[name]) for name in names}
            self._values = dict(enumerate(v.encode_columns(self._columns) for v in variables))

    @property
    def is_shared(self) -> bool:
        """Whether every sample has the Dataset's own encoding."""
        return not self._refitted

    def encode_sample(self, sample: Sample) -> tuple[Dataset, Any]:
        """Return the Dataset of the training rows, and the matrix of the held-out rows."""
        dataset, rows = self._dataset, sample.train
        X: Any = dataset.X
        if self._refitted:
            values = dict(self._values)
            for index, variable in self._refitted.items():
                # A sample may have too few distinct values to fit a transform on.
                with contextlib.suppress(ValueError):
                    values[index] = _refit_variable(variable, self._columns, rows)
            X = build_matrix(values, dataset.schema.column_components, len(X))
        training_data = replace(
            dataset,
            X=X[rows],
            y=dataset.y[rows],
            weights=None if dataset.weights is None else dataset.weights[rows],
            offset=None if dataset.offset is None else dataset.offset[rows],
            rows=dataset.rows[rows],
        )
        return training_data, X[sample.test]


def _refit_variable(
    variable: RegressionVariable, columns: Mapping[Hashable, ColumnValues], rows: np.ndarray
) -> ColumnValues:
    """Return the values on all `columns` of a copy of `variable` that is fitted on `rows`."""
    assert variable.expression is not None
    inputs: dict[Hashable, Any] = {name: columns[name] for name in variable.inputs}
    unfitted = replace(variable, expression=variable.expression.copy_unfitted())
    fitted, _ = unfitted.fit_encoding({name: column[rows] for name, column in inputs.items()})
    try:
        values = fitted.encode_columns(inputs)
    except ValueError:
        # A spline that does not extrapolate keeps its value at the nearest end of its range.
        for name, column in inputs.items():
            if isinstance(column, np.ndarray):
                inputs[name] = column.clip(column[rows].min(), column[rows].max())
        values = fitted.encode_columns(inputs)
    if fitted.width != variable.width or not np.isfinite(np.asarray(values)).all():
        raise ValueError(f"{variable.name!r} cannot be fitted on these rows.")
    return values


def predict_held_out(
    problem: Problem, solution: RegressionSolution, training_X: Any, test_X: Any
) -> np.ndarray:
    """Return the linear predictor of `test_X`, without an offset.

    If a row's prediction is not estimable, as for a level that the training rows lack, the
    undetermined terms take their training means. That does not depend on the order of the levels.
    """
    columns = problem.get_columns(solution.selected)
    rows = _select_dense_columns(test_X, columns)
    null_space = find_null_space(problem.design, columns) if solution.size < len(columns) else None
    if null_space and (is_inestimable := null_space.find_inestimable_rows(rows)).any():
        is_replaced = _find_linked_columns(problem, columns, null_space.aliased)
        means = null_space.column_means
        if not problem.design.intercept:
            means = _select_dense_columns(training_X, columns).mean(axis=0)
        rows = np.where(np.outer(is_inestimable, is_replaced), means, rows)
    return rows @ solution.fit.coef[columns] + solution.fit.intercept


def _select_dense_columns(X: Any, columns: np.ndarray) -> np.ndarray:
    return X[:, columns].toarray() if is_sparse_matrix(X) else X[:, columns]


def _find_linked_columns(problem: Problem, columns: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `mask` over `columns`, extended to all that transitively share a variable with it."""
    components = problem.schema.column_components
    variables = [{index for index, _ in components[column]} for column in columns]
    while True:
        linked = set().union(*(variables[position] for position in np.flatnonzero(mask)))
        extended = np.array([not linked.isdisjoint(indexes) for indexes in variables])
        if (extended == mask).all():
            return mask
        mask = extended


def compute_test_losses(dataset: Dataset, rows: np.ndarray, predictors: np.ndarray) -> np.ndarray:
    """Return the weighted squared error or deviance on `rows` of each row of `predictors`."""
    y, weights = dataset.y[rows], 1.0 if dataset.weights is None else dataset.weights[rows]
    if dataset.family is None:
        return ((predictors - y) ** 2 * weights).sum(axis=1)
    family, mean = FAMILIES[dataset.family], dataset.y.mean()
    upper = dataset.y.max() / _MEAN_MARGIN
    if dataset.family == "binomial":
        upper = 1 - _MEAN_MARGIN * (1 - mean)
    limits = family.compute_link(np.array([_MEAN_MARGIN * mean, upper])).clip(-100, 100)
    predictors = (predictors + (0 if dataset.offset is None else dataset.offset[rows])).clip(
        *limits
    )
    return np.array([(family.compute_deviances(y, eta) * weights).sum() for eta in predictors])
