"""Private torch names for making and inspecting tensors and modules.

A wrapper is a tensor of a subclass that implements its ops itself, and keeps its data in other tensors. Quantized
weights and DTensors are wrappers.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from lightning_memsize._compat.objects import slots_of

_CPU = torch.device("cpu")


# Storages, views and versions.


def storage_at(address: int, size_bytes: int, device: torch.device = _CPU) -> torch.UntypedStorage:
    """Return a storage that points at an address and owns no memory. No public call makes one of a given size."""
    return torch._C._construct_storage_from_data_pointer(address, device, size_bytes)  # type: ignore[return-value]


def has_storage(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's `untyped_storage()` works. For sparse, oneDNN and functorch tensors it raises."""
    return torch._C._has_storage(tensor)


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Exchange all that C++ knows of two tensors. The public `swap_tensors` refuses any that DDP or a view holds."""
    torch._C._swap_tensor_impl(first, second)


def forbid_writes(tensor: torch.Tensor) -> None:
    """Make a kernel that writes to this tensor's storage raise, where it would otherwise segfault."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def is_view(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a view. Autograd sums gradients in place only into tensors that are not."""
    return tensor._is_view()


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the base of a view, or None. A gradient flows into the base, which may be reached in no other way."""
    return tensor._base


def version_of(tensor: torch.Tensor) -> int | None:
    """Return a count that rises with each change of a tensor in place, or None for a tensor from inference mode."""
    if tensor.is_inference():
        return None
    return tensor._version


def flat_copy(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Return a flat copy of the values of tensors of one dtype and device, made by one kernel."""
    if len(tensors) > 1:
        return torch._C._nn.flatten_dense_tensors(tensors)
    # Given a single tensor, torch's function would return a view of it.
    return tensors[0].flatten().clone()


# `__torch_function__`.


def no_torch_function() -> AbstractContextManager[Any]:
    """Switch off `__torch_function__` of modes and subclasses, so that our own bookkeeping sees plain tensors."""
    return torch._C.DisableTorchFunction()


def subclasses_handle_functions() -> bool:
    """Return whether the `__torch_function__` of subclasses is switched on.

    The answer is False inside a subclass's `__torch_function__`, once that has passed the call on.
    """
    return torch._C._is_torch_function_enabled()


def torch_function_state() -> Callable[[ExitStack], None]:
    """Return a function that undoes a later `no_torch_function`, for as long as the stack that it is given is open.

    If no function mode is on now, the returned function does nothing.
    """
    modes_are_on = torch._C._is_torch_function_mode_enabled()
    subclasses_are_on = subclasses_handle_functions()

    def restore(stack: ExitStack) -> None:
        if not modes_are_on:
            return
        # This switches on both modes and subclasses.
        stack.enter_context(torch._C._EnableTorchFunction())
        if not subclasses_are_on:
            stack.enter_context(torch._C.DisableTorchFunctionSubclass())

    return restore


def is_device_parser(function: object) -> bool:
    """Return whether a function is the parser of `Module.to`'s arguments, which takes a `device` and makes nothing."""
    return function is torch._C._nn._parse_to


# Parameters and modules.

MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"_buffers"}
"""The names of the attributes that every module has, except `_buffers`, which holds tensors that are not weights."""


def tensor_dicts_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the very dicts in which a module holds its own weights and its own buffers."""
    return module._parameters, module._buffers


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Return whether a module has hooks of its own that run before or after its `forward`."""
    return bool(module._forward_pre_hooks or module._forward_hooks)


