"""FICO Xpress, through its Python package."""

import functools
import math
import signal
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pyomo.common.timing import HierarchicalTimer
from pyomo.contrib.solver.solvers.xpress.xpress_direct import XpressDirect
from pyomo.core.base.block import BlockData

from pyomo_subset.formulations.least_squares import QUADRATIC
from pyomo_subset.solving.adapters.base import (
    NativeAdapter,
    SolverParameters,
    SolverResult,
    TerminationCondition,
)
from pyomo_subset.solving.adapters.monitor import SolverMonitor

_TERMINATION_CONDITIONS: dict[str, TerminationCondition] = {
    "OPTIMAL": "finished",
    "INFEASIBLE": "infeasible",
    "UNBOUNDED": "unbounded",
    "MIPGAP": "finished",
    "TIMELIMIT": "time_limit",
    "NODELIMIT": "node_limit",
    "USER": "interrupted",
    "CTRLC": "interrupted",
}


class Xpress(NativeAdapter):
    """SOS1 on unbounded variables is disabled, because Xpress reports false optima with it."""

    name = "xpress"
    module_name = "xpress"
    formulation = QUADRATIC
    link = "big_m"
    supports_unbounded_sos = False
    option_names: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "time_limit": ("timelimit",),
        "node_limit": ("maxnode",),
        "threads": ("threads",),
        "seed": ("randomseed",),
        "abs_gap": ("mipabsstop",),
        "rel_gap": ("miprelstop",),
        "tolerance": ("miptol", "feastol"),
    }
    # By default Xpress prunes nodes that are slightly better than the incumbent.
    default_options: ClassVar[Mapping[str, Any]] = {"miprelcutoff": 0.0, "mipaddcutoff": 0.0}

    def read_version(self) -> str:
        import xpress

        return xpress.__version__  # As in its log; `getVersion` numbers the library differently.

    def load_model(self, model: BlockData, parameters: SolverParameters) -> None:
        import xpress

        interface = XpressDirect()
        config = interface.config(value={"warmstart": False})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", xpress.LicenseWarning)
            self.native_model, loader, _ = interface._create_xpress_model(
                model, config, HierarchicalTimer()
            )
        self.columns = [(v, loader._maps.vars[id(v)]) for v in loader._vars]
        self.is_mip = self.native_model.attributes.mipents + self.native_model.attributes.sets > 0
        self.set_option("outputlog", int(parameters.log is not None))
        if (log := parameters.log) is not None:

            def write_message(_problem: Any, _data: None, message: str | None, _type: int) -> None:
                if message is not None:
                    log.write(f"{message}\n")

            self.native_model.setOutputEnabled(False)
            self.native_model.addMessageCallback(write_message, None, 0)

    def read_model_size(self) -> tuple[int, int]:
        attributes = self.native_model.attributes
        return attributes.cols, attributes.rows + attributes.sets

    def attach_monitor(self, monitor: SolverMonitor) -> None:
        columns = [column for _, column in self.columns]

        def record_bound(problem: Any, _data: None) -> None:
            monitor.record_bound(problem.attributes.bestbound, problem.attributes.nodes)

        def record_incumbent(problem: Any, _data: None) -> None:
            monitor.record_incumbent(
                problem.attributes.mipobjval,
                problem.attributes.nodes,
                functools.partial(problem.getCallbackSolution, columns),
            )

        # It is called for each line of the node log, even if the log is off.
        self.native_model.addMiplogCallback(record_bound, None, 0)
        self.native_model.addIntsolCallback(record_incumbent, None, 0)

    def set_option(self, name: str, value: Any) -> None:
        name = "miprelstop" if name == "mipgap" else name  # Pyomo's alias.
        # A time limit of 0 would mean no limit.
        self.native_model.setControl(name, max(value, 1e-3) if name == "timelimit" else value)

    def set_warm_start(self, values: list[tuple[Any, float]]) -> None:
        if self.is_mip and values:
            self.native_model.addMipSol(
                [float(x) for _, x in values], [column for column, _ in values]
            )

    def optimize(self) -> None:
        self.native_model.optimize()

    def poll_solver(self) -> None:
        # Xpress resets the SIGINT handler as it starts, so Ctrl-C would terminate the process.
        handler = signal.getsignal(signal.SIGINT)
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)

    def interrupt(self) -> None:
        import xpress

        self.native_model.interrupt(xpress.StopType.USER)

    def read_result(self) -> SolverResult:
        import xpress

        attributes = self.native_model.attributes
        solution_status = xpress.SolStatus(attributes.solstatus).name
        condition = _TERMINATION_CONDITIONS.get(solution_status) or _TERMINATION_CONDITIONS.get(
            xpress.StopType(attributes.stopstatus).name, "stopped"
        )
        objective = attributes.objval if solution_status in ("OPTIMAL", "FEASIBLE") else None
        if self.is_mip:
            return SolverResult(condition, objective, attributes.bestbound, attributes.nodes)
        return SolverResult(
            condition, objective, attributes.objval if condition == "finished" else -math.inf, 0
        )

    def get_solution_values(self) -> Sequence[float]:
        return self.native_model.getSolution([column for _, column in self.columns])

    def translate_error(self, error: Exception) -> Exception | None:
        if "?120" in str(error):
            return self.create_size_limit_error()
        return self.create_licence_error(error) if "licens" in str(error).lower() else None
