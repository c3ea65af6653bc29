"""What has no real run to compare with on a CPU, and what must never be said to fit."""

import copy
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecision, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy, wrap
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_memsize import MemSizeWarning, estimate
from lightning_memsize.inputs.devices import resolve_target
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.memory.analysis.host import host_needs
from lightning_memsize.memory.parallel import distribute
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import Alloc, Free
from lightning_memsize.rehearsal.rehearse import rehearse
from tests.memory.parallel.scenarios import Layer, Model, Net, Talkative

BATCH = torch.randn(8, 64)
NUMEL = sum(parameter.numel() for parameter in Model().parameters())
STATES = ("parameters", "gradients", "optimizer_state")


def on_gpus(module, strategy, devices=8, batch=BATCH, **options):
    return estimate(module, batch, device="A100-80GB", strategy=strategy, devices=devices, **options)


def fsdp2(devices=8):
    return ModelParallelStrategy(data_parallel_size=devices, tensor_parallel_size=1)


def job_of(module, strategy, **options):
    return Job(module, (BATCH,), resolve_target("A100-80GB"), parallelism=parallelism_of(strategy, 8), **options)


def lasting_bytes(trace, categories=STATES):
    alive = set()
    for event in trace.events:
        if isinstance(event, Alloc):
            assert event.block not in alive
            alive.add(event.block)
        elif isinstance(event, Free):
            alive.remove(event.block)
    return sum(block.size_bytes for block in alive if block.category in categories)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_3", fsdp2()])
@pytest.mark.parametrize("stage", ["fit", "predict"])
def test_distribute_leaves_its_input_alone_and_frees_only_what_it_allocated(strategy, stage):
    shard = {} if isinstance(strategy, ModelParallelStrategy) else None
    job = job_of(Model(shard=shard), strategy, stage=stage, accumulate_grad_batches=2)
    single = rehearse(job)
    before = repr(single)
    trace = distribute(single, job)
    assert trace.failure is None and not any(getattr(note, "is_unmodelled", False) for note in trace.notes)
    assert lasting_bytes(trace) > 0
    assert repr(single) == before


@pytest.mark.parametrize(("strategy", "shard"), [(FSDPStrategy(auto_wrap_policy={Layer}), None), (fsdp2(), {})])
def test_a_step_that_cannot_be_traced_still_has_sharded_static_terms(strategy, shard):
    job = job_of(Model(shard=shard), strategy, precision="bf16-mixed")
    trace = distribute(rehearse(replace(job, batches=())), job)
    assert lasting_bytes(trace) == pytest.approx(16 * NUMEL / 8, rel=0.01)


def test_a_failed_validation_step_keeps_the_training_figures():
    class Broken(Model):
        def validation_step(self, batch, index):
            raise KeyError("label")

    strategy = FSDPStrategy(auto_wrap_policy={Layer})
    broken = on_gpus(Broken(), strategy)
    assert broken.fits is None and any("validation step could not be traced" in note for note in broken.notes)
    assert broken.phases["backward"] == on_gpus(Model(), strategy).phases["backward"]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_mixed_precision_keeps_full_precision_shards(precision):
    job = job_of(Model(), FSDPStrategy(auto_wrap_policy={Layer}), precision=precision)
    assert lasting_bytes(distribute(rehearse(job), job)) == pytest.approx(16 * NUMEL / 8, rel=0.001)


@pytest.mark.parametrize(
    ("strategy", "shard"),
    [
        (FSDPStrategy(auto_wrap_policy={Layer}, cpu_offload=True), None),
        (fsdp2(), {"offload_policy": CPUOffloadPolicy()}),
    ],
)
def test_offloading_leaves_no_model_state_on_the_gpu(strategy, shard):
    job = job_of(Model(shard=shard), strategy)
    trace = distribute(rehearse(job), job)
    assert lasting_bytes(trace, (*STATES, "communication")) == 0
    assert host_needs(rehearse(job), job).terms["offloaded"] == pytest.approx(16 * NUMEL / 8, rel=0.001)


def test_the_fullest_rank_is_the_one_that_holds_the_trainable_weights():
    module = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8))).requires_grad_(False)
    module[-1].requires_grad_(True)
    job = job_of(module, "fsdp")
    trace = distribute(rehearse(job), job)
    assert lasting_bytes(trace, ["optimizer_state"]) == 8 * (64 * 64 + 64)


