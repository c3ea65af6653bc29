"""What would save memory in this run, each figure from a new estimate with the change made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from lightning_memsize.data.workload import Workload, workload_of_job
from lightning_memsize.estimator import evaluate
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.records.choice import Choice, splits_of
from lightning_memsize.records.job import Job
from lightning_memsize.rehearsal import static_trace
from lightning_memsize.result import Estimate, Fix
from lightning_memsize.search.batch_size import MAIN_PHASES, search

# A change that saves less than this share is not worth a line.
_LEAST_SAVING = 0.005
_HAS_SWITCH = "supports_gradient_checkpointing"


class _Change(NamedTuple):
    title: str
    setting: str
    job: Job


def advise(job: Job, estimate: Estimate, workload: Workload | None = None) -> tuple[Fix, ...]:
    """The fixes that apply and save, the largest saving first. `workload` has the data for other batch sizes."""
    if estimate.method != "traced":
        return ()
    workload = replace(workload, job=job) if workload else workload_of_job(job, estimate.batch_size)
    tried = [
        (change.title, change.setting, evaluate(change.job))
        for changes in (_precisions, _checkpointing, _fused_optimizer, _early_clearing, _strategies, _segments)
        for change in changes(job, estimate)
    ]
    fixes = [
        Fix(title, setting, new.peak_bytes, new.required_bytes, new.fits)
        for title, setting, new in (
            *_smaller_batch(workload, estimate),
            *_smaller_validation(workload, estimate),
            *tried,
        )
        if new.method == "traced" and new.required_bytes < estimate.required_bytes * (1 - _LEAST_SAVING)
    ]
    return tuple(sorted(fixes, key=lambda fix: fix.required_bytes))


def _accumulates_itself(job: Job) -> bool:
    return job.stage == "fit" and getattr(job.module, "automatic_optimization", True)


def _smaller_batch(workload: Workload, estimate: Estimate) -> Iterator[tuple[str, str, Estimate]]:
    job, size = workload.job, estimate.batch_size
    if workload.batch_size is None or size is None or size == 1:
        return

    def accumulation(smaller: int) -> int:
        factor = Choice(size, size).split_to(smaller).factor
        return job.accumulate_grad_batches * (factor if _accumulates_itself(job) else 1)

    def estimate_at(smaller: int) -> Estimate:
        return evaluate(workload.at(smaller, accumulation(smaller)))

    sizes = splits_of(size)
    if estimate.fits:
        new = estimate_at(sizes[-2])
    else:
        new = search(sizes, estimate_at, {size: estimate}, MAIN_PHASES[job.stage]).estimate or estimate
    setting = f"batch_size={new.batch_size}"
    if new.accumulate_grad_batches != job.accumulate_grad_batches:
        setting += f", accumulate_grad_batches={new.accumulate_grad_batches}"
    yield "Smaller batch", setting, new


def _smaller_validation(workload: Workload, estimate: Estimate) -> Iterator[tuple[str, str, Estimate]]:
    feed = workload.validation
    if feed is None or not feed.size or feed.size == 1 or estimate.phases.get("validation") != estimate.peak_bytes:
        return

    def estimate_at(smaller: int) -> Estimate:
        return evaluate(replace(workload.job, validation_batches=feed.batches(smaller)))

    sizes = splits_of(feed.size)
    found = None if estimate.fits else search(sizes, estimate_at, {feed.size: estimate}, ["validation"])
    size = (found.size or 1) if found else sizes[-2]
    yield "Validation batch", f"a validation batch_size={size}", (found and found.estimate) or estimate_at(size)


def _precisions(job: Job, estimate: Estimate) -> Iterator[_Change]:
    card = job.target.card
    # bfloat16 is native from compute capability 8.0 on. Weights kept in float16 do not train stably.
    has_bfloat16 = card is None or card.capability >= (8, 0)
    mixed = ("Mixed precision", "bf16-mixed" if has_bfloat16 else "16-mixed")
    true = [("Half precision", "bf16-true")] if has_bfloat16 else []
    if not has_bfloat16 and job.stage != "fit":
        true = [("Half precision", "16-true")]
    options = {
        "64-true": [("Single precision", "32-true"), mixed, *true],
        "32-true": [mixed, *true],
        "16-mixed": true,
        "bf16-mixed": true,
    }
    for title, precision in options.get(job.precision, ()):
        yield _Change(title, f'precision="{precision}"', replace(job, precision=precision))


class _Structure(NamedTuple):
    blocks: dict[str, type]
    """The repeated blocks, by name."""
    switch: str | None
    """The name of a transformers model, which has its own switch for checkpointing."""
    switched_on: bool


def _structure_of(job: Job) -> _Structure:
    """Read from the stand-in, since `configure_model` may not have run on the user's module."""
    found: list[_Structure] = []

    def read(module: torch.nn.Module) -> None:
        parts = module.named_modules()
        name, model = next((item for item in parts if getattr(item[1], _HAS_SWITCH, False)), (None, None))
        blocks = {name: type(block) for name, block in _repeated_blocks(module).items()}
        found.append(_Structure(blocks, name, getattr(model, "is_gradient_checkpointing", False)))

    if job.trainer is None or job.run_start_hooks:
        static_trace(_edited(job, read), "Only its modules are wanted.")
    if not found:
        read(job.module)
    return found[0]


