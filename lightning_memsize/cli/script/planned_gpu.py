"""The GPU that a script sees when it asks torch, on a machine that may have another one or none."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.origins import Origin, is_called_by_user, origin_of
from lightning_memsize._compat.patching import Patch, answer, ignore, patches
from lightning_memsize.memory.analysis.footprint import context_bytes
from lightning_memsize.records.target import GpuSpec

_ABOUT_THE_GPU = ("get_device_capability", "get_device_name", "get_device_properties", "is_bf16_supported")
_TENSOR_CLASSES = ("Float", "Half", "BFloat16", "Double", "Long", "Int", "Byte", "Bool")


class PlannedGpu:
    def __init__(self, count: int) -> None:
        self.count = count
        """With 0 a script finds no GPU, though it can still move tensors to one."""
        self.was_asked = False
        """The script's own code has asked which card it is, so it might do something else on another."""

    def show(self, count: int) -> None:
        self.count = max(self.count, count)

    def _visible(self, *args: Any) -> int:
        return 0 if _is_importing_a_library() else self.count

    def _asked(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.was_asked |= is_called_by_user()
        return original(*args, **kwargs)

    @contextmanager
    def answering(self, gpu: GpuSpec) -> Iterator[None]:
        memory = answer((gpu.total_bytes - context_bytes(gpu), gpu.total_bytes))
        replacements: dict[tuple[Any, str], Callable[..., Any]] = {
            (torch.cuda, "device_count"): self._visible,
            (torch.cuda, "is_available"): lambda original: self._visible() > 0,
            (torch.cuda, "mem_get_info"): lambda original, *args, **kwargs: self._asked(memory),
            (torch.cuda, "set_per_process_memory_fraction"): ignore,
            (torch.cuda, "reset_accumulated_memory_stats"): ignore,
            (torch.cuda, "ipc_collect"): ignore,
            (torch.cuda, "memory_summary"): answer(""),
            (torch.backends.mps, "is_available"): lambda original: not self.count and original(),
            (torch.accelerator, "current_accelerator"): self._accelerator,
            (torch.accelerator, "is_available"): lambda original: torch.cuda.is_available() or original(),
            (torch.accelerator, "current_device_index"): answer(0),
            (torch.accelerator, "set_device_index"): ignore,
            **{(torch.cuda, name): self._asked for name in _ABOUT_THE_GPU},
        }
        with patches(Effect.SCRIPT_GPU, replacements), ExitStack() as stack:
            for name in (f"{prefix}Tensor" for prefix in _TENSOR_CLASSES):
                stack.enter_context(Patch(Effect.SCRIPT_GPU, torch.cuda, name, _on_the_gpu(getattr(torch, name))))
            yield

    def _accelerator(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return torch.device("cuda") if self._visible() else original(*args, **kwargs)


def _is_importing_a_library() -> bool:
    """Some go on to load the driver or look for a compiler, if they find a GPU then."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>")
    imported = (frame for frame in frames if frame.f_back and "importlib" in frame.f_back.f_code.co_filename)
    return any(origin_of(frame.f_code.co_filename) is not Origin.USER for frame in imported)


def _on_the_gpu(on_the_host: Any) -> Any:
    """In place of a class such as `torch.cuda.FloatTensor`."""
    make = partial(lambda *args: on_the_host(*args).cuda())
    vars(make).update(dtype=on_the_host.dtype, is_cuda=True)
    return make
