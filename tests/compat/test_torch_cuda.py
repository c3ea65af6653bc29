"""Each test fails when torch changes a private name in _compat/torch_cuda.py."""

from types import SimpleNamespace

import pytest
import torch

from lightning_memsize._compat import torch_cuda
from lightning_memsize._compat.torch_cuda import release_blas_workspaces
from tests.null_gpu import has_context


def test_the_names_exist():
    assert {"_cached_device_count", "_initialized", "_lazy_init"} <= vars(torch.cuda).keys()
    assert hasattr(torch._C, "_cuda_getDeviceCount") == torch.backends.cuda.is_built()


# The patches last, so these take a process of their own even where there is a GPU.
@pytest.mark.cuda(card="L4")
def test_hidden_gpus_are_counted_and_never_started():
    torch_cuda.hide_gpus(3)
    assert (torch.cuda.is_available(), torch.cuda.device_count()) == (True, 3)
    for use in (torch.cuda.init, torch.cuda.synchronize, torch.ones(1).cuda, lambda: torch.ones(1, device="cuda")):
        with pytest.raises(RuntimeError, match="while memory is planned"):
            use()
    assert not has_context()


@pytest.mark.cuda(card="L4")
def test_a_gpu_that_is_in_use_is_taken_for_not_started():
    torch.ones(1, device="cuda")
    free_bytes = torch.cuda.mem_get_info()[0]
    torch_cuda.hide_gpus(1)
    assert not torch.cuda.is_initialized()
    torch.cuda.empty_cache()
    assert torch._C._cudart.cudaMemGetInfo(0)[0] == free_bytes
    with pytest.raises(RuntimeError, match="while memory is planned"):
        torch.cuda.current_stream()


def test_the_methods_that_call_the_driver_exist():
    for cls, names in torch_cuda._METHODS_THAT_CALL_THE_DRIVER.items():
        assert set(names) <= set(dir(cls))
    assert hasattr(torch.cuda.Stream, "query")
    assert hasattr(torch.cuda.Event, "query")


def test_gpus_are_described_without_a_driver():
    properties = SimpleNamespace(name="planned", major=8, minor=9)
    was_initialized = torch.cuda.is_initialized()
    count_before = torch.cuda.device_count()
    with torch_cuda.without_driver(properties, count=3):
        assert (torch.cuda.is_available(), torch.cuda.device_count()) == (True, 3)
        assert torch.cuda.get_device_properties(2) is properties
        assert (torch.cuda.get_device_name(), torch.cuda.get_device_capability()) == ("planned", (8, 9))
        torch.cuda.set_device(1)
        with torch.cuda.device(2):
            torch.cuda.synchronize()
            assert torch.cuda.current_device() == 0
    assert (torch.cuda.is_initialized(), torch.cuda.device_count()) == (was_initialized, count_before)


@pytest.mark.cuda
@pytest.mark.usefixtures("lasting_workspaces")
def test_cublas_gives_its_workspace_back():
    matrix = torch.ones(64, 64, device="cuda")
    matrix @ matrix
    with_workspace_bytes = torch.cuda.memory_allocated()
    release_blas_workspaces()
    assert torch.cuda.memory_allocated() < with_workspace_bytes
