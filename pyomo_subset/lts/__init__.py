"""Sparse least trimmed squares: the DC iteration, a multistart search and an exact search."""
