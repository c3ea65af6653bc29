"""Saving what a step changes besides gradients, so that an attempt can be undone."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch

from lightning_memsize._compat.classes import is_a, package_name
from lightning_memsize._compat.lightning_steps import logged_state, results_of
from lightning_memsize._compat.objects import PLAIN, attributes_of
from lightning_memsize._compat.torch_tensors import MODULE_INTERNALS, flat_copy, version_of
from lightning_memsize.inputs.batches import detached, tensors_in
from lightning_memsize.inputs.cutting.owners import tensors_by_name
from lightning_memsize.micro_batches.random_state import RandomState
from lightning_memsize.units import KIB, MIB

# Every step pays for the copies. A larger tensor is copied only if the rehearsal saw the step write to it.
_SMALL_BYTES, _LARGEST_BYTES = 128 * KIB, 16 * MIB
# Of a longer list only the end is saved, and a larger dict holds data and not state.
_MOST_ITEMS = 256
_DICTS = (dict, defaultdict, OrderedDict, Counter)
_CONTAINERS = frozenset({list, deque, *_DICTS})
_NUMBERS = (int, float)
_METER_PARTS = frozenset({*PLAIN, torch.Tensor, list, deque})
# Their modules keep nothing but buffers from one step to the next, or else the state of a strategy.
_FRAMEWORKS = ("torch", "deepspeed")


class StateIndex:
    """Where a LightningModule keeps state. Finding that takes a walk over all modules, so it is done once an epoch."""

    def __init__(self, module: Any, written: Collection[str], internals: Collection[str]) -> None:
        """`written` names tensors that the step updates, and `internals` the attributes that are Lightning's own."""
        self.root = module
        self.metrics = [part for part in module.modules() if is_a(part, "Metric")]
        self.results = results_of(module.trainer)
        self.skipped = frozenset({*MODULE_INTERNALS, *internals, "_buffers"})
        own = [part for part in module.modules() if part is not module and package_name(part) not in _FRAMEWORKS]
        self.attributes = [vars(part) for part in own]
        """The attributes of the submodules that may be assigned to."""
        self.searched = [vars(part) for part in own if not is_a(part, "Metric") and self._holds_state(part)]
        """Those among them that hold tensors or containers, which may also change in place."""
        self.buffers = [buffers for part in module.modules() if (buffers := vars(part)["_buffers"])]
        found = tensors_by_name(module) if written else {}
        self.written = {name: tensor for name, tensor in found.items() if name in written}

    def _holds_state(self, module: torch.nn.Module) -> bool:
        kinds = (type(value) for name, value in vars(module).items() if name not in self.skipped)
        return any(kind is torch.Tensor or kind in _CONTAINERS or kind is torch.Generator for kind in kinds)


