"""Private names for running Dynamo inside a rehearsal, so that it sees what it would in the real run."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, SimpleNamespace
from typing import Any

import torch
import torch._dynamo
from torch._dynamo import convert_frame, eval_frame, guards, trace_rules, types
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.torch_function import TorchFunctionModeStackStateManager
from torch._subclasses import fake_tensor, meta_utils

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.origins import OUR_FOLDER
from lightning_memsize._compat.patching import Patch, answer, ignore, original_of, patches
from lightning_memsize._compat.torch_compile import backend_name


def forget_compiled_code() -> None:
    """Reset Dynamo, so that nothing that the parent process has compiled is used again."""
    torch._dynamo.reset()
    # Each look-up builds a table that goes by the identity of torch's functions. The tables must therefore be built
    # before a rehearsal replaces any of those functions.
    trace_rules.lookup_callable(torch.add)
    trace_rules.lookup(torch.add)
    trace_rules.is_builtin_callable(print)


def never_enter(*codes: CodeType) -> None:
    """Keep Dynamo out of the functions with this code, and out of all that they call."""
    skip = types.FrameAction.SKIP
    for code in codes:
        # The first action is for the frame itself, and the second for the frames below it.
        eval_frame.set_code_exec_strategy(code, types.FrameExecStrategy(skip, skip))


@contextmanager
def as_in_the_real_run(
    device_of: Callable[[torch.Tensor], torch.device], compiling: Callable[[str], AbstractContextManager[object]]
) -> Iterator[None]:
    """Hide the rehearsal from Dynamo, so that it builds the graphs of the real run.

    Dynamo sees each tensor on the device that `device_of` returns for it, and sees none of our modes and patches. It
    converts each frame inside the context `compiling(name of the backend)`.
    """

    def convert(original: Callable[..., Any], callback: Any, frame: Any, *args: Any) -> Any:
        if frame.f_code.co_filename.startswith(OUR_FOLDER):
            # An empty result makes Dynamo run the frame as it is.
            return types.ConvertFrameReturn()
        backend = backend_name(callback) or "eager"
        # The state manager takes all function modes off the stack, and puts them back afterwards.
        with compiling(backend), TorchFunctionModeStackStateManager():
            return original(callback, frame, *args)

    def describe_tensor(original: Callable[..., Any], describer: Any, tensor: torch.Tensor, **options: Any) -> Any:
        description = original(describer, tensor, **options)
        if fake_tensor.is_fake(tensor):
            return description
        return dataclasses.replace(description, device=device_of(tensor))

    def wrap_unpatched(original: Callable[..., Any], builder: Any, value: Any, *args: Any) -> Any:
        return original(builder, original_of(value), *args)

    replacements: dict[tuple[Any, str], Callable[..., Any]] = {
        # Every frame that Dynamo may compile arrives here.
        (convert_frame.CatchErrorsWrapper, "__call__"): convert,
        # A fake tensor is made from this description.
        (meta_utils.MetaTensorDescriber, "describe_tensor"): describe_tensor,
        # Dynamo meets each Python value here, and knows torch's functions only by their identity.
        (VariableBuilder, "_wrap"): wrap_unpatched,
        # This guard on the stack of function modes would fail once ours are back on it.
        (guards.GuardBuilder, "TORCH_FUNCTION_STATE"): ignore,
        # A fake CUDA tensor would start a context on the real GPU.
        (fake_tensor, "init_gpu_context"): ignore,
        # Dynamo saves and restores the state of the real generator.
        (torch.cuda, "get_rng_state"): answer(torch.empty(0)),
    }
    with (
        patches(Effect.COMPILE, replacements),
        Patch(Effect.COMPILE, fake_tensor.FakeTensorMode, "avoid_device_init", True),
        torch.compiler.set_stance("default"),
    ):
        yield


def with_changing_shapes() -> AbstractContextManager[object]:
    """Return a context in which Dynamo compiles for any size at once, as it does from the second size that it meets."""
    return torch._dynamo.config.patch(assume_static_by_default=False)


def split_as_for_ddp(bucket_bytes: int) -> Patch:
    """Make Dynamo believe that it runs under DDP, with buckets of this size.

    Dynamo then splits each graph at the buckets, so that their reduction can overlap the backward pass.
    """
    ddp = SimpleNamespace(bucket_bytes_cap=bucket_bytes)
    return Patch(Effect.COMPILE, torch.nn.parallel.DistributedDataParallel, "_active_ddp_module", ddp)
