import importlib

import pytest
import torch.distributed as dist


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def package(request):
    """Each of the two packages that Lightning comes in."""
    return importlib.import_module(request.param)


@pytest.fixture
def one_rank():
    """A real default process group, with this process as its only rank."""
    dist.init_process_group("gloo", store=dist.FileStore("store", -1), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
