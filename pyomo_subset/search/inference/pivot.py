"""The distribution of an estimate, truncated to the region where its model is selected.

A position is a distance from the observed estimate, in standard errors. Masses are logarithms.
"""

from dataclasses import dataclass
from functools import cache
from math import copysign, exp, expm1, inf, log, log1p, sqrt

from scipy.optimize import brentq
from scipy.special.cython_special import betaln, log_ndtr, stdtr

Interval = tuple[float, float]
# Beyond this many standard errors, differences of log probabilities lose their digits.
_MAX_POSITION = 1e6
# From here on, five terms of the series for Student's tail give twelve digits.
_MIN_SERIES_ARGUMENT = 30.0


@dataclass(frozen=True)
class Pivot:
    """The estimate's distribution function given its `mean`, which is uniform at the true mean.

    With a known variance the estimate is normal. Otherwise the variance is removed by conditioning
    on `(position - mean)^2 + RSS`, for the full model's RSS (Fithian, Sun and Taylor 2014). On that
    circle, `(position - mean) / sqrt(RSS / df)` has Student's distribution.

    A criterion compares a term's gain with the RSS, so a mean outside the region is selected more
    often if the RSS is small. The RSS is corrected by the factor `1 + bias_rate * distance^2`, for
    the mean's distance from the region, and at most by `1 + max_bias`.

    Attributes:
        degrees_of_freedom: The df of the variance; infinite if it is known.
    """

    degrees_of_freedom: float
    bias_rate: float = 0.0
    max_bias: float = 0.0

    def compute_log_masses(
        self, region: list[Interval], mean: float, intervals: list[Interval]
    ) -> list[float]:
        """Return the log probability of each of `intervals`, before truncation to `region`."""
        distance = min([max(lower - mean, mean - upper, 0.0) for lower, upper in region])
        variance = 1 + min(self.bias_rate * distance**2, self.max_bias)
        # The log probability beyond each end, on its side of the mean.
        tails, masses, df = {-inf: -inf, inf: -inf}, [], self.degrees_of_freedom
        for lower, upper in intervals:
            for end in (lower, upper):
                if end not in tails:
                    scale = variance + end * (2 * mean - end) / df
                    x = abs(end - mean) / sqrt(scale) if scale > 0 else inf
                    tails[end] = self._compute_log_tail(x) if x < inf else -inf
            near, far = tails[lower], tails[upper]
            if upper <= mean:
                near, far = far, near
            elif lower < mean:
                near = log1p(-exp(near))
            masses.append(near + log(-expm1(far - near)) if far < near else -inf)
        return masses

    def _compute_log_tail(self, x: float) -> float:
        """Return `log P(T > x)`. Far out it is `pdf (df + x^2) / (df x) 2F1(1/2, 1; c; -df/x^2)`,
        with `c = df/2 + 1`."""
        df = self.degrees_of_freedom
        if df == inf:
            return log_ndtr(-x)
        if x < _MIN_SERIES_ARGUMENT:
            return log(stdtr(float(df), -x))
        series = term = 1.0
        for index in range(4):
            term *= -(index + 0.5) * df / ((df / 2 + 1 + index) * x * x)
            series += term
        log_density = -(df - 1) / 2 * log1p(x * x / df) - betaln(df / 2, 0.5)
        return log_density + log(series / (x * sqrt(df)))

    def compute_side_masses(self, region: list[Interval], mean: float) -> tuple[float, float]:
        """Return the log probability of `region` below and above the observed estimate."""
        below = [(lower, upper if upper < 0 else 0.0) for lower, upper in region if lower < 0]
        above = [(lower if lower > 0 else 0.0, upper) for lower, upper in region if upper > 0]
        masses = self.compute_log_masses(region, mean, below + above)
        return _sum_logs(masses[: len(below)]), _sum_logs(masses[len(below) :])

    def compute_p_value(self, region: list[Interval], mean: float) -> float:
        """Return the equal-tailed p-value of `mean`; 1 if a tie puts the estimate at an end."""
        masses = self.compute_side_masses(region, mean)
        if min(masses) == -inf:
            return 1.0
        return 2 * exp(min(masses) - _sum_logs(list(masses)))

    def find_mean(self, region: list[Interval], log_odds: float) -> tuple[float, bool]:
        """Return the mean that gives `log_odds` of a smaller estimate, and whether there is one.

        If there is none, the result is the most distant mean that was tried.
        """

        @cache
        def compute_excess(mean: float) -> float:
            below, above = self.compute_side_masses(region, mean)
            excess = below - above - log_odds if below != above else -log_odds
            return min(max(excess, -1e300), 1e300)

        sign = copysign(1.0, compute_excess(0.0))
        near, far = 0.0, 3.0 * sign
        while compute_excess(far) * sign > 0:
            if abs(far) > _MAX_POSITION:
                return far, False
            near, far = far, 3 * far
        return brentq(compute_excess, near, far, xtol=1e-9, rtol=1e-10), True


def _sum_logs(logs: list[float]) -> float:
    total = -inf
    for value in logs:
        smaller, total = (value, total) if value < total else (total, value)
        if smaller > -inf:
            total += log1p(exp(smaller - total))
    return total
