"""The process-wide limit on BLAS threads."""

import pytest
import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS)
from threadpoolctl import ThreadpoolController

from pyomo_subset.runtime import blas


def test_last_caller_restores_the_thread_counts_even_after_an_error():
    controller = ThreadpoolController().select(user_api="blas")
    paths = {library.filepath for library in blas._find_blas_libraries()}

    def get_thread_counts():
        return {item["num_threads"] for item in controller.info() if item["filepath"] in paths}

    if not paths:
        pytest.skip("threadpoolctl controls no BLAS here")
    with controller.limit(limits=2):
        expected = get_thread_counts()
        with pytest.raises(ZeroDivisionError), blas.limit_blas_threads():
            with blas.limit_blas_threads():
                assert get_thread_counts() == {1}
            assert get_thread_counts() == {1}
            raise ZeroDivisionError
        assert get_thread_counts() == expected
