"""Saving what a step changes besides gradients, so that an attempt can be undone."""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_memsize._compat.classes import is_a, package_name
from lightning_memsize._compat.lightning_steps import logged_state, results_of
from lightning_memsize._compat.objects import PLAIN, attributes_of
from lightning_memsize._compat.torch_tensors import MODULE_INTERNALS, flat_copy, version_of
from lightning_memsize.inputs.batches import detached, tensors_in
from lightning_memsize.inputs.cutting.module_state import tensors_by_name
from lightning_memsize.micro_batches.random_state import RandomState
from lightning_memsize.micro_batches.saved_tensors import SavedTensors, write_back
from lightning_memsize.units import KIB, MIB

DictCopy = tuple[dict[Any, Any], dict[Any, Any]]
"""A live dict, and a shallow copy of it."""

# Every step pays for the copies. So a tensor above the first size is copied only if the rehearsal saw the step write to
# it, and one above the second size never is.
_ALWAYS_COPIED_BYTES = 128 * KIB
_MOST_COPIED_BYTES = 16 * MIB
# Only the end of a longer list is saved, and a larger dict holds data and not state.
_MOST_ITEMS = 256
# How many levels of dicts and meters are searched below a module's attributes.
_MAX_DEPTH = 2

_DICTS = (dict, defaultdict, OrderedDict, Counter)
_CONTAINERS = frozenset({list, deque, *_DICTS})
_MUTABLE_STATE = frozenset({torch.Tensor, torch.Generator, *_CONTAINERS})
_NUMBERS = (int, float)
# A meter, such as a hand-written running average, is an object with a few attributes that are all of these types.
_METER_ATTRIBUTE_TYPES = frozenset({*PLAIN, torch.Tensor, list, deque})
_MOST_METER_ATTRIBUTES = 16
# The modules of these packages keep nothing but buffers from one step to the next, or else the state of a strategy.
_FRAMEWORKS = ("torch", "deepspeed")

_NO_SAVED_TENSORS = SavedTensors(())


class StateIndex:
    """The places where a LightningModule keeps state.

    Finding them takes a walk over all modules, so it is done once an epoch and not for each Snapshot.
    """

    def __init__(self, module: Any, written_names: Collection[str], internals: Collection[str]) -> None:
        """`written_names` are of tensors that the step updates, and `internals` of Lightning's own attributes."""
        self.root = module
        self.results = results_of(module.trainer)
        """Lightning's store of the values that the running loop has logged."""
        self.skipped_names = frozenset({*MODULE_INTERNALS, *internals, "_buffers"})
        """The attributes that belong to torch and Lightning, and are not searched."""
        self.metrics: list[Any] = []
        self.buffer_dicts: list[dict[str, Any]] = []
        """The buffers of each module that has any."""
        self.attribute_dicts: list[dict[str, Any]] = []
        """The attributes of each submodule that a step may assign to."""
        self.dicts_to_search: list[dict[str, Any]] = []
        """The `attribute_dicts` that hold tensors, containers or generators, which may also change in place."""
        for submodule in module.modules():
            self._add(submodule)

        self.written_tensors: list[torch.Tensor] = []
        """The tensors that a rehearsal saw the step update."""
        if written_names:
            self.written_tensors = [tensor for name, tensor in tensors_by_name(module).items() if name in written_names]

    def _add(self, module: torch.nn.Module) -> None:
        attributes = vars(module)
        is_metric = is_a(module, "Metric")
        if is_metric:
            self.metrics.append(module)
        if attributes["_buffers"]:
            self.buffer_dicts.append(attributes["_buffers"])
        if module is self.root or package_name(module) in _FRAMEWORKS:
            return
        self.attribute_dicts.append(attributes)
        if not is_metric and self._has_mutable_state(attributes):
            self.dicts_to_search.append(attributes)

    def _has_mutable_state(self, attributes: dict[str, Any]) -> bool:
        return any(type(attributes[name]) in _MUTABLE_STATE for name in attributes.keys() - self.skipped_names)


