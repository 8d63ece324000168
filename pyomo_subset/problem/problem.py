"""The immutable Problem that the Blocks and the built-in search share."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from pyomo_subset.data.dataset import Dataset, load_dataset
from pyomo_subset.data.input.limits import MAX_COLUMNS
from pyomo_subset.data.request import resolve_data_argument
from pyomo_subset.data.schema import Schema, normalize_names
from pyomo_subset.data.uncopied import is_sparse_matrix, load_uncopied_dataset
from pyomo_subset.errors import InfeasibleError, create_unknown_name_error, format_names
from pyomo_subset.problem.constraints import SelectionConstraints, build_constraints, make_mask
from pyomo_subset.problem.criteria import (
    CriterionLike,
    compute_size_penalties,
    get_criterion_name,
)
from pyomo_subset.problem.design import Design, LeastSquares, compress_design
from pyomo_subset.problem.glm.design import GLMDesign, create_glm_design
from pyomo_subset.problem.objective import LossOptions, SelectionObjective
from pyomo_subset.problem.ranks import RankFunction, compute_term_costs


class SharedOptions(TypedDict, total=False):
    """The keyword options that all entry points share.

    Attributes:
        data: A formula's table, in place of `y`.
        intercept: Whether to fit an intercept, which is not penalised. The default is True.
        weights: A non-negative weight per row.
        include: Names that must be selected.
        exclude: Names that must not be; they are removed before anything else.
        groups: Lists of names, each selected or excluded together.
        requires: `{child: parents}`; it adds to `hierarchy`.
        hierarchy: Whether an interaction, or a monomial of `make_basis`, needs all the terms that
            it contains (`"strong"`, the default for a formula), one of them (`"weak"`) or none
            (None, the default for a basis).
        min_size: The smallest size allowed.
        max_size: The largest size allowed.
        categorical: Numeric columns to treat as factors.
        factors: `"whole"` (the default) or `"levels"`, to select level by level.
        ridge: Adds `ridge * |b|^2` to the RSS, for the slopes b of centred columns of unit length.
        variance: A known error variance; `RSS/variance` then replaces `n log(RSS/n)`.
            With a `family`, it is the dispersion that divides the deviance.
        family: `"binomial"` or `"poisson"`; the deviance then replaces `n log(RSS/n)`.
        offset: With a `family`, a known term of each row's linear predictor, or its column's name.
    """

    data: Any
    intercept: bool
    weights: Any
    include: Any
    exclude: Any
    groups: Any
    requires: Mapping[Hashable, Any] | None
    hierarchy: str | None
    min_size: int | None
    max_size: int | None
    categorical: Any
    factors: str
    ridge: float
    variance: float | None
    family: str | None
    offset: Any


_CONSTRAINT_OPTIONS = ("include", "groups", "requires", "hierarchy", "min_size", "max_size")
_DATA_OPTIONS = ("intercept", "weights", "exclude", "categorical", "factors", "family", "offset")


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimise `objective` over the subsets of terms that satisfy `constraints`.

    A subset is a mask over the terms. A Problem is picklable, and holds no rows of the data unless
    its design is a WideDesign or a GLMDesign.

    Attributes:
        criterion: The criterion's name.
        ranks: The size of each subset, which is its rank beyond the intercept; with a ridge term,
            the sum of its terms' own ranks.
        criterion_penalties: The criterion's penalty from size 0 on, before the size limits.
        variance: The error variance, if the loss is `RSS/variance`; a GLM's dispersion.
    """

    schema: Schema
    design: Design
    constraints: SelectionConstraints
    criterion: str
    ranks: RankFunction
    criterion_penalties: np.ndarray
    dropped: pd.Index
    missing: Mapping[Hashable, int]
    variance: float | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Problem":
        return self

    @property
    def costs(self) -> np.ndarray:
        """Each term's own rank beyond the intercept."""
        return self.ranks.costs

    @property
    def term_count(self) -> int:
        """The number of terms."""
        return len(self.ranks.costs)

    @cached_property
    def objective(self) -> SelectionObjective:
        """The criterion within the size limits, with a penalty up to the sum of all costs."""
        penalties = np.full(self.costs.sum() + 1, inf)
        penalties[: len(self.criterion_penalties)] = self.criterion_penalties
        penalties[: self.constraints.min_size] = inf
        if self.constraints.max_size is not None:
            penalties[self.constraints.max_size + 1 :] = inf
        exact_rss = self.design.exact_rss * self.design.y_scale**2
        return SelectionObjective(self.design.n, penalties, exact_rss, self.variance)

    def get_columns(self, selected: np.ndarray) -> np.ndarray:
        """Return the indices of the encoded columns of the terms in `selected`."""
        return selected[self.schema.term_of_column].nonzero()[0]

    def compute_size(self, selected: np.ndarray) -> int:
        """Return the rank of the columns of `selected` beyond the intercept."""
        return self.ranks.compute_size(selected)

    def fit_subset(self, selected: np.ndarray) -> LeastSquares:
        """Return the least-squares fit on `selected`, in the user's units."""
        return self.design.refit_coefficients(self.get_columns(selected))

    def estimate_rounding_error(self, fit: LeastSquares) -> float:
        """Return the rounding error of the criterion at `fit`."""
        error = self.design.estimate_rounding_error(fit)
        return error * fit.rss / (self.design.n * self.variance) if self.variance else error

    def is_feasible_subset(self, selected: np.ndarray) -> bool:
        """Return whether `selected` satisfies every constraint and size limit."""
        is_feasible = self.constraints.is_feasible_subset(selected)
        return is_feasible and self.objective.allows_size(self.compute_size(selected))

    def evaluate_subset(self, selected: np.ndarray) -> float:
        """Return the criterion of the least-squares fit on `selected`; `inf` if infeasible."""
        if not self.constraints.is_feasible_subset(selected):
            return inf
        if not self.objective.allows_size(size := self.compute_size(selected)):
            return inf
        return self.objective.compute_value(self.fit_subset(selected).rss, size)


