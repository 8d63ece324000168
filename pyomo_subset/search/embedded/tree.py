"""The open nodes of one branch-and-bound tree, taken by best bound with depth-first plunges."""

import heapq
import itertools
import math

from pyomo_subset.search.embedded.node import NodeProcessor, Subproblem

# Past this much memory in open nodes, the search continues depth first.
_MAX_QUEUE_BYTES = 200e6


class Tree:
    """The nodes below `root`. An exception in `process_next` loses none, so `bound` stays valid."""

    def __init__(self, processor: NodeProcessor, root: Subproblem) -> None:
        self.processor, self.node_count = processor, 0
        self._stack, self._counter = [root], itertools.count()
        self._heap: list[tuple[float, int, Subproblem]] = []
        self._max_heap_length = _MAX_QUEUE_BYTES / (5 * root.bounds.nbytes)

    @property
    def bound(self) -> float:
        """The least bound of the open nodes; infinity if there is none."""
        nodes = [*self._stack, *(item[-1] for item in self._heap[:1])]
        return min((node.bound for node in nodes), default=math.inf)

    @property
    def next_node(self) -> Subproblem | None:
        """The node at which the current plunge continues, if it does."""
        return self._stack[-1] if self._stack else None

    def process_next(self) -> bool:
        """Process one node; return False if none is left."""
        cutoff, stack = self.processor.cutoff, self._stack
        while stack and stack[-1].bound >= cutoff:
            stack.pop()
        if not stack:
            if not self._heap or self._heap[0][0] >= cutoff:
                self._heap.clear()
                return False
            stack.append(self._heap[0][-1])
            heapq.heappop(self._heap)
        children = self.processor.process_node(stack[-1])
        # A lone child is the same node, with tighter bounds.
        self.node_count += len(children) != 1
        if len(self._heap) < self._max_heap_length and cutoff < math.inf:
            for child in children[1:]:
                heapq.heappush(self._heap, (child.bound, next(self._counter), child))
            children = children[:1]
        stack[-1:] = reversed(children)
        return True
