"""The input of a trimmed fit: the dataset, the selection constraints and validated limits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from numbers import Integral, Real
from typing import Any

import numpy as np

from pyomo_subset.data.dataset import Dataset
from pyomo_subset.errors import InfeasibleError, format_names
from pyomo_subset.problem.constraints import SelectionConstraints, make_mask, validate_size_order
from pyomo_subset.problem.criteria import create_unsupported_loss_error
from pyomo_subset.problem.design import Design, compress_design
from pyomo_subset.problem.objective import LossOptions
from pyomo_subset.problem.problem import load_inputs
from pyomo_subset.problem.ranks import RankCorrection, RankFunction, compute_term_costs
from pyomo_subset.runtime.cancellation import raise_if_cancelled

MAX_EXACT_ROWS = 5000
_SCALE_SAMPLE_ROWS = 400
_MAX_ALTERNATIVE_CLOSURES = 20_000


@dataclass(frozen=True, eq=False)
class TrimmedProblem:
    """A regression problem with uncompressed rows, so that rows can be trimmed.

    Attributes:
        costs: Each term's rank after the intercept, on all rows: trimming never changes a size.
    """

    dataset: Dataset
    constraints: SelectionConstraints
    costs: np.ndarray

    def __deepcopy__(self, memo: dict[int, Any]) -> "TrimmedProblem":
        return self

    @property
    def n(self) -> int:
        """The number of complete rows."""
        return len(self.dataset.y)

    @cached_property
    def candidate_mask(self) -> np.ndarray:
        """Whether each term may be selected."""
        return ~make_mask(len(self.costs), self.constraints.fixed_out)

    @cached_property
    def full_size(self) -> int:
        """The smallest size limit at which the searches can select every candidate."""
        return self.search_ranks.compute_size(self.candidate_mask)

    @cached_property
    def total_cost(self) -> int:
        """The sum of the candidates' costs, which is a criterion's p."""
        return int(self.costs @ self.candidate_mask)

    @cached_property
    def search_ranks(self) -> RankFunction:
        """The searches' rank function: exact, unless a droppable column is redundant."""
        additive_ranks = RankFunction(self.costs, self.dataset.schema.term_of_column, None)
        if self.costs.max(initial=0) <= 1 and not (
            self.constraints.linear_form or self.constraints.fixed_in
        ):
            return additive_ranks
        return self.compute_ranks(additive_ranks.find_indivisible_terms(self.constraints))

    @cached_property
    def rank_corrections(self) -> tuple[RankCorrection, ...]:
        """`search_ranks` as a polynomial for the kernels; if too long, only the forced terms'."""
        corrections = self.search_ranks.find_corrections(self.candidate_mask)
        if corrections is None:
            nullity = int(self.costs @ self.forced_mask) - self.min_size
            return (RankCorrection((), nullity),)
        return corrections

    def compute_ranks(self, terms: np.ndarray) -> RankFunction:
        """Return the rank function, on all rows, that is exact within the mask `terms`."""
        columns = self.get_columns(terms)
        design = self.compress_all_rows(columns) if np.count_nonzero(terms) > 1 else None
        if design is not None and design.rank == self.costs @ terms:
            design = None
        return RankFunction(self.costs, self.dataset.schema.term_of_column[columns], design)

    def compress_all_rows(self, columns: np.ndarray) -> Design:
        """Return a Design of `columns` that reveals their dependencies and has no response.

        The rows are scaled to equal norm, so that no outlier makes a column numerically dependent.
        """
        dataset, X = self.dataset, self.dataset.X[:, columns]
        stride = max(len(X) // _SCALE_SAMPLE_ROWS, 1)
        distances = np.abs(X - np.median(X[::stride], axis=0) * dataset.intercept)
        for column in distances.T:
            raise_if_cancelled()
            nonzero = column[::stride][column[::stride] > 0]
            column /= np.median(nonzero) if len(nonzero) else column.max() or 1.0
        row_norms = np.minimum(distances.max(axis=1, initial=1.0), 1e100)
        return compress_design(X, np.zeros(len(X)), row_norms**-2, dataset.intercept)

    @cached_property
    def forced_mask(self) -> np.ndarray:
        """Whether each term is included, or is implied by one that is."""
        closure = self.constraints.compute_closure(self.constraints.fixed_in)
        return make_mask(len(self.costs), closure)

    @cached_property
    def min_size(self) -> int:
        """The size of the forced terms."""
        return self.search_ranks.compute_size(self.forced_mask)

    @cached_property
    def closures(self) -> list[tuple[int, list[int]]]:
        """Each candidate term that has a cost, with each of its closures."""
        constraints, forced = self.constraints, set(self.forced_mask.nonzero()[0].tolist())
        for child, parents, label in constraints.implications:
            if child in forced and forced.isdisjoint(parents):
                raise ValueError(
                    f"{label}, and it is included. The trimmed search cannot choose among an "
                    "included term's parents; include one of them, or use trimmed_block."
                )
        pairs = (
            (term, closure)
            for term in (self.candidate_mask & (self.costs > 0)).nonzero()[0].tolist()
            for closure in constraints.generate_closures([term], forced)
        )
        max_count = len(self.costs) + _MAX_ALTERNATIVE_CLOSURES
        if len(closures := list(islice(pairs, max_count + 1))) > max_count:
            raise ValueError(
                f"hierarchy and requires leave over {_MAX_ALTERNATIVE_CLOSURES:,} choices of "
                "parents, too many for the trimmed search. Use hierarchy='strong', or "
                "factors='whole'."
            )
        return closures

    def split_alternatives(self, size_limit: int) -> Iterator["TrimmedProblem"]:
        """Yield problems whose implications have one parent each, and which partition this one."""
        own, term_count = self.constraints, len(self.costs)
        implications = tuple(item for item in own.implications if len(item.parents) == 1)
        closures = [frozenset(own.compute_closure([term])) for term in range(term_count)]
        pending = [(frozenset(own.compute_closure(own.fixed_in)), own.fixed_out)]
        while pending:
            fixed_in, fixed_out = pending.pop()
            size = self.search_ranks.compute_size(make_mask(term_count, fixed_in))
            if size > size_limit or not fixed_in.isdisjoint(fixed_out):
                continue
            fixed_out = frozenset(t for t in range(term_count) if closures[t] & fixed_out)
            for child, parents, _ in own.implications:
                if len(parents) > 1 and child not in fixed_out and fixed_in.isdisjoint(parents):
                    pending.append((fixed_in, fixed_out | {child, *parents}))
                    pending += [
                        (fixed_in | closures[parent], fixed_out.union(parents[:index]))
                        for index, parent in enumerate(parents)
                    ]
                    break
            else:
                constraints = replace(
                    own, fixed_in=fixed_in, fixed_out=fixed_out, implications=implications
                )
                problem = replace(self, constraints=constraints)
                # Every part must count sizes alike, and need not factorise the rows again.
                vars(problem)["search_ranks"] = self.search_ranks
                yield problem

    def get_columns(self, selected: np.ndarray) -> np.ndarray:
        """Return the indices of the encoded columns of the term mask `selected`."""
        return selected[self.dataset.schema.term_of_column].nonzero()[0]

    def resolve_size_limit(self, keep: int | None = None) -> int:
        """Return `max_size`, capped at `full_size`; raise if it fits `keep` rows exactly."""
        max_size = self.constraints.max_size
        size = self.full_size if max_size is None else min(max_size, self.full_size)
        row_count = self.n if keep is None else keep
        max_valid_size = row_count - 1 - self.dataset.intercept
        if size < self.min_size:
            names = format_names(
                self.dataset.schema.terms[t] for t in self.forced_mask.nonzero()[0]
            )
            raise InfeasibleError(
                f"max_size={max_size} is too small: include forces {names}. Choose it from "
                f"{self.min_size} to {max(self.min_size, min(max_valid_size, self.full_size))}."
            )
        if size > max_valid_size:
            remedy = f"Choose max_size from {self.min_size} to {max_valid_size}"
            if row_count < size + 1 + self.dataset.intercept <= self.n:
                remedy += f", or keep from {size + 1 + self.dataset.intercept} to {self.n}"
            raise ValueError(f"A model of size {size} fits any {row_count} rows exactly. {remedy}.")
        return size

    def validate_exact_row_count(self) -> None:
        """Raise ValueError if the row count exceeds `MAX_EXACT_ROWS`."""
        if self.n > MAX_EXACT_ROWS:
            raise ValueError(
                f"An exact trimmed fit takes at most {MAX_EXACT_ROWS:,} rows, not {self.n:,}. "
                "sparse_lts without exact or solver has no such limit."
            )

    def resolve_keep_count(self, keep: object) -> int:
        """Return `keep` as a row count: an int is a count; a float is a fraction, rounded down."""
        min_keep_count = self.min_size + 1 + self.dataset.intercept
        keep_count = -1
        if isinstance(keep, Integral):
            keep_count = -1 if isinstance(keep, bool) else int(keep)
        elif isinstance(keep, Real) and 0 < float(keep) <= 1:
            # The tolerance is for products such as 0.57 * 100, which round to just below 57.
            keep_count = math.floor(float(keep) * self.n * (1 + 1e-12))
        if not min_keep_count <= keep_count <= self.n:
            min_fraction = math.ceil(1e6 * min_keep_count / self.n) / 1e6
            raise ValueError(
                f"keep must be an integer from {min_keep_count} to {self.n}, or a fraction from "
                f"{min_fraction:g} to 1.0; got {keep!r}."
            )
        return keep_count


def load_trimmed_problem(X: Any, y: Any, max_size: int | None, options: Any) -> TrimmedProblem:
    """Return the TrimmedProblem of the data, `max_size` and shared `options` of an entry point."""
    if option := LossOptions.from_options(options).find_active_option():
        raise create_unsupported_loss_error(option)
    dataset, constraints = load_inputs(X, y, options)
    problem = TrimmedProblem(dataset, constraints, compute_term_costs(dataset))
    min_row_count = problem.min_size + 1 + dataset.intercept
    if problem.n < min_row_count:
        raise ValueError(f"Too few rows: {problem.n}. This fit needs at least {min_row_count}.")
    if constraints.min_size and constraints.min_size > problem.full_size:
        raise InfeasibleError(
            f"min_size={constraints.min_size} is too large; choose from 0 to {problem.full_size}."
        )
    if max_size is None:
        return problem
    if isinstance(max_size, bool) or not isinstance(max_size, Integral) or max_size < 0:
        max_valid_size = min(problem.full_size, problem.n - 1 - dataset.intercept)
        raise ValueError(
            f"max_size must be an integer from {problem.min_size} to {max_valid_size}; "
            f"got {max_size!r}."
        )
    validate_size_order(constraints.min_size, "max_size", int(max_size))
    constraints = replace(constraints, max_size=int(max_size))
    return TrimmedProblem(dataset, constraints, problem.costs)
