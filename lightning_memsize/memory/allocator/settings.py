"""The allocator's settings, read as torch reads them (c10/core/AllocatorConfig.cpp)."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from lightning_memsize.units import MIB

# kRoundUpPowerOfTwoIntervals: one for each power of two from 1 MiB to 64 GiB.
_INTERVALS = 16
_OPTION = re.compile(r"(\w+):(\[[^\]]*\]|[^,\[\]]+)(?:,|$)")
_OLD_NAME, _HIP_NAME, _NEW_NAME = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
# These are about host memory, locks, graphs or error messages, so device memory is the same with them.
_IRRELEVANT = ("pinned_", "release_lock_on_", "graph_capture_", "throw_on_")


@dataclass(frozen=True)
class Settings:
    expandable_segments: bool = False
    large_segment_bytes: int = 20 * MIB
    max_split_bytes: int | None = None
    max_non_split_rounding_bytes: int | None = None
    """Left out, it is `large_segment_bytes`."""
    divisions: tuple[int, ...] = ()
    """`roundup_power2_divisions` for each interval, or nothing when it is off."""
    memory_fraction: float = 1.0
    notes: tuple[str, ...] = ()


def config_from(
    environment: Mapping[str, str], torch_version: tuple[int, int], *, rocm: bool = False
) -> tuple[str, list[str]]:
    """The settings string that this release of torch obeys, and notes on variables that do not act as they seem to."""
    notes = []
    # In the order of c10/cuda/CUDAAllocatorConfig.h.
    known = [_OLD_NAME, _HIP_NAME, _NEW_NAME] if rocm else [_OLD_NAME, _NEW_NAME]
    # 2.9 knows the new name, but its CUDA allocator does not act on it (pytorch/pytorch#183387).
    names = known if torch_version >= (2, 10) else known[:-1]
    obeyed = next((name for name in names if name in environment), None)
    config = environment[obeyed] if obeyed else ""
    for name in known:
        if environment.get(name, config) not in (config, ""):
            reason = f"{obeyed} takes precedence" if obeyed else f"this torch needs {_OLD_NAME}"
            notes.append(f"{name} is not applied, because {reason}.")
    if environment.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
        notes.append(_voided("PYTORCH_NO_CUDA_MEMORY_CACHING"))
    return config, notes


def parse_settings(config: str) -> Settings:
    """Read ``key:value,key:value``. What is not understood or not modelled becomes a note."""
    settings = Settings()
    text = "".join(config.split())
    position = 0
    while position < len(text):
        option = _OPTION.match(text, position)
        if option is None:
            return _noted(settings, _unreadable(text[position:]))
        try:
            settings = _apply(settings, option[1], option[2])
        except ValueError:
            settings = _noted(settings, _unreadable(f"{option[1]}:{option[2]}"))
        position = option.end()
    return settings


def _apply(settings: Settings, key: str, value: str) -> Settings:
    match key:
        case "expandable_segments":
            return replace(settings, expandable_segments=bool(("False", "True").index(value)))
        case "large_segment_size_mb":
            return replace(settings, large_segment_bytes=_megabytes(value, 11 * MIB))
        case "max_split_size_mb":
            return replace(settings, max_split_bytes=_megabytes(value, settings.large_segment_bytes))
        case "max_non_split_rounding_mb":
            return replace(settings, max_non_split_rounding_bytes=_megabytes(value, settings.large_segment_bytes))
        case "roundup_power2_divisions":
            return replace(settings, divisions=_divisions(value))
        case "per_process_memory_fraction" if 0 <= float(value) <= 1:
            return replace(settings, memory_fraction=float(value))
        case "garbage_collection_threshold":
            return _noted(
                settings,
                "garbage_collection_threshold is not modelled: under a memory fraction, reserved memory may be lower.",
            )
        case "backend":
            return settings if value == "native" else _noted(settings, _voided(f"backend:{value}"))
    if key.startswith(_IRRELEVANT):
        return settings
    raise ValueError(key)


def _megabytes(value: str, least_bytes: int) -> int:
    # torch uses std::stoull, which stops at the first other character: "128MB" is 128.
    digits = re.match(r"\d+", value)
    if digits is None or int(digits[0]) * MIB < least_bytes:
        raise ValueError(value)
    return int(digits[0]) * MIB


def _divisions(value: str) -> tuple[int, ...]:
    """One count for all sizes, or a list such as ``[256:1,512:2,>:4]`` whose keys are in MiB."""
    if not value.startswith("["):
        return (_power_of_two(value),) * _INTERVALS
    divisions = [0] * _INTERVALS
    last = None
    for item in value[1:-1].split(","):
        boundary, text = item.split(":")
        count = 0 if text == "0" else _power_of_two(text)
        if boundary == ">":
            start, stop = (last or 0) + 1, _INTERVALS
        else:
            index = min(_power_of_two(boundary).bit_length() - 1, _INTERVALS - 1)
            start, stop = (0 if last is None else index), index + 1
            last = index
        divisions[start:stop] = [count] * (stop - start)
    return tuple(divisions)


def _power_of_two(text: str) -> int:
    number = int(text)
    if number < 1 or number.bit_count() != 1:
        raise ValueError(text)
    return number


def _noted(settings: Settings, note: str) -> Settings:
    return replace(settings, notes=(*settings.notes, note))


def _unreadable(option: str) -> str:
    return f"The allocator setting {option!r} was not understood and is left out; torch may refuse it too."


def _voided(setting: str) -> str:
    return f"{setting} replaces the caching allocator, so reserved and required memory, which assume it, may be off."
