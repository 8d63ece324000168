"""Lower bounds on a node's RSS at each size, and the fixings that they imply."""