class NotUndone(NamedTuple):
    """The names of the state that a step has changed, and that `Snapshot.undo` did not put back."""

    numbers: list[str]
    """The LightningModule's numbers that the step has assigned to."""
    tensors: list[str]
    """The tensors that were too large to be copied."""


class Snapshot:
    """The attributes, buffers, metrics and logged values of a module, and the random states, at one moment.

    One is taken before every call of the step, so it copies as little as it can:

    - Dicts, which include the attributes of modules and meters, are copied shallowly. That undoes any assignment.
    - Lists and deques have their items saved, and generators their state.
    - Small tensors have their values saved, in one flat copy for each device and dtype. For a larger tensor that the
      step is not known to write to, only the version is noted, so that a change can at least be reported.

    Everything is put back in place, so other references to the same containers and tensors stay valid.
    """

    def __init__(self, index: StateIndex, device: torch.device, inputs: Iterable[torch.Tensor] = ()) -> None:
        """The values of `inputs` are saved too, whatever their size."""
        self.random = RandomState(device)
        self._index = index
        self._root_attributes = dict(vars(index.root))
        self._dicts = copies_of((*index.attribute_dicts, *index.buffer_dicts, *logged_state(index.results)))
        self._lists: list[tuple[Any, int, list[Any]]] = []
        """Each list or deque, the position from which its items were saved, and those items."""
        self._generators: list[tuple[Any, Any]] = []
        """Each generator of torch or NumPy, with its state."""
        self._tensors: list[Any] = []
        """The tensors that were found. A buffer that is None may be among them."""
        for buffers in index.buffer_dicts:
            self._tensors.extend(buffers.values())
        for attributes in (self._root_attributes, *index.dicts_to_search):
            self._search(attributes, _MAX_DEPTH)
        for metric in index.metrics:
            self._search_metric(metric)
        self._save_tensor_values(inputs)

    # Saving.

    def _search(self, attributes: dict[Any, Any], depth_left: int) -> None:
        """Save the lists, generators, dicts and meters among these attributes, and collect the tensors."""
        for name in attributes.keys() - self._index.skipped_names:
            value = attributes[name]
            kind = type(value)
            if kind in PLAIN:
                continue
            if kind is torch.Tensor:
                self._tensors.append(value)
            elif kind is list:
                start = max(len(value) - _MOST_ITEMS, 0)
                self._lists.append((value, start, value[start:]))
            elif kind is deque:
                self._lists.append((value, 0, list(value)))
            elif kind is torch.Generator:
                self._generators.append((value, value.get_state()))
            elif kind is np.random.Generator:
                self._generators.append((value, value.bit_generator.state))
            elif depth_left > 0 and (entries := _entries_of(value)) is not None:
                self._dicts.append((entries, dict(entries)))
                self._search(entries, depth_left - 1)

    def _search_metric(self, metric: Any) -> None:
        for value in metric.metric_state.values():
            if type(value) is list:
                # A metric empties its lists in place, so saving the end would not do.
                self._lists.append((value, 0, list(value)))
            else:
                self._tensors.append(value)

    def _save_tensor_values(self, inputs: Iterable[torch.Tensor]) -> None:
        small_by_type: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        self._large_versions: list[tuple[torch.Tensor, int | None]] = []
        for tensor in self._tensors:
            if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.requires_grad:
                continue
            if tensor.nbytes > _ALWAYS_COPIED_BYTES:
                self._large_versions.append((tensor, version_of(tensor)))
            else:
                small_by_type.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        self._flat_copies = [(group, flat_copy(group)) for group in small_by_type.values()]

        written = list(inputs)
        for tensor in self._index.written_tensors:
            if tensor.nbytes <= _MOST_COPIED_BYTES:
                written.append(tensor)
        self._written = SavedTensors(written) if written else _NO_SAVED_TENSORS

    # Putting back.

    def restore(self) -> None:
        """Put back everything that was saved, as after a recomputation. A failed attempt takes `undo` instead."""
        _refill(vars(self._index.root), self._root_attributes)
        self._restore_contents()

    def undo(self) -> NotUndone:
        """Put back what a step would otherwise change twice, and return the names of the numbers and tensors that stay.

        Unlike `restore`, this leaves the LightningModule's own flags, numbers and new attributes as they are. They
        often mark what has been done once, such as building a cache, and are only right together.
        """
        not_undone = NotUndone(self._assigned_numbers(), self._tensors_changed_without_a_copy())
        attributes = vars(self._index.root)
        for name, value in list(attributes.items()):
            saved = self._root_attributes.get(name)
            if name in self._index.skipped_names or value is saved:
                continue
            if _is_replacement(value, saved):
                attributes[name] = saved
            elif any(tensor.grad_fn for tensor in tensors_in(value, objects=False)):
                attributes[name] = detached(value)  # Its graph would keep the activations.
        self._restore_contents()
        return not_undone

    def _assigned_numbers(self) -> list[str]:
        """Return the names of the LightningModule's numbers that have another value now."""
        attributes = vars(self._index.root)
        names = []
        for name, saved in self._root_attributes.items():
            if type(saved) in _NUMBERS and _has_changed(attributes.get(name), saved):
                names.append(name)
        return names

    def _tensors_changed_without_a_copy(self) -> list[str]:
        """Return the names of the tensors that have changed, or that the step is known to update, and have no copy."""
        changed_ids = {id(tensor) for tensor, version in self._large_versions if version_of(tensor) != version}
        changed_ids.update(map(id, self._index.written_tensors))
        changed_ids -= self._written.ids
        if not changed_ids:
            return []
        return [name for name, tensor in tensors_by_name(self._index.root).items() if id(tensor) in changed_ids]

    def _restore_contents(self) -> None:
        """Put back everything except the LightningModule's own attributes."""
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
        for group, flat in self._flat_copies:
            saved_values = flat.split([tensor.numel() for tensor in group])
            for tensor, values in zip(group, saved_values, strict=False):
                write_back(tensor, values.view(tensor.shape))
        self._written.restore()


