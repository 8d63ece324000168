"""Provably best variable selection for linear regression, on Pyomo."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyomo_subset.analysis.averaging.average import ModelAverage, average_models
from pyomo_subset.analysis.cross_validation import cross_validate_size
from pyomo_subset.analysis.importance import compute_importance
from pyomo_subset.analysis.stability import compute_stability
from pyomo_subset.api.basis import make_basis
from pyomo_subset.api.pyomo_hooks import register_tool_hooks
from pyomo_subset.api.registration import register_solvers
from pyomo_subset.api.subset import best_subset, best_subsets, stepwise, subset_path
from pyomo_subset.api.trimmed import dc_lts, sparse_lts
from pyomo_subset.data.rows import DroppedRowsWarning
from pyomo_subset.errors import InfeasibleError
from pyomo_subset.results.comparison import compare_fits
from pyomo_subset.results.fit import Fit
from pyomo_subset.results.glm import GLMFit
from pyomo_subset.results.storage.loading import load_fit
from pyomo_subset.results.trimmed import DCFit, TrimmedFit

if TYPE_CHECKING:
    from pyomo_subset.blocks import (
        CriterionBlock,
        FixedSizeBlock,
        TrimmedBlock,
        criterion_block,
        fixed_size_block,
        trimmed_block,
    )
    from pyomo_subset.solving import read_fit, solve
    from pyomo_subset.study import compare

__all__ = [
    "CriterionBlock",
    "DCFit",
    "DroppedRowsWarning",
    "Fit",
    "FixedSizeBlock",
    "GLMFit",
    "InfeasibleError",
    "ModelAverage",
    "TrimmedBlock",
    "TrimmedFit",
    "average_models",
    "best_subset",
    "best_subsets",
    "compare",
    "compare_fits",
    "compute_importance",
    "compute_stability",
    "criterion_block",
    "cross_validate_size",
    "dc_lts",
    "fixed_size_block",
    "load_fit",
    "make_basis",
    "read_fit",
    "solve",
    "sparse_lts",
    "stepwise",
    "subset_path",
    "trimmed_block",
]

# Imported lazily, so that a script that uses only the built-in search never imports Pyomo.
_LAZY_PACKAGES = ("blocks", "solving", "study")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _LAZY_PACKAGES:
            return import_module(f"{__name__}.{name}")
        for package in map(__getattr__, _LAZY_PACKAGES) if name in __all__ else ():
            if name in package.__all__:
                globals()[name] = getattr(package, name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_LAZY_PACKAGES]


register_solvers()
register_tool_hooks()
