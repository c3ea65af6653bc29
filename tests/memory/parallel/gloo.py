"""A real gloo group on loopback whose memory the profiler can follow.

The profiler does not see a free on one of gloo's threads, and which thread drops a collective's tensors last is a
race. With one worker thread, a small reduction after each collective proves that the worker has let go.
"""

from datetime import timedelta
from unittest import mock

import lightning.pytorch as pl
import torch
import torch.distributed as dist

Gloo = dist.ProcessGroupGloo
COLLECTIVES = (
    *("allgather", "_allgather_base", "all_gather_single", "allreduce", "broadcast"),
    *("_reduce_scatter_base", "reduce_scatter_single"),
)


class OneWorker(Gloo):
    def __init__(self, store, rank, size, timeout, **_):
        options = Gloo._Options()
        options._devices = [Gloo.create_device(hostname="127.0.0.1")]
        options._threads = 1
        options._timeout = timeout
        super().__init__(store, rank, size, options)


def settle(group, allreduce=dist.ProcessGroup.allreduce):
    """A barrier would not do: it keeps weak references, which put off the destruction of earlier work."""
    allreduce(group, [torch.zeros(1)]).wait()


def settled(collective):
    def call(group, *args, **kwargs):
        work = collective(group, *args, **kwargs)
        settle(group)
        return work

    return call


class Settle(pl.Callback):
    """For DDP's reductions, which start in C++."""

    def on_train_batch_end(self, *args):
        settle(dist.group.WORLD)


def without_broadcast():
    """DDP's start-up broadcast cannot be settled from Python, so a fit that is measured leaves it out."""
    return mock.patch.object(dist, "_broadcast_coalesced", lambda *args: None)


def use_one_worker():
    dist.distributed_c10d.ProcessGroupGloo = OneWorker


def join(path, rank):
    use_one_worker()
    for name in COLLECTIVES:
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, settled(getattr(dist.ProcessGroup, name)))
    store = dist.FileStore(str(path), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
