"""The clock of one call: its time limit, and the flag that stops its threads."""

import math
import threading
import time
from numbers import Real
from typing import Literal

import numpy as np

StopReason = Literal["time_limit", "node_limit", "interrupted"]


def validate_time_limit(time_limit: object) -> float:
    """Return a `time_limit` option in seconds; None means no limit."""
    if time_limit is None:
        return math.inf
    if isinstance(time_limit, bool) or not (
        isinstance(time_limit, Real) and float(time_limit) >= 0
    ):
        raise ValueError(
            f"time_limit must be None or a non-negative number of seconds; got {time_limit!r}."
        )
    return float(time_limit)


class PausableClock:
    """A clock that stands still while a kernel compiles or a model file is written."""

    def __init__(self) -> None:
        self._depth, self._lock = 0, threading.Lock()
        # (completed seconds, start time of the current pause): one value, for other threads.
        self._state: tuple[float, float | None] = (0.0, None)

    def pause_clock(self) -> None:
        """Begin a pause; pauses may nest and overlap."""
        with self._lock:
            self._depth += 1
            if self._depth == 1:
                self._state = (self._state[0], time.perf_counter())

    def resume_clock(self) -> None:
        """End a pause. A compilation that began before Numba's events were observed has none."""
        with self._lock:
            self._depth = max(self._depth - 1, 0)
            seconds, start_time = self._state
            if self._depth == 0 and start_time is not None:
                self._state = (seconds + time.perf_counter() - start_time, None)

    def read_time(self) -> float:
        """Return the time, less that of all pauses."""
        seconds, start_time = self._state
        return (time.perf_counter() if start_time is None else start_time) - seconds


run_clock = PausableClock()
# The clock of every time limit and of every reported time.
read_clock = run_clock.read_time


class Deadline:
    """A time limit that starts when it is created. Compilation does not count against it.

    Attributes:
        start_time: The `read_clock()` reading at creation.
        end_time: The limit, on the same clock.
        stop_flag: One boolean, which kernels and other threads poll.
        stop_reason: The status that the first request to stop gave.
    """

    def __init__(self, time_limit: object = None) -> None:
        self.start_time = read_clock()
        self.end_time = self.start_time + validate_time_limit(time_limit)
        self.stop_flag = np.zeros(1, dtype=bool)
        self.stop_reason: StopReason | None = None

    @property
    def has_limit(self) -> bool:
        """Whether there is a time limit."""
        return self.end_time < math.inf

    def get_elapsed_seconds(self) -> float:
        """Return the wall time since creation, less compilation."""
        return read_clock() - self.start_time

    def get_remaining_seconds(self) -> float:
        """Return the time left: 0 after the limit, and infinity without one."""
        return max(self.end_time - read_clock(), 0.0)

    def is_expired(self) -> bool:
        """Return whether the limit has passed."""
        return self.get_remaining_seconds() == 0

    def create_subdeadline(self, share: float = 1.0, min_seconds: float = 0.0) -> "Deadline":
        """Return a new Deadline after `share` of the remaining time, and at least `min_seconds`."""
        return Deadline(max(share * self.get_remaining_seconds(), min_seconds))

    def request_stop(self, reason: StopReason) -> None:
        """Set the flag, and record `reason` unless there is an earlier one."""
        self.stop_reason = self.stop_reason or reason
        self.stop_flag[0] = True
