"""Making a job's changes to the script's own model and optimizers, in the fork that rehearses them."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from lightning.fabric.plugins import HalfPrecision, MixedPrecision, Precision
from torch import nn

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import ignore, patch
from lightning_memsize.cli.script.own_loop.start import LoopStart
from lightning_memsize.inputs.batches import tensors_in
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Omission
from lightning_memsize.records.trace import Trace
from lightning_memsize.rehearsal.attempt import Parts
from lightning_memsize.rehearsal.edits import edit_module, edit_optimizer
from lightning_memsize.rehearsal.loops.containers import squash
from lightning_memsize.rehearsal.placing import forget_weights, materialise
from lightning_memsize.rehearsal.ranks.fsdp_units import UNITS
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.hollow import is_hollow

# Phase and EmptyCache.
_OPENING_EVENTS = 2


def prepare(
    stop: LoopStart, job: Job, optimizers: list[Any], trace: Trace, context: TraceContext, parts: Parts
) -> None:
    root, is_changed = stop.root, job.precision != stop.precision or not job.parallelism.keeps_weights_whole
    if job.target.kind == "cpu":
        state = tensors_in([list(each.state.values()) for each in optimizers])
        for tensor in (*root.parameters(), *root.buffers(), *state):
            _count_on_the_host(tensor, context)
    if job.precision != stop.precision:
        _set_precision(stop, job)
    edit_module(root, job, None)
    if job.target.gpu and (is_changed or not stop.is_on_the_gpu):
        materialise(root)
        root.to(context.device)
    if job.target.gpu and not stop.is_on_the_gpu:
        parts.device_mode.default_device = context.device
    if is_changed:
        # The real run would not have had these weights on the device as they were.
        squash(context.ledger.events, _OPENING_EVENTS)
    trace.units = vars(root).get(UNITS)
    if trace.units and len(stop.parts) > 1:
        trace.note(Omission("setting", "FSDP in a loop with several models"))
    for optimizer in optimizers:
        edit_optimizer(optimizer, job)
    if job.accumulate_grad_batches > stop.findings.accumulation == 1:
        # Gradients that are never dropped take what accumulated ones do.
        for owner in (nn.Module, torch.optim.Optimizer):
            patch(Effect.SCRIPT_LOOP, owner, "zero_grad", ignore)
    forget_weights(root, context)


def _count_on_the_host(tensor: torch.Tensor, context: TraceContext) -> None:
    if not (nn.parameter.is_lazy(tensor) or is_hollow(tensor)):
        with context.paused():
            tensor.data = context.adopt(tensor)
    if not nn.parameter.is_lazy(tensor):
        context.ledger.place(tensor)


def _set_precision(stop: LoopStart, job: Job) -> None:
    name: Any = job.precision
    is_mixed, is_half = name.endswith("-mixed"), name in ("16-true", "bf16-true")
    plugin = MixedPrecision(name, job.target.kind) if is_mixed else HalfPrecision(name) if is_half else Precision()
    if stop.strategy:
        stop.strategy.precision = plugin
        stop.root.to(torch.float32) if name == "32-true" else plugin.convert_module(stop.root)
        return
    for part in stop.parts:
        part.forward = update_wrapper(partial(_in_precision, plugin, part.forward), part.forward)


def _in_precision(plugin: Precision, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with plugin.forward_context():
        return plugin.convert_output(forward(*args, **kwargs))
