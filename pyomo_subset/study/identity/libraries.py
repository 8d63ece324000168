"""Classification of modules as libraries or user code, and digests of their files."""

from __future__ import annotations

import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

_EXTENSION_SUFFIXES = tuple(importlib.machinery.EXTENSION_SUFFIXES)
_INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}
# Binaries reach gigabytes, and their headers hold a build identifier.
_MAX_HASHED_BYTES = 2**20


def is_library(module_name: str) -> bool:
    """Return whether a module is standard, installed, compiled, or part of this package."""
    module_file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return module_file.endswith(_EXTENSION_SUFFIXES) or _is_installed(module_name.partition(".")[0])


def compute_package_digest(package_name: str) -> str:
    """Hash the code files of a top-level package; return "" for the standard library."""
    if _is_standard_library(package_name):
        return ""
    paths = []
    for location in _find_locations(package_name):
        paths += [location] if os.path.isfile(location) else _list_code_files(location)
    return hashlib.sha256(b"".join(map(_compute_file_digest, paths))).hexdigest()


# Listing a library's files is slow, so `plan_runs` clears this cache only once for each study.
get_library_digest = functools.cache(compute_package_digest)


def compute_source_digests(module_names: Iterable[str]) -> list[bytes]:
    """Hash the file of each distinct imported module, in the order of the names."""
    paths = (getattr(sys.modules[name], "__file__", None) for name in sorted(set(module_names)))
    return [_compute_file_digest(path) for path in paths if path]


def _compute_file_digest(path: str) -> bytes:
    """Hash a file's content; a missing or unreadable file has an empty digest."""
    try:
        file_status = os.stat(path)
        return _hash_file(path, file_status.st_size, file_status.st_mtime_ns)
    except OSError:
        return b""


@functools.cache
def _hash_file(path: str, size: int, modification_time: int) -> bytes:
    with open(path, "rb") as stream:
        content = stream.read(-1 if path.endswith(".py") else _MAX_HASHED_BYTES)
    return hashlib.sha256(content + str(size).encode()).digest()


def _list_code_files(directory: str) -> list[str]:
    return sorted(
        os.path.join(parent, name)
        for parent, _, names in os.walk(directory)
        for name in names
        if name.endswith((".py", *_EXTENSION_SUFFIXES))
    )


def _is_installed(package_name: str) -> bool:
    return (
        package_name == __name__.partition(".")[0]
        or _is_standard_library(package_name)
        or any(_INSTALL_DIRECTORIES & set(Path(p).parts) for p in _find_locations(package_name))
    )


@functools.cache
def _is_standard_library(package_name: str) -> bool:
    # A user's module may shadow a standard name, such as `profile`.
    return package_name in sys.stdlib_module_names and all(
        location in ("built-in", "frozen") or location.startswith(sysconfig.get_path("stdlib"))
        for location in _find_locations(package_name)
    )


def _find_locations(package_name: str) -> list[str]:
    """Return the directories or the file of a top-level name, without importing it."""
    try:
        spec = None if package_name == "__main__" else importlib.util.find_spec(package_name)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    return list(spec.submodule_search_locations or filter(None, [spec.origin]))
