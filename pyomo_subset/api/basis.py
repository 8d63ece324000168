"""`make_basis`: a library of candidate terms for a surrogate model."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import combinations_with_replacement, permutations
from typing import Any

import numpy as np
import pandas as pd

from pyomo_subset.data.basis_table import BasisDefinition, get_derived_variables
from pyomo_subset.data.input.columns import convert_to_floats, read_column
from pyomo_subset.data.input.limits import MAX_COLUMNS, check_matrix_size
from pyomo_subset.data.input.tables import convert_to_dataframe
from pyomo_subset.data.schema import normalize_names
from pyomo_subset.data.transforms.expressions import TransformExpression
from pyomo_subset.data.variables import RegressionVariable
from pyomo_subset.errors import create_unknown_name_error, format_names
from pyomo_subset.runtime.options import validate_integer

# Each function's term, as a format string over its inputs.
_TEMPLATES = {
    **{name: name + "({0})" for name in ("log", "log10", "exp", "sqrt", "sin", "cos", "tanh")},
    "reciprocal": "1/{0}",
    "ratio": "{0}/{1}",
}


def make_basis(X: Any, *, degree: int = 2, functions: Any = None) -> pd.DataFrame:
    """Return a table of candidate terms, whose fits take the columns of `X` as their inputs.

    The table has the columns of `X`, their monomials (`a^2`, `a*b`), and then the terms of
    `functions`. Text, category and boolean columns are kept, and enter no other term.

    Args:
        X: A table or an array of inputs.
        degree: The largest total degree of a monomial; 1 adds none.
        functions: Names from `"log"`, `"log10"`, `"exp"`, `"sqrt"`, `"sin"`, `"cos"`, `"tanh"`,
            `"reciprocal"` (`1/a`) and `"ratio"` (`a/b` for each ordered pair). A list applies each
            to every numeric column; a dict maps each to its columns, which for `"ratio"` are the
            denominators.

    Raises:
        ValueError: If a term is undefined or overflows within the range of its inputs, or if there
            are more than 10,000 terms.

    Examples:
        >>> import numpy as np
        >>> import pyomo_subset as ps
        >>> rng = np.random.default_rng(0)
        >>> a, b = rng.uniform(1, 5, (2, 50))
        >>> basis = ps.make_basis({"a": a, "b": b}, degree=2, functions=["log"])
        >>> list(basis.columns)
        ['a', 'b', 'a^2', 'a*b', 'b^2', 'log(a)', 'log(b)']
        >>> fit = ps.best_subset(basis, a * b + 3 * np.log(a), "bic")
        >>> fit.selected, fit.predict({"a": 1, "b": 4}).round(6).tolist()
        (['a*b', 'log(a)'], [4.0])
    """
    degree = validate_integer("degree", degree, 1)
    if get_derived_variables(X):
        raise ValueError(
            "X is already a basis. Call make_basis once on the original inputs, with all the "
            "functions."
        )
    table = pd.DataFrame(convert_to_dataframe(X), copy=True)
    columns = _read_numeric_columns(table)
    names, arguments = list(columns), _resolve_functions(functions, list(columns))
    _check_term_count(table, len(names), degree, arguments)
    for function, function_names in arguments.items():
        for name in function_names:
            _check_domain(function, name, columns[name])
    variables = [_create_term(*term) for term in _generate_terms(names, degree, arguments)]
    name_counts = Counter([*table.columns, *(variable.name for variable in variables)])
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise ValueError(
            f"make_basis produces the duplicate names {format_names(duplicates)}; rename or "
            "remove those columns of X."
        )
    basis = BasisDefinition(table, {v.name: v for v in variables}).build_table()
    for variable in variables:
        _check_overflow(variable, basis[variable.name], columns)
    return basis


def _read_numeric_columns(table: pd.DataFrame) -> dict[Hashable, np.ndarray]:
    """Return the columns that terms are derived from; NaN is a missing value."""
    columns = {}
    for name, column in table.items():
        values = read_column(name, column)
        if isinstance(values, np.ndarray) and pd.api.types.infer_dtype(column) != "boolean":
            columns[name] = convert_to_floats(values)
            if (is_infinite := np.isinf(columns[name])).any():
                raise ValueError(
                    f"Column {name!r} contains infinity, first in row "
                    f"{table.index[is_infinite.argmax()]}. Correct or remove those rows."
                )
    if not columns:
        raise ValueError("X has no numeric column; convert its inputs to a numeric type.")
    return columns


def _resolve_functions(functions: Any, names: list[Hashable]) -> dict[str, list[Hashable]]:
    """Return the columns to which each of `functions` applies."""
    if not isinstance(functions, Mapping):
        functions = dict.fromkeys(normalize_names(functions), names)
    arguments = {}
    for function, function_names in functions.items():
        key = function.__name__ if isinstance(function, np.ufunc) else function
        if key not in _TEMPLATES:
            raise ValueError(
                f"functions: {key!r} is unknown. Choose from {', '.join(_TEMPLATES)}, as in "
                "['log'] or {'log': ['column']}; add any other transform as a column of X."
            )
        arguments[key] = list(dict.fromkeys(normalize_names(function_names)))
        for name in arguments[key]:
            if name not in names:
                raise create_unknown_name_error(f"functions[{key!r}]", name, names)
    return arguments


def _check_term_count(
    table: pd.DataFrame, input_count: int, degree: int, arguments: Mapping[str, Sequence[Hashable]]
) -> None:
    term_count = table.shape[1] + math.comb(input_count + degree, input_count) - 1 - input_count
    for function, names in arguments.items():
        term_count += len(names) * (input_count - 1 if function == "ratio" else 1)
    if term_count > MAX_COLUMNS:
        raise ValueError(
            f"A basis of degree={degree} in {input_count} columns has {term_count:,} terms; the "
            f"limit is {MAX_COLUMNS:,}. Lower degree, or pass fewer columns or functions."
        )
    check_matrix_size(len(table), term_count, table.shape[1])


def _check_domain(function: str, name: Hashable, values: np.ndarray) -> None:
    """Raise ValueError unless `function` is defined from the least of `values` to the greatest."""
    lower = np.fmin.reduce(values, initial=math.inf)
    upper = np.fmax.reduce(values, initial=-math.inf)
    if function in ("log", "log10") and lower <= 0:
        requirement = "positive values"
    elif function == "sqrt" and lower < 0:
        requirement = "non-negative values"
    elif function in ("reciprocal", "ratio") and lower <= 0 <= upper:
        requirement = "a denominator whose range excludes 0"
    else:
        return
    raise ValueError(
        f"{function!r} needs {requirement}, but column {name!r} ranges from {lower:g} to "
        f"{upper:g}. Shift that column, or list the others: functions={{{function!r}: [...]}}."
    )


def _check_overflow(
    variable: RegressionVariable, term: pd.Series, columns: Mapping[Hashable, np.ndarray]
) -> None:
    is_complete = ~np.isnan([columns[name] for name in variable.inputs]).any(axis=0)
    if (is_overflow := is_complete & ~np.isfinite(term.to_numpy())).any():
        row_index = is_overflow.argmax()
        values = ", ".join(f"{n!r} is {columns[n][row_index]:g}" for n in variable.inputs)
        raise ValueError(
            f"The term {variable.name!r} overflows in row {term.index[row_index]}, where {values}. "
            "Rescale the column, lower degree, or omit the function for that column."
        )


def _generate_terms(
    names: list[Hashable], degree: int, arguments: Mapping[str, Sequence[Hashable]]
) -> Iterator[tuple[str, Sequence[Hashable]]]:
    """Yield each derived term as a format string and its inputs."""
    for total_degree in range(2, degree + 1):
        for powers in map(Counter, combinations_with_replacement(names, total_degree)):
            factors = (f"{{{i}}}" + f"^{k}" * (k > 1) for i, k in enumerate(powers.values()))
            yield "*".join(factors), list(powers)
    for function, function_names in arguments.items():
        if function == "ratio":
            pairs = (pair for pair in permutations(names, 2) if pair[1] in function_names)
            yield from ((_TEMPLATES[function], pair) for pair in pairs)
        else:
            yield from ((_TEMPLATES[function], [name]) for name in function_names)


def _create_term(template: str, inputs: Sequence[Hashable]) -> RegressionVariable:
    # The expression is parsed over placeholders, so a column's name is never read as syntax.
    placeholders = {f"x{index}": name for index, name in enumerate(inputs)}
    expression = TransformExpression(template.format(*placeholders), placeholders)
    return RegressionVariable(template.format(*map(_format_input_name, inputs)), expression)


def _format_input_name(name: Hashable) -> str:
    if not isinstance(name, str):
        return f"x[{name}]"
    return name if name.isidentifier() else f"`{name}`"
