"""The selection objective `n log(RSS/n) + penalty(size)`, or `RSS/variance + penalty(size)`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from pyomo_subset.data.input.response import validate_family

# Keeps the logarithm finite and its argument normal.
_MIN_RSS = 1e-305
# Outside this range, the ridge term or the data are lost in the other's rounding error.
_MIN_RIDGE, _MAX_RIDGE = 1e-10, 1e6


@dataclass(frozen=True)
class LossOptions:
    """The validated shared options that change the loss."""

    ridge: float = 0.0
    variance: float | None = None
    family: str | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "LossOptions":
        """Return `ridge`, `variance` and `family` from an entry point's shared `options`."""
        ridge, variance = options.get("ridge"), options.get("variance")
        if ridge is not None and not (
            _is_number(ridge) and (ridge == 0 or _MIN_RIDGE <= ridge <= _MAX_RIDGE)
        ):
            raise ValueError(
                f"ridge must be 0 or a number from {_MIN_RIDGE:g} to {_MAX_RIDGE:g}; got {ridge!r}."
            )
        if variance is not None and not (_is_number(variance) and 0 < variance < math.inf):
            raise ValueError(f"variance must be None or a positive number; got {variance!r}.")
        family = validate_family(options.get("family"))
        return cls(float(ridge or 0.0), None if variance is None else float(variance), family)

    def find_active_option(self) -> str | None:
        """Return the name of an option that differs from its default, if there is one."""
        return next((name for name, value in vars(self).items() if value), None)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def compute_log_loss(row_count: int, rss: Any, log: Callable[[Any], Any] | None = None) -> Any:
    """Return `n log(rss/n)`. A number gives `-inf` at 0; arrays and expressions pass a `log`."""
    if log is not None:
        return row_count * log(rss / row_count)
    return row_count * math.log(rss / row_count) if rss > 0 else -math.inf


def invert_log_loss(row_count: int, loss: Any) -> Any:
    """Return the RSS, a number or an array, at which `compute_log_loss` is `loss`."""
    with np.errstate(over="ignore"):
        return row_count * np.exp(loss / row_count)


def compute_loss(
    row_count: int, variance: float | None, rss: Any, log: Callable[[Any], Any] | None = None
) -> Any:
    """Return `rss / variance`, or `compute_log_loss` without a variance."""
    return rss / variance if variance else compute_log_loss(row_count, rss, log)


def invert_loss(row_count: int, variance: float | None, loss: Any) -> Any:
    """Return the RSS at which `compute_loss` is `loss`."""
    return loss * variance if variance else invert_log_loss(row_count, loss)


@dataclass(frozen=True, eq=False)
class SelectionObjective:
    """An information criterion for a fixed row count.

    Attributes:
        row_count: The n of the criterion.
        size_penalties: The penalty of each size from 0; infinite where the size is infeasible.
        exact_rss: An RSS at or below this is rounding error, and its logarithm is `-inf`.
        variance: If given, the loss is `RSS/variance` instead of `n log(RSS/n)`.
    """

    row_count: int
    size_penalties: np.ndarray
    exact_rss: float
    variance: float | None = None

    @cached_property
    def sizes(self) -> np.ndarray:
        """The feasible sizes, in ascending order."""
        return np.isfinite(self.size_penalties).nonzero()[0]

    @property
    def is_flat(self) -> bool:
        """Whether all feasible sizes have one penalty, so that only the RSS matters."""
        return bool(np.ptp(self.size_penalties[self.sizes]) == 0)

    def allows_size(self, size: int) -> bool:
        """Return whether `size` has a finite penalty."""
        return bool(self.size_penalties[size] < math.inf)

    @property
    def is_linear(self) -> bool:
        """Whether a linear function of the RSS and the penalty ranks the subsets."""
        return self.is_flat or self.variance is not None

    def compute_loss(self, rss: Any, log: Callable[[Any], Any] | None = None) -> Any:
        """Return the criterion without its penalty; arrays and expressions pass a `log`."""
        return compute_loss(self.row_count, self.variance, rss, log)

    def invert_loss(self, loss: Any) -> Any:
        """Return the RSS at which `compute_loss` is `loss`."""
        return invert_loss(self.row_count, self.variance, loss)

    def rescale(self, unit: float) -> "SelectionObjective":
        """Return the objective of `RSS / unit`, whose values omit `compute_rescaling_offset`."""
        variance = self.variance and self.variance / unit
        return replace(self, exact_rss=self.exact_rss / unit, variance=variance)

    def compute_rescaling_offset(self, unit: float) -> float:
        """Return the criterion minus that of `rescale(unit)`, at the same fit."""
        return 0.0 if self.variance else self.row_count * math.log(unit)

    def compute_value(self, rss: float, size: int) -> float:
        """Return the criterion at `rss` and `size`; `-inf` for the logarithm of an exact fit."""
        if self.variance:
            return rss / self.variance + float(self.size_penalties[size])
        if rss <= self.exact_rss:
            return -math.inf
        return compute_log_loss(self.row_count, rss) + float(self.size_penalties[size])

    def compute_values(self, rss_by_size: np.ndarray) -> np.ndarray:
        """Return `compute_value` at each size from 0; `inf` where the size is infeasible."""
        values = np.full(len(self.size_penalties), math.inf)
        rss = rss_by_size[self.sizes]
        if self.variance:
            losses = rss / self.variance
        else:
            losses = compute_log_loss(self.row_count, np.maximum(rss, _MIN_RSS), np.log)
            losses[rss <= self.exact_rss] = -math.inf
        values[self.sizes] = losses + self.size_penalties[self.sizes]
        return values

    def compute_loss_cutoffs(self, value: float, max_rss: float = math.inf) -> np.ndarray:
        """Return by size the largest RSS within `value` and `max_rss`; `-inf` if infeasible."""
        cutoffs = np.full(len(self.size_penalties), -math.inf)
        losses = value - self.size_penalties[self.sizes]
        if self.variance:
            rss = np.where(losses >= 0, losses * self.variance, -math.inf)
        else:
            rss = invert_log_loss(self.row_count, losses)
        cutoffs[self.sizes] = np.minimum(rss, max_rss)
        return cutoffs

    def compute_log_penalties(self, rss: float, size: int) -> np.ndarray:
        """Return penalties on `log RSS` for the feasible sizes, the least of which is 0.

        With a variance, they agree with the criterion on which subsets beat `rss` at `size`.
        """
        penalties = self.size_penalties[self.sizes]
        if self.variance:
            reference = self.size_penalties[max(size, self.sizes[0])]
            reference = reference if reference < math.inf else penalties.min()
            cutoffs = rss / self.variance + reference - penalties
            log_cutoffs = np.log(np.maximum(cutoffs, 1e-20 * cutoffs.max() + _MIN_RSS))
            return log_cutoffs.max() - log_cutoffs
        return (penalties - penalties.min()) / self.row_count
