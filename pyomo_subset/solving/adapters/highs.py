"""HiGHS, through highspy."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData
from pyomo.repn import generate_standard_repn
from scipy import sparse

from pyomo_subset.errors import SolverFailedError
from pyomo_subset.formulations.least_squares import LINEAR
from pyomo_subset.solving.adapters.base import (
    MatrixRows,
    NativeAdapter,
    SolverParameters,
    SolverResult,
    TerminationCondition,
    get_objective,
)
from pyomo_subset.solving.adapters.monitor import SolverMonitor
from pyomo_subset.solving.canonical.parent_constraints import (
    ConstraintMatrix,
    ParentConstraint,
    fill_bounds,
    get_bounds,
    read_flat_terms,
)

_TERMINATION_CONDITIONS: dict[str, TerminationCondition] = {
    "kOptimal": "finished",
    "kInfeasible": "infeasible",
    "kUnboundedOrInfeasible": "infeasible_or_unbounded",
    "kUnbounded": "unbounded",
    "kTimeLimit": "time_limit",
    "kInterrupt": "interrupted",
}


def _read_linear_model(model: BlockData, extra: MatrixRows | None) -> MatrixRows:
    """Return the objective and then the constraints as rows; its constant is `-upper[0]`.

    Pyomo's standard form splits a range into two rows, and HiGHS does not check its time limit
    while its presolve merges them again.
    """
    variables = list({id(v): v for v in model.component_data_objects(pyo.Var)}.values())
    indices = {id(variable): index for index, variable in enumerate(variables)}
    constraints = model.component_data_objects(pyo.Constraint, active=True)
    ranges = [constraint.to_bounded_expression(evaluate_bounds=True) for constraint in constraints]
    rows = []
    for lower, body, upper in [(None, get_objective(model).expr, 0.0), *ranges]:
        if (terms := read_flat_terms(body, indices)) is None:
            if not (repn := generate_standard_repn(body)).is_linear():
                raise ValueError(f"highs takes only linear expressions; got {body}.")
            pairs = zip(repn.linear_vars, repn.linear_coefs, strict=True)
            terms = {indices[id(variable)]: coef for variable, coef in pairs}, repn.constant
        rows.append(ParentConstraint("", terms[0], *fill_bounds(lower, upper), terms[1]))
    entries, shape = ConstraintMatrix(rows), (len(rows), len(variables))
    matrix = sparse.csr_array((entries.coefs, (entries.rows, entries.columns)), shape)
    limits = np.array([entries.lower, entries.upper])
    if extra is not None:
        identity = sparse.eye_array(len(variables), format="csr")
        selection = identity[np.array([indices[id(v)] for v in extra.variables], dtype=int)]
        matrix = sparse.vstack([matrix, extra.matrix @ selection], format="csr")
        limits = np.hstack([limits, [extra.lower, extra.upper]])
    used = np.unique(matrix.indices)
    return MatrixRows([variables[index] for index in used], matrix[:, used], *limits)


class Highs(NativeAdapter):
    """Loads the model as one matrix: Pyomo's interface redirects the whole process's output.

    HiGHS fixes its thread count once per calling thread, and each run has a thread of its own.
    """

    name = "highs"
    module_name = "highspy"
    formulation = LINEAR
    link = "big_m"
    degree = 1
    supports_matrix_rows = True
    supports_sos = supports_unbounded_sos = False
    log_file_option = "log_file"
    option_names: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "time_limit": ("time_limit",),
        "node_limit": ("mip_max_nodes",),
        "threads": ("threads",),
        "seed": ("random_seed",),
        "abs_gap": ("mip_abs_gap",),
        "rel_gap": ("mip_rel_gap",),
        "tolerance": ("mip_feasibility_tolerance",),
    }

    def read_version(self) -> str:
        import highspy

        return highspy.Highs().version()

    def load_model(self, model: BlockData, parameters: SolverParameters) -> None:
        import highspy

        variables, matrix, lower, upper = _read_linear_model(model, parameters.matrix_rows)
        self.columns = [(variable, index) for index, variable in enumerate(variables)]
        self.is_mip = any(variable.is_integer() for variable in variables)
        lp = highspy.HighsLp()
        lp.num_row_, lp.num_col_ = len(lower) - 1, len(variables)
        lp.col_cost_, lp.offset_ = matrix[[0]].toarray()[0], -float(upper[0])
        lp.col_lower_, lp.col_upper_ = ([get_bounds(v)[side] for v in variables] for side in (0, 1))
        lp.integrality_ = [highspy.HighsVarType(int(v.is_integer())) for v in variables]
        lp.row_lower_, lp.row_upper_ = lower[1:], upper[1:]
        matrix = matrix[1:].tocsc()
        lp.a_matrix_.start_, lp.a_matrix_.index_ = matrix.indptr, matrix.indices
        lp.a_matrix_.value_ = matrix.data
        self.native_model = highspy.Highs()
        log, options = parameters.log, parameters.options
        self.set_option("output_flag", log is not None or self.log_file_option in options)
        self.set_option("log_to_console", "output_flag" in options and not parameters.tee)
        if log is not None:
            self.native_model.cbLogging.subscribe(lambda event: log.write(event.message))
        # Some options, such as large_matrix_value, apply as the model is passed.
        self._set_user_options(options)
        self.native_model.HandleUserInterrupt = True
        if self.native_model.passModel(lp).name == "kError":
            raise SolverFailedError(
                "highs rejected the model, which has a coefficient or bound outside its numerical "
                "range. Rescale the model's constraints, or use solver='scip'."
            )
        if parameters.emphasize_proof:
            # With a good start, the sub-MIP heuristics cost more than they save.
            for heuristic in ("rins", "rens", "root_reduced_cost", "feasibility_jump"):
                self.native_model.setOptionValue(f"mip_heuristic_run_{heuristic}", False)

    def read_model_size(self) -> tuple[int, int]:
        return self.native_model.getNumCol(), self.native_model.getNumRow()

    def attach_monitor(self, monitor: SolverMonitor) -> None:
        def record_bound(event: Any) -> None:
            if monitor.is_due():
                # HiGHS counts a node when it ends, and may have begun the next one by then.
                data = event.data_out
                monitor.record_bound(data.mip_dual_bound, data.mip_node_count + 1)

        def record_incumbent(event: Any) -> None:
            data = event.data_out
            monitor.record_incumbent(
                data.objective_function_value, data.mip_node_count + 1, data.mip_solution.tolist
            )

        self.native_model.cbMipInterrupt.subscribe(record_bound)
        self.native_model.cbMipImprovingSolution.subscribe(record_incumbent)

    def set_option(self, name: str, value: Any) -> None:
        # HiGHS logs a rejected value, so its output is off during the call.
        _, has_output = self.native_model.getOptionValue("output_flag")
        self.native_model.setOptionValue("output_flag", False)
        status = self.native_model.setOptionValue(name, value)
        if name != "output_flag":
            self.native_model.setOptionValue("output_flag", has_output)
        if status.name == "kError":
            raise ValueError("unknown option, or a value out of range")

    def set_warm_start(self, values: list[tuple[Any, float]]) -> None:
        indices = np.array([index for index, _ in values], dtype=np.int32)
        start_values = np.array([start_value for _, start_value in values], dtype=float)
        self.native_model.setSolution(len(values), indices, start_values)

    def optimize(self) -> None:
        self.native_model.run()

    def interrupt(self) -> None:
        self.native_model.cancelSolve()

    def read_result(self) -> SolverResult:
        info = self.native_model.getInfo()
        status = self.native_model.getModelStatus().name
        condition = _TERMINATION_CONDITIONS.get(status, "stopped")
        _, node_limit = self.native_model.getOptionValue("mip_max_nodes")
        if status == "kSolutionLimit" and info.mip_node_count >= node_limit:
            condition = "node_limit"  # HiGHS has one status for its node and solution limits.
        objective = info.objective_function_value if info.primal_solution_status == 2 else None
        if self.is_mip:
            return SolverResult(
                condition, objective, info.mip_dual_bound, max(info.mip_node_count, 0)
            )
        bound = info.objective_function_value if condition == "finished" else -math.inf
        return SolverResult(condition, objective, bound, 0)

    def get_solution_values(self) -> Sequence[float]:
        return self.native_model.getSolution().col_value
