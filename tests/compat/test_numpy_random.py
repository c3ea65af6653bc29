"""Fails when NumPy changes how its global generator lies in memory."""

import numpy as np

from lightning_memsize._compat.numpy_random import fingerprint


def test_the_fingerprint_is_the_whole_state():
    np.random.rand(3)
    state = np.random.get_state(legacy=False)["state"]
    assert np.frombuffer(fingerprint(), np.uint32).tolist() == [*state["key"], state["pos"]]
