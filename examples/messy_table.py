"""Select and plot the best models of a table with text, missing values and an identifier."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import pyomo_subset as ps
from pyomo_subset import plots


def generate_house_sales(row_count: int = 400) -> pd.DataFrame:
    """Generate sales in which area is worth more in the centre, and three prices have a typo."""
    rng = np.random.default_rng(0)
    sales = pd.DataFrame(
        {
            "listing": [f"L{index:04}" for index in range(row_count)],
            "area": rng.uniform(40, 180, row_count).round(),
            "age": rng.integers(0, 80, row_count).astype(float),
            "floor": rng.integers(0, 4, row_count),
            "district": rng.choice(["centre", "harbour", "hills", "suburb"], row_count),
            "agency": rng.choice(["north", "south", "east"], row_count),
            "garden": rng.random(row_count) < 0.3,
        }
    )
    per_square_metre = np.where(sales.district == "centre", 4.5, 3.0)
    value = 60 + per_square_metre * sales.area - 0.8 * sales.age + 25 * sales.garden
    sales["price"] = (value + rng.normal(0, 20, row_count)).round()
    sales.loc[[17, 120, 333], "price"] *= 10
    sales.loc[rng.choice(row_count, 6, replace=False), "age"] = np.nan
    return sales.set_index("listing")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=Path, help="the output directory of the three plots")
    output_directory = parser.parse_args().pictures
    sales = generate_house_sales()

    robust_fit = ps.sparse_lts("price ~ area * district + age + garden", sales)
    print("Suspect listings:", list(robust_fit.outliers), end="\n\n")

    inlier_sales = sales.drop([*robust_fit.outliers, *robust_fit.dropped])
    formula = "price ~ (area + age + district + garden)**2 + C(floor) + agency"
    best_fits = ps.best_subsets(formula, inlier_sales, "bic", top=8)
    print(best_fits[0], end="\n\n")
    new_listing = {"area": 75, "age": 10, "district": "centre", "garden": False}
    print(f"Predicted price of {new_listing}: {best_fits[0].predict(new_listing)[0]:.0f}")

    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
        path = ps.subset_path(formula, inlier_sales, criterion="bic")
        plots.save(plots.plot_residuals(robust_fit), output_directory / "residuals.png")
        plots.save(plots.plot_models(best_fits), output_directory / "models.png")
        plots.save(plots.plot_path(path), output_directory / "path.png")

    # The typos are trimmed, and the best model has the terms that generated the prices.
    assert {"L0017", "L0120", "L0333"} <= set(robust_fit.outliers)
    assert set(best_fits[0].selected) == {"area", "age", "district", "garden", "area:district"}


if __name__ == "__main__":
    main()
