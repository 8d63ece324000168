"""Logistic and Poisson regression: the families, their fits, and separation."""
