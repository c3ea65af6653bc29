"""Each test fails when a private name that micro-batches rely on stops meaning what it does today."""

import functools
import weakref

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from lightning_memsize._compat import autograd_graph, lightning_steps, metrics, ranks_live, torch_tensors
from lightning_memsize._compat.lightning_loaders import declared_batch_size
from tests.plan.trainer.runs import Net, dataset, trainer_with


def test_a_graph_lets_go_of_what_it_saved():
    weight = torch.ones(3, requires_grad=True)
    hidden = weight * 2
    storage, loss = weakref.ref(hidden.untyped_storage()), hidden.sin().sum()
    del hidden
    assert storage() is not None
    assert autograd_graph.release_graph(loss) == {weight} and storage() is None
    with pytest.raises(RuntimeError, match="was freed"):
        loss.backward()


@pytest.mark.parametrize("edit", [lambda loss: loss.mul_(2), lambda loss: loss.register_hook(abs)])
def test_an_edited_loss_shows(edit):
    loss = torch.ones((), requires_grad=True) * 1
    assert not autograd_graph.has_been_edited(loss)
    edit(loss)
    assert autograd_graph.has_been_edited(loss)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_weight_s_hooks_show(register):
    weight = torch.ones(3, requires_grad=True)
    with getattr(weight, register)(abs):
        assert autograd_graph.has_gradient_hooks(weight)
    assert not autograd_graph.has_gradient_hooks(weight)


def test_versions_and_flat_copies():
    first, second = torch.ones(2, 2), torch.zeros(())
    before, flat = torch_tensors.version_of(first), torch_tensors.flat_copy([first, second])
    first.add_(1)
    assert torch_tensors.version_of(first) == before + 1 and flat.tolist() == [1, 1, 1, 1, 0]


def test_lightning_logs_a_metric_s_step_value():
    class Logging(Net):
        def training_step(self, batch):
            assert self.total(torch.tensor(2.0)) == metrics.step_value_of(self.total) == 2
            with metrics.with_step_value(self.total, torch.tensor(7.0)):
                self.log("total", self.total)
            return self.loss(batch)

    module, trainer = Logging(), trainer_with()
    module.total = torchmetrics.SumMetric()
    trainer.fit(module, DataLoader(dataset(), 32))
    assert trainer.callback_metrics["total"] == 7


def test_a_local_metric_asks_no_other_rank():
    metric = torchmetrics.SumMetric(dist_sync_fn=pytest.fail, distributed_available_fn=lambda: True)
    metric.update(1)
    metrics.local_and_empty(metric).update(2)
    assert metric.compute() == 2


def test_hooks_are_called_through_two_functions_and_a_loop_knows_its_batch_size(monkeypatch):
    called, sizes = [], []

    def record(call, trainer, hook, *args, **kwargs):
        called.append(hook)
        if hook == "on_after_backward":
            sizes.append(declared_batch_size(trainer.fit_loop))
        return call(trainer, hook, *args, **kwargs)

    for owner, name in lightning_steps.hook_callers(pl):
        monkeypatch.setattr(owner, name, functools.partial(record, getattr(owner, name)))
    trainer_with().fit(Net(), DataLoader(dataset(), 64))
    assert called.count("on_before_backward") == 2 and sizes == [64, 64]


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_collectives_are_counted(one_rank):
    before = ranks_live.collectives_so_far()
    dist.all_reduce(torch.ones(1))
    assert ranks_live.collectives_so_far() == before + 1


def test_what_ddp_is_doing_can_be_read(one_rank):
    module = nn.Linear(2, 2)
    module.bias.requires_grad_(False)
    ddp = DistributedDataParallel(module, static_graph=True)
    assert ranks_live.reduced_weights(ddp) == [module.weight] and ranks_live.is_timing_its_graph(ddp)
    assert torch.equal(getattr(*ranks_live.inner_forward(ddp))(torch.ones(2)), module(torch.ones(2)))
    ddp(torch.ones(2)).sum().backward()
    assert not ranks_live.is_timing_its_graph(ddp)
    ranks_live.check_reduced(ddp)


def test_a_reduction_that_has_not_ended_shows(one_rank):
    ddp = DistributedDataParallel(nn.Linear(2, 2))
    ddp(torch.ones(2))
    ddp.module.bias.sum().backward()
    with pytest.raises(RuntimeError, match="finished reduction"):
        ranks_live.check_reduced(ddp)


def test_fsdp2_knows_its_root(one_rank):
    module, mesh = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), init_device_mesh("cpu", (1,))
    for part in (module[0], module):
        fully_shard(part, mesh=mesh)
    module(torch.ones(2))
    assert ranks_live.is_fsdp_root(module) and not ranks_live.is_fsdp_root(module[0])
