from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure

import pyomo_subset as ps
from pyomo_subset import plots


@pytest.fixture
def ax():
    return Figure().subplots()


def test_plot_path_draws_all_sizes_and_marks_unproved_fits(cars, ax):
    path = dict(ps.subset_path(cars, "mpg", criterion="bic"))
    path[1] = replace(path[1], status="time_limit", bound=path[1].value - 5)
    lines = {line.get_label(): line for line in plots.plot_path(path, ax).lines}
    best = ps.best_subset(cars, "mpg", "bic")
    assert ax.lines[0].get_xydata().tolist() == [[k, path[k].value] for k in sorted(path)]
    assert list(lines["not proved"].get_xdata()) == [1]
    assert f"best: size {best.size}, {best.value:.2f}" in lines


def test_plot_path_marks_exact_fit(cars, ax):
    path = ps.subset_path(cars[["weight", "power"]], 2 * cars.power)
    assert plots.plot_path(path, ax).lines[-1].get_label() == "exact fit from size 1"


def test_plot_models_shows_selected_terms_with_escaped_names(cars, ax):
    name = r"$\nonsense{$"
    fits = ps.best_subsets(cars.rename(columns={"weight": name}), "mpg", "bic", top=6)
    plots.plot_models(fits, ax).figure.draw_without_rendering()
    terms = np.array([label.get_text().replace(r"\$", "$") for label in ax.get_xticklabels()])
    grid = np.asarray(ax.collections[0].get_array())
    assert [set(terms[row > 0]) for row in grid] == [set(fit.selected) for fit in fits]
    assert name in terms


@pytest.mark.filterwarnings("ignore::pyomo_subset.DroppedRowsWarning")
def test_plot_residuals_labels_outliers(cars, ax):
    cars.loc[[7, 50], "mpg"] += [60, -80]
    cars.loc[3, "power"] = np.nan
    cars.index = [f"car {i % 60}" for i in range(80)]
    plots.plot_residuals(ps.sparse_lts(cars, "mpg", keep=77), ax)
    assert [text.get_text() for text in ax.texts] == ["car 50", "car 7"]
    assert [line.get_label() for line in ax.lines[1:]] == ["kept (77)", "outliers (2)"]


def test_plot_residuals_draws_any_fit_with_escaped_row_labels(cars, ax):
    cars.loc[7, "mpg"] += 60
    cars = cars.rename(index={7: r"$\nonsense{$"})
    fit = ps.best_subset(cars, "mpg")
    plots.plot_residuals(fit, ax, labels=1).figure.draw_without_rendering()
    predictions = fit.predict(cars)
    assert ax.lines[1].get_xydata() == pytest.approx(np.c_[predictions, cars.mpg - predictions])
    assert [text.get_text() for text in ax.texts] == [r"\$\nonsense{\$"]


def test_plot_residuals_draws_deviance_residuals_of_a_glm(cars, ax):
    fit = ps.stepwise(cars, "turbo", family="binomial")
    plots.plot_residuals(fit, ax)
    assert ax.get_ylabel() == "deviance residual"
    assert ax.lines[1].get_ydata() == pytest.approx(fit.to_statsmodels().resid_deviance, abs=1e-6)


def test_plot_residuals_rejects_a_list_of_fits(cars):
    with pytest.raises(TypeError, match="one Fit"):
        plots.plot_residuals(ps.best_subsets(cars, "mpg", top=2))


@pytest.mark.parametrize("plot", [plots.plot_path, plots.plot_models])
def test_wrong_result_type_is_rejected(cars, plot):
    with pytest.raises(TypeError, match="the result of"):
        plot(ps.best_subset(cars, "mpg"))
