"""The binary classifier of `best_subset`."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, log_expit
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import column_or_1d

from pyomo_subset.api.subset import best_subset
from pyomo_subset.data.input.frames import convert_to_pandas
from pyomo_subset.data.rows import DroppedRowsWarning
from pyomo_subset.errors import format_names
from pyomo_subset.estimators.base import convert_vector
from pyomo_subset.estimators.subset import BestSubsetSelector
from pyomo_subset.problem.criteria import compute_size_penalties, get_criterion_name
from pyomo_subset.problem.problem import SharedOptions, load_search_inputs
from pyomo_subset.problem.ranks import compute_term_costs
from pyomo_subset.results.fit import Fit


class BestSubsetClassifier(ClassifierMixin, BestSubsetSelector):
    """Binary logistic regression on the provably best columns; also a feature selector.

    The parameters are those of `best_subset`, but `offset` must be the name of a column of `X`.

    Attributes:
        classes_: The two labels, sorted. The model is of the log odds of the second.
        fit_: The `GLMFit`, with its status, bound, summary and `separating_terms`.
        coef_: The slopes, with shape (1, columns); 0 if not selected, and NaN for a selected
            factor. A slope that separation makes infinite is `inf`, `-inf` or NaN.
        intercept_: The intercept, with shape (1,).
        support_: A boolean mask of the input columns that the model uses.

    Examples:
        >>> import numpy as np
        >>> from pyomo_subset.estimators import BestSubsetClassifier
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(200, 4))
        >>> y = np.where(2 * X[:, 1] + rng.logistic(size=200) > 0, "yes", "no")
        >>> model = BestSubsetClassifier("bic").fit(X, y)
        >>> model.support_.tolist()
        [False, True, False, False]
        >>> model.predict([[0, -1, 0, 0], [0, 1, 0, 0]]).tolist()
        ['no', 'yes']
    """

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None
    ) -> "BestSubsetClassifier":
        """Select columns and fit. `sample_weight` repeats rows: the criterion's n is its sum."""
        self._fit(_select_logistic_model, X, y, sample_weight, offset)
        schema = replace(self.fit_.schema, response_levels=tuple(self.classes_.tolist()))
        self.fit_ = replace(self.fit_, schema=schema)
        self.coef_, self.intercept_ = self.coef_[None, :], np.array([self.intercept_])
        return self

    def decision_function(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the log odds of `classes_[1]`; NaN for a row with a missing value.

        Where separation makes them infinite, the score is `40 + log(1 + margin)` with their sign,
        which ranks those rows by their distance from the separating hyperplane.
        """
        return self._compute_scores(self._validate_rows(X, offset=offset), offset)

    def predict_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the probability of each of `classes_`, as two columns."""
        return expit(np.outer(self.decision_function(X, offset), [-1, 1]))

    def predict_log_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the logarithm of `predict_proba`, without underflow."""
        return log_expit(np.outer(self.decision_function(X, offset), [-1, 1]))

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the more probable class.

        Raises:
            ValueError: If the probability of a row is undefined, since no label stands for NaN.
        """
        scores = self.decision_function(X, offset)
        if (is_undefined := np.isnan(scores)).any():
            raise ValueError(
                f"The row at position {is_undefined.argmax()} has a missing value or depends on an "
                "aliased coefficient, so it has no class. Impute or remove it, or call "
                "predict_proba, which returns NaN."
            )
        return self.classes_[(scores > 0).astype(int)]

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Return the accuracy. A pandas `y` must have the index of a pandas `X`."""
        self._validate_rows(X, y=y, sample_weight=sample_weight)
        labels = _read_labels(y)[0]
        return accuracy_score(labels, self.predict(X, offset), sample_weight=sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _encode_target(self, y: Any, data: Any) -> np.ndarray | None:
        """Set `classes_`, and return 1 for the second, 0 for the first and NaN for no label."""
        labels, is_missing = _read_labels(y)
        target_type = type_of_target(labels, input_name="y", raise_unknown=True)
        if target_type == "continuous":
            raise ValueError(
                "y is continuous; pass class labels. For proportions, use "
                "BestSubsetRegressor(family='binomial')."
            )
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) > 2:
            raise ValueError(
                "Only binary classification is supported. y has the classes "
                f"{format_names(self.classes_.tolist())}; merge them, or use OneVsRestClassifier."
            )
        values = np.full(len(is_missing), np.nan)
        values[~is_missing] = codes
        is_masked = np.ma.isMaskedArray(y)
        return convert_vector("y", np.ma.masked_invalid(values) if is_masked else values, data)


def _read_labels(y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels of `y` that are present, and a mask of the missing ones."""
    y = convert_to_pandas(y)
    # As objects, nullable integers and booleans are not converted to floats.
    values = column_or_1d(y.astype(object) if isinstance(y, pd.Series) else y, warn=True)
    is_missing = pd.isna(values) | np.ravel(np.ma.getmask(y) if np.ma.is_masked(y) else False)
    labels = values[~is_missing]
    if labels.dtype == object:
        labels = pd.Series(labels, dtype=object).infer_objects().to_numpy()
    return labels, is_missing


def _select_logistic_model(X: Any, y: np.ndarray, criterion: Any, **options: Any) -> Fit:
    """Call `best_subset`, with weights that count as repeated rows in the criterion's penalty."""
    options["family"], weights = "binomial", options["weights"]
    is_fitted = np.isfinite(y) & (True if weights is None else weights != 0)
    if len(np.unique(y[is_fitted])) < 2:
        raise ValueError(
            "y has only one class, or none, in the rows whose weight is not zero; two are required."
        )
    if weights is None or not isinstance(criterion, str):
        return best_subset(X, y, criterion, **options)
    shared_options = {k: v for k, v in options.items() if k in SharedOptions.__annotations__}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DroppedRowsWarning)
        dataset, constraints = load_search_inputs(X, y, shared_options, None, lambda _: False)
    row_count: Any = np.asarray(dataset.weights).sum()
    if row_count < 2:
        raise ValueError(
            f"sample_weight counts repeated rows, but its sum is {row_count:g}. Scale it to sum to "
            "the number of observations."
        )
    costs = np.delete(compute_term_costs(dataset), list(constraints.fixed_out))
    column_count = int(costs.sum())
    penalties = compute_size_penalties(
        criterion, row_count, column_count, dataset.intercept, column_count, True, "binomial"
    )
    fit = best_subset(X, y, penalties, **options)
    return replace(fit, criterion=get_criterion_name(criterion))
