"""What one batch leaves behind, and making the module look as if any number of batches had."""

from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping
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

_DEEPEST = 3


def squash(events: list[Event], since: int) -> None:
    """Keep only the net effect of the latest events. A tensor may die, and add one, meanwhile."""
    end = len(events)
    events[since:end] = net_effect(events[since:end])


class ContainerRef(NamedTuple):
    """Where a list, or a tensor that may be replaced by a longer one, is kept."""

    name: str
    holder: MutableMapping[Any, Any]
    key: Any

    @property
    def length(self) -> int:
        value: Any = self.holder.get(self.key)
        with no_torch_function():
            is_sized = isinstance(value, list | deque) or (isinstance(value, torch.Tensor) and value.dim())
            return len(value) if is_sized else 0


def places_in(owners: Iterable[tuple[str, Any]]) -> dict[str, tuple[ContainerRef, int]]:
    """Each place that the owners' attributes lead to, with its length."""
    seen: set[int] = set()

    def inside(name: str, owner: Any, depth: int) -> Iterator[ContainerRef]:
        seen.add(id(owner))
        attributes = attributes_of(owner)
        for key in [key for key in attributes if key not in MODULE_INTERNALS]:
            yield from visit(f"{name}.{key}", attributes, key, depth)

    def visit(name: str, holder: Any, key: Any, depth: int) -> Iterator[ContainerRef]:
        value = holder[key]
        kind = type(value)
        if kind in PLAIN or id(value) in seen:
            return
        if issubclass(kind, list | deque) or kind is torch.Tensor:
            seen.add(id(value))
            yield ContainerRef(name, holder, key)
        elif depth < _DEEPEST and issubclass(kind, dict) and len(value) <= LONGEST:
            for inner in list(value):
                label = f"{name.removesuffix('._buffers')}.{inner}" if key == "_buffers" else f"{name}[{inner!r}]"
                yield from visit(label, value, inner, depth + 1)
        elif issubclass(kind, torch.nn.Module):
            for prefix, part in value.named_modules(prefix=name):
                yield from () if id(part) in seen else inside(prefix, part, _DEEPEST - 1)
        elif depth < _DEEPEST and not (
            callable(value) or is_a(value, "Trainer", "Dataset", "DataLoader", "module", "Logger", "Queue", "Thread")
        ):
            yield from inside(name, value, depth + 1)

    owners = list(owners)
    seen.update(id(owner) for _, owner in owners)
    return {place.name: (place, place.length) for each in owners for place in inside(*each, 0)}


def counters_in(owners: Iterable[Any]) -> dict[tuple[int, str], int]:
    """The whole numbers that these hold, by the owner's position and the name."""
    pairs = ((index, item) for index, owner in enumerate(owners) for item in vars(owner).items())
    return {(index, key): value for index, (key, value) in pairs if type(value) is int}


class GrowingContainer:
    """A place that gets longer with each batch. It holds the last batch's items, so drop it soon."""

    def __init__(self, place: ContainerRef, gained: int, start: int) -> None:
        self.place, self.gained, self._start = place, gained, start
        value = place.holder[place.key]
        self.is_tensor = isinstance(value, torch.Tensor)
        self._items = [] if self.is_tensor else list(value)[-gained:]
        self.device_bytes = self.host_bytes = self.real_bytes = 0
        with no_torch_function():
            if self.is_tensor:
                self._weigh(value, gained / len(value))
            else:
                map_arrays(self._items, self._weigh)

    def _weigh(self, array: Any, share: float = 1.0) -> Any:
        is_real = isinstance(array, np.ndarray)
        size_bytes = int(share * (array.nbytes if is_real else array.numel() * array.element_size()))
        if not is_real and blocks_of(array):
            self.device_bytes += size_bytes
        else:
            self.host_bytes += size_bytes
        self.real_bytes += size_bytes * is_real
        return array

    @property
    def size_bytes(self) -> int:
        return self.device_bytes + self.host_bytes

    def fill(self, batches: int) -> None:
        """A list gets the same items again and again, which takes no memory."""
        holder, key = self.place.holder, self.place.key
        value = holder[key]
        if self.is_tensor:
            holder[key] = value.new_empty((self._start + self.gained * batches, *value.shape[1:]))
            return
        items = [*list(value)[: self._start], *self._items * batches]
        value.clear()
        value.extend(items)
