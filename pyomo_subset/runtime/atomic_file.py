"""File writes that either complete or leave the file unchanged."""

import contextlib
import errno
import os
import stat
import uuid
import zlib
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Create or replace the file at `path`, by renaming a complete temporary file over it.

    A symbolic link is followed. A replaced file keeps its mode and, where permitted, its owner
    and group. A read-only file raises PermissionError. A pipe or device is written directly.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        Path(path).write_bytes(content)
        return
    target = Path(os.path.realpath(path))
    temporary_path = target.with_name(_format_temporary_name(target, uuid.uuid4().hex))
    try:
        with open(temporary_path, "xb") as stream:
            if target.exists():
                _copy_permissions(target, temporary_path)
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary_path, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def append_atomically(path: Path, content: bytes) -> None:
    """Append `content`, or restore the file's length on failure. Requires a single writer."""
    # Unbuffered, because closing a buffered stream would retry the failed write.
    with open(path, "ab", buffering=0) as stream:
        original_length = stream.tell()
        try:
            remaining = memoryview(content)
            while remaining:
                remaining = remaining[stream.write(remaining) :]
            os.fsync(stream.fileno())
        except BaseException:
            stream.truncate(original_length)
            raise


def remove_temporary_files(path: Path) -> None:
    """Remove what killed writers of the resolved `path` left. Requires a single writer."""
    for temporary_path in path.parent.glob(_format_temporary_name(path, "*")):
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def _format_temporary_name(target: Path, token: str) -> str:
    # A checksum identifies the target, whose own name may already have the maximum length.
    return f".pyomo_subset.{zlib.crc32(os.fsencode(target.name)):08x}.{token}.partial"


def _copy_permissions(source: Path, destination: Path) -> None:
    if not os.access(source, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    status = source.stat()
    if hasattr(os, "chown"):
        # Separately: a user who cannot set the owner may still set the group.
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(destination, owner, group)
    with contextlib.suppress(PermissionError):  # FAT and some network file systems have no modes.
        destination.chmod(stat.S_IMODE(status.st_mode))
