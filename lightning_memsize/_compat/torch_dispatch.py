"""Private torch names for looking up, running and intercepting ops, and for following autograd."""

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
"""The class of one overload of an op, such as `torch.ops.aten.add.Tensor`. The class has no public name."""

# A dispatch key above autograd and autocast that no tensor carries and torch registers nothing on. Kernels put
# there run only on a thread that asks for the key, so real tensors on other threads never meet them.
_RULE_KEY = "TESTING_ONLY_GenericMode"

ITEM_OP = "_local_scalar_dense"
"""The name of the op behind `item()` and `int(tensor)`."""


# Looking ops up.


def aten_op(name: str) -> Op | None:
    """Return the op called "mm", "sum.dim_IntList" or "torchvision::nms", or None if this process has no such op."""
    namespace_name, _, name_in_namespace = name.rpartition("::")
    packet_name, _, overload_name = name_in_namespace.partition(".")
    namespace = getattr(torch.ops, namespace_name or "aten")
    packet = getattr(namespace, packet_name, None)
    return getattr(packet, overload_name or "default", None)


def op_of(value: object) -> Op | None:
    """Return the op behind `torch.ops.namespace.name` or a `torch.library.custom_op`, or None for any other value."""
    if isinstance(value, torch._ops.OpOverloadPacket):
        overload_names = value.overloads()
        overload_name = overload_names[0] if len(overload_names) == 1 else "default"
        value = getattr(value, overload_name)
    # The decorator `custom_op` returns an object that keeps its op here.
    value = getattr(value, "_opoverload", value)
    return value if isinstance(value, Op) else None


@dataclass(frozen=True)
class Schema:
    """What an op does to its arguments."""

    written: tuple[tuple[int, str], ...]
    """The position and the name of each argument that the op writes to."""
    has_out: bool
    """Whether the op writes to a keyword-only argument, such as `out`."""
    returns: int
    """The number of values that the op returns."""
    returns_written: bool
    """Whether everything that the op returns is an argument that it wrote to."""
    composite: bool
    """Whether the op has no kernel of its own, and is written in terms of other ops."""


def schema_of(op: Op) -> Schema:
    """Return what an op writes and returns, which only its `_schema` exposes."""
    schema = op._schema
    written = [(position, argument) for position, argument in enumerate(schema.arguments) if _is_written(argument)]
    return Schema(
        written=tuple((position, argument.name) for position, argument in written),
        has_out=any(argument.kwarg_only for _, argument in written),
        returns=len(schema.returns),
        returns_written=all(map(_is_written, schema.returns)),
        composite=has_kernel(op, "CompositeImplicitAutograd") and not has_kernel(op, "CPU"),
    )


def _is_written(argument: Any) -> bool:
    """Return whether an argument or a result in a schema is marked as written to, as in `Tensor(a!)`."""
    return argument.alias_info is not None and argument.alias_info.is_write


@functools.cache
def parameters_of(op: Op) -> dict[str, Any]:
    """Return the default of each of an op's parameters, in their order. A parameter without a default has None."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


# Finding and running an op's kernels.


def has_kernel(op: Op, key: str) -> bool:
    """Return whether the installed release has a kernel for the op on this dispatch key."""
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def run_kernel(op: Op, key: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the op's C++ kernel on a dispatch key. `op.decompose` prefers Python versions, which allocate differently."""
    return op._op_dk(getattr(torch._C.DispatchKey, key), *args, **kwargs)


def portable_key(op: Op) -> str | None:
    """Return the key of the one C++ kernel, written in other ops, that serves the op on every device, or else None."""
    if has_kernel(op, "CPU") or has_kernel(op, "CUDA"):
        return None
    for key in ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"):
        if has_kernel(op, key):
            return key
    return None


def has_python_kernel(op: Op, device_type: str) -> bool:
    """Return whether the op's kernel for this type of device is written in Python. Only a private set says so."""
    key = device_type.upper()
    if not has_kernel(op, key):
        key = "CompositeExplicitAutograd"
    # The set has entries such as "namespace/name.overload/CUDA".
    op_path = op.name().replace("::", "/")
    return f"{op_path}/{key}" in torch.library._impls


