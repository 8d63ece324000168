"""The command line, the estimators and the plots of the analyses."""

import json

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.model_selection import GroupKFold
from sklearn.utils.estimator_checks import check_estimator

import pyomo_subset as ps
from pyomo_subset import plots
from pyomo_subset.cli import main
from pyomo_subset.estimators import BestSubsetClassifierCV, BestSubsetRegressorCV


@pytest.fixture
def run_command(cars, tmp_path, capsys):
    cars.to_csv(tmp_path / "cars.csv", index=False)

    def run(command, *flags):
        status = main([command, str(tmp_path / "cars.csv"), "--target", "mpg", *map(str, flags)])
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out) if "--json" in flags else output.out

    return run


def test_select_saves_and_plots_a_cross_validated_model(cars, run_command, tmp_path):
    expected = ps.cross_validate_size(cars, "mpg", 4, "1se", seed=2)
    flags = "--cv", 4, "--rule", "1se", "--seed", 2, "--save", tmp_path / "model.json"
    fields = run_command("select", *flags, "--json", "--plot", tmp_path / "cv.svg")
    assert list(fields["cv"]["loss"].values()) == pytest.approx(expected.cv["loss"].tolist())
    loaded = ps.load_fit(tmp_path / "model.json")
    assert loaded.predict(cars) == pytest.approx(expected.predict(cars))
    pd.testing.assert_frame_equal(loaded.cv, expected.cv)
    assert "held-out" in (tmp_path / "cv.svg").read_text()
    assert "held-out" in run_command("select", "--cv", 4)
    assert "--top cannot be used with --cv" in run_command("select", "--cv", 4, "--top", 2)
    assert "--rule requires --cv" in run_command("select", "--rule", "1se")


@pytest.mark.parametrize(
    ("command", "quantity", "function"),
    [
        ("average", "inclusion", lambda *a, **k: ps.average_models(*a, **k).inclusion),
        ("importance", "importance", ps.compute_importance),
        ("stability", "stability", ps.compute_stability),
    ],
)
def test_command_prints_the_functions_result(
    cars, run_command, tmp_path, command, quantity, function
):
    expected = function(cars, "mpg", "bic", ridge=0.1)
    flags = "--criterion", "bic", "--ridge", 0.1, "--json", "--plot", tmp_path / "plot.svg"
    fields = run_command(command, *flags)
    assert fields[quantity] == pytest.approx(expected.to_dict()) and fields["status"] == "optimal"
    assert "turbo" in (tmp_path / "plot.svg").read_text() and "turbo" in run_command(command)


def test_importance_plot_orders_bars_and_keeps_names_as_text(cars):
    importance = ps.compute_importance(cars.rename(columns={"power": "$a$"}), "mpg", include="$a$")
    ax = plots.plot_importance(importance, Figure().subplots())
    widths = [bar.get_width() for bar in ax.patches]
    assert widths[1:] == sorted(importance.drop("$a$"), reverse=True) and np.isfinite(widths[0])
    assert ax.get_yticklabels()[0].get_text() == r"\$a\$"
    with pytest.raises(TypeError, match="cross_validate_size"):
        plots.plot_cv(ps.best_subset(cars, "mpg"))


@pytest.mark.filterwarnings("ignore")
def test_regressor_passes_sklearn_checks():
    results = check_estimator(BestSubsetRegressorCV(3, max_size=3), on_fail=None)
    assert len(results) > 40
    assert not {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}


def test_estimators_pass_groups_to_the_splitter(cars):
    X, options = cars[["weight", "noise", "turbo"]], {"cv_groups": cars.gears}
    for estimator, y, family in (
        (BestSubsetRegressorCV, cars.mpg, None),
        (BestSubsetClassifierCV, cars.mpg > 36, "binomial"),
    ):
        model = estimator(GroupKFold(3), "1se").fit(X, y, **options)
        expected = ps.cross_validate_size(X, y, GroupKFold(3), "1se", family=family, **options)
        pd.testing.assert_frame_equal(model.cv_, expected.cv)
        assert model.get_feature_names_out().tolist() == expected.selected
