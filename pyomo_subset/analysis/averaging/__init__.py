"""Model averaging, with a proven bound on the weight that it omits."""
