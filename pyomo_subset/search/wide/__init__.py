"""Branch and bound for a ridge regression on many columns, by perspective bounds."""
