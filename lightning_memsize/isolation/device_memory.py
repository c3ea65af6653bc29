"""Values that live on the GPU, for a sealed process, which never touches one. It asks the user's process for them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from lightning_memsize._compat.torch_dispatch import DispatchMode, Op, tree_map_only
from lightning_memsize._compat.torch_tensors import is_device_parser, no_torch_function, storage_at
from lightning_memsize.isolation.channel import in_users_process
from lightning_memsize.isolation.shipping import origin_of_storage
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.units import MIB

_LARGEST_BYTES = 64 * MIB
_CPU = torch.device("cpu")

_parent_uses_a_gpu = False


def set_parent_uses_a_gpu(uses_one: bool) -> None:
    global _parent_uses_a_gpu
    _parent_uses_a_gpu = uses_one


class Place(NamedTuple):
    device_type: str
    address: int
    """This is known only on a CUDA device."""


def place_of(storage: torch.UntypedStorage) -> Place:
    """Return where the storage is in the user's process. A new process is sent all storages as ones on the CPU."""
    if origin := origin_of_storage(storage):
        return Place(*origin)
    device_type = storage.device.type
    return Place(device_type, storage.data_ptr() if device_type == "cuda" else 0)


def storage_on_host(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    if storage.device.type != "cuda":
        return storage.cpu()
    return _fetched(storage.device, storage.data_ptr(), storage.nbytes())


def tensor_on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor with its values on the CPU. Of a view, only the bytes that it spans are read."""
    if not tensor.is_cuda:
        return tensor
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    size_bytes = (last + 1) * tensor.element_size() if tensor.numel() else 0
    storage = _fetched(tensor.device, tensor.data_ptr(), size_bytes)
    return torch.empty(0, dtype=tensor.dtype, device=_CPU).set_(storage, 0, tensor.shape, tensor.stride())


def _fetched(device: torch.device, address: int, size_bytes: int) -> torch.UntypedStorage:
    if size_bytes > _LARGEST_BYTES:
        raise Untraceable("it reads the values of a large tensor that is on the GPU")
    contents = in_users_process(_bytes_at, str(device), address, size_bytes) if size_bytes else np.empty(0, np.uint8)
    return torch.from_numpy(contents).untyped_storage()


def _bytes_at(device: str, address: int, size_bytes: int) -> np.ndarray:
    """Copy them to the host. They are one dense run, so that takes no memory on the device."""
    on_the_host = torch.UntypedStorage(size_bytes, device=_CPU).copy_(
        storage_at(address, size_bytes, torch.device(device))
    )
    return torch.empty(0, dtype=torch.uint8, device=_CPU).set_(on_the_host).numpy()


@contextmanager
def data_on_the_host() -> Iterator[None]:
    """Let data code run that keeps its samples on the GPU, or moves them there. It gets tensors on the CPU instead."""
    if not _parent_uses_a_gpu:
        yield
        return
    with _ReadsFromParent(), _MovesNothing():
        yield


class _ReadsFromParent(DispatchMode):
    def __torch_dispatch__(self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        with no_torch_function():
            args, kwargs = tree_map_only(torch.Tensor, tensor_on_host, (args, kwargs))
        return op(*args, **_for_the_host(kwargs))


class _MovesNothing(TorchFunctionMode):
    """torch starts the driver for these calls before it dispatches an op."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if function is torch.device or is_device_parser(function):
            return function(*args, **(kwargs or {}))
        if function is torch.Tensor.to:
            args = [args[0], *(_CPU if _names_a_gpu(each) else each for each in args[1:])]
        if function is torch.Tensor.__getitem__ and _has_a_list(args[1]):
            args = [args[0].cpu(), args[1]]
        return function(*args, **_for_the_host(kwargs or {}))


def _for_the_host(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**kwargs, "device": _CPU} if _names_a_gpu(kwargs.get("device")) else kwargs


def _names_a_gpu(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str | torch.device) and str(value).startswith("cuda"))


def _has_a_list(index: Any) -> bool:
    """torch makes a tensor of such an index, on the device of the tensor that is indexed."""
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, list | np.ndarray) for part in parts)
