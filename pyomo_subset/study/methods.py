"""The methods of a study: the library's solvers and heuristics, and user-defined functions."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from pyomo_subset.errors import UnsupportedModelError, create_unknown_name_error
from pyomo_subset.runtime.options import BUILT_IN
from pyomo_subset.study.instances import make_instance

GOAL_TYPES = ("criterion", "size", "keep")
MODEL_AXES = ("formulation", "link", "sos1_size", "big_m", "strengthen")
DC_OPTIONS = ("rho", "standardize", "extrapolate", "relative", "tolerance", "max_iter")
SEARCH_PRELOAD = f"{__name__}:load_search_kernels"
GLM_PRELOAD = f"{__name__}:load_glm_kernels"
LTS_PRELOAD = f"{__name__}:load_lts_kernels"
_MODEL_DEFAULTS = {"sos1_size": False, "strengthen": True}
_LABELLED_SETTINGS = ("solver", "solver_options", *MODEL_AXES)
_EXACT_GOALS = (*GOAL_TYPES, "model")


@dataclasses.dataclass(frozen=True)
class Method:
    """A function to compare, with its settings and its untimed initialization.

    Attributes:
        name: Its name in the results.
        function: Called as `function(X, y, **settings)`. The settings are `criterion`, or `size`,
            or `keep` and `max_size`; `time_limit`, `threads`, `seed` and any `node_limit`; and the
            study's shared options. It returns a `Fit`, or a dict with any of `selected`, `status`,
            `rss`, `bound`, `nodes`, `trace`, `iterations`, `time`, `build_time`, `solve_time`,
            `versions`, `message` and `details`.
        settings: Additional keyword arguments for `function`.
        goals: Which of `"criterion"`, `"size"`, `"keep"` and `"model"` it supports. For a model it
            is called as `function(model, **settings)`, and returns the result of `solve`.
        prepare: Called as `prepare(X, y)` in the run's process, untimed.
        preload: A function, as `module:name`, that is called once for many runs, untimed.

    Examples:
        >>> from pyomo_subset.study import Method
        >>> def select_first_columns(X, y, *, count, **settings):
        ...     return {"selected": list(range(count))}
        >>> Method("first_two", select_first_columns, {"count": 2}).goals
        ('criterion', 'size', 'keep')
    """

    name: str
    function: Callable[..., Any]
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    goals: tuple[str, ...] = GOAL_TYPES
    prepare: Callable[..., object] | None = None
    preload: str | None = None

    @property
    def is_built_in(self) -> bool:
        """Whether `function` is one of this library's."""
        return getattr(self.function, "__module__", None) == __name__

    @property
    def is_exact(self) -> bool:
        """Whether it is the built-in search or a solver, which write a log."""
        return self.function is _run_exact_method

    @property
    def uses_solver(self) -> bool:
        """Whether it gives a Pyomo model to a solver."""
        return self.is_exact and self.settings["solver"] != BUILT_IN


def resolve_methods(entries: Iterable[Any] | Mapping[str, Any]) -> list[Method]:
    """Convert built-in names, functions and `Method`s, or `{name: function}`, to `Method`s."""
    if isinstance(entries, Mapping):
        entries = [Method(name, function) for name, function in entries.items()]
    methods = []
    for entry in entries:
        if isinstance(entry, str):
            if entry not in NAMED_METHODS:
                raise create_unknown_name_error("methods", entry, NAMED_METHODS)
            entry = NAMED_METHODS[entry]
        elif not isinstance(entry, Method):
            entry = Method(getattr(entry, "__name__", type(entry).__name__), entry)
        if not callable(entry.function):
            type_name = type(entry.function).__name__
            raise TypeError(f"methods must contain names or functions; got a {type_name}.")
        methods.append(entry)
    return methods


def apply_dc_options(methods: list[Method], options: dict[str, Any]) -> list[Method]:
    """Move the `DC_OPTIONS` from `options` to the settings and names of the DC `methods`."""
    if not any(method.function is _run_dc_lts for method in methods):
        return methods
    dc_options = {name: options.pop(name) for name in DC_OPTIONS if name in options}
    return [
        dataclasses.replace(
            method,
            name=_append_options(method.name, dc_options),
            settings={**method.settings, **dc_options},
        )
        if method.function is _run_dc_lts
        else method
        for method in methods
    ]


