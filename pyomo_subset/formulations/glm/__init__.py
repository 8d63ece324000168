"""Logistic and Poisson Blocks: their units, a quadratic minorant, and the deviance's forms."""
