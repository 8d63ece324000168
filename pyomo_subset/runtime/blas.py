"""Limit BLAS to one thread: on small matrices, threading multiplies the time by up to five."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from typing import Any

# Below this size BLAS starts no thread, and setting the limit would be measurable overhead.
_MIN_THREADED_ELEMENTS = 5_000
_lock = threading.Lock()
# One entry per caller inside the context; only the first holds thread counts to restore.
_original_counts: list[dict[Any, int]] = []


@functools.cache
def _find_blas_libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that the controller finds it)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def limit_blas_threads(element_count: float = inf) -> Iterator[None]:
    """Limit BLAS to one thread in a block whose matrices have up to `element_count` entries.

    The limit is process-wide, so the last of any concurrent callers restores the original one.
    """
    if element_count < _MIN_THREADED_ELEMENTS:
        yield
        return
    with _lock:
        # ThreadpoolController.limit would also collect every library's version and architecture.
        libraries = [] if _original_counts else _find_blas_libraries()
        counts = {item: count for item in libraries if (count := item.get_num_threads()) != 1}
        _original_counts.append(counts)
    try:
        for library in counts:
            library.set_num_threads(1)
        yield
    finally:
        with _lock:
            for library, count in _original_counts.pop().items():
                library.set_num_threads(count)
