"""Branch and bound over rows and over coefficients."""
