"""The one fake GPU: `torch.cuda` answers for the planned GPU, on a machine that has another one or none."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.origins import Origin, is_called_by_user, origin_of
from lightning_memsize._compat.patching import Patch, answer, ignore, patch, patches
from lightning_memsize._compat.torch_dispatch import cudnn_check
from lightning_memsize._compat.transformers_host import accelerator_flags
from lightning_memsize.gpus import l2_cache_bytes_of, threads_per_multiprocessor
from lightning_memsize.memory.analysis.footprint import context_bytes
from lightning_memsize.records.target import GpuSpec
from lightning_memsize.records.trace import EmptyCache
from lightning_memsize.rehearsal.kernels.cuda.autocast import CudaAutocast
from lightning_memsize.rehearsal.tracing.hollow import Ledger

_Replacements = dict[tuple[Any, str], Callable[..., Any]]
# As in `torch.cuda.FloatTensor`.
_TENSOR_CLASSES = ("Float", "Half", "BFloat16", "Double", "Long", "Int", "Byte", "Bool")
_QUESTIONS_ABOUT_THE_MODEL = (
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "is_bf16_supported",
    "mem_get_info",
)


class Properties:
    """What `get_device_properties` returns. Properties that memory does not depend on, such as clocks, are 0."""

    def __init__(self, gpu: GpuSpec) -> None:
        self.name = gpu.name
        self.gcnArchName = gpu.name
        self.total_memory = gpu.total_bytes
        self.major, self.minor = gpu.capability
        self.multi_processor_count = gpu.multiprocessors
        self.max_threads_per_multi_processor = threads_per_multiprocessor(gpu)
        self.L2_cache_size = l2_cache_bytes_of(gpu)
        self.warp_size = 32
        self.regs_per_multiprocessor = 65536
        self.max_threads_per_block = 1024

    def __getattr__(self, name: str) -> int:
        return 0


class _IdleStream:
    """What `torch.accelerator.current_stream` returns. Optimizers ask it whether a graph is being captured."""

    is_capturing = staticmethod(answer(False))
    synchronize = staticmethod(ignore)


def idle_accelerator() -> contextlib.AbstractContextManager[None]:
    """Keep the calls that any step may make, whatever its device, from starting a context on this machine's GPU."""
    replacements: _Replacements = {
        (torch.accelerator, "current_stream"): answer(_IdleStream()),
        (torch.accelerator, "synchronize"): ignore,
        (torch.cuda, "is_current_stream_capturing"): answer(False),
        (torch.cuda, "synchronize"): ignore,
    }
    return patches(Effect.NO_ACCELERATOR, replacements)


