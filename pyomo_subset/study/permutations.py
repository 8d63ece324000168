"""Column permutations of an instance, which sample a solver's performance variability."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from pyomo_subset.data.formula import parse_formula
from pyomo_subset.data.input.tables import convert_to_dataframe, convert_to_matrix, has_column_names

ROW_VECTOR_OPTIONS = ("weights", "offset")
_NAME_OPTIONS = ("include", "exclude", "groups", "requires", "categorical")


@dataclass(frozen=True)
class RunInputs:
    """What a method receives.

    Attributes:
        arguments: `(X, y)`, or `(model,)`.
        options: The shared options, in the column names of `arguments`.
        original_indices: The original index of each column of a permuted array.
    """

    arguments: tuple[Any, ...]
    options: Mapping[str, Any]
    original_indices: list[int] | None = None

    def restore_names(self, selected: Any) -> Any:
        """Return the terms `selected` under their names in the original instance."""
        indices = self.original_indices
        return selected if indices is None else _rename_columns(selected, indices)


def create_order(count: int, permutation: int) -> list[int]:
    """Return the order number `permutation` of `count` items; only number 0 is the identity."""
    identity, rng = list(range(count)), np.random.default_rng(permutation)
    order = identity
    while permutation and count > 1 and order == identity:
        order = rng.permutation(count).tolist()
    return order


def permute_table(X: Any, permutation: int) -> pd.DataFrame:
    """Return `X` as a DataFrame whose columns are permuted and keep their names."""
    table = convert_to_dataframe(X)
    return table.iloc[:, create_order(table.shape[1], permutation)]


def permute_inputs(X: Any, y: Any, options: Mapping[str, Any], permutation: int) -> RunInputs:
    """Return the same regression with its columns, or its formula's terms, in another order."""
    if not permutation:
        return RunInputs((X, y), options)
    if isinstance(X, str):
        return RunInputs((_permute_formula(X, y, options, permutation), y), options)
    if has_column_names(X):
        return RunInputs((permute_table(X, permutation), y), options)
    # An array stays an array, because a user's method may index it; so its columns are renamed.
    matrix = X if np.ma.isMaskedArray(X) and X.ndim == 2 else convert_to_matrix(X)
    order = create_order(matrix.shape[1], permutation)
    new_indices = np.argsort(order).tolist()
    renamed_options = {
        name: _rename_columns(value, new_indices) if name in _NAME_OPTIONS else value
        for name, value in options.items()
    }
    y = _rename_columns(y, new_indices) if isinstance(y, Integral) else y
    return RunInputs((matrix.take(order, axis=1), y), renamed_options, order)


def _permute_formula(text: str, data: Any, options: Mapping[str, Any], permutation: int) -> str:
    """Remove the terms and add them again in another order, which preserves their names."""
    reserved_names = [v for v in map(options.get, ROW_VECTOR_OPTIONS) if isinstance(v, str)]
    terms = [
        ":".join(f"`{v.name}`" if v.expression is None else f"{{{v.name}}}" for v in term)
        for term in parse_formula(text, convert_to_dataframe(data).columns, reserved_names).terms
    ]
    permuted_terms = [terms[index] for index in create_order(len(terms), permutation)]
    return " + ".join([" - ".join([text, *terms]), *permuted_terms])


def _rename_columns(names: Any, indices: list[int]) -> Any:
    """Replace each column j by `indices[j]` in nested `names`, in levels such as `"2[a]"` too."""
    if isinstance(names, Integral):
        return indices[int(names)] if 0 <= int(names) < len(indices) else names
    if isinstance(names, str):
        return re.sub(r"^\d+(?=\[)", lambda j: str(_rename_columns(int(j[0]), indices)), names)
    if isinstance(names, Mapping):
        return dict(_rename_columns(names.items(), indices))
    if isinstance(names, Iterable):
        return [_rename_columns(name, indices) for name in names]
    return names
