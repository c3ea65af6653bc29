"""How functions, classes and ordinary objects are taken apart, running as little of their own code as possible."""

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
from lightning_memsize.isolation.pickling.graph import PROTOCOL, GraphPickler, Recipe, set_attributes
from lightning_memsize.isolation.pickling.resources import resource_recipe

_LIGHTNING = {"lightning", "pytorch_lightning", "lightning_fabric"}
_FRAMEWORKS = {*_LIGHTNING, "torch"}
_TORCH_PARTS = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.amp.GradScaler,
    torch.utils.data.Dataset,
    torch.utils.data.DataLoader,
    torch.utils.data.Sampler,
    torch.TypedStorage,
)
_REDUCERS = ("__reduce_ex__", "__reduce__", "__getnewargs_ex__", "__getnewargs__")
_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_CACHED_FUNCTION = type(functools.cache(print))
_HEAP_TYPE = 1 << 9  # CPython's Include/object.h
_POINTER_BYTES = struct.calcsize("P")


class ObjectPickler(GraphPickler):
    """Has a recipe for everything but tensors, storages and arrays, which subclasses send or share.

    The parts of a training run, and instances of a script's classes, go as their plain attributes if none would be
    lost. Their `__getstate__` is meant for checkpoints and workers: Lightning's drop the Trainer, and a user's may
    close a file.
    """

    def __init__(self, limit_bytes: int) -> None:
        super().__init__(limit_bytes)
        self._cloudpickler = cloudpickle.Pickler(io.BytesIO(), PROTOCOL)

    def recipe_for(self, value: Any) -> Recipe | None:
        # `isinstance` would read `__class__`, which proxies answer for their targets.
        kind: type = type(value)
        if issubclass(kind, type):
            return self._by_value(value)
        if kind is types.FunctionType:
            return self._function_recipe(value)
        if kind is types.CellType:
            return _cell_recipe(value)
        if kind is _CACHED_FUNCTION and not _has_importable_name(value):
            return Recipe(_cache, (value.__wrapped__, value.cache_parameters()))
        if issubclass(kind, types.ModuleType) and sys.modules.get(name := value.__name__) is value:
            return Recipe(importlib.import_module, (name,))
        if kind in self._cloudpickler.dispatch_table and kind is not io.TextIOWrapper:
            return _as_recipe(self._cloudpickler.dispatch_table[kind](value))
        return resource_recipe(value) or _torch_recipe(value) or self._instance_recipe(value)

    def _by_value(self, value: Any) -> Recipe | None:
        """Return cloudpickle's recipe for a class or a function, or None if another process can import it."""
        return _as_recipe(self._cloudpickler.reducer_override(value))

    def _function_recipe(self, function: Any) -> Recipe | None:
        if _has_importable_name(function):
            return None
        if compiled := uncompiled(function):
            return Recipe(_compile, compiled)
        name = function.__globals__.get("__name__")
        module = sys.modules.get(name)
        if name != "__main__" and attributes_of(module) is function.__globals__:
            # cloudpickle would give the function copies of its module's globals, such as torch's tables of hooks.
            fields = {field: getattr(function, field) for field in _FUNCTION_FIELDS}
            args = (function.__code__, module, function.__closure__)
            return Recipe(_function_in, args, (vars(function), fields), set_state=set_attributes)
        recipe = self._by_value(function)
        if recipe is None:
            return None
        # cloudpickle makes new cells for each function, and so parts the functions that share a variable.
        return recipe._replace(args=(*recipe.args[:-1], function.__closure__))

    def _instance_recipe(self, value: Any) -> Recipe | None:
        kind = type(value)
        if not _is_pure_python(kind) or issubclass(kind, enum.Enum | torch.fx.GraphModule):
            return _own_recipe(value)
        customizers = _packages_defining(kind, *_REDUCERS, "__getstate__", "__setstate__")
        prefers_attributes = _is_part_of_run(value) or is_compiler(value) or kind.__module__ == "__main__"
        if customizers and not prefers_attributes:
            return _own_recipe(value)
        if customizers - _FRAMEWORKS and self._would_lose_attribute(value):
            with suppress(Exception):
                recipe = _own_recipe(value)
                attributes = attributes_of(value)
                dropped = {name: attributes[name] for name in private.DROPPED_BY_GETSTATE if name in attributes}
                self.postponed.append(Recipe(set_attributes, (value, (dropped, None))))
                return recipe
        has_step_hooks = issubclass(kind, torch.optim.Optimizer) and private.runs_step_hooks(value)
        make = _blank_optimizer if has_step_hooks else _blank
        if self.is_deep() and kind.__hash__ in (object.__hash__, None):
            self.postponed.append(Recipe(set_attributes, (value, state_of(value))))
            return Recipe(make, (kind,))
        return Recipe(make, (kind,), state_of(value), set_state=set_attributes)

    def _would_lose_attribute(self, value: Any) -> bool:
        probe = _Probe(self.limit_bytes)
        probe.write_graph(state_of(value))
        return probe.has_lost


