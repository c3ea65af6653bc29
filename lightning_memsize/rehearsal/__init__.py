"""Runs the user's step on a copy whose tensors have no memory, and records what the real one would allocate."""

from __future__ import annotations

import itertools

import torch

from lightning_memsize.isolation.sandbox import is_rehearsing
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import SETUP, Alloc, Block, Free, GradientReady, Parameter, Phase, Step, Trace

__all__ = ["is_rehearsing", "rehearse", "static_trace"]

_ELEMENT_BYTES = {"16-true": 2, "bf16-true": 2, "64-true": 8}


def rehearse(job: Job) -> Trace:
    """Trace the job on one device. If that fails, the trace says why and holds the static terms."""
    if not job.batches:
        return static_trace(job, "No batch was available, so only weights, gradients and optimizer state are counted.")
    try:
        # Imported here, so that a torch without some private name costs the estimate and not the import.
        from lightning_memsize.rehearsal.attempt import Attempt

        first = Attempt(job)
        first.run()
        if first.misled or (first.branched and not first.trace.failure):
            second = Attempt(job, generous=False).run()
            if not second.failure and (first.misled or _peak(second) > _peak(first.trace)):
                return second
    except Exception as error:
        reason = f"The step could not be traced with torch {torch.__version__}: {type(error).__name__}: {error}."
        return static_trace(job, reason)
    if first.trace.failure is None or first.trained:
        return first.trace
    trace = static_trace(job, first.trace.failure)
    trace.batch_size = first.trace.batch_size
    return trace


def _peak(trace: Trace) -> int:
    changes = (
        event.block.size_bytes * (1 if isinstance(event, Alloc) else -1)
        for event in trace.events
        if isinstance(event, Alloc | Free)
    )
    return max(itertools.accumulate(changes), default=0)


def static_trace(job: Job, reason: str) -> Trace:
    """Weights, gradients and optimizer state: a lower bound for any step that trains every unfrozen weight."""
    try:
        from lightning_memsize.rehearsal.attempt import Attempt

        trace = Attempt(job, static=True).run()
    except Exception as error:
        trace = Trace(failure=str(error))
    if trace.failure:
        trace = _read_off(job)
    trace.failure = reason
    return trace


def _read_off(job: Job) -> Trace:
    """The last resort, with nothing but public attributes of the real module."""
    trace = Trace(
        events=[Phase(SETUP)], modules={name: type(item).__name__ for name, item in job.module.named_modules()}
    )

    def size_of(tensor: torch.Tensor) -> int:
        converted = _ELEMENT_BYTES.get(job.precision) if tensor.is_floating_point() else None
        return tensor.numel() * (converted or tensor.element_size())

    for name, weight in job.module.named_parameters():
        if not torch.nn.parameter.is_lazy(weight) and weight.numel():
            owner, dtype = name.rpartition(".")[0], str(weight.dtype).removeprefix("torch.")
            trace.parameters.append(
                Parameter(name, (owner,), weight.numel(), size_of(weight), dtype, weight.requires_grad)
            )
            trace.events.append(Alloc(Block(size_of(weight), "parameters", owner, name)))
    for name, buffer in job.module.named_buffers():
        if not torch.nn.parameter.is_lazy(buffer) and buffer.numel():
            trace.events.append(Alloc(Block(size_of(buffer), "buffers", name.rpartition(".")[0], name)))
    if job.stage == "fit":
        trace.events += [Step(steady=True, syncs=True), Phase("backward")]
        for parameter in filter(lambda parameter: parameter.trainable, reversed(trace.parameters)):
            gradient = Block(parameter.size_bytes, "gradients", parameter.owners[0], parameter.name)
            trace.events += [Alloc(gradient), GradientReady(parameter, gradient)]
        trace.note("The optimizer's state could not be worked out, and is not counted.")
    return trace
