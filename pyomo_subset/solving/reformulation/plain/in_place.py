"""Rewrite one Block's own formulation for a solver, as one model that needs no further round."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyomo.environ as pyo

from pyomo_subset.blocks.units import add_unit_conversion
from pyomo_subset.formulations import losses, scaling
from pyomo_subset.formulations.components import add_constraints, build_sum_of_squares
from pyomo_subset.formulations.least_squares import (
    CONIC,
    POLYHEDRAL,
    QUADRATIC,
    Formulation,
    LossContext,
    WorkingLoss,
)
from pyomo_subset.formulations.losses import LossTransform
from pyomo_subset.formulations.scaled_problem import ScaledProblem
from pyomo_subset.formulations.trimmed.model import add_trimmed_links
from pyomo_subset.solving.canonical.block_usage import BlockUsage
from pyomo_subset.solving.handlers.subset import SubsetHandler
from pyomo_subset.solving.handlers.trimmed import TrimmedHandler
from pyomo_subset.solving.reformulation.copying import ModelCopier
from pyomo_subset.solving.reformulation.options import ReformulationOptions
from pyomo_subset.solving.reformulation.subset import SubsetWriter
from pyomo_subset.solving.reformulation.verbatim import choose_trimmed_bounds
from pyomo_subset.solving.reformulation.working_model import validate_component

# The largest ratio of RSS values over which a solver resolves the logarithm's chords.
_MAX_RSS_RATIO = 1e8
# In criterion points: how far an incumbent may be above the one that set the limits.
_LIMIT_TOLERANCE = 5e-4

# Applies a prepared change to the user's Block. Preparing may fail; applying does not.
Commit = Callable[[], None]


@dataclass(frozen=True, eq=False)
class Assumptions:
    """Everything about the parent model on which a rewritten Block relies.

    Attributes:
        is_separable: Whether only `lower` and `upper` constrain the coefficients.
        indivisible_terms: A mask of the terms that may be selected with a redundant column.
        is_unconstrained: Whether the loss is the objective and nothing constrains the selection.
        max_rss, max_value: Upper limits on the RSS and the criterion of an optimal solution.
        row_count: The number of fitted rows, if bounds depend on it.
        formulation_name: The formulation that was written.
        bound_rejection_reason: Why a solver's bound on it is invalid; None if it is valid.
    """

    is_separable: bool
    lower: np.ndarray
    upper: np.ndarray
    indivisible_terms: np.ndarray
    is_unconstrained: bool = False
    max_rss: float = math.inf
    max_value: float = math.inf
    row_count: int | None = None
    formulation_name: str | None = None
    bound_rejection_reason: str | None = None

    @classmethod
    def create_empty(cls, usage: BlockUsage) -> "Assumptions":
        """Return the assumptions that every model meets."""
        unbounded = np.full(len(usage.lower), np.inf)
        return cls(False, -unbounded, unbounded, np.ones(len(usage.locked), dtype=bool))

    @classmethod
    def from_usage(
        cls, usage: BlockUsage, max_rss: float = math.inf, max_value: float = math.inf
    ) -> "Assumptions":
        """Return the strongest assumptions that the model of `usage` meets."""
        is_constrained = (
            usage.selection_constraints or usage.limits_size or usage.has_linked_selection
        )
        return cls(
            usage.is_separable,
            usage.lower,
            usage.upper,
            usage.indivisible_terms,
            usage.is_only_minimized and not is_constrained,
            max_rss,
            max_value,
        )

    def create_usage(self, actual: BlockUsage) -> BlockUsage:
        """Return a usage that has only these facts, and the measures that `actual` uses."""
        usage = BlockUsage(actual.block, 0)
        usage.lower, usage.upper, usage.locked = self.lower, self.upper, self.indivisible_terms
        usage.has_linked_coefficients = not self.is_separable
        usage.has_linked_selection = not self.is_unconstrained
        usage.measures, usage.mention_count = actual.measures, actual.mention_count
        usage.objective = "loss" if actual.objective == "loss" else None
        return usage

    def find_violation(self, facts: "Assumptions", row_count: int) -> str | None:
        """Return the assumption that `facts` do not imply, if there is one."""
        bounds, actual_bounds = np.array([-self.lower, self.upper]), [-facts.lower, facts.upper]
        if self.is_separable:
            has_same_limits = facts.is_separable and np.array_equal(bounds, actual_bounds)
        else:
            has_same_limits = bool((bounds >= actual_bounds).all())
        max_rss = self.max_rss * (1 + _LIMIT_TOLERANCE / row_count)
        if self.row_count not in (None, row_count):
            return f"{self.row_count} kept rows"
        if not has_same_limits:
            return "other constraints on its coefficients"
        if (self.is_unconstrained and not facts.is_unconstrained) or (
            facts.indivisible_terms & ~self.indivisible_terms
        ).any():
            return "other constraints on its selection"
        if facts.max_rss > max_rss or facts.max_value > self.max_value + _LIMIT_TOLERANCE:
            return "a limit on its fit that the model and this solution do not imply"
        return None


class InPlaceWriter(SubsetWriter):
    """Writes a detached formulation over the public Vars of the user's Block."""

    eliminates_fixed_terms = False
    always_rescales = True
    loss_transform: LossTransform

    def __init__(self, handler: SubsetHandler, options: ReformulationOptions) -> None:
        block = pyo.Block(concrete=True)
        super().__init__(handler, block, ModelCopier(block), options)

    def _rescale_problem(self, scaled: ScaledProblem, max_rss: float) -> ScaledProblem:
        has_quadratic_big_m = self._link == "big_m" and self.options.adapter.degree != 1
        if self.has_trade_off or self.options.strengthen or not has_quadratic_big_m:
            return super()._rescale_problem(scaled, max_rss)
        # The big-M values cover the empty model's RSS. If that is huge, presolve can declare the
        # model infeasible, and no later round repairs it.
        return scaling.rescale_for_trade_offs(scaled, 0.0)

    def _declare_selection(self, free_terms: list[int]) -> tuple[dict[int, Any], Any]:
        selected = list(self.handler.block.selected.values())
        return {term: selected[term] for term in free_terms}, self.handler.block.size

    def _add_selection_constraints(self) -> None:
        # Not through the copier, which would write the value of a Var that is fixed for now.
        constraints = self.handler.block.build_selection_constraints(self.presolved.sizes)
        add_constraints(self.block, "selection_constraints", constraints)

    @property
    def _supports_cones(self) -> bool:
        # Pyomo passes a cone to Mosek as an indefinite quadratic constraint.
        return self.options.adapter.name != "mosek"

    def _choose_formulation(self) -> Formulation:
        formulation, supports_cones = super()._choose_formulation(), self._supports_cones
        is_requested = self.handler.options.formulation is not None
        if formulation.is_iterative:
            return POLYHEDRAL
        if formulation is CONIC and not supports_cones:
            if is_requested:
                raise self._create_unsupported_error("take a cone through Pyomo's own interface")
            formulation = QUADRATIC
        if (
            formulation is QUADRATIC
            and self.usage.objective
            and not self.problem.objective.is_linear
        ):
            if self.max_norm < math.inf:
                return replace(QUADRATIC, needs_residual_norm=True)
            if not supports_cones:
                raise self._create_unsupported_error("take an RSS without a limit", "Bound the rss")
            return CONIC
        return formulation

    def _uses_perspective(self, formulation: Formulation) -> bool:
        needs_cones = formulation.degree != 1
        is_supported = self._supports_cones if needs_cones else formulation is not POLYHEDRAL
        return is_supported and super()._uses_perspective(formulation)

    def _add_loss(self, formulation: Formulation, context: LossContext) -> WorkingLoss:
        loss, transform = formulation.add_loss(self.components, context)
        # Near the optimum the loss is then 0, so a solver's default relative gap is tight enough.
        incumbent, greedy_subset = self.options.incumbent, self.handler.forward_selection[0]
        subset = greedy_subset if incumbent is None else incumbent.selected
        value = -math.inf if subset is None else self.problem.evaluate_subset(subset)
        offset = transform.convert_to_loss(value) if math.isfinite(value) else 0.0
        self.loss_transform = transform.subtract(offset)
        # The indicators sum to 1. CPLEX warns of a constant that is large beside the objective.
        unit = (
            pyo.quicksum(indicators.values())
            if (indicators := self.components.size_indicators)
            else 1
        )
        return WorkingLoss(loss - offset * unit, self.loss_transform.convert_to_criterion)

    def _approximate_log_loss(self) -> Any:
        lower, r0 = self.components.residual_norm.lb, self.scaled.r0
        upper = max(self.max_norm, lower + _LIMIT_TOLERANCE)
        if r0 + upper > _MAX_RSS_RATIO * (r0 + lower):
            raise self._create_unsupported_error(
                f"approximate a criterion whose RSS varies by a factor above {_MAX_RSS_RATIO:g}",
                "Use pyomo_subset.solve",
            )
        return losses.add_bisected_chords(self.components, self.scaled, lower, upper)

    def prepare_commit(self, assumptions: Assumptions) -> Commit:
        """Write the formulation; return the function that puts it into the user's Block."""
        block, written = self.handler.block, self.write_block()
        self._link_public_variables()
        rss, criterion = self._build_measures()
        for sos in self.block.component_data_objects(pyo.SOSConstraint):
            validate_component(self.options.adapter, sos, f"the formulation of {block.name}")
        loss = written.loss.expression if written.loss else criterion
        if not written.loss:
            self.loss_transform = LossTransform(self.problem.design.n, 1.0, 0.0, 0.0, True)

        def commit() -> None:
            block.replace_formulation(self.components)
            block.loss.expr, block.penalized_rss.expr, block.criterion.expr = loss, rss, criterion
            block.scaled_problem, block.loss_transform = self.scaled, self.loss_transform
            block.assumes_least_squares = False
            block.assumptions = replace(
                assumptions,
                formulation_name=written.formulation.name,
                bound_rejection_reason=written.bound_rejection_reason,
            )

        return commit

    def _link_public_variables(self) -> None:
        """Equate each public Var that the formulation does not use itself with its image."""
        block, images = self.handler.block, self.copier.substitute
        fixings = (z == images[id(z)] for z in block.selected.values() if images[id(z)] is not z)
        add_constraints(self.block, "fixings", fixings)
        add_unit_conversion(block, self.components, self.scaled)

    def _build_measures(self) -> tuple[Any, Any]:
        """Return `rss` and `criterion`: their images, or else their definitions."""
        images, usage, scaled = self.copier.substitute, self.usage, self.scaled
        rss, criterion = (
            images.get(id(usage.variables[usage.get_measure_index(measure)]))
            for measure in ("rss", "criterion")
        )
        norm = self.components.residual_norm
        if rss is None:
            norm = build_sum_of_squares(self.components.residuals)
            rss = scaled.variance * (scaled.r0 + norm)
        if criterion is None:
            criterion = losses.build_fit_term(scaled, norm) + self._build_penalty()
        return rss, criterion

    def _build_penalty(self) -> Any:
        if indicators := self.components.size_indicators:
            penalties = self.problem.objective.size_penalties
            return pyo.quicksum(float(penalties[size]) * w for size, w in indicators.items())
        self.block.criterion_penalty = pyo.Block()
        return self._add_penalty(self.block.criterion_penalty)


