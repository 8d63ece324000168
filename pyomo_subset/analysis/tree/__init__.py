"""A traversal of the least-squares subsets that sums their weights for model averaging."""
