"""Confidence intervals that are conditional on the selected model."""
