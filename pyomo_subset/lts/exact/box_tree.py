"""Branch and bound over coefficients, to find a trimmed sum of squares below a cutoff.

Its cost is exponential in the column count but grows slowly with the row count, unlike the row
tree's. Write the residuals as `W v / t`, where t is the last entry of v. They depend only on the
direction of v, so the faces of a cube cover every coefficient vector without coefficient bounds.
The search looks on those faces for `T(v) < cutoff * t^2`, where T is the trimmed sum of `W v`.

Over a box, each residual lies in an interval. The intervals fix some rows as kept and others as
trimmed. The kept rows sum to a convex quadratic, which is bounded below by its tangent plane at
the box's center; the undecided rows add at least their smallest lower bounds.
"""

from typing import NamedTuple

import numpy as np

from pyomo_subset.lts.order_statistics import ZERO, select_kth_smallest
from pyomo_subset.runtime.jit import kernel, subkernel

# Bisections per axis; beyond this, rounding error dominates the bounds.
_MAX_BISECTIONS = 40
_ROUNDING_TOLERANCE = 4e-15
# The central face extends this multiple of sqrt(cutoff) from the least-squares fit.
_RESIDUAL_SCALE = 4.0
DEPTH_STALLED = -2


class BoxTree(NamedTuple):
    """The state of a resumable depth-first search over boxes.

    Attributes:
        W: The data, in coordinates in which the cutoff is `1 / _RESIDUAL_SCALE^2`.
        centers, radii: The box at each depth.
        quadratics: The cross products of the rows fixed as kept at each depth.
        undecided_rows: Those of depth d are `undecided_rows[d, :undecided_counts[d]]`.
        required_counts: The number of undecided rows that must be kept at each depth.
        branch_axes: The axis that is bisected at each depth.
        child_counts: The number of children already visited at each depth.
        state: The depth, the node count, the work, and the node count at the partitioning depth.
    """

    W: np.ndarray
    centers: np.ndarray
    radii: np.ndarray
    quadratics: np.ndarray
    undecided_rows: np.ndarray
    undecided_counts: np.ndarray
    required_counts: np.ndarray
    branch_axes: np.ndarray
    child_counts: np.ndarray
    scratch: np.ndarray
    state: np.ndarray
    keep_count: int
    cutoff: float
    partition_index: int
    partition_count: int

    @classmethod
    def create_root(
        cls,
        W: np.ndarray,
        keep_count: int,
        cutoff: float,
        partition_index: int,
        partition_count: int,
    ) -> "BoxTree":
        """Return the root of partition `partition_index` of `partition_count`.

        The coordinates are centered on, and whitened by, the last `keep_count` rows of `W`. Any
        coordinates are valid, but box bounds are weak on an ill-conditioned objective.
        """
        n, width = W.shape
        A, y = W[:, :-1], W[:, -1]
        left_vectors, singular_values, right_vectors = np.linalg.svd(
            A[-keep_count:], full_matrices=False
        )
        A = A @ right_vectors.T / np.maximum(singular_values, 1e-3)
        residuals = (y - A @ (left_vectors.T @ y[-keep_count:])) / (
            _RESIDUAL_SCALE * np.sqrt(cutoff)
        )
        max_depth = _MAX_BISECTIONS * width + 2
        centers, radii = np.zeros((2, max_depth, width))
        undecided_rows = np.empty((max_depth, n), dtype=np.int32)
        undecided_counts, required_counts, branch_axes, child_counts = np.zeros(
            (4, max_depth), dtype=np.int64
        )
        undecided_rows[0], undecided_counts[0], required_counts[0] = np.arange(n), n, keep_count
        data = np.ascontiguousarray(np.column_stack([A, residuals]))
        arrays = data, centers, radii, np.zeros((max_depth, width, width)), undecided_rows
        scratch = np.empty((4, n)), np.zeros(4, dtype=np.int64)
        return cls(
            *arrays,
            undecided_counts,
            required_counts,
            branch_axes,
            child_counts,
            *scratch,
            keep_count,
            cutoff,
            partition_index,
            partition_count,
        )

    @property
    def width(self) -> int:
        """The number of columns, with the response."""
        return int(self.W.shape[1])

    def resume_search(self, work_limit: int) -> tuple[float, np.ndarray] | None:
        """Return an RSS below the cutoff and its row indices, if found within `work_limit`."""
        if not _search_boxes(self, work_limit):
            return None
        rows = np.abs(self.W @ self.centers[self.state[0] + 1]).argsort(kind="stable")[
            : self.keep_count
        ]
        A, y = self.W[rows, :-1], self.W[rows, -1]
        relative_rss = (
            float(np.sum((y - A @ np.linalg.lstsq(A, y, rcond=None)[0]) ** 2)) * _RESIDUAL_SCALE**2
        )
        if relative_rss < 1:
            return relative_rss * self.cutoff, rows
        # Typically a dummy whose rows can all be trimmed, so that its coefficient is free.
        self.state[0] = DEPTH_STALLED
        return None


