"""Apply `exclude` to the terms, and assign encoded columns to the remaining ones."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from pyomo_subset.data.basis_table import get_monomial_powers
from pyomo_subset.data.input.limits import check_matrix_size
from pyomo_subset.data.schema import Schema
from pyomo_subset.data.transforms.quoting import normalize_term_name
from pyomo_subset.data.variables import ColumnComponents, RegressionVariable
from pyomo_subset.errors import create_unknown_name_error, format_names

VariableProduct = tuple[RegressionVariable, ...]


def join_product_name(names: Sequence[Hashable]) -> Hashable:
    """Return a single name unchanged, or several names joined by colons."""
    return names[0] if len(names) == 1 else ":".join(map(str, names))


def remove_excluded_products(
    products: list[VariableProduct], excluded: Iterable[Hashable], inputs: Iterable[Hashable]
) -> tuple[list[VariableProduct], dict[Hashable, Hashable], list[Hashable]]:
    """Remove each excluded column or formula term, and every product that contains it.

    Returns:
        The remaining products; a mapping from each indirectly removed product to the excluded name
        that removed it; and the unmatched names, which may be levels.
    """
    columns, exclusion_causes, unmatched = set(inputs), {}, []
    for name in excluded:
        if name in columns:
            removed_products = [
                p for p in products if any(name in variable.inputs for variable in p)
            ]
        elif (matched_product := _find_product(products, name)) is not None:
            removed_products = [p for p in products if set(matched_product).issubset(p)]
        else:
            removed_products = []
            unmatched.append(name)
        exclusion_causes.update(dict.fromkeys(removed_products, name))
    excluded_by = {
        _get_product_name(product): name
        for product, name in exclusion_causes.items()
        if _get_product_name(product) != name
    }
    return (
        [product for product in products if product not in exclusion_causes],
        excluded_by,
        unmatched,
    )


def _find_product(products: list[VariableProduct], name: Hashable) -> VariableProduct | None:
    """Return the unique product whose name equals `name`, exactly or else after normalization."""
    normalized = normalize_term_name(name)
    matches = [product for product in products if _get_product_name(product) == name] or [
        product
        for product in products
        if normalize_term_name(_get_product_name(product)) == normalized
    ]
    return matches[0] if len(matches) == 1 else None


def _get_product_name(product: VariableProduct) -> Hashable:
    return join_product_name([variable.name for variable in product])


def build_schema(
    variables: Sequence[RegressionVariable],
    products: Sequence[tuple[int, ...]],
    *,
    row_count: int,
    intercept: bool,
    by_level: bool,
    excluded_levels: Sequence[Hashable],
    **schema_fields: Any,
) -> Schema:
    """Return the Schema of `products`, tuples of indexes into `variables`, with `schema_fields`."""
    products_by_set = {frozenset(product): product for product in products}
    marginal_terms = {*products_by_set, *([frozenset()] if intercept else [])}
    component_ranges = [
        _compute_component_ranges(variables, product, () if by_level else marginal_terms)
        for product in products
    ]
    widths = [math.prod(map(len, ranges)) for ranges in component_ranges]
    if products:
        widest_term = _get_product_name(
            tuple(variables[v] for v in products[widths.index(max(widths))])
        )
        check_matrix_size(
            row_count,
            sum(widths),
            len(schema_fields["inputs"]),
            widest_term if max(widths) > 1 else None,
        )

    def format_term_name(components: Iterable[tuple[int, int]]) -> Hashable:
        variable_components = [(variables[v], component_index) for v, component_index in components]
        return join_product_name(
            [v.format_label(k) if by_level and v.levels else v.name for v, k in variable_components]
        )

    columns: dict[Hashable, list[ColumnComponents]] = {}
    term_aliases: dict[Hashable, list[int]] = {}
    parents = {}
    all_terms: list[Hashable] = []
    for product, ranges in zip(products, component_ranges, strict=True):
        parent_terms = _find_parent_terms(product, products_by_set)
        product_terms: dict[Hashable, list[ColumnComponents]] = {}
        for component_indexes in itertools.product(*ranges):
            components = tuple(zip(product, component_indexes, strict=True))
            product_terms.setdefault(format_term_name(components), []).append(components)
        all_terms += product_terms
        product_terms = {
            name: components
            for name, components in product_terms.items()
            if name not in excluded_levels
        }
        for name, (components, *_) in product_terms.items() if parent_terms else ():
            parents[name] = tuple(
                format_term_name(p for p in components if p[0] in parent_term)
                for parent_term in parent_terms
            )
        term_indexes = list(range(len(columns), len(columns) + len(product_terms)))
        if by_level:
            term_aliases[_get_product_name(tuple(variables[v] for v in product))] = term_indexes
        # The name origin is an alias of the factor C(origin).
        source_columns = [variables[v].source_column for v in product]
        if None not in source_columns:
            term_aliases.setdefault(join_product_name(source_columns), term_indexes)
        columns.update(product_terms)
    for name in excluded_levels:
        if name not in all_terms:
            raise create_unknown_name_error("exclude", name, [*schema_fields["inputs"], *all_terms])
    column_components = [components for term in columns.values() for components in term]
    labels = [
        join_product_name([variables[v].format_label(k) for v, k in components])
        for components in column_components
    ]
    for candidates in (all_terms, labels):
        if duplicates := [name for name, count in Counter(candidates).items() if count > 1]:
            raise ValueError(
                f"Encoding produces the duplicate names {format_names(duplicates)}; rename a "
                "column."
            )
    return Schema(
        terms=tuple(columns),
        columns=tuple(labels),
        term_of_column=np.repeat(np.arange(len(columns)), [len(p) for p in columns.values()]),
        parents=parents if schema_fields["formula"] else _find_monomial_parents(variables),
        variables=tuple(variables),
        column_components=tuple(column_components),
        term_aliases=term_aliases,
        **schema_fields,
    )


def _compute_component_ranges(
    variables: Sequence[RegressionVariable], product: tuple[int, ...], marginal_terms: Any
) -> list[range]:
    """Return the range of component indexes that `product` uses of each of its variables.

    As in R, a factor omits its first level if the rest of the product is also a term.
    """
    component_ranges = []
    for variable_index in product:
        variable = variables[variable_index]
        omits_baseline = (
            len(variable.levels or ()) > 1
            and frozenset(product) - {variable_index} in marginal_terms
        )
        component_ranges.append(range(int(omits_baseline), variable.width))
    return component_ranges


def _find_parent_terms(
    product: tuple[int, ...], products_by_set: dict[frozenset[int], tuple[int, ...]]
) -> list[frozenset[int]]:
    """Return the maximal terms that `product` contains."""
    variable_set = frozenset(product)
    immediate_parents = [variable_set - {variable_index} for variable_index in product]
    if len(product) <= 2 or all(term in products_by_set for term in immediate_parents):
        return [term for term in immediate_parents[::-1] if term in products_by_set]
    parents: list[frozenset[int]] = []
    for term in sorted((t for t in products_by_set if t < variable_set), key=len, reverse=True):
        if not any(term < parent for parent in parents):
            parents.append(term)
    return parents


def _find_monomial_parents(
    variables: Sequence[RegressionVariable],
) -> dict[Hashable, tuple[Hashable, ...]]:
    """Return, for each monomial of a basis, the terms that it is one input times."""
    monomials = {
        frozenset(powers.items()): variable.name
        for variable in variables
        if (powers := get_monomial_powers(variable))
    }
    parents = {}
    for monomial, name in monomials.items():
        powers = Counter(dict(monomial))
        divisors = {frozenset((powers - Counter([x])).items()) for x in powers} & monomials.keys()
        if divisors:
            parents[name] = tuple(sorted((monomials[item] for item in divisors), key=str))
    return parents
