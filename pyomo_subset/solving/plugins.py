"""`SolverFactory("subset")` and `SolverFactory("subset_bnb")`: `solve` behind Pyomo's interface."""

import datetime
import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pyomo.common.collections import ComponentMap
from pyomo.common.config import ConfigValue
from pyomo.contrib.solver.common.base import Availability, LegacySolverWrapper, SolverBase
from pyomo.contrib.solver.common.config import BranchAndBoundConfig
from pyomo.contrib.solver.common.results import Results, SolutionStatus, TerminationCondition
from pyomo.contrib.solver.common.solution_loader import NoSolutionSolutionLoader, SolutionLoader
from pyomo.contrib.solver.common.util import NoOptimalSolutionError
from pyomo.core.base.block import Block, BlockData
from pyomo.core.base.PyomoModel import ModelSolution
from pyomo.core.base.var import Var, VarData
from pyomo.gdp import Disjunct
from pyomo.opt import OptSolver

from pyomo_subset.errors import (
    UNBOUNDED_MESSAGE,
    InfeasibleError,
    SolverFailedError,
    SolverUnavailableError,
    UnsupportedModelError,
)
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import BUILT_IN, SolveOptions
from pyomo_subset.solving.adapters import choose_adapter
from pyomo_subset.solving.canonical.canonicalize import validate_concrete_model
from pyomo_subset.solving.canonical.validation import is_explanation_model
from pyomo_subset.solving.diagnostics.duals import (
    Multipliers,
    clear_import_suffixes,
    load_import_suffixes,
)
from pyomo_subset.solving.solve import solve_model

_PLUGIN_OPTION_DEFAULTS = {
    "solver": None,
    "formulation": None,
    "strengthen": True,
    "warmstart": False,
    "seed": None,
    "node_limit": None,
    "log_file": None,
    "model_file": None,
}
_SOLVE_OPTIONS = ("threads", "abs_gap", "rel_gap", *_PLUGIN_OPTION_DEFAULTS)
# The older interface's spellings of two options.
_LEGACY_OPTION_NAMES = {"logfile": "log_file", "timelimit": "time_limit"}


def _create_config() -> BranchAndBoundConfig:
    config = BranchAndBoundConfig()
    for name, default in _PLUGIN_OPTION_DEFAULTS.items():
        config.declare(name, ConfigValue(default, description=f"As in pyomo_subset.solve: {name}."))
    return config


class VerifiedSolutionLoader(SolutionLoader):
    """A solution loader for the verified values, and the duals with the integers fixed."""

    def __init__(
        self, model: BlockData, values: ComponentMap, get_multipliers: Callable[[], Multipliers]
    ) -> None:
        self._pyomo_model, self.values, self._get_multipliers = model, values, get_multipliers

    def get_number_of_solutions(self) -> int:
        return 1

    def get_vars(self, vars_to_load: Sequence[VarData] | None = None) -> Mapping[VarData, float]:
        return _select_values(self.values, vars_to_load)

    def get_duals(self, cons_to_load: Sequence[Any] | None = None) -> Any:
        return _select_values(self._get_multipliers().dual, cons_to_load)

    def get_reduced_costs(self, vars_to_load: Sequence[VarData] | None = None) -> Any:
        return _select_values(self._get_multipliers().rc, vars_to_load)

    def load_import_suffixes(self) -> None:
        load_import_suffixes(self._pyomo_model, self._get_multipliers)


def _list_variables(model: BlockData) -> list[VarData]:
    return list(model.component_data_objects(Var, descend_into=(Block, Disjunct)))


def _select_values(values: ComponentMap, keys: Sequence[Any] | None) -> ComponentMap:
    return ComponentMap((key, values[key]) for key in (values if keys is None else keys))


def _find_termination_condition(error: Exception, deadline: Deadline) -> Any:
    """Return Pyomo's condition for a solve that ended in `error`; None if the input is invalid."""
    if isinstance(error, InfeasibleError):
        return TerminationCondition.provenInfeasible
    if isinstance(error, UnsupportedModelError):
        return TerminationCondition.unbounded if str(error) == UNBOUNDED_MESSAGE else None
    if "node_limit" in str(error) or deadline.stop_reason == "node_limit":
        return TerminationCondition.iterationLimit
    if "time_limit" in str(error) or deadline.is_expired():
        return TerminationCondition.maxTimeLimit
    return TerminationCondition.error


