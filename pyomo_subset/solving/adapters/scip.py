"""SCIP, through PySCIPOpt."""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, TextIO

from pyomo.common.timing import HierarchicalTimer
from pyomo.core.base.block import BlockData
from pyomo.environ import value

from pyomo_subset.formulations.components import pause_garbage_collection
from pyomo_subset.formulations.least_squares import LOG
from pyomo_subset.solving.adapters.base import (
    NativeAdapter,
    SolverParameters,
    SolverResult,
    TerminationCondition,
)
from pyomo_subset.solving.adapters.monitor import SolverMonitor
from pyomo_subset.solving.adapters.scip_interface import ScipInterface

_TERMINATION_CONDITIONS: dict[str, TerminationCondition] = {
    "optimal": "finished",
    "gaplimit": "finished",
    "infeasible": "infeasible",
    "inforunbd": "infeasible_or_unbounded",
    "unbounded": "unbounded",
    "timelimit": "time_limit",
    "nodelimit": "node_limit",
    "totalnodelimit": "node_limit",
    "userinterrupt": "interrupted",
}
# SCIP retries an LP at a 1,000 times smaller tolerance, and SoPlex prints warnings below 1e-10.
_MIN_TOLERANCE = 1.01e-7
# A few cuts per node prune almost as well as many, and the model is already scaled.
_LOW_NODE_COST_OPTIONS = {
    "separating/maxrounds": 3,
    "separating/maxcuts": 8,
    "constraints/nonlinear/propfreq": 0,
    "lp/scaling": 0,
}


@functools.cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return a reusable pool: SCIP's automatic differentiation crashes after 64 distinct threads.

    A forked process has none of its parent's threads, so each process has its own pool.
    """
    return ThreadPoolExecutor(max_workers=32, thread_name_prefix="scip")


@functools.cache
def _read_parameter_ranges() -> dict[str, str]:
    """Return each parameter's range, as `[0,64]` or `{abc}`. SCIP gives them only in a file."""
    from pyscipopt import Model

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "defaults.set")
        Model().writeParams(str(path), onlychanged=False, verbose=False)
        matches = re.findall(r"range: (\S+), default: .*\n(\S+) =", path.read_text("utf-8"))
    return {name: value_range for value_range, name in matches}


@functools.cache
def _define_event_handler() -> type:
    """Return the class of the event handler, whose base class needs PySCIPOpt to be imported."""
    from pyscipopt import SCIP_EVENTTYPE, Eventhdlr

    class MonitorEventHandler(Eventhdlr):
        def __init__(self, monitor: SolverMonitor, columns: Sequence[Any]) -> None:
            self.monitor, self.columns = monitor, columns
            self.event_types: list[int] = []

        def eventinit(self) -> None:
            for event_type in (SCIP_EVENTTYPE.BESTSOLFOUND, SCIP_EVENTTYPE.DUALBOUNDIMPROVED):
                self.model.catchEvent(event_type, self)
                self.event_types.append(event_type)

        def detach_model(self) -> None:
            """Drop the events, which SCIP also sends while it frees an unfinished tree."""
            for event_type in self.event_types:
                self.model.dropEvent(event_type, self)
            # A reference cycle would keep that tree in memory until the next garbage collection.
            self.model: Any = None

        def eventexec(self, event: Any) -> None:
            scip = self.model
            if event.getType() == SCIP_EVENTTYPE.BESTSOLFOUND:
                solution = scip.getBestSol()
                self.monitor.record_incumbent(
                    scip.getSolObjVal(solution),
                    scip.getNTotalNodes(),
                    lambda: [solution[column] for column in self.columns],
                )
            elif self.monitor.is_due():
                self.monitor.record_bound(scip.getDualbound(), scip.getNTotalNodes())

    return MonitorEventHandler


