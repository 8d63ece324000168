"""Model inspection, solver adapters, checking, and the two SolverFactory plugins."""

import pyomo.environ  # noqa: F401  (first: Pyomo's import cycles break if threads enter them apart)

from pyomo_subset.errors import (
    LicenceError,
    SizeLimitError,
    SolverFailedError,
    SolverUnavailableError,
    UnsupportedModelError,
)
from pyomo_subset.results.result import Result
from pyomo_subset.solving import plugins
from pyomo_subset.solving.adapters import installed_solvers
from pyomo_subset.solving.diagnostics import slacks
from pyomo_subset.solving.files import export
from pyomo_subset.solving.fit_reader import read_fit
from pyomo_subset.solving.reformulation.disjunctive.proxies import (
    prepare_disjuncts as prepare_disjuncts,
)
from pyomo_subset.solving.reformulation.plain.transformation import FormulateTransformation
from pyomo_subset.solving.solve import solve
from pyomo_subset.solving.standalone import solve_problem, solve_trimmed_problem

__all__ = [
    "FormulateTransformation",
    "LicenceError",
    "Result",
    "SizeLimitError",
    "SolverFailedError",
    "SolverUnavailableError",
    "UnsupportedModelError",
    "export",
    "installed_solvers",
    "plugins",
    "read_fit",
    "slacks",
    "solve",
    "solve_problem",
    "solve_trimmed_problem",
]
