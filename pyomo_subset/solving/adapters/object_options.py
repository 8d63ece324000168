"""Read the options that are set on a Pyomo solver object, from any of Pyomo's three interfaces."""

import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from pyomo.common.config import ConfigDict
from pyomo.opt import OptSolver

from pyomo_subset.solving.adapters.base import NativeAdapter

# Fields of `config`, and the adapters' names for them.
_LIMIT_FIELDS = {
    "time_limit": "time_limit",
    "threads": "threads",
    "abs_gap": "abs_gap",
    "rel_gap": "rel_gap",
    "mip_gap": "rel_gap",
}
# These control how Pyomo transfers a model and its results, not the solver's run. Pyomo's own
# `solve` leaves several of them set on the object.
_TRANSFER_FIELDS = {
    "auto_updates",
    "load_solution",
    "load_solutions",
    "raise_exception_on_nonoptimal_result",
    "report_timing",
    "symbolic_solver_labels",
    "timer",
}
# Parameters that Pyomo or a licence file sets on a persistent interface's native model.
_GUROBI_SESSION_PARAMETERS = re.compile(
    "OutputFlag|LogToConsole|LicenseID|Username|(WLS|CS|TS|Cloud|Compute|Server|Token).*"
)
_XPRESS_SESSION_CONTROLS = {"outputlog", "keepbasis"}


def read_native_options(solver: Any) -> dict[str, Any]:
    """Return the dictionary of solver-specific options that `solver` holds."""
    config = getattr(solver, "config", None)
    if isinstance(config, ConfigDict) and "solver_options" in config:
        options = config.solver_options
    else:
        # `gurobi_options` and its siblings are properties over appsi's `_solver_options`.
        options = getattr(solver, "_solver_options", None) or getattr(solver, "options", None)
    items = options.items() if hasattr(options, "items") else ()
    # The oldest interface stores the executable's name under "solver", which is a HiGHS option too.
    ignored_name = "solver" if isinstance(solver, OptSolver) else None
    return {name: value for name, value in items if name != ignored_name and value is not None}


def create_adapter(solver: Any, adapter_class: type[NativeAdapter]) -> NativeAdapter:
    """Return an adapter with every option of `solver`; raise ValueError for an unsupported one."""
    options, tee, unsupported_names = dict(_read_model_parameters(solver)), False, []
    for name, value in _read_changed_fields(getattr(solver, "config", None)):
        if name in _LIMIT_FIELDS:
            options |= dict.fromkeys(adapter_class.option_names[_LIMIT_FIELDS[name]], value)
        elif name == "logfile" and adapter_class.log_file_option:
            options[adapter_class.log_file_option] = value
        elif name == "stream_solver" or (name == "tee" and _is_standard_output(value)):
            tee = True
        elif not (name.startswith("warmstart") and value):  # `solve` supplies a warm start.
            unsupported_names.append(f"config.{name}")
    for name, attribute in (("executable", "_user_executable"), ("callback", "_callback_func")):
        if getattr(solver, attribute, None) is not None:
            unsupported_names.append(name)
    if unsupported_names:
        raise ValueError(
            f"solve runs {adapter_class.name} through its Python package on a reformulated model, "
            f"so it cannot honour the solver object's {', '.join(unsupported_names)}. Leave that "
            "at its default, or call the object's own solve method and then read_fit."
        )
    return adapter_class(options | read_native_options(solver), tee=tee)


def _is_standard_output(streams: list[Any]) -> bool:
    return all(stream in (sys.stdout, sys.__stdout__) for stream in streams)


def _read_changed_fields(config: Any) -> Iterator[tuple[str, Any]]:
    """Yield the fields of `config` that differ from their defaults and affect the run."""
    if isinstance(config, ConfigDict):
        defaults = dict(type(config)().items())
        for name, value in config.items():
            if name not in {*_TRANSFER_FIELDS, "solver_options"} and value != defaults.get(name):
                yield name, value


def _read_model_parameters(solver: Any) -> Iterator[tuple[str, Any]]:
    """Yield what `set_gurobi_param` or `set_xpress_control` stored on the native model."""
    model = getattr(solver, "_solver_model", None) or getattr(solver, "_xp_prob", None)
    if model is not None and hasattr(solver, "set_gurobi_param"):
        from gurobipy import GRB

        for name in dir(GRB.Param):
            if not name.startswith("_") and not _GUROBI_SESSION_PARAMETERS.fullmatch(name):
                _, _, value, _, _, default = model.getParamInfo(name)
                # Pyomo resets LogFile to "default" after a solve with `keepfiles`.
                if value not in (default, "default"):
                    yield name, value
    elif model is not None and hasattr(solver, "set_xpress_control"):
        import xpress

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", xpress.LicenseWarning)
            defaults = xpress.problem().getControl()
        for name, value in model.getControl().items():
            if value != defaults[name] and name not in _XPRESS_SESSION_CONTROLS:
                yield name, value
