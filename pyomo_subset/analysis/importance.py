"""The cost in criterion points of reversing the choice of each term."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyomo_subset.analysis.context import AnalysisContext, TaskBudget
from pyomo_subset.analysis.reporting import create_term_series, warn_unproved
from pyomo_subset.errors import InfeasibleError, format_names
from pyomo_subset.problem.criteria import CriterionLike
from pyomo_subset.problem.problem import SharedOptions
from pyomo_subset.results.solution import BackendResult
from pyomo_subset.runtime.options import Status
from pyomo_subset.runtime.precision import OPTIMALITY_TOLERANCE

if TYPE_CHECKING:
    from typing_extensions import Unpack


def compute_importance(
    X: Any,
    y: Any = None,
    criterion: CriterionLike = "aic",
    *,
    time_limit: float | None = None,
    threads: int | None = None,
    **options: "Unpack[SharedOptions]",
) -> pd.Series:
    """Return by term how much the best criterion rises if the choice of that term is reversed.

    All other terms are chosen again. The cost is `inf` if the constraints forbid the reversal. The
    Series' `attrs` hold the `status` and the `selected` terms. After `time_limit` or Ctrl-C, each
    cost is a proven lower bound, and `attrs["unproved"]` maps the open terms to upper bounds. The
    arguments are those of `best_subset`.

    Warns:
        RuntimeWarning: If a cost is only a lower bound.

    Examples:
        >>> import numpy as np
        >>> import pyomo_subset as ps
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(50, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=50)
        >>> importance = ps.compute_importance(X, y, "bic")
        >>> (importance > 10).tolist(), importance.attrs["selected"]
        ([True, False, True, False], [0, 2])
    """
    context = AnalysisContext.load(X, y, criterion, options, time_limit, threads)
    table, terms = _ReversalTable(context), context.problem.schema.terms
    if not (context.allows_batch_search and table.run_batch_search()):
        table.run_searches()
    lower, upper = table.compute_cost_limits()
    open_terms = np.flatnonzero(upper > lower + 2 * OPTIMALITY_TOLERANCE)
    unproved = {terms[term]: float(upper[term]) for term in open_terms}
    status = context.combine_statuses([table.stop_status] if unproved else [])
    if unproved:
        warn_unproved(status, f"the costs of {format_names(unproved)} are lower bounds")
    upper[open_terms] = lower[open_terms]
    selected = [terms[term] for term in table.selected.nonzero()[0].tolist()]
    return create_term_series(
        context.problem, upper, "importance", status=status, selected=selected, unproved=unproved
    )


class _ReversalTable:
    """For each term without it (column 0) and with it (column 1), the best value and a bound."""

    def __init__(self, context: AnalysisContext) -> None:
        self._context, term_count = context, context.problem.term_count
        self._values = np.full((term_count, 2), np.inf)
        self._bounds = np.full((term_count, 2), -np.inf)
        self._incumbents: dict[tuple[int, int], np.ndarray] = {}
        self._best_value = np.inf
        self.selected = np.zeros(term_count, dtype=bool)
        self.stop_status: Status = "feasible"

    def run_batch_search(self) -> bool:
        """Fill the table in one batch search; return False if the general search must do so."""
        from pyomo_subset.analysis.batch import runner, workspace

        problem = self._context.problem
        records = runner.search_all_rows(problem, workspace.BEST_BY_TERM)
        if records is None:
            return False
        # A cell without a subset has an infinite RSS, and so an infinite value.
        rss, objective = (
            records.values[:, workspace.RSS] * problem.design.y_scale**2,
            problem.objective,
        )
        values = objective.compute_loss(rss, np.log) + objective.size_penalties[records.sizes]
        self._values = values.reshape(-1, 2)
        self._bounds, self.selected = self._values, records.selected[self._values.argmin()]
        # The general search has the rules for ties.
        if np.abs(self._values[:, 0] - self._values[:, 1]).min() < OPTIMALITY_TOLERANCE:
            self.selected = self._context.search_best_subset().solutions[0].assignments[0]
        return True

    def run_searches(self) -> None:
        """Search for the best subset, and then once for each term with its choice reversed."""
        context = self._context
        result = context.search_best_subset()
        self._add_solution(result)
        self._bounds[:] = result.dual_bounds[0]
        # With a time limit, a second round uses what the quick searches have left.
        for _ in range(1 + context.deadline.has_limit):
            is_open = self._bounds < self._values - OPTIMALITY_TOLERANCE
            # While the best subset is unproved, a reversal gives the lower bound.
            is_open[np.arange(len(is_open)), self.selected.astype(int)] = False
            cells = [(term, status) for term, status in np.argwhere(is_open).tolist()]
            for cell, outcome in zip(
                cells, context.run_tasks(self._search_cell, cells), strict=True
            ):
                if isinstance(outcome, BackendResult):
                    self._add_solution(outcome)
                    self._bounds[cell] = np.max([self._bounds[cell], *outcome.dual_bounds])
                elif outcome is not None:
                    self._bounds[cell] = np.inf
            # Every subset is in one of the two cells of any term.
            self._bounds = np.maximum(self._bounds, self._bounds.min(axis=1).max(initial=-np.inf))

    def compute_cost_limits(self) -> tuple[np.ndarray, np.ndarray]:
        """Return bounds on the absolute difference between each term's two values."""
        values, bounds = self._values, self._bounds
        with np.errstate(invalid="ignore"):
            # Two exact fits differ by NaN, which `fmax` replaces by 0.
            lower = np.fmax(bounds - values[:, ::-1], 0.0).max(axis=1)
            upper = np.fmax(values - bounds[:, ::-1], 0.0).max(axis=1)
        return lower, upper

    def _search_cell(self, cell: tuple[int, int], budget: TaskBudget) -> Any:
        """Return the BackendResult of `cell`, its InfeasibleError, or None at a timeout."""
        problem, (term, status) = self._context.problem, cell
        constraints = problem.constraints
        if term in (constraints.fixed_out if status else constraints.fixed_in):
            return InfeasibleError()
        if status:
            constraints = replace(constraints, fixed_in=constraints.fixed_in | {term})
        else:
            constraints = replace(constraints, fixed_out=constraints.fixed_out | {term})
        start = self.selected.copy()
        start[term] = status
        try:
            starts = [self._incumbents.get(cell, start)]
            return budget.run_search(replace(problem, constraints=constraints), starts=starts)
        except InfeasibleError as error:
            return error
        except TimeoutError:
            self.stop_status = "time_limit"
            return None

    def _add_solution(self, result: BackendResult) -> None:
        """Update every cell that the subset of `result` belongs to."""
        solution = result.solutions[0].regressions[0]
        statuses = solution.selected.astype(int)
        is_better = solution.value < self._values[np.arange(len(statuses)), statuses]
        for term in np.flatnonzero(is_better).tolist():
            cell = term, int(statuses[term])
            self._values[cell], self._incumbents[cell] = solution.value, solution.selected
        if solution.value < self._best_value - OPTIMALITY_TOLERANCE:
            self._best_value, self.selected = solution.value, solution.selected
        if result.status == "time_limit":
            self.stop_status = result.status
