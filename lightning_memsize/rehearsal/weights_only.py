"""The trace of last resort, for a job of which not even the optimizers can be rehearsed."""

import torch

from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Omission
from lightning_memsize.records.trace import SETUP, Alloc, Block, GradientReady, Parameter, Phase, Step, Trace
from lightning_memsize.rehearsal.ranks.fsdp_units import TRUE_DTYPES


def weights_only(job: Job) -> Trace:
    """Return a trace of the weights, buffers and gradients, from nothing but public attributes of the real module."""
    class_names = {name: type(module).__name__ for name, module in job.module.named_modules()}
    trace = Trace(events=[Phase(SETUP)], modules=class_names)
    for name, weight in job.module.named_parameters():
        if _has_elements(weight):
            owner = _owner_of(name)
            size_bytes = _bytes_in_precision(weight, job.precision)
            dtype = str(weight.dtype).removeprefix("torch.")
            trace.parameters.append(Parameter(name, (owner,), weight.numel(), size_bytes, dtype, weight.requires_grad))
            trace.events.append(Alloc(Block(size_bytes, "parameters", owner, name)))
    for name, buffer in job.module.named_buffers():
        if _has_elements(buffer):
            size_bytes = _bytes_in_precision(buffer, job.precision)
            trace.events.append(Alloc(Block(size_bytes, "buffers", _owner_of(name), name)))
    if job.stage == "fit":
        _add_gradients(trace)
        trace.note(Omission("optimizer_state"))
    return trace


def _add_gradients(trace: Trace) -> None:
    """Add a step that makes a gradient for each trainable weight, from the last to the first as backward does."""
    trace.events += [Step(steady=True, syncs=True), Phase("backward")]
    for parameter in reversed(trace.parameters):
        if parameter.trainable:
            gradient = Block(parameter.size_bytes, "gradients", parameter.owners[0], parameter.name)
            trace.events += [Alloc(gradient), GradientReady(parameter, gradient)]


def _has_elements(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and tensor.numel() > 0


def _owner_of(tensor_name: str) -> str:
    """Return the name of the module that holds the weight or buffer with this qualified name."""
    return tensor_name.rpartition(".")[0]


def _bytes_in_precision(tensor: torch.Tensor, precision: str) -> int:
    """Return a tensor's size once Lightning has converted the module to this precision."""
    dtype = tensor.dtype
    if tensor.is_floating_point():
        dtype = TRUE_DTYPES.get(precision, dtype)
    return tensor.numel() * dtype.itemsize
