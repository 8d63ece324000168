"""Plots of cross-validation, model averages, importance and stability."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from pyomo_subset.analysis.averaging.average import ModelAverage
from pyomo_subset.plots.figures import BLUE, GREY, ORANGE, create_axes, format_label
from pyomo_subset.results.fit import Fit
from pyomo_subset.results.glm import GLMFit

_MAX_BARS = 40
# Importance is drawn linearly up to this many criterion points, and logarithmically beyond.
_LINEAR_POINTS = 10


def plot_cv(fit: Fit, ax: Axes | None = None) -> Axes:
    """Plot the held-out loss by size, with its standard error, and mark the chosen size.

    Args:
        fit: The result of `cross_validate_size`, or an estimator's `fit_`.
        ax: The Axes to draw on; by default those of a new figure.

    Examples:
        >>> import pyomo_subset as ps
        >>> from matplotlib.figure import Figure
        >>> from pyomo_subset import plots
        >>> X = {"a": [1, 2, 3, 4, 5, 6], "b": [2, 7, 1, 8, 2, 8]}
        >>> fit = ps.cross_validate_size(X, [2.1, 3.9, 6.2, 7.9, 9.8, 12.1], cv=3)
        >>> plots.plot_cv(fit, Figure().subplots()).get_ylabel()
        'held-out mean squared error'
    """
    if not isinstance(fit, Fit) or (curve := fit.cv) is None:
        raise TypeError(f"Expected the result of cross_validate_size; got {fit!r:.80}.")
    ax, losses, errors = ax or create_axes(6.4, 4.2), curve["loss"], curve["standard_error"]
    ax.errorbar(curve.index, losses, errors, fmt="o-", color=BLUE, ecolor=GREY, markersize=5)
    if len(unproved := losses[curve["unproved_folds"] > 0]):
        style: dict[str, Any] = {"color": BLUE, "markerfacecolor": "white", "markersize": 5}
        ax.plot(unproved.index, unproved, "o", zorder=3, label="not proved", **style)
    limit = losses.min() + errors[losses.idxmin()]
    ax.axhline(limit, color=GREY, linestyle=":", label="least loss plus one standard error")
    label = f"chosen: size {fit.size}"
    ax.plot(fit.size, losses[fit.size], "*", color=ORANGE, markersize=15, zorder=4, label=label)
    if losses.max() > 10 * losses.min() > 0:
        ax.set_yscale("log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    loss_name = "deviance" if isinstance(fit, GLMFit) else "squared error"
    ax.set(xlabel="size", ylabel=f"held-out mean {loss_name}", title="Cross-validation")
    ax.legend()
    return ax


def plot_inclusion(average: ModelAverage, ax: Axes | None = None) -> Axes:
    """Plot each term's weight in a model average, with the range that the omitted weight allows.

    Args:
        average: The result of `average_models`.
        ax: The Axes to draw on; by default those of a new figure.

    Examples:
        >>> import pyomo_subset as ps
        >>> from matplotlib.figure import Figure
        >>> from pyomo_subset import plots
        >>> X = {"a": [1, 2, 3, 4, 5, 6], "b": [2, 7, 1, 8, 2, 8]}
        >>> average = ps.average_models(X, [2.1, 3.9, 6.2, 7.9, 9.8, 12.1])
        >>> len(plots.plot_inclusion(average, Figure().subplots()).patches)
        2
    """
    if not isinstance(average, ModelAverage):
        raise TypeError(f"Expected the result of average_models; got {average!r:.80}.")
    bound = average.omitted_weight_bound
    ax, shown = _draw_bars(average.inclusion, ax, f"Inclusion (omitted weight at most {bound:.2%})")
    lower = shown.to_numpy() * (1 - bound)
    ax.hlines(np.arange(len(shown)), lower, lower + bound, color=ORANGE)
    ax.set(xlim=(0, 1), xlabel="weight of the models with the term")
    return ax


def plot_importance(importance: pd.Series, ax: Axes | None = None) -> Axes:
    """Plot the cost of reversing each term's choice. A hatched bar is only a lower bound.

    Args:
        importance: The result of `compute_importance`.
        ax: The Axes to draw on; by default those of a new figure.

    Examples:
        >>> import pyomo_subset as ps
        >>> from matplotlib.figure import Figure
        >>> from pyomo_subset import plots
        >>> X = {"a": [1, 2, 3, 4, 5, 6], "b": [2, 7, 1, 8, 2, 8]}
        >>> importance = ps.compute_importance(X, [2.1, 3.9, 6.2, 7.9, 9.8, 12.1])
        >>> len(plots.plot_importance(importance, Figure().subplots()).patches)
        2
    """
    attrs = _validate_series(importance, "importance", "selected").attrs
    length = 2 * max([*importance[np.isfinite(importance)], 1.0])
    ax, shown = _draw_bars(importance.clip(upper=length), ax, "Cost of reversing each choice")
    for bar, (term, cost) in zip(ax.containers[-1], shown.items(), strict=True):
        bar.set(facecolor=BLUE if term in attrs["selected"] else GREY)
        bar.set(hatch="///" if term in attrs["unproved"] else None)
        if cost == length:
            ax.text(
                length, bar.get_center()[1], "infinite ", color="white", ha="right", va="center"
            )
    if shown.max() > 5 * _LINEAR_POINTS:
        ax.set_xscale("symlog", linthresh=_LINEAR_POINTS)
    ax.set(xlabel="criterion points")
    handles = [Patch(color=BLUE, label="selected"), Patch(color=GREY, label="not selected")]
    ax.legend(handles=handles, loc="lower right")
    return ax


def plot_stability(stability: pd.Series, ax: Axes | None = None) -> Axes:
    """Plot the fraction of the resamples that select each term.

    Args:
        stability: The result of `compute_stability`.
        ax: The Axes to draw on; by default those of a new figure.

    Examples:
        >>> import pyomo_subset as ps
        >>> from matplotlib.figure import Figure
        >>> from pyomo_subset import plots
        >>> X = {"a": range(12), "b": [2, 7, 1, 8] * 3}
        >>> stability = ps.compute_stability(X, [k + k % 3 for k in range(12)], resamples=20)
        >>> plots.plot_stability(stability, Figure().subplots()).get_title()
        'Stability over 20 resamples'
    """
    attrs = _validate_series(stability, "stability", "resample_count").attrs
    title = f"Stability over {attrs['resample_count']} resamples"
    if attrs["unproved_count"]:
        title += f", {attrs['unproved_count']} not proved"
    ax, _ = _draw_bars(stability, ax, title)
    ax.set(xlim=(0, 1), xlabel="fraction of the resamples that select the term")
    return ax


def _validate_series(series: Any, name: str, attribute: str) -> pd.Series:
    if not (isinstance(series, pd.Series) and attribute in series.attrs):
        raise TypeError(f"Expected the result of compute_{name}; got {series!r:.80}.")
    return series


def _draw_bars(values: pd.Series, ax: Axes | None, title: str) -> tuple[Axes, pd.Series]:
    """Draw the largest `values` from the top down; return the Axes and the values drawn."""
    shown = values.sort_values(ascending=False, kind="stable").iloc[:_MAX_BARS]
    ax = ax or create_axes(6.4, 1.6 + 0.26 * len(shown))
    ax.barh(np.arange(len(shown)), shown.to_numpy(), color=BLUE)
    ax.set_yticks(np.arange(len(shown)), [format_label(term) for term in shown.index])
    suffix = f"\n{len(shown)} of {len(values)} terms" if len(shown) < len(values) else ""
    ax.set(ylim=(len(shown) - 0.4, -0.6), title=title + suffix)
    return ax, shown
