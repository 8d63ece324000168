"""Convert numbers, labels and arrays to strict JSON values and back, without loss.

A decoder may raise any exception for a malformed value; `load_fit` reports it as a damaged file.
"""

import datetime
import math
import re
import uuid
from collections.abc import Callable, Hashable, Iterable, Sequence
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

# It bounds the memory that a range of names in a small file can claim.
MAX_RANGE_LENGTH = 20_000_000
_MIN_RANGE_LENGTH = 100


class Codec(NamedTuple):
    """A function that returns a JSON value, and its inverse."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def require(condition: Any, description: str) -> None:
    """Raise ValueError with `description` unless `condition` holds."""
    if not condition:
        raise ValueError(description)


def make_scalar_codec(value_type: type) -> Codec:
    """Return the Codec of `bool`, `int` or `str`, which JSON represents as they are."""

    def decode(value: Any) -> Any:
        require(type(value) is value_type, f"expected {value_type.__name__}")
        return value

    return Codec(value_type, decode)


def make_optional_codec(codec: Codec) -> Codec:
    """Return `codec` extended to None."""
    return Codec(
        lambda value: None if value is None else codec.encode(value),
        lambda value: None if value is None else codec.decode(value),
    )


def make_sequence_codec(codec: Codec, create: Callable[[Iterable[Any]], Any] = tuple) -> Codec:
    """Return the Codec of a sequence of items, which `create` builds."""

    def decode(items: Any) -> Any:
        require(isinstance(items, list), "expected a list")
        return create(list(map(codec.decode, items)))

    return Codec(lambda items: list(map(codec.encode, items)), decode)


def make_tuple_codec(*codecs: Codec, create: Callable[[Iterable[Any]], Any] = tuple) -> Codec:
    """Return the Codec of a tuple that has an item for each of `codecs`."""
    return Codec(
        lambda items: [c.encode(item) for c, item in zip(codecs, items, strict=True)],
        lambda items: create([c.decode(item) for c, item in zip(codecs, items, strict=True)]),
    )


def make_mapping_codec(codec: Codec) -> Codec:
    """Return the Codec of a dict by label, as a list of pairs, because JSON's keys are text."""
    pairs = make_sequence_codec(make_tuple_codec(LABEL, codec), dict)
    return Codec(lambda mapping: pairs.encode(mapping.items()), pairs.decode)


def make_record_codec(create: Callable[..., Any], **codecs: Codec) -> Codec:
    """Return the Codec of an object's attributes `codecs`, which `create` takes by name."""
    return Codec(
        lambda record: {name: c.encode(getattr(record, name)) for name, c in codecs.items()},
        lambda record: create(**{name: c.decode(record[name]) for name, c in codecs.items()}),
    )


def _encode_float(value: Any) -> float | str:
    return float(value) if math.isfinite(value) else repr(float(value))


def _decode_float(value: Any) -> float:
    require(type(value) in (int, float) or value in ("nan", "inf", "-inf"), "expected a number")
    return float(value)


def encode_label(label: Any) -> Any:
    """Return a name, level or row label as a JSON scalar, or else as `{type: value}`."""
    if isinstance(label, np.datetime64 | np.timedelta64):
        label = pd.Timestamp(label) if isinstance(label, np.datetime64) else pd.Timedelta(label)
    elif isinstance(label, np.generic):
        label = label.item()
    elif isinstance(label, Enum) and isinstance(label, int | str):
        label = label.value
    if isinstance(label, int | str | None) or (isinstance(label, float) and math.isfinite(label)):
        return label
    for tag, (label_type, codec) in _LABEL_TYPES.items():
        if isinstance(label, label_type):
            return {tag: codec.encode(label)}
    raise TypeError(
        f"The label {label!r} has the type {type(label).__name__}, which cannot be saved. Convert "
        "such column names, levels or row labels to text, and fit again."
    )


def decode_label(value: Any) -> Hashable:
    """Return the label that `encode_label` wrote as `value`."""
    if isinstance(value, dict):
        [(tag, content)] = value.items()
        value = _LABEL_TYPES[tag][1].decode(content)
    hash(value)
    return value


