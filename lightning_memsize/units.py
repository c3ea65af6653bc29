"""Sizes as people type and read them. Everywhere else a size is an integer number of bytes."""

import numbers
import re
from dataclasses import dataclass
from typing import cast

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
FP32_BYTES = 4

# A lone letter is binary, as in Slurm's --mem, docker's --memory and ulimit.
_UNITS = {"b": 1, "byte": 1, "bytes": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SIZE = re.compile(r"\+?(?P<number>(?:\d[\d_,]*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(?P<unit>[a-z]*|%)")
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+(\.\d*)?")
_FORMS = 'Give a size such as "20GiB", "20 GB" or 2e10 (bytes), or a share of the device such as "90%".'
# No card's size in GB or MiB reaches this, so a bare number from here up can only mean bytes.
_SMALLEST_BARE_BYTES = 1_000_000
# A Python number is documented to mean bytes, so only the ones that look like gigabytes or a share are refused.
_SMALLEST_INT_BYTES = 1024


@dataclass(frozen=True)
class Share:
    """A budget given as a fraction of the device's memory."""

    fraction: float


Budget = int | Share


def parse_budget(value: object, name: str = "budget") -> Budget:
    """Read a size or a percentage, refusing anything that could mean two things."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(f"{name}={value!r} is not a size. {_FORMS}")
    number, unit = _split(value, name) if isinstance(value, str) else (cast(float, value), "")
    if not 0 < number < 2**80:
        raise ValueError(f"{name}={value!r} must be a finite size above zero. {_FORMS}")
    if unit == "%":
        if number > 100:
            raise ValueError(f'{name}={value!r} is more than the whole device. Use at most "100%", or "20GiB".')
        return Share(number / 100)
    if not unit and number < (_SMALLEST_BARE_BYTES if isinstance(value, str) else _SMALLEST_INT_BYTES):
        raise ValueError(f"{name}={value!r} is ambiguous without a unit. Write {_meanings(number)}.")
    size = round(number * _UNITS[unit or "b"])
    if size < 1:
        raise ValueError(f"{name}={value!r} is less than one byte. {_FORMS}")
    return size


def parse_size(value: object, name: str) -> int:
    """Read an absolute size in bytes."""
    size = parse_budget(value, name)
    if isinstance(size, Share):
        raise ValueError(f'{name}={value!r} must be an absolute size, such as "24GiB".')
    return size


def _split(text: str, name: str) -> tuple[float, str]:
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None or match["unit"] not in {*_UNITS, "", "%"}:
        raise ValueError(f"{name}={text!r} is not a size. {_FORMS}")
    digits, unit = match["number"].replace("_", ""), match["unit"]
    # "1,500 GB" is 1.5 GB in half of the world; "24,576 MiB" is not plausibly 24.576 MiB.
    could_be_decimal = digits.count(",") == 1 and "." not in digits and _UNITS.get(unit, GIB) >= 10**9
    if "," in digits and (could_be_decimal or not _THOUSANDS.fullmatch(digits)):
        raise ValueError(f'{name}={text!r} has an ambiguous comma. Use a point for decimals, as in "1.5GiB".')
    return float(digits.replace(",", "")), unit


def _meanings(number: float) -> str:
    if number <= 1:
        return f'"{number * 100:g}%" for a share of the device, or "{number:g}GiB" for a size'
    return f'"{number:g}GiB", "{number:g}MiB" or "{number:g}B"' + (f', or "{number:g}%"' if number <= 100 else "")


def format_bytes(size_bytes: float) -> str:
    """Three significant digits in binary units: ``27.1 GiB``."""
    for unit, scale in (("TiB", 1 << 40), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if abs(size_bytes) >= scale - scale // 2048:  # Just below it, the next smaller unit would read 1024.
            value = size_bytes / scale
            decimals = 0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
            return f"{value:.{decimals}f} {unit}"
    return f"{size_bytes:.0f} B"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
