"""The solver-independent parameters and results, and the adapter base classes."""

import contextlib
import importlib.util
import math
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, TextIO, cast

import numpy as np
import pyomo.environ as pyo
from pyomo.common.modeling import unique_component_name
from pyomo.core.base.block import BlockData
from pyomo.core.base.var import VarData
from pyomo.repn import generate_standard_repn
from scipy import sparse

from pyomo_subset.errors import (
    LicenceError,
    SizeLimitError,
    SolverFailedError,
    SolverUnavailableError,
)
from pyomo_subset.formulations.least_squares import CONIC, Formulation
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.redaction import RedactingWriter, find_secrets, redact_exception
from pyomo_subset.solving.adapters.monitor import (
    INFINITY,
    BoundSample,
    IncumbentSample,
    SolverMonitor,
)

TerminationCondition = Literal[
    "finished",
    "infeasible",
    "unbounded",
    "infeasible_or_unbounded",
    "time_limit",
    "node_limit",
    "interrupted",
    "stopped",
]
_MAX_NODE_LIMIT = 2**31 - 1
_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 1e-3, 0.05


class MatrixRows(NamedTuple):
    """The constraints `lower <= matrix @ variables <= upper`, without Pyomo's objects."""

    variables: list[VarData]
    matrix: sparse.csr_array
    lower: np.ndarray
    upper: np.ndarray


@dataclass(frozen=True)
class SolverParameters:
    """The parameters of one solver run.

    Attributes:
        matrix_rows: Constraints in addition to the model's own.
        tolerance: The integrality and feasibility tolerance, if not the solver's own.
        start: Whether the variables' values are a warm start.
        emphasize_proof: Whether to prioritise the dual bound, as the start is probably optimal.
        use_default_strategy: Whether to leave the solver's strategy at its defaults.
        log: A stream for the solver's log. `Adapter.run` adds standard output if `tee`, and
            hides the values of `options`.
        is_monitored: Whether to sample the bound and the incumbents during the run.
        options: The user's options under the solver's own names; they override all others.
    """

    deadline: Deadline = field(default_factory=Deadline)
    threads: int | None = None
    seed: int | None = None
    abs_gap: float = 0.0
    rel_gap: float = 0.0
    tolerance: float | None = None
    start: bool = False
    emphasize_proof: bool = False
    use_default_strategy: bool = False
    tee: bool = False
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    node_limit: int | None = None
    log: TextIO | None = None
    is_monitored: bool = False
    matrix_rows: MatrixRows | None = None


@dataclass(frozen=True)
class SolverResult:
    """A solver's unverified result. If `objective` is not None, the variables hold the solution.

    Attributes:
        variable_count, constraint_count: The size of the model before the solver's presolve.
        bounds, incumbents: The samples of a monitored run, in order of time.
        variables: The variables whose values each of `incumbents` holds.
    """

    termination_condition: TerminationCondition
    objective: float | None = None
    bound: float = -math.inf
    nodes: int | None = None
    seconds: float = 0.0
    variable_count: int | None = None
    constraint_count: int | None = None
    bounds: Sequence[BoundSample] = ()
    incumbents: Sequence[IncumbentSample] = ()
    variables: Sequence[VarData] = ()


