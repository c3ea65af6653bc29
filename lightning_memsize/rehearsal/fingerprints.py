"""Telling whether a piece of the user's code has changed any Python state, by comparing fingerprints from around it."""

import functools
import random
from collections import deque
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_memsize._compat.classes import is_a, package_of
from lightning_memsize._compat.lightning_steps import module_internals
from lightning_memsize._compat.objects import PLAIN, attributes_of, closure_cells
from lightning_memsize._compat.origins import Origin, origin_of
from lightning_memsize._compat.torch_tensors import MODULE_INTERNALS, tensor_dicts_of

_DEEPEST = 3
# Of a longer container, only the length and so many of the last items count.
_MOST_ITEMS = 64
# Objects of these packages hold no state of a step's, and many hold that of the rehearsal.
_OTHER_PACKAGES = ("torch", "lightning", "pytorch_lightning", "lightning_memsize", "logging", "threading")

Fingerprints = dict[str, object]
"""A fingerprint of each of some variables, by name. It holds no reference to any tensor."""


def fingerprint(value: Any, depth_left: int = _DEEPEST) -> object:
    """Return something that differs once the value has changed. A tensor or a module counts by its identity alone."""
    cls = type(value)
    if cls in PLAIN:
        return repr(value) if cls is float else value  # NaN does not equal itself.
    if issubclass(cls, np.random.Generator | np.random.RandomState | random.Random):
        return _state_of_generator(value)
    if cls is np.ndarray and value.size <= _MOST_ITEMS:
        return value.tobytes()
    if depth_left == 0 or issubclass(cls, torch.Tensor | nn.Module | type | ModuleType | FunctionType):
        return id(value)
    items: Any
    if issubclass(cls, dict):
        items = dict.values(value)
    elif issubclass(cls, list | tuple | deque | set):
        items = value
    elif str(cls.__module__).partition(".")[0] in _OTHER_PACKAGES:
        return id(value)
    elif cls.__module__ == "itertools":
        return repr(value)
    else:
        items = attributes_of(value).values()
    last_items = items[-_MOST_ITEMS:] if cls is list else deque(items, _MOST_ITEMS)
    return len(items), [fingerprint(item, depth_left - 1) for item in last_items]


def _state_of_generator(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return _state_of_legacy_numpy(generator)
    return None if isinstance(generator, random.SystemRandom) else hash(generator.getstate())


def _state_of_legacy_numpy(generator: Any) -> object:
    _, keys, *position = generator.get_state()
    return int(keys[0]), position


def random_states() -> object:
    """Return a fingerprint of the global generators of Python and NumPy."""
    return hash(random.getstate()), _state_of_legacy_numpy(np.random)


def own_state_of(module: nn.Module) -> Fingerprints:
    """Return the fingerprints of a module's attributes, weights and buffers, without those of its submodules."""
    skipped_names = MODULE_INTERNALS | {"_buffers", "forward"}
    if is_a(module, "LightningModule"):
        skipped_names |= _lightnings_attributes(package_of(module))
    values = {name: value for name, value in vars(module).items() if name not in skipped_names}
    for tensors in tensor_dicts_of(module):
        values.update(tensors)
    return {name: fingerprint(value) for name, value in values.items()}


_lightnings_attributes = functools.cache(module_internals)


def shared_state_of(functions: Iterable[Any], cls: type) -> Fingerprints:
    """Return the fingerprints of a class's attributes, and of the globals and closures of the user's own functions."""
    return {name: fingerprint(value) for name, value in _shared_variables(functions, cls).items()}


def switches_of(module_class: Any) -> Fingerprints:
    """Return the fingerprints of the flags, numbers and names among the variables that a module's `forward` shares."""
    variables = _shared_variables([module_class.forward], module_class)
    return {name: fingerprint(value) for name, value in variables.items() if type(value) in PLAIN}


def _shared_variables(functions: Iterable[Any], cls: type) -> dict[str, Any]:
    values = {name: value for name, value in vars(cls).items() if not callable(value)}
    for function in functions:
        if type(function) is not FunctionType or origin_of(function.__code__.co_filename) is not Origin.USER:
            continue
        values.update((name, value) for name, value in function.__globals__.items() if not name.startswith("__"))
        for name, cell in closure_cells(function).items():
            try:
                values[name] = cell.cell_contents
            except ValueError:  # The variable has no value yet.
                continue
    return values


def changed_names(before: Fingerprints, after: Fingerprints) -> list[str]:
    """Return the names of the variables that have changed, come or gone."""
    missing = object()
    return [name for name in before | after if before.get(name, missing) != after.get(name, missing)]
