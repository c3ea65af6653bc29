"""Making the user's objects hollow where they are. Only a rehearsal's own process, which ends with it, does this."""

import copy
import functools
import io
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils.data import DataLoader, Dataset

from lightning_memsize._compat.classes import is_a, package_name
from lightning_memsize._compat.deepspeed import whole_shape
from lightning_memsize._compat.objects import LONGEST, PLAIN, attributes_of, contents_of, slots_of
from lightning_memsize._compat.patching import Silent, answer, ignore
from lightning_memsize._compat.torch_compile import is_compiler
from lightning_memsize._compat.torch_tensors import (
    as_class_of,
    as_parameter,
    gradient_hooks,
    inner_tensors,
    is_dtensor,
    rebuild,
    swap_contents,
    wrapped_by,
)
from lightning_memsize.isolation.device_memory import place_of
from lightning_memsize.isolation.outside import TRACKERS
from lightning_memsize.records.trace import Block
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.fake_streams import stand_in_for
from lightning_memsize.rehearsal.tracing.hollow import blocks_of, slot_of

# How far to follow plain objects from the nearest module.
_DEEPEST = 12
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
# No tensor of the model is found inside these.
_CLOSED = (type, ModuleType, np.ndarray, np.generic, io.IOBase, Dataset, DataLoader, torch.jit.ScriptModule)
_CLOSED_PACKAGES = {"threading", "concurrent", "multiprocessing", "asyncio", "logging", "typing", "unittest", "_pytest"}
_CLOSED_MODULES = ("torch.distributed.tensor.", "torch.distributed.fsdp")

# What has been replaced is never freed, since it may be on the GPU.
_replaced: list[Any] = []