def resolve_positional_criterion(
    X: Any, y: Any, criterion: CriterionLike, options: Mapping[str, Any]
) -> tuple[Any, CriterionLike]:
    """Return `y` and `criterion`; with the option `data`, the second argument is the criterion."""
    is_criterion = isinstance(y, str | list) or callable(y)
    is_default = isinstance(criterion, str) and criterion == "aic"
    if options.get("data") is not None and isinstance(X, str) and is_criterion and is_default:
        return None, y
    return y, criterion


def load_inputs(
    X: Any, y: Any, options: Mapping[str, Any], size: int | None = None
) -> tuple[Dataset, SelectionConstraints]:
    """Return the Dataset and SelectionConstraints of dense data; the caller applies LossOptions."""
    shape: tuple[int, ...] = getattr(X, "shape", ())
    # Before encoding, too, which takes seconds for a very wide table. It may hold y and weights.
    if len(shape) == 2:
        _validate_column_count(shape[1] - len(normalize_names(options.get("exclude"))), margin=2)
    dataset, constraints = load_search_inputs(X, y, options, size, lambda _: False)
    _validate_column_count(dataset.X.shape[1])
    return dataset, constraints


def _validate_column_count(column_count: int, margin: int = 0) -> None:
    if column_count > MAX_COLUMNS + margin:
        raise ValueError(
            f"The data have {column_count:,} columns; the limit is {MAX_COLUMNS:,}, except in "
            "a least-squares best_subset on the built-in search. Exclude columns, or merge levels."
        )


def load_search_inputs(
    X: Any,
    y: Any,
    options: Mapping[str, Any],
    size: int | None,
    is_wide: Callable[[tuple[int, ...]], bool],
) -> tuple[Dataset, SelectionConstraints]:
    """Return the Dataset and SelectionConstraints; the caller applies the LossOptions.

    If `is_wide` holds for the shape of a numeric matrix, it keeps its type and sparsity.
    """
    for name in options:
        if name not in SharedOptions.__annotations__:
            raise TypeError(
                str(create_unknown_name_error("option", name, SharedOptions.__annotations__))
            )
    y = resolve_data_argument(X, y, options.get("data"))
    data_options = {name: options[name] for name in options if name in _DATA_OPTIONS}
    shape: tuple[int, ...] = getattr(X, "shape", ())
    is_glm = LossOptions.from_options(options).family is not None
    has_wide_input = len(shape) == 2 and is_wide(shape) and not is_glm
    if is_glm and len(shape) == 2:
        _validate_column_count(shape[1] - len(normalize_names(options.get("exclude"))), margin=3)
    dataset = load_uncopied_dataset(X, y, **data_options) if has_wide_input else None
    if dataset is None or not is_wide(dataset.X.shape):
        dataset = load_dataset(X, y, **data_options)
    constraint_options = {name: options[name] for name in options if name in _CONSTRAINT_OPTIONS}
    return dataset, build_constraints(dataset.schema, size=size, **constraint_options)


def build_problem(
    dataset: Dataset,
    constraints: SelectionConstraints,
    criterion: CriterionLike = "aic",
    loss_options: LossOptions | None = None,
) -> Problem:
    """Return the Problem of `dataset`. At a fixed size, `criterion` sets only the value's units.

    A caller that passes no `loss_options` assumes the logarithmic loss, so Cp is refused.
    """
    get_criterion_name(criterion, allows_cp=loss_options is not None)
    validate_row_count(dataset)
    ridge = loss_options.ridge if loss_options else 0.0
    design: Design
    if dataset.family:
        _validate_column_count(dataset.X.shape[1])
        design = create_glm_design(dataset, ridge)
    else:
        design = compress_design(dataset.X, dataset.y, dataset.weights, dataset.intercept, ridge)
    variance = resolve_variance(dataset, criterion, loss_options or LossOptions(), design)
    term_of_column = dataset.schema.term_of_column
    ranks = RankFunction(compute_term_costs(dataset), term_of_column, None) if ridge else None
    return assemble_problem(dataset, design, constraints, criterion, ranks=ranks, variance=variance)


