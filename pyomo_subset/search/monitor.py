"""The trace, log file and progress bar of one search."""

import threading
from dataclasses import replace
from math import inf

from pyomo_subset.runtime.options import SolveOptions
from pyomo_subset.runtime.progress import Progress, TracePoint

_SILENT_OPTIONS = SolveOptions(progress=False)


class SearchMonitor:
    """Records the first solution's value and bound, which any thread may report.

    The bar shows the largest gap among all requested solutions, so it is a separate Progress.
    """

    def __init__(self, options: SolveOptions) -> None:
        self._options = options
        log_file = options.log_file
        self._recorder = Progress(
            _SILENT_OPTIONS if log_file is None else replace(_SILENT_OPTIONS, log_file=log_file)
        )
        self._bar: Progress | None = None
        self._lock = threading.Lock()
        self._value, self._dual_bound = inf, -inf
        self._is_closed = False

    @property
    def trace_points(self) -> tuple[TracePoint, ...]:
        """The recorded points."""
        return tuple(self._recorder.trace.points)

    def record_values(self, node_count: int, value: float = inf, dual_bound: float = -inf) -> None:
        """Record `value` and `dual_bound` where they improve on the earlier ones."""
        with self._lock:
            if not self._is_closed:
                self._value = min(self._value, value)
                self._dual_bound = min(max(self._dual_bound, dual_bound), self._value)
                self._recorder.update(self._value, self._dual_bound, node_count)

    def draw_bar(self, value: float, dual_bound: float, node_count: int) -> None:
        """Update the progress bar, from the calling thread only."""
        self._bar = self._bar or Progress(replace(self._options, log_file=None))
        self._bar.update(value, dual_bound, node_count)

    def close(self, final_values: tuple[float, float, int] | None) -> None:
        """Write the final value, bound and node count, even if only the node count is new."""
        with self._lock:
            self._is_closed = True
        if final_values is not None:
            self._recorder.write_log_line(*final_values)
        self._recorder.close()
        if self._bar is not None:
            self._bar.close()
