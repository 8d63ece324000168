"""The mapping from input variables to terms and encoded columns."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from math import isnan, nan
from operator import mul
from typing import Any

import numpy as np
import pandas as pd

from pyomo_subset.data.input.columns import find_missing_values, read_column
from pyomo_subset.data.input.tables import is_mapping
from pyomo_subset.data.new_rows import convert_rows_to_dataframe, normalize_rows
from pyomo_subset.data.transforms.magnitudes import (
    has_large_monomial,
    needs_scaled_inputs,
    scale_input,
)
from pyomo_subset.data.transforms.operations import DiscontinuityError, is_symbolic
from pyomo_subset.data.transforms.quoting import normalize_term_name
from pyomo_subset.data.variables import (
    ColumnComponents,
    RegressionVariable,
    build_matrix,
    get_component_values,
)
from pyomo_subset.errors import InfeasibleError, create_unknown_name_error, format_names


def normalize_names(names: Any) -> list[Hashable]:
    """Return an option that is None, a single name or an iterable of names as a list."""
    if names is None:
        return []
    return [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)


@dataclass(frozen=True, eq=False)
class Schema:
    """The names and encoding of a regression. It stores no rows, and is picklable.

    Attributes:
        terms: The selectable units: numeric columns, entire factors and interactions.
        columns: The names of the encoded columns, one per coefficient.
        term_of_column: The term index of each column; non-decreasing.
        excluded: The names that `exclude` removed before encoding.
        parents: The largest terms that each interaction or monomial contains, for `hierarchy`.
        response: The response's name, or None.
        inputs: The input column names, in order, without the response and weights.
        variables: The variables from which the encoded columns are computed.
        column_components: For each encoded column, the components that it multiplies.
        term_aliases: Maps alternative names to term indexes, such as a factor's to its levels'.
        excluded_by: Maps each indirectly excluded term to the name in `exclude` that removed it.
        formula: The formula that the terms come from, if any; they then have several spellings.
        response_levels: A binomial response's labels for 0 and 1, if it had labels. Without a
            family, the response's values if there are exactly two.
        has_offset: Whether the linear predictor has an offset.
        offset_column: The name of the column that held the offset, if it was given by name.
        offset_variable: The variable that computes a formula's `offset(...)`.
    """

    terms: tuple[Hashable, ...]
    columns: tuple[Hashable, ...]
    term_of_column: np.ndarray
    excluded: tuple[Hashable, ...] = ()
    parents: Mapping[Hashable, tuple[Hashable, ...]] = field(default_factory=dict)
    response: Hashable = None
    inputs: tuple[Hashable, ...] = ()
    variables: tuple[RegressionVariable, ...] = ()
    column_components: tuple[ColumnComponents, ...] = ()
    term_aliases: Mapping[Hashable, list[int]] = field(default_factory=dict)
    excluded_by: Mapping[Hashable, Hashable] = field(default_factory=dict)
    formula: str | None = None
    response_levels: tuple[Hashable, ...] | None = None
    has_offset: bool = False
    offset_column: str | None = None
    offset_variable: RegressionVariable | None = None

    @cached_property
    def offset_schema(self) -> "Schema | None":
        """The Schema whose only column is `offset_variable`; None without one."""
        if (variable := self.offset_variable) is None:
            return None
        names, components = (variable.name,), (((0, 0),),)
        return Schema(
            names,
            names,
            np.arange(1),
            inputs=self.inputs,
            variables=(variable,),
            column_components=components,
        )

    @cached_property
    def column_index(self) -> pd.Index:
        """The encoded columns' names, as the index of a Fit's coefficients."""
        columns = self.columns
        if all(type(name) is int and name == index for index, name in enumerate(columns)):
            return pd.RangeIndex(len(columns))
        return pd.Index(columns, tupleize_cols=False)

    @cached_property
    def _term_indexes_by_name(self) -> dict[Hashable, list[int]]:
        return {
            **{name: [] for name in (*self.excluded, *self.excluded_by)},
            **self.term_aliases,
            **{name: [index] for index, name in enumerate(self.terms)},
        }

    def get_term_indexes(self, name: Hashable, parameter_name: str) -> list[int]:
        """Return the indexes of the terms that `name` denotes; empty if it is excluded."""
        if not isinstance(name, Hashable):
            raise TypeError(f"{parameter_name} must contain names; got {name!r}.")
        if name not in self._term_indexes_by_name and self.formula:
            normalized = normalize_term_name(name)
            matches = [
                known_name
                for known_name in self._term_indexes_by_name
                if normalize_term_name(known_name) == normalized
            ]
            name = matches[0] if len(matches) == 1 else name
        if name not in self._term_indexes_by_name:
            if name in self.columns:
                raise ValueError(
                    f"{parameter_name}: {name!r} is one column of a term that is selected as a "
                    "unit. Use the term "
                    f"{self.terms[self.term_of_column[self.columns.index(name)]]!r}, or select "
                    "factors by level with factors='levels'."
                )
            raise create_unknown_name_error(parameter_name, name, [*self.terms, *self.term_aliases])
        if parameter_name == "include" and name in self.excluded_by:
            raise InfeasibleError(
                f"{name!r} is included, but it needs {self.excluded_by[name]!r}, which is "
                "excluded. Change include or exclude."
            )
        return list(self._term_indexes_by_name[name])

    def get_input_names(self, column_indexes: Iterable[int]) -> list[Hashable]:
        """Return the input names on which the encoded columns `column_indexes` depend."""
        names = (name for v in self._get_variables(column_indexes).values() for name in v.inputs)
        return list(dict.fromkeys(names))

    def get_input_levels(self, column_indexes: Iterable[int]) -> dict[Hashable, Any]:
        """Map each input of `column_indexes` to the texts that it is matched with, or to None."""
        levels: dict[Hashable, Any] = dict.fromkeys(self.get_input_names(column_indexes))
        for variable in self._get_variables(column_indexes).values():
            pairs: list[tuple[Hashable, Hashable]] = []
            pairs += variable.expression.compared_texts if variable.expression else []
            if variable.source_column is not None:
                pairs += [(variable.source_column, level) for level in variable.levels or ()]
            for name, level in pairs:
                if isinstance(level, str):
                    levels[name] = (*(levels[name] or ()), level)
        return levels

    def _get_variables(self, column_indexes: Iterable[int]) -> dict[int, RegressionVariable]:
        return {
            v: self.variables[v]
            for column in column_indexes
            for v, _ in self.column_components[column]
        }

    def find_partitions_of_unity(self, column_indexes: np.ndarray) -> list[list[int]]:
        """Return the positions in `column_indexes` of each whole basis that always sums to 1."""
        components = [self.column_components[column] for column in column_indexes]
        partitions = []
        for index, variable in self._get_variables(column_indexes).items():
            positions = [i for i, item in enumerate(components) if [v for v, _ in item] == [index]]
            is_whole = len(positions) == variable.width
            if is_whole and variable.expression and variable.expression.is_partition_of_unity:
                partitions.append(positions)
        return partitions

    def find_dependent_columns(self, name: Hashable) -> np.ndarray:
        """Return the indexes of the encoded columns that depend on the input `name`."""
        if name not in self.inputs:
            raise create_unknown_name_error("name", name, self.inputs)
        return np.flatnonzero(
            [name in self.get_input_names([column]) for column in range(len(self.columns))]
        )

    def encode_rows(
        self, X: Any, column_indexes: np.ndarray, derivative_name: Hashable = None
    ) -> np.ndarray:
        """Return the rows of `X` as a matrix of the encoded columns `column_indexes`.

        A row with a missing value in a required input column is all NaN. With a `derivative_name`,
        the matrix holds the columns' derivatives in that input.
        """
        names, inputs = self.get_input_names(column_indexes), self.inputs
        if hasattr(X, "tocsc") and names and X.shape[1:] == (len(inputs),):
            # Only the required columns of a sparse matrix are made dense.
            positions = pd.Index(inputs, tupleize_cols=False).get_indexer(names)
            X, inputs = X.tocsc()[:, positions].toarray(), tuple(names)
        elif hasattr(X, "tocsc") and X.shape[1:] == (len(inputs),):
            return np.empty((X.shape[0], 0))
        table = convert_rows_to_dataframe(X, inputs)
        if missing_names := [name for name in names if name not in table.columns]:
            has_positional_inputs = self.inputs == tuple(range(len(self.inputs)))
            remedy = (
                "it was fitted on an array, so pass an array"
                if has_positional_inputs
                else "add them"
            )
            raise ValueError(
                f"X lacks the model's columns {format_names(missing_names)}; {remedy}."
            )
        columns = {name: read_column(name, table[name]) for name in names}
        missing_masks = [
            missing_mask
            for missing_mask in map(find_missing_values, columns.values())
            if missing_mask is not None
        ]
        row_count = len(table)
        if missing_masks:
            is_complete = ~np.logical_or.reduce(missing_masks)
            columns = {name: values[is_complete] for name, values in columns.items()}
            row_count = int(is_complete.sum())
        if row_count == 0:
            return np.full((len(table), len(column_indexes)), np.nan)
        values = {
            v: variable.encode_columns(columns)
            for v, variable in self._get_variables(column_indexes).items()
        }
        if derivative_name is None:
            components = [self.column_components[column] for column in column_indexes]
            matrix = build_matrix(values, components, row_count)
        else:
            matrix = np.empty((row_count, len(column_indexes)), order="F")
            derivatives = self._differentiate_columns(
                columns,
                column_indexes,
                derivative_name,
                lambda index, component: get_component_values(values[index], component),
            )
            with np.errstate(all="ignore"):
                for position, derivative in enumerate(derivatives):
                    matrix[:, position] = derivative
        if not missing_masks:
            return matrix
        padded = np.full((len(table), len(column_indexes)), np.nan)
        padded[is_complete] = matrix
        return padded

    def encode_point(
        self, x: Any, column_indexes: np.ndarray, derivative_name: Hashable = None
    ) -> list[Any]:
        """Return one row's encoded columns `column_indexes`, which may be Pyomo expressions.

        `x` is indexed by variable name: a dict, a Series or an indexed Var. A factor is passed as
        its level, or as one entry for each of its encoded columns. With a `derivative_name`, the
        result is the columns' derivatives in that input.
        """
        # For a mapping, only the required entries are inspected.
        row = normalize_rows(
            x, self.get_input_names(column_indexes) if is_mapping(x) else self.inputs
        )
        if isinstance(row, pd.DataFrame):
            if len(row) != 1:
                raise ValueError(
                    f"x has {len(row)} rows, but an expression is built for one row. Call it once "
                    "per row, or use predict."
                )
            row = {name: column.iloc[0] for name, column in row.items()}
        values = self._encode_row(row, column_indexes, derivative_name, lambda value: value)
        if not any(map(has_large_monomial, values)):
            return values
        scaled_values = self._encode_row(row, column_indexes, derivative_name, scale_input)
        pairs = zip(values, scaled_values, strict=True)
        return [scaled if needs_scaled_inputs(value) else value for value, scaled in pairs]

    def _encode_row(
        self,
        row: Any,
        column_indexes: np.ndarray,
        derivative_name: Hashable,
        convert_input: Callable[[Any], Any],
    ) -> list[Any]:
        names, variables = self.get_input_names(column_indexes), self._get_variables(column_indexes)
        inputs = {name: convert_input(_get_entry(row, name)) for name in names}
        encoded = {index: _encode_variable(inputs, v) for index, v in variables.items()}

        def get_component(index: int, component: int) -> Any:
            if isinstance(values := encoded[index], list):
                return values[component]
            if (value := _get_entry(row, self.variables[index].format_label(component))) is None:
                raise values
            return value

        if derivative_name is None:
            return [
                reduce(mul, (get_component(*item) for item in self.column_components[column]))
                for column in column_indexes
            ]
        for index, variable in variables.items():
            if derivative_name in variable.inputs and not isinstance(error := encoded[index], list):
                raise error
        if any(map(_is_missing, inputs.values())):
            return [nan] * len(column_indexes)
        derivatives = self._differentiate_columns(
            inputs, column_indexes, derivative_name, get_component
        )
        return [value if is_symbolic(value) else float(value) for value in derivatives]

    def _differentiate_columns(
        self,
        inputs: Mapping[Hashable, Any],
        column_indexes: np.ndarray,
        name: Hashable,
        get_component: Callable[[int, int], Any],
    ) -> Iterator[Any]:
        """Yield each encoded column's derivative in `name`, by the product rule."""
        derivatives = {
            index: variable.differentiate(inputs, name)
            for index, variable in self._get_variables(column_indexes).items()
            if name in variable.inputs
        }
        for column in column_indexes:
            components, total = self.column_components[column], 0.0
            for index, component in (item for item in components if item[0] in derivatives):
                # `0 * value` is NaN where the column is undefined: 1/x is finite at -1, log(x) not.
                value, term = get_component(index, component), derivatives[index][component]
                others = (get_component(*item) for item in components if item[0] != index)
                total = total + reduce(
                    mul, others, term if is_symbolic(value) else term + 0 * value
                )
            yield total


def _encode_variable(row: Any, variable: RegressionVariable) -> list[Any] | ValueError:
    """Return the variable's columns on `row`, or the error to raise unless `row` has them."""
    values = {name: _get_entry(row, name) for name in variable.inputs}
    if missing_names := [name for name, value in values.items() if value is None]:
        return ValueError(f"x lacks the model's columns {format_names(missing_names)}; add them.")
    if any(map(_is_missing, values.values())):
        return [nan] * variable.width
    try:
        return variable.encode_row(values)
    except DiscontinuityError as error:
        return ValueError(
            f"{variable.name!r} has no Pyomo form in a variable: {error}. Pass its input as data, "
            "or pass a variable for each of its columns, such as "
            f"x[{variable.format_label(variable.width - 1)!r}]."
        )


def _is_missing(value: Any) -> bool:
    return value is pd.NA or (isinstance(value, float) and isnan(value))


def _get_entry(x: Any, name: Hashable) -> Any:
    try:
        return x[name]
    except (KeyError, IndexError, TypeError):
        return None
