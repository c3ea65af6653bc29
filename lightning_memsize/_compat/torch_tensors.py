"""Private torch names for making and inspecting tensors."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

_CPU = torch.device("cpu")


def storage_at(address: int, size_bytes: int) -> torch.UntypedStorage:
    """A CPU storage that owns no memory. No public call makes one of a given size."""
    return torch._C._construct_storage_from_data_pointer(address, _CPU, size_bytes)  # type: ignore[return-value]


def forbid_writes(tensor: torch.Tensor) -> None:
    """Make a kernel that writes to this tensor's storage raise, where it would otherwise segfault."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def no_torch_function() -> AbstractContextManager[Any]:
    """Switch off `__torch_function__` of modes and subclasses, so that our own bookkeeping sees plain tensors."""
    return torch._C.DisableTorchFunction()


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


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that hold the data of a sparse tensor or of a wrapper such as DTensor; else the tensor itself."""
    if hasattr(type(tensor), "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
        return [inner for part in parts if isinstance(part, torch.Tensor) for inner in inner_tensors(part)]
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
    names, context = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
    parts = {name: convert(getattr(tensor, name)) for name in names}
    return type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())  # type: ignore[attr-defined]


def sparse_tensor(indices: torch.Tensor, values: torch.Tensor, shape: torch.Size, coalesced: bool) -> torch.Tensor:
    """A COO tensor, without the checks that read its indices."""
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False, is_coalesced=coalesced)


def is_device_parser(function: object) -> bool:
    """Whether it is what `Module.to` parses its arguments with, which takes a `device` and creates nothing."""
    return function is torch._C._nn._parse_to


def compiled_from(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside the wrapper that `torch.compile(module)` returns."""
    return dict(module._modules.items()).get("_orig_mod")  # A TorchScript module's has no `get`.


def strip_compile(module: torch.nn.Module) -> bool:
    """Make a copied module run eagerly. Compiled entry points would call the module that it was copied from."""
    state = vars(module)
    compiled = state.pop("_compiled_call_impl", None) is not None
    if state.get("_compiler_ctx") is not None:  # Lightning's record of torch.compile(lightning_module).
        state["_compiler_ctx"] = None
        compiled = True
    if (eager := compiled_from(module)) is not None:
        state["forward"] = eager.__call__
        compiled = True
    steps = ("forward", "training_step")
    return compiled or any(uncompiled(getattr(type(module), name, None)) is not None for name in steps)


def uncompiled(function: object) -> Any:
    """What `torch.compile` was given, or None for any other function."""
    if getattr(function, "_torchdynamo_disable", False):
        return None
    return getattr(function, "_torchdynamo_orig_callable", None)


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
