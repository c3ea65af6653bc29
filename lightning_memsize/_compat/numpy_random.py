"""The insides of NumPy's global generator: its layout in memory, and its lock."""

import ctypes
from typing import Any

import numpy as np

# numpy/random/src/mt19937/mt19937.h: 624 words of 4 bytes, and the position among them.
_STATE_BYTES = 625 * 4


def _global_generator() -> Any:
    """Return the bit generator behind `np.random`'s functions, which has a public getter only from NumPy 1.24 on."""
    return np.random.mtrand._rand._bit_generator


def fingerprint() -> bytes | None:
    """Return bytes that change with each draw from NumPy's global generator, or None if it is not the default kind."""
    generator = _global_generator()
    if type(generator) is not np.random.MT19937:
        return None
    return ctypes.string_at(generator.ctypes.state_address, _STATE_BYTES)


def unlock_in_fork() -> None:
    """Free the lock of NumPy's global generator, which a thread that the fork lacks may hold.

    Newer releases have a reentrant lock, whose `release` works only on the thread that holds it.
    """
    _global_generator().lock._at_fork_reinit()
