"""The reference of `trust.py`: every feasible subset fitted by NumPy, without the package.

Arrays with a leading axis over the subsets are fitted in one batch.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, xlogy

RANK_TOLERANCE = 1e-9
MAX_NEWTON_ITERATIONS = 400
RANDOM_VECTORS = np.random.default_rng(0).normal(size=(2, 1000))


@dataclass
class Enumeration:
    """The subsets that satisfy the rules, as `masks` over the terms.

    `values` is `inf` at a forbidden size. Subsets with the same span have the same `span_keys`.
    """

    masks: np.ndarray
    sizes: np.ndarray
    penalties: np.ndarray
    values: np.ndarray
    span_keys: np.ndarray


def compute_penalty(case, size, total_size):
    """Return the penalty of `size`, by the formulas of docs/criteria.md and docs/glm.md."""
    n, k, m = len(case.y), size, size + case.options["intercept"]
    if size > case.options.get("max_size", size):
        return math.inf
    if not isinstance(case.criterion, str):
        return case.criterion[size]
    # AICc counts the variance as a parameter, which a GLM does not estimate.
    aicc_count = m + ("family" not in case.options)
    if n - {"aicc": aicc_count + 1, "ric": m + 2}.get(case.criterion, 0) <= 0:
        return math.inf
    return {
        "aic": lambda: 2 * k,
        "bic": lambda: k * math.log(n),
        "aicc": lambda: 2 * k + 2 * aicc_count * (aicc_count + 1) / (n - aicc_count - 1),
        "hq": lambda: 2 * k * math.log(math.log(n)),
        "ric": lambda: n * math.log(n / (n - m)) + m + 4 * (m + 1) / (n - m - 2),
        "adj_r2": lambda: n * math.log(n / (n - m)),
        "ebic": lambda: k * math.log(n) + 2 * math.log(math.comb(total_size, k)),
        "cp": lambda: 2 * m - n,
    }[case.criterion]()


def get_weights(case):
    return case.options.get("weights", np.ones(len(case.y)))


def standardize_columns(case, weights):
    """Return the intercept's column, then the terms' columns: centred, weighted, of unit length."""
    X, intercept = np.hstack(list(case.terms.values())), case.options["intercept"]
    X = X - intercept * np.average(X, axis=0, weights=weights)
    X = np.column_stack([np.full(len(X), intercept), X]) * np.sqrt(weights)[:, None]
    norms = np.linalg.norm(X, axis=0)
    return X / np.where(norms > RANK_TOLERANCE, norms, np.inf)


def list_feasible_masks(case, term_sizes):
    """Return the masks that satisfy the rules, and `max_size` too where sizes are additive."""
    options, names = case.options, list(case.terms)
    size_limit = options.get("max_size", math.inf) if "ridge" in options else math.inf
    # For each term, the indices of the earlier subsets that it extends.
    sizes, parents = np.zeros(1, dtype=int), []
    for term_size in term_sizes:
        parents.append(np.flatnonzero(sizes + term_size <= size_limit))
        sizes = np.append(sizes, sizes[parents[-1]] + term_size)
    masks, end = np.zeros((len(sizes), len(names)), dtype=bool), 1
    for term, indices in enumerate(parents):
        start, end = end, end + len(indices)
        masks[start:end] = masks[indices]
        masks[start:end, term] = True
    is_selected = dict(zip(names, masks.T, strict=True))
    conditions = [
        np.ones(len(masks), dtype=bool),
        *(is_selected[name] for name in options.get("include", [])),
        *(is_selected[first] == is_selected[second] for first, second in options.get("groups", [])),
        *(
            is_selected[child] <= is_selected[parent]
            for child, [parent] in options.get("requires", {}).items()
        ),
    ]
    return masks[np.all(conditions, axis=0)]


def compute_bases(matrices):
    """Return an orthonormal basis of each matrix's columns, padded with zero columns."""
    # Modified Gram-Schmidt, with the batch on the last axes so that each step is vectorised.
    columns = np.moveaxis(matrices, (-1, -2), (0, 1)).copy()
    for index, column in enumerate(columns):
        norms = np.sqrt(np.einsum("i...,i...", column, column))
        column /= np.where(norms > RANK_TOLERANCE, norms, np.inf)
        later = columns[index + 1 :]
        later -= np.einsum("ji...,i...->j...", later, column)[:, None] * column
    return np.moveaxis(columns, (0, 1), (-1, -2))


