"""Plots that compare the models of one search."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator

from pyomo_subset.plots.figures import (
    BLUE,
    GREY,
    ORANGE,
    create_axes,
    format_criterion_label,
    format_label,
)
from pyomo_subset.results.fit import Fit


def plot_path(path: Mapping[int, Fit], ax: Axes | None = None) -> Axes:
    """Plot the criterion against the subset size, and mark the best size.

    Args:
        path: The result of `subset_path`. A size without an optimality proof has a hollow marker
            and a vertical line to its lower bound.
        ax: The Axes to draw on; by default those of a new figure.

    Examples:
        >>> import pyomo_subset as ps
        >>> from matplotlib.figure import Figure
        >>> from pyomo_subset import plots
        >>> X = {"a": [1, 2, 3, 4, 5, 6], "b": [2, 7, 1, 8, 2, 8]}
        >>> path = ps.subset_path(X, [2.1, 3.9, 6.2, 7.9, 9.8, 12.1], criterion="bic")
        >>> plots.plot_path(path, Figure().subplots()).get_ylabel()
        'BIC (lower is better)'
    """
    fits = sorted(_validate_fits(path, "subset_path"), key=lambda fit: fit.size)
    ax = ax or create_axes(6.4, 4.2)
    finite_fits = [fit for fit in fits if np.isfinite(fit.value)]
    ax.plot([f.size for f in finite_fits], [f.value for f in finite_fits], color=BLUE, linewidth=1)
    for is_proved, label, face_color in ((True, "proved", BLUE), (False, "not proved", "white")):
        if plotted_fits := [fit for fit in finite_fits if (fit.status == "optimal") == is_proved]:
            points = [fit.size for fit in plotted_fits], [fit.value for fit in plotted_fits]
            ax.plot(*points, "o", color=BLUE, markerfacecolor=face_color, markersize=5, label=label)
    if bound_intervals := [
        (f.size, f.bound, f.value) for f in finite_fits if f.status != "optimal" and f.gap
    ]:
        sizes, bounds, values = np.array(bound_intervals, dtype=float).T
        ax.vlines(sizes, bounds, values, color=GREY, linewidth=1, label="down to its bound")
    best_fit = min(fits, key=lambda fit: fit.value)
    if np.isfinite(best_fit.value):
        title = "best" if best_fit.status == "optimal" else "best found"
        label = f"{title}: size {best_fit.size}, {best_fit.value:.2f}"
        ax.plot(best_fit.size, best_fit.value, "*", color=ORANGE, markersize=15, label=label)
    else:
        ax.axvline(best_fit.size, color=ORANGE, label=f"exact fit from size {best_fit.size}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(
        xlabel="size", ylabel=format_criterion_label(best_fit), title="The best model of each size"
    )
    ax.legend()
    return ax


def plot_models(fits: Iterable[Fit] | Mapping[int, Fit], ax: Axes | None = None) -> Axes:
    """Plot which terms each model selects: a row per model, best first, and a column per term.

    Args:
        fits: The result of `best_subsets` or `subset_path`. Terms in no model are omitted.
        ax: The Axes to draw on; by default those of a new figure.

    Examples:
        >>> import pyomo_subset as ps
        >>> from matplotlib.figure import Figure
        >>> from pyomo_subset import plots
        >>> X = {"a": [1, 2, 3, 4, 5, 6], "b": [2, 7, 1, 8, 2, 8]}
        >>> fits = ps.best_subsets(X, [2.1, 3.9, 6.2, 7.9, 9.8, 12.1], "bic", top=2)
        >>> ax = plots.plot_models(fits, Figure().subplots())
        >>> [label.get_text() for label in ax.get_xticklabels()]
        ['a', 'b']
    """
    models = sorted(_validate_fits(fits, "best_subsets"), key=lambda fit: fit.value)
    selected_sets = [set(fit.selected) for fit in models]
    selection_counts = {
        term: sum(term in subset for subset in selected_sets) for term in models[0].schema.terms
    }
    terms = sorted(
        (term for term in selection_counts if selection_counts[term]),
        key=lambda term: -selection_counts[term],
    )
    # 0: not selected, 1: selected in some models, 2: selected in all models.
    grid = [
        [(t in subset) * (1 + (selection_counts[t] == len(models))) for t in terms]
        for subset in selected_sets
    ]
    labels = [format_label(term) for term in terms]
    width = min(max(6.4, 2 + 0.26 * len(terms)), 40)
    height = min(1.8 + 0.26 * len(models) + 0.06 * max(map(len, labels), default=0), 40)
    ax = ax or create_axes(width, height)
    if terms:
        colormap = ListedColormap(["#f2f2f2", "#8fbfe3", BLUE])
        ax.pcolormesh(np.array(grid), cmap=colormap, vmin=0, vmax=2, edgecolors="white")
    ax.set_xticks(np.arange(len(terms)) + 0.5, labels, rotation=55, ha="right")
    for label in ax.get_xticklabels():
        label.set_rotation_mode("anchor")
    ax.set_yticks(np.arange(len(models)) + 0.5, [f"{fit.value:.2f}" for fit in models])
    ax.set(ylim=(len(models), 0), ylabel=format_criterion_label(models[0]))
    ax.set_title(f"Terms of the {len(models)} models (dark: in all of them)")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return ax


def _validate_fits(fits: Any, function_name: str) -> list[Fit]:
    fit_list = list(
        fits.values() if isinstance(fits, Mapping) else [] if isinstance(fits, Fit) else fits
    )
    if not fit_list or not all(isinstance(fit, Fit) for fit in fit_list):
        raise TypeError(f"Expected the result of {function_name}; got {fits!r:.80}.")
    return fit_list
