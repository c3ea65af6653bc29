"""The pickler for another process, which leaves the bytes of tensors and arrays to `contents.py`."""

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
from lightning_memsize.isolation.pickling.graph import Recipe
from lightning_memsize.isolation.pickling.objects import ObjectPickler
from lightning_memsize.isolation.pickling.tensor_data import Span, bounds_of
from lightning_memsize.isolation.pickling.tensors import is_wrapper, sparse_recipe, tensor_recipe, wrapper_recipe


class Sender(ObjectPickler):
    """Refers to a `Span` for each tensor and array, and notes which storages hold weights."""

    def __init__(self, limit_bytes: int) -> None:
        super().__init__(limit_bytes)
        self.weights: dict[int, torch.UntypedStorage] = {}
        """The storages of parameters, gradients and optimizer state, by their ids."""

    def recipe_for(self, value: Any) -> Recipe | None:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return self._tensor_recipe(value)
        if kind is torch.UntypedStorage and value.device.type == "meta":
            return Recipe(_meta_storage, (value.nbytes(),))
        if kind is torch.UntypedStorage:
            return self.share(Span(value, 0, value.nbytes(), needs_values=False))
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return self._array_recipe(value)
        if kind is types.CodeType:
            # cloudpickle drops the file's name, by which the user's lines are known and reported.
            return Recipe(marshal.loads, (marshal.dumps(value),))
        if issubclass(kind, torch.optim.Optimizer):
            self._note_state(attributes_of(value).get("state"))
        return super().recipe_for(value)

    def _note_state(self, state: Any) -> None:
        """Note an optimizer's tensors as weights, but for the scalars that count its steps."""
        if isinstance(state, torch.Tensor) and state.dim() > 0:
            self._note_weight(state)
        elif isinstance(state, dict | list | tuple):
            for item in state.values() if isinstance(state, dict) else state:
                self._note_state(item)

    def _note_weight(self, tensor: torch.Tensor) -> None:
        is_packed = is_wrapper(tensor)
        for part in inner_tensors(tensor):
            if is_packed or not _needs_values(part.dtype):
                storage = part.untyped_storage()
                self.weights[id(storage)] = storage

    def _tensor_recipe(self, tensor: torch.Tensor) -> Recipe | None:
        if tensor.is_quantized and tensor.is_cpu:
            return super().recipe_for(tensor)
        if is_parameter(tensor):
            self._note_weight(tensor)
        if tensor.is_leaf and tensor.grad is not None:
            self._note_weight(tensor.grad)
        requires_grad = tensor.is_leaf and tensor.requires_grad
        if is_wrapper(tensor):
            return wrapper_recipe(tensor, torch.device("meta" if tensor.is_meta else "cpu"), requires_grad)
        if tensor.layout is not torch.strided:
            return tensor_recipe(tensor, sparse_recipe(tensor), requires_grad)
        storage = tensor.untyped_storage()
        source = storage if tensor.is_meta else self.refer(_span_of(tensor))
        layout = (tensor.dtype, tensor.storage_offset(), tuple(tensor.size()), tensor.stride(), tensor.is_conj())
        # A dataset may hold many thousands of tensors, and the pickler in C writes a layout much faster.
        return tensor_recipe(tensor, Recipe(_view, (source, pickle.dumps(layout))), requires_grad)

    def _array_recipe(self, array: np.ndarray) -> Recipe:
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        first = bounds_of(owner)[0]
        layout = (array.shape, array.dtype, array.ctypes.data - first, array.strides)
        if _is_mapped_file(owner):
            return _memmap_recipe(array, owner, layout)
        low, high = bounds_of(array)
        is_signal = array.dtype.kind in "fc" or array.dtype in (np.uint8, np.int8)
        span = Span(owner, low - first, high - first, needs_values=not is_signal)
        return Recipe(_array_in_storage, (self.refer(span), layout))


def _needs_values(dtype: torch.dtype) -> bool:
    """Tell whether a dtype holds lengths, masks or tokens, and not signals such as pixels and quantized weights."""
    return not (dtype.is_floating_point or dtype.is_complex or dtype in (torch.uint8, torch.int8))


def _span_of(tensor: torch.Tensor) -> Span:
    if tensor.numel() == 0:
        return Span(tensor.untyped_storage(), 0, 0, needs_values=False)
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.size(), tensor.stride(), strict=True))
    item_bytes = tensor.element_size()
    return Span(tensor.untyped_storage(), first * item_bytes, (last + 1) * item_bytes, _needs_values(tensor.dtype))


def _meta_storage(size_bytes: int) -> torch.UntypedStorage:
    return torch.UntypedStorage(size_bytes, device="meta")


def _view(storage: torch.UntypedStorage, layout: bytes) -> torch.Tensor:
    dtype, offset, shape, strides, is_conjugate = pickle.loads(layout)
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
    return tensor.conj() if is_conjugate else tensor


def _array_in_storage(storage: Any, layout: tuple[Any, ...]) -> np.ndarray:
    shape, dtype, offset, strides = layout
    if storage is None:
        raise ValueError("the array's values were not sent")
    return np.ndarray(shape, dtype, torch.empty(0, dtype=torch.uint8).set_(storage).numpy(), offset, strides)


def _is_mapped_file(array: Any) -> bool:
    if not (isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)):
        return False
    return array.filename is not None and os.path.exists(array.filename)


def _memmap_recipe(array: Any, whole: Any, layout: tuple[Any, ...]) -> Recipe:
    if array is not whole:
        return Recipe(_array_in_memmap, (type(array), whole, layout))
    order = "C" if whole.flags.c_contiguous else "F"
    return Recipe(_reopen_memmap, (whole.filename, whole.dtype, whole.offset, whole.shape, order))


def _reopen_memmap(path: str, dtype: np.dtype, offset: int, shape: tuple[int, ...], order: Any) -> np.ndarray:
    try:
        return np.memmap(path, dtype, "c", offset, shape, order)
    except OSError:  # The system may refuse to promise memory for a private copy of a very large file.
        return np.memmap(path, dtype, "r", offset, shape, order)


def _array_in_memmap(kind: Any, whole: np.ndarray, layout: tuple[Any, ...]) -> np.ndarray:
    shape, dtype, offset, strides = layout
    return np.ndarray.__new__(kind, shape, dtype, whole, offset, strides)
