"""The Blocks that choose a subset by an information criterion, or at a fixed size."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import declare_custom_block

from pyomo_subset.blocks.base import RegressionBlockData
from pyomo_subset.blocks.parameters import read_parameter
from pyomo_subset.blocks.units import add_unit_conversion
from pyomo_subset.data.dataset import Dataset
from pyomo_subset.errors import format_names
from pyomo_subset.formulations.big_m import (
    CoefficientBounds,
    compute_coefficient_bounds,
    format_unbounded_columns,
    scale_big_m,
)
from pyomo_subset.formulations.components import (
    ScaledPoint,
    build_sum_of_squares,
    build_weighted_sum,
)
from pyomo_subset.formulations.glm import deviance
from pyomo_subset.formulations.glm.scaled import add_minorant, scale_glm
from pyomo_subset.formulations.least_squares import CONIC, Formulation, LossContext
from pyomo_subset.formulations.links import add_link
from pyomo_subset.formulations.losses import build_fit_term
from pyomo_subset.formulations.options import FormulationOptions
from pyomo_subset.formulations.paper import add_observations
from pyomo_subset.formulations.residuals import add_linked_residuals, build_unpenalized_rss
from pyomo_subset.formulations.scaled_problem import ScaledProblem, scale_problem
from pyomo_subset.formulations.size import add_penalty
from pyomo_subset.problem.constraints import SelectionConstraints
from pyomo_subset.problem.criteria import CriterionLike, get_criterion_name
from pyomo_subset.problem.glm.design import GLMDesign
from pyomo_subset.problem.neighborhood import run_forward_selection
from pyomo_subset.problem.objective import LossOptions
from pyomo_subset.problem.problem import (
    Problem,
    build_problem,
    load_inputs,
    resolve_positional_criterion,
)
from pyomo_subset.results.solution import RegressionSolution

if TYPE_CHECKING:
    # `declare_custom_block` defines these names in the module.
    CriterionBlock: Any = None
    FixedSizeBlock: Any = None

# Per unit of size.
_AIC_PENALTY = 2.0
# The empty model's RSS in the units of a Block with a mutable size limit.
_MAX_SCALED_TSS = 1e6


class ExactFitError(ValueError):
    """The data fit exactly, so the criterion is `-inf`, which no solver can minimise."""

    def __init__(self, problem: Problem, selected: np.ndarray) -> None:
        self.selected = selected
        names = format_names(problem.schema.terms[term] for term in np.flatnonzero(selected))
        super().__init__(
            f"The response is fitted exactly by {names or 'no column at all'}, so the criterion "
            "is -inf, which a criterion Block cannot express. best_subset returns the smallest "
            "exact model, and fixed_size_block accepts these data."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


def reject_exact_fit(problem: Problem, selected: np.ndarray) -> None:
    """Raise ExactFitError for the exact fit on `selected`, unless the loss is the RSS alone."""
    if not problem.objective.is_flat:
        raise ExactFitError(problem, selected)


def _run_greedy_fit(problem: Problem) -> float:
    """Return the reference RSS of forward selection, after `reject_exact_fit` if it finds one."""
    greedy_subset, rss = run_forward_selection(problem)
    if greedy_subset is not None and problem.evaluate_subset(greedy_subset) == -np.inf:
        reject_exact_fit(problem, greedy_subset)
    return rss


def _relax_size_limits(
    dataset: Dataset, constraints: SelectionConstraints, ridge: float, max_size: int | None = None
) -> SelectionConstraints:
    """Return `constraints` with every size up to `max_size` that does not saturate the rows."""
    limit = dataset.X.shape[1] if ridge else len(dataset.y) - dataset.intercept - 1
    limit = max(limit, constraints.min_size)
    return replace(
        constraints, min_size=0, max_size=limit if max_size is None else min(limit, max_size)
    )


def _limit_size(problem: Problem, max_size: int | None) -> Problem:
    return replace(problem, constraints=replace(problem.constraints, max_size=max_size))


def _remove_penalty(problem: Problem) -> Problem:
    """Return `problem` with the value `n log(RSS/n)`, or `RSS/variance`, at every size."""
    penalties = np.zeros(min(problem.design.rank, problem.costs.sum()) + 1)
    name = "scaled_rss" if problem.variance else "log_rss"
    name = "deviance" if isinstance(problem.design, GLMDesign) else name
    return replace(problem, criterion=name, criterion_penalties=penalties)


def _validate_formulation(problem: Problem, formulation: Formulation) -> None:
    """Raise ValueError unless a Block can hold `problem` in `formulation`."""
    if formulation.is_iterative:
        raise ValueError(
            f"formulation={formulation.name!r} is a sequence of models, so no Block can hold "
            "it. Pass it to solve instead."
        )
    option = LossOptions(problem.design.ridge, problem.variance).find_active_option()
    if formulation.uses_rows and option:
        name = "criterion='cp'" if problem.criterion == "cp" else option
        raise ValueError(
            f"formulation={formulation.name!r} is the published model, which does not support "
            f"{name}. Remove one of them."
        )


def _compute_reference_rss(problem: Problem, size: int) -> float:
    """Return an RSS to scale by for every value of a mutable limit, which is now `size`."""
    if isinstance(problem.design, GLMDesign):
        return problem.design.tss  # A deviance needs no scale.
    # A nearly saturated fit has an RSS far below that of any useful size.
    smallest, largest = problem.objective.sizes[[0, -1]].tolist()
    limit = min(max(size, problem.design.n // 2, smallest), largest)
    rss, design = run_forward_selection(_limit_size(problem, limit))[1], problem.design
    # Too fine a scale stalls a solver at the small sizes; too coarse a one only loses its proof.
    return max(rss, design.tss * min(design.n / _MAX_SCALED_TSS, 1.0))


class SubsetBlockData(RegressionBlockData):
    """The base class of CriterionBlockData and FixedSizeBlockData.

    Attributes:
        penalized_rss: `rss` plus the ridge term: the RSS of `loss` and `criterion`. Without a
            ridge term it is `rss` itself; with one, `rss` is a quadratic in the coefficients.
        deviance: Another name of `rss`, which with a family is the deviance.
        formulation_options: The formulation that the user requested.
        scaled_problem: The regression in the formulation's units.
        loss_transform: The mapping from `loss` to criterion points.
        assumes_least_squares: Whether the constraints hold only for least-squares coefficients.
        observations: The matrix and response of a formulation that uses the rows, or else None.
        size_limit: The Constraint of a mutable `size`; `max_size_limit` is that of `max_size`.
            `problem` then allows every size, and `solve` reads them like the parent's constraints.
    """

    scaled_problem: ScaledProblem
    observations: tuple[np.ndarray, np.ndarray] | None
    penalized_rss: Any

    def declare(
        self,
        dataset: Dataset,
        problem: Problem,
        options: FormulationOptions,
        reference_rss: float | None = None,
    ) -> None:
        """Write `problem` onto this Block, scaled by `reference_rss` or else by a greedy fit."""
        if isinstance(problem.design, GLMDesign):
            self.declare_glm(problem, options)
            return
        formulation, objective = options.formulation or CONIC, problem.objective
        _validate_formulation(problem, formulation)
        rss = _run_greedy_fit(problem) if reference_rss is None else reference_rss
        self.scaled_problem = scaled = scale_problem(problem, rss, shift=True)
        self.declare_common(problem)
        self.formulation_options, self.reference_variance = options, scaled.variance
        is_least_squares = formulation.assumes_least_squares(objective.is_linear)
        has_proven_big_m = options.link == "big_m" and options.big_m is None
        self.assumes_least_squares = is_least_squares or has_proven_big_m
        self._declare_residuals(dataset, formulation)

        components, sizes = self.formulation_components, objective.sizes
        max_norms = np.full(len(sizes), scaled.max_residual_norm if is_least_squares else np.inf)
        base_penalty = float(objective.size_penalties.min())
        context = LossContext(scaled, sizes, max_norms, base_penalty, options.sos1_size)
        loss, self.loss_transform = formulation.add_block_loss(components, context)
        self.loss = pyo.Expression(expr=loss)
        is_linear = formulation.degree == 1
        norm = components.residual_norm if is_linear else build_sum_of_squares(components.residuals)
        rss = norm if formulation.uses_rows else scaled.variance * (scaled.r0 + norm)
        self._declare_rss(rss)
        if components.size_indicators:
            penalty = build_weighted_sum(context.penalties, components.size_indicators.values())
        else:
            penalty = add_penalty(components, self.formulation, sizes, context.penalties, False)
        if formulation.uses_rows:
            fit_term = objective.compute_loss(self.penalized_rss, pyo.log)
        else:
            fit_term = build_fit_term(scaled, norm)
        self.criterion = pyo.Expression(expr=fit_term + penalty)

    def declare_glm(
        self, problem: Problem, options: FormulationOptions, has_rows: bool = True
    ) -> None:
        """Write `problem`, which has a family. Without `has_rows`, it is for `solve` alone."""
        deviance.validate_formulation(options.formulation)
        _validate_formulation(problem, options.formulation or CONIC)
        columns, objective = np.arange(len(problem.schema.columns)), problem.objective
        full_fit = problem.design.refit_coefficients(columns)
        self.scaled_problem = scaled = scale_glm(problem, columns, full_fit.rss)
        self.formulation_options, self.reference_variance = options, scaled.variance
        self.assumes_least_squares = options.link == "big_m" and options.big_m is None
        self.observations = None
        self.declare_common(problem)
        components, bounds = self.formulation_components, None
        if options.link == "big_m":
            bounded = add_minorant(scaled, full_fit, problem.design.tss)
            bounds = self._compute_bounds(
                bounded, problem.design.tss / scaled.variance - bounded.r0
            )
        add_linked_residuals(components, scaled, bounds)
        add_unit_conversion(self, components, scaled)
        excess = deviance.declare_deviance(components, scaled)
        unpenalized = deviance.add_exact_deviance(components, scaled) if has_rows else 0.0
        sizes, base_penalty = objective.sizes, float(objective.size_penalties.min())
        max_norms = np.full(len(sizes), np.inf)
        context = LossContext(scaled, sizes, max_norms, base_penalty, options.sos1_size)
        penalty = context.add_linear_penalty(components)
        self.loss_transform = context.create_transform(scaled.r0)
        self.loss = pyo.Expression(expr=excess + penalty)
        self.criterion = pyo.Expression(expr=scaled.r0 + base_penalty + excess + penalty)
        rss = scaled.variance * (scaled.r0 + excess)
        if problem.design.ridge:
            self.penalized_rss = pyo.Expression(expr=rss)
            rss = scaled.variance * unpenalized
        self.rss = pyo.Expression(expr=rss)

    def _declare_rss(self, penalized_rss: Any) -> None:
        design = self.problem.design
        if design.ridge:
            self.penalized_rss = pyo.Expression(expr=penalized_rss)
            rss = build_unpenalized_rss(design, list(self.coef.values()), self.intercept)
            self.rss = pyo.Expression(expr=rss)
        else:
            self.rss = pyo.Expression(expr=penalized_rss)

    def __getattr__(self, name: str) -> Any:
        # A component has one name, so without a ridge term `penalized_rss` is not declared.
        is_alias = name in ("penalized_rss", "deviance")
        return object.__getattribute__(self, "rss" if is_alias else name)

    def get_measure(self, name: str) -> Any:
        return self.penalized_rss if name == "rss" else super().get_measure(name)

    def _declare_residuals(self, dataset: Dataset, formulation: Formulation) -> None:
        components, scaled = self.formulation_components, self.scaled_problem
        coef, link = list(self.coef.values()), self.formulation_options.link or formulation.link
        self.observations = None
        if formulation.uses_rows:
            self.observations = add_observations(components, dataset, [*coef, self.intercept])
        bounds = self._compute_bounds(scaled, scaled.explained_ss) if link == "big_m" else None
        if formulation.uses_rows:
            link_bounds = None if bounds is None else np.array(bounds) * scaled.coef_units
            terms = self.problem.schema.term_of_column
            add_link(components, self.formulation, coef, components.selected, terms, link_bounds)
        else:
            add_linked_residuals(components, scaled, bounds)
            add_unit_conversion(self, components, scaled)

    def _compute_bounds(self, scaled: ScaledProblem, max_norm: float) -> CoefficientBounds:
        if (big_m := self.formulation_options.big_m) is not None:
            return scale_big_m(scaled, big_m)
        if not scaled.has_quadratic:
            raise ValueError(
                "No bound is proved for the coefficients, because the columns separate the rows, "
                "or nearly so. Use link='sos1', or set ridge."
            )
        bounds = compute_coefficient_bounds(scaled, max(max_norm, 0.0))
        if not np.isfinite(bounds.upper).all():
            names = format_unbounded_columns(scaled, bounds)
            raise ValueError(
                f"No bound is proved for the coefficients of {names}, which have too many linear "
                "dependencies. Use link='sos1'."
            )
        return bounds

    def create_point(self, solution: RegressionSolution) -> ScaledPoint:
        if self.observations is None:
            return self.scaled_problem.create_point(solution)
        (A, b), coefficients = self.observations, np.append(*solution.fit[:2])
        return ScaledPoint(solution.assignment, solution.size, coefficients, b - A @ coefficients)


@declare_custom_block("CriterionBlock", rule="build")
class CriterionBlockData(SubsetBlockData):
    """One regression whose subset an information criterion chooses.

    `CriterionBlock(*index_sets, X=..., y=..., criterion=...)` takes the keywords of
    `criterion_block`, or a `rule` that calls `block.build(X=..., y=...)` for each index.

    Examples:
        >>> import numpy as np
        >>> import pyomo.environ as pyo
        >>> import pyomo_subset as ps
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(50, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=50)
        >>> model = pyo.ConcreteModel()
        >>> model.reg = ps.CriterionBlock(X=X, y=y, criterion="bic")
        >>> model.objective = pyo.Objective(expr=model.reg.loss)
        >>> ps.read_fit(model.reg, ps.solve(model)).selected
        [0, 2]
    """

    def build(
        self, *index: Any, X: Any, y: Any = None, criterion: CriterionLike = "aic", **options: Any
    ) -> None:
        """Declare the Block's components from `X` and `y`."""
        formulation_options = FormulationOptions.extract(options)
        max_size, mutable_max_size = read_parameter("max_size", options.get("max_size"))
        dataset, constraints = load_inputs(X, y, options | {"max_size": max_size})
        loss_options = LossOptions.from_options(options)
        if mutable_max_size is not None:
            constraints = _relax_size_limits(dataset, constraints, loss_options.ridge)
            constraints = replace(constraints, min_size=options.get("min_size") or 0)
        problem = build_problem(dataset, constraints, criterion, loss_options)
        if mutable_max_size is None:
            self.declare(dataset, problem, formulation_options)
            return
        self.declare(
            dataset, problem, formulation_options, _compute_reference_rss(problem, max_size)
        )
        self.max_size_limit = pyo.Constraint(expr=self.size <= mutable_max_size)


