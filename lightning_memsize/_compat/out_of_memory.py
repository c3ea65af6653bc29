"""Telling an out-of-memory error from others, and adding to what it says."""

import logging
import re

import torch

# c10/core/impl/alloc_cpu.cpp, the CUDA runtime and its libraries, and aten/src/ATen/mps/MPSAllocator.mm.
_HOST = re.compile(r"DefaultCPUAllocator: (can't allocate memory|not enough memory)")
_DEVICE = re.compile(
    r"(CUDA|HIP|MPS backend)( error:)? out of memory|(CU|HIP)(BLAS|DNN|SPARSE|SOLVER)_STATUS_ALLOC_FAILED"
    r"|CUFFT_ALLOC_FAILED|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED|Cuda failure (2 )?'out of memory'"
    r"|Invalid buffer size: "
)
# cuBLAS and cuDNN say these when they get no memory for a handle or a workspace, but for other reasons too.
_PERHAPS = re.compile(
    r"[Uu]nable to find (an engine|a valid cuDNN algorithm)|CU(BLAS|DNN)_STATUS_NOT_INITIALIZED"
    r"|CUDNN_STATUS_INTERNAL_ERROR|CUSOLVER_STATUS_INTERNAL_ERROR"
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_HOST.search(str(error)) or _DEVICE.search(str(error)))


def may_be_out_of_memory(error: BaseException) -> bool:
    return is_out_of_memory(error) or (isinstance(error, RuntimeError) and bool(_PERHAPS.search(str(error))))


def is_on_the_host(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_HOST.search(str(error)))


def add_note(error: BaseException, text: str) -> None:
    """Before Python 3.11 a traceback shows no notes, so there the text is logged too."""
    error.__notes__ = [*getattr(error, "__notes__", ()), text]  # type: ignore[attr-defined, unused-ignore]
    if not hasattr(error, "add_note"):
        logging.getLogger("lightning_memsize").error(text)


def has_note(error: BaseException, start: str) -> bool:
    return any(note.startswith(start) for note in getattr(error, "__notes__", ()))
