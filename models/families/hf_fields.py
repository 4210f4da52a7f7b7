"""Reads single fields of a Hugging Face `config.json`."""

from collections.abc import Mapping
from typing import Any

from lcattn.checks import whole_number

type Fields = Mapping[str, Any]


def read_size(fields: Fields, key: str, default: int | None = None) -> int:
    value = default if fields.get(key) is None else fields[key]
    if value is None:
        raise ValueError(f"the config has no {key}, which is required")
    return whole_number(key, value, 1)


def read_switch(fields: Fields, key: str) -> bool:
    if fields.get(key) not in (None, False, True):
        raise ValueError(f"{key}={fields[key]!r} must be true or false")
    return bool(fields.get(key))


def read_section(config: Fields, key: str) -> dict[str, Any]:
    """A nested object, without its null entries."""
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{key}={section!r} must be an object")
    return {name: value for name, value in section.items() if value is not None}


def refuse_unknown(where: str, fields: Fields, known: tuple[str, ...]) -> None:
    if unknown := sorted(set(fields) - set(known)):
        raise ValueError(f"{where} has {', '.join(unknown)}, which is not supported")


def refuse_other(fields: Fields, key: str, *allowed: Any) -> None:
    """An absent or null field means the first of `allowed`."""
    if fields.get(key) not in (None, *allowed):
        raise ValueError(
            f"{key}={fields[key]!r} is not supported for {fields['model_type']}; use "
            + " or ".join(map(repr, allowed))
        )
