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
from lightning_memsize.rehearsal.attempt import TracingParts
from lightning_memsize.rehearsal.edits import edit_module, edit_optimizer
from lightning_memsize.rehearsal.loops.containers import keep_net_effect
from lightning_memsize.rehearsal.options import Inspector
from lightning_memsize.rehearsal.placing import forget_weights, materialise
from lightning_memsize.rehearsal.ranks.fsdp_units import UNITS
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.hollow import is_hollow

# The ledger of a script opens with two events, a Phase and an EmptyCache, which `SetUpMode` has put there.
_OPENING_EVENTS = 2


def prepare(
    start: LoopStart,
    job: Job,
    optimizers: list[Any],
    trace: Trace,
    context: TraceContext,
    parts: TracingParts,
    inspector: Inspector | None,
) -> None:
    """Change the paused script's objects into what they would be if the script had been written for this job."""
    root = start.root
    changes_precision = job.precision != start.precision
    changes_weights = changes_precision or not job.parallelism.keeps_weights_whole

    if job.target.kind == "cpu":
        _count_on_the_host(root, optimizers, context)
    if changes_precision:
        _set_precision(start, job)
    edit_module(root, job, inspector, context)

    if job.target.gpu:
        if changes_weights or not start.is_on_the_gpu:
            materialise(root)
            root.to(context.device)
        if not start.is_on_the_gpu:
            # The script will not put its other tensors on the GPU either.
            parts.device_mode.default_device = context.device
    if changes_weights:
        # The real run would not have had these weights on the device as they were.
        keep_net_effect(context.ledger.events, _OPENING_EVENTS)

    trace.units = vars(root).get(UNITS)
    if trace.units and len(start.models) > 1:
        trace.note(Omission("setting", "FSDP in a loop with several models"))
    for optimizer in optimizers:
        edit_optimizer(optimizer, job)
    if job.accumulate_grad_batches > 1 and start.findings.accumulation == 1:
        _imitate_gradient_accumulation()
    forget_weights(root, context)


def _count_on_the_host(root: nn.Module, optimizers: list[Any], context: TraceContext) -> None:
    """Make the weights, the buffers and the optimizers' state hollow in place, and count them on the CPU."""
    optimizer_state = tensors_in([list(optimizer.state.values()) for optimizer in optimizers])
    for tensor in (*root.parameters(), *root.buffers(), *optimizer_state):
        if nn.parameter.is_lazy(tensor):
            continue
        if not is_hollow(tensor):
            with context.paused():
                tensor.data = context.adopt(tensor)
        context.ledger.place(tensor)


def _set_precision(start: LoopStart, job: Job) -> None:
    """Give the script's Fabric the job's precision. Without a Fabric, put it around the `forward` of each model."""
    plugin = _precision_plugin(job)
    if not start.has_fabric:
        for model in start.models:
            model.forward = update_wrapper(partial(_forward_in_precision, plugin, model.forward), model.forward)
        return
    start.fabric_strategy.precision = plugin
    if job.precision == "32-true":
        # The plain plugin converts nothing, and the script's own precision may have halved the weights.
        start.root.to(torch.float32)
    else:
        plugin.convert_module(start.root)


def _precision_plugin(job: Job) -> Precision:
    precision: Any = job.precision
    if precision.endswith("-mixed"):
        return MixedPrecision(precision, job.target.kind)
    if precision in ("16-true", "bf16-true"):
        return HalfPrecision(precision)
    return Precision()


def _forward_in_precision(plugin: Precision, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with plugin.forward_context():
        return plugin.convert_output(forward(*args, **kwargs))


def _imitate_gradient_accumulation() -> None:
    """Have `zero_grad` do nothing in this fork. Gradients that are never dropped take what accumulated ones do."""
    for owner in (nn.Module, torch.optim.Optimizer):
        patch(Effect.SCRIPT_LOOP, owner, "zero_grad", ignore)
