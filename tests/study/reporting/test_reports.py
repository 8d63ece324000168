import math

import markdown
import matplotlib
import pandas as pd
import pytest
from matplotlib.figure import Figure

from pyomo_subset import study
from pyomo_subset.study.reporting.results import build_results_table


def create_row(instance, method, status, time, value=1.0, gap=0.0):
    case = {"instance": instance, "problem": instance, "criterion": "aic", "seed": 0}
    return case | {
        **{"method": method, "status": status, "time": time, "time_limit": 15},
        **{"value": value, "gap": gap, "bound": None if value is None else value - gap},
    }


SPECIAL_CHARACTER_NAME = r"_slow $\x"
RUNS = build_results_table(
    [
        create_row("a", "fast", "optimal", 1),
        create_row("b", "fast", "optimal", 7),
        create_row("a", SPECIAL_CHARACTER_NAME, "optimal", 3),
        create_row("b", SPECIAL_CHARACTER_NAME, "time_limit", 15.2, value=2, gap=4),
        create_row("a", "incorrect", "optimal", 0.1, value=1.5),
        create_row("b", "incorrect", "crashed", None, value=None, gap=None),
    ]
)


def test_summary_counts_unsolved_runs_at_their_time_limit():
    summary = study.summarize(RUNS)
    assert summary.index.tolist() == ["fast", SPECIAL_CHARACTER_NAME, "incorrect"]
    counts = summary[["runs", "solved", "best", "beaten", "failed"]].to_numpy().tolist()
    assert counts == [[2, 2, 2, 0, 0], [2, 1, 1, 0, 0], [2, 0, 0, 1, 1]]
    assert summary["proof_time"].tolist() == pytest.approx([3, 7, 15])


def create_traced_row(method, status, *points):
    time, value, bound, nodes = points[-1]
    columns = map(list, zip(*points, strict=True))
    trace = dict(zip(("time", "incumbent", "bound", "nodes"), columns, strict=True))
    row = create_row("a", method, status, time, value, value - bound)
    return row | {"trace": trace, "nodes": nodes}


TRACED_RUNS = build_results_table(
    [
        create_traced_row(
            "solved", "optimal", (1, 500, -math.inf, 0), (2, 9, -3, 1), (3, 1, -1, 5), (5, 1, 1, 8)
        ),
        create_traced_row("stopped", "node_limit", (1, 4, -2, 2), (5, 4, 0, 2)),
        create_traced_row("heuristic", "feasible", (1, 2, -math.inf, 0)) | {"nodes": None},
        create_traced_row("incorrect", "optimal", (1, 3, 3, 1)),
    ]
)


def test_figures_derived_from_traces_match_their_definitions():
    assert TRACED_RUNS["root_bound"].tolist() == pytest.approx(
        [-3, math.nan, math.nan, 3], nan_ok=True
    )
    row = create_traced_row("trimmed", "optimal", (1, 4, -math.inf, 0), (2, 4, 4, 9))
    assert build_results_table([row])["root_bound"][0] == -math.inf
    assert TRACED_RUNS["time_to_best"].tolist() == [3, 1, 1, 1]
    expected = [2 * 100 + 12 + 2 * 2, 100 + 4 * 6 + 10 * 4, 15 * 100, 15 * 100]
    assert TRACED_RUNS["primal_dual_integral"].tolist() == expected
    assert study.compute_primal_dual_integrals(TRACED_RUNS, max_gap=5)[0] == 3 * 5 + 2 * 2
    assert RUNS[["root_bound", "time_to_best", "primal_dual_integral"]].isna().all(axis=None)


def test_profiles_by_nodes_and_by_integral():
    profile = study.performance_profile(TRACED_RUNS, metric="primal_dual_integral")
    assert profile.index.tolist() == pytest.approx([1, 216 / 164, 1500 / 164])
    assert profile.T.to_numpy().tolist() == [[0, 1, 1], [1, 1, 1], [0, 0, 1], [0, 0, 0]]
    profile = study.performance_profile(RUNS.assign(nodes=[8, 0, 2, 0, 1, 1]), metric="nodes")
    assert profile["fast"].to_dict() == {1: 0.5, 4: 1}
    with pytest.raises(ValueError, match="Did you mean 'nodes'"):
        study.performance_profile(RUNS, metric="node")


