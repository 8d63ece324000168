"""The formulations on scaled, QR-compressed data, with one object per formulation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pyomo_subset.formulations import losses, residuals
from pyomo_subset.formulations.components import FormulationComponents, build_weighted_sum
from pyomo_subset.formulations.losses import LossTransform
from pyomo_subset.formulations.residuals import build_squared_norm
from pyomo_subset.formulations.scaled_problem import ScaledProblem
from pyomo_subset.formulations.size import add_penalty, add_size_indicators


class LossContext(NamedTuple):
    """The inputs for building a loss expression.

    Attributes:
        sizes: The sizes that remain after presolve.
        max_norms: The largest `|e|**2` at each of `sizes`.
        base_penalty: The penalty at which the loss is `|e|**2` itself.
        sos1_size: Whether the size indicators form an SOS1 set.
    """

    scaled: ScaledProblem
    sizes: np.ndarray
    max_norms: np.ndarray
    base_penalty: float
    sos1_size: bool

    @property
    def penalties(self) -> np.ndarray:
        """The penalty of each of `sizes`."""
        return self.scaled.problem.objective.size_penalties[self.sizes]

    def create_transform(self, offset: float, is_logarithmic: bool = False) -> LossTransform:
        """Return the transform of a loss in these units."""
        problem, unit = self.scaled.problem, self.scaled.variance
        return LossTransform(
            problem.design.n, unit, self.base_penalty, offset, is_logarithmic, problem.variance
        )

    def add_linear_penalty(self, components: FormulationComponents) -> Any:
        """Return the penalty of a linear objective in the units of q; 0 if it is flat."""
        penalties = self.penalties - self.base_penalty
        penalty = add_penalty(components, components.block, self.sizes, penalties, self.sos1_size)
        objective = self.scaled.objective
        return 0 if objective.is_flat else objective.variance * penalty


class WorkingLoss(NamedTuple):
    """The objective of the working model in one round.

    Attributes:
        convert_bound: Maps a lower bound on `expression` to one in criterion points.
        slope: The approximate increase of `expression` per criterion point.
        is_approximate: Whether a further round, from a better incumbent, tightens the bound.
    """

    expression: Any
    convert_bound: Callable[[float], float]
    slope: float = 1.0
    is_approximate: bool = False


@dataclass(frozen=True)
class Formulation:
    """A formulation of the criterion. By default `q >= |e|**2`, and q is disaggregated by size.

    Attributes:
        degree: The degree of its expressions; None if it has a logarithm.
        link: The default link of a Block.
        requires_least_squares: Whether it is valid only for least-squares coefficients.
        is_iterative: Whether it approximates `|e|**2`, so that it needs several rounds.
        needs_residual_norm: Whether the loss that `solve` minimises is written over q.
        uses_rows: Whether it has a residual for each observation.
        fallback: The formulation to use where this one is invalid or numerically unstable.
    """

    name: str
    degree: int | None = 2
    link: str = "sos1"
    requires_least_squares: bool = False
    is_iterative: bool = False
    needs_residual_norm: bool = True
    uses_rows: bool = False
    fallback: "Formulation | None" = None

    def assumes_least_squares(self, is_linear: bool) -> bool:
        """Return whether a Block that holds it is valid only for least-squares coefficients."""
        return self.requires_least_squares

    def add_residual_norm(
        self,
        components: FormulationComponents,
        scaled: ScaledProblem,
        max_norm: float,
        visited_residuals: Sequence[np.ndarray] = (),
        max_gradient: float = np.inf,
    ) -> None:
        """Declare q, which represents `|e|**2` and is at most `max_norm`."""
        residuals.add_epigraph(components, max_norm)

    def add_block_loss(
        self, components: FormulationComponents, context: LossContext
    ) -> tuple[Any, LossTransform]:
        """Return the loss of a Block that holds this formulation, and its transform."""
        self.add_residual_norm(components, context.scaled, float(context.max_norms.max()))
        return self.add_loss(components, context)

    def add_working_loss(
        self, components: FormulationComponents, context: LossContext
    ) -> WorkingLoss:
        """Return the loss for one round of `solve`, which has declared q if it is needed."""
        expression, transform = self.add_loss(components, context)
        slope = min(context.scaled.objective.variance or 1.0, 1.0)
        return WorkingLoss(expression, transform.convert_to_criterion, slope)

    def add_loss(
        self, components: FormulationComponents, context: LossContext
    ) -> tuple[Any, LossTransform]:
        """Return a loss that is exact in one model, and its transform; q is declared if needed."""
        block, sizes, r0 = components.block, context.sizes, context.scaled.r0
        transform = context.create_transform(r0)
        if context.scaled.problem.objective.is_linear:
            penalty = context.add_linear_penalty(components)
            if components.residual_norm is None:
                residuals.add_epigraph(components)
            return components.residual_norm + penalty, transform
        add_size_indicators(components, block, sizes, context.sos1_size)
        weights = transform.compute_weights(context.penalties)
        return self._add_weighted_loss(components, context, weights), transform

    def _add_weighted_loss(
        self, components: FormulationComponents, context: LossContext, weights: np.ndarray
    ) -> Any:
        return losses.add_disaggregated_loss(
            components, weights, context.scaled.r0, context.max_norms
        )


class ConicFormulation(Formulation):
    """`min f + r0 sum (1/g_k - 1) w_k` with `|e|**2 <= f g`."""

    def add_block_loss(
        self, components: FormulationComponents, context: LossContext
    ) -> tuple[Any, LossTransform]:
        return self.add_loss(components, context)

    def _add_weighted_loss(
        self, components: FormulationComponents, context: LossContext, weights: np.ndarray
    ) -> Any:
        return losses.add_cone(components, weights, context.scaled.r0)


class LogFormulation(Formulation):
    """`min n log(r0 + q) + penalty(k)`."""

    def add_loss(
        self, components: FormulationComponents, context: LossContext
    ) -> tuple[Any, LossTransform]:
        if context.scaled.problem.objective.is_linear:
            return super().add_loss(components, context)
        penalties = context.penalties - context.base_penalty
        penalty = add_penalty(
            components, components.block, context.sizes, penalties, context.sos1_size
        )
        loss = losses.build_log_loss(components, context.scaled) + penalty
        return loss, context.create_transform(0.0, is_logarithmic=True)


class QuadraticFormulation(Formulation):
    """Dinkelbach's method: `min r0 + |e|**2 - t sum g_k w_k`, for the incumbent's ratio t."""

    def assumes_least_squares(self, is_linear: bool) -> bool:
        return not is_linear

    def add_block_loss(
        self, components: FormulationComponents, context: LossContext
    ) -> tuple[Any, LossTransform]:
        if not context.scaled.problem.objective.is_linear:
            self.add_residual_norm(components, context.scaled, float(context.max_norms.max()))
        return self.add_loss(components, context)

    def add_loss(
        self, components: FormulationComponents, context: LossContext
    ) -> tuple[Any, LossTransform]:
        if not context.scaled.problem.objective.is_linear:
            return super().add_loss(components, context)  # One model has no rounds.
        loss = build_squared_norm(components)
        if not context.scaled.objective.is_flat:
            loss += context.add_linear_penalty(components)
        return loss, context.create_transform(context.scaled.r0)

    def add_working_loss(
        self, components: FormulationComponents, context: LossContext
    ) -> WorkingLoss:
        if context.scaled.problem.variance:
            return super().add_working_loss(components, context)
        # The scale makes t equal n, so a solution with RSS - n g < 0 improves the incumbent.
        transform = context.create_transform(0.0)
        n, weights = transform.row_count, transform.compute_weights(context.penalties)
        indicators = add_size_indicators(
            components, components.block, context.sizes, context.sos1_size
        )
        penalty = build_weighted_sum(context.scaled.r0 - n * weights, indicators)

        def convert_bound(bound: float) -> float:
            ratio = n + bound / (weights.min() if bound < 0 else weights.max())
            return transform.convert_to_criterion(ratio)

        loss = build_squared_norm(components) + penalty
        return WorkingLoss(loss, convert_bound, min(float(weights.min()), 1.0), len(weights) > 1)


class TangentFormulation(Formulation):
    """q bounded below by tangents: with the normal equations, or refined iteratively."""

    def add_residual_norm(
        self,
        components: FormulationComponents,
        scaled: ScaledProblem,
        max_norm: float,
        visited_residuals: Sequence[np.ndarray] = (),
        max_gradient: float = np.inf,
    ) -> None:
        if self.is_iterative:
            residuals.add_tangents(components, max_norm, residuals.FINE_GRID, visited_residuals)
        else:
            residuals.add_tangents(components, max_norm, residuals.COARSE_GRID)
            residuals.add_normal_equations(components, scaled, max_norm, max_gradient)


class PolyhedralFormulation(Formulation):
    """q bounded below by a polyhedron that is accurate enough for one round."""

    def add_residual_norm(
        self,
        components: FormulationComponents,
        scaled: ScaledProblem,
        max_norm: float,
        visited_residuals: Sequence[np.ndarray] = (),
        max_gradient: float = np.inf,
    ) -> None:
        residuals.add_polyhedral_epigraph(components, max_norm)


CONIC = ConicFormulation("conic", needs_residual_norm=False)
LOG = LogFormulation("log", degree=None, fallback=CONIC)
QUADRATIC = QuadraticFormulation("quadratic", needs_residual_norm=False)
OUTER = TangentFormulation("outer", degree=1, link="big_m", is_iterative=True)
# What replaces OUTER where no later round follows.
POLYHEDRAL = PolyhedralFormulation("outer", degree=1, link="big_m")
LINEAR = TangentFormulation(
    "linear", degree=1, link="big_m", requires_least_squares=True, fallback=OUTER
)
