"""The user's choice of formulation and link, validated."""

import math
from collections.abc import MutableMapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from pyomo_subset.errors import create_unknown_name_error
from pyomo_subset.formulations.least_squares import (
    CONIC,
    LINEAR,
    LOG,
    OUTER,
    QUADRATIC,
    Formulation,
)
from pyomo_subset.formulations.links import LINKS
from pyomo_subset.formulations.paper import PAPER, PAPER_STANDARD

FORMULATIONS = {f.name: f for f in (CONIC, LOG, QUADRATIC, LINEAR, OUTER, PAPER, PAPER_STANDARD)}


@dataclass(frozen=True)
class FormulationOptions:
    """The formulation options of a Block. `solve` chooses each one that is None.

    Attributes:
        link: `"sos1"` or `"big_m"`.
        big_m: A user-defined bound on every coefficient, instead of proven bounds.
        sos1_size: Whether the size indicators are declared as an SOS1 set.
    """

    formulation: Formulation | None = None
    link: str | None = None
    big_m: float | None = None
    sos1_size: bool = False

    @classmethod
    def extract(cls, keywords: MutableMapping[str, Any]) -> "FormulationOptions":
        """Remove these options from a user's `keywords`, and return them validated."""
        name, link, big_m, sos1_size = (keywords.pop(item.name, None) for item in fields(cls))
        if name is not None and name not in tuple(FORMULATIONS):
            raise create_unknown_name_error("formulation", name, FORMULATIONS)
        if link is not None and link not in LINKS:
            raise create_unknown_name_error("link", link, LINKS)
        if big_m is not None:
            if not (isinstance(big_m, Real) and 0 < float(big_m) < math.inf):
                raise ValueError(f"big_m must be a positive, finite number; got {big_m!r}.")
            if link == "sos1":
                raise ValueError("link='sos1' does not use big_m; remove one of them.")
            link = "big_m"
        return cls(FORMULATIONS.get(name), link, big_m, bool(sos1_size))

    @property
    def uses_rows(self) -> bool:
        """Whether this is the published model, with a residual for each observation."""
        return self.formulation is not None and self.formulation.uses_rows
