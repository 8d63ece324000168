"""`TransformationFactory("subset.formulate")`: a model's Blocks in the form that a solver takes."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyomo.environ as pyo
from pyomo.core.base.block import BlockData
from pyomo.core.base.transformation import Transformation

from pyomo_subset.errors import UnsupportedModelError
from pyomo_subset.formulations.least_squares import LINEAR, LOG
from pyomo_subset.formulations.options import FormulationOptions
from pyomo_subset.results.solution import Solution
from pyomo_subset.runtime.blas import limit_blas_threads
from pyomo_subset.runtime.options import BUILT_IN
from pyomo_subset.solving.adapters import ADAPTERS, choose_adapter
from pyomo_subset.solving.adapters.base import Adapter
from pyomo_subset.solving.adapters.generic import GenericAdapter
from pyomo_subset.solving.canonical.canonicalize import CanonicalModel
from pyomo_subset.solving.canonical.validation import validate_model
from pyomo_subset.solving.handlers.base import BlockHandler
from pyomo_subset.solving.handlers.subset import SubsetHandler
from pyomo_subset.solving.handlers.trimmed import TrimmedHandler
from pyomo_subset.solving.reformulation.disjunctive.bounds import (
    BoundPropagator,
    create_verifier,
    find_incumbent,
    read_model,
)
from pyomo_subset.solving.reformulation.disjunctive.model import DisjunctiveModel
from pyomo_subset.solving.reformulation.options import ReformulationOptions
from pyomo_subset.solving.reformulation.plain.in_place import (
    Commit,
    prepare_subset_block,
    prepare_trimmed_block,
)
from pyomo_subset.solving.reformulation.working_model import (
    create_support_error,
    validate_component,
    validate_degree,
)
from pyomo_subset.solving.verification.verifier import SolutionVerifier

_LINEAR_ONLY = {"formulation": LINEAR, "degree": 1}
_WITHOUT_SOS = {"link": "big_m", "supports_sos": False, "supports_unbounded_sos": False}
# The interfaces that take less than their solver does, or than they report; by name or module.
_INTERFACE_LIMITS = {
    r"gurobi_direct_v2|contrib.solver.solvers.gurobi.gurobi_direct\b": _LINEAR_ONLY | _WITHOUT_SOS,
    r"gurobi_direct_minlp": _WITHOUT_SOS,
    r"appsi_cbc|appsi.solvers.cbc": _LINEAR_ONLY | _WITHOUT_SOS,
}


class FormulateTransformation(Transformation):
    """Rewrites each regression Block so that a solver's own Pyomo interface takes the model.

    `apply_to` and `create_using` take `solver`, a `SolverFactory` name or a solver object;
    `formulation`, as in `solve`; and `strengthen`, which adds the cuts and the start values that
    are valid for the model as it stands. The parent's components are not changed.

    Examples:
        >>> import numpy as np
        >>> import pyomo.environ as pyo
        >>> import pyomo_subset as ps
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(50, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=50)
        >>> model = pyo.ConcreteModel()
        >>> model.reg = ps.criterion_block(X, y, "bic")
        >>> model.objective = pyo.Objective(expr=model.reg.loss)
        >>> pyo.TransformationFactory("subset.formulate").apply_to(model, solver="highs")
        >>> fit = ps.read_fit(model.reg, pyo.SolverFactory("highs").solve(model))
        >>> fit.selected, fit.status
        ([0, 2], 'optimal')
    """

    def _create_using(self, model: BlockData, **options: Any) -> BlockData:
        # Pyomo's own version would deep-copy a solver object.
        self._apply_to(copy := model.clone(), **options)
        return copy

    def _apply_to(
        self,
        model: BlockData,
        *,
        solver: Any = None,
        formulation: str | None = None,
        strengthen: bool = False,
    ) -> None:
        adapter = _choose_interface_adapter(solver)
        requested = FormulationOptions.extract({"formulation": formulation}).formulation
        validate_model(canonical := read_model(model))
        _validate_parent(canonical, adapter)
        with limit_blas_threads():
            commits = _prepare_blocks(create_verifier(canonical, requested), adapter, strengthen)
        for commit in commits:
            commit()


def _choose_interface_adapter(solver: Any) -> Adapter:
    """Return the capabilities of the interface `solver`, which need not be able to run here."""
    if solver is None or solver in (BUILT_IN, "subset"):
        raise ValueError(
            "subset.formulate needs solver=, the name or object of the solver that gets the "
            f"model; got {solver!r}. pyomo_subset.solve and its plugins need no transformation."
        )
    is_name = isinstance(solver, str)
    modules = (base_class.__module__ for base_class in type(solver).__mro__)
    description = (solver if is_name else " ".join(modules)).lower()
    words = re.split(r"[^a-z]+|ampl", description)
    if family := next((name for name in ADAPTERS if name in words), None):
        adapter: Adapter = ADAPTERS[family]()
    elif is_name and description in pyo.SolverFactory:
        adapter = GenericAdapter(pyo.SolverFactory(description), description)
    else:
        adapter = choose_adapter(solver)
    for pattern, limits in _INTERFACE_LIMITS.items():
        if re.search(pattern, description):
            vars(adapter).update(limits, name=solver if is_name else type(solver).__name__)
    return adapter


def _validate_parent(model: CanonicalModel, adapter: Adapter) -> None:
    for constraint in (*model.linking_constraints, model.objective):
        if constraint.nonlinear:
            validate_degree(adapter, constraint.nonlinear.expression, constraint.name)
    sets = [item.constraint for item in model.sets]
    if isinstance(model, DisjunctiveModel):
        sets = [item for item in model.structure.unconditional if item.ctype is pyo.SOSConstraint]
    for sos in sets:
        validate_component(adapter, sos, sos.name)


def _prepare_blocks(verifier: SolutionVerifier, adapter: Adapter, strengthen: bool) -> list[Commit]:
    """Prepare each Block under the weakest limits on its fit with which the solver takes it."""
    commits: dict[int, Commit] = {}
    errors: list[UnsupportedModelError] = []
    for block_options in _generate_options(verifier, ReformulationOptions(adapter, strengthen)):
        errors = []
        for index, handler in enumerate(verifier.handlers):
            try:
                if index not in commits:
                    commits[index] = _prepare_block(handler, block_options[index])
            except UnsupportedModelError as error:
                errors.append(error)
        if not errors:
            return list(commits.values())
    raise errors[0]


def _generate_options(
    verifier: SolutionVerifier, options: ReformulationOptions
) -> Iterator[list[ReformulationOptions]]:
    """Yield the Blocks' options: without limits, with the model's, and with an incumbent's."""
    if not options.strengthen:
        yield [options] * len(verifier.handlers)
        yield [replace(options, max_rss=rss) for rss, _ in compute_fit_limits(verifier, None)]
    incumbent = find_incumbent(verifier)
    limits = compute_fit_limits(verifier, incumbent)
    if options.strengthen and incumbent:
        yield [
            replace(options, incumbent=regression, max_rss=rss, max_value=value)
            for regression, (rss, value) in zip(incumbent.regressions, limits, strict=True)
        ]
    else:
        yield [replace(options, max_rss=rss) for rss, _ in limits]