@declare_custom_block("FixedSizeBlock", rule="build")
class FixedSizeBlockData(SubsetBlockData):
    """One regression with the minimum RSS at a given size.

    `FixedSizeBlock(*index_sets, X=..., y=..., size=...)` takes the keywords of
    `fixed_size_block`, or a `rule` that calls `block.build(X=..., y=..., size=...)`.

    Examples:
        >>> import numpy as np
        >>> import pyomo.environ as pyo
        >>> import pyomo_subset as ps
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(50, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=50)
        >>> model = pyo.ConcreteModel()
        >>> model.reg = ps.FixedSizeBlock(X=X, y=y, size=2)
        >>> model.objective = pyo.Objective(expr=model.reg.loss)
        >>> ps.read_fit(model.reg, ps.solve(model)).selected
        [0, 2]
    """

    def build(
        self,
        *index: Any,
        X: Any,
        y: Any = None,
        size: Any,
        at_most: bool = False,
        criterion: str = "aic",
        **options: Any,
    ) -> None:
        """Declare the Block's components from `X` and `y`."""
        if size is None:
            raise ValueError(
                "size must be an integer; got None. After data=, pass it by name. Use "
                "criterion_block to optimise it."
            )
        if not isinstance(at_most, bool | np.bool_):
            raise ValueError(f"at_most must be True or False; got {at_most!r}.")
        if get_criterion_name(criterion, allows_cp=True) not in ("aic", "cp"):
            raise ValueError(
                f"A fixed-size Block's criterion must be 'aic' or 'cp'; got {criterion!r}. Use "
                "criterion_block, with a constraint on its size."
            )
        loss_options = LossOptions.from_options(options)
        formulation_options = FormulationOptions.extract(options)
        size, mutable_size = read_parameter("size", size)
        max_size, mutable_max_size = read_parameter("max_size", options.get("max_size"))
        dataset, constraints = load_inputs(X, y, options | {"max_size": max_size}, size)
        constant_max_size = max_size if mutable_max_size is None else None
        if mutable_size is not None:
            constraints = _relax_size_limits(
                dataset, constraints, loss_options.ridge, constant_max_size
            )
        if at_most or mutable_size is not None:
            constraints = replace(constraints, min_size=options.get("min_size") or 0)
        problem = build_problem(dataset, constraints, criterion, loss_options)
        if mutable_size is None:
            problem = _remove_penalty(problem) if at_most else problem
            self.declare(dataset, problem, formulation_options)
        else:
            flat_problem = _limit_size(_remove_penalty(problem), constant_max_size)
            reference_rss = _compute_reference_rss(problem, size)
            self.declare(dataset, flat_problem, formulation_options, reference_rss)
            if at_most:
                self.size_limit = pyo.Constraint(expr=self.size <= mutable_size)
            else:
                self._declare_mutable_size(mutable_size, problem)
        if mutable_max_size is not None:
            self.max_size_limit = pyo.Constraint(expr=self.size <= mutable_max_size)

    def _declare_mutable_size(self, size: Any, penalized: Problem) -> None:
        """Fix the size at the Param `size`, and add the AIC or Cp penalty of `penalized`."""
        self.size_limit = pyo.Constraint(expr=self.size == size)
        problem, base_penalty = self.problem, float(penalized.criterion_penalties[0])
        penalties = base_penalty + _AIC_PENALTY * np.arange(len(problem.criterion_penalties))
        self.problem = replace(
            problem, criterion=penalized.criterion, criterion_penalties=penalties
        )
        self.criterion.set_value(self.criterion.expr + _AIC_PENALTY * self.size + base_penalty)
        self.loss_transform = replace(self.loss_transform, base_penalty=base_penalty)
        # With this term or factor, `loss_transform` holds at every value of the Param.
        if variance := self.scaled_problem.objective.variance:
            self.loss.set_value(self.loss.expr + variance * _AIC_PENALTY * size)
            return
        weight = pyo.exp(_AIC_PENALTY * size / problem.design.n)
        self.loss.set_value(weight * self.loss.expr + (weight - 1) * self.loss_transform.offset)


