"""This module takes functions, classes and ordinary objects apart, running as little of their own code as possible."""

import enum
import functools
import importlib
import io
import struct
import sys
import types
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np
import torch

from lightning_memsize._compat import shipping as private
from lightning_memsize._compat.objects import attributes_of, slots_of
from lightning_memsize._compat.torch_compile import is_compiler, uncompiled
from lightning_memsize.isolation.pickling.graph import PROTOCOL, GraphPickler, ReduceValue
from lightning_memsize.isolation.pickling.rebuilding import set_attributes
from lightning_memsize.isolation.pickling.resources import reduce_resource

_LIGHTNING_PACKAGES = {"lightning", "pytorch_lightning", "lightning_fabric"}
_FRAMEWORK_PACKAGES = {*_LIGHTNING_PACKAGES, "torch"}
# The classes of torch from which a training run is built.
_TORCH_RUN_CLASSES = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.amp.GradScaler,
    torch.utils.data.Dataset,
    torch.utils.data.DataLoader,
    torch.utils.data.Sampler,
    torch.TypedStorage,
)
_CODE_AND_DATA_CLASSES = (type, types.FunctionType, torch.Tensor, torch.UntypedStorage, np.ndarray)
# The methods by which a class says how its instances are made on loading.
_REDUCE_METHODS = ("__reduce_ex__", "__reduce__", "__getnewargs_ex__", "__getnewargs__")
_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_CACHED_FUNCTION_TYPE = type(functools.cache(print))
_HEAP_TYPE_FLAG = 1 << 9  # Py_TPFLAGS_HEAPTYPE in CPython's Include/object.h.
_POINTER_BYTES = struct.calcsize("P")


class ObjectPickler(GraphPickler):
    """A pickler for everything but tensors, storages and arrays, which its subclasses send or share.

    A class or function goes by its name if another process can import it, and otherwise by value, mostly as
    cloudpickle would send it.

    An instance goes in one of two ways: *by its attributes*, which runs none of its code, or *by its own methods*, such
    as `__getstate__`, as in ordinary pickling. The parts of a training run, and instances of a script's classes, go by
    their attributes if none would be lost. Their `__getstate__` is meant for checkpoints and workers: Lightning's drop
    the Trainer, and a user's may close a file. Any other instance goes by its own methods if it has some, and so does
    every instance that has state in C.

    For example, take a user's Dataset whose `__getstate__` drops `self.reader`. If the reader is an open file, which
    can be opened again, `__getstate__` is not called and the copy has the file too. If the reader is a connection to a
    database, which would arrive as a placeholder, `__getstate__` is called after all.
    """

    def __init__(self, limit_bytes: int) -> None:
        super().__init__(limit_bytes)
        # This pickler writes nothing. It is only asked how it would reduce an object.
        self._cloudpickler = cloudpickle.Pickler(io.BytesIO(), PROTOCOL)

    def reduce_object(self, value: Any) -> ReduceValue | None:
        # `isinstance` would read `__class__`, which proxies answer for their targets.
        cls: type = type(value)
        if issubclass(cls, type):
            return self._reduce_by_value(value)
        if cls is types.FunctionType:
            return self._reduce_function(value)
        if cls is types.CellType:
            return _reduce_cell(value)
        if cls is _CACHED_FUNCTION_TYPE and not _has_importable_name(value):
            return ReduceValue(_with_cache, (value.__wrapped__, value.cache_parameters()))
        if issubclass(cls, types.ModuleType):
            module_name = value.__name__
            if sys.modules.get(module_name) is value:
                return ReduceValue(importlib.import_module, (module_name,))
        # cloudpickle would send the contents of a text file, which `reduce_resource` opens again instead.
        if cls in self._cloudpickler.dispatch_table and cls is not io.TextIOWrapper:
            return _as_reduce_value(self._cloudpickler.dispatch_table[cls](value))
        if (resource := reduce_resource(value)) is not None:
            return resource
        if (torch_object := _reduce_torch_object(value)) is not None:
            return torch_object
        return self._reduce_instance(value)

    def _reduce_by_value(self, class_or_function: Any) -> ReduceValue | None:
        """Say how cloudpickle rebuilds a class or a function, or return None if another process can import it."""
        return _as_reduce_value(self._cloudpickler.reducer_override(class_or_function))

    def _reduce_function(self, function: Any) -> ReduceValue | None:
        if _has_importable_name(function):
            return None
        if function_and_compiler := uncompiled(function):
            return ReduceValue(_compile_again, function_and_compiler)
        module_name = function.__globals__.get("__name__")
        module = sys.modules.get(module_name)
        has_importable_globals = module_name != "__main__" and attributes_of(module) is function.__globals__
        if has_importable_globals:
            # cloudpickle would give the function copies of its module's globals, such as torch's tables of hooks.
            fields = {field: getattr(function, field) for field in _FUNCTION_FIELDS}
            args = (function.__code__, module, function.__closure__)
            return ReduceValue(_function_in_module, args, (vars(function), fields), set_state=set_attributes)
        reduced = self._reduce_by_value(function)
        if reduced is None:
            return None
        # cloudpickle's last argument is a closure of new cells, so functions that share a variable no longer would.
        return reduced._replace(args=(*reduced.args[:-1], function.__closure__))

    def _reduce_instance(self, value: Any) -> ReduceValue | None:
        """Choose between an instance's attributes and its own methods, as the class's docstring describes."""
        cls = type(value)
        if not _is_pure_python(cls) or issubclass(cls, enum.Enum | torch.fx.GraphModule):
            return _reduce_by_own_methods(value)
        customizing_packages = _packages_defining(cls, *_REDUCE_METHODS, "__getstate__", "__setstate__")
        prefers_attributes = _is_part_of_run(value) or is_compiler(value) or cls.__module__ == "__main__"
        if customizing_packages and not prefers_attributes:
            return _reduce_by_own_methods(value)
        is_customized_outside_frameworks = bool(customizing_packages - _FRAMEWORK_PACKAGES)
        if is_customized_outside_frameworks and self._would_lose_an_attribute(value):
            with suppress(Exception):  # If its own methods fail too, losing that attribute is the lesser harm.
                reduced = _reduce_by_own_methods(value)
                self._restore_dropped_attributes(value)
                return reduced
        return self._reduce_by_attributes(value)

    def _would_lose_an_attribute(self, value: Any) -> bool:
        trial = _TrialPickler(self.limit_bytes)
        trial.write_graph(attributes_and_slots_of(value))
        return trial.has_failed

    def _restore_dropped_attributes(self, value: Any) -> None:
        """Have the loaded object get back what the `__getstate__` of torch and Lightning drop, such as its Trainer."""
        attributes = attributes_of(value)
        dropped = {name: attributes[name] for name in private.DROPPED_BY_GETSTATE if name in attributes}
        self.postponed.append(ReduceValue(set_attributes, (value, (dropped, None))))

    def _reduce_by_attributes(self, value: Any) -> ReduceValue:
        cls = type(value)
        if issubclass(cls, torch.optim.Optimizer) and private.runs_step_hooks(value):
            blank = ReduceValue(_blank_optimizer, (cls, _class_with_wrapped_step(cls)))
        else:
            blank = ReduceValue(_blank_instance, (cls,))
        state = attributes_and_slots_of(value)
        # An object with its own `__hash__` may need its attributes as soon as it is put in a dict or a set.
        if self.is_nested_deeply() and cls.__hash__ in (object.__hash__, None):
            self.postponed.append(ReduceValue(set_attributes, (value, state)))
            return blank
        return ReduceValue(blank.make, blank.args, state, set_state=set_attributes)


