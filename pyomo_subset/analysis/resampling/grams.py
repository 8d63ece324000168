"""The Gram matrices of many samples, and their best subsets where the batch search proves them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pyomo_subset.analysis.batch.runner import FullFits, find_best_subsets, fit_all_columns
from pyomo_subset.analysis.batch.workspace import BEST, BEST_BY_SIZE, SCORE, Records
from pyomo_subset.analysis.context import AnalysisContext
from pyomo_subset.analysis.kernel_input import TermTable
from pyomo_subset.analysis.objective import build_objective
from pyomo_subset.analysis.resampling.moments import ScaledRows, compute_moments
from pyomo_subset.analysis.resampling.samples import Sample, SampleSelection
from pyomo_subset.problem.design import Design, create_design
from pyomo_subset.problem.problem import Problem, assemble_problem

_MAX_FAILURE_EXCESS = 2


class SampleGram(NamedTuple):
    """A sample's scaled columns and response, as their centred Gram matrix without a ridge term."""

    gram: np.ndarray
    means: np.ndarray
    total_weight: float
    row_count: int
    variance: float | None


class SampleCompressor:
    """Compresses samples of a least-squares Dataset, and solves the small ones by batch search."""

    def __init__(self, context: AnalysisContext, per_size: bool) -> None:
        self._context, self._per_size = context, per_size
        self._terms, self._failure_excess = TermTable.from_problem(context.problem), 0
        self._objectives: dict[tuple[int, float | None], np.ndarray] = {}
        dataset, design = context.dataset, context.problem.design
        self._means = np.concatenate((design.x_mean, [design.y_mean]))
        self._scales = np.concatenate((design.x_scale, [design.y_scale]))
        self._rows = ScaledRows.create(
            dataset.X, dataset.y, dataset.weights, self._means, self._scales
        )
        all_rows = [Sample(np.arange(len(dataset.y)))]
        self._total_moments = compute_moments(self._rows, all_rows)[0, 0]

    def solve_samples(self, samples: list[Sample]) -> list[SampleSelection | SampleGram | None]:
        """Return each sample's result; or else its Gram matrix, or None if that is inaccurate."""
        problem, design = self._context.problem, self._context.problem.design
        width, row_counts = len(self._means) + 1, [len(sample.train) for sample in samples]
        moments = compute_moments(self._rows, samples, self._total_moments)[..., :width, :width]
        sums, total_weights = moments[:, 0, 0, 1:], moments[:, 0, 0, 0]
        means = sums * (design.intercept / total_weights[:, None])
        grams = moments[:, 0, 1:, 1:] - means[:, :, None] * sums[:, None, :]
        fits = fit_all_columns(problem, grams)
        is_accurate, is_proved = fits.is_accurate.tolist(), [False] * len(samples)
        variances = self._estimate_variances(fits, row_counts)
        # The samples are alike, so once most searches have failed, no more are tried.
        if any(is_accurate) and self._failure_excess < _MAX_FAILURE_EXCESS:
            objectives = [
                self._get_objective(row_count if is_used else design.n, variance)
                for row_count, variance, is_used in zip(
                    row_counts, variances, is_accurate, strict=True
                )
            ]
            records, is_proved = self._search_grams(grams, fits, objectives)
            self._failure_excess += sum(is_accurate) - 2 * sum(is_proved)
        results: list[SampleSelection | SampleGram | None] = [None] * len(samples)
        if any(is_proved):
            # All samples have the same feasible sizes.
            found = np.isfinite(records.values[is_proved.index(True), :, SCORE]).nonzero()[0]
            losses = self._compute_losses(records.coefficients, means, moments[:, 1])
            fields = [field.take(found, 1) for field in (records.sizes, records.selected, losses)]
            results[:] = map(SampleSelection, *fields)
        for i in range(len(samples)):
            if not is_proved[i]:
                item = SampleGram(grams[i], means[i], total_weights[i], row_counts[i], variances[i])
                results[i] = item if is_accurate[i] else None
        return results

    def build_problem(self, item: SampleGram) -> Problem:
        """Return the Problem of a sample, for the general search."""
        design = self._context.problem.design
        factor = np.linalg.cholesky(item.gram).T * self._scales
        means = self._means + item.means * self._scales
        counts = item.row_count, item.total_weight
        sample_design = create_design(factor, means, *counts, design.intercept, design.ridge)
        return self._assemble_problem(sample_design, item.variance)

    def _assemble_problem(self, design: Design, variance: float | None) -> Problem:
        context, problem = self._context, self._context.problem
        arguments = context.dataset, design, problem.constraints, context.criterion
        return assemble_problem(*arguments, ranks=problem.ranks, variance=variance)

    def _estimate_variances(self, fits: FullFits, row_counts: list[int]) -> list[float | None]:
        """Return each sample's own variance for Cp, if it is accurate; otherwise the Problem's."""
        problem, design = self._context.problem, self._context.problem.design
        variances = [problem.variance] * len(row_counts)
        if problem.variance and not self._context.loss_options.variance:
            for index in fits.is_accurate.nonzero()[0].tolist():
                rss = -fits.inverses[index, -1, -1] * design.y_scale**2
                variances[index] = rss / (row_counts[index] - design.intercept - design.rank)
        return variances

    def _get_objective(self, row_count: int, variance: float | None) -> np.ndarray:
        problem, design = self._context.problem, self._context.problem.design
        # The best subset of a size does not depend on the penalties.
        row_count, variance = key = design.n if self._per_size else row_count, variance
        if key not in self._objectives:
            if row_count != design.n:
                problem = self._assemble_problem(replace(design, n=row_count), variance)
            self._objectives[key] = build_objective(
                problem.objective.size_penalties,
                row_count,
                variance and variance / design.y_scale**2,
                design.rank,
            )
        return self._objectives[key]

    def _search_grams(
        self, grams: np.ndarray, fits: FullFits, objectives: list[np.ndarray]
    ) -> tuple[Records, list[bool]]:
        """Return `find_best_subsets`, after adding the ridge term."""
        problem, design = self._context.problem, self._context.problem.design
        if design.ridge:
            grams = grams * (1 + np.diag(np.append(np.full(design.rank, design.ridge), 0.0)))
            fits = fits._replace(inverses=fit_all_columns(problem, grams).inverses)
        goal = BEST_BY_SIZE if self._per_size else BEST
        records, is_proved = find_best_subsets(
            self._terms, grams, fits, np.array(objectives), goal, design.n
        )
        return records, is_proved.tolist()

    def _compute_losses(
        self, coefficients: np.ndarray, means: np.ndarray, test_moments: np.ndarray
    ) -> np.ndarray:
        """Return by sample and record the weighted squared error on the held-out rows."""
        vectors = np.concatenate((coefficients @ -means[:, :, None], coefficients), axis=2)
        losses = np.einsum("ijk,ijk->ij", vectors @ test_moments, vectors)
        return np.maximum(losses, 0.0) * self._scales[-1] ** 2
