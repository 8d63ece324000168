"""Mosek, through its Optimizer API."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pyomo.core.base.block import BlockData
from pyomo.core.base.constraint import Constraint, ConstraintData
from pyomo.core.base.var import VarData
from pyomo.repn import generate_standard_repn
from pyomo.solvers.plugins.solvers.mosek_persistent import MOSEKPersistent

from pyomo_subset.errors import UnsupportedModelError
from pyomo_subset.solving.adapters.base import (
    NativeAdapter,
    SolverParameters,
    SolverResult,
    TerminationCondition,
    get_objective,
)
from pyomo_subset.solving.adapters.monitor import SolverMonitor

_TERMINATION_CONDITIONS: dict[str, TerminationCondition] = {
    "ok": "finished",
    "trm_max_time": "time_limit",
    "trm_mio_num_branches": "node_limit",
    "trm_mio_num_relaxs": "node_limit",
    "trm_user_callback": "interrupted",
    "prim_infeas": "infeasible",
    "prim_and_dual_infeas": "infeasible",
    "prim_infeas_or_unbounded": "infeasible_or_unbounded",
    "dual_infeas": "unbounded",
}
_FEASIBLE_SOLUTION_STATUSES = ("optimal", "integer_optimal", "prim_feas", "prim_and_dual_feas")
# An eigenvalue below this share of the largest is rounding error.
_EIGENVALUE_TOLERANCE = 1e-12
# A constant, and the coefficient of each of the task's columns.
AffineRow = tuple[float, Mapping[int, float]]


class ConeEntry(NamedTuple):
    """`factor * variable`, or the constant `factor` without a variable."""

    factor: float
    variable: VarData | None = None


def parse_rotated_cone(constraint: ConstraintData) -> list[ConeEntry] | None:
    """Return entries (u, v, x...) if `constraint` has the form `2 u v >= |x|^2`, or else None."""
    if constraint.has_lb() or constraint.body.polynomial_degree() != 2:
        return None
    repn = generate_standard_repn(constraint.body - constraint.upper)
    squares, other_terms = [], []
    for (first, second), factor in zip(repn.quadratic_vars, repn.quadratic_coefs, strict=True):
        if first is second and factor > 0:
            squares.append(ConeEntry(math.sqrt(factor), first))
        else:
            other_terms.append((factor, first, second))
    other_terms += [(c, v, None) for c, v in zip(repn.linear_coefs, repn.linear_vars, strict=True)]
    if repn.constant or len(other_terms) != 1 or other_terms[0][0] >= 0:
        return None
    factor, first, second = other_terms[0]
    if second is not None and any(v.lb is None or v.lb < 0 for v in (first, second)):
        return None
    return [ConeEntry(-factor / 2, first), ConeEntry(1.0, second), *squares]


class Mosek(NativeAdapter):
    """Passes every quadratic as a cone, since Mosek rejects a task that has both kinds.

    Pyomo would pass a cone as an indefinite quadratic constraint.
    """

    name = "mosek"
    module_name = "mosek"
    link = "big_m"
    supports_sos = supports_unbounded_sos = False
    option_names: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "time_limit": ("dparam.optimizer_max_time",),
        "node_limit": ("iparam.mio_max_num_branches",),
        "threads": ("iparam.num_threads",),
        "seed": ("iparam.mio_seed",),
        "abs_gap": ("dparam.mio_tol_abs_gap",),
        "rel_gap": ("dparam.mio_tol_rel_gap",),
        "tolerance": ("dparam.mio_tol_abs_relax_int", "dparam.mio_tol_feas"),
    }

    def read_version(self) -> str:
        import mosek

        return ".".join(map(str, mosek.Env.getversion()))

    def load_model(self, model: BlockData, parameters: SolverParameters) -> None:
        import mosek

        constraints = model.component_data_objects(Constraint, active=True)
        quadratic_constraints = [c for c in constraints if c.body.polynomial_degree() == 2]
        objective = get_objective(model)
        expression, self.interface = objective.expr, MOSEKPersistent()
        has_quadratic_objective = expression.polynomial_degree() == 2
        try:
            for constraint in quadratic_constraints:
                constraint.deactivate()
            if has_quadratic_objective:
                objective.expr = 0
            self.interface.set_instance(model)
        finally:
            objective.expr = expression
            for constraint in quadratic_constraints:
                constraint.activate()
        self.native_model = self.interface._solver_model
        self.columns = list(self.interface._pyomo_var_to_solver_var_map.items())
        for constraint in quadratic_constraints:
            self._add_quadratic_constraint(constraint)
        if has_quadratic_objective:
            self._add_quadratic_objective(expression)
        self.solution_type = (
            mosek.soltype.itg if self.native_model.getnumintvar() else mosek.soltype.itr
        )
        self.should_stop = False
        self.native_model.set_Progress(lambda _: int(self.should_stop))

    def _configure(self, parameters: SolverParameters) -> None:
        import mosek

        super()._configure(parameters)
        if parameters.log is not None:  # After the options, because Mosek logs a rejected value.
            self.native_model.set_Stream(mosek.streamtype.log, parameters.log.write)

    def _get_column(self, variable: VarData) -> int:
        return self.interface._pyomo_var_to_solver_var_map[variable]

    def _add_quadratic_constraint(self, constraint: ConstraintData) -> None:
        if entries := parse_rotated_cone(constraint):
            self._add_cone(
                [(c, {}) if v is None else (0.0, {self._get_column(v): c}) for c, v in entries]
            )
            return
        for sign, limit in ((1, constraint.ub), (-1, constraint.lb)):
            if limit is not None:
                self._add_convex_inequality(sign * (constraint.body - limit), {})

    def _add_quadratic_objective(self, expression: Any) -> None:
        """Minimise a new column that is at least `expression`."""
        import mosek

        task, column = self.native_model, self.native_model.getnumvar()
        task.appendvars(1)
        task.putvarbound(column, mosek.boundkey.fr, 0.0, 0.0)
        task.putcj(column, 1.0)
        self._add_convex_inequality(expression, {column: 1.0})

    def _add_convex_inequality(self, expression: Any, limit: Mapping[int, float]) -> None:
        """Add `x'Qx + a'x + c <= limit'x` as `|Fx|^2 <= limit'x - a'x - c`, where `Q = F'F`."""
        repn = generate_standard_repn(expression)
        pairs = [[self._get_column(variable) for variable in pair] for pair in repn.quadratic_vars]
        columns, indices = np.unique(np.array(pairs, dtype=int), return_inverse=True)
        Q = np.zeros((len(columns), len(columns)))
        np.add.at(Q, tuple(indices.reshape(-1, 2).T), repn.quadratic_coefs)
        eigenvalues, eigenvectors = np.linalg.eigh((Q + Q.T) / 2)
        tolerance = _EIGENVALUE_TOLERANCE * np.abs(eigenvalues).max(initial=0.0)
        if (eigenvalues < -tolerance).any():
            raise UnsupportedModelError("mosek supports only convex quadratics. Use solver='scip'.")
        is_positive = eigenvalues > tolerance
        F = (eigenvectors[:, is_positive] * np.sqrt(eigenvalues[is_positive])).T
        linear_terms = zip(repn.linear_vars, repn.linear_coefs, strict=True)
        slack = {self._get_column(variable): -coef for variable, coef in linear_terms}
        squares = [(0.0, dict(zip(columns.tolist(), row, strict=True))) for row in F.tolist()]
        self._add_cone([(-repn.constant, {**slack, **limit}), (0.5, {}), *squares])

    def _add_cone(self, rows: Sequence[AffineRow]) -> None:
        """Add `2 u v >= |x|^2` for `rows` (u, v, x...)."""
        task, first_index = self.native_model, self.native_model.getnumafe()
        task.appendafes(len(rows))
        for index, (constant, coefs) in enumerate(rows, start=first_index):
            task.putafeg(index, constant)
            for column, coef in coefs.items():
                if coef:
                    task.putafefentry(index, column, coef)
        task.appendaccseq(task.appendrquadraticconedomain(len(rows)), first_index, None)

    def read_model_size(self) -> tuple[int, int]:
        task = self.native_model
        return task.getnumvar(), task.getnumcon() + task.getnumacc()

    def attach_monitor(self, monitor: SolverMonitor) -> None:
        import mosek

        def record_progress(caller: Any, reals: Any, integers: Any, _long_integers: Any) -> int:
            node_count = integers[mosek.iinfitem.mio_num_solved_nodes]
            if caller == mosek.callbackcode.new_int_mio:
                objective = reals[mosek.dinfitem.mio_obj_int]
                monitor.record_incumbent(objective, node_count, self.get_solution_values)
            if integers[mosek.iinfitem.mio_obj_bound_defined] and monitor.is_due():
                monitor.record_bound(reals[mosek.dinfitem.mio_obj_bound], node_count)
            return int(self.should_stop)

        self.native_model.set_InfoCallback(record_progress)

    def set_option(self, name: str, value: Any) -> None:
        import mosek

        parameter_type, _, parameter = name.removeprefix("mosek.").partition(".")
        full_name = f"MSK_{parameter_type[0]}PAR_{parameter}".upper() if parameter else name
        # Pyomo also accepts a bool, an enumeration member, or its name: "mosek.onoffkey.on".
        enumeration, _, member = str(value).removeprefix("mosek.").partition(".")
        if full_name.startswith("MSK_IPAR") and hasattr(mosek, enumeration):
            value = int(getattr(getattr(mosek, enumeration), member))
        elif isinstance(value, bool):
            value = int(value)
        self.native_model.putparam(full_name, str(value))

    def set_warm_start(self, values: list[tuple[Any, float]]) -> None:
        if self.native_model.getnumintvar():
            for column, start_value in values:
                self.native_model.putxxslice(self.solution_type, column, column + 1, [start_value])
            self.set_option("iparam.mio_construct_sol", "MSK_ON")

    def optimize(self) -> None:
        self.response_code = self.native_model.optimize()

    def interrupt(self) -> None:
        self.should_stop = True

    def read_result(self) -> SolverResult:
        import mosek

        task = self.native_model
        condition = _TERMINATION_CONDITIONS.get(_get_enum_name(self.response_code), "stopped")
        objective = None
        if task.solutiondef(self.solution_type):
            condition = _TERMINATION_CONDITIONS.get(
                _get_enum_name(task.getprosta(self.solution_type)), condition
            )
            if _get_enum_name(task.getsolsta(self.solution_type)) in _FEASIBLE_SOLUTION_STATUSES:
                objective = task.getprimalobj(self.solution_type)
        bound = objective if condition == "finished" and objective is not None else -math.inf
        if not task.getnumintvar():
            return SolverResult(condition, objective, bound, 0)
        if task.getintinf(mosek.iinfitem.mio_obj_bound_defined):
            bound = task.getdouinf(mosek.dinfitem.mio_obj_bound)
        return SolverResult(
            condition, objective, bound, task.getintinf(mosek.iinfitem.mio_num_solved_nodes)
        )

    def get_solution_values(self) -> Sequence[float]:
        solution = self.native_model.getxx(self.solution_type)
        return [solution[column] for _, column in self.columns]

    def translate_error(self, error: Exception) -> Exception | None:
        error_name = _get_enum_name(getattr(error, "errno", ""))
        return self.create_licence_error(error_name) if "license" in error_name else None


def _get_enum_name(enum_member: object) -> str:
    return str(enum_member).rpartition(".")[2]