def mps_autocast_as(device_type: str) -> contextlib.AbstractContextManager[object]:
    """Have a step's own `torch.autocast("mps")` apply to the type of device that its tensors are rehearsed on."""
    rehearsed_type = device_type

    def build(
        original: Callable[..., None], autocast: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if device_type == "mps":
            original(autocast, rehearsed_type, dtype or torch.float16, *args, **kwargs)
        else:
            original(autocast, device_type, dtype, *args, **kwargs)

    return patch(Effect.MPS_AUTOCAST, torch.autocast, "__init__", build)


@contextlib.contextmanager
def fake_cuda(gpu: GpuSpec, index: int, ledger: Ledger, autocast: CudaAutocast) -> Iterator[None]:
    """Inside this, `torch.cuda` describes that GPU as the one with this index, and no call reaches the driver."""
    replacements: _Replacements = {
        **_answers_about(gpu, index),
        **dict.fromkeys(_calls_without_effect(), ignore),
        (torch.autocast, "__init__"): _build_autocast,
        (torch, "clear_autocast_cache"): partial(_clear_autocast_cache, autocast),
        (torch.cuda, "empty_cache"): lambda original: ledger.events.append(EmptyCache()),
        # This keeps `RNN.flatten_parameters` from handing hollow weights to cuDNN.
        cudnn_check(): answer(False),
        (torch.nn.RNNBase, "flatten_parameters"): _flatten_weights,
    }
    with patches(Effect.FAKE_CUDA, replacements), contextlib.ExitStack() as stack:
        for owner, name in accelerator_flags():
            stack.enter_context(Patch(Effect.HOST_FLAGS, owner, name, False))
        for prefix in _TENSOR_CLASSES:
            name = f"{prefix}Tensor"
            stack.enter_context(Patch(Effect.TENSOR_CLASSES, torch.cuda, name, _on_the_gpu(getattr(torch, name))))
        stack.callback(autocast.clear_cache)
        yield


def _answers_about(gpu: GpuSpec, index: int) -> _Replacements:
    def supports_bf16(original: Any, including_emulation: bool = True) -> bool:
        return including_emulation or gpu.capability >= (8, 0)

    return {
        (torch.cuda, "is_available"): _is_available,
        (torch.cuda, "current_device"): answer(index),
        (torch.accelerator, "current_device_index"): answer(index),
        (torch.cuda, "is_bf16_supported"): supports_bf16,
        (torch.cuda, "get_device_capability"): answer(gpu.capability),
        (torch.cuda, "get_device_name"): answer(gpu.name),
        (torch.cuda, "get_device_properties"): answer(Properties(gpu)),
        (torch.cuda, "mem_get_info"): answer((gpu.total_bytes - context_bytes(gpu), gpu.total_bytes)),
        (torch.cuda, "memory_summary"): answer(""),
    }


def _calls_without_effect() -> Iterator[tuple[Any, str]]:
    names_by_owner: dict[Any, tuple[str, ...]] = {
        torch.cuda: (
            "reset_peak_memory_stats",
            "reset_accumulated_memory_stats",
            "set_per_process_memory_fraction",
            "ipc_collect",
            "get_rng_state",
            "set_rng_state",
        ),
        torch.cuda.random: ("get_rng_state", "set_rng_state"),
        torch.cuda.device: ("__enter__", "__exit__"),
        torch.cuda.nvtx: ("range_push", "range_pop"),
        torch.accelerator: ("set_device_index",),
        # What a graph captures is rehearsed as it is captured, and a replay allocates nothing.
        torch.cuda.graph: ("__init__", "__enter__", "__exit__"),
        torch.cuda.CUDAGraph: ("capture_begin", "capture_end", "replay", "reset"),
    }
    for owner, names in names_by_owner.items():
        for name in names:
            yield owner, name


def _is_available(original: Callable[[], bool]) -> bool:
    """Say yes to the user's code and to libraries. torch and Lightning would go on to call the driver."""
    # One frame up is the patch, and the next is its caller.
    caller: Any = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    if origin_of(caller.f_code.co_filename) is Origin.FRAMEWORK or _is_importing_a_library():
        return original()
    return True


def _is_importing_a_library() -> bool:
    """Some libraries load the driver or look for a compiler, if they find a GPU while they are imported."""
    for frame, _ in traceback.walk_stack(None):
        is_module_body = frame.f_code.co_name == "<module>"
        is_imported = is_module_body and frame.f_back is not None and "importlib" in frame.f_back.f_code.co_filename
        if is_imported and origin_of(frame.f_code.co_filename) is not Origin.USER:
            return True
    return False


def _build_autocast(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with (
        patch(Effect.FAKE_CUDA, torch.cuda, "is_available", answer(True)),
        patch(Effect.FAKE_CUDA, torch.cuda, "is_bf16_supported", answer(True)),
    ):
        original(*args, **kwargs)


def _flatten_weights(original: Callable[[Any], None], layer: torch.nn.RNNBase) -> None:
    """Take the buffer into which cuDNN copies a recurrent layer's weights. For a moment both copies are there."""
    original(layer)
    weights = list(layer.parameters())
    is_for_cudnn = all(weight.is_cuda and weight.dtype is not torch.bfloat16 for weight in weights)
    if weights and is_for_cudnn and torch.backends.cudnn.enabled:
        weights[0].new_empty(sum(weight.numel() for weight in weights))


def _clear_autocast_cache(autocast: CudaAutocast, original: Callable[[], None]) -> None:
    autocast.clear_cache()
    original()


def _on_the_gpu(host_class: Any) -> Any:
    """Return a callable to take the place of a class such as `torch.cuda.FloatTensor`."""
    make = partial(lambda *args: host_class(*args).cuda())
    vars(make).update(dtype=host_class.dtype, is_cuda=True)
    return make


class VisibleGpus:
    """How many fake GPUs a whole script finds. Unlike a step, a script decides by that where and how to run."""

    def __init__(self, count: int) -> None:
        self.count = count
        """With 0 the script finds no GPU, though it can still move tensors to one."""
        self.model_was_asked = False
        """The script's own code has asked which GPU it has, so it might do something else on another."""

    def show(self, count: int) -> None:
        """Let the script find at least so many."""
        self.count = max(self.count, count)

    def installed(self) -> contextlib.AbstractContextManager[None]:
        """Return a context to enter inside `fake_cuda`. It applies to all threads, and to torch and Lightning too."""
        replacements: _Replacements = {
            (torch.cuda, "device_count"): lambda original: self._visible_count(),
            (torch.cuda, "is_available"): lambda original: self._visible_count() > 0,
            (torch.backends.mps, "is_available"): lambda original: self.count == 0 and original(),
            (torch.accelerator, "current_accelerator"): self._current_accelerator,
            (torch.accelerator, "is_available"): lambda original: torch.cuda.is_available() or original(),
        }
        for name in _QUESTIONS_ABOUT_THE_MODEL:
            replacements[torch.cuda, name] = self._note_question
        return patches(Effect.SCRIPT_GPU, replacements)

    def _visible_count(self) -> int:
        return 0 if _is_importing_a_library() else self.count

    def _current_accelerator(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._visible_count() > 0:
            return torch.device("cuda")
        return original(*args, **kwargs)

    def _note_question(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.model_was_asked |= is_called_by_user()
        return original(*args, **kwargs)
