"""Private torch names through which `torch.cuda` reaches the driver.

The public functions are often imported by name, so replacing those would miss callers. Each of them looks up one of
these private names at every call.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Patch, answer, ignore

# The methods by which an existing stream, event or graph calls the driver, without asking whether it has been started.
_METHODS_THAT_CALL_THE_DRIVER = {
    torch.cuda.Stream: ("synchronize", "wait_event", "wait_stream"),
    torch.cuda.Event: ("record", "synchronize", "wait"),
    torch.cuda.CUDAGraph: ("capture_begin", "capture_end", "replay", "reset"),
}


def hide_gpus(count: int) -> None:
    """Have `torch.cuda` report `count` GPUs, take none for started, and refuse to start one. This is never undone.

    No public call does that in a fork: `CUDA_VISIBLE_DEVICES` is read only when the driver starts.
    """
    values: dict[tuple[Any, str], Any] = {
        (torch._C, "_cuda_getDeviceCount"): answer(count),
        (torch.cuda, "_cached_device_count"): count,
        (torch.cuda, "_initialized"): False,
        (torch.cuda, "_lazy_init"): _refuse_to_start,
        # A fork inherits its parent's streams and events. Their work counts as finished.
        (torch.cuda.Stream, "query"): answer(True),
        (torch.cuda.Event, "query"): answer(True),
    }
    for cls, method_names in _METHODS_THAT_CALL_THE_DRIVER.items():
        for name in method_names:
            values[cls, name] = ignore
    for (owner, name), value in values.items():
        Patch(Effect.NO_DRIVER, owner, name, value)


def _refuse_to_start() -> None:
    raise RuntimeError("the GPU cannot be used while memory is planned")


@contextmanager
def without_driver(properties: Any, count: int = 1) -> Iterator[None]:
    """Have `torch.cuda` describe `count` GPUs with these properties, and neither start nor wait for a real one.

    The current device is always the first. A build of torch without CUDA gives the same description.
    """
    values = {
        (torch._C, "_cuda_getDeviceCount"): answer(count),
        (torch._C, "_cuda_getDevice"): answer(0),
        (torch._C, "_cuda_setDevice"): ignore,
        (torch._C, "_cuda_synchronize"): ignore,
        (torch.cuda, "_is_compiled"): answer(True),
        (torch.cuda, "_cached_device_count"): count,
        (torch.cuda, "_lazy_init"): ignore,
        (torch.cuda, "_get_device_properties"): answer(properties),
        (torch.cuda, "_exchange_device"): answer(0),
        (torch.cuda, "_maybe_exchange_device"): answer(0),
    }
    with ExitStack() as stack:
        for (owner, name), value in values.items():
            stack.enter_context(Patch(Effect.NO_DRIVER, owner, name, value))
        yield


def release_blas_workspaces() -> None:
    """Free the workspaces that torch keeps for cuBLAS, which no public call does. It makes new ones on demand."""
    torch._C._cuda_clearCublasWorkspaces()


def cudnn_version() -> int | None:
    """Return the version of torch's cuDNN, such as 91900, or None for a build without it.

    The public `torch.backends.cudnn.version` asks each GPU for its capability, which starts the driver.
    """
    if not torch.version.cuda or not torch.backends.cudnn.is_available():
        return None
    return int(torch._C._cudnn.getVersionInt())


def allocator_snapshot() -> dict[str, Any]:
    """Return the native allocator's segments and history in the form that torch's viewer reads.

    torch documents this function for that use, but has given it no public name.
    """
    return dict(torch.cuda.memory._snapshot())
