"""Private torch names for intercepting ops and following autograd."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils._device

# The documented base class for seeing every op, though its module is private.
from torch.utils._python_dispatch import TorchDispatchMode

# The way to walk an op's arguments. Its module is private in the supported releases.
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch

Op = torch._ops.OpOverload

# A dispatch key above autograd and autocast that no tensor carries and torch registers nothing on. Kernels put
# there run only on a thread that asks for the key, so real tensors on other threads never meet them.
_RULE_KEY = "TESTING_ONLY_GenericMode"


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Spare each op the wrapper that hides it from torch.compile. `dynamo.never_enter` does so at no cost."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Dynamo would otherwise refuse to compile while the mode is on."""
        return True


@dataclass(frozen=True)
class Schema:
    """What an op does to its arguments."""

    written: tuple[tuple[int, str], ...]
    """Position and name of each argument that it writes to."""
    has_out: bool
    returns: int
    returns_written: bool
    """Everything that it returns is an argument that it wrote to."""
    composite: bool
    """It has no kernel of its own and is spelled out in other ops."""


def schema_of(op: Op) -> Schema:
    """What the op writes and returns, which only `_schema` exposes."""
    schema = op._schema
    written = [(index, arg) for index, arg in enumerate(schema.arguments) if arg.alias_info and arg.alias_info.is_write]
    return Schema(
        written=tuple((index, arg.name) for index, arg in written),
        has_out=any(arg.kwarg_only for _, arg in written),
        returns=len(schema.returns),
        returns_written=all(value.alias_info and value.alias_info.is_write for value in schema.returns),
        composite=has_kernel(op, "CompositeImplicitAutograd") and not has_kernel(op, "CPU"),
    )


@functools.cache
def parameters_of(op: Op) -> dict[str, Any]:
    """Each of the op's parameters, in order, with its default."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def has_kernel(op: Op, key: str) -> bool:
    """Whether the installed release has a kernel for the op on this dispatch key."""
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def run_kernel(op: Op, key: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the C++ kernel on `key`. `op.decompose` prefers Python versions, which allocate differently."""
    return op._op_dk(getattr(torch._C.DispatchKey, key), *args, **kwargs)


def portable_key(op: Op) -> str | None:
    """The key of the one C++ kernel, written in other ops, that serves the op on every device, if there is one."""
    if has_kernel(op, "CPU") or has_kernel(op, "CUDA"):
        return None
    keys = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    return next((key for key in keys if has_kernel(op, key)), None)


def has_python_kernel(op: Op, device_type: str) -> bool:
    """Whether the op's kernel for this device is written in Python. Only a private set says so."""
    key = device_type.upper() if has_kernel(op, device_type.upper()) else "CompositeExplicitAutograd"
    return f"{op.name().replace('::', '/')}/{key}" in torch.library._impls


def run_python_kernel(op: Op, device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    """Unlike in `run_kernel`, no function mode takes the call, though they see what the kernel calls."""
    return op.redispatch(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, device_type.upper())), *args, **kwargs)


def dense_kernel(op: Any) -> Callable[..., Any]:
    """What a higher-order op, which takes functions or other ops, runs in eager mode."""
    return op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd]