@pytest.mark.slow
def test_ways_to_ask_for_the_same_units_agree():
    class ByHand(Model):
        def configure_model(self):
            self.net.layers = nn.Sequential(*map(wrap, self.net.layers))
            self.net = wrap(self.net)

    expected = on_gpus(Model(), FSDPStrategy(auto_wrap_policy={Layer})).peak_bytes
    policy = CustomPolicy(lambda module: isinstance(module, Layer))
    assert on_gpus(Model(), FSDPStrategy(auto_wrap_policy=policy)).peak_bytes == expected
    assert on_gpus(ByHand(), "fsdp").peak_bytes == pytest.approx(expected, rel=0.01)
    assert on_gpus(Model(), "fsdp").peak_bytes > expected


@pytest.mark.parametrize(("strategy", "shard"), [(FSDPStrategy(auto_wrap_policy={Layer}), None), (fsdp2(), {})])
def test_a_model_built_on_meta_in_configure_model_is_brought_over(strategy, shard):
    class Late(Model):
        def configure_model(self):
            with torch.device("meta"):
                self.net = Net()
            super().configure_model()

    late, early = (on_gpus(cls(shard=shard), strategy, precision="bf16-mixed") for cls in (Late, Model))
    assert (late.method, late.breakdown) == ("traced", early.breakdown)


def test_ignored_modules_stay_whole():
    module = Model()
    job = job_of(module, FSDPStrategy(ignored_modules=[module.net.head]))
    head = sum(parameter.numel() for parameter in module.net.head.parameters())
    trace = distribute(rehearse(job), job)
    assert lasting_bytes(trace) == pytest.approx(16 * (head + (NUMEL - head) / 8), rel=0.001)


def test_batch_norm_and_tied_weights_under_mixed_precision():
    module = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64))
    module[2].weight = module[0].weight
    state = copy.deepcopy(module.state_dict())
    job = job_of(module, FSDPStrategy(auto_wrap_policy={Layer}, mixed_precision=MixedPrecision(torch.bfloat16)))
    trace = rehearse(job)
    assert trace.failure is None
    assert {parameter.name: parameter.dtype for parameter in trace.parameters} == {
        **dict.fromkeys(["0.weight", "0.bias", "2.bias"], "bfloat16"),
        **dict.fromkeys(["1.weight", "1.bias"], "float32"),
    }
    torch.testing.assert_close(module.state_dict(), state)


class TensorParallel(Model):
    def configure_model(self):
        for layer in self.net.layers:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(layer, self.device_mesh["tensor_parallel"], plan)
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


class Pipelined(Model):
    def training_step(self, batch, index):
        dist.send(batch, dst=1)
        return self(batch)


class Unsynced(Model):
    def training_step(self, batch, index):
        self.net.set_requires_gradient_sync(False)
        return self(batch)


@pytest.mark.parametrize(
    ("module", "strategy", "gap"),
    [
        (Pipelined(), "ddp", "pipeline parallelism"),
        (Unsynced(shard={}), fsdp2(), "set_requires_gradient_sync"),
        (Model(), fsdp2(), "No call of fully_shard"),
        (Model(), "xla", "not modelled"),
    ],
)
def test_what_is_not_modelled_never_fits(module, strategy, gap):
    with pytest.warns(MemSizeWarning, match=gap):
        result = on_gpus(module, strategy)
    assert (result.fits, result.method) == (None, "partial")
    assert not any("could not be traced" in note for note in result.notes)
    assert "more or less" in " ".join(str(result).split())


@pytest.mark.slow
def test_tensor_parallelism_divides_the_weights():
    whole = on_gpus(TensorParallel(), ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1), devices=2)
    split = on_gpus(TensorParallel(), ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=4))
    assert split.fits
    assert split.breakdown["parameters"] < whole.breakdown["parameters"]


def test_a_tensor_parallel_size_of_one_splits_nothing():
    assert on_gpus(TensorParallel(), fsdp2()).fits


def test_synchronised_batch_norm_costs_what_a_plain_one_does():
    plain, synced = (nn.Sequential(nn.Linear(64, 64), norm(64)) for norm in (nn.BatchNorm1d, nn.SyncBatchNorm))
    result = on_gpus(synced, "ddp")
    assert (result.method, result.peak_bytes) == ("traced", on_gpus(plain, "ddp").peak_bytes)


def test_ddp_rebuilds_its_buckets_in_forward():
    assert on_gpus(Model(), "ddp").timeline[0].phase == "forward"


def test_collectives_have_the_planned_size_and_leave_no_group_behind():
    excepthook, all_reduce = sys.excepthook, vars(dist.ProcessGroup)["allreduce"]
    few, many = (on_gpus(Talkative(), "ddp", devices, torch.randn(256, 64)) for devices in (2, 16))
    assert few.method == many.method == "traced"
    assert many.peak_bytes - few.peak_bytes > 4 * (16 * 256) ** 2
    assert not dist.is_initialized()
    assert (sys.excepthook, vars(dist.ProcessGroup)["allreduce"]) == (excepthook, all_reduce)