def compute_fit_limits(
    verifier: SolutionVerifier, incumbent: Solution | None
) -> list[tuple[float, float]]:
    """Return for each Block the upper limits on the RSS and the value of an optimal solution."""
    bounds, limits = BoundPropagator(verifier).compute_bounds(incumbent), []
    for handler in verifier.handlers:
        rss, value = (bounds[handler.usage.get_measure_index(m)][1] for m in ("rss", "criterion"))
        is_objective = handler is verifier.objective_handler
        limits.append((rss, incumbent.objective_value if incumbent and is_objective else value))
    return limits


def _prepare_block(handler: BlockHandler, options: ReformulationOptions) -> Commit:
    block, adapter = handler.block, options.adapter
    if block.family:
        if adapter.formulation is not LOG or handler.options.formulation not in (None, LOG):
            raise UnsupportedModelError(
                f"{block.name} has a family, and only SCIP takes its deviance in one model, with "
                f"formulation='log'. For {adapter.name}, use pyomo_subset.solve or "
                "SolverFactory('subset'), which refine tangents in rounds."
            )
    elif isinstance(handler, SubsetHandler) and not handler.options.uses_rows:
        return prepare_subset_block(handler, options)
    for measure in sorted(handler.usage.measures):
        validate_degree(adapter, block.get_measure(measure).expr, block.get_measure(measure).name)
    if isinstance(handler, TrimmedHandler):
        return prepare_trimmed_block(handler, options)
    # A deviance stays as it was built. So do the paper's models, which are baselines.
    for component in block.formulation.component_data_objects((pyo.Constraint, pyo.SOSConstraint)):
        validate_component(adapter, component, component.name)
    if adapter.name == "mosek" and (cone := block.formulation.component("cone")) is not None:
        raise create_support_error(adapter, cone.name, "Pyomo does not pass to it as a cone")
    return lambda: None
