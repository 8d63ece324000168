"""Schedulers that distribute one search tree over threads or an executor."""
