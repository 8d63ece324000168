"""One adapter per solver, and the choice of an adapter by name or solver object."""

import functools
import re
import shutil
from typing import Any

import pyomo.environ as pyo

from pyomo_subset.errors import SolverUnavailableError, create_unknown_name_error
from pyomo_subset.runtime.options import BUILT_IN
from pyomo_subset.solving.adapters.base import Adapter, NativeAdapter, SolverParameters
from pyomo_subset.solving.adapters.cplex import Cplex
from pyomo_subset.solving.adapters.generic import GenericAdapter
from pyomo_subset.solving.adapters.gurobi import Gurobi
from pyomo_subset.solving.adapters.highs import Highs
from pyomo_subset.solving.adapters.mosek import Mosek
from pyomo_subset.solving.adapters.object_options import create_adapter
from pyomo_subset.solving.adapters.scip import Scip
from pyomo_subset.solving.adapters.xpress import Xpress

ADAPTERS: dict[str, type[NativeAdapter]] = {
    "scip": Scip,
    "highs": Highs,
    "gurobi": Gurobi,
    "cplex": Cplex,
    "xpress": Xpress,
    "mosek": Mosek,
}


def choose_adapter(solver: Any) -> Adapter:
    """Return the adapter for a solver name, Pyomo interface name or solver object, if available."""
    adapter = (
        _create_adapter_by_name(solver.lower())
        if isinstance(solver, str)
        else _create_adapter_from_object(solver)
    )
    adapter.validate_availability()
    return adapter


def _create_adapter_by_name(name: str) -> Adapter:
    if name not in ADAPTERS and name not in pyo.SolverFactory:
        # Pyomo interprets any other name as an AMPL solver's executable.
        if shutil.which(name) is None:
            raise create_unknown_name_error("solver", name, [*ADAPTERS, BUILT_IN])
        return GenericAdapter(pyo.SolverFactory(f"asl:{name}"), name)
    family = name.removeprefix("appsi_").partition("_")[0]
    return (
        ADAPTERS[family]() if family in ADAPTERS else GenericAdapter(pyo.SolverFactory(name), name)
    )


def _create_adapter_from_object(solver: Any) -> Adapter:
    if not callable(getattr(solver, "solve", None)):
        raise TypeError(
            f"solver must be a name or a Pyomo solver object, not a {type(solver).__name__}."
        )
    # Pyomo's own interfaces are recognised; a user's subclass keeps its own behaviour.
    module_names = [base_class.__module__ for base_class in type(solver).__mro__]
    if module_names[0].startswith("pyomo."):
        for family, adapter in ADAPTERS.items():
            if any(re.search(f"(?!scipy){family}", module.lower()) for module in module_names):
                return create_adapter(solver, adapter)
    return GenericAdapter(solver, str(getattr(solver, "name", type(solver).__name__)))


def get_solver_version(name: str) -> str | None:
    """Return the version of the solver itself, not of its Python interface.

    It is None for the built-in search, and for a solver that is unknown or not installed.

    Examples:
        >>> from pyomo_subset.solving.adapters import get_solver_version
        >>> int(get_solver_version("scip").split(".")[0]) >= 10
        True
    """
    if name.lower() in (BUILT_IN, "subset"):
        return None
    try:
        return choose_adapter(name).read_version()
    except (SolverUnavailableError, ValueError):
        return None


@functools.cache
def _is_solver_usable(name: str) -> bool:
    model = pyo.ConcreteModel()
    model.x = pyo.Var(domain=pyo.Binary)
    model.row = pyo.Constraint(expr=model.x >= 0.5)
    model.objective = pyo.Objective(expr=model.x)
    try:
        return (
            choose_adapter(name).run(model, SolverParameters()).termination_condition == "finished"
        )
    except SolverUnavailableError:
        return False


def installed_solvers() -> list[str]:
    """Return the names of the solvers that are installed and licensed on this machine.

    Examples:
        >>> from pyomo_subset.solving import installed_solvers
        >>> installed_solvers()[:2]
        ['scip', 'highs']
    """
    return [name for name in ADAPTERS if _is_solver_usable(name)]
