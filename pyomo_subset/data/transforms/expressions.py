"""The transforms inside a formula, such as `log(x)` or `I(a / b)`.

The text is parsed and interpreted, never executed: only arithmetic, comparisons and `FUNCTIONS`
are supported. Column names are looked up as data.
"""

import ast
import copy
import operator
import re
import unicodedata
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from pyomo_subset.data.input.columns import (
    CategoricalColumn,
    convert_to_categorical,
    convert_to_floats,
    read_exact_numbers,
)
from pyomo_subset.data.input.levels import match_levels
from pyomo_subset.data.input.limits import MAX_BASIS_COLUMNS
from pyomo_subset.data.transforms.arguments import (
    get_function_name,
    get_node_name,
    is_string_literal,
    read_constant,
)
from pyomo_subset.data.transforms.bases import BASES, FunctionBasis
from pyomo_subset.data.transforms.derivatives import PARTIAL_DERIVATIVES
from pyomo_subset.data.transforms.factors import parse_factor
from pyomo_subset.data.transforms.operations import (
    COMPARISONS,
    ELEMENTWISE_FUNCTIONS,
    OPERATORS,
    DiscontinuityError,
    apply_function,
    apply_operator,
    is_symbolic,
)
from pyomo_subset.data.transforms.quoting import QUOTED_PATTERN
from pyomo_subset.errors import create_unknown_name_error, format_names

FUNCTIONS = ("C", "I", "Q", "center", "scale", *ELEMENTWISE_FUNCTIONS, *BASES)
# The R names that are no Python syntax.
_R_SPELLINGS = {"^": "**", "as.factor": "factor", "Boundary.knots": "boundary_knots"}
# The evaluator recurses, also when a deep call stack already surrounds it.
_MAX_DEPTH = 200


