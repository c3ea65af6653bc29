"""Making the user's objects hollow where they are. Only a rehearsal's own process, which ends with it, does this."""

import copy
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
from lightning_memsize.isolation.convenience_patches import TRACKERS
from lightning_memsize.isolation.device_memory import location_of
from lightning_memsize.records.trace import Block
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.fake_streams import stand_in_for
from lightning_memsize.rehearsal.tracing.hollow import blocks_of, slot_of

# How many levels of plain objects are followed from the nearest module.
_DEEPEST = 12
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
# Objects of these classes, and of any class from these packages and modules, are opaque: they are not looked into,
# since no tensor of the model is found there.
_OPAQUE_CLASSES = (type, ModuleType, np.ndarray, np.generic, io.IOBase, Dataset, DataLoader, torch.jit.ScriptModule)
_OPAQUE_CLASS_NAMES = ("Trainer", "DeviceMesh", "ProcessGroup")
_OPAQUE_PACKAGES = {"threading", "concurrent", "multiprocessing", "asyncio", "logging", "typing", "unittest", "_pytest"}
_OPAQUE_MODULES = ("torch.distributed.tensor.", "torch.distributed.fsdp")

# What has been replaced is never freed, since it may be on the GPU, and freeing it could call the driver.
_never_freed: list[Any] = []


