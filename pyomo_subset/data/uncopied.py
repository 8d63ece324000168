"""Load a numeric matrix of any width as a `Dataset`, in its own type and without a dense copy."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pyomo_subset.data.basis_table import get_derived_variables
from pyomo_subset.data.dataset import Dataset, load_dataset
from pyomo_subset.data.schema import Schema, normalize_names
from pyomo_subset.data.variables import RegressionVariable


class _ComputedSequence(Sequence[Any]):
    """`create_item(index, names[index])` for each name; a million stored items take seconds."""

    def __init__(self, names: Sequence[Hashable], create_item: Callable[[int, Any], Any]) -> None:
        self._names, self._create_item = names, create_item

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[item] for item in range(len(self))[index])
        return self._create_item(range(len(self))[index], self._names[index])


def _create_variable(_: int, name: Hashable) -> RegressionVariable:
    return RegressionVariable(name)


def _create_components(index: int, _: Hashable) -> tuple[tuple[int, int]]:
    return ((index, 0),)


def create_plain_schema(names: tuple[Hashable, ...], **schema_fields: Any) -> Schema:
    """Return the Schema in which each of `names` is a numeric input, a term and a column."""
    variables: Any = _ComputedSequence(names, _create_variable)
    components: Any = _ComputedSequence(names, _create_components)
    return Schema(
        names,
        names,
        np.arange(len(names)),
        variables=variables,
        column_components=components,
        **schema_fields,
    )


def is_plain_schema(schema: Schema) -> bool:
    """Return whether `create_plain_schema(schema.terms)` encodes rows as `schema` does."""
    variables: Sequence[RegressionVariable] = schema.variables
    return isinstance(variables, _ComputedSequence) or (
        tuple(variable.name for variable in variables) == schema.terms == schema.columns
        and all(variable.expression is None and variable.levels is None for variable in variables)
    )


def is_sparse_matrix(X: Any) -> bool:
    """Return whether `X` is one of SciPy's sparse matrices or arrays, without importing SciPy."""
    return hasattr(X, "tocsc")


def load_uncopied_dataset(X: Any, y: Any, **options: Any) -> Dataset | None:
    """Return the Dataset of a numeric matrix, or None if `X` needs `load_dataset`.

    `Dataset.X` is then the array or sparse matrix itself, unless `exclude` or zero weights remove
    some of it. Its entries are not yet checked to be finite.
    """
    matrix = _extract_matrix(X)
    weights, excluded = options.get("weights"), normalize_names(options.get("exclude"))
    if matrix is None or get_derived_variables(X) or normalize_names(options.get("categorical")):
        return None
    if np.isscalar(y) or np.isscalar(weights):
        return None
    is_table = isinstance(X, pd.DataFrame)
    if is_table and (isinstance(y, tuple | pd.DataFrame) or getattr(y, "name", None) in X.columns):
        return None
    inputs = tuple(X.columns.tolist() if is_table else range(matrix.shape[1]))
    names = inputs
    if excluded:
        labels = pd.Index(inputs, tupleize_cols=False)
        if not all(isinstance(name, Hashable) and name in labels for name in excluded):
            return None
        is_retained = ~labels.isin(excluded)
        matrix, names = matrix[:, is_retained], tuple(labels[is_retained].tolist())
    # One placeholder column takes the response, weights and row labels through the usual checks.
    placeholder: Any = np.zeros((matrix.shape[0], 1))
    if is_table:
        placeholder = pd.DataFrame(placeholder, X.index, [object()])
    options["exclude"] = None
    dataset = load_dataset(placeholder, y, **options)
    schema = create_plain_schema(
        names,
        excluded=tuple(excluded),
        response=dataset.schema.response,
        response_levels=dataset.schema.response_levels,
        inputs=inputs,
    )
    matrix = matrix if dataset.row_mask is None else matrix[dataset.row_mask]
    return replace(dataset, X=matrix, schema=schema)


def _extract_matrix(X: Any) -> Any:
    """Return `X` as a real array or a CSC matrix; None for a table of mixed or missing values."""
    if isinstance(X, pd.DataFrame):
        dtypes = set(X.dtypes.tolist())
        if len(dtypes) != 1 or not (isinstance(dtypes.pop(), np.dtype) and X.columns.is_unique):
            return None
        matrix = _extract_matrix(X.to_numpy())
        with np.errstate(all="ignore"):
            return matrix if matrix is not None and np.isfinite(matrix.sum()) else None
    is_array = isinstance(X, np.ndarray) and not np.ma.isMaskedArray(X)
    if not (is_array or is_sparse_matrix(X)) or X.ndim != 2 or not X.dtype.isnative:
        return None
    if X.dtype.kind not in "iub" and X.dtype not in (np.float32, np.float64):
        return None
    return np.asarray(X) if is_array else X.tocsc()
