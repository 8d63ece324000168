"""Polynomial and spline bases: Formulaic's values on numbers, and equal Pyomo expressions."""

import inspect
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from pyomo_subset.data.input.limits import MAX_BASIS_COLUMNS
from pyomo_subset.data.transforms.operations import (
    DiscontinuityError,
    apply_function,
    apply_operator,
    compute_range,
    is_symbolic,
)

BASES = ("poly", "bs", "ns", "cr", "cc")
_CONTINUITY_TOLERANCE = 1e-7
_MAX_PERIOD_COUNT = 10
# Interval arithmetic may round a bound past the fitted range by this fraction of its width.
_RANGE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class _PolynomialPiece:
    """A polynomial per column on [lower, upper]: `coefficients[j, column]` multiplies u^j.

    u = (2x - lower - upper) / (upper - lower) runs from -1 to 1.
    """

    lower: float
    upper: float
    coefficients: np.ndarray

    def evaluate_at(self, u: Any) -> np.ndarray:
        return np.polynomial.polynomial.polyval(u, self.coefficients)

    def scale_input(self, x: Any) -> Any:
        return (x - self.lower) * (2 / (self.upper - self.lower)) - 1

    def differentiate(self) -> "_PolynomialPiece":
        scale = 2 / (self.upper - self.lower)
        return replace(
            self, coefficients=np.polynomial.polynomial.polyder(self.coefficients, scl=scale)
        )

    def shift(self, offset: float) -> "_PolynomialPiece":
        return replace(self, lower=self.lower + offset, upper=self.upper + offset)


