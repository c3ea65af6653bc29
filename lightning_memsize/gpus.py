"""Cards that can be planned for by name, and `GPU` for describing any other."""

import difflib
import numbers
import re
from dataclasses import dataclass
from typing import NamedTuple

from lightning_memsize.records.target import GpuSpec
from lightning_memsize.units import MIB, parse_size

_EXAMPLE = 'GPU("RTX 4080 Laptop", memory="11.6GiB", capability="8.9")'
# A few scratch buffers grow with the count, so an unknown one is taken as that of the largest listed card.
_ASSUMED_MULTIPROCESSORS = 188
_OTHER_ACCELERATORS = re.compile(r"(xla|tpu|xpu|hpu|npu|ipu|mtia)(:\d+)?")


@dataclass(frozen=True)
class GPU:
    """A card that is not in the table, to pass as ``device=``.

    Args:
        name: What reports call it.
        memory: Its total memory as torch reports it, such as "23.6GiB" or a number of bytes.
        capability: Its CUDA compute capability, as "8.6" or (8, 6).
        multiprocessors: Its number of streaming multiprocessors. Left out, a large card's is assumed.
    """

    name: str
    memory: int | str
    capability: tuple[int, int] | str | float
    multiprocessors: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise ValueError(f"name={self.name!r} must be some text, as in {_EXAMPLE}.")
        if self.multiprocessors is not None and not (_is_integer(self.multiprocessors) and self.multiprocessors > 0):
            raise ValueError(f"multiprocessors={self.multiprocessors!r} must be a whole number above zero, or None.")
        gpu = spec_of(self)
        if gpu.total_bytes < MIB:
            raise ValueError(f'memory={self.memory!r} is read as bytes. Give a unit, as in "{self.memory}MiB".')
        # Two spellings of one card then compare and hash alike.
        object.__setattr__(self, "memory", gpu.total_bytes)
        object.__setattr__(self, "capability", gpu.capability)


def spec_of(gpu: GPU) -> GpuSpec:
    return GpuSpec(
        gpu.name.strip(),
        parse_size(gpu.memory, "memory"),
        _capability(gpu.capability),
        int(gpu.multiprocessors or _ASSUMED_MULTIPROCESSORS),
    )


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _capability(value: object) -> tuple[int, int]:
    text = ".".join(map(str, value)) if isinstance(value, tuple | list) else str(value).strip().lower()
    match = re.fullmatch(r"([1-9]\d?)\.(\d)", text) or re.fullmatch(r"sm_?([1-9]\d?)(\d)a?", text)
    if match is None:
        raise ValueError(
            f'capability={value!r} is not a compute capability. Write "8.6" or (8, 6), '
            "as torch.cuda.get_device_capability() gives it."
        )
    return int(match[1]), int(match[2])


class _Listing(NamedTuple):
    """A card and the ways to write its name. Patterns are in lower case, with no separators."""

    name: str
    model: str
    gigabytes: int
    total_mib: int
    capability: tuple[int, int]
    multiprocessors: int
    variants: str = ""
    """The other words that may follow the model and still mean this card."""
    needs: str = ""
    """What must follow it to tell it from its siblings."""

    @property
    def gpu(self) -> GpuSpec:
        return GpuSpec(self.name, self.total_mib * MIB, self.capability, self.multiprocessors)


