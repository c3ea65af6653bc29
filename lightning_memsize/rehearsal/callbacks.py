"""What the Trainer's other callbacks add. They are not rehearsed, as most exist for their side effects."""

import itertools

import torch

from lightning_memsize._compat.classes import is_a, package_name
from lightning_memsize._compat.lightning_steps import averaged_copy
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Omission
from lightning_memsize.records.trace import Alloc, Block, Trace
from lightning_memsize.tracing.context import Context

_FAMILIAR_PACKAGES = ("lightning", "pytorch_lightning", "lightning_memsize")
_HOOKS_THAT_MAY_ALLOCATE = ("on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_batch_end")


def count_callbacks(job: Job, context: Context, trace: Trace) -> None:
    own = {id(tensor) for tensor in itertools.chain(job.module.parameters(), job.module.buffers())}
    unseen = []
    for callback in job.loop.callbacks if job.loop else ():
        name = type(callback).__name__
        held = [value for value in vars(callback).values() if isinstance(value, torch.nn.Module)]
        averaged = averaged_copy(callback)
        if averaged and averaged[1] is not None and averaged[1].type != job.target.kind:
            continue
        with context.paused():
            sizes = {
                id(tensor): tensor.numel() * tensor.element_size()
                for module in held
                for tensor in itertools.chain(module.parameters(), module.buffers())
                if id(tensor) not in own
            }
        context.ledger.events.extend(Alloc(Block(size, "buffers", name=name)) for size in sizes.values() if size)
        if sizes:
            trace.note(f"The model that {name} keeps is counted under buffers.")
        elif is_a(callback, "BaseFinetuning"):
            trace.note(Omission("unfreezing", name))
        elif is_a(callback, "GradientAccumulationScheduler"):
            trace.note(Omission("later_accumulation", name))
        elif averaged is None and is_a(callback, "WeightAveraging", "StochasticWeightAveraging"):
            trace.note(Omission("averaged_model", name))
        elif package_name(callback) not in _FAMILIAR_PACKAGES and _may_allocate(callback):
            unseen.append(name)
    if unseen:
        trace.note(Omission("callbacks", ", ".join(unseen)))


def _may_allocate(callback: object) -> bool:
    hooks = (getattr(type(callback), name) for name in _HOOKS_THAT_MAY_ALLOCATE)
    return any(hook.__module__.partition(".")[0] not in _FAMILIAR_PACKAGES for hook in hooks)
