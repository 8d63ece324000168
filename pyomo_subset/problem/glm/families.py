"""The binomial and Poisson families with their canonical links, on arrays of rows."""

from abc import ABC, abstractmethod

import numpy as np


class Family(ABC):
    """A distribution of the response y, given the linear predictor eta."""

    name: str

    @abstractmethod
    def compute_mean(self, eta: np.ndarray) -> np.ndarray:
        """Return the mean at `eta`, which may be infinite."""

    @abstractmethod
    def compute_link(self, mean: np.ndarray) -> np.ndarray:
        """Return the eta at which `compute_mean` is `mean`."""

    @abstractmethod
    def compute_deviances(self, y: np.ndarray, eta: np.ndarray) -> np.ndarray:
        """Return each row's unit deviance at a finite `eta`."""

    @abstractmethod
    def compute_derivatives(self, y: np.ndarray, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `y - mean` and the variance: the deviance's derivatives, over -2 and 2."""

    @abstractmethod
    def find_boundary_signs(self, y: np.ndarray) -> np.ndarray:
        """Return the sign of the infinite eta that fits each `y` exactly; 0 if it is finite."""


class _Binomial(Family):
    name = "binomial"

    def compute_mean(self, eta: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return 1 / (1 + np.exp(-eta))

    def compute_link(self, mean: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(mean) - np.log1p(-mean)

    def compute_deviances(self, y: np.ndarray, eta: np.ndarray) -> np.ndarray:
        losses = np.log1p(np.exp(-np.abs(eta))) + ((eta > 0) - y) * eta
        if (is_interior := (y > 0) & (y < 1)).any():
            share = y[is_interior]
            losses[is_interior] += share * np.log(share) + (1 - share) * np.log1p(-share)
        return 2 * losses

    def compute_derivatives(self, y: np.ndarray, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tail = self.compute_mean(-np.abs(eta))
        return y - ~np.signbit(eta) + np.copysign(tail, eta), tail * (1 - tail)

    def find_boundary_signs(self, y: np.ndarray) -> np.ndarray:
        return (y == 1).astype(float) - (y == 0)


class _Poisson(Family):
    name = "poisson"

    def compute_mean(self, eta: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.exp(eta)

    def compute_link(self, mean: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(mean)

    def compute_deviances(self, y: np.ndarray, eta: np.ndarray) -> np.ndarray:
        # In the ratio of the mean to y, large counts suffer no cancellation.
        scale = y + (y == 0)
        log_ratio = eta - np.log(scale)
        with np.errstate(over="ignore", invalid="ignore"):
            return 2 * np.where(y > 0, y * (np.expm1(log_ratio) - log_ratio), np.exp(eta))

    def compute_derivatives(self, y: np.ndarray, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = self.compute_mean(eta)
        return y - mean, mean

    def find_boundary_signs(self, y: np.ndarray) -> np.ndarray:
        return -(y == 0).astype(float)


FAMILIES: dict[str, Family] = {family.name: family for family in (_Binomial(), _Poisson())}
