"""Against other people's measurements on real GPUs. `pytest -s` prints each error."""

import dataclasses

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.demos import Transformer
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_memsize.inputs.devices import resolve_target
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.memory.analysis.footprint import measure
from lightning_memsize.memory.parallel import distribute
from lightning_memsize.plan.estimator import evaluate
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import Step
from lightning_memsize.rehearsal.rehearse import rehearse
from lightning_memsize.units import MIB

LAYERS = {nn.TransformerEncoderLayer, nn.TransformerDecoderLayer}


def job_for(module, batch, strategy, devices=2, **options):
    target = dataclasses.replace(resolve_target("A100-40GB"), torch_version=(2, 1))
    return Job(module, (batch,), target, parallelism=parallelism_of(strategy, devices), **options)


def error_of(name, estimated, measured):
    error = estimated / measured - 1
    print(f"{name:24} measured {measured / MIB:8,.0f} MiB estimated {estimated / MIB:8,.0f} {error:+.2%}")
    return error


class LanguageModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Transformer(vocab_size=33278, nlayers=32, nhid=4096, ninp=1024, nhead=64)

    def training_step(self, batch):
        inputs, target = batch
        return nn.functional.nll_loss(self.model(inputs, target), target.view(-1))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


@pytest.fixture(scope="module")
def guide_errors():
    """docs/source-pytorch/advanced/model_parallel/fsdp.rst at 7f0c343 of Lightning-AI/pytorch-lightning."""
    with torch.device("meta"):
        module = LanguageModel()
    tokens = torch.zeros(1, 35, dtype=torch.long)
    rows = {
        "DDP": ("ddp", 23_125),
        "NO_SHARD": (FSDPStrategy(auto_wrap_policy=LAYERS, sharding_strategy="NO_SHARD"), 19_296),
        "FULL_SHARD": (FSDPStrategy(auto_wrap_policy=LAYERS), 9_627),
        "SHARD_GRAD_OP": (FSDPStrategy(auto_wrap_policy=LAYERS, sharding_strategy="SHARD_GRAD_OP"), 11_772),
        "CPU offload": (FSDPStrategy(auto_wrap_policy=LAYERS, cpu_offload=True), 2_790),
    }
    errors = {}
    for name, (strategy, measured_mib) in rows.items():
        peak_bytes = evaluate(job_for(module, (tokens, tokens.clone()), strategy)).estimate.peak_bytes
        errors[name] = error_of(name, peak_bytes, measured_mib * MIB)
    return errors


@pytest.mark.slow
def test_lightnings_fsdp_guide(guide_errors):
    recorded = {"DDP": 0, "NO_SHARD": -0.0009, "FULL_SHARD": 0.0032, "SHARD_GRAD_OP": 0.0001, "CPU offload": -0.0176}
    assert guide_errors == pytest.approx(recorded, abs=0.001)


@pytest.mark.parametrize(
    ("name", "measured_bytes", "recorded"), [("Adam", 1_697e6, 0.0104), ("ZeroRedundancyOptimizer", 1_361e6, 0.0255)]
)
def test_torchs_zero_recipe(name, measured_bytes, recorded):
    """recipes_source/zero_redundancy_optimizer.rst at 01c6302 of pytorch/tutorials: one step, before foreach."""

    def optimizer(parameters):
        if name == "Adam":
            return torch.optim.Adam(parameters, foreach=False)
        return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, foreach=False)

    def loss(model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    module = nn.Sequential(*(nn.Linear(2000, 2000, device="meta") for _ in range(20)))
    job = job_for(module, (torch.zeros(20, 2000), torch.zeros(20, 2000)), "ddp", optimizer=optimizer, loss_fn=loss)
    trace = distribute(rehearse(job), job)
    second_step = [index for index, event in enumerate(trace.events) if isinstance(event, Step)][1]
    trace.events = [Step(True, True) if type(event) is Step else event for event in trace.events[:second_step]]
    assert error_of(name, measure(trace, job.target).peak_bytes, measured_bytes) == pytest.approx(recorded, abs=0.001)


@pytest.mark.xfail(raises=AssertionError, reason="the emulated GPU misses it alike; see tests/benchmarks/README.md")
@pytest.mark.slow
def test_reserved_memory_of_a_vision_transformer():
    """logs.md at f6eddcd of rasbt/pytorch-memory-optim."""
    from torchvision import models

    with torch.device("meta"):
        module = models.vit_l_16(num_classes=10)
    blocks = {models.vision_transformer.EncoderBlock}
    job = job_for(
        module,
        (torch.zeros(64, 3, 224, 224), torch.zeros(64, dtype=torch.long)),
        FSDPStrategy(auto_wrap_policy=blocks, activation_checkpointing_policy=blocks),
        devices=4,
        optimizer=torch.optim.Adam,
        loss_fn=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
    )
    assert abs(error_of("ViT-L/16 reserved", evaluate(job).estimate.reserved_bytes, 6.59e9)) < 0.05
