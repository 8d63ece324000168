"""Detect a response whose ties would make a trimmed fit exact without explaining anything."""

import numpy as np

_MIN_ROWS_PER_VALUE = 3
_MIN_TIED_ROWS = 4


def find_resolution(response: np.ndarray) -> float:
    """Return the smallest difference between values of a discrete `response`; 0 if continuous."""
    values = np.unique(response)
    if not 1 < len(values) <= len(response) / _MIN_ROWS_PER_VALUE:
        return 0.0
    return float(np.diff(values).min())


def find_tied_rows(response: np.ndarray, eligible: np.ndarray) -> np.ndarray:
    """Return whether each row is `eligible` and has their most frequent `response`, if repeated."""
    values, counts = np.unique(response[eligible], return_counts=True)
    return eligible & (response == values[counts.argmax()]) & (counts.max() >= _MIN_TIED_ROWS)
