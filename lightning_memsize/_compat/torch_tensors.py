"""Private torch names for making and inspecting tensors."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from lightning_memsize._compat.objects import slots_of

_CPU = torch.device("cpu")


def storage_at(address: int, size_bytes: int, device: torch.device = _CPU) -> torch.UntypedStorage:
    """A storage that owns no memory. No public call makes one of a given size."""
    return torch._C._construct_storage_from_data_pointer(address, device, size_bytes)  # type: ignore[return-value]


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Exchange all that C++ knows of two tensors. The public `swap_tensors` refuses any that DDP or a view holds."""
    torch._C._swap_tensor_impl(first, second)


def forbid_writes(tensor: torch.Tensor) -> None:
    """Make a kernel that writes to this tensor's storage raise, where it would otherwise segfault."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def no_torch_function() -> AbstractContextManager[Any]:
    """Switch off `__torch_function__` of modes and subclasses, so that our own bookkeeping sees plain tensors."""
    return torch._C.DisableTorchFunction()


def subclasses_handle_functions() -> bool:
    """False inside a subclass's `__torch_function__`, once that has passed the call on."""
    return torch._C._is_torch_function_enabled()


def torch_function_state() -> Callable[[ExitStack], None]:
    """Returns what switches `__torch_function__` back to how it is now, for as long as a stack is open."""
    has_modes, has_subclasses = torch._C._is_torch_function_mode_enabled(), subclasses_handle_functions()

    def restore(stack: ExitStack) -> None:
        if has_modes:
            stack.enter_context(torch._C._EnableTorchFunction())
        if has_modes and not has_subclasses:
            stack.enter_context(torch._C.DisableTorchFunctionSubclass())

    return restore


def is_view(tensor: torch.Tensor) -> bool:
    """Whether it is a view. Autograd sums gradients in place only into tensors that are not."""
    return tensor._is_view()


def as_class_of(original: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data` as a leaf of `original`'s class, without running a constructor whose arguments we cannot know."""
    return torch.Tensor._make_subclass(type(original), data, original.requires_grad)


def as_parameter(data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """`Parameter(data)`, for when dispatch is off: a wrapper tensor cannot be detached then, and is only flagged."""
    if type(data) is torch.Tensor:
        return torch.nn.Parameter(data, requires_grad)
    data._is_param = True
    return data.requires_grad_(requires_grad)


def gradient_hooks(tensor: torch.Tensor) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """Hooks from `register_hook` and `register_post_accumulate_grad_hook`, which have no public getter."""
    return list((tensor._backward_hooks or {}).values()), list((tensor._post_accumulate_grad_hooks or {}).values())


def intercepts_dispatch(cls: type) -> bool:
    """Whether a tensor class implements its ops itself, as quantized weights do."""
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def is_dtensor(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor, without the slow import that none can exist without."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank holds of a DTensor, without the op that `to_local` runs. Any other tensor as it is."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def wrapped_by(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """By attribute, the tensors that hold the data of a wrapper, such as a quantized weight or a DTensor."""
    kind = type(tensor)
    if kind is torch.Tensor or not intercepts_dispatch(kind):
        return {}
    if hasattr(kind, "__tensor_flatten__"):
        names = tensor.__tensor_flatten__()[0]  # type: ignore[attr-defined]
    else:
        names = [*vars(tensor), *(slot.__name__ for slot, _ in slots_of(tensor))]
    return {name: part for name in names if isinstance(part := getattr(tensor, name), torch.Tensor)}


WRAPPER_OPTIONS = (
    *("strides", "storage_offset", "memory_format", "dtype", "layout", "device", "pin_memory", "requires_grad"),
    *("dispatch_sizes_strides_policy", "dispatch_device", "dispatch_layout", "_extra_dispatch_keys", "storage_size"),
)
"""The parameters of `wrapper_maker` after the class and the size."""


def wrapper_maker() -> tuple[object, str]:
    """What every wrapper's constructor calls, with the device that it claims to be on, as (owner, attribute)."""
    return torch.Tensor, "_make_wrapper_subclass"


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that hold the data of a sparse tensor or of a wrapper; else the tensor itself."""
    if parts := wrapped_by(tensor):
        return [inner for part in parts.values() for inner in inner_tensors(part)]
    if tensor.layout is torch.sparse_coo:
        # The public accessors refuse uncoalesced tensors, which sparse gradients are.
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    return [tensor]


def rebuild(tensor: torch.Tensor, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A sparse or wrapper tensor like `tensor`, over converted parts."""
    if tensor.is_sparse:
        indices, values = map(convert, inner_tensors(tensor.detach()))
        return sparse_tensor(indices, values, tensor.shape, tensor.is_coalesced())
    kind: Any = type(tensor)
    parts = {name: convert(part) for name, part in wrapped_by(tensor).items()}
    if hasattr(kind, "__tensor_flatten__"):
        names, context = kind.__tensor_flatten__(tensor)
        parts = {name: getattr(tensor, name) for name in names} | parts
        return kind.__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
    wrapper = kind._make_wrapper_subclass(kind, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CPU)
    for name, value in {**vars(tensor), **{slot.__name__: item for slot, item in slots_of(tensor)}, **parts}.items():
        setattr(wrapper, name, value)
    return wrapper


def sparse_tensor(indices: torch.Tensor, values: torch.Tensor, shape: torch.Size, coalesced: bool) -> torch.Tensor:
    """A COO tensor, without the checks that read its indices."""
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False, is_coalesced=coalesced)


def is_device_parser(function: object) -> bool:
    """Whether it is what `Module.to` parses its arguments with, which takes a `device` and creates nothing."""
    return function is torch._C._nn._parse_to


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that it is a view of. A gradient flows into that, which may be reached in no other way."""
    return tensor._base


def has_storage(tensor: torch.Tensor) -> bool:
    """Whether `untyped_storage()` works, which it does not for sparse, oneDNN and functorch tensors."""
    return torch._C._has_storage(tensor)


def is_state_dict(value: object) -> bool:
    """Whether it came from `Module.state_dict()`, which leaves an attribute that survives saving."""
    return type(value) is OrderedDict and "_metadata" in vars(value)


def is_batch_norm(module: torch.nn.Module) -> bool:
    """Whether it is one of the seven batch norms, which share only a private base class."""
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"_buffers"}
"""The attributes that every module has, but for the one in which users' tensors that are no weights end up."""


def version_of(tensor: torch.Tensor) -> int | None:
    """Return a count that rises with each change in place. A tensor from inference mode has none."""
    return None if tensor.is_inference() else tensor._version


def flat_copy(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Return a copy of the values of tensors of one type and device, made by one kernel."""
    return torch._C._nn.flatten_dense_tensors(tensors) if len(tensors) > 1 else tensors[0].flatten().clone()
