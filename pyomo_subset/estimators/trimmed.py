"""The estimator of `sparse_lts`."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from pyomo_subset.api.trimmed import sparse_lts
from pyomo_subset.estimators.base import SubsetRegressor
from pyomo_subset.problem.criteria import CriterionLike


class SparseLTSRegressor(SubsetRegressor):
    """Linear regression that selects columns and trims the rows with the largest residuals.

    The parameters are those of `sparse_lts`.

    Attributes:
        fit_: The `Fit`, with its outliers' labels and summary.
        coef_: A slope per input column; 0 if not selected. It is NaN for a selected factor, whose
            levels' coefficients are in `fit_.coef`.
        intercept_: The intercept.
        inlier_mask_: For each row, whether it was fitted: False for outliers and incomplete rows.

    Examples:
        >>> import numpy as np
        >>> from pyomo_subset.estimators import SparseLTSRegressor
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(40, 3))
        >>> y = 3 * X[:, 1] + 0.1 * rng.normal(size=40)
        >>> y[[4, 9]] += 50
        >>> model = SparseLTSRegressor(keep=38, max_size=1).fit(X, y)
        >>> model.coef_.round(1).tolist()
        [0.0, 3.0, 0.0]
        >>> np.flatnonzero(~model.inlier_mask_).tolist()
        [4, 9]
    """

    def __init__(
        self,
        keep: int | float | None = None,
        max_size: int | None = None,
        *,
        criterion: CriterionLike | None = None,
        intercept: bool = True,
        include: Any = None,
        exclude: Any = None,
        groups: Any = None,
        requires: Mapping[Hashable, Any] | None = None,
        hierarchy: str | None = None,
        min_size: int | None = None,
        categorical: Any = None,
        factors: str = "whole",
        exact: bool = False,
        solver: str | None = None,
        time_limit: float | None = None,
        threads: int | None = None,
        seed: int = 0,
    ) -> None:
        self.keep = keep
        self.max_size = max_size
        self.criterion = criterion
        self.intercept = intercept
        self.include = include
        self.exclude = exclude
        self.groups = groups
        self.requires = requires
        self.hierarchy = hierarchy
        self.min_size = min_size
        self.categorical = categorical
        self.factors = factors
        self.exact = exact
        self.solver = solver
        self.time_limit = time_limit
        self.threads = threads
        self.seed = seed

    def fit(self, X: Any, y: Any, weights: Any = None) -> "SparseLTSRegressor":
        """Select the columns and the inlier rows, and fit."""
        self._fit(sparse_lts, X, y, weights)
        self.inlier_mask_ = np.asarray(self.fit_.kept)  # type: ignore[attr-defined]
        return self
