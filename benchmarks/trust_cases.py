"""Seeded random problems for `trust.py`, with dependent, constant and badly scaled columns."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

LOSS_SHARES = {
    "squares": 0.36,
    "ridge": 0.14,
    "variance": 0.14,
    "binomial": 0.12,
    "poisson": 0.12,
    "trimmed": 0.109,
    "wide": 0.011,
}
FAMILIES = ("binomial", "poisson")
GLM_CRITERIA = ("aic", "bic", "aicc", "hq", "ebic", "custom")
CRITERIA = (*GLM_CRITERIA, "ric", "adj_r2", "cp")
# With a ridge term and fewer rows, this many columns select the wide search.
WIDE_COLUMN_COUNT = 155


@dataclass
class Case:
    """One problem. `terms` maps each candidate to its columns before `table` rescaled them."""

    loss: str
    table: pd.DataFrame | dict
    y: np.ndarray
    terms: dict
    options: dict
    criterion: object
    keep: int | None


def generate_columns(rng, row_count, column_count):
    """Return correlated columns, up to two of them dependent, almost so, constant or binary."""
    correlation = rng.choice([0, 0.7, 0.99])
    X = np.sqrt(1 - correlation) * rng.normal(size=(row_count, column_count))
    X += np.sqrt(correlation) * rng.normal(size=(row_count, 1))
    for column in rng.choice(column_count, rng.integers(3), replace=False):
        first, second = X[:, rng.choice(column_count, 2)].T
        perturbed = first + 1e-3 * rng.normal(size=row_count)
        X[:, column] = rng.choice([first, first - 2 * second, perturbed, first**0, first > 0])
    return X


def generate_table(rng, X, options):
    """Return `X` as a shifted and rescaled table with up to two factors, and its terms."""
    row_count, column_count = X.shape
    shifts = rng.choice([0, 0, 1e2, 1e5], column_count) * options["intercept"]
    rescaled = (X + shifts) * 10.0 ** rng.integers(-8, 9, column_count)
    columns = {f"x{index}": column for index, column in enumerate(rescaled.T)}
    terms = {name: X[:, [index]] for index, name in enumerate(columns)}
    codes = rng.permutation(row_count) % 3
    # The second factor either merges two levels of the first, or is independent of it.
    factors = {"f": codes, "g": rng.choice([codes % 2, rng.permutation(codes)])}
    if column_count <= 4 and rng.random() < 0.25:
        options["factors"] = "levels"
    for name in list(factors)[: rng.choice([0, 0, 1, 2])]:
        columns[name] = np.array(list("abc"))[factors[name]]
        dummies = np.eye(factors[name].max() + 1)[factors[name]]
        if "factors" in options:
            terms |= {f"{name}[{'abc'[i]}]": dummies[:, [i]] for i in range(dummies.shape[1])}
            break
        terms[name] = dummies[:, int(options["intercept"]) :]
    return columns, terms


def generate_rules(rng, names):
    """Return each kind of selection constraint with probability 1/4."""
    excluded, *names = rng.permutation(names).tolist()
    child, parent = rng.choice(names, 2, replace=False).tolist()
    rules = {
        "exclude": [excluded],
        "include": names[:1],
        "groups": [rng.choice(names, 2, replace=False).tolist()],
        "requires": {child: [parent]},
        "max_size": int(rng.integers(1, 6)),
    }
    return {name: rule for name, rule in rules.items() if rng.random() < 0.25}


def generate_glm_response(rng, family, signal):
    """Return a response, which the columns often separate, and its options."""
    row_count, options = len(signal), {"family": family}
    predictor = np.clip(rng.choice([0.3, 1, 3]) * signal + rng.choice([-1, 0, 2]), -8, 5)
    weights = np.ones(row_count, dtype=int)
    if rng.random() < 0.25:
        weights = options["weights"] = rng.integers(1, 6, row_count)
    if rng.random() < 0.25:
        options["offset"] = rng.normal(size=row_count)
        predictor += options["offset"]
    if rng.random() < 0.2:
        options["variance"] = rng.uniform(0.5, 3)
    if family == "binomial":
        y = rng.binomial(weights, 1 / (1 + np.exp(-predictor))) / weights
    else:
        y = rng.poisson(np.exp(predictor)).astype(float)
    # A constant response is refused.
    y[[predictor.argmin(), predictor.argmax()]] = 0, max(y.max(), 1)
    return y, options


def generate_normal_response(rng, loss, signal):
    """Return a response in random units, with outliers if `loss` is trimmed, and its options."""
    row_count, options = len(signal), {}
    noise_scale, unit = rng.choice([1e-3, 0.3, 1, 3]), 10.0 ** rng.integers(-6, 7)
    y = signal + noise_scale * rng.normal(size=row_count) + rng.choice([0, 5])
    if loss == "trimmed":
        y[rng.choice(row_count, rng.integers(3))] += rng.choice([3, 100])
    if rng.random() < 0.25:
        options["weights"] = 10 ** rng.uniform(-2, 2, row_count)
    if loss == "variance" or (loss in ("ridge", "wide") and rng.random() < 0.3):
        options["variance"] = (noise_scale * unit) ** 2 * rng.uniform(0.5, 4)
    return y * unit, options


def generate_case(seed):
    """Return the Case of `seed`."""
    rng = np.random.default_rng(seed)
    loss = str(rng.choice(list(LOSS_SHARES), p=list(LOSS_SHARES.values())))
    is_glm, options = loss in FAMILIES, {"intercept": bool(rng.random() < 0.8)}
    row_count = int(rng.integers(10, 13) if loss == "trimmed" else rng.choice([12, 20, 40, 100]))
    column_count = rng.integers(3, 5 if loss == "trimmed" else 6 if is_glm else 9)
    X = generate_columns(rng, row_count, WIDE_COLUMN_COUNT if loss == "wide" else column_count)
    table, terms = generate_table(rng, X, options)
    encoded = np.hstack(list(terms.values()))
    width = encoded.shape[1]
    signal = encoded @ (rng.normal(size=width) * (rng.random(width) < min(0.5, 4 / width)))
    generate_response = generate_glm_response if is_glm else generate_normal_response
    y, response_options = generate_response(rng, loss, signal)
    options |= response_options | generate_rules(rng, list(terms))
    if loss in ("ridge", "wide") or (is_glm and rng.random() < 0.25):
        options["ridge"] = 10 ** rng.uniform(-3, 0.5)
    criterion = str(rng.choice(GLM_CRITERIA if is_glm else CRITERIA))
    is_saturated = width >= row_count - 2
    if criterion == "custom" or (criterion == "cp" and is_saturated):
        criterion = rng.uniform(-1, 5, width + 1).cumsum().tolist()
    keep = row_count - int(rng.integers(1, 4)) if loss == "trimmed" else None
    if is_saturated or keep:
        size_limit = 2 if loss == "wide" else 4 if keep else row_count - 4
        options["max_size"] = min(options.get("max_size", size_limit), size_limit)
    for name in options.get("exclude", []):
        del terms[name]
    table = table if seed % 4 else pd.DataFrame(table)
    return Case(loss, table, y, terms, options, [0] * (width + 1) if keep else criterion, keep)
