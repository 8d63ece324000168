"""Sum the least-squares models within a window of the best, and widen it until few are omitted."""

import math

import numpy as np

from pyomo_subset.analysis.averaging.sums import WeightSums, compute_min_penalties, sum_solutions
from pyomo_subset.analysis.context import AnalysisContext
from pyomo_subset.analysis.kernel_input import TermTable, build_factor_rows
from pyomo_subset.analysis.objective import (
    MIN_PENALTY,
    PENALTY,
    SCALE,
    SHIFT,
    WEIGHT_RATIO,
    build_objective,
)
from pyomo_subset.analysis.tree.traversal import traverse_tree
from pyomo_subset.analysis.tree.workspace import (
    ALIASED_WEIGHT,
    OMITTED_WEIGHT,
    SIZE,
    VALUE,
    Records,
    Settings,
    TreeData,
    allocate_records,
    allocate_workspace,
)
from pyomo_subset.problem.design import Design
from pyomo_subset.results.solution import RegressionSolution
from pyomo_subset.search.common.protocols import UNLIMITED_NODES
from pyomo_subset.search.common.trail import FREE

# Up to this many terms, counting every model is faster than several windows.
_MAX_ENUMERATED_TERMS = 13
# In criterion points. Beyond the largest window, a weight underflows.
_MIN_WINDOW_STEP, _MAX_WINDOW = 1.0, 1500.0
# With many terms, even a narrow window holds millions of models.
_FIRST_WINDOW_TIMES_TERMS = 64.0
# The most that a traversal should take, relative to the one before.
_MAX_GROWTH = 8.0
# A window that is slightly too small costs a whole traversal more.
_EXTRAPOLATION_MARGIN = 1.3
# This many nodes take a few hundredths of a second, so they need no thread.
_MAX_SYNCHRONOUS_NODES = 200_000
# The threads share the subtrees below this many terms that good models may lack.
_SPLIT_DEPTH, _MAX_OPTIONAL_DROP_COST = 10, 10.0
# A larger entry of the inverse Gram matrix leaves too few digits for the curvatures.
_MAX_INVERSE = 1e9
# Some subsets may be closer to dependence than the basis is.
_MAX_RANK_DISTANCE = 1e-5


