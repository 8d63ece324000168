"""The compiled search of a node's Lagrangian: least squares with a price on each binary."""
