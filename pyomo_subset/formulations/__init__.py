"""Links, losses, bounds and cuts, written onto a Pyomo Block."""
