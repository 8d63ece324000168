"""Choose among the diabetes data's columns and products inside a cross-validated pipeline."""

from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from pyomo_subset.estimators import BestSubsetRegressor

X, y = load_diabetes(return_X_y=True, as_frame=True)
interaction_transformer = PolynomialFeatures(interaction_only=True, include_bias=False)
interaction_transformer.set_output(transform="pandas")

pipeline = make_pipeline(interaction_transformer, BestSubsetRegressor())
grid_search = GridSearchCV(pipeline, {"bestsubsetregressor__size": [2, 3, 4, 5, 6]}).fit(X, y)
full_model_score = cross_val_score(
    make_pipeline(interaction_transformer, LinearRegression()), X, y
).mean()

print(grid_search.best_estimator_[-1].fit_, end="\n\n")
print(
    f"Cross-validated R2: {grid_search.best_score_:.3f} at the best size, "
    f"{full_model_score:.3f} with all"
)

# The selected subset generalises better than the regression on all 55 columns.
assert grid_search.best_score_ > full_model_score
