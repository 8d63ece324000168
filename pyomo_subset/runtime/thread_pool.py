"""Threads for kernels that poll a Deadline's stop flag."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from pyomo_subset.runtime.blas import limit_blas_threads
from pyomo_subset.runtime.deadline import Deadline

T = TypeVar("T")
_POLL_SECONDS = 0.1


class ThreadPool:
    """The threads of one call. All of them terminate before the call returns."""

    def __init__(self, thread_count: int, deadline: Deadline) -> None:
        self.thread_count, self.deadline = thread_count, deadline

    def map(self, task: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """Return `task` of each item, in order, computed on all threads."""
        if self.thread_count == 1 or len(items) == 1:
            return [task(item) for item in items]
        with ThreadPoolExecutor(self.thread_count) as executor:
            return list(executor.map(task, items))

    def run_supervised(
        self, task: Callable[[], T], on_poll: Callable[[], None] = lambda: None
    ) -> T:
        """Run `task` in another thread, and set the stop flag at the deadline or on Ctrl-C."""
        deadline = self.deadline
        future: Future[T] = Future()

        def run_task() -> None:
            try:
                with limit_blas_threads():
                    result = task()
                future.set_result(result)
            except BaseException as error:
                future.set_exception(error)

        try:
            if deadline.is_expired():
                deadline.request_stop("time_limit")
            threading.Thread(target=run_task, daemon=True).start()
            while not (future.done() or deadline.stop_reason):
                if wait([future], min(deadline.get_remaining_seconds(), _POLL_SECONDS)).not_done:
                    if deadline.is_expired():
                        deadline.request_stop("time_limit")
                    on_poll()
        except KeyboardInterrupt:
            deadline.request_stop("interrupted")
        finally:
            if not future.done():
                deadline.stop_flag[0] = True
        return future.result()
