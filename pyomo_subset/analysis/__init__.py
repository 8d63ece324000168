"""Analyses of a selection: cross-validation, model averaging, importance and stability."""