# Totals are the low end of what torch reports across drivers. tests/benchmarks/card_sources.md has the sources.
# A name that several listings accept means the first.
_TABLE = (
    _Listing("P100", "p100", 16, 16280, (6, 0), 56, "sxm2?|pcie"),
    _Listing("T4", "t4", 16, 14930, (7, 5), 40),
    _Listing("V100-16GB", "v100", 16, 16130, (7, 0), 80, "sxm2?|pcie"),
    _Listing("V100-32GB", "v100", 32, 32494, (7, 0), 80, "sxm[23]?|pcie", needs="32g"),
    _Listing("A10", "a10", 24, 22513, (8, 6), 72, "pcie"),
    _Listing("A10G", "a10g", 24, 22587, (8, 6), 80),
    _Listing("A40", "a40", 48, 45416, (8, 6), 84, "pcie"),
    _Listing("A100-40GB", "a100", 40, 40326, (8, 0), 108, "sxm4?|pcie", needs="40g"),
    _Listing("A100-80GB", "a100", 80, 81038, (8, 0), 108, "sxm4?|pcie", needs="80g"),
    _Listing("A800-80GB", "a800", 80, 81038, (8, 0), 108, "sxm4?|pcie", needs="80g"),
    _Listing("L4", "l4", 24, 22563, (8, 9), 58),
    _Listing("L20", "l20", 48, 45457, (8, 9), 92),
    _Listing("L40", "l40", 48, 45468, (8, 9), 142),
    _Listing("L40S", "l40s", 48, 45468, (8, 9), 142),
    _Listing("H20", "h20", 96, 97285, (9, 0), 78),
    _Listing("H100", "h100", 80, 80994, (9, 0), 132, "sxm5?|hbm3"),
    _Listing("H100 PCIe", "h100", 80, 81049, (9, 0), 114, "pcie", needs="pcie"),
    _Listing("H100 NVL", "h100", 94, 95320, (9, 0), 132, "nvl", needs="nvl|94g"),
    _Listing("H800", "h800", 80, 80994, (9, 0), 132, "sxm5?|hbm3"),
    _Listing("H200", "h200", 141, 143156, (9, 0), 132, "sxm5?|hbm3e"),
    _Listing("H200 NVL", "h200", 141, 143156, (9, 0), 132, "nvl", needs="nvl"),
    _Listing("GH200", "gh200", 96, 96768, (9, 0), 132, "480gb|hbm3"),
    _Listing("B200", "b200", 180, 182631, (10, 0), 148, "sxm6?|hbm3e"),
    _Listing("GB200", "gb200", 186, 188728, (10, 0), 152, "hbm3e"),
    _Listing("B300", "b300", 288, 274113, (10, 3), 148, "sxm6?|ac|hbm3e"),
    _Listing("RTX A4000", "(rtx)?a4000", 16, 15974, (8, 6), 48),
    _Listing("RTX A5000", "(rtx)?a5000", 24, 24114, (8, 6), 64),
    _Listing("RTX A6000", "(rtx)?a6000", 48, 48532, (8, 6), 84),
    _Listing("RTX 6000 Ada", "(rtx)?6000ada", 48, 48537, (8, 9), 142, "generation"),
    _Listing("RTX PRO 6000", "(rtx)?pro6000", 96, 97247, (12, 0), 188, "blackwell|maxq|server|workstation|edition"),
    _Listing("GTX 1650", "(gtx)?1650", 4, 3716, (7, 5), 14),
    _Listing("RTX 2080 Ti", "(rtx)?2080ti", 11, 10825, (7, 5), 68),
    _Listing("RTX 3060", "(rtx)?3060", 12, 11931, (8, 6), 28),
    _Listing("RTX 3060 Ti", "(rtx)?3060ti", 8, 7834, (8, 6), 38),
    _Listing("RTX 3070", "(rtx)?3070", 8, 7834, (8, 6), 46),
    _Listing("RTX 3070 Ti", "(rtx)?3070ti", 8, 7840, (8, 6), 48),
    _Listing("RTX 3080 Ti", "(rtx)?3080ti", 12, 11931, (8, 6), 80),
    _Listing("RTX 3080-10GB", "(rtx)?3080", 10, 9866, (8, 6), 68, needs="10g"),
    _Listing("RTX 3080-12GB", "(rtx)?3080", 12, 11931, (8, 6), 70, needs="12g"),
    _Listing("RTX 3090", "(rtx)?3090", 24, 24259, (8, 6), 82),
    _Listing("RTX 3090 Ti", "(rtx)?3090ti", 24, 24114, (8, 6), 84),
    _Listing("RTX 4060", "(rtx)?4060", 8, 7808, (8, 9), 24),
    _Listing("RTX 4060 Ti-8GB", "(rtx)?4060ti", 8, 7806, (8, 9), 34, needs="8g"),
    _Listing("RTX 4060 Ti-16GB", "(rtx)?4060ti", 16, 15944, (8, 9), 34, needs="16g"),
    _Listing("RTX 4070", "(rtx)?4070", 12, 11866, (8, 9), 46),
    _Listing("RTX 4070 SUPER", "(rtx)?4070super", 12, 11866, (8, 9), 56),
    _Listing("RTX 4070 Ti", "(rtx)?4070ti", 12, 11866, (8, 9), 60),
    _Listing("RTX 4070 Ti SUPER", "(rtx)?4070tisuper", 16, 15928, (8, 9), 66),
    _Listing("RTX 4080", "(rtx)?4080", 16, 15938, (8, 9), 76),
    _Listing("RTX 4080 SUPER", "(rtx)?4080super", 16, 15937, (8, 9), 80),
    _Listing("RTX 4090", "(rtx)?4090", 24, 24111, (8, 9), 128),
    _Listing("RTX 5060", "(rtx)?5060", 8, 7705, (12, 0), 30),
    _Listing("RTX 5060 Ti-8GB", "(rtx)?5060ti", 8, 7705, (12, 0), 36, needs="8g"),
    _Listing("RTX 5060 Ti-16GB", "(rtx)?5060ti", 16, 15825, (12, 0), 36, needs="16g"),
    _Listing("RTX 5070", "(rtx)?5070", 12, 11725, (12, 0), 48),
    _Listing("RTX 5070 Ti", "(rtx)?5070ti", 16, 15808, (12, 0), 70),
    _Listing("RTX 5080", "(rtx)?5080", 16, 15808, (12, 0), 84),
    _Listing("RTX 5090", "(rtx)?5090", 32, 32102, (12, 0), 170),
)
KNOWN_GPUS = tuple(listing.gpu for listing in _TABLE)