class Hollower:
    """Turns the tensors that some objects hold into hollow ones. Use it with the recorder paused.

    Each tensor stays the same Python object, so closures, hooks and optimizers that refer to it see the hollow one too.
    A tensor that is not found, such as a global one, stays real, and the recorder remembers the ops on it.
    """

    def __init__(self, context: TraceContext, trainer: Any = None) -> None:
        """`trainer` is the rehearsal's own."""
        self.unsharded: Mapping[int, torch.Tensor] = {}
        """By the id of each of FSDP2's shards, a meta tensor whose shape it takes."""
        self.resident: list[weakref.ref[torch.UntypedStorage]] = []
        """The hollow storages whose real ones are on the accelerator already."""
        self.addresses: set[int] = set()
        """Where those real ones are."""
        self.blocks: set[Block] = set()
        """In place of the addresses, for a script's tensors, which are hollow to begin with."""
        self.modules: list[torch.nn.Module] = []
        """All that have been met, in that order."""
        self._context = context
        self._trainer = trainer
        self._views: dict[Any, torch.Tensor] = {}
        self._successors: dict[int, Any] = {}
        """By the id of each object that has been met, what takes its place, which is mostly the object itself."""
        self._met: list[Any] = []

    def hollow(self, value: Any, depth: int = 0) -> Any:
        """Make all that `value` leads to hollow. Returns it, or what must take its place in whatever holds it."""
        if type(value) in PLAIN:
            return value
        if id(value) not in self._successors:
            self.replace(value, value)
            self._successors[id(value)] = self._successor_of(value, depth)
        return self._successors[id(value)]

    def replace(self, value: Any, successor: Any) -> None:
        self._successors[id(value)] = successor
        self._met.append(value)  # So that its id is not used again.

    def _successor_of(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return self._hollow_in_place(value, depth)
        if issubclass(kind, torch.nn.Module) and not issubclass(kind, torch.jit.ScriptModule):
            self._enter(value, 0)
            self._quieten(value)
        elif (stand_in := self._stand_in_for(value)) is not value:
            _replaced.append(value)
            return stand_in
        elif depth < _DEEPEST and not _is_closed(value):
            self._enter(value, depth + 1)
        return value

    def _enter(self, value: Any, depth: int) -> None:
        """Go through what an object holds. A dict or a list is also given the successors of its items."""
        for holder in (value, attributes_of(value)):
            for key, item in _entries_of(holder):
                if (successor := self.hollow(item, depth)) is not item:
                    # Through the base class, since subclasses often forbid or redirect writes.
                    base: Any = dict if issubclass(type(holder), dict) else list
                    base.__setitem__(holder, key, successor)
        for part in _other_parts_of(value):
            self.hollow(part, depth)

    def _stand_in_for(self, value: Any) -> Any:
        if type(value) in _CONTAINERS:
            return value
        if is_a(value, "Trainer"):
            return self._trainer
        # A logger's threads and connections are the parent's.
        is_logger = is_a(value, "SummaryWriter") or (is_a(value, "Logger") and hasattr(value, "log_metrics"))
        is_tracker = package_name(value) in TRACKERS and type(value).__name__ != "Config"
        return Silent() if is_logger or is_tracker else stand_in_for(value)

    def _quieten(self, module: torch.nn.Module) -> None:
        self.modules.append(module)
        if is_a(module, "LightningModule"):
            vars(module).update(log=ignore, log_dict=ignore, print=ignore)
        if is_a(module, "Metric") and hasattr(module, "sync_on_compute"):
            ranks = getattr(self._trainer, "world_size", 1)
            vars(module).update(distributed_available_fn=answer(ranks > 1), dist_sync_fn=partial(_gather, ranks))

    def _hollow_in_place(self, tensor: torch.Tensor, depth: int) -> torch.Tensor:
        twin = self.twin_of(tensor)
        if type(twin) is not type(tensor) or whole_shape(tensor) is not None:
            _replaced.append(tensor)
            return twin
        before, after = gradient_hooks(tensor)
        is_a_wrapper = bool(wrapped_by(tensor))
        swap_contents(tensor, twin)
        _replaced.append(twin)
        if is_a_wrapper:
            # Its parts are in its attributes, and the twin has the hollow ones.
            _replaced.append(contents_of(tensor))
            vars(tensor).update(vars(twin))
            for slot, part in slots_of(twin):
                slot.__set__(tensor, part)
        else:
            self._enter(tensor, depth + 1)
        for hook in before:
            tensor.register_hook(self.hollow(hook, depth))
        for hook in after:
            tensor.register_post_accumulate_grad_hook(self.hollow(hook, depth))
        return tensor

    def twin_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a new hollow leaf like this tensor. Unless it is a weight, it knows the other's values."""
        if (shape := whole_shape(tensor)) is not None:
            whole = self._context.adopt(torch.empty(shape, dtype=tensor.dtype, device="meta"))
            return as_parameter(whole, tensor.requires_grad)
        is_weight = isinstance(tensor, torch.nn.Parameter)
        source = self.unsharded.get(id(tensor), tensor)
        data = self._hollow_data(source.data if isinstance(source, UninitializedTensorMixin) else source)
        if is_weight:
            for part in inner_tensors(data):
                is_learnt = part.is_floating_point() or type(tensor) is not torch.nn.Parameter
                if is_learnt and (slot := slot_of(part)):
                    slot.value = None
        if is_dtensor(tensor) or data.layout is not torch.strided or type(data) is not torch.Tensor:
            return as_parameter(data, tensor.requires_grad) if is_weight else data
        return as_class_of(tensor, data)

    def _hollow_data(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_sparse or wrapped_by(tensor):
            return rebuild(tensor, self._hollow_data)
        # Two tensors over the same memory, as weights tied through `.data` are, stay that way.
        storage = tensor.untyped_storage()
        key = (storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        if key not in self._views:
            self._views[key] = self._context.adopt(tensor)
            place = place_of(storage)
            blocks = blocks_of(tensor)
            is_on_the_device = place.device_type == self._context.target.kind != "cpu"
            self.blocks.update(blocks)
            if is_on_the_device:
                self.addresses.add(place.address)
            if blocks or is_on_the_device:
                self.resident.append(weakref.ref(self._views[key].untyped_storage()))
        return self._views[key].detach()


def hollow_copy(batch: Any, context: TraceContext) -> Any:
    """Return a copy of a batch with new hollow tensors, which the step may change. Call it with the recorder paused."""
    hollower = Hollower(context)
    copies: dict[int, Any] = {}
    met: dict[int, Any] = {}
    waiting = [batch]
    while waiting:
        value = waiting.pop()
        if type(value) in PLAIN or id(value) in met:
            continue
        met[id(value)] = value
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            twin = copies[id(value)] = hollower.twin_of(value)
            vars(twin).update({**vars(value), **vars(twin)})
        elif issubclass(kind, _CONTAINERS):
            waiting += [*contents_of(value), *attributes_of(value).values()]
        elif issubclass(kind, torch.nn.Module) or _is_closed(value) or not contents_of(value):
            copies[id(value)] = value
        else:
            waiting += contents_of(value)
    return copy.deepcopy(batch, copies)


def hollow_scripted(module: torch.nn.Module, hollower: Hollower, context: TraceContext) -> None:
    """Have hollow copies replace the TorchScript modules in `module`. Call it with the recorder running."""
    if not isinstance(module, torch.jit.ScriptModule):
        for child in module.children():
            hollow_scripted(child, hollower, context)
        return
    context.note("TorchScript modules are counted as if they ran eagerly. Their optimized graphs can keep more.")
    with torch.no_grad(), context.uncounted():
        duplicate = copy.deepcopy(module)
    for weight, original in zip(duplicate.parameters(), module.parameters(), strict=True):
        weight.requires_grad_(original.requires_grad)
    _replaced.append(module)
    hollower.replace(module, duplicate)


def _is_closed(value: Any) -> bool:
    kind = type(value)
    if kind in _CONTAINERS:
        return False
    if issubclass(kind, _CLOSED) or is_a(value, "Trainer", "DeviceMesh", "ProcessGroup") or is_compiler(value):
        return True
    return package_name(value) in _CLOSED_PACKAGES or str(kind.__module__).startswith(_CLOSED_MODULES)


def _holds_data(items: Any) -> bool:
    """Whether a container is long, and holds no parts of a model."""
    parts = (torch.nn.Module, torch.nn.Parameter)
    return len(items) > LONGEST and not any(issubclass(kind, parts) for kind in set(map(type, items)))


def _entries_of(holder: Any) -> list[tuple[Any, Any]]:
    kind = type(holder)
    if issubclass(kind, dict) and not _holds_data(dict.values(holder)):
        return list(dict.items(holder))
    if issubclass(kind, list) and not _holds_data(holder):
        return list(enumerate(list.copy(holder)))
    return []


def _other_parts_of(value: Any) -> Iterator[Any]:
    """Yield what an object leads to besides its attributes and, if it is a dict or a list, its items."""
    kind = type(value)
    if kind is FunctionType:
        yield from (cell.cell_contents for cell in value.__closure__ or () if cell != CellType())
        yield value.__defaults__
        named = map(value.__globals__.get, value.__code__.co_names)
        yield from (each for each in named if issubclass(type(each), torch.nn.Module))
    elif kind is MethodType:
        yield value.__self__
    elif issubclass(kind, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif issubclass(kind, tuple | set | frozenset | deque):
        yield from () if _holds_data(value) else list(value)
    elif not issubclass(kind, dict | list | torch.Tensor):
        yield from (item for _, item in slots_of(value))


def _gather(ranks: int, tensor: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    """What a metric receives, if every rank holds as much as this one."""
    return [tensor.clone() for _ in range(ranks)]
