"""Fitting, heuristics and numerical limits for each kind of Block."""

from pyomo_subset.blocks.trimmed import TrimmedBlockData
from pyomo_subset.formulations.least_squares import Formulation
from pyomo_subset.solving.canonical.block_usage import BlockUsage
from pyomo_subset.solving.handlers.base import BlockHandler
from pyomo_subset.solving.handlers.glm import GLMHandler
from pyomo_subset.solving.handlers.subset import SubsetHandler
from pyomo_subset.solving.handlers.trimmed import TrimmedHandler


def create_handler(usage: BlockUsage, formulation: Formulation | None = None) -> BlockHandler:
    """Return the handler of one Block in one solve; `formulation` overrides the Block's own."""
    if usage.block.family:
        return GLMHandler(usage, formulation)
    handler_class = TrimmedHandler if isinstance(usage.block, TrimmedBlockData) else SubsetHandler
    return handler_class(usage, formulation)
