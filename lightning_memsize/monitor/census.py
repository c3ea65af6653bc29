"""The census: a count of the tensor memory that can be reached from Python, by the attribute that holds it."""

import itertools
import sys
import types
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.objects import PLAIN, Walker, attributes_of, contents_of
from lightning_memsize._compat.torch_tensors import MODULE_INTERNALS, inner_tensors
from lightning_memsize.records.notes import PREDICTIONS

# These two bound the time that the search from one value takes.
_MOST_OBJECTS = 8192
_MAX_DEPTH = 5
# The search does not look inside tensors, code or data sets.
_NOT_ENTERED = (torch.Tensor, type, types.ModuleType, types.FunctionType, types.MethodType, Dataset, DataLoader)


@dataclass(frozen=True)
class TensorHolder:
    """An attribute or a global, with the tensors that it leads to and that the census had not counted before."""

    name: str
    """The name as the user's code has it, such as ``self.outputs``."""
    size_bytes: int
    graph_count: int
    """The number of the holder's tensors that keep an autograd graph."""
    is_in_metric: bool
    """Whether the holder is an attribute of a metric, which is any object with `compute` and `reset` methods."""
    full_bytes: int | None = None
    """The size that the holder will stop at, if it is a deque with a `maxlen`, or holds its tensors in one."""


class Census:
    """A running total of the tensor memory on one device, in which each storage counts once.

    Whatever is added first gets a shared storage, so the order matters: after `add_training_state`, an attribute that
    only refers to weights holds nothing. A long container is sampled, and each tensor found in it is weighted by the
    number of items that it stands for.

    A census keeps every storage that it has counted alive, so drop it soon.
    """

    def __init__(self, device: torch.device) -> None:
        self.total_bytes = 0
        self.graph_count = 0
        """The number of tensors seen that keep an autograd graph."""
        self.storages: dict[int, tuple[torch.UntypedStorage, int]] = {}
        """Each storage that was counted, with the bytes of it that were counted, by the storage's id."""
        self._device_type = device.type
        self._device_index = device.index or 0
        self._walker = Walker(_contents_to_search, deepest=_MAX_DEPTH, most_visits=_MOST_OBJECTS)

    def add(self, value: Any, *, whole_storages: bool = True) -> int:
        """Count the tensors that `value` leads to, and return by how many bytes the total has grown.

        Without `whole_storages`, a view counts only as its own elements. A batch can be a slice of the whole dataset.
        """
        total_before = self.total_bytes
        for item, weight in self._walker.walk(value):
            # isinstance would read `__class__`, which runs code on lazy proxies.
            if issubclass(type(item), torch.Tensor):
                self._add_tensor(item, weight, whole_storages)
        return self.total_bytes - total_before

    def new_storages_in(self, value: Any) -> list[torch.UntypedStorage]:
        """Count the tensors that `value` leads to, and return their storages that had not been counted before."""
        count_before = len(self.storages)
        self.add(value)
        newest_first = itertools.islice(reversed(self.storages.values()), len(self.storages) - count_before)
        return [storage for storage, _ in newest_first]

    def leave_out_parts_of(self, trainer: Trainer) -> None:
        """Do not follow a value to the Trainer, to its parts, or to the modules and callbacks."""
        self._leave_out(trainer, _attribute_owners(trainer))

    def _leave_out(self, trainer: Trainer, owners: list[tuple[str, Any]]) -> None:
        trainer_parts = [trainer, trainer.datamodule, *trainer.optimizers, *trainer.loggers]  # type: ignore[attr-defined]
        self._walker.entered.update(id(part) for part in trainer_parts)
        self._walker.entered.update(id(owner) for _, owner in owners)

    def add_training_state(self, trainer: Trainer) -> None:
        """Count the parameters, the gradients, the optimizers' state and DDP's buckets."""
        ddp = ddp_of(trainer)
        gradients_are_in_buckets = ddp is not None and ddp.gradient_as_bucket_view
        for parameter in trainer.lightning_module.parameters():
            self._add_tensor(parameter)
            if parameter.is_leaf and parameter.grad is not None and not gradients_are_in_buckets:
                self._add_tensor(parameter.grad)
        for optimizer in trainer.optimizers:
            # ZeroRedundancyOptimizer keeps this rank's state in the optimizer that it wraps.
            local_optimizer = getattr(optimizer, "optim", optimizer)
            for state in list(local_optimizer.state.values()):
                self.add(state)
        self.total_bytes += bucket_bytes(trainer)

    def add_attributes(self, trainer: Trainer) -> list[TensorHolder]:
        """Count the buffers and attributes of the modules and callbacks, and return those that add to the total."""
        owners = _attribute_owners(trainer)
        self._leave_out(trainer, owners)

        holders = []
        for owner_name, owner in owners:
            is_metric = hasattr(type(owner), "compute") and hasattr(type(owner), "reset")
            for name, value in _buffers_and_attributes(owner):
                if holder := self._add_holder(f"{owner_name}.{name}", value, is_in_metric=is_metric):
                    holders.append(holder)
        if trainer.predicting and (size_bytes := self.add(trainer.predict_loop.predictions)):
            holders.append(TensorHolder(PREDICTIONS, size_bytes, graph_count=0, is_in_metric=False))
        return holders

    def add_globals(self, trainer: Trainer) -> list[TensorHolder]:
        """Count the containers in the module's class and among its file's globals, and return those that add bytes."""
        module_class = type(trainer.lightning_module)
        python_module = sys.modules.get(module_class.__module__, module_class)
        holders = []
        for prefix, scope in ((f"{module_class.__name__}.", module_class), ("", python_module)):
            for name, value in list(vars(scope).items()):
                if not issubclass(type(value), list | dict | deque):
                    continue
                if holder := self._add_holder(prefix + name, value, is_in_metric=False):
                    holders.append(holder)
        return holders

    def _add_holder(self, name: str, value: Any, *, is_in_metric: bool) -> TensorHolder | None:
        """Count a named value, and return it as a holder if it has added to the total."""
        graphs_before = self.graph_count
        size_bytes = self.add(value)
        if not size_bytes:
            return None
        return TensorHolder(
            name, size_bytes, self.graph_count - graphs_before, is_in_metric, _full_bytes(value, size_bytes)
        )

    def _add_tensor(self, tensor: torch.Tensor, weight: float = 1.0, whole_storages: bool = True) -> None:
        """Count a tensor that stands for `weight` tensors like it."""
        if torch.nn.parameter.is_lazy(tensor):
            return
        if tensor.grad_fn is not None:
            self.graph_count += round(weight)
        for inner in inner_tensors(tensor):
            device = inner.device
            if device.type != self._device_type or (device.index or 0) != self._device_index:
                continue
            try:
                storage = inner.untyped_storage()
            except RuntimeError:  # oneDNN tensors, and wrappers that escaped from torch.func, have no storage.
                continue
            if id(storage) in self.storages:
                continue
            size_bytes = storage.nbytes()
            # The items of a sampled container may all be views of one storage, which must not be multiplied.
            if weight > 1 or not whole_storages:
                size_bytes = min(size_bytes, inner.numel() * inner.element_size())
            self.storages[id(storage)] = (storage, size_bytes)
            self.total_bytes += round(size_bytes * weight)


