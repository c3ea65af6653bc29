"""The GPUs that can be planned for by name, and `GPU` for describing any other."""

import difflib
import numbers
import re
from dataclasses import dataclass
from typing import NamedTuple

from lightning_memsize.records.target import GpuSpec
from lightning_memsize.units import MIB, parse_size

_EXAMPLE = 'GPU("RTX 4080 Laptop", memory="11.6GiB", capability="8.9")'
# A few scratch buffers grow with the number of multiprocessors, so an unknown number is taken as the largest listed.
_ASSUMED_MULTIPROCESSORS = 188
_OTHER_ACCELERATORS = re.compile(r"(xla|tpu|xpu|hpu|npu|ipu|mtia)(:\d+)?")
_MOST_SUGGESTIONS = 3


@dataclass(frozen=True)
class GPU:
    """A GPU that is not in the table, to pass as ``device=``.

    Args:
        name: What reports call it.
        memory: Its total memory as torch reports it, such as "23.6GiB" or a number of bytes.
        capability: Its CUDA compute capability, as "8.6" or (8, 6).
        multiprocessors: Its number of streaming multiprocessors. Left out, a large GPU's is assumed.
    """

    name: str
    memory: int | str
    capability: tuple[int, int] | str | float
    multiprocessors: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise ValueError(f"name={self.name!r} must be some text, as in {_EXAMPLE}.")
        if self.multiprocessors is not None and not _is_positive_integer(self.multiprocessors):
            raise ValueError(f"multiprocessors={self.multiprocessors!r} must be a whole number above zero, or None.")
        spec = spec_of(self)
        if spec.total_bytes < MIB:
            raise ValueError(f'memory={self.memory!r} is read as bytes. Give a unit, as in "{self.memory}MiB".')
        # Store the parsed values, so that two ways of writing one GPU compare and hash alike.
        object.__setattr__(self, "memory", spec.total_bytes)
        object.__setattr__(self, "capability", spec.capability)


def spec_of(gpu: GPU) -> GpuSpec:
    """Return the record for a GPU that the user has described."""
    multiprocessors = _ASSUMED_MULTIPROCESSORS if gpu.multiprocessors is None else int(gpu.multiprocessors)
    return GpuSpec(
        name=gpu.name.strip(),
        total_bytes=parse_size(gpu.memory, "memory"),
        capability=_parse_capability(gpu.capability),
        multiprocessors=multiprocessors,
    )


def _is_positive_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


def _parse_capability(value: object) -> tuple[int, int]:
    """Read a compute capability that is written as (8, 6), 8.6, "8.6" or "sm_86"."""
    if isinstance(value, tuple | list):
        parts = [str(part) for part in value]
        text = ".".join(parts)
    else:
        text = str(value).strip().lower()
    for pattern in (r"([1-9]\d?)\.(\d)", r"sm_?([1-9]\d?)(\d)a?"):
        if match := re.fullmatch(pattern, text):
            return int(match[1]), int(match[2])
    raise ValueError(
        f'capability={value!r} is not a compute capability. Write "8.6" or (8, 6), '
        "as torch.cuda.get_device_capability() gives it."
    )


class _Listing(NamedTuple):
    """A GPU in the table, and the ways to write its name.

    `model`, `variants` and `required` are regular expressions for a name that `_normalize` has prepared. A name is the
    model, followed by the memory size and the variants in any order. For example, "NVIDIA A100-SXM4-80GB" becomes
    "a100sxm480gb", which both listings of the A100 begin to match, and only the one of 80 GB matches in full.
    """

    name: str
    model: str
    gigabytes: int
    """The memory size as the GPU is sold, and as it may appear in a name."""
    total_mib: int
    """The memory size as torch reports it."""
    capability: tuple[int, int]
    multiprocessors: int
    variants: str | None = None
    """The other words that may follow the model and still mean this GPU."""
    required: str | None = None
    """What a name must contain, to tell this GPU from others of the same model."""

    @property
    def spec(self) -> GpuSpec:
        return GpuSpec(self.name, self.total_mib * MIB, self.capability, self.multiprocessors)

    def could_be(self, normalized_name: str) -> bool:
        """Return whether every word of the name fits this GPU, though the name may lack what is `required`."""
        suffix = f"{self.gigabytes}g(i?b)?"
        if self.variants is not None:
            suffix += f"|{self.variants}"
        return re.fullmatch(f"{self.model}({suffix})*", normalized_name) is not None

    def matches(self, normalized_name: str) -> bool:
        """Return whether the name fits this GPU, and contains what is `required`."""
        if not self.could_be(normalized_name):
            return False
        return self.required is None or re.search(self.required, normalized_name) is not None


