import ctypes
import platform
import warnings

import pytest

from lightning_memsize.errors import MemSizeWarning


@pytest.fixture(autouse=True)
def heap_of_a_new_process():
    """Spikes and leaks in globals show as growth of the process, which the holes left by earlier tests would hide."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture(autouse=True)
def unexpected_warnings_fail():
    """The monitor reports its own failures as warnings, so a test would otherwise pass over them."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", MemSizeWarning)
        yield
