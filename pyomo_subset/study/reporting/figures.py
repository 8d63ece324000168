"""A study's profiles and traces as matplotlib figures that are legible in black and white."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyomo_subset.study.reporting.reports import gap_profile, performance_profile

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOR_COUNT = 10
# The two lengths are coprime, so 36 methods differ in their line style or marker.
_LINE_STYLES = ("-", "--", ":", "-.")
_MARKERS = ("o", "s", "^", "D", "v", "X", "*", "P", "<")
_MARKER_SPACING = 0.15
_PROFILE_LABELS = {
    "time": ("Time to proof, as a multiple of the fastest", "Share of cases solved"),
    "nodes": ("Nodes to proof, as a multiple of the fewest", "Share of cases solved"),
    "primal_dual_integral": ("Primal-dual integral, as a multiple of the least", "Share of cases"),
}


def plot_profile(runs: pd.DataFrame, ax: Axes | None = None, *, metric: str = "time") -> Axes:
    """Plot the `performance_profile` of `runs` by `metric` on `ax`. A higher curve is better.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from pyomo_subset.study import compare, make_instance, plot_profile
        >>> runs = compare({"small": make_instance(30, 5)}, methods="search", progress=False)
        >>> plot_profile(runs, Figure().add_subplot()).get_xscale()
        'log'
    """
    profile = performance_profile(runs, metric=metric)
    ax = _plot_step_curves(profile, 2 * profile.index[-1], "log", ax)
    x_label, y_label = _PROFILE_LABELS[metric]
    ax.set(xlabel=x_label, ylabel=y_label)
    return ax


def plot_gaps(runs: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot the fraction of cases that each method ended within each gap; optimal runs have gap 0.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from pyomo_subset.study import compare, make_instance, plot_gaps
        >>> runs = compare({"small": make_instance(30, 5)}, methods="search", progress=False)
        >>> plot_gaps(runs, Figure().add_subplot()).get_xlabel()
        'Final gap, in criterion points'
    """
    profile = gap_profile(runs)
    ax = _plot_step_curves(profile, max(1.0, 2 * profile.index[-1]), "symlog", ax)
    ax.set(xlabel=f"Final gap, in {_describe_units(runs)}", ylabel="Share of cases within the gap")
    return ax


def plot_traces(runs: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot each run's incumbent (filled markers) and bound (hollow markers) over time.

    Args:
        runs: Runs of one instance and one goal. A method's seeds and permutations share a style.
        ax: The axes to draw on; by default those of a new figure.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from pyomo_subset.study import compare, make_instance, plot_traces
        >>> runs = compare({"small": make_instance(30, 5)}, methods="search", progress=False)
        >>> plot_traces(runs, Figure().add_subplot()).get_title()
        'small'
    """
    runs = runs[runs["trace"].notna()]
    if (problem_count := runs["problem"].nunique()) != 1:
        raise ValueError(
            f"plot_traces takes the runs of one problem; got traces of {problem_count}. Select one "
            "instance and goal, as in runs[runs.instance == 'housing']."
        )
    methods = runs["method"].unique().tolist()
    ax, lines = ax or _create_axes(len(methods)), {}
    for method, trace in zip(runs["method"], runs["trace"], strict=True):
        style = _create_style(methods.index(method))
        for column, fill_style in (("bound", "none"), ("incumbent", "full")):
            # A marker at the start and the end shows a trace of a single point too.
            is_finite = np.isfinite(trace[column])
            times, values = (np.array(trace[name])[is_finite] for name in ("time", column))
            marked_indices = sorted({0, len(times) - 1}) if len(times) else []
            (lines[method],) = ax.step(
                times, values, where="post", fillstyle=fill_style, markevery=marked_indices, **style
            )
    _add_legend(ax, lines)
    ax.set_title(runs["instance"].iloc[0], parse_math=False)
    y_label = f"Incumbent (filled) and bound (hollow),\nin {_describe_units(runs)}"
    ax.set(xscale="log", xlabel="Seconds", ylabel=y_label)
    return ax


def _describe_units(runs: pd.DataFrame) -> str:
    return "the objective's units" if runs["sense"].notna().any() else "criterion points"


def _plot_step_curves(profile: pd.DataFrame, x_max: float, scale: str, ax: Axes | None) -> Axes:
    ax = ax or _create_axes(profile.shape[1])
    ax.set_xscale(scale, **({"linthresh": 0.1} if scale == "symlog" else {}))
    transform = ax.xaxis.get_transform()
    start, end = transform.transform(np.array([profile.index[0], x_max]))
    ranked_methods = profile.mean().sort_values(ascending=False, kind="stable").index
    lines = {}
    for rank, method in enumerate(ranked_methods):
        # Markers are evenly spaced and staggered, so that coinciding curves all show theirs.
        offset = _MARKER_SPACING * (rank + 0.5) / len(ranked_methods)
        fractions = np.arange(offset, 1, _MARKER_SPACING)
        marked_x = transform.inverted().transform(start + (end - start) * fractions)
        x = np.union1d([*profile.index, x_max], marked_x)
        (lines[method],) = ax.step(
            x,
            profile[method].reindex(x, method="ffill"),
            where="post",
            markevery=np.searchsorted(x, marked_x).tolist(),
            **_create_style(list(profile).index(method)),
        )
    _add_legend(ax, lines)
    ax.set(xlim=(profile.index[0], x_max), ylim=(-0.02, 1.02))
    return ax


def _create_axes(method_count: int) -> Axes:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots require matplotlib: pip install matplotlib") from error
    height = max(4.5, 0.22 * method_count)
    return pyplot.figure(figsize=(9, height), layout="constrained").add_subplot()


def _create_style(index: int) -> dict[str, Any]:
    return {
        "color": f"C{index % _COLOR_COUNT}",
        "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)],
        "marker": _MARKERS[index % len(_MARKERS)],
    }


def _add_legend(ax: Axes, lines: dict[str, Any]) -> None:
    legend = ax.legend(
        list(lines.values()),
        list(lines),
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        fontsize="small",
        handlelength=3.5,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    ax.grid(alpha=0.3)
