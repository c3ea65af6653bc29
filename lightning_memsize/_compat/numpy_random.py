"""The layout of NumPy's global generator in memory, for noticing quickly that nothing has been drawn from it."""

import ctypes

import numpy as np

# numpy/random/src/mt19937/mt19937.h: 624 words of 4 bytes, and the position among them.
_STATE_BYTES = 625 * 4


def fingerprint() -> bytes | None:
    """Return bytes that change with each draw from NumPy's global generator, or None if it is not the default kind."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined, unused-ignore]
    if type(generator) is not np.random.MT19937:
        return None
    return ctypes.string_at(generator.ctypes.state_address, _STATE_BYTES)
