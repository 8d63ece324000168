"""Build a Problem on a WideDesign, and restrict it to a few of its terms."""

from dataclasses import replace

import numpy as np
import pandas as pd

from pyomo_subset.data.dataset import Dataset
from pyomo_subset.data.schema import Schema
from pyomo_subset.problem.constraints import LinearConstraint, SelectionConstraints
from pyomo_subset.problem.criteria import CriterionLike
from pyomo_subset.problem.objective import LossOptions
from pyomo_subset.problem.problem import (
    Problem,
    assemble_problem,
    resolve_variance,
    validate_row_count,
)
from pyomo_subset.problem.ranks import RankFunction
from pyomo_subset.problem.wide.design import WideDesign, create_wide_design
from pyomo_subset.runtime.blas import limit_blas_threads


def build_wide_problem(
    dataset: Dataset,
    constraints: SelectionConstraints,
    criterion: CriterionLike,
    loss_options: LossOptions,
    thread_count: int = 1,
) -> Problem:
    """Return the Problem of `dataset`. It refers to `dataset.X`, and forms no square matrix."""
    validate_row_count(dataset)
    with limit_blas_threads():
        design = create_wide_design(dataset, loss_options.ridge, thread_count)
    ranks = RankFunction(
        design.compute_term_costs(), dataset.schema.term_of_column, None if design.ridge else design
    )
    full_size = int(ranks.costs.sum() - ranks.costs[list(constraints.fixed_out)].sum())
    if not design.ridge:
        full_size = min(full_size, design.n - design.intercept)
    variance = resolve_variance(dataset, criterion, loss_options)
    return assemble_problem(
        dataset, design, constraints, criterion, ranks=ranks, full_size=full_size, variance=variance
    )


def convert_to_wide_problem(problem: Problem) -> Problem:
    """Return a compressed `problem` with a ridge term on a WideDesign of its factor's rows.

    Every subset has the same value in both, but not the same coefficients.
    """
    design, factor = problem.design, problem.design.data_factor
    X, y = np.ascontiguousarray(factor[:, :-1]), factor[:, -1] * design.y_scale
    dataset = Dataset(X, y, None, False, problem.schema, pd.RangeIndex(len(y)))
    with limit_blas_threads():
        wide_design = create_wide_design(dataset, design.ridge, 1)
    return replace(problem, design=replace(wide_design, n=design.n))


def get_wide_design(problem: Problem) -> WideDesign:
    """Return the design of a Problem from `build_wide_problem`."""
    assert isinstance(problem.design, WideDesign)
    return problem.design


def restrict_problem(problem: Problem, terms: np.ndarray) -> Problem:
    """Return the compressed Problem on the sorted indices `terms`, with all other terms excluded.

    `terms` must contain every term that is fixed in, and none that is fixed out.
    """
    wide_design, names = get_wide_design(problem), tuple(range(len(terms)))
    columns = wide_design.matrix.get_term_columns(terms)
    term_of_column = np.searchsorted(terms, problem.schema.term_of_column[columns])
    design = wide_design.select_columns(columns)
    if design.ridge:
        ranks = RankFunction(problem.costs[terms], term_of_column, None)
    else:
        ranks = RankFunction.from_design(design, term_of_column, len(terms))
    return replace(
        problem,
        schema=Schema(names, tuple(range(len(columns))), term_of_column),
        design=design,
        constraints=_restrict_constraints(problem.constraints, terms),
        ranks=ranks,
        criterion_penalties=problem.criterion_penalties[: min(ranks.costs.sum(), design.rank) + 1],
    )


def _restrict_constraints(
    constraints: SelectionConstraints, terms: np.ndarray
) -> SelectionConstraints:
    indices = {term: index for index, term in enumerate(terms.tolist())}
    rows = []
    for row in constraints.linear_form:
        pairs = [(indices[t], c) for t, c in zip(row.terms, row.coefs, strict=True) if t in indices]
        if pairs:
            row_terms, coefs = zip(*pairs, strict=True)
            rows.append(LinearConstraint(row_terms, coefs, row.lower, row.upper))
    return SelectionConstraints(
        fixed_in=frozenset(indices[term] for term in constraints.fixed_in),
        linear_constraints=tuple(rows),
        min_size=constraints.min_size,
        max_size=constraints.max_size,
    )