# `declare_custom_block` generates the public class without a docstring.
CriterionBlock.__doc__ = CriterionBlockData.__doc__
FixedSizeBlock.__doc__ = FixedSizeBlockData.__doc__


def criterion_block(X: Any, y: Any = None, criterion: CriterionLike = "aic", **options: Any) -> Any:
    """Return a Block whose `loss` is minimal at the subset with the best information criterion.

    By default it holds the cone `|e|**2 <= f g` on scaled, QR-compressed data with an SOS1
    link. That stores no rows and makes no assumption about the parent model. With a `family` it
    holds the exact deviance of the distinct rows instead.

    Args:
        X: A DataFrame or an array of candidate columns.
        y: The response.
        criterion: A criterion's name, or a penalty per size.
        **options: The shared options (`intercept`, `weights`, `include`, `exclude`, `groups`,
            `requires`, `hierarchy`, `min_size`, `max_size`, `data`, `categorical`, `factors`,
            `ridge`, `variance`), and these.
            `formulation`: `"conic"`, `"log"`, `"quadratic"`, `"linear"`, `"paper"` or
            `"paper_standard"`.
            `link`: `"sos1"` or `"big_m"`, whose proven bounds assume least-squares coefficients.
            `big_m`: a user-defined bound on every coefficient. `sos1_size`: whether to declare the
            size indicators as an SOS1 set. `max_size` may be a Param, which may be mutable.

    Examples:
        >>> import numpy as np
        >>> import pyomo.environ as pyo
        >>> import pyomo_subset as ps
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(50, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=50)
        >>> model = pyo.ConcreteModel()
        >>> model.reg = ps.criterion_block(X, y, "bic")
        >>> model.objective = pyo.Objective(expr=model.reg.loss)
        >>> model.limit = pyo.Constraint(expr=model.reg.size <= 1)
        >>> ps.read_fit(model.reg, ps.solve(model)).selected
        [0]
    """
    y, criterion = resolve_positional_criterion(X, y, criterion, options)
    block = CriterionBlock(rule=None, concrete=True)
    block.build(X=X, y=y, criterion=criterion, **options)
    return block


