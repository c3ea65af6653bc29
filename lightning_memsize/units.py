"""This module reads and writes sizes as people do. Everywhere else a size is an integer number of bytes."""

import numbers
import re
from dataclasses import dataclass
from typing import cast

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
TIB = 1 << 40
FP32_BYTES = 4

# A lone letter is binary, as in Slurm's --mem, docker's --memory and ulimit.
_BYTES_PER_UNIT = {
    "b": 1, "byte": 1, "bytes": 1,
    "k": KIB, "ki": KIB, "kib": KIB, "kb": 10**3,
    "m": MIB, "mi": MIB, "mib": MIB, "mb": 10**6,
    "g": GIB, "gi": GIB, "gib": GIB, "gb": 10**9,
    "t": TIB, "ti": TIB, "tib": TIB, "tb": 10**12,
}  # fmt: skip
_SIZE_PATTERN = re.compile(
    r"""
    \+?
    (?P<number>
        (?: \d[\d_,]*\.?\d* | \.\d+ )  # 20, 1.5, 24,576, 1_000 or .5
        (?: e[+-]?\d+ )?
    )
    \s*
    (?P<unit> [a-z]* | % )
    """,
    re.VERBOSE,
)
_THOUSANDS_PATTERN = re.compile(r"\d{1,3}(,\d{3})+(\.\d*)?")
_HINT = 'Give a size such as "20GiB", "20 GB" or 2e10 (bytes), or a share of the device such as "90%".'

# No GPU's size in GB or MiB reaches this, so a text without a unit can only mean bytes from here up.
_SMALLEST_BYTES_AS_TEXT = 1_000_000
# A Python number is documented to mean bytes, so only one that looks like gigabytes or a share is refused.
_SMALLEST_BYTES_AS_NUMBER = 1024
# A number from here up is refused as not finite.
_TOO_LARGE = 2**80


@dataclass(frozen=True)
class Share:
    """A budget given as a fraction of the device's memory."""

    fraction: float


Budget = int | Share
"""The memory that a run may use: a number of bytes, or a share of the device."""


def parse_budget(value: object, name: str = "budget") -> Budget:
    """Read a size or a percentage, refusing anything that could mean two things. Errors call the value `name`."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(f"{name}={value!r} is not a size. {_HINT}")
    if isinstance(value, str):
        number, unit = _number_and_unit(value, name)
        smallest_without_unit = _SMALLEST_BYTES_AS_TEXT
    else:
        number = cast(float, value)
        unit = None
        smallest_without_unit = _SMALLEST_BYTES_AS_NUMBER

    if not 0 < number < _TOO_LARGE:  # Written so, the test also refuses NaN.
        raise ValueError(f"{name}={value!r} must be a finite size above zero. {_HINT}")
    if unit == "%":
        if number > 100:
            raise ValueError(f'{name}={value!r} is more than the whole device. Use at most "100%", or "20GiB".')
        return Share(number / 100)
    if unit is None:
        if number < smallest_without_unit:
            raise ValueError(f"{name}={value!r} is ambiguous without a unit. Write {_possible_meanings(number)}.")
        unit = "bytes"

    size_bytes = round(number * _BYTES_PER_UNIT[unit])
    if size_bytes < 1:
        raise ValueError(f"{name}={value!r} is less than one byte. {_HINT}")
    return size_bytes


def parse_size(value: object, name: str) -> int:
    """Read a size in bytes as `parse_budget` does, but refuse a percentage."""
    size = parse_budget(value, name)
    if isinstance(size, Share):
        raise ValueError(f'{name}={value!r} must be an absolute size, such as "24GiB".')
    return size


def _number_and_unit(text: str, name: str) -> tuple[float, str | None]:
    """Split a text into its number and its unit, which is "%", a key of `_BYTES_PER_UNIT`, or None if it has none."""
    match = _SIZE_PATTERN.fullmatch(text.strip().lower())
    if match is None or match["unit"] not in {*_BYTES_PER_UNIT, "", "%"}:
        raise ValueError(f"{name}={text!r} is not a size. {_HINT}")
    digits = match["number"].replace("_", "")
    unit = match["unit"] or None
    if "," in digits and not _commas_separate_thousands(digits, unit):
        raise ValueError(f'{name}={text!r} has an ambiguous comma. Use a point for decimals, as in "1.5GiB".')
    return float(digits.replace(",", "")), unit


def _commas_separate_thousands(digits: str, unit: str | None) -> bool:
    """Return whether the commas in a number can only separate thousands, and not be a decimal comma."""
    if not _THOUSANDS_PATTERN.fullmatch(digits):
        return False
    if digits.count(",") > 1 or "." in digits:
        return True
    # "1,500 GB" is 1.5 GB in half of the world, but "24,576 MiB" is not plausibly 24.576 MiB.
    return unit in _BYTES_PER_UNIT and _BYTES_PER_UNIT[unit] < _BYTES_PER_UNIT["gb"]


def _possible_meanings(number: float) -> str:
    """Return the ways to write what a number without a unit may have meant, as the end of a sentence."""
    if number <= 1:
        return f'"{number * 100:g}%" for a share of the device, or "{number:g}GiB" for a size'
    sizes = f'"{number:g}GiB", "{number:g}MiB" or "{number:g}B"'
    if number <= 100:
        return f'{sizes}, or "{number:g}%"'
    return sizes


def format_bytes(size_bytes: float) -> str:
    """Return a size in binary units with at least three significant digits, such as ``27.1 GiB``, or in whole bytes."""
    for unit, unit_bytes in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        # A unit starts a little below its own size, where the next smaller unit would be rounded to 1024.
        if abs(size_bytes) >= unit_bytes - unit_bytes // 2048:
            value = size_bytes / unit_bytes
            return f"{value:.{_decimals_for(value)}f} {unit}"
    return f"{size_bytes:.0f} B"


def _decimals_for(value: float) -> int:
    """Return how many decimals give a value three significant digits once it is rounded."""
    if abs(value) >= 99.95:
        return 0
    if abs(value) >= 9.995:
        return 1
    return 2


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple
