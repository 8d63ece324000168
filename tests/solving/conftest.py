import pytest

from pyomo_subset.solving import fit_reader


@pytest.fixture(autouse=True)
def disable_check_search(monkeypatch):
    """Make `read_fit` rely on a plain solver's bound, so that its status tests the formulation."""
    monkeypatch.setattr(fit_reader, "_run_check_search", lambda *_: None)
