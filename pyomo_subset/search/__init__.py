"""Exact and heuristic subset search on the least-squares algebra, without Pyomo."""
