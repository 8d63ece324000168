"""CPLEX, through its Python package."""

import contextlib
import functools
import math
import re
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

from pyomo.core.base.block import BlockData
from pyomo.solvers.plugins.solvers.cplex_persistent import CPLEXPersistent

from pyomo_subset.errors import UnsupportedModelError
from pyomo_subset.formulations.least_squares import QUADRATIC
from pyomo_subset.solving.adapters.base import (
    NativeAdapter,
    SolverParameters,
    SolverResult,
    TerminationCondition,
)
from pyomo_subset.solving.adapters.monitor import SolverMonitor

_TERMINATION_CONDITIONS: dict[int, TerminationCondition] = {
    **dict.fromkeys((1, 101, 102), "finished"),
    **dict.fromkeys((3, 103), "infeasible"),
    **dict.fromkeys((4, 119), "infeasible_or_unbounded"),
    **dict.fromkeys((2, 118), "unbounded"),
    **dict.fromkeys((11, 107, 108), "time_limit"),
    **dict.fromkeys((105, 106), "node_limit"),
    **dict.fromkeys((13, 113, 114), "interrupted"),
}
_SIZE_LIMIT_CODE, _NONCONVEX_CODE = 1016, 5002


class Cplex(NativeAdapter):
    """Options are spelled as in Pyomo: `mip_tolerances_mipgap`, or `mipgap` for short."""

    name = "cplex"
    module_name = "cplex"
    formulation = QUADRATIC
    link = "big_m"
    prefers_perspective = False
    max_seed = 2_100_000_000
    option_names: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "time_limit": ("timelimit",),
        "node_limit": ("mip_limits_nodes",),
        "threads": ("threads",),
        "seed": ("randomseed",),
        "abs_gap": ("mip_tolerances_absmipgap",),
        "rel_gap": ("mip_tolerances_mipgap",),
        "tolerance": ("mip_tolerances_integrality", "simplex_tolerances_feasibility"),
    }

    def read_version(self) -> str:
        import cplex

        with cplex.Cplex() as problem:
            return problem.get_version()

    def load_model(self, model: BlockData, parameters: SolverParameters) -> None:
        import cplex

        interface = CPLEXPersistent()
        interface.set_instance(model)
        self.native_model = interface._solver_model
        self.columns = list(interface._pyomo_var_to_solver_var_map.items())
        self.is_mip = any(variable.is_integer() for variable, _ in self.columns)
        for stream in ("log", "results", "warning", "error"):
            getattr(self.native_model, f"set_{stream}_stream")(parameters.log)
        self.aborter = self.native_model.use_aborter(cplex.Aborter())

    def read_model_size(self) -> tuple[int, int]:
        problem = self.native_model
        groups = problem.linear_constraints, problem.quadratic_constraints, problem.SOS
        return problem.variables.get_num(), sum(group.get_num() for group in groups)

    def attach_monitor(self, monitor: SolverMonitor) -> None:
        from cplex.callbacks import Context
        from cplex.exceptions import CplexSolverError

        columns = self.native_model.variables.get_indices([name for _, name in self.columns])

        def record_progress(context: Any) -> None:
            node_count = context.get_long_info(Context.info.node_count)
            monitor.record_bound(context.get_double_info(Context.info.best_bound), node_count)
            # While it completes a start, CPLEX can report a value for which it has no solution.
            with contextlib.suppress(CplexSolverError):
                monitor.record_incumbent(
                    context.get_double_info(Context.info.best_solution),
                    node_count,
                    functools.partial(context.get_incumbent, columns),
                )

        # Every more frequent callback runs at each node, where an empty one costs 4% of the time.
        callback = SimpleNamespace(invoke=record_progress)
        self.native_model.set_callback(callback, Context.id.global_progress)

    def set_option(self, name: str, value: Any) -> None:
        path = re.split("[._ ]", "mip_tolerances_mipgap" if name == "mipgap" else name)
        functools.reduce(getattr, path, self.native_model.parameters).set(value)

    def set_warm_start(self, values: list[tuple[Any, float]]) -> None:
        if self.is_mip and values:
            starts = self.native_model.MIP_starts
            columns, start_values = zip(*values, strict=True)
            starts.add([list(columns), [float(x) for x in start_values]], starts.effort_level.auto)

    def optimize(self) -> None:
        self.native_model.solve()

    def interrupt(self) -> None:
        self.aborter.abort()

    def read_result(self) -> SolverResult:
        solution = self.native_model.solution
        condition = _TERMINATION_CONDITIONS.get(solution.get_status(), "stopped")
        objective = solution.get_objective_value() if solution.is_primal_feasible() else None
        if "MI" not in self.native_model.problem_type[self.native_model.get_problem_type()]:
            bound = solution.get_objective_value() if condition == "finished" else -math.inf
            return SolverResult(condition, objective, bound, 0)
        nodes = solution.progress.get_num_nodes_processed()
        return SolverResult(condition, objective, solution.MIP.get_best_objective(), nodes)

    def get_solution_values(self) -> Sequence[float]:
        return self.native_model.solution.get_values([column for _, column in self.columns])

    def translate_error(self, error: Exception) -> Exception | None:
        if error.args[2:3] == (_NONCONVEX_CODE,):
            return UnsupportedModelError(
                "cplex supports only convex quadratics. Use solver='scip'."
            )
        return self.create_size_limit_error() if error.args[2:3] == (_SIZE_LIMIT_CODE,) else None