class Scip(NativeAdapter):
    """Runs without the GIL and without Pyomo's log pipe, which hangs SCIP once it is full."""

    name = "scip"
    module_name = "pyscipopt"
    formulation = LOG
    degree = None
    supports_matrix_rows = True
    max_threads = 64
    option_names: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "time_limit": ("limits/time",),
        "node_limit": ("limits/totalnodes",),
        "threads": ("lp/threads",),
        "seed": ("randomization/randomseedshift",),
        "abs_gap": ("limits/absgap",),
        "rel_gap": ("limits/gap",),
        "tolerance": ("numerics/feastol",),
    }
    default_options: ClassVar[Mapping[str, Any]] = {
        "misc/catchctrlc": False,
        "nlpi/ipopt/optfile": str(Path(__file__).with_name("ipopt.opt")),
        # Past 1 GB, go depth first: open nodes keep their tangents, some 10 kB each.
        "limits/memory": 1e7,
        "memory/savefac": 1e-4,
    }
    _log_streams: tuple[TextIO, TextIO] | None = None

    def run_once(self, model: BlockData, parameters: SolverParameters) -> SolverResult:
        if parameters.tolerance is not None:
            parameters = replace(parameters, tolerance=max(parameters.tolerance, _MIN_TOLERANCE))
        with contextlib.ExitStack() as self._cleanup:
            return super().run_once(model, parameters)

    def read_version(self) -> str:
        from pyscipopt import Model

        scip = Model()
        return f"{scip.getMajorVersion()}.{scip.getMinorVersion()}.{scip.getTechVersion()}"

    def load_model(self, model: BlockData, parameters: SolverParameters) -> None:
        self.interface = ScipInterface()
        config = self.interface.config(value={"timer": HierarchicalTimer()})
        with pause_garbage_collection():
            self.native_model = self.interface._create_solver_model(model, config)[0]
            if parameters.matrix_rows is not None:
                self.interface.add_matrix_rows(parameters.matrix_rows)
        self.columns = list(self.interface._pyomo_var_to_solver_var_map.items())
        self.native_model.hideOutput()
        if parameters.log is not None:
            self._cleanup.enter_context(self._redirect_log(parameters.log))
        # Aggregating the residuals turns a sum of squares into a dense quadratic.
        self.set_option("presolving/donotmultaggr", not parameters.use_default_strategy)
        # Tighter LP tolerances help to bound a loss; otherwise they only cause SoPlex warnings.
        if parameters.tolerance is not None or not (
            parameters.emphasize_proof or parameters.use_default_strategy
        ):
            self.set_option("constraints/nonlinear/tightenlpfeastol", False)
        if parameters.emphasize_proof:
            self._configure_proof_emphasis()

    @contextlib.contextmanager
    def _redirect_log(self, log: TextIO) -> Iterator[None]:
        """Copy SCIP's log through a file: PySCIPOpt's own redirection needs the GIL."""
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "scip.log")
            path.touch()
            self.native_model.setLogfile(str(path))
            with path.open(encoding="utf-8", errors="replace") as source:
                # Where an open file can be removed, a killed process leaves no unredacted copy.
                with contextlib.suppress(OSError):
                    path.unlink()
                    path.parent.rmdir()
                self._log_streams = source, log
                try:
                    yield
                finally:
                    self.native_model.setLogfile(None)
                    self.poll_solver()
                    self._log_streams = None

    def poll_solver(self) -> None:
        if self._log_streams is not None:
            source, log = self._log_streams
            log.write(source.read())

    def read_model_size(self) -> tuple[int, int]:
        return self.native_model.getNVars(False), self.native_model.getNConss(False)

    def attach_monitor(self, monitor: SolverMonitor) -> None:
        handler = _define_event_handler()(monitor, [column for _, column in self.columns])
        self.native_model.includeEventhdlr(handler, "monitor", "Samples bounds and incumbents.")
        self._cleanup.callback(handler.detach_model)

    def _configure_proof_emphasis(self) -> None:
        """Disable heuristics and general cuts, which are a net cost given a good warm start."""
        from pyscipopt import SCIP_PARAMSETTING

        self.native_model.setHeuristics(SCIP_PARAMSETTING.OFF)
        self.native_model.setSeparating(SCIP_PARAMSETTING.OFF)
        self.native_model.resetParam("constraints/nonlinear/sepafreq")
        self.native_model.setParams(_LOW_NODE_COST_OPTIONS)

    def set_option(self, name: str, value: Any) -> None:
        self.native_model.setParam(name, value)

    def _try_set_option(self, name: str, value: Any) -> bool:
        # SCIP prints an out-of-range value to the process's standard error, so check it first.
        value_range = _read_parameter_ranges().get(name, "")
        if value_range == "{TRUE,FALSE}":  # PySCIPOpt treats any string, even "FALSE", as true.
            value = {"true": True, "false": False}.get(str(value).lower(), value)
            if value not in (True, False):
                return False
        elif value_range.startswith("{") and str(value) not in value_range[1:-1]:
            return False
        elif value_range.startswith("["):
            minimum, maximum = map(float, value_range[1:-1].split(","))
            try:
                if float(value) < minimum or float(value) > maximum:
                    return False
            except (TypeError, ValueError, OverflowError):
                return False
        return super()._try_set_option(name, value)

    def set_warm_start(self, values: list[tuple[Any, float]]) -> None:
        is_complete = len(values) == len(self.columns)
        start = (
            self.native_model.createSol() if is_complete else self.native_model.createPartialSol()
        )
        for column, start_value in values:
            start[column] = start_value
        if is_complete:
            start[self.interface._obj_var] = value(self.interface._objective)
        else:
            self.native_model.resetParam("heuristics/completesol/freq")
        self.native_model.addSol(start)

    def start_solver_thread(self, run_solver: Callable[[], None]) -> None:
        _get_thread_pool(os.getpid()).submit(run_solver)

    def optimize(self) -> None:
        self.native_model.optimizeNogil()

    def interrupt(self) -> None:
        self.native_model.interruptSolve()

    def read_result(self) -> SolverResult:
        scip = self.native_model
        objective = scip.getSolObjVal(scip.getBestSol()) if scip.getNSols() else None
        condition = _TERMINATION_CONDITIONS.get(scip.getStatus(), "stopped")
        return SolverResult(condition, objective, scip.getDualbound(), scip.getNTotalNodes())

    def get_solution_values(self) -> Sequence[float]:
        incumbent = self.native_model.getBestSol()
        return [incumbent[column] for _, column in self.columns]