def _full_bytes(value: Any, size_bytes: int) -> int | None:
    """Return the size of a value once it is full, if its longest container is a deque with a `maxlen`."""
    candidates = [value]
    if not issubclass(type(value), deque):
        candidates += attributes_of(value).values()
    containers = [each for each in candidates if issubclass(type(each), list | dict | deque) and each]
    longest = max(containers, key=len, default=None)
    if isinstance(longest, deque) and longest.maxlen is not None:
        return size_bytes * longest.maxlen // len(longest)
    return None


def take_census(trainer: Trainer, device: torch.device, *live_values: Any) -> Census:
    """Return a census of all that the run holds on the device now, including `live_values` such as the batch."""
    census = Census(device)
    census.add_training_state(trainer)
    for value in live_values:
        census.add(value, whole_storages=False)
    census.add_attributes(trainer)
    return census


def ddp_of(trainer: Trainer) -> DistributedDataParallel | None:
    """Return the DDP wrapper around the Trainer's module, if it has one."""
    if isinstance(trainer.model, DistributedDataParallel):
        return trainer.model
    return None


def bucket_bytes(trainer: Trainer) -> int:
    """Return the size of DDP's buckets. They live in C++, and are as large as the dense gradients that DDP reduces."""
    ddp = ddp_of(trainer)
    if ddp is None:
        return 0
    sparse_weight_ids = set()
    for module in ddp.modules():
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse:
            sparse_weight_ids.add(id(module.weight))

    size_bytes = 0
    for name, parameter in ddp.module.named_parameters():
        has_dense_gradient = parameter.requires_grad and id(parameter) not in sparse_weight_ids
        if has_dense_gradient and name not in ddp.parameters_to_ignore:
            size_bytes += parameter.numel() * parameter.element_size()
    return size_bytes


def named_attributes(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    """Yield each buffer and attribute of the modules and callbacks that could lead to a tensor, after its name."""
    for owner_name, owner in _attribute_owners(trainer):
        for name, value in _buffers_and_attributes(owner):
            yield f"{owner_name}.{name}", value


def _attribute_owners(trainer: Trainer) -> list[tuple[str, Any]]:
    """Return the modules and callbacks whose attributes are counted, each after the name that a warning gives it."""
    owners: list[tuple[str, Any]] = list(trainer.lightning_module.named_modules(prefix="self"))
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if callback is not trainer.progress_bar_callback and not is_a(callback, "MemSizeCallback"):
            owners.append((type(callback).__name__, callback))
    return owners


def _buffers_and_attributes(owner: Any) -> list[tuple[str, Any]]:
    """Return the name and value of each buffer of an object, and of each attribute that could lead to a tensor."""
    attributes = vars(owner)
    named_values = []
    for name in sorted(attributes.keys() - MODULE_INTERNALS):
        value = attributes[name]
        if type(value) in PLAIN:
            continue
        if name == "_buffers":
            named_values.extend(value.items())
        else:
            named_values.append((name, value))
    return named_values


def _contents_to_search(value: Any) -> Sequence[Any]:
    """Return the objects that the search goes on to from `value`. A module leads only to its weights and buffers."""
    value_type = type(value)
    if issubclass(value_type, torch.nn.Module):
        return (*value.parameters(), *value.buffers())
    if issubclass(value_type, _NOT_ENTERED):
        return ()
    return contents_of(value)