def validate_row_count(dataset: Dataset) -> None:
    """Raise ValueError if `dataset` has too few rows for any regression."""
    row_count, min_row_count = len(dataset.y), 1 + dataset.intercept
    if row_count < min_row_count:
        raise ValueError(f"Too few rows: {row_count}. A regression needs at least {min_row_count}.")


def resolve_variance(
    dataset: Dataset,
    criterion: CriterionLike,
    loss_options: LossOptions,
    design: Design | None = None,
) -> float | None:
    """Return the given variance or, for Cp, the full least-squares model's unbiased estimate."""
    if dataset.family:
        return loss_options.variance or 1.0
    if loss_options.variance or get_criterion_name(criterion, allows_cp=True) != "cp":
        return loss_options.variance
    X: Any = dataset.X
    if (design is None and X.shape[1] < len(dataset.y)) or (design and design.ridge):
        if X.shape[1] > MAX_COLUMNS:
            raise ValueError(
                f"criterion='cp' cannot fit all {X.shape[1]:,} columns to estimate the error "
                "variance. Give variance."
            )
        X = X.toarray() if is_sparse_matrix(X) else X
        design = compress_design(X, dataset.y, dataset.weights, dataset.intercept)
    if (
        design is None
        or design.r0 <= design.exact_rss
        or design.rank + design.intercept >= design.n
    ):
        raise ValueError(
            f"criterion='cp' needs an error variance, but all {X.shape[1]:,} columns together fit "
            f"the {len(dataset.y):,} rows exactly. Give variance, or choose another criterion."
        )
    return design.r0 * design.y_scale**2 / (design.n - design.intercept - design.rank)


def assemble_problem(
    dataset: Dataset,
    design: Design,
    constraints: SelectionConstraints,
    criterion: CriterionLike,
    *,
    ranks: RankFunction | None = None,
    full_size: int | None = None,
    variance: float | None = None,
) -> Problem:
    """Return the Problem on `design`, from which `ranks` and `full_size` follow by default."""
    schema, row_count = dataset.schema, design.n
    criterion_name = get_criterion_name(criterion, allows_cp=variance is not None)
    ranks = ranks or RankFunction.from_design(design, schema.term_of_column, len(schema.terms))
    candidates = ~make_mask(len(schema.terms), constraints.fixed_out)
    full_size = ranks.compute_size(candidates) if full_size is None else full_size
    max_size = full_size if constraints.max_size is None else min(full_size, constraints.max_size)
    total_cost = int(ranks.costs.dot(candidates))
    penalties = compute_size_penalties(
        criterion,
        row_count,
        total_cost,
        dataset.intercept,
        max_size,
        variance is not None,
        dataset.family,
    )
    problem = Problem(
        schema,
        design,
        constraints,
        criterion_name,
        ranks,
        penalties,
        dataset.dropped,
        dataset.missing,
        variance,
    )
    _validate_size_limits(problem, full_size)
    return problem


def _is_count_table(problem: Problem) -> bool:
    """Return whether a GLM's rows aggregate observations, so its saturated model is a candidate."""
    design = problem.design
    if not isinstance(design, GLMDesign):
        return False
    is_crossed = problem.costs.sum() <= design.n - design.intercept
    return bool(is_crossed or design.observations.weights.sum() > design.n)


def _validate_size_limits(problem: Problem, full_size: int) -> None:
    """Raise if the size limits are infeasible, or permit a saturated model."""
    constraints, design = problem.constraints, problem.design
    is_fixed_size = constraints.min_size == constraints.max_size
    if constraints.min_size > full_size:
        raise InfeasibleError(
            f"{'size' if is_fixed_size else 'min_size'}={constraints.min_size} is too large; "
            f"choose from 0 to {full_size}."
        )
    fixed_terms = sorted(constraints.fixed_in)
    fixed_size = problem.compute_size(make_mask(len(problem.costs), fixed_terms))
    if constraints.max_size is not None and fixed_size > constraints.max_size:
        names = format_names(problem.schema.terms[term] for term in fixed_terms)
        parameter_name = "size" if constraints.min_size and is_fixed_size else "max_size"
        raise InfeasibleError(
            f"include ({names}) has size {fixed_size}, more than "
            f"{parameter_name}={constraints.max_size}. Include fewer terms or increase "
            f"{parameter_name}."
        )
    sizes = problem.objective.sizes
    if len(sizes) == 0 or sizes[-1] < fixed_size:
        raise InfeasibleError(
            f"Too few rows, or no size allowed: with {design.n} rows, criterion "
            f"{problem.criterion!r} has no finite penalty at any size from "
            f"{max(fixed_size, constraints.min_size)} up. Choose another criterion or a "
            "smaller size."
        )
    degrees_of_freedom = design.n - design.intercept
    if min(full_size, sizes[-1]) >= degrees_of_freedom and not (
        design.ridge or is_fixed_size or _is_count_table(problem)
    ):
        raise ValueError(
            f"Too few rows: {degrees_of_freedom} of these columns fit any response on "
            f"{design.n} rows exactly, so no criterion can compare them. Give max_size of at "
            f"most {degrees_of_freedom - 1}, or a ridge term such as ridge=0.1."
        )
