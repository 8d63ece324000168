"""Write and read the file: a format version, a checksum, and a Fit's fields as JSON values."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from pyomo_subset.results.storage.fields import FIELD_CODECS, UNSAVED_FIELDS
from pyomo_subset.runtime.atomic_file import write_atomically

FORMAT_VERSION = "pyomo_subset.fit/1"
MAX_FILE_BYTES = 200_000_000


def save_fit(fit: Any, path: str | os.PathLike[str]) -> None:
    """Create or replace the file at `path` with the fields of the Fit `fit`."""
    content = {"type": type(fit).__name__} | {
        field.name: FIELD_CODECS[field.name].encode(getattr(fit, field.name))
        for field in dataclasses.fields(fit)
        if field.name not in UNSAVED_FIELDS
    }
    document = {"format": FORMAT_VERSION, "checksum": compute_checksum(content), "fit": content}
    text = json.dumps(document, allow_nan=False) + "\n"
    if len(text) > MAX_FILE_BYTES:
        raise ValueError(
            f"The fit takes {len(text):,} bytes; the limit is {MAX_FILE_BYTES:,}. Fit the selected "
            "columns alone, and save that."
        )
    write_atomically(Path(path).expanduser(), text.encode())


def compute_checksum(content: Any) -> str:
    """Return a digest of the JSON value `content` that ignores spacing and the order of keys."""
    text = json.dumps(content, sort_keys=True, allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def read_content(path: str | os.PathLike[str]) -> Any:
    """Return the Fit's JSON values in the file at `path`, if its format and checksum are right."""
    with Path(path).expanduser().open("rb") as stream:
        # In chunks, because one read would allocate its whole limit.
        data = bytearray()
        while len(data) <= MAX_FILE_BYTES and (chunk := stream.read(1 << 20)):
            data += chunk
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is not a saved fit: it exceeds {MAX_FILE_BYTES:,} bytes.")
    try:
        document = json.loads(data)
        version = document["format"]
        is_intact = document.get("checksum") == compute_checksum(document.get("fit"))
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError(
            f"{path} is not a saved fit, or it is truncated. Pass a file that Fit.save or --save "
            "wrote."
        ) from None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} is in format {str(version)[:80]!r}, and this version reads "
            f"{FORMAT_VERSION!r}. If it is a newer saved fit, upgrade pyomo_subset."
        )
    if not is_intact:
        raise create_damage_error(path, "its checksum does not match")
    return document.get("fit")


def create_damage_error(path: str | os.PathLike[str], cause: str) -> ValueError:
    """Return the error for a saved fit that cannot be loaded."""
    return ValueError(f"{path} is damaged: {cause[:300]}. Restore the file, or save the fit again.")
