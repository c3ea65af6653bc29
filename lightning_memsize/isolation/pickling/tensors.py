"""How tensors are taken apart: a class, a layout, attributes and hooks, around data that is sent or shared."""

from pickle import PicklingError
from typing import Any

import torch

from lightning_memsize._compat import shipping as private
from lightning_memsize._compat.torch_tensors import inner_tensors, sparse_tensor, wrapped_by
from lightning_memsize.isolation.pickling.graph import Recipe, set_attributes
from lightning_memsize.isolation.pickling.objects import state_of
from lightning_memsize.isolation.pickling.placeholder import Placeholder


def tensor_recipe(tensor: torch.Tensor, data: Any, requires_grad: bool) -> Recipe:
    """Return the recipe for a leaf like `tensor`. `data` is a recipe or a token that gives a plain tensor."""
    if type(tensor) is torch.Tensor and type(data) is Recipe and not requires_grad:
        return _with_state(tensor, data)
    return _with_state(tensor, Recipe(private.leaf_of_class, (type(tensor), data, requires_grad)))


def wrapper_recipe(tensor: torch.Tensor, device: torch.device, requires_grad: bool) -> Recipe:
    """Return the recipe for a wrapper such as a quantized weight, whose data is in its attributes."""
    options = {
        "strides": tensor.stride(),
        "storage_offset": tensor.storage_offset(),
        "dtype": tensor.dtype,
        "device": device,
        "requires_grad": requires_grad,
    }
    return _with_state(tensor, Recipe(private.empty_wrapper, (type(tensor), tensor.shape, options)))


def sparse_recipe(tensor: torch.Tensor) -> Recipe:
    """Return the recipe for a sparse tensor's data, from its indices and values."""
    parts = inner_tensors(tensor.data)
    if tensor.is_sparse:
        return Recipe(sparse_tensor, (*parts, tensor.shape, tensor.is_coalesced()))
    return Recipe(_compressed_tensor, (parts, tensor.shape, tensor.layout))


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor's data is in other tensors that are its attributes."""
    if tensor.is_nested:
        raise PicklingError("a nested tensor has no shape")
    return bool(wrapped_by(tensor))


def _with_state(tensor: torch.Tensor, recipe: Recipe) -> Recipe:
    attributes, slots = state_of(tensor)
    grad = None
    if tensor.is_leaf:
        slots.update(private.hook_tables(tensor))
        grad = tensor.grad
    if not attributes and not slots and grad is None:
        return recipe
    return recipe._replace(state=(attributes, slots, grad), set_state=_set_tensor_state)


def _set_tensor_state(tensor: torch.Tensor, state: tuple[Any, ...]) -> None:
    attributes, slots, grad = state
    set_attributes(tensor, (attributes, slots))
    if grad is not None and type(grad) is not Placeholder:
        tensor.grad = grad


def _compressed_tensor(parts: list[torch.Tensor], shape: torch.Size, layout: torch.layout) -> torch.Tensor:
    compressed, plain, values = parts
    return torch.sparse_compressed_tensor(compressed, plain, values, shape, layout=layout, check_invariants=False)
