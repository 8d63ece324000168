"""The import layers, the package sizes, lazy imports, and the names of the released manual."""

import ast
import functools
import graphlib
import importlib.util
import inspect
import pkgutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import pyomo_subset

PACKAGE_DIRECTORY = Path(pyomo_subset.__file__).parent
MODULE_PATHS = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
}
MAX_MODULES_PER_PACKAGE = 12
LAYERS = [
    {"errors"},
    {"runtime"},
    {"data"},
    {"problem"},
    {"results"},
    {"search"},
    {"lts"},
    {"formulations"},
    {"blocks"},
    {"solving"},
    {"api"},
    {"analysis"},
    {"study", "estimators", "plots"},
    {"__init__"},  # The top-level package exports names from every layer before it.
    {"cli"},
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names}
# It applies a formula's functions to the Pyomo variables that `Fit.expression` receives.
PYOMO_IMPORT_EXCEPTION = "pyomo_subset.data.transforms.operations"

# The members that the manual of release 0.1.0 shows, by module or class under `pyomo_subset`.
RELEASED_NAMES = {
    "": (
        "CriterionBlock DCFit DroppedRowsWarning Fit FixedSizeBlock InfeasibleError TrimmedBlock "
        "TrimmedFit best_subset best_subsets compare criterion_block dc_lts fixed_size_block "
        "read_fit solve sparse_lts stepwise subset_path trimmed_block"
    ),
    "solving": (
        "LicenceError Result SizeLimitError SolverFailedError SolverUnavailableError "
        "UnsupportedModelError export installed_solvers"
    ),
    "study": (
        "Instance Method gap_profile make_instance performance_profile plot_gaps plot_profile "
        "read_linereg read_results summarize to_latex to_markdown"
    ),
    "estimators": "BestSubsetRegressor SparseLTSRegressor",
    "plots": "plot_models plot_path plot_residuals save",
    "lts.instances": "shifted_responses",
    "problem.problem": "SharedOptions",
    "Fit": (
        "selected coef intercept rss value bound status size n tss has_intercept criterion solver "
        "formulation link cuts message nodes seconds build_time solve_time least_squares dropped "
        "missing adj_r2 gap r2 selected_columns expression facts predict summary to_dict"
    ),
    "TrimmedFit": "kept outliers residuals trimmed_levels rss_bound facts",
    "DCFit": "history converged rho iterations facts",
    "solving.Result": (
        "status objective bound solver formulation link cuts nodes rounds build_time solve_time "
        "seconds message gap fit_fields"
    ),
    "problem.problem.SharedOptions": (
        "intercept weights include exclude groups requires max_size categorical factors"
    ),
    "estimators.BestSubsetRegressor": "fit predict transform get_support get_feature_names_out",
    "estimators.SparseLTSRegressor": "fit predict",
}
# The parameters that it shows; those after `*` are keyword-only.
RELEASED_PARAMETERS = {
    "best_subset": (
        "X y criterion * size solver formulation link big_m sos1_size strengthen solver_options "
        "seed tee time_limit threads progress executor"
    ),
    "best_subsets": "X y criterion * top size time_limit threads progress executor",
    "subset_path": "X y criterion * time_limit threads progress executor",
    "stepwise": "X y criterion * start",
    "sparse_lts": "X y keep max_size * exact solver criterion time_limit threads seed progress",
    "dc_lts": (
        "X y keep max_size * rho start standardize extrapolate relative tolerance max_iter "
        "time_limit"
    ),
    "criterion_block": "X y criterion",
    "fixed_size_block": "X y size",
    "trimmed_block": "X y keep max_size",
    "solve": (
        "model solver * formulation strengthen time_limit threads seed abs_gap rel_gap tee "
        "solver_options"
    ),
    "read_fit": "block results",
    "compare": (
        "instances * criteria sizes keep max_size solvers formulations link sos1_size big_m "
        "strengthen methods seeds threads solver_options time_limit hard_limit memory_limit "
        "repeat_for out retry tag executor progress"
    ),
    "Fit.expression": "self x",
    "Fit.predict": "self X",
    "solving.export": "model path * overwrite",
    "study.make_instance": (
        "n p * nonzero correlation snr dummies levels interactions outliers leverage seed"
    ),
    "study.read_linereg": "path",
    "study.summarize": "runs * by shift",
    "estimators.BestSubsetRegressor": (
        "criterion * size max_size intercept include exclude groups requires categorical factors "
        "solver formulation time_limit threads"
    ),
    "estimators.BestSubsetRegressor.fit": "self X y weights",
    "estimators.BestSubsetRegressor.transform": "self X",
    "estimators.SparseLTSRegressor": (
        "keep max_size * criterion intercept include exclude groups requires categorical factors "
        "exact solver time_limit threads seed"
    ),
    "estimators.SparseLTSRegressor.fit": "self X y weights",
    "plots.plot_models": "fits ax",
    "plots.plot_path": "path ax",
    "plots.plot_residuals": "fit ax * labels",
    "plots.save": "ax path",
}


def get_top_level_name(module_name):
    return [*module_name.split("."), "__init__"][1]


@functools.cache
def find_imports(module_name):
    """Return the modules that `module_name` imports, in functions and for type hints too."""
    path = MODULE_PATHS[module_name]
    package = module_name if path.stem == "__init__" else module_name.rpartition(".")[0]
    imports = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            imports.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                submodule = f"{origin}.{alias.name}"
                imports.add(submodule if submodule in MODULE_PATHS else origin)
    return imports


