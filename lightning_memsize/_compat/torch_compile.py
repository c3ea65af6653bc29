"""Private torch names for finding what `torch.compile` was applied to."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from lightning_memsize.records.trace import STEPS

_MODULE = "torch._dynamo.eval_frame"


def compiled_from(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside the wrapper that `torch.compile(module)` returns."""
    return dict(module._modules.items()).get("_orig_mod")  # A TorchScript module's has no `get`.


def compile_as(wrapper: Any, module: torch.nn.Module) -> None:
    """Compile `module` in place, with the options of the `wrapper` that `torch.compile(module)` returned."""
    module._compiled_call_impl = wrapper.dynamo_ctx(module._call_impl)
    # As `Trainer` does with a compiled LightningModule.
    for name in ("forward", *STEPS.values()) if hasattr(module, "training_step") else ():
        setattr(module, name, wrapper.dynamo_ctx(getattr(module, name)))


def is_compiler(value: object) -> bool:
    """Whether it holds the options of one call of `torch.compile`. Calling it applies them to a function."""
    return type(value).__module__ == _MODULE and type(value).__name__ == "OptimizeContext"


def uncompiled(function: Any) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """What `torch.compile` was given, and what applies the same options to another function."""
    if function.__globals__.get("__name__") != _MODULE:
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if {"self", "fn"} <= cells.keys() and is_compiler(compiler := cells["self"].cell_contents):
        return cells["fn"].cell_contents, compiler
    return None


def compile_entry() -> tuple[object, str]:
    """What each call of a compiled function passes its callback through, as (owner, attribute)."""
    return sys.modules[_MODULE], "_callback_from_stance"


def backend_name(callback: Any) -> str | None:
    """Of such a callback. None for `torch.compiler.disable`, and inside an op that only traces with Dynamo."""
    from torch._higher_order_ops import utils

    if not callback or getattr(utils, "_in_hop_compile", bool)():
        return None
    backend = callback
    while inner := getattr(backend, "_torchdynamo_orig_backend", getattr(backend, "_torchdynamo_orig_callable", None)):
        backend = inner
    return str(getattr(backend, "compiler_name", "")) or getattr(backend, "__name__", type(backend).__name__)


def is_compiled_code(caller_of: str) -> bool:
    """Whether the innermost running function of this name was called from code that the real run compiles."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != caller_of:
        frame = frame.f_back
    while frame:
        if frame.f_globals.get("__name__") == _MODULE:
            context = frame.f_locals.get("self")
            if is_compiler(context) or type(context).__name__ == "DisableContext":
                return is_compiler(context)
        frame = frame.f_back
    return False
