"""R tools as methods of a study. A tool that is not installed has the status `unavailable`."""

import math
import shutil
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pyomo_subset.study import Method

R_SCRIPT_PATH = Path(__file__).with_name("peers.R")


class RProcess:
    """An R process that holds the data and calls one tool on request."""

    def __init__(self, rscript, tool, X, y, parameters):
        with tempfile.TemporaryDirectory() as working_directory:
            data_path = Path(working_directory, "data")
            with open(data_path, "wb") as stream:
                for array in (X, y):
                    np.asarray(array, dtype=float).tofile(stream)
            command = [
                rscript,
                "--vanilla",
                R_SCRIPT_PATH,
                tool,
                data_path,
                *np.shape(X),
                *parameters,
            ]
            self.process = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            state, *tokens = self._read_response() or ["failed"]
        if state == "failed":
            raise RuntimeError(f"R exited before it could call {tool}.")
        self.missing_package = tokens[0] if state == "missing" else None
        self.versions = dict(zip(tokens[::2], tokens[1::2], strict=False))

    def call_tool(self, time_limit):
        """Return one call's elapsed seconds and result values, or None after `time_limit`."""
        timeout_event = threading.Event()
        timer = threading.Timer(time_limit, lambda: (timeout_event.set(), self.process.kill()))
        timer.start()
        print(file=self.process.stdin, flush=True)
        response = self._read_response()
        timer.cancel()
        if response is None and not timeout_event.is_set():
            raise RuntimeError("The call raised an error in R.")
        return response and [float("nan" if token == "NA" else token) for token in response]

    def _read_response(self):
        return next((line.split()[1:] for line in self.process.stdout if line[0] == "@"), None)


@dataclass
class RToolRunner:
    """Calls a tool of `peers.R`. Repeated calls in one run share one R process."""

    tool: str
    rscript: str
    tool_parameters: tuple = ()
    r_process: RProcess | None = None

    def __call__(self, X, y, *, time_limit, criterion=None, keep=None, family=None, **_):
        if not shutil.which(self.rscript):
            return {"status": "unavailable", "message": f"{self.rscript} is not installed"}
        if self.r_process is None:
            goal = {
                "lmSelect": [math.log(len(y)) if criterion == "bic" else 2],
                "regsubsets": [],
                "BranchGLM": [family, str(criterion).upper()],
            }.get(self.tool, [keep])
            self.r_process = RProcess(self.rscript, self.tool, X, y, [*goal, *self.tool_parameters])
        if self.r_process.missing_package:
            message = f"R package {self.r_process.missing_package} is not installed"
            return {"status": "unavailable", "message": message}
        row = {"versions": self.r_process.versions}
        response = self.r_process.call_tool(time_limit)
        if response is None:
            return row | {"status": "time_limit", "time": time_limit}
        seconds, *values = response
        if self.tool == "lmSelect":
            row |= {"status": "optimal", "selected": [int(column) for column in values]}
        elif self.tool == "BranchGLM":
            node_count, *columns = map(int, values)
            row |= {"status": "optimal", "selected": columns, "nodes": node_count}
        elif self.tool == "regsubsets":
            row |= {"status": "optimal", "details": {"rss": values}}
        else:
            row |= _evaluate_trimmed_fit(X, y, keep, *values)
        return row | {"time": seconds}


def create_peer_method(tool, rscript, *parameters, name=None):
    """Return the study method for `tool` with its own `parameters`, such as a penalty."""
    return Method(name or tool, RToolRunner(tool, rscript, parameters))


def _evaluate_trimmed_fit(X, y, keep, actual_keep, intercept, *slopes):
    if actual_keep != keep:
        raise ValueError(f"The peer kept {actual_keep:.0f} rows, not {keep}.")
    squared_residuals = (np.asarray(y) - intercept - np.asarray(X) @ slopes) ** 2
    return {"rss": np.sort(squared_residuals)[:keep].sum(), "size": np.count_nonzero(slopes)}
