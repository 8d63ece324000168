"""Models with Disjuncts: their canonical form, proven bounds, and GDP transformations."""
