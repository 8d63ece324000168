"""A table of candidate terms that keeps each term's definition in the original inputs."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyomo_subset.data.input.columns import read_column
from pyomo_subset.data.variables import RegressionVariable
from pyomo_subset.errors import format_names

# A vectorised function may round an element differently at another position in its array.
_RECOMPUTATION_TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False)
class BasisDefinition:
    """The table that a basis was built from, and its derived terms by name."""

    source: pd.DataFrame
    variables: Mapping[Hashable, RegressionVariable]

    def build_table(self) -> "BasisTable":
        """Return the columns of `source`, followed by the derived terms."""
        terms = {name: _evaluate_term(v, self.source) for name, v in self.variables.items()}
        table = BasisTable(
            pd.concat([self.source, pd.DataFrame(terms, index=self.source.index)], axis=1)
        )
        table._definition = self
        return table


class BasisTable(pd.DataFrame):
    """The DataFrame that `make_basis` returns. Selecting rows or columns keeps the definitions."""

    _metadata = ["_definition"]  # noqa: RUF012  (pandas declares it as a list)
    _definition: BasisDefinition | None = None

    @property
    def _constructor(self) -> type["BasisTable"]:
        return BasisTable


def get_derived_variables(X: Any) -> dict[Hashable, RegressionVariable]:
    """Return the columns of `X` that `make_basis` derived, by name; none for any other table."""
    if not isinstance(X, BasisTable) or X._definition is None:
        return {}
    variables = X._definition.variables
    return {name: variables[name] for name in X.columns if name in variables}


def get_monomial_powers(variable: RegressionVariable) -> dict[Hashable, int]:
    """Return the power of each input in a term of a basis; empty unless it is a monomial."""
    if variable.expression is None:
        return {} if variable.levels else {variable.name: 1}
    names, factors = variable.expression.column_names, variable.expression.text.split("*")
    matches = [re.fullmatch(r"(x\d+)(?:\^(\d+))?", factor) for factor in factors]
    return {names[m[1]]: int(m[2] or 1) for m in matches if m} if all(matches) else {}


def extract_inputs(basis: BasisTable) -> pd.DataFrame:
    """Return the columns of `basis` that are not derived, and every input that it has lost.

    Raises:
        ValueError: If a derived column differs from its definition.
    """
    variables = get_derived_variables(basis)
    inputs = pd.DataFrame(basis).drop(columns=list(variables))
    required_names = {name for variable in variables.values() for name in variable.inputs}
    if basis._definition and not required_names.issubset(inputs.columns):
        inputs = _restore_inputs(inputs, basis._definition.source, required_names)
    for name, variable in variables.items():
        values, expected = read_column(name, basis[name]), _evaluate_term(variable, inputs)
        if not isinstance(values, np.ndarray) or not np.allclose(
            values.astype(float), expected, _RECOMPUTATION_TOLERANCE, 0, equal_nan=True
        ):
            raise ValueError(
                f"The basis column {name!r} no longer equals its definition in "
                f"{format_names(variable.inputs)}. Modify the inputs and call make_basis again, "
                "or pass pandas.DataFrame(basis) to use the columns as plain data."
            )
    return inputs


def _restore_inputs(
    inputs: pd.DataFrame, source: pd.DataFrame, required_names: set[Hashable]
) -> pd.DataFrame:
    """Return `inputs` with the `required_names` that it lacks, looked up in `source` by label."""
    lost_names = [n for n in source.columns if n in required_names and n not in inputs.columns]
    if not source.index.equals(inputs.index):
        if not (source.index.is_unique and inputs.index.isin(source.index).all()):
            raise ValueError(
                f"The basis lacks its inputs {format_names(lost_names)}, and its row labels do "
                "not identify the original rows. Keep those columns, or use unique row labels."
            )
        source = source.loc[inputs.index]
    table = pd.concat([inputs, source[lost_names]], axis=1)
    ordered_names = [name for name in source.columns if name in table.columns]
    return table[list(dict.fromkeys([*ordered_names, *table.columns]))]


def _evaluate_term(variable: RegressionVariable, table: pd.DataFrame) -> Any:
    return variable.encode_columns({n: read_column(n, table[n]) for n in variable.inputs})
