"""One thread's best-first search. It expands nodes on a working set, and prices them in batches.

A node's bound on the working set is at least its bound on all columns. Branching on an unpriced
node is therefore never wasted, and only the leaves of each slice need the pass over X.
"""

import heapq
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np

from pyomo_subset.problem.constraints import make_mask
from pyomo_subset.problem.wide.problem import get_wide_design
from pyomo_subset.search.common.protocols import Subproblem
from pyomo_subset.search.common.trail import FREE
from pyomo_subset.search.solution_pool import RSS_UPPER_BOUND, SolutionPool
from pyomo_subset.search.wide.node import (
    CutoffCurve,
    LinearBound,
    WideNode,
    is_diffuse,
    select_branching_term,
)
from pyomo_subset.search.wide.propagation import Propagator
from pyomo_subset.search.wide.relaxation import NodeParameters
from pyomo_subset.search.wide.working_set import WorkingSet

_NODES_PER_SLICE = 32
# Beyond this many open nodes the search is depth-first, which bounds its memory.
_MAX_OPEN_NODES = 10_000
_MAX_SHARED_NODES = 8
_MAX_SOLVES_PER_NODE = 12
# The fraction of a node's gap that may be due to unconverged slopes, and again to outside terms.
_MIN_TOLERANCE, _MAX_TOLERANCE = 0.01, 0.5
# Within that range, the error is this fraction of the loss, so that wide gaps still shrink.
_LOSS_TOLERANCE = 0.015
# The bounds by size are recomputed once per this many open nodes and slice.
_NODES_PER_BOUND_UPDATE = 500