class Snapshot:
    """The attributes, buffers, metrics and logged values of a module, and the random states, at one moment."""

    def __init__(self, index: StateIndex, device: torch.device, inputs: Iterable[torch.Tensor] = ()) -> None:
        """The values of `inputs` are saved too, whatever their size."""
        self.random = RandomState(device)
        self._index = index
        self._own = dict(vars(index.root))
        self._dicts = copies_of((*index.attributes, *index.buffers, *logged_state(index.results)))
        self._lists: list[tuple[Any, int, list[Any]]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._tensors = [tensor for buffers in index.buffers for tensor in buffers.values()]
        for attributes in (self._own, *index.searched):
            self._search(attributes, depth=2)
        for metric in index.metrics:
            self._search_metric(metric)
        self._save_values([*inputs, *(each for each in index.written.values() if each.nbytes <= _LARGEST_BYTES)])

    def _search(self, attributes: dict[Any, Any], depth: int) -> None:
        for name in attributes.keys() - self._index.skipped:
            value = attributes[name]
            kind = type(value)
            if kind in PLAIN:
                continue
            if kind is torch.Tensor:
                self._tensors.append(value)
            elif kind is list or kind is deque:
                self._save_list(value, max(len(value) - _MOST_ITEMS, 0) if kind is list else 0)
            elif kind is torch.Generator:
                self._generators.append((value, value.get_state()))
            elif kind is np.random.Generator:
                self._generators.append((value, value.bit_generator.state))
            elif depth and (parts := _parts_of(value)) is not None:
                self._dicts.append((parts, dict(parts)))
                self._search(parts, depth - 1)

    def _search_metric(self, metric: Any) -> None:
        for value in metric.metric_state.values():
            if type(value) is list:
                self._save_list(value, 0)  # A metric empties its lists in place.
            else:
                self._tensors.append(value)

    def _save_list(self, items: Any, start: int) -> None:
        self._lists.append((items, start, items[start:] if start else list(items)))

    def _save_values(self, always: list[torch.Tensor]) -> None:
        groups: dict[Any, list[torch.Tensor]] = {}
        self._large: list[tuple[torch.Tensor, int | None]] = []
        for tensor in self._tensors:
            if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.requires_grad:
                continue
            if tensor.nbytes > _SMALL_BYTES:
                self._large.append((tensor, version_of(tensor)))
            else:
                groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        self._copies = [(group, flat_copy(group)) for group in groups.values()]
        self._saved = SavedTensors(always) if always else _NONE_SAVED

    def restore(self) -> None:
        """Put everything back."""
        _refill(vars(self._index.root), self._own)
        self._restore_contents()

    def undo(self) -> tuple[list[str], list[str]]:
        """Put back what a step would otherwise change twice. Returns the names of the numbers and tensors that stay.

        The LightningModule's own flags, numbers and new attributes stay. They often mark what has been done once, such
        as building a cache, and are only right together.
        """
        own = vars(self._index.root)
        counters = [name for name, old in self._own.items() if type(old) in _NUMBERS and _differs(own.get(name), old)]
        lost = self._changed_without_a_copy()
        for name, value in list(own.items()):
            if name in self._index.skipped or value is self._own.get(name):
                continue
            if _is_replacement(value, self._own.get(name)):
                own[name] = self._own[name]
            elif any(tensor.grad_fn for tensor in tensors_in(value, objects=False)):
                own[name] = detached(value)  # Its graph would keep the activations.
        self._restore_contents()
        return counters, lost

    def _changed_without_a_copy(self) -> list[str]:
        copied = self._saved.ids
        changed = {id(tensor) for tensor, version in self._large if version_of(tensor) != version}
        changed.update(map(id, self._index.written.values()))
        changed -= copied
        return (
            [name for name, tensor in tensors_by_name(self._index.root).items() if id(tensor) in changed]
            if changed
            else []
        )

    def _restore_contents(self) -> None:
        self.random.restore()
        put_back(self._dicts)
        for items, start, saved_items in self._lists:
            while len(items) > start:
                items.pop()
            items.extend(saved_items)
        for generator, state in self._generators:
            if type(generator) is torch.Generator:
                generator.set_state(state)
            else:
                generator.bit_generator.state = state
        for group, flat in self._copies:
            for tensor, values in zip(group, flat.split([each.numel() for each in group]), strict=False):
                _write(tensor, values.view(tensor.shape))
        self._saved.restore()


class SavedTensors:
    """Copies of tensors that a step may change in place, or by assigning to their `data`."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._saved = [(tensor, tensor.data, tensor.detach().clone()) for tensor in tensors]
        self.ids = {id(tensor) for tensor, _, _ in self._saved}

    def restore(self) -> None:
        for tensor, data, values in self._saved:
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
            _write(tensor, values)


_NONE_SAVED = SavedTensors(())


class KeptTensors:
    """The tensors that each call of the step moves on, such as a moving average, to be put back for the next call."""

    def __init__(self, module: torch.nn.Module, names: Collection[str]) -> None:
        self._module = module
        tensors = (
            (name, tensor) for name, tensor in (tensors_by_name(module) if names else {}).items() if name in names
        )
        self._saved = {name: (tensor.detach().clone(), tensor.data_ptr()) for name, tensor in tensors}

    def put_back(self) -> None:
        state = tensors_by_name(self._module) if self._saved else {}
        for name, (saved, address) in self._saved.items():
            if state[name].data_ptr() == address:
                state[name].data.copy_(saved)
            else:
                state[name].data = saved.clone()


def _write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """A tensor that is as it was is left alone, since it may be an expanded one, which cannot be written to."""
    if not tensor.is_meta and not torch.equal(tensor, values):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(values)


def _parts_of(value: Any) -> dict[Any, Any] | None:
    """Return the entries of a small dict, or the attributes of an object that holds only figures, as a meter does."""
    if type(value) in _DICTS:
        return value if len(value) <= _MOST_ITEMS else None
    attributes = attributes_of(value)
    is_meter = type(attributes) is dict and 0 < len(attributes) <= 16
    return attributes if is_meter and _METER_PARTS.issuperset(map(type, attributes.values())) else None


def copies_of(dicts: Iterable[dict[Any, Any]]) -> list[tuple[dict[Any, Any], dict[Any, Any]]]:
    return [(each, dict.copy(each)) for each in dicts]


def put_back(copies: Iterable[tuple[dict[Any, Any], dict[Any, Any]]]) -> None:
    for entries, saved in copies:
        _refill(entries, saved)


def _refill(entries: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for name in entries.keys() - saved.keys():
        del entries[name]
    for name, value in saved.items():
        entries[name] = value


def _differs(value: Any, number: float) -> bool:
    return type(value) not in _NUMBERS or (value != number and number == number)


def _is_replacement(value: Any, old: Any) -> bool:
    """Return whether the step has assigned new state of the same kind, as `self.total = self.total + x` does."""
    if isinstance(value, torch.Tensor) and isinstance(old, torch.Tensor):
        return value.shape == old.shape
    return type(value) is type(old) and type(value) in _CONTAINERS
