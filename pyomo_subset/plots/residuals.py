"""The plot of one fit's residuals."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from pyomo_subset.plots.figures import BLUE, GREY, ORANGE, create_axes, format_label
from pyomo_subset.results.fit import Fit
from pyomo_subset.results.glm import GLMFit
from pyomo_subset.results.trimmed import TrimmedFit
from pyomo_subset.runtime.options import validate_integer

_MAX_VECTOR_POINTS = 5000


def plot_residuals(fit: Fit, ax: Axes | None = None, *, labels: int | None = None) -> Axes:
    """Plot the residuals against the fitted values or, for a trimmed fit, against the rows.

    A weighted fit or a GLM shows its `deviance_residuals`, which have a common scale.

    Args:
        fit: Any Fit that has its training data.
        ax: The Axes to draw on; by default those of a new figure.
        labels: The number of largest residuals to annotate with their row label: by default 3, or
            15 of a trimmed fit's outliers.

    Examples:
        >>> import pyomo_subset as ps
        >>> from matplotlib.figure import Figure
        >>> from pyomo_subset import plots
        >>> y = [2.1, 3.9, 6.2, 30.0, 9.8, 12.1, 14.0, 15.9]
        >>> fit = ps.sparse_lts({"a": [1, 2, 3, 4, 5, 6, 7, 8]}, y, keep=7, max_size=1)
        >>> ax = plots.plot_residuals(fit, Figure().subplots())
        >>> [label.get_text() for label in ax.texts]
        ['3']
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"fit must be one Fit, such as the result of best_subset; got {fit!r:.80}.")
    if labels is not None:
        labels = validate_integer("labels", labels)
    if isinstance(fit, TrimmedFit):
        return _plot_trimmed_residuals(fit, ax, 15 if labels is None else labels)
    x, residuals = fit.fitted_values.to_numpy(), fit.deviance_residuals
    y, is_weighted = residuals.to_numpy(), fit.dataset and fit.dataset.weights is not None
    kind = "deviance " if isinstance(fit, GLMFit) else "weighted " if is_weighted else ""
    ax = _prepare_axes(ax, "fitted value", f"{kind}residual", "Residuals against fitted values")
    _draw_points(ax, x, y, len(x), marker="o", color=BLUE)
    largest = np.argsort(-np.abs(y), kind="stable")[: 3 if labels is None else labels]
    _label_points(ax, [(format_label(residuals.index[row]), x[row], y[row]) for row in largest])
    return ax


def _plot_trimmed_residuals(fit: TrimmedFit, ax: Axes | None, label_count: int) -> Axes:
    row_labels, residuals = fit.residuals.index, fit.residuals.to_numpy()
    # Among rows with a duplicate label, the outliers are those with the largest residuals.
    candidate_indexes = np.flatnonzero(row_labels.isin(fit.outliers))
    outliers = candidate_indexes[
        np.argsort(-np.abs(residuals[candidate_indexes]), kind="stable")[: len(fit.outliers)]
    ]
    inlier_mask = np.ones(len(row_labels), dtype=bool)
    inlier_mask[outliers] = False
    has_integer_labels = row_labels.dtype.kind in "iu" and row_labels.is_unique
    x = row_labels.to_numpy() if has_integer_labels else np.arange(len(row_labels))
    x_label = "row" if has_integer_labels else "position of the row"
    ax = _prepare_axes(ax, x_label, "residual", "Residuals of the trimmed fit")
    for mask, name, color, marker in (
        (inlier_mask, "kept", BLUE, "o"),
        (~inlier_mask, "outliers", ORANGE, "D"),
    ):
        label = f"{name} ({mask.sum():,})"
        _draw_points(ax, x[mask], residuals[mask], len(x), marker=marker, color=color, label=label)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0)
    _label_points(
        ax,
        [(format_label(row_labels[row]), x[row], residuals[row]) for row in outliers[:label_count]],
    )
    return ax


def _prepare_axes(ax: Axes | None, x_label: str, y_label: str, title: str) -> Axes:
    ax = ax or create_axes(7.2, 4.2)
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.margins(x=0.06, y=0.1)
    ax.set(xlabel=x_label, ylabel=y_label)
    ax.set_title(title, loc="left")
    return ax


def _draw_points(ax: Axes, x: np.ndarray, y: np.ndarray, row_count: int, **style: Any) -> None:
    is_rasterized = row_count > _MAX_VECTOR_POINTS
    size = 1.5 if is_rasterized else 4
    ax.plot(x, y, linestyle="none", markersize=size, rasterized=is_rasterized, **style)


def _label_points(ax: Any, points: list[tuple[str, float, float]]) -> None:
    """Annotate each point at the first offset where the label overlaps no other label or point."""
    ax.figure.draw_without_rendering()
    centres = [ax.transData.transform(point[1:]) for point in points]
    occupied_boxes = [Bbox([centre - 3, centre + 3]) for centre in centres]
    offsets = [(0, 5), (0, -5), (6, 0), (-6, 0), (0, 17), (0, -17), (0, 29), (0, -29)]
    for text, x, y in points:
        for dx, dy in offsets:
            label = ax.annotate(
                text,
                (x, y),
                (dx, dy),
                textcoords="offset points",
                ha=("center", "left", "right")[np.sign(dx)],
                va=("center", "bottom", "top")[np.sign(dy)],
                fontsize=8,
                path_effects=[withStroke(linewidth=2, foreground="white")],
                in_layout=False,
            )
            box = label.get_window_extent()
            if (
                not box.count_overlaps(occupied_boxes)
                and ax.bbox.count_contains(box.corners()) == 4
            ):
                occupied_boxes.append(box.padded(2))
                if abs(dy) > 5:
                    arrow_properties = {"arrowstyle": "-", "color": GREY, "linewidth": 0.5}
                    ax.annotate(
                        "", (x, y), (0, dy), textcoords="offset points", arrowprops=arrow_properties
                    )
                break
            label.remove()
