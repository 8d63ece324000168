"""Helpers that write constraints."""

import gc

from pyomo_subset.formulations.components import pause_garbage_collection


def test_garbage_collection_resumes_after_overlapping_pauses():
    first, second = pause_garbage_collection(), pause_garbage_collection()
    first.__enter__()
    second.__enter__()
    assert not gc.isenabled()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.isenabled()
