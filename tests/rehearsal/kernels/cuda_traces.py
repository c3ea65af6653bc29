"""Rehearse a function of some weights for a GPU, and read the trace."""

import dataclasses

import torch

from lightning_memsize.inputs.devices import resolve_target
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import Alloc, Free, Phase, Step
from lightning_memsize.rehearsal.rehearse import rehearse


def weights(*shapes, dtype=torch.float32):
    return torch.nn.ParameterList(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)


def trace_of(model, loss, batch=(), *, gpu="A100-80GB", version=(2, 13), optimizer=torch.optim.SGD, **options):
    """`loss(model)`, or `loss(model, *batch)`, may return a tensor of any shape."""
    target = dataclasses.replace(resolve_target(gpu), torch_version=version)

    def loss_fn(model, batch):
        return loss(model, *batch).sum()

    trace = rehearse(Job(model, (batch,), target, optimizer=optimizer, loss_fn=loss_fn, **options))
    assert trace.failure is None, trace.failure
    return trace


def last_step(trace):
    return trace.events[max(index for index, event in enumerate(trace.events) if isinstance(event, Step)) :]


def made_by(trace, op):
    """The sizes that one op's calls allocate in the last step, in order."""
    return [event.block.size_bytes for event in last_step(trace) if isinstance(event, Alloc) and event.block.name == op]


def temporaries(trace, op):
    """Of those, the kernel's own: they have no shape."""
    blocks = [event.block for event in last_step(trace) if isinstance(event, Alloc)]
    return [block.size_bytes for block in blocks if block.name == op and not block.dtype]


def saved(trace):
    """What the last forward pass leaves alive for backward, scalars apart."""
    alive = {}
    for event in last_step(trace):
        if isinstance(event, Phase) and event.name == "backward":
            break
        if isinstance(event, Alloc) and event.block.category == "activations" and event.block.size_bytes > 16:
            alive[event.block] = None
        elif isinstance(event, Free):
            alive.pop(event.block, None)
    return list(alive)


def saved_bytes(trace):
    return sum(block.size_bytes for block in saved(trace))