def _encode_names(names: Sequence[Hashable]) -> Any:
    """Return a list of labels, or a range for a long run such as 0, 1, ... or x1, x2, ...."""
    is_long = _MIN_RANGE_LENGTH <= len(names) <= MAX_RANGE_LENGTH
    if is_long and (match := re.fullmatch(r"(\D{0,20})(\d{1,9})", str(names[0]))):
        prefix, start = match[1] if isinstance(names[0], str) else None, int(match[2])
        run = {"prefix": prefix, "start": start, "count": len(names)}
        if _decode_names(run) == tuple(names):
            return run
    return [name if type(name) is str else encode_label(name) for name in names]


def _decode_names(value: Any) -> tuple[Hashable, ...]:
    if isinstance(value, list):
        return tuple(name if type(name) is str else decode_label(name) for name in value)
    prefix, start, count = value["prefix"], value["start"], value["count"]
    require(count <= MAX_RANGE_LENGTH and 0 <= start < 10**9, "a range of names is too large")
    require(len(prefix or "") <= 20, "a prefix is too long")
    numbers = range(start, start + count)
    return tuple(numbers if prefix is None else [prefix + str(number) for number in numbers])


def _encode_table(table: pd.DataFrame) -> dict[str, Any]:
    return {
        "index_name": encode_label(table.index.name),
        "index": INDEX.encode(table.index),
        "columns": _COLUMNS.encode({name: column.tolist() for name, column in table.items()}),
    }


def _decode_table(value: Any) -> pd.DataFrame:
    index = INDEX.decode(value["index"]).rename(decode_label(value["index_name"]))
    return pd.DataFrame(_COLUMNS.decode(value["columns"]), index=index)


BOOLEAN, INTEGER, TEXT = map(make_scalar_codec, (bool, int, str))
FLOAT = Codec(_encode_float, _decode_float)
LABEL = Codec(encode_label, decode_label)
NAMES = Codec(_encode_names, _decode_names)
INDEX = Codec(
    lambda index: _encode_names(index.tolist()),
    lambda value: pd.Index(list(_decode_names(value)), tupleize_cols=False),
)
VECTOR = make_sequence_codec(FLOAT, np.array)
# The cells of a table are labels or lists of labels.
_CELL = Codec(
    lambda cell: list(map(encode_label, cell)) if isinstance(cell, list) else encode_label(cell),
    lambda cell: list(map(decode_label, cell)) if isinstance(cell, list) else decode_label(cell),
)
_COLUMNS = make_mapping_codec(make_sequence_codec(_CELL, list))
TABLE = Codec(_encode_table, _decode_table)


def _make_text_codec(parse: Callable[[str], Any], convert: Callable[[Any], str] = str) -> Codec:
    return Codec(convert, lambda text: parse(TEXT.decode(text)))


# By tag. A subclass precedes its base class: NaT and Timestamp are datetimes, which are dates.
_LABEL_TYPES: dict[str, tuple[Any, Codec]] = {
    "float": (float, FLOAT),
    "tuple": (tuple, make_sequence_codec(LABEL)),
    "frozenset": (frozenset, make_sequence_codec(LABEL, frozenset)),
    "bytes": (bytes, _make_text_codec(bytes.fromhex, bytes.hex)),
    "decimal": (Decimal, _make_text_codec(Decimal)),
    "fraction": (Fraction, make_record_codec(Fraction, numerator=INTEGER, denominator=INTEGER)),
    "uuid": (uuid.UUID, _make_text_codec(uuid.UUID)),
    "na": (type(pd.NA), Codec(str, lambda _: pd.NA)),
    "timestamp": (pd.Timestamp | type(pd.NaT), _make_text_codec(pd.Timestamp)),
    "datetime": (datetime.datetime, _make_text_codec(datetime.datetime.fromisoformat)),
    "date": (datetime.date, _make_text_codec(datetime.date.fromisoformat)),
    "time": (datetime.time, _make_text_codec(datetime.time.fromisoformat)),
    "timedelta": (
        datetime.timedelta,
        _make_text_codec(pd.Timedelta, lambda value: str(pd.Timedelta(value))),
    ),
    "period": (
        pd.Period,
        make_record_codec(
            lambda ordinal, freqstr: pd.Period(ordinal=ordinal, freq=freqstr),
            ordinal=INTEGER,
            freqstr=TEXT,
        ),
    ),
    "interval": (pd.Interval, make_record_codec(pd.Interval, left=LABEL, right=LABEL, closed=TEXT)),
}
