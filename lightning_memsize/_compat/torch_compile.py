"""Private torch names for finding what `torch.compile` was applied to, and for applying it again.

Importing this module does not import Dynamo, which is slow. So Dynamo's classes are recognised by their names.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from lightning_memsize._compat.objects import closure_cells
from lightning_memsize.records.trace import STEPS

# The module that defines the wrappers that `torch.compile` and `torch.compiler.disable` return.
_EVAL_FRAME = "torch._dynamo.eval_frame"

COMPILED_WRAPPER = "OptimizedModule"
"""The name of the class of what `torch.compile(module)` returns."""


def compiled_from(module: torch.nn.Module) -> torch.nn.Module | None:
    """Return the module inside a wrapper that `torch.compile(module)` returned, or None for any other module."""
    # The `_modules` of a TorchScript module has no `get`.
    submodules = dict(module._modules.items())
    return submodules.get("_orig_mod")


def compile_as(wrapper: Any, module: torch.nn.Module) -> None:
    """Compile `module` in place, with the options of the `wrapper` that `torch.compile(module)` returned."""
    compiler = wrapper.dynamo_ctx
    module._compiled_call_impl = compiler(module._call_impl)
    if hasattr(module, "training_step"):
        # `Trainer` does the same with a compiled LightningModule.
        for name in ("forward", *STEPS.values()):
            setattr(module, name, compiler(getattr(module, name)))


def is_compiler(value: object) -> bool:
    """Return whether a value holds the options of one call of `torch.compile`.

    Calling such a value on a function compiles the function with those options.
    """
    cls = type(value)
    return cls.__module__ == _EVAL_FRAME and cls.__name__ == "OptimizeContext"


def uncompiled(function: Any) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """Take apart a function that `torch.compile` returned, or return None for any other function.

    The parts are the function that `torch.compile` was given, and a compiler that applies the same options to another.
    """
    if function.__globals__.get("__name__") != _EVAL_FRAME:
        return None
    # The wrapper is a closure of `_TorchDynamoContext.__call__(self, fn)`.
    cells = closure_cells(function)
    if "self" not in cells or "fn" not in cells:
        return None
    compiler = cells["self"].cell_contents
    if not is_compiler(compiler):
        return None
    return cells["fn"].cell_contents, compiler


def compile_entry() -> tuple[object, str]:
    """Return what each call of a compiled function passes Dynamo's callback through, as (owner, attribute)."""
    return sys.modules[_EVAL_FRAME], "_callback_from_stance"


def backend_name(callback: Any) -> str | None:
    """Return the name of the backend behind one of Dynamo's callbacks, such as "inductor".

    The result is None for `torch.compiler.disable`, and inside a higher-order op that only traces with Dynamo.
    """
    from torch._higher_order_ops import utils

    if not callback:
        return None
    # Older releases do not have this function.
    is_in_higher_order_op = getattr(utils, "_in_hop_compile", None)
    if is_in_higher_order_op is not None and is_in_higher_order_op():
        return None

    backend = callback
    while inner := _wrapped_backend(backend):
        backend = inner
    if compiler_name := str(getattr(backend, "compiler_name", "")):
        return compiler_name
    return getattr(backend, "__name__", type(backend).__name__)


def _wrapped_backend(wrapper: Any) -> Any:
    """Return what one of Dynamo's layers around a backend wraps, or None for the backend itself."""
    if hasattr(wrapper, "_torchdynamo_orig_backend"):
        return wrapper._torchdynamo_orig_backend
    # Older releases use this name.
    return getattr(wrapper, "_torchdynamo_orig_callable", None)


def is_compiled_code(caller_of: str) -> bool:
    """Return whether the innermost running function named `caller_of` was called from code that the real run compiles.

    The nearest wrapper of Dynamo's further up the stack decides: one from `torch.compile` or one that disables it.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != caller_of:
        frame = frame.f_back
    while frame is not None:
        if frame.f_globals.get("__name__") == _EVAL_FRAME:
            context = frame.f_locals.get("self")
            if is_compiler(context):
                return True
            if type(context).__name__ == "DisableContext":
                return False
        frame = frame.f_back
    return False
