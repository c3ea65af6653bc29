"""Each test fails when _compat/out_of_memory.py no longer recognises one of torch's errors."""

import multiprocessing
import threading
import time
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_memsize._compat import out_of_memory


def test_the_cpu_allocators_real_error_is_recognised():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert out_of_memory.is_out_of_memory(caught.value)
    assert out_of_memory.is_on_the_host(caught.value)


@pytest.mark.parametrize(
    ("error", "is_certain", "is_possible"),
    [
        (torch.OutOfMemoryError("any text"), True, True),
        (RuntimeError("CUDA error: out of memory"), True, True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True, True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"), False, True),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), False, False),
        (ValueError("CUDA error: out of memory"), False, False),
    ],
)
def test_errors_of_a_device(error, is_certain, is_possible):
    assert out_of_memory.is_out_of_memory(error) == is_certain
    assert out_of_memory.may_be_out_of_memory(error) == is_possible
    assert not out_of_memory.is_on_the_host(error)


def send_a_tensor(connection):
    connection.send(torch.ones(4))
    time.sleep(60)


@pytest.mark.forks
def test_the_error_of_fetching_a_tensor_from_a_dead_process_is_recognised():
    receiving, sending = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(target=send_a_tensor, args=[sending])
    worker.start()
    message = receiving.recv_bytes()
    worker.kill()
    worker.join()
    with pytest.raises(ConnectionError) as caught:
        ForkingPickler.loads(message)
    assert out_of_memory.is_killed_worker(caught.value)
    assert not out_of_memory.is_killed_worker(ConnectionResetError("The logger's server has gone."))


@pytest.mark.forks
def test_the_error_after_the_end_of_the_pinning_thread_is_recognised(monkeypatch):
    batches = iter(DataLoader(range(4), num_workers=1, multiprocessing_context="fork"))
    with monkeypatch.context() as patches:
        # Without a GPU, torch starts no such thread. One that was never started is not alive either.
        patches.setattr(batches, "_pin_memory", True)
        patches.setattr(batches, "_pin_memory_thread", threading.Thread(), raising=False)
        with pytest.raises(RuntimeError, match="Pin memory") as caught:
            next(batches)
    assert out_of_memory.is_killed_worker(caught.value)


def test_a_note_is_kept_where_python_keeps_its_own():
    error = RuntimeError()
    assert not out_of_memory.has_note(error, "MemSize")
    out_of_memory.add_note(error, "MemSize: a note")
    assert out_of_memory.has_note(error, "MemSize")
    assert error.__notes__ == ["MemSize: a note"]
