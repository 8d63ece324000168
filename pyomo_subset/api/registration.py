"""Register the solvers and the transformation with Pyomo once it is imported, without importing it.

Importing Pyomo and its SciPy dependencies would double the run time of a search-only script.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook, wrap_function_wrapper

from pyomo_subset.runtime.options import BUILT_IN

# Each name's class in `solving.plugins`, and its description.
_SOLVERS = {
    "subset": ("SubsetSolver", "Regression Blocks on any solver, verified"),
    BUILT_IN: ("SearchSolver", "The built-in exact subset search"),
}


def register_solvers() -> None:
    """Register the plugins with Pyomo's factories, now or when those are imported."""
    register_post_import_hook(_register_transformation, "pyomo.core.base.transformation")
    register_post_import_hook(_extend_gdp, "pyomo.gdp.plugins.gdp_to_mip_transformation")
    register_post_import_hook(_register_with_legacy_factory, "pyomo.opt.base.solvers")
    register_post_import_hook(_register_with_contrib_factory, "pyomo.contrib.solver.common.factory")


def _register_with_legacy_factory(module: ModuleType) -> None:
    for name, (class_name, description) in _SOLVERS.items():
        module.SolverFactory.register(name, doc=description)(
            partial(_create_plugin, f"Legacy{class_name}")
        )


def _register_with_contrib_factory(module: ModuleType) -> None:
    for name, (class_name, description) in _SOLVERS.items():
        create_contrib, create_legacy = (
            partial(_create_plugin, class_name),
            partial(_create_plugin, f"Legacy{class_name}"),
        )
        module.SolverFactory.register(name, doc=description)(create_contrib, create_legacy)


def _register_transformation(module: ModuleType) -> None:
    description = "Rewrite regression Blocks in the form that a solver takes"
    module.TransformationFactory.register("subset.formulate", doc=description)(
        _create_transformation
    )


def _create_transformation(**options: Any) -> Any:
    from pyomo_subset.solving import FormulateTransformation

    return FormulateTransformation(**options)


def _extend_gdp(module: ModuleType) -> None:
    # Pyomo has no hook through which a Block can take part in these transformations. This is the
    # last step before they read the Disjuncts.
    method_name = "GDP_to_MIP_Transformation._transform_logical_constraints"
    wrap_function_wrapper(module, method_name, _prepare_disjuncts)


def _prepare_disjuncts(
    method: Callable[..., None], transformation: Any, args: Any, kwargs: Any
) -> None:
    method(*args, **kwargs)
    if "pyomo_subset.blocks" in sys.modules:  # Otherwise no model holds a regression Block.
        from pyomo_subset.solving import prepare_disjuncts

        prepare_disjuncts(args[0], getattr(transformation._config, "bigM", None) is not None)


def _create_plugin(class_name: str, /, **options: Any) -> Any:
    # Imported lazily: a hook may run while one of our own modules is still importing Pyomo.
    from pyomo_subset.solving import plugins

    return getattr(plugins, class_name)(**options)
