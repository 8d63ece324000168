"""Branch and bound for one logistic or Poisson Block under prices, limits and parent binaries.

A node bounds every variable. Its fit on the terms that it still allows, within the coefficients'
limits, is a lower bound on the deviance. Interval propagation carries that bound through the
model's linear constraints and the incumbent's cutoff.
"""

import math
from contextlib import closing
from typing import NamedTuple

import numpy as np

from pyomo_subset.errors import INFEASIBLE_MESSAGE, InfeasibleError, SolverFailedError
from pyomo_subset.problem.design import LeastSquares
from pyomo_subset.problem.glm.bounded import fit_within_limits
from pyomo_subset.results.solution import BackendResult, RunInfo, Solution
from pyomo_subset.runtime.cancellation import MIN_SETUP_SECONDS, cancel_at
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import BUILT_IN, SolveOptions, Status
from pyomo_subset.runtime.progress import Progress
from pyomo_subset.solving.canonical.parent_constraints import (
    ConstraintMatrix,
    ParentConstraint,
    get_bounds,
)
from pyomo_subset.solving.embedding import list_selection_rows
from pyomo_subset.solving.handlers.glm import GLMHandler
from pyomo_subset.solving.verification.refitting import Refitter
from pyomo_subset.solving.verification.verifier import SolutionVerifier

# The nodes in which to find the parent's binaries for a heuristic's subset.
_COMPLETION_NODE_LIMIT = 200
# Per term. The heuristics cost more fits than most trees have.
_NODES_BEFORE_HEURISTICS = 20
_GAP_SHARE = 0.2
# Relative to the magnitudes in a constraint; leaves are verified exactly.
_PROPAGATION_TOLERANCE = 1e-9
# Stands in for an infinite deviance or criterion, so that activities stay finite.
_MAX_MEASURE = 1e100


class _Node(NamedTuple):
    """Each variable's lower and upper bound, and the best fit on the terms `allowed`.

    Attributes:
        bound: A lower bound on the objective value.
        drop_costs: By term, an estimate of the criterion points that dropping it from `fit` costs.
    """

    bounds: np.ndarray
    bound: float
    allowed: np.ndarray
    fit: LeastSquares
    drop_costs: np.ndarray