class Adapter(ABC):
    """A solver and its capabilities.

    Attributes:
        formulation: Its fastest formulation.
        link: Its fastest link, where proven bounds leave the choice.
        degree: The highest degree of expression that it supports; None for any expression.
        supports_sos: Whether it supports SOS constraints on bounded variables.
        supports_unbounded_sos: Whether it solves SOS1 sets on unbounded variables correctly.
        supports_matrix_rows: Whether it takes `SolverParameters.matrix_rows`.
        has_size_limit: Whether its licence has refused a model as too large.
        is_native: Whether it is given gaps, tolerances and warm starts.
        options: The options of the user's solver object; those of `SolverParameters` override them.
        tee: Whether the user's solver object requests the log.
    """

    name: str
    formulation: Formulation = CONIC
    link = "sos1"
    degree: int | None = 2
    supports_sos = True
    supports_unbounded_sos = True
    supports_matrix_rows = False
    # Whether the perspective of a ridge term is faster than its square.
    prefers_perspective = True
    has_size_limit = False
    is_native = False

    def __init__(self, options: Mapping[str, Any] | None = None, tee: bool = False) -> None:
        self.options, self.tee = dict(options or {}), tee

    @abstractmethod
    def validate_availability(self) -> None:
        """Raise SolverUnavailableError, with the remedy, unless the solver can run."""

    def read_version(self) -> str | None:
        """Return the version of the solver itself, if it reports one."""
        return None

    def run(self, model: BlockData, parameters: SolverParameters) -> SolverResult:
        """Minimise the model's objective. The condition is never "infeasible_or_unbounded".

        Neither the log, nor an exception raised here or chained to one, has an option's value.
        """
        # Options are applied in order, and a solver may have several names for one option.
        inherited_options = {k: v for k, v in self.options.items() if k not in parameters.options}
        options = {**inherited_options, **parameters.options}
        tee, secrets = parameters.tee or self.tee, find_secrets(options)
        streams = [stream for stream in (parameters.log, sys.stdout if tee else None) if stream]
        log = cast(TextIO, RedactingWriter(streams, secrets)) if streams else None
        parameters = replace(parameters, options=options, tee=tee, log=log)
        try:
            result = self.run_once(model, parameters)
            # Solvers also report "unbounded" for a relaxation, without a feasible solution.
            if result.termination_condition in ("infeasible_or_unbounded", "unbounded"):
                return self._resolve_unbounded_status(model, parameters, result)
            return result
        except Exception as error:
            redacted_error = redact_exception(error, secrets)
            if redacted_error is error:
                raise
        finally:
            if log is not None:
                log.close()
        # Outside the handler, so that the original is not attached as `__context__`.
        raise redacted_error

    def _resolve_unbounded_status(
        self, model: BlockData, parameters: SolverParameters, reported: SolverResult
    ) -> SolverResult:
        """Distinguish infeasible from unbounded by solving with a zero objective."""
        is_ambiguous = reported.termination_condition == "infeasible_or_unbounded"
        reported = replace(reported, objective=None, bound=-math.inf, bounds=(), incumbents=())
        if is_ambiguous and _is_objective_bounded(model):
            return replace(reported, termination_condition="infeasible")
        with _use_zero_objective(model):
            feasibility_result = self.run_once(
                model, replace(parameters, start=False, emphasize_proof=False, is_monitored=False)
            )
        condition = feasibility_result.termination_condition
        if feasibility_result.objective is not None and condition != "interrupted":
            condition = "unbounded"
        elif condition == "infeasible_or_unbounded":
            condition = "infeasible"
        elif condition in ("finished", "unbounded"):  # Inconsistent: no solution was found.
            condition = "stopped"
        nodes = None if reported.nodes is None else reported.nodes + (feasibility_result.nodes or 0)
        seconds = reported.seconds + feasibility_result.seconds
        return replace(reported, termination_condition=condition, nodes=nodes, seconds=seconds)

    @abstractmethod
    def run_once(self, model: BlockData, parameters: SolverParameters) -> SolverResult:
        """Call the solver once, and return its unverified result."""


def get_objective(model: BlockData) -> Any:
    """Return the model's active objective."""
    return next(model.component_data_objects(pyo.Objective, active=True))


def _is_objective_bounded(model: BlockData) -> bool:
    """Return whether the objective is linear, and bounded below by its variables' bounds."""
    repn = generate_standard_repn(get_objective(model).expr, quadratic=False)
    return repn.is_linear() and all(
        variable.has_lb() if coefficient > 0 else variable.has_ub()
        for coefficient, variable in zip(repn.linear_coefs, repn.linear_vars, strict=True)
    )


@contextlib.contextmanager
def _use_zero_objective(model: BlockData) -> Iterator[None]:
    objective = get_objective(model)
    # Not a constant: several interfaces reject an objective, or a model, without variables.
    zero = pyo.Var(bounds=(0, 0))
    model.add_component(unique_component_name(model, "zero"), zero)
    expression, objective.expr = objective.expr, zero
    try:
        yield
    finally:
        objective.expr = expression
        model.del_component(zero)


