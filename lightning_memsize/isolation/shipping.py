"""Sending the user's objects to a new process without their weights, where no fork can be had.

    data = dumps((trainer, batch))  # In the user's process, which stays as it was.
    trainer, batch = loads(data)  # In a new one that has the same `sys.path`.

A class or function that can be imported goes by its name, so changes to its module's globals do not travel.
"""

import pickle
import struct
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil
import torch

from lightning_memsize._compat.shipping import next_hook_id, skip_hook_ids
from lightning_memsize._compat.torch_compile import is_compiler
from lightning_memsize._compat.torch_dispatch import real_kernels
from lightning_memsize._compat.torch_tensors import no_torch_function
from lightning_memsize.isolation.pickling.graph import Recipe, read_graph
from lightning_memsize.isolation.pickling.objects import ObjectPickler
from lightning_memsize.isolation.pickling.placeholder import Placeholder, PlaceholderError, used_placeholders
from lightning_memsize.isolation.pickling.sending import Sender
from lightning_memsize.isolation.pickling.tensor_data import origin_of_storage, read_contents, write_contents
from lightning_memsize.isolation.pickling.tensors import is_wrapper, tensor_recipe, wrapper_recipe
from lightning_memsize.isolation.process_settings import apply, settings
from lightning_memsize.units import GIB, MIB

__all__ = [
    "Placeholder",
    "PlaceholderError",
    "apply",
    "copy_of",
    "dumps",
    "loads",
    "origin_of_storage",
    "settings",
    "used_placeholders",
]

_POSITION = struct.Struct("<Q")
_LARGEST_COPIED_BYTES = MIB


def dumps(value: Any, *, limit_bytes: int | None = None) -> bytes:
    """Serialize any graph of objects for `loads`. An object that cannot be sent arrives as a `Placeholder`.

    Parameters, gradients and optimizer state arrive as zeros on the CPU that take no memory. So do tensors and arrays
    of floats or bytes that exceed 64 MiB or the limit. Other data that exceeds the limit becomes a placeholder.

    Args:
        value: The root of the graph.
        limit_bytes: The most data to send. By default 1 GiB, or a quarter of the free memory if that is less.
    """
    sender = Sender(_default_limit() if limit_bytes is None else limit_bytes)
    stream = sender.stream
    with _unobserved():
        sender.write_graph(value)
        room_bytes = sender.limit_bytes - stream.tell()
        manifest = write_contents(stream, sender.referred, set(sender.weights), room_bytes)
    position = stream.tell()
    pickle.dump((manifest, next_hook_id()), stream)
    stream.write(_POSITION.pack(position))
    return stream.getvalue()


def loads(data: bytes) -> Any:
    """Rebuild what `dumps` was given. This imports modules and runs the user's code, so seal the process first."""
    (position,) = _POSITION.unpack(data[-_POSITION.size :])
    manifest, hook_id = pickle.loads(data[position:])
    skip_hook_ids(hook_id)
    with _unobserved():
        return read_graph(data, read_contents(data, manifest))


def copy_of(value: Any) -> Any:
    """Copy a graph within this process. Each tensor is a new leaf over the same storage.

    Classes, arrays over 1 MiB and whatever cannot be pickled are shared with the original.
    """
    copier = _Copier(_default_limit())
    with _unobserved():
        copier.write_graph(value)
        return read_graph(copier.stream.getvalue(), copier.referred)


class _Copier(ObjectPickler):
    def recipe_for(self, value: Any) -> Recipe | None:
        kind = type(value)
        if issubclass(kind, torch.Tensor) and is_wrapper(value):
            return wrapper_recipe(value, value.device, value.requires_grad)
        if issubclass(kind, torch.Tensor):
            return tensor_recipe(value, self.refer(value.data), value.requires_grad)
        if issubclass(kind, np.ndarray):
            is_copied = kind is np.ndarray and value.nbytes <= min(_LARGEST_COPIED_BYTES, self.room_bytes())
            if not is_copied:
                return self.share(value)
            self.limit_bytes -= value.nbytes
            return self.share(value.copy(order="K"))
        if issubclass(kind, type | types.ModuleType | types.CodeType | torch.UntypedStorage) or is_compiler(value):
            return self.share(value)
        return super().recipe_for(value) or self.share(value)

    def stand_in(self, value: Any) -> Recipe:
        return self.share(value)


def _default_limit() -> int:
    return min(GIB, psutil.virtual_memory().available // 4)


@contextmanager
def _unobserved() -> Iterator[None]:
    """Keep our own ops from torch's modes and from subclasses, and make ordinary tensors in inference mode too."""
    with torch.inference_mode(False), no_torch_function(), real_kernels():
        yield
