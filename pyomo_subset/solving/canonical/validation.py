"""Reject models that cannot mean what they say."""

from pyomo.core.base.block import BlockData
from pyomo.core.base.var import VarData

from pyomo_subset.blocks.base import RegressionBlockData
from pyomo_subset.errors import UnsupportedModelError
from pyomo_subset.solving.canonical.block_usage import BlockUsage
from pyomo_subset.solving.canonical.canonicalize import CanonicalModel, find_regression_blocks

_UNTRANSFORMED_TYPES = ("Disjunct", "Disjunction", "LogicalConstraint", "Complementarity")


def validate_model(model: CanonicalModel, allows_relaxation: bool = False) -> None:
    """Raise UnsupportedModelError unless `solve` can give `model` a meaning."""
    if not model.usages:
        raise UnsupportedModelError(
            "The model has no active regression Block. Add criterion_block, fixed_size_block "
            "or trimmed_block; over an index set use CriterionBlock or its like, not Block."
        )
    for component in model.pyomo_model.component_objects(active=True):
        if component.ctype.__name__ in _UNTRANSFORMED_TYPES:
            for item in (item for item in component.values() if item.active):
                raise UnsupportedModelError(
                    f"{item.name} is a {component.ctype.__name__}. Transform it into constraints "
                    "first, for example with TransformationFactory('gdp.bigm')."
                )
    for variable in model.variables:
        if not (variable.fixed or variable.is_integer() or variable.is_continuous()):
            raise UnsupportedModelError(
                f"The domain of {variable.name}, {variable.domain}, is no interval of reals or "
                "of integers. Express it with integer variables and constraints."
            )
    for variable in model.parent_variables:
        owner = variable.parent_block()
        while owner is not None and not isinstance(owner, RegressionBlockData):
            owner = owner.parent_block()
        if owner is not None and variable.parent_block() is owner.formulation:
            raise UnsupportedModelError(
                f"The model uses {variable.name}, which is private to a formulation or "
                "belongs to an inactive Block. Use the public components of an active Block."
            )
    _validate_measures(model)
    for usage in model.usages:
        name = usage.block.name
        # The least violation is a meaningful question even if it does not depend on the fit.
        if "lower" not in usage.lock_directions and not has_slack_objective(model.pyomo_model):
            raise UnsupportedModelError(
                f"The fit of {name} is neither minimised nor bounded, so its coefficients would "
                f"be arbitrary. Minimise {name}.loss, or use {name}.rss or {name}.criterion in "
                "the objective or a constraint. To optimise over a fitted model, solve first "
                "and use fit.expression(x)."
            )
        if not allows_relaxation:
            validate_binaries(usage)


def has_slack_objective(model: BlockData) -> bool:
    """Return whether `core.add_slack_variables` has replaced the objective of `model`."""
    blocks = model.block_data_objects(active=True)
    objectives = [x for block in blocks if (x := block.component("_slack_objective")) is not None]
    return any(x.active for x in objectives) or is_explanation_model(model)


def is_explanation_model(model: BlockData) -> bool:
    """Return whether `model` is the copy that `compute_infeasibility_explanation` solves."""
    names = ("_variable_bounds", "_core_add_slack_variables")
    return all(model.component(name) is not None for name in names)


def has_relaxed_block(model: BlockData) -> bool:
    """Return whether a binary of a regression Block in `model` has a continuous domain."""
    return any(
        _is_relaxed(variable) and variable.is_continuous()
        for block in find_regression_blocks(model)
        for name in ("selected", "kept")
        if (component := block.component(name)) is not None
        for variable in component.values()
    )


def _is_relaxed(binary: VarData) -> bool:
    return binary.value not in (0, 1) if binary.fixed else not binary.is_integer()


def _validate_measures(model: CanonicalModel) -> None:
    for constraint in (*model.linking_constraints, model.objective):
        for index in model.measure_indices.intersection(constraint.indices):
            if (found := model.get_role(index)) is None:
                continue
            usage, role, _ = found
            if role == "loss" and not (constraint is model.objective and usage.objective == role):
                name = usage.block.name
                raise UnsupportedModelError(
                    f"{constraint.name} uses {name}.loss, whose units are the formulation's own: "
                    f"it is valid only as the whole, minimised objective. Use {name}.criterion or "
                    f"{name}.rss in sums and constraints."
                )
            if role in ("rss", "criterion") and constraint.find_lock_directions(index) == {
                "higher"
            }:
                raise UnsupportedModelError(
                    f"{constraint.name} asks for a larger {usage.block.name}.{role}, which any bad "
                    "coefficients give. Minimise it, or bound it from above."
                )


def validate_binaries(usage: BlockUsage) -> None:
    """Raise UnsupportedModelError if a binary of the Block is continuous or fixed at a fraction."""
    for variable in usage.variables[: usage.binary_count]:
        if _is_relaxed(variable):
            raise UnsupportedModelError(
                f"{variable.name} has been relaxed: it is not binary, so it stands for no "
                "subset. Restore its Binary domain and solve again."
            )
