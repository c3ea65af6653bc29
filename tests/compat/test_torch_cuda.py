"""Fails when a private name in _compat/torch_cuda.py stops meaning what we rely on."""

import pytest
import torch

from lightning_memsize._compat.torch_cuda import hide_gpus, release_blas_workspaces
from tests.null_gpu import has_context


def test_the_names_exist():
    assert {"_cached_device_count", "_initialized", "_lazy_init"} <= vars(torch.cuda).keys()
    assert hasattr(torch._C, "_cuda_getDeviceCount") == torch.backends.cuda.is_built()


# The patches last, so these take a process of their own even where there is a GPU.
@pytest.mark.cuda(card="L4")
def test_hidden_gpus_are_counted_and_never_started():
    hide_gpus(3)
    assert (torch.cuda.is_available(), torch.cuda.device_count()) == (True, 3)
    for use in (torch.cuda.init, torch.cuda.synchronize, torch.ones(1).cuda, lambda: torch.ones(1, device="cuda")):
        with pytest.raises(RuntimeError, match="while memory is planned"):
            use()
    assert not has_context()


@pytest.mark.cuda(card="L4")
def test_a_gpu_that_is_in_use_is_taken_for_not_started():
    torch.ones(1, device="cuda")
    free_bytes = torch.cuda.mem_get_info()[0]
    hide_gpus(1)
    assert not torch.cuda.is_initialized()
    torch.cuda.empty_cache()
    assert torch._C._cudart.cudaMemGetInfo(0)[0] == free_bytes
    with pytest.raises(RuntimeError, match="while memory is planned"):
        torch.cuda.current_stream()


@pytest.mark.cuda
@pytest.mark.usefixtures("lasting_workspaces")
def test_cublas_gives_its_workspace_back():
    matrix = torch.ones(64, 64, device="cuda")
    matrix @ matrix
    with_workspace_bytes = torch.cuda.memory_allocated()
    release_blas_workspaces()
    assert torch.cuda.memory_allocated() < with_workspace_bytes
