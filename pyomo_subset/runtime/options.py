"""The options of one solve, validated once, whichever entry point and backend it uses."""

import os
from collections.abc import Collection, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal

# The built-in search's name: in `solver=`, in SolverFactory and in a Fit.
BUILT_IN = "subset_bnb"
Status = Literal["optimal", "time_limit", "node_limit", "interrupted", "feasible", "stale"]


def validate_integer(parameter_name: str, value: object, minimum: int = 0) -> int:
    """Return `value` as an int, or raise ValueError unless it is an integer from `minimum` on."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(
            f"{parameter_name} must be an integer of at least {minimum}; got {value!r}."
        )
    return int(value)


def _validate_gap(parameter_name: str, value: object) -> float:
    if value is not None and not (isinstance(value, Real) and float(value) >= 0):
        raise ValueError(f"{parameter_name} must be None or a non-negative number; got {value!r}.")
    return float(value or 0.0)


def convert_to_executor(executor: Any) -> Any:
    """Return `executor`, or a Dask Client's Executor; raise TypeError for anything else."""
    if hasattr(executor, "get_executor"):
        return executor.get_executor(pure=False)
    if not hasattr(executor, "submit"):
        raise TypeError(f"executor must be an Executor or a Dask Client; got {executor!r}.")
    return executor


@dataclass(frozen=True, kw_only=True)
class SolveOptions:
    """How to run a backend. The fields are the public options of `best_subset` and `solve`.

    The time limit is a `Deadline`, which is passed separately. The sets at the end of this module
    list what each backend honours, and `find_unsupported_option` names any other that is set.
    """

    solver: Any = None
    formulation: str | None = None
    link: str | None = None
    big_m: float | None = None
    sos1_size: bool = False
    strengthen: bool = True
    warmstart: bool = False
    threads: int | None = None
    seed: int | None = None
    abs_gap: float = 0.0
    rel_gap: float = 0.0
    node_limit: int | None = None
    tee: bool = False
    log_file: str | os.PathLike[str] | None = None
    model_file: str | os.PathLike[str] | None = None
    progress: bool | None = None
    executor: Executor | None = None
    solver_options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def create(cls, **options: Any) -> "SolveOptions":
        """Return the validated options from the values that a user passed."""
        for name, minimum in (("threads", 1), ("seed", 0), ("node_limit", 1)):
            if options.get(name) is not None:
                options[name] = validate_integer(name, options[name], minimum)
        for name in {"abs_gap", "rel_gap"} & options.keys():
            options[name] = _validate_gap(name, options[name])
        for name in {"sos1_size", "strengthen", "tee", "warmstart"} & options.keys():
            options[name] = bool(options[name])
        for name in ("log_file", "model_file"):
            if not isinstance(options.get(name), str | os.PathLike | None):
                raise ValueError(f"{name} must be a path or None; got {options[name]!r}.")
        if options.get("warmstart") and not options.get("strengthen", True):
            raise ValueError("strengthen=False turns off every start; drop it or warmstart=True.")
        if options.get("executor") is not None:
            options["executor"] = convert_to_executor(options["executor"])
        options["solver_options"] = dict(options.get("solver_options") or {})
        return cls(**options)

    @property
    def requests_built_in(self) -> bool:
        """Whether `solver` is the built-in search, by name or as a solver object."""
        return BUILT_IN in (self.solver, getattr(self.solver, "name", None))

    @property
    def thread_count(self) -> int:
        """`threads`, or by default every core that this process may use."""
        if self.threads is not None:
            return self.threads
        has_affinity = hasattr(os, "sched_getaffinity")
        return len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1

    def find_unsupported_option(self, supported: Collection[str]) -> str | None:
        """Return the first option outside `supported` that asks for something, if there is one."""
        for name, inactive_values in _INACTIVE_VALUES.items():
            if name not in supported and getattr(self, name) not in inactive_values:
                return name
        return None


_INACTIVE_VALUES: dict[str, tuple[Any, ...]] = {
    **{item.name: (item.default,) for item in fields(SolveOptions) if item.name != "solver"},
    "progress": (None, False),
    "solver_options": ({},),
}
# The options that each backend honours.
TRIMMED_SEARCH_OPTIONS = frozenset(
    {"threads", "seed", "node_limit", "tee", "log_file", "progress", "warmstart"}
)
SEARCH_OPTIONS = TRIMMED_SEARCH_OPTIONS | {"strengthen", "executor"}
SOLVER_OPTIONS = frozenset(_INACTIVE_VALUES) - {"executor", "progress"}
