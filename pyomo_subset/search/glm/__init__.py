"""The branch and bound for logistic and Poisson regression, which prunes on dual values."""