class _Probe(ObjectPickler):
    """Finds out whether some attributes hold what cannot be pickled, without following them to the rest of the run."""

    has_lost = False

    def recipe_for(self, value: Any) -> Recipe | None:
        ends = (type, types.FunctionType, torch.Tensor, torch.UntypedStorage, np.ndarray)
        if issubclass(type(value), ends) or _is_part_of_run(value) or is_compiler(value):
            return self.share(value)
        return super().recipe_for(value)

    def stand_in(self, value: Any) -> Recipe:
        self.has_lost = True
        return super().stand_in(value)


def state_of(value: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return an object's attributes and slots, as `set_attributes` takes them."""
    return private.attributes_to_send(value), {slot.__name__: item for slot, item in slots_of(value)}


def _is_part_of_run(value: object) -> bool:
    """Tell whether an object is a module, a dataset or the like, or an instance of one of Lightning's classes."""
    kind = type(value)
    if issubclass(kind, _TORCH_PARTS):
        return True
    return any(_package_of(base) in _LIGHTNING for base in kind.__mro__)


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _packages_defining(kind: type, *methods: str) -> set[str]:
    return {_package_of(base) for base in kind.__mro__[:-1] if not vars(base).keys().isdisjoint(methods)}


def _is_pure_python(kind: type) -> bool:
    """Tell whether a class's instances have no state in C, from their size, as `object.__reduce_ex__` does."""
    pointers = [offset for offset in (kind.__dictoffset__, kind.__weakrefoffset__) if offset > 0]
    slots = []
    for base in kind.__mro__[:-1]:
        if not base.__flags__ & _HEAP_TYPE or type(vars(base).get("__new__")) is types.BuiltinFunctionType:
            return False
        if "__slots__" in vars(base):
            slots += [item for item in vars(base).values() if type(item) is types.MemberDescriptorType]
    return kind.__basicsize__ <= object.__basicsize__ + _POINTER_BYTES * (len(pointers) + len(slots))


def _has_importable_name(function: Any) -> bool:
    if function.__module__ == "__main__":
        return False
    found = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


def _as_recipe(reduced: Any) -> Recipe | None:
    return Recipe(*reduced) if isinstance(reduced, tuple) else None


def _own_recipe(value: Any) -> Recipe | None:
    """Ask an object how to pickle it. A shallow copy is asked if one will do, as `__getstate__` may delete in place."""
    kind = type(value)
    has_only_getstate = _packages_defining(kind, "__getstate__") and not _packages_defining(kind, *_REDUCERS)
    if has_only_getstate and _is_pure_python(kind) and not hasattr(kind, "__del__"):
        twin = _blank(kind)
        set_attributes(twin, state_of(value))
        return Recipe(_blank, (kind,), twin.__getstate__())
    return _as_recipe(value.__reduce_ex__(PROTOCOL))


def _torch_recipe(value: Any) -> Recipe | None:
    kind = type(value)
    if issubclass(kind, torch.jit.ScriptModule):
        tensors = dict(value.named_parameters(remove_duplicate=False))
        tensors.update(value.named_buffers(remove_duplicate=False))
        return Recipe(private.load_script, (private.script_without_tensors(value), tensors))
    if kind is torch.jit.ScriptFunction:
        return Recipe(private.load_script, (value.save_to_buffer(), {}))
    if path := private.op_path(value):
        return Recipe(_operator, (path,))
    if kind is torch.Generator and value.device.type != "cpu":
        return Recipe(_cpu_generator, (value.initial_seed(),))
    return None


def _cell_recipe(cell: types.CellType) -> Recipe:
    try:
        return Recipe(_empty_cell, (), (None, {"cell_contents": cell.cell_contents}))
    except ValueError:
        return Recipe(_empty_cell, ())


def _empty_cell() -> types.CellType:
    return types.CellType()


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _blank_optimizer(kind: type) -> Any:
    optimizer = _blank(kind)
    private.enable_step_hooks(optimizer)
    return optimizer


def _function_in(code: types.CodeType, module: types.ModuleType, closure: Any) -> types.FunctionType:
    if not isinstance(module, types.ModuleType):
        raise ImportError(f"the module of {code.co_name} is missing")
    return types.FunctionType(code, vars(module), closure=closure)


def _compile(function: Any, compiler: Any) -> Any:
    return compiler(function)


def _cache(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _operator(path: str) -> Any:
    return functools.reduce(getattr, path.split("."), torch.ops)


def _cpu_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
