"""Blocks rewritten in the user's own model, for a solver that is called directly."""
