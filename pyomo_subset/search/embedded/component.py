"""The search of one connected component: its tree, interleaved with heuristics and rankings."""

import math
from dataclasses import replace

import numpy as np
from scipy import sparse

from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions
from pyomo_subset.search.embedded.heuristics import PrimalHeuristic, compute_min_cost
from pyomo_subset.search.embedded.model import EmbeddedModel
from pyomo_subset.search.embedded.node import NodeProcessor
from pyomo_subset.search.embedded.ranking import (
    bound_criterion,
    choose_ranking_lengths,
    rank_subsets,
)
from pyomo_subset.search.embedded.relaxation.relaxation import Relaxation
from pyomo_subset.search.embedded.size_paths import SizePaths, has_separable_subsets
from pyomo_subset.search.embedded.tree import Tree

_QUICK_SEARCH_FAILURES = 3
_ROUNDING_INTERVAL = 10
_STEPS_BEFORE_BOUNDING, _BOUNDING_TIME_SHARE = 60, 0.3
_MAX_UNRESOLVED_NODES = 20
_INITIAL_PATH_SECONDS = 1.0
_REFIT_TOLERANCE = 1e-6
# Root reductions keep every solution within this of the incumbent, in units of a typical cost.
_ROOT_MARGIN = 1e-3


class ComponentSearch:
    """One component, whose objective is divided by `unit` so that a typical cost is 1."""

    def __init__(self, model: EmbeddedModel, tolerance: float, deadline: Deadline) -> None:
        measures = [index for item in model.regressions for index in (item.rss, item.criterion)]
        costs = np.abs(model.cost[measures] if model.cost[measures].any() else model.cost)
        self.unit = float(np.median(costs[costs > 0])) if costs.any() else 1.0
        self.model = replace(model, cost=model.cost / self.unit)
        self.processor = NodeProcessor(self.model, tolerance / self.unit, deadline)
        self.heuristic = PrimalHeuristic(self.processor)
        self._tree = Tree(self.processor, self.processor.create_root())
        self._ranking_lengths = list(choose_ranking_lengths(self.model))
        self._ranking_bound = -math.inf
        self._paths = SizePaths(self.heuristic) if has_separable_subsets(self.model) else None
        self._path_seconds, self._tree_timer = _INITIAL_PATH_SECONDS, Deadline(0)
        self._step_count, self._next_rounding, self._searched_value = 0, 0, math.inf

    @property
    def bound(self) -> float:
        """A lower bound on the component's objective, in the whole model's units."""
        processor = self.processor
        bound = max(min([self._tree.bound, *processor.unresolved_bounds]), self._ranking_bound)
        return self.unit * (processor.proved_bound if bound >= processor.cutoff else bound)

    @property
    def is_finished(self) -> bool:
        """Whether more time cannot help: the gap is closed, or unresolved nodes keep it open."""
        cutoff = self.processor.cutoff
        if (
            sum(bound < cutoff for bound in self.processor.unresolved_bounds)
            > _MAX_UNRESOLVED_NODES
        ):
            return True
        return max(self._tree.bound, self._ranking_bound) >= cutoff

    @property
    def value(self) -> float:
        """The incumbent's objective in the whole model's units, or infinity."""
        return self.unit * self.processor.value

    def run_step(self, options: SolveOptions, deadline: Deadline) -> None:
        """Process one node, or run one ranking or search of paths, within `deadline`."""
        processor, lengths, tree = self.processor, self._ranking_lengths, self._tree
        if self._paths and processor.node_count and self._tree_timer.is_expired():
            self._search_paths(self._paths, options, deadline)
            return
        # The tree goes first, for about as long as a ranking takes.
        if lengths and self._step_count >= lengths[0] - 1:
            bound = rank_subsets(self.heuristic, lengths[0], options, deadline)
            self._ranking_bound = max(self._ranking_bound, bound)
            if not deadline.is_expired():
                del lengths[0]
            return
        if self._step_count == _STEPS_BEFORE_BOUNDING and len(self.model.support_groups) > 1:
            self._bound_criteria(options, deadline)
        initial_count = tree.node_count
        tree.process_next()
        processor.node_count += tree.node_count - initial_count
        self._step_count += 1
        if initial_count == 0 and tree.bound == -math.inf:
            self._bound_root_by_presolve()
        if options.strengthen:
            self._run_heuristics(deadline)

    def _bound_root_by_presolve(self) -> None:
        """Bound the objective by its variables: without a cutoff, the relaxation may give none."""
        bounds = self.processor.create_root().bounds
        if self.processor.presolver.tighten_bounds(bounds, math.inf) is not None:
            self._ranking_bound = max(
                self._ranking_bound, compute_min_cost(self.model.cost, bounds)
            )

    def _search_paths(self, paths: SizePaths, options: SolveOptions, deadline: Deadline) -> None:
        """Extend `paths`; they alternate with the tree, in periods that grow geometrically."""
        seconds = min(self._path_seconds, 0.8 * deadline.get_remaining_seconds())
        paths.extend_paths(options, Deadline(seconds))
        self._ranking_bound = max(self._ranking_bound, paths.choose_sizes(deadline))
        self._paths = None if paths.is_complete else paths
        self._tree_timer = Deadline(self._path_seconds / 2)
        self._path_seconds *= 4

    def _bound_criteria(self, options: SolveOptions, deadline: Deadline) -> None:
        """Solve each regression alone, so that its subtree is pruned without the others' gaps."""
        regressions = self.model.regressions
        for index, regression in enumerate(regressions):
            share = deadline.create_subdeadline(_BOUNDING_TIME_SHARE / len(regressions))
            self.processor.presolver.min_criteria[index] = bound_criterion(
                regression, self.processor, options, share
            )

    def _run_heuristics(self, deadline: Deadline) -> None:
        if self._step_count >= self._next_rounding and (node := self._tree.next_node):
            self.heuristic.complete_assignment(node.start[self.model.binaries] > 0.5, node.start)
            self._next_rounding = _ROUNDING_INTERVAL + self._step_count * 11 // 10
        if self.processor.value < self._searched_value:
            self.heuristic.run_local_search(deadline, _QUICK_SEARCH_FAILURES)
            self._searched_value = self.processor.value

    def tighten_root(self, deadline: Deadline) -> Relaxation | None:
        """Return the root's relaxation, in bounds that every solution as good as ours satisfies."""
        model, incumbent = self.model, self.processor.incumbent
        if incumbent is None or self.processor.may_be_unbounded:
            return None
        value = self.processor.value
        value += model.objective_step + _ROOT_MARGIN + 1e-6 * abs(value)
        processor = NodeProcessor(model, 0.0, deadline, incumbent, value, node_limit=0)
        node = processor.create_root()
        while not deadline.is_expired():
            children = processor.process_node(node)
            if not children or processor.value < value:
                break
            lower, upper = np.swapaxes([child.bounds for child in children], 0, 1)
            node = replace(children[0], bounds=np.array([lower.min(axis=0), upper.max(axis=0)]))
            if len(children) > 1:
                break
        bounds = node.bounds.copy()
        if (factorizations := processor.presolver.tighten_bounds(bounds, value)) is None:
            return None
        relaxation = Relaxation(
            model, bounds, factorizations, node.start, node.parameters, deadline
        )
        relaxation.update_cuts(0)
        return relaxation

    def refit_incumbent(self) -> np.ndarray | None:
        """Return the incumbent, with the best fit among its ties if the objective omits a fit."""
        if self.processor.may_be_unbounded:
            return None
        model, point = self.model, self.processor.incumbent
        is_open = (
            r.is_linked and not model.cost[[r.rss, r.criterion]].any() for r in model.regressions
        )
        if point is None or not any(is_open):
            return point
        refit = replace(
            model,
            matrix=sparse.csr_array(model.dense_matrix),
            row_lower=np.append(model.row_lower, -np.inf),
            row_upper=np.append(model.row_upper, self.processor.value),
            cost=np.isin(np.arange(len(point)), [r.rss for r in model.regressions]).astype(float),
            lower=np.where(model.is_integer, point, model.lower),
            upper=np.where(model.is_integer, point, model.upper),
        )
        processor = NodeProcessor(refit, _REFIT_TOLERANCE, Deadline())
        PrimalHeuristic(processor).complete_assignment(point[model.binaries] > 0.5, point)
        if processor.incumbent is None:
            return point
        is_tied = (
            model.cost @ processor.incumbent <= self.processor.value + self.processor.tolerance
        )
        return processor.incumbent if is_tied else point