def test_summary_has_final_gaps_and_the_spread_over_seeds_and_permutations():
    summary = study.summarize(RUNS)
    assert summary[["gap", "max_gap"]].to_numpy().tolist() == [[0, 0], [2, 4], [math.inf] * 2]
    assert summary["time_spread"].isna().all()
    runs = build_results_table(
        create_row(instance, "m", "optimal", time) | {"nodes": time**2, **case}
        for instance, time, case in [
            *[("a", 1, {}), ("a", 8, {"seed": 1}), ("a", 2, {"permutation": 1})],
            *[("b", 3, {}), ("b", 6, {"permutation": 1}), ("c", 9, {})],
        ]
    )
    spreads = study.summarize(runs)[["time_spread", "node_spread"]]
    assert spreads.iloc[0].tolist() == pytest.approx([4, 16])


def test_plot_traces_draws_the_finite_points_of_one_problem():
    ax = study.plot_traces(TRACED_RUNS, Figure().add_subplot())
    bound_line, incumbent_line = ax.get_lines()[:2]
    assert bound_line.get_xydata().tolist() == [[2, -3], [3, -1], [5, 1]]
    assert incumbent_line.get_ydata().tolist() == [500, 9, 1, 1]
    with pytest.raises(ValueError, match="one problem"):
        study.plot_traces(TRACED_RUNS.assign(problem=list("aabb")))


@pytest.mark.parametrize("plot", [study.plot_profile, study.plot_gaps, study.plot_traces])
def test_curves_differ_without_color(plot):
    handles = plot(TRACED_RUNS, Figure().add_subplot()).get_legend().get_lines()
    assert len({line.get_linestyle() for line in handles}) == 4
    assert len({line.get_marker() for line in handles}) == 4


def test_profiles_count_beaten_runs_as_unsolved():
    assert study.performance_profile(RUNS).T.to_dict("split") == {
        "index": ["fast", SPECIAL_CHARACTER_NAME, "incorrect"],
        "columns": [1, 3],
        "data": [[1, 1], [0, 0.5], [0, 0]],
    }
    gaps = study.gap_profile(RUNS)
    assert gaps.index.tolist() == [0, 4]
    assert gaps.T.to_numpy().tolist() == [[1, 1], [0.5, 1], [0, 0]]


def test_beaten_flags_invalid_bounds_and_missed_exact_fits():
    runs = build_results_table(
        [
            create_row("a", "false bound", "time_limit", 1, value=5, gap=1),
            create_row("a", "heuristic", "feasible", 1, value=3, gap=math.inf),
            create_row("b", "exact", "optimal", 1, value=-math.inf),
            create_row("b", "inexact", "optimal", 1, value=-900),
        ]
    )
    assert runs["beaten"].tolist() == [True, False, False, True]


def test_reports_reject_mixed_settings():
    mixed_runs = pd.concat([RUNS, RUNS.assign(time_limit=30.0)])
    for report in (study.summarize, study.performance_profile):
        with pytest.raises(ValueError, match="more than once"):
            report(mixed_runs)
    assert len(study.summarize(mixed_runs, by=["method", "time_limit"])) == 6


@pytest.mark.parametrize("plot", [study.plot_profile, study.plot_gaps])
@pytest.mark.parametrize("methods", [["fast", SPECIAL_CHARACTER_NAME, "incorrect"], ["incorrect"]])
def test_legend_shows_method_names_verbatim(plot, methods, tmp_path):
    matplotlib.use("agg")
    ax = plot(RUNS[RUNS["method"].isin(methods)], Figure().add_subplot())
    ax.figure.savefig(tmp_path / "plot.png")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == methods


def test_to_markdown_escapes_special_characters():
    table = pd.DataFrame({"a|b": ["*x* _y_ big_m\n<b> [l](u) `c` &amp;"], "t": [1234.56]})
    html = markdown.markdown(study.to_markdown(table), extensions=["tables"])
    assert "<th>a|b</th>" in html and ">1235</td>" in html
    assert "<td>*x* _y_ big_m &lt;b&gt; [l](u) `c` &amp;amp;</td>" in html


def test_to_latex_escapes_special_characters():
    table = pd.DataFrame({"t": [0.012345, None]}, pd.Index([r"[a]_1 & \x{%}", "b"], name="m#"))
    assert study.to_latex(table).splitlines() == [
        r"\begin{tabular}{lr}",
        r"\hline",
        r"m\# & t \\",
        r"\hline",
        r"{[}a]\_1 \& \textbackslash{}x\{\%\} & 0.0123 \\",
        r"b &  \\",
        r"\hline",
        r"\end{tabular}",
    ]