def find_gpu(name: str) -> GpuSpec | None:
    """The one listed card that this name means. Every word must be accounted for, so a near miss is no match."""
    return next((each.gpu for each in _listings_like(name) if re.search(each.needs, _squashed(name))), None)


def named_gpu(name: str) -> GpuSpec:
    gpu = find_gpu(name)
    if gpu is not None:
        return gpu
    if siblings := [listing.name for listing in _listings_like(name)]:
        raise ValueError(f"device={name!r} comes in more than one memory size. Say which: {_either(siblings)}.")
    if other := _OTHER_ACCELERATORS.fullmatch(name.strip().lower()):
        raise ValueError(f'device={name!r}: {other[1]} devices are not modelled. Use "cpu", "cuda", "mps" or a GPU.')
    names = {_squashed(gpu.name): gpu.name for gpu in KNOWN_GPUS}
    nearest = _nearest(_squashed(name), names)
    gpus = f"a listed card (the nearest: {_either(nearest)})" if nearest else f"one of {', '.join(names.values())}"
    raise ValueError(
        f'device={name!r} is not a known device. Use "cpu", "cuda", "cuda:1", "mps", {gpus}, '
        f"or describe the card: device=lightning_memsize.{_EXAMPLE}."
    )


def _either(names: list[str]) -> str:
    return " or ".join(f'"{name}"' for name in names)


def _nearest(text: str, names: dict[str, str]) -> list[str]:
    """The cards whose model the name starts with, longest first, and then those that are spelt most like it."""
    starts = [(match.end(), each.name) for each in _TABLE if (match := re.match(each.model, text))]
    by_model = [name for _, name in sorted(starts, key=lambda start: -start[0])]
    by_spelling = [names[close] for close in difflib.get_close_matches(text, names)]
    return list(dict.fromkeys([*by_model, *by_spelling]))[:3]


def _listings_like(name: str) -> list[_Listing]:
    text = _squashed(name)
    return [
        listing
        for listing in _TABLE
        if re.fullmatch(f"{listing.model}({listing.gigabytes}g(i?b)?|{listing.variants})*", text)
    ]


def _squashed(name: str) -> str:
    return re.sub("^(nvidia|geforce|tesla)*", "", re.sub(r"[\W_]", "", name.lower()))


def cache_bytes_of(gpu: GpuSpec) -> int:
    """The size of its L2 cache, from NVIDIA's papers on each architecture. Autotuning allocates that much."""
    if gpu.capability == (8, 9):
        sizes = ((142, 96), (128, 72), (76, 64), (0, 48))
        return MIB * next(size for fewest, size in sizes if gpu.multiprocessors >= fewest)
    return MIB * {(7, 0): 6, (7, 5): 6, (8, 0): 40, (8, 6): 6, (9, 0): 50}.get(gpu.capability, 128)


def threads_per_multiprocessor(gpu: GpuSpec) -> int:
    """From the table of compute capabilities in the CUDA programming guide."""
    if gpu.capability == (7, 5):
        return 1024
    return 1536 if (8, 6) <= gpu.capability <= (8, 9) or gpu.capability >= (11, 0) else 2048