def copies_of(dicts: Iterable[dict[Any, Any]]) -> list[DictCopy]:
    """Return each dict with a shallow copy of it, for `put_back`."""
    return [(entries, dict.copy(entries)) for entries in dicts]


def put_back(copies: Iterable[DictCopy]) -> None:
    """Give each dict the entries of its copy again, in place."""
    for entries, saved in copies:
        _refill(entries, saved)


def _refill(entries: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for name in entries.keys() - saved.keys():
        del entries[name]
    for name, value in saved.items():
        entries[name] = value


def _entries_of(value: Any) -> dict[Any, Any] | None:
    """Return a small dict itself or the attributes of a meter, and None for anything else."""
    if type(value) in _DICTS:
        return value if len(value) <= _MOST_ITEMS else None
    attributes = attributes_of(value)
    if type(attributes) is not dict or not 0 < len(attributes) <= _MOST_METER_ATTRIBUTES:
        return None
    is_meter = _METER_ATTRIBUTE_TYPES.issuperset(map(type, attributes.values()))
    return attributes if is_meter else None


def _has_changed(value: Any, saved_number: float) -> bool:
    """Return whether a value is no longer the saved number. Any number may follow a NaN, which equals nothing."""
    if type(value) not in _NUMBERS:
        return True
    was_nan = isinstance(saved_number, float) and math.isnan(saved_number)
    return value != saved_number and not was_nan


def _is_replacement(value: Any, saved: Any) -> bool:
    """Return whether the step has assigned new state of the same kind, as `self.total = self.total + x` does."""
    if isinstance(value, torch.Tensor) and isinstance(saved, torch.Tensor):
        return value.shape == saved.shape
    return type(value) is type(saved) and type(value) in _CONTAINERS