class NativeAdapter(Adapter):
    """Pyomo translates the model; the solver's own Python interface runs it.

    Pyomo's interfaces disagree on limits, statuses and Ctrl-C, and some lose the incumbent.

    Attributes:
        module_name: The name of the solver's Python package.
        option_names: The solver's option names for the fields of `SolverParameters`.
        default_options: Options that are always set.
        max_seed: The largest seed that the solver accepts unchanged.
        max_threads: The largest thread count that it is given.
        log_file_option: The solver's option for the path of a log file, if it has one.
    """

    is_native = True
    module_name: ClassVar[str]
    option_names: ClassVar[Mapping[str, tuple[str, ...]]]
    default_options: ClassVar[Mapping[str, Any]] = {}
    max_seed: ClassVar[int] = 2**31 - 1
    max_threads: ClassVar[int] = 1024
    log_file_option: ClassVar[str | None] = None
    native_model: Any
    columns: list[tuple[VarData, Any]]

    def validate_availability(self) -> None:
        if importlib.util.find_spec(self.module_name) is None:
            raise SolverUnavailableError(
                f"The solver {self.name!r} is not installed. Run `pip install {self.module_name}`, "
                "or use 'scip' or 'highs', which come with pyomo_subset."
            )

    def run_once(self, model: BlockData, parameters: SolverParameters) -> SolverResult:
        self._validate_ranges(parameters)
        try:
            self.load_model(model, parameters)
        except Exception as error:
            translated_error = self.translate_error(error)
            if translated_error is None:
                raise
            raise translated_error from error
        if parameters.start:
            self.set_warm_start([(c, v.value) for v, c in self.columns if v.value is not None])
        self._configure(parameters)
        variable_count, constraint_count = self.read_model_size()
        monitor = SolverMonitor()
        if parameters.is_monitored:
            self.attach_monitor(monitor)
        timer = Deadline()
        interrupted = self._optimize_in_thread()
        seconds = timer.get_elapsed_seconds()
        result = self.read_result()
        if result.objective is not None:
            for (variable, _), value in zip(self.columns, self.get_solution_values(), strict=True):
                variable.set_value(value, skip_validation=True)
        return replace(
            result,
            termination_condition="interrupted" if interrupted else result.termination_condition,
            bound=result.bound if abs(result.bound) < INFINITY else -math.inf,
            seconds=seconds,
            variable_count=variable_count,
            constraint_count=constraint_count,
            bounds=monitor.bounds,
            incumbents=monitor.incumbents,
            variables=[variable for variable, _ in self.columns],
        )

    def _validate_ranges(self, parameters: SolverParameters) -> None:
        """Raise for an out-of-range seed or thread count, which solvers may clamp or wrap."""
        for name, value, minimum, maximum in (
            ("seed", parameters.seed, 0, self.max_seed),
            ("threads", parameters.threads, 1, self.max_threads),
        ):
            if value is not None and not minimum <= value <= maximum:
                raise ValueError(
                    f"{name} must be between {minimum} and {maximum} for {self.name}; got {value}."
                )

    def _configure(self, parameters: SolverParameters) -> None:
        remaining_seconds = parameters.deadline.get_remaining_seconds()
        values = {
            **vars(parameters),
            "time_limit": remaining_seconds if remaining_seconds < INFINITY else None,
        }
        # The largest gaps that every solver accepts; a smaller gap only delays termination.
        values |= {
            "abs_gap": min(parameters.abs_gap, INFINITY),
            "rel_gap": min(parameters.rel_gap, 1.0),
            "node_limit": parameters.node_limit and min(parameters.node_limit, _MAX_NODE_LIMIT),
        }
        native_options = {
            name: values[field_name]
            for field_name, names in self.option_names.items()
            for name in names
            if values[field_name] is not None
        }
        for name, value in {**self.default_options, **native_options}.items():
            self.set_option(name, value)
        self._set_user_options(parameters.options)

    def _set_user_options(self, options: Mapping[str, Any]) -> None:
        for name, value in options.items():
            if not self._try_set_option(name, value):
                # The solver's own message is omitted too: it may quote the value in any form.
                raise ValueError(
                    f"solver_options: {self.name} does not accept the option {name!r}: the name is "
                    "unknown, or the value (not shown) has the wrong type or is out of range. "
                    "Use the solver's native option names."
                )

    def _try_set_option(self, name: str, value: Any) -> bool:
        """Return whether the solver accepted `value`. As in Pyomo, a number may be a string."""
        for convert in (str, int, float) if isinstance(value, str) else (None,):
            with contextlib.suppress(Exception):
                self.set_option(name, convert(value) if convert else value)
                return True
        return False

    def _optimize_in_thread(self) -> bool:
        """Solve in a thread, so that Ctrl-C reaches Python; return whether it was interrupted."""
        errors: list[Exception] = []
        finished_event = threading.Event()

        def run_solver() -> None:
            try:
                self.optimize()
            except Exception as error:
                errors.append(error)
            finally:
                finished_event.set()

        self.start_solver_thread(run_solver)
        interrupted, poll_interval = False, _MIN_POLL_INTERVAL
        while not finished_event.is_set():
            try:
                # Repeated, because a solver that has not started yet discards the request.
                if interrupted:
                    self.interrupt()
                finished_event.wait(poll_interval)
                poll_interval = min(2 * poll_interval, _MAX_POLL_INTERVAL)
                self.poll_solver()
            except KeyboardInterrupt:
                interrupted = True
            except OSError as error:  # From writing the log; the solver must stop first.
                errors.append(error)
                interrupted = True
        if errors:
            generic_error = SolverFailedError(f"{self.name} failed: {errors[0]}")
            raise self.translate_error(errors[0]) or generic_error from errors[0]
        return interrupted

    def start_solver_thread(self, run_solver: Callable[[], None]) -> None:
        """Start `run_solver` in another thread."""
        threading.Thread(target=run_solver, daemon=True).start()

    def poll_solver(self) -> None:
        """Run periodically in the calling thread while the solver is running."""

    def create_size_limit_error(self) -> SizeLimitError:
        """Return the error for a model that exceeds the free licence's size limit."""
        return SizeLimitError(
            f"The model is too large for the free licence of {self.name}. Install a full "
            "licence, or use 'scip' or 'highs', which have no limit."
        )

    def create_licence_error(self, detail: object) -> LicenceError:
        """Return the error for a missing or expired licence."""
        return LicenceError(
            f"{self.name} has no valid licence ({detail}). Install one, or use 'scip' or "
            "'highs', which need none."
        )

    def translate_error(self, error: Exception) -> Exception | None:
        """Return the package's exception for the solver's `error`, or None if there is none."""
        return None

    @abstractmethod
    def load_model(self, model: BlockData, parameters: SolverParameters) -> None:
        """Set `native_model` and `columns`, and send the solver's log to `parameters.log`."""

    @abstractmethod
    def read_model_size(self) -> tuple[int, int]:
        """Return the counts of variables and of constraints, SOS sets and cones included."""

    @abstractmethod
    def attach_monitor(self, monitor: SolverMonitor) -> None:
        """Register callbacks that report to `monitor` and do not change the search."""

    @abstractmethod
    def set_option(self, name: str, value: Any) -> None:
        """Set one option by the solver's own name."""

    @abstractmethod
    def set_warm_start(self, values: list[tuple[Any, float]]) -> None:
        """Pass `values`, pairs of a column and its value, as a possibly partial warm start."""

    @abstractmethod
    def optimize(self) -> None:
        """Run the solver without holding the GIL."""

    @abstractmethod
    def interrupt(self) -> None:
        """Request termination of a running `optimize`, from another thread."""

    @abstractmethod
    def read_result(self) -> SolverResult:
        """Read the status, objective, bound and node count."""

    @abstractmethod
    def get_solution_values(self) -> Sequence[float]:
        """Return the incumbent's value of each of `columns`."""
