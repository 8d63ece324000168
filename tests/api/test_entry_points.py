"""Every entry point matches enumeration on data with missing values, by table and by formula."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from tests.truth import enumerate_ranked_subsets

pytestmark = pytest.mark.filterwarnings("ignore::pyomo_subset.DroppedRowsWarning")

TERMS = ["weight", "power", "noise", "origin", "gears", "turbo"]
OPTIONS = {"exclude": "name", "categorical": "gears"}


@pytest.fixture
def incomplete_table(cars):
    cars["name"] = [f"car {i}" for i in range(80)]
    cars.loc[[2, 40], "power"] = np.nan
    cars.loc[[2, 60], "origin"] = None
    cars.loc[5, "name"] = None
    return cars.set_axis([f"row {i}" for i in range(80)])


@pytest.fixture(params=["table", "formula"])
def input_arguments(request, incomplete_table):
    return (incomplete_table, "mpg") if request.param == "table" else ("mpg ~ .", incomplete_table)


def enumerate_terms(term_columns, y, is_feasible=None):
    end_indices = np.cumsum([block.shape[1] for block in term_columns])
    terms = [
        list(range(end - b.shape[1], end)) for end, b in zip(end_indices, term_columns, strict=True)
    ]
    return enumerate_ranked_subsets(
        np.hstack(term_columns), y, "bic", terms=terms, allowed=is_feasible
    )


def solve_block(block):
    model = pyo.ConcreteModel()
    model.reg = block
    model.objective = pyo.Objective(expr=model.reg.loss)
    return ps.read_fit(model.reg, ps.solve(model, "scip"))


ENTRY_POINTS = {
    "best_subset": lambda X, y, size, **options: ps.best_subset(X, y, "bic", **options),
    "highs": lambda X, y, size, **options: ps.best_subset(X, y, "bic", solver="highs", **options),
    "best_subsets": lambda X, y, size, **options: ps.best_subsets(X, y, "bic", top=2, **options)[0],
    "subset_path": lambda X, y, size, **options: ps.subset_path(X, y, **options)[size],
    "stepwise": lambda X, y, size, **options: ps.stepwise(X, y, "bic", **options),
    "criterion_block": lambda X, y, size, **options: solve_block(
        ps.criterion_block(X, y, "bic", **options)
    ),
    "fixed_size_block": lambda X, y, size, **options: solve_block(
        ps.fixed_size_block(X, y, size, **options)
    ),
    "sparse_lts": lambda X, y, size, **options: ps.sparse_lts(X, y, 1.0, size, **options),
    "trimmed_block": lambda X, y, size, **options: solve_block(
        ps.trimmed_block(X, y, 1.0, size, **options)
    ),
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_factors_are_selected_whole_on_complete_rows(
    incomplete_table, input_arguments, entry_point
):
    rows = incomplete_table.drop(columns="name").dropna()
    term_columns = [
        pd.get_dummies(rows[t]) if t in ("origin", "gears") else rows[[t]] for t in TERMS
    ]
    value, size, subset = enumerate_terms(term_columns, rows.mpg)[0]
    fit = ENTRY_POINTS[entry_point](*input_arguments, size, **OPTIONS)
    assert fit.selected == [TERMS[term] for term in subset]
    assert list(fit.dropped) == ["row 2", "row 40", "row 60"]
    rss = np.sum((rows.mpg - fit.predict(rows)) ** 2)
    assert 77 * np.log(rss / 77) + size * np.log(77) == pytest.approx(value)


@pytest.mark.parametrize("entry_point", ["best_subset", "highs", "criterion_block", "best_subsets"])
@pytest.mark.parametrize("hierarchy", [True, False])
def test_interaction_requires_its_parents(cars, entry_point, hierarchy):
    cars["y"] = 0.05 * cars.power * cars.noise + cars.mpg - cars.mpg.round()
    term_columns = [cars[["power"]], cars[["noise"]], (cars.power * cars.noise).to_frame()]
    is_feasible = (lambda subset, _: 2 not in subset or len(subset) == 3) if hierarchy else None
    value, _, subset = enumerate_terms(term_columns, cars.y, is_feasible)[0]
    fit = ENTRY_POINTS[entry_point](
        "y ~ power * noise", cars, None, hierarchy="strong" if hierarchy else None
    )
    assert len(fit.selected) == len(subset) == (3 if hierarchy else 1)
    assert fit.value == pytest.approx(value)
