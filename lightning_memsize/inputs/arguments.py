"""Trainer-style options, read as people type them."""

import numbers
import re
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

_PRECISIONS = ("32-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true", "64-true")
# The short forms that Trainer takes (lightning/fabric/plugins/precision/precision.py).
_SHORT_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed", "none": "32-true"}

_Choice = TypeVar("_Choice", bound=str)


def parse_choice(value: object, name: str, choices: Sequence[_Choice]) -> _Choice:
    text = (value if isinstance(value, str) else str(value)).strip().lower().replace("_", "-").replace(" ", "-")
    for choice in choices:
        if text == choice:
            return choice
    raise ValueError(f"{name}={value!r} is not one of {', '.join(map(repr, choices))}.")


def parse_precision(value: object) -> str:
    return _SHORT_PRECISIONS.get(str(value).strip().lower()) or parse_choice(value, "precision", _PRECISIONS)


def positive_integer(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 1 <= int(value) <= sys.maxsize:
        raise ValueError(f"{name}={value!r} must be a whole number, 1 or more.")
    return int(value)


def device_indices(devices: Any) -> Sequence[int]:
    """The devices that `Trainer(devices=...)` names. Empty for "all there are"."""
    if isinstance(devices, str) and re.fullmatch(r"\s*(auto|-1|\d+(\s*,\s*\d*)*)\s*", devices.lower()):
        indices = [int(index) for index in re.findall(r"-?\d+", devices)] or [-1]
        devices = indices if "," in devices else indices[0]
    if isinstance(devices, list | tuple | range) and devices:
        return devices
    return () if devices == -1 else range(positive_integer(devices, "devices"))


def count_devices(devices: int | str | Sequence[int]) -> int:
    """How many devices `Trainer(devices=...)` would use."""
    return len(device_indices(devices)) or max(torch.cuda.device_count(), 1)


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool) and not (isinstance(value, numbers.Integral) and value in (0, 1)):
            raise TypeError(f"{name}={value!r} must be True or False.")


def check_counts(**counts: object) -> None:
    for name, value in counts.items():
        if not isinstance(value, numbers.Integral) or int(value) < 0:
            raise ValueError(f"{name}={value!r} must be a whole number, 0 or more.")


def check_seconds(**values: object) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
            raise ValueError(f"{name}={value!r} must be a number of seconds above zero, such as 2.")
