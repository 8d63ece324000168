"""The positions of the columns in the analyses' trees, which decide the terms in one order."""

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined


@inlined
def assign_column_positions(
    term_order: ndarray, term_starts: ndarray, columns: ndarray, nodes: ndarray
) -> int:
    """Write the column at each position and each level's column count; return the total count.

    Position 0 is the response, which is the last column. The terms follow in `term_order`.
    """
    columns[0], count = len(columns) - 1, 0
    for index in range(len(term_order)):
        term = term_order[index]
        for column in range(term_starts[term], term_starts[term + 1]):
            count += 1
            columns[count] = column
        nodes[index + 1].column_count = count
    return count
