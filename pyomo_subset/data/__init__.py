"""Validation of input data, and its encoding as terms and columns."""
