"""Expand a formula into terms. Formulaic parses it; size limits apply during the expansion."""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyomo_subset.data.input.limits import MAX_COLUMNS, MAX_FORMULA_LENGTH
from pyomo_subset.data.transforms.expressions import TransformExpression
from pyomo_subset.data.transforms.quoting import mask_quoted, unmask_quoted
from pyomo_subset.data.variables import RegressionVariable
from pyomo_subset.errors import create_unknown_name_error

# During expansion, a term is a bitmask of variables; the intercept is the empty mask.
TermSet = dict[int, None]
_INTERCEPT = 0
_MAX_PRODUCTS = 2_000_000


@dataclass(frozen=True)
class ParsedFormula:
    """A response and its terms, each a product of variables, in ascending interaction order."""

    response: RegressionVariable
    terms: list[tuple[RegressionVariable, ...]]
    intercept: bool
    offset: RegressionVariable | None = None


def parse_formula(
    text: str, columns: Sequence[Hashable], reserved_names: Iterable[Hashable]
) -> ParsedFormula:
    """Parse `response ~ terms`. A dot denotes the other columns, except `reserved_names`."""
    tree = _parse_syntax_tree(text)
    if (
        _get_operator_symbol(tree) != "~"
        or len(tree.args) != 2
        or _get_operator_symbol(tree.args[0])
    ):
        raise ValueError(
            f"formula: {text[:80]!r} needs one response before a ~, as in 'y ~ a + b'. "
            "Write arithmetic on the response as I(y / 2), and non-identifier names in `backticks`."
        )
    expander = _TermExpander(columns)
    response = expander.parse_variable(tree.args[0])
    offset = _parse_offset(tree.args[1], expander.columns)
    expander.reserved_names = {
        *reserved_names,
        *response.inputs,
        *(offset.inputs if offset else ()),
    }
    try:
        terms = expander.expand_sum(tree.args[1], {_INTERCEPT: None}, skips_offsets=True)
    except RecursionError:
        raise ValueError("formula: it is nested too deeply; simplify it.") from None
    products = [expander.get_variables(term) for term in sorted(terms, key=int.bit_count) if term]
    if any(variable is response for product in products for variable in product):
        raise ValueError(f"formula: the response {response.name!r} is also a term; remove it.")
    return ParsedFormula(response, products, _INTERCEPT in terms, offset)


def _parse_offset(node: Any, columns: Mapping[str, Hashable]) -> RegressionVariable | None:
    """Return the sum of the `offset(...)` terms that the right-hand side `node` adds, or None."""
    texts = [
        unmask_quoted(operand.token)
        for is_addition, operand in _list_summands(node)
        if is_addition and _is_offset(operand)
    ]
    if not texts:
        return None
    text = " + ".join("I" + text.removeprefix("offset") for text in dict.fromkeys(texts))
    name = " + ".join(dict.fromkeys(texts))
    if not (expression := TransformExpression(text, columns)).inputs:
        raise ValueError(f"formula: {name!r} references no column; remove it.")
    return RegressionVariable(name, expression)


def _is_offset(node: Any) -> bool:
    is_call = not _get_operator_symbol(node) and node.kind.value == "python"
    return is_call and node.token.startswith("offset(")


def _list_summands(node: Any) -> list[tuple[bool, Any]]:
    """Return each operand in a chain of + and -, and whether it is added, without recursion."""
    summands = []
    while node is not None and _get_operator_symbol(node) in ("+", "-"):
        summands.append((_get_operator_symbol(node) == "+", node.args[-1]))
        node = node.args[0] if len(node.args) == 2 else None
    return ([] if node is None else [(True, node)]) + summands[::-1]


@functools.cache
def _create_operator_resolver() -> Any:
    from formulaic.parser import DefaultOperatorResolver

    return DefaultOperatorResolver()


def _parse_syntax_tree(text: str) -> Any:
    from formulaic.errors import FormulaicError
    from formulaic.parser.algos import tokenize, tokens_to_ast

    if len(text) > MAX_FORMULA_LENGTH:
        raise ValueError(
            f"formula: it has {len(text):,} characters; the limit is {MAX_FORMULA_LENGTH:,}. "
            "Use . for all remaining columns."
        )
    try:
        return tokens_to_ast(tokenize(mask_quoted(text)), _create_operator_resolver())
    except FormulaicError as error:
        cause = unmask_quoted(str(error)).splitlines()[0]
        raise ValueError(
            f"formula: {cause} Quote non-identifier column names in `backticks`."
        ) from None
    except Exception:
        # Formulaic fails in other ways on some mismatched brackets.
        raise ValueError(f"formula: cannot parse {text[:80]!r}; check its brackets.") from None


def _get_operator_symbol(node: Any) -> str:
    """Return the operator symbol of `node`, or an empty string for a leaf."""
    return node.operator.symbol if hasattr(node, "operator") else ""


