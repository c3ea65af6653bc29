"""What a GPU of this machine has, beyond what its driver and the environment say at first sight."""

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeCallback, estimate
from lightning_memsize.calibration import NCCL_BYTES, NCCL_GROUP_BYTES, NCCL_GROWTH_BYTES
from lightning_memsize.inputs import live_gpu
from lightning_memsize.inputs.devices import resolve_target
from lightning_memsize.inputs.host_memory import HostMemory
from lightning_memsize.memory.allocator.settings import parse_settings
from lightning_memsize.monitor import window
from lightning_memsize.units import GIB, MIB
from tests.null_gpu.one_rank import OneRank
from tests.plan.trainer.runs import Net, batch_of, dataset, trainer_with


@pytest.mark.cuda
def test_a_setting_that_comes_after_cuda_has_started_is_not_believed(monkeypatch):
    torch.ones(1, device="cuda")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    target = resolve_target("cuda")
    assert not parse_settings(target.allocator_config).expandable_segments
    assert any("restart" in note for note in target.notes)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_setting_that_torch_was_given_directly_is_followed():
    torch.ones(1, device="cuda")
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    torch.cuda.memory._set_allocator_settings("max_split_size_mb:64")
    settings = parse_settings(resolve_target("cuda").allocator_config)
    assert settings.expandable_segments and settings.max_split_bytes == 64 * MIB


@pytest.mark.cuda(card="L4")
def test_the_page_cache_is_free_on_a_gpu_that_uses_the_hosts_memory(monkeypatch):
    class Integrated:
        is_integrated = 1

        def __getattr__(self, name, properties=torch.cuda.get_device_properties(0)):  # noqa: B008
            return getattr(properties, name)

    total_bytes = torch.cuda.mem_get_info()[1]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: Integrated())
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (MIB, total_bytes))
    monkeypatch.setattr(live_gpu, "host_memory", lambda: HostMemory(total_bytes, 10 * GIB))
    callback = MemSizeCallback(action="raise", verbose=False)
    trainer_with(callback, accelerator="cuda", devices=1).fit(Net(), DataLoader(dataset(), 8, num_workers=1))
    assert callback.estimate.fits and callback.estimate.budget_bytes == pytest.approx(10 * GIB, rel=0.01)
    assert callback.estimate.overhead["loaders"] == callback.estimate.host["loaders"]


@pytest.mark.cuda
def test_weights_on_the_gpu_count_once_under_an_allocator_that_lists_no_blocks(monkeypatch):
    model = torch.nn.Linear(4096, 4096, device="cuda")
    _other = torch.empty(32 * MIB, dtype=torch.uint8, device="cuda")
    native = estimate(model, (2, 4096), device="cuda", stage="predict")
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    result = estimate(model, (2, 4096), device="cuda", stage="predict")
    assert result.peak_bytes == pytest.approx(native.peak_bytes, rel=0.01)


STRATEGIES = {
    "hybrid": (lambda: FSDPStrategy(sharding_strategy="HYBRID_SHARD", device_mesh=(2, 2)), 2),
    "ddp": (DDPStrategy, 0),
}


@pytest.mark.cuda(count=4)
@pytest.mark.parametrize("name", STRATEGIES)
def test_room_is_kept_for_what_nccl_and_the_context_have_yet_to_take(name, monkeypatch):
    for wait in ("_WAIT_SECONDS", "_LAST_WAIT_SECONDS"):
        monkeypatch.setattr(window, wait, 0)
    make_strategy, later_groups = STRATEGIES[name]
    named = estimate(Net(), batch_of(8), device="L4", strategy=make_strategy(), devices=4)
    assert named.overhead["nccl"] == NCCL_BYTES + later_groups * NCCL_GROUP_BYTES

    callback = MemSizeCallback(verbose=False)
    options = {"strategy": make_strategy(), "devices": 4, "plugins": [OneRank(4)], "max_steps": 1}
    trainer_with(callback, accelerator="cuda", **options).fit(Net(), DataLoader(dataset(), 8))
    assert callback.estimate.overhead["nccl"] == NCCL_GROWTH_BYTES + later_groups * NCCL_GROUP_BYTES
    assert callback.estimate.overhead["context"] == 256 * MIB


@pytest.mark.cuda(card="L4")
def test_a_budget_that_leaves_room_for_the_context_is_not_charged_for_it():
    assert "context" in estimate(Net(), batch_of(8), device="cuda").overhead
    assert "context" not in estimate(Net(), batch_of(8), device="cuda", budget="100MiB").overhead
