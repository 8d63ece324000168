"""The trace of a solve: its incumbent and dual bound over time."""

from collections.abc import Iterable, Sequence

import pandas as pd

from pyomo_subset.runtime.progress import TracePoint


def complete_trace(
    points: Iterable[TracePoint], start_time: float, final_point: TracePoint
) -> tuple[TracePoint, ...]:
    """Return the best values so far at each of `points`, timed from `start_time`.

    The trace ends at `final_point`, whose values are verified, and no earlier value passes them.
    """
    completed: list[TracePoint] = []
    for clock_time, incumbent, bound, nodes in points:
        # The clock can step back slightly when another thread starts to compile.
        time = min(max(clock_time - start_time, 0.0), final_point.time)
        if completed:
            last_time, last_incumbent, last_bound, last_nodes = completed[-1]
            incumbent, bound = min(incumbent, last_incumbent), max(bound, last_bound)
            time, nodes = max(time, last_time), max(nodes, last_nodes)
        incumbent, bound = max(incumbent, final_point.incumbent), min(bound, final_point.bound)
        completed.append(TracePoint(time, incumbent, bound, min(nodes, final_point.nodes)))
    return (*completed, final_point)


def create_trace_table(points: Sequence[TracePoint]) -> pd.DataFrame:
    """Return `points` with the columns `time`, `incumbent`, `bound` and `nodes`."""
    table = pd.DataFrame(list(points), columns=list(TracePoint._fields))
    return table.astype({"time": float, "incumbent": float, "bound": float, "nodes": int})
