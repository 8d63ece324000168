"""Backend results, and the public Fit and Result types."""