class Hollower:
    """Turns the tensors that some objects hold into hollow ones. Use it with the recorder paused.

    `hollow` goes through all that an object leads to: attributes, items, closures and the like. Each tensor stays the
    same Python object and only exchanges its contents with a hollow twin, so closures, hooks and optimizers that refer
    to it see the hollow one too. An object that must not be used in a rehearsal, such as a logger, gets a replacement,
    which is written into the dict, list or attribute that held it.

    For example, take a module with a `Linear`, an optimizer that holds the same weights, and `self.writer`, which is a
    TensorBoard writer. After `hollow(module)`, the module and the optimizer still share their weights, which are now
    hollow, and `self.writer` is an object that ignores every call.

    A tensor that is not found, such as a global one, stays real, and the recorder remembers the ops on it.
    """

    def __init__(
        self, context: TraceContext, trainer: Any = None, unsharded_weights: Mapping[int, torch.Tensor] | None = None
    ) -> None:
        """`trainer` is the rehearsal's own, which takes the place of any other Trainer.

        `unsharded_weights` has a meta tensor for the id of each of FSDP2's shards. The shard's twin gets its shape.
        """
        self.resident_storages: list[weakref.ref[torch.UntypedStorage]] = []
        """The hollow storages whose real ones are on the accelerator already."""
        self.resident_addresses: set[int] = set()
        """The addresses of the real storages that are on the accelerator."""
        self.resident_blocks: set[Block] = set()
        """The blocks of a script's tensors on the accelerator, which are hollow to begin with and have no address."""
        self.modules: list[torch.nn.Module] = []
        """All modules that have been reached, in that order."""
        self._context = context
        self._trainer = trainer
        self._unsharded_weights = unsharded_weights or {}
        self._hollow_by_view: dict[tuple[Any, ...], torch.Tensor] = {}
        """The hollow tensor for each way in which a real storage is viewed."""
        self._replacements: dict[int, Any] = {}
        """By the id of each object that has been reached, what takes its place, which is mostly the object itself."""
        self._reached: list[Any] = []
        """The objects that have been reached, which are kept alive so that their ids are not used again."""

    def hollow(self, value: Any, depth: int = 0) -> Any:
        """Make all that `value` leads to hollow. Return the value, or what must take its place in whatever holds it."""
        if type(value) in PLAIN:
            return value
        if id(value) not in self._replacements:
            # A cycle that leads back here meanwhile gets the value itself.
            self.replace(value, value)
            self._replacements[id(value)] = self._hollow_new(value, depth)
        return self._replacements[id(value)]

    def replace(self, value: Any, replacement: Any) -> None:
        """Have `replacement` take the place of `value` wherever that is reached from now on."""
        self._replacements[id(value)] = replacement
        self._reached.append(value)

    def _hollow_new(self, value: Any, depth: int) -> Any:
        """Do the work of `hollow` for a value that has not been reached before."""
        # isinstance would read `__class__`, which runs code on lazy proxies.
        cls = type(value)
        if issubclass(cls, torch.Tensor):
            return self._hollow_in_place(value, depth)
        if issubclass(cls, torch.nn.Module) and not issubclass(cls, torch.jit.ScriptModule):
            self._hollow_parts(value, depth=0)
            self.modules.append(value)
            self._stop_reporting(value)
            return value
        stand_in = self._stand_in_for(value)
        if stand_in is not value:
            _never_freed.append(value)
            return stand_in
        if depth < _DEEPEST and not _is_opaque(value):
            self._hollow_parts(value, depth + 1)
        return value

    def _hollow_parts(self, value: Any, depth: int) -> None:
        """Hollow what an object holds. Its attributes, and the items of a dict or a list, get their replacements."""
        for holder in (value, attributes_of(value)):
            for key, item in _entries_of(holder):
                replacement = self.hollow(item, depth)
                if replacement is not item:
                    # This goes through the base class, since subclasses often forbid or redirect writes.
                    base: Any = dict if issubclass(type(holder), dict) else list
                    base.__setitem__(holder, key, replacement)
        for part in _other_parts_of(value):
            self.hollow(part, depth)

    def _stand_in_for(self, value: Any) -> Any:
        """Return what a rehearsal uses in place of a Trainer, a logger or a stream, and any other value as it is."""
        if type(value) in _CONTAINERS:
            return value
        if is_a(value, "Trainer"):
            return self._trainer
        # A logger's threads and connections are those of the parent process.
        is_logger = is_a(value, "SummaryWriter") or (is_a(value, "Logger") and hasattr(value, "log_metrics"))
        is_tracker = package_name(value) in TRACKERS and type(value).__name__ != "Config"
        if is_logger or is_tracker:
            return Silent()
        return stand_in_for(value)

    def _stop_reporting(self, module: torch.nn.Module) -> None:
        """Keep a LightningModule from logging and printing, and a torchmetrics Metric from asking other ranks."""
        if is_a(module, "LightningModule"):
            vars(module).update(log=ignore, log_dict=ignore, print=ignore)
        if is_a(module, "Metric") and hasattr(module, "sync_on_compute"):
            ranks = getattr(self._trainer, "world_size", 1)
            vars(module).update(distributed_available_fn=answer(ranks > 1), dist_sync_fn=partial(_gather, ranks))

    def _hollow_in_place(self, tensor: torch.Tensor, depth: int) -> torch.Tensor:
        """Give a tensor the contents of a hollow twin and return it, or return the twin where that cannot be done."""
        twin = self.twin_of(tensor)
        is_partitioned = whole_shape(tensor) is not None
        if is_partitioned or type(twin) is not type(tensor):
            _never_freed.append(tensor)
            return twin

        # Autograd keeps the hooks with the contents, so they must be registered again after the exchange.
        hooks_before_accumulation, hooks_after_accumulation = gradient_hooks(tensor)
        is_a_wrapper = bool(wrapped_by(tensor))
        swap_contents(tensor, twin)
        _never_freed.append(twin)
        if is_a_wrapper:
            # A wrapper's parts are in its attributes, and the twin has the hollow ones.
            _never_freed.append(contents_of(tensor))
            vars(tensor).update(vars(twin))
            for descriptor, part in slots_of(twin):
                descriptor.__set__(tensor, part)
        else:
            self._hollow_parts(tensor, depth + 1)
        for hook in hooks_before_accumulation:
            tensor.register_hook(self.hollow(hook, depth))
        for hook in hooks_after_accumulation:
            tensor.register_post_accumulate_grad_hook(self.hollow(hook, depth))
        return tensor

    def twin_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a new hollow leaf like this tensor. Unless the tensor is a weight, the twin knows its values."""
        if (shape := whole_shape(tensor)) is not None:
            # DeepSpeed has partitioned this weight, and a rehearsal computes with the whole.
            whole = self._context.adopt(torch.empty(shape, dtype=tensor.dtype, device="meta"))
            return as_parameter(whole, tensor.requires_grad)

        source = self._unsharded_weights.get(id(tensor), tensor)
        if isinstance(source, UninitializedTensorMixin):
            source = source.data
        data = self._hollow_data(source)
        is_weight = isinstance(tensor, torch.nn.Parameter)
        if is_weight:
            _forget_learnt_values(data, is_plain_parameter=type(tensor) is torch.nn.Parameter)

        is_plain_data = type(data) is torch.Tensor and data.layout is torch.strided
        if is_plain_data and not is_dtensor(tensor):
            return as_class_of(tensor, data)
        if is_weight:
            return as_parameter(data, tensor.requires_grad)
        return data

    def _hollow_data(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a hollow tensor with this one's layout and values, and without its graph."""
        if tensor.is_sparse or wrapped_by(tensor):
            return rebuild(tensor, self._hollow_data)
        # Two tensors that view the same memory alike, as weights that are shared through `.data` do, stay that way.
        storage = tensor.untyped_storage()
        view = (storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        if view not in self._hollow_by_view:
            hollow = self._context.adopt(tensor)
            self._hollow_by_view[view] = hollow
            self._note_if_resident(tensor, hollow)
        return self._hollow_by_view[view].detach()

    def _note_if_resident(self, original: torch.Tensor, hollow: torch.Tensor) -> None:
        """Record a tensor that is on the accelerator already, whether it is real or one of a script's hollow ones."""
        place = location_of(original.untyped_storage())
        target_kind = self._context.target.kind
        is_on_the_accelerator = target_kind != "cpu" and place.device_type == target_kind
        if is_on_the_accelerator:
            self.resident_addresses.add(place.address)
        blocks = blocks_of(original)
        self.resident_blocks.update(blocks)
        if is_on_the_accelerator or blocks:
            self.resident_storages.append(weakref.ref(hollow.untyped_storage()))


def _forget_learnt_values(data: torch.Tensor, *, is_plain_parameter: bool) -> None:
    """Mark the values of a weight's hollow data as unknown, unless it is a plain Parameter of integers.

    The integers in a weight of another class are learnt values that have been quantized.
    """
    for part in inner_tensors(data):
        is_learnt = part.is_floating_point() or not is_plain_parameter
        if is_learnt and (slot := slot_of(part)):
            slot.value = None


def hollow_copy(batch: Any, context: TraceContext) -> Any:
    """Return a copy of a batch with new hollow tensors, which the step may change. Call it with the recorder paused."""
    hollower = Hollower(context)
    # `deepcopy` takes what it finds in its memo, by an object's id, as that object's copy.
    memo: dict[int, Any] = {}
    # The objects are kept alive here, so that their ids are not used again.
    reached: dict[int, Any] = {}
    waiting = [batch]
    while waiting:
        value = waiting.pop()
        cls = type(value)
        if cls in PLAIN or id(value) in reached:
            continue
        reached[id(value)] = value
        if issubclass(cls, torch.Tensor):
            twin = hollower.twin_of(value)
            # The twin gets the attributes that it lacks. Those that it has are a wrapper's hollow parts.
            for name, attribute in vars(value).items():
                vars(twin).setdefault(name, attribute)
            memo[id(value)] = twin
        elif issubclass(cls, _CONTAINERS):
            waiting += contents_of(value)
            waiting += attributes_of(value).values()
        elif issubclass(cls, torch.nn.Module) or _is_opaque(value) or not contents_of(value):
            # The copy shares this object with the batch.
            memo[id(value)] = value
        else:
            waiting += contents_of(value)
    return copy.deepcopy(batch, memo)


def hollow_scripted(module: torch.nn.Module, hollower: Hollower, context: TraceContext) -> None:
    """Have hollow copies replace the TorchScript modules in `module`. Call it with the recorder running."""
    if not isinstance(module, torch.jit.ScriptModule):
        for child in module.children():
            hollow_scripted(child, hollower, context)
        return
    context.note("TorchScript modules are counted as if they ran eagerly. Their optimized graphs can keep more.")
    # Under the recorder, the tensors that `deepcopy` makes are hollow.
    with torch.no_grad(), context.uncounted():
        duplicate = copy.deepcopy(module)
    for weight, original in zip(duplicate.parameters(), module.parameters(), strict=True):
        weight.requires_grad_(original.requires_grad)
    _never_freed.append(module)
    hollower.replace(module, duplicate)


def _is_opaque(value: Any) -> bool:
    """Return whether an object is of a kind that holds no tensor of the model, and is not looked into."""
    cls = type(value)
    if cls in _CONTAINERS:
        return False
    if issubclass(cls, _OPAQUE_CLASSES) or is_a(value, *_OPAQUE_CLASS_NAMES) or is_compiler(value):
        return True
    return package_name(value) in _OPAQUE_PACKAGES or str(cls.__module__).startswith(_OPAQUE_MODULES)


def _holds_data(items: Any) -> bool:
    """Return whether a collection is long and holds no parts of a model. Such a collection is not looked into."""
    if len(items) <= LONGEST:
        return False
    classes = set(map(type, items))
    return not any(issubclass(cls, torch.nn.Module | torch.nn.Parameter) for cls in classes)


def _entries_of(holder: Any) -> list[tuple[Any, Any]]:
    """Return (key, item) for each item of a dict or a list, read past any subclass. Other objects have none."""
    cls = type(holder)
    if issubclass(cls, dict) and not _holds_data(dict.values(holder)):
        return list(dict.items(holder))
    if issubclass(cls, list) and not _holds_data(holder):
        return list(enumerate(list.copy(holder)))
    return []


def _other_parts_of(value: Any) -> Iterator[Any]:
    """Yield what an object leads to besides its attributes and, if it is a dict or a list, its items."""
    cls = type(value)
    if cls is FunctionType:
        yield from _parts_of_function(value)
    elif cls is MethodType:
        yield value.__self__
    elif issubclass(cls, partial):
        yield from (value.func, value.args, value.keywords)
    elif issubclass(cls, tuple | set | frozenset | deque):
        if not _holds_data(value):
            yield from list(value)
    elif not issubclass(cls, dict | list | torch.Tensor):
        for _, item in slots_of(value):
            yield item


def _parts_of_function(function: FunctionType) -> Iterator[Any]:
    """Yield the values in a function's closure, its defaults, and the global `nn.Module`s that its code names."""
    empty_cell = CellType()
    for cell in function.__closure__ or ():
        if cell != empty_cell:
            yield cell.cell_contents
    yield function.__defaults__
    for name in function.__code__.co_names:
        global_value = function.__globals__.get(name)
        if issubclass(type(global_value), torch.nn.Module):
            yield global_value


def _gather(ranks: int, tensor: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    """Return what a metric gathers from all ranks, if every rank holds as much as this one."""
    return [tensor.clone() for _ in range(ranks)]
