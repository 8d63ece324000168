"""Logistic and Poisson Blocks in `solve`: their writer for solvers, and their own search."""
