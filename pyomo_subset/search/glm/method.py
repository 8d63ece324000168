"""The SearchMethod for a Problem on a GLMDesign.

For prices on terms, search `replace(problem, design=design.add_prices(column_prices))`: every
value and bound then includes the prices of the selected terms.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.search.common.tree_search import TreeSearch
from pyomo_subset.search.common.worker import TreeKernel
from pyomo_subset.search.glm.allocation import allocate_glm_tree
from pyomo_subset.search.glm.heuristic import QuadraticHeuristic
from pyomo_subset.search.glm.kernel_input import GLMInput
from pyomo_subset.search.solution_pool import SolutionPool

# Rows times squared columns, below which a fit takes a few milliseconds.
_MAX_SERIAL_WORK = 2e7


@dataclass(frozen=True, eq=False)
class GLMSearch(TreeSearch):
    """The tree search on logistic or Poisson nodes."""

    glm_input: GLMInput

    @property
    def root_status(self) -> np.ndarray:
        """Each term's status at the root."""
        return self.glm_input.root_status

    @property
    def has_short_slices(self) -> bool:
        """Whether slices may run on the calling thread without delaying Ctrl-C."""
        data = self.glm_input.data
        return data.row_count * len(data.columns) ** 2 <= _MAX_SERIAL_WORK

    def is_enumerated(self, root_state: Any) -> bool:
        """Return whether the root was not fitted, or its fit is separated completely."""
        return bool(root_state["deviance_bound"] <= 0)

    def allocate_tree(self, pool: SolutionPool) -> TreeKernel:
        """Return the kernel and new arrays for one thread."""
        return allocate_glm_tree(self.glm_input, pool.problem)

    def create_heuristic(self, pool: SolutionPool, deadline: Deadline) -> QuadraticHeuristic:
        """Return a heuristic that adds its solutions to `pool`."""
        return QuadraticHeuristic(self.glm_input, pool, deadline)
