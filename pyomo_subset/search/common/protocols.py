"""What the driver and the schedulers require of a branch and bound."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.search.solution_pool import SolutionPool

# A node budget that no search exhausts, and that fits a kernel's 64-bit integer.
UNLIMITED_NODES = 1 << 60


class Subproblem(NamedTuple):
    """An open node in its worker's own format, and by size a lower bound on its scaled RSS."""

    node: Any
    rss_lower_bounds: np.ndarray


class Worker(Protocol):
    """One thread's search of one Subproblem at a time."""

    @property
    def node_count(self) -> int:
        """The number of nodes that this worker has created."""

    @property
    def is_blocked(self) -> bool:
        """Whether the last slice ended at a branching that exceeded its node budget."""

    def load_subproblem(self, subproblem: Subproblem) -> None:
        """Open `subproblem`; unless the method is best-first, no other node may be open."""

    def run_slice(self, nanoseconds: float, node_budget: int) -> bool:
        """Search briefly, creating up to `node_budget` nodes; return whether open nodes remain."""

    def cancel_search(self) -> None:
        """Interrupt the current slice, from any thread. The worker cannot be used afterwards."""

    def get_rss_lower_bounds(self) -> np.ndarray:
        """Return, by size, a lower bound on the scaled RSS of the open nodes."""

    def split_subproblem(self) -> Subproblem | None:
        """Remove and return an open node, or return None if there is only one."""

    def export_subproblems(self) -> list[Subproblem]:
        """Return all open nodes."""


class Heuristic(Protocol):
    """A multistart heuristic that adds incumbents to a pool."""

    restart_count: int
    # An estimate of the time of the next restart.
    restart_seconds: float

    def run_restart(self) -> None:
        """Run one local search."""


class SearchMethod(Protocol):
    """The picklable input of one kind of branch and bound."""

    @property
    def has_short_slices(self) -> bool:
        """Whether slices may run on the calling thread without delaying Ctrl-C."""

    @property
    def is_best_first(self) -> bool:
        """Whether workers order their nodes by bound, and accept more at any time."""

    @property
    def has_bounds(self) -> bool:
        """Whether nodes can be pruned; otherwise only the heuristic runs."""

    def create_root(self, rss_lower_bounds: np.ndarray) -> Subproblem:
        """Return the root of the sizes at which `rss_lower_bounds` is finite."""

    def create_worker(self, pool: SolutionPool) -> Worker:
        """Return a worker that adds its solutions to `pool`."""

    def create_heuristic(self, pool: SolutionPool, deadline: Deadline) -> Heuristic:
        """Return a heuristic that adds its solutions to `pool`."""
