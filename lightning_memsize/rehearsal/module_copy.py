"""The copy that is rehearsed: the user's module or batch, with a hollow tensor in place of each real one."""

import ast
import copy
import io
import itertools
import queue
import threading
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils.data import DataLoader, Dataset

from lightning_memsize._compat.classes import is_a, package_name
from lightning_memsize._compat.deepspeed import whole_shape
from lightning_memsize._compat.torch_tensors import (
    as_class_of,
    as_parameter,
    gradient_hooks,
    inner_tensors,
    is_dtensor,
    rebuild,
    wrapped_by,
)
from lightning_memsize.isolation.copying import Copier, Withheld
from lightning_memsize.isolation.journal import LARGEST_ARRAY_BYTES, Journal
from lightning_memsize.isolation.outside import TRACKERS
from lightning_memsize.isolation.randomness import redirected
from lightning_memsize.process.objects import LONGEST, PLAIN
from lightning_memsize.process.patching import Silent, answer, ignore
from lightning_memsize.records.trace import Block
from lightning_memsize.tracing.context import Context
from lightning_memsize.tracing.fake_streams import stand_in_for
from lightning_memsize.tracing.hollow import blocks_of, slot_of

_COPYABLE_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))


class HollowCopier(Copier):
    """Copies objects, with a hollow tensor for each real one. Use it with the recorder paused."""

    def __init__(self, context: Context, trainer: object = None) -> None:
        super().__init__()
        self._context, self._trainer = context, trainer
        self._views: dict[Any, torch.Tensor] = {}
        self._met_weights = False
        self.unsharded: Mapping[int, torch.Tensor] = {}
        """By the id of each of FSDP2's shards, a meta tensor to copy in its place."""
        self.resident: list[weakref.ref[torch.UntypedStorage]] = []
        """Copies of storages that are on the accelerator already."""
        self.addresses: set[int] = set()
        """Of the originals of those."""
        self.blocks: set[Block] = set()
        """In place of the addresses, for originals that are hollow themselves."""

    def guard_the_rest(self, journal: Journal) -> None:
        """Have the journal look after what the copies share with the originals, and what their code names."""
        copies = {key: each for key, each in self.memo.items() if isinstance(each, torch.nn.Module)}
        journal.substitute = partial(_substitute, weakref.WeakValueDictionary(copies), self._trainer)
        journal.keep(*itertools.filterfalse(_is_fsdp_state, self.still_shared()))

    def redirect(self, *functions: Any) -> Any:
        """Functions that reach copies in place of the models that they hold. If they hold none, the same ones."""
        self._met_weights = False
        duplicates = self.copy(functions)
        return duplicates if self._met_weights else functions

    def own(self, value: Any) -> Any:
        """A copy that may be written to, or None if there can be none."""
        if (duplicate := self.copy(value)) is not value:
            return duplicate
        is_bare = not (vars(value) or hasattr(value, "__del__"))
        return self.remember(value, copy.copy(value)) if is_bare else None

    def copy(self, value: Any, depth: int = 0) -> Any:
        self._met_weights |= isinstance(value, torch.nn.Module | torch.nn.Parameter)
        return super().copy(value, depth)

    def duplicate(self, value: Any, depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value, depth)
        if isinstance(value, torch.jit.ScriptModule):
            return value  # Replaced by `copy_scripted`, as it can only be copied through ops.
        if isinstance(value, torch.nn.Module):
            return self._module(super().duplicate(value, depth))
        if _is_fsdp_state(value) or type(value).__module__.startswith("torch.distributed.tensor."):
            return value
        if is_a(value, "Trainer"):
            return self._trainer
        if isinstance(value, Dataset | DataLoader):
            return Copier().copy(value)
        if isinstance(value, np.ndarray) and value.nbytes <= LARGEST_ARRAY_BYTES and type(value) is np.ndarray:
            return value.copy()
        if isinstance(value, io.IOBase) and not value.closed and value.writable():
            return io.StringIO() if isinstance(value, io.TextIOBase) else io.BytesIO()
        if isinstance(value, type(threading.Lock())):
            return threading.Lock()
        if (other := _harmless(value)) is not value:
            return other
        return super().duplicate(value, depth)

    def _module(self, module: torch.nn.Module) -> torch.nn.Module:
        if is_a(module, "LightningModule"):
            vars(module).update(log=ignore, log_dict=ignore, print=ignore)
        if is_a(module, "Metric") and hasattr(module, "sync_on_compute"):
            ranks = getattr(self._trainer, "world_size", 1)
            vars(module).update(distributed_available_fn=answer(ranks > 1), dist_sync_fn=partial(_gather, ranks))
        return module

    def _hollow(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_sparse or wrapped_by(tensor):
            return rebuild(tensor, self._hollow)
        # Two tensors over the same memory, as weights tied through `.data` are, stay that way.
        storage = tensor.untyped_storage()
        key = (storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        if key not in self._views:
            self._views[key] = self._context.adopt(tensor)
            if blocks := blocks_of(tensor):
                self.blocks.update(blocks)
            elif tensor.device.type == self._context.target.kind != "cpu":
                self.addresses.add(storage.data_ptr())
            else:
                return self._views[key].detach()
            self.resident.append(weakref.ref(self._views[key].untyped_storage()))
        return self._views[key].detach()

    def _tensor(self, tensor: torch.Tensor, depth: int) -> torch.Tensor:
        if (shape := whole_shape(tensor)) is not None:
            whole = self._context.adopt(torch.empty(shape, dtype=tensor.dtype, device="meta"))
            return as_parameter(whole, tensor.requires_grad)
        is_weight, source = isinstance(tensor, torch.nn.Parameter), self.unsharded.get(id(tensor), tensor)
        data = self._hollow(source.data if isinstance(source, UninitializedTensorMixin) else source)
        for part in inner_tensors(data) if is_weight else ():
            if (part.is_floating_point() or type(tensor) is not torch.nn.Parameter) and (slot := slot_of(part)):
                slot.value = None
        if is_dtensor(tensor) or data.layout is not torch.strided or type(data) is not torch.Tensor:
            return as_parameter(data, tensor.requires_grad) if is_weight else data
        duplicate = self.remember(tensor, as_class_of(tensor, data))
        vars(duplicate).update(self.copy(vars(tensor), depth))
        if not isinstance(tensor, UninitializedTensorMixin):
            before, after = gradient_hooks(tensor)
            for hook in before:
                duplicate.register_hook(self.copy(hook, depth))
            for hook in after:
                duplicate.register_post_accumulate_grad_hook(self.copy(hook, depth))
        return duplicate


def _gather(ranks: int, tensor: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    """What a metric receives, if every rank holds as much as this one."""
    return [tensor.clone() for _ in range(ranks)]


def _is_fsdp_state(value: Any) -> bool:
    """It leads to the original module, and to the shards, which the trace counts through the parameters."""
    return str(type(value).__module__).startswith("torch.distributed.fsdp") and not isinstance(value, torch.nn.Module)


def _harmless(value: Any) -> Any:
    """What takes the place of an object whose use cannot be undone. Any other is returned as it is."""
    kind = type(value)
    if issubclass(kind, np.ndarray) and (kind is np.memmap or value.nbytes > LARGEST_ARRAY_BYTES):
        duplicate = value.view()
        duplicate.flags.writeable = False
        return duplicate
    if issubclass(kind, _COPYABLE_ITERATORS):
        return copy.copy(value)
    if kind is itertools.count:  # Python 3.14 no longer copies one, but it still prints its state.
        return itertools.count(*ast.literal_eval(repr(value).removeprefix("count")[:-1] + ",)"))
    if (stand_in := stand_in_for(value)) is not value:
        return stand_in
    if kind is queue.SimpleQueue:
        return queue.Queue()
    if hasattr(kind, "__next__") and not (issubclass(kind, io.IOBase) and _can_be_undone(value)):
        return Withheld()
    is_logger = is_a(value, "SummaryWriter") or (is_a(value, "Logger") and hasattr(value, "log_metrics"))
    is_tracker = package_name(value) in TRACKERS and kind.__name__ != "Config"
    return Silent() if is_logger or is_tracker or package_name(value) == "_csv" else value


def _can_be_undone(file: io.IOBase) -> bool:
    return file.closed or file.writable() or file.seekable()


def _substitute(modules: Mapping[int, torch.nn.Module], trainer: object, value: Any) -> Any:
    """What a global or a class attribute stands for during the rehearsal."""
    kind = type(value)
    if kind in PLAIN or kind is torch.Tensor:
        return value
    if kind is list or kind is dict:
        return Copier().copy(value) if len(value) > LONGEST else value
    if "method" in kind.__name__ or "function" in kind.__name__:
        return redirected(value)
    return trainer if is_a(value, "Trainer") else modules[id(value)] if id(value) in modules else _harmless(value)


def copy_scripted(module: torch.nn.Module, copier: HollowCopier, context: Context) -> None:
    """Have `copier` use hollow copies of the TorchScript modules in `module`. Call it with the recorder running."""
    if not isinstance(module, torch.jit.ScriptModule):
        for child in module.children():
            copy_scripted(child, copier, context)
        return
    context.note("TorchScript modules are counted as if they ran eagerly. Their optimized graphs can keep more.")
    with torch.no_grad(), context.uncounted():
        duplicate = copy.deepcopy(module)
    for weight, original in zip(duplicate.parameters(), module.parameters(), strict=True):
        weight.requires_grad_(original.requires_grad)
    copier.remember(module, duplicate)