class _TrialPickler(ObjectPickler):
    """A pickler that only finds out whether something fails. It stops at code, tensors and the parts of a run."""

    has_failed = False

    def reduce_object(self, value: Any) -> ReduceValue | None:
        if issubclass(type(value), _CODE_AND_DATA_CLASSES) or _is_part_of_run(value) or is_compiler(value):
            return self.share(value)
        return super().reduce_object(value)

    def reduce_failed_object(self, value: Any) -> ReduceValue:
        self.has_failed = True
        return super().reduce_failed_object(value)


# Inspecting objects.


def attributes_and_slots_of(value: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the values in an object's `__dict__` and in its slots, as `set_attributes` takes them."""
    attributes = private.attributes_to_send(value)
    slots = {slot.__name__: item for slot, item in slots_of(value)}
    return attributes, slots


def _is_part_of_run(value: object) -> bool:
    """Tell whether an object is a module, a dataset or the like, or an instance of one of Lightning's classes."""
    cls = type(value)
    if issubclass(cls, _TORCH_RUN_CLASSES):
        return True
    return any(_package_of(base) in _LIGHTNING_PACKAGES for base in cls.__mro__)


def _package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _packages_defining(cls: type, *method_names: str) -> set[str]:
    """Return the packages of the class and those of its bases, `object` aside, that define any of these methods."""
    packages = set()
    for base in cls.__mro__[:-1]:
        if not vars(base).keys().isdisjoint(method_names):
            packages.add(_package_of(base))
    return packages


def _is_pure_python(cls: type) -> bool:
    """Tell whether a class's instances have no state in C, so that their attributes and slots are all that they hold.

    As in `object.__reduce_ex__`, that is judged from an instance's size. Beyond a bare object, it may have room only
    for pointers to its `__dict__`, its weak references and its slots.
    """
    pointer_count = 0
    for offset in (cls.__dictoffset__, cls.__weakrefoffset__):
        if offset > 0:  # Otherwise there is no such pointer, or it is outside the size that is compared.
            pointer_count += 1
    for base in cls.__mro__[:-1]:
        is_static_c_type = not base.__flags__ & _HEAP_TYPE_FLAG
        has_c_constructor = type(vars(base).get("__new__")) is types.BuiltinFunctionType
        if is_static_c_type or has_c_constructor:
            return False
        if "__slots__" in vars(base):
            slots = [member for member in vars(base).values() if type(member) is types.MemberDescriptorType]
            pointer_count += len(slots)
    return cls.__basicsize__ <= object.__basicsize__ + pointer_count * _POINTER_BYTES


def _class_with_wrapped_step(optimizer_class: type) -> type:
    """Return the optimizer class whose `step` torch has wrapped, which is a base if one of those was built first."""
    for base in optimizer_class.__mro__:
        if "step" in vars(base) and issubclass(base, torch.optim.Optimizer):
            return base
    return optimizer_class


def _has_importable_name(function: Any) -> bool:
    """Tell whether a function's module and qualified name lead back to it. A new process has another `__main__`."""
    if function.__module__ == "__main__":
        return False
    named_object = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        named_object = getattr(named_object, name, None)
    return named_object is function


# Taking objects apart.


def _as_reduce_value(reduced: Any) -> ReduceValue | None:
    """Convert what a `__reduce__` returns. Anything but a tuple means that the object is found by its name."""
    if isinstance(reduced, tuple):
        return ReduceValue(*reduced)
    return None


def _reduce_by_own_methods(value: Any) -> ReduceValue | None:
    """Ask an object how to pickle it. A shallow copy is asked if one will do, as `__getstate__` may delete in place."""
    cls = type(value)
    has_only_getstate = bool(_packages_defining(cls, "__getstate__")) and not _packages_defining(cls, *_REDUCE_METHODS)
    # A shallow copy's finalizer would clean up what the original still uses.
    if has_only_getstate and _is_pure_python(cls) and not hasattr(cls, "__del__"):
        shallow_copy = _blank_instance(cls)
        set_attributes(shallow_copy, attributes_and_slots_of(value))
        return ReduceValue(_blank_instance, (cls,), shallow_copy.__getstate__())
    return _as_reduce_value(value.__reduce_ex__(PROTOCOL))


def _reduce_torch_object(value: Any) -> ReduceValue | None:
    """Say how to rebuild TorchScript code, an operator or a GPU's random generator. Return None for anything else."""
    cls = type(value)
    if issubclass(cls, torch.jit.ScriptModule):
        tensors = dict(value.named_parameters(remove_duplicate=False))
        tensors.update(value.named_buffers(remove_duplicate=False))
        return ReduceValue(private.load_script, (private.script_without_tensors(value), tensors))
    if cls is torch.jit.ScriptFunction:
        return ReduceValue(private.load_script, (value.save_to_buffer(), {}))
    if op_path := private.op_path(value):
        return ReduceValue(_operator_at, (op_path,))
    if cls is torch.Generator and value.device.type != "cpu":
        return ReduceValue(_cpu_generator, (value.initial_seed(),))
    return None


def _reduce_cell(cell: types.CellType) -> ReduceValue:
    """Say how to rebuild a closure's cell. The cell is filled after it is made, since it may hold its own function."""
    try:
        slots = {"cell_contents": cell.cell_contents}
    except ValueError:  # The cell is empty.
        return ReduceValue(_empty_cell, ())
    return ReduceValue(_empty_cell, (), state=(None, slots))


# Rebuilding objects. The pickle refers to these functions by name.


def _empty_cell() -> types.CellType:
    return types.CellType()


def _blank_instance(cls: type) -> Any:
    return object.__new__(cls)


def _blank_optimizer(cls: type, class_with_wrapped_step: type) -> Any:
    """Return an empty optimizer that runs step hooks.

    `step` is wrapped in the same class as in the sender, because a scheduler holds that function by its name.
    """
    if class_with_wrapped_step is not cls:
        private.enable_step_hooks(_blank_instance(class_with_wrapped_step))
    optimizer = _blank_instance(cls)
    private.enable_step_hooks(optimizer)
    return optimizer


def _function_in_module(code: types.CodeType, module: types.ModuleType, closure: Any) -> types.FunctionType:
    if not isinstance(module, types.ModuleType):  # The import has failed, and left a placeholder.
        raise ImportError(f"the module of {code.co_name} is missing")
    return types.FunctionType(code, vars(module), closure=closure)


def _compile_again(function: Any, compiler: Any) -> Any:
    return compiler(function)


def _with_cache(function: Any, cache_parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**cache_parameters)(function)


def _operator_at(op_path: str) -> Any:
    return functools.reduce(getattr, op_path.split("."), torch.ops)


def _cpu_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
