"""The estimators of `cross_validate_size`."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pyomo_subset.analysis.cross_validation import cross_validate_size
from pyomo_subset.estimators.classifier import BestSubsetClassifier
from pyomo_subset.estimators.subset import BestSubsetRegressor, BestSubsetSelector


@dataclass(repr=False, eq=False)
class _CrossValidatedSelector(BestSubsetSelector):
    """Replaces the criterion, size and solver by the parameters of `cross_validate_size`."""

    cv: Any = 10
    rule: str = "min"
    seed: int | None = field(default=0, kw_only=True)
    criterion: Any = field(default="aic", init=False)
    size: int | None = field(default=None, init=False)
    solver: str | None = field(default=None, init=False)
    formulation: str | None = field(default=None, init=False)

    def _fit(self, function: Any, X: Any, y: Any, weights: Any, offset: Any = None) -> None:
        # `fit` passes these around the base class's `fit`, which does not know them.
        function = partial(cross_validate_size, **self.__dict__.pop("_fit_options"))
        super()._fit(function, X, y, weights, offset)
        self.cv_, self.size_ = self.fit_.cv, self.fit_.size


@dataclass(repr=False, eq=False)
class BestSubsetRegressorCV(_CrossValidatedSelector, BestSubsetRegressor):
    """`BestSubsetRegressor` at the size that cross-validation chooses.

    The parameters are those of `cross_validate_size`.

    Attributes:
        cv_: The held-out loss by size; `plots.plot_cv(model.fit_)` draws it.
        size_: The chosen size.

    Examples:
        >>> import numpy as np
        >>> from sklearn.model_selection import TimeSeriesSplit
        >>> from pyomo_subset.estimators import BestSubsetRegressorCV
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(80, 4))
        >>> y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=80)
        >>> BestSubsetRegressorCV(TimeSeriesSplit(), "1se").fit(X, y).support_.tolist()
        [True, False, True, False]
    """

    def fit(
        self, X: Any, y: Any, weights: Any = None, offset: Any = None, cv_groups: Any = None
    ) -> "BestSubsetRegressorCV":
        """Choose the size, select columns and fit. `cv_groups` are the splitter's `groups`."""
        self._fit_options = {"cv_groups": cv_groups}
        super().fit(X, y, weights, offset)
        return self


@dataclass(repr=False, eq=False)
class BestSubsetClassifierCV(_CrossValidatedSelector, BestSubsetClassifier):
    """`BestSubsetClassifier` at the size with the least held-out deviance.

    It has the parameters of `cross_validate_size`, and `cv_` and `size_` as the regressor does.

    Examples:
        >>> import numpy as np
        >>> from pyomo_subset.estimators import BestSubsetClassifierCV
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(200, 4))
        >>> y = np.where(2 * X[:, 1] + rng.logistic(size=200) > 0, "yes", "no")
        >>> BestSubsetClassifierCV(5, "1se").fit(X, y).support_.tolist()
        [False, True, False, False]
    """

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, cv_groups: Any = None
    ) -> "BestSubsetClassifierCV":
        """Choose the size, select columns and fit. `cv_groups` are the splitter's `groups`."""
        self._fit_options = {"cv_groups": cv_groups, "family": "binomial"}
        super().fit(X, y, sample_weight, offset)
        return self