class ConstrainedTree:
    """One depth-first solve of a linear model in which every variable of the parent is binary."""

    def __init__(
        self, verifier: SolutionVerifier, options: SolveOptions, deadline: Deadline
    ) -> None:
        self.verifier, self.options, self.deadline = verifier, options, deadline
        (handler,), model = verifier.handlers, verifier.model
        assert isinstance(handler, GLMHandler)
        self.handler, self.problem, usage = handler, handler.problem, handler.usage
        self.binaries = np.array(usage.binary_indices, dtype=np.int64)
        self.size, self.dispersion = usage.size_index, handler.block.reference_variance
        self.rss, self.criterion = map(usage.get_measure_index, ("rss", "criterion"))
        objective = model.objective
        if usage.objective:
            objective = ParentConstraint("", {self.criterion: 1.0}, -math.inf, 0.0)
        self.cost_offset = objective.constant
        fitted = set(usage.coefficient_constraints or ())
        constraints = [c for c in model.linking_constraints if c not in fitted]
        rows, self.limits = self._build_inequalities([*constraints, *list_selection_rows(handler)])
        self.cost = np.zeros(len(model.variables))
        self.cost[list(objective.coefs)] = list(objective.coefs.values())
        self.matrix = np.vstack([rows, self.cost])
        self.incumbent: Solution | None = None
        self.cutoff, self.node_count = math.inf, 0

    def _build_inequalities(
        self, constraints: list[ParentConstraint]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return A and b of `A @ x <= b`; the criterion's row has a line below the penalty."""
        objective = self.problem.objective
        sizes, penalties = objective.sizes, objective.size_penalties[objective.sizes]
        self.slope = float((np.diff(penalties) / np.diff(sizes)).min()) if len(sizes) > 1 else 0.0
        coefs = {self.criterion: 1.0, self.rss: -1 / self.dispersion, self.size: -self.slope}
        intercept = float((penalties - self.slope * sizes).min())
        entries = ConstraintMatrix([*constraints, ParentConstraint("", coefs, intercept, math.inf)])
        matrix = np.zeros((len(entries.lower), len(self.verifier.model.variables)))
        matrix[entries.rows, entries.columns] = entries.coefs
        limits = np.append(entries.upper, -entries.lower)
        return np.vstack([matrix, -matrix])[limits < math.inf], limits[limits < math.inf]

    def solve_model(self, start: Solution | None) -> BackendResult:
        """Return the best verified solution, and what is proved about it."""
        stopwatch, root = Deadline(), self._create_root()
        stack, node_limit = [root], self.options.node_limit or math.inf
        with closing(Progress(self.options)) as progress:
            try:
                if start:
                    self._complete_subset(root, start.assignments[0])
                early_limit = _NODES_BEFORE_HEURISTICS * self.problem.term_count
                self._search_nodes(stack, min(early_limit, node_limit), progress)
                if stack and self.options.strengthen and not self.deadline.is_expired():
                    self._run_heuristics(root)
                self._search_nodes(stack, node_limit - self.node_count, progress)
            except KeyboardInterrupt:
                if self.incumbent is None:
                    raise
                self.deadline.request_stop("interrupted")
        bound = self._compute_dual_bound(stack)
        status: Status = self.deadline.stop_reason or (
            "node_limit" if self.node_count >= node_limit else "time_limit"
        )
        if self.incumbent is None and not stack:
            raise InfeasibleError(INFEASIBLE_MESSAGE)
        if self.incumbent is None:
            raise SolverFailedError(
                f"{BUILT_IN} stopped without a solution that meets the model's constraints: it "
                f"reached {status}. Increase {status}, or try solver='scip'."
            )
        status = "optimal" if bound >= self.cutoff else status
        info = RunInfo(solver=BUILT_IN, solve_time=stopwatch.get_elapsed_seconds())
        points = tuple(progress.trace.points)
        return BackendResult((self.incumbent,), (bound,), (status,), self.node_count, info, points)

    def _create_root(self) -> _Node:
        model, handler, usage = self.verifier.model, self.handler, self.handler.usage
        bounds = np.zeros((2, len(model.variables)))
        for index, variable in enumerate(model.parent_variables, model.parent_start):
            lower, upper = get_bounds(variable)
            bounds[:, index] = math.ceil(lower), math.floor(upper)
        bounds[:, self.binaries] = handler.fixed_in, ~handler.fixed_out
        excludes_zero = (usage.lower > 0) | (usage.upper < 0)
        bounds[0, self.binaries[self.problem.schema.term_of_column[excludes_zero]]] = 1.0
        bounds[:, self.size] = self.problem.objective.sizes[[0, -1]]
        bounds[:, [self.rss, self.criterion]] = [[0.0, -_MAX_MEASURE], [_MAX_MEASURE] * 2]
        columns = self.problem.get_columns(~handler.fixed_out)
        if (fit := fit_within_limits(handler.design, columns, handler.limits)) is None:
            raise InfeasibleError(INFEASIBLE_MESSAGE)
        node = _Node(bounds, -math.inf, ~handler.fixed_out, fit, self._estimate_drop_costs(fit))
        return self._tighten_node(node) or node._replace(bound=math.inf)

    def _complete_subset(self, root: _Node, subset: np.ndarray) -> None:
        """Add the best solution that a few nodes find with the terms in `subset`."""
        bounds = root.bounds.copy()
        bounds[0, self.binaries[subset]], bounds[1, self.binaries[~subset]] = 1.0, 0.0
        self._search_nodes([root._replace(bounds=bounds)], _COMPLETION_NODE_LIMIT)

    def _run_heuristics(self, root: _Node) -> None:
        """Complete the handler's subsets, and then try adds, drops and swaps."""
        deadline = self.deadline.create_subdeadline(0.25, MIN_SETUP_SECONDS)
        with cancel_at(deadline):
            for subset in self.handler.propose_assignments(deadline, 1):
                self._complete_subset(root, subset)
            refitter = Refitter(self.verifier, deadline)
            while self.incumbent and not refitter.needs_solver:
                if (better := refitter.search_neighborhood(self.incumbent, deadline)) is None:
                    break
                self._add_solution(better)

    def _add_solution(self, solution: Solution | None) -> None:
        if solution and not (
            self.incumbent and self.incumbent.objective_value <= solution.objective_value
        ):
            tolerance = _GAP_SHARE * self.verifier.compute_gap_tolerance(solution)
            self.incumbent, self.cutoff = solution, solution.objective_value - tolerance
            if not self.cost.any():
                self.cutoff = -math.inf

    def _compute_dual_bound(self, stack: list[_Node]) -> float:
        bound = min((node.bound for node in stack), default=math.inf)
        return (
            bound if bound < self.cutoff or not self.incumbent else self.incumbent.objective_value
        )

    def _search_nodes(
        self, stack: list[_Node], node_limit: float, progress: Progress | None = None
    ) -> None:
        """Process up to `node_limit` more nodes of `stack`; they count only with `progress`."""
        count = 0
        # Even past the deadline, one dive may look for a first solution.
        while stack and count < node_limit:
            if self.deadline.is_expired() and (self.incumbent or count > len(self.cost)):
                return
            node = self._tighten_node(stack[-1])
            stack[-1:] = self._branch_node(node) if node else []
            count += 1
            if progress:
                self.node_count += 1
                value = self.incumbent.objective_value if self.incumbent else math.inf
                progress.update(value, self._compute_dual_bound(stack), self.node_count)

    def _tighten_node(self, node: _Node) -> _Node | None:
        """Return `node` at a fixed point of propagation and refitting; None if it is pruned."""
        bounds = node.bounds.copy()
        while node.bound < self.cutoff and self._propagate_bounds(bounds, node.fit.rss):
            allowed = bounds[1, self.binaries] > 0.5
            if not node.fit.coef[self.problem.get_columns(node.allowed & ~allowed)].any():
                minima = self.cost * np.where(self.cost > 0, *bounds)
                bound = max(node.bound, float(minima.sum()) + self.cost_offset)
                return node._replace(bounds=bounds, bound=bound, allowed=allowed)
            columns = self.problem.get_columns(allowed)
            fit = fit_within_limits(self.handler.design, columns, self.handler.limits, node.fit)
            if fit is None:
                break
            node = _Node(bounds, node.bound, allowed, fit, self._estimate_drop_costs(fit))
        return None

    def _propagate_bounds(self, bounds: np.ndarray, min_rss: float) -> bool:
        """Raise the measures' lower bounds and fix integers, in place; return if it is feasible."""
        problem, matrix, is_integer = self.problem, self.matrix, self.verifier.model.is_integer
        limits = np.append(self.limits, self.cutoff - self.cost_offset)
        bounds[0, self.rss] = min_rss
        bounds[0, self.size] = max(
            bounds[0, self.size], problem.compute_size(bounds[0, self.binaries] > 0.5)
        )
        while (bounds[0] <= bounds[1]).all():
            smallest, largest = bounds[:, self.size].astype(int)
            penalty = problem.objective.size_penalties[smallest : largest + 1].min()
            bounds[0, self.criterion] = min(min_rss / self.dispersion + penalty, _MAX_MEASURE)
            minima = matrix * np.where(matrix > 0, *bounds)
            slacks = limits - minima.sum(axis=1)
            slacks += _PROPAGATION_TOLERANCE * np.abs(minima).sum(axis=1)
            if penalty == math.inf or (slacks < 0).any():
                return False
            with np.errstate(divide="ignore", invalid="ignore"):
                steps = slacks[:, None] / np.abs(matrix)
            steps = np.where(is_integer, np.floor(steps + _PROPAGATION_TOLERANCE), steps)
            upper = bounds[0] + np.where(matrix > 0, steps, math.inf).min(axis=0)
            lower = bounds[1] - np.where((matrix < 0) & is_integer, steps, math.inf).min(axis=0)
            is_changed = ((lower > bounds[0]) | (upper < bounds[1]))[is_integer].any()
            is_changed |= upper[self.criterion] < bounds[1, self.criterion] - 1e-3
            bounds[:] = np.maximum(bounds[0], lower), np.minimum(bounds[1], upper)
            if not is_changed:
                return True
        return False

    def _estimate_drop_costs(self, fit: LeastSquares) -> np.ndarray:
        """Return each term's Wald statistic, which only orders the branching."""
        design, columns = self.handler.design, np.flatnonzero(fit.coef)
        X, scaled = design.select_model_matrix(columns), design.scale_coefficients(fit, columns)
        family, y, weights, offset = design.observations
        variances = weights * family.compute_derivatives(y, X @ scaled + offset)[1]
        hessian = (X.T * variances) @ X
        hessian += np.diag(design.ridge_weight + 1e-10 * hessian.diagonal() + 1e-100)
        costs = (scaled**2 / np.linalg.inv(hessian).diagonal())[int(design.intercept) :]
        terms = self.problem.schema.term_of_column[columns]
        return np.bincount(terms, costs / self.dispersion, self.problem.term_count)

    def _branch_node(self, node: _Node) -> list[_Node]:
        """Return the children, the more promising last; a leaf is verified and has none."""
        is_free, start = node.bounds[0] < node.bounds[1], self.verifier.model.parent_start
        if is_free[self.binaries].any():
            term = int(np.argmax(np.where(is_free[self.binaries], node.drop_costs, -math.inf)))
            index, costs = self.binaries[term], self.cost
            weight = costs[self.criterion] + costs[self.rss] * self.dispersion
            size_price = costs[self.size] + costs[self.criterion] * self.slope
            price = costs[index] + size_price * self.problem.costs[term]
            prefers_upper = weight * node.drop_costs[term] >= price or not weight
        elif is_free[start:].any():
            index = start + np.argmax(is_free[start:])
            prefers_upper = self.cost[index] < 0
        else:
            regression = self.handler.fit_assignment(
                self.handler.drop_redundant_terms(node.allowed)
            )
            self._add_solution(self.verifier.verify_solution([regression], node.bounds[0, start:]))
            return []
        children = [node._replace(bounds=node.bounds.copy()) for _ in range(2)]
        for side, child in enumerate(children):
            child.bounds[:, index] = node.bounds[side, index]
        return children if prefers_upper else children[::-1]