def _checkpointing(job: Job, estimate: Estimate) -> Iterator[_Change]:
    if job.stage != "fit":
        return
    blocks, switch, switched_on = _structure_of(job)
    if switch is not None and not switched_on:
        edited = _edited(job, partial(_enable_checkpointing, switch))
        yield _Change("Checkpointing", f"{switch or 'model'}.gradient_checkpointing_enable()", edited)
    elif switch is None and blocks:
        kinds = " and ".join(dict.fromkeys(kind.__name__ for kind in blocks.values()))
        setting = f"call each {kinds} as torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)"
        yield _Change("Checkpointing", setting, _edited(job, partial(_checkpoint_blocks, list(blocks))))


def _edited(job: Job, edit: Callable[[torch.nn.Module], None]) -> Job:
    def both(module: torch.nn.Module) -> None:
        if job.edit_module is not None:
            job.edit_module(module)
        edit(module)

    return replace(job, edit_module=both)


def _enable_checkpointing(name: str, module: torch.nn.Module) -> None:
    model: Any = module.get_submodule(name)
    model.gradient_checkpointing_enable()


def _checkpoint_blocks(names: list[str], module: torch.nn.Module) -> None:
    for block in map(module.get_submodule, names):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _repeated_blocks(module: torch.nn.Module, prefix: str = "") -> dict[str, torch.nn.Module]:
    """The outermost modules that occur several times in a list and are made of smaller ones."""
    children = dict(module.named_children())
    composite = {
        name: child
        for name, child in children.items()
        if next(child.children(), None) is not None and next(child.parameters(), None) is not None
    }
    is_list = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
    counts = Counter(type(child) for child in composite.values() if not isinstance(child, torch.nn.ModuleList))
    blocks = {}
    for name, child in composite.items():
        if is_list and counts[type(child)] > 1:
            blocks[prefix + name] = child
        else:
            blocks.update(_repeated_blocks(child, f"{prefix}{name}."))
    return blocks


def _fused_optimizer(job: Job, estimate: Estimate) -> Iterator[_Change]:
    # Lightning refuses to clip for an optimizer that unscales the gradients itself, as fused ones do.
    clips = job.trainer is not None and bool(job.trainer.gradient_clip_val)
    if estimate.phases.get("optimizer") == estimate.peak_bytes and not (clips and job.precision == "16-mixed"):
        yield _Change("Fused optimizer", "pass fused=True to the optimizer", replace(job, edit_optimizer=_fuse))


def _fuse(optimizer: torch.optim.Optimizer) -> None:
    if "fused" in optimizer.defaults:
        for settings in (optimizer.defaults, *optimizer.param_groups):
            settings.update(fused=True, foreach=None)


def _early_clearing(job: Job, estimate: Estimate) -> Iterator[_Change]:
    # Under accumulation the gradients have to last through the next forward.
    if _accumulates_itself(job) and job.accumulate_grad_batches == 1 and not job.clear_gradients_first:
        setting = "self.zero_grad() in on_train_batch_start"
        yield _Change("Clear gradients", setting, replace(job, clear_gradients_first=True))


def _strategies(job: Job, estimate: Estimate) -> Iterator[_Change]:
    parallelism = job.parallelism
    if job.stage != "fit" or parallelism.kind != "ddp":
        return
    if not parallelism.gradient_as_bucket_view:
        viewed = replace(job, parallelism=replace(parallelism, gradient_as_bucket_view=True))
        yield _Change("Bucket views", "DDPStrategy(gradient_as_bucket_view=True)", viewed)
    if parallelism.world_size > 1 and job.target.kind == "cuda":
        from lightning.pytorch.strategies import FSDPStrategy

        kinds = set(_structure_of(job).blocks.values())
        names = ", ".join(sorted(kind.__name__ for kind in kinds))
        strategy = FSDPStrategy(auto_wrap_policy=kinds or None)
        sharded = replace(job, parallelism=parallelism_of(strategy, parallelism.world_size))
        yield _Change(
            "Sharding", f"FSDPStrategy(auto_wrap_policy={{{names}}})" if kinds else 'strategy="fsdp"', sharded
        )


def _segments(job: Job, estimate: Estimate) -> Iterator[_Change]:
    config = job.target.allocator_config
    if job.target.kind == "cuda" and "expandable_segments:true" not in config.replace(" ", "").lower():
        config = ",".join(filter(None, (config, "expandable_segments:True")))
        expandable = replace(job, target=replace(job.target, allocator_config=config))
        yield _Change("Allocator", f"PYTORCH_CUDA_ALLOC_CONF={config}", expandable)
