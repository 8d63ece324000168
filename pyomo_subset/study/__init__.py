"""Solver comparison studies: instances, isolated runs, saved results and reports."""

from pyomo_subset.study.instances import Instance, make_instance, read_linereg
from pyomo_subset.study.methods import Method
from pyomo_subset.study.reporting.figures import plot_gaps, plot_profile, plot_traces
from pyomo_subset.study.reporting.reports import (
    gap_profile,
    performance_profile,
    shifted_geometric_mean,
    summarize,
)
from pyomo_subset.study.reporting.results import read_results
from pyomo_subset.study.reporting.tables import to_latex, to_markdown
from pyomo_subset.study.reporting.traces import compute_primal_dual_integrals
from pyomo_subset.study.runner import compare

__all__ = [
    "Instance",
    "Method",
    "compare",
    "compute_primal_dual_integrals",
    "gap_profile",
    "make_instance",
    "performance_profile",
    "plot_gaps",
    "plot_profile",
    "plot_traces",
    "read_linereg",
    "read_results",
    "shifted_geometric_mean",
    "summarize",
    "to_latex",
    "to_markdown",
]
