"""The return types of every backend: solutions, dual bounds and run metadata."""

import math
from dataclasses import dataclass, field

import numpy as np

from pyomo_subset.problem.design import Design, LeastSquares
from pyomo_subset.problem.problem import Problem
from pyomo_subset.results.trace import complete_trace
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import Status
from pyomo_subset.runtime.progress import TracePoint

ROUNDING_MESSAGE = (
    "rounding error could change the value by more than 0.0001, because columns are almost "
    "dependent or the fit is almost exact; exclude one of any near-duplicate columns"
)


@dataclass(frozen=True, eq=False)
class RegressionSolution:
    """One regression's part of a solution.

    Attributes:
        selected: A mask of the selected terms.
        fit: The coefficients and RSS, in the user's units.
        size: The rank of the selected terms.
        value: The criterion; for a trimmed regression, without a penalty.
        is_least_squares: Whether no other coefficients give `selected` a lower RSS.
    """

    selected: np.ndarray
    fit: LeastSquares
    size: int
    value: float
    is_least_squares: bool = True

    @property
    def assignment(self) -> np.ndarray:
        """The values of the binaries that determine the fit."""
        return self.selected


@dataclass(frozen=True, eq=False, kw_only=True)
class TrimmedSolution(RegressionSolution):
    """A regression on some of its rows.

    Attributes:
        kept: A mask of the kept rows.
        design: The Design of those rows and the selected columns.
        size_limit: The limit under which the terms were selected, where a search chose one.
    """

    kept: np.ndarray
    design: Design
    size_limit: int | None = None

    @property
    def assignment(self) -> np.ndarray:
        """`selected`, and then `kept`."""
        return np.append(self.selected, self.kept)


@dataclass(frozen=True, eq=False)
class Solution:
    """A feasible solution of a model.

    Attributes:
        regressions: One solution for each regression.
        objective_value: The minimised value: criterion points if a loss is the objective.
        parent_values: The values of the surrounding model's own variables.
    """

    regressions: tuple[RegressionSolution, ...]
    objective_value: float
    parent_values: np.ndarray = field(default_factory=lambda: np.empty(0))

    @classmethod
    def from_regression(cls, regression: RegressionSolution) -> "Solution":
        """Return the solution of a model that is one regression and its loss."""
        return cls((regression,), regression.value)

    @property
    def assignments(self) -> tuple[np.ndarray, ...]:
        """Each regression's `assignment`."""
        return tuple(regression.assignment for regression in self.regressions)


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """The configuration of a run. `Result` documents the fields."""

    solver: str | None
    formulation: str | None = None
    link: str | None = None
    cuts: tuple[str, ...] = ()
    rounds: int = 1
    solve_time: float | None = None
    message: str | None = None
    fallback_reason: str | None = None
    variable_count: int | None = None
    constraint_count: int | None = None


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """The fields that `Fit` and `Result` share."""

    status: Status
    solver: str | None = None
    formulation: str | None = None
    link: str | None = None
    cuts: tuple[str, ...] = ()
    nodes: int | None = None
    rounds: int = 1
    build_time: float | None = None
    solve_time: float | None = None
    seconds: float | None = None
    message: str | None = None
    variable_count: int | None = None
    constraint_count: int | None = None
    trace_points: tuple[TracePoint, ...] = ()


@dataclass(frozen=True, eq=False)
class BackendResult:
    """The result of one backend's run.

    Attributes:
        solutions: One solution; several for `best_subsets`, best first, or for a path, by size.
        dual_bounds: For each, a lower bound on the best objective value at its rank or size, or
            None if the backend proves no bound.
        statuses: For each, `"optimal"` if its bound proves it, or else the termination reason.
        trace_points: The progress of the first solution, in the units of its `objective_value`.
    """

    solutions: tuple[Solution, ...]
    dual_bounds: tuple[float | None, ...]
    statuses: tuple[Status, ...]
    node_count: int | None
    run_info: RunInfo
    trace_points: tuple[TracePoint, ...] = ()

    @property
    def status(self) -> Status:
        """`"optimal"` if every solution is proved, or else the first other status."""
        return next((status for status in self.statuses if status != "optimal"), "optimal")

    def summarize_run(self, index: int, deadline: Deadline) -> RunSummary:
        """Return the summary for solution `index`, in a call that started with `deadline`."""
        info, seconds = self.run_info, deadline.get_elapsed_seconds()
        value, bound = self.solutions[index].objective_value, self.dual_bounds[index]
        bound = -math.inf if bound is None else min(bound, value)
        final_point = TracePoint(seconds, value, bound, self.node_count or 0)
        points = self.trace_points if index == 0 else ()
        return RunSummary(
            status=self.statuses[index],
            solver=info.solver,
            formulation=info.formulation,
            link=info.link,
            cuts=info.cuts,
            nodes=self.node_count,
            rounds=info.rounds,
            build_time=None if info.solve_time is None else seconds - info.solve_time,
            solve_time=info.solve_time,
            seconds=seconds,
            message=None if self.statuses[index] == "optimal" else info.message,
            variable_count=info.variable_count,
            constraint_count=info.constraint_count,
            trace_points=complete_trace(points, deadline.start_time, final_point),
        )


def create_solution(problem: Problem, selected: np.ndarray) -> RegressionSolution:
    """Return the least-squares solution on the term mask `selected`."""
    fit, size = problem.fit_subset(selected), problem.compute_size(selected)
    return RegressionSolution(selected, fit, size, problem.objective.compute_value(fit.rss, size))
