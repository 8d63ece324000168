"""`load_fit`: rebuild a Fit from its file, and check that its parts agree."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from pyomo_subset.problem.glm.families import FAMILIES
from pyomo_subset.results.fit import Fit
from pyomo_subset.results.glm import GLMFit
from pyomo_subset.results.storage.document import create_damage_error, read_content
from pyomo_subset.results.storage.fields import FIELD_CODECS, UNSAVED_FIELDS
from pyomo_subset.results.storage.values import require
from pyomo_subset.results.trimmed import DCFit, TrimmedFit
from pyomo_subset.runtime.options import Status

_FIT_TYPES = {fit_type.__name__: fit_type for fit_type in (Fit, GLMFit, TrimmedFit, DCFit)}


def load_fit(path: str | os.PathLike[str]) -> Fit:
    """Return the Fit that `Fit.save` wrote to `path`. No code from the file is run.

    It predicts as the saved one did. It has no training rows, and so no residuals.

    Raises:
        ValueError: If the file is damaged, is no saved fit, or is in a newer format.

    Examples:
        >>> import pathlib, tempfile
        >>> import pyomo_subset as ps
        >>> fit = ps.stepwise("y ~ x", data={"x": [1, 2, 3, 4], "y": [2.1, 3.9, 5.9, 8.1]})
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     fit.save(path := pathlib.Path(directory, "fit.json"))
        ...     ps.load_fit(path).predict({"x": 5}).round(6).tolist()
        [10.0]
    """
    content, part = read_content(path), "type"
    try:
        fit_type, fields = _FIT_TYPES[content["type"]], {}
        field_names = [field.name for field in dataclasses.fields(fit_type)]
        for part in field_names:
            if part in content and part not in UNSAVED_FIELDS:
                fields[part] = FIELD_CODECS[part].decode(content[part])
        part = "fit"
        fit = fit_type(**_expand_coefficients(fields))
        _validate_fit(fit)
    except Exception as error:
        # Each library that parses a value has its own exception types.
        cause = f"its {part!r} is invalid ({type(error).__name__}: {error})"
        raise create_damage_error(path, cause) from None
    return fit


def _expand_coefficients(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` with an entry for every column in `coef` and `basic_fit`."""
    schema, basic_fit = fields["schema"], fields["basic_fit"]

    def expand_slopes(slopes: Mapping[int, float]) -> np.ndarray:
        require(min(slopes, default=0) >= 0, "a column index is negative")
        vector = np.zeros(len(schema.columns))
        vector[list(slopes)] = list(slopes.values())
        return vector

    return fields | {
        "coef": expand_slopes(fields["coef"]),
        "basic_fit": basic_fit._replace(coef=expand_slopes(basic_fit.coef)),
    }


def _validate_fit(fit: Fit) -> None:
    """Raise ValueError for fields that would make `predict` or the summary fail."""
    require(fit.status in get_args(Status), "the status is unknown")
    require(0 <= fit.size < 2**53 and 0 < fit.n < 2**53, "size or n is out of range")
    columns = fit.selected_columns
    term_count = len(np.unique(fit.schema.term_of_column[columns]))
    require(term_count == len(fit.selected), "a selected term is unknown")
    if null_space := fit.null_space:
        shapes = {null_space.column_means.shape, null_space.absolute_errors.shape}
        require(shapes == {null_space.vectors.shape[:-1]} == {columns.shape}, "wrong null space")
    if isinstance(fit, GLMFit):
        require(fit.family in FAMILIES, "the family is unknown")
        if separation := fit.separation:
            lengths = {len(separation.direction), len(separation.is_infinite)}
            require(lengths == {len(columns) + 1}, "wrong separation")