class LeastSquaresAverager:
    """Runs traversals whose weights are relative to the solution `best`."""

    def __init__(self, context: AnalysisContext, best: RegressionSolution, top: int) -> None:
        problem, design = context.problem, context.problem.design
        self._context, self._best, self._top = context, best, top
        self._terms, self._is_long = TermTable.from_problem(problem), False
        self._variance = (problem.variance or 0.0) / design.y_scale**2
        curvatures, drop_costs = _analyze_columns(design)
        term_costs = np.bincount(problem.schema.term_of_column, drop_costs)
        is_free = self._terms.root_status == FREE
        scores = np.where(is_free, term_costs / np.maximum(problem.costs, 1), np.inf)
        self._data = TreeData(
            build_factor_rows(design),
            curvatures,
            self._build_objective(),
            scores.argsort(kind="stable"),
            self._terms.starts,
            problem.costs * ~problem.ranks.dependent_terms,
            problem.ranks.is_additive,
            _choose_rank_tolerance(design) ** 2,
        )
        point = self._variance or best.fit.rss / design.y_scale**2 / design.n
        optional_count = int(np.count_nonzero(term_costs / point < _MAX_OPTIONAL_DROP_COST))
        self._split_level = max(optional_count - _SPLIT_DEPTH, optional_count // 2)

    def compute_sums(self, tolerance: float) -> tuple[WeightSums, bool]:
        """Return the sums of the last complete traversal, and whether they meet `tolerance`."""
        problem, deadline = self._context.problem, self._context.deadline
        is_exhaustive = problem.term_count <= _MAX_ENUMERATED_TERMS or not tolerance
        sums, window, history = (
            None,
            math.inf if is_exhaustive else _FIRST_WINDOW_TIMES_TERMS / problem.term_count,
            [],
        )
        while outcome := self._traverse_window(window):
            sums, node_count = outcome
            models = [model for model in sums.models if model[0] <= self._best.value + window]
            if window == math.inf:
                return sums._replace(omitted_weight=0.0), True
            if sums.omitted_fraction <= tolerance and (
                len(models) == self._top or window > _MAX_WINDOW
            ):
                return sums._replace(models=models), True
            if deadline.is_expired():
                deadline.request_stop("time_limit")
                break
            excess = sums.omitted_weight / sums.weight * (1 - tolerance) / tolerance
            history.append((window, math.log(node_count), math.log(excess + 1e-300)))
            window += _choose_window_step(history)
        return sums or sum_solutions(problem, [self._best], self._best.value, math.inf), False

    def _build_objective(self) -> np.ndarray:
        """Return `TreeData.objective`, with penalties that give `best` the weight 1."""
        problem, design = self._context.problem, self._context.problem.design
        min_penalties, penalties = compute_min_penalties(problem), problem.objective.size_penalties
        objective = build_objective(min_penalties, design.n, self._variance, len(design.x_scale))
        rss = self._best.fit.rss / design.y_scale**2
        loss = rss / self._variance if self._variance else design.n * math.log(rss)
        offset, sizes = loss + penalties[self._best.size], slice(len(penalties))
        objective[PENALTY, sizes] = penalties - offset
        objective[MIN_PENALTY, sizes] = min_penalties - offset
        objective[WEIGHT_RATIO] = 0.0
        increases = np.diff(min_penalties[min_penalties < np.inf])
        objective[WEIGHT_RATIO, : len(increases)] = np.exp(-0.5 * increases)
        return objective

    def _compute_max_score(self, window: float) -> float:
        """Return the score of a model whose value exceeds that of `best` by `window`."""
        design, objective, size = (
            self._context.problem.design,
            self._data.objective,
            self._best.size,
        )
        points = window + objective[PENALTY, size] - objective[MIN_PENALTY, size]
        score = (
            self._best.fit.rss / design.y_scale**2 * objective[SCALE, size] + objective[SHIFT, size]
        )
        with np.errstate(over="ignore"):
            return float(score + points if self._variance else score * np.exp(points / design.n))

    def _traverse_window(self, window: float) -> tuple[WeightSums, int] | None:
        """Return sums with all models in `window`, and the node count; None if stopped."""
        context, row_count = self._context, float(self._context.problem.design.n)
        settings = Settings(
            _MAX_SYNCHRONOUS_NODES,
            self._compute_max_score(window),
            row_count,
            self._variance,
            self._split_level,
        )

        def traverse_part(part: Settings, _: object = None) -> tuple[Records, int]:
            stop_flag = context.deadline.stop_flag if self._is_long else np.zeros(1, dtype=bool)
            terms, counts = self._terms, (context.problem.term_count, len(self._data.curvatures))
            records = allocate_records(self._top, *counts)
            state = terms.constraint_table, terms.create_trail(), allocate_workspace(*counts)
            return records, traverse_tree(self._data, part, *state, records, stop_flag)

        try:
            outcomes = [None if self._is_long else traverse_part(settings)]
        except KeyboardInterrupt:
            context.deadline.request_stop("interrupted")
            return None
        if outcomes[0] is None or outcomes[0][1] < 0:
            self._is_long, count = True, context.thread_count
            settings = settings._replace(node_limit=UNLIMITED_NODES, part_count=count)
            parts = [settings._replace(part_index=index) for index in range(count)]
            outcomes = context.run_tasks(traverse_part, parts)
        finished = [outcome for outcome in outcomes if outcome and outcome[1] >= 0]
        if len(finished) < len(outcomes):
            return None
        node_count = sum(count for _, count in finished)
        self._is_long = _MAX_GROWTH * node_count > _MAX_SYNCHRONOUS_NODES
        return self._merge_records([records for records, _ in finished]), node_count

    def _merge_records(self, parts: list[Records]) -> WeightSums:
        design = self._context.problem.design
        totals = sum((part.totals for part in parts), np.zeros(()))
        sums = sum((part.coefficients for part in parts), np.zeros(()))
        weight, slopes = -float(sums[-1]), sums[:-1] * design.y_scale / design.x_scale
        models = [
            (self._best.value + row[VALUE], int(row[SIZE]), selected)
            for part in parts
            for row, selected in zip(part.values.tolist(), part.selected, strict=True)
            if row[VALUE] < math.inf
        ]
        return WeightSums(
            weight,
            float(totals[OMITTED_WEIGHT]),
            sum((part.term_weights for part in parts), np.zeros(())),
            np.append(weight * design.y_mean - design.x_mean @ slopes, slopes),
            sorted(
                models, key=lambda model: (round(model[0], 6), model[1], np.count_nonzero(model[2]))
            )[: self._top],
            bool(totals[ALIASED_WEIGHT]),
        )


def _choose_window_step(history: list[tuple[float, float, float]]) -> float:
    """Extrapolate from each traversal's window, log node count and log of the omitted weight over
    the permitted one: to where that is 0, unless the node count would grow too much."""
    window, _, log_excess = history[-1]
    if len(history) == 1:
        return window
    step, log_growth, log_change = (new - old for old, new in zip(*history[-2:], strict=True))
    steps = [2 * window, step * math.log(_MAX_GROWTH) / max(log_growth, 1e-9)]
    if log_change < 0 < log_excess < math.inf:
        steps.append(_MIN_WINDOW_STEP + _EXTRAPOLATION_MARGIN * step * log_excess / -log_change)
    return max(min(steps), _MIN_WINDOW_STEP)


def _analyze_columns(design: Design) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's curvature and drop cost. A column in a circuit has no curvature."""
    curvatures, drop_costs = np.zeros((2, len(design.x_scale)))
    root = np.linalg.inv(design.R[:, design.basis])
    drop_costs[design.basis] = (root @ design.r) ** 2 / (root**2).sum(axis=1)
    is_dependent = np.zeros(len(curvatures), dtype=bool)
    is_dependent[design.find_dependent_columns()] = True
    is_estimable = ~is_dependent[design.basis]
    inverse = root[is_estimable] @ root[is_estimable].T
    if inverse.size and inverse.max() < _MAX_INVERSE:
        curvatures[design.basis[is_estimable]] = _compute_curvatures(inverse)
    return curvatures, drop_costs


def _compute_curvatures(inverse: np.ndarray) -> np.ndarray:
    """Return for the `inverse` H a multiple c of `1/diag(H)` with `diag(1/c) >= H`."""
    roots = np.sqrt(inverse.diagonal())
    # This norm is just above the largest eigenvalue, and several times faster.
    power = np.linalg.matrix_power(inverse / roots / roots[:, None], 16)
    return 1 / (np.vdot(power, power) ** (1 / 32) * inverse.diagonal())


def _choose_rank_tolerance(design: Design) -> float:
    """Return a distance between the rounding error and the least distance of the basis columns."""
    if not (design.circuits and design.rank):
        return 0.0
    min_distance = np.abs(design.R[:, design.basis].diagonal()).min()
    return math.sqrt(design.rank_tolerances.max() * min(min_distance, _MAX_RANK_DISTANCE))
