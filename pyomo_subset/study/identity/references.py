"""Traverse everything that an object refers to, in an order that is the same in every process.

The user's functions, classes and modules are followed into their code, attributes and globals.
A library's are represented by name and by a digest of the library's files. Any other object is
represented by its pickle state.
"""

from __future__ import annotations

import contextlib
import dis
import importlib
import importlib.util
import itertools
import os
import pkgutil
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

from pyomo_subset.study.identity.libraries import (
    compute_package_digest,
    compute_source_digests,
    get_library_digest,
    is_library,
)

SCALAR_TYPES = (type(None), bool, int, float, str, bytes)
_CODE_FIELDS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_exceptiontable"),
)
# Caches that Python fills on first use, and records of where and how a definition was written.
_IGNORED_ATTRIBUTES = {
    *("__dict__", "__weakref__", "__slotnames__", "_abc_impl", "__warningregistry__"),
    *("__annotations__", "__annotations_cache__", "__annotate__", "__annotate_func__"),
    *("__doc__", "__module__", "__firstlineno__", "__static_attributes__"),
    *("__builtins__", "__cached__", "__file__", "__loader__", "__path__", "__spec__"),
}
_SORT_KEY_LENGTH = 200


@dataclass(frozen=True)
class DeferredImport:
    """A module that is referred to by name, and imported only when a run needs it."""

    module_name: str


class ReferenceGraph:
    """The state of one traversal of an object's references.

    Attributes:
        attributes: The values that were reached, by (module name, qualified name of the owner,
            attribute name). The qualified name is empty for the module itself.
        imported_names: The user's modules that are imported lazily, such as inside a function.
    """

    def __init__(self, follows_sets: bool = True) -> None:
        self.attributes: dict[tuple[str, str, str], Any] = {}
        self.imported_names: list[str] = []
        self._follows_sets = follows_sets
        # Holds the objects too, so that no id is reused.
        self._visited: dict[int, tuple[int, Any]] = {}
        self._has_unpicklable_value = False

    def generate_chunks(self, root: Any) -> Iterator[Any]:
        """Yield text and byte buffers that together determine `root`."""
        stack = [root]
        while stack:
            value = stack.pop()
            if type(value) in SCALAR_TYPES:
                yield type(value).__name__
                yield value if isinstance(value, bytes) else repr(value)
            elif type(value) is np.ndarray and not value.dtype.hasobject:
                yield from generate_array_chunks(value)
            elif id(value) in self._visited:
                yield f"reference:{self._visited[id(value)][0]}"
            else:
                # Whether equal constants are one object depends on how the code was loaded.
                if type(value) not in (tuple, frozenset, types.CodeType):
                    self._visited[id(value)] = (len(self._visited), value)
                children = self._list_children(value)
                yield f"{type(value).__name__}:{len(children)}"
                stack += reversed(children)
        if self._has_unpicklable_value:
            # A run gets such a value, a connection for instance, by importing a user's module.
            yield from compute_source_digests(name for name, _, _ in self.attributes)

    def _list_children(self, value: Any) -> list[Any]:
        if type(value) in (list, tuple):
            return list(value)
        if type(value) is dict:
            return list(itertools.chain.from_iterable(value.items()))
        if isinstance(value, set | frozenset):
            items = sorted(value, key=_compute_sort_key) if self._follows_sets else []
            return [type(value), _get_attributes(value), *items]
        if isinstance(value, types.CodeType):
            return [getattr(value, name, None) for name in _CODE_FIELDS]
        if isinstance(value, types.FunctionType):
            return self._list_function_children(value)
        if isinstance(value, type):
            return self._list_class_children(value)
        if isinstance(value, types.ModuleType):
            if is_library(value.__name__):
                return _identify_library(value.__name__)
            return self._record_attributes(value, sorted(_get_attributes(value).items()))
        if isinstance(value, DeferredImport):
            return [self._import_module(value.module_name)]
        return self._list_instance_children(value)

    def _list_instance_children(self, value: Any) -> list[Any]:
        if value is os.environ:  # Most of it varies by shell; see `_read_environment`.
            return []
        if isinstance(value, weakref.ref):
            return [value()]
        if type(value) is pd.DataFrame:  # Its pickle state varies with its memory layout.
            columns = [column.array for _, column in value.items()]
            return [value.index, value.columns, value.attrs, *columns]
        if type(value).__module__.startswith("numba.") and hasattr(value, "py_func"):
            return [type(value), value.py_func, value.targetoptions]  # Its pickle has a random id.
        try:
            reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            self._has_unpicklable_value = True
            return [type(value), _get_attributes(value)]
        if not isinstance(reduced, str):
            items = [list(iterator or ()) for iterator in reduced[3:5]]
            return [type(value), *reduced[:3], *items]
        # It is pickled by name: a built-in function, or a wrapper such as `functools.cache`'s.
        module_name = getattr(value, "__module__", None) or type(value).__module__
        if is_library(module_name):
            return [reduced, *_identify_library(module_name)]
        return [reduced, type(value), _get_attributes(value)]

    def _list_function_children(self, function: types.FunctionType) -> list[Any]:
        if is_library(function.__module__ or "") and _is_importable(function):
            return [function.__qualname__, *_identify_library(function.__module__)]
        fields = {n: getattr(function, n) for n in ("__code__", "__defaults__", "__kwdefaults__")}
        children = self._record_attributes(function, (fields | _get_attributes(function)).items())
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable is not yet assigned.
                children.append(cell.cell_contents)
        # A library's decorator keeps its own globals, but copies the user's `__module__`.
        module_name = function.__globals__.get("__name__", "")
        if is_library(module_name):
            return children + _identify_library(module_name)
        return children + self._list_globals(function, module_name)

    def _list_class_children(self, cls: type) -> list[Any]:
        module_name = str(cls.__module__)
        if module_name == "builtins" or (is_library(module_name) and _is_importable(cls)):
            return [cls.__qualname__, *_identify_library(module_name)]
        attributes = self._record_attributes(cls, _get_attributes(cls).items())
        return [cls.__qualname__, type(cls), cls.__bases__, *attributes]

    def _list_globals(self, function: types.FunctionType, module_name: str) -> list[Any]:
        """Return the globals, module attributes, imports and environment that the code reads."""
        namespace, module = function.__globals__, sys.modules.get(module_name)
        owner = module if getattr(module, "__dict__", None) is namespace else None
        children: list[Any] = []
        for code in list_code_objects(function.__code__):
            instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
            for index, instruction in enumerate(instructions):
                name = instruction.argval
                if instruction.opname == "IMPORT_NAME":
                    level, targets = (item.argval for item in instructions[index - 2 : index])
                    children += _list_imports("." * level + name, targets, namespace)
                elif instruction.opname not in ("LOAD_GLOBAL", "LOAD_NAME"):
                    continue
                elif name in namespace:
                    children += self._follow_attributes(
                        owner, name, namespace[name], instructions[index + 1 :]
                    )
                elif name in ("globals", "eval", "exec") and module_name != "__main__":
                    children.append(owner)
        return children + _read_environment(function)

    def _follow_attributes(
        self, owner: Any, name: str, value: Any, instructions: list[dis.Instruction]
    ) -> list[Any]:
        """Resolve `module.attribute`, so that the module's other attributes are excluded."""
        for instruction in instructions:
            if not (
                instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
                and isinstance(value, types.ModuleType)
                and instruction.argval in vars(value)
                and not is_library(value.__name__)
            ):
                break
            owner, name, value = value, instruction.argval, vars(value)[instruction.argval]
        return self._record_attributes(owner, [(name, value)])

    def _record_attributes(self, owner: Any, items: Iterable[tuple[str, Any]]) -> list[Any]:
        """Return the items; record them if a run would import their owner by name."""
        items = list(items)
        if isinstance(owner, types.ModuleType):
            module_name, qualified_name = owner.__name__, ""
        elif owner is not None and _is_importable(owner):
            module_name, qualified_name = owner.__module__, owner.__qualname__
        else:
            return items
        if module_name != "__main__" and module_name in sys.modules:
            self.attributes |= {(module_name, qualified_name, name): item for name, item in items}
        return items

    def _import_module(self, module_name: str) -> Any:
        if is_library(module_name.partition(".")[0]):
            return _identify_library(module_name)
        try:
            module = importlib.import_module(module_name)
        except Exception:  # It may be an attribute, or be importable only where the run is.
            return [module_name, compute_package_digest(module_name.partition(".")[0])]
        self.imported_names.append(module_name)
        return module


