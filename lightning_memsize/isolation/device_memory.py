"""This module gives a sealed process the values of tensors that are on the GPU.

A sealed process never touches a GPU. A fork still has its parent's CUDA tensors, with their shapes and addresses, so it
asks the user's process for the bytes at an address.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from lightning_memsize._compat.torch_dispatch import DispatchMode, Op, tree_map_only
from lightning_memsize._compat.torch_tensors import is_device_parser, no_torch_function, storage_at
from lightning_memsize.isolation.channel import in_users_process
from lightning_memsize.isolation.pickling.tensor_data import StorageLocation, location_in_sender, spanned_items
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.units import MIB

_LARGEST_FETCH_BYTES = 64 * MIB
_CPU = torch.device("cpu")

_parent_uses_a_gpu = False


def set_parent_uses_a_gpu(uses_a_gpu: bool) -> None:
    """Note whether the user's process had started CUDA when this one was sealed. `data_on_the_host` acts only if so."""
    global _parent_uses_a_gpu
    _parent_uses_a_gpu = uses_a_gpu


def location_of(storage: torch.UntypedStorage) -> StorageLocation:
    """Return where a storage is in the user's process. The address is meaningful only on a CUDA device.

    The storage's own device may mislead, since a spawned child is sent all storages as ones on the CPU.
    """
    if (location := location_in_sender(storage)) is not None:
        return location
    device_type = storage.device.type
    if device_type == "cuda":
        return StorageLocation(device_type, storage.data_ptr())
    return StorageLocation(device_type, address=0)


def storage_on_host(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Return a storage on the CPU with the same bytes. Raise Untraceable for a large one that is on the GPU."""
    if storage.device.type != "cuda":
        return storage.cpu()
    return _fetch(storage.device, storage.data_ptr(), storage.nbytes())


def tensor_on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU copy of a CUDA tensor, and any other tensor as it is. Raise Untraceable for a large CUDA tensor.

    Only the bytes that a view spans are read, and not its whole storage.
    """
    if not tensor.is_cuda:
        return tensor
    size_bytes = spanned_items(tensor.shape, tensor.stride()) * tensor.element_size()
    storage = _fetch(tensor.device, tensor.data_ptr(), size_bytes)
    return torch.empty(0, dtype=tensor.dtype, device=_CPU).set_(storage, 0, tensor.shape, tensor.stride())


def _fetch(device: torch.device, address: int, size_bytes: int) -> torch.UntypedStorage:
    """Return a CPU storage with the bytes at an address on the GPU, which the user's process reads."""
    if size_bytes > _LARGEST_FETCH_BYTES:
        raise Untraceable("it reads the values of a large tensor that is on the GPU")
    if size_bytes == 0:
        contents = np.empty(0, np.uint8)
    else:
        contents = in_users_process(_read_device_bytes, str(device), address, size_bytes)
    return torch.from_numpy(contents).untyped_storage()


def _read_device_bytes(device: str, address: int, size_bytes: int) -> np.ndarray:
    """In the user's process, copy bytes from the GPU. They are contiguous, so the copy takes no memory there."""
    host_storage = torch.UntypedStorage(size_bytes, device=_CPU)
    host_storage.copy_(storage_at(address, size_bytes, torch.device(device)))
    return torch.empty(0, dtype=torch.uint8, device=_CPU).set_(host_storage).numpy()


@contextmanager
def data_on_the_host() -> Iterator[None]:
    """Let data code run that keeps its samples on the GPU, or moves them there. The code gets CPU tensors instead."""
    if not _parent_uses_a_gpu:
        yield
        return
    with _ComputeOnHostMode(), _StayOnHostMode():
        yield


class _ComputeOnHostMode(DispatchMode):
    """A dispatch mode that runs each op on CPU copies of its CUDA inputs. A view reads no values, and is left alone."""

    def __torch_dispatch__(self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        with no_torch_function():
            args, kwargs = tree_map_only(torch.Tensor, tensor_on_host, (args, kwargs))
        return op(*args, **_with_cpu_device(kwargs))


class _StayOnHostMode(TorchFunctionMode):
    """A function mode that keeps calls from moving a tensor to the GPU, or making one there.

    torch starts the driver for such calls before it dispatches an op, so a dispatch mode would come too late.
    """

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if function is torch.device or is_device_parser(function):  # Naming a GPU does not touch it.
            return function(*args, **kwargs)
        if function is torch.Tensor.to:
            options = [_CPU if _names_a_gpu(option) else option for option in args[1:]]
            args = [args[0], *options]
        elif function is torch.Tensor.__getitem__ and _has_list_or_array(args[1]):
            # torch makes a tensor of such an index, on the device of the tensor that is indexed.
            args = [args[0].cpu(), args[1]]
        return function(*args, **_with_cpu_device(kwargs))


def _with_cpu_device(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's keyword arguments, with the CPU as the `device` if that was a GPU."""
    if _names_a_gpu(kwargs.get("device")):
        return {**kwargs, "device": _CPU}
    return kwargs


def _names_a_gpu(argument: Any) -> bool:
    """Tell whether an argument is a CUDA device, its name, or a bare index, which torch takes for a GPU's."""
    if type(argument) is int:
        return True
    return isinstance(argument, str | torch.device) and str(argument).startswith("cuda")


def _has_list_or_array(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, list | np.ndarray) for part in parts)
