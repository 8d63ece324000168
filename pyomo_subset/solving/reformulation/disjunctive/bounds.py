"""Proven bounds on a model's variables, and the big-M form of its Disjuncts that they give.

The bounds hold for some optimal solution: one that is as good as the incumbent, if there is one,
and in which a Block whose coefficients no enforced constraint links has its best coefficients.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from pyomo.core.base.block import BlockData

from pyomo_subset.errors import InfeasibleError
from pyomo_subset.formulations.big_m import compute_functional_bounds
from pyomo_subset.results.solution import Solution
from pyomo_subset.runtime.cancellation import MIN_SETUP_SECONDS
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.solving.canonical.canonicalize import CanonicalModel
from pyomo_subset.solving.canonical.parent_constraints import (
    ParentConstraint,
    get_bounds,
    propagate_bounds,
)
from pyomo_subset.solving.canonical.validation import validate_model
from pyomo_subset.solving.handlers import create_handler
from pyomo_subset.solving.handlers.base import BlockHandler
from pyomo_subset.solving.handlers.subset import SubsetHandler
from pyomo_subset.solving.reformulation.disjunctive.model import (
    DisjunctiveModel,
    DisjunctiveStructure,
    DisjunctPath,
    has_disjunctions,
)
from pyomo_subset.solving.verification.refitting import Refitter
from pyomo_subset.solving.verification.verifier import RELATIVE_TOLERANCE, SolutionVerifier

# A `[lower, upper]` for each variable of a CanonicalModel.
Bounds = list[list[float]]
PathKey = tuple[int, ...]
# One pass gives the costs' lower bounds, from which the next turns a cutoff into upper bounds.
_PASS_COUNT = 2
_MAX_INCUMBENT_SECONDS, _INCUMBENT_TIME_SHARE = 10.0, 0.5


def create_verifier(model: CanonicalModel, formulation: Any = None) -> SolutionVerifier:
    """Return the verifier of `model`; `formulation` overrides the Blocks' own."""
    return SolutionVerifier(model, [create_handler(usage, formulation) for usage in model.usages])


def find_incumbent(verifier: SolutionVerifier, max_seconds: float = math.inf) -> Solution | None:
    """Return a verified solution: the Blocks' heuristics completed, or else SCIP's first."""
    deadline = Deadline(min(max_seconds, _MAX_INCUMBENT_SECONDS))
    refitter, parent_values = Refitter(verifier, deadline), verifier.model.read_parent_values()
    proposals = [handler.propose_assignments(deadline, 1) for handler in verifier.handlers]
    for assignments in zip(*proposals, strict=False):
        if solution := refitter.complete_assignments(assignments, parent_values):
            return solution
        if deadline.is_expired():
            return None
    return refitter.find_any_solution()


