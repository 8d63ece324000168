"""Enumerate the supports that an exact search must cover."""

import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from pyomo_subset.problem.constraints import make_mask
from pyomo_subset.problem.trimmed import TrimmedProblem

Support = tuple[int, ...]


def generate_maximal_supports(problem: TrimmedProblem, size_limit: int) -> Iterator[Support]:
    """Yield the column indices of feasible subsets within `size_limit`, including all maximal ones.

    Adding a column never increases the RSS, so one of them is optimal.
    """
    if any(len(implication.parents) > 1 for implication in problem.constraints.implications):
        for part in problem.split_alternatives(size_limit):
            yield from generate_maximal_supports(part, size_limit)
        return
    terms = (problem.candidate_mask & (problem.costs > 0)).nonzero()[0].tolist()
    closures = {term: frozenset(problem.constraints.compute_closure([term])) for term in terms}
    ranks, term_count, costs = problem.search_ranks, len(problem.costs), problem.costs.tolist()
    dependent = frozenset(np.flatnonzero(ranks.dependent_terms).tolist())
    term_columns: list[list[int]] = [[] for _ in costs]
    for column, term in enumerate(problem.dataset.schema.term_of_column.tolist()):
        term_columns[term].append(column)

    @functools.lru_cache(maxsize=4096)
    def compute_rank(members: frozenset[int]) -> int:
        return ranks.compute_size(make_mask(term_count, members))

    def compute_size(members: frozenset[int]) -> int:
        additive_size = sum(costs[term] for term in members if term not in dependent)
        return additive_size + compute_rank(members & dependent)

    def is_within_size(members: frozenset[int]) -> bool:
        return compute_size(members) <= size_limit

    def list_columns(members: Iterable[int]) -> Support:
        return tuple(column for term in sorted(members) for column in term_columns[term])

    forced = frozenset(problem.forced_mask.nonzero()[0].tolist())
    stack: list[tuple[frozenset[int], frozenset[int]]] = [(forced, frozenset())]
    while stack:
        fixed_in, fixed_out = stack.pop()
        free_terms = [
            term
            for term in terms
            if term not in fixed_in
            and closures[term].isdisjoint(fixed_out)
            and is_within_size(fixed_in | closures[term])
        ]
        largest_support = fixed_in.union(*(closures[term] for term in free_terms))
        if is_within_size(largest_support):
            if not any(is_within_size(largest_support | closures[term]) for term in fixed_out):
                yield list_columns(largest_support)
        elif coupled_terms := [
            term
            for term in free_terms
            if term in dependent or len(list_columns(closures[term] - fixed_in)) > 1
        ]:
            stack += [
                (fixed_in, fixed_out | {coupled_terms[0]}),
                (fixed_in | closures[coupled_terms[0]], fixed_out),
            ]
        else:
            # Each free term adds one column and 1 to the size, whichever others are selected.
            free_size = size_limit - compute_size(fixed_in)
            combinations = itertools.combinations(list_columns(free_terms), free_size)
            yield from map(list_columns(fixed_in).__add__, combinations)
