"""Digests of data, settings and functions that are the same in every process."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from pyomo_subset.study.identity.references import (
    SCALAR_TYPES,
    ReferenceGraph,
    encode_chunk,
    generate_array_chunks,
)

_MAX_EXACT_INTEGER = 2**53
ObjectEncoder = Callable[[Any, tuple[int, ...]], Iterator[Any]]


def _generate_graph_chunks(value: Any, ancestor_ids: tuple[int, ...]) -> Iterator[Any]:
    return ReferenceGraph().generate_chunks(value)


def compute_fingerprint(*values: Any, encode_object: ObjectEncoder = _generate_graph_chunks) -> str:
    """Return a digest of `values` and of every object that they refer to.

    Saved studies group their runs by the digest of plain data, so its encoding must not change.
    `encode_object` yields the chunks of every other value.
    """
    digest = hashlib.sha256()
    for chunk in generate_chunks(values, (), encode_object):
        buffer = encode_chunk(chunk) if isinstance(chunk, str) else chunk
        digest.update(len(buffer).to_bytes(8, "little"))
        digest.update(buffer)
    return digest.hexdigest()[:20]


def generate_chunks(
    value: Any, ancestor_ids: tuple[int, ...], encode_object: ObjectEncoder
) -> Iterator[Any]:
    """Yield text and byte buffers that together determine `value`."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in SCALAR_TYPES or isinstance(value, PurePath):
        yield repr(value)
    elif id(value) in ancestor_ids:
        yield "cycle"
    elif type(value) is np.ndarray and not value.dtype.hasobject:
        yield from generate_array_chunks(value)
    elif (components := _list_components(value)) is not None:
        yield f"{type(value).__name__}:{len(components)}"
        for component in components:
            yield from generate_chunks(component, (*ancestor_ids, id(value)), encode_object)
    else:
        yield from encode_object(value, ancestor_ids)


def _list_components(value: Any) -> list[Any] | None:
    """Return the components of a container of plain data, or None for any other `value`."""
    if type(value) in (list, tuple):
        return list(value)
    if type(value) in (set, frozenset):
        return sorted(map(compute_fingerprint, value))
    if type(value) is dict:
        return sorted(value.items(), key=lambda item: repr(item[0]))
    if isinstance(value, pd.DataFrame):
        return [
            value.index,
            value.columns,
            *(_list_components(column.array) for _, column in value.items()),
        ]
    if isinstance(value, pd.Series):
        return [value.index, value.name, value.array]
    if isinstance(value, pd.Categorical):
        return [value.categories, value.ordered, value.codes]
    if isinstance(value, pd.Index | pd.api.extensions.ExtensionArray):
        array = np.asarray(value)
        # With a missing value, integers are converted to floats, which merges large values.
        if (
            value.dtype.kind in "iu"
            and array.dtype.kind == "f"
            and (abs(array) >= _MAX_EXACT_INTEGER).any()
        ):
            array = np.asarray(value.astype(object))
        return [str(value.dtype), array]
    if type(value) is np.ndarray and _has_only_scalars(value):
        return [value.shape, repr(value.tolist())]
    return None


def _has_only_scalars(array: np.ndarray) -> bool:
    """Return whether `repr` determines every item. Those of a MultiIndex are tuples."""
    items = array.ravel().tolist()
    if set(map(type, items)) == {tuple}:
        items = list(itertools.chain.from_iterable(items))
    item_by_type = dict(zip(map(type, items), items, strict=True))
    return all(map(pd.api.types.is_scalar, item_by_type.values()))
