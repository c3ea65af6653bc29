"""This module has the pickler for another process, which leaves the bytes of tensors and arrays to `tensor_data.py`."""

import marshal
import mmap
import os
import pickle
import types
from typing import Any

import numpy as np
import torch

from lightning_memsize._compat.objects import attributes_of
from lightning_memsize._compat.shipping import is_parameter
from lightning_memsize._compat.torch_tensors import inner_tensors
from lightning_memsize.isolation.pickling.graph import ReduceValue
from lightning_memsize.isolation.pickling.objects import ObjectPickler
from lightning_memsize.isolation.pickling.tensor_data import UsedBytes, address_range_of, spanned_items
from lightning_memsize.isolation.pickling.tensors import is_wrapper, reduce_sparse_data, reduce_tensor, reduce_wrapper


class Sender(ObjectPickler):
    """A pickler that writes the layouts of tensors and arrays, but not their bytes.

    For the data of each, it puts a `UsedBytes` among its `external_objects`. The receiver has a storage in that place,
    over which the tensor or array is rebuilt as a view. So those that shared memory still do. An array that is mapped
    from a file is mapped again instead.

    The sender also notes which storages hold weights, since their values are never sent.
    """

    def __init__(self, limit_bytes: int) -> None:
        super().__init__(limit_bytes)
        self.weight_storages: dict[int, torch.UntypedStorage] = {}
        """The storages of parameters, gradients and optimizer state, by their ids."""

    def reduce_object(self, value: Any) -> ReduceValue | None:
        cls = type(value)
        if issubclass(cls, torch.Tensor):
            return self._reduce_any_tensor(value)
        if cls is torch.UntypedStorage:
            return self._reduce_storage(value)
        if cls in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return self._reduce_array(value)
        if cls is types.CodeType:
            # cloudpickle drops the file's name, by which the user's lines are known and reported.
            return ReduceValue(marshal.loads, (marshal.dumps(value),))
        if issubclass(cls, torch.optim.Optimizer):
            self._note_optimizer_state(attributes_of(value).get("state"))
        return super().reduce_object(value)

    def _note_optimizer_state(self, state: Any) -> None:
        """Note the tensors in an optimizer's state as weights, except for the scalars that count its steps."""
        if isinstance(state, torch.Tensor):
            if state.dim() > 0:
                self._note_weight(state)
        elif isinstance(state, dict):
            for item in state.values():
                self._note_optimizer_state(item)
        elif isinstance(state, list | tuple):
            for item in state:
                self._note_optimizer_state(item)

    def _note_weight(self, tensor: torch.Tensor) -> None:
        """Note a weight's storages, except for those whose values are needed, such as a sparse tensor's indices."""
        is_packed = is_wrapper(tensor)  # A quantized weight may pack its values into integers of any size.
        for inner_tensor in inner_tensors(tensor):
            if is_packed or not _tensor_needs_values(inner_tensor.dtype):
                storage = inner_tensor.untyped_storage()
                self.weight_storages[id(storage)] = storage

    def _reduce_any_tensor(self, tensor: torch.Tensor) -> ReduceValue | None:
        if tensor.is_quantized and tensor.is_cpu:  # A tensor with one of torch's quantized dtypes goes its own way.
            return super().reduce_object(tensor)
        if is_parameter(tensor):
            self._note_weight(tensor)
        if tensor.is_leaf and tensor.grad is not None:
            self._note_weight(tensor.grad)
        requires_grad = tensor.is_leaf and tensor.requires_grad
        if is_wrapper(tensor):
            device = torch.device("meta" if tensor.is_meta else "cpu")
            return reduce_wrapper(tensor, device, requires_grad)
        if tensor.layout is not torch.strided:
            return reduce_tensor(tensor, reduce_sparse_data(tensor), requires_grad)
        return reduce_tensor(tensor, self._reduce_strided_data(tensor), requires_grad)

    def _reduce_strided_data(self, tensor: torch.Tensor) -> ReduceValue:
        """Say how to rebuild an ordinary tensor's data, as a view of its storage."""
        storage = tensor.untyped_storage()
        if not tensor.is_meta:
            storage = self.refer_to(_bytes_used_by(tensor))
        layout = (tensor.dtype, tensor.storage_offset(), tuple(tensor.size()), tensor.stride(), tensor.is_conj())
        # A dataset may hold many thousands of tensors, and the pickler in C writes a layout much faster.
        return ReduceValue(_tensor_over_storage, (storage, pickle.dumps(layout)))

    def _reduce_storage(self, storage: torch.UntypedStorage) -> ReduceValue:
        if storage.device.type == "meta":
            return ReduceValue(_meta_storage, (storage.nbytes(),))
        return self.share(UsedBytes(storage, 0, storage.nbytes(), needs_values=False))

    def _reduce_array(self, array: np.ndarray) -> ReduceValue:
        """Say how to rebuild an array, as a view of the array that owns its memory."""
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        owner_address, _ = address_range_of(owner)
        offset_bytes = array.ctypes.data - owner_address
        layout = (array.shape, array.dtype, offset_bytes, array.strides)
        if _is_mapped_from_file(owner):
            return _reduce_mapped_array(array, owner, layout)
        start_address, stop_address = address_range_of(array)
        used_bytes = UsedBytes(
            owner, start_address - owner_address, stop_address - owner_address, _array_needs_values(array.dtype)
        )
        return ReduceValue(_array_over_storage, (self.refer_to(used_bytes), layout))


