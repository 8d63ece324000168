"""Redaction of credentials from the settings, messages and logs of a saved run."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from pyomo_subset.runtime.redaction import find_secrets, is_number_or_switch, redact_text

_REDACTED_VALUE = "hidden"
_CREDENTIAL_NAME_PATTERN = re.compile(
    "secret|passw|pwd|token|access|key|licen[cs]e|credential|auth", re.IGNORECASE
)


def redact_settings(settings: Mapping[str, Any], are_accepted: bool) -> dict[str, Any]:
    """Return `settings` with every value that may be a credential replaced by "hidden".

    In `solver_options`, only numbers and booleans are kept, and only if `are_accepted`, that is, a
    known solver validated them. Other settings are classified by name.
    """
    redacted_settings = {}
    for name, value in settings.items():
        if name == "solver_options" and isinstance(value, Mapping):
            hidden_options = _find_hidden_options(value, are_accepted)
            value = {**value, **dict.fromkeys(hidden_options, _REDACTED_VALUE)}
        if _is_sensitive(name, value):
            value = _REDACTED_VALUE
        redacted_settings[name] = (
            redact_settings(value, are_accepted) if isinstance(value, Mapping) else value
        )
    return redacted_settings


def find_setting_secrets(settings: Mapping[str, Any], are_accepted: bool = False) -> list[str]:
    """Return the string representations of the values that `redact_settings` hides."""
    secrets = []
    for name, value in settings.items():
        if name == "solver_options" and isinstance(value, Mapping):
            secrets += find_secrets(_find_hidden_options(value, are_accepted))
        elif _is_sensitive(name, value):
            secrets += find_secrets(value)
        elif isinstance(value, Mapping):
            secrets += find_setting_secrets(value, are_accepted)
    return secrets


def redact_logs(
    files: Mapping[str, Any], settings: Mapping[str, Any], are_accepted: bool
) -> dict[str, Any]:
    """Return a run's `files` with no value in its logs that `redact_settings` hides.

    A solver may echo an option truncated or reformatted, so the lines that name a hidden option
    are removed too. Other output may hold any part of a secret, so it is omitted whole.
    """
    solver_log, output_log = files["solver_log"], files["output_log"]
    options = settings.get("solver_options")
    for name in _find_hidden_options(options, are_accepted) if isinstance(options, Mapping) else ():
        pattern = rf"(?im)^.*(?<![^\W_]){re.escape(str(name))}(?!\w).*$"
        solver_log = re.sub(pattern, "[a line that names a hidden option is omitted]", solver_log)
    secrets = find_setting_secrets(settings, are_accepted)
    if secrets and output_log:
        output_log = "[omitted, because a setting may be a credential]\n"
    return {**files, "solver_log": redact_text(solver_log, secrets), "output_log": output_log}


def redact_json(value: Any, secrets: list[str]) -> Any:
    """Return a JSON value with `secrets` removed from each of its strings."""
    if isinstance(value, dict):
        return {name: redact_json(item, secrets) for name, item in value.items()}
    if isinstance(value, list):
        return [redact_json(item, secrets) for item in value]
    return redact_text(value, secrets) if isinstance(value, str) else value


def is_credential_name(name: Any) -> bool:
    """Return whether the name of a setting or an option suggests a credential."""
    return bool(_CREDENTIAL_NAME_PATTERN.search(str(name)))


def _find_hidden_options(options: Mapping[str, Any], are_accepted: bool) -> dict[str, Any]:
    return {
        name: value
        for name, value in options.items()
        if is_credential_name(name) or not (are_accepted and is_number_or_switch(value))
    }


def _is_sensitive(name: Any, value: Any) -> bool:
    if name == "solver_options":
        return not isinstance(value, Mapping | None)
    return is_credential_name(name)
