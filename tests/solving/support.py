"""Model builders, and a reference solver for constraints on the coefficients."""

import importlib.util
import itertools
import math

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from tests.sampling import select_share


def create_optional_solver_param(name, module):
    is_missing = importlib.util.find_spec(module) is None
    return pytest.param(name, marks=pytest.mark.skipif(is_missing, reason=f"{module} is missing"))


GUROBI, CPLEX = (
    create_optional_solver_param("gurobi", "gurobipy"),
    create_optional_solver_param("cplex", "cplex"),
)
SOLVERS = ["scip", "highs", GUROBI, CPLEX, create_optional_solver_param("xpress", "xpress")]
SOLVER_NAMES = ["scip", "highs", "gurobi", "cplex", "xpress"]
QUIET_SCIP_OPTIONS = {"display/verblevel": 0}


def select_solver_share(items, solver, share_count, offset=0):
    """Return the `items` for `solver`: one of `share_count` shares, or all for the search."""
    if solver not in SOLVER_NAMES:
        return list(items)
    return select_share(items, SOLVER_NAMES.index(solver) + offset, share_count)


def build_loss_model(block):
    model = pyo.ConcreteModel()
    model.reg = block
    model.objective = pyo.Objective(expr=model.reg.loss)
    return model


def solve_and_read_fit(model, solver, **options):
    return ps.read_fit(model.reg, ps.solve(model, solver, threads=1, **options))


def create_direct_solver(name):
    options = QUIET_SCIP_OPTIONS if name == "scip" else {}
    return pyo.SolverFactory("highs" if name == "highs" else f"{name}_direct", options=options)


def compute_constrained_rss(X, y, subset, inequalities):
    """Return the minimum RSS with `a @ [coef, intercept] <= b` for each (a, b), by active sets."""
    column_indices = [*subset, X.shape[1]]
    A = np.column_stack([X, np.ones(len(y))])[:, column_indices]
    G = np.array([a for a, _ in inequalities], dtype=float).reshape(-1, X.shape[1] + 1)[
        :, column_indices
    ]
    h = np.array([b for _, b in inequalities], dtype=float)
    nonzero_indices = np.flatnonzero(G.any(axis=1))
    min_rss = math.inf
    for active_count in range(len(nonzero_indices) + 1):
        for active in map(list, itertools.combinations(nonzero_indices, active_count)):
            kkt_matrix = np.block(
                [[A.T @ A, G[active].T], [G[active], np.zeros((active_count, active_count))]]
            )
            x = np.linalg.lstsq(kkt_matrix, np.append(A.T @ y, h[active]), rcond=1e-12)[0][
                : len(column_indices)
            ]
            if (G @ x <= h + 1e-8).all():
                min_rss = min(min_rss, float(np.sum((y - A @ x) ** 2)))
        if active_count == 0 and min_rss < math.inf:
            break
    return min_rss


def list_subsets(p):
    return [s for k in range(p + 1) for s in itertools.combinations(range(p), k)]


def compute_aic(rss, size, n):
    return n * math.log(rss / n) + 2 * size
