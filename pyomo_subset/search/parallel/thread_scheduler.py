"""Threads that share one tree: each splits off a subproblem when the shared queue is short."""

import threading
from collections.abc import Callable

import numpy as np

from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.search.common.protocols import (
    UNLIMITED_NODES,
    Heuristic,
    SearchMethod,
    Subproblem,
    Worker,
)
from pyomo_subset.search.solution_pool import SolutionPool

_SLICE_NANOSECONDS = 2e6
# Small problems finish faster than a thread starts, and their slices are short enough for Ctrl-C.
_MAX_SERIAL_SECONDS = 0.01
# The heuristic never ends: on nearly dependent columns, it can need hundreds of restarts.
_EARLY_RESTART_COUNT, _EARLY_HEURISTIC_SHARE, _LATE_HEURISTIC_SHARE = 200, 0.1, 0.03


class ThreadScheduler:
    """Searches the subtree of `root` on worker threads, which the calling thread monitors."""

    def __init__(
        self,
        method: SearchMethod,
        pool: SolutionPool,
        root: Subproblem,
        heuristic: Heuristic | None,
        thread_count: int,
        node_limit: int = UNLIMITED_NODES,
        on_root_end: Callable[[np.ndarray], None] | None = None,
    ) -> None:
        """`on_root_end` receives the root's bounds, by size, before its first branching."""
        self._method, self._pool, self._heuristic = method, pool, heuristic
        self._thread_count, self._node_limit = thread_count, node_limit
        self._on_root_end = on_root_end
        # The nodes that are neither created nor reserved by a running slice.
        self._unreserved_nodes = node_limit - 1
        self._slice_count = 0
        self.is_at_node_limit = False
        self._workers = [method.create_worker(pool)]
        self._queue = [root]
        self._worker_bounds: dict[Worker, np.ndarray] = {}
        self._lock = threading.Lock()
        self._queue_changed = threading.Condition(self._lock)
        self._stop_event, self._resume_event = threading.Event(), threading.Event()
        self._error: BaseException | None = None
        self._stopwatch = Deadline()
        self._heuristic_seconds = 0.0
        self._has_started_threads = False

    @property
    def node_count(self) -> int:
        """The number of nodes created, including the root."""
        return 1 + sum(worker.node_count for worker in self._workers)

    def get_open_bounds(self) -> list[np.ndarray]:
        """Return each open subproblem's lower bounds on the scaled RSS, by size."""
        with self._lock:
            return [
                *self._worker_bounds.values(),
                *(subproblem.rss_lower_bounds for subproblem in self._queue),
            ]

    def run_search(self, seconds: float) -> bool:
        """Continue the search for up to `seconds`; return whether it has terminated."""
        self._resume_event.set()
        if not self._has_started_threads:
            if self._method.has_short_slices:
                serial_deadline = Deadline(min(seconds, _MAX_SERIAL_SECONDS))
                while (
                    self._run_worker_slice(self._workers[0], 0) and not serial_deadline.is_expired()
                ):
                    pass
                if self._stop_event.is_set() or seconds <= _MAX_SERIAL_SECONDS:
                    return self._stop_event.is_set()
            self._start_threads()
        is_complete = self._stop_event.wait(seconds)
        if self._error is not None:
            raise self._error
        return is_complete

    def pause_search(self) -> None:
        """Block the threads after their current slices, until the next `run_search`."""
        self._resume_event.clear()

    def stop_search(self) -> None:
        """Signal the threads to exit; their unfinished subproblems remain in `get_open_bounds`."""
        with self._lock:
            self._stop_event.set()
            self._resume_event.set()
            for worker in self._workers:
                worker.cancel_search()
            self._queue_changed.notify_all()

    def _start_threads(self) -> None:
        self._has_started_threads = True
        # An empty slice, so that any compilation happens on the calling thread.
        self._workers[0].run_slice(0.0, 0)
        self._workers += [
            self._method.create_worker(self._pool) for _ in range(self._thread_count - 1)
        ]
        for worker in self._workers:
            threading.Thread(
                target=self._run_worker, args=(worker,), name="subset", daemon=True
            ).start()

    def _run_worker(self, worker: Worker) -> None:
        try:
            while self._run_worker_slice(worker, self._thread_count - 1):
                self._resume_event.wait()
        except BaseException as error:
            self._error = error
            self.stop_search()

    def _run_worker_slice(self, worker: Worker, min_queue_length: int) -> bool:
        """Run one slice and refill the queue to `min_queue_length`; return whether to continue."""
        with self._lock:
            while worker not in self._worker_bounds and not self._stop_event.is_set():
                if self._queue:
                    worker.load_subproblem(self._queue[0])
                    self._worker_bounds[worker] = self._queue[0].rss_lower_bounds
                    del self._queue[0]
                else:
                    self._queue_changed.wait()
            if self._stop_event.is_set():
                return False
            node_budget, initial_node_count = self._reserve_nodes(), worker.node_count
        nanoseconds = _SLICE_NANOSECONDS * max(1, self._thread_count / 4)
        has_open_nodes = worker.run_slice(nanoseconds, node_budget)
        with self._lock:
            if self._stop_event.is_set():
                return False
            self._unreserved_nodes += node_budget - (worker.node_count - initial_node_count)
            if has_open_nodes:
                self._share_nodes(worker, min_queue_length)
                self._worker_bounds[worker] = worker.get_rss_lower_bounds()
            else:
                del self._worker_bounds[worker]
            is_complete = not (self._worker_bounds or self._queue)
            is_root_end = worker.is_blocked and self._on_root_end is not None
            if worker.is_blocked:
                self._handle_blocked_worker(worker)
        if is_complete or self.is_at_node_limit:
            self.stop_search()
            return False
        if is_root_end:
            # Reporting the root's bounds must not shorten the one slice that always runs.
            return self._run_worker_slice(worker, min_queue_length)
        if worker is self._workers[0] and not worker.is_blocked:
            self._improve_incumbent()
        return True

    def _share_nodes(self, worker: Worker, min_queue_length: int) -> None:
        """Refill the queue from `worker`.

        Best-first workers also take its oldest entry, so that no queued node stalls the bound.
        """
        oldest = self._queue.pop(0) if self._method.is_best_first and self._queue else None
        if len(self._queue) < min_queue_length and (subproblem := worker.split_subproblem()):
            self._queue.append(subproblem)
            self._queue_changed.notify()
        if oldest is not None:
            worker.load_subproblem(oldest)

    def _reserve_nodes(self) -> int:
        """Return one slice's node budget, which is 0 until the root's bounds are reported."""
        if self._on_root_end is not None:
            return 0
        share = max(self._unreserved_nodes // self._thread_count, 2)
        node_budget = min(share, self._unreserved_nodes)
        self._unreserved_nodes -= node_budget
        return node_budget

    def _handle_blocked_worker(self, worker: Worker) -> None:
        """Report the root's end, detect the node limit, or wait for other slices' unused nodes."""
        if self._on_root_end is not None:
            self._on_root_end(self._worker_bounds[worker])
            self._on_root_end = None
        if self._node_limit < UNLIMITED_NODES and self.node_count + 2 > self._node_limit:
            self.is_at_node_limit = True
        elif self._unreserved_nodes < 2:
            self._queue_changed.wait(_SLICE_NANOSECONDS * 1e-9)

    def _improve_incumbent(self) -> None:
        """Restart the heuristic, within its share of the time."""
        if self._heuristic is None:
            return
        is_early = self._heuristic.restart_count < _EARLY_RESTART_COUNT
        share = _EARLY_HEURISTIC_SHARE if is_early else _LATE_HEURISTIC_SHARE
        elapsed_seconds = self._stopwatch.get_elapsed_seconds()
        self._slice_count += 1
        if self._node_limit < UNLIMITED_NODES:
            # Slices are deterministic and the clock is not, so this result is reproducible.
            is_due = self._heuristic.restart_count <= share * self._slice_count
        else:
            seconds = self._heuristic_seconds + self._heuristic.restart_seconds
            is_due = seconds < share * elapsed_seconds
        if is_due:
            self._heuristic.run_restart()
            self._heuristic_seconds += self._stopwatch.get_elapsed_seconds() - elapsed_seconds