def is_inferring_shapes() -> bool:
    """Whether torch is running ops on fake tensors for its own ends, as DTensor does to lay a result out."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def op_of(value: object) -> Op | None:
    """The op behind `torch.ops.namespace.name`, or behind a function with `torch.library.custom_op`."""
    if isinstance(value, torch._ops.OpOverloadPacket):
        value = getattr(value, value.overloads()[0]) if len(value.overloads()) == 1 else value.default
    value = getattr(value, "_opoverload", value)
    return value if isinstance(value, Op) else None


def attention_priority() -> list[str]:
    """The attention backends in the order that `sdpa_kernel(set_priority=True)` sets, which has no public getter."""
    names = {backend.value: name for name, backend in torch._C._SDPBackend.__members__.items()}
    return [names[number].removesuffix("_ATTENTION").lower() for number in torch._C._get_sdp_priority_order()]


def _rule_key() -> Any:
    """The dispatch key for our rules, which the Python enum leaves out."""
    return torch._C._parse_dispatch_key(_RULE_KEY)


@contextlib.contextmanager
def real_kernels() -> Iterator[None]:
    """Let ops reach their real kernels, past dispatch modes, `intercept` and autocast."""
    rules = torch._C.DispatchKeySet(_rule_key())
    with torch._C._DisableTorchDispatch(), torch._C._ExcludeDispatchKeyGuard(rules), torch._C._DisableAutocast():
        yield


@contextlib.contextmanager
def intercept(kernels: Mapping[Op, Callable[..., Any]]) -> Iterator[None]:
    """Send this thread's calls of these ops, nested ones too, to `kernel(proceed, *args, **kwargs)`.

    A dispatch mode comes too late for this: autograd has split composite ops up by then.
    """
    key = _rule_key()

    def bind(op: Op, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
            return kernel(lambda *args, **kwargs: op.redispatch(keys.remove(key), *args, **kwargs), *args, **kwargs)

        return call

    _fall_through()
    libraries = {namespace: torch.library.Library(namespace, "IMPL") for namespace in {op.namespace for op in kernels}}
    try:
        for op, kernel in kernels.items():
            libraries[op.namespace].impl(op, bind(op, kernel), _RULE_KEY, with_keyset=True)
        # Higher-order ops have a dispatcher of their own in Python, which knows no fallback.
        without_key = patch(
            Effect.HIDDEN_MODE, torch._ops, "_compute_keyset", lambda keys, *args: keys(*args).remove(key)
        )
        with without_key, torch._C._IncludeDispatchKeyGuard(key):
            yield
    finally:
        for library in libraries.values():
            library._destroy()  # Otherwise the kernels stay until the library is garbage collected.


@functools.cache
def _fall_through() -> torch.library.Library:
    """Effect.RULE_KEY. This rewrites every op's table, which is slow, and changes nothing without the key."""
    library = torch.library.Library("_", "IMPL")
    library.fallback(torch.library.fallthrough_kernel, _RULE_KEY)
    return library


def function_mode_is_active(mode: torch.overrides.TorchFunctionMode) -> bool:
    """Whether the mode is on torch's stack. It is not while it handles a call, and so for all of `backward()`."""
    return any(active is mode for active in torch.overrides._get_current_function_mode_stack())


def default_device_type() -> str:
    """Of `torch.set_default_device`, whose mode lies below all others. The public getter may make a tensor."""
    return getattr(torch.utils._device.CURRENT_DEVICE, "type", "cpu")


def forget_default_device() -> None:
    torch.set_default_device(None)
    # torch 2.6 leaves a None here, on which its own getter fails.
    vars(torch._GLOBAL_DEVICE_CONTEXT).pop("device_context", None)


def backward_entry() -> tuple[object, str]:
    """The one function that `backward()` and `autograd.grad()` both end in, as (owner, attribute)."""
    return torch.autograd, "_engine_run_backward"


def next_node_number() -> int:
    """The number of autograd's next node. They count up, which ties each node to the module that was running."""
    return torch._C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def aten_op(name: str) -> Op | None:
    """The op called "mm", "sum.dim_IntList" or "torchvision::nms", or None if this process has none."""
    namespace, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), packet, None), overload or "default", None)


def call_aten(name: str, *args: Any, **kwargs: Any) -> Any:
    """Call an op that has no public function, such as one attention backend."""
    return getattr(torch.ops.aten, name)(*args, **kwargs)


def preload() -> None:
    """Do what each rehearsal would otherwise do anew, such as the import that optimizers make on first use."""
    import torch._dynamo  # noqa: F401

    _fall_through()


def cudnn_check() -> tuple[object, str]:
    """Where `cudnn.is_acceptable` really lives, as (owner, attribute). The public module is a proxy."""
    return torch.backends.cudnn.m, "is_acceptable"  # type: ignore[attr-defined]
