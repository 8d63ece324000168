"""Reformulate a subset Block for one solver, with the cuts that are valid in its parent model."""

import math
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData

from pyomo_subset.errors import InfeasibleError, UnsupportedModelError
from pyomo_subset.formulations import losses, presolve, scaling
from pyomo_subset.formulations.big_m import (
    CoefficientBounds,
    compute_coefficient_bounds,
    format_unbounded_columns,
    scale_big_m,
)
from pyomo_subset.formulations.components import (
    FormulationComponents,
    add_constraints,
    build_weighted_sum,
    set_values,
)
from pyomo_subset.formulations.least_squares import (
    CONIC,
    LOG,
    QUADRATIC,
    Formulation,
    LossContext,
    WorkingLoss,
)
from pyomo_subset.formulations.presolve import PresolveResult
from pyomo_subset.formulations.residuals import add_linked_residuals, find_ridge_rows
from pyomo_subset.formulations.scaled_problem import (
    INTERCEPT,
    ScaledProblem,
    rescale_for_branching,
    scale_problem,
)
from pyomo_subset.formulations.size import add_penalty, add_size_definition
from pyomo_subset.solving.handlers.subset import SubsetHandler
from pyomo_subset.solving.reformulation.copying import ModelCopier
from pyomo_subset.solving.reformulation.options import ReformulatedBlock, ReformulationOptions

# The cutoff's margin in criterion points, so that no solver tolerance cuts off the incumbent.
_CUTOFF_MARGIN = 1e-3
# Above these magnitudes, solver tolerances make the normal equations and a big-M unreliable.
_MAX_NORMAL_EQUATION_MAGNITUDE = 3e3
_MAX_BIG_M = 3e3
_CHORD_COUNT = 8
# The lower bound on the RSS inside a logarithm, as a fraction of the reference RSS.
_MIN_RSS_FRACTION = 1e-8


