"""Telling an out-of-memory error from other errors, and adding notes to it.

Many of these errors are plain RuntimeErrors, which only their messages tell apart.
"""

import logging
import re
import traceback

import torch

# c10/core/impl/alloc_cpu.cpp
_HOST_MESSAGES = re.compile(r"DefaultCPUAllocator: (can't allocate memory|not enough memory)")

# torch/csrc/DataLoader.cpp and torch/utils/data/dataloader.py
_KILLED_WORKER_MESSAGES = re.compile(
    r"DataLoader worker \(.*\) (is killed by signal|exited unexpectedly)|Pin memory thread exited unexpectedly"
)

# The CUDA runtime and its libraries, and aten/src/ATen/mps/MPSAllocator.mm.
_DEVICE_MESSAGES = re.compile(
    r"(CUDA|HIP|MPS backend)( error:)? out of memory"
    r"|(CU|HIP)(BLAS|DNN|SPARSE|SOLVER)_STATUS_ALLOC_FAILED"
    r"|CUFFT_ALLOC_FAILED"
    r"|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
    r"|Cuda failure (2 )?'out of memory'"
    r"|Invalid buffer size: "
)

# CUDA's libraries say these when they get no memory for a handle or a workspace, but for other reasons too.
_AMBIGUOUS_MESSAGES = re.compile(
    r"[Uu]nable to find (an engine|a valid cuDNN algorithm)"
    r"|CU(BLAS|DNN)_STATUS_NOT_INITIALIZED"
    r"|CUDNN_STATUS_INTERNAL_ERROR"
    r"|CUSOLVER_STATUS_INTERNAL_ERROR"
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error certainly means that the host or a device has run out of memory."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if not isinstance(error, RuntimeError):
        return False
    message = str(error)
    return bool(_HOST_MESSAGES.search(message) or _DEVICE_MESSAGES.search(message))


def may_be_out_of_memory(error: BaseException) -> bool:
    """Return whether a lack of memory is the certain cause of an error, or one of its possible causes."""
    if is_out_of_memory(error):
        return True
    return isinstance(error, RuntimeError) and bool(_AMBIGUOUS_MESSAGES.search(str(error)))


def is_on_the_host(error: BaseException) -> bool:
    """Return whether an out-of-memory error is about the host's memory, and not a device's."""
    return isinstance(error, MemoryError) or bool(_HOST_MESSAGES.search(str(error)))


def is_killed_worker(error: BaseException) -> bool:
    """Return whether an error shows that a loader's worker has died, as when the kernel ends it for lack of memory.

    A batch's tensors are fetched from the worker over a socket. If that fails before torch has noticed the death, the
    socket's own error comes through, or ends the thread that pins the batches.
    """
    if isinstance(error, ConnectionError | EOFError):
        modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
        return "torch.multiprocessing.reductions" in modules
    return isinstance(error, RuntimeError) and bool(_KILLED_WORKER_MESSAGES.search(str(error)))


def add_note(error: BaseException, text: str) -> None:
    """Add a note to an error. Before Python 3.11 a traceback shows no notes, so there the text is logged too."""
    error.__notes__ = [*getattr(error, "__notes__", ()), text]  # type: ignore[attr-defined, unused-ignore]
    if not hasattr(error, "add_note"):
        logging.getLogger("lightning_memsize").error(text)


def has_note(error: BaseException, start: str) -> bool:
    """Return whether an error has a note that begins with `start`."""
    return any(note.startswith(start) for note in getattr(error, "__notes__", ()))
