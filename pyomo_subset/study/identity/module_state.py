"""Transfer of the module attributes that a run's digest covers from the caller to the run.

A function or class from an importable module is pickled by name, so a run re-imports it and
would miss an assignment such as `config.Penalty.weight = 200`.
"""

from __future__ import annotations

import contextlib
import importlib
import pickle
import pkgutil
import sys
from dataclasses import dataclass
from typing import Any

import cloudpickle

from pyomo_subset.study.identity.references import ReferenceGraph, encode_chunk


@dataclass(frozen=True)
class ModuleState:
    """The `imported_names` and the pickled `attributes` of a `ReferenceGraph`."""

    imported_names: list[str]
    attributes: dict[tuple[str, str, str], bytes]

    def restore_attributes(self) -> None:
        """Assign each attribute that has another value in this process."""
        for module_name in self.imported_names:
            with contextlib.suppress(ImportError):
                importlib.import_module(module_name)
        for (module_name, qualified_name, name), pickled_value in self.attributes.items():
            # A module that nothing has imported is not used: its functions were pickled by value.
            if module_name in sys.modules:
                owner = pkgutil.resolve_name(f"{module_name}:{qualified_name}")
                _restore_attribute(owner, name, pickled_value)


def capture_module_state(value: Any) -> ModuleState:
    """Record the attributes of the user's modules, classes and functions that `value` reaches."""
    graph = ReferenceGraph()
    for _ in graph.generate_chunks(value):
        pass
    attributes = {key: _try_pickle(item) for key, item in graph.attributes.items()}
    return ModuleState(graph.imported_names, {k: v for k, v in attributes.items() if v is not None})


def _restore_attribute(owner: Any, name: str, pickled_value: bytes) -> None:
    # An equal value is not replaced, because other objects may depend on its identity.
    current_value = (
        vars(owner)[name] if name in vars(owner) else getattr(owner, name, NotImplemented)
    )
    if _try_pickle(current_value) != pickled_value:
        try:
            value = pickle.loads(pickled_value)
        except Exception:  # Keep the imported value, as for an unpicklable one.
            return
        if _list_chunks(value) != _list_chunks(current_value):
            setattr(owner, name, value)


def _list_chunks(value: Any) -> list[bytes]:
    return list(map(encode_chunk, ReferenceGraph().generate_chunks(value)))


def _try_pickle(value: Any) -> bytes | None:
    with contextlib.suppress(Exception):  # A lock or connection: the import creates its own.
        return cloudpickle.dumps(value)
    return None
