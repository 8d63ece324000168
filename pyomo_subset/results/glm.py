"""The result of a logistic or Poisson regression."""

import math
import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyomo_subset.data.dataset import Dataset
from pyomo_subset.data.input.tables import convert_to_vector, has_column_names
from pyomo_subset.data.new_rows import convert_rows_to_dataframe
from pyomo_subset.data.transforms.operations import apply_function
from pyomo_subset.errors import format_names
from pyomo_subset.problem.glm.families import FAMILIES
from pyomo_subset.problem.glm.separation import Separation
from pyomo_subset.results.fit import Fit, Selection
from pyomo_subset.results.report import convert_to_builtin


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class GLMFit(Fit):
    """A Fit whose `value` is `deviance + penalty(size)`; `rss` and `tss` are deviances too.

    Under separation, `deviance` is the infimum. A coefficient that diverges is `inf` or `-inf`, or
    NaN if the rows can be separated in several directions.

    Attributes:
        family: "binomial" or "poisson".
    """

    family: str
    separation: Separation | None = None

    @property
    def deviance(self) -> float:
        """The (weighted) deviance."""
        return self.rss

    @property
    def null_deviance(self) -> float:
        """The deviance of the empty model."""
        return self.tss

    @property
    def separating_terms(self) -> list[Hashable]:
        """The selected terms that have a coefficient with no finite estimate."""
        terms = np.unique(self.schema.term_of_column[self._find_infinite_columns()])
        return [self.schema.terms[term] for term in terms]

    @property
    def aliased(self) -> list[Hashable]:
        """The selected columns that are linear combinations of the others."""
        columns = self.selected_columns[self.null_space.aliased] if self.null_space else []
        return self.coef.index[columns].tolist()

    def _find_infinite_columns(self) -> np.ndarray:
        return self.selected_columns[self.separation.is_infinite[1:] if self.separation else []]

    def _compute_linear_predictor_with_offset(
        self, dataset: Dataset, matrix: np.ndarray
    ) -> np.ndarray:
        eta = self._compute_linear_predictor(matrix)
        return eta if dataset.offset is None else eta + dataset.offset

    def _compute_means(self, dataset: Dataset, matrix: np.ndarray) -> np.ndarray:
        eta = self._compute_linear_predictor_with_offset(dataset, matrix)
        if self.separation:
            eta = _take_limits(eta, self.separation.compute_signs(matrix))
        return FAMILIES[self.family].compute_mean(eta)

    def _compute_losses(self, dataset: Dataset, matrix: np.ndarray) -> np.ndarray:
        eta = self._compute_linear_predictor_with_offset(dataset, matrix)
        return np.maximum(FAMILIES[self.family].compute_deviances(dataset.y, eta), 0.0)

    def _get_selection(self) -> Selection:
        raise ValueError(
            f"Selective intervals are defined for least squares only; got family={self.family!r}."
        )

    def _find_export_rejection_reason(self) -> str | None:
        if self.separation:
            terms = format_names(self.separating_terms) or "the intercept"
            return f"separation by {terms} leaves no finite estimate; exclude those terms"
        return super()._find_export_rejection_reason()

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the mean of new rows: a probability or an expected count.

        The arguments are those of `predict_link`.
        """
        return FAMILIES[self.family].compute_mean(self.predict_link(X, offset))

    def predict_link(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the linear predictor of new rows; infinite for those that the fit separates.

        Args:
            X: The rows, as for `Fit.predict`.
            offset: A number, a vector or a column name; by default the fitted offset's column.

        Warns:
            RuntimeWarning: If a prediction depends on an aliased coefficient, and so is NaN, or
                on one of several separating directions, of which the widest is used.
        """
        rows = self.schema.encode_rows(X, self.selected_columns)
        eta = self._predict_encoded(rows)
        if isinstance(offset := self._get_offset(offset), str):
            table = convert_rows_to_dataframe(X, self.schema.inputs) if has_column_names(X) else {}
            offset = self._read_offset_column(table, offset)
        eta += offset if np.ndim(offset) == 0 else convert_to_vector("offset", offset, len(eta))
        if self.separation is None:
            return eta
        signs = self.separation.compute_signs(rows) * np.isfinite(eta)
        if signs.any() and not self.separation.is_unique:
            message = (
                f"{format_names(self.separating_terms)} separate the fitted rows in several "
                f"directions, and {np.count_nonzero(signs)} predictions are the limit along the "
                "one with the widest margin. Set ridge for finite coefficients."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return _take_limits(eta, signs)

    def expression(self, x: Any, offset: Any = None) -> Any:
        """Return the mean at `x[name]`, which may be Pyomo variables, with constant slopes.

        Raises:
            ValueError: If it depends on a coefficient that is aliased or infinite.
        """
        if self.separation:
            raise ValueError(
                "The fit separates its rows, so some coefficients are infinite. Set ridge, or "
                "exclude its separating_terms, and fit again."
            )
        if isinstance(offset := self._get_offset(offset), str):
            offset = self._read_offset_column(x, offset)
        eta = super().expression(x) + offset
        with np.errstate(over="ignore"):
            if self.family == "poisson":
                return apply_function("exp", eta)
            return 1 / (1 + apply_function("exp", -eta))

    def _get_offset(self, offset: Any) -> Any:
        """Return `offset`, or else the fitted offset's column name, or 0 if there was none."""
        if offset is not None or not self.schema.has_offset:
            return 0.0 if offset is None else offset
        if self.schema.offset_column is None:
            raise ValueError("The model has an offset; pass offset for the new rows, or offset=0.")
        return self.schema.offset_column

    @staticmethod
    def _read_offset_column(table: Any, name: str) -> Any:
        try:
            return table[name]
        except (KeyError, TypeError, IndexError):
            raise ValueError(
                f"X lacks the offset column {name!r}; add it, or pass offset."
            ) from None

    def facts(self) -> dict[str, str]:
        """Return the summary's header fields, by label."""
        lines = super().facts()
        lines.pop("Note", None)
        lines["Fit"] = (
            f"{self.family}, deviance {self.deviance:.6g}, null deviance {self.null_deviance:.6g}"
        )
        if levels := self.schema.response_levels:
            lines["Response"] = f"{lines.get('Response', 'y')} is {levels[1]}, against {levels[0]}"
        if self.separation:
            terms = format_names(self.separating_terms) or "the intercept"
            lines["Separation"] = f"by {terms}; the deviance is a limit that no finite fit attains"
        if not self.least_squares:
            lines["Coefficients"] = "set by the surrounding model, not maximum likelihood"
        return lines

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as built-in lists, dicts, strings and numbers."""
        separating_terms = convert_to_builtin(self.separating_terms)
        deviances = {"deviance": self.deviance, "null_deviance": self.null_deviance}
        return super().to_dict() | deviances | {"separating_terms": separating_terms}

    def _format_coefficients(self) -> list[tuple[str, str]]:
        rows = super()._format_coefficients()
        if self.separation is None or self.separation.is_unique:
            return rows
        flags = self.separation.is_infinite[int(not self.has_intercept) :]
        return [
            (name, "not finite" if is_infinite else text)
            for (name, text), is_infinite in zip(rows, flags, strict=True)
        ]


def _take_limits(eta: np.ndarray, signs: np.ndarray) -> np.ndarray:
    return np.where(np.abs(signs) > 0, np.copysign(math.inf, signs), eta)