class SubsetWriter:
    """Presolves one Block and writes its constraints, for one round.

    Attributes:
        eliminates_fixed_terms: Whether terms that are fixed in may be left without a coefficient.
        always_rescales: Whether SOS1 slopes are rescaled for branching without `strengthen` too.
    """

    eliminates_fixed_terms = True
    always_rescales = False

    def __init__(
        self,
        handler: SubsetHandler,
        block: BlockData,
        copier: ModelCopier,
        options: ReformulationOptions,
    ) -> None:
        self.handler, self.block, self.copier, self.options = handler, block, copier, options
        self.usage, self.problem = handler.usage, handler.problem
        self.cuts: list[str] = []
        fixed_solution = options.fixed_solution
        self.is_fixed = fixed_solution is not None
        self.fixed_out = handler.fixed_out if fixed_solution is None else ~fixed_solution.selected
        self._run_presolve()

    def _run_presolve(self) -> None:
        """Set `presolved`, `scaled`, and the limits on the residual in its units."""
        options, objective = self.options, self.problem.objective
        reference = options.fixed_solution or options.incumbent
        if reference is not None and reference.value > -math.inf:
            self.reference_rss = reference.fit.rss
            self.base_penalty = float(objective.size_penalties[reference.size])
        else:
            self.reference_rss = self.handler.forward_selection[1]
            self.base_penalty = float(objective.size_penalties.min())
        self.presolved, scaled = self._reduce_problem()
        max_rss = objective.compute_loss_cutoffs(options.max_value, options.max_rss).max()
        # If the loss is not the objective, a fit with a larger RSS may be optimal.
        self.has_trade_off = not (self.usage.objective or self.is_fixed)
        self.scaled = self._rescale_problem(scaled, max_rss)
        self.is_resolvable = scaling.is_numerically_resolvable(scaled, max_rss, self.has_trade_off)
        max_norms = (
            self.presolved.max_rss[self.presolved.sizes] / self.scaled.variance - self.scaled.r0
        )
        max_feasible_norm = self.scaled.max_residual_norm if self.usage.is_least_squares else np.inf
        self.max_norms = (
            np.clip(max_norms, 0, max_feasible_norm) + scaling.TRADE_OFF_SLACK * self.has_trade_off
        )
        self.max_norm = float(self.max_norms.max())

    def _rescale_problem(self, scaled: ScaledProblem, max_rss: float) -> ScaledProblem:
        return scaling.rescale_for_trade_offs(scaled, max_rss) if self.has_trade_off else scaled

    def _compute_cutoffs(self) -> PresolveResult:
        """Return the limits on the RSS by size; a refit has one size, and no limit."""
        problem, options, usage = self.problem, self.options, self.usage
        if (fixed_solution := options.fixed_solution) is not None:
            is_size = np.arange(len(problem.objective.size_penalties)) == fixed_solution.size
            return PresolveResult(np.where(is_size, np.inf, -np.inf), fixed_solution.selected)
        max_rss = problem.design.tss * (1 + 1e-3) if usage.is_least_squares else math.inf
        max_value = math.inf
        # Without least squares, only these limits can give a solver the bounds that it needs.
        if options.strengthen or (not usage.is_least_squares and self._link == "big_m"):
            max_rss = min(max_rss, options.max_rss * (1 + _CUTOFF_MARGIN / problem.design.n))
            max_value = options.max_value + _CUTOFF_MARGIN
            if options.incumbent and min(options.max_rss, max_value) < math.inf:
                self.cuts.append("incumbent")
        cutoffs = problem.objective.compute_loss_cutoffs(max_value, max_rss)
        return PresolveResult(cutoffs, self.handler.fixed_in)

    def _fix_terms(self, scaled: ScaledProblem, presolved: PresolveResult) -> PresolveResult:
        presolved = presolve.fix_terms_by_drop_cost(scaled, presolved)
        self.cuts += ["drop_cost"] * bool((presolved.fixed_in != self.handler.fixed_in).any())
        return presolved

    def _reduce_problem(self) -> tuple[PresolveResult, ScaledProblem]:
        problem, usage, presolved = self.problem, self.usage, self._compute_cutoffs()
        rss, fixed_out = self.reference_rss, self.fixed_out
        scaled = scale_problem(
            problem,
            rss,
            fixed_out=fixed_out,
            shift=not usage.is_separable,
            separates_ridge=self._prefers_perspective(),
        )
        if self.options.strengthen and not self.is_fixed:
            presolved = self._fix_terms(scaled, presolved)
            # Elimination would fill in the ridge rows.
            may_eliminate = self.eliminates_fixed_terms and not scaled.ridge_rows
            if may_eliminate and usage.is_least_squares and presolved.fixed_in.any():
                scaled = scale_problem(
                    problem, rss, fixed_out=fixed_out, projected_out=presolved.fixed_in
                )
        self._validate_sizes(presolved)
        return presolved, scaled

    def _validate_sizes(self, presolved: PresolveResult) -> None:
        if len(presolved.sizes) == 0:
            raise InfeasibleError(
                f"The model is infeasible: no subset of {self.handler.block.name} fits well enough."
            )

    def write_block(self) -> ReformulatedBlock:
        """Write the constraints, register the images, and set the incumbent's values."""
        options, usage = self.options, self.usage
        rejection_reason = self._add_selection()
        bounds, formulation = self._choose_bounds(), self._choose_formulation()
        should_rescale = options.strengthen or self.always_rescales
        if bounds is None and should_rescale and not formulation.requires_least_squares:
            self.scaled = rescale_for_branching(self.scaled)
        max_norm = self.max_norm if options.strengthen else np.inf
        add_linked_residuals(self.components, self.scaled, bounds, max_norm)
        if self._uses_perspective(formulation):
            self.components.perspective_rows = find_ridge_rows(self.components, self.scaled)
        is_approximate, loss = formulation.is_iterative, None
        if formulation.needs_residual_norm or not usage.is_only_minimized:
            self._add_residual_norm(formulation)
            is_approximate |= self._add_measures(formulation)
        if usage.objective:
            sizes, sos1_size = self.presolved.sizes, self.handler.options.sos1_size
            context = LossContext(self.scaled, sizes, self.max_norms, self.base_penalty, sos1_size)
            loss = self._add_loss(formulation, context)
            is_approximate |= loss.is_approximate
        if options.strengthen and usage.is_least_squares:
            self._add_dependency_cuts()
        if not self.is_resolvable:
            rejection_reason = (
                f"{self.handler.block.name} is too close to an exact fit for a solver's "
                "tolerances; drop dependent columns, or minimise its loss on the built-in search"
            )
        self.cuts += ["ridge_perspective"] * bool(self.components.perspective_rows)
        self._register_coefficients()
        self._set_start_values()
        link = "sos1" if bounds is None else "big_m"
        return ReformulatedBlock(
            formulation,
            link,
            loss,
            is_approximate,
            self.reference_rss,
            rejection_reason,
            tuple(self.cuts),
        )

    def _set_start_values(self) -> None:
        if (incumbent := self.options.incumbent) is not None:
            set_values((z, float(incumbent.selected[term])) for term, z in self.binaries.items())
            set_values([(self.components.size, float(incumbent.size))])
            set_values(self.components.compute_values(self.scaled.create_point(incumbent)))

    def _prefers_perspective(self) -> bool:
        """Return whether there is a ridge term whose perspective suits the solver."""
        is_preferred = self.options.adapter.prefers_perspective and not self.is_fixed
        return is_preferred and bool(self.problem.design.ridge)

    def _uses_perspective(self, formulation: Formulation) -> bool:
        """Return whether the ridge term takes its perspective; the criterion's cone has none."""
        has_cone = (
            formulation is CONIC and self.usage.objective and not self.problem.objective.is_linear
        )
        return self._prefers_perspective() and not has_cone

    def _add_loss(self, formulation: Formulation, context: LossContext) -> WorkingLoss:
        return formulation.add_working_loss(self.components, context)

    def _declare_selection(self, free_terms: list[int]) -> tuple[dict[int, Any], Any]:
        """Return the binary Var of each of `free_terms`, and the Var of the size."""
        block, sizes = self.block, self.presolved.sizes
        block.z = pyo.Var(free_terms, domain=pyo.Binary)
        block.size = pyo.Var(domain=pyo.Integers, bounds=(int(sizes[0]), int(sizes[-1])))
        return dict(block.z.items()), block.size

    def _register_images(self, index: int, images: list[Any]) -> None:
        """Substitute `images` for the Block's variables, starting at the model's `index`."""
        variables = self.usage.variables[index - self.usage.start :]
        self.copier.substitute.update(zip(map(id, variables), images, strict=False))

    def _add_selection(self) -> str | None:
        """Declare the binaries and the size; return why the size is inexact, if it is."""
        handler, fixed_in = self.handler, self.presolved.fixed_in
        free_terms = np.flatnonzero(~fixed_in & ~self.fixed_out).tolist()
        self.binaries, size = self._declare_selection(free_terms)
        selected = [self.binaries.get(term, int(z)) for term, z in enumerate(fixed_in)]
        self.components, reason = FormulationComponents(self.block, selected, size), None
        if not self.is_fixed:
            # Without the dependency cuts, only an exact size stops a redundant term lowering the
            # loss.
            masks = [~self.fixed_out] * (not self.options.strengthen) + [
                self.usage.indivisible_terms
            ]
            candidates = map(self.problem.ranks.find_corrections, masks)
            corrections = next((item for item in candidates if item is not None), None)
            if corrections is None:
                reason = handler.reject_inexact_size(handler.find_size_rejection_reason(None))
            add_size_definition(self.components, self.problem.costs, corrections or ())
        self._add_selection_constraints()
        self._register_images(self.usage.start, [*selected, size])
        return reason

    def _add_selection_constraints(self) -> None:
        selected = self.components.selected
        for constraint in self.handler.block.problem.constraints.linear_form:
            body = build_weighted_sum(constraint.coefs, [selected[t] for t in constraint.terms])
            self.copier.add_constraint(
                constraint.label, constraint.lower, body, constraint.upper, False
            )

    @property
    def _link(self) -> str:
        return "sos1" if self.is_fixed else self.handler.options.link or self.options.adapter.link

    def _choose_bounds(self) -> CoefficientBounds | None:
        """Return the big-M bounds, or None for the SOS1 link."""
        scaled, usage = self.scaled, self.usage
        adapter, requested = self.options.adapter, self.handler.options
        if self._link == "sos1":
            if not adapter.supports_unbounded_sos:
                raise self._create_unsupported_error("use link='sos1'")
            return None
        if requested.big_m is not None:
            return scale_big_m(scaled, requested.big_m)
        lower = np.append(usage.lower, -np.inf)[scaled.columns] / scaled.coef_units
        upper = np.append(usage.upper, np.inf)[scaled.columns] / scaled.coef_units
        bounds = CoefficientBounds(np.minimum(lower, 0.0), np.maximum(upper, 0.0))
        if self.max_norm < math.inf:
            proven_bounds = self._compute_proven_bounds()
            # Under sign constraints too, some optimal fit uses only independent columns.
            has_only_signs = np.isin(np.append(lower, upper), (0, np.inf, -np.inf)).all()
            if not (usage.is_separable and has_only_signs):
                dependent_columns = [column for circuit in scaled.circuits for column in circuit]
                proven_bounds[:, dependent_columns] = [[-np.inf], [np.inf]]
            bounds = CoefficientBounds(
                np.maximum(bounds.lower, proven_bounds[0]),
                np.minimum(bounds.upper, proven_bounds[1]),
            )
        bounds = CoefficientBounds(
            *np.where(np.isin(scaled.terms, list(self.binaries)), bounds, 0.0)
        )
        big_m = np.abs(bounds).max(initial=0.0)
        is_optional = requested.link is None and adapter.supports_unbounded_sos
        if is_optional and (big_m > _MAX_BIG_M or self.options.numerical_emphasis):
            return None
        if big_m == math.inf:
            reason, remedy = self._explain_missing_bounds()
            raise self._create_unsupported_error(
                f"link the coefficients of {format_unbounded_columns(scaled, bounds)} without "
                f"bounds, and none are proved: {reason}",
                remedy,
            )
        return bounds

    def _explain_missing_bounds(self) -> tuple[str, str]:
        """Return why no bound is proved, and the remedy."""
        return "the columns are dependent or the RSS has no limit", "Bound those coefficients"

    def _compute_proven_bounds(self) -> np.ndarray:
        is_least_squares = self.usage.is_least_squares
        return np.array(compute_coefficient_bounds(self.scaled, self.max_norm, is_least_squares))

    def _create_unsupported_error(self, action: str, remedy: str = "Omit that option") -> Exception:
        return UnsupportedModelError(
            f"{self.handler.block.name}: {self.options.adapter.name} cannot {action}. {remedy}, "
            "or use solver='scip' with the default formulation and link."
        )

    def _choose_formulation(self) -> Formulation:
        if self.is_fixed:
            return LOG
        scaled, adapter = self.scaled, self.options.adapter
        requested = self.handler.options.formulation
        formulation = requested or adapter.formulation
        if (formulation.degree or math.inf) > (adapter.degree or math.inf):
            raise self._create_unsupported_error(f"use formulation={formulation.name!r}")
        if formulation.requires_least_squares:
            magnitude = max(scaled.inflation.max(initial=0.0), math.sqrt(scaled.explained_ss))
            is_unstable = (
                self.options.numerical_emphasis or magnitude > _MAX_NORMAL_EQUATION_MAGNITUDE
            )
            needs_fallback = is_unstable or not self.usage.is_least_squares
        else:
            # Near a saturated fit the logarithm has no useful bound.
            is_saturated = scaled.r0 < 1e-3 * self.problem.design.n
            needs_fallback = is_saturated and requested is None and bool(self.usage.objective)
        if needs_fallback and formulation.fallback:
            formulation = formulation.fallback
        if formulation is CONIC and requested is None and self._prefers_perspective():
            formulation = QUADRATIC
        if formulation.is_iterative and self.max_norm == math.inf:
            raise self._create_unsupported_error(
                "approximate an RSS that has no limit", "Bound the Block's rss"
            )
        return formulation

    def _add_residual_norm(self, formulation: Formulation) -> None:
        scaled, usage, max_gradient = self.scaled, self.usage, math.inf
        is_constrained = usage.has_linked_selection or self.problem.constraints.linear_form
        may_add_any_term = usage.is_only_minimized and not is_constrained
        if formulation.requires_least_squares and self.options.strengthen and may_add_any_term:
            max_gradient = presolve.compute_gradient_bound(scaled, self.presolved)
            self.cuts += ["add_bound"] * bool(max_gradient < math.inf)
        visited = self._compute_visited_residuals() if formulation.is_iterative else []
        formulation.add_residual_norm(self.components, scaled, self.max_norm, visited, max_gradient)
        has_logarithm = formulation.degree is None
        if (has_logarithm or "criterion" in usage.measures) and not self.problem.variance:
            # Below this RSS all fits have one value, so that the logarithm exists.
            is_relative = has_logarithm and not self.has_trade_off
            min_rss = (
                _MIN_RSS_FRACTION * self.reference_rss
                if is_relative
                else self.problem.objective.exact_rss
            )
            self.components.residual_norm.setlb(max(min_rss / scaled.variance - scaled.r0, 0.0))

    def _compute_visited_residuals(self) -> list[np.ndarray]:
        scaled = self.scaled
        return [
            scaled.r - scaled.R @ scaled.compute_slopes(*point) for point in self.options.visited
        ]

    def _add_measures(self, formulation: Formulation) -> bool:
        """Register the images of `rss` and `criterion`; return whether they are approximate."""
        scaled, usage = self.scaled, self.usage
        n, q = self.problem.design.n, self.components.residual_norm
        self._register_images(usage.get_measure_index("rss"), [scaled.variance * (scaled.r0 + q)])
        if "criterion" not in usage.measures or usage.is_only_minimized:
            if not usage.objective:
                self._add_penalty(self.block)
            return False
        is_exact = formulation.degree is None and scaled.r0 + q.lb >= 0.5 * _MIN_RSS_FRACTION * n
        if self.problem.variance:
            is_exact, fit_term = True, scaled.objective.compute_loss(scaled.r0 + q)
        elif is_exact:
            fit_term = losses.build_log_loss(self.components, scaled)
        elif self.max_norm == math.inf:
            raise self._create_unsupported_error(
                "approximate a criterion whose RSS has no limit", "Bound the rss"
            )
        else:
            fit_term = self._approximate_log_loss()
        self.block.criterion_penalty = pyo.Block()
        criterion = (
            fit_term
            + self.problem.objective.compute_rescaling_offset(scaled.variance)
            + self._add_penalty(self.block.criterion_penalty)
        )
        self._register_images(usage.get_measure_index("criterion"), [criterion])
        return not is_exact

    def _approximate_log_loss(self) -> Any:
        return losses.add_chords(self.components, self.scaled, self._choose_knots())

    def _add_penalty(self, block: BlockData) -> Any:
        sizes = self.presolved.sizes
        penalties = self.problem.objective.size_penalties[sizes]
        return add_penalty(self.components, block, sizes, penalties, self.handler.options.sos1_size)

    def _choose_knots(self) -> np.ndarray:
        """Return a geometric grid over the range of q, merged with the visited fits."""
        r0, lower = self.scaled.r0, self.components.residual_norm.lb
        upper = max(self.max_norm, lower + _CUTOFF_MARGIN)
        visited = [np.sum(residuals**2) for residuals in self._compute_visited_residuals()]
        interior_knots = np.append(
            np.geomspace(r0 + lower, r0 + upper, _CHORD_COUNT + 1) - r0, visited
        )
        interior_knots = np.unique(
            interior_knots[(interior_knots > lower + 1e-5) & (interior_knots < upper - 1e-5)]
        )
        return np.concatenate(
            [[lower], interior_knots[np.diff(interior_knots, prepend=-1.0) > 1e-5], [upper]]
        )

    def _add_dependency_cuts(self) -> None:
        """Add circuit cuts. They are valid under least squares, where the span sets the value."""
        incumbent, selected = self.options.incumbent, self.components.selected
        is_constrained = (
            bool(self.problem.constraints.linear_form) or self.usage.has_linked_selection
        )
        preferred = self.presolved.fixed_in if incumbent is None else incumbent.selected
        order = None if is_constrained else np.argsort(np.argsort(~preferred, kind="stable"))
        cuts = presolve.find_dependency_cuts(self.scaled, ~self.usage.indivisible_terms, order)
        constraints = (pyo.quicksum(selected[t] for t in terms) <= limit for terms, limit in cuts)
        add_constraints(self.block, "dependencies", constraints)
        self.cuts += ["circuits" if is_constrained else "broken_circuits"] * bool(cuts)

    def _register_coefficients(self) -> None:
        scaled, design = self.scaled, self.problem.design
        # Projected-out terms need no image: they are refitted, and no constraint contains them.
        images: list[Any] = [0.0] * len(self.usage.coefficient_indices)
        for column, unit, slope in zip(
            scaled.columns, scaled.coef_units, self.components.slopes, strict=True
        ):
            images[column] = float(unit) * slope
        pairs = zip(design.x_mean.tolist(), images[:INTERCEPT], strict=True)
        images[INTERCEPT] += scaled.base_intercept - pyo.quicksum(x * image for x, image in pairs)
        self._register_images(self.usage.coefficient_indices.start, images)
