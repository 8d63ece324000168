"""The package's exception classes, and shared helpers for error messages."""

import difflib
from collections.abc import Hashable, Iterable

_MAX_LISTED_NAMES = 8


class InfeasibleError(ValueError):
    """No subset satisfies the selection constraints and the model's constraints.

    Attributes:
        conflicts: From `solve`, the names of constraints, bounded or fixed Vars, and Block options
            that are infeasible together. It is empty if none were determined.
        is_irreducible: Whether the set is proved feasible without any one of its members.
    """

    def __init__(
        self, message: str = "", conflicts: Iterable[str] = (), is_irreducible: bool = False
    ) -> None:
        super().__init__(message)
        self.conflicts, self.is_irreducible = list(conflicts), is_irreducible


def format_names(names: Iterable[Hashable]) -> str:
    """Return the first `_MAX_LISTED_NAMES` of `names`, quoted, and the count of the others."""
    quoted_names = [repr(name) for name in names]
    omitted_count = len(quoted_names) - _MAX_LISTED_NAMES
    return ", ".join(quoted_names[:_MAX_LISTED_NAMES]) + (
        f" and {omitted_count} more" if omitted_count > 0 else ""
    )


def create_unknown_name_error(
    parameter_name: str, name: object, valid_names: Iterable[Hashable]
) -> ValueError:
    """Return the ValueError for an unknown `name`, with the closest match in `valid_names`."""
    names_by_key = {str(candidate).casefold(): candidate for candidate in valid_names}
    close_matches = difflib.get_close_matches(str(name).casefold(), names_by_key, n=1)
    hint = f" Did you mean {names_by_key[close_matches[0]]!r}?" if close_matches else ""
    choices = format_names(names_by_key.values())
    return ValueError(f"{parameter_name}: {name!r} is unknown.{hint} Choose from {choices}.")


INFEASIBLE_MESSAGE = "The model is infeasible: no subset satisfies its constraints."
UNBOUNDED_MESSAGE = "The model is unbounded. Bound the parent model's variables."


class SolverUnavailableError(RuntimeError):
    """The solver is not installed, or cannot run on this machine."""


class LicenceError(SolverUnavailableError):
    """The solver has no valid licence."""


class SizeLimitError(LicenceError):
    """The model is larger than the solver's free licence allows."""


class UnsupportedModelError(ValueError):
    """The solver does not support this model or formulation."""


class SolverFailedError(RuntimeError):
    """The solver terminated without a solution that passes verification."""
