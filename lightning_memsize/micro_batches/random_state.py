"""Saving the global generators before every step, which must take next to no time."""

import pickle
import random
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from lightning_memsize._compat.numpy_random import fingerprint


class RandomState:
    """The state of torch's generators on the host and on the device, of Python's and of NumPy's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # A clone is quicker than a state, and is not in what torch's allocator holds during the step.
        self._clones = [(generator, generator.clone_state()) for generator in _generators_of(device)]
        self._other = None if device.type in ("cpu", "cuda") else _backend(device).get_rng_state(device)
        self._python = random.getstate()
        self._numpy = _numpy_state()

    def as_bytes(self) -> bytes:
        states = [clone.get_state() for _, clone in self._clones] + ([] if self._other is None else [self._other])
        return pickle.dumps([[state.tolist() for state in states], self._python, self._numpy])

    def has_moved(self) -> bool:
        return self.as_bytes() != RandomState(self._device).as_bytes()

    def restore(self) -> None:
        for generator, clone in self._clones:
            generator.set_state(clone.get_state())
        if self._other is not None:
            _backend(self._device).set_rng_state(self._other, self._device)
        random.setstate(self._python)
        np.random.set_state(self._numpy)


def _backend(device: torch.device) -> Any:
    return torch.get_device_module(device.type)


def _generators_of(device: torch.device) -> tuple[torch.Generator, ...]:
    if device.type == "cuda":
        return torch.default_generator, torch.cuda.default_generators[device.index or 0]
    return (torch.default_generator,)


def _numpy_state() -> Any:
    """NumPy copies its state number by number, so the last copy serves for as long as nothing has been drawn."""
    key = fingerprint()
    state = key and _numpy_state_at(key)
    # Normal numbers come in pairs, and taking the second leaves the fingerprint as it is.
    return state if state and not state["has_gauss"] else np.random.get_state(legacy=False)


@lru_cache(maxsize=1)
def _numpy_state_at(key: bytes) -> Any:
    return np.random.get_state(legacy=False)
