"""The Block for least trimmed squares, which selects both rows and columns."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import declare_custom_block

from pyomo_subset.blocks.base import RegressionBlockData
from pyomo_subset.blocks.parameters import read_parameter
from pyomo_subset.blocks.units import add_unit_conversion
from pyomo_subset.formulations.components import ScaledPoint, build_sum_of_squares
from pyomo_subset.formulations.least_squares import QUADRATIC
from pyomo_subset.formulations.options import FormulationOptions
from pyomo_subset.formulations.trimmed.model import (
    ScaledRows,
    add_trimmed_residuals,
    scale_rows,
)
from pyomo_subset.problem.objective import compute_log_loss
from pyomo_subset.problem.problem import Problem
from pyomo_subset.problem.trimmed import TrimmedProblem, load_trimmed_problem
from pyomo_subset.results.solution import RegressionSolution, TrimmedSolution
from pyomo_subset.results.trimmed import compress_kept_rows
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions

if TYPE_CHECKING:
    # `declare_custom_block` defines this name in the module.
    TrimmedBlock: Any = None

NO_BOUNDS_MESSAGE = (
    "No big-M is proved for these data: that needs every small set of rows to determine all "
    "the coefficients, which dummies, dependent columns or too many columns prevent."
)


@dataclass(frozen=True, eq=False)
class TrimmedModelData:
    """A trimmed problem with both limits resolved, and the heuristic solution that sets its scale.

    Attributes:
        problem: The terms, constraints and sizes, with the Design of the rows that `start` keeps.
    """

    trimmed_problem: TrimmedProblem
    keep: int
    problem: Problem
    scaled_rows: ScaledRows
    start: TrimmedSolution

    def __deepcopy__(self, memo: dict[int, object]) -> "TrimmedModelData":
        return self

    @classmethod
    def from_start(cls, trimmed: TrimmedProblem, start: TrimmedSolution) -> "TrimmedModelData":
        """Return the problem of keeping as many rows as `start` does, within its size limit."""
        dataset, size_limit = trimmed.dataset, start.size_limit or 0
        design = compress_kept_rows(dataset, start.kept, np.arange(dataset.X.shape[1]))
        problem = Problem(
            schema=dataset.schema,
            design=design,
            constraints=replace(trimmed.constraints, max_size=size_limit),
            criterion="aic",
            ranks=trimmed.compute_ranks(np.ones(len(trimmed.costs), dtype=bool)),
            criterion_penalties=np.zeros(size_limit + 1),
            dropped=dataset.dropped,
            missing=dataset.missing,
        )
        scaled_rows = scale_rows(trimmed, design, problem.fit_subset(start.selected).rss)
        return cls(trimmed, design.n, problem, scaled_rows, start)

    @classmethod
    def from_heuristic(cls, trimmed: TrimmedProblem, keep: object) -> "TrimmedModelData":
        """Return the problem of keeping `keep` rows, with the heuristic's solution as its start."""
        keep_count = trimmed.resolve_keep_count(keep)
        size_limit = trimmed.resolve_size_limit(keep_count)
        start = find_heuristic_solution(trimmed, keep_count, size_limit, None, Deadline())
        return cls.from_start(trimmed, start)


def _read_row_count(keep: Any) -> int:
    """Return the value of a mutable `keep`, which a constraint equates with a sum of binaries."""
    if not (keep > 1 and float(keep).is_integer()):
        raise ValueError(
            f"A mutable Param as keep must be a number of rows, not a fraction; got {keep!r}."
        )
    return int(keep)


def extract_link(keywords: dict[str, Any]) -> str | None:
    """Remove the formulation options from `keywords`, and return `link`; reject the others."""
    options = FormulationOptions.extract(keywords)
    if options.big_m is not None:
        raise ValueError(
            "A trimmed model takes no big_m, because a value that is too small gives a wrong "
            "optimum. Use link='big_m' alone for proven bounds."
        )
    if options.formulation not in (None, QUADRATIC) or options.sos1_size:
        raise ValueError("A trimmed model has one formulation, 'quadratic', and no sos1_size.")
    return options.link


