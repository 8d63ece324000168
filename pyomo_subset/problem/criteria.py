"""The penalties of `n log(RSS/n) + penalty(k)` or `RSS/variance + penalty(k)`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import log

import numpy as np

from pyomo_subset.errors import create_unknown_name_error

CriterionLike = str | Callable[[int], float] | Sequence[float] | Mapping[int, float] | np.ndarray


@dataclass(frozen=True)
class _ModelDimensions:
    """n rows, p candidate columns, sizes k, and m = k plus the intercept."""

    n: int
    p: int
    k: np.ndarray
    m: np.ndarray


def _compute_aic_penalty(dims: _ModelDimensions) -> np.ndarray:
    return 2.0 * dims.k


def _compute_bic_penalty(dims: _ModelDimensions) -> np.ndarray:
    return log(dims.n) * dims.k


def _compute_aicc_penalty(dims: _ModelDimensions) -> np.ndarray:
    return _compute_aic_penalty(dims) + 2 * (dims.m + 1) * (dims.m + 2) / (dims.n - dims.m - 2)


def _compute_glm_aicc_penalty(dims: _ModelDimensions) -> np.ndarray:
    """Return the form without an estimated variance among the parameters."""
    return _compute_aic_penalty(dims) + 2 * dims.m * (dims.m + 1) / (dims.n - dims.m - 1)


def _compute_hq_penalty(dims: _ModelDimensions) -> np.ndarray:
    return 2 * log(log(dims.n)) * dims.k


def _compute_adj_r2_penalty(dims: _ModelDimensions) -> np.ndarray:
    return -dims.n * np.log1p(-dims.m / dims.n)


def _compute_ric_penalty(dims: _ModelDimensions) -> np.ndarray:
    """Return Leng's form, which `docs/criteria.md` derives."""
    return _compute_adj_r2_penalty(dims) + dims.m + 4 * (dims.m + 1) / (dims.n - dims.m - 2)


def _compute_ebic_penalty(dims: _ModelDimensions) -> np.ndarray:
    from scipy.special import gammaln

    log_subset_counts = gammaln(dims.p + 1) - gammaln(dims.k + 1) - gammaln(dims.p - dims.k + 1)
    return _compute_bic_penalty(dims) + 2 * log_subset_counts


def _compute_cp_penalty(dims: _ModelDimensions) -> np.ndarray:
    return 2.0 * dims.m - dims.n


# Each criterion's penalty function, and its minimum residual degrees of freedom.
_PENALTIES: dict[str, tuple[Callable[[_ModelDimensions], np.ndarray], float]] = {
    "aic": (_compute_aic_penalty, -np.inf),
    "bic": (_compute_bic_penalty, -np.inf),
    "aicc": (_compute_aicc_penalty, 3),
    "hq": (_compute_hq_penalty, -np.inf),
    "ric": (_compute_ric_penalty, 3),
    "adj_r2": (_compute_adj_r2_penalty, 1),
    "ebic": (_compute_ebic_penalty, -np.inf),
    "cp": (_compute_cp_penalty, -np.inf),
}
_GLM_PENALTIES = {name: _PENALTIES[name] for name in ("aic", "bic", "hq", "ebic")} | {
    "aicc": (_compute_glm_aicc_penalty, 2)
}
ALL_CRITERIA = tuple(_PENALTIES)
# The criteria that need no error variance.
CRITERIA = tuple(name for name in ALL_CRITERIA if name != "cp")


def get_criterion_name(criterion: CriterionLike, allows_cp: bool = False) -> str:
    """Return the criterion's name in `ALL_CRITERIA`, or "custom" for a user-defined penalty.

    Only a caller that applies an error variance may set `allows_cp`.
    """
    if not isinstance(criterion, str):
        return "custom"
    if criterion.lower() not in _PENALTIES:
        raise create_unknown_name_error("criterion", criterion, ALL_CRITERIA)
    if criterion.lower() == "cp" and not allows_cp:
        raise create_unsupported_loss_error("criterion='cp'")
    return criterion.lower()


def create_unsupported_loss_error(option: str) -> ValueError:
    """Return the error of a trimmed regression for `ridge`, `variance`, `family` or Cp."""
    return ValueError(
        f"{option} is not supported in a trimmed regression. Remove it, or fit all rows with "
        "best_subset or criterion_block."
    )


def compute_size_penalties(
    criterion: CriterionLike,
    row_count: int,
    column_count: int,
    intercept: bool,
    max_size: int,
    has_variance: bool = False,
    family: str | None = None,
) -> np.ndarray:
    """Return the penalties of sizes 0 to `max_size` (at most p); `inf` where undefined."""
    if not isinstance(criterion, str):
        return _evaluate_custom_penalty(criterion, max_size)
    name, table = (
        get_criterion_name(criterion, has_variance),
        _GLM_PENALTIES if family else _PENALTIES,
    )
    if name not in table:
        raise ValueError(
            f"criterion={name!r} is defined for least squares only. With family={family!r}, "
            f"choose from {', '.join(table)}, or give a penalty per size."
        )
    compute_penalty, min_residual_df = table[name]
    k = np.arange(int(min(max_size, row_count - intercept - min_residual_df)) + 1)
    penalties = np.full(max_size + 1, np.inf)
    penalties[k] = compute_penalty(_ModelDimensions(row_count, column_count, k, k + intercept))
    return penalties


def _evaluate_custom_penalty(criterion: object, max_size: int) -> np.ndarray:
    sizes = range(max_size + 1)
    if callable(criterion):
        values = [criterion(size) for size in sizes]
    elif isinstance(criterion, Mapping):
        values = [criterion.get(size, np.inf) for size in sizes]
    elif isinstance(criterion, Sequence | np.ndarray):
        values = list(criterion)[: max_size + 1]
    else:
        raise TypeError(
            f"criterion must be one of {', '.join(ALL_CRITERIA)}, or a penalty per size as a "
            f"function, list or dict; got {criterion!r}."
        )
    if len(values) <= max_size:
        raise ValueError(
            f"criterion has {len(values)} penalties; give one for each size from 0 to {max_size}, "
            "or lower max_size."
        )
    for size, value in enumerate(values):
        if not (isinstance(value, int | float | np.number) and value > -np.inf):
            raise ValueError(
                f"The penalty of size {size} is {value!r}; give a number, or inf to forbid a size."
            )
    return np.array(values, dtype=float)
