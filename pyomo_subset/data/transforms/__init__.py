"""The functions inside a formula, interpreted on columns and on Pyomo expressions."""
