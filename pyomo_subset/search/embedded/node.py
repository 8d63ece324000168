"""Process one node: presolve, relax, take any solution, fix variables, and branch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.search.embedded.branching import (
    INTEGRALITY_TOLERANCE,
    Branch,
    choose_branch,
    find_largest_chord_gap,
)
from pyomo_subset.search.embedded.model import EmbeddedModel
from pyomo_subset.search.embedded.presolve import NodePresolver
from pyomo_subset.search.embedded.priced.problem import build_priced_problem
from pyomo_subset.search.embedded.relaxation.cuts import CutParameters
from pyomo_subset.search.embedded.relaxation.relaxation import Relaxation

_MAX_ITERATIONS, _MAX_LEAF_ITERATIONS = 8, 25
# Newton steps per iteration.
_COLD_STEPS, _WARM_STEPS, _INITIAL_STEPS = 6, 3, 0
# Iterations continue while they change the weight of an RSS by more than this share.
_MAX_WEIGHT_CHANGE = 0.25
# A node is relaxed again, without branching, once this share of its free binaries is fixed.
_MIN_FIXED_SHARE = 0.2
_RELATIVE_GAP = 1e-10
# In units of a typical cost.
_RETRY_SLACK = 10.0
# Smaller trees are solved sooner than the priced search loads.
_MIN_NODES_BEFORE_PRICING = 12
# A priced search returns its open nodes after a slice. It is abandoned once leaves that are no
# improvement have taken longer than its own nodes, and then resumes only at smaller gaps.
_SLICE_NANOSECONDS, _LEAF_NANOSECONDS, _MAX_INITIAL_MISSES = 2e8, 1e6, 20
_GAP_FACTOR_AFTER_FAILURE, _GAP_FACTOR_AFTER_SUCCESS = 0.8, 1.05


@dataclass(frozen=True, eq=False)
class Subproblem:
    """An open node.

    Attributes:
        bounds: The variables' lower bounds in row 0, and their upper bounds in row 1.
        start, parameters: The parent's relaxed point and cuts.
        slack: Bounds are tightened by the cutoff plus this.
    """

    bound: float
    bounds: np.ndarray
    start: np.ndarray
    parameters: CutParameters
    slack: float = 0.0


@dataclass(eq=False)
class NodeProcessor:
    """Processes the nodes of one model, and keeps the incumbent and its objective `value`.

    Attributes:
        tolerance: The gap within which the incumbent is optimal.
        node_count: The nodes of the main tree and of the searches that it starts.
        may_be_unbounded: Whether a node without a free term had no bound. The search then ends.
        unresolved_bounds: The bounds of the nodes that could be neither pruned nor split.
    """

    model: EmbeddedModel
    tolerance: float
    deadline: Deadline
    incumbent: np.ndarray | None = None
    value: float = math.inf
    on_improvement: Callable[[], None] = lambda: None
    node_count: int = 0
    node_limit: float = math.inf
    may_be_unbounded: bool = False
    unresolved_bounds: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.presolver = NodePresolver(self.model)
        self._max_priced_gap = math.inf

    @property
    def proved_bound(self) -> float:
        """The bound that holds once every node is pruned."""
        if self.may_be_unbounded:
            return -math.inf
        if self.incumbent is None or self.model.objective_step > self.tolerance:
            return self.value
        return self.value - self.tolerance - _RELATIVE_GAP * abs(self.value)

    @property
    def cutoff(self) -> float:
        """A node whose bound reaches this holds no solution that counts as better."""
        return min(self.proved_bound, self.value - (1 - 1e-3) * self.model.objective_step)

    def create_root(self) -> Subproblem:
        """Return the node with the model's own bounds."""
        model, zeros = self.model, np.zeros(len(self.model.cost))
        prices = zeros + 3.0
        for item in model.regressions:
            prices[item.rss] = max(model.cost[item.rss] + model.cost[item.criterion], 0.0) or 1.0
        parameters = CutParameters(zeros, zeros, prices, zeros)
        return Subproblem(-math.inf, np.array([model.lower, model.upper]), zeros, parameters)

    def process_node(self, node: Subproblem) -> list[Subproblem]:
        """Return the children of `node`, the more promising first; none if it is closed."""
        model, bounds, had_incumbent = self.model, node.bounds.copy(), self.incumbent is not None
        factorizations = self.presolver.tighten_bounds(bounds, self.cutoff + node.slack)
        if factorizations is None:
            return []
        relaxation = Relaxation(
            model, bounds, factorizations, node.start, node.parameters, self.deadline
        )
        free_count = self._count_free_terms(bounds)
        bound = self._solve_interior(relaxation) if free_count else self._solve_leaf(relaxation)
        bound = max(bound, node.bound)
        if bound >= self.cutoff:
            return []
        if self.deadline.is_expired() and self.incumbent is not None:
            return [replace(node, bound=bound)]
        self.may_be_unbounded |= had_incumbent and not free_count and bound == -math.inf
        parameters = CutParameters(*map(np.copy, node.parameters))
        for cut in relaxation.cuts:
            cut.store_parameters(parameters)
        penalties = relaxation.compute_penalties()
        gap = self.cutoff + node.slack - relaxation.bound
        tightened = _fix_by_penalties(model, bounds, penalties, gap)
        if free_count:
            relaxation.tighten_min_rss(tightened)
        child = Subproblem(bound, tightened, relaxation.point, parameters, node.slack)
        is_reduced = self._count_free_terms(tightened) < (1 - _MIN_FIXED_SHARE) * free_count
        if is_reduced or (self.incumbent is not None and not had_incumbent):
            return [child]
        if free_count and (children := self._search_lagrangian(relaxation, child)) is not None:
            return children
        if branch := choose_branch(relaxation, tightened, self.cutoff - bound):
            gains = penalties[:, branch.variable] if branch.variable in model.binaries else [0, 0]
            return _split_node(child, branch, np.fmax(relaxation.bound + np.array(gains), bound))
        if (tightened != bounds)[:, model.is_integer].any():
            return [child]
        if node.slack == 0 and self.incumbent is not None:
            # Bounds from the cutoff can leave a node infeasible by too little to prove it.
            root = self.create_root()
            root.bounds[:, model.is_integer] = tightened[:, model.is_integer]
            return [replace(root, bound=bound, start=child.start, slack=_RETRY_SLACK)]
        self.unresolved_bounds.append(bound)
        return []

    def _search_lagrangian(
        self, relaxation: Relaxation, node: Subproblem
    ) -> list[Subproblem] | None:
        """Search below `node` at fixed multipliers; return the open nodes, or None if it fails."""
        gap = self.cutoff - relaxation.bound
        is_due = _MIN_NODES_BEFORE_PRICING <= self.node_count < self.node_limit - 1
        if not (is_due and gap < self._max_priced_gap):
            return None
        if (problem := build_priced_problem(relaxation)) is None:
            return None
        from pyomo_subset.search.embedded.priced.search import PricedSearch

        search, children, miss_count = PricedSearch(problem), [], 0
        work_limit = min(_SLICE_NANOSECONDS, 3e8 * self.deadline.get_remaining_seconds())
        is_effective = True
        while is_effective and search.find_leaf(
            self.cutoff, work_limit, self.node_limit - self.node_count - 1
        ):
            value = self.value
            for leaf in _restrict_node(node, *search.pop_node(node.bounds)):
                children += self.process_node(leaf)
            miss_count += self.value == value
            max_misses = _MAX_INITIAL_MISSES + search.work_nanoseconds / _LEAF_NANOSECONDS
            is_effective = miss_count <= max_misses and not self.deadline.is_expired()
        self.node_count += search.node_count
        if not (is_effective and search.node_count):
            self._max_priced_gap = _GAP_FACTOR_AFTER_FAILURE * gap
            return None
        self._max_priced_gap *= _GAP_FACTOR_AFTER_SUCCESS
        while search.open_count:
            children += _restrict_node(node, *search.pop_node(node.bounds))
        return children

    def _count_free_terms(self, bounds: np.ndarray) -> int:
        return int(np.count_nonzero(np.less(*bounds[:, self.model.binaries])))

    def _solve_interior(self, relaxation: Relaxation) -> float:
        """Iterate until the cuts' weights settle, and after a cold start the bound; return it."""
        is_cold_start, best = any(cut.is_cold_start for cut in relaxation.cuts), -math.inf
        relaxation.update_cuts(_COLD_STEPS if is_cold_start else _INITIAL_STEPS)
        step_count = _COLD_STEPS if is_cold_start else _WARM_STEPS
        for _ in range(_MAX_ITERATIONS):
            previous = np.concatenate([cut.weights for cut in relaxation.cuts])
            is_solved = relaxation.run_iteration(step_count, self.cutoff)
            if is_solved and relaxation.bound == -math.inf and self.cutoff < math.inf:
                relaxation.solve_linear_program()
            ratios = np.concatenate([cut.weights for cut in relaxation.cuts]) / previous
            is_settled = np.abs(ratios - 1).max() < _MAX_WEIGHT_CHANGE
            is_settled &= not is_cold_start or best <= relaxation.bound < best + 0.3
            best = max(best, relaxation.bound)
            if is_settled or not is_solved or best >= self.cutoff or self.deadline.is_expired():
                break
        return best

    def _solve_leaf(self, relaxation: Relaxation) -> float:
        """Iterate to the optimum of a node that has no free term; return the best bound."""
        if len(relaxation.program.cost) == 0:
            self._add_solution(relaxation)
            return relaxation.program.offset
        best, had_incumbent = -math.inf, self.incumbent is not None
        relaxation.update_cuts(0)
        for _ in range(_MAX_LEAF_ITERATIONS):
            previous, is_solved = relaxation.point, relaxation.run_iteration(0, self.cutoff)
            if (best := max(best, relaxation.bound)) >= self.cutoff:
                break
            self._add_solution(relaxation)
            if self.incumbent is not None and self.deadline.is_expired():
                break
            # A first cutoff bounds the variables, and the node is then relaxed again.
            is_final = is_solved and (had_incumbent or self.incumbent is None)
            has_converged = np.allclose(relaxation.point, previous, rtol=1e-12, atol=1e-9)
            if is_final and best < self.cutoff and (has_converged or best == -math.inf):
                relaxation.solve_linear_program()
                best = max(best, relaxation.bound)
            if not is_solved or has_converged or best >= self.cutoff:
                break
            if self._needs_branching(relaxation, best):
                break
        return best

    def _needs_branching(self, relaxation: Relaxation, bound: float) -> bool:
        """Return whether a leaf's iterate is accurate enough to show that it must be split."""
        model, point = self.model, relaxation.point
        excess = np.subtract(relaxation.compute_rss(), point[[r.rss for r in model.regressions]])
        error = abs(model.cost @ point - bound) + np.maximum(excess, 0.0).sum()
        if np.abs(point - point.round())[model.is_integer].max() > INTEGRALITY_TOLERANCE:
            return error < 0.1
        return (
            find_largest_chord_gap(relaxation, relaxation.bounds)[0] > 10 * error + self.tolerance
        )

    def _add_solution(self, relaxation: Relaxation) -> None:
        """Make the rounded relaxed point the incumbent, if it is feasible and better."""
        model = self.model
        point = np.where(model.is_integer, relaxation.point.round(), relaxation.point)
        triples = zip(
            model.regressions, relaxation.factorizations, relaxation.compute_rss(), strict=True
        )
        for item, factorization, rss in triples:
            # A ridge term makes a term's dependent columns independent, but they add no size.
            size = min(factorization.rank, int(item.problem.costs @ point[item.binaries]))
            point[item.rss], point[item.size] = rss, size
            if item.uses_criterion:
                point[item.criterion] = item.compute_criterion(rss, size)
        value = float(model.cost @ point)
        if value < self.value and model.is_feasible(point):
            self.incumbent, self.value = point, value
            self.on_improvement()


