"""Saving and restoring the global random generators. They are saved before every step, so saving must be quick."""

import pickle
import random
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from lightning_memsize._compat.numpy_random import fingerprint


class RandomState:
    """The state of torch's generators on the host and on the device, of Python's and of NumPy's, at one moment."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # A clone is quicker than `get_state`, and does not add to what torch's allocator holds during the step.
        self._clones = [(generator, generator.clone_state()) for generator in _generators_of(device)]
        self._backend_state: torch.Tensor | None = None
        """The state of the generator of a device that is neither a CPU nor CUDA, such as MPS."""
        if device.type not in ("cpu", "cuda"):
            self._backend_state = _backend(device).get_rng_state(device)
        self._python_state = random.getstate()
        self._numpy_state = _current_numpy_state()

    def as_bytes(self) -> bytes:
        """Return all of the states in a form that can be compared."""
        torch_states = [clone.get_state().tolist() for _, clone in self._clones]
        if self._backend_state is not None:
            torch_states.append(self._backend_state.tolist())
        return pickle.dumps([torch_states, self._python_state, self._numpy_state])

    def has_moved(self) -> bool:
        """Return whether any generator is now in another state than the saved one."""
        return self.as_bytes() != RandomState(self._device).as_bytes()

    def restore(self) -> None:
        """Put every generator back into the saved state."""
        for generator, clone in self._clones:
            generator.set_state(clone.get_state())
        if self._backend_state is not None:
            _backend(self._device).set_rng_state(self._backend_state, self._device)
        random.setstate(self._python_state)
        np.random.set_state(self._numpy_state)


def _backend(device: torch.device) -> Any:
    return torch.get_device_module(device.type)


def _generators_of(device: torch.device) -> tuple[torch.Generator, ...]:
    if device.type == "cuda":
        return torch.default_generator, torch.cuda.default_generators[device.index or 0]
    return (torch.default_generator,)


def _current_numpy_state() -> Any:
    """Return the state of NumPy's global generator.

    NumPy copies its state number by number, so the last copy serves for as long as nothing has been drawn.
    """
    key = fingerprint()
    if key is not None:
        state = _cached_numpy_state(key)
        # Normal numbers come in pairs, and taking the second leaves the fingerprint as it is.
        if not state["has_gauss"]:
            return state
    return np.random.get_state(legacy=False)


@lru_cache(maxsize=1)
def _cached_numpy_state(key: bytes) -> Any:
    """Return NumPy's state, which is read again only when the generator's fingerprint, `key`, has changed."""
    return np.random.get_state(legacy=False)
