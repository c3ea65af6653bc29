"""Lets code that calls `torch.cuda` be rehearsed on a host without a GPU, and keeps it from touching a real one."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.origins import Origin, origin_of
from lightning_memsize._compat.patching import Patch, answer, ignore, patch, patches
from lightning_memsize._compat.torch_dispatch import cudnn_check
from lightning_memsize._compat.transformers_host import accelerator_flags
from lightning_memsize.gpus import cache_bytes_of, threads_per_multiprocessor
from lightning_memsize.records.target import GpuSpec
from lightning_memsize.records.trace import EmptyCache
from lightning_memsize.rehearsal.kernels.cuda.autocast import CudaAutocast
from lightning_memsize.rehearsal.tracing.hollow import Ledger


class Properties:
    """What `get_device_properties` returns. Properties that memory does not depend on, such as clocks, are 0."""

    def __init__(self, gpu: GpuSpec) -> None:
        self.name, self.total_memory, self.multi_processor_count = gpu.name, gpu.total_bytes, gpu.multiprocessors
        self.major, self.minor = gpu.capability
        self.warp_size, self.regs_per_multiprocessor, self.max_threads_per_block = 32, 65536, 1024
        self.max_threads_per_multi_processor = threads_per_multiprocessor(gpu)
        self.gcnArchName, self.L2_cache_size = gpu.name, cache_bytes_of(gpu)

    def __getattr__(self, name: str) -> int:
        return 0


def _is_available(original: Callable[[], bool]) -> bool:
    """Yes to the user's code and to libraries, unless one is being imported, which may go on to load the driver."""
    frame = caller = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    while frame and origin_of(frame.f_code.co_filename) is not Origin.FRAMEWORK:
        if frame.f_code.co_name == "<module>":
            return original()
        frame = frame.f_back
    return frame is not caller or original()


class _IdleStream:
    """What `torch.accelerator.current_stream` returns. Optimizers ask it whether a graph is being captured."""

    is_capturing = staticmethod(answer(False))
    synchronize = staticmethod(ignore)


@contextlib.contextmanager
def idle_accelerator() -> Iterator[None]:
    """Keep the calls that any step may make, whatever its device, from starting a context on this machine's GPU."""
    with (
        patch(Effect.NO_ACCELERATOR, torch.accelerator, "current_stream", answer(_IdleStream())),
        patch(Effect.NO_ACCELERATOR, torch.accelerator, "synchronize", ignore),
        patch(Effect.NO_ACCELERATOR, torch.cuda, "is_current_stream_capturing", answer(False)),
        patch(Effect.NO_ACCELERATOR, torch.cuda, "synchronize", ignore),
    ):
        yield


@contextlib.contextmanager
def fake_cuda(gpu: GpuSpec, index: int, ledger: Ledger, autocast: CudaAutocast) -> Iterator[None]:
    def build_autocast(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with (
            patch(Effect.FAKE_CUDA, torch.cuda, "is_available", answer(True)),
            patch(Effect.FAKE_CUDA, torch.cuda, "is_bf16_supported", answer(True)),
        ):
            original(*args, **kwargs)

    def clear_casts(original: Callable[[], None]) -> None:
        autocast.clear_cache()
        original()

    def supports_bf16(original: Any, including_emulation: bool = True) -> bool:
        return including_emulation or gpu.capability >= (8, 0)

    replacements: dict[tuple[object, str], Callable[..., Any]] = {
        (torch.autocast, "__init__"): build_autocast,
        (torch, "clear_autocast_cache"): clear_casts,
        (torch.cuda, "is_available"): _is_available,
        (torch.cuda, "current_device"): answer(index),
        (torch.cuda.device, "__enter__"): ignore,
        (torch.cuda.device, "__exit__"): ignore,
        (torch.cuda.nvtx, "range_push"): ignore,
        (torch.cuda.nvtx, "range_pop"): ignore,
        (torch.cuda, "empty_cache"): lambda original: ledger.events.append(EmptyCache()),
        (torch.cuda, "reset_peak_memory_stats"): ignore,
        **dict.fromkeys(product((torch.cuda, torch.cuda.random), ("get_rng_state", "set_rng_state")), ignore),
        # Keeps `RNN.flatten_parameters` from handing hollow weights to cuDNN.
        cudnn_check(): answer(False),
        (torch.cuda, "is_bf16_supported"): supports_bf16,
        (torch.cuda, "get_device_capability"): answer(gpu.capability),
        (torch.cuda, "get_device_name"): answer(gpu.name),
        (torch.cuda, "get_device_properties"): answer(Properties(gpu)),
        (torch.cuda, "mem_get_info"): answer((gpu.total_bytes, gpu.total_bytes)),
        # What a graph captures is rehearsed as it is captured, and a replay allocates nothing.
        **dict.fromkeys(product([torch.cuda.graph], ("__init__", "__enter__", "__exit__")), ignore),
        **dict.fromkeys(product([torch.cuda.CUDAGraph], ("capture_begin", "capture_end", "replay", "reset")), ignore),
    }
    with patches(Effect.FAKE_CUDA, replacements), contextlib.ExitStack() as stack:
        for owner, name in accelerator_flags():
            stack.enter_context(Patch(Effect.HOST_FLAGS, owner, name, False))
        stack.callback(autocast.clear_cache)
        yield
