"""`estimate()`: the callback's engine, without a Trainer."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_memsize._compat.classes import is_a, overrides
from lightning_memsize._compat.torch_compile import compiled_from
from lightning_memsize.errors import MemSizeWarning
from lightning_memsize.inputs.arguments import count_devices, parse_choice, parse_precision, positive_integer
from lightning_memsize.inputs.devices import Device, gpu_index_of, resolve_target
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.isolation.access import NO_ACCESS, Access, download_caches
from lightning_memsize.isolation.child import ChildFailed
from lightning_memsize.isolation.sealed import run_sealed
from lightning_memsize.plan.estimator import ExplainedEstimate, evaluate, summarise
from lightning_memsize.plan.resident import bytes_on_host
from lightning_memsize.plan.search.assessment import assess
from lightning_memsize.records.edits import CompileLike
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Omission
from lightning_memsize.records.trace import STAGES, Stage
from lightning_memsize.rehearsal.options import RehearsalOptions
from lightning_memsize.rehearsal.rehearse import preload
from lightning_memsize.rehearsal.weights_only import weights_only
from lightning_memsize.report.messages import partial_estimate
from lightning_memsize.report.progress import while_planning
from lightning_memsize.result import Estimate
from lightning_memsize.units import parse_budget

# Their functions and classes take an output and a target.
_CRITERIA = ("torch.nn.modules.loss", "torch.nn.functional")
# Trainer refuses a module without these. Lightning's placeholders do nothing, which would always fit.
_NEEDED_HOOKS = {
    "fit": ("training_step", "configure_optimizers"),
    "validate": ("validation_step",),
    "test": ("test_step",),
    "predict": (),
}


def estimate(
    module: torch.nn.Module,
    batch: Any,
    *,
    device: Device = "cpu",
    precision: Any = "32-true",
    strategy: Any = "auto",
    devices: int | str | Sequence[int] = 1,
    accumulate_grad_batches: int = 1,
    budget: int | float | str | None = None,
    stage: Stage = "fit",
    optimizer: Callable[[Iterable[torch.nn.Parameter]], torch.optim.Optimizer] | None = None,
    loss_fn: Callable[[Any, Any], torch.Tensor] | None = None,
    advice: bool = False,
) -> Estimate:
    """Estimate the memory that one device needs to run `module` on `batch`. The module is left as it was.

    Args:
        module: A LightningModule or a plain module, on any device, "meta" included.
        batch: One batch as the loader yields it. For a plain module, an input shape will do.
        device: "cpu", "cuda", "cuda:1", the name of a GPU, or a `GPU`.
        precision: As `Trainer` takes it, or a precision plugin such as `BitsandbytesPrecision`.
        strategy, devices, accumulate_grad_batches: As `Trainer` takes them.
        budget: Bytes, "20GiB" or "90%". By default, what the device has free.
        stage: "fit", "validate", "test" or "predict".
        optimizer: For a plain module, a function from its parameters to an optimizer. By default AdamW.
        loss_fn: For a plain module, a function from the module and the batch to a scalar loss.
        advice: Also rank the changes that would save memory. Each costs one more estimate.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a LightningModule or an nn.Module, not {type(module).__name__}.")
    if isinstance(batch, torch.utils.data.DataLoader):
        raise TypeError("batch must be one batch, not a DataLoader. Pass next(iter(loader)).")
    wrapper, module = module, eager if (eager := compiled_from(module)) is not None else module
    is_lightning = is_a(module, "LightningModule")
    if is_lightning and (optimizer or loss_fn):
        raise ValueError(
            "optimizer and loss_fn are for plain modules. A LightningModule's own configure_optimizers and "
            "training_step are used."
        )
    if optimizer is not None and not callable(optimizer):
        raise TypeError("optimizer must be a function, such as `lambda parameters: torch.optim.AdamW(parameters)`.")
    if loss_fn is not None and (not callable(loss_fn) or getattr(loss_fn, "__module__", "") in _CRITERIA):
        raise TypeError(
            "loss_fn takes the module and the batch, as in "
            "`lambda module, batch: criterion(module(batch[0]), batch[1])`."
        )
    stage, world_size = parse_choice(stage, "stage", STAGES), count_devices(devices)
    for hook in _NEEDED_HOOKS[stage] if is_lightning else ():
        if not overrides(module, hook):
            raise ValueError(f"stage={stage!r} needs {hook}(), which {type(module).__name__} does not define.")
    target = resolve_target(device, resident_bytes=bytes_on_host(module), local_ranks=world_size)
    batches = (batch if is_lightning else _from_shapes(batch, module),)
    validates = is_lightning and stage == "fit" and overrides(module, "validation_step")
    plugin = precision if is_a(precision, "Precision") else None
    job = Job(
        module,
        batches,
        target,
        budget=None if budget is None else parse_budget(budget),
        stage=stage,
        validation_batches=batches if validates else (),
        # Validation only borrows the training batch, and may need one of another form.
        validation_fallback=Omission("validation_untraced") if validates else None,
        precision=parse_precision(precision if plugin is None else plugin.precision),
        precision_plugin=plugin,
        parallelism=parallelism_of(strategy, world_size),
        accumulate_grad_batches=positive_integer(accumulate_grad_batches, "accumulate_grad_batches"),
        optimizer=optimizer,
        loss_fn=loss_fn,
        gpu_index=gpu_index_of(device, module),
        edits=() if eager is None else (CompileLike(wrapper),),
    )
    preload()
    with while_planning():
        try:
            result = run_sealed(partial(_assessed, job, advice), _access_for(module))
        except ChildFailed as error:
            result = summarise(job, replace(weights_only(job), failure=error.failure)).grounded()
    if result.cause is not None:
        warnings.warn(partial_estimate(result.cause), MemSizeWarning, stacklevel=2)
    return result.estimate


def _assessed(job: Job, advice: bool) -> ExplainedEstimate:
    evaluation = evaluate(job, RehearsalOptions(follows_compile="always"))
    return assess(evaluation, None, "always" if advice else "never").without_job()


def _access_for(module: torch.nn.Module) -> Access:
    """Without a Trainer, nothing else would fetch what a module needs to build itself, such as a config."""
    if not is_a(module, "LightningModule"):
        return NO_ACCESS
    is_empty = next(module.parameters(), None) is None
    builds_itself = overrides(module, "configure_model") or (is_empty and overrides(module, "setup"))
    return Access(network=True, folders=download_caches()) if builds_itself else NO_ACCESS


def _is_shape(value: Any) -> bool:
    if not (isinstance(value, tuple | list) and value):
        return False
    return all(type(size) is int or isinstance(size, np.integer) for size in value)


def _from_shapes(batch: Any, module: torch.nn.Module) -> Any:
    """Turn an input shape, or a list of them, into tensors of the kind that the module's first layer takes."""
    if isinstance(batch, tuple | list) and batch and all(map(_is_shape, batch)):
        return tuple(_from_shapes(item, module) for item in batch)
    if not _is_shape(batch):
        return batch
    if min(batch) < 1:
        raise ValueError(f"The input shape {tuple(batch)} must hold positive sizes, starting with the batch size.")
    # A container's own parameters, such as a table of positions, say nothing about its input.
    layers = (item for item in module.modules() if next(item.children(), None) is None)
    first = next((item for item in layers if next(item.parameters(), None) is not None), None)
    if isinstance(first, torch.nn.Embedding | torch.nn.EmbeddingBag):
        dtype = torch.int64
    else:
        dtype = next((item.dtype for item in module.parameters() if item.is_floating_point()), torch.float32)
    return torch.empty(tuple(batch), dtype=dtype, device="meta")
