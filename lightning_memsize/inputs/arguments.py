"""Trainer-style options, read as people type them."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TypeVar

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
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name}={value!r} must be a whole number, 1 or more.")
    return int(value)


def count_devices(devices: int | str | Sequence[int]) -> int:
    """How many devices `Trainer(devices=...)` would use."""
    if isinstance(devices, str):
        text = devices.strip().lower()
        if "," in text:
            devices = [int(index) for index in text.split(",") if index.strip().isdigit()]
        elif text == "auto" or text.lstrip("-").isdigit():
            devices = -1 if text == "auto" else int(text)
    if isinstance(devices, list | tuple | range) and devices:
        return len(devices)
    if devices == -1:
        return max(torch.cuda.device_count(), 1)
    return positive_integer(devices, "devices")
