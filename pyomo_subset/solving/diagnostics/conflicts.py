"""Find an irreducible infeasible set of the user's constraints, bounds and Block options."""

import warnings
from collections.abc import Callable, Sequence

from pyomo.core.base.block import BlockData

from pyomo_subset.errors import InfeasibleError, SolverFailedError
from pyomo_subset.runtime.cancellation import SetupCancelledError
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions
from pyomo_subset.solving.canonical.canonicalize import CanonicalModel
from pyomo_subset.solving.diagnostics.restrictions import Restriction, extract_restrictions
from pyomo_subset.solving.dispatch import run_backend
from pyomo_subset.solving.reformulation.disjunctive.bounds import create_verifier, read_model

# A subsystem can be far harder than the whole model, so the search has a limit of its own.
_MIN_SEARCH_SECONDS, _SEARCH_TIME_RATIO = 30.0, 10.0
# The share of the remaining time that one subsystem may take.
_SUBSYSTEM_TIME_SHARE = 0.5
# Copying a model cannot be cancelled, so it starts only if it should end in time.
_COPY_SECONDS_PER_TERM = 2e-5
_MAX_LISTED_CONFLICTS = 20


def explain_infeasibility(
    model: BlockData, canonical: CanonicalModel, options: SolveOptions, deadline: Deadline
) -> InfeasibleError | None:
    """Return the error that names the conflicts of an infeasible model, which is not modified."""
    term_count = len(canonical.constraint_matrix.coefs)
    if deadline.get_remaining_seconds() <= _COPY_SECONDS_PER_TERM * term_count:
        return None
    seconds = max(_MIN_SEARCH_SECONDS, _SEARCH_TIME_RATIO * deadline.get_elapsed_seconds())
    deadline = Deadline(min(seconds, deadline.get_remaining_seconds()))
    root = model.model() or model
    copy = root.clone() if root is model else root.clone().find_component(model)
    restrictions = extract_restrictions(copy)
    # SCIP takes every subsystem, also one without the bounds that another solver needs.
    uses_search = options.solver is None or options.requests_built_in
    options = SolveOptions(solver=None if uses_search else "scip", threads=options.threads)
    conflicts, is_irreducible = _run_deletion_filter(
        restrictions, lambda: _check_feasibility(copy, options, deadline), deadline
    )
    if not conflicts:
        return None
    message = _format_message(conflicts, is_irreducible)
    return InfeasibleError(message, [item.name for item in conflicts], is_irreducible)


def _run_deletion_filter(
    restrictions: Sequence[Restriction],
    check_feasibility: Callable[[], bool | None],
    deadline: Deadline,
) -> tuple[list[Restriction], bool]:
    """Return an infeasible subset of `restrictions`, and whether it is proved irreducible.

    A range is deleted if the rest is infeasible, and is bisected otherwise. The enabled
    restrictions are always infeasible, and k conflicts among n take O(k log n) checks.
    """
    for item in restrictions:
        if item.is_infeasible:
            return [item], True
    conflicts: list[Restriction] = []
    is_irreducible = True

    def filter_range(items: Sequence[Restriction], is_required: bool) -> None:
        nonlocal is_irreducible
        is_feasible: bool | None = True if is_required else None
        if not (is_required or deadline.is_expired()):
            for item in items:
                item.set_enabled(False)
            if (is_feasible := check_feasibility()) is False:
                return
            for item in items:
                item.set_enabled(True)
        if len(items) == 1 or deadline.is_expired():
            conflicts.extend(items)
            is_irreducible &= bool(is_feasible) and len(items) == 1
            return
        middle, conflict_count = len(items) // 2, len(conflicts)
        filter_range(items[:middle], False)
        filter_range(items[middle:], bool(is_feasible) and len(conflicts) == conflict_count)

    if restrictions:
        filter_range(restrictions, False)
    return conflicts, is_irreducible


def _check_feasibility(model: BlockData, options: SolveOptions, deadline: Deadline) -> bool | None:
    """Return whether `model` has a verified solution; None if that is not decided."""
    try:
        verifier = create_verifier(read_model(model))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The solution is not proved optimal")
            result = run_backend(
                verifier, options, deadline.create_subdeadline(_SUBSYSTEM_TIME_SHARE)
            )
    except InfeasibleError:
        return False
    except (ValueError, SolverFailedError, SetupCancelledError):
        return None
    if result.status == "interrupted":
        raise KeyboardInterrupt
    return True


def _format_message(conflicts: Sequence[Restriction], is_irreducible: bool) -> str:
    lines = [f"  {item.name}{item.detail}" for item in conflicts[:_MAX_LISTED_CONFLICTS]]
    if len(conflicts) > len(lines):
        lines.append(f"  and {len(conflicts) - len(lines)} more, in this error's `conflicts`")
    remedy = "Relax or remove one of them."
    if not is_irreducible:
        remedy += " Some may be unrelated: not every subsystem was decided within the time limit."
    return "\n".join(["The model is infeasible. These restrictions conflict:", *lines, remedy])
