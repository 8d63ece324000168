"""Runs one peer on saved cases, in an interpreter that need not have this library.

`python wide_peers.py PEER TIME_LIMIT FILE...` prints a JSON line of columns and CPU seconds for
each file. The first file only warms up the peer's compiler.
"""

import functools
import json
import sys
import time

import numpy as np


def run_l0bnb(X, y, time_limit, ridge, variance, start):
    from l0bnb import BNBTree

    # It needs a warm start, and a coefficient bound: those of unit-length data are within 1.
    result = BNBTree(X, y).solve(
        variance, ridge / 2, 1.0, gap_tol=1e-4, warm_start=start, time_limit=time_limit
    )
    return result.beta


def run_el0ps(X, y, time_limit, ridge, variance, **_):
    import pybnb
    from el0ps.datafit import Leastsquares
    from el0ps.penalty import L2norm
    from el0ps.solver import BnbSolver

    pybnb.Solver = functools.partial(pybnb.Solver, comm=None)  # Serial mode needs no MPI.
    # pybnb divides the gap by max(1, |objective|), so y is scaled by 10 to make the gap relative.
    solver = BnbSolver(relative_gap=1e-4, time_limit=time_limit)
    return solver.solve(Leastsquares(10 * y), L2norm(ridge / 2), X, 100 * variance).x


def run_okridge(X, y, time_limit, ridge, size, **_):
    from okridge.tree import BNBTree

    return BNBTree(X, y, lambda2=ridge).solve(size, gap_tol=1e-4, time_limit=time_limit)[1]


def run_abess(X, y, time_limit, ridge, size, **_):
    from abess import LinearRegression

    # abess scales the columns to length sqrt(n) and the RSS by 1/(2n), so this is the same term.
    model = LinearRegression(support_size=[size], alpha=[ridge / 2], thread=1)
    # Its threshold for a splice is absolute, so a response of unit length would end it early.
    return model.fit(X, 10 * len(y) ** 0.5 * y).coef_


if __name__ == "__main__":
    peer_name, time_limit, *paths = sys.argv[1:]
    for path in paths:
        case = {key: value if value.ndim else value.item() for key, value in np.load(path).items()}
        start_time, start_cpu = time.perf_counter(), time.process_time()
        try:
            coef = globals()[f"run_{peer_name}"](time_limit=float(time_limit), **case)
            result = {"columns": np.flatnonzero(np.abs(coef) > 1e-9).tolist()}
        except Exception as error:
            result = {"error": type(error).__name__}
        result["seconds"] = time.process_time() - start_cpu
        result["is_stopped"] = time.perf_counter() - start_time >= float(time_limit)
        print(f"\nresult {json.dumps(result)}", flush=True)
