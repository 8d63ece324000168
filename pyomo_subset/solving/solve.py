"""`solve`: any solver, any surrounding model, and a checked answer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from os import PathLike
from typing import Any

from pyomo.contrib.solver.common.results import SolutionStatus, TerminationCondition
from pyomo.core.base.block import BlockData

from pyomo_subset.blocks.base import SCALING_FACTORS
from pyomo_subset.blocks.unscaling import UnscaledCopy
from pyomo_subset.errors import InfeasibleError, SolverFailedError
from pyomo_subset.formulations.components import set_values
from pyomo_subset.results.fit import Fit
from pyomo_subset.results.result import Result, StoredSolution
from pyomo_subset.results.solution import BackendResult, RegressionSolution, RunSummary, Solution
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions
from pyomo_subset.solving.canonical.canonicalize import (
    CanonicalModel,
    find_regression_blocks,
    validate_concrete_model,
)
from pyomo_subset.solving.canonical.validation import has_relaxed_block, is_explanation_model
from pyomo_subset.solving.diagnostics.conflicts import explain_infeasibility
from pyomo_subset.solving.diagnostics.duals import (
    Multipliers,
    clear_import_suffixes,
    compute_multipliers,
    load_import_suffixes,
)
from pyomo_subset.solving.diagnostics.relaxation import solve_relaxation
from pyomo_subset.solving.dispatch import prepare_model, run_backend
from pyomo_subset.solving.reformulation.plain.results import mark_unchosen_fit
from pyomo_subset.solving.verification.staleness import record_solve
from pyomo_subset.solving.verification.verifier import SolutionVerifier

_TERMINATION_CONDITIONS = {
    "optimal": TerminationCondition.convergenceCriteriaSatisfied,
    "time_limit": TerminationCondition.maxTimeLimit,
    "node_limit": TerminationCondition.iterationLimit,
    "interrupted": TerminationCondition.interrupted,
    # Pyomo has no other condition for a feasible, unproved solution that loads without an error.
    "feasible": TerminationCondition.objectiveLimit,
}


def solve(
    model: BlockData,
    solver: Any = None,
    *,
    formulation: str | None = None,
    strengthen: bool = True,
    warmstart: bool = False,
    time_limit: float | None = None,
    node_limit: int | None = None,
    threads: int | None = None,
    seed: int | None = None,
    abs_gap: float | None = None,
    rel_gap: float | None = None,
    tee: bool = False,
    log_file: str | PathLike[str] | None = None,
    model_file: str | PathLike[str] | None = None,
    solver_options: Mapping[str, Any] | None = None,
) -> Result:
    """Solve a model that holds regression Blocks, and check the answer.

    The built-in search takes criterion and fixed-size Blocks inside any linear model. A Pyomo
    solver gets a working copy in scaled variables, in its fastest formulation and with the cuts
    that are valid for this model. The model itself gets values and is otherwise unchanged.
    Import Suffixes named `dual` and `rc` are filled for the model with its integers fixed.

    Args:
        model: A concrete model with at least one regression Block.
        solver: A plain name (`"scip"`, `"highs"`, `"gurobi"`, `"cplex"`, `"xpress"`, `"mosek"`,
            `"subset_bnb"`), any `SolverFactory` name, or a solver object. By default the
            built-in search takes what it can and SCIP the rest.
        formulation: `"conic"`, `"log"`, `"quadratic"`, `"linear"` or `"outer"`, in place of the
            Blocks' own or the solver's fastest.
        strengthen: False turns off the cuts and the warm start.
        warmstart: Start from the values in the model's Vars. They need not be complete or feasible.
        time_limit: Seconds, preparation included.
        node_limit: Stop after this many branch-and-bound nodes, over all rounds.
        threads: The most threads that the solver may use.
        seed: The solver's random seed.
        abs_gap: Stop at this gap: in criterion points if a loss is the objective, otherwise in
            the objective's units.
        rel_gap: Stop at this gap as a share of the criterion, or of the objective.
        tee: Whether to show the solver's log.
        log_file: Write the solver's log to this file.
        model_file: Write the model that the solver receives to this `.lp`, `.mps` or `.nl` file.
        solver_options: Options under the solver's own names.

    Raises:
        InfeasibleError: No solution meets the constraints; `conflicts` names those responsible.
        UnsupportedModelError: The solver cannot take the model; the message names one that can.
        SolverUnavailableError: The solver, or a licence for a model of this size, is missing.
        SolverFailedError: The solver stopped without a solution that passes the checks.

    Examples:
        >>> import numpy as np
        >>> import pyomo.environ as pyo
        >>> import pyomo_subset as ps
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(50, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=50)
        >>> model = pyo.ConcreteModel()
        >>> model.reg = ps.criterion_block(X, y, "bic")
        >>> model.objective = pyo.Objective(expr=model.reg.criterion + 500 * model.reg.selected[2])
        >>> result = ps.solve(model)
        >>> result.status, ps.read_fit(model.reg, result).selected
        ('optimal', [0])
    """
    deadline = Deadline(time_limit)
    options = SolveOptions.create(
        solver=solver,
        formulation=formulation,
        strengthen=strengthen,
        warmstart=warmstart,
        threads=threads,
        seed=seed,
        abs_gap=abs_gap,
        rel_gap=rel_gap,
        node_limit=node_limit,
        tee=tee,
        log_file=log_file,
        model_file=model_file,
        solver_options=solver_options,
    )
    validate_concrete_model(model)
    clear_import_suffixes(model)
    result, get_multipliers = solve_model(model, options, deadline)
    load_import_suffixes(model, get_multipliers)
    return result


def solve_model(
    model: BlockData, options: SolveOptions, deadline: Deadline
) -> tuple[Result, Callable[[], Multipliers]]:
    """Solve `model` and load its Vars; return the Result, and a function that computes duals."""
    if hasattr(model, SCALING_FACTORS):
        return _solve_scaled_model(UnscaledCopy(model), options, deadline)
    verifier = None if has_relaxed_block(model) else prepare_model(model, options, deadline)
    try:
        if verifier is None:
            result, sense = solve_relaxation(model, options, deadline)
            summary = result.summarize_run(0, deadline)
            return _create_result(result, summary, lambda x: sense * x), _reject_relaxed_duals
        result = run_backend(verifier, options, deadline)
    except BaseException as error:
        # Leave nothing in the Blocks that could pass for a solution.
        for block in find_regression_blocks(verifier.model.pyomo_model if verifier else model):
            for variable in block.get_public_variables():
                if not variable.fixed:
                    variable.set_value(None)
        if isinstance(error, InfeasibleError) and not is_explanation_model(model):
            canonical = verifier.model if verifier else CanonicalModel(model)
            raise explain_infeasibility(model, canonical, options, deadline) or error from None
        raise
    _load_solution(verifier, result.solutions[0])
    get_multipliers = cache(partial(compute_multipliers, verifier, result.solutions[0]))
    return _create_verified_result(verifier, result, deadline), get_multipliers


def _solve_scaled_model(
    copy: UnscaledCopy, options: SolveOptions, deadline: Deadline
) -> tuple[Result, Callable[[], Multipliers]]:
    try:
        result, get_multipliers = solve_model(copy.model, options, deadline)
    finally:
        copy.copy_values_back()
    return (
        copy.convert_result(result),
        cache(lambda: Multipliers(*copy.convert_multipliers(*get_multipliers()))),
    )


def _reject_relaxed_duals() -> Multipliers:
    raise SolverFailedError("a Block with relaxed binaries has no duals; fix them at 0 or 1")


def _load_solution(verifier: SolutionVerifier, solution: Solution) -> None:
    """Write `solution` into the user's Vars."""
    for handler, regression in zip(verifier.handlers, solution.regressions, strict=True):
        set_values(handler.block.compute_values(regression))
    pairs = zip(verifier.model.parent_variables, solution.parent_values.tolist(), strict=True)
    set_values((variable, round(x) if variable.is_integer() else x) for variable, x in pairs)


