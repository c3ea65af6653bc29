"""Hollow tensors, and the record of when each one's storage is allocated and freed.

A hollow tensor is an ordinary CPU tensor whose storage has a size but no memory of its own. Because it is ordinary,
views, autograd, `.data =` and exact type checks behave as in a real run, and a storage dies exactly when the real
one would.

So the lifetime of Python references is part of what is measured. Code that holds a hollow tensor or its Slot for longer
than the real run would, if only in a local variable, moves a Free in the trace.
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
from lightning_memsize.rehearsal.tracing.deferred import Layout, Value, is_blank
from lightning_memsize.units import MIB

_SLOT_ATTRIBUTE = "lightning_memsize_slot"
# The first mapping of zeros has room for a storage of at least this size.
_FIRST_MAPPING_BYTES = 16 * MIB


class Slot:
    """What a trace knows about one storage.

    The slot of a hollow storage is an attribute of that storage, and so dies with it. That is when the Free is written.
    """

    __slots__ = ("block", "events", "guessed_length", "node", "on_target", "pages", "value")

    def __init__(self, events: list[Event], value: Value | None, pages: mmap.mmap | None = None) -> None:
        self.events = events
        """The ledger's list, to which the Free is added."""
        self.value = value
        """How to compute the contents, or None if they are unknown, as when they depend on the weights."""
        self.pages = pages
        """The mapping of zeros that a hollow storage points at, which this keeps open. None for a real storage."""
        self.block: Block | None = None
        """The allocation in the trace. None if the storage is not counted, or is empty."""
        self.on_target = False
        """The storage is on the target device."""
        self.node: int | None = None
        """The number of the autograd node that made the storage, if backward did."""
        self.guessed_length: int | None = None
        """The length of a dimension that was worked out from placeholder values, if there is one."""

    def __del__(self) -> None:
        if self.block is not None:
            self.events.append(Free(self.block))


def slot_of(tensor: torch.Tensor) -> Slot | None:
    """Return the slot of a hollow tensor's storage, or None for a real tensor."""
    return getattr(tensor.untyped_storage(), _SLOT_ATTRIBUTE, None)


def is_hollow(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is hollow, or is a sparse or wrapper tensor with a hollow part."""
    with no_torch_function():
        return any(has_storage(part) and slot_of(part) is not None for part in inner_tensors(tensor))


def blocks_of(tensor: torch.Tensor) -> list[Block]:
    """Return the allocations that hold the tensor's data. A sparse or wrapper tensor may have several."""
    blocks = []
    with no_torch_function():
        for part in inner_tensors(tensor):
            slot = slot_of(part)
            if slot is not None and slot.block is not None:
                blocks.append(slot.block)
    return blocks


def forget_blanks(value: object) -> None:
    """Mark the contents of each empty or zeroed tensor in `value`, which may be nested, as unknown.

    Call this function in place of a kernel that does not run. That kernel would have filled those tensors.
    """
    with no_torch_function():
        for leaf in tree_leaves(value):
            if not (isinstance(leaf, torch.Tensor) and has_storage(leaf)):
                continue
            slot = slot_of(leaf)
            if slot is not None and is_blank(slot.value):
                slot.value = None


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    """Return the name that a trace has for the dtype, such as "float32"."""
    return str(dtype).removeprefix("torch.")


class Ledger:
    """Makes hollow tensors, and keeps the list of events that becomes the trace.

    Making a tensor and counting it are two steps, since a tensor on the host is hollow too but takes no memory on a
    GPU. `new_tensor` does the first, and must be called with all torch modes switched off. `allocate` does the second:
    it writes an Alloc, labelled with the current `category`, `module` and `stream`. The tensor's Slot writes the Free.

    The last op's events may still be rewritten, as `settle` explains.
    """

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.category: Category = "temporaries"
        """The category that new blocks get."""
        self.module = ""
        """The qualified name of the module that new blocks belong to."""
        self.stream = 0
        """The CUDA stream that new blocks are allocated on."""
        self.maybe_in_place: tuple[Block, Slot, int] | None = None
        """The last op's input and output, and the index of its first event, if a real run might reuse that input."""
        self._map_zeros_for(_FIRST_MAPPING_BYTES)

    def _map_zeros_for(self, size_bytes: int) -> None:
        """Start a new mapping for hollow storages to point at, whose size is the next power of two."""
        # The mapping is read-only and all zeros, so it takes address space but no memory. With a null pointer instead,
        # code that reads a hollow storage behind our back (another thread, say) would kill the process.
        self._mapped_bytes = 1 << size_bytes.bit_length()
        self._pages = map_zeros(self._mapped_bytes)
        self._address = np.frombuffer(self._pages, np.uint8).ctypes.data

    def new_tensor(self, layout: Layout, value: Value | None = None) -> tuple[torch.Tensor, Slot]:
        """Return a new hollow tensor, which is not yet on the target device, and its slot."""
        if layout.size_bytes > self._mapped_bytes:
            self._map_zeros_for(layout.size_bytes)
        storage = storage_at(self._address, layout.size_bytes)
        slot = Slot(self.events, value, self._pages)
        setattr(storage, _SLOT_ATTRIBUTE, slot)
        tensor = torch.empty(0, dtype=layout.dtype).set_(storage, 0, layout.shape, layout.stride)
        forbid_writes(tensor)
        return tensor, slot

    def allocate(self, slot: Slot, layout: Layout, name: str = "", source: str = "") -> None:
        """Count a storage on the target device from now on. `name` is the op's, and `source` the user's line."""
        slot.on_target = True
        size_bytes = layout.size_bytes
        if size_bytes == 0:
            return
        if slot.guessed_length is not None:
            size_bytes += size_bytes // GUESSED_LENGTH_DIVISOR
        dtype = dtype_name(layout.dtype)
        slot.block = Block(size_bytes, self.category, self.module, name, layout.shape, dtype, source, self.stream)
        self.events.append(Alloc(slot.block))

    def place(self, tensor: torch.Tensor) -> None:
        """Count a hollow tensor on the target device without copying it."""
        with no_torch_function():
            for part in inner_tensors(tensor):
                slot = slot_of(part)
                if slot is not None and not slot.on_target:
                    whole_storage = Layout.of(part)._replace(size_bytes=part.untyped_storage().nbytes())
                    self.allocate(slot, whole_storage)

    def position(self) -> int:
        """Make the events so far final, and return the index that the next one will have."""
        self.settle()
        return len(self.events)

    def settle(self) -> None:
        """Make the last op's events final: rewrite the op as one in place, if its input was freed right after it.

        Autograd adds into a gradient that nothing else holds, but never under a dispatch mode. Whether anything else
        held the gradient shows only after the op, so the recorder sets `maybe_in_place` and this method decides.
        """
        if self.maybe_in_place is None:
            return
        input_block, output_slot, first_event = self.maybe_in_place
        self.maybe_in_place = None
        output_block = output_slot.block
        if output_block is None:
            return

        recent = self.events[first_event:]
        if not any(type(event) is Free and event.block is input_block for event in recent):
            return
        both_blocks = (input_block, output_block)
        others = [event for event in recent if not (isinstance(event, Alloc | Free) and event.block in both_blocks)]
        # Exactly two events go: the output's Alloc and the input's Free. The output then takes the input's block over.
        if len(recent) - len(others) == 2:
            self.events[first_event : first_event + len(recent)] = others
            input_block.category = output_block.category
            input_block.name = output_block.name
            input_block.module = output_block.module
            output_slot.block = input_block
