"""The last resort, when not even the optimizers can be rehearsed."""

import torch

from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Omission
from lightning_memsize.records.trace import SETUP, Alloc, Block, GradientReady, Parameter, Phase, Step, Trace
from lightning_memsize.rehearsal.ranks.fsdp_units import TRUE_DTYPES


def weights_only(job: Job) -> Trace:
    """Weights and gradients, from nothing but public attributes of the real module."""
    trace = Trace(
        events=[Phase(SETUP)], modules={name: type(item).__name__ for name, item in job.module.named_modules()}
    )

    def size_of(tensor: torch.Tensor) -> int:
        converted = TRUE_DTYPES.get(job.precision) if tensor.is_floating_point() else None
        return tensor.numel() * (converted or tensor.dtype).itemsize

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
        trace.note(Omission("optimizer_state"))
    return trace
