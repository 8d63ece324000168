"""Reformulate a logistic or Poisson Block for one solver: exactly, or by tangents."""

import math
from heapq import nsmallest
from itertools import islice
from operator import attrgetter
from typing import Any

import numpy as np
import pyomo.environ as pyo

from pyomo_subset.errors import format_names
from pyomo_subset.formulations import residuals
from pyomo_subset.formulations.glm import deviance
from pyomo_subset.formulations.glm.scaled import ScaledGLM
from pyomo_subset.formulations.least_squares import LOG, OUTER, Formulation, WorkingLoss
from pyomo_subset.problem.constraints import make_mask
from pyomo_subset.problem.glm.separation import find_separation
from pyomo_subset.runtime.cancellation import is_cancelled
from pyomo_subset.solving.handlers.base import Coefficients
from pyomo_subset.solving.handlers.glm import GLMHandler
from pyomo_subset.solving.reformulation.options import ReformulatedBlock
from pyomo_subset.solving.reformulation.subset import SubsetWriter

# The exact deviance has a dense constraint per distinct row; with more, tangents are far faster.
MAX_EXACT_ROWS = 100
# Limits on the cuts at subsets that no round has returned: in all, and under a free licence.
_MAX_SEEDS, _MAX_LICENSED_SEEDS = 2000, 300
# How many of the best subsets that the heuristics have fitted give a cut, for each free term.
_SEEDS_PER_TERM = 10
# Beyond this many standard errors, a big-M is larger than solvers' tolerances allow for.
_MAX_BIG_M = 1e6


class GLMWriter(SubsetWriter):
    """Presolves by the quadratic minorant, as for least squares, and then writes the deviance."""

    handler: GLMHandler
    scaled: ScaledGLM

    def _run_presolve(self) -> None:
        self.presolved = self._compute_cutoffs()
        max_rss = math.inf if self.is_fixed else self.presolved.max_rss.max()
        self.scaled = scaled = self.handler.scale_level_set(max_rss, self.fixed_out)
        if self.options.strengthen and len(scaled.r):
            self.presolved = self._fix_terms(scaled, self.presolved)
        self._validate_sizes(self.presolved)
        self.max_excess = max(self.presolved.max_rss.max() / scaled.variance - scaled.r0, 0.0)
        self.max_norm = self.max_excess if scaled.has_quadratic else math.inf

    def write_block(self) -> ReformulatedBlock:
        options, scaled = self.options, self.scaled
        rejection_reason, formulation = self._add_selection(), self._choose_formulation()
        bounds, components = self._choose_bounds(), self.components
        residuals.add_linked_residuals(components, scaled, bounds, self.max_norm)
        excess = deviance.declare_deviance(components, scaled, self.max_excess)
        if formulation is LOG:
            deviance.add_exact_deviance(components, scaled)
        if formulation is OUTER or options.strengthen:
            self._add_tangents()
        loss = self._add_deviance_measures(scaled.r0 + excess)
        if options.strengthen and self.usage.is_least_squares:
            self._add_dependency_cuts()
        self._register_coefficients()
        self._set_start_values()
        link = "sos1" if bounds is None else "big_m"
        return ReformulatedBlock(
            formulation, link, loss, formulation is OUTER, None, rejection_reason, tuple(self.cuts)
        )

    def _choose_formulation(self) -> Formulation:
        adapter, requested = self.options.adapter, self.handler.options.formulation
        if self.is_fixed:
            return LOG
        if requested is LOG and adapter.degree is not None:
            raise self._create_unsupported_error("use formulation='log'")
        is_small = len(self.handler.design.X) <= MAX_EXACT_ROWS
        return requested or (LOG if adapter.formulation is LOG and is_small else OUTER)

    def _compute_proven_bounds(self) -> np.ndarray:
        bounds = super()._compute_proven_bounds()
        return np.where(np.abs(bounds) > _MAX_BIG_M, np.copysign(np.inf, bounds), bounds)

    def _explain_missing_bounds(self) -> tuple[str, str]:
        columns = self.problem.get_columns(~self.fixed_out)
        fit = self.problem.fit_subset(~self.fixed_out)
        separation = (
            None if self.scaled.has_quadratic else find_separation(self.scaled.design, columns, fit)
        )
        if separation is None or self.max_excess == math.inf:
            reason = "the columns are dependent or nearly separate the rows, or no fit is known"
            return reason, "Set ridge, or bound those coefficients"
        names = format_names(self.problem.schema.column_index[columns[separation.is_infinite[1:]]])
        if not names:
            return "the response is constant", "Use the built-in search"
        return (
            f"the rows are separated by {names}",
            "Set ridge, or bound the coefficients on both sides",
        )

    def _add_tangents(self) -> None:
        """Add cuts at the visited fits and at good subsets, and the minorant's tangents."""
        scaled, fits = self.scaled, list(self.options.visited)
        if self.options.strengthen:
            fits += self._list_seed_fits()
            self.cuts.append("subset_tangents")
        points = (scaled.compute_slopes(*fit) for fit in fits)
        deviance.add_gradient_cuts(self.components, scaled, points)
        if len(scaled.r):
            residuals.add_tangents(self.components, self.max_norm, residuals.COARSE_GRID)
            self.block.minorant = pyo.Constraint(expr=self.components.residual_norm <= self.block.d)

    def _list_seed_fits(self) -> list[Coefficients]:
        """Return the fits near the full model and the visited subsets, and the best others."""
        handler, is_free = self.handler, ~self.fixed_out & ~self.presolved.fixed_in
        term_of_column, moves = self.problem.schema.term_of_column, np.diag(is_free)[is_free]
        supports = (term_of_column[coef != 0] for coef, _ in reversed(self.options.visited))
        centers = [~self.fixed_out, *(make_mask(len(is_free), terms) for terms in supports)]
        subsets = {s.tobytes(): s for center in centers for s in center ^ moves}
        limit = _MAX_LICENSED_SEEDS if self.options.adapter.has_size_limit else _MAX_SEEDS
        seeds = [
            handler.fit_assignment(s) for s in islice(subsets.values(), limit) if not is_cancelled()
        ]
        for fits in (handler.constrained_fits, handler.fits):
            seeds += nsmallest(_SEEDS_PER_TERM * len(moves), fits.values(), attrgetter("value"))
        return [seed.fit[:2] for seed in seeds[:limit]]

    def _add_deviance_measures(self, fit_term: Any) -> WorkingLoss | None:
        """Register `rss` and `criterion`; return the loss if it is the objective."""
        usage, penalty = self.usage, self._add_penalty(self.block)
        images = [self.scaled.variance * fit_term, fit_term + penalty]
        self._register_images(usage.get_measure_index("rss"), images)
        offset = self.scaled.r0
        return (
            WorkingLoss(self.block.d + penalty, lambda x: x + offset) if usage.objective else None
        )
