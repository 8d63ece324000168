"""Input validation and fitted attributes that the estimators share."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from pyomo_subset.data.basis_table import BasisDefinition, extract_inputs, get_derived_variables
from pyomo_subset.data.input.tables import (
    check_row_labels,
    convert_to_dataframe,
    convert_to_matrix,
    convert_to_vector,
    get_row_labels,
    has_column_names,
)
from pyomo_subset.data.new_rows import convert_rows_to_dataframe
from pyomo_subset.errors import format_names
from pyomo_subset.results.fit import Fit


class SubsetEstimator(BaseEstimator):
    """The base class of the estimators, whose parameters are the wrapped function's options."""

    categorical: Any

    def _fit(
        self, function: Callable[..., Fit], X: Any, y: Any, weights: Any, offset: Any = None
    ) -> None:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        data = self._validate_input(X, is_fitting=True)
        check_row_labels(get_row_labels(X, data), y=y, weights=weights, offset=offset)
        options = self.get_params(deep=False)
        options["weights"] = convert_vector("weights", weights, data)
        if offset is not None:
            options["offset"] = convert_vector("offset", offset, data)
        self.fit_ = function(data, self._encode_target(y, data), **options)
        self._is_fitted_on_table = has_column_names(X)
        self._derived_variables = get_derived_variables(data)
        self._inputs = list(self.fit_.schema.inputs)
        if self.fit_.schema.offset_column is not None:
            self._inputs = list((extract_inputs(data) if self._derived_variables else data).columns)
        self._columns = list(data.columns if self._derived_variables else self._inputs)
        slopes = compute_selected_slopes(self.fit_)
        self.coef_ = np.array([slopes.get(name, 0.0) for name in self._columns])
        self.intercept_: Any = self.fit_.intercept

    def _encode_target(self, y: Any, data: Any) -> np.ndarray | None:
        """Return `y` as the floats that the wrapped function fits."""
        if not (has_column_names(y) or hasattr(y, "toarray")) and np.asarray(y).ndim != 1:
            # For scikit-learn's warning about a column vector, and its error for a matrix.
            column_or_1d(y, warn=True)
        return convert_vector("y", y, data)

    def _validate_rows(self, X: Any, **vectors: Any) -> Any:
        """Return the new rows `X`, after checking that pandas `vectors` have their index."""
        check_is_fitted(self)
        data = self._validate_input(X, is_fitting=False)
        check_row_labels(get_row_labels(X, data), **vectors)
        if self.fit_.schema.offset_column is not None and not has_column_names(data):
            return pd.DataFrame(convert_to_matrix(data), columns=self._inputs)
        return data

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validate_input(self, X: Any, is_fitting: bool) -> Any:
        """Return a table with the fitted names, or an array validated by scikit-learn."""
        if not is_fitting and self._derived_variables:
            return self._rebuild_basis(X)
        if has_column_names(X) or np.ma.isMaskedArray(X):
            table = convert_to_dataframe(X) if is_fitting else self._select_fitted_columns(X)
            # scikit-learn records only labels that are all strings, and rejects mixed ones.
            is_named = all(isinstance(label, str) for label in table.columns)
            validated_table = table if is_named else table.set_axis(range(table.shape[1]), axis=1)
            validate_data(self, validated_table, reset=is_fitting, skip_check_array=True)
            if is_fitting:
                return table
            return table.set_axis(pd.Index(self._inputs, tupleize_cols=False), axis=1)
        if isinstance(X, list | tuple | np.matrix) and np.ndim(X) == 2:
            X = convert_to_matrix(X)
        has_factors = self.categorical is not None or _contains_text(X)
        return validate_data(
            self,
            X,
            reset=is_fitting,
            # The wide search reads these formats and types without a dense or float64 copy.
            accept_sparse=("csc", "csr"),
            dtype=None if has_factors else (np.float64, np.float32),
            ensure_min_samples=2 if is_fitting else 1,
            # `load_dataset` checks finiteness during fitting, and names the column.
            ensure_all_finite=not is_fitting,
        )

    def _rebuild_basis(self, X: Any) -> pd.DataFrame:
        """Return the fitted basis on the rows of `X`, which is a basis or its inputs."""
        inputs = self._inputs
        table = pd.DataFrame(convert_rows_to_dataframe(X, inputs))
        if missing_names := [name for name in inputs if name not in table.columns]:
            raise ValueError(f"X lacks the basis's inputs {format_names(missing_names)}; add them.")
        return BasisDefinition(table[inputs], self._derived_variables).build_table()[self._columns]

    def _select_fitted_columns(self, X: Any) -> pd.DataFrame:
        """Return the fitted columns of `X`, or all of it if its columns match by position."""
        inputs = self._inputs
        table = convert_rows_to_dataframe(X, inputs)
        labels, expected = table.columns.tolist(), set(inputs)
        matched_labels = [label for label in labels if label in expected]
        if all(isinstance(name, str) for name in inputs):
            return table[inputs] if len(matched_labels) == len(inputs) else table
        if matched_labels == inputs and self._is_fitted_on_table:
            return table[inputs]
        # scikit-learn matches other labels by position, and `Fit.predict` by name.
        is_permuted = len(matched_labels) == len(inputs) and matched_labels != inputs
        if is_permuted or (matched_labels and self._is_fitted_on_table):
            raise ValueError(
                f"X has the column labels {format_names(labels)}, but the fitted ones are "
                f"{format_names(inputs)}. Select the columns in the fitted order, or pass "
                "X.to_numpy() to match them by position."
            )
        return table


class SubsetRegressor(RegressorMixin, SubsetEstimator):
    """The base class of the regressors."""

    def predict(self, X: Any) -> np.ndarray:
        """Return predictions. Table columns are matched by name; a missing value yields NaN."""
        data = self._validate_rows(X)
        return self.fit_.predict(data)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R2 of the predictions. A pandas `y` must have the index of a pandas `X`."""
        data = self._validate_rows(X, y=y, sample_weight=sample_weight)
        weights = convert_vector("sample_weight", sample_weight, data)
        return r2_score(
            convert_vector("y", y, data), self.fit_.predict(data), sample_weight=weights
        )


def convert_vector(parameter_name: str, vector: Any, X: Any) -> np.ndarray | None:
    """Return `y`, weights or an offset as floats, with one entry for each row of `X`."""
    if vector is None:
        return None
    values = convert_to_vector(parameter_name, vector, X.shape[0])
    return np.ma.asarray(values) if np.ma.isMaskedArray(vector) else values


def _contains_text(X: Any) -> bool:
    if not isinstance(X, np.ndarray):
        return False
    return X.dtype.kind in "UST" or (X.dtype == object and any(isinstance(v, str) for v in X.flat))


def compute_selected_slopes(fit: Fit) -> dict[Hashable, float]:
    """Return the slope of each selected column of `X`; NaN for a factor."""
    schema, coefficients, slopes = fit.schema, fit.coef.to_numpy(), {}
    for column in fit.selected_columns:
        [(variable_index, _)] = schema.column_components[column]
        variable = schema.variables[variable_index]
        slopes[variable.name] = coefficients[column] if variable.levels is None else np.nan
    return slopes
