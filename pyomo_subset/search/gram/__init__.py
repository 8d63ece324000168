"""Branch and bound for least squares, on Gram matrices and their inverses."""