def find_heuristic_solution(
    problem: TrimmedProblem, keep: int, size_limit: int, threads: int | None, deadline: Deadline
) -> TrimmedSolution:
    """Return the heuristic's solution, which ignores implications with several parents."""
    from pyomo_subset.lts.backend import search_trimmed

    implications = tuple(i for i in problem.constraints.implications if len(i.parents) == 1)
    relaxed_problem = replace(
        problem, constraints=replace(problem.constraints, implications=implications)
    )
    result = search_trimmed(
        relaxed_problem, keep, size_limit, SolveOptions(threads=threads, seed=0), deadline
    )
    if result.status == "interrupted":
        raise KeyboardInterrupt
    return cast(TrimmedSolution, result.solutions[0].regressions[0])


@declare_custom_block("TrimmedBlock", rule="build")
class TrimmedBlockData(RegressionBlockData):
    """One regression whose RSS counts only the rows that it keeps.

    `TrimmedBlock(*index_sets, X=..., y=..., keep=..., max_size=...)` takes the keywords of
    `trimmed_block`, or a `rule` that calls `block.build(...)` for each index.

    Attributes:
        rows: The labels of the complete rows; their indices if labels repeat.
        kept: A binary Var per row.
        keep_count: An Expression for the number of kept rows.
        max_size_limit: The Constraint of a mutable `max_size`.
        link: The link that the user requested, if any.

    Examples:
        >>> import numpy as np
        >>> import pyomo.environ as pyo
        >>> import pyomo_subset as ps
        >>> x = np.arange(10.0)
        >>> y = 2 * x + np.sin(x)
        >>> y[3] += 30
        >>> model = pyo.ConcreteModel()
        >>> model.reg = ps.TrimmedBlock(X=x, y=y, keep=9)
        >>> model.objective = pyo.Objective(expr=model.reg.loss)
        >>> result = ps.solve(model, "scip")
        >>> [row for row in model.reg.rows if model.reg.kept[row].value == 0]
        [3]
    """

    keep_count: Any
    _model_data: TrimmedModelData

    @property
    def model_data(self) -> TrimmedModelData:
        """The immutable problem that the Block represents at the current value of `keep`."""
        data, keep = self._model_data, pyo.value(self.keep_count)
        if keep != data.keep:
            # The constraints stay as they were written, so their scale does too.
            data = TrimmedModelData.from_heuristic(data.trimmed_problem, _read_row_count(keep))
            self._model_data = replace(data, scaled_rows=self._model_data.scaled_rows)
        return self._model_data

    @model_data.setter
    def model_data(self, data: TrimmedModelData) -> None:
        self._model_data = data

    @property
    def problem(self) -> Problem:
        """The Problem of `model_data`."""
        return self.model_data.problem

    @problem.setter
    def problem(self, problem: Problem) -> None:
        self._model_data = replace(self._model_data, problem=problem)

    def build(
        self,
        *index: Any,
        X: Any,
        y: Any = None,
        keep: Any,
        max_size: Any = None,
        **options: Any,
    ) -> None:
        """Declare the Block's components from `X` and `y`."""
        link = extract_link(options)
        keep, mutable_keep = read_parameter("keep", keep)
        max_size, mutable_max_size = read_parameter("max_size", max_size)
        if link == "big_m" and not (mutable_keep is None and mutable_max_size is None):
            raise ValueError(
                "link='big_m' is proved for one value of keep and max_size, so neither may be a "
                "mutable Param. Use the default link."
            )
        problem = load_trimmed_problem(X, y, max_size, options)
        problem.validate_exact_row_count()
        keep = keep if mutable_keep is None else _read_row_count(keep)
        if mutable_max_size is not None:
            size_limit = problem.resolve_keep_count(keep) - 1 - problem.dataset.intercept
            constraints = replace(problem.constraints, max_size=max(size_limit, max_size))
            problem = replace(problem, constraints=constraints)
        data, bounds = TrimmedModelData.from_heuristic(problem, keep), None
        if link == "big_m":
            if data.problem.is_feasible_subset(data.start.selected):
                bounds = data.scaled_rows.compute_bounds(data.keep, data.start.fit.rss)
            if bounds is None:
                raise ValueError(f"{NO_BOUNDS_MESSAGE} Use link='sos1'.")
        self.declare(data, link, bounds, mutable_keep)
        if mutable_max_size is not None:
            self.max_size_limit = pyo.Constraint(expr=self.size <= mutable_max_size)

    def declare(
        self,
        data: TrimmedModelData,
        link: str | None,
        bounds: np.ndarray | None,
        mutable_keep: Any = None,
    ) -> None:
        """Write `data` onto this Block: with big-M links if there are `bounds`, else with SOS1."""
        # `declare_common` reads `problem`, or rejects a Block that is already built.
        keep = data.keep if mutable_keep is None else mutable_keep
        if self.component("selected") is None:
            self._model_data, self.keep_count = data, pyo.Expression(expr=keep)
        self.declare_common(data.problem)
        self.link, self.has_bounds = link, bounds is not None
        components, scaled = self.formulation_components, data.scaled_rows
        self.reference_variance = scaled.sigma**2
        labels = data.trimmed_problem.dataset.rows
        labels = labels.tolist() if labels.is_unique else range(len(labels))
        self.rows = pyo.Set(initialize=labels, dimen=None)
        self.kept = pyo.Var(self.rows, domain=pyo.Binary)
        kept = list(self.kept.values())
        self.formulation.keep = pyo.Constraint(expr=pyo.quicksum(kept) == keep)
        terms = self.problem.schema.term_of_column[scaled.columns]
        add_trimmed_residuals(components, scaled, kept, terms, bounds)
        add_unit_conversion(self, components, scaled)
        squares = build_sum_of_squares(components.residuals)
        self.loss = pyo.Expression(expr=squares)
        self.rss = pyo.Expression(expr=scaled.sigma**2 * squares)
        log_loss = compute_log_loss(keep, squares, pyo.log) + keep * math.log(scaled.sigma**2)
        self.criterion = pyo.Expression(expr=log_loss + 2 * self.size)

    def create_point(self, solution: RegressionSolution) -> ScaledPoint:
        return self.model_data.scaled_rows.create_point(solution)