def _identify_library(module_name: str) -> list[Any]:
    return [module_name, get_library_digest(module_name.partition(".")[0])]


def generate_array_chunks(array: np.ndarray) -> Iterator[Any]:
    """Yield the type, shape and bytes of an array that holds no objects."""
    yield f"{array.dtype}{array.shape}"
    yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def encode_chunk(chunk: Any) -> bytes:
    """Return a copy of a text or buffer chunk as bytes."""
    return chunk.encode(errors="backslashreplace") if isinstance(chunk, str) else bytes(chunk)


def _compute_sort_key(item: Any) -> list[bytes]:
    """Order a set's items. A tie can make equal sets differ, which only repeats a run."""
    chunks = ReferenceGraph(follows_sets=False).generate_chunks(item)
    return list(map(encode_chunk, itertools.islice(chunks, _SORT_KEY_LENGTH)))


def _get_attributes(value: Any) -> dict[str, Any]:
    attributes = getattr(value, "__dict__", {})
    return {name: item for name, item in attributes.items() if name not in _IGNORED_ATTRIBUTES}


def _is_importable(definition: Any) -> bool:
    """Return whether a function or class is what its qualified name refers to."""
    if definition.__module__ not in sys.modules:
        return False
    with contextlib.suppress(AttributeError, ValueError):
        name = f"{definition.__module__}:{definition.__qualname__}"
        return pkgutil.resolve_name(name) is definition
    return False


def list_code_objects(code: types.CodeType) -> list[types.CodeType]:
    """Return `code` and the code of every function that is nested in it."""
    nested = (item for item in code.co_consts if isinstance(item, types.CodeType))
    return [code, *itertools.chain.from_iterable(map(list_code_objects, nested))]


def _list_imports(
    name: str, targets: tuple[str, ...] | None, namespace: Any
) -> list[DeferredImport]:
    """Return the modules that an import statement may bind."""
    with contextlib.suppress(ImportError):
        name = importlib.util.resolve_name(name, namespace.get("__package__"))
    # Submodules first, since importing one adds an attribute to its package.
    if targets:
        return [*(DeferredImport(f"{name}.{target}") for target in targets), DeferredImport(name)]
    return [DeferredImport(name), DeferredImport(name.partition(".")[0])]


def _read_environment(function: types.FunctionType) -> list[Any]:
    """Return the environment variables that a function which uses the environment may name."""
    code_objects = list_code_objects(function.__code__)
    names = [name for code in code_objects for name in code.co_names]
    if not {"environ", "getenv"} & set(names):
        return []
    candidates = [
        *(constant for code in code_objects for constant in code.co_consts),
        *map(function.__globals__.get, names),
        *(function.__defaults__ or ()),
    ]
    return [
        (name, os.environ[name]) for name in candidates if type(name) is str and name in os.environ
    ]