class BoundPropagator:
    """Propagates bounds through constraints, Blocks, and each case of each Disjunction."""

    def __init__(self, verifier: SolutionVerifier) -> None:
        self.verifier, self.model = verifier, verifier.model
        # Both by the `id` of each Disjunct around them.
        self._rows: dict[PathKey, list[tuple[int, ParentConstraint]]] = defaultdict(list)
        self._disjunctions: dict[PathKey, list[Any]] = defaultdict(list)
        paths: dict[int, DisjunctPath] = {}
        if isinstance(model := self.model, DisjunctiveModel):
            for position, (slack_index, constraint) in model.slack_constraints.items():
                paths[id(constraint)] = path = model.rows[position].path
                self._rows[tuple(map(id, path))].append((slack_index, constraint))
            for disjunction, path in model.structure.disjunctions:
                self._disjunctions[tuple(map(id, path))].append(disjunction)
        self._constraints = [c for c in model.linking_constraints if id(c) not in paths]
        self._link_paths = [self._find_link_paths(handler, paths) for handler in verifier.handlers]

    def _find_link_paths(
        self, handler: BlockHandler, paths: dict[int, DisjunctPath]
    ) -> list[set[int]]:
        """Return the Disjuncts around each constraint that may need other than the best fit."""
        model, usage = self.model, handler.usage
        if usage.is_separable:
            return []
        coefficients = usage.coefficient_indices
        measures = (usage.get_measure_index("rss"), usage.get_measure_index("criterion"))
        sets = [ParentConstraint("", dict.fromkeys(item.indices, 1.0), 0, 0) for item in model.sets]
        return [
            set(map(id, paths.get(id(constraint), ())))
            for constraint in (*model.linking_constraints, *sets, model.objective)
            if any(
                index in coefficients
                or (index in measures and "higher" in constraint.find_lock_directions(index))
                for index in constraint.indices
            )
        ]

    def compute_initial_bounds(self) -> Bounds:
        """Return the declared bounds, and the Blocks' own."""
        bounds = [get_bounds(variable) for variable in self.model.variables]
        for handler in self.verifier.handlers:
            usage = handler.usage
            bounds[usage.size_index] = handler.block.problem.objective.sizes[[0, -1]].tolist()
            bounds[usage.get_measure_index("rss")][0] = handler.compute_min_rss()
            bounds[usage.get_measure_index("criterion")][0] = handler.compute_min_value()
        return bounds

    def compute_bounds(self, incumbent: Solution | None = None) -> Bounds:
        """Return the bounds of every variable; `incumbent` is a feasible solution."""
        bounds, constraints = self.compute_initial_bounds(), self._constraints
        if incumbent is not None:
            cutoff = incumbent.objective_value + self.verifier.compute_gap_tolerance(incumbent)
            if (handler := self.verifier.objective_handler) is None:
                constraints = [*constraints, replace(self.model.objective, upper=cutoff)]
            else:
                max_rss = handler.problem.objective.compute_loss_cutoffs(cutoff).max()
                bounds[handler.usage.get_measure_index("rss")][1] = float(max_rss)
        self._propagate_case(bounds, (), constraints, set())
        self._bound_coefficients(bounds)
        return bounds

    def _propagate_case(
        self,
        bounds: Bounds,
        key: PathKey,
        constraints: list[ParentConstraint],
        unchosen_ids: set[int],
    ) -> None:
        """Tighten `bounds` given that the Disjuncts of `key` are chosen, and `unchosen_ids` not."""
        disjunctions = self._disjunctions[key]
        for _ in range(_PASS_COUNT):
            self._propagate_constraints(bounds, constraints, unchosen_ids)
            for disjunction in disjunctions:
                cases = [
                    self._compute_case_bounds(
                        bounds, disjunction, (*key, id(disjunct)), unchosen_ids
                    )
                    for disjunct in disjunction.disjuncts
                    if disjunct.active or disjunct.transformation_block is not None
                ]
                if cases:
                    stacked = np.array(cases)
                    union = stacked[..., 0].min(axis=0), stacked[..., 1].max(axis=0)
                    bounds[:] = np.column_stack(union).tolist()
        if disjunctions:
            self._propagate_constraints(bounds, constraints, unchosen_ids)

    def _compute_case_bounds(
        self, bounds: Bounds, disjunction: Any, key: PathKey, unchosen_ids: set[int]
    ) -> Bounds:
        case_bounds, rows = [list(interval) for interval in bounds], self._rows[key]
        for slack_index, _ in rows:
            case_bounds[slack_index] = [0.0, 0.0]
        if disjunction.xor:
            unchosen_ids = unchosen_ids | {*map(id, disjunction.disjuncts)} - {key[-1]}
        self._propagate_case(case_bounds, key, [row for _, row in rows], unchosen_ids)
        return case_bounds

    def _propagate_constraints(
        self, bounds: Bounds, constraints: list[ParentConstraint], unchosen_ids: set[int]
    ) -> None:
        self._bound_measures(bounds, unchosen_ids)
        propagate_bounds(constraints, bounds)
        self._bound_measures(bounds, unchosen_ids)

    def _bound_measures(self, bounds: Bounds, unchosen_ids: set[int]) -> None:
        """Bound each Block's `rss` and `criterion` by each other, and by the empty fit's."""
        for handler, link_paths in zip(self.verifier.handlers, self._link_paths, strict=True):
            usage, objective = handler.usage, handler.block.problem.objective
            rss, criterion = (bounds[usage.get_measure_index(m)] for m in ("rss", "criterion"))
            rss[1] = float(objective.compute_loss_cutoffs(criterion[1], rss[1]).max())
            if isinstance(handler, SubsetHandler):
                allows_zero = (usage.lower <= 0).all() and (usage.upper >= 0).all()
                if allows_zero and all(path & unchosen_ids for path in link_paths):
                    rss[1] = min(rss[1], handler.problem.design.tss)
                costliest_size = objective.sizes[objective.size_penalties[objective.sizes].argmax()]
                criterion[1] = min(criterion[1], objective.compute_value(rss[1], costliest_size))

    def _bound_coefficients(self, bounds: Bounds) -> None:
        """Bound linked coefficients by the ellipsoid of the RSS, where the data determine them."""
        for handler in self.verifier.handlers:
            usage, design = handler.usage, handler.problem.design
            max_rss = bounds[usage.get_measure_index("rss")][1]
            is_needed = usage.has_linked_coefficients and max_rss < math.inf
            if not (is_needed and isinstance(handler, SubsetHandler)):
                continue
            if not (scaled := handler.scale_level_set(max_rss)).has_quadratic:
                continue
            # Each row maps the scaled slopes to a coefficient, and the last to the intercept.
            maps = np.zeros((len(usage.coefficient_indices), len(scaled.columns)))
            maps[scaled.columns, np.arange(len(scaled.columns))] = scaled.coef_units
            maps[-1] -= design.x_mean @ maps[:-1]
            max_norm = max(max_rss / scaled.variance - scaled.r0, 0.0)
            limits = np.column_stack(
                compute_functional_bounds(scaled, maps @ scaled.inverse, max_norm, False)
            )
            limits[-1] += scaled.base_intercept
            dependent_columns = [column for circuit in scaled.circuits for column in circuit]
            limits[maps[:, dependent_columns].any(axis=1)] = -math.inf, math.inf
            for index, (lower, upper) in zip(usage.coefficient_indices, limits, strict=True):
                bounds[index] = [max(bounds[index][0], lower), min(bounds[index][1], upper)]