def _fix_by_penalties(
    model: EmbeddedModel, bounds: np.ndarray, penalties: np.ndarray, gap: float
) -> np.ndarray:
    """Return `bounds` without the values at which the Lagrangian exceeds its minimum by `gap`."""
    tightened = bounds.copy()
    for side, direction in ((0, -1), (1, 1)):
        indices = np.flatnonzero((penalties[side] > gap) & (penalties[side] < np.inf))
        distances = (bounds[1, indices] - bounds[0, indices]) * gap / penalties[side, indices]
        distances = np.where(model.is_integer[indices], np.floor(distances + 1e-9), distances)
        tightened[side, indices] = bounds[1 - side, indices] + direction * distances
    return tightened


def _restrict_node(node: Subproblem, bound: float, bounds: np.ndarray) -> list[Subproblem]:
    """Return `node` with `bound` and `bounds`, unless they are empty."""
    is_empty = (bounds[0] > bounds[1]).any()
    return [] if is_empty else [replace(node, bound=max(bound, node.bound), bounds=bounds)]


def _split_node(node: Subproblem, branch: Branch, child_bounds: np.ndarray) -> list[Subproblem]:
    down, up = (replace(node, bound=float(x), bounds=node.bounds.copy()) for x in child_bounds)
    down.bounds[1, branch.variable] = min(branch.down_limit, node.bounds[1, branch.variable])
    up.bounds[0, branch.variable] = max(branch.up_limit, node.bounds[0, branch.variable])
    return [up, down] if branch.is_up_first else [down, up]
