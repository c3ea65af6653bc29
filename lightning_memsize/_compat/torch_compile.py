"""Private torch names for finding what `torch.compile` was applied to."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch


def compiled_from(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside the wrapper that `torch.compile(module)` returns."""
    return dict(module._modules.items()).get("_orig_mod")  # A TorchScript module's has no `get`.


def uncompiled(function: object) -> Any:
    """What `torch.compile` was given, or None for any other function."""
    if getattr(function, "_torchdynamo_disable", False):
        return None
    return getattr(function, "_torchdynamo_orig_callable", None)


def _eagerly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def as_if_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """It runs eagerly, in a frame that `is_compiled_code` knows."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return _eagerly(function, *args, **kwargs)

    return call


def strip_compile(module: torch.nn.Module) -> bool:
    """Make a copied module run eagerly. Compiled entry points would call the module that it was copied from."""
    state = vars(module)
    if compiled := state.get("_compiled_call_impl") is not None:
        state["_compiled_call_impl"] = as_if_compiled(module._call_impl)
    if state.get("_compiler_ctx") is not None:  # Lightning's record of torch.compile(lightning_module).
        state["_compiler_ctx"] = None
        compiled = True
    if (eager := compiled_from(module)) is not None:
        state["forward"] = as_if_compiled(eager.__call__)
        compiled = True
    steps = ("forward", "training_step")
    return compiled or any(uncompiled(getattr(type(module), name, None)) is not None for name in steps)


def is_compiled_code(caller_of: str) -> bool:
    """Whether the innermost running function of this name was called from code that the real run compiles."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != caller_of:
        frame = frame.f_back
    while frame:
        if frame.f_code is _eagerly.__code__:
            return True
        # torch.compile's wrapper and that of torch.compiler.disable, which before torch 2.8 had one name.
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" and "self" in frame.f_locals:
            context = type(frame.f_locals["self"]).__name__
            if context in ("OptimizeContext", "DisableContext"):
                return context == "OptimizeContext"
        frame = frame.f_back
    return False
