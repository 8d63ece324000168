"""The progress of a solve: its trace, and for the built-in searches a log and a progress bar."""

import sys
import warnings
from typing import Any, NamedTuple

from pyomo_subset.runtime.deadline import read_clock
from pyomo_subset.runtime.options import BUILT_IN, SolveOptions

_DEFAULT_DELAY_SECONDS = 1.0
_LOG_FORMAT = "{:>10} {:>18} {:>18} {:>12}\n"


class TracePoint(NamedTuple):
    """The incumbent's value and the dual bound at a time; each is infinite while there is none."""

    time: float
    incumbent: float
    bound: float
    nodes: int


class Trace:
    """The points at which a minimised value or its bound changed, timed by `read_clock`."""

    def __init__(self) -> None:
        self.points: list[TracePoint] = []

    def add_point(self, incumbent_value: float, dual_bound: float, node_count: int) -> bool:
        """Record the values unless they repeat the last ones; return whether they are new."""
        is_new = not self.points or self.points[-1][1:3] != (incumbent_value, dual_bound)
        if is_new:
            self.points.append(TracePoint(read_clock(), incumbent_value, dual_bound, node_count))
        return is_new


class Progress:
    """Records a search's `trace`, and writes it to `options.log_file` and to a progress bar.

    `units` names the units of the values in the log's first line.
    """

    def __init__(self, options: SolveOptions, units: str = "the reported units") -> None:
        self.trace, self._start_time = Trace(), read_clock()
        is_enabled = options.tee or options.progress
        is_interactive = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        self._is_enabled = is_interactive if is_enabled is None else is_enabled
        self._delay_seconds = _DEFAULT_DELAY_SECONDS if is_enabled is None else 0.0
        self._bar: Any = None
        self._max_gap = 0.0
        self._log = None
        if options.log_file is not None:
            self._log = open(options.log_file, "w", buffering=1, encoding="utf-8")  # noqa: SIM115
            self._log.write(f"{BUILT_IN}: values in {units}, with offset 0 and scale 1\n")
            self._log.write(_LOG_FORMAT.format(*TracePoint._fields))

    def update(self, incumbent_value: float, dual_bound: float, node_count: int) -> None:
        """Report the current values."""
        if self.trace.add_point(incumbent_value, dual_bound, node_count):
            self.write_log_line(incumbent_value, dual_bound, node_count)
        if self._is_enabled and read_clock() - self._start_time >= self._delay_seconds:
            self._draw_bar(incumbent_value, dual_bound, node_count)

    def write_log_line(self, incumbent_value: float, dual_bound: float, node_count: int) -> None:
        """Write the values to the log, if there is one."""
        if self._log:
            seconds = read_clock() - self._start_time
            values = f"{seconds:.3f}", f"{incumbent_value:.10g}", f"{dual_bound:.10g}"
            self._log.write(_LOG_FORMAT.format(*values, node_count))

    def close(self) -> None:
        """Remove the bar, and close the log."""
        for output in (self._bar, self._log):
            if output is not None:
                output.close()

    def _draw_bar(self, incumbent_value: float, dual_bound: float, node_count: int) -> None:
        """Show the values; the bar is the closed fraction of the largest gap."""
        if self._bar is None:
            with warnings.catch_warnings():
                # Without notebook widgets, tqdm warns and falls back to a text bar.
                warnings.filterwarnings("ignore", "IProgress not found")
                from tqdm.auto import tqdm
            bar_format = "{percentage:3.0f}%|{bar}| {elapsed} {desc}"
            self._bar = tqdm(total=1.0, bar_format=bar_format, leave=False)
        gap = incumbent_value - dual_bound if incumbent_value > dual_bound else 0.0
        if 0 < gap < float("inf"):
            self._max_gap = max(self._max_gap, gap)
            self._bar.n = 1 - gap / self._max_gap
        values = f"best {incumbent_value:.3f}  bound {dual_bound:.3f}  gap {gap:.3f}"
        self._bar.set_description_str(f"{values}  {node_count:,} nodes")
