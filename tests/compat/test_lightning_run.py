"""Each test fails when Lightning or torch changes a private name in _compat/lightning_run.py."""

import pytest
import torch
import torchmetrics
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision

from lightning_memsize._compat import lightning_run
from lightning_memsize._compat.torch_tensors import inner_tensors
from tests.monitor.runs import Net, Rows, batches, trainer_with


def test_step_and_accumulation_are_those_that_lightning_logs_by():
    steps = []

    class Watching(Callback):
        def on_train_batch_end(self, trainer, *args):
            if not lightning_run.is_accumulating(trainer):
                steps.append(lightning_run.logger_step(trainer))

    logger = Rows()
    trainer_with(Watching(), logger=logger, log_every_n_steps=1, accumulate_grad_batches=2).fit(Net(), batches(5))
    assert steps == logger.steps("loss") == [0, 1, 2]


def test_store_buckets_and_dtensor():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    store = torch.distributed.FileStore("store", -1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        lightning_run.default_store().set("key", "value")
        assert lightning_run.default_store().get("key") == b"value"
        ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        rebuilt = []
        for _ in range(2):
            ddp(torch.ones(2)).sum().backward()
            rebuilt.append(lightning_run.has_rebuilt_buckets(ddp))
        assert rebuilt == [False, True]
        sharded = distribute_tensor(torch.ones(6), init_device_mesh("cpu", (1,)), [Shard(0)])
        assert [(type(inner), inner.nbytes) for inner in inner_tensors(sharded)] == [(torch.Tensor, 24)]
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("layout", "size_bytes"), [(torch.sparse_coo, 60), (torch.sparse_csr, 68), (torch.sparse_csc, 68)]
)
def test_sparse_tensors_give_their_parts(layout, size_bytes):
    assert sum(part.nbytes for part in inner_tensors(torch.eye(3).to_sparse(layout=layout))) == size_bytes


def test_the_last_batch_of_each_loop():
    seen = []

    class Watching(Callback):
        def on_train_batch_end(self, trainer, *args):
            seen.append(lightning_run.is_last_batch(trainer))

        on_validation_batch_end = on_train_batch_end

    trainer_with(Watching(), num_sanity_val_steps=0).fit(Net(), batches(2), batches(3))
    assert seen == [False, True, False, False, True]


@pytest.mark.filterwarnings("ignore:.*AMP with fp16 is not supported on CPU")
def test_a_precision_by_name_may_have_been_overwritten_and_a_plugin_not():
    assert lightning_run.may_have_asked_for_fp16(trainer_with(precision="16-mixed"))
    assert not lightning_run.may_have_asked_for_fp16(trainer_with(plugins=MixedPrecision("bf16-mixed", "cpu")))
    assert not lightning_run.may_have_asked_for_fp16(trainer_with())


def test_logged_metric_objects_are_found():
    seen = []

    class Logging(Net):
        def on_train_batch_end(self, *args):
            self.total(1.0)
            self.log("total", self.total)
            seen.extend(lightning_run.logged_metrics(self.trainer))

    module = Logging()
    module.total = torchmetrics.SumMetric()
    trainer_with().fit(module, batches(1))
    (metric,) = seen
    assert metric is module.total
