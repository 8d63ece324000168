"""Test solutions against the user's own constraints, bounds and domains, in any units."""

import math
from collections.abc import Sequence

import numpy as np

from pyomo_subset.blocks.base import list_public_values
from pyomo_subset.results.solution import RegressionSolution, Solution
from pyomo_subset.runtime.precision import OPTIMALITY_TOLERANCE
from pyomo_subset.solving.canonical.canonicalize import CanonicalModel
from pyomo_subset.solving.handlers.base import BlockHandler
from pyomo_subset.solving.reformulation.working_model import project_onto_domain

RELATIVE_TOLERANCE = 1e-6


class SolutionVerifier:
    """Evaluates a model at given values. It changes nothing, the user's Vars included.

    Attributes:
        objective_index: The position of the handler whose loss is the objective, if there is one.
    """

    def __init__(self, model: CanonicalModel, handlers: Sequence[BlockHandler]) -> None:
        self.model, self.handlers = model, handlers
        indices = (index for index, handler in enumerate(handlers) if handler.usage.objective)
        self.objective_index = next(indices, None)

    @property
    def objective_handler(self) -> BlockHandler | None:
        """The handler whose loss is the objective, if there is one."""
        return None if self.objective_index is None else self.handlers[self.objective_index]

    def build_point(
        self, regressions: Sequence[RegressionSolution], parent_values: np.ndarray
    ) -> np.ndarray:
        """Return the value of each of the model's variables."""
        parts: list[np.ndarray] = []
        for handler, regression in zip(self.handlers, regressions, strict=True):
            measures = np.array([0.0, regression.fit.rss, handler.compute_criterion(regression)])
            parts += [list_public_values(regression), measures]
        return np.concatenate([*parts, parent_values])

    def compute_units(
        self, regressions: Sequence[RegressionSolution], parent_values: np.ndarray
    ) -> np.ndarray:
        """Return the change that matters in each variable; 0 for integers."""
        parts = []
        for handler, regression in zip(self.handlers, regressions, strict=True):
            design = handler.problem.design
            variance = max(regression.fit.rss, 1e-16 * design.tss) / design.n
            parts.append(handler.usage.compute_units(variance))
        units = np.concatenate([*parts, np.abs(parent_values)])
        units[list(self.model.parent_units)] = list(self.model.parent_units.values())
        return np.where(self.model.is_integer, 0.0, units)

    def find_violation(
        self,
        regressions: Sequence[RegressionSolution],
        parent_values: np.ndarray,
        tolerance: float = RELATIVE_TOLERANCE,
    ) -> str | None:
        """Return the name of something that the values violate by more than `tolerance` units."""
        model, point = self.model, self.build_point(regressions, parent_values)
        candidates = model.constraint_matrix.find_candidate_violations(point)
        if candidates or model.sets or len(parent_values):
            tolerances = tolerance * self.compute_units(regressions, parent_values)
            for index, variable in enumerate(model.parent_variables, model.parent_start):
                if (
                    abs(project_onto_domain(variable, point[index]) - point[index])
                    > tolerances[index]
                ):
                    return f"the domain of {variable.name}"
            for constraint in candidates:
                if not constraint.is_satisfied_at(point, tolerances, model.is_integer):
                    return constraint.name
            for sos, indices in model.sets:
                nonzero = np.flatnonzero(np.abs(point[indices]) > tolerances[indices])
                if np.isnan(point[indices]).any() or (
                    len(nonzero) and np.ptp(nonzero) >= sos.level
                ):
                    return sos.name
        for handler, regression in zip(self.handlers, regressions, strict=True):
            if not handler.is_feasible_assignment(regression.assignment):
                return f"the rules of {handler.block.name}"
        return None

    def create_solution(
        self, regressions: Sequence[RegressionSolution], parent_values: np.ndarray
    ) -> Solution:
        """Return the values as a Solution, whether or not they are feasible."""
        if self.objective_index is not None:
            value = regressions[self.objective_index].value
        else:
            value = self.model.objective.evaluate(self.build_point(regressions, parent_values))
        return Solution(tuple(regressions), value, parent_values)

    def verify_solution(
        self, regressions: Sequence[RegressionSolution], parent_values: np.ndarray
    ) -> Solution | None:
        """Return the values as a Solution if they are feasible, or else None."""
        if self.find_violation(regressions, parent_values):
            return None
        solution = self.create_solution(regressions, parent_values)
        return None if math.isnan(solution.objective_value) else solution

    def compute_gap_tolerance(self, solution: Solution | None) -> float:
        """Return the gap within which `solution` counts as optimal."""
        if self.objective_index is not None:
            return OPTIMALITY_TOLERANCE
        if solution is None:
            return 0.0
        objective, values = self.model.objective, (solution.regressions, solution.parent_values)
        steps = [
            abs(coef) for index, coef in objective.coefs.items() if self.model.is_integer[index]
        ]
        steps += objective.compute_sensitivities(
            self.build_point(*values), self.compute_units(*values)
        )
        # Near a value of 0, the objective's smallest step stands in for its magnitude.
        min_step = min(filter(None, steps), default=0.0)
        return RELATIVE_TOLERANCE * max(abs(solution.objective_value), min_step)

    def find_bound_rejection_reason(self, solution: Solution, is_plain: bool) -> str | None:
        """Return why no solver's bound proves `solution`; `is_plain` if `solve` did not run it."""
        pairs = zip(self.handlers, solution.regressions, strict=True)
        reasons = (handler.find_bound_rejection_reason(item, is_plain) for handler, item in pairs)
        return next(filter(None, reasons), None)