class _TermExpander:
    """Evaluates Wilkinson notation, and raises ValueError as soon as a size limit is exceeded."""

    def __init__(self, columns: Sequence[Hashable]) -> None:
        self.columns = {str(name): name for name in columns}
        self.reserved_names: set[Hashable] = set()
        self.variables: list[RegressionVariable] = []
        self.variable_indexes: dict[Hashable, int] = {}
        self.product_count = 0

    def get_variables(self, term: int) -> tuple[RegressionVariable, ...]:
        variables = []
        while term:
            lowest_bit = term & -term
            variables.append(self.variables[lowest_bit.bit_length() - 1])
            term ^= lowest_bit
        return tuple(variables)

    def parse_variable(self, token: Any) -> RegressionVariable:
        return self.get_variables(self._parse_leaf(token))[0]

    def _parse_leaf(self, token: Any) -> int:
        text = unmask_quoted(token.token)
        if _is_offset(token):
            raise ValueError(
                f"formula: {text!r} has no coefficient, so it can only be added, as in "
                "'y ~ a + offset(log(t))'."
            )
        if token.kind.value == "python":
            expression = TransformExpression(text, self.columns)
            if not expression.inputs:
                raise ValueError(f"formula: {text!r} references no column; remove it.")
            return self._register_variable(expression.key, RegressionVariable(text, expression))
        if text not in self.columns:
            raise create_unknown_name_error("formula", text, self.columns.values())
        return self._register_column(self.columns[text])

    def _register_column(self, name: Hashable) -> int:
        return self._register_variable(name, RegressionVariable(name))

    def _register_variable(self, key: Hashable, variable: RegressionVariable) -> int:
        if key not in self.variable_indexes:
            self._check_limits(len(self.variables))
            self.variable_indexes[key] = len(self.variables)
            self.variables.append(variable)
        return 1 << self.variable_indexes[key]

    def expand_sum(self, node: Any, terms: TermSet, skips_offsets: bool = False) -> TermSet:
        """Apply a chain of + and - to `terms`."""
        for is_addition, operand in _list_summands(node):
            if skips_offsets and is_addition and _is_offset(operand):
                continue
            if _get_literal_text(operand) == "0":
                is_addition, operand_terms = not is_addition, dict.fromkeys([_INTERCEPT])
            else:
                operand_terms = self._expand_node(operand)
            if is_addition:
                terms.update(operand_terms)
            else:
                for term in operand_terms:
                    terms.pop(term, None)
            self._check_limits(len(terms))
        return terms

    def _expand_node(self, node: Any) -> TermSet:
        symbol = _get_operator_symbol(node)
        if not symbol and node.token == ".":
            remaining_names = (
                name for name in self.columns.values() if name not in self.reserved_names
            )
            return dict.fromkeys(map(self._register_column, remaining_names))
        if not symbol:
            return {_INTERCEPT if _get_literal_text(node) == "1" else self._parse_leaf(node): None}
        if symbol in ("+", "-"):
            return self.expand_sum(node, {})
        if symbol in ("**", "^"):
            return self._expand_power(
                self._expand_node(node.args[0]), _get_literal_text(node.args[1])
            )
        if symbol not in (":", "*", "/", "in"):
            raise ValueError(f"formula: {symbol} is not supported here; use + - : * / or **.")
        left, right = map(self._expand_node, node.args[::-1] if symbol == "in" else node.args)
        if symbol == ":":
            return self._expand_product(left, right)
        if symbol == "*":
            return left | right | self._expand_product(left, right)
        outer_term = 0
        for term in left:
            outer_term |= term
        return left | self._expand_product({outer_term: None}, right)

    def _expand_power(self, base: TermSet, exponent: str) -> TermSet:
        if not (exponent := exponent.lstrip("0")).isdecimal():
            raise ValueError(
                "formula: the exponent of ** must be a positive integer; for a power write "
                "I(x**0.5)."
            )
        if (
            len(base) == 1
            and int(exponent[:9]) > 1
            and (base_variables := self.get_variables(next(iter(base))))
        ):
            power = f"{base_variables[-1].name}**{exponent}"
            raise ValueError(f"formula: ** crosses terms, so {power} adds none; write I({power}).")
        terms, new_terms = dict(base), base
        for _ in range(1, int(exponent[:9])):
            new_terms = {
                term: None for term in self._expand_product(new_terms, base) if term not in terms
            }
            if not new_terms:
                break
            terms.update(new_terms)
            self._check_limits(len(terms))
        return terms

    def _expand_product(self, left: TermSet, right: TermSet) -> TermSet:
        terms: TermSet = {}
        for first in left:
            terms.update(dict.fromkeys([first | second for second in right]))
            self.product_count += len(right)
            self._check_limits(len(terms))
        return terms

    def _check_limits(self, term_count: int) -> None:
        if term_count > MAX_COLUMNS + 1 or self.product_count > _MAX_PRODUCTS:
            raise ValueError(
                f"formula: its expansion exceeds the limit of {MAX_COLUMNS:,} terms or "
                f"{_MAX_PRODUCTS:,} products. Lower the exponent, or cross fewer variables."
            )


def _get_literal_text(node: Any) -> str:
    """Return the text of a literal such as 1, or an empty string for any other node."""
    return node.token if not _get_operator_symbol(node) and node.kind.value == "value" else ""
