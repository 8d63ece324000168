"""The folds of a cross-validation, from a count, a splitter or pairs of indices."""

from collections.abc import Iterable
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from pyomo_subset.analysis.resampling.samples import Sample
from pyomo_subset.data.dataset import Dataset
from pyomo_subset.runtime.options import validate_integer


def count_input_rows(dataset: Dataset) -> int:
    """Return the number of rows before any were dropped."""
    return len(dataset.y if dataset.row_mask is None else dataset.row_mask)


def convert_row_indexes(
    dataset: Dataset, vectors: Iterable[Any], parameter_name: str
) -> list[np.ndarray]:
    """Return `vectors` of positions among the input rows as positions among the fitted rows."""
    row_count, mask = count_input_rows(dataset), dataset.row_mask
    converted = [_validate_indexes(vector, row_count, parameter_name) for vector in vectors]
    if mask is None:
        return converted
    positions = np.cumsum(mask) - 1
    return [positions[indexes[mask[indexes]]] for indexes in converted]


def _validate_indexes(vector: Any, row_count: int, parameter_name: str) -> np.ndarray:
    indexes = np.asarray(vector)
    kind, shape = indexes.dtype.kind, indexes.shape
    if shape == (0,) or (kind == "b" and shape == (row_count,)):
        return indexes.nonzero()[0]
    if kind in "iu" and len(shape) == 1:
        indexes = indexes.astype(np.int64, copy=False)
        # A negative index is large as an unsigned one, so one pass tests both limits.
        if 0 <= indexes.item(indexes.view(np.uint64).argmax()) < row_count:
            return indexes
    raise ValueError(
        f"{parameter_name} must give vectors of row positions from 0 to {row_count - 1}; got "
        f"{np.array2string(indexes, threshold=8)}."
    )


def create_folds(dataset: Dataset, cv: Any, groups: Any, X: Any, seed: int | None) -> list[Sample]:
    """Return the folds that have held-out rows. `groups` and `X` have an entry per input row."""
    if groups is not None:
        groups = _validate_groups(dataset, groups)
    if isinstance(cv, Integral):
        return _deal_folds(dataset, validate_integer("cv", cv, 2), groups, seed)
    if hasattr(cv, "split") and not isinstance(cv, str):
        y = dataset.y
        if dataset.row_mask is not None:
            y = np.full(len(dataset.row_mask), np.sort(y)[len(y) // 2])
            y[dataset.row_mask] = dataset.y
        cv = cv.split(X, y, groups)
    elif isinstance(cv, str) or not isinstance(cv, Iterable):
        raise TypeError(
            "cv must be a number of folds, a scikit-learn splitter, or (train, test) pairs of row "
            f"positions; got {cv!r}."
        )
    elif groups is not None:
        raise ValueError("cv_groups has no effect on given (train, test) pairs; remove it.")
    vectors = convert_row_indexes(dataset, chain.from_iterable(map(_check_pair, cv)), "cv")
    folds = [fold for fold in map(Sample, vectors[::2], vectors[1::2]) if len(fold.test)]
    if not (folds and all(len(fold.train) for fold in folds)):
        raise ValueError("cv needs folds with complete training and held-out rows; pass others.")
    return folds


def _check_pair(pair: Any) -> Any:
    if not (isinstance(pair, (tuple, list, np.ndarray)) and len(pair) == 2):
        raise TypeError(f"cv must hold (train, test) pairs of row positions; got {pair!r}.")
    return pair


def _validate_groups(dataset: Dataset, groups: Any) -> np.ndarray:
    groups, row_count = np.asarray(groups), count_input_rows(dataset)
    if groups.shape != (row_count,):
        raise ValueError(
            f"cv_groups must be a column's name or {row_count} labels; got shape {groups.shape}."
        )
    if (is_missing := pd.isna(groups)).any():
        raise ValueError(f"cv_groups is missing at position {is_missing.argmax()}; fill it in.")
    return groups


def _deal_folds(
    dataset: Dataset, fold_count: int, groups: np.ndarray | None, seed: int | None
) -> list[Sample]:
    """Deal the shuffled rows or groups to the folds, in the order of a discrete response."""
    units = np.arange(len(dataset.y))
    if groups is not None:
        units = pd.factorize(groups if dataset.row_mask is None else groups[dataset.row_mask])[0]
    unit_count = units.max() + 1
    if fold_count > unit_count:
        unit_name = "complete rows" if groups is None else "groups in cv_groups"
        raise ValueError(f"cv={fold_count} exceeds the {unit_count} {unit_name}; use fewer folds.")
    order = np.random.default_rng(seed).permutation(unit_count)
    if dataset.family or dataset.schema.response_levels:
        order = order[np.bincount(units, dataset.y)[order].argsort(kind="stable")]
    unit_folds = np.empty(unit_count, dtype=np.int64)
    unit_folds[order] = np.arange(unit_count) % fold_count
    row_folds = unit_folds[units]
    masks = (row_folds == fold for fold in range(fold_count))
    return [Sample((~mask).nonzero()[0], mask.nonzero()[0]) for mask in masks]
