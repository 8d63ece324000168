"""scikit-learn estimators. They accept the same arrays and tables as the functions."""

try:
    from sklearn.utils.validation import validate_data  # noqa: F401
except ImportError as error:
    raise ImportError(
        "The estimators need scikit-learn 1.6 or later: pip install -U scikit-learn"
    ) from error

from pyomo_subset.estimators.classifier import BestSubsetClassifier
from pyomo_subset.estimators.cross_validated import BestSubsetClassifierCV, BestSubsetRegressorCV
from pyomo_subset.estimators.subset import BestSubsetRegressor
from pyomo_subset.estimators.trimmed import SparseLTSRegressor

__all__ = [
    "BestSubsetClassifier",
    "BestSubsetClassifierCV",
    "BestSubsetRegressor",
    "BestSubsetRegressorCV",
    "SparseLTSRegressor",
]
