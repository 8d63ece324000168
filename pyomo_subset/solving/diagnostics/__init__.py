"""A modeller's diagnostics: conflicts, duals, continuous relaxations and slack variables."""