def create_solver_methods(
    solvers: Iterable[Any],
    axes: Mapping[str, list[Any]],
    options_by_solver: Mapping[str, Any] | None = None,
) -> list[Method]:
    """Return a method for each solver and each distinct combination of the `MODEL_AXES`.

    An item of `solvers` is a name, or a mapping from labels to settings. Labelled settings
    override the axes, and their `solver_options` extend those in `options_by_solver`.
    """
    entries = [entry for item in solvers for entry in _parse_solver_item(item)]
    options_by_solver = options_by_solver or {}
    solver_names = list(dict.fromkeys(settings["solver"] for _, settings in entries))
    for name, options in options_by_solver.items():
        if name not in solver_names or not isinstance(options, Mapping):
            raise ValueError(
                "solver_options maps each solver to its own options, like "
                f"{{'scip': {{'limits/nodes': 100}}}}; {name!r} is not one of {solver_names}, "
                "or has no dict."
            )
    methods: list[Method] = []
    for (label, fixed_settings), *values in itertools.product(entries, *axes.values()):
        solver = fixed_settings["solver"]
        settings = _resolve_model_options(dict(zip(axes, values, strict=True)), fixed_settings)
        varied_settings = {k: v for k, v in settings.items() if k not in fixed_settings}
        settings = {"solver": solver, **settings}
        own_options = fixed_settings.get("solver_options") or {}
        if native_options := {**options_by_solver.get(solver, {}), **own_options}:
            settings["solver_options"] = native_options
        name, prepare = _append_options(label, varied_settings), partial(_load_solver, solver)
        if not any(method.name == name and method.settings == settings for method in methods):
            methods.append(
                Method(name, _run_exact_method, settings, _EXACT_GOALS, prepare, SEARCH_PRELOAD)
            )
    return methods


def format_method_name(settings: Mapping[str, Any]) -> str:
    """Return the name of the unlabelled solver method that has `settings`."""
    model_options = {name: value for name, value in settings.items() if name in MODEL_AXES}
    return _append_options(settings["solver"], model_options)


def _parse_solver_item(item: Any) -> list[tuple[str, Mapping[str, Any]]]:
    """Return the label and the settings of each entry that an item of `solvers` stands for."""
    entries = []
    for label, settings in item.items() if isinstance(item, Mapping) else [(item, item)]:
        settings = settings if isinstance(settings, Mapping) else {"solver": settings}
        for name in settings.keys() - set(_LABELLED_SETTINGS):
            raise create_unknown_name_error(f"solvers[{label!r}]", name, _LABELLED_SETTINGS)
        if "solver" not in settings:
            raise ValueError(f"solvers[{label!r}] needs a solver, like {{'solver': 'scip'}}.")
        if not isinstance(settings["solver"], str):
            type_name = type(settings["solver"]).__name__
            raise TypeError(
                f"solvers must be names, since each run is a separate process; got a {type_name}."
            )
        if not isinstance(settings.get("solver_options"), Mapping | None):
            raise TypeError(f"The solver_options of solvers[{label!r}] must be a dict.")
        entries.append((str(label), settings))
    return entries


