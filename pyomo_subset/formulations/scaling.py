"""Keep a model's magnitudes within the numerical resolution of a solver.

Solver tolerances are absolute. At small magnitudes they accept infeasible points, which a refit
detects; at large magnitudes rounding error cuts off feasible points, which cannot be detected.
"""

import math
from dataclasses import replace

from pyomo_subset.formulations.scaled_problem import ScaledProblem
from pyomo_subset.formulations.trimmed.model import ScaledRows

# Limits on the scaled RSS above the full model's: for candidate fits, and for the empty model.
_MAX_RSS_RANGE, _MAX_EXPLAINED_SS = 1e3, 1e8
# In residual variances. Well above these limits, solvers occasionally report false optima.
_MAX_SIGNAL_RATIO, _MAX_TRADE_OFF_SIGNAL_RATIO = 1e13, 1e11
# The largest scaled RSS above the full model's at which a solver's bound is accepted.
_MAX_RELIABLE_RSS_RANGE = 1e6
# Added to the scaled limits, because a margin in criterion points is negligible after rescaling.
TRADE_OFF_SLACK = 1e-4


def rescale_for_trade_offs(scaled: ScaledProblem, max_rss: float) -> ScaledProblem:
    """Return `scaled` in units for a trade-off objective whose optimum has RSS up to `max_rss`."""
    rss_range = min(max_rss / scaled.variance - scaled.r0, scaled.explained_ss)
    factor = max(1.0, rss_range / _MAX_RSS_RANGE, scaled.explained_ss / _MAX_EXPLAINED_SS)
    sqrt_factor = math.sqrt(factor)
    return replace(
        scaled,
        variance=scaled.variance * factor,
        r=scaled.r / sqrt_factor,
        r0=scaled.r0 / factor,
        coef_units=scaled.coef_units * sqrt_factor,
    )


def rescale_rows_for_trade_offs(scaled: ScaledRows, max_rss: float) -> ScaledRows:
    """Return `scaled` rescaled as in `rescale_for_trade_offs`; unchanged if `max_rss` is `inf`."""
    sqrt_factor = math.sqrt(max_rss / scaled.sigma**2 / _MAX_RSS_RANGE)
    if not 1 < sqrt_factor < math.inf:
        return scaled
    rescaled_fields = {
        "sigma": scaled.sigma * sqrt_factor,
        "coef_units": scaled.coef_units * sqrt_factor,
    }
    return replace(scaled, b=scaled.b / sqrt_factor, **rescaled_fields)


def is_numerically_resolvable(scaled: ScaledProblem, max_rss: float, has_trade_off: bool) -> bool:
    """Return whether some scale resolves both the signal and RSS differences up to `max_rss`."""
    max_ratio = _MAX_TRADE_OFF_SIGNAL_RATIO if has_trade_off else _MAX_SIGNAL_RATIO
    # With a known variance, smaller differences than that do not matter, even at an exact fit.
    resolution = max(max_rss / scaled.problem.design.n, scaled.problem.variance or 0.0)
    return scaled.explained_ss * scaled.variance <= max_ratio * resolution


def is_within_reliable_range(scaled: ScaledProblem, max_rss: float) -> bool:
    """Return whether the units of `scaled` are numerically reliable for an RSS up to `max_rss`."""
    return max_rss / scaled.variance - scaled.r0 <= _MAX_RELIABLE_RSS_RANGE