def _tensor_needs_values(dtype: torch.dtype) -> bool:
    """Tell whether a dtype holds lengths, masks or tokens, and not signals such as pixels and quantized weights."""
    is_signal = dtype.is_floating_point or dtype.is_complex or dtype in (torch.uint8, torch.int8)
    return not is_signal


def _array_needs_values(dtype: np.dtype) -> bool:
    """Tell the same as `_tensor_needs_values`, for a dtype of NumPy."""
    is_signal = dtype.kind in "fc" or dtype in (np.uint8, np.int8)
    return not is_signal


def _bytes_used_by(tensor: torch.Tensor) -> UsedBytes:
    storage = tensor.untyped_storage()
    if tensor.numel() == 0:
        return UsedBytes(storage, 0, 0, needs_values=False)
    item_bytes = tensor.element_size()
    start = int(tensor.storage_offset()) * item_bytes
    stop = start + spanned_items(tensor.size(), tensor.stride()) * item_bytes
    return UsedBytes(storage, start, stop, _tensor_needs_values(tensor.dtype))


def _is_mapped_from_file(array: Any) -> bool:
    """Tell whether an array is a `numpy.memmap` that owns its mapping, of a file that still exists."""
    if not (isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)):
        return False
    return array.filename is not None and os.path.exists(array.filename)


def _reduce_mapped_array(array: Any, memmap: Any, layout: tuple[Any, ...]) -> ReduceValue:
    """Say how to rebuild a memmap, or an array that is a view of one."""
    if array is not memmap:
        return ReduceValue(_array_over_memmap, (type(array), memmap, layout))
    order = "C" if memmap.flags.c_contiguous else "F"
    return ReduceValue(_reopen_memmap, (memmap.filename, memmap.dtype, memmap.offset, memmap.shape, order))


# Rebuilding tensors and arrays. The pickle refers to these functions by name.


def _meta_storage(size_bytes: int) -> torch.UntypedStorage:
    return torch.UntypedStorage(size_bytes, device="meta")


def _tensor_over_storage(storage: torch.UntypedStorage, pickled_layout: bytes) -> torch.Tensor:
    """Return a view of a storage. The storage is None if needed values were not sent, and this then raises."""
    dtype, offset, shape, strides, is_conjugate = pickle.loads(pickled_layout)
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
    return tensor.conj() if is_conjugate else tensor


def _array_over_storage(storage: Any, layout: tuple[Any, ...]) -> np.ndarray:
    shape, dtype, offset_bytes, strides = layout
    if storage is None:
        raise ValueError("the array's values were not sent")
    buffer = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
    return np.ndarray(shape, dtype, buffer, offset_bytes, strides)


def _reopen_memmap(path: str, dtype: np.dtype, offset_bytes: int, shape: tuple[int, ...], order: Any) -> np.ndarray:
    """Map a file copy-on-write, or else read-only."""
    try:
        return np.memmap(path, dtype, "c", offset_bytes, shape, order)
    except OSError:  # The system may refuse to promise memory for a private copy of a very large file.
        return np.memmap(path, dtype, "r", offset_bytes, shape, order)


def _array_over_memmap(cls: Any, memmap: np.ndarray, layout: tuple[Any, ...]) -> np.ndarray:
    shape, dtype, offset_bytes, strides = layout
    return np.ndarray.__new__(cls, shape, dtype, memmap, offset_bytes, strides)
