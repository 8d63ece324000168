"""Solve regressions that only their sizes and fits link, such as by a limit on the total size.

Each then needs only its best subset of each size, and choosing the sizes is a small integer
program. One tree over all of them would multiply their trees.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag

from pyomo_subset.results.solution import BackendResult
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions
from pyomo_subset.search.embedded.heuristics import PrimalHeuristic
from pyomo_subset.search.embedded.model import EmbeddedModel, EmbeddedRegression
from pyomo_subset.search.embedded.ranking import run_quiet_search
from pyomo_subset.search.embedded.relaxation.linear_program import LinearProgram


def has_separable_subsets(model: EmbeddedModel) -> bool:
    """Return whether several regressions have terms that only their own constraints touch."""
    regressions, uses_terms = model.regressions, _find_term_rows(model)
    return (
        1 < len(regressions) == len(model.support_groups)
        and all(regression.is_least_squares for regression in regressions)
        and not uses_terms[-1]
        and uses_terms.sum() <= sum(regression.own_row_count for regression in regressions)
    )


def _find_term_rows(model: EmbeddedModel) -> np.ndarray:
    """Return a mask of the rows, and last the objective, that have a binary or a coefficient."""
    columns = [*model.binaries, *np.flatnonzero(model.is_coefficient)]
    return np.count_nonzero(model.dense_matrix[:, columns], axis=1) > 0


class SizePaths:
    """The best subsets by size that are known for each regression of the model of `heuristic`."""

    def __init__(self, heuristic: PrimalHeuristic) -> None:
        self._heuristic, self._paths = heuristic, dict[int, BackendResult]()

    @property
    def is_complete(self) -> bool:
        """Whether more time would improve no path."""
        is_final = [path.status in ("optimal", "feasible") for path in self._paths.values()]
        return sum(is_final) == len(self._heuristic.model.regressions)

    def extend_paths(self, options: SolveOptions, deadline: Deadline) -> None:
        """Search each unproved path anew, in an equal share of the time until `deadline`."""
        processor, regressions = self._heuristic.processor, self._heuristic.model.regressions
        pending = [
            i
            for i in range(len(regressions))
            if i not in self._paths or self._paths[i].status != "optimal"
        ]
        for position, index in enumerate(pending):
            share = deadline.create_subdeadline(1 / (len(pending) - position))
            if path := run_quiet_search(
                regressions[index].problem, processor, options, share, per_size=True
            ):
                self._paths[index] = path

    def choose_sizes(self, deadline: Deadline) -> float:
        """Complete the subsets of the sizes with the best bound, and return that bound."""
        model = self._heuristic.model
        if len(self._paths) < len(model.regressions):
            return -math.inf
        tables = [_tabulate_bounds(r, self._paths[i]) for i, r in enumerate(model.regressions)]
        program = _build_program(model, tables)
        is_integer = np.append(model.is_integer, np.ones(len(program.cost) - len(model.cost), bool))
        point, bound = program.solve_integer(is_integer, deadline.get_remaining_seconds())
        if point is not None:
            point = point[: len(model.cost)]
            for index, regression in enumerate(model.regressions):
                subsets = [solution.regressions[0] for solution in self._paths[index].solutions]
                nearest = min(subsets, key=lambda subset: abs(subset.size - point[regression.size]))
                point[regression.binaries] = nearest.selected
            self._heuristic.complete_assignment(point[model.binaries] > 0.5, point)
        return bound


def _tabulate_bounds(regression: EmbeddedRegression, path: BackendResult) -> np.ndarray:
    """Return the sizes that may be feasible, and bounds on their RSS and criterion, as 3 rows."""
    design, objective = regression.problem.design, regression.problem.objective
    min_rss = design.r0 * design.y_scale**2
    rss = {} if path.status == "optimal" else dict.fromkeys(objective.sizes.tolist(), min_rss)
    for solution, bound in zip(path.solutions, path.dual_bounds, strict=True):
        size = solution.regressions[0].size
        loss = (-math.inf if bound is None else bound) - objective.size_penalties[size]
        rss[size] = max(objective.invert_loss(loss), min_rss)
    scaled = [(size, value / regression.variance) for size, value in rss.items()]
    return np.array([(k, value, regression.compute_criterion(value, k)) for k, value in scaled]).T


def _build_program(model: EmbeddedModel, tables: Sequence[np.ndarray]) -> LinearProgram:
    """Return `model` without the rows on terms, and with a binary for each column of `tables`."""
    is_kept = ~_find_term_rows(model)[:-1]
    choices = block_diag(*(np.vstack([np.ones(table.shape[1]), table]) for table in tables))
    measures = np.zeros((len(tables), 4, len(model.cost)))
    limits = np.tile([[1.0, 0.0, -np.inf, -np.inf], [1.0, 0.0, 0.0, 0.0]], (len(tables), 1, 1))
    for index, regression in enumerate(model.regressions):
        measures[index, [1, 2, 3], [regression.size, regression.rss, regression.criterion]] = -1.0
        limits[index, 1, 3] = 0.0 if regression.uses_criterion else np.inf
    rows = np.pad(model.dense_matrix, ((0, 0), (0, choices.shape[1])))
    return LinearProgram(
        np.vstack([rows[:-1][is_kept], np.hstack([np.vstack(list(measures)), choices])]),
        np.hstack([np.array([model.row_lower, model.row_upper])[:, is_kept], *limits]),
        np.hstack([[model.lower, model.upper], np.tile([[0.0], [1.0]], choices.shape[1])]),
        rows[-1],
        0.0,
    )
