import pytest
import torch
from lightning.pytorch import Callback

from lightning_memsize._compat import lightning_run as live_run
from lightning_memsize._compat.torch_tensors import inner_tensors
from tests.monitor.runs import Net, Rows, batches, trainer_with


def test_step_and_accumulation_are_those_that_lightning_logs_by():
    steps = []

    class Watching(Callback):
        def on_train_batch_end(self, trainer, *args):
            if not live_run.is_accumulating(trainer):
                steps.append(live_run.logger_step(trainer))

    logger = Rows()
    trainer_with(Watching(), logger=logger, log_every_n_steps=1, accumulate_grad_batches=2).fit(Net(), batches(5))
    assert steps == logger.steps("loss") == [0, 1, 2]


def test_store_buckets_and_dtensor():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        live_run.default_store().set("key", "value")
        assert live_run.default_store().get("key") == b"value"
        ddp, rebuilt = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)), []
        for _ in range(2):
            ddp(torch.ones(2)).sum().backward()
            rebuilt.append(live_run.has_rebuilt_buckets(ddp))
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
            seen.append(live_run.is_last_batch(trainer))

        on_validation_batch_end = on_train_batch_end

    trainer_with(Watching(), num_sanity_val_steps=0).fit(Net(), batches(2), batches(3))
    assert seen == [False, True, False, False, True]
