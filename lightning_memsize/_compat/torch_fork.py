"""What a fork must know of torch's threads, for which torch has no public call."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

import torch

# The name that torch/csrc/autograd/engine.cpp gives each device's thread.
_AUTOGRAD_THREAD = b"pt_autograd_"


def has_autograd_threads() -> bool:
    """Whether a backward has run with a GPU present. Trying one would start those threads, and the driver too."""
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):  # The thread has ended meanwhile.
            if Path("/proc/self/task", thread, "comm").read_bytes().startswith(_AUTOGRAD_THREAD):
                return True
    return False


def use_one_mkl_thread() -> None:
    """MKL is linked into torch's own library, where threadpoolctl does not look for it."""
    with suppress(OSError, AttributeError):  # Not every build has MKL.
        ctypes.CDLL(torch._C.__file__).MKL_Set_Num_Threads_Local(1)