def find_internal_imports(module_name):
    return {name for name in find_imports(module_name) if name.split(".")[0] == "pyomo_subset"}


def test_every_top_level_name_has_a_layer():
    assert set(map(get_top_level_name, MODULE_PATHS)) == set(LAYER_INDICES)


def test_every_internal_import_names_an_existing_module():
    assert set().union(*map(find_internal_imports, MODULE_PATHS)) - set(MODULE_PATHS) == set()


def test_no_module_imports_a_higher_layer():
    upward_imports = [
        (importer, imported)
        for importer in MODULE_PATHS
        for imported in sorted(find_internal_imports(importer))
        if LAYER_INDICES[get_top_level_name(imported)] > LAYER_INDICES[get_top_level_name(importer)]
    ]
    assert upward_imports == []


def test_modules_have_no_import_cycle():
    graph = {name: find_internal_imports(name) for name in MODULE_PATHS}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail("Import cycle: " + " imports ".join(reversed(error.args[1])))


def test_no_package_exceeds_the_module_limit():
    counts = Counter(path.parent for path in MODULE_PATHS.values() if path.stem != "__init__")
    assert {path: count for path, count in counts.items() if count > MAX_MODULES_PER_PACKAGE} == {}


def test_layers_below_formulations_do_not_import_pyomo():
    pyomo_importers = [
        name
        for name in MODULE_PATHS
        if LAYER_INDICES[get_top_level_name(name)] < LAYER_INDICES["formulations"]
        and any(imported.split(".")[0] == "pyomo" for imported in find_imports(name))
    ]
    assert pyomo_importers == [PYOMO_IMPORT_EXCEPTION]


def resolve_path(path):
    return pkgutil.resolve_name(f"pyomo_subset.{path}".rstrip("."))


def find_missing_attributes(owner, names):
    # A dataclass field without a default, or a TypedDict key, is only an annotation of its class.
    annotations = set().union(*map(inspect.get_annotations, getattr(owner, "__mro__", ())))
    return [name for name in names.split() if not hasattr(owner, name) and name not in annotations]


@pytest.mark.parametrize("path", RELEASED_NAMES, ids=lambda path: path or "pyomo_subset")
def test_released_names_resolve(path):
    assert find_missing_attributes(resolve_path(path), RELEASED_NAMES[path]) == []


@pytest.mark.parametrize("path", RELEASED_PARAMETERS)
def test_released_parameters_keep_their_names_and_positions(path):
    positional, _, keyword_only = map(str.split, RELEASED_PARAMETERS[path].partition("*"))
    parameters = inspect.signature(resolve_path(path)).parameters
    actual_positional = [
        name
        for name, parameter in parameters.items()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    assert actual_positional[: len(positional)] == positional
    assert set(keyword_only) <= set(parameters)


def test_released_instance_attributes_resolve():
    X, y = pyomo_subset.study.make_instance(40, 4)
    components = "features selected size columns coef intercept loss rss criterion predict"
    components += " formulation"
    fitted = "fit_ coef_ intercept_"
    estimators = resolve_path("estimators")
    for instance, names in [
        (pyomo_subset.criterion_block(X, y), components),
        (pyomo_subset.fixed_size_block(X, y, 2), components),
        (pyomo_subset.trimmed_block(X, y, 36, 2), f"{components} rows kept"),
        (estimators.BestSubsetRegressor().fit(X, y), f"{fitted} support_"),
        (estimators.SparseLTSRegressor().fit(X, y), f"{fitted} inlier_mask_"),
    ]:
        assert find_missing_attributes(instance, names) == []


def run_python(*lines):
    command = [sys.executable, "-c", "\n".join(lines)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def test_import_defers_large_dependencies_and_search_does_not_import_pyomo():
    assert not run_python(
        "import sys, pyomo_subset.cli, pyomo_subset as ps",
        "deferred = {'numba', 'pyomo', 'scipy', 'sklearn', 'matplotlib', 'formulaic'}",
        "print(*deferred & set(sys.modules))",
        "X, y = ps.study.make_instance(40, 4)",
        "ps.best_subset(X, y), ps.sparse_lts(X, y)",
        "print(*{'pyomo', 'scipy.stats'} & set(sys.modules))",
    )


@pytest.mark.parametrize(
    "imports",
    [
        "from pyomo.environ import SolverFactory; import pyomo_subset",
        "import pyomo_subset; from pyomo.environ import SolverFactory",
        "import pyomo_subset; from pyomo.opt import SolverFactory",
        "import pyomo_subset; from pyomo.contrib.solver.common.factory import SolverFactory",
        "import pyomo_subset.formulations.links; from pyomo.environ import SolverFactory",
    ],
)
def test_solvers_are_registered_in_any_import_order(imports):
    names = ["subset", "subset_bnb"]
    solvers = f"map(SolverFactory, {names})"
    assert run_python(imports, f"print(*(s.name for s in {solvers} if s.available()))") == names


def test_only_exported_names_resolve():
    assert all(getattr(pyomo_subset, name).__name__ == name for name in pyomo_subset.__all__)
    assert set(pyomo_subset.__all__) <= set(dir(pyomo_subset))
    assert not hasattr(pyomo_subset, "export")
