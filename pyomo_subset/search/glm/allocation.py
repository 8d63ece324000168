"""One thread's arrays for the tree search on GLM nodes."""

from functools import partial

import numpy as np

from pyomo_subset.problem.design import LeastSquares
from pyomo_subset.problem.problem import Problem
from pyomo_subset.runtime.simd import allocate_padded
from pyomo_subset.search.common.tree import BRANCH_DTYPE, NodeStack
from pyomo_subset.search.common.worker import TreeKernel
from pyomo_subset.search.glm import workspace
from pyomo_subset.search.glm.kernel_input import GLMInput, get_glm_design
from pyomo_subset.search.glm.node import search_tree

_SLOT_COUNT = 64


def allocate_glm_tree(glm_input: GLMInput, problem: Problem) -> TreeKernel:
    """Return the kernel and new arrays for one thread."""
    data = glm_input.data
    term_count, column_count = len(data.term_costs), len(data.columns)
    width = max(term_count, column_count) + 2
    stack = NodeStack(
        states=np.zeros(term_count + 1, workspace.NODE_STATE_DTYPE),
        branches=np.zeros(term_count + 1, BRANCH_DTYPE),
        slot_depths=np.zeros(_SLOT_COUNT, np.int64),
        matrices=np.zeros((_SLOT_COUNT, 0, 0)),
        vectors=allocate_padded(_SLOT_COUNT, workspace.NODE_VECTOR_COUNT, width),
        columns=np.zeros((_SLOT_COUNT, 0), np.int64),
        rss_lower_bounds=np.zeros(data.term_costs.sum() + 1),
    )
    order = min(column_count, max(data.rank, 1)) + 2
    create_indices = partial(np.zeros, width, np.int64)
    # Untouched pages are never committed, so a small fit on many columns uses little memory.
    scratch = workspace.GLMScratch(
        fit=np.zeros(1, workspace.FIT_DTYPE)[0],
        free_terms=create_indices(),
        is_separating=np.zeros(width, bool),
        term_ranks=create_indices(),
        active_columns=create_indices(),
        positions=create_indices(),
        column_kinds=create_indices(),
        is_spanned=np.zeros(width, bool),
        basis_rows=create_indices(),
        basis=allocate_padded(order, data.row_count) if data.is_orthogonalized else data.columns,
        orthonormal_vectors=allocate_padded(order, data.rank),
        coordinates=allocate_padded(width, order),
        functionals=allocate_padded(width, order),
        matrices=allocate_padded(4, width, width),
        buffers=allocate_padded(workspace.BUFFER_COUNT, width),
        rows=allocate_padded(workspace.ROW_VECTOR_COUNT, data.row_count),
        direction_indices=create_indices(),
        joint_indices=create_indices(),
        drop_products=allocate_padded(width, order),
        drop_steps=allocate_padded(width, order),
        directions=allocate_padded(term_count, data.row_count),
    )
    search = partial(search_tree, data, glm_input.constraint_table)
    return TreeKernel(search, stack, scratch, partial(_refit_leaf, glm_input, problem))


def _refit_leaf(
    glm_input: GLMInput, problem: Problem, vectors: np.ndarray, selected: np.ndarray
) -> LeastSquares:
    """Return the fit on `selected` by QR, from the coefficients in the leaf's `vectors`."""
    design, columns = get_glm_design(problem), problem.get_columns(selected)
    start, first_columns = vectors[workspace.START], glm_input.data.first_columns
    slopes = (
        glm_input.term_bases[term] @ start[first_columns[term] : first_columns[term + 1]]
        for term in np.flatnonzero(selected)
    )
    scaled = np.concatenate([start[: first_columns[0]] / design.total_weight**0.5, *slopes])
    return design.refit_coefficients(columns, design.unscale_coefficients(scaled, columns))
