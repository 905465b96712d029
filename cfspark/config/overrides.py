"""Settings by dotted key, such as `lists.n`."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cfspark.errors import InputError

SECTIONS_WITH_DOTTED_KEYS = "spark", "grid"


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` strings. A value that is not valid TOML is plain text.

    Raises:
        InputError: A string has no `=`.
    """
    overrides = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}")
        try:
            overrides[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except ValueError:
            overrides[key.strip()] = text
    return overrides


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested `settings` by dotted key."""
    flat_settings: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat_settings |= flatten_settings(value, f"{prefix}{key}.")
        else:
            flat_settings[prefix + key] = value
    return flat_settings


def apply_override(settings: dict[str, Any], key: str, value: Any) -> None:
    """Set the dotted `key` in nested `settings`. `sources.user` means every source, and `sources.0.user` the first."""
    section, _, inner_key = key.partition(".")
    if not inner_key:
        settings[section] = value
    elif section == "sources":
        sources = settings[section] = list(settings.get(section) or [{}])
        index, _, source_key = inner_key.partition(".")
        if index.isdigit():
            apply_override(sources[int(index)], source_key, value)
        else:
            for source in sources:
                apply_override(source, inner_key, value)
    elif section in SECTIONS_WITH_DOTTED_KEYS:
        settings.setdefault(section, {})[inner_key] = value
    else:
        apply_override(settings.setdefault(section, {}), inner_key, value)


def describe_validation_error(error: Any, valid_keys: Sequence[str]) -> str:
    """Return one of pydantic's errors as a line that names the dotted key, with a suggestion from `valid_keys`."""
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        same_name_keys = [valid_key for valid_key in valid_keys if valid_key.endswith(f".{error['loc'][-1]}")]
        suggestions = difflib.get_close_matches(key, same_name_keys or valid_keys, n=1, cutoff=0.3)
        return f"Unknown setting {key}. Did you mean {suggestions[0]}?" if suggestions else f"Unknown setting {key}."
    if not key and error["type"] == "value_error" and error["msg"].startswith("Value error, Bad setting"):
        return error["msg"].removeprefix("Value error, ")
    setting = key if isinstance(error["input"], dict) else f"{key} = {error['input']!r}"
    return f"Bad setting {setting}".strip() + f": {error['msg'].removeprefix('Value error, ')}"
