"""The adapter for any other solver, which uses only Pyomo's public interface."""

import contextlib
import logging
import math
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TextIO

from pyomo.common.collections import ComponentMap
from pyomo.contrib.solver.common.base import LegacySolverWrapper, SolverBase
from pyomo.contrib.solver.common.results import Results, legacy_termination_condition_map
from pyomo.core.base.block import BlockData
from pyomo.core.expr.visitor import identify_variables
from pyomo.environ import Constraint, SOSConstraint, Var, value

from pyomo_subset.errors import SolverUnavailableError
from pyomo_subset.formulations.least_squares import LINEAR
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.redaction import find_secrets, redact_text
from pyomo_subset.solving.adapters.base import (
    Adapter,
    SolverParameters,
    SolverResult,
    TerminationCondition,
    get_objective,
)
from pyomo_subset.solving.adapters.monitor import INFINITY
from pyomo_subset.solving.adapters.object_options import read_native_options

# A local optimum gives no bound, so "locallyOptimal" maps to the default, "stopped".
_TERMINATION_CONDITIONS: dict[str, TerminationCondition] = {
    "optimal": "finished",
    "globallyOptimal": "finished",
    "infeasible": "infeasible",
    "infeasibleOrUnbounded": "infeasible_or_unbounded",
    "unbounded": "unbounded",
    "maxTimeLimit": "time_limit",
    "userInterrupt": "interrupted",
    "resourceInterrupt": "interrupted",
}
# Pyomo's interfaces write their logs to `sys.stdout`, which all threads share.
_STDOUT_LOCK = threading.RLock()


def read_results(results: Any, sign: int = 1) -> SolverResult:
    """Convert legacy or contrib Pyomo `results` to the result of minimising `sign * objective`."""
    if isinstance(results, Results):
        condition = legacy_termination_condition_map[results.termination_condition]
        objective, bound = results.incumbent_objective, results.objective_bound
    else:
        condition = results.solver.termination_condition
        objective, bound = (results.problem.upper_bound, results.problem.lower_bound)[::sign]
    return SolverResult(
        _TERMINATION_CONDITIONS.get(str(condition), "stopped"),
        sign * objective if _is_finite(objective) else None,
        sign * bound if _is_finite(bound) else -math.inf,
    )


def _is_finite(number: Any) -> bool:
    return isinstance(number, int | float) and abs(number) < INFINITY


class GenericAdapter(Adapter):
    """Uses the conic formulation, or the linear one if quadratic constraints are unsupported."""

    def __init__(self, solver: Any, name: str) -> None:
        super().__init__(read_native_options(solver))
        self.solver, self.name = solver, name
        has_capability = getattr(solver, "has_capability", lambda _: True)
        self.supports_sos = self.supports_unbounded_sos = bool(has_capability("sos1"))
        self.degree = None
        if not has_capability("quadratic_constraint"):
            self.formulation, self.degree = LINEAR, 1
        if not (self.supports_sos and self.degree is None):
            self.link = "big_m"

    @property
    def _is_contrib_solver(self) -> bool:
        return isinstance(self.solver, SolverBase) and not isinstance(
            self.solver, LegacySolverWrapper
        )

    def validate_availability(self) -> None:
        if not (
            self.solver.available() if self._is_contrib_solver else self.solver.available(False)
        ):
            raise SolverUnavailableError(
                f"Pyomo cannot find the solver {self.name!r}. Install it, or use 'scip' or "
                "'highs', which come with pyomo_subset."
            )

    def read_version(self) -> str | None:
        version = self.solver.version() if hasattr(self.solver, "version") else None
        return ".".join(map(str, version)) if version else None

    def run_once(self, model: BlockData, parameters: SolverParameters) -> SolverResult:
        for option in ("threads", "seed", "node_limit"):
            if getattr(parameters, option) is not None:
                raise ValueError(
                    f"{option} cannot be forwarded to {self.name!r}; set the solver's own option "
                    "in solver_options."
                )
        variable_count, constraint_count = _compute_model_size(model)
        result = self._solve_and_load(model, parameters)
        return replace(result, variable_count=variable_count, constraint_count=constraint_count)

    def _solve_and_load(self, model: BlockData, parameters: SolverParameters) -> SolverResult:
        variables = model.component_data_objects(Var)
        initial_values = ComponentMap((variable, variable.value) for variable in variables)
        if hasattr(self.solver, "set_instance"):
            self.solver.set_instance(model)
        timer = Deadline()
        try:
            results = self._solve(model, parameters)
        except KeyboardInterrupt:
            return SolverResult("interrupted", seconds=timer.get_elapsed_seconds())
        seconds = timer.get_elapsed_seconds()
        reported = read_results(results)
        has_no_optimum = reported.termination_condition in (
            "infeasible",
            "unbounded",
            "infeasible_or_unbounded",
        )
        if has_no_optimum or (
            reported.objective is None and reported.termination_condition != "finished"
        ):
            return SolverResult(
                reported.termination_condition, None, reported.bound, seconds=seconds
            )
        for variable in initial_values:
            variable.set_value(None)
        if self._is_contrib_solver:
            results.solution_loader.load_solution()
        else:
            model.solutions.load_from(results, default_variable_value=0)
        for variable, initial_value in initial_values.items():
            if variable.value is None:
                variable.set_value(initial_value or 0, skip_validation=True)
        objective = value(get_objective(model))
        return SolverResult(
            reported.termination_condition, objective, reported.bound, seconds=seconds
        )

    def _solve(self, model: BlockData, parameters: SolverParameters) -> Any:
        arguments: dict[str, Any] = {"tee": parameters.log is not None, "load_solutions": False}
        arguments["solver_options" if self._is_contrib_solver else "options"] = dict(
            parameters.options
        )
        if self._is_contrib_solver:
            arguments["raise_exception_on_nonoptimal_result"] = False
        if parameters.deadline.has_limit:
            seconds = max(math.ceil(parameters.deadline.get_remaining_seconds()), 1)
            arguments["time_limit" if self._is_contrib_solver else "timelimit"] = seconds
        with _redact_pyomo_log(find_secrets(parameters.options)), _redirect_log(parameters.log):
            return self.solver.solve(model, **arguments)


def _compute_model_size(model: BlockData) -> tuple[int, int]:
    """Return the counts of the variables in use, which Pyomo writes, and of the constraints."""
    constraints = list(model.component_data_objects(Constraint, active=True))
    sets = list(model.component_data_objects(SOSConstraint, active=True))
    expressions = [get_objective(model).expr, *(constraint.body for constraint in constraints)]
    variable_ids = {id(v) for e in expressions for v in identify_variables(e, include_fixed=False)}
    variable_ids |= {id(variable) for sos in sets for variable in sos.get_variables()}
    return len(variable_ids), len(constraints) + len(sets)


@contextlib.contextmanager
def _redirect_log(log: TextIO | None) -> Iterator[None]:
    if log is None:
        yield
        return
    with _STDOUT_LOCK, contextlib.redirect_stdout(log):
        yield


@contextlib.contextmanager
def _redact_pyomo_log(secrets: list[str]) -> Iterator[None]:
    """When a solver fails, Pyomo logs the solver's output, which may quote an option's value."""

    def redact_record(record: logging.LogRecord) -> bool:
        record.msg, record.args = redact_text(record.getMessage(), secrets), ()
        return True

    loggers = [logging.getLogger(f"pyomo.{name}") for name in ("opt", "solvers", "core")]
    for logger in loggers:
        logger.addFilter(redact_record)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(redact_record)
