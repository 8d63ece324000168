"""Make Pyomo's slack variable and infeasibility tools treat a regression Block as a unit.

Neither has an extension point, so one method of each is wrapped when Pyomo imports it. A model
without regression Blocks is transformed exactly as before.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook, wrap_function_wrapper

# For each module, the method that transforms a model, and its context manager in `solving`.
_WRAPPED_METHODS = {
    "pyomo.core.plugins.transform.add_slack_vars": (
        "AddSlackVariables._apply_to",
        "hide_formulation_constraints",
    ),
    "pyomo.contrib.iis.mis": ("_VariableBoundsAsConstraints._apply_to", "hide_formulation_bounds"),
}


def register_tool_hooks() -> None:
    """Wrap the tools' methods, now or when their modules are imported."""
    for module_name in _WRAPPED_METHODS:
        register_post_import_hook(_wrap_method, module_name)


def _wrap_method(module: ModuleType) -> None:
    method_name, context_name = _WRAPPED_METHODS[module.__name__]
    wrap_function_wrapper(module, method_name, partial(_call_in_context, context_name))


def _call_in_context(
    context_name: str, method: Callable[..., Any], _: Any, args: Any, keywords: Any
) -> Any:
    if "pyomo_subset.blocks" not in sys.modules:
        return method(*args, **keywords)
    from pyomo_subset.solving import slacks

    with getattr(slacks, context_name)(args[0]):
        return method(*args, **keywords)
