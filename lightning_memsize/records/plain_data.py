"""Dataclasses as JSON data with a format version, and back."""

import functools
import numbers
from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields, is_dataclass
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

_hints_of = functools.cache(get_type_hints)


def check_version(data: object, newest: int, what: str) -> None:
    """Raise ValueError unless `data` is a mapping of a format from 1 to `newest`. `what` starts the message."""
    version = data.get("format_version") if isinstance(data, Mapping) else None
    if type(version) is not int or version < 1:
        found = f"its format_version is {version!r}" if isinstance(data, Mapping) else f"it is a {type(data).__name__}"
        raise ValueError(f"{what} is damaged, or is something else: {found}, where a dict with one is expected.")
    if version > newest:
        raise ValueError(
            f"{what} was written by a newer release: it has format_version {version}, and this one reads up to "
            f"{newest}. To open it, upgrade lightning-memsize."
        )


def to_plain(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    return [to_plain(item) for item in value] if isinstance(value, list | tuple) else value


def from_plain(kind: Any, value: Any, required: Collection[str], path: str) -> Any:
    """Build a `kind` from JSON data, or raise ValueError with the `path` of what is wrong.

    A field may be absent if it has a default and is not `required`. Unknown keys are passed over.
    """
    origin, inner = get_origin(kind), get_args(kind)
    if is_dataclass(kind) and isinstance(kind, type) and isinstance(value, Mapping):
        hints, values = _hints_of(kind), {}
        for field in fields(kind):
            place = f"{path}.{field.name}".lstrip(".")
            if field.name in value:
                values[field.name] = from_plain(hints[field.name], value[field.name], required, place)
            elif field.name in required or field.default is field.default_factory is MISSING:
                raise ValueError(f"{place} is missing")
        return kind(**values)
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(from_plain(inner[0], item, required, f"{path}[{index}]") for index, item in enumerate(value))
    if origin is dict and isinstance(value, Mapping):
        return {key: from_plain(inner[1], item, required, f"{path}[{key!r}]") for key, item in value.items()}
    if origin is UnionType:  # Only ever `X | None`.
        return None if value is None else from_plain(inner[0], value, required, path)
    # Tools that have only one kind of number write large integers as floats.
    if value in inner if origin is Literal else isinstance(value, numbers.Real if kind is int else origin or kind):
        return value
    raise ValueError(f"{path} cannot be {value!r:.60}")
