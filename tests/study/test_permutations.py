"""A permuted instance is the same problem, with its terms in another order."""

import numpy as np
import pytest

import pyomo_subset as ps
from pyomo_subset.problem.problem import load_inputs
from pyomo_subset.study import make_instance
from pyomo_subset.study.permutations import permute_inputs


def create_array_instance(cars):
    matrix = cars[["weight", "gears", "mpg", "power", "noise"]].to_numpy()
    return (
        matrix,
        2,
        {"categorical": 1, "factors": "levels", "requires": {0: [4]}, "exclude": "1[4]"},
    )


@pytest.mark.parametrize(
    "create_instance",
    [
        create_array_instance,
        lambda cars: (cars, "mpg", {"include": "noise"}),
        lambda cars: (cars.drop(columns="mpg").to_dict("list"), cars["mpg"].to_numpy(), {}),
        lambda cars: ("mpg ~ .", cars, {"weights": "gears"}),
        lambda cars: (
            "log(mpg) ~ 0 + `top speed` + weight * origin + C(gears) + {noise + 1} + turbo:noise",
            cars.rename(columns={"power": "top speed"}),
            {},
        ),
    ],
    ids=["array", "table", "dict", "dot", "formula"],
)
def test_permutation_changes_the_order_and_not_the_optimum(cars, create_instance):
    X, y, options = create_instance(cars)
    expected = ps.best_subset(X, y, **options)
    orders = set()
    for permutation in range(3):
        inputs = permute_inputs(X, y, options, permutation)
        fit = ps.best_subset(*inputs.arguments, **inputs.options)
        assert fit.value == pytest.approx(expected.value)
        assert set(inputs.restore_names(fit.selected)) == set(expected.selected)
        terms = load_inputs(*inputs.arguments, inputs.options)[0].schema.terms
        orders.add(tuple(inputs.restore_names(terms)))
    assert len(orders) == 3 and len(set(map(frozenset, orders))) == 1


def test_user_method_receives_a_permuted_array_and_is_reported_in_original_names(tmp_path):
    X, y = make_instance(30, 5)

    def select_first_column(X, y, **_):
        return {"selected": [0], "details": X[0, 0]}

    options = {"methods": select_first_column, "out": tmp_path}
    first_run = ps.compare({"a": (X, y)}, **options).iloc[0]
    runs = ps.compare({"a": (X, y)}, permutations=3, **options)
    columns = np.ravel(runs["selected"].tolist())
    assert runs["permutation"].tolist() == [0, 1, 2] and len(set(columns)) > 1
    assert runs["details"].tolist() == X[0, columns].tolist()
    assert runs["wall_time"][0] == first_run["wall_time"]
