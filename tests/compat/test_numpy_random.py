"""Fails when NumPy changes how its global generator lies in memory, or how that is locked."""

import threading

import numpy as np
import pytest

from lightning_memsize._compat.numpy_random import fingerprint, unlock_in_fork
from tests.compat.test_torch_fork import in_a_fork


def test_the_fingerprint_is_the_whole_state():
    np.random.rand(3)
    state = np.random.get_state(legacy=False)["state"]
    assert np.frombuffer(fingerprint(), np.uint32).tolist() == [*state["key"], state["pos"]]


@pytest.mark.forks
def test_a_lock_that_a_lost_thread_holds_is_freed():
    def is_free_again():
        lock = np.random.get_bit_generator().lock
        holder = threading.Thread(target=lock.acquire)
        holder.start()
        holder.join()
        was_free = lock.acquire(blocking=False)
        unlock_in_fork()
        return not was_free and lock.acquire(blocking=False)

    assert in_a_fork(is_free_again) == 1