@dataclass(frozen=True, eq=False)
class FunctionBasis:
    """One of `BASES` with its constant options. The first evaluation stores knots in `state`."""

    name: str
    args: Sequence[Any]
    keywords: dict[str, Any]
    state: dict[str, Any] = field(default_factory=dict)

    def evaluate(self, x: np.ndarray, **overrides: Any) -> np.ndarray:
        """Return the basis at the values `x`, as a matrix with one row per value."""
        options, state = self._bind_options() | overrides, dict(self.state)
        if options.get("extrapolation") == "raise":
            self._check_range(np.nanmin(x), np.nanmax(x))
        if state.get("constraints") is not None:
            state["constraints"] = np.array(state["constraints"])
        basis = _convert_to_matrix(self._get_transform()(x, **options | {"_state": state}))
        if not self.state:
            # A raw polynomial learns nothing.
            self.state.update({k: _convert_state(v) for k, v in state.items()}, is_fitted=True)
        return basis

    def compute_width(self) -> int:
        """Return the column count of a fitted basis; raise if `state` is invalid."""
        is_raw = self.name == "poly" and self._bind_options()["raw"]
        names = ("alpha", "norms2") if self.name == "poly" else ("knots",)
        for name in () if is_raw else names:
            if len(self.state[name]) > 4 * MAX_BASIS_COLUMNS:
                raise ValueError(f"{name} is too long")
            self.state[name] = [float(value) for value in self.state[name]]
        bounds = ("lower_bound", "upper_bound") if self.name != "poly" else ()
        x = sum(self.state[name] / 2 for name in bounds)
        with np.errstate(all="ignore"):
            return self.evaluate(np.array([float(x)])).shape[1]

    def _check_range(self, minimum: float, maximum: float, tolerance: float = 0.0) -> None:
        """Raise ValueError if the inputs leave the range of the fitted spline."""
        if "knots" not in self.state:
            return
        lower, upper = self.state["lower_bound"], self.state["upper_bound"]
        margin = tolerance * (upper - lower)
        if minimum < lower - margin or maximum > upper + margin:
            raise ValueError(
                f"its input reaches {minimum if minimum < lower - margin else maximum}, outside "
                f"the spline's range from {lower} to {upper}. Keep the input, or the bounds of its "
                "variables, in that range. Or fit again with ns(), which is linear outside it, or "
                "with extrapolation='clip' or 'extend'."
            )

    def build_expressions(self, x: Any) -> list[Any]:
        """Return the columns of the fitted basis as expressions in the Pyomo expression `x`."""
        options = self._bind_options()
        if self.name != "poly":
            x, bounds = self._reduce_to_period(x)
            return _join_pieces(x, *self._find_pieces(*bounds))
        degrees = range(1, options["degree"] + 1)
        return [
            apply_operator(operator.pow, x, k)
            if options["raw"]
            else self._build_polynomial(x, k)[0]
            for k in degrees
        ]

    def differentiate(self, x: Any) -> list[Any]:
        """Return each column's derivative at `x`: numbers, or one Pyomo expression."""
        options = self._bind_options()
        if self.name == "poly":
            degrees = range(1, options["degree"] + 1)
            return [
                k * x ** (k - 1) if options["raw"] else self._build_polynomial(x, k)[1]
                for k in degrees
            ]
        if not is_symbolic(x):
            derivatives = self._differentiate_spline(np.atleast_1d(x))
            return list(derivatives.T if np.ndim(x) else derivatives[0])
        x, bounds = self._reduce_to_period(x)
        pieces, is_clipped = self._find_pieces(*bounds)
        if is_clipped or options.get("degree", 3) < 2:
            raise DiscontinuityError("its derivative is discontinuous at a knot")
        pieces = [piece.differentiate() for piece in pieces]
        _check_continuity(pieces, "its derivative")
        return _join_pieces(x, pieces, False)

    def _get_transform(self) -> Any:
        from formulaic.transforms import TRANSFORMS

        return _evaluate_natural_spline if self.name == "ns" else TRANSFORMS[self.name]

    def _bind_options(self) -> dict[str, Any]:
        bound_arguments = inspect.signature(self._get_transform()).bind(
            None, *self.args, **self.keywords
        )
        bound_arguments.apply_defaults()
        return {name: value for name, value in bound_arguments.arguments.items() if name != "x"}

    def _build_polynomial(self, x: Any, degree: int) -> tuple[Any, Any]:
        """Return the orthonormal polynomial `prod((x - r_i) / b_i) / sqrt(N_0)` and its derivative.

        N_i is the squared norm of the monic polynomial of degree i, and b_i = sqrt(N_i / N_(i-1)).
        The roots r_i are the eigenvalues of the Jacobi matrix, whose off-diagonal is b. The
        three-term recurrence would give an expression tree of exponential size.
        """
        norms = np.sqrt([self.state["norms2"][k] for k in range(degree + 1)])
        ratios = norms[1:] / norms[:-1]
        jacobi = np.diag([self.state["alpha"][k] for k in range(degree)]) + np.diag(ratios[:-1], -1)
        value, derivative = 1 / float(norms[0]), 0.0
        for root, ratio in zip(np.linalg.eigvalsh(jacobi).tolist(), ratios.tolist(), strict=True):
            factor = (x - root) / ratio
            value, derivative = value * factor, derivative * factor + value / ratio
        return value, derivative

    def _reduce_to_period(self, x: Any) -> tuple[Any, tuple[float, float]]:
        """Return `x` and its range, modulo the period if a cyclic spline would have many pieces."""
        minimum, maximum = compute_range(x)
        if self.name == "cc" and self._bind_options()["extrapolation"] == "extend":
            lower, upper = min(self.state["knots"]), max(self.state["knots"])
            if not maximum - minimum <= _MAX_PERIOD_COUNT * (upper - lower):
                return lower + apply_operator(operator.mod, x - lower, upper - lower), (
                    lower,
                    upper,
                )
        return x, (minimum, maximum)

    def _find_pieces(self, minimum: float, maximum: float) -> tuple[list[_PolynomialPiece], bool]:
        """Return the spline on [`minimum`, `maximum`], and whether its input is clipped there."""
        options, knots = self._bind_options(), np.unique(self.state["knots"]).tolist()
        degree, extrapolation = options.get("degree", 3), options["extrapolation"]
        lower, upper = knots[0], knots[-1]
        if lower == upper:
            raise DiscontinuityError("its knots are all equal")
        pieces = [self._interpolate_piece(*interval, degree) for interval in pairwise(knots)]
        is_outside = minimum < lower or maximum > upper
        if extrapolation in ("raise", "na"):
            self._check_range(minimum, maximum, _RANGE_TOLERANCE)
        if is_outside and extrapolation == "zero":
            raise DiscontinuityError(f"it is discontinuous at the ends of [{lower}, {upper}]")
        if is_outside and extrapolation == "extend" and self.name == "cc":
            period = upper - lower
            first, last = (math.floor((bound - lower) / period) for bound in (minimum, maximum))
            pieces = [piece.shift(k * period) for k in range(first, last + 1) for piece in pieces]
            pieces = [p for p in pieces if p.lower <= maximum and p.upper >= minimum] or pieces
        elif is_outside and extrapolation == "extend":
            # A natural spline is linear outside its knots.
            outer_degree = 1 if self.name in ("ns", "cr") else degree
            pieces.insert(0, self._interpolate_piece(2 * lower - knots[1], lower, outer_degree))
            pieces.append(self._interpolate_piece(upper, 2 * upper - knots[-2], outer_degree))
        _check_continuity(pieces, "it")
        return pieces, is_outside and extrapolation == "clip"

    def _differentiate_spline(self, x: np.ndarray) -> np.ndarray:
        """Return the derivatives with one row per value; at a knot, those of one adjacent piece."""
        lower, upper = min(self.state["knots"]), max(self.state["knots"])
        is_extended = self._bind_options()["extrapolation"] == "extend"
        if is_extended and self.name == "cc":
            x = np.where((x < lower) | (x > upper), lower + (x - lower) % (upper - lower), x)
        is_inside = (lower <= x) & (x <= upper)
        needs_outer_pieces = is_extended and self.name != "cc" and not is_inside.all()
        bounds = (-math.inf, math.inf) if needs_outer_pieces else (lower, upper)
        pieces, _ = self._find_pieces(*bounds)
        piece_indexes = np.searchsorted([piece.lower for piece in pieces[1:]], x, side="right")
        derivatives = np.zeros((len(x), pieces[0].coefficients.shape[1]))
        for index, piece in enumerate(pieces):
            rows = (piece_indexes == index) & (is_inside | is_extended)
            derivatives[rows] = piece.differentiate().evaluate_at(piece.scale_input(x[rows])).T
        return derivatives

    def _interpolate_piece(self, lower: float, upper: float, degree: int) -> _PolynomialPiece:
        x = lower + (np.polynomial.chebyshev.chebpts1(degree + 1) + 1) * ((upper - lower) / 2)
        u = (x - lower) * (2 / (upper - lower)) - 1
        values = self.evaluate(x, extrapolation="extend")
        vandermonde = np.vander(u, increasing=True)
        return _PolynomialPiece(lower, upper, np.linalg.lstsq(vandermonde, values, rcond=None)[0])


