"""The codec of each field that a Fit or one of its subclasses saves."""

import base64
from typing import Any

import numpy as np

from pyomo_subset.problem.aliasing import NullSpace
from pyomo_subset.problem.design import LeastSquares
from pyomo_subset.problem.glm.separation import Separation
from pyomo_subset.results.storage.schema import decode_schema, encode_schema
from pyomo_subset.results.storage.values import (
    BOOLEAN,
    FLOAT,
    INDEX,
    INTEGER,
    LABEL,
    TABLE,
    TEXT,
    VECTOR,
    Codec,
    make_mapping_codec,
    make_optional_codec,
    make_record_codec,
    make_sequence_codec,
    make_tuple_codec,
    require,
)
from pyomo_subset.runtime.progress import TracePoint

# They hold training rows, or values from which the response could be recovered.
UNSAVED_FIELDS = ("dataset", "residuals")


def _encode_mask(mask: np.ndarray) -> dict[str, Any]:
    return {"count": len(mask), "bits": base64.b64encode(np.packbits(mask).tobytes()).decode()}


def _decode_mask(value: Any) -> np.ndarray:
    bits = np.unpackbits(np.frombuffer(base64.b64decode(value["bits"], validate=True), np.uint8))
    require(0 <= len(bits) - value["count"] < 8, "a mask has the wrong length")
    return bits[: value["count"]].astype(bool)


def _encode_slopes(coef: Any) -> list[Any]:
    slopes = np.asarray(coef)
    return _SPARSE_VECTOR.encode((index, slopes[index]) for index in np.flatnonzero(slopes))


_SPARSE_VECTOR = make_sequence_codec(make_tuple_codec(INTEGER, FLOAT), dict)
# It decodes to a dict by column index, which the reader expands to the Schema's length.
_SLOPES = Codec(_encode_slopes, _SPARSE_VECTOR.decode)
_LABEL_LIST = make_sequence_codec(LABEL, list)
_NULL_SPACE = make_record_codec(
    NullSpace,
    vectors=make_sequence_codec(VECTOR, np.array),
    column_means=VECTOR,
    absolute_errors=VECTOR,
    relative_error=FLOAT,
)
_SEPARATION = make_record_codec(
    Separation,
    direction=VECTOR,
    is_infinite=make_sequence_codec(BOOLEAN, np.array),
    is_unique=BOOLEAN,
)
_TRACE_POINT = make_tuple_codec(FLOAT, FLOAT, FLOAT, INTEGER, create=TracePoint._make)

# A new field needs an entry here or in `UNSAVED_FIELDS`, and a default for the earlier files.
FIELD_CODECS: dict[str, Codec] = {
    "selected": _LABEL_LIST,
    "coef": _SLOPES,
    **dict.fromkeys(("intercept", "rss", "value", "tss", "rho"), FLOAT),
    **dict.fromkeys(("status", "criterion", "family"), TEXT),
    **dict.fromkeys(("size", "n", "rounds"), INTEGER),
    **dict.fromkeys(("has_intercept", "least_squares", "converged"), BOOLEAN),
    **dict.fromkeys(
        ("bound", "rss_bound", "seconds", "build_time", "solve_time"), make_optional_codec(FLOAT)
    ),
    **dict.fromkeys(("solver", "formulation", "link", "message"), make_optional_codec(TEXT)),
    **dict.fromkeys(("nodes", "variable_count", "constraint_count"), make_optional_codec(INTEGER)),
    "cuts": make_sequence_codec(TEXT),
    "trace_points": make_sequence_codec(_TRACE_POINT),
    "dropped": INDEX,
    "missing": make_mapping_codec(INTEGER),
    "schema": Codec(encode_schema, decode_schema),
    "basic_fit": make_record_codec(LeastSquares, coef=_SLOPES, intercept=FLOAT, rss=FLOAT),
    "null_space": make_optional_codec(_NULL_SPACE),
    "separation": make_optional_codec(_SEPARATION),
    "cv": make_optional_codec(TABLE),
    "kept": Codec(_encode_mask, _decode_mask),
    "outliers": INDEX,
    "trimmed_levels": make_mapping_codec(_LABEL_LIST),
    "history": VECTOR,
}
