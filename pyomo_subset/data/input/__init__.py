"""Conversion of the supported input containers and column types."""
