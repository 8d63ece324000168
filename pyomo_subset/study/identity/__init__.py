"""Digests that identify a run, so that a saved run is reused only if its inputs are unchanged."""