def compute_ranks(bases):
    return np.count_nonzero(bases.any(axis=-2), axis=-1)


def compute_rss(bases, y):
    coordinates = np.einsum("...i,...ij->...j", y, bases)
    residuals = y - np.einsum("...j,...ij->...i", coordinates, bases)
    return np.einsum("...i,...i", residuals, residuals)


def compute_trimmed_rss(bases, y, keep):
    kept_rows = np.array(list(itertools.combinations(range(len(y)), keep)))
    return compute_rss(compute_bases(bases[:, kept_rows]), y[kept_rows]).min(axis=1)


def minimize_deviances(case, bases, weights):
    """Return each basis's least deviance plus ridge term, by Newton's method with step halving.

    Under separation the deviance converges to its infimum, although the coefficients diverge.
    """
    y, offset, is_binomial = case.y, case.options.get("offset", 0), case.loss == "binomial"
    X, ridge_rows = bases[:, : len(y)] / np.sqrt(weights)[:, None], bases[:, len(y) :]
    ridge_hessians = ridge_rows.transpose(0, 2, 1) @ ridge_rows
    saturated = xlogy(y, y) + (xlogy(1 - y, 1 - y) if is_binomial else -y)

    def evaluate_deviances(coef):
        predictor = (X @ coef)[..., 0] + offset
        cumulant = np.logaddexp(0, predictor) if is_binomial else np.exp(predictor.clip(max=300))
        ridge_terms = ((ridge_rows @ coef) ** 2).sum(axis=(1, 2))
        return 2 * (saturated + cumulant - y * predictor) @ weights + ridge_terms, predictor

    coef = np.zeros((len(X), X.shape[2], 1))
    deviances, predictor = evaluate_deviances(coef)
    for iteration in range(MAX_NEWTON_ITERATIONS):
        means = expit(predictor) if is_binomial else np.exp(predictor)
        curvatures = weights * means * (expit(-predictor) if is_binomial else 1)
        gradients = X.transpose(0, 2, 1) @ (weights * (means - y))[..., None]
        gradients += ridge_hessians @ coef
        hessians = X.transpose(0, 2, 1) @ (curvatures[..., None] * X) + ridge_hessians
        # Relative damping, because under separation all the curvatures tend to 0.
        dampings = 1e-14 * np.einsum("ijj->i", hessians)[:, None, None] + 1e-30
        steps = np.linalg.solve(hessians + dampings * np.eye(X.shape[2]), gradients)
        tolerance = 1e-8 if iteration < MAX_NEWTON_ITERATIONS // 2 else 1e-7
        is_converged = (steps * gradients).sum(axis=(1, 2)) < tolerance
        if is_converged.all():
            return deviances
        steps[is_converged] = 0
        while (is_worse := (trial := evaluate_deviances(coef - steps))[0] > deviances).any():
            steps[is_worse] /= 2
        coef, (deviances, predictor) = coef - steps, trial
    raise ArithmeticError(f"The reference did not converge in {MAX_NEWTON_ITERATIONS} iterations.")


def compute_losses(case, X, y, bases, weights):
    """Return the criterion of each basis without its penalty; `X` and `y` are weighted."""
    row_count, variance = len(case.y), case.options.get("variance")
    if "family" in case.options:
        return minimize_deviances(case, bases, weights) / (variance or 1)
    if case.keep:
        return case.keep * np.log(compute_trimmed_rss(bases, y, case.keep) / case.keep)
    if case.criterion == "cp" and not variance:
        full_basis = compute_bases(X)
        variance = compute_rss(full_basis, y) / (row_count - compute_ranks(full_basis))
    rss = compute_rss(bases, np.append(y, np.zeros(bases.shape[1] - len(y))))
    return rss / variance if variance else row_count * np.log(rss / row_count)


