"""The parts of a branch and bound that do not depend on the loss."""
