"""Private names for running Dynamo inside a rehearsal, so that it sees what it would in the real run."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import CodeType, SimpleNamespace
from typing import Any

import torch
import torch._dynamo
from torch._dynamo import convert_frame, eval_frame, guards, trace_rules, types
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.torch_function import TorchFunctionModeStackStateManager
from torch._subclasses import fake_tensor, meta_utils

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.origins import folder_of
from lightning_memsize._compat.patching import Patch, answer, ignore, original_of, patch
from lightning_memsize._compat.torch_compile import backend_name

_OUR_FOLDER = folder_of("lightning_memsize")


def forget_compiled_code() -> None:
    """Start afresh, whatever the parent process has compiled."""
    torch._dynamo.reset()
    # These tables go by the identity of torch's functions, and so must be built before a rehearsal replaces any.
    trace_rules.lookup_callable(torch.add)
    trace_rules.lookup(torch.add)
    trace_rules.is_builtin_callable(print)


def never_enter(*codes: CodeType) -> None:
    """Keep Dynamo out of these functions and of all that they call."""
    for code in codes:
        eval_frame.set_code_exec_strategy(code, types.FrameExecStrategy(types.FrameAction.SKIP, types.FrameAction.SKIP))


@contextmanager
def as_in_the_real_run(
    device_of: Callable[[torch.Tensor], torch.device], compiling: Callable[[str], AbstractContextManager[object]]
) -> Iterator[None]:
    """Dynamo sees each tensor on `device_of` it, and none of our modes and patches.

    It converts each frame inside `compiling(backend)`.
    """

    def convert(original: Callable[..., Any], callback: Any, frame: Any, *args: Any) -> Any:
        if frame.f_code.co_filename.startswith(_OUR_FOLDER):
            return types.ConvertFrameReturn()
        with compiling(backend_name(callback) or "eager"), TorchFunctionModeStackStateManager():
            return original(callback, frame, *args)

    def describe(original: Callable[..., Any], describer: Any, tensor: torch.Tensor, **options: Any) -> Any:
        description = original(describer, tensor, **options)
        if fake_tensor.is_fake(tensor):
            return description
        return dataclasses.replace(description, device=device_of(tensor))

    def build(original: Callable[..., Any], builder: Any, value: Any, *args: Any) -> Any:
        return original(builder, original_of(value), *args)

    effect = Effect.COMPILE
    with ExitStack() as stack:
        for change in (
            partial(patch, effect, convert_frame.CatchErrorsWrapper, "__call__", convert),
            partial(patch, effect, meta_utils.MetaTensorDescriber, "describe_tensor", describe),
            partial(patch, effect, VariableBuilder, "_wrap", build),
            partial(patch, effect, guards.GuardBuilder, "TORCH_FUNCTION_STATE", ignore),
            partial(patch, effect, fake_tensor, "init_gpu_context", ignore),
            partial(Patch, effect, fake_tensor.FakeTensorMode, "avoid_device_init", True),
            # It saves and restores the state of the real generator.
            partial(patch, effect, torch.cuda, "get_rng_state", answer(torch.empty(0))),
        ):
            stack.enter_context(change())
        stack.enter_context(torch.compiler.set_stance("default"))
        yield


def with_changing_shapes() -> AbstractContextManager[object]:
    """Compile at once for any size, as Dynamo does from the second size that it meets."""
    return torch._dynamo.config.patch(assume_static_by_default=False)


def split_as_for_ddp(bucket_bytes: int) -> Patch:
    """Under DDP, Dynamo cuts each graph at the buckets, so that their reduction can overlap backward."""
    module = SimpleNamespace(bucket_bytes_cap=bucket_bytes)
    return Patch(Effect.COMPILE, torch.nn.parallel.DistributedDataParallel, "_active_ddp_module", module)