def read_model(model: BlockData) -> CanonicalModel:
    """Return `model` in canonical form. Any Disjuncts get slacks, which assume no bounds."""
    if not has_disjunctions(model):
        return CanonicalModel(model)
    structure = DisjunctiveStructure(model)
    complete = DisjunctiveModel(structure, structure.list_rows())
    rows = [row for i, row in enumerate(complete.rows) if not _is_redundant_side(complete, i)]
    return complete if len(rows) == len(complete.rows) else DisjunctiveModel(structure, rows)


def _is_redundant_side(model: DisjunctiveModel, position: int) -> bool:
    """Return whether a row is the side `cost <= measure` of an equality that defines a cost.

    It is redundant if the objective lowers the cost, and nothing else that is enforced, nor a
    bound, can stop it above the measure.
    """
    row, (slack_index, constraint) = model.rows[position], model.slack_constraints[position]
    is_negative_measure = (
        role is not None and role[1] in ("rss", "criterion") and coef < 0
        for role, coef in zip(
            map(model.get_role, constraint.coefs), constraint.coefs.values(), strict=True
        )
    )
    if not (any(is_negative_measure) and row.source.equality) or constraint.nonlinear:
        return False
    alternatives = {
        id(other)
        for disjunction, _ in model.structure.disjunctions
        for disjunct in row.path
        if disjunction.xor and any(item is disjunct for item in disjunction.disjuncts)
        for other in disjunction.disjuncts
        if other is not disjunct
    }
    ignored = {
        id(model.slack_constraints[i][1])
        for i, other in enumerate(model.rows)
        if other.source is row.source or alternatives.intersection(map(id, other.path))
    }
    others = [c for c in (*model.linking_constraints, model.objective) if id(c) not in ignored]
    for index, coef in constraint.coefs.items():
        is_cost = (
            index >= model.parent_start
            and not model.is_integer[index]
            and model.objective.coefs.get(index, 0.0) * coef > 0
            and not any(index in item.indices for item in model.sets)
        )
        opposite = "higher" if coef > 0 else "lower"
        if is_cost and not any(opposite in c.find_lock_directions(index) for c in others):
            bounds = BoundPropagator(create_verifier(model)).compute_initial_bounds()
            declared, side = bounds[index], int(coef < 0)
            bounds[index], bounds[slack_index] = [-math.inf, math.inf], [0.0, 0.0]
            propagate_bounds([replace(constraint, lower=constraint.upper)], bounds)
            return bool(coef * bounds[index][side] >= coef * declared[side])
    return False


