"""Least trimmed squares as a MIQP, and its proven big-M values."""
