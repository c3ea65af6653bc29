"""The process-wide settings on which an estimate depends, as plain data that a new process can take over."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from lightning_memsize._compat.shipping import attention_order, set_attention_order

# Under `torch.backends`. The flags named fp32_precision, from torch 2.9 on, come after the older ones that set them.
_BACKEND_FLAGS = (
    "mkldnn.enabled",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cuda.matmul.fp32_precision",
)


def settings() -> dict[str, Any]:
    """Read this process's settings and random states, for `apply`."""
    values = {}
    for name, read, _ in _accessors():
        # An older torch lacks the newer flags for TF32, and a newer one refuses the older once the newer are set.
        with suppress(AttributeError, RuntimeError):
            values[name] = read()
    return values


def apply(values: dict[str, Any]) -> None:
    """Take over another process's settings and random states."""
    for name, read, write in _accessors():
        if name not in values:
            continue
        with suppress(RuntimeError):
            if read() == values[name]:  # Writing one setting can overwrite another.
                continue
        write(values[name])


def _accessors() -> Iterator[tuple[str, Callable[[], Any], Callable[[Any], object]]]:
    yield "default_dtype", _default_dtype, _set_default_dtype
    yield "threads", torch.get_num_threads, torch.set_num_threads
    yield "matmul_precision", torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    yield "deterministic", torch.get_deterministic_debug_mode, _set_deterministic
    for path in _BACKEND_FLAGS:
        yield path, partial(_flag, path), partial(_set_flag, path)
    cuda = torch.backends.cuda
    for name in ("flash", "mem_efficient", "math", "cudnn"):
        yield f"{name}_sdp", getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp")
    yield "sdp_priority", attention_order, set_attention_order
    yield "random", random.getstate, random.setstate
    yield "numpy_random", _numpy_state, _set_numpy_state
    yield "torch_random", _torch_state, _set_torch_state


def _default_dtype() -> str:
    return str(torch.get_default_dtype()).removeprefix("torch.")


def _set_default_dtype(name: str) -> None:
    torch.set_default_dtype(getattr(torch, name))


def _set_deterministic(mode: int) -> None:
    torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)


def _flag(path: str) -> Any:
    return reduce(getattr, path.split("."), torch.backends)


def _set_flag(path: str, value: Any) -> None:
    *owners, name = path.split(".")
    setattr(reduce(getattr, owners, torch.backends), name, value)


def _numpy_state() -> bytes:
    return pickle.dumps(np.random.get_state(legacy=False))


def _set_numpy_state(data: bytes) -> None:
    with suppress(ValueError):  # The sender has replaced NumPy's global bit generator with another kind.
        np.random.set_state(pickle.loads(data))


def _torch_state() -> bytes:
    return bytes(torch.get_rng_state().tolist())


def _set_torch_state(data: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))
