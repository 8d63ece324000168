"""Distribute the cases of a large product over its solvers, so that each case runs on some."""

import os

IS_EXHAUSTIVE = bool(os.environ.get("PYOMO_SUBSET_EXHAUSTIVE"))


def select_share(items, share_index, share_count):
    """Return every `share_count`-th item from `share_index`; all if PYOMO_SUBSET_EXHAUSTIVE."""
    return list(items)[
        slice(None) if IS_EXHAUSTIVE else slice(share_index % share_count, None, share_count)
    ]
