"""An emulated GPU under the real CUDA build of torch. CONTRIBUTING.md says what it can and cannot tell."""

import ctypes
import os


def is_emulated():
    return "NULL_GPU_NAME" in os.environ


def _driver():
    return ctypes.CDLL("libcuda.so.1")


def waits():
    """How often the host has waited for the device."""
    return _driver().null_gpu_waits()


def has_context(device=0):
    return bool(_driver().null_gpu_has_context(device))


def occupy(size_bytes, device=0):
    """Have another process take this much of the card, or with a negative size give it back."""
    _driver().null_gpu_occupy(device, ctypes.c_long(size_bytes))
