"""The Numba decorators of the kernels, and their disk cache.

Importing this module loads Numba, so the rest of the package imports kernels inside functions.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numba
from llvmlite import binding
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.runtime import rtsys

from pyomo_subset.runtime.deadline import run_clock

# Reordered sums let loops vectorise; infinities and NaN keep their meaning.
_JIT_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
# Parsing every module with `ast` would add a tenth of a second to each start-up.
_IMPORT_STATEMENT = re.compile(
    r"\n[ \t]*(?:from +([\w.]+) +)?import +(\((?:#.*\n|[^)#])*\)|(?:\\\n|.)+)"
)


class _CompileListener(event.Listener):
    def on_start(self, _: event.Event) -> None:
        run_clock.pause_clock()

    def on_end(self, _: event.Event) -> None:
        run_clock.resume_clock()


event.register("numba:compile", _CompileListener())


class _LinkOnlyLibrary(JITCodeLibrary):
    """A subkernel's LLVM module, which is optimised only as part of each kernel that calls it.

    Numba would otherwise optimise and assemble it again at every level of the call tree.
    """

    _finalized: bool
    _codegen: Any

    @property
    def codegen(self) -> Any:
        return SimpleNamespace(set_env=lambda *_: None) if self._finalized else self._codegen

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class _SubkernelCompiler(Compiler):
    def __init__(self, typing_context: Any, target_context: Any, _: Any, *arguments: Any) -> None:
        library = _LinkOnlyLibrary(target_context.codegen(), "subkernel")
        super().__init__(typing_context, target_context, library, *arguments)


class _UnexpandedLoopLibrary(JITCodeLibrary):
    """An LLVM module whose loops are neither unrolled nor vectorised."""

    _codegen: Any
    _final_module: Any

    def _optimize_final_module(self) -> None:
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
        builder = binding.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _SimdKernelCompiler(Compiler):
    def __init__(self, typing_context: Any, target_context: Any, _: Any, *arguments: Any) -> None:
        library = _UnexpandedLoopLibrary(target_context.codegen(), "kernel")
        library.enable_object_caching()
        super().__init__(typing_context, target_context, library, *arguments)


_SUBKERNEL_OPTIONS: dict[str, Any] = {
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "pipeline_class": _SubkernelCompiler,
}


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Return `function` compiled for calls from Python: lazily, cached on disk, without the GIL."""
    compiled: Any = numba.njit(**_JIT_OPTIONS, **options, nogil=True)(function)
    # Numba raises when no directory is writable; the kernel is then compiled in each process.
    with contextlib.suppress(RuntimeError):
        compiled._cache = _PackageCache(function)
    return compiled


def simd_kernel(function: Callable[..., Any]) -> Any:
    """Return a `kernel` whose hot loops use `simd.py`; it compiles a third faster.

    The compiler would otherwise unroll and vectorise every other loop too, for no gain in speed.
    """
    return kernel(function, pipeline_class=_SimdKernelCompiler)


def subkernel(function: Callable[..., Any]) -> Any:
    """Return `function` compiled for calls from kernels only; it must allocate no array.

    It has no Python wrapper and no reference counting, so it compiles faster, and passing it many
    arrays costs no atomic operations.
    """
    return numba.njit(**_JIT_OPTIONS, **_SUBKERNEL_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Return `function` as a subkernel that is inlined into its callers, for short hot paths."""
    return numba.njit(**_JIT_OPTIONS, **_SUBKERNEL_OPTIONS, forceinline=True)(function)


class _PackageCache(FunctionCache):
    """A disk cache that is invalidated by a change in any module that the kernel depends on."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # At import, so that a later edit cannot label the loaded code with the new source's digest.
        # It replaces Numba's modification time, which a reinstallation changes needlessly.
        cast(Any, self)._cache_file._source_stamp = _compute_source_digest(function.__module__)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba's method first imports all that compiling needs, which takes longer than loading.
        rtsys.initialize(target_context)
        cache, cached = cast(Any, self), None
        with cache._guard_against_spurious_io_errors():
            cached = cache._load_overload(sig, target_context)
        if cached is None:
            _print_compilation_notice(".".join(self._py_func.__module__.split(".")[:-1][:2]))
        return cached

    def save_overload(self, sig: Any, data: Any) -> None:
        # On a full or read-only disk, the compiled kernel is still usable in this process.
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)


@functools.cache
def _compute_source_digest(module_name: str) -> str:
    """Return a hash of this file, `module_name`, and its transitive imports from its package."""
    digests: dict[str, bytes] = {}
    pending = [module_name, __name__]
    while pending:
        name = pending.pop()
        if name not in digests:
            digests[name], imported_names = _scan_module(name)
            pending += imported_names
    return hashlib.sha256(b"".join(digests[name] for name in sorted(digests))).hexdigest()


@functools.cache
def _scan_module(module_name: str) -> tuple[bytes, list[str]]:
    """Return the digest of a module's source, and its imports from its own top-level package."""
    path = _find_source_file(module_name)
    if path is None:
        return b"", []
    source = path.read_text("utf-8", errors="replace")
    package = module_name if path.stem == "__init__" else module_name.rpartition(".")[0]
    imported_names = []
    for origin, targets in _IMPORT_STATEMENT.findall(f"\n{source}"):
        if origin.startswith(".") and package:
            origin = importlib.util.resolve_name(origin, package)
        for target in re.findall(r"([\w.]+|\*)(?: +as +\w+)?", re.sub("#.*", "", targets)):
            name = f"{origin}.{target}" if origin else target
            if name.partition(".")[0] == module_name.partition(".")[0]:
                # `from a import b` names either the module a.b or an attribute of a.
                is_attribute = origin and _find_source_file(name) is None
                imported_names.append(origin if is_attribute else name)
    return hashlib.sha256(source.encode()).digest(), imported_names


@functools.cache
def _find_source_file(module_name: str) -> Path | None:
    """Return the path of `module_name` in an imported top-level package, without importing it."""
    root_name, *parts = module_name.split(".")
    for directory in getattr(sys.modules.get(root_name), "__path__", ()):
        stem = os.path.join(directory, *parts)
        for candidate in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
            if os.path.isfile(candidate):
                return Path(candidate)
    return None


@functools.cache
def _print_compilation_notice(package: str) -> None:
    print(
        f"{package}: compiling for this machine. This takes some seconds, once; "
        "the result is cached on disk.",
        file=sys.stderr,
        flush=True,
    )
