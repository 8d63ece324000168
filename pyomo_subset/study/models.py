"""A Pyomo model, or a function that builds one, as an instance of a study."""

from __future__ import annotations

import inspect
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle

from pyomo_subset.problem.glm.design import GLMDesign
from pyomo_subset.study.identity.fingerprint import compute_fingerprint
from pyomo_subset.study.instances import make_instance
from pyomo_subset.study.permutations import permute_table

PERMUTATION_PARAMETER = "permute_columns"


@dataclass(frozen=True)
class ModelInstance:
    """A model or its builder, pickled by value so that its rules may be lambdas.

    Attributes:
        digest: Identifies the model, whatever values its free variables hold.
        is_permutable: Whether it is a builder with the parameter `PERMUTATION_PARAMETER`.
    """

    pickled_source: bytes
    digest: str
    is_permutable: bool

    @classmethod
    def create(cls, name: str, source: Any) -> ModelInstance:
        """Return the instance of the model or builder `source`, or raise for an invalid one."""
        if is_pyomo_model(source):
            _validate_model(source, f"The instance {name!r}")
            digest, is_permutable = compute_fingerprint(*_describe_model(source)), False
        else:
            digest = compute_fingerprint(source)
            is_permutable = PERMUTATION_PARAMETER in inspect.signature(source).parameters
        try:
            return cls(cloudpickle.dumps(source), digest, is_permutable)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"The instance {name!r} cannot be sent to a run's process ({error}). Pass a "
                "function that builds the model and opens any file or connection itself."
            ) from None

    def build_model(self, permutation: int) -> Any:
        """Return a new copy of the model, with the column order number `permutation`."""
        source = pickle.loads(self.pickled_source)
        if is_pyomo_model(source):
            return source
        keywords = {PERMUTATION_PARAMETER: partial(permute_table, permutation=permutation)}
        model = source(**keywords) if self.is_permutable else source()
        _validate_model(model, "The return value of the instance's function")
        return model


def is_pyomo_model(value: Any) -> bool:
    """Return whether `value` is a Pyomo Block, without importing Pyomo."""
    module = sys.modules.get("pyomo.core.base.block")
    return isinstance(value, getattr(module, "BlockData", ()))


def list_regression_blocks(model: Any) -> list[Any]:
    """Return the active regression Blocks of `model`."""
    from pyomo_subset.blocks import base

    blocks = model.block_data_objects(active=True)
    return [block for block in blocks if isinstance(block, base.RegressionBlockData)]


def get_glm_design(block: Any) -> GLMDesign | None:
    """Return the design of a logistic or Poisson Block, or None for any other."""
    design = getattr(getattr(block, "problem", None), "design", None)
    return design if isinstance(design, GLMDesign) else None


def load_embedded_search(thread_count: int) -> None:
    """Import the search for embedded models, which also gives a solver its initial solution."""
    import pyomo.environ as pyo

    from pyomo_subset.blocks import criterion_block
    from pyomo_subset.solving import solve

    model = pyo.ConcreteModel()
    model.reg = criterion_block(*make_instance(12, 2))
    model.limit = pyo.Constraint(expr=sum(model.reg.coef.values()) >= 10)
    model.objective = pyo.Objective(expr=model.reg.loss)
    solve(model, threads=thread_count)


def _validate_model(model: Any, subject: str) -> None:
    if not is_pyomo_model(model):
        raise TypeError(f"{subject} must be a Pyomo model; got a {type(model).__name__}.")
    if not model.is_constructed():
        raise TypeError(f"{subject} is an AbstractModel; pass the result of its create_instance.")
    if not list_regression_blocks(model):
        raise ValueError(f"{subject} has no active regression Block; add one.")


def _describe_model(model: Any) -> Iterator[str]:
    """Yield the text of everything that a solve reads.

    The pickle state is no identity: it has random tokens, caches and the last solve's values.
    """
    import pyomo.environ as pyo

    describers = {
        pyo.Var: lambda x: (str(x.domain), x.bounds, x.value if x.fixed else None),
        pyo.Expression: lambda expression: str(expression.expr),
        pyo.Constraint: lambda constraint: str(constraint.expr),
        pyo.Objective: lambda objective: (str(objective.expr), int(objective.sense)),
        pyo.SOSConstraint: lambda sos: (sos.level, [(x.name, w) for x, w in sos.get_items()]),
    }
    for component_type, describe_component in describers.items():
        # An active constraint may use a Var of a deactivated Block.
        active = None if component_type is pyo.Var else True
        for component in model.component_data_objects(component_type, active=active):
            yield repr((component.name, describe_component(component)))
    # An expression's text has the name of a mutable Param, not its value.
    for parameter in model.component_objects(pyo.Param):
        values = {index: getattr(item, "value", item) for index, item in parameter.items()}
        yield compute_fingerprint(parameter.name, values)
    for block in list_regression_blocks(model):
        # `solve` replaces a default formulation or link, but not the same one if it was requested.
        options = vars(block.formulation_options) if hasattr(block, "formulation_options") else {}
        requested = {name: getattr(value, "name", value) for name, value in options.items()}
        yield repr((block.name, requested, getattr(block, "link", None)))
        if design := get_glm_design(block):
            family, *row_vectors = design.observations
            yield compute_fingerprint(family.name, design.X, row_vectors)
