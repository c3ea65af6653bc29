"""Cards that can be planned for by name, and `GPU` for describing any other."""

import numbers
import re
from dataclasses import dataclass
from typing import NamedTuple

from lightning_memsize.records.target import Card
from lightning_memsize.units import MIB, parse_size

_EXAMPLE = 'GPU("RTX 4080", memory="15.6GiB", capability="8.9")'
# A few scratch buffers grow with the count, so an unknown one is taken as that of the largest listed card.
_ASSUMED_MULTIPROCESSORS = 170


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
        card = card_of(self)
        if card.total_bytes < MIB:
            raise ValueError(f'memory={self.memory!r} is read as bytes. Give a unit, as in "{self.memory}MiB".')
        # Two spellings of one card then compare and hash alike.
        object.__setattr__(self, "memory", card.total_bytes)
        object.__setattr__(self, "capability", card.capability)


def card_of(gpu: GPU) -> Card:
    return Card(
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
    def card(self) -> Card:
        return Card(self.name, self.total_mib * MIB, self.capability, self.multiprocessors)


# Totals are the low end of what torch reports across drivers. docs/devices.md gives the sources.
_TABLE = (
    _Listing("T4", "t4", 16, 14930, (7, 5), 40),
    _Listing("V100-16GB", "v100", 16, 16130, (7, 0), 80, "sxm2?|pcie"),
    _Listing("V100-32GB", "v100", 32, 32494, (7, 0), 80, "sxm[23]?|pcie", needs="32g"),
    _Listing("A10G", "a10g", 24, 22587, (8, 6), 80),
    _Listing("L4", "l4", 24, 22563, (8, 9), 58),
    _Listing("L40S", "l40s", 48, 45468, (8, 9), 142),
    _Listing("GTX 1650", "(gtx)?1650", 4, 3716, (7, 5), 14),
    _Listing("RTX 3060", "(rtx)?3060", 12, 11931, (8, 6), 28),
    _Listing("RTX 3090", "(rtx)?3090", 24, 24259, (8, 6), 82),
    _Listing("RTX 4060", "(rtx)?4060", 8, 7808, (8, 9), 24),
    _Listing("RTX 4070 Ti SUPER", "(rtx)?4070tisuper", 16, 15928, (8, 9), 66),
    _Listing("RTX 4090", "(rtx)?4090", 24, 24111, (8, 9), 128),
    _Listing("RTX 5090", "(rtx)?5090", 32, 32102, (12, 0), 170),
    _Listing("RTX A6000", "(rtx)?a6000", 48, 48532, (8, 6), 84),
    _Listing("A100-40GB", "a100", 40, 40326, (8, 0), 108, "sxm4?|pcie", needs="40g"),
    _Listing("A100-80GB", "a100", 80, 81038, (8, 0), 108, "sxm4?|pcie", needs="80g"),
    _Listing("A800-80GB", "a800", 80, 81038, (8, 0), 108, "sxm4?|pcie", needs="80g"),
    _Listing("H100", "h100", 80, 81079, (9, 0), 132, "sxm5?|hbm3"),
    _Listing("H100 PCIe", "h100", 80, 81049, (9, 0), 114, "pcie", needs="pcie"),
    _Listing("H200", "h200", 141, 143156, (9, 0), 132, "sxm5?|hbm3e"),
    _Listing("B200", "b200", 180, 182631, (10, 0), 148, "sxm6?|hbm3e"),
)
CARDS = tuple(listing.card for listing in _TABLE)


def find_card(name: str) -> Card | None:
    """The one listed card that this name means. Every word must be accounted for, so a near miss is no match."""
    return next((listing.card for listing in _listings_like(name) if listing.needs in _squashed(name)), None)


def named_card(name: str) -> Card:
    card = find_card(name)
    if card is not None:
        return card
    choices = " or ".join(f'"{listing.card.name}"' for listing in _listings_like(name))
    if choices:
        raise ValueError(f"device={name!r} comes in more than one memory size. Say which: {choices}.")
    raise ValueError(
        f'device={name!r} is not a known device. Use "cpu", "cuda", "cuda:1", "mps", one of '
        f"{', '.join(card.name for card in CARDS)}, or describe the card: device=lightning_memsize.{_EXAMPLE}."
    )


def _listings_like(name: str) -> list[_Listing]:
    text = _squashed(name)
    return [
        listing
        for listing in _TABLE
        if re.fullmatch(f"{listing.model}({listing.gigabytes}g(i?b)?|{listing.variants})*", text)
    ]


def _squashed(name: str) -> str:
    return re.sub("^(nvidia|geforce|tesla)*", "", re.sub(r"[\W_]", "", name.lower()))
