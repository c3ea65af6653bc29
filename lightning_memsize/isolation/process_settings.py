"""This module carries the process-wide settings on which an estimate depends over to a spawned child, as plain data."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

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
_ATTENTION_BACKENDS = ("flash", "mem_efficient", "math", "cudnn")


class _Accessor(NamedTuple):
    """The name of one setting, with the functions that read and write it."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]


def read_settings() -> dict[str, Any]:
    """Return this process's settings and random states, for `apply_settings`."""
    settings = {}
    for accessor in _accessors():
        # An older torch lacks the newer flags for TF32, and a newer one refuses the older once the newer are set.
        with suppress(AttributeError, RuntimeError):
            settings[accessor.name] = accessor.read()
    return settings


def apply_settings(settings: dict[str, Any]) -> None:
    """Take over the settings and random states that `read_settings` has returned in another process."""
    for accessor in _accessors():
        if accessor.name not in settings:
            continue
        value = settings[accessor.name]
        # Writing one setting can overwrite another, so only those that differ are written.
        if not _has_value(accessor, value):
            accessor.write(value)


def _has_value(accessor: _Accessor, value: Any) -> bool:
    try:
        return accessor.read() == value
    except RuntimeError:
        return False


def _accessors() -> Iterator[_Accessor]:
    """Yield every setting, in the order in which they must be written."""
    yield _Accessor("default_dtype", _default_dtype_name, _set_default_dtype)
    yield _Accessor("threads", torch.get_num_threads, torch.set_num_threads)
    yield _Accessor("matmul_precision", torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
    yield _Accessor("deterministic", torch.get_deterministic_debug_mode, _set_deterministic)
    for path in _BACKEND_FLAGS:
        yield _Accessor(path, partial(_backend_attribute, path), partial(_set_backend_flag, path))
    for backend in _ATTENTION_BACKENDS:
        is_enabled = getattr(torch.backends.cuda, f"{backend}_sdp_enabled")
        set_enabled = getattr(torch.backends.cuda, f"enable_{backend}_sdp")
        yield _Accessor(f"{backend}_sdp", is_enabled, set_enabled)
    yield _Accessor("sdp_priority", attention_order, set_attention_order)
    yield _Accessor("random", random.getstate, random.setstate)
    yield _Accessor("numpy_random", _numpy_random_state, _set_numpy_random_state)
    yield _Accessor("torch_random", _torch_random_state, _set_torch_random_state)


def _default_dtype_name() -> str:
    return str(torch.get_default_dtype()).removeprefix("torch.")


def _set_default_dtype(name: str) -> None:
    torch.set_default_dtype(getattr(torch, name))


def _set_deterministic(debug_mode: int) -> None:
    """Set the mode that `torch.get_deterministic_debug_mode` returns: 0 is off, 1 warns, and 2 raises."""
    torch.use_deterministic_algorithms(debug_mode > 0, warn_only=debug_mode == 1)


def _backend_attribute(path: str) -> Any:
    return attrgetter(path)(torch.backends)


def _set_backend_flag(path: str, value: Any) -> None:
    owner_path, _, name = path.rpartition(".")
    owner = _backend_attribute(owner_path) if owner_path else torch.backends
    setattr(owner, name, value)


def _numpy_random_state() -> bytes:
    """Return NumPy's global random state as bytes, which unlike its arrays can be compared with `==`."""
    return pickle.dumps(np.random.get_state(legacy=False))


def _set_numpy_random_state(state: bytes) -> None:
    with suppress(ValueError):  # The sender has replaced NumPy's global bit generator with another kind.
        np.random.set_state(pickle.loads(state))


def _torch_random_state() -> bytes:
    return bytes(torch.get_rng_state().tolist())


def _set_torch_random_state(state: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
