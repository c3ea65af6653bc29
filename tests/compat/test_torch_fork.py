"""Each test fails when torch changes what _compat/torch_fork.py relies on."""

import ctypes
import os
import re
import threading
import time

import pytest
import torch

from lightning_memsize._compat import torch_fork


def in_a_fork(work):
    """Return the number that `work` returns in a plain fork."""
    child = os.fork()
    if child == 0:
        try:
            os._exit(work())
        finally:
            os._exit(255)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def refuses_backward():
    try:
        torch.ones((), requires_grad=True).backward()
    except RuntimeError as error:
        return "fork" in str(error)
    return False


@pytest.mark.cuda(card="L4")
def test_the_names_of_threads_tell_when_a_fork_may_no_longer_run_backward():
    torch.ones(1, device="cuda")
    assert (torch_fork.has_autograd_threads(), in_a_fork(refuses_backward)) == (False, False)
    torch.ones((), requires_grad=True).backward()
    assert in_a_fork(refuses_backward)
    last_moment = time.monotonic() + 30
    while not torch_fork.has_autograd_threads():  # A thread takes its name just after it has reported for work.
        assert time.monotonic() < last_moment
        time.sleep(0.01)


@pytest.mark.forks
def test_a_draw_waits_for_the_generators_mutex():
    def waits_until_unlocked():
        libc = ctypes.CDLL(None)
        generator = torch.Generator()
        mutex = torch_fork.mutex_of(generator)
        was_free = libc.pthread_mutex_trylock(mutex) == 0
        draw = threading.Thread(target=torch.rand, args=(1,), kwargs={"generator": generator})
        draw.start()
        draw.join(0.5)
        has_waited = draw.is_alive()
        libc.pthread_mutex_unlock(mutex)
        draw.join(30)
        return was_free and has_waited and not draw.is_alive()

    assert in_a_fork(waits_until_unlocked) == 1


@pytest.mark.forks
def test_mkl_is_told_to_use_one_thread():
    def mkl_threads():
        return int(re.search(r"mkl_get_max_threads\(\) : (\d+)", torch.__config__.parallel_info())[1])

    def goes_from_two_to_one():
        torch.set_num_threads(2)
        before = mkl_threads()
        torch_fork.use_one_mkl_thread()
        return (before, mkl_threads()) == (2, 1)

    if torch.backends.mkl.is_available():
        assert in_a_fork(goes_from_two_to_one) == 1
    else:
        torch_fork.use_one_mkl_thread()
