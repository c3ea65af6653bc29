"""What a fork must know of torch's threads, for which torch has no public call."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

import torch

# The start of the name that torch/csrc/autograd/engine.cpp gives each device's thread.
_AUTOGRAD_THREAD_PREFIX = b"pt_autograd_"
# In c10/core/GeneratorImpl.h, `mutex_` follows the pointer to the virtual table and the reference counts.
_GENERATOR_MUTEX_OFFSET = 16


def has_autograd_threads() -> bool:
    """Return whether autograd has started its threads, as it does at the first backward pass with a GPU present.

    The answer comes from Linux's list of threads. Trying a backward pass would start the threads, and the driver too.
    """
    for thread_id in os.listdir("/proc/self/task"):
        with suppress(OSError):  # The thread has ended meanwhile.
            thread_name = Path("/proc/self/task", thread_id, "comm").read_bytes()
            if thread_name.startswith(_AUTOGRAD_THREAD_PREFIX):
                return True
    return False


def mutex_of(generator: torch.Generator) -> ctypes.c_void_p:
    """Return a pointer to the `pthread_mutex_t` that a generator holds during each draw, on Linux."""
    return ctypes.c_void_p(generator._cdata + _GENERATOR_MUTEX_OFFSET)  # type: ignore[attr-defined]


def use_one_mkl_thread() -> None:
    """Have MKL compute on the calling thread alone.

    MKL is linked into torch's own library, where threadpoolctl does not look for it.
    """
    with suppress(OSError, AttributeError):  # Not every build has MKL.
        ctypes.CDLL(torch._C.__file__).MKL_Set_Num_Threads_Local(1)
