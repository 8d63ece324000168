"""Primal heuristics over the whole model: complete a subset, and search its neighbourhood."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pyomo_subset.problem.neighborhood import estimate_additions
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.search.embedded.node import NodeProcessor
from pyomo_subset.search.embedded.tree import Tree

_MAX_COMPLETION_NODES = 200


class PrimalHeuristic:
    """Finds incumbents for `processor`. An assignment is a mask over the model's `binaries`."""

    def __init__(self, processor: NodeProcessor) -> None:
        self.processor, self.model = processor, processor.model
        self._completed: set[bytes] = set()
        self._local_optimum = math.inf

    def complete_assignment(self, assignment: np.ndarray, start: np.ndarray | None = None) -> bool:
        """Optimise all but the binaries; return whether the node limit allowed a proof of that."""
        if assignment.tobytes() in self._completed:
            return True
        processor, root = self.processor, self.processor.create_root()
        lower, upper = root.bounds[:, self.model.binaries]
        if ((assignment < lower) | (assignment > upper)).any():
            return True
        root.bounds[:, self.model.binaries] = assignment
        root = root if start is None else replace(root, start=start)
        # The main tree covers these nodes too, so nothing that they leave open counts.
        unresolved_bounds, processor.unresolved_bounds = processor.unresolved_bounds, []
        tree, is_complete = Tree(processor, root), False
        try:
            for _ in range(_MAX_COMPLETION_NODES):
                if is_complete := not tree.process_next():
                    break
                if processor.incumbent is not None and processor.deadline.is_expired():
                    break
            is_complete = is_complete and not processor.unresolved_bounds
        finally:
            processor.unresolved_bounds = unresolved_bounds
        if is_complete:
            self._completed.add(assignment.tobytes())
        return is_complete

    def run_local_search(self, deadline: Deadline, max_failures: float = math.inf) -> None:
        """Take improving adds, drops and swaps until there is none, or `max_failures` in a row."""
        processor = self.processor
        if processor.incumbent is not None and len(self.model.support_groups) > 1:
            self._add_terms_greedily(processor.incumbent, deadline)
        while processor.incumbent is not None and processor.value < self._local_optimum:
            value, failure_count = processor.value, 0
            for neighbor in self._generate_neighbors(processor.incumbent, deadline):
                if failure_count >= max_failures or deadline.is_expired():
                    return
                failure_count += neighbor.tobytes() not in self._completed
                self.complete_assignment(neighbor, processor.incumbent)
                if processor.value < value:
                    break
            else:
                if deadline.is_expired():
                    return
                self._local_optimum = value

    def _add_terms_greedily(self, point: np.ndarray, deadline: Deadline) -> None:
        """Add terms while their estimates improve, and complete only the last assignment.

        Many regressions need many moves, and completing one is then far slower than estimating it.
        """
        current, value = point[self.model.binaries] > 0.5, self.processor.cutoff
        while not deadline.is_expired():
            if (move := next(self._generate_moves(current, None, value), None)) is None:
                break
            value, current = move
        self.complete_assignment(current, point)

    def _generate_neighbors(self, point: np.ndarray, deadline: Deadline) -> Iterator[np.ndarray]:
        """Yield the neighbours that least squares and propagation do not rule out, best first."""
        model, moves = self.model, list[tuple[float, np.ndarray]]()
        current = point[model.binaries] > 0.5
        is_free = (model.lower < model.upper)[model.binaries]
        for dropped in [None, *np.flatnonzero(current & is_free)]:
            if deadline.is_expired():
                return
            moves += self._generate_moves(current, dropped, self.processor.cutoff)
        yield from (neighbor for _, neighbor in sorted(moves, key=lambda move: move[0]))

    def _generate_moves(
        self, current: np.ndarray, dropped: int | None, cutoff: float
    ) -> Iterator[tuple[float, np.ndarray]]:
        """Yield each addition to `current` without `dropped`, after its bound below `cutoff`."""
        model, kept = self.model, current & (np.arange(len(current)) != dropped)
        bounds = np.array([model.lower, model.upper])
        variables, minima = self._bound_measures(kept)
        bounds[:, model.binaries] = kept
        base = compute_min_cost(model.cost, bounds, variables)
        estimates = (
            base + np.append(model.cost[model.binaries], 0.0) + model.cost[variables] @ minima
        )
        is_free = (model.lower < model.upper)[model.binaries]
        is_candidate = np.append(~current & is_free, dropped is not None) & ~(estimates >= cutoff)
        for added in np.flatnonzero(is_candidate)[np.argsort(estimates[is_candidate])]:
            neighbor, trial = kept | (np.arange(len(kept)) == added), bounds.copy()
            trial[:, model.binaries], trial[0, variables] = neighbor, minima[:, added]
            if self.processor.presolver.propagate_bounds(trial, cutoff):
                yield compute_min_cost(model.cost, trial), neighbor

    def _bound_measures(self, kept: np.ndarray) -> tuple[list[int], np.ndarray]:
        """Return the RSS and criterion variables, and their minima after each addition to `kept`.

        The last column of the minima is for `kept` alone.
        """
        variables, minima = [], []
        for item in self.model.regressions:
            owners = np.searchsorted(self.model.binaries, item.column_binaries)
            rss, sizes = estimate_additions(item.problem, owners, kept)
            variables.append(item.rss)
            minima.append(rss / item.variance * (1 - 1e-9))
            if item.uses_criterion:
                objective = item.objective
                variables.append(item.criterion)
                losses = objective.compute_loss(minima[-1], np.log)
                minima.append(losses + np.minimum(objective.size_penalties[sizes], 1e100))
        return variables, np.array(minima)


def compute_min_cost(
    cost: np.ndarray, bounds: np.ndarray, skipped: list[int] | None = None
) -> float:
    """Return the minimum of `cost @ x` within `bounds`, without the variables `skipped`."""
    corner = np.where(cost > 0, bounds[0], np.where(cost < 0, bounds[1], 0.0))
    corner[skipped or []] = 0.0
    return float(cost @ corner)