def _resolve_model_options(
    axis_values: dict[str, Any], fixed_settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the model options that apply to the solver and differ from their defaults."""
    if isinstance(axis_values["formulation"], Mapping):
        axis_values |= {"formulation": None, **axis_values["formulation"]}
    for name in axis_values.keys() - set(MODEL_AXES):
        raise create_unknown_name_error("formulations", name, MODEL_AXES)
    if fixed_settings["solver"] == BUILT_IN:
        axis_values = {"strengthen": axis_values.get("strengthen")}
    elif fixed_settings.get("link", axis_values["link"]) == "sos1":
        axis_values["big_m"] = None
    axis_values |= {name: value for name, value in fixed_settings.items() if name in MODEL_AXES}
    return {k: v for k, v in axis_values.items() if v is not None and v != _MODEL_DEFAULTS.get(k)}


def _append_options(name: str, options: Mapping[str, Any]) -> str:
    labels = (
        value if option == "formulation" else f"{option}={str(value).removesuffix('.0')}"
        for option, value in options.items()
    )
    return " ".join([name, *labels])


def load_search_kernels() -> None:
    """Load the compiled kernels of the search by solving a small instance."""
    from pyomo_subset.api import subset

    X, y = make_instance(60, 24, dummies=8, correlation=0.8, snr=1)
    subset.best_subset(X, y, threads=1, progress=False)
    subset.stepwise(X, y)


def load_wide_kernels() -> None:
    """Load the compiled kernels of the wide search by solving a small instance."""
    from pyomo_subset.api import subset

    X, y = make_instance(40, 200, nonzero=3, snr=10)
    subset.best_subset(X, y, size=3, ridge=0.3, threads=1, progress=False)


def load_glm_kernels() -> None:
    """Load the compiled kernels of the GLM search by solving small instances."""
    from pyomo_subset.api import subset

    X, y = make_instance(60, 8, correlation=0.8, snr=1)
    subset.best_subset(X, abs(y).round(), family="poisson", threads=1, progress=False)
    # A separable response also imports the code that analyses separation.
    subset.best_subset(X, X[:, 0] > 0, family="binomial", threads=1, progress=False)


def load_lts_kernels() -> None:
    """Load the compiled kernels of the trimmed regressions by solving small instances."""
    from pyomo_subset.api import trimmed

    X, y = make_instance(16, 3, outliers=0.1)
    trimmed.dc_lts(X, y, 13, 2)
    trimmed.sparse_lts(X, y, 13, 2, exact=True, threads=1)
    X, y = make_instance(1000, 5, outliers=0.1)
    trimmed.sparse_lts(X, y, 800, 2, threads=1)


def _load_solver(solver: str, *data: Any) -> None:
    """Import `solver` and acquire its licence. Errors are reported by the run itself."""
    from pyomo_subset.api import subset

    with contextlib.suppress(Exception):
        subset.best_subset(*make_instance(12, 2), solver=solver, threads=_get_thread_limit())


def _get_thread_limit() -> int:
    # HiGHS keeps the thread count of the first solve in a process.
    return int(os.environ["OMP_NUM_THREADS"])


def _run_exact_method(*data: Any, solver: str, seed: int, **settings: Any) -> Any:
    from pyomo_subset.api import subset, trimmed

    if solver != BUILT_IN:
        settings |= {"solver": solver, "seed": seed}
    if "keep" in settings:
        settings["seed"] = seed
        return trimmed.sparse_lts(*data, exact=True, **settings)
    settings["solver"] = solver
    if len(data) == 1:
        return _solve_model(*data, **settings)
    return subset.best_subset(*data, progress=False, **settings)


def _solve_model(model: Any, **settings: Any) -> Any:
    from pyomo_subset.solving import solve

    for name in sorted(settings.keys() & {"link", "big_m", "sos1_size"}):
        raise UnsupportedModelError(
            f"{name} is an option of a model's Blocks; pass one instance for each value."
        )
    return solve(model, **settings)


def _run_stepwise(X: Any, y: Any, **settings: Any) -> Any:
    from pyomo_subset.api import subset

    unused_names = ("time_limit", "node_limit", "threads", "seed")
    return subset.stepwise(X, y, **_omit_settings(settings, *unused_names))


def _run_dc_lts(X: Any, y: Any, **settings: Any) -> Any:
    from pyomo_subset.api import trimmed

    return trimmed.dc_lts(X, y, **_omit_settings(settings, "node_limit", "threads", "seed"))


def _run_sparse_lts(X: Any, y: Any, **settings: Any) -> Any:
    from pyomo_subset.api import trimmed

    return trimmed.sparse_lts(X, y, **_omit_settings(settings, "node_limit"))


def _omit_settings(settings: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


NAMED_METHODS = {
    method.name: method
    for method in (
        Method(
            "search", _run_exact_method, {"solver": BUILT_IN}, _EXACT_GOALS, preload=SEARCH_PRELOAD
        ),
        Method(
            "stepwise", _run_stepwise, {"start": "empty"}, ("criterion",), preload=SEARCH_PRELOAD
        ),
        Method(
            "stepwise_full",
            _run_stepwise,
            {"start": "full"},
            ("criterion",),
            preload=SEARCH_PRELOAD,
        ),
        Method("dc", _run_dc_lts, goals=("keep",), preload=LTS_PRELOAD),
        Method(
            "dc_paper",
            _run_dc_lts,
            {"standardize": False, "extrapolate": False, "relative": False},
            ("keep",),
            preload=LTS_PRELOAD,
        ),
        Method("sparse_lts", _run_sparse_lts, goals=("keep",), preload=LTS_PRELOAD),
    )
}
