"""This module turns dataclasses into JSON data and back, and checks the format version of stored data."""

import functools
import numbers
from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields, is_dataclass
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

_type_hints_of = functools.cache(get_type_hints)


def check_version(data: object, newest: int, what: str) -> None:
    """Raise ValueError unless `data` is a mapping of a format from 1 to `newest`. `what` starts the message."""
    if isinstance(data, Mapping):
        version = data.get("format_version")
        problem = f"its format_version is {version!r}"
    else:
        version = None
        problem = f"it is a {type(data).__name__}"
    if type(version) is not int or version < 1:
        raise ValueError(f"{what} is damaged, or is something else: {problem}, where a dict with one is expected.")
    if version > newest:
        raise ValueError(
            f"{what} was written by a newer release: it has format_version {version}, and this one reads up to "
            f"{newest}. To open it, upgrade lightning-memsize."
        )


def to_plain(value: Any) -> Any:
    """Return a value with its dataclasses and mappings as dicts, and its tuples as lists."""
    if is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return value


def from_plain(kind: Any, value: Any, required: Collection[str], path: str) -> Any:
    """Build a value of the type `kind` from JSON data, or raise ValueError with the `path` of what is wrong.

    The type may be a dataclass, `tuple[X, ...]`, `dict[str, X]`, `X | None`, a `Literal` or a plain class. A field of a
    dataclass may be absent if it has a default and is not `required`. Unknown keys are passed over.
    """
    if type(value) is kind and not is_dataclass(kind):
        return value  # Most values are numbers or text of the very type.
    origin = get_origin(kind)
    arguments = get_args(kind)
    is_dataclass_type = isinstance(kind, type) and is_dataclass(kind)
    if is_dataclass_type and isinstance(value, Mapping):
        return _dataclass_from_plain(kind, value, required, path)
    if origin is tuple and isinstance(value, list | tuple):
        item_type = arguments[0]
        return tuple(from_plain(item_type, item, required, f"{path}[{index}]") for index, item in enumerate(value))
    if origin is dict and isinstance(value, Mapping):
        item_type = arguments[1]
        return {key: from_plain(item_type, item, required, f"{path}[{key!r}]") for key, item in value.items()}
    if origin is UnionType:
        if value is None:
            return None
        return from_plain(arguments[0], value, required, path)

    if origin is Literal:
        is_valid = value in arguments
    elif kind is int:
        # Tools that have only one kind of number write large integers as floats.
        is_valid = isinstance(value, numbers.Real)
    else:
        is_valid = isinstance(value, origin or kind)
    if not is_valid:
        raise ValueError(f"{path} cannot be {value!r:.60}")
    return value


def _dataclass_from_plain(cls: Any, data: Mapping[str, Any], required: Collection[str], path: str) -> Any:
    type_hints = _type_hints_of(cls)
    values = {}
    for field in fields(cls):
        field_path = f"{path}.{field.name}".lstrip(".")
        has_default = field.default is not MISSING or field.default_factory is not MISSING
        if field.name in data:
            values[field.name] = from_plain(type_hints[field.name], data[field.name], required, field_path)
        elif field.name in required or not has_default:
            raise ValueError(f"{field_path} is missing")
    return cls(**values)
