"""Every public function, Block, estimator, plot and command, on small and large inputs."""

import importlib
import io
import os
import tempfile
import time
import timeit
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import harness
import numpy as np
import pandas as pd
import pyomo.environ as pyo
from harness import print_table, report_versions, run_study

import pyomo_subset as ps
from pyomo_subset import estimators, plots, solving, study
from pyomo_subset.study import Method, make_instance, methods

os.environ["MPLBACKEND"] = "agg"

ROW_SHAPES = [(200, 8), (5000, 16), (50_000, 16)]
PRELOAD = "interfaces:load_modules_and_kernels"
REPEAT_SECONDS = 0.05
SERIAL = {"threads": 1}
LTS = {"keep": 0.9, "max_size": 3}
BINOMIAL = {"family": "binomial", "threads": 1}
RIDGE = {"size": 5, "ridge": 0.3, "threads": 1}


class Inputs:
    """The data `X` and `y`, and an attribute for each key of `INPUTS`, computed on first use."""

    def __init__(self, X, y):
        self.X, self.y = X, y

    def __getattr__(self, name):
        if name not in INPUTS:
            raise AttributeError(name)
        setattr(self, name, INPUTS[name](self))
        return getattr(self, name)


def build_model(block):
    model = pyo.ConcreteModel()
    model.regression = block
    model.objective = pyo.Objective(expr=model.regression.loss)
    return model


def build_constrained_model(d, max_size=3):
    model = build_model(ps.criterion_block(d.X, d.y))
    model.size_limit = pyo.Constraint(expr=model.regression.size <= max_size)
    model.limit = pyo.Constraint(expr=model.regression.predict(np.ones(d.X.shape[1])) <= 1)
    return model


def diagnose_infeasibility(d):
    with suppress(ps.InfeasibleError):
        ps.solve(build_constrained_model(d, max_size=-1), **SERIAL)


def solve_with_duals(d):
    model = build_constrained_model(d)
    model.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    ps.solve(model, **SERIAL)


def solve_transformed(d, name):
    model = pyo.TransformationFactory(name).create_using(d.constrained_model)
    ps.solve(model, time_limit=2, **SERIAL)


def bin_columns(table, level_count):
    """Return `table` with its first two columns as text, in `level_count` quantile bins."""
    bins = table[["x0", "x1"]].apply(pd.qcut, q=level_count, labels=False)
    return table.assign(**bins.map("level {}".format))


def write_csv(d):
    path, table = d.directory / "table.csv", d.table
    np.savetxt(path, table, fmt="%.6g", delimiter=",", header=",".join(table), comments="")
    return path


def save_fit(fit, directory):
    fit.save(directory / "fit.json")
    return directory / "fit.json"


def render_plot(ax):
    from matplotlib import pyplot

    ax.figure.savefig(io.BytesIO())
    pyplot.close(ax.figure)


def run_command(*arguments):
    harness.create_python_runner("-m", "pyomo_subset.cli", *arguments)()


