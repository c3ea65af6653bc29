"""Each test fails when _compat/gpu_state.py can no longer read the message of torch's out-of-memory error."""

import pytest
import torch

from lightning_memsize._compat.gpu_state import gpu_state, requested_bytes
from lightning_memsize.units import GIB, MIB

CPU = torch.device("cpu")


def message_with(processes):
    """Return the message for a GPU of 24 GiB with 20 GiB in use, of which torch has reserved 11."""
    return (
        "CUDA out of memory. Tried to allocate 5.00 GiB. GPU 0 has a total capacity of 24.00 GiB of which 4.00 GiB is "
        f"free. {processes} Of the allocated memory 10.00 GiB is allocated by PyTorch, and 1024.00 MiB is reserved by "
        "PyTorch but unallocated."
    )


@pytest.mark.cuda(card="L4", mib=4096)
def test_the_real_message_has_every_figure():
    torch.cuda.set_per_process_memory_fraction(0.5)
    held = torch.empty(15 * MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError) as caught:
        torch.empty(3 * GIB, dtype=torch.uint8, device="cuda")
    text = str(caught.value)
    assert requested_bytes(text) == 3 * GIB

    # With the CPU as its device, `gpu_state` has nothing but the message to go by.
    state = gpu_state(text, CPU, ranks=1)
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    assert state.allocated_bytes == torch.cuda.memory_allocated() >= held.nbytes
    assert state.reserved_bytes == torch.cuda.memory_reserved()
    assert state.total_bytes == pytest.approx(total_bytes, rel=0.01)
    assert state.free_bytes == pytest.approx(free_bytes, rel=0.01)
    assert state.allowed_bytes == pytest.approx(total_bytes / 2, rel=0.01)


@pytest.mark.parametrize(
    ("processes", "is_listed", "outside_gib"),
    [
        ("Including non-PyTorch memory, this process has 12.00 GiB memory in use.", True, 1),
        ("Process 7 has 8.00 GiB memory in use. Process 8 has 12.00 GiB memory in use.", True, 1),
        ("Including non-PyTorch memory, this process has 17179869184.00 GiB memory in use.", False, 1.5),
        ("Including non-PyTorch memory, this process has 0 bytes memory in use.", False, 1.5),
    ],
    ids=["recognised", "in a container", "WSL", "GH200"],
)
def test_this_process_is_found_in_the_drivers_list_or_guessed(processes, is_listed, outside_gib):
    state = gpu_state(message_with(processes), CPU, ranks=1)
    assert state.is_listed == is_listed
    assert state.outside_bytes == outside_gib * GIB
    assert state.others_bytes == (20 - 11 - outside_gib) * GIB


def test_a_message_without_figures_gives_nothing():
    assert gpu_state("CUDA error: out of memory", CPU, ranks=1) is None
    assert not requested_bytes("CUDA error: out of memory")
