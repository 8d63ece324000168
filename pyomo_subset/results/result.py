"""Result: the return value of `solve`."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pandas as pd

from pyomo_subset.results.fit import Fit
from pyomo_subset.results.solution import RegressionSolution, RunSummary
from pyomo_subset.results.trace import create_trace_table
from pyomo_subset.runtime.options import Status
from pyomo_subset.runtime.progress import TracePoint

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class StoredSolution:
    """A solution apart from its model. Blocks are keyed by their token, and then by their name.

    Attributes:
        parent_values: The values of the model's own Vars, by name.
        identifier: A number that only this solution and its copies have.
    """

    fits: Mapping[int, Mapping[str, Fit]]
    regressions: Mapping[int, Mapping[str, RegressionSolution]]
    parent_values: Mapping[str, float]
    identifier: int = field(default_factory=lambda: uuid.uuid4().int)

    def find_fit(self, token: int, name: str) -> Fit | None:
        """Return the Fit of a Block, or of the one Block that it is a copy of."""
        return _find_by_name(self.fits.get(token, {}), name)

    def find_regression(self, token: int, name: str) -> RegressionSolution | None:
        """Return the solution of a Block, or of the one Block that it is a copy of."""
        return _find_by_name(self.regressions.get(token, {}), name)


def _find_by_name(items: Mapping[str, T], name: str) -> T | None:
    return next(iter(items.values())) if len(items) == 1 else items.get(name)


@dataclass(frozen=True, kw_only=True)
class Result:
    """The result of `solve`. The model holds the solution; `read_fit` gives each Block's Fit.

    Attributes:
        status: `"optimal"` (proved), `"time_limit"`, `"node_limit"`, `"interrupted"` or
            `"feasible"` (no proof).
        objective: The model's own objective at the verified solution. A `loss` is in its
            formulation's units; `criterion_value` is then the figure to report.
        bound: The dual bound on the objective; None if none is proved.
        criterion_value: If a Block's `loss` is the objective, its Fit's `value`; otherwise None.
        criterion_bound: That Fit's `bound`.
        solver: The solver that ran.
        formulation: The formulation that it was given; several Blocks' are joined by `+`.
        link: The link that it was given.
        cuts: The cuts that were added, and `"warm_start"` if one was supplied.
        nodes: Branch-and-bound nodes, over all rounds.
        rounds: The number of solver runs.
        build_time: Seconds outside the solver: heuristics, writing the model, and verification.
        solve_time: Seconds inside the solver.
        seconds: Wall time.
        message: Why a solver's proof was not accepted, or that it found no solution itself.
        fallback_reason: With no solver named, why SCIP ran in place of the built-in search.
        variable_count: The number of variables that a Pyomo solver received in the last round.
        constraint_count: The number of constraints that it received.
        termination_condition: `status` as a `TerminationCondition` of `pyomo.contrib.solver`.
        solution_status: Its `SolutionStatus`, which `pyo.check_optimal_termination` reads.
    """

    status: Status
    objective: float
    bound: float | None
    criterion_value: float | None = None
    criterion_bound: float | None = None
    solver: str
    formulation: str | None = None
    link: str | None = None
    cuts: tuple[str, ...] = ()
    nodes: int | None = None
    rounds: int = 1
    build_time: float = 0.0
    solve_time: float = 0.0
    seconds: float = 0.0
    message: str | None = None
    fallback_reason: str | None = None
    variable_count: int | None = None
    constraint_count: int | None = None
    trace_points: tuple[TracePoint, ...] = field(default=(), repr=False, compare=False)
    termination_condition: Any = field(default=None, repr=False)
    solution_status: Any = field(default=None, repr=False)
    # None for a relaxation, which has no subsets.
    _solution: StoredSolution | None = field(default=None, repr=False, compare=False)

    @property
    def gap(self) -> float | None:
        """The distance from `objective` to `bound`, in the objective's units."""
        if self.bound is None:
            return None
        return 0.0 if self.objective == self.bound else abs(self.objective - self.bound)

    @property
    def trace(self) -> pd.DataFrame:
        """The `incumbent` objective, `bound` and `nodes` over `time`, in seconds since the call."""
        return create_trace_table(self.trace_points)

    def fit_fields(self) -> dict[str, Any]:
        """Return the fields that `Result` shares with `Fit`."""
        return {name: getattr(self, name) for name in RunSummary.__dataclass_fields__}
