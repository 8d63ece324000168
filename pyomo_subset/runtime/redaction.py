"""Keep the values of solver options, which may be credentials, out of messages and saved files.

An option's name is no guide: a misspelt name or an unknown solver's name can hold a password too.
"""

import contextlib
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TextIO

_SWITCH_VALUES = {"on", "off", "choose", "true", "false", "yes", "no"}
_MIN_SECRET_DIGITS = 4
# A shorter secret is matched as a whole word only, so that messages stay readable.
_MIN_SUBSTRING_LENGTH = 4
_NUMBER_PATTERN = re.compile(r"\d+(\.\d+)?")


def is_number_or_switch(value: Any) -> bool:
    """Return whether `value` is a number, None, or a word such as "on" or "false"."""
    is_switch = isinstance(value, str) and value.lower() in _SWITCH_VALUES
    return is_switch or value is None or isinstance(value, Real)


def find_secrets(value: Any) -> list[str]:
    """Return the printed forms of every text and long integer in the option values `value`."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set):
        return [secret for item in value for secret in find_secrets(item)]
    if isinstance(value, Integral):
        digits = str(abs(int(value)))
        return [digits] if len(digits) >= _MIN_SECRET_DIGITS else []
    if is_number_or_switch(value):
        return []
    text = (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
    return [text, repr(text)[1:-1], repr(text.encode(errors="replace"))[2:-1]] if text else []


def redact_text(text: str, secrets: Sequence[str]) -> str:
    """Return `text` with each of `secrets`, in any letter case, replaced by `<hidden>`."""
    patterns = [_create_pattern(secret) for secret in sorted(secrets, key=len, reverse=True)]
    return re.sub("|".join(patterns), "<hidden>", text, flags=re.IGNORECASE) if patterns else text


def _create_pattern(secret: str) -> str:
    if _NUMBER_PATTERN.fullmatch(secret):
        # The same digits inside another number are a coincidence, and logs are full of numbers.
        return rf"(?<!\d)(?<!\d\.){re.escape(secret)}(?!\d|\.0*[1-9])"
    if len(secret) >= _MIN_SUBSTRING_LENGTH:
        return re.escape(secret)
    return rf"(?<!\w){re.escape(secret)}(?!\w)"


class RedactingWriter(io.TextIOBase):
    """Copies text to `streams` by whole lines, so that no secret is split between two writes."""

    def __init__(self, streams: Sequence[TextIO], secrets: Sequence[str]) -> None:
        self._streams, self._partial_line = list(streams), ""
        lines = (line.strip() for secret in secrets for line in secret.splitlines())
        self._secrets = list(filter(None, lines))

    def write(self, text: str) -> int:
        """Write the lines that `text` completes."""
        lines, separator, self._partial_line = (self._partial_line + text).rpartition("\n")
        if separator:
            redacted_text = redact_text(lines + separator, self._secrets)
            for stream in self._streams:
                stream.write(redacted_text)
                stream.flush()
        return len(text)

    def close(self) -> None:
        """Write an incomplete last line, and discard later text. The streams stay open."""
        if self._partial_line:
            self.write("\n")
        self._streams = []


def redact_exception(error: Exception, secrets: Sequence[str]) -> Exception:
    """Return `error`, or a redacted copy without a chain if it or its chain quotes a secret."""
    if all(redact_text(text, secrets) == text for text in _format_chain(error, set())):
        return error
    message = redact_text(str(error), secrets)
    with contextlib.suppress(Exception):  # A solver's exception class may need more arguments.
        return type(error)(message)
    return RuntimeError(f"{type(error).__name__}: {message}")


def _format_chain(error: BaseException | None, visited: set[int]) -> Iterator[str]:
    if error is not None and id(error) not in visited:
        visited.add(id(error))
        yield f"{error} {error!r} {getattr(error, '__notes__', '')}"
        yield from _format_chain(error.__cause__, visited)
        yield from _format_chain(error.__context__, visited)