class WideWorker:
    """Searches a heap of WideNodes; a Subproblem's node is a list of them."""

    def __init__(
        self,
        pool: SolutionPool,
        working_set: WorkingSet,
        root_status: np.ndarray,
        propagator: Propagator | None,
        shift: float,
    ) -> None:
        self._pool, self._working_set, self._propagator = pool, working_set, propagator
        self._costs, self._is_free, self._shift = pool.problem.costs, root_status == FREE, shift
        self._free_constants = np.flatnonzero(self._is_free & (self._costs == 0))
        design = get_wide_design(pool.problem)
        widths = design.matrix.term_widths
        # Whether each free term that can fill a single unit of size is a single column.
        self._has_simple_terms = not (
            len(self._free_constants) or (widths[self._costs == 1] > 1).any()
        )
        # The rounding error of a loss that is computed from inner products.
        self._loss_error = 1e-11 / design.ridge + 1e-9
        self._tss = design.tss / design.y_scale**2
        self._min_rss = design.r0
        self._cutoffs = CutoffCurve(pool.get_cutoffs(), self._min_rss)
        self._open_nodes: list[WideNode] = []
        # The nodes of this slice that are not priced yet: a heap, and those that seem pruned.
        self._unpriced_nodes: list[WideNode] = []
        self._closing_nodes: list[WideNode] = []
        self._rss_lower_bounds = np.full(len(self._cutoffs.values), inf)
        self._slices_since_update = 0
        self._is_cancelled = self.is_blocked = False
        self.node_count = 0

    def load_subproblem(self, subproblem: Subproblem) -> None:
        """Add the nodes of `subproblem` to the open ones."""
        bounds = self._rss_lower_bounds if self._open_nodes else inf
        self._rss_lower_bounds = np.minimum(bounds, subproblem.rss_lower_bounds)
        for node in subproblem.node:
            self._push_node(replace(node))

    def run_slice(self, nanoseconds: float, node_budget: int) -> bool:
        """Expand and price one batch of nodes; return whether open nodes remain."""
        if nanoseconds == 0:
            return True
        if (cutoffs := self._pool.get_cutoffs()) is not self._cutoffs.source:
            self._cutoffs = CutoffCurve(cutoffs, self._min_rss)
            nodes, self._open_nodes = self._open_nodes, []
            for node in nodes:
                self._push_node(node)
        self._working_set.evict_unused_terms()
        self._expand_nodes(self.node_count + node_budget)
        self._price_nodes()
        self.is_blocked &= bool(self._open_nodes) and not self._open_nodes[0].needs_solve
        self._slices_since_update += 1
        return bool(self._open_nodes) or self._is_cancelled

    def cancel_search(self) -> None:
        """Interrupt the current slice, from any thread. The worker cannot be used afterwards."""
        self._is_cancelled = True

    def get_rss_lower_bounds(self) -> np.ndarray:
        """Return, by size, a lower bound on the scaled RSS of the open nodes."""
        is_due = self._slices_since_update * _NODES_PER_BOUND_UPDATE >= len(self._open_nodes)
        if is_due or self.is_blocked:
            self._rss_lower_bounds = self._compute_bounds(self._open_nodes)
            self._slices_since_update = 0
        return self._rss_lower_bounds

    def split_subproblem(self) -> Subproblem | None:
        """Remove and return every second one of the best nodes, or None if there is only one."""
        count = min(len(self._open_nodes) // 2, _MAX_SHARED_NODES)
        nodes = [heapq.heappop(self._open_nodes) for _ in range(2 * count)]
        for node in nodes[::2]:
            heapq.heappush(self._open_nodes, node)
        return Subproblem(nodes[1::2], self._compute_bounds(nodes[1::2])) if count else None

    def export_subproblems(self) -> list[Subproblem]:
        """Return all open nodes, in up to two subproblems."""
        halves = filter(None, (self._open_nodes[::2], self._open_nodes[1::2]))
        return [Subproblem(nodes, self._compute_bounds(nodes)) for nodes in halves]

    def _compute_bounds(self, nodes: list[WideNode]) -> np.ndarray:
        """Return the least bound by size; on one size range it is concave, so a chord is valid."""
        end_values: dict[tuple[int, int], tuple[float, float]] = {}
        for node in nodes:
            (intercept, slope), low, high = node.bound, node.min_size, node.max_size
            first, last = end_values.get((low, high), (inf, inf))
            first, last = min(first, intercept - slope * low), min(last, intercept - slope * high)
            end_values[low, high] = first, last
        bounds = np.full(len(self._cutoffs.values), inf)
        for (low, high), (first, last) in end_values.items():
            chord = np.linspace(first, last, high - low + 1).clip(self._min_rss)
            np.minimum(bounds[low : high + 1], chord, out=bounds[low : high + 1])
        return bounds

    def _push_node(self, node: WideNode) -> None:
        """Add `node` to the open nodes, without the sizes that its bound prunes."""
        if self._cutoffs.restrict_sizes(node):
            slack = self._cutoffs.compute_slack(node, node.bound)
            node.priority = self._compute_priority(node, slack)
            heapq.heappush(self._open_nodes, node)

    def _compute_priority(self, node: WideNode, slack: float) -> float:
        """Return `slack`, or a priority that dives if memory is full or no solution is known."""
        has_cutoff = self._cutoffs.values[node.min_size] < RSS_UPPER_BOUND
        if has_cutoff and len(self._open_nodes) < _MAX_OPEN_NODES:
            return slack
        return min(slack, -10.0 * (len(node.fixed_in) + has_cutoff * len(node.fixed_out) + 1))

    def _expand_nodes(self, max_node_count: int) -> None:
        """Solve or branch on the best nodes, until a batch is ready to be priced."""
        self.is_blocked, has_rounded = False, False
        for _ in range(2 * _NODES_PER_SLICE):
            heaps = [heap for heap in (self._open_nodes, self._unpriced_nodes) if heap]
            batch_size = len(self._unpriced_nodes) + len(self._closing_nodes)
            if not heaps or self._is_cancelled or batch_size >= _NODES_PER_SLICE:
                return
            heap = min(heaps, key=lambda nodes: nodes[0].priority)
            if heap[0].needs_solve:
                self._solve_node(heapq.heappop(heap))
            elif self.node_count + 2 > max_node_count:
                self.is_blocked = True
                return
            else:
                node = heapq.heappop(heap)
                if not has_rounded:
                    self._round_relaxation(node)
                    has_rounded = True
                for child in self._create_children(node):
                    self.node_count += 1
                    self._solve_node(child)

    def _create_children(self, node: WideNode) -> list[WideNode]:
        """Return the two children of `node`, or none after adding its subsets to the pool."""

        def create_child(**changes: Any) -> WideNode:
            return WideNode(**{**vars(node), "needs_solve": True, "solve_count": 0, **changes})

        if (size := self._cutoffs.select_branching_size(node)) is not None:
            return [create_child(max_size=size), create_child(min_size=size + 1)]
        if self._should_complete(node):
            self._add_completions(node)
            return []
        term = select_branching_term(node.relaxation)
        if term is None and (term := self._find_free_term(node)) is None:
            self._add_solution(node.fixed_in)
            return []
        return [
            create_child(fixed_in=np.append(node.fixed_in, term)),
            create_child(fixed_out=np.append(node.fixed_out, term)),
        ]

    def _should_complete(self, node: WideNode) -> bool:
        """Return whether one pass over X that tries every last column beats branching."""
        is_last = node.max_size == node.fixed_size + 1 and self._has_simple_terms
        return is_last and node.relaxation is not None and is_diffuse(node.relaxation)

    def _add_completions(self, node: WideNode) -> None:
        """Add to the pool the fixed terms alone, and with each column that may meet the cutoff."""
        design = get_wide_design(self._pool.problem)
        self._working_set.add_terms(node.fixed_in)
        columns = design.matrix.get_term_columns(node.fixed_in)
        gains = design.matrix.sum_by_term(design.estimate_gains(columns, len(columns)))
        losses = self._working_set.compute_loss(node.fixed_in) - gains - self._loss_error
        is_candidate = self._is_free & (self._costs == 1)
        is_candidate[node.fixed_in] = is_candidate[node.fixed_out] = False
        terms = np.flatnonzero(is_candidate & (losses <= self._cutoffs.values[node.max_size]))
        self._add_solution(node.fixed_in)
        for term in terms[np.argsort(losses[terms])]:
            if self._is_cancelled or not self._pool.is_within_cutoff(node.max_size, losses[term]):
                break
            self._pool.add_solution(make_mask(len(self._costs), [*node.fixed_in, term]))

    def _find_free_term(self, node: WideNode) -> int | None:
        """Return any free term that fits within the node's sizes."""
        is_free = self._is_free & (self._costs <= node.max_size - node.fixed_size)
        is_free[node.fixed_in] = is_free[node.fixed_out] = False
        return int(is_free.argmax()) if is_free.any() else None

    def _solve_node(self, node: WideNode) -> None:
        """Propagate and solve `node`, and queue it for pricing unless it is closed."""
        if self._propagator is not None:
            if (fixings := self._propagator.extend_fixings(node.fixed_in, node.fixed_out)) is None:
                return
            node.fixed_in, node.fixed_out = fixings
        node.fixed_size = int(self._costs[node.fixed_in].sum())
        node.min_size, node.needs_solve = max(node.min_size, node.fixed_size), False
        if not self._cutoffs.restrict_sizes(node):
            return
        if node.max_size == node.fixed_size:
            self._process_full_node(node)
            return
        working_set = self._working_set
        relaxation = node.relaxation = working_set.solve_node(
            node.fixed_in, node.fixed_out, node.relaxation, self._create_parameters(node)
        )
        node.solve_count += 1
        slope = relaxation.threshold**2 / working_set.diagonal
        node.restricted_bound = LinearBound(relaxation.intercept + slope * node.fixed_size, slope)
        slack = self._cutoffs.compute_slack(node, node.restricted_bound)
        if slack > 0:
            self._closing_nodes.append(node)
            return
        node.priority = self._compute_priority(node, slack)
        heapq.heappush(self._unpriced_nodes, node)

    def _process_full_node(self, node: WideNode) -> None:
        """Process a node in which only terms without a cost can still be selected."""
        node.relaxation = None
        if len(self._free_constants) and self._find_free_term(node) is not None:
            self._push_node(node)
        else:
            self._add_solution(node.fixed_in)

    def _create_parameters(self, node: WideNode) -> NodeParameters:
        chord = self._cutoffs.compute_chord(node)
        return NodeParameters(
            tss=self._tss,
            diagonal=self._working_set.diagonal,
            shift=self._shift,
            min_cost=float(node.min_size - node.fixed_size),
            max_cost=float(node.max_size - node.fixed_size),
            slope=chord.slope,
            cutoff=chord.evaluate_size(node.fixed_size),
            tolerance=self._compute_tolerance(node),
        )

    def _compute_tolerance(self, node: WideNode) -> float:
        gap = max(-self._cutoffs.compute_slack(node, node.bound), 1e-300)
        tolerance = _LOSS_TOLERANCE * self._cutoffs.values.item(node.min_size) / gap
        return min(max(tolerance, _MIN_TOLERANCE), _MAX_TOLERANCE)

    def _price_nodes(self) -> None:
        """Extend the batch's bounds to all columns, and return the unpruned nodes to the heap."""
        nodes = [*self._unpriced_nodes, *self._closing_nodes]
        self._unpriced_nodes, self._closing_nodes = [], []
        losses, ratios = np.zeros(len(nodes)), None
        if nodes and not self._working_set.is_complete:
            relaxations = [node.relaxation for node in nodes if node.relaxation]
            losses, ratios = self._working_set.price_terms(relaxations, lambda: self._is_cancelled)
        open_nodes = []
        for node, loss in zip(nodes, losses.tolist(), strict=True):
            bound = LinearBound(node.restricted_bound.intercept - loss, node.restricted_bound.slope)
            slack = self._cutoffs.compute_slack(node, bound)
            if slack > 0:
                continue
            if slack > self._cutoffs.compute_slack(node, node.bound):
                node.bound = bound
            is_weakened = loss > -self._compute_tolerance(node) * slack
            node.needs_solve = is_weakened and node.solve_count < _MAX_SOLVES_PER_NODE
            open_nodes.append(node)
        needs_terms = ratios is not None and any(node.needs_solve for node in open_nodes)
        has_new_terms = needs_terms and self._working_set.add_best_terms(np.asarray(ratios), 1.0)
        for node in open_nodes:
            node.needs_solve &= has_new_terms
            self._push_node(node)

    def _round_relaxation(self, node: WideNode) -> None:
        """Try the fixed terms and the largest free ones, up to the relaxation's cost."""
        if (relaxation := node.relaxation) is not None:
            terms = relaxation.terms[np.argsort(-relaxation.magnitudes)]
            terms = terms[np.cumsum(self._costs[terms]) <= relaxation.cost + 0.5]
            self._add_solution(np.append(node.fixed_in, terms))

    def _add_solution(self, terms: np.ndarray) -> None:
        """Add the subset `terms` to the pool, unless the Gram matrix shows that it is too poor."""
        size, loss = int(self._costs[terms].sum()), self._working_set.compute_loss(terms)
        if self._pool.is_within_cutoff(size, loss - self._loss_error):
            self._pool.add_solution(make_mask(len(self._costs), terms))