def _create_verified_result(
    verifier: SolutionVerifier, result: BackendResult, deadline: Deadline
) -> Result:
    """Return `result` with each Block's Fit, and record it as the model's last solution."""
    model, solution, bound = verifier.model, result.solutions[0], result.dual_bounds[0]
    bound = None if bound is None else min(bound, solution.objective_value)
    summary = result.summarize_run(0, deadline)
    fits: dict[int, dict[str, Fit]] = {}
    regressions: dict[int, dict[str, RegressionSolution]] = {}
    fields: dict[str, Any] = {}
    for handler, regression in zip(verifier.handlers, solution.regressions, strict=True):
        if handler.usage.objective == "loss":
            fit = handler.create_fit(regression, summary, bound)
            fields = {"criterion_value": fit.value, "criterion_bound": fit.bound}
        else:
            fit = handler.create_fit(regression, replace(summary, trace_points=()), None)
        fit = mark_unchosen_fit(handler.block, fit)
        fits.setdefault(handler.block.token, {})[handler.block.name] = fit
        regressions.setdefault(handler.block.token, {})[handler.block.name] = regression
    names = (variable.name for variable in model.parent_variables)
    parent_values = dict(zip(names, solution.parent_values.tolist(), strict=True))
    stored = StoredSolution(fits, regressions, parent_values)
    record_solve(model, stored)

    def convert_value(value: float) -> float:
        handler = verifier.objective_handler
        loss = handler.loss_transform.convert_to_loss(value) if handler else value
        return model.objective_sense * float(loss)

    return _create_result(result, summary, convert_value, _solution=stored, **fields)


def _create_result(
    result: BackendResult,
    summary: RunSummary,
    convert_value: Callable[[float], float],
    **fields: Any,
) -> Result:
    """Return `result` in the units of the user's objective, which `convert_value` maps to."""
    value, bound = result.solutions[0].objective_value, result.dual_bounds[0]
    points = tuple(
        point._replace(incumbent=convert_value(point.incumbent), bound=convert_value(point.bound))
        for point in summary.trace_points
    )
    is_optimal = summary.status == "optimal"
    return Result(
        objective=convert_value(value),
        bound=None if bound is None else convert_value(min(bound, value)),
        fallback_reason=result.run_info.fallback_reason,
        termination_condition=_TERMINATION_CONDITIONS[summary.status],
        solution_status=SolutionStatus.optimal if is_optimal else SolutionStatus.feasible,
        **fields,
        **vars(replace(summary, trace_points=points)),
    )
