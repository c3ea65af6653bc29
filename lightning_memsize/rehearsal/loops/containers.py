"""Finding the containers in which a module keeps state, and filling a container as many batches would."""

from collections import deque
from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.objects import LONGEST, PLAIN, attributes_of
from lightning_memsize._compat.torch_tensors import MODULE_INTERNALS, no_torch_function
from lightning_memsize.inputs.batches import map_arrays
from lightning_memsize.memory.trace_reading import net_effect
from lightning_memsize.records.trace import Event
from lightning_memsize.rehearsal.tracing.hollow import blocks_of

# How many levels of dicts and plain objects are searched below an owner's attributes.
_DEEPEST = 3
# Objects of these classes are not searched. "module" is the class of Python's modules.
_NOT_SEARCHED = ("Trainer", "Dataset", "DataLoader", "module", "Logger", "Queue", "Thread")


def keep_net_effect(events: list[Event], since: int) -> None:
    """Replace the events from the position `since` on by their net effect."""
    # A tensor may die meanwhile and append its Free, which must not be lost. So the end is fixed first.
    end = len(events)
    events[since:end] = net_effect(events[since:end])


class ContainerRef(NamedTuple):
    """The place `holder[key]` of a container: a list, a deque, or a tensor that may be replaced by a longer one."""

    name: str
    """The path to the container as notes show it, such as ``self.outputs``."""
    holder: MutableMapping[Any, Any]
    key: Any

    @property
    def length(self) -> int:
        """The length of what is in that place now, or 0 if that is no container."""
        value = self.holder.get(self.key)
        if isinstance(value, list | deque):
            return len(value)
        with no_torch_function():
            if isinstance(value, torch.Tensor) and value.dim() > 0:
                return len(value)
        return 0

    def clear(self) -> None:
        """Empty a list or a deque. A tensor stays as it is."""
        value = self.holder[self.key]
        if isinstance(value, list | deque):
            value.clear()


def find_containers(owners: Sequence[tuple[str, Any]]) -> dict[str, ContainerRef]:
    """Return the containers that the attributes of these (name, owner) pairs lead to, by name."""
    search = _ContainerSearch(owner for _, owner in owners)
    for name, owner in owners:
        search.search_attributes(name, owner, depth=0)
    return search.containers


class _ContainerSearch:
    """A depth-first search for containers. One that can be reached in several ways keeps the first of its names."""

    def __init__(self, owners: Iterable[Any]) -> None:
        self.containers: dict[str, ContainerRef] = {}
        # Each owner is searched under its own name, even if another one refers to it.
        self._seen_ids = {id(owner) for owner in owners}

    def search_attributes(self, name: str, owner: Any, depth: int) -> None:
        self._seen_ids.add(id(owner))
        attributes = attributes_of(owner)
        for key in list(attributes):
            if key not in MODULE_INTERNALS:
                self._search_entry(f"{name}.{key}", attributes, key, depth)

    def _search_entry(self, name: str, holder: Any, key: Any, depth: int) -> None:
        value = holder[key]
        cls = type(value)
        if cls in PLAIN or id(value) in self._seen_ids:
            return
        may_go_deeper = depth < _DEEPEST
        if issubclass(cls, list | deque) or cls is torch.Tensor:
            self._seen_ids.add(id(value))
            self.containers[name] = ContainerRef(name, holder, key)
        elif may_go_deeper and issubclass(cls, dict) and len(value) <= LONGEST:
            self._search_dict(name, value, depth + 1, holds_buffers=key == "_buffers")
        elif issubclass(cls, torch.nn.Module):
            for submodule_name, submodule in value.named_modules(prefix=name):
                if id(submodule) not in self._seen_ids:
                    self.search_attributes(submodule_name, submodule, _DEEPEST - 1)
        elif may_go_deeper and not callable(value) and not is_a(value, *_NOT_SEARCHED):
            self.search_attributes(name, value, depth + 1)

    def _search_dict(self, name: str, entries: dict[Any, Any], depth: int, *, holds_buffers: bool) -> None:
        for key in list(entries):
            if holds_buffers:
                # The user knows a buffer as an attribute of its module.
                entry_name = f"{name.removesuffix('._buffers')}.{key}"
            else:
                entry_name = f"{name}[{key!r}]"
            self._search_entry(entry_name, entries, key, depth)


class GrowingContainer:
    """A container that each batch makes longer, with the size of what one batch adds.

    This object holds the items that the measured batch added, and so keeps their tensors alive. Drop it soon.
    """

    def __init__(self, ref: ContainerRef, items_per_batch: int, start_length: int) -> None:
        """`start_length` is the length that the container had before the loop's first batch."""
        self.ref = ref
        self.items_per_batch = items_per_batch
        self.device_bytes = 0
        self.host_bytes = 0
        self.numpy_bytes = 0
        """The part of `host_bytes` that is in NumPy arrays, which take real memory in a rehearsal too."""
        self._start_length = start_length
        self._batch_items: list[Any] = []
        container = ref.holder[ref.key]
        self.is_tensor = isinstance(container, torch.Tensor)
        with no_torch_function():
            if self.is_tensor:
                self._add_size_of(container, share=items_per_batch / len(container))
            else:
                self._batch_items = list(container)[-items_per_batch:]
                map_arrays(self._batch_items, self._add_size_of)

    def _add_size_of(self, array: Any, share: float = 1.0) -> Any:
        """Count a share of a tensor or NumPy array. Return the array, as `map_arrays` expects."""
        if isinstance(array, np.ndarray):
            size_bytes = int(share * array.nbytes)
            self.host_bytes += size_bytes
            self.numpy_bytes += size_bytes
            return array
        whole_bytes = array.numel() * array.element_size()
        if blocks_of(array):
            self.device_bytes += int(share * whole_bytes)
        else:
            self.host_bytes += int(share * whole_bytes)
        return array

    @property
    def size_bytes(self) -> int:
        """The size of what one batch adds, on the device and on the host."""
        return self.device_bytes + self.host_bytes

    def fill(self, batches: int) -> None:
        """Give the container the length that it has after so many batches.

        A tensor is replaced by one of that length. A list gets the same items again and again, which takes no memory.
        """
        holder = self.ref.holder
        container = holder[self.ref.key]
        if self.is_tensor:
            length = self._start_length + self.items_per_batch * batches
            holder[self.ref.key] = container.new_empty((length, *container.shape[1:]))
            return
        items = list(container)[: self._start_length] + self._batch_items * batches
        container.clear()
        container.extend(items)
