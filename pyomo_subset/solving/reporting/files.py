"""The files of a solve on a Pyomo solver: `log_file` and `model_file`."""

import math
import os
import sys
from typing import TextIO

from pyomo_subset.errors import UnsupportedModelError
from pyomo_subset.results.solution import BackendResult
from pyomo_subset.runtime.deadline import run_clock
from pyomo_subset.solving.files import export
from pyomo_subset.solving.reformulation.working_model import WorkingModel
from pyomo_subset.solving.reporting.result import join_names
from pyomo_subset.solving.reporting.trace import get_min_bound
from pyomo_subset.solving.solve_state import SolveState
from pyomo_subset.solving.verification.verifier import SolutionVerifier


class RunLog:
    """Writes the lines that explain a solver's log, to `stream` and, if `tee`, standard output."""

    def __init__(self, verifier: SolutionVerifier, stream: TextIO | None, tee: bool) -> None:
        self.verifier, self.stream = verifier, stream
        self._outputs = [output for output in (stream, sys.stdout if tee else None) if output]
        self._value_name = "criterion" if verifier.objective_handler else "objective"

    def write_round(self, state: SolveState, solver_name: str, working: WorkingModel) -> None:
        """Write a round's formulation, and how its objective converts to the reported units."""
        if not self._outputs:
            return
        formulation = join_names(block.formulation.name for block in working.blocks)
        link = join_names(block.link for block in working.blocks)
        number, min_bound = state.round_count + 1, get_min_bound(state, working)
        self._write_line(f"round {number} on {solver_name}, formulation {formulation}, link {link}")
        self._write_line(f"{self._value_name} = {self._format_conversion(working, min_bound)}")
        self._write_line("x is a dual bound in the solver's log below")

    def write_result(self, result: BackendResult) -> None:
        """Write the verified result."""
        sense = 1 if self.verifier.objective_handler else self.verifier.model.objective_sense
        value, bound = result.solutions[0].objective_value, result.dual_bounds[0]
        bound_text = "none" if bound is None else f"{sense * bound:.10g}"
        self._write_line(
            f"status {result.status}, {self._value_name} {sense * value:.10g}, bound {bound_text}"
        )

    def _write_line(self, text: str) -> None:
        for output in self._outputs:
            print(f"pyomo_subset: {text}", file=output, flush=True)

    def _format_conversion(self, working: WorkingModel, min_bound: float) -> str:
        """Return `working.convert_bound` as a formula in x.

        That of a loss is `offset + scale * x` or `n * log(offset + scale * x)`, so three of its
        values determine it.
        """
        handler, block = self.verifier.objective_handler, working.objective_block
        if handler is None or block is None or block.loss is None:
            return f"0 + {self.verifier.model.objective_sense * working.objective_scale:.15g} * x"
        row_count = handler.loss_transform.row_count
        # Dinkelbach's objective is 0 at the incumbent, so its bounds are negative.
        step = row_count * working.objective_slope * (-0.1 if block.loss.is_approximate else 0.1)
        first, second, third = (working.convert_bound(factor * step) for factor in (1, 2, 3))
        if math.isclose(second - first, third - second, rel_tol=1e-9):
            return _format_line(first, second, step)
        first, second = math.exp(first / row_count), math.exp(second / row_count)
        argument = _format_line(first, second, step)
        if min_bound > -math.inf:
            argument = f"max({argument}, {math.exp(min_bound / row_count):.13g})"
        return f"{row_count} * log({argument})"


def _format_line(first: float, second: float, step: float) -> str:
    """Return the affine function of x that is `first` at `step` and `second` at twice that."""
    return f"{2 * first - second:.13g} + {(second - first) / step:.13g} * x"


def write_model_file(working: WorkingModel, path: str | os.PathLike[str], solver_name: str) -> None:
    """Write the model that the solver receives to `path`, replacing an earlier round's."""
    # Like compilation, it is off the clock, so that `model_file` changes no time or time limit.
    run_clock.pause_clock()
    try:
        with working.include_matrix_rows():
            export(working.model, path, overwrite=True)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(
            f"model_file: the model that {solver_name} receives is nonlinear, so {str(path)!r} "
            "cannot hold it. Use the suffix .nl; or, if the only nonlinear term is the "
            "criterion's logarithm, formulation='conic'; or with a family, formulation='outer'."
        ) from error
    finally:
        run_clock.resume_clock()