class TransformExpression:
    """A parsed transform. The first evaluation fits its means, scales and knots.

    Attributes:
        text: The source text.
        inputs: The names of the input columns that it references.
        column_names: Maps each name in `text` to its input column.
        compared_texts: Each input that is compared with quoted text, with that text.
        factor: The options of `C()` or an equivalent, if the transform is a factor.
        state: What fitting learned, in built-in types: a dict for each comparison, `center`,
            `scale` and basis, in the order of `text`. Each is empty until it is fitted.
        width: An estimate of its output column count, available before evaluation; exact after
            `restore_state`.
        key: A hashable value that is equal for all spellings of the transform.
    """

    def __init__(self, text: str, columns: Mapping[str, Hashable]) -> None:
        self.text = text
        code, self._quoted_names = _translate_to_python(text)
        self.width = 1
        self.column_names: dict[str, Hashable] = {}
        self.compared_texts: list[tuple[Hashable, str]] = []
        self._state_indexes: dict[ast.expr, int] = {}
        try:
            tree = ast.parse(code, mode="eval").body
            self.key = (ast.dump(tree), *self._quoted_names)
        except (SyntaxError, RecursionError, MemoryError, ValueError):
            raise ValueError(f"formula: cannot parse {text[:200]!r}; check its syntax.") from None
        self._tree, self.factor = parse_factor(tree, text)
        self._validate_node(self._tree, columns, 0)
        if self.factor and get_function_name(self._tree) in BASES:
            raise ValueError(f"formula: {text!r} has several columns; remove the C().")
        self.inputs = tuple(dict.fromkeys(self.column_names.values()))
        self.state: list[dict[str, Any]] = [{} for _ in self._state_indexes]

    def copy_unfitted(self) -> "TransformExpression":
        """Return a copy whose next evaluation fits its own `state`."""
        expression = copy.copy(self)
        expression.state = [{} for _ in self.state]
        return expression

    def restore_state(self, state: list[dict[str, Any]]) -> None:
        """Adopt the `state` of a fitted transform with the same text; raise if it is incomplete."""
        if len(state) != len(self.state) or not all(isinstance(s, dict) and s for s in state):
            raise ValueError(f"{self.text!r} is not fitted")
        self.state = state
        for node, index in self._state_indexes.items():
            if isinstance(node, ast.Call) and get_function_name(node) in BASES:
                self.width = self._create_basis(node).compute_width()
            elif isinstance(node, ast.Call):
                state[index] = {name: float(state[index][name]) for name in ("mean", "scale")}

    def _get_state(self, node: ast.expr) -> dict[str, Any]:
        return self.state[self._state_indexes[node]]

    @property
    def source_column(self) -> Hashable | None:
        """The input column's name if the transform is exactly `C(name)`, else None."""
        is_column_reference = (
            self.factor is not None and get_node_name(self._tree, self._quoted_names) is not None
        )
        return self.inputs[0] if is_column_reference else None

    @property
    def is_partition_of_unity(self) -> bool:
        """Whether it is a cubic spline basis whose columns sum to 1 at every input."""
        tree = self._tree
        return (
            isinstance(tree, ast.Call)
            and get_function_name(tree) in ("cr", "cc")
            and len(tree.args) <= 2
            and not any(item.arg in ("constraints", "extrapolation") for item in tree.keywords)
        )

    def evaluate(self, columns: Mapping[Hashable, Any]) -> Any:
        """Evaluate on columns without missing values, or on a row of numbers or expressions."""
        is_fitting = not all(self.state)
        with np.errstate(all="ignore"):
            values = self._evaluate_node(self._tree, columns)
        learned = (value for state in self.state if is_fitting for value in state.values())
        if not all(np.isfinite(np.asarray(v, float)).all() for v in learned if v is not None):
            raise ValueError(
                f"formula: {self.text!r} learns a mean, scale or knot that is NaN or infinite. "
                "Correct or rescale its input."
            )
        return values

    def differentiate(self, columns: Mapping[Hashable, Any], name: Hashable) -> list[Any]:
        """Return each fitted output column's derivative in `name`, which is one of `inputs`.

        Raises:
            DiscontinuityError: If the transform is discontinuous in that input.
        """
        tree = self._tree
        with np.errstate(all="ignore"):
            if not (isinstance(tree, ast.Call) and get_function_name(tree) in BASES):
                return [self._differentiate_node(tree, columns, name)]
            x = convert_to_floats(self._evaluate_node(tree.args[0], columns))
            inner_derivative = self._differentiate_node(tree.args[0], columns, name)
            return [
                apply_operator(operator.mul, derivative, inner_derivative)
                for derivative in self._create_basis(tree).differentiate(x)
            ]

    def _differentiate_node(
        self, node: Any, columns: Mapping[Hashable, Any], name: Hashable
    ) -> Any:
        """Return the derivative by the chain rule; None if `node` does not reference `name`."""
        if (node_name := get_node_name(node, self._quoted_names)) is not None:
            return 1.0 if self.column_names[node_name] == name else None
        is_call = isinstance(node, ast.Call)
        children = node.args if is_call else ast.iter_child_nodes(node)
        operands = [child for child in children if isinstance(child, ast.expr)]
        derivatives = [self._differentiate_node(operand, columns, name) for operand in operands]
        if all(derivative is None for derivative in derivatives):
            return None
        operation = get_function_name(node) if is_call else type(getattr(node, "op", node))
        if operation in ("center", "scale"):
            return derivatives[0] / self._get_state(node)["scale"]
        if operation not in PARTIAL_DERIVATIVES:
            raise DiscontinuityError("a comparison or rounding is discontinuous")
        values = [convert_to_floats(self._evaluate_node(operand, columns)) for operand in operands]
        return sum(
            apply_operator(operator.mul, rule(*values), derivative)
            for rule, derivative in zip(PARTIAL_DERIVATIVES[operation], derivatives, strict=True)
            if derivative is not None
        )

    def _create_basis(self, call: ast.Call) -> FunctionBasis:
        state = self._get_state(call)
        return FunctionBasis(get_function_name(call), *self._parse_basis_options(call), state)

    def _get_arguments(self, call: ast.Call, count: int) -> list[ast.expr]:
        if len(call.args) != count or call.keywords:
            raise ValueError(
                f"formula: in {self.text!r}, {get_function_name(call)}() takes "
                f"{'one argument' if count == 1 else 'two arguments'}."
            )
        return call.args

    def _validate_node(self, node: ast.expr, columns: Mapping[str, Hashable], depth: int) -> None:
        """Raise ValueError for unsupported syntax, and record the referenced columns."""
        if depth > _MAX_DEPTH:
            raise ValueError(
                f"formula: {self.text[:80]!r} nests over {_MAX_DEPTH} operations; precompute it "
                "as a column."
            )
        if isinstance(node, ast.Compare) or get_function_name(node) in ("center", "scale", *BASES):
            self._state_indexes[node] = len(self._state_indexes)
        children: list[ast.expr] = []
        if (name := get_node_name(node, self._quoted_names)) is not None:
            self.column_names[name] = _resolve_column_name(name, columns)
        elif isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
            children = [node.left, node.right]
        elif isinstance(node, ast.UnaryOp) and type(node.op) in OPERATORS:
            children = [node.operand]
        elif isinstance(node, ast.Compare) and [type(op) in COMPARISONS for op in node.ops] == [1]:
            children = [
                operand
                for operand in (node.left, *node.comparators)
                if not is_string_literal(operand)
            ]
            column, literal = sorted((node.left, *node.comparators), key=is_string_literal)
            if is_string_literal(literal):
                if (name := get_node_name(column, self._quoted_names)) is None:
                    raise self._build_text_comparison_error()
                column_name = _resolve_column_name(name, columns)
                self.compared_texts.append((column_name, ast.literal_eval(literal)))
        elif isinstance(node, ast.Call) and get_function_name(node) in FUNCTIONS[1:] and node.args:
            if get_function_name(node) in BASES:
                self.width = self._estimate_basis_width(node)
                children = node.args[:1]
            elif get_function_name(node) in ("minimum", "maximum"):
                children = self._get_arguments(node, 2)
            else:
                children = self._get_arguments(node, 1)
        elif not (isinstance(node, ast.Constant) and isinstance(node.value, int | float)):
            raise ValueError(
                f"formula: {self.text!r} is not supported. A term may use arithmetic, one "
                f"comparison and {', '.join(FUNCTIONS)}; precompute anything else as a column."
            )
        for child in children:
            if isinstance(child, ast.Call) and get_function_name(child) in BASES:
                raise ValueError(
                    f"formula: in {self.text!r}, {get_function_name(child)}() must be outermost."
                )
            self._validate_node(child, columns, depth + 1)

    def _parse_basis_options(self, call: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        args = [read_constant(arg, self.text) for arg in call.args[1:]]
        options = {str(item.arg): read_constant(item.value, self.text) for item in call.keywords}
        return args, options

    def _estimate_basis_width(self, call: ast.Call) -> int:
        args, options = self._parse_basis_options(call)
        sizes = [*args[:3], *(options.get(name) for name in ("degree", "df", "knots"))]
        counts = [len(size) if isinstance(size, list | tuple) else size for size in sizes]
        width = max([1, *(count for count in counts if isinstance(count, int | float))])
        if width > MAX_BASIS_COLUMNS:
            raise ValueError(
                f"formula: {self.text!r} exceeds the limit of {MAX_BASIS_COLUMNS} columns "
                "for one basis; reduce degree, df or knots."
            )
        return int(width)

    def _evaluate_node(self, node: Any, columns: Mapping[Hashable, Any]) -> Any:
        if (name := get_node_name(node, self._quoted_names)) is not None:
            column_name = self.column_names[name]
            return read_exact_numbers(column_name, columns[column_name])
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.UnaryOp):
            return apply_operator(
                OPERATORS[type(node.op)], self._evaluate_node(node.operand, columns)
            )
        if isinstance(node, ast.BinOp):
            operands = (
                self._evaluate_node(node.left, columns),
                self._evaluate_node(node.right, columns),
            )
            return apply_operator(OPERATORS[type(node.op)], *operands)
        if isinstance(node, ast.Compare):
            return self._evaluate_comparison(node, columns)
        function = get_function_name(node)
        x = self._evaluate_node(node.args[0], columns)
        if function == "I":
            return x
        if function in ELEMENTWISE_FUNCTIONS:
            return apply_function(
                function, x, *(self._evaluate_node(a, columns) for a in node.args[1:])
            )
        x, state = convert_to_floats(x), self._get_state(node)
        if function in BASES:
            return self._evaluate_basis(self._create_basis(node), x)
        if not state:
            scale = np.std(x, ddof=1) if function == "scale" else 1.0
            state.update(mean=float(np.mean(x)), scale=float(scale) or 1.0)
        return (x - state["mean"]) / state["scale"]

    def _evaluate_comparison(self, node: ast.Compare, columns: Mapping[Hashable, Any]) -> Any:
        compare, operands = COMPARISONS[type(node.ops[0])], [node.left, node.comparators[0]]
        if is_fitting := not self._get_state(node):
            self._get_state(node)["is_fitted"] = True
        if any(map(is_string_literal, operands)):
            return self._evaluate_text_comparison(compare, operands, columns, is_fitting)
        left, right = (self._evaluate_node(operand, columns) for operand in operands)
        if is_fitting and compare in (operator.eq, operator.ne):
            value, column = sorted((left, right), key=np.ndim)
            is_constant = np.ndim(value) < np.ndim(column)
            if is_constant and not apply_operator(operator.eq, column, value).any():
                raise self._build_level_error(value, convert_to_categorical(column))
        return apply_operator(compare, left, right)

    def _evaluate_text_comparison(
        self,
        compare: Any,
        operands: list[ast.expr],
        columns: Mapping[Hashable, Any],
        is_fitting: bool,
    ) -> Any:
        column, literal = sorted(operands, key=is_string_literal)
        name, text = get_node_name(column, self._quoted_names), ast.literal_eval(literal)
        values = None if name is None else columns[self.column_names[name]]
        if is_symbolic(values):
            raise DiscontinuityError("it compares a factor's level with text")
        is_equality = compare in (operator.eq, operator.ne)
        if is_fitting and not (isinstance(values, CategoricalColumn) and is_equality):
            raise self._build_text_comparison_error()
        # New rows may store the fitted string levels as numbers.
        is_scalar = not isinstance(values, CategoricalColumn | np.ndarray)
        if not isinstance(values, CategoricalColumn):
            values = convert_to_categorical(
                np.array([values], dtype=object) if is_scalar else values
            )
        indexes = match_levels(name, values.levels.tolist(), [text])
        is_equal = np.array([index == 0 for index in indexes] + [False])[values.codes]
        if is_fitting and not is_equal.any():
            raise self._build_level_error(text, values)
        result = compare(is_equal, True) * 1.0
        return result[0] if is_scalar else result

    def _build_text_comparison_error(self) -> ValueError:
        return ValueError(
            f"formula: in {self.text!r}, a string comparison requires a text column and == or !=."
        )

    def _build_level_error(self, value: Any, column: CategoricalColumn) -> ValueError:
        present_levels = column.levels[np.unique(column.codes)].tolist()
        value = value.item() if isinstance(value, np.generic) else value
        return ValueError(
            f"formula: {self.text!r} compares with {value!r}, which none of the fitted rows has. "
            f"Use one of {format_names(present_levels)}, or remove the term."
        )

    def _evaluate_basis(self, basis: FunctionBasis, x: Any) -> Any:
        try:
            if is_symbolic(x):
                return basis.build_expressions(x)
            matrix = basis.evaluate(np.atleast_1d(x))
        except DiscontinuityError:
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise ValueError(f"formula: {self.text!r} failed: {error}") from None
        return matrix if np.ndim(x) else matrix[0]


def _translate_to_python(text: str) -> tuple[str, list[str]]:
    """Return `text` as Python code, and the names in backticks that `_quoted_<index>` replaces."""
    names: list[str] = []

    def translate_token(match: re.Match[str]) -> str:
        if not match[0].startswith("`"):
            # As in R, ^ is a power. String literals are kept.
            return _R_SPELLINGS.get(match[0], match[0])
        names.append(match[0][1:-1])
        return f" _quoted_{len(names) - 1} "

    pattern = rf"{QUOTED_PATTERN}|\^|\bas\.factor\b|\bBoundary\.knots(?=\s*=[^=])"
    return re.sub(pattern, translate_token, text).strip(), names


def _resolve_column_name(name: str, columns: Mapping[str, Hashable]) -> Hashable:
    if name in columns:
        return columns[name]
    # Python's parser applies NFKC to identifiers, which maps the micro sign to a Greek mu.
    for text, column in columns.items():
        if unicodedata.normalize("NFKC", text) == name:
            return column
    raise create_unknown_name_error("formula", name, columns.values())
