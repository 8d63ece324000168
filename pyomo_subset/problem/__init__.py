"""The selection problem as immutable values: design, ranks, constraints and objective."""
