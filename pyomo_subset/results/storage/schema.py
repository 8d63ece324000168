"""Convert a Schema, with its levels and learned bases, to JSON values and back."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from pyomo_subset.data.schema import Schema
from pyomo_subset.data.transforms.expressions import TransformExpression
from pyomo_subset.data.uncopied import create_plain_schema, is_plain_schema
from pyomo_subset.data.variables import RegressionVariable
from pyomo_subset.results.storage.values import (
    BOOLEAN,
    INTEGER,
    LABEL,
    NAMES,
    TEXT,
    Codec,
    make_mapping_codec,
    make_optional_codec,
    make_record_codec,
    make_sequence_codec,
    make_tuple_codec,
    require,
)


def _create_expression(text: str, column_names: Any, state: Any) -> TransformExpression:
    expression = TransformExpression(text, column_names)
    expression.restore_state(state)
    return expression


def _create_variable(
    name: Hashable, expression: TransformExpression | None, levels: Any, width: int
) -> RegressionVariable:
    numeric_width = expression.width if expression else 1
    require(width == (len(levels) if levels else numeric_width), f"{name!r} has the wrong width")
    require(expression is None or expression.inputs, f"{name!r} has no input")
    return RegressionVariable(name, expression, levels or None, width)


_EXPRESSION = make_record_codec(
    _create_expression, text=TEXT, column_names=make_mapping_codec(LABEL), state=Codec(list, list)
)
_VARIABLE = make_record_codec(
    _create_variable,
    name=LABEL,
    expression=make_optional_codec(_EXPRESSION),
    levels=make_optional_codec(NAMES),
    width=INTEGER,
)
_COMMON_FIELDS = make_record_codec(
    dict,
    formula=make_optional_codec(TEXT),
    response=LABEL,
    response_levels=make_optional_codec(make_tuple_codec(LABEL, LABEL)),
    inputs=NAMES,
    excluded=NAMES,
    has_offset=BOOLEAN,
    offset_column=make_optional_codec(TEXT),
    offset_variable=make_optional_codec(_VARIABLE),
)
_ENCODING_FIELDS = make_record_codec(
    dict,
    terms=NAMES,
    columns=NAMES,
    term_of_column=make_sequence_codec(INTEGER, lambda items: np.array(items, dtype=np.int64)),
    variables=make_sequence_codec(_VARIABLE),
    column_components=make_sequence_codec(make_sequence_codec(make_tuple_codec(INTEGER, INTEGER))),
    parents=make_mapping_codec(NAMES),
    term_aliases=make_mapping_codec(make_sequence_codec(INTEGER, list)),
    excluded_by=make_mapping_codec(LABEL),
)


def encode_schema(schema: Schema) -> dict[str, Any]:
    """Return `schema` as JSON values; `encoding` is null if each input is its own term."""
    is_implied = (
        is_plain_schema(schema)
        and schema.terms == _list_retained_inputs(schema.inputs, schema.excluded)
        and not schema.excluded_by
    )
    encoding = None if is_implied else _ENCODING_FIELDS.encode(schema)
    return _COMMON_FIELDS.encode(schema) | {"encoding": encoding}


def decode_schema(value: Any) -> Schema:
    """Return the Schema that `encode_schema` wrote as `value`, after checking its indexes."""
    fields = _COMMON_FIELDS.decode(value)
    if value["encoding"] is None:
        names = _list_retained_inputs(fields["inputs"], fields["excluded"])
        return create_plain_schema(names, **fields)
    schema = Schema(**fields, **_ENCODING_FIELDS.decode(value["encoding"]))
    term_indexes, variables = schema.term_of_column, schema.variables
    require(
        len(schema.columns) == len(term_indexes) == len(schema.column_components)
        and np.array_equal(np.unique(term_indexes), np.arange(len(schema.terms))),
        "the columns do not match the terms",
    )
    require(
        all(schema.column_components)
        and all(
            0 <= variable < len(variables) and 0 <= component < variables[variable].width
            for components in schema.column_components
            for variable, component in components
        ),
        "the columns do not match the variables",
    )
    return schema


def _list_retained_inputs(
    inputs: tuple[Hashable, ...], excluded: tuple[Hashable, ...]
) -> tuple[Hashable, ...]:
    excluded_names = set(excluded)
    return tuple(name for name in inputs if name not in excluded_names) if excluded else inputs
