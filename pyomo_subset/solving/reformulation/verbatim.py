"""Copy a Block's own formulation into a working model: the paper's models and trimmed ones."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from pyomo_subset.blocks.base import list_public_values
from pyomo_subset.blocks.trimmed import NO_BOUNDS_MESSAGE, create_trimmed_block
from pyomo_subset.errors import UnsupportedModelError
from pyomo_subset.formulations.least_squares import WorkingLoss
from pyomo_subset.formulations.scaling import rescale_rows_for_trade_offs
from pyomo_subset.formulations.trimmed.model import ScaledRows
from pyomo_subset.problem.objective import invert_log_loss
from pyomo_subset.solving.canonical.block_usage import MEASURES
from pyomo_subset.solving.handlers.base import BlockHandler
from pyomo_subset.solving.handlers.trimmed import TrimmedHandler
from pyomo_subset.solving.reformulation.copying import ModelCopier
from pyomo_subset.solving.reformulation.options import ReformulatedBlock, ReformulationOptions

# In standard deviations. A larger M times the integrality tolerance is a significant residual.
_MAX_USEFUL_BIG_M = 1e3


def copy_block(
    handler: BlockHandler, source: Any, copier: ModelCopier, options: ReformulationOptions
) -> ReformulatedBlock:
    """Copy the formulation of `source`, a Block with the same public Vars as the handler's."""
    usage, public_variables = handler.usage, handler.block.get_public_variables()
    for original, source_variable in zip(
        public_variables, source.get_public_variables(), strict=True
    ):
        copier.substitute[id(source_variable)] = copier.resolve_image(original)
    if options.fixed_solution is not None:
        for variable, value in zip(
            public_variables, options.fixed_solution.assignment, strict=False
        ):
            copier.resolve_image(variable).bounds = (int(value), int(value))
    copier.add_block(source.formulation)
    images = {m: copier.walk_expression(source.component(m).expr) for m in sorted(usage.measures)}
    for measure, placeholder in zip(MEASURES, usage.variables[-len(MEASURES) :], strict=True):
        if measure in images:
            copier.substitute[id(placeholder)] = images[measure]
    transform, slope = handler.loss_transform, 1.0
    if (incumbent := options.incumbent) is not None:
        copier.set_start_values(source.compute_values(incumbent))
        copier.set_start_values(zip(public_variables, list_public_values(incumbent), strict=True))
        slope = transform.convert_to_loss(incumbent.value + 1) - transform.convert_to_loss(
            incumbent.value
        )
    loss = None
    if usage.objective:
        loss = WorkingLoss(images[usage.objective], transform.convert_to_criterion, slope)
    reason = None
    if options.fixed_solution is None:
        reason = handler.reject_inexact_size(handler.find_block_size_rejection_reason())
    link = "big_m" if source.formulation.component("link") is None else "sos1"
    return ReformulatedBlock(handler.block_formulation, link, loss, bound_rejection_reason=reason)


def write_trimmed_block(
    handler: TrimmedHandler, copier: ModelCopier, options: ReformulationOptions
) -> ReformulatedBlock:
    """Copy a trimmed Block, rebuilt first if this model needs other bounds or units."""
    usage, data, is_fixed = handler.usage, handler.model_data, options.fixed_solution is not None
    if not is_fixed and (reason := handler.find_range_rejection_reason()):
        raise UnsupportedModelError(f"{options.adapter.name} cannot solve this model: {reason}.")
    scaled, source = data.scaled_rows, handler.block
    max_rss = min(options.max_rss, float(invert_log_loss(data.keep, options.max_value)))
    if not (usage.objective or is_fixed):
        scaled = rescale_rows_for_trade_offs(scaled, max_rss)
    bounds = choose_trimmed_bounds(handler, options, scaled, max_rss)
    if bounds is not None or source.has_bounds or scaled is not data.scaled_rows:
        source = create_trimmed_block(replace(data, scaled_rows=scaled), None, bounds)
    result = copy_block(handler, source, copier, options)
    problem = handler.trimmed_problem
    is_constrained = usage.selection_constraints or usage.has_linked_selection
    allows_all_terms = usage.max_size >= problem.total_cost
    if options.strengthen and usage.is_only_minimized and allows_all_terms and not is_constrained:
        # Excluding a column cannot reduce the loss, so all candidates are fixed in.
        is_candidate = problem.candidate_mask & (problem.costs > 0)
        for variable, is_selected in zip(
            handler.block.selected.values(), is_candidate, strict=True
        ):
            copier.resolve_image(variable).setlb(int(is_selected))
        result = replace(result, cuts=("all_columns",))
    return replace(result, link="sos1" if bounds is None else "big_m")


def choose_trimmed_bounds(
    handler: TrimmedHandler, options: ReformulationOptions, scaled: ScaledRows, max_rss: float
) -> np.ndarray | None:
    """Return bounds that are proved for this model, if big-M is requested, required or faster."""
    adapter, link, name = options.adapter, handler.options.link, handler.block.name
    if adapter.degree == 1:
        raise UnsupportedModelError(
            f"{adapter.name} does not support {name}, which is a mixed-integer quadratic "
            "model. Use solver='scip', or sparse_lts(exact=True)."
        )
    is_required = link != "sos1" and not adapter.supports_unbounded_sos
    is_optional = link is None and not is_required
    prefers_sos1 = is_optional and (options.numerical_emphasis or not options.strengthen)
    if options.fixed_solution is not None or link == "sos1" or prefers_sos1:
        return None
    bounds = scaled.compute_bounds(handler.keep, max_rss)
    if is_optional:
        return bounds if bounds is not None and np.abs(bounds).max() < _MAX_USEFUL_BIG_M else None
    if bounds is None and max_rss < math.inf:
        raise UnsupportedModelError(f"{NO_BOUNDS_MESSAGE} Use link='sos1' on solver='scip'.")
    if bounds is None and is_required:
        raise UnsupportedModelError(
            f"{adapter.name} needs big-M bounds, which need a limit on {name}.rss "
            "or a feasible start. Bound the RSS, or use solver='scip'."
        )
    return bounds
