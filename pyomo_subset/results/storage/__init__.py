"""The file format of a saved Fit."""
