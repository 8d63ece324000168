"""Checks of solutions against the user's own components."""
