"""Create the Fit of a solution, in the class that its loss requires."""

from typing import Any

import numpy as np

from pyomo_subset.data.dataset import Dataset
from pyomo_subset.problem.aliasing import find_null_space
from pyomo_subset.problem.glm.design import GLMDesign
from pyomo_subset.problem.glm.separation import find_separation
from pyomo_subset.problem.problem import Problem
from pyomo_subset.results.fit import Fit, Selection, collect_fit_fields
from pyomo_subset.results.glm import GLMFit
from pyomo_subset.results.rows import record_checksums
from pyomo_subset.results.solution import RegressionSolution, RunSummary


def make_fit(
    problem: Problem,
    solution: RegressionSolution,
    summary: RunSummary,
    bound: float | None = None,
    is_constrained: bool = False,
    dataset: Dataset | None = None,
    selection: Selection | str | None = None,
) -> Fit:
    """Return the Fit of `solution`. Coefficients that constraints determine are not NaN."""
    design, columns = problem.design, problem.get_columns(solution.selected)
    if dataset is not None:
        record_checksums(dataset, columns)
    is_determined = is_constrained or solution.size == len(columns)
    null_space = None if is_determined else find_null_space(design, columns)
    fields: dict[str, Any] = collect_fit_fields(problem, design, solution, null_space, summary) | {
        "value": solution.value,
        "bound": None if bound is None else min(bound, solution.value),
        "criterion": problem.criterion,
        "ridge": design.ridge,
        "variance": problem.variance,
        "dataset": dataset,
        "selection": selection,
    }
    if not isinstance(design, GLMDesign):
        return Fit(**fields)
    separation = None if is_constrained else find_separation(design, columns, solution.fit)
    if separation:
        is_infinite = separation.is_infinite
        limits = np.copysign(np.inf, separation.direction) if separation.is_unique else np.nan
        values = np.append(fields["intercept"], fields["coef"][columns])
        values = np.where(is_infinite & ~np.isnan(values), limits, values)
        fields["intercept"], fields["coef"][columns] = float(values[0]), values[1:]
    return GLMFit(**fields, family=design.observations.family.name, separation=separation)
