"""Regressions as Pyomo Blocks."""

import pyomo.environ  # noqa: F401  (first: Pyomo's cyclic imports are not thread-safe)

from pyomo_subset.blocks.subset import (
    CriterionBlock,
    FixedSizeBlock,
    criterion_block,
    fixed_size_block,
)
from pyomo_subset.blocks.trimmed import TrimmedBlock, trimmed_block

__all__ = [
    "CriterionBlock",
    "FixedSizeBlock",
    "TrimmedBlock",
    "criterion_block",
    "fixed_size_block",
    "trimmed_block",
]
