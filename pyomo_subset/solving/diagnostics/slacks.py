"""Keep a Block's formulation out of Pyomo's slack variable and infeasibility tools."""

import contextlib
from collections.abc import Iterator

import pyomo.environ as pyo
from pyomo.core.base.block import BlockData

from pyomo_subset.solving.canonical.canonicalize import find_regression_blocks


@contextlib.contextmanager
def hide_formulation_constraints(model: BlockData) -> Iterator[None]:
    """Hide the constraints that define each regression, so that they get no slack variables."""
    formulations = [b.formulation for b in find_regression_blocks(model) if b.formulation.active]
    # Not `deactivate`, after which `activate` would also activate inactive members.
    for formulation in formulations:
        formulation._active = False
    try:
        yield
    finally:
        for formulation in formulations:
            formulation._active = True


@contextlib.contextmanager
def hide_formulation_bounds(model: BlockData) -> Iterator[None]:
    """Keep each regression's own bounds and domains while Pyomo turns bounds into constraints."""
    hidden, domains = [], []
    for block in find_regression_blocks(model):
        hidden += block.formulation.component_data_objects(pyo.Var)
        for variable in block.get_public_variables():
            if variable.is_integer() and variable.parent_component() is not block.coef:
                domains.append((variable, variable.domain))
                hidden += [variable] * (variable.bounds == variable.domain.bounds())
    # Pyomo skips a fixed Var.
    hidden = [variable for variable in hidden if not variable.fixed]
    for variable in hidden:
        variable.fixed = True
    try:
        yield
    finally:
        for variable in hidden:
            variable.fixed = False
        for variable, domain in domains:
            variable.domain = domain
