"""The embedded search against enumeration, on seeded mixtures of every supported feature."""

import pytest

from pyomo_subset.search.embedded import component, node, ranking
from pyomo_subset.search.embedded.heuristics import PrimalHeuristic
from pyomo_subset.solving.search_backend import SearchBackend
from tests.search.embedded.mixtures import classify_seed, generate_case


# The large seeds have an equality along a null vector, whose multiplier is rounding error, or
# an epigraph variable whose cutoff leaves a leaf barely infeasible.
@pytest.mark.parametrize("seed", [*range(30), 10155, 10499, 15307, 22474, 27862, 28751, 41205])
def test_mixture_matches_enumeration(seed):
    outcome, details = classify_seed(seed)
    assert outcome == "right", details


@pytest.mark.parametrize("seed", range(60, 100))
def test_tree_finds_optimum_without_local_search(seed, monkeypatch):
    """An invalid bound shows only if no heuristic has found the optimum before it."""
    monkeypatch.setattr(component.ComponentSearch, "_run_heuristics", lambda *_: None)
    monkeypatch.setattr(PrimalHeuristic, "run_local_search", lambda *_: None)
    monkeypatch.setattr(component, "_STEPS_BEFORE_BOUNDING", 1)
    outcome, details = classify_seed(seed)
    assert outcome == "right", details


@pytest.mark.parametrize("seed", [s for s in range(120, 220) if generate_case(s).goal == "loss"])
def test_ranking_matches_enumeration(seed, monkeypatch):
    monkeypatch.setattr(ranking, "_RANKING_LENGTHS", (1, 3, 200))
    monkeypatch.setattr(ranking, "_MIN_TERM_COUNT", 0)
    monkeypatch.setattr(ranking, "_MAX_SELECTED_SHARE", 1.0)
    outcome, details = classify_seed(seed)
    assert outcome == "right", details


@pytest.mark.parametrize("seed", range(290, 320))
def test_priced_search_matches_enumeration(seed, monkeypatch):
    """With short slices and no heuristic, the optimum is reached through the priced search."""
    monkeypatch.setattr(component.ComponentSearch, "_run_heuristics", lambda *_: None)
    monkeypatch.setattr(PrimalHeuristic, "run_local_search", lambda *_: None)
    monkeypatch.setattr(node, "_MIN_NODES_BEFORE_PRICING", 0)
    monkeypatch.setattr(node, "_MAX_INITIAL_MISSES", 30)
    monkeypatch.setattr(node, "_SLICE_NANOSECONDS", 1e4 if seed % 2 else 1e8)
    outcome, details = classify_seed(seed)
    assert outcome == "right", details


@pytest.mark.parametrize("solver", ["scip", "highs"])
@pytest.mark.parametrize("seed", [s for s in range(320, 333) if generate_case(s).kind == "plain"])
def test_solver_finds_optimum_under_root_cuts_from_a_poor_incumbent(seed, solver, monkeypatch):
    monkeypatch.setattr(PrimalHeuristic, "run_local_search", lambda *_: None)
    if seed % 3 == 0:
        monkeypatch.setattr(SearchBackend, "run_heuristic", lambda *_: None)
    outcome, details = classify_seed(seed, solver)
    assert outcome == "right", details
