"""Each test fails when a private torch name in _compat/torch_peaks.py stops meaning what we rely on."""

import pytest
import torch

from lightning_memsize._compat import torch_peaks


def test_every_build_with_cuda_has_the_functions():
    assert torch_peaks.can_intercept() == torch.backends.cuda.is_built()


@pytest.mark.cuda
def test_the_functions_read_and_reset_the_allocators_peaks():
    read, reset = torch_peaks.allocator_functions()
    torch.empty(1 << 20, dtype=torch.uint8, device="cuda:0")
    stat = read(0)["allocated_bytes"]["all"]
    assert stat["peak"] >= stat["current"] + (1 << 20)
    reset(0)
    assert read(0)["allocated_bytes"]["all"]["peak"] == stat["current"]


# The patches last, so this takes a process of its own even where there is a GPU.
@pytest.mark.cuda(card="L4")
def test_every_public_reader_and_reset_is_intercepted():
    resets = []

    def on_read(original, index):
        stats = original(index)
        stats["allocated_bytes"]["all"]["peak"] = 123
        stats["reserved_bytes"]["all"]["peak"] = 456
        return stats

    torch.ones(1, device="cuda")
    torch_peaks.intercept(on_read, lambda original, index: resets.append(index))
    for module in (torch.cuda, torch.accelerator):
        if not hasattr(module, "memory_stats"):
            continue
        assert (module.max_memory_allocated(), module.max_memory_reserved()) == (123, 456)
        assert module.memory_stats()["allocated_bytes.all.peak"] == 123
        module.reset_peak_memory_stats()
        assert resets.pop() == 0
    assert " 123 B" in torch.cuda.memory_summary()