def fixed_size_block(
    X: Any, y: Any = None, size: Any = None, *, at_most: bool = False, **options: Any
) -> Any:
    """Return a Block whose `loss` is minimal at the minimum-RSS subset of exactly `size`.

    It holds the MIQP on scaled, QR-compressed data with an SOS1 link: by default with the sum of
    squares in a constraint, and under `formulation="quadratic"` in the objective. Its `criterion`
    is AIC, or Cp with `criterion="cp"`.

    Args:
        X: A DataFrame or an array of candidate columns.
        y: The response.
        size: An integer or a Param. Each solve uses the current value of a mutable one.
        at_most: Allow every size up to `size`. `criterion` then has no penalty.
        **options: Those of `criterion_block`.

    Examples:
        >>> import numpy as np
        >>> import pyomo.environ as pyo
        >>> import pyomo_subset as ps
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(50, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=50)
        >>> model = pyo.ConcreteModel()
        >>> model.reg = ps.fixed_size_block(X, y, size=2)
        >>> model.objective = pyo.Objective(expr=model.reg.loss)
        >>> ps.read_fit(model.reg, ps.solve(model)).selected
        [0, 2]
    """
    block = FixedSizeBlock(rule=None, concrete=True)
    block.build(X=X, y=y, size=size, at_most=at_most, **options)
    return block


def create_subset_block(dataset: Dataset, problem: Problem, options: FormulationOptions) -> Any:
    """Return the Block of an already loaded `problem`, for `solve` to reformulate."""
    block = CriterionBlock(rule=None, concrete=True)
    if dataset.family:
        block.declare_glm(problem, options, has_rows=False)
    else:
        block.declare(dataset, problem, options)
    return block
