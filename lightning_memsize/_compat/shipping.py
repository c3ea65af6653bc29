"""Private names of torch, Lightning and pickle, for taking objects apart and rebuilding them in another process."""

import copy
import io
import pickle
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from lightning_memsize._compat.objects import attributes_of

PythonPickler: Any = pickle._Pickler
"""The pickler that is written in Python. Unlike the one in C, it has a `save` to override and a `memo` to roll back."""

LOADER_ITERATOR = "_BaseDataLoaderIter"
"""The name of the base class of a DataLoader's iterators, which own its workers."""

DROPPED_BY_GETSTATE = ("_trainer", "_compiled_call_impl")
"""The attributes that `LightningModule.__getstate__` and `Module.__getstate__` leave out."""

# The attributes in which a tensor keeps its gradient hooks. Each is None until a hook of its kind is registered.
_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


def attributes_to_send(value: object) -> dict[str, Any]:
    """Return an object's attributes, without the persistent workers that a DataLoader would try to use again."""
    attributes = dict(attributes_of(value))
    if issubclass(type(value), DataLoader):
        attributes["_iterator"] = None
    return attributes


def hook_tables(tensor: torch.Tensor) -> dict[str, Any]:
    """Return the dicts of a tensor's gradient hooks by attribute. Assigning one to a tensor registers its hooks."""
    tables = {}
    for name in _HOOK_TABLES:
        if table := getattr(tensor, name):
            tables[name] = table
    return tables


def next_hook_id() -> int:
    """Return the key that the next hook will get, from the one counter that torch has for all hooks."""
    return RemovableHandle.next_id


def skip_hook_ids(first_free: int) -> None:
    """Keep new hooks from getting the keys of hooks that came from another process, and so replacing them."""
    RemovableHandle.next_id = max(RemovableHandle.next_id, first_free)


def runs_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether an optimizer's constructor has wrapped its class's `step`, which is what calls step hooks."""
    return getattr(type(optimizer).step, "hooked", False)


def enable_step_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Wrap the class's `step` for an optimizer that was made without its constructor."""
    optimizer._patch_step_function()


def is_parameter(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a Parameter, or a subclass's instance that `Parameter()` has only flagged as one."""
    return issubclass(type(tensor), torch.nn.Parameter) or attributes_of(tensor).get("_is_param", False)


def leaf_of_class(kind: type[torch.Tensor], data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Make a leaf of class `kind` over `data`'s storage, without a constructor whose arguments we cannot know."""
    return torch.Tensor._make_subclass(kind, data, requires_grad)


def empty_wrapper(kind: Any, shape: torch.Size, options: dict[str, Any]) -> torch.Tensor:
    """Make a tensor of the wrapper subclass `kind`, which has no data until its attributes are set."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, **options)


def op_path(value: object) -> str | None:
    """Return where an op is under `torch.ops`, as in "aten.mm.default", or None for a value that is no op.

    The classes of ops have no public names.
    """
    if issubclass(type(value), torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(value)
    return None


def script_without_tensors(module: Any) -> bytes:
    """Serialize a TorchScript module with empty parameters and buffers. `torch.jit.save` would write their data."""
    return _copy_without_tensors(module._c).save_to_buffer()


def _copy_without_tensors(cpp_module: Any) -> Any:
    """Copy the C++ object behind a TorchScript module, with an empty tensor for each parameter and buffer."""
    clone = copy.copy(cpp_module)
    for name, submodule in torch._C.ModuleDict(cpp_module).items():
        clone.setattr(name, _copy_without_tensors(submodule))
    tables: list[Any] = [torch._C.ParameterDict(cpp_module), torch._C.BufferDict(cpp_module)]
    for table in tables:
        for name, tensor in table.items():
            if tensor is not None:
                clone.setattr(name, torch.empty(0))
    return clone


def load_script(archive: bytes, tensors: dict[str, torch.Tensor]) -> Any:
    """Load a TorchScript archive onto the CPU, and give it these parameters and buffers by their dotted names."""
    module = torch.jit.load(io.BytesIO(archive), map_location="cpu")
    for path, tensor in tensors.items():
        *submodule_names, name = path.split(".")
        owner = module._c
        for submodule_name in submodule_names:
            owner = owner.getattr(submodule_name)
        owner.setattr(name, tensor)
    return module


def attention_order() -> list[int]:
    """Return the numbers of the attention backends in their order of priority, which has no public getter."""
    return [int(backend) for backend in torch._C._get_sdp_priority_order()]


def set_attention_order(order: list[int]) -> None:
    """Set the priority of the attention backends permanently. `sdpa_kernel` sets it only for a block."""
    torch._C._set_sdp_priority_order(order)