# Totals are the low end of what torch reports across drivers. tests/benchmarks/card_sources.md has the sources.
# A name that several listings match means the first.
_TABLE = (
    _Listing("P100", "p100", 16, 16280, (6, 0), 56, "sxm2?|pcie"),
    _Listing("T4", "t4", 16, 14930, (7, 5), 40),
    _Listing("V100-16GB", "v100", 16, 16130, (7, 0), 80, "sxm2?|pcie"),
    _Listing("V100-32GB", "v100", 32, 32494, (7, 0), 80, "sxm[23]?|pcie", required="32g"),
    _Listing("A10", "a10", 24, 22513, (8, 6), 72, "pcie"),
    _Listing("A10G", "a10g", 24, 22587, (8, 6), 80),
    _Listing("A40", "a40", 48, 45416, (8, 6), 84, "pcie"),
    _Listing("A100-40GB", "a100", 40, 40326, (8, 0), 108, "sxm4?|pcie", required="40g"),
    _Listing("A100-80GB", "a100", 80, 81038, (8, 0), 108, "sxm4?|pcie", required="80g"),
    _Listing("A800-80GB", "a800", 80, 81038, (8, 0), 108, "sxm4?|pcie", required="80g"),
    _Listing("L4", "l4", 24, 22563, (8, 9), 58),
    _Listing("L20", "l20", 48, 45457, (8, 9), 92),
    _Listing("L40", "l40", 48, 45468, (8, 9), 142),
    _Listing("L40S", "l40s", 48, 45468, (8, 9), 142),
    _Listing("H20", "h20", 96, 97285, (9, 0), 78),
    _Listing("H100", "h100", 80, 80994, (9, 0), 132, "sxm5?|hbm3"),
    _Listing("H100 PCIe", "h100", 80, 81049, (9, 0), 114, "pcie", required="pcie"),
    _Listing("H100 NVL", "h100", 94, 95320, (9, 0), 132, "nvl", required="nvl|94g"),
    _Listing("H800", "h800", 80, 80994, (9, 0), 132, "sxm5?|hbm3"),
    _Listing("H200", "h200", 141, 143156, (9, 0), 132, "sxm5?|hbm3e"),
    _Listing("H200 NVL", "h200", 141, 143156, (9, 0), 132, "nvl", required="nvl"),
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
    _Listing("RTX 3080-10GB", "(rtx)?3080", 10, 9866, (8, 6), 68, required="10g"),
    _Listing("RTX 3080-12GB", "(rtx)?3080", 12, 11931, (8, 6), 70, required="12g"),
    _Listing("RTX 3090", "(rtx)?3090", 24, 24259, (8, 6), 82),
    _Listing("RTX 3090 Ti", "(rtx)?3090ti", 24, 24114, (8, 6), 84),
    _Listing("RTX 4060", "(rtx)?4060", 8, 7808, (8, 9), 24),
    _Listing("RTX 4060 Ti-8GB", "(rtx)?4060ti", 8, 7806, (8, 9), 34, required="8g"),
    _Listing("RTX 4060 Ti-16GB", "(rtx)?4060ti", 16, 15944, (8, 9), 34, required="16g"),
    _Listing("RTX 4070", "(rtx)?4070", 12, 11866, (8, 9), 46),
    _Listing("RTX 4070 SUPER", "(rtx)?4070super", 12, 11866, (8, 9), 56),
    _Listing("RTX 4070 Ti", "(rtx)?4070ti", 12, 11866, (8, 9), 60),
    _Listing("RTX 4070 Ti SUPER", "(rtx)?4070tisuper", 16, 15928, (8, 9), 66),
    _Listing("RTX 4080", "(rtx)?4080", 16, 15938, (8, 9), 76),
    _Listing("RTX 4080 SUPER", "(rtx)?4080super", 16, 15937, (8, 9), 80),
    _Listing("RTX 4090", "(rtx)?4090", 24, 24111, (8, 9), 128),
    _Listing("RTX 5060", "(rtx)?5060", 8, 7705, (12, 0), 30),
    _Listing("RTX 5060 Ti-8GB", "(rtx)?5060ti", 8, 7705, (12, 0), 36, required="8g"),
    _Listing("RTX 5060 Ti-16GB", "(rtx)?5060ti", 16, 15825, (12, 0), 36, required="16g"),
    _Listing("RTX 5070", "(rtx)?5070", 12, 11725, (12, 0), 48),
    _Listing("RTX 5070 Ti", "(rtx)?5070ti", 16, 15808, (12, 0), 70),
    _Listing("RTX 5080", "(rtx)?5080", 16, 15808, (12, 0), 84),
    _Listing("RTX 5090", "(rtx)?5090", 32, 32102, (12, 0), 170),
)
KNOWN_GPUS = tuple(listing.spec for listing in _TABLE)