def linearize_model(pyomo_model: BlockData, deadline: Deadline) -> CanonicalModel:
    """Return `read_model`'s result, with a big-M in place of each slack that has a proven bound."""
    model = read_model(pyomo_model)
    if not isinstance(model, DisjunctiveModel):
        return model
    validate_model(model)
    verifier = create_verifier(model)
    propagator = BoundPropagator(verifier)
    big_ms = _compute_big_ms(model, propagator.compute_bounds())
    if math.inf in big_ms:
        seconds = max(_INCUMBENT_TIME_SHARE * deadline.get_remaining_seconds(), MIN_SETUP_SECONDS)
        # The backend reports an infeasible model.
        with contextlib.suppress(InfeasibleError):
            incumbent = find_incumbent(verifier, seconds)
            big_ms = _compute_big_ms(model, propagator.compute_bounds(incumbent))
    defaults = [item for handler in verifier.handlers for item in _fix_unchosen(model, handler)]
    return DisjunctiveModel(model.structure, model.rows, big_ms, defaults)


def _fix_unchosen(model: DisjunctiveModel, handler: BlockHandler) -> Iterator[Any]:
    """Yield constraints that fix a Block's subset while no enforced constraint uses the Block.

    Otherwise a tree would enumerate its subsets, which all have the same objective value.
    """
    if not isinstance(handler, SubsetHandler):
        return
    usage = handler.usage
    paths = {id(c): model.rows[i].path for i, (_, c) in model.slack_constraints.items()}
    own_indices = set(range(usage.start, usage.start + len(usage.variables)))
    if any(own_indices.intersection(item.indices) for item in model.sets):
        return
    uses = [
        paths.get(id(constraint), ())
        for constraint in (*model.linking_constraints, model.objective)
        if own_indices.intersection(constraint.indices)
    ]
    subsets = (handler.fixed_in, handler.forward_selection[0])
    subset = next((s for s in subsets if s is not None and handler.is_feasible_assignment(s)), None)
    if subset is not None and all(uses):
        innermost = {id(path[-1]): path[-1] for path in uses}.values()
        is_used = sum(disjunct.binary_indicator_var for disjunct in innermost)
        for z, is_selected in zip(handler.block.selected.values(), subset, strict=True):
            yield (1 - z if is_selected else z) <= is_used


def _compute_big_ms(model: DisjunctiveModel, bounds: Bounds) -> list[float]:
    """Return for each row the largest value of its body within `bounds`, or 0 if that is less."""
    big_ms = []
    for position in range(len(model.rows)):
        slack_index, constraint = model.slack_constraints[position]
        row_bounds: Any = {index: list(bounds[index]) for index in constraint.indices}
        row_bounds[slack_index] = [-math.inf, math.inf]
        propagate_bounds([replace(constraint, lower=constraint.upper)], row_bounds)
        big_ms.append(max(row_bounds[slack_index][1], 0.0) * (1 + RELATIVE_TOLERANCE))
    return big_ms
