"""What the CPU allocator really did. This file shares no code with the package."""

import gc
from contextlib import contextmanager
from types import SimpleNamespace

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


@contextmanager
def allocator_peak():
    """Yields an object whose `bytes` is afterwards the peak of the tensor memory allocated inside the block."""
    result = SimpleNamespace(bytes=0)
    gc.collect()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield result
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    level = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        level += event.nbytes()
        result.bytes = max(result.bytes, level)


def fresh(batch):
    """A newly allocated copy, as a DataLoader would collate one for each step."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, batch)


def loader_of(batch, length, copy=fresh):
    return DataLoader(range(length), batch_size=None, collate_fn=lambda _: copy(batch))


def fit_peak(make_module, batch, *, steps=3, validate=False, copy=fresh, **options):
    """Peak tensor bytes of building the module and running `steps` optimizer steps of a real `Trainer.fit`."""
    train = loader_of(batch, steps * options.get("accumulate_grad_batches", 1), copy)
    trainer = pl.Trainer(**{**QUIET, "max_epochs": 1, "limit_val_batches": 2 if validate else 0, **options})
    with allocator_peak() as peak:
        trainer.fit(make_module(), train, loader_of(batch, 2, copy) if validate else None)
    return peak.bytes
