"""action="scale" under the real DeepSpeed, on its CPU accelerator so that the weights have values. Run with -m zoo."""

import importlib
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import DeepSpeedStrategy, deepspeed
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeCallback, estimate
from tests.plan.trainer.runs import Validated, batch_of, dataset, trainer_with, weights

pytestmark = pytest.mark.zoo


class BuiltLate(Validated):
    def configure_model(self):
        """Lightning fills in DeepSpeed's config before planning if this hook exists."""


@pytest.fixture(autouse=True, scope="module")
def on_the_cpu():
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("DS_ACCELERATOR", "cpu")
        patches.setattr(deepspeed, "CUDAAccelerator", CPUAccelerator)
        patches.setattr(deepspeed, "_validate_device_index_selection", lambda devices: None)
        patches.setattr(deepspeed, "argparse", SimpleNamespace(Namespace=lambda device_rank: None))
        # DeepSpeed would otherwise compile an op for reductions through shared memory.
        patches.setattr(importlib.import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None)
        yield
    torch.distributed.destroy_process_group()


def strategy(**sizes):
    config = {"zero_optimization": {"stage": 1, "reduce_bucket_size": 1000}, "zero_allow_untested_optimizer": True}
    return DeepSpeedStrategy(config=config | sizes, process_group_backend="gloo")


@pytest.mark.parametrize(
    ("kind", "sizes", "accumulate", "validates_first"),
    [
        (Validated, {}, 1, False),
        (Validated, {}, 2, False),
        (BuiltLate, {}, 1, False),
        (Validated, {}, 1, True),
        (Validated, {"train_batch_size": 32, "train_micro_batch_size_per_gpu": 32}, 1, False),
    ],
)
def test_scaling_gives_the_weights_of_the_unscaled_run(kind, sizes, accumulate, validates_first):
    def fit(*callbacks):
        trainer = trainer_with(*callbacks, strategy=strategy(**sizes), accumulate_grad_batches=accumulate, max_epochs=2)
        module = kind()
        if validates_first:
            trainer.validate(module, DataLoader(dataset(4), 4), verbose=False)
        trainer.fit(module, DataLoader(dataset(144), 32))
        return module

    needed = estimate(kind(), batch_of(10), strategy=strategy(), accumulate_grad_batches=2).required_bytes
    plain, scaled = fit(), fit(MemSizeCallback(action="scale", budget=needed, verbose=False))
    assert max(scaled.sizes) == 8
    torch.testing.assert_close(weights(scaled), weights(plain), rtol=0, atol=1e-6)
    assert not torch.allclose(weights(plain), weights(kind()), atol=1e-3)