# A case and an input are each a function of the `Inputs` d.
INPUTS = {
    "directory": lambda d: Path(tempfile.mkdtemp()),  # The study deletes it with the run.
    "frame": lambda d: pd.DataFrame(d.X).add_prefix("x"),
    "table": lambda d: d.frame.assign(y=d.y),
    "formula": lambda d: "y ~ " + " + ".join(d.frame),
    "text_table": lambda d: bin_columns(d.table, 3),
    "level_table": lambda d: bin_columns(d.table, max(2, len(d.y) // 500)),
    "labels": lambda d: d.y > np.median(d.y),
    "counts": lambda d: np.random.default_rng(0).poisson(np.exp(np.tanh(d.y / d.y.std()))),
    "csv_file": write_csv,
    "fit_file": lambda d: save_fit(d.fit, d.directory),
    "fit": lambda d: ps.best_subset(d.table, "y", **SERIAL),
    "glm_fit": lambda d: ps.best_subset(d.frame, d.labels, **BINOMIAL),
    "lts_fit": lambda d: ps.sparse_lts(d.X, d.y, **LTS, **SERIAL),
    "ridge_fit": lambda d: ps.best_subset(d.table, "y", **RIDGE),
    "fits": lambda d: ps.best_subsets(d.X, d.y, top=10, **SERIAL),
    "path": lambda d: ps.subset_path(d.X, d.y, **SERIAL),
    "cv_fit": lambda d: ps.cross_validate_size(d.X, d.y, **SERIAL),
    "average": lambda d: ps.average_models(d.X, d.y, **SERIAL),
    "importance": lambda d: ps.compute_importance(d.X, d.y, **SERIAL),
    "stability": lambda d: ps.compute_stability(d.X, d.y, **SERIAL),
    "model": lambda d: build_model(ps.criterion_block(d.X, d.y)),
    "glm_model": lambda d: build_model(ps.criterion_block(d.X, d.labels, family="binomial")),
    "constrained_model": build_constrained_model,
    "result": lambda d: ps.solve(d.model, **SERIAL),
}
FUNCTION_CASES = {
    "best_subset": lambda d: ps.best_subset(d.X, d.y, **SERIAL),
    "best_subset, size=3": lambda d: ps.best_subset(d.X, d.y, size=3, **SERIAL),
    "best_subset, text columns": lambda d: ps.best_subset(d.text_table, "y", **SERIAL),
    "best_subset, rows/500 levels": lambda d: ps.best_subset(d.level_table, "y", **SERIAL),
    "best_subset, splines and products": lambda d: ps.best_subset(
        "y ~ bs(x0, df=5) + poly(x1, 3) + x2 * x3", d.table, **SERIAL
    ),
    "best_subset, ridge": INPUTS["ridge_fit"],
    "best_subset, binomial": INPUTS["glm_fit"],
    "best_subset, poisson": lambda d: ps.best_subset(d.X, d.counts, family="poisson", **SERIAL),
    "best_subsets, top=10": INPUTS["fits"],
    "subset_path": INPUTS["path"],
    "stepwise": lambda d: ps.stepwise(d.X, d.y),
    "stepwise, binomial": lambda d: ps.stepwise(d.X, d.labels, family="binomial"),
    "make_basis": lambda d: ps.make_basis(d.frame),
    "dc_lts": lambda d: ps.dc_lts(d.X, d.y, **LTS),
    "sparse_lts": lambda d: ps.sparse_lts(d.X, d.y, **SERIAL),
    "sparse_lts, keep and max_size": INPUTS["lts_fit"],
    "sparse_lts, exact, 20 rows": lambda d: ps.sparse_lts(
        d.X[:20], d.y[:20], exact=True, **LTS, **SERIAL
    ),
    "cross_validate_size": INPUTS["cv_fit"],
    "average_models": INPUTS["average"],
    "compute_importance": INPUTS["importance"],
    "compute_importance, binomial": lambda d: ps.compute_importance(d.X, d.labels, **BINOMIAL),
    "compute_stability": INPUTS["stability"],
    "Fit.predict": lambda d: d.fit.predict(d.table),
    "Fit.summary": lambda d: d.fit.summary(),
    "Fit.compute_intervals": lambda d: d.fit.compute_intervals(),
    "Fit.attach_data, residuals": lambda d: d.fit.attach_data(d.table, "y").residuals,
    "Fit.to_statsmodels": lambda d: d.fit.to_statsmodels(),
    "GLMFit.to_statsmodels": lambda d: d.glm_fit.to_statsmodels(),
    "Fit.save": INPUTS["fit_file"],
    "load_fit": lambda d: ps.load_fit(d.fit_file),
    "compare_fits": lambda d: ps.compare_fits(d.fits),
    "criterion_block": INPUTS["model"],
    "criterion_block, binomial": INPUTS["glm_model"],
    "fixed_size_block": lambda d: build_model(ps.fixed_size_block(d.X, d.y, 3)),
    # A trimmed Block has a binary per row, so its row count is reduced.
    "trimmed_block, rows/10": lambda d: build_model(ps.trimmed_block(d.X[::10], d.y[::10], **LTS)),
    "solve": INPUTS["result"],
    "solve, binomial": lambda d: ps.solve(d.glm_model, **SERIAL),
    "solve, constraints": lambda d: ps.solve(d.constrained_model, **SERIAL),
    "solve, SCIP": lambda d: ps.solve(d.model, "scip", **SERIAL),
    "solve, HiGHS": lambda d: ps.solve(d.model, "highs", **SERIAL),
    "SolverFactory('subset_bnb')": lambda d: pyo.SolverFactory("subset_bnb").solve(d.model),
    "read_fit": lambda d: ps.read_fit(d.model.regression, d.result),
    "export": lambda d: solving.export(d.model, d.directory / "model.nl", overwrite=True),
    "build, solve, conflicts": diagnose_infeasibility,
    "build, solve, duals": solve_with_duals,
    "add slacks, solve": lambda d: solve_transformed(d, "core.add_slack_variables"),
    "relax integers, solve": lambda d: solve_transformed(d, "core.relax_integer_vars"),
    "BestSubsetRegressor": lambda d: estimators.BestSubsetRegressor(**SERIAL).fit(d.X, d.y),
    "BestSubsetRegressorCV": lambda d: estimators.BestSubsetRegressorCV(**SERIAL).fit(d.X, d.y),
    "BestSubsetClassifier": lambda d: estimators.BestSubsetClassifier(**SERIAL).fit(d.X, d.labels),
    "SparseLTSRegressor": lambda d: estimators.SparseLTSRegressor(**SERIAL).fit(d.X, d.y),
    "plot_residuals": lambda d: render_plot(plots.plot_residuals(d.lts_fit)),
}
# These repeat a logistic search many times, so they have fewer rows.
GLM_ANALYSIS_CASES = {
    "cross_validate_size, binomial": lambda d: ps.cross_validate_size(d.X, d.labels, **BINOMIAL),
    "average_models, binomial": lambda d: ps.average_models(d.X, d.labels, **BINOMIAL),
    "compute_stability, binomial": lambda d: ps.compute_stability(d.X, d.labels, **BINOMIAL),
    "BestSubsetClassifierCV": lambda d: estimators.BestSubsetClassifierCV(**SERIAL).fit(
        d.X, d.labels
    ),
}
PLOT_CASES = {
    "plot_path": lambda d: render_plot(plots.plot_path(d.path)),
    "plot_models": lambda d: render_plot(plots.plot_models(d.fits)),
    "plot_cv": lambda d: render_plot(plots.plot_cv(d.cv_fit)),
    "plot_inclusion": lambda d: render_plot(plots.plot_inclusion(d.average)),
    "plot_importance": lambda d: render_plot(plots.plot_importance(d.importance)),
    "plot_stability": lambda d: render_plot(plots.plot_stability(d.stability)),
}
WIDE_CASES = {
    "best_subset, ridge: array": lambda d: ps.best_subset(d.X, d.y, **RIDGE),
    "best_subset, ridge: DataFrame": INPUTS["ridge_fit"],
    "best_subset, ridge: formula": lambda d: ps.best_subset(d.formula, d.table, **RIDGE),
    "best_subset, ridge: estimator": lambda d: estimators.BestSubsetRegressor(**RIDGE).fit(
        d.X, d.y
    ),
    "Fit.predict": lambda d: d.ridge_fit.predict(d.table),
    "Fit.summary": lambda d: d.ridge_fit.summary(),
    "Fit.save, load_fit": lambda d: ps.load_fit(save_fit(d.ridge_fit, d.directory)),
    "stepwise, max_size=5": lambda d: ps.stepwise(d.X, d.y, max_size=5),
    "dc_lts": FUNCTION_CASES["dc_lts"],
}


def create_input_type_cases(function, estimator, **options):
    name = function.__name__
    return {
        f"{name}: array": lambda d: function(d.X, d.y, **options),
        f"{name}: DataFrame": lambda d: function(d.frame, d.table["y"], **options),
        f"{name}: formula": lambda d: function(d.formula, d.table, **options),
        f"{name}: estimator": lambda d: estimator(**options).fit(d.X, d.y),
    }


INPUT_TYPE_CASES = {
    **create_input_type_cases(ps.best_subset, estimators.BestSubsetRegressor, **SERIAL),
    **create_input_type_cases(ps.sparse_lts, estimators.SparseLTSRegressor, **LTS, **SERIAL),
}


def create_command_case(command_line):
    name, *options = command_line.split()
    return lambda d: run_command(name, d.csv_file, "--target", "y", "--threads", "1", *options)


COMMAND_CASES = {
    line: create_command_case(line)
    for line in (
        *("select", "select --cv 10", "lts", "average", "importance", "stability"),
        "compare --methods search",
    )
} | {
    "select --plot": lambda d: run_command(
        "select", d.csv_file, "--target", "y", "--plot", d.directory / "path.png"
    ),
    "predict": lambda d: run_command("predict", d.fit_file, d.csv_file),
}


@dataclass
class PreparedCase:
    """A case as a study's method. An untimed call computes its inputs and loads its code."""

    call: object
    input_names: tuple
    uses_cpu_time: bool

    def prepare(self, X, y):
        self.inputs = Inputs(X, y)
        for name in self.input_names:
            getattr(self.inputs, name)
        if not self.input_names:
            self.call(self.inputs)

    def __call__(self, *_, **__):
        start = get_cpu_seconds()
        self.call(self.inputs)
        return {"time": get_cpu_seconds() - start} if self.uses_cpu_time else {}


def get_cpu_seconds():
    return time.process_time() + os.times().children_user + os.times().children_system


@cache  # Each run calls it again, after the process that it was forked from.
def load_modules_and_kernels():
    for module in ("formulaic", "matplotlib.pyplot", "statsmodels.api"):
        importlib.import_module(module)
    render_plot(plots.plot_path(Inputs(*make_instance(20, 3)).path))
    methods.load_search_kernels()
    methods.load_wide_kernels()
    methods.load_glm_kernels()
    methods.load_lts_kernels()


def time_cases(args, cases, shapes, input_names=()):
    """Return the runs of `cases`, which compute `input_names`, if any, instead of a warm-up."""
    prepared_cases = {
        name: PreparedCase(cases[name], input_names, args.cpu_time)
        for name in harness.filter_names(args, cases)
    }
    return run_cases(args, prepared_cases, generate_instances(args, shapes))


def run_cases(args, cases, instances):
    case_methods = [
        Method(name, case, prepare=case.prepare, preload=PRELOAD) for name, case in cases.items()
    ]
    options = {"time_limit": args.time_limit, "repeat_for": REPEAT_SECONDS}
    return run_study(args, instances, methods=case_methods, **options)


def generate_instances(args, shapes):
    return {
        f"{n}x{p}": make_instance(n, p, nonzero=min(5, p // 2), outliers=0.01, seed=args.seed)
        for n, p in ((max(100, round(n * args.scale)), p) for n, p in shapes)
    }


def pivot_milliseconds(runs):
    table = runs.pivot(index="method", columns="instance", values="time")
    return 1000 * table.loc[runs["method"].unique(), runs["instance"].unique()]


def print_growth(runs):
    """Print the times, and their ratio between the last two shapes."""
    table = pivot_milliseconds(runs)
    if table.shape[1] > 1:
        table["growth"] = table.iloc[:, -1] / table.iloc[:, -2]
    print_table(table)


def benchmark_functions(args):
    """Functions, fits, Blocks, diagnostics and estimators, in milliseconds on one thread."""
    runs = time_cases(args, FUNCTION_CASES, ROW_SHAPES)
    print_growth(runs)
    report_versions(runs)


def benchmark_glm_analyses(args):
    """Analyses of a logistic regression, in milliseconds on one thread."""
    print_growth(time_cases(args, GLM_ANALYSIS_CASES, [(200, 8), (2000, 8)]))


def benchmark_plots(args):
    """Plots, drawn and saved, in milliseconds."""
    print_growth(time_cases(args, PLOT_CASES, [(200, 8), (2000, 20)]))


def benchmark_wide_data(args):
    """More columns than rows, in milliseconds on one thread."""
    print_growth(time_cases(args, WIDE_CASES, [(400, 1000), (400, 10_000)]))


def benchmark_input_types(args):
    """Arrays against DataFrames, formulas and estimators, in milliseconds on one thread."""
    times = pivot_milliseconds(time_cases(args, INPUT_TYPE_CASES, [(200, 10), (1_000_000, 10)]))
    array_times = times.reindex(times.index.str.replace(r": .*", ": array", regex=True)).to_numpy()
    table = times.join((times / array_times).add_suffix(", ratio"))
    table["within twice or 20 ms"] = (times <= np.maximum(2 * array_times, array_times + 20)).all(
        axis=1
    )
    print_table(table)


def benchmark_commands(args):
    """Commands on a CSV file, in milliseconds for a new process."""
    input_names = ("csv_file", "fit_file")
    runs = time_cases(args, COMMAND_CASES, [ROW_SHAPES[0], ROW_SHAPES[-1]], input_names)
    print_table(pivot_milliseconds(runs))


def benchmark_file_reading(args):
    """Commands on a long and a wide CSV file, and without one, in milliseconds."""
    shapes = {
        "select": (1_000_000, 10),
        "select --size 5 --ridge 0.3": (400, 5000),
        "select --help": ROW_SHAPES[0],
    }
    for line in harness.filter_names(args, shapes):
        runs = time_cases(args, {line: create_command_case(line)}, [shapes[line]], ("csv_file",))
        print_table(pivot_milliseconds(runs))


def benchmark_study_overhead(args):
    """A study's overhead for each run, and its reports on 10,000 runs, in seconds."""
    # A thread count that no other benchmark uses makes the first run start its own processes.
    instances = generate_instances(args, [ROW_SHAPES[1]])
    options = {"solvers": "scip", "methods": "search", "seeds": range(5), "threads": 2}
    runs = run_study(args, instances, repeat_for=0, time_limit=args.time_limit, **options)
    overhead_seconds = runs["wall_time"] - runs["time"]
    print_table(overhead_seconds[1:].groupby(runs["method"]).agg(["median", "max"]))
    print(
        f"- The first run, which starts Python and loads the compiled code: "
        f"{overhead_seconds[0]:.2f} s"
    )
    copies = (runs.assign(instance=str(i), problem=str(i)) for i in range(1000))
    time_reports(pd.concat(copies, ignore_index=True), runs)


def time_reports(many_runs, runs):
    """Print the CPU seconds of each report on `many_runs`, and of the traces of `runs`."""
    reports = {
        "summarize, to_markdown": lambda: study.to_markdown(study.summarize(many_runs)),
        "summarize, to_latex": lambda: study.to_latex(study.summarize(many_runs)),
        "compute_primal_dual_integrals": lambda: study.compute_primal_dual_integrals(many_runs),
        "plot_profile": lambda: render_plot(study.plot_profile(many_runs)),
        "plot_gaps": lambda: render_plot(study.plot_gaps(many_runs)),
        "plot_traces, one problem": lambda: render_plot(study.plot_traces(runs)),
    }
    for name, report in reports.items():
        seconds = min(timeit.repeat(report, timer=time.process_time, repeat=2, number=1))
        print(f"- {name}: {seconds:.2f} s")


@dataclass
class PredictionConstraintCase:
    """Builds a model with limits on many predictions, and stops where its backend would start."""

    solver: str
    constraint_count: int

    def prepare(self, X, y):
        rng = np.random.default_rng(0)
        self.points = rng.uniform(-1, 1, (self.constraint_count, X.shape[1]))
        self.limit = 0.9 * float(np.abs(ps.stepwise(X, y, "bic").predict(self.points)).max())
        self.load_backend(X, y, self.points[:100])

    def load_backend(self, X, y, points):
        model, limit = build_model(ps.criterion_block(X, y, "bic")), self.limit
        predictions = model.regression.predict(points)
        model.limits = pyo.Constraint(
            range(len(points)), rule=lambda _, i: (-limit, predictions[i], limit)
        )
        if self.solver == "subset_bnb":
            target = "pyomo_subset.search.embedded.driver.EmbeddedDriver.run_branch_and_bound"
        else:
            target = "pyomo_subset.solving.adapters.base.NativeAdapter._optimize_in_thread"
        with mock.patch(target, side_effect=BackendReachedError), suppress(BackendReachedError):
            ps.solve(model, self.solver, threads=1)

    def __call__(self, X, y, *_, **__):
        self.load_backend(X, y, self.points)
        return {}


class BackendReachedError(Exception):
    """Ends a solve once its backend holds the model."""


def benchmark_prediction_constraints(args):
    """Seconds to build 10,000 prediction constraints and load them, warm start included."""
    count = max(100, round(10_000 * args.scale))
    solvers = harness.filter_names(args, ["subset_bnb", "scip", "highs"])
    cases = {solver: PredictionConstraintCase(solver, count) for solver in solvers}
    instances = {"500x20": make_instance(500, 20, seed=args.seed)}
    print_table(pivot_milliseconds(run_cases(args, cases, instances)) / 1000)


BENCHMARKS = {
    "functions": benchmark_functions,
    "glm": benchmark_glm_analyses,
    "plots": benchmark_plots,
    "wide": benchmark_wide_data,
    "routes": benchmark_input_types,
    "commands": benchmark_commands,
    "files": benchmark_file_reading,
    "constraints": benchmark_prediction_constraints,
    "overhead": benchmark_study_overhead,
}

if __name__ == "__main__":
    parser = harness.make_parser(__doc__, BENCHMARKS)
    parser.add_argument("--time-limit", type=float, default=30, help="seconds for each run")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the rows")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine under load")
    harness.main(parser, BENCHMARKS)