class SubsetSolver(SolverBase):
    """`pyomo_subset.solve`, with that function's options.

    A solve that ends without a solution raises as `solve` does, or returns its termination
    condition if `load_solutions` and `raise_exception_on_nonoptimal_result` are both False.
    """

    name = "subset"
    CONFIG = _create_config()

    def _get_solver(self, config: Any) -> Any:
        return config.solver

    def available(self) -> Availability:
        solver = self._get_solver(self.config)
        try:
            if solver not in (None, BUILT_IN):
                choose_adapter(solver)
        except (SolverUnavailableError, ValueError):
            return Availability.NotFound
        return Availability.FullLicense

    def version(self) -> tuple[int, ...]:
        try:
            return tuple(map(int, importlib.metadata.version("pyomo_subset").split(".")[:3]))
        except importlib.metadata.PackageNotFoundError:
            return ()

    def solve(self, model: BlockData, **options: Any) -> Results:
        config = self.config(value=options, preserve_implicit=True)
        deadline, results = Deadline(config.time_limit), Results()
        results.timing_info.start_timestamp = datetime.datetime.now(datetime.timezone.utc)
        results.solver_name, results.solver_version = self.name, self.version()
        results.solver_config = config
        validate_concrete_model(model)
        initial_values = ComponentMap((v, v.value) for v in _list_variables(model))
        if config.load_solutions:
            clear_import_suffixes(model)
        try:
            self._fill_results(results, model, deadline)
        except (InfeasibleError, UnsupportedModelError, SolverFailedError) as error:
            condition = _find_termination_condition(error, deadline)
            # Pyomo's infeasibility explanation expects a condition although it loads solutions.
            is_loading = config.load_solutions and not is_explanation_model(model)
            if condition is None or is_loading or config.raise_exception_on_nonoptimal_result:
                raise
            results.termination_condition = condition
            results.solution_loader = NoSolutionSolutionLoader(model, str(error))
            results.extra_info.subset_result, results.extra_info.message = None, str(error)
            results.extra_info.conflicts = getattr(error, "conflicts", [])
        finally:
            for variable, value in () if config.load_solutions else initial_values.items():
                variable.set_value(value, skip_validation=True)
        results.timing_info.wall_time = deadline.get_elapsed_seconds()
        is_optimal = results.solution_status == SolutionStatus.optimal
        if not is_optimal and config.raise_exception_on_nonoptimal_result:
            raise NoOptimalSolutionError()
        return results

    def _fill_results(self, results: Results, model: BlockData, deadline: Deadline) -> None:
        config = results.solver_config
        options = {name: config[name] for name in _SOLVE_OPTIONS}
        options |= {"solver": self._get_solver(config), "tee": bool(config.tee)}
        result, get_multipliers = solve_model(
            model,
            SolveOptions.create(solver_options=config.solver_options.value(), **options),
            deadline,
        )
        variables = _list_variables(model)
        values = ComponentMap((v, v.value) for v in variables if v.value is not None)
        results.solution_loader = VerifiedSolutionLoader(model, values, get_multipliers)
        if config.load_solutions:
            results.solution_loader.load_import_suffixes()
        results.termination_condition = result.termination_condition
        results.solution_status = result.solution_status
        results.incumbent_objective, results.objective_bound = result.objective, result.bound
        results.extra_info.subset_result, results.extra_info.message = result, result.message
        results.extra_info.conflicts = []


class SearchSolver(SubsetSolver):
    """The built-in search. A model that it does not support raises UnsupportedModelError."""

    name = BUILT_IN

    def _get_solver(self, config: Any) -> Any:
        if config.solver not in (None, BUILT_IN):
            raise ValueError(f"{BUILT_IN} is itself the solver; use SolverFactory('subset').")
        return BUILT_IN


class _LegacyInterface(LegacySolverWrapper):
    """Accepts the options of `solve` in each call, and restores the configuration afterwards."""

    def solve(self, model: BlockData, **options: Any) -> Any:
        saved_config = self.config.value()
        try:
            return super().solve(model, **self._extract_solve_options(options))
        finally:
            self.config.solver_options.reset()
            for name, value in saved_config.items():
                self.config[name] = value

    def warm_start_capable(self) -> bool:
        return True

    def _extract_solve_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Move the options of `solve` into the configuration, and return the others."""
        remaining = {}
        for name, value in options.items():
            if name in _LEGACY_OPTION_NAMES:
                if value is not None:
                    self.config[_LEGACY_OPTION_NAMES[name]] = value
            elif name in ("time_limit", *_SOLVE_OPTIONS):
                self.config[name] = value
            else:
                remaining[name] = value
        return remaining

    def set_options(self, options: Any) -> None:
        """Take a string of `name=value` pairs too, which `pyomo solve --solver-options` gives."""
        if not isinstance(options, str):
            super().set_options(options)
        # Pyomo's factory repeats `solver=`, which the constructor already received.
        elif options != f"solver={self.config.solver}":
            pairs = OptSolver._options_string_to_dict(options)
            self.options.update({**self.options.value(), **self._extract_solve_options(pairs)})

    def _map_results(self, model: BlockData, results: Results) -> tuple[Any, Any]:
        legacy_results, solution = super()._map_results(model, results)
        # Not declared as fields, which `write` would have to serialise.
        vars(legacy_results).update(
            subset_result=results.extra_info.subset_result, conflicts=results.extra_info.conflicts
        )
        if results.extra_info.message:
            legacy_results.solver.termination_message = results.extra_info.message
        return legacy_results, solution

    def _solution_handler(
        self, load_solutions: bool, model: BlockData, results: Results, *legacy_objects: Any
    ) -> Any:
        legacy_results, solution = legacy_objects
        if not load_solutions:
            return super()._solution_handler(False, model, results, legacy_results, solution)
        legacy_results._smap_id, legacy_results.timing_info = None, results.timing_info.value()
        # `pyomo solve` writes the values to its results file only if the model lists a solution.
        # It then fails on a Var without a value.
        has_values = all(v.value is not None for v in model.component_data_objects(Var))
        if hasattr(model, "solutions") and has_values and results.incumbent_objective is not None:
            stored = ModelSolution()
            stored._metadata.update(status=solution.status, gap=solution.gap)
            model.solutions.clear(clear_symbol_maps=False)
            model.solutions.solutions.append(stored)
        return legacy_results


class LegacySubsetSolver(_LegacyInterface, SubsetSolver):
    """`SubsetSolver` for `pyomo.environ.SolverFactory`."""


class LegacySearchSolver(_LegacyInterface, SearchSolver):
    """`SearchSolver` for `pyomo.environ.SolverFactory`."""
