"""Find the relevant columns and the outliers when a fifth of the rows are bad leverage points."""

import numpy as np

import pyomo_subset as ps
from pyomo_subset.lts.instances import bad_leverage

X, y, true_coefficients, is_inlier = bad_leverage(n=5000, p=100, relevant=10, share=0.2)
test_data = bad_leverage(n=10_000, p=100, relevant=10, share=0.0, seed=1)
true_columns = np.flatnonzero(true_coefficients).tolist()
print("true columns:", true_columns)

fits = {
    "sparse_lts": ps.sparse_lts(X, y),
    "dc_lts, true limits": ps.dc_lts(X, y, keep=0.8, max_size=10),
    "no trimming": ps.sparse_lts(X, y, keep=1.0, max_size=10),
}
test_mse = {}
for name, fit in fits.items():
    kept_outlier_count = fit.kept[~is_inlier].sum()
    test_mse[name] = np.mean((test_data.y - fit.predict(test_data.X)) ** 2)
    print(f"{name}: columns {fit.selected}")
    print(
        f"    keeps {kept_outlier_count} of {(~is_inlier).sum()} outliers; "
        f"test MSE {test_mse[name]:.3f}"
    )

# sparse_lts recovers the generating model, whose noise has variance 1.
assert fits["sparse_lts"].selected == true_columns
assert not fits["sparse_lts"].kept[~is_inlier].any()
assert test_mse["sparse_lts"] < 1.1 and test_mse["no trimming"] > 2
