"""Solve a model whose Blocks have continuous binaries, in the formulation that they hold."""

import math
from typing import Any

import pyomo.environ as pyo
from pyomo.core.base.block import BlockData
from pyomo.repn import generate_standard_repn

from pyomo_subset.errors import (
    INFEASIBLE_MESSAGE,
    UNBOUNDED_MESSAGE,
    InfeasibleError,
    SolverFailedError,
    UnsupportedModelError,
)
from pyomo_subset.formulations.components import set_values
from pyomo_subset.results.solution import BackendResult, RunInfo, Solution
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions, Status
from pyomo_subset.solving.adapters import choose_adapter
from pyomo_subset.solving.adapters.base import Adapter, SolverParameters
from pyomo_subset.solving.canonical.canonicalize import CanonicalModel, find_parent_components
from pyomo_subset.solving.canonical.validation import validate_model
from pyomo_subset.solving.reformulation.copying import ModelCopier, compute_objective_scale

# Relative tolerances on the solver's constraint violations and gap.
_FEASIBILITY_TOLERANCE, _GAP_TOLERANCE = 1e-4, 1e-6
# At a solver's default of 1e-6, spatial branching stalls just above the requested gap.
_SOLVER_TOLERANCE = 1e-8
# They act on the rounds of `solve`, and a relaxation is one run of the model as it stands.
_UNSUPPORTED_OPTIONS = ("formulation", "warmstart", "node_limit", "log_file", "model_file")


def solve_relaxation(
    model: BlockData, options: SolveOptions, deadline: Deadline
) -> tuple[BackendResult, int]:
    """Load the solution of the relaxed `model`; return its result and the objective's sense."""
    canonical = CanonicalModel(model)
    validate_model(canonical, allows_relaxation=True)
    for name in _UNSUPPORTED_OPTIONS:
        if getattr(options, name):
            raise ValueError(f"A model with relaxed binaries is solved as it stands; drop {name}.")
    if options.requests_built_in:
        raise UnsupportedModelError(
            "The built-in search cannot take a Block with relaxed binaries. Use solver='scip', "
            "or restore their Binary domain."
        )
    adapter = choose_adapter("scip" if options.solver is None else options.solver)
    working = pyo.ConcreteModel()
    copier = ModelCopier(working)
    scale = _copy_model(canonical, copier)
    _validate_support(working, adapter)
    parameters = SolverParameters(
        deadline=deadline,
        threads=options.threads,
        seed=options.seed,
        abs_gap=max(options.abs_gap / scale, _GAP_TOLERANCE / 2),
        rel_gap=max(options.rel_gap, _GAP_TOLERANCE / 2),
        tolerance=_SOLVER_TOLERANCE,
        tee=options.tee,
        options=options.solver_options,
    )
    result = adapter.run(working, parameters)
    condition = result.termination_condition
    if condition == "infeasible":
        raise InfeasibleError(INFEASIBLE_MESSAGE)
    if condition == "unbounded":
        raise UnsupportedModelError(UNBOUNDED_MESSAGE)
    if result.objective is None or not all(map(_is_satisfied, working.rows.values())):
        raise SolverFailedError(
            f"{adapter.name} stopped ({condition}) without a solution of the relaxed model. "
            "Allow more time, or try solver='scip'."
        )
    set_values((variable, copy.value) for variable, copy in copier.copies.values())
    value = pyo.value(working.objective)
    status: Status = condition if condition in ("time_limit", "interrupted") else "feasible"
    # A solver evaluates its objective within its feasibility tolerance, so both are compared.
    if max(value, result.objective) - result.bound <= 2 * _GAP_TOLERANCE * max(abs(value), 1.0):
        status = "optimal"
    run_info = RunInfo(solver=adapter.name, formulation="relaxation", solve_time=result.seconds)
    bound = scale * result.bound if result.bound > -math.inf else None
    solution = Solution((), scale * value)
    return (
        BackendResult((solution,), (bound,), (status,), result.nodes, run_info),
        canonical.objective_sense,
    )


def _copy_model(canonical: CanonicalModel, copier: ModelCopier) -> float:
    """Copy the model with a minimised objective; return the objective per unit of its copy."""
    for usage in canonical.usages:
        copier.add_block(usage.block.formulation)
    for constraint, parsed in zip(canonical.pyomo_constraints, canonical.constraints, strict=False):
        body = copier.walk_expression(constraint.body)
        copier.add_constraint(parsed.name, parsed.lower, body, parsed.upper, True)
    for sos in canonical.sets:
        copier.add_sos_constraint(sos.constraint)
    objective = next(find_parent_components(canonical.pyomo_model, pyo.Objective), None)
    body = 0 if objective is None else copier.walk_expression(objective.expr)
    scale = compute_objective_scale(generate_standard_repn(body))
    copier.target.objective = pyo.Objective(expr=canonical.objective_sense * body / scale)
    return scale


def _validate_support(working: BlockData, adapter: Adapter) -> None:
    expressions = [working.objective.expr, *(row.body for row in working.rows.values())]
    degrees = {pyo.polynomial_degree(expression) for expression in expressions}
    degree = math.inf if None in degrees else max(degrees)
    has_sos = any(True for _ in working.component_data_objects(pyo.SOSConstraint))
    if degree > (adapter.degree or math.inf) or (has_sos and not adapter.supports_unbounded_sos):
        raise UnsupportedModelError(
            f"{adapter.name} cannot take the formulation that this relaxed model holds. Use "
            "solver='scip', or build a least-squares Block with formulation='linear'."
        )


def _is_satisfied(constraint: Any) -> bool:
    """Return whether `constraint` holds, relative to the largest of its terms."""
    body = constraint.body
    terms = [pyo.value(x, exception=False) for x in (body, *getattr(body, "args", ()))]
    if None in terms:
        return False
    return constraint.slack() >= -_FEASIBILITY_TOLERANCE * max(1.0, *map(abs, terms))