def prepare_subset_block(actual: SubsetHandler, options: ReformulationOptions) -> Commit:
    """Prepare a criterion or fixed-size Block."""
    assumptions = _choose_assumptions(actual, options)
    handler = SubsetHandler(assumptions.create_usage(actual.usage), actual.options.formulation)
    options = replace(options, max_rss=assumptions.max_rss, max_value=assumptions.max_value)
    return InPlaceWriter(handler, options).prepare_commit(assumptions)


def _choose_assumptions(handler: SubsetHandler, options: ReformulationOptions) -> Assumptions:
    """Return all the model's facts if strengthening, and else the fewest that give its limits."""
    usage, block = handler.usage, handler.block
    facts = Assumptions.from_usage(usage, options.max_rss, options.max_value)
    if options.strengthen:
        return facts
    facts, empty = replace(facts, is_unconstrained=False), Assumptions.create_empty(usage)
    if block.has_exact_size:
        if options.max_rss == math.inf and handler.options.formulation is not QUADRATIC:
            return empty
        facts = replace(facts, indivisible_terms=empty.indivisible_terms)
    if usage.is_least_squares:
        return replace(facts, max_rss=math.inf, max_value=math.inf)
    # Only the bounds of dependent columns rely on the absence of further constraints.
    return facts if block.problem.design.circuits else replace(facts, is_separable=False)


def prepare_trimmed_block(handler: TrimmedHandler, options: ReformulationOptions) -> Commit:
    """Prepare a trimmed Block, of which only the links depend on the solver."""
    block, scaled = handler.block, handler.model_data.scaled_rows
    bounds = choose_trimmed_bounds(handler, options, scaled, options.max_rss)
    assumptions = Assumptions.create_empty(handler.usage)
    if bounds is not None:
        assumptions = replace(assumptions, max_rss=options.max_rss, row_count=handler.keep)

    def commit() -> None:
        formulation = block.formulation
        formulation.del_component("by_row")
        formulation.del_component("by_column")
        terms = block.problem.schema.term_of_column[scaled.columns]
        add_trimmed_links(block.formulation_components, list(block.kept.values()), terms, bounds)
        block.has_bounds = bounds is not None
        block.assumptions = assumptions

    return commit
