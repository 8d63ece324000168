"""Runs in isolated processes, under limits on time and memory."""
