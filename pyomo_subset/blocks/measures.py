"""Find a Block's `loss`, `rss` and `criterion` in expressions where Pyomo has expanded them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pyomo.common.numeric_types import native_types
from pyomo.core.expr import SumExpression
from pyomo.core.expr.compare import compare_expressions
from pyomo.core.expr.visitor import ExpressionReplacementVisitor


class MeasureReplacer(ExpressionReplacementVisitor):
    """Substitutes `images` by `id`, and for each pair of `expansions` the second for the first.

    `core.scale_model` expands a named Expression. So does `body += x`, which
    `core.add_slack_variables` uses; it also appends `x` to the expansion if that is a sum.
    """

    def __init__(self, images: dict[int, Any], expansions: Iterable[tuple[Any, Any]]) -> None:
        super().__init__(images)
        # By the `id` of their first variable, so that other expressions are not compared.
        self._expansions: dict[int, list[tuple[Any, Any]]] = defaultdict(list)
        for expansion, image in expansions:
            if (variable := _find_first_variable(expansion)) is not None:
                self._expansions[id(variable)].append((expansion, image))

    def beforeChild(self, node: Any, child: Any, child_idx: int) -> tuple[bool, Any]:
        is_operation = type(child) not in native_types and child.is_expression_type()
        if is_operation and not child.is_named_expression_type():
            for expansion, image in self._expansions.get(id(_find_first_variable(child)), ()):
                if (rest := _match_expansion(child, expansion)) is not None:
                    return False, sum(map(self.walk_expression, rest), image)
        return super().beforeChild(node, child, child_idx)


def _find_first_variable(expression: Any) -> Any:
    """Return the leftmost variable of `expression`, or None if it is constant."""
    while type(expression) not in native_types and expression.is_potentially_variable():
        if not expression.is_expression_type():
            return expression
        arguments = (x for x in expression.args if type(x) not in native_types)
        expression = next((x for x in arguments if x.is_potentially_variable()), None)
    return None


def _match_expansion(expression: Any, expansion: Any) -> list[Any] | None:
    """Return the terms that `expression` adds to `expansion`; None if it does not start with it."""
    if isinstance(expression, SumExpression) and isinstance(expansion, SumExpression):
        terms, expected_terms = list(expression.args), list(expansion.args)
    else:
        terms, expected_terms = [expression], [expansion]
    is_match = len(terms) >= len(expected_terms) and all(
        term is expected or compare_expressions(term, expected)
        for term, expected in zip(terms, expected_terms, strict=False)
    )
    return terms[len(expected_terms) :] if is_match else None