def _evaluate_natural_spline(
    x: np.ndarray,
    df: int | None = None,
    knots: Any = None,
    intercept: bool = False,
    boundary_knots: Any = None,
    extrapolation: str = "extend",
    *,
    _state: Any = None,
) -> np.ndarray:
    """Return a basis with the span of R's `ns`: column j is 1 at knot j, and 0 at the others.

    Without `intercept`, it omits the first knot's column. The knots are quantiles of `x`, where
    those of `cr` are quantiles of its distinct values.
    """
    from formulaic.transforms import TRANSFORMS

    options: dict[str, Any] = {}
    if not _state:
        if df is not None and knots is not None:
            raise ValueError("give df or knots, not both.")
        lower, upper = (x.min(), x.max()) if boundary_knots is None else sorted(boundary_knots)
        if knots is None:
            interval_count = 1 if df is None else df - bool(intercept)
            if not isinstance(interval_count, int) or interval_count < 1:
                raise ValueError(f"df must be an integer from {1 + bool(intercept)}; got {df!r}.")
            probabilities = np.linspace(0, 1, interval_count + 1)[1:-1]
            knots = np.quantile(x[(lower <= x) & (x <= upper)], probabilities)
        all_knots = np.hstack([lower, np.sort(np.atleast_1d(knots)), upper]).astype(float)
        if not (np.diff(all_knots) > 0).all():
            raise ValueError(
                f"its knots must increase, but they are {all_knots.tolist()}. Reduce df, or give "
                "distinct knots inside the input's range."
            )
        options = {"knots": all_knots[1:-1], "lower_bound": lower, "upper_bound": upper}
    # Formulaic's natural spline needs an inner knot; without one, the span is that of a line.
    is_line = len(np.unique(_state["knots"] if _state else all_knots)) == 2
    options |= {"degree": 1, "include_intercept": True} if is_line else {}
    transform = TRANSFORMS["bs" if is_line else "cr"]
    basis = transform(x, **options, extrapolation=extrapolation, _state=_state)
    return _convert_to_matrix(basis)[:, 0 if intercept else 1 :]


def _convert_to_matrix(basis: Any) -> np.ndarray:
    basis = getattr(basis, "__wrapped__", basis)
    return np.column_stack(list(basis.values())) if isinstance(basis, dict) else basis


def _convert_state(value: Any) -> Any:
    """Return a value that Formulaic learned in built-in types; a dict by degree becomes a list."""
    values = [value[degree] for degree in sorted(value)] if isinstance(value, dict) else value
    return np.asarray(values).tolist()


def _join_pieces(x: Any, pieces: list[_PolynomialPiece], is_clipped: bool) -> list[Any]:
    """Return `P_0(u_0) + sum over i > 0 of (P_i(u_i) - P_i(-1))` for each column.

    P_i is the polynomial between two knots, and u_i is x scaled and clipped to that interval.
    Unlike truncated powers, these terms do not cancel when the knots are uneven.
    """
    columns: list[Any] = pieces[0].evaluate_at(-1).tolist()
    for piece in pieces:
        u = piece.scale_input(x)
        is_clipped_below = piece is not pieces[0] or is_clipped
        is_clipped_above = piece is not pieces[-1] or is_clipped
        if is_clipped_below or is_clipped_above:
            lower_distance = apply_function("abs", u + 1) if is_clipped_below else u + 1
            upper_distance = apply_function("abs", u - 1) if is_clipped_above else 1 - u
            u = (lower_distance - upper_distance) / 2
        # The columns share these powers, so a solver merges them into one polynomial per piece.
        increments = [u**k - (-1) ** k for k in range(1, len(piece.coefficients))]
        for index in np.flatnonzero(piece.coefficients[1:].any(axis=0)):
            coefficients = piece.coefficients[1:, index].tolist()
            columns[index] = columns[index] + sum(map(operator.mul, coefficients, increments))
    return columns


def _check_continuity(pieces: list[_PolynomialPiece], subject: str) -> None:
    scale = max(np.abs(piece.coefficients).max() for piece in pieces)
    for left, right in pairwise(pieces):
        jumps = left.evaluate_at(1) - right.evaluate_at(-1)
        if not np.abs(jumps).max() <= _CONTINUITY_TOLERANCE * scale:
            raise DiscontinuityError(f"{subject} is discontinuous at the knot {left.upper}")
