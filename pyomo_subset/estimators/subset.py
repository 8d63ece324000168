"""The regressor of `best_subset`, and the selector that it shares with the classifier."""

from collections.abc import Hashable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

import numpy as np
import pandas as pd
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_is_fitted

from pyomo_subset.api.subset import best_subset
from pyomo_subset.data.input.response import check_response_range
from pyomo_subset.data.input.tables import has_column_names
from pyomo_subset.estimators.base import (
    SubsetEstimator,
    SubsetRegressor,
    compute_selected_slopes,
    convert_vector,
)
from pyomo_subset.problem.criteria import CriterionLike
from pyomo_subset.problem.glm.families import FAMILIES
from pyomo_subset.results.glm import GLMFit

# Replaces an infinite linear predictor: the mean is then at its limit to machine precision.
_LIMIT_PREDICTOR = 40.0


@dataclass(repr=False, eq=False)
class BestSubsetSelector(SelectorMixin, SubsetEstimator):
    """The parameters of `best_subset`, and feature selection by its Fit."""

    criterion: CriterionLike = "aic"
    _: KW_ONLY
    size: int | None = None
    max_size: int | None = None
    intercept: bool = True
    include: Any = None
    exclude: Any = None
    groups: Any = None
    requires: Mapping[Hashable, Any] | None = None
    hierarchy: str | None = None
    min_size: int | None = None
    categorical: Any = None
    factors: str = "whole"
    ridge: float = 0.0
    variance: float | None = None
    offset: str | None = None
    solver: str | None = None
    formulation: str | None = None
    time_limit: float | None = None
    threads: int | None = None

    def _fit(self, function: Any, X: Any, y: Any, weights: Any, offset: Any = None) -> None:
        if not isinstance(self.offset, str | None):
            raise TypeError(
                "The parameter offset must be a column name; pass a vector to fit instead."
            )
        if self.offset is not None and offset is not None:
            raise ValueError(f"offset is the column {self.offset!r}; do not pass it to fit too.")
        super()._fit(function, X, y, weights, offset)
        slopes = compute_selected_slopes(self.fit_)
        self.support_ = np.array([name in slopes for name in self._columns], dtype=bool)

    def transform(self, X: Any) -> Any:
        """Return the selected columns. A table keeps its text columns and missing values."""
        if not has_column_names(X):
            return super().transform(np.asarray(X) if isinstance(X, np.matrix) else X)
        table: pd.DataFrame = self._validate_rows(X)
        return table.loc[:, self.support_]

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return self.support_

    def _compute_scores(self, data: Any, offset: Any) -> np.ndarray:
        """Return a GLM's linear predictor; an infinite one becomes finite, ordered by margin."""
        fit = cast(GLMFit, self.fit_)
        scores = fit.predict_link(data, offset)
        if fit.separation is None:
            return scores
        rows, direction = (
            fit.schema.encode_rows(data, fit.selected_columns),
            fit.separation.direction,
        )
        magnitudes = _LIMIT_PREDICTOR + np.log1p(np.abs(direction[0] + rows @ direction[1:]))
        return np.where(np.isinf(scores), np.copysign(magnitudes, scores), scores)


@dataclass(repr=False, eq=False, kw_only=True)
class BestSubsetRegressor(BestSubsetSelector, SubsetRegressor):
    """Linear, Poisson or binomial regression on the provably best columns; a feature selector.

    The parameters are those of `best_subset`, but `offset` must be the name of a column of `X`.

    Attributes:
        fit_: The `Fit`, with its status, bound and summary.
        coef_: A slope per input column; 0 if not selected. It is NaN for a selected factor, whose
            levels' coefficients are in `fit_.coef`.
        intercept_: The intercept.
        support_: A boolean mask of the input columns that the model uses.

    Examples:
        >>> import numpy as np
        >>> from pyomo_subset.estimators import BestSubsetRegressor
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(50, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + 0.1 * rng.normal(size=50)
        >>> model = BestSubsetRegressor("bic").fit(X, y)
        >>> model.support_.tolist()
        [True, False, True, False]
        >>> model.coef_.round(1).tolist()
        [3.0, 0.0, -2.0, 0.0]
    """

    family: str | None = None

    def fit(self, X: Any, y: Any, weights: Any = None, offset: Any = None) -> "BestSubsetRegressor":
        """Select columns and fit. `weights` are precision weights, not frequency weights."""
        self._fit(best_subset, X, y, weights, offset)
        return self

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the mean. Table columns are matched by name; a missing value yields NaN."""
        data = self._validate_rows(X, offset=offset)
        if isinstance(self.fit_, GLMFit):
            return self.fit_.predict(data, offset)
        _reject_offset(offset)
        return self.fit_.predict(data)

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Return R2; with a `family`, the fraction of the mean's deviance that is explained."""
        check_is_fitted(self)
        if not isinstance(self.fit_, GLMFit):
            _reject_offset(offset)
            return super().score(X, y, sample_weight)
        data = self._validate_rows(X, y=y, sample_weight=sample_weight, offset=offset)
        y, weights = convert_vector("y", y, data), convert_vector("weights", sample_weight, data)
        if levels := self.fit_.schema.response_levels:
            y = (y == levels[1]).astype(float)
        check_response_range("y", y, self.fit_.family, pd.RangeIndex(len(y)))
        if not np.ptp(y):
            return np.nan
        family = FAMILIES[self.fit_.family]
        null_score = family.compute_link(np.average(y, weights=weights))
        deviance, null_deviance = (
            np.average(family.compute_deviances(y, scores), weights=weights)
            for scores in (self._compute_scores(data, offset), np.full(len(y), null_score))
        )
        return float(1 - deviance / null_deviance)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = str(self.family).lower() in FAMILIES
        return tags


def _reject_offset(offset: Any) -> None:
    if offset is not None:
        raise ValueError("offset needs family='binomial' or 'poisson'; remove it.")
