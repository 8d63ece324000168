"""Plots of results. Each `plot_*` function draws on `ax` or a new figure, and returns the Axes."""

try:
    import matplotlib.axes  # noqa: F401
except ImportError as error:
    raise ImportError("Plots need matplotlib: pip install matplotlib") from error

from pyomo_subset.plots.analysis import plot_cv, plot_importance, plot_inclusion, plot_stability
from pyomo_subset.plots.figures import save
from pyomo_subset.plots.models import plot_models, plot_path
from pyomo_subset.plots.residuals import plot_residuals

__all__ = [
    "plot_cv",
    "plot_importance",
    "plot_inclusion",
    "plot_models",
    "plot_path",
    "plot_residuals",
    "plot_stability",
    "save",
]
