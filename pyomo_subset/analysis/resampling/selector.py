"""Repeat the selection on samples of the rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pyomo_subset.analysis.context import AnalysisContext, TaskBudget, build_search_problem
from pyomo_subset.analysis.resampling.samples import (
    Sample,
    SampleEncoder,
    SampleSelection,
    compute_test_losses,
    predict_held_out,
)
from pyomo_subset.problem.constraints import SelectionConstraints

if TYPE_CHECKING:
    from pyomo_subset.analysis.resampling.grams import SampleCompressor

# A batch of samples takes some milliseconds: this many multiplications, or samples.
_BATCH_WORK, _MAX_BATCH_SIZE = 6e7, 128
# The work of a batch search, per cubed column count.
_SEARCH_WORK = 100
# In a shorter search, refitting the starts takes longer than they can save.
_MIN_NODES_PER_START = 200


def get_max_size(context: AnalysisContext, train: np.ndarray) -> int:
    """Return the largest allowed size at which a model cannot interpolate the rows `train`."""
    design, max_size = context.problem.design, int(context.problem.objective.sizes[-1])
    if design.ridge:
        return max_size
    return min(max_size, int(np.count_nonzero(np.bincount(train))) - design.intercept - 1)


class SampleSelector:
    """Selects on each sample: by batch search where that is possible, or by the general search."""

    def __init__(
        self,
        context: AnalysisContext,
        encoder: SampleEncoder,
        get_sample: Callable[[int], Sample],
        per_size: bool,
    ) -> None:
        self._context, self._encoder, self._get_sample = context, encoder, get_sample
        self._per_size = per_size
        self._compressor: SampleCompressor | None = None
        self._starts: list[np.ndarray] = []
        if encoder.is_shared and context.allows_batch_search:
            from pyomo_subset.analysis.resampling import grams

            self._compressor = grams.SampleCompressor(context, per_size)

    def select_subsets(
        self, sample_count: int, required_count: int
    ) -> list[SampleSelection | None]:
        """Return each sample's SampleSelection; None if it was stopped, after `required_count`."""
        outcomes = self._run_batches(sample_count)
        pending = [
            i for i, outcome in enumerate(outcomes) if not isinstance(outcome, SampleSelection)
        ]
        selections = self._context.run_tasks(
            lambda index, budget: self._run_search(
                index, outcomes[index], budget, index < required_count
            ),
            pending,
            sum(index < required_count for index in pending),
        )
        for index, selection in zip(pending, selections, strict=True):
            outcomes[index] = selection
        return outcomes

    def _run_batches(self, sample_count: int) -> list[Any]:
        """Return for each sample a SampleSelection, a SampleGram or None."""
        if (compressor := self._compressor) is None:
            return [None] * sample_count

        def solve_batch(batch: range, _: Any = None) -> list[Any]:
            return compressor.solve_samples(list(map(self._get_sample, batch)))

        row_count, column_count = self._context.dataset.X.shape
        work = (row_count + _SEARCH_WORK * column_count) * (column_count + 2) ** 2
        batch_size = min(max(int(_BATCH_WORK / work), 1), _MAX_BATCH_SIZE)
        if sample_count <= batch_size:
            return solve_batch(range(sample_count))
        batches = [
            range(sample_count)[i : i + batch_size] for i in range(0, sample_count, batch_size)
        ]
        results = self._context.run_tasks(solve_batch, batches, 1)
        return [
            outcome
            for batch, outcomes in zip(batches, results, strict=True)
            for outcome in outcomes or [None] * len(batch)
        ]

    def _run_search(
        self, index: int, gram: Any, budget: TaskBudget, is_required: bool
    ) -> SampleSelection | None:
        context, sample = self._context, self._get_sample(index)
        if self._compressor and gram is not None:
            problem = self._compressor.build_problem(gram)
            training_X, test_X = None, context.dataset.X[sample.test]
        elif np.array_equal(sample.train, np.arange(len(context.dataset.y))):
            problem, training_X, test_X = context.problem, None, context.dataset.X[sample.test]
        else:
            dataset, test_X = self._encoder.encode_sample(sample)
            arguments = self._limit_size(sample), context.criterion, context.loss_options
            problem, training_X = build_search_problem(dataset, *arguments), dataset.X
        # Another sample's subsets have seen this one's held-out rows, so only a proved answer
        # may start from them.
        may_stop = is_required or context.deadline.has_limit
        starts = [] if may_stop else self._starts
        try:
            result = budget.run_search(problem, self._per_size, starts)
        except TimeoutError:
            if is_required:
                raise
            return None
        lacks_sizes = self._per_size and len(result.solutions) < len(problem.objective.sizes)
        if lacks_sizes and budget.deadline.is_expired():
            # The sizes without a subset yet are represented by smaller ones.
            result = replace(result, statuses=(*result.statuses[:-1], "time_limit"))
        if starts and result.status == "time_limit":
            return None
        solutions = [solution.regressions[0] for solution in result.solutions]
        selected = np.array([solution.selected for solution in solutions])
        if result.status == "optimal" and (result.node_count or 0) >= _MIN_NODES_PER_START * len(
            selected
        ):
            self._starts = list(selected)
        losses = np.zeros(len(solutions))
        if len(sample.test):
            predictors = [predict_held_out(problem, item, training_X, test_X) for item in solutions]
            losses = compute_test_losses(context.dataset, sample.test, np.array(predictors))
        return SampleSelection(
            np.array([item.size for item in solutions]), selected, losses, result
        )

    def _limit_size(self, sample: Sample) -> SelectionConstraints:
        """Return the constraints, without the sizes that interpolate the training rows."""
        problem, max_size = self._context.problem, get_max_size(self._context, sample.train)
        if max_size == problem.objective.sizes[-1]:
            return problem.constraints
        if self._per_size and max_size >= problem.objective.sizes[0]:
            return replace(problem.constraints, max_size=max_size)
        raise ValueError(
            f"Too few rows: a sample has {len(set(sample.train))} distinct rows, which the largest "
            "models fit exactly. Use more rows, a lower max_size, or ridge=0.1."
        )