# `declare_custom_block` generates the public class without a docstring.
TrimmedBlock.__doc__ = TrimmedBlockData.__doc__


def create_trimmed_block(
    data: TrimmedModelData, link: str | None, bounds: np.ndarray | None = None
) -> Any:
    """Return the Block of the already loaded `data`."""
    block = TrimmedBlock(rule=None, concrete=True)
    block.declare(data, link, bounds)
    return block


def trimmed_block(
    X: Any, y: Any = None, keep: Any = None, max_size: Any = None, **options: Any
) -> Any:
    """Return a Block whose `loss` is minimal at the rows and columns of minimum trimmed RSS.

    It holds a MIQP with a binary `kept[i]` per row. By default its links are SOS1 sets, which
    make no assumption about the parent model. Its `criterion` is AIC on the kept rows.

    Args:
        X: A table, an array, or a formula whose table is `y`; at most 5,000 rows.
        y: The response.
        keep: The number of kept rows: an int, or a float for a fraction of the complete rows.
            It may be a Param; a mutable one holds a number of rows.
        max_size: The largest size allowed: an integer or a Param, which may be mutable.
        **options: The shared options (`intercept`, `weights`, `include`, `exclude`, `groups`,
            `requires`, `categorical`, `factors`), and `link`: `"sos1"` or `"big_m"`. The big-M
            is proved for every fit that is as good as the heuristic's. If your constraints
            exclude all of those, use `solve`, which recomputes it for your model.

    Examples:
        >>> import numpy as np
        >>> import pyomo.environ as pyo
        >>> import pyomo_subset as ps
        >>> x = np.arange(10.0)
        >>> y = 2 * x + np.sin(x)
        >>> y[3] += 30
        >>> model = pyo.ConcreteModel()
        >>> model.reg = ps.trimmed_block(x, y, keep=9)
        >>> model.objective = pyo.Objective(expr=model.reg.loss)
        >>> result = ps.solve(model, "scip")
        >>> [row for row in model.reg.rows if model.reg.kept[row].value == 0]
        [3]
    """
    block = TrimmedBlock(rule=None, concrete=True)
    block.build(X=X, y=y, keep=keep, max_size=max_size, **options)
    return block
