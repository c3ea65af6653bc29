"""This module sends the user's objects to a new process without their weights, where a fork is not possible.

    data = dumps((trainer, batch))  # In the user's process, which stays as it was.
    trainer, batch = loads(data)  # In a new one that has the same `sys.path`.

A class or function that can be imported goes by its name, so changes to its module's globals do not travel.

The data has four parts, in this order: the pickle of the objects; the bytes of their tensors and arrays; a second
pickle with the `Manifest` of those bytes and torch's next hook id; and the position at which that second pickle starts.
"""

import pickle
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from lightning_memsize._compat.shipping import next_hook_id, skip_hook_ids
from lightning_memsize._compat.torch_dispatch import real_kernels
from lightning_memsize._compat.torch_tensors import no_torch_function
from lightning_memsize.isolation.pickling.copying import Copier
from lightning_memsize.isolation.pickling.placeholder import used_placeholders
from lightning_memsize.isolation.pickling.rebuilding import read_graph
from lightning_memsize.isolation.pickling.sending import Sender
from lightning_memsize.isolation.pickling.tensor_data import read_tensor_data, write_tensor_data
from lightning_memsize.units import GIB

__all__ = ["copy_of", "dumps", "loads", "used_placeholders"]

_POSITION = struct.Struct("<Q")


def dumps(value: Any, *, limit_bytes: int | None = None) -> bytes:
    """Serialize any graph of objects for `loads`. An object that cannot be sent arrives as a `Placeholder`.

    Parameters, gradients and optimizer state arrive as zeros on the CPU that take no memory. So do tensors and arrays
    of floats or bytes that exceed 64 MiB or the limit. Other data that exceeds the limit becomes a placeholder.

    Args:
        value: The root of the graph.
        limit_bytes: The most data to send. By default 1 GiB, or a quarter of the free memory if that is less.
    """
    if limit_bytes is None:
        limit_bytes = _default_limit_bytes()
    sender = Sender(limit_bytes)
    stream = sender.stream
    with _unobserved():
        sender.write_graph(value)
        room_bytes = limit_bytes - stream.tell()
        manifest = write_tensor_data(stream, sender.external_objects, set(sender.weight_storages), room_bytes)
    manifest_position = stream.tell()
    pickle.dump((manifest, next_hook_id()), stream)
    stream.write(_POSITION.pack(manifest_position))
    return stream.getvalue()


def loads(data: bytes) -> Any:
    """Rebuild what `dumps` was given. Loading imports modules and runs the user's code, so seal the process first."""
    (manifest_position,) = _POSITION.unpack(data[-_POSITION.size :])
    manifest, first_free_hook_id = pickle.loads(data[manifest_position:])
    skip_hook_ids(first_free_hook_id)
    with _unobserved():
        storages = read_tensor_data(data, manifest)
        return read_graph(data, storages)


def copy_of(value: Any) -> Any:
    """Copy a graph of objects within this process. Each tensor is a new leaf over the same storage.

    Classes, arrays over 1 MiB and whatever cannot be pickled are shared with the original.
    """
    copier = Copier(_default_limit_bytes())
    with _unobserved():
        copier.write_graph(value)
        return read_graph(copier.stream.getvalue(), copier.external_objects)


def _default_limit_bytes() -> int:
    return min(GIB, psutil.virtual_memory().available // 4)


@contextmanager
def _unobserved() -> Iterator[None]:
    """Keep our own ops from torch's modes and from subclasses, and make ordinary tensors in inference mode too."""
    with torch.inference_mode(False), no_torch_function(), real_kernels():
        yield
