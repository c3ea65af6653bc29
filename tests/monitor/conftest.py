import ctypes
import platform

import pytest


@pytest.fixture(autouse=True)
def heap_of_a_new_process():
    """Spikes and leaks in globals show as growth of the process, which the holes left by earlier tests would hide."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
