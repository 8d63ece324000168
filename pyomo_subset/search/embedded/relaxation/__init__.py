"""The convex relaxation of a node: cuts, chords, and the programs that combine them."""
