"""Hollow tensors, and the record of when each one's storage comes and goes.

A hollow tensor is an ordinary CPU tensor whose storage has a size but no memory of its own. Because it is ordinary,
views, autograd, `.data =` and exact type checks behave as in a real run, and a storage dies exactly when the real
one would.
"""

import functools
import mmap

import numpy as np
import torch

from lightning_memsize._compat.torch_dispatch import tree_leaves
from lightning_memsize._compat.torch_tensors import (
    forbid_writes,
    has_storage,
    inner_tensors,
    no_torch_function,
    storage_at,
)
from lightning_memsize._compat.zeros import map_zeros
from lightning_memsize.calibration import GUESSED_LENGTH_DIVISOR
from lightning_memsize.records.trace import Alloc, Block, Category, Event, Free
from lightning_memsize.rehearsal.tracing.values import Layout, Value, is_blank

_SLOT = "lightning_memsize_slot"


class Slot:
    """What is known about one storage. It hangs on the storage, and so dies with it."""

    __slots__ = ("block", "events", "guessed_rows", "node", "on_target", "pages", "value")

    def __init__(self, events: list[Event], value: Value | None, pages: mmap.mmap | None = None) -> None:
        self.events = events
        self.value = value
        """How to compute the contents, or None if they depend on the weights."""
        self.pages = pages
        """The zeros that a hollow storage points at. None for a real one."""
        self.block: Block | None = None
        self.on_target = False
        self.node: int | None = None
        """The autograd node that made it, if backward did."""
        self.guessed_rows = 0
        """The length of a dimension that was worked out from made-up values."""

    def __del__(self) -> None:
        if self.block is not None:
            self.events.append(Free(self.block))


def slot_of(tensor: torch.Tensor) -> Slot | None:
    """The slot of a hollow tensor."""
    return getattr(tensor.untyped_storage(), _SLOT, None)


def is_hollow(tensor: torch.Tensor) -> bool:
    with no_torch_function():
        return any(has_storage(part) and slot_of(part) is not None for part in inner_tensors(tensor))


def blocks_of(tensor: torch.Tensor) -> list[Block]:
    with no_torch_function():
        slots = [slot_of(part) for part in inner_tensors(tensor)]
    return [slot.block for slot in slots if slot is not None and slot.block is not None]


def forget_blanks(value: object) -> None:
    """A kernel that did not run would have filled the empty tensors among these, so their contents are unknown."""
    with no_torch_function():
        for tensor in tree_leaves(value):
            slot = slot_of(tensor) if isinstance(tensor, torch.Tensor) and has_storage(tensor) else None
            if slot and is_blank(slot.value):
                slot.value = None


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Ledger:
    """Makes hollow tensors and writes their allocations down. Call it with all torch modes switched off."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.category: Category = "temporaries"
        self.module = ""
        self.stream = 0
        self.maybe_in_place: tuple[Block, Slot, int] | None = None
        """The last op's input and output, and where its events start, if a real run might reuse that input."""
        self._grow(1 << 24)

    def _grow(self, size_bytes: int) -> None:
        # All hollow storages point at one read-only mapping of zeros, which takes address space but no memory.
        # With a null pointer, code that reads one behind our back (another thread, say) would kill the process.
        self._capacity = 1 << size_bytes.bit_length()
        self._pages = map_zeros(self._capacity)
        self._address = np.frombuffer(self._pages, np.uint8).ctypes.data

    def hollow(self, layout: Layout, value: Value | None = None) -> tuple[torch.Tensor, Slot]:
        """A new tensor that is not yet on the target device."""
        if layout.size_bytes > self._capacity:
            self._grow(layout.size_bytes)
        storage = storage_at(self._address, layout.size_bytes)
        slot = Slot(self.events, value, self._pages)
        setattr(storage, _SLOT, slot)
        tensor = torch.empty(0, dtype=layout.dtype).set_(storage, 0, layout.shape, layout.stride)
        forbid_writes(tensor)
        return tensor, slot

    def allocate(self, slot: Slot, layout: Layout, name: str = "", source: str = "") -> None:
        """Count a storage on the target device from now on."""
        slot.on_target = True
        if layout.size_bytes:
            dtype = dtype_name(layout.dtype)
            size_bytes = layout.size_bytes + (layout.size_bytes // GUESSED_LENGTH_DIVISOR if slot.guessed_rows else 0)
            slot.block = Block(size_bytes, self.category, self.module, name, layout.shape, dtype, source, self.stream)
            self.events.append(Alloc(slot.block))

    def place(self, tensor: torch.Tensor) -> None:
        """Count a hollow tensor on the target device without copying it."""
        with no_torch_function():
            for part in inner_tensors(tensor):
                slot = slot_of(part)
                if slot is not None and not slot.on_target:
                    self.allocate(slot, Layout.of(part)._replace(size_bytes=part.untyped_storage().nbytes()))

    def position(self) -> int:
        """Where the next event will be, once those so far are final."""
        self.settle()
        return len(self.events)

    def settle(self) -> None:
        """Rewrite the last op as one in place, if its input was freed right after it."""
        if self.maybe_in_place is None:
            return
        (old, new, since), self.maybe_in_place = self.maybe_in_place, None
        tail = self.events[since:]
        if new.block is not None and any(type(event) is Free and event.block is old for event in tail):
            merged = (old, new.block)
            kept = [e for e in tail if not (isinstance(e, Alloc | Free) and e.block in merged)]
            if len(tail) - len(kept) == 2:
                self.events[since : since + len(tail)] = kept
                old.category, old.name, old.module = new.block.category, new.block.name, new.block.module
                new.block = old
