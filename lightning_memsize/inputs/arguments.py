"""This module reads and checks options, in the forms in which people type them for Lightning's Trainer."""

import numbers
import re
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

_PRECISIONS = ("32-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true", "64-true")
# The short forms that Trainer takes (lightning/fabric/plugins/precision/precision.py).
_SHORT_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed", "none": "32-true"}
# What Trainer takes for all the devices that there are.
_ALL_DEVICES = -1
# "auto", "-1", a number of devices, or their indices with commas, as in "0,2" and "1,".
_DEVICES_TEXT = re.compile(r"\s*(auto|-1|\d+(\s*,\s*\d*)*)\s*")

_Choice = TypeVar("_Choice", bound=str)


def parse_choice(value: object, name: str, choices: Sequence[_Choice]) -> _Choice:
    """Return the choice that the option `name` is set to, in any case and with underscores or spaces for hyphens."""
    # `str` would give the name of a member of a string enum, and not its text.
    text = value if isinstance(value, str) else str(value)
    text = text.strip().lower().replace("_", "-").replace(" ", "-")
    for choice in choices:
        if text == choice:
            return choice
    listed_choices = ", ".join(repr(choice) for choice in choices)
    raise ValueError(f"{name}={value!r} is not one of {listed_choices}.")


def parse_precision(value: object) -> str:
    """Return the full name of a precision, such as "16-mixed" for 16."""
    text = str(value).strip().lower()
    if text in _SHORT_PRECISIONS:
        return _SHORT_PRECISIONS[text]
    return parse_choice(value, "precision", _PRECISIONS)


def positive_integer(value: object, name: str) -> int:
    """Return the option `name` as an int, or raise ValueError unless it is a whole number from 1 on."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if 1 <= number <= sys.maxsize:
            return number
    raise ValueError(f"{name}={value!r} must be a whole number, 1 or more.")


def device_indices(devices: Any) -> Sequence[int]:
    """Return the indices of the devices that `Trainer(devices=...)` names, or none if it asks for all there are."""
    if isinstance(devices, str) and _DEVICES_TEXT.fullmatch(devices.lower()):
        devices = _parse_devices(devices)
    if isinstance(devices, list | tuple | range) and devices:
        return devices
    if devices == _ALL_DEVICES:
        return ()
    return range(positive_integer(devices, "devices"))


def _parse_devices(text: str) -> int | list[int]:
    """Return the number or the list of indices that a text of the form `_DEVICES_TEXT` stands for."""
    if text.strip().lower() == "auto":
        return _ALL_DEVICES
    integers = [int(digits) for digits in re.findall(r"-?\d+", text)]
    return integers if "," in text else integers[0]


def count_devices(devices: int | str | Sequence[int]) -> int:
    """Return how many devices `Trainer(devices=...)` would use."""
    if indices := device_indices(devices):
        return len(indices)
    return max(torch.cuda.device_count(), 1)


def check_flags(**flags: object) -> None:
    """Raise TypeError unless each of these options is True or False, or 1 or 0."""
    for name, value in flags.items():
        is_flag = isinstance(value, numbers.Integral) and value in (0, 1)
        if not is_flag:
            raise TypeError(f"{name}={value!r} must be True or False.")


def check_counts(**counts: object) -> None:
    """Raise ValueError unless each of these options is a whole number from 0 on."""
    for name, value in counts.items():
        is_count = isinstance(value, numbers.Integral) and int(value) >= 0
        if not is_count:
            raise ValueError(f"{name}={value!r} must be a whole number, 0 or more.")


def check_seconds(**values: object) -> None:
    """Raise ValueError unless each of these options is a number above zero."""
    for name, value in values.items():
        is_positive = isinstance(value, numbers.Real) and float(value) > 0
        if isinstance(value, bool) or not is_positive:
            raise ValueError(f"{name}={value!r} must be a number of seconds above zero, such as 2.")