def run_python_kernel(op: Op, device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run the op's kernel for this type of device, whatever device the arguments are on.

    Unlike in `run_kernel`, no function mode takes the call itself, though the modes see what the kernel calls.
    """
    key = getattr(torch._C.DispatchKey, device_type.upper())
    return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def dense_kernel(op: Any) -> Callable[..., Any]:
    """Return the function that a higher-order op, which takes functions or other ops, runs in eager mode."""
    return op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd]


def call_aten(name: str, *args: Any, **kwargs: Any) -> Any:
    """Call an op that has no public function, such as one attention backend."""
    return getattr(torch.ops.aten, name)(*args, **kwargs)


def attention_priority() -> list[str]:
    """Return the names of the attention backends, such as "flash", in the order in which torch tries them.

    `sdpa_kernel(set_priority=True)` sets the order, which has no public getter.
    """
    names_by_number = {}
    for name, backend in torch._C._SDPBackend.__members__.items():
        names_by_number[backend.value] = name.removesuffix("_ATTENTION").lower()
    return [names_by_number[number] for number in torch._C._get_sdp_priority_order()]


def cudnn_check() -> tuple[object, str]:
    """Return where `cudnn.is_acceptable` really lives, as (owner, attribute). The public module is a proxy."""
    return torch.backends.cudnn.m, "is_acceptable"  # type: ignore[attr-defined]


# Intercepting ops.


class DispatchMode(TorchDispatchMode):
    """The base class of our dispatch modes, which lets them work together with `torch.compile`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Spare each op the wrapper that hides the mode from Dynamo. `dynamo.never_enter` hides it at no cost."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let Dynamo compile while the mode is on, which it would otherwise refuse to do."""
        return True


@contextlib.contextmanager
def intercept(kernels: Mapping[Op, Callable[..., Any]]) -> Iterator[None]:
    """Send this thread's calls of these ops, nested ones too, to `kernel(proceed, *args, **kwargs)`.

    `proceed(*args, **kwargs)` carries on with the op as torch would have. This kernel turns dropout off:

        def no_dropout(proceed, tensor, probability, train):
            return proceed(tensor, 0.0, train)

    A dispatch mode comes too late for this: autograd has split composite ops up by then. So the kernels are registered
    on `_RULE_KEY`, which is switched on for this thread alone.
    """
    rule_key = _rule_key()

    def keyset_without_rules(compute_keyset: Callable[..., Any], *args: Any) -> Any:
        return compute_keyset(*args).remove(rule_key)

    _register_fallthrough()
    namespaces = {op.namespace for op in kernels}
    libraries = {namespace: torch.library.Library(namespace, "IMPL") for namespace in namespaces}
    try:
        for op, kernel in kernels.items():
            libraries[op.namespace].impl(op, _with_proceed(op, kernel, rule_key), _RULE_KEY, with_keyset=True)
        with (
            # Higher-order ops have a dispatcher of their own in Python, which knows no fallback.
            patch(Effect.HIDDEN_MODE, torch._ops, "_compute_keyset", keyset_without_rules),
            torch._C._IncludeDispatchKeyGuard(rule_key),
        ):
            yield
    finally:
        for library in libraries.values():
            library._destroy()  # Otherwise the kernels stay until the library is garbage collected.


def _with_proceed(op: Op, kernel: Callable[..., Any], rule_key: Any) -> Callable[..., Any]:
    """Adapt a kernel for `intercept` to the dispatcher, which passes the call's set of dispatch keys first."""

    def call(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        def proceed(*args: Any, **kwargs: Any) -> Any:
            return op.redispatch(keyset.remove(rule_key), *args, **kwargs)

        return kernel(proceed, *args, **kwargs)

    return call


@contextlib.contextmanager
def real_kernels() -> Iterator[None]:
    """Let ops reach their real kernels, past dispatch modes, `intercept` and autocast."""
    rule_keyset = torch._C.DispatchKeySet(_rule_key())
    with torch._C._DisableTorchDispatch(), torch._C._ExcludeDispatchKeyGuard(rule_keyset), torch._C._DisableAutocast():
        yield


def _rule_key() -> Any:
    """Return the dispatch key that `_RULE_KEY` names, which the Python enum leaves out."""
    return torch._C._parse_dispatch_key(_RULE_KEY)


@functools.cache
def _register_fallthrough() -> torch.library.Library:
    """Let every op that has no kernel on `_RULE_KEY` skip that key (Effect.RULE_KEY).

    Registering rewrites every op's table, which is slow, and changes nothing for a thread without the key. So it is
    done once, and the cache keeps the library alive.
    """
    library = torch.library.Library("_", "IMPL")
    library.fallback(torch.library.fallthrough_kernel, _RULE_KEY)
    return library


def preload() -> None:
    """Do once what each rehearsal would otherwise do anew, such as the import that optimizers make on first use."""
    import torch._dynamo  # noqa: F401

    _register_fallthrough()


# The modes that are on.


def is_inferring_shapes() -> bool:
    """Return whether torch is running ops on fake tensors for its own ends, as DTensor does to lay a result out."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def function_mode_is_active(mode: torch.overrides.TorchFunctionMode) -> bool:
    """Return whether a function mode is on torch's stack.

    A mode is off the stack while it handles a call, and so for all of `backward()`.
    """
    return any(active is mode for active in torch.overrides._get_current_function_mode_stack())


def default_device_type() -> str:
    """Return the type of the device that was given to `torch.set_default_device`, whose mode lies below all others.

    The public getter may make a tensor.
    """
    device = torch.utils._device.CURRENT_DEVICE
    return getattr(device, "type", "cpu")


def forget_default_device() -> None:
    """Undo any call of `torch.set_default_device`."""
    torch.set_default_device(None)
    # torch 2.6 leaves a None here, on which its own getter fails.
    vars(torch._GLOBAL_DEVICE_CONTEXT).pop("device_context", None)


# Following autograd.


def backward_entry() -> tuple[object, str]:
    """Return the one function that `backward()` and `autograd.grad()` both end in, as (owner, attribute)."""
    return torch.autograd, "_engine_run_backward"


def next_node_number() -> int:
    """Return the number that autograd will give its next node.

    The numbers count up, so they tell which module was running when a node was made.
    """
    return torch._C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """Return the number of the node that autograd is running, or None outside a backward pass."""
    node = torch._C._current_autograd_node()
    if node is None:
        return None
    return node._sequence_nr()
