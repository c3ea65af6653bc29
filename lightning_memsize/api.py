"""`estimate()` gives the callback's estimate for a module and one batch, without a Trainer."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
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
from lightning_memsize.memory.analysis.snapshot import save_snapshot
from lightning_memsize.plan.estimator import ExplainedEstimate, evaluate, summarise
from lightning_memsize.plan.resident import bytes_on_host
from lightning_memsize.plan.search.assessment import AdviceMode, assess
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

# The losses in these modules take an output and a target, and so are no `loss_fn`.
_CRITERION_MODULES = ("torch.nn.modules.loss", "torch.nn.functional")
# A Trainer refuses a module that lacks its stage's hooks. Lightning's defaults do nothing, which would always fit.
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
    snapshot: str | os.PathLike[str] | None = None,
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
        snapshot: A file to write the predicted allocations to, which pytorch.org/memory_viz opens.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a LightningModule or an nn.Module, not {type(module).__name__}.")
    if isinstance(batch, torch.utils.data.DataLoader):
        raise TypeError("batch must be one batch, not a DataLoader. Pass next(iter(loader)).")
    module, edits = _without_compile_wrapper(module)
    is_lightning = is_a(module, "LightningModule")
    _check_optimizer_and_loss(optimizer, loss_fn, is_lightning=is_lightning)
    snapshot_path = None if snapshot is None else _snapshot_path(snapshot)
    stage = parse_choice(stage, "stage", STAGES)
    world_size = count_devices(devices)
    if is_lightning:
        _check_hooks(module, stage)

    target = resolve_target(device, resident_bytes=bytes_on_host(module), local_ranks=world_size)
    if not is_lightning:
        batch = _with_tensors_for_shapes(batch, module)
    precision_plugin = None
    if is_a(precision, "Precision"):
        precision_plugin = precision
        precision = precision_plugin.precision
    job = Job(
        module,
        (batch,),
        target,
        budget=None if budget is None else parse_budget(budget),
        stage=stage,
        precision=parse_precision(precision),
        precision_plugin=precision_plugin,
        parallelism=parallelism_of(strategy, world_size),
        accumulate_grad_batches=positive_integer(accumulate_grad_batches, "accumulate_grad_batches"),
        optimizer=optimizer,
        loss_fn=loss_fn,
        gpu_index=gpu_index_of(device, module),
        edits=edits,
    )
    if is_lightning and stage == "fit" and overrides(module, "validation_step"):
        # Validation only borrows the training batch. It may need one of another form, and is then left out.
        job = replace(job, validation_batches=job.batches, validation_fallback=Omission("validation_untraced"))

    options = RehearsalOptions(follows_compile="always", wants_snapshot=snapshot_path is not None)
    result = _estimate_in_sealed_process(job, options, "always" if advice else "never")
    if snapshot_path is not None and result.snapshot is not None:
        save_snapshot(result.snapshot, snapshot_path)
    if result.cause is not None:
        warnings.warn(partial_estimate(result.cause), MemSizeWarning, stacklevel=2)
    return result.estimate


# Reading the arguments.


def _snapshot_path(snapshot: object) -> Path:
    """Return the file for a snapshot, or raise now what writing it would raise after the whole estimate."""
    if not isinstance(snapshot, str | os.PathLike):
        raise TypeError(f'snapshot={snapshot!r} must be the name of a file, such as "step.pickle".')
    path = Path(snapshot).expanduser()
    if path.is_dir():
        raise ValueError(f"snapshot={str(snapshot)!r} is a folder, and must name a file.")
    return path


def _without_compile_wrapper(module: torch.nn.Module) -> tuple[torch.nn.Module, tuple[CompileLike, ...]]:
    """Return the module inside a wrapper from `torch.compile`, and the edit that compiles it likewise in a rehearsal.

    Any other module is returned as it is, with no edit.
    """
    eager_module = compiled_from(module)
    if eager_module is None:
        return module, ()
    return eager_module, (CompileLike(module),)


def _check_optimizer_and_loss(optimizer: object, loss_fn: object, *, is_lightning: bool) -> None:
    if is_lightning and (optimizer or loss_fn):
        raise ValueError(
            "optimizer and loss_fn are for plain modules. A LightningModule's own configure_optimizers and "
            "training_step are used."
        )
    if optimizer is not None and not callable(optimizer):
        raise TypeError("optimizer must be a function, such as `lambda parameters: torch.optim.AdamW(parameters)`.")
    if loss_fn is None:
        return
    is_criterion = getattr(loss_fn, "__module__", None) in _CRITERION_MODULES
    if is_criterion or not callable(loss_fn):
        raise TypeError(
            "loss_fn takes the module and the batch, as in "
            "`lambda module, batch: criterion(module(batch[0]), batch[1])`."
        )


def _check_hooks(module: torch.nn.Module, stage: Stage) -> None:
    for hook in _NEEDED_HOOKS[stage]:
        if not overrides(module, hook):
            raise ValueError(f"stage={stage!r} needs {hook}(), which {type(module).__name__} does not define.")


def _with_tensors_for_shapes(batch: Any, module: torch.nn.Module) -> Any:
    """Turn an input shape, or a list of them, into meta tensors for the module. Any other batch stays as it is."""
    if not isinstance(batch, tuple | list) or not batch:
        return batch
    if _is_shape(batch):
        return _input_of_shape(tuple(batch), module)
    if all(map(_is_shape, batch)):
        return tuple(_input_of_shape(tuple(shape), module) for shape in batch)
    return batch


def _is_shape(value: Any) -> bool:
    if not isinstance(value, tuple | list) or not value:
        return False
    return all(type(size) is int or isinstance(size, np.integer) for size in value)


def _input_of_shape(shape: tuple[int, ...], module: torch.nn.Module) -> torch.Tensor:
    if min(shape) < 1:
        raise ValueError(f"The input shape {shape} must hold positive sizes, starting with the batch size.")
    return torch.empty(shape, dtype=_input_dtype(module), device="meta")


def _input_dtype(module: torch.nn.Module) -> torch.dtype:
    """Return the dtype that the module is taken to expect: indices if it starts with an embedding, or else floats."""
    if isinstance(_first_layer_with_weights(module), torch.nn.Embedding | torch.nn.EmbeddingBag):
        return torch.int64
    for weight in module.parameters():
        if weight.is_floating_point():
            return weight.dtype
    return torch.float32


def _first_layer_with_weights(module: torch.nn.Module) -> torch.nn.Module | None:
    for layer in module.modules():
        # A container's own parameters, such as a table of positions, say nothing about its input.
        is_container = next(layer.children(), None) is not None
        if not is_container and _has_weights(layer):
            return layer
    return None


def _has_weights(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None


# Running the estimate.


def _estimate_in_sealed_process(job: Job, options: RehearsalOptions, advice: AdviceMode) -> ExplainedEstimate:
    """Estimate the job in a sealed process. If that process fails, the estimate is a partial one of the weights."""
    preload()
    with while_planning():
        try:
            return run_sealed(partial(_evaluate_and_assess, job, options, advice), _access_for(job.module))
        except ChildFailed as error:
            trace = replace(weights_only(job), failure=error.failure)
            return summarise(job, trace, options).with_final_verdict()


def _evaluate_and_assess(job: Job, options: RehearsalOptions, advice: AdviceMode) -> ExplainedEstimate:
    evaluation = evaluate(job, options)
    return assess(evaluation, None, advice).without_job()


def _access_for(module: torch.nn.Module) -> Access:
    """Return what the sealed process may reach: the network and the download caches if the module builds itself.

    Without a Trainer, nothing else would fetch what the module needs for that, such as a config.
    """
    if not is_a(module, "LightningModule"):
        return NO_ACCESS
    builds_in_setup = not _has_weights(module) and overrides(module, "setup")
    if builds_in_setup or overrides(module, "configure_model"):
        return Access(network=True, folders=download_caches())
    return NO_ACCESS
