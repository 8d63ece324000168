"""The inputs and the result of reformulating one Block in one round."""

import math
from dataclasses import dataclass

from pyomo_subset.formulations.least_squares import Formulation, WorkingLoss
from pyomo_subset.results.solution import RegressionSolution
from pyomo_subset.solving.adapters.base import Adapter
from pyomo_subset.solving.handlers.base import Coefficients


@dataclass(frozen=True)
class ReformulationOptions:
    """The options for writing one Block into a working model.

    Attributes:
        adapter: The solver.
        strengthen: Whether cuts may be added.
        incumbent: The Block's part of a feasible solution of the whole model.
        fixed_solution: For a refit, the solution whose binaries are fixed.
        max_rss: An upper bound on the RSS of an optimal solution.
        max_value: An upper bound on the criterion of an optimal solution.
        numerical_emphasis: Whether an earlier round failed numerically.
        visited: The coefficients at which approximations must be exact.
    """

    adapter: Adapter
    strengthen: bool = False
    incumbent: RegressionSolution | None = None
    fixed_solution: RegressionSolution | None = None
    max_rss: float = math.inf
    max_value: float = math.inf
    numerical_emphasis: bool = False
    visited: tuple[Coefficients, ...] = ()


@dataclass(frozen=True)
class ReformulatedBlock:
    """One Block as written into a working model.

    Attributes:
        loss: The working objective, if the Block's loss is the objective.
        is_approximate: Whether further rounds tighten it.
        reference_rss: The RSS that set its units, if one did.
        bound_rejection_reason: Why a solver's bound on it is invalid; None if it is valid.
    """

    formulation: Formulation
    link: str
    loss: WorkingLoss | None = None
    is_approximate: bool = False
    reference_rss: float | None = None
    bound_rejection_reason: str | None = None
    cuts: tuple[str, ...] = ()
