"""This module takes a tensor apart into its class, layout, attributes and hooks. The caller provides for its data."""

from pickle import PicklingError
from typing import Any

import torch

from lightning_memsize._compat import shipping as private
from lightning_memsize._compat.torch_tensors import inner_tensors, sparse_tensor, wrapped_by
from lightning_memsize.isolation.pickling.graph import ReduceValue
from lightning_memsize.isolation.pickling.objects import attributes_and_slots_of
from lightning_memsize.isolation.pickling.placeholder import Placeholder
from lightning_memsize.isolation.pickling.rebuilding import set_attributes


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor's data is in other tensors that are its attributes, as that of a quantized weight is.

    Raises:
        PicklingError: For a nested tensor, which cannot be taken apart either way.
    """
    if tensor.is_nested:
        raise PicklingError("a nested tensor has no shape")
    return bool(wrapped_by(tensor))


def reduce_tensor(tensor: torch.Tensor, data: Any, requires_grad: bool) -> ReduceValue:
    """Say how to make a leaf like `tensor`. `data` is a ReduceValue or a token that loads as a plain tensor."""
    data_is_new_tensor = type(data) is ReduceValue
    if type(tensor) is torch.Tensor and data_is_new_tensor and not requires_grad:
        return _with_state_of(tensor, data)
    return _with_state_of(tensor, ReduceValue(private.leaf_of_class, (type(tensor), data, requires_grad)))


def reduce_wrapper(tensor: torch.Tensor, device: torch.device, requires_grad: bool) -> ReduceValue:
    """Say how to rebuild a wrapper (see `is_wrapper`) on this device. Its data comes with its attributes."""
    options = {
        "strides": tensor.stride(),
        "storage_offset": tensor.storage_offset(),
        "dtype": tensor.dtype,
        "device": device,
        "requires_grad": requires_grad,
    }
    return _with_state_of(tensor, ReduceValue(private.empty_wrapper, (type(tensor), tensor.shape, options)))


def reduce_sparse_data(tensor: torch.Tensor) -> ReduceValue:
    """Say how to rebuild a sparse tensor's data from its indices and values, for `reduce_tensor`."""
    indices_and_values = inner_tensors(tensor.data)
    if tensor.is_sparse:  # This is true only of the COO layout.
        return ReduceValue(sparse_tensor, (*indices_and_values, tensor.shape, tensor.is_coalesced()))
    return ReduceValue(_compressed_tensor, (indices_and_values, tensor.shape, tensor.layout))


def _with_state_of(tensor: torch.Tensor, reduced: ReduceValue) -> ReduceValue:
    """Add a tensor's attributes to a ReduceValue, and a leaf's hooks and gradient too."""
    attributes, slots = attributes_and_slots_of(tensor)
    grad = None
    if tensor.is_leaf:
        slots.update(private.hook_tables(tensor))
        grad = tensor.grad
    if not attributes and not slots and grad is None:
        return reduced
    return reduced._replace(state=(attributes, slots, grad), set_state=_set_tensor_state)


# Rebuilding tensors. The pickle refers to these functions by name.


def _set_tensor_state(tensor: torch.Tensor, state: tuple[Any, ...]) -> None:
    attributes, slots, grad = state
    set_attributes(tensor, (attributes, slots))
    if grad is not None and type(grad) is not Placeholder:
        tensor.grad = grad


def _compressed_tensor(indices_and_values: list[torch.Tensor], shape: torch.Size, layout: torch.layout) -> torch.Tensor:
    compressed_indices, plain_indices, values = indices_and_values
    return torch.sparse_compressed_tensor(
        compressed_indices, plain_indices, values, shape, layout=layout, check_invariants=False
    )