@kernel
def _search_boxes(tree: BoxTree, work_limit: int) -> bool:
    """Return True at an open box that has its center below the cutoff or has minimum size.

    That box is at depth `state[0] + 1`. The depth becomes -1 when every box is pruned.
    """
    centers, radii, child_counts = tree.centers, tree.radii, tree.child_counts
    width, depth, is_found = tree.W.shape[1], tree.state[0], False
    work_limit += tree.state[2]
    while depth >= 0 and tree.state[2] < work_limit and not is_found:
        child_index = child_counts[depth]
        if child_index == (2 * width - 1 if depth == 0 else 2):
            depth -= 1
            continue
        child_counts[depth] += 1
        if depth == width + 4:
            tree.state[3] += 1
            if tree.state[3] % tree.partition_count != tree.partition_index:
                continue
        sign = 1.0 - 2.0 * (child_index % 2)
        for j in range(width):
            centers[depth + 1, j] = centers[depth, j]
            radii[depth + 1, j] = radii[depth, j] if depth > 0 else 1.0
        if depth == 0:
            # A face: one entry is 1 or -1, and t is not negative.
            centers[1, width - 1] = radii[1, width - 1] = 0.5
            centers[1, child_index // 2], radii[1, child_index // 2] = sign, 0.0
        else:
            axis = tree.branch_axes[depth]
            radii[depth + 1, axis] *= 0.5
            centers[depth + 1, axis] += sign * radii[depth + 1, axis]
        tree.state[1] += 1
        tree.state[2] += (tree.undecided_counts[depth] + width) * (width + 12)
        if _process_box(tree, depth):
            is_found = depth + 2 == len(child_counts) or _is_center_below_cutoff(tree, depth + 1)
            if not is_found:
                depth += 1
                child_counts[depth] = 0
    tree.state[0] = depth
    return is_found


@subkernel
def _process_box(tree: BoxTree, parent: int) -> bool:
    """Bound the child of `parent`, fix rows and select an axis; return False if it is pruned."""
    W, buffers, depth = tree.W, tree.scratch, parent + 1
    width, count, required_count = (
        W.shape[1],
        tree.undecided_counts[parent],
        tree.required_counts[parent],
    )
    lower_bounds, upper_bounds, scratch = buffers[0], buffers[1], buffers[2]
    for index in range(count):
        i = np.uint32(tree.undecided_rows[parent, index])
        center_residual = residual_radius = 0.0
        for j in range(width):
            center_residual += W[i, j] * tree.centers[depth, j]
            residual_radius += abs(W[i, j]) * (tree.radii[depth, j] + _ROUNDING_TOLERANCE)
        scratch[index] = lower_bounds[index] = max(abs(center_residual) - residual_radius, 0.0)
        upper_bounds[index] = abs(center_residual) + residual_radius
    if (
        _bound_quadratic(tree, parent, depth)
        + _sum_smallest_squares(scratch, count, required_count)
        >= 0.0
    ):
        return False
    # The scratch values are now partitioned: the smallest `required_count` come first.
    keep_threshold, trim_threshold = np.inf, -1.0
    for index in range(required_count, count):
        keep_threshold = min(keep_threshold, scratch[index])
    if required_count > 0:
        for index in range(count):
            scratch[index] = upper_bounds[index]
        trim_threshold = select_kth_smallest(scratch, count, required_count - 1)
    for a in range(width):
        for b in range(width):
            tree.quadratics[depth, a, b] = tree.quadratics[parent, a, b]
    undecided_count = ZERO
    for index in range(count):
        i = tree.undecided_rows[parent, index]
        if upper_bounds[index] < keep_threshold:
            required_count -= 1
            for a in range(width):
                for b in range(width):
                    tree.quadratics[depth, a, b] += W[i, a] * W[i, b]
        elif lower_bounds[index] <= trim_threshold:
            tree.undecided_rows[depth, undecided_count], scratch[undecided_count] = (
                i,
                lower_bounds[index],
            )
            undecided_count += 1
    has_fixed_rows = required_count < tree.required_counts[parent]
    if (
        has_fixed_rows
        and _bound_quadratic(tree, depth, depth)
        + _sum_smallest_squares(scratch, undecided_count, required_count)
        >= 0.0
    ):
        return False
    tree.undecided_counts[depth], tree.required_counts[depth], axis = (
        undecided_count,
        required_count,
        0,
    )
    for j in range(width):
        if tree.radii[depth, j] > tree.radii[depth, axis]:
            axis = j
    tree.branch_axes[depth] = axis
    return True


@subkernel
def _sum_smallest_squares(values: np.ndarray, count: int, required_count: int) -> float:
    """Move the `required_count` smallest of `values[:count]` first; return their sum of squares."""
    total = 0.0
    if 0 < required_count < count:
        select_kth_smallest(values, count, required_count - 1)
    for index in range(required_count):
        total += values[index] * values[index]
    return total


@subkernel
def _bound_quadratic(tree: BoxTree, quadratic_depth: int, depth: int) -> float:
    """Return a lower bound on `v'Qv - t^2 / _RESIDUAL_SCALE^2` over the box at `depth`.

    Q is `tree.quadratics[quadratic_depth]`.
    """
    width = tree.W.shape[1]
    t, t_radius = tree.centers[depth, width - 1], tree.radii[depth, width - 1]
    # The concave part is bounded by its chord, which is linear in t.
    bound = -(t * t + t_radius * t_radius) / _RESIDUAL_SCALE**2
    for a in range(width):
        slope = 0.0
        for b in range(width):
            slope += tree.quadratics[quadratic_depth, a, b] * tree.centers[depth, b]
        bound += slope * tree.centers[depth, a]
        bound -= _ROUNDING_TOLERANCE * width * tree.quadratics[quadratic_depth, a, a]
        if a == width - 1:
            slope -= t / _RESIDUAL_SCALE**2
        bound -= 2.0 * abs(slope) * tree.radii[depth, a]
    return max(bound, -(((t + t_radius) / _RESIDUAL_SCALE) ** 2))


@subkernel
def _is_center_below_cutoff(tree: BoxTree, depth: int) -> bool:
    """Return whether the trimmed sum at the center of the box at `depth` is below the cutoff."""
    W, scratch, width = tree.W, tree.scratch[2], tree.W.shape[1]
    total = -((tree.centers[depth, width - 1] / _RESIDUAL_SCALE) ** 2)
    for a in range(width):
        for b in range(width):
            total += tree.quadratics[depth, a, b] * tree.centers[depth, a] * tree.centers[depth, b]
    # Skip large boxes: with many undecided rows, the test is slow and rarely succeeds.
    if total >= 0.0 or 4 * tree.required_counts[depth] > tree.keep_count + 8:
        return False
    for index in range(tree.undecided_counts[depth]):
        center_residual = 0.0
        for j in range(width):
            center_residual += W[tree.undecided_rows[depth, index], j] * tree.centers[depth, j]
        scratch[index] = abs(center_residual)
    return (
        total
        + _sum_smallest_squares(scratch, tree.undecided_counts[depth], tree.required_counts[depth])
        < 0.0
    )
