"""Dual bounds on the deviance without some of a node's free terms."""
