"""Translate a CanonicalModel into the built-in search's EmbeddedModel, and its points back."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from pyomo_subset.problem.constraints import make_mask
from pyomo_subset.problem.neighborhood import get_least_squares_design
from pyomo_subset.results.solution import Solution
from pyomo_subset.search.embedded.model import EmbeddedModel, EmbeddedRegression
from pyomo_subset.solving.canonical.parent_constraints import (
    ConstraintMatrix,
    ParentConstraint,
    get_bounds,
)
from pyomo_subset.solving.handlers.base import BlockHandler
from pyomo_subset.solving.verification.verifier import SolutionVerifier

if TYPE_CHECKING:
    from pyomo_subset.search.embedded.driver import RootCut

# An entry below this share of the terms that cancel in it is rounding error.
_CANCELLATION = 1e-15


class Embedding:
    """A linear model in the search's units: the model's point is `transform @ x + shift`.

    Attributes:
        model: The EmbeddedModel, in which binaries that must be equal are one variable.
        cost_offset: The objective's constant.
    """

    def __init__(self, verifier: SolutionVerifier) -> None:
        self.verifier, canonical = verifier, verifier.model
        self.transform, self.shift = self._build_transform()
        constraints, own_rows = list(canonical.linking_constraints), []
        for handler in verifier.handlers:
            selection_rows = list_selection_rows(handler)
            constraints += [*_list_coefficient_rows(handler), *selection_rows]
            own_rows.append((len(constraints) - 1, len(selection_rows)))
        entries = ConstraintMatrix([*constraints, self._choose_objective()])
        rows = sparse.csr_array(
            (entries.coefs, (entries.rows, entries.columns)),
            (len(constraints) + 1, len(self.shift)),
        )
        matrix, offsets = rows @ self.transform, rows @ self.shift
        matrix = sparse.csr_array(
            matrix * (abs(matrix) > _CANCELLATION * (abs(rows) @ abs(self.transform)))
        )
        matrix.eliminate_zeros()
        is_used = abs(matrix).sum(axis=0) > 0
        regressions = [
            _create_regression(handler, is_used, *own)
            for handler, own in zip(verifier.handlers, own_rows, strict=True)
        ]
        lower, upper = self._build_bounds(regressions)
        self.cost_offset = float(offsets[-1] - entries.upper[-1])
        self.model, self._indices = EmbeddedModel(
            tuple(regressions),
            matrix[:-1],
            (entries.lower - offsets)[:-1],
            (entries.upper - offsets)[:-1],
            matrix[[-1]].toarray()[0],
            lower,
            upper,
            canonical.is_integer,
        ).merge_equal_binaries()

    def _choose_objective(self) -> ParentConstraint:
        """Return the objective. A loss becomes its criterion, or its RSS if that ranks alike."""
        handler = self.verifier.objective_handler
        if handler is None:
            return self.verifier.model.objective
        measure = "rss" if handler.problem.objective.is_flat else "criterion"
        return ParentConstraint("", {handler.usage.get_measure_index(measure): 1.0}, -math.inf, 0.0)

    def _build_transform(self) -> tuple[sparse.csr_array, np.ndarray]:
        canonical = self.verifier.model
        units, shift = np.ones(len(canonical.variables)), np.zeros(len(canonical.variables))
        units[list(canonical.parent_units)] = list(canonical.parent_units.values())
        transform = sparse.dok_array((len(units), len(units)))
        for usage in canonical.usages:
            design = get_least_squares_design(usage.block.problem)
            variance = usage.block.reference_variance
            *slopes, intercept = indices = usage.coefficient_indices
            units[indices] = usage.compute_units(variance)[usage.binary_count + 1 :][: len(indices)]
            units[usage.get_measure_index("rss")] = variance
            offset = usage.block.problem.objective.compute_rescaling_offset(variance)
            shift[usage.get_measure_index("criterion")] = offset
            shift[intercept] = design.y_mean
            units[intercept] *= design.intercept
            transform[intercept, slopes] = -design.x_mean * units[slopes]
        return sparse.csr_array(transform + sparse.diags_array(units)), shift

    def _build_bounds(self, regressions: Sequence[EmbeddedRegression]) -> np.ndarray:
        canonical, start = self.verifier.model, self.verifier.model.parent_start
        bounds = np.zeros((2, len(self.shift)))
        for index, variable in enumerate(canonical.parent_variables, start):
            bounds[:, index] = get_bounds(variable)
        bounds[:, start:] /= self.transform.diagonal()[start:]
        whole = [np.ceil(bounds[0]), np.floor(bounds[1])]
        bounds = np.where(canonical.is_integer, whole, bounds)
        for item in regressions:
            problem, constraints = item.problem, item.problem.constraints
            bounds[0, item.binaries] = make_mask(problem.term_count, constraints.fixed_in)
            bounds[1, item.binaries] = ~make_mask(problem.term_count, constraints.fixed_out)
            bounds[:, item.size] = problem.objective.sizes[[0, -1]]
            unbounded = [*item.coefficients, *[item.criterion] * item.uses_criterion]
            bounds[:, unbounded] = [[-np.inf], [np.inf]]
            max_rss = problem.design.tss / item.variance * (1 + 1e-9)
            bounds[1, item.rss] = max_rss if item.is_least_squares else np.inf
        return bounds

    def create_start(
        self, assignments: Sequence[np.ndarray], parent_values: np.ndarray
    ) -> np.ndarray:
        """Return a point with these binaries and parent values; merged binaries are united."""
        point, start = np.zeros(len(self.model.cost)), self.verifier.model.parent_start
        units = self.transform.diagonal()[start:]
        point[self._indices[start:]] = np.nan_to_num(parent_values) / units
        for regression, assignment in zip(self.model.regressions, assignments, strict=True):
            point[regression.binaries[assignment]] = 1.0
        return point

    def read_solution(self, point: np.ndarray) -> Solution | None:
        """Return the search's `point` as a verified Solution, or None if the model rejects it."""
        verifier, values = self.verifier, self.transform @ point[self._indices] + self.shift
        regressions = []
        for handler, item in zip(verifier.handlers, self.model.regressions, strict=True):
            *slopes, intercept = handler.usage.coefficient_indices
            assignment = handler.drop_redundant_terms(point[item.binaries] > 0.5)
            coefficients = (values[slopes], float(values[intercept])) if item.is_linked else None
            regressions.append(handler.fit_assignment(assignment, coefficients))
        return verifier.verify_solution(regressions, values[verifier.model.parent_start :])

    def convert_cut(self, cut: "RootCut") -> ParentConstraint:
        """Return `cut`, whose variables are binaries and RSS values, over the model's variables."""
        indices = np.unique(self._indices, return_index=True)[1][cut.variables]
        coefs = cut.coefs / self.transform.diagonal()[indices]
        entries = dict(zip(indices.tolist(), coefs.tolist(), strict=True))
        return ParentConstraint(cut.name, entries, float(cut.lower), float(cut.upper))

    def convert_bound(self, bound: float) -> float:
        """Return the search's `bound` in the units of a Solution's objective value."""
        handler, bound = self.verifier.objective_handler, bound + self.cost_offset
        if handler is None or not (objective := handler.problem.objective).is_flat:
            return bound
        return objective.compute_value(bound, int(objective.sizes[0]))


