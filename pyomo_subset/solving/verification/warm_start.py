"""Read the values in the user's Vars as a start."""

import numpy as np

from pyomo_subset.results.solution import Solution
from pyomo_subset.solving.verification.verifier import SolutionVerifier


def read_warm_start(verifier: SolutionVerifier) -> Solution | None:
    """Return the Vars' values as a Solution, which need not be feasible; None if they have none.

    A term without a value is selected if it has a non-zero coefficient, and a row without one is
    kept. A Block's coefficients are refitted if that is exact, or if one has no value.
    """
    regressions, has_values = [], False
    for handler in verifier.handlers:
        usage, problem = handler.usage, handler.problem
        values = np.array([variable.value for variable in usage.variables], dtype=float)
        binaries = values[: usage.binary_count]
        coefficients = values[usage.binary_count + 1 :][: len(usage.coefficient_indices)]
        has_values |= not np.isnan([*binaries, *coefficients]).all()
        defaults = np.arange(len(binaries)) >= problem.term_count
        defaults[problem.schema.term_of_column[np.abs(coefficients[:-1]) > 0]] = True
        assignment = np.where(np.isnan(binaries), defaults, binaries > 0.5)
        kept = assignment[problem.term_count :]
        kept |= not kept.any()
        is_given = not (handler.has_exact_refit or np.isnan(coefficients).any())
        given = (coefficients[:-1], float(coefficients[-1])) if is_given else None
        regressions.append(handler.fit_assignment(assignment, given))
    if not has_values:
        return None
    return verifier.create_solution(regressions, verifier.model.read_parent_values())
