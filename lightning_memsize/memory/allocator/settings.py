"""The allocator's settings, read as torch reads them (c10/core/AllocatorConfig.cpp)."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from lightning_memsize.units import MIB

_CUDA_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
_HIP_VARIABLE = "PYTORCH_HIP_ALLOC_CONF"
_GENERIC_VARIABLE = "PYTORCH_ALLOC_CONF"
_NO_CACHING_VARIABLE = "PYTORCH_NO_CUDA_MEMORY_CACHING"

# kRoundUpPowerOfTwoIntervals: one for each power of two from 1 MiB to 64 GiB.
_INTERVALS = 16
_SMALLEST_LARGE_SEGMENT_BYTES = 11 * MIB
# An option is `key:value`, and only a value in square brackets may contain commas.
_OPTION = re.compile(r"(?P<key>\w+):(?P<value>\[[^\]]*\]|[^,\[\]]+)(?:,|$)")
# Options with these prefixes are about host memory, locks, graphs or error messages, and leave device memory as it is.
_IRRELEVANT_PREFIXES = ("pinned_", "release_lock_on_", "graph_capture_", "throw_on_")


@dataclass(frozen=True)
class AllocatorSettings:
    """The options of ``PYTORCH_CUDA_ALLOC_CONF`` that device memory depends on, with torch's defaults."""

    expandable_segments: bool = False
    large_segment_bytes: int = 20 * MIB
    max_split_bytes: int | None = None
    """The size from which chunks are not split, or None if there is no such size."""
    max_non_split_rounding_bytes: int | None = None
    """How much of an unsplit chunk a request may leave unused. None stands for `large_segment_bytes`."""
    divisions: tuple[int, ...] = ()
    """The value of `roundup_power2_divisions` for each interval. The tuple is empty when that option is off."""
    memory_fraction: float = 1.0
    notes: tuple[str, ...] = ()
    """Sentences for the report, on options that were not understood or are not modelled."""


def config_from(
    environment: Mapping[str, str], torch_version: tuple[int, int], *, rocm: bool = False
) -> tuple[str, list[str]]:
    """Return the settings string that this release of torch obeys, and notes on variables that may mislead the user."""
    # The first that is set wins. The order is that of c10/cuda/CUDAAllocatorConfig.h.
    variables = [_CUDA_VARIABLE]
    if rocm:
        variables.append(_HIP_VARIABLE)
    variables.append(_GENERIC_VARIABLE)

    effective = [variable for variable in variables if variable in environment]
    # 2.9 knows the generic variable, but its CUDA allocator does not act on it (pytorch/pytorch#183387).
    if torch_version < (2, 10) and _GENERIC_VARIABLE in effective:
        effective.remove(_GENERIC_VARIABLE)
    if effective:
        config = environment[effective[0]]
        reason = f"{effective[0]} takes precedence"
    else:
        config = ""
        reason = f"this torch needs {_CUDA_VARIABLE}"

    notes = []
    for variable in variables:
        value = environment.get(variable)
        if value and value != config:
            notes.append(f"{variable} is not applied, because {reason}.")
    if environment.get(_NO_CACHING_VARIABLE, "0") != "0":
        notes.append(_other_allocator_note(_NO_CACHING_VARIABLE))
    return config, notes


def parse_settings(config: str) -> AllocatorSettings:
    """Read a string of the form ``key:value,key:value``. What is not understood or not modelled becomes a note."""
    settings = AllocatorSettings()
    text = "".join(config.split())
    position = 0
    while position < len(text):
        option = _OPTION.match(text, position)
        if option is None:
            return _with_note(settings, _unreadable_note(text[position:]))
        key = option["key"]
        value = option["value"]
        try:
            settings = _with_option(settings, key, value)
        except ValueError:
            settings = _with_note(settings, _unreadable_note(f"{key}:{value}"))
        position = option.end()
    return settings


def _with_option(settings: AllocatorSettings, key: str, value: str) -> AllocatorSettings:
    """Return the settings with one option applied. Raise ValueError if the key is unknown or the value is invalid."""
    match key:
        case "expandable_segments":
            return replace(settings, expandable_segments=_parse_bool(value))
        case "large_segment_size_mb":
            size_bytes = _parse_mebibytes(value, least_bytes=_SMALLEST_LARGE_SEGMENT_BYTES)
            return replace(settings, large_segment_bytes=size_bytes)
        case "max_split_size_mb":
            size_bytes = _parse_mebibytes(value, least_bytes=settings.large_segment_bytes)
            return replace(settings, max_split_bytes=size_bytes)
        case "max_non_split_rounding_mb":
            size_bytes = _parse_mebibytes(value, least_bytes=settings.large_segment_bytes)
            return replace(settings, max_non_split_rounding_bytes=size_bytes)
        case "roundup_power2_divisions":
            return replace(settings, divisions=_parse_divisions(value))
        case "per_process_memory_fraction":
            return replace(settings, memory_fraction=_parse_fraction(value))
        case "garbage_collection_threshold":
            return _with_note(
                settings,
                "garbage_collection_threshold is not modelled: under a memory fraction, reserved memory may be lower.",
            )
        case "backend":
            if value == "native":
                return settings
            return _with_note(settings, _other_allocator_note(f"backend:{value}"))
    if key.startswith(_IRRELEVANT_PREFIXES):
        return settings
    raise ValueError(key)


def _parse_bool(text: str) -> bool:
    if text not in ("False", "True"):
        raise ValueError(text)
    return text == "True"


def _parse_fraction(text: str) -> float:
    fraction = float(text)
    if not 0 <= fraction <= 1:
        raise ValueError(text)
    return fraction


def _parse_mebibytes(text: str, least_bytes: int) -> int:
    """Return the bytes in a size that is written in MiB."""
    # torch uses std::stoull, which stops at the first character that is no digit: "128MB" is 128.
    digits = re.match(r"\d+", text)
    if digits is None:
        raise ValueError(text)
    size_bytes = int(digits[0]) * MIB
    if size_bytes < least_bytes:
        raise ValueError(text)
    return size_bytes


def _parse_divisions(text: str) -> tuple[int, ...]:
    """Return the number of divisions for each interval.

    The text is one number for all sizes, or a list such as ``[256:1,512:2,>:4]`` whose keys are in MiB. The first entry
    also covers all smaller sizes, and ``>`` covers those above the entry before it.
    """
    if not text.startswith("["):
        return (_parse_power_of_two(text),) * _INTERVALS
    divisions = [0] * _INTERVALS
    previous_interval = None
    for entry in text[1:-1].split(","):
        size_text, count_text = entry.split(":")
        division_count = 0 if count_text == "0" else _parse_power_of_two(count_text)
        if size_text == ">":
            first = 1 if previous_interval is None else previous_interval + 1
            last = _INTERVALS - 1
        else:
            power = _parse_power_of_two(size_text).bit_length() - 1
            last = min(power, _INTERVALS - 1)
            first = 0 if previous_interval is None else last
            previous_interval = last
        for interval in range(first, last + 1):
            divisions[interval] = division_count
    return tuple(divisions)


def _parse_power_of_two(text: str) -> int:
    number = int(text)
    if number < 1 or number.bit_count() != 1:
        raise ValueError(text)
    return number


def _with_note(settings: AllocatorSettings, note: str) -> AllocatorSettings:
    return replace(settings, notes=(*settings.notes, note))


def _unreadable_note(option: str) -> str:
    return f"The allocator setting {option!r} was not understood and is left out; torch may refuse it too."


def _other_allocator_note(setting: str) -> str:
    return f"{setting} replaces the caching allocator, so reserved and required memory, which assume it, may be off."