def _create_regression(
    handler: BlockHandler, is_used: np.ndarray, size_row: int, own_row_count: int
) -> EmbeddedRegression:
    usage = handler.usage
    coefficients, criterion = (
        np.array(usage.coefficient_indices),
        usage.get_measure_index("criterion"),
    )
    return EmbeddedRegression(
        problem=handler.problem,
        variance=usage.block.reference_variance,
        binaries=np.array(usage.binary_indices),
        coefficients=coefficients,
        size=usage.size_index,
        rss=usage.get_measure_index("rss"),
        criterion=criterion,
        size_row=size_row,
        own_row_count=own_row_count,
        is_least_squares=usage.is_least_squares,
        is_linked=bool(is_used[coefficients].any()),
        uses_criterion=bool(is_used[criterion]),
    )


def list_selection_rows(handler: BlockHandler) -> list[ParentConstraint]:
    """Return the Block's constraints on its binaries, and last the definition of its size."""
    problem, usage = handler.problem, handler.usage
    rows = [
        ParentConstraint(
            row.label,
            {usage.start + term: coef for term, coef in zip(row.terms, row.coefs, strict=True)},
            row.lower,
            row.upper,
        )
        for row in problem.constraints.linear_form
    ]
    costs = dict(zip(usage.binary_indices, problem.costs.tolist(), strict=True))
    nullity = problem.costs.sum() - problem.compute_size(np.ones(problem.term_count, dtype=bool))
    return [*rows, ParentConstraint("size", costs | {usage.size_index: -1.0}, 0.0, nullity)]


def _list_coefficient_rows(handler: BlockHandler) -> list[ParentConstraint]:
    """Return each coefficient's limits. One that allows 0 is scaled by the term's binary."""
    usage, rows = handler.usage, []
    binaries = usage.start + handler.problem.schema.term_of_column
    for sign, limits in ((-1.0, -usage.lower), (1.0, usage.upper)):
        for column in np.flatnonzero(limits < math.inf):
            coefs, limit = {usage.coefficient_indices[column]: sign}, float(limits[column])
            if limit > 0:
                coefs[int(binaries[column])], limit = -limit, 0.0
            rows.append(ParentConstraint("a coefficient's limit", coefs, -math.inf, limit))
    return rows
