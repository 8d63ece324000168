"""What transformations change in the meaning of a plain solver's results."""

from dataclasses import replace

import pyomo.environ as pyo
from pyomo.core.base.suffix import SuffixFinder

from pyomo_subset.blocks.base import RegressionBlockData
from pyomo_subset.errors import SolverFailedError
from pyomo_subset.results.fit import Fit
from pyomo_subset.results.solution import Solution
from pyomo_subset.solving.adapters.base import SolverResult
from pyomo_subset.solving.handlers.base import BlockHandler
from pyomo_subset.solving.reformulation.disjunctive.model import find_disjuncts, is_chosen
from pyomo_subset.solving.reformulation.disjunctive.proxies import find_invalid_proxy
from pyomo_subset.solving.reformulation.plain.in_place import Assumptions
from pyomo_subset.solving.reformulation.plain.transformation import compute_fit_limits
from pyomo_subset.solving.verification.verifier import SolutionVerifier


def find_invalid_assumption(verifier: SolutionVerifier, solution: Solution | None) -> str | None:
    """Return why the transformed model may lack the optimum of the model as it now stands.

    `solution` is feasible, so it justifies every limit that an incumbent of its value would.
    """
    if name := find_invalid_proxy(verifier, solution):
        return (
            f"the bounds on {name} that the GDP transformation used are not proved for the model "
            "as it now stands; transform a new copy of it, or use pyomo_subset.solve"
        )
    if all(handler.block.assumptions is None for handler in verifier.handlers):
        return None
    limits = compute_fit_limits(verifier, solution)
    for handler, (max_rss, max_value) in zip(verifier.handlers, limits, strict=True):
        if (assumptions := handler.block.assumptions) is not None:
            facts = Assumptions.from_usage(handler.usage, max_rss, max_value)
            if violation := assumptions.find_violation(facts, handler.problem.design.n):
                return (
                    f"subset.formulate wrote {handler.block.name} for {violation}; apply it "
                    "again to the changed model, or use pyomo_subset.solve"
                )
            if assumptions.bound_rejection_reason:
                return assumptions.bound_rejection_reason
    return None


def interpret_result(verifier: SolutionVerifier, reported: SolverResult) -> SolverResult:
    """Return `reported` in the units of the model's own objective.

    Raises:
        SolverFailedError: If it says infeasible, and only the transformed model may be so.
    """
    is_infeasible = reported.termination_condition.startswith("infeasible")
    if is_infeasible and (reason := find_invalid_assumption(verifier, None)):
        raise SolverFailedError(f"The solver found no solution, but one may exist: {reason}.")
    model = verifier.model
    objective = next(model.pyomo_model.component_data_objects(pyo.Objective, active=True), None)
    if objective is None or (value := pyo.value(objective, exception=False)) is None:
        return reported
    value *= model.objective_sense
    if reported.objective is None:
        # The solution file of a solver that reads NL has neither an objective nor a bound.
        is_finished = reported.termination_condition == "finished"
        return replace(reported, objective=value) if is_finished else reported
    factor = SuffixFinder("scaling_factor", 1.0).find(objective)
    # The results may be of a copy made by `core.scale_model`; the objective's value tells.
    if factor > 0 and abs(reported.objective / factor - value) < abs(reported.objective - value):
        return replace(
            reported, objective=reported.objective / factor, bound=reported.bound / factor
        )
    return reported


def get_formulation_name(handler: BlockHandler) -> str:
    """Return the name of the formulation that the Block holds."""
    assumptions = handler.block.assumptions
    return (assumptions and assumptions.formulation_name) or handler.block_formulation.name


def mark_unchosen_fit(block: RegressionBlockData, fit: Fit) -> Fit:
    """Return `fit` without a claim of optimality if a Disjunct around `block` is not chosen."""
    path = find_disjuncts(block)
    if is_chosen(path) or fit.bound is not None:
        return fit
    name = next(disjunct.name for disjunct in path if not is_chosen((disjunct,)))
    message = f"the Disjunct {name} is not chosen, so this fit is arbitrary"
    return replace(fit, status="feasible", message=message)
