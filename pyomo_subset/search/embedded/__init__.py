"""Branch and bound for regressions inside a mixed-integer linear model."""
