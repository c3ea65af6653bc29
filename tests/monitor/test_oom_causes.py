"""The cause that the account names, for real errors on the emulated GPU and for messages that it cannot produce."""

import gc

import pytest
import torch

from lightning_memsize import MemSizeCallback, is_rehearsing
from lightning_memsize._compat.out_of_memory import is_out_of_memory
from lightning_memsize.monitor.diagnosis import oom
from lightning_memsize.units import GIB, MIB
from tests.monitor.runs import Net, batches, fit
from tests.monitor.test_oom import Failing, account_of
from tests.null_gpu import occupy


def take(size_bytes):
    return torch.empty(size_bytes, dtype=torch.uint8, device="cuda")


def account_of_run(module, caplog, callback=None):
    caplog.clear()
    with pytest.raises(torch.OutOfMemoryError) as caught:
        fit(module, batches(4), None, callback, accelerator="cuda", devices=1)
    account = account_of(caught.value, caplog)
    del caught
    gc.collect()
    torch.cuda.empty_cache()
    return account


def fill():
    """Fill the card with small tensors, each of which leaves a hole that the next cannot use."""
    held = []
    while True:
        held += [take(100 * MIB), take(3 * MIB // 2)]


class Crowded(Net):
    """Needs 20 GiB for each step, and gets a neighbour at the third."""

    def loss(self, batch):
        if self.global_step == 2 and not is_rehearsing():
            torch.cuda.empty_cache()
            occupy(self.neighbour_bytes)
        _held = [take(size * MIB) for size in (500, 7, 3, 2) * 40]
        return super().loss(batch)


@pytest.mark.cuda(card="L4")
def test_another_process_is_named_whatever_its_size(caplog):
    for size in range(3, 19, 3):
        module = Crowded()
        module.neighbour_bytes = size * GIB
        account = account_of_run(module, caplog, MemSizeCallback(verbose=False) if size == 3 else None)
        assert "Cause: another process" in account
        occupy(-size * GIB)


@pytest.mark.cuda(card="L4")
def test_shortage_fragmentation_and_the_memory_fraction(caplog):
    def leave_holes():
        pins = []
        for _ in range(20):
            take(GIB)
            pins += [take(20 * MIB), take(GIB - 20 * MIB)]
        del pins[1::2]
        take(4 * GIB)

    assert "Cause: shortage" in account_of_run(Failing(fill), caplog)
    account = account_of_run(Failing(leave_holes), caplog)
    assert "Cause: fragmentation" in account
    assert "expandable_segments" in account
    occupy(4 * GIB)
    assert "would not be enough either" in account_of_run(Failing(lambda: take(30 * GIB)), caplog)
    torch.cuda.set_per_process_memory_fraction(0.25)
    account = account_of_run(Failing(fill), caplog)
    assert "Cause: shortage" in account
    assert "higher memory fraction" in account


@pytest.mark.cuda(card="L4")
def test_a_library_that_finds_no_room_beside_the_cache():
    take(21 * GIB)
    error = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
    assert "Cause: torch's cache" in account(error, "cuda")


def account(error, device="cpu"):
    assert is_out_of_memory(error)
    return oom.explain_oom(error, oom.OomContext("forward", 0, 0, (), {}, None, None), torch.device(device))


def error_of(request, processes, allocated="75.21 GiB", cached="412.45 MiB"):
    """By default with the figures of https://github.com/pixeli99/SVD_Xtend/issues/39, from a container."""
    listed = "".join(f"{who} has {size} memory in use. " for who, size in processes.items())
    return torch.OutOfMemoryError(
        f"CUDA out of memory. Tried to allocate {request}. GPU 3 has a total capacity of 79.10 GiB of which 2.00 MiB "
        f"is free. {listed}Of the allocated memory {allocated} is allocated by PyTorch, and {cached} is reserved by "
        "PyTorch but unallocated."
    )


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (error_of("30.00 MiB", {"Process 1": "79.09 GiB"}), "shortage"),
        (error_of("1.00 GiB", {"Process 1": "79.09 GiB"}), "shortage"),
        (error_of("30.00 MiB", {"Process 1": "618.00 MiB", "this process": "78.49 GiB"}), "shortage"),
        (error_of("30.00 MiB", {"Process 1": "48.00 GiB", "Process 2": "31.09 GiB"}, "30.00 GiB"), "another process"),
        (error_of("30.00 MiB", {"Process 2": "31.09 GiB"}, "30.00 GiB"), "another process"),
        (error_of("30.00 MiB", {"this process": "17179869184.00 GiB"}, "30.00 GiB"), "another process"),
        (error_of("30.00 MiB", {"this process": "0 bytes"}, "78.00 GiB"), "shortage"),
        (error_of("30.00 MiB", {}), "shortage"),
        (error_of("30.00 MiB", {"this process": "79.09 GiB"}, "30.00 GiB"), "outside torch's allocator"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), "shortage"),
        (RuntimeError("Invalid buffer size: 24.00 GB"), "shortage: 24.0 GiB"),
    ],
    ids=range(11),
)
def test_messages_from_containers_other_drivers_and_libraries(error, cause):
    assert cause in account(error).partition("Cause: ")[2].partition("\n")[0]


def test_expandable_segments_are_not_offered_when_they_are_on(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    text = account(error_of("2.00 GiB", {"this process": "79.09 GiB"}, "60.00 GiB", "18.00 GiB"))
    assert "Cause: fragmentation" in text
    assert "expandable_segments" not in text