def select_matrices(X, column_masks, ridge):
    """Return the intercept's and each mask's columns, zero-padded, above any ridge rows."""
    # The first column is the intercept's, which has no ridge row; the last one pads.
    counts, (subsets, columns) = column_masks.sum(axis=1), np.nonzero(column_masks)
    indices = np.full((counts.max(initial=0) + 1, len(counts)), -1)
    positions = np.arange(len(columns)) - (counts.cumsum() - counts)[subsets]
    indices[0], indices[positions + 1, subsets] = 0, columns + 1
    matrices = np.column_stack([X, np.zeros(len(X))])[:, indices]
    if ridge:
        ridge_rows = math.sqrt(ridge) * np.eye(len(indices))[1:, :, None] * (indices > 0)
        matrices = np.vstack([matrices, ridge_rows])
    return matrices.transpose(2, 0, 1)


def compute_condition_number(case):
    """Return that of the standardised columns and response, apart from exact dependencies."""
    weights = get_weights(case)
    terms = {"columns": np.column_stack([*case.terms.values(), case.y / np.abs(case.y).max()])}
    singular_values = np.linalg.svd(standardize_columns(replace(case, terms=terms), weights))[1]
    return singular_values[0] / singular_values[singular_values > RANK_TOLERANCE][-1]


def compute_kept_loss(case, mask, trimmed_rows):
    """Return the loss of the terms in `mask` without `trimmed_rows`; `inf` for a wrong count."""
    weights, rows = get_weights(case), np.setdiff1d(np.arange(len(case.y)), trimmed_rows)
    column_mask = np.repeat(mask, [columns.shape[1] for columns in case.terms.values()])
    X = standardize_columns(case, weights)[np.ix_(rows, np.append(True, column_mask))]
    rss = compute_rss(compute_bases(X), (case.y * np.sqrt(weights))[rows])
    return case.keep * math.log(rss / case.keep) if len(rows) == case.keep else math.inf


def enumerate_subsets(case):
    """Return the Enumeration of `case`."""
    ridge, intercept = case.options.get("ridge"), case.options["intercept"]
    weights = get_weights(case)
    X, y = standardize_columns(case, weights), case.y * np.sqrt(weights)
    if not (case.keep or "family" in case.options):
        # An orthogonal transformation of the rows keeps every RSS, in fewer rows.
        factor = np.linalg.qr(np.column_stack([X, y]), mode="r")
        X, y = factor[:, :-1], factor[:, -1]
    widths = [columns.shape[1] for columns in case.terms.values()]
    term_columns = np.repeat(np.eye(len(widths), dtype=bool), widths, axis=1)
    term_sizes = compute_ranks(compute_bases(select_matrices(X, term_columns, 0))) - intercept
    masks = list_feasible_masks(case, term_sizes)
    bases = compute_bases(select_matrices(X, np.repeat(masks, widths, axis=1), ridge))
    # A ridge fit depends on every column that is not constant, so its size is additive.
    sizes = masks @ term_sizes if ridge else compute_ranks(bases) - intercept
    if ridge:
        span_keys = masks @ (term_sizes * RANDOM_VECTORS[0, : len(widths)])
    else:
        # `u'Pv` for the projection P. With `u = v`, nested spans would collide far more often.
        coordinates = np.einsum("ki,sij->ksj", RANDOM_VECTORS[:, : len(X)], bases)
        span_keys = coordinates.prod(axis=0).sum(axis=1)
    total_size = term_sizes.sum()
    penalties = [
        compute_penalty(case, size, total_size) for size in range(sizes.max(initial=0) + 1)
    ]
    penalties = np.array(penalties, dtype=float)[sizes]
    values = penalties.copy()
    is_allowed = values < math.inf
    values[is_allowed] += compute_losses(case, X, y, bases[is_allowed], weights)
    return Enumeration(masks, sizes, penalties, values, span_keys)
