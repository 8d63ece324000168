"""The tolerances that both kernels and Python code depend on."""

import sys

EPSILON = sys.float_info.epsilon
# Rounding error of a unit column: from the factorisation, and from storing it with its offset.
FACTOR_NOISE = 400 * EPSILON
OFFSET_NOISE = 4 * EPSILON
# Rounding error of a sum, relative to the sum of its terms' magnitudes.
SUM_ROUNDING = 1e-15
# "Optimal" means that no feasible subset is better by more than this many criterion points.
OPTIMALITY_TOLERANCE = 1e-4
