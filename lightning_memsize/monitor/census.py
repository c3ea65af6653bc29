"""Counts the tensor memory that can be reached from Python, and says which attribute holds it."""

import sys
import types
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.objects import PLAIN, Walker, contents_of
from lightning_memsize._compat.torch_tensors import MODULE_INTERNALS, inner_tensors
from lightning_memsize.records.notes import PREDICTIONS

# These bound the time of one walk.
_MOST_VISITS, _DEEPEST = 8192, 5
_NOT_ENTERED = (torch.Tensor, type, types.ModuleType, types.FunctionType, types.MethodType, Dataset, DataLoader)


@dataclass(frozen=True)
class Holder:
    """An attribute, and the tensors behind it that nothing counted earlier holds."""

    name: str
    size_bytes: int
    graphs: int
    """How many of the tensors keep an autograd graph."""
    in_metric: bool


class Census:
    """A running total over one device, in which each storage counts once. It keeps them alive: drop it soon."""

    def __init__(self, device: torch.device) -> None:
        self.total_bytes = 0
        self.graphs = 0
        self.storages: dict[int, tuple[torch.UntypedStorage, int]] = {}
        self._device = device
        self._walker = Walker(_leads_to, deepest=_DEEPEST, most_visits=_MOST_VISITS)

    def add(self, value: Any, *, whole: bool = True) -> int:
        """Count what `value` holds. Without `whole`, a view (a slice of the dataset) counts as its own elements."""
        before = self.total_bytes
        for found, weight in self._walker.walk(value):
            if issubclass(type(found), torch.Tensor):
                self._count(found, weight, whole)
        return self.total_bytes - before

    def add_training_state(self, trainer: Trainer) -> None:
        """Parameters, gradients, optimizer state and DDP's buckets."""
        ddp = ddp_of(trainer)
        in_buckets = ddp is not None and ddp.gradient_as_bucket_view
        for parameter in trainer.lightning_module.parameters():
            self._count(parameter)
            if parameter.is_leaf and parameter.grad is not None and not in_buckets:
                self._count(parameter.grad)
        for optimizer in trainer.optimizers:
            # ZeroRedundancyOptimizer keeps this rank's state in the optimizer that it wraps.
            for state in list(getattr(optimizer, "optim", optimizer).state.values()):
                self.add(state)
        self.total_bytes += bucket_bytes(trainer)

    def add_attributes(self, trainer: Trainer) -> list[Holder]:
        """Whatever else the module and the callbacks hold."""
        holders = []
        for prefix, owner in self._owners(trainer):
            attributes = vars(owner)
            in_metric = hasattr(type(owner), "compute") and hasattr(type(owner), "reset")
            for name in sorted(attributes.keys() - MODULE_INTERNALS):
                value = attributes[name]
                if type(value) in PLAIN:
                    continue
                for key, item in list(value.items()) if name == "_buffers" else [(name, value)]:
                    graphs = self.graphs
                    if size_bytes := self.add(item):
                        holders.append(Holder(f"{prefix}.{key}", size_bytes, self.graphs - graphs, in_metric))
        if trainer.predicting and (size_bytes := self.add(trainer.predict_loop.predictions)):
            holders.append(Holder(PREDICTIONS, size_bytes, 0, False))
        return holders

    def add_globals(self, trainer: Trainer) -> list[Holder]:
        """Containers among the class attributes of the module, and among the globals of its file."""
        kind = type(trainer.lightning_module)
        scopes = {f"{kind.__name__}.": kind, "": sys.modules.get(kind.__module__, kind)}
        holders = []
        for prefix, scope in scopes.items():
            for name, value in list(vars(scope).items()):
                graphs = self.graphs
                if issubclass(type(value), list | dict | deque) and (size_bytes := self.add(value)):
                    holders.append(Holder(prefix + name, size_bytes, self.graphs - graphs, False))
        return holders

    def _owners(self, trainer: Trainer) -> list[tuple[str, Any]]:
        owners: list[tuple[str, Any]] = list(trainer.lightning_module.named_modules(prefix="self"))
        owners += [
            (type(callback).__name__, callback)
            for callback in trainer.callbacks  # type: ignore[attr-defined]
            if callback is not trainer.progress_bar_callback and not is_a(callback, "MemSizeCallback")
        ]
        elsewhere = [trainer, trainer.datamodule, *trainer.optimizers, *trainer.loggers]  # type: ignore[attr-defined]
        self._walker.entered.update(map(id, elsewhere), (id(owner) for _, owner in owners))
        return owners

    def _count(self, tensor: torch.Tensor, weight: float = 1.0, whole: bool = True) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            return
        if tensor.grad_fn is not None:
            self.graphs += round(weight)
        for inner in inner_tensors(tensor):
            if inner.device.type != self._device.type or (inner.device.index or 0) != (self._device.index or 0):
                continue
            try:
                storage = inner.untyped_storage()
            except RuntimeError:  # oneDNN tensors, and wrappers that escaped from torch.func, have none.
                continue
            if id(storage) not in self.storages:
                size_bytes = storage.nbytes()
                if weight > 1 or not whole:
                    size_bytes = min(size_bytes, inner.numel() * inner.element_size())
                self.storages[id(storage)] = (storage, size_bytes)
                self.total_bytes += round(size_bytes * weight)


def resident(trainer: Trainer, device: torch.device, *passing: Any) -> Census:
    """Everything that the run holds now, with `passing` values such as the batch."""
    census = Census(device)
    census.add_training_state(trainer)
    for value in passing:
        census.add(value, whole=False)
    census.add_attributes(trainer)
    return census


def ddp_of(trainer: Trainer) -> DistributedDataParallel | None:
    return trainer.model if isinstance(trainer.model, DistributedDataParallel) else None


def bucket_bytes(trainer: Trainer) -> int:
    """The size of DDP's buckets. They live in C++, and are as large as the dense gradients that it reduces."""
    ddp = ddp_of(trainer)
    if ddp is None:
        return 0
    sparse = {
        id(module.weight)
        for module in ddp.modules()
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse
    }
    return sum(
        parameter.numel() * parameter.element_size()
        for name, parameter in ddp.module.named_parameters()
        if parameter.requires_grad and id(parameter) not in sparse and name not in ddp.parameters_to_ignore
    )


def _leads_to(value: Any) -> Sequence[Any]:
    """The walker's policy for a census: a module's weights, and no data or code."""
    if issubclass(type(value), torch.nn.Module):
        return (*value.parameters(), *value.buffers())
    return () if issubclass(type(value), _NOT_ENTERED) else contents_of(value)