def find_gpu(name: str) -> GpuSpec | None:
    """Return the listed GPU that a name means, or None. Every word must be accounted for, so a near miss is None."""
    normalized_name = _normalize(name)
    for listing in _TABLE:
        if listing.matches(normalized_name):
            return listing.spec
    return None


def named_gpu(name: str) -> GpuSpec:
    """Return the listed GPU that a name means, or raise a ValueError that says what to write instead."""
    if (gpu := find_gpu(name)) is not None:
        return gpu

    normalized_name = _normalize(name)
    candidates = [listing.name for listing in _TABLE if listing.could_be(normalized_name)]
    if candidates:
        raise ValueError(f"device={name!r} comes in more than one memory size. Say which: {_either(candidates)}.")
    if match := _OTHER_ACCELERATORS.fullmatch(name.strip().lower()):
        raise ValueError(f'device={name!r}: {match[1]} devices are not modelled. Use "cpu", "cuda", "mps" or a GPU.')

    if nearest := _nearest_names(normalized_name):
        suggestion = f"a listed card (the nearest: {_either(nearest)})"
    else:
        suggestion = "one of " + ", ".join(listing.name for listing in _TABLE)
    raise ValueError(
        f'device={name!r} is not a known device. Use "cpu", "cuda", "cuda:1", "mps", {suggestion}, '
        f"or describe the card: device=lightning_memsize.{_EXAMPLE}."
    )


def _normalize(name: str) -> str:
    """Return the name in lower case, without separators, and without any leading words for the brand."""
    letters_and_digits = re.sub(r"[\W_]", "", name.lower())
    return re.sub("^(nvidia|geforce|tesla)*", "", letters_and_digits)


def _either(names: list[str]) -> str:
    return " or ".join(f'"{name}"' for name in names)


def _nearest_names(normalized_name: str) -> list[str]:
    """Return a few listed names to suggest.

    First come the GPUs whose model the name starts with, the longest model first, and then those of similar spelling.
    """
    model_lengths = {}
    for listing in _TABLE:
        if match := re.match(listing.model, normalized_name):
            model_lengths[listing.name] = match.end()
    by_model = sorted(model_lengths, key=lambda name: model_lengths[name], reverse=True)

    listed_names = {_normalize(listing.name): listing.name for listing in _TABLE}
    by_spelling = [listed_names[close] for close in difflib.get_close_matches(normalized_name, listed_names)]
    without_repeats = list(dict.fromkeys(by_model + by_spelling))
    return without_repeats[:_MOST_SUGGESTIONS]


def l2_cache_bytes_of(gpu: GpuSpec) -> int:
    """Return the size of the GPU's L2 cache, from NVIDIA's papers on each architecture.

    Autotuning allocates that much. An architecture that is not listed here is given a large cache.
    """
    if gpu.capability == (8, 9):
        return _ada_cache_mib(gpu.multiprocessors) * MIB
    mib_by_capability = {(7, 0): 6, (7, 5): 6, (8, 0): 40, (8, 6): 6, (9, 0): 50}
    return mib_by_capability.get(gpu.capability, 128) * MIB


def _ada_cache_mib(multiprocessors: int) -> int:
    """Return the L2 cache of a GPU of the Ada architecture, where it grows with the chip."""
    if multiprocessors >= 142:
        return 96
    if multiprocessors >= 128:
        return 72
    if multiprocessors >= 76:
        return 64
    return 48


def threads_per_multiprocessor(gpu: GpuSpec) -> int:
    """Return the most threads that one multiprocessor holds, from the CUDA programming guide's table."""
    if gpu.capability == (7, 5):
        return 1024
    if (8, 6) <= gpu.capability <= (8, 9) or gpu.capability >= (11, 0):
        return 1536
    return 2048
