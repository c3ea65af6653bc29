"""What a run takes from the host, against what the system reports."""

import os
import subprocess
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import psutil
import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch.utils.data import DataLoader, Dataset

from lightning_memsize import MemSizeCallback, MemSizeWarning, estimate, is_rehearsing
from lightning_memsize.inputs import devices
from lightning_memsize.inputs.host_memory import HostMemory
from tests.whole_run.cases import Base, Deep, Run, samples

MIB = 2**20
STATE = ("parameters", "gradients", "optimizer_state")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class Clips(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.ones(8192, 16)


class Waits(Base):
    """Records the shared memory that its process has open, once the workers are ahead."""

    shared_bytes = 0

    def on_train_batch_start(self, x, index):
        if not is_rehearsing() and index == 1:
            time.sleep(2)
            parts = psutil.Process().children()
            files = (path for each in (psutil.Process(), *parts) for path in Path(f"/proc/{each.pid}/fd").iterdir())
            opened = {path.stat().st_ino: path.stat().st_size for path in files if "/dev/shm" in str(path.resolve())}
            self.shared_bytes = sum(opened.values())


def prefetching():
    loader = DataLoader(Clips(), 2, num_workers=2, prefetch_factor=3, multiprocessing_context="fork")
    return Run(Waits(16), loader, options={"max_epochs": 1})


@pytest.mark.slow
def test_prefetched_batches_count_towards_a_cpu_verdict_and_against_shared_memory(monkeypatch):
    monkeypatch.setattr(devices, "shared_memory_bytes", lambda: 4 * MIB)
    run, callback = prefetching(), MemSizeCallback(verbose=False)
    with pytest.warns(MemSizeWarning, match=r"will fill /dev/shm: they need 7.00 MiB and it has 4.00 MiB"):
        run.start(callback)
    result = callback.estimate
    assert run.module.shared_bytes == pytest.approx(7 * MIB, 0.01)
    assert result.overhead["loaders"] == result.host["loaders"] >= 6 * MIB
    assert result.fits is None and result.report().startswith("Cannot tell: /dev/shm is too small.")


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_buffer_of_a_checkpoint_is_as_large_as_its_file(weights_only, tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, save_weights_only=weights_only)
    callback = MemSizeCallback(verbose=False)
    Run(Deep(), samples(2), options={"callbacks": [saver]}).start(callback, enable_checkpointing=True, max_epochs=1)
    result, file_bytes = callback.estimate, Path(saver.best_model_path).stat().st_size
    assert result.host["checkpoint"] == pytest.approx(file_bytes, 0.01)
    assert result.required_bytes >= file_bytes + sum(result.breakdown[name] for name in STATE)


@pytest.mark.cuda
def test_a_gpu_run_is_warned_when_the_host_will_run_out(monkeypatch):
    class Predicts(Base):
        def predict_step(self, x, index):
            return self.backbone(x)

    monkeypatch.setattr(devices, "host_memory", lambda: HostMemory(64 * MIB, 16 * MIB))
    callback = MemSizeCallback(verbose=False)
    with pytest.warns(MemSizeWarning, match="The host will run out of memory: the run needs 20.0 MiB"):
        trainer = Run(Predicts(), samples(40), stage="predict").start(callback, accelerator="cuda", devices=1)
    assert callback.estimate.host == {"collected": sum(each.nbytes for each in trainer.predict_loop.predictions)}
    assert callback.estimate.fits is None


def test_offloaded_state_is_a_ranks_share_of_weights_gradients_and_moments():
    module, strategy = Deep(), FSDPStrategy(cpu_offload=True, auto_wrap_policy={torch.nn.Linear})
    result = estimate(module, torch.randn(8, 16), device="L4", strategy=strategy, devices=4)
    assert result.host["offloaded"] == pytest.approx(sum(weight.nbytes for weight in module.parameters()), 0.01)


@pytest.mark.slow
def test_ulimit_v_is_the_budget():
    script = """
import resource, psutil, torch
from lightning_memsize import estimate
estimate(torch.nn.Linear(2, 2), (2, 2))
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (600 << 20),) * 2)
result = estimate(torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(30)), torch.nn.Linear(8, 8)), (2, 8))
print(result.method, result.budget_bytes >> 20)
"""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    method, budget_mib = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment).split()
    assert method == "traced" and 500 < int(budget_mib) <= 600
