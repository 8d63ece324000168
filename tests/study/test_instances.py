import numpy as np
import pandas as pd
import pytest

from pyomo_subset.study import make_instance, read_linereg


def test_seed_determines_the_data():
    first, same_seed, other_seed = (
        make_instance(30, 8, outliers=0.1, seed=seed) for seed in (1, 1, 2)
    )
    assert np.array_equal(first.X, same_seed.X) and np.array_equal(first.y, same_seed.y)
    assert not np.array_equal(first.y, other_seed.y)


def test_data_match_correlation_and_snr():
    data = make_instance(20_000, 6, nonzero=3, correlation=0.8, snr=2.0)
    X, y = data
    distance = np.abs(np.subtract.outer(range(6), range(6)))
    assert np.corrcoef(X.T) == pytest.approx(0.8**distance, abs=0.03)
    assert np.count_nonzero(data.coef) == 3
    assert np.var(X @ data.coef) == pytest.approx(2.0)
    assert np.var(y - X @ data.coef) == pytest.approx(1.0, abs=0.05)


def test_interaction_and_dummy_columns_are_generated():
    X, _ = make_instance(60, 12, interactions=3, dummies=6, levels=3)
    assert np.array_equal(X[:, 3:6], X[:, [0, 0, 1]] * X[:, [1, 2, 2]])
    assert np.array_equal(X[:, 6:].reshape(60, 2, 3).sum(axis=2), np.ones((60, 2)))
    assert np.linalg.matrix_rank(X - X.mean(axis=0)) == 10


@pytest.mark.parametrize("leverage", [False, True])
def test_outliers_are_the_rows_with_large_true_residuals(leverage):
    data = make_instance(200, 10, outliers=0.1, leverage=leverage)
    large_residual_rows = np.flatnonzero(np.abs(data.y - data.X @ data.coef) > 5)
    assert len(large_residual_rows) == 20 and np.array_equal(large_residual_rows, data.outliers)


@pytest.mark.parametrize(
    "option",
    [{"nonzero": 9}, {"correlation": 1}, {"dummies": 5}, {"interactions": 7}, {"outliers": 5}],
)
def test_invalid_option_is_named_in_the_error(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        make_instance(20, 8, **option)


def test_read_linereg_extracts_the_response_column(tmp_path):
    path = tmp_path / "a.linereg"
    path.write_bytes(b"\xef\xbb\xbf# title\r\n2\r\n2\r\n2\r\n1 2 3\r\n\r\n4\t5 6\r\n")
    X, y = read_linereg(path)
    assert X.tolist() == [[1, 3], [4, 6]] and y.tolist() == [2, 5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a .linereg"),
        ("x,y\n1,2\n3,4\n", "not a .linereg"),
        ("#\n2\n1\n1\n1 2\n3", "contains 3 numbers"),
        ("#\n1\n1\n3\n1 2", "column 3 of 2"),
    ],
)
def test_read_linereg_rejects_malformed_file(tmp_path, text, message):
    path = tmp_path / "a.linereg"
    path.write_text(text)
    with pytest.raises(ValueError, match=message):
        read_linereg(path)


def test_reference_files_reproduce_published_aic_values(data_dir):
    for row in (
        pd.read_csv(data_dir / "uci" / "optima.csv").query("criterion == 'aic'").itertuples()
    ):
        X, y = read_linereg(data_dir / "uci" / row.file)
        support = [int(j) - 1 for j in row.one_optimal_support.split()]
        A = np.column_stack([np.ones(row.n), X[:, support]])
        rss = np.sum((y - A @ np.linalg.lstsq(A, y, rcond=None)[0]) ** 2)
        assert row.n * np.log(rss / row.n) + 2 * len(support) == pytest.approx(row.value, abs=1e-4)
