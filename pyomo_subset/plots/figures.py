"""What all plots share: colours, labels, and creating and saving a figure."""

import io
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from pyomo_subset.results.fit import Fit
from pyomo_subset.runtime.atomic_file import write_atomically

BLUE, ORANGE, GREY = "#1f6fb2", "#d95f02", "#8c8c8c"
_MAX_LABEL_LENGTH = 32


def create_axes(width: float, height: float) -> Axes:
    """Return the Axes of a new figure of this size, in inches."""
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def save(ax: Any, path: str | Path) -> None:
    """Write the figure of `ax` to `path` atomically, and close the figure.

    Examples:
        >>> import pathlib, tempfile
        >>> from matplotlib.figure import Figure
        >>> from pyomo_subset import plots
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "empty.png")
        ...     plots.save(Figure().subplots(), path)
        ...     path.read_bytes()[1:4]
        b'PNG'
    """
    import matplotlib.pyplot as plt

    image = io.BytesIO()
    ax.figure.savefig(image, format=Path(path).suffix[1:] or None, dpi=150)
    plt.close(ax.figure)
    write_atomically(path, image.getvalue())


def format_criterion_label(fit: Fit) -> str:
    """Return the axis label for the criterion of `fit`."""
    names = {"aicc": "AICc", "adj_r2": "adjusted R2 as a criterion", "custom": "criterion"}
    return f"{names.get(fit.criterion, format_label(fit.criterion.upper()))} (lower is better)"


def format_label(name: object) -> str:
    """Return `name` as a truncated label, escaped so that Matplotlib does not parse mathtext."""
    text = " ".join(str(name).split())
    if len(text) > _MAX_LABEL_LENGTH:
        text = f"{text[: _MAX_LABEL_LENGTH // 2]}…{text[1 - _MAX_LABEL_LENGTH // 2 :]}"
    return text.replace("$", r"\$")
