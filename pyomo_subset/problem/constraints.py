"""Selection constraints: fixed terms, size limits, groups, implications, linear constraints."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pyomo_subset.data.rows import warn_caller
from pyomo_subset.data.schema import Schema, normalize_names
from pyomo_subset.errors import InfeasibleError, format_names
from pyomo_subset.runtime.options import validate_integer
from pyomo_subset.runtime.precision import SUM_ROUNDING

# A constraint's feasibility tolerance, relative to its smallest coefficient.
CONSTRAINT_TOLERANCE = 1e-9
HIERARCHIES = ("strong", "weak")
# The default `hierarchy`: strong for a formula, and none for other inputs.
_DEFAULT_HIERARCHY: Any = object()


def make_mask(length: int, indices: Iterable[int]) -> np.ndarray:
    """Return `count` booleans that are True at `indices`."""
    mask = np.zeros(length, dtype=bool)
    if index_list := list(indices):
        mask[index_list] = True
    return mask


@dataclass(frozen=True)
class LinearConstraint:
    """`lower <= sum(coefs[i] * selected[terms[i]]) <= upper`; a missing limit is infinite."""

    terms: tuple[int, ...]
    coefs: tuple[float, ...]
    lower: float
    upper: float
    label: str = "a constraint"

    @property
    def tolerance(self) -> float:
        """The absolute tolerance of the limits; no large coefficient can widen it."""
        return CONSTRAINT_TOLERANCE * min((abs(coef) for coef in self.coefs if coef), default=1.0)

    def is_satisfied_by(self, selected: np.ndarray) -> bool:
        """Return whether the term mask `selected` satisfies the constraint."""
        selected_coefs = [
            c for term, c in zip(self.terms, self.coefs, strict=True) if selected[term]
        ]
        activity = math.fsum(selected_coefs)
        if self.lower <= activity <= self.upper:
            return True
        tolerance = self.tolerance + SUM_ROUNDING * sum(map(abs, selected_coefs))
        return self.lower - tolerance <= activity <= self.upper + tolerance

    def find_fixed_terms(self) -> tuple[list[int], list[int]]:
        """Return the terms that this constraint alone fixes in, and those that it fixes out."""
        required: list[int] = []
        forbidden: list[int] = []
        for sign, limit in ((1, self.upper), (-1, -self.lower)):
            min_activity = math.fsum(min(sign * coef, 0.0) for coef in self.coefs)
            slack = limit - min_activity + self.tolerance - 2 * SUM_ROUNDING * min_activity
            for term, coef in zip(self.terms, self.coefs, strict=True):
                if abs(coef) * (1 - 2 * SUM_ROUNDING) > slack:
                    (forbidden if sign * coef > 0 else required).append(term)
                    if slack < 0:
                        (required if sign * coef > 0 else forbidden).append(term)
        return required, forbidden


class Group(NamedTuple):
    """Terms that must be selected or excluded together."""

    terms: tuple[int, ...]
    label: str = "a group"


class Implication(NamedTuple):
    """`child` is selected only with at least one of `parents`."""

    child: int
    parents: tuple[int, ...]
    label: str = "an implication"


@dataclass(frozen=True)
class SelectionConstraints:
    """Restrictions on the selected terms, by index. `SelectionObjective` applies size limits."""

    fixed_in: frozenset[int] = frozenset()
    fixed_out: frozenset[int] = frozenset()
    groups: tuple[Group, ...] = ()
    implications: tuple[Implication, ...] = ()
    linear_constraints: tuple[LinearConstraint, ...] = ()
    min_size: int = 0
    max_size: int | None = None

    @cached_property
    def linear_form(self) -> tuple[LinearConstraint, ...]:
        """The groups, implications and linear constraints, all as linear constraints."""
        equalities = (
            LinearConstraint(pair, (1.0, -1.0), 0.0, 0.0, label)
            for terms, label in self.groups
            for pair in pairwise(terms)
        )
        inequalities = (
            LinearConstraint((child, *parents), (1.0, *[-1.0] * len(parents)), -np.inf, 0.0, label)
            for child, parents, label in self.implications
        )
        return (*equalities, *inequalities, *self.linear_constraints)

    @cached_property
    def _implied_terms(self) -> dict[int, list[int]]:
        implied = defaultdict(list)
        for first, second in (pair for group in self.groups for pair in pairwise(group.terms)):
            implied[first].append(second)
            implied[second].append(first)
        for child, parents, _ in self.implications:
            if len(parents) == 1:
                implied[child].append(parents[0])
        return dict(implied)

    def compute_closure(self, terms: Iterable[int]) -> list[int]:
        """Return `terms`, then their transitive closure under groups and single-parent
        implications."""
        closure = list(terms)
        visited = set(closure)
        for term in closure:
            for other in self._implied_terms.get(term, ()):
                if other not in visited:
                    visited.add(other)
                    closure.append(other)
        return closure

    @cached_property
    def _alternative_parents(self) -> dict[int, list[tuple[int, ...]]]:
        alternatives = defaultdict(list)
        for child, parents, _ in self.implications:
            if len(parents) > 1:
                alternatives[child].append(parents)
        return dict(alternatives)

    def generate_closures(
        self, terms: Iterable[int], selected: Set[int] = frozenset()
    ) -> Iterator[list[int]]:
        """Yield the closure of `terms` for each choice among an implication's several parents.

        Together with the terms `selected`, each closure satisfies its members' groups and
        implications, and every minimal such set is among them.
        """
        pending = [list(terms)]
        while pending:
            closure = self.compute_closure(pending.pop())
            unsatisfied = (
                parents
                for term in closure
                for parents in self._alternative_parents.get(term, ())
                if selected.isdisjoint(parents) and set(closure).isdisjoint(parents)
            )
            if parents := next(unsatisfied, None):
                pending += [[*closure, p] for p in reversed(parents) if p not in self.fixed_out]
            else:
                yield closure

    def is_feasible_subset(self, selected: np.ndarray) -> bool:
        """Return whether the term mask `selected` satisfies all but the size limits."""
        return not (self.fixed_in or self.fixed_out or self.linear_form) or (
            all(selected[term] for term in self.fixed_in)
            and not any(selected[term] for term in self.fixed_out)
            and all(constraint.is_satisfied_by(selected) for constraint in self.linear_form)
        )

    def find_droppable_terms(self, term_count: int) -> np.ndarray:
        """Return a mask of the terms whose removal from a subset can violate no constraint."""
        droppable = ~make_mask(term_count, self.fixed_in)
        for constraint in self.linear_form:
            for term, coef in zip(constraint.terms, constraint.coefs, strict=True):
                if coef and np.isfinite(constraint.lower if coef > 0 else constraint.upper):
                    droppable[term] = False
        return droppable

    def add_linear_constraints(
        self, new_constraints: Iterable[LinearConstraint]
    ) -> "SelectionConstraints":
        """Return a copy with `new_constraints`, and the fixed terms and groups that they imply."""
        fixed_in, fixed_out = set(self.fixed_in), set(self.fixed_out)
        groups, constraints = list(self.groups), list(self.linear_constraints)
        for constraint in new_constraints:
            required, forbidden = constraint.find_fixed_terms()
            fixed_in.update(required)
            fixed_out.update(forbidden)
            if sorted(constraint.coefs) == [-1, 1] and constraint.lower == constraint.upper == 0:
                groups.append(Group(constraint.terms, constraint.label))
            elif len(constraint.terms) != 1:
                constraints.append(constraint)
        # A term that is fixed both ways becomes a constraint that no subset satisfies.
        constraints += [LinearConstraint((t,), (1.0,), 0.0, 0.0) for t in fixed_in & fixed_out]
        return replace(
            self,
            fixed_in=frozenset(fixed_in),
            fixed_out=frozenset(fixed_out - fixed_in),
            groups=tuple(groups),
            linear_constraints=tuple(constraints),
        )


def build_constraints(
    schema: Schema,
    *,
    include: Any = None,
    groups: Any = None,
    requires: Mapping[Hashable, Any] | None = None,
    hierarchy: str | None = _DEFAULT_HIERARCHY,
    size: int | None = None,
    min_size: int | None = None,
    max_size: int | None = None,
) -> SelectionConstraints:
    """Translate the shared options, which name terms, into constraints on their indices."""
    if max_size is not None:
        max_size = validate_integer("max_size", max_size)
    if size is not None:
        size = validate_integer("size", size)
        if max_size is not None and size > max_size:
            raise ValueError(f"size={size} exceeds max_size={max_size}; remove one of them.")
    min_size = 0 if min_size is None else validate_integer("min_size", min_size)
    validate_size_order(min_size, "size", size)
    validate_size_order(min_size, "max_size", max_size)
    # Maps each term that is fixed out to the excluded name that it depends on.
    exclusion_causes: dict[int, Hashable] = {}
    term_groups = tuple(_read_groups(schema, groups, exclusion_causes))
    requirements = _list_requirements(schema, requires, hierarchy)
    implications = tuple(dict.fromkeys(_read_implications(schema, requirements, exclusion_causes)))
    _propagate_exclusions(exclusion_causes, term_groups, implications)
    return SelectionConstraints(
        fixed_in=frozenset(_read_included_terms(schema, include, exclusion_causes)),
        fixed_out=frozenset(exclusion_causes),
        groups=term_groups,
        implications=implications,
        min_size=min_size if size is None else size,
        max_size=max_size if size is None else size,
    )


def validate_size_order(min_size: int, parameter_name: str, limit: int | None) -> None:
    """Raise ValueError if `min_size` exceeds `limit`, the value of `parameter_name`."""
    if limit is not None and min_size > limit:
        raise ValueError(
            f"min_size={min_size} exceeds {parameter_name}={limit}; remove one of them."
        )


def _read_groups(
    schema: Schema, groups: Any, exclusion_causes: dict[int, Hashable]
) -> Iterator[Group]:
    for group in groups.values() if isinstance(groups, Mapping) else normalize_names(groups):
        if isinstance(group, str) or not isinstance(group, Iterable):
            raise TypeError(f"groups must hold lists of names, as in [['a', 'b']]; got {group!r}.")
        members = {name: schema.get_term_indexes(name, "groups") for name in group}
        terms = sorted({term for indices in members.values() for term in indices})
        for name, indices in members.items():
            if not indices:
                exclusion_causes.update(dict.fromkeys(terms, name))
        if len(terms) > 1:
            yield Group(tuple(terms), f"the group {format_names(members)}")


def _list_requirements(
    schema: Schema, requires: Mapping[Hashable, Any] | None, hierarchy: str | None
) -> list[tuple[Hashable, Sequence[Hashable]]]:
    """Return each child of `hierarchy` and `requires` with names, one of which it needs."""
    if not isinstance(requires, Mapping | None):
        raise TypeError(f"requires must be a dict of child: parents; got {requires!r}.")
    if hierarchy is _DEFAULT_HIERARCHY:
        hierarchy = "strong" if schema.formula else None
        if hierarchy and schema.parents and requires is not None and not requires:
            warn_caller(
                "requires={} leaves the formula's hierarchy in force. Pass hierarchy=None to let "
                "an interaction enter without its parents."
            )
    elif not (hierarchy is None or (isinstance(hierarchy, str) and hierarchy in HIERARCHIES)):
        raise ValueError(f"hierarchy must be 'strong', 'weak' or None; got {hierarchy!r}.")
    elif hierarchy and not (schema.formula or any(v.expression for v in schema.variables)):
        raise ValueError(
            f"hierarchy={hierarchy!r} needs a formula or the terms of make_basis, because plain "
            "columns have no parents. Use requires instead."
        )
    pairs = [*(schema.parents.items() if hierarchy == "strong" else ()), *(requires or {}).items()]
    return [
        *(schema.parents.items() if hierarchy == "weak" else ()),
        *((child, [parent]) for child, parents in pairs for parent in normalize_names(parents)),
    ]


def _read_implications(
    schema: Schema,
    requirements: Iterable[tuple[Hashable, Sequence[Hashable]]],
    exclusion_causes: dict[int, Hashable],
) -> Iterator[Implication]:
    """Yield the implications of `requirements`; any one level of a parent factor satisfies one."""
    for child, parents in requirements:
        parent_terms = tuple(t for p in parents for t in schema.get_term_indexes(p, "requires"))
        label = f"{child!r} requires {' or '.join(map(repr, parents))}"
        for term in schema.get_term_indexes(child, "requires"):
            if not parent_terms:
                exclusion_causes[term] = parents[0]
            elif term not in parent_terms:
                yield Implication(term, parent_terms, label)


def _propagate_exclusions(
    exclusion_causes: dict[int, Hashable],
    groups: Iterable[Group],
    implications: Iterable[Implication],
) -> None:
    """Add to `exclusion_causes` every term that transitively depends on a term in it."""
    excluded_count = 0
    while excluded_count < (excluded_count := len(exclusion_causes)):
        for terms, _ in groups:
            for term in [term for term in terms if term in exclusion_causes][:1]:
                exclusion_causes.update(
                    {
                        other: exclusion_causes[term]
                        for other in terms
                        if other not in exclusion_causes
                    }
                )
        for child, parents, _ in implications:
            if all(parent in exclusion_causes for parent in parents):
                exclusion_causes.setdefault(child, exclusion_causes[parents[0]])


def _read_included_terms(
    schema: Schema, include: Any, exclusion_causes: dict[int, Hashable]
) -> Iterator[int]:
    for name in normalize_names(include):
        terms = schema.get_term_indexes(name, "include")
        if not terms:
            raise InfeasibleError(f"{name!r} is both included and excluded; remove one of them.")
        for term in terms:
            if term in exclusion_causes:
                raise InfeasibleError(
                    f"{name!r} is included, but it needs {exclusion_causes[term]!r}, which is "
                    "excluded. Change include, exclude, or the requires or groups entry that "
                    "links them."
                )
            yield term
