"""Gurobi, through gurobipy."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pyomo.core.base.block import BlockData
from pyomo.solvers.plugins.solvers.gurobi_persistent import GurobiPersistent

from pyomo_subset.formulations.least_squares import QUADRATIC
from pyomo_subset.solving.adapters.base import (
    NativeAdapter,
    SolverParameters,
    SolverResult,
    TerminationCondition,
)
from pyomo_subset.solving.adapters.monitor import SolverMonitor

_TERMINATION_CONDITIONS: dict[int, TerminationCondition] = {
    2: "finished",
    3: "infeasible",
    4: "infeasible_or_unbounded",
    5: "unbounded",
    8: "node_limit",
    9: "time_limit",
    11: "interrupted",
}
_NO_LICENCE_CODE, _SIZE_LIMIT_CODE = 10009, 10010


class Gurobi(NativeAdapter):
    """Each run has an environment of its own, since threads must not share one."""

    name = "gurobi"
    module_name = "gurobipy"
    formulation = QUADRATIC
    link = "big_m"
    max_seed = 2_000_000_000
    log_file_option = "LogFile"
    option_names: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "time_limit": ("TimeLimit",),
        "node_limit": ("NodeLimit",),
        "threads": ("Threads",),
        "seed": ("Seed",),
        "abs_gap": ("MIPGapAbs",),
        "rel_gap": ("MIPGap",),
        "tolerance": ("IntFeasTol", "FeasibilityTol", "BarQCPConvTol"),
    }

    def run_once(self, model: BlockData, parameters: SolverParameters) -> SolverResult:
        self.interface = GurobiPersistent(manage_env=True)
        try:
            return super().run_once(model, parameters)
        finally:
            self.interface.close()

    def read_version(self) -> str:
        import gurobipy

        return ".".join(map(str, gurobipy.gurobi.version()))

    def load_model(self, model: BlockData, parameters: SolverParameters) -> None:
        import gurobipy

        self._callbacks: dict[int, Callable[[Any], object]] = {}
        self._resume_sampling: Callable[[], None] | None = None
        if (log := parameters.log) is not None:
            codes = gurobipy.GRB.Callback
            self._callbacks[codes.MESSAGE] = lambda model: log.write(model.cbGet(codes.MSG_STRING))
        # Licence options, such as a server's address, must be set before the environment starts.
        self.native_model = self.interface._env = gurobipy.Env(empty=True)
        self.set_option("OutputFlag", 0)
        self._set_user_options(parameters.options)
        # Gurobi logs each parameter as the environment starts, some credentials among them.
        self.set_option("OutputFlag", 0)
        self.native_model.start()
        self.interface.set_instance(model)
        self.native_model = self.interface._solver_model
        self.columns = list(self.interface._pyomo_var_to_solver_var_map.items())

    def _configure(self, parameters: SolverParameters) -> None:
        # For the same reason, the log is enabled after every other parameter is set.
        options = {name.replace("_", "").lower(): v for name, v in parameters.options.items()}
        has_output = options.pop("outputflag", None)
        self.set_option("LogToConsole", int(has_output is not None and not parameters.tee))
        if has_output is None:
            has_output = int(parameters.log is not None or bool(options.get("logfile")))
        super()._configure(replace(parameters, options=options))
        self._set_user_options({"OutputFlag": has_output})

    def read_model_size(self) -> tuple[int, int]:
        model = self.native_model
        model.update()
        return model.NumVars, model.NumConstrs + model.NumQConstrs + model.NumSOS

    def attach_monitor(self, monitor: SolverMonitor) -> None:
        from gurobipy import GRB

        codes, columns = GRB.Callback, [column for _, column in self.columns]

        def record_bound(model: Any) -> None:
            monitor.record_bound(model.cbGet(codes.MIP_OBJBND), model.cbGet(codes.MIP_NODCNT))
            # Even reading the clock at every node is measurable, so `poll_solver` does that.
            if not monitor.is_due():
                del self._callbacks[codes.MIP]

        def resume_sampling() -> None:
            if monitor.is_due():
                self._callbacks[codes.MIP] = record_bound

        def record_incumbent(model: Any) -> None:
            monitor.record_incumbent(
                model.cbGet(codes.MIPSOL_OBJ),
                model.cbGet(codes.MIPSOL_NODCNT),
                functools.partial(model.cbGetSolution, columns),
            )

        self._callbacks |= {codes.MIP: record_bound, codes.MIPSOL: record_incumbent}
        self._resume_sampling = resume_sampling

    def poll_solver(self) -> None:
        if self._resume_sampling:
            self._resume_sampling()

    def set_option(self, name: str, value: Any) -> None:
        self.native_model.setParam(name, value)

    def set_warm_start(self, values: list[tuple[Any, float]]) -> None:
        for column, start_value in values:
            column.Start = start_value

    def optimize(self) -> None:
        from gurobipy import GRB

        callbacks = self._callbacks

        def run_callback(model: Any, where: int) -> None:
            if where in callbacks:
                callbacks[where](model)

        # From version 13, Gurobi can skip the other calls, except those for polling.
        arguments = {"wheres": list(callbacks)} if callbacks and GRB.VERSION_MAJOR >= 13 else {}
        self.native_model.optimize(run_callback if callbacks else None, **arguments)

    def interrupt(self) -> None:
        self.native_model.terminate()

    def read_result(self) -> SolverResult:
        model = self.native_model
        condition = _TERMINATION_CONDITIONS.get(model.Status, "stopped")
        objective = model.ObjVal if model.SolCount else None
        if model.IsMIP:
            bound = getattr(model, "ObjBound", -math.inf)
            return SolverResult(condition, objective, bound, int(model.NodeCount))
        return SolverResult(
            condition, objective, model.ObjVal if condition == "finished" else -math.inf, 0
        )

    def get_solution_values(self) -> Sequence[float]:
        return self.native_model.getAttr("X", [column for _, column in self.columns])

    def translate_error(self, error: Exception) -> Exception | None:
        error_code = getattr(error, "errno", None)
        if error_code == _SIZE_LIMIT_CODE:
            return self.create_size_limit_error()
        return self.create_licence_error(error) if error_code == _NO_LICENCE_CODE else None