def as_class_of(original: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Return `data` as a leaf of `original`'s class, without running a constructor whose arguments we cannot know."""
    return torch.Tensor._make_subclass(type(original), data, original.requires_grad)


def as_parameter(data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Return `Parameter(data)`, also while dispatch is switched off.

    `Parameter` would detach a wrapper, which cannot be done then. So a tensor of a subclass is only flagged, in place.
    """
    if type(data) is torch.Tensor:
        return torch.nn.Parameter(data, requires_grad)
    data._is_param = True
    return data.requires_grad_(requires_grad)


def gradient_hooks(tensor: torch.Tensor) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """Return a tensor's hooks from `register_hook`, and those from `register_post_accumulate_grad_hook`.

    Neither kind has a public getter.
    """
    # Each table is None until the first hook of its kind is registered.
    before_accumulation = tensor._backward_hooks or {}
    after_accumulation = tensor._post_accumulate_grad_hooks or {}
    return list(before_accumulation.values()), list(after_accumulation.values())


def is_state_dict(value: object) -> bool:
    """Return whether a value came from `Module.state_dict()`, which leaves an attribute that survives saving."""
    return type(value) is OrderedDict and "_metadata" in vars(value)


def is_batch_norm(module: torch.nn.Module) -> bool:
    """Return whether a module is one of the seven batch norms, which share only a private base class."""
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


# Tensors that are made of other tensors: wrappers and sparse tensors.

WRAPPER_OPTIONS = (
    "strides",
    "storage_offset",
    "memory_format",
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "requires_grad",
    "dispatch_sizes_strides_policy",
    "dispatch_device",
    "dispatch_layout",
    "_extra_dispatch_keys",
    "storage_size",
)
"""The parameters that the function of `wrapper_maker` has after the class and the size, in their order."""


def wrapper_maker() -> tuple[object, str]:
    """Return what every wrapper's constructor calls, with the device that it claims to be on, as (owner, attribute)."""
    return torch.Tensor, "_make_wrapper_subclass"


def intercepts_dispatch(cls: type) -> bool:
    """Return whether a tensor class implements its ops itself, as the class of a wrapper does."""
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def is_dtensor(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a DTensor, without the slow import of its module. None can exist before that."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return what this rank holds of a DTensor, without the op that `to_local` runs, or any other tensor as it is."""
    if is_dtensor(tensor):
        return tensor._local_tensor  # type: ignore[attr-defined]
    return tensor


def wrapped_by(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the tensors that hold a wrapper's data, by attribute. The dict is empty for any other tensor."""
    cls = type(tensor)
    if cls is torch.Tensor or not intercepts_dispatch(cls):
        return {}
    if hasattr(cls, "__tensor_flatten__"):
        # The class names its parts itself.
        names, _ = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
    else:
        names = _attributes_and_slots(tensor)
    parts = {}
    for name in names:
        part = getattr(tensor, name)
        if isinstance(part, torch.Tensor):
            parts[name] = part
    return parts


def _attributes_and_slots(tensor: torch.Tensor) -> dict[str, Any]:
    attributes = dict(vars(tensor))
    for slot, value in slots_of(tensor):
        attributes[slot.__name__] = value
    return attributes


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the plain tensors that hold the data of a wrapper or a sparse tensor, or else the tensor itself."""
    if parts := wrapped_by(tensor):
        tensors = []
        for part in parts.values():
            tensors += inner_tensors(part)
        return tensors
    if tensor.layout is torch.sparse_coo:
        # The public accessors refuse uncoalesced tensors, which sparse gradients are.
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    return [tensor]


def rebuild(tensor: torch.Tensor, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Return a tensor like a sparse COO tensor or a wrapper, made of what `convert` returns for each of its parts."""
    if tensor.is_sparse:
        indices, values = map(convert, inner_tensors(tensor.detach()))
        return sparse_tensor(indices, values, tensor.shape, tensor.is_coalesced())

    cls: Any = type(tensor)
    converted_parts = {name: convert(part) for name, part in wrapped_by(tensor).items()}
    if hasattr(cls, "__tensor_flatten__"):
        names, context = cls.__tensor_flatten__(tensor)
        # A part that is not a tensor, such as None, is passed on as it is.
        parts = {name: getattr(tensor, name) for name in names}
        parts.update(converted_parts)
        return cls.__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())

    # The class has no way to rebuild its tensors, so the new wrapper is made without its constructor.
    wrapper = cls._make_wrapper_subclass(cls, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CPU)
    attributes = _attributes_and_slots(tensor)
    attributes.update(converted_parts)
    for name, value in attributes.items():
        setattr(wrapper, name, value)
    return wrapper


def sparse_tensor(indices: torch.Tensor, values: torch.Tensor, shape: torch.Size, coalesced: bool) -> torch.Tensor:
    """Return a sparse COO tensor, without the checks that read its indices."""
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False, is_coalesced=coalesced)
