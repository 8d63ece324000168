"""The cancellable factorisations of large matrices, on small ones with narrow panels."""

import numpy as np
import pytest

from pyomo_subset.problem import compression, dependencies
from pyomo_subset.runtime.cancellation import SetupCancelledError, cancel_at
from pyomo_subset.runtime.deadline import Deadline


@pytest.fixture(params=[(90, 70), (70, 70), (50, 70)], ids=str)
def matrix(request, monkeypatch):
    monkeypatch.setattr(dependencies, "_MAX_SINGLE_CALL_ORDER", 10)
    for module in (compression, dependencies):
        monkeypatch.setattr(module, "CANCELLABLE_COLUMNS", 16)
    matrix = np.random.default_rng(0).standard_normal(request.param) * np.logspace(-2, 2, 70)
    matrix[:, 5] = matrix[:, 7] - matrix[:, 40]
    return np.asfortranarray(matrix)


def test_panel_factor_has_the_gram_matrix_of_its_input(matrix):
    R = np.triu(compression._factorize_by_panels(matrix.copy("F")))
    np.testing.assert_allclose(R.T @ R, matrix.T @ matrix, atol=1e-8)


def test_span_reconstructs_its_input_and_finds_the_dependency(matrix):
    span = dependencies.compute_span(matrix, 1e-10 * np.linalg.norm(matrix, axis=0))
    rank = np.linalg.matrix_rank(matrix)
    assert len(span.basis) == rank and (rank == len(matrix) or span.circuits == ((5, 7, 40),))
    np.testing.assert_allclose(span.Q.T @ span.Q, np.eye(rank), atol=1e-12)
    np.testing.assert_allclose(span.Q @ span.R, matrix, atol=1e-9)
    assert not np.tril(span.R[:, span.basis], -1).any()


def test_minimum_norm_solution_omits_small_singular_values(matrix):
    left, _, right = np.linalg.svd(matrix[:50], full_matrices=False)
    singular_values = np.append(np.logspace(2, -1, 47), [1e-10] * 3)
    solution = dependencies.solve_minimum_norm(
        left * singular_values @ right, left @ np.append(np.ones(47), [1e-4] * 3), 1e-6
    )
    np.testing.assert_allclose(solution, 1 / singular_values[:47] @ right[:47], atol=1e-4)


def test_each_factorization_is_cancellable(matrix):
    for factorize in (
        compression._factorize_by_panels,
        lambda A: dependencies.factorize_with_pivoting(A, np.ones(70)),
        lambda A: dependencies._form_basis(A, np.ones(50)),
        lambda A: dependencies.solve_minimum_norm(A, np.ones(len(A)), 1e-6),
    ):
        with cancel_at(Deadline(0)), pytest.raises(SetupCancelledError):
            factorize(matrix)
