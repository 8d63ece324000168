"""Cancel long set-up work, such as a factorisation or writing a model, at a limit or on Ctrl-C."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from pyomo_subset.runtime.deadline import Deadline

T = TypeVar("T")
# Set-up that ends this soon is finished whatever the limit, since it yields a bound.
MIN_SETUP_SECONDS = 0.5
_POLL_SECONDS = 0.05
_setup_deadline: ContextVar[Deadline | None] = ContextVar("setup_deadline", default=None)


class SetupCancelledError(Exception):
    """The set-up was stopped; it never reaches users."""


def is_cancelled() -> bool:
    """Return whether the enclosing `cancel_at` has reached its deadline."""
    deadline = _setup_deadline.get()
    return deadline is not None and (bool(deadline.stop_flag[0]) or deadline.is_expired())


def raise_if_cancelled() -> None:
    """Raise SetupCancelledError if `is_cancelled`. Long loops call this between their steps."""
    if is_cancelled():
        raise SetupCancelledError


@contextmanager
def cancel_at(deadline: Deadline) -> Iterator[None]:
    """Cancel the set-up work inside this context, on this thread, at `deadline`."""
    token = _setup_deadline.set(deadline)
    try:
        yield
    finally:
        _setup_deadline.reset(token)


def run_cancellable(task: Callable[[], T], deadline: Deadline) -> T:
    """Run `task` in a thread, so that no single LAPACK call delays the limit or Ctrl-C.

    A cancelled task ends at its next `raise_if_cancelled`.

    Raises:
        SetupCancelledError: If the task was stopped; `deadline.stop_reason` says why.
    """
    setup_deadline = deadline.create_subdeadline(min_seconds=MIN_SETUP_SECONDS)
    future: Future[T] = Future()

    def run_task() -> None:
        try:
            with cancel_at(setup_deadline):
                future.set_result(task())
        except BaseException as error:
            future.set_exception(error)

    try:
        # Not a daemon: at exit, BLAS would free its buffers under a running call.
        threading.Thread(target=run_task, name="subset-setup").start()
        while not (future.done() or setup_deadline.is_expired()):
            wait([future], min(setup_deadline.get_remaining_seconds(), _POLL_SECONDS))
        if future.done() and not isinstance(future.exception(), SetupCancelledError):
            return future.result()
        deadline.request_stop("time_limit")
    except KeyboardInterrupt:
        deadline.request_stop("interrupted")
    finally:
        setup_deadline.stop_flag[0] = True
    raise SetupCancelledError
