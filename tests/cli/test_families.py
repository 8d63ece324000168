"""`--family` and `--offset`."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from pyomo_subset.cli import main

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(80, 2)), columns=["a", "b"])
YEARS = rng.uniform(0.5, 3, 80)
COUNTS = rng.poisson(YEARS * np.exp(X.b))
IS_EVENT = COUNTS > 1


@pytest.fixture
def run_command(tmp_path, capsys):
    def run_command(command, flags, **columns):
        X.assign(**columns).to_csv(tmp_path / "data.csv", index=False)
        status = main([command, str(tmp_path / "data.csv"), *flags.split(), "--json"])
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out, parse_constant=pytest.fail)

    return run_command


@pytest.mark.parametrize("response", ["--target Y", "--formula y~a+b"])
@pytest.mark.parametrize("labels", ["no Yes", "No YES NO yes", "false TRUE False true", "1 2"])
def test_binomial_response_ignores_letter_case(run_command, labels, response):
    y = np.resize(labels.split(), 4)[IS_EVENT + 2 * (np.arange(80) % 2)]
    fit = run_command("select", f"{response} --family Binomial --size 1", y=y)
    expected = sm.GLM(IS_EVENT, sm.add_constant(X.b), sm.families.Binomial()).fit()
    assert [fit["intercept"], fit["coef"]["b"]] == pytest.approx(expected.params.tolist())


@pytest.mark.parametrize(("offset", "years"), [("log(Years)", YEARS), ("years", np.log(YEARS))])
def test_offset_is_a_column_or_its_logarithm(run_command, offset, years):
    flags = f"--target y --family poisson --offset {offset} --size 1"
    fit = run_command("select", flags, y=COUNTS, years=years)
    expected = sm.GLM(COUNTS, sm.add_constant(X.b), sm.families.Poisson(), exposure=YEARS).fit()
    assert list(fit["coef"]) == ["a", "b"]
    assert fit["deviance"] == pytest.approx(expected.deviance)


def test_compare_passes_family_and_offset(run_command):
    flags = "--target y --family poisson --offset log(years) --size 1 --methods search"
    (row,) = run_command("compare", flags, y=COUNTS, years=YEARS)
    expected = sm.GLM(COUNTS, sm.add_constant(X.b), sm.families.Poisson(), exposure=YEARS).fit()
    assert (row["family"], row["rss"]) == ("poisson", pytest.approx(expected.deviance))


def test_infinite_coefficient_is_null_in_json(run_command):
    flag = IS_EVENT & (X.a > 0)
    fit = run_command("select", "--target y --family binomial", y=IS_EVENT, flag=flag)
    assert (fit["coef"]["flag"], fit["separating_terms"]) == (None, ["flag"])


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("lts", "--family poisson", "remove --family"),
        ("lts", "--offset a", "remove --offset"),
        ("select", "--family poisson --offset log(a)", "has no logarithm"),
        ("select", "--family poisson --offset time", "'time'"),
        ("select", "--family binomial", "outside the range"),
    ],
)
def test_invalid_family_or_offset_is_reported(run_command, command, flags, message):
    assert message in run_command(command, f"--target y {flags}", y=COUNTS)
