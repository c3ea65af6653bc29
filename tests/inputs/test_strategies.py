import json
import pickle

import lightning.pytorch as pl
import pytest
import pytorch_lightning
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy, StrategyRegistry
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import powerSGD_hook

from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.records.parallelism import Parallelism
from lightning_memsize.report.sentences import sentence


def gaps_of(parallelism):
    return [sentence(note) for note in parallelism.notes if getattr(note, "is_unmodelled", False)]


@pytest.mark.parametrize(
    ("name", "world_size", "label"),
    [
        ("auto", 1, "single device"),
        ("auto", 8, "DDP x 8"),
        (" DDP ", 1, "DDP x 1"),
        ("ddp_spawn", 2, "DDP x 2"),
        ("fsdp_cpu_offload", 4, "FSDP with offload x 4"),
        ("deepspeed", 4, "DeepSpeed ZeRO-2 x 4"),
        ("deepspeed_stage_3_offload", 4, "DeepSpeed ZeRO-3 with offload x 4"),
    ],
)
def test_labels(name, world_size, label):
    assert parallelism_of(name, world_size).label == label


def test_every_registered_name_is_modelled_or_a_gap():
    for name in StrategyRegistry:
        assert bool(gaps_of(parallelism_of(name, 1))) == ("xla" in name or "tpu" in name), name


def test_the_default_is_one_device():
    assert parallelism_of("auto", 1) == Parallelism()


@pytest.mark.parametrize(
    ("strategy", "error", "message"),
    [
        ("fdsp", ValueError, "one of: auto, .*fsdp"),
        ("single_device", ValueError, "cannot use 2 devices"),
        (DDPStrategy, TypeError, "instance of a Strategy"),
        (None, TypeError, "instance of a Strategy"),
        (ModelParallelStrategy(data_parallel_size=2), ValueError, "tensor_parallel_size=1"),
    ],
)
def test_mistakes_are_named(strategy, error, message):
    with pytest.raises(error, match=message):
        parallelism_of(strategy, 2)


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
def test_objects_of_both_namespaces_are_read_and_left_alone(package):
    ddp = package.strategies.DDPStrategy(gradient_as_bucket_view=True, find_unused_parameters=True)
    fsdp = package.strategies.FSDPStrategy(sharding_strategy="HYBRID_SHARD", device_mesh=(2, 4))
    before = pickle.dumps((ddp, fsdp))
    assert parallelism_of(ddp, 2).gradient_as_bucket_view
    assert parallelism_of(ddp, 2).find_unused_parameters
    assert parallelism_of(fsdp, 8).fsdp.shards == 4
    assert pickle.dumps((ddp, fsdp)) == before


def test_a_generator_of_ignored_parameters_is_not_used_up():
    parameters = nn.Linear(2, 2).parameters()
    parallelism = parallelism_of(FSDPStrategy(ignored_states=parameters), 2)
    assert "Pass a list" in gaps_of(parallelism)[0]
    assert len(list(parameters)) == 2


def test_subclasses_are_trusted_until_they_place_the_model():
    class Quiet(DDPStrategy):
        def teardown(self):
            pass

    class Pipeline(DDPStrategy):
        def configure_ddp(self):
            pass

    class Novel(pl.strategies.ParallelStrategy):
        root_device = barrier = broadcast = reduce = model_to_device = None

    assert not gaps_of(parallelism_of(Quiet(), 2))
    assert "overrides configure_ddp" in gaps_of(parallelism_of(Pipeline(), 2))[0]
    assert "Novel is not modelled" in gaps_of(parallelism_of(Novel(), 2))[0]


def test_a_hook_with_state_is_a_gap():
    assert not gaps_of(parallelism_of(DDPStrategy(ddp_comm_hook=fp16_compress_hook), 2))
    assert "powerSGD_hook" in gaps_of(parallelism_of(DDPStrategy(ddp_comm_hook=powerSGD_hook), 2))[0]


def test_a_deepspeed_config_file_wins_as_it_does_in_lightning(tmp_path, monkeypatch):
    zero = {"stage": 3, "offload_param": {"device": "cpu"}, "reduce_bucket_size": "auto"}
    (tmp_path / "config.json").write_text(json.dumps({"zero_optimization": zero, "bf16": {"enabled": True}}))
    monkeypatch.setenv("PL_DEEPSPEED_CONFIG_PATH", "config.json")
    read = parallelism_of("deepspeed", 2).zero
    assert (read.stage, read.offload_parameters, read.offload_optimizer, read.precision) == (
        3,
        True,
        False,
        "bf16-true",
    )
