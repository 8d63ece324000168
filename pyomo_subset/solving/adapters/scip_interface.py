"""Pyomo's translation to SCIP, which also takes linear constraints as a matrix."""

import math

from pyomo.contrib.solver.solvers.scip.scip_direct import ScipDirect

from pyomo_subset.solving.adapters.base import MatrixRows


class ScipInterface(ScipDirect):
    """Builds a row's coefficients at once, where Pyomo's walker adds one term at a time."""

    def add_matrix_rows(self, rows: MatrixRows) -> None:
        """Add `rows` to the translated model."""
        from pyscipopt.scip import Expr, ExprCons, Term

        columns = self._pyomo_var_to_solver_var_map
        terms = [Term(columns[v] if v in columns else self._add_var(v)) for v in rows.variables]
        keys = list(map(terms.__getitem__, rows.matrix.indices.tolist()))
        coefs, starts = rows.matrix.data.tolist(), rows.matrix.indptr.tolist()
        for row, limits in enumerate(zip(rows.lower.tolist(), rows.upper.tolist(), strict=True)):
            span = slice(starts[row], starts[row + 1])
            body = Expr(dict(zip(keys[span], coefs[span], strict=True)))
            self._solver_model.addCons(
                ExprCons(body, *(x if abs(x) < math.inf else None for x in limits))
            )
