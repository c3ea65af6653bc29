"""What would save memory in this run, each figure from a new estimate with the change made."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch.utils.checkpoint import checkpoint

from lightning_memsize._compat.classes import is_a
from lightning_memsize.allocator.settings import parse_settings
from lightning_memsize.data.workload import Workload
from lightning_memsize.estimator import Evaluation, evaluate
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.records.choice import Choice, splits_of
from lightning_memsize.records.figures import COMPILE
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Compiled, Failure, FixKind, TriedFix
from lightning_memsize.records.trace import MAIN_PHASES
from lightning_memsize.rehearsal import static_trace
from lightning_memsize.result import Estimate
from lightning_memsize.search.batch_size import Found, peaks_in, search
from lightning_memsize.units import GIB

# A change that saves less than this share is not worth a line.
_LEAST_SAVING = 0.005
_WORTH_COMPILING_BYTES = GIB
_HAS_SWITCH = "supports_gradient_checkpointing"


_Changes = Iterator[tuple[FixKind, str, Job]]


def fixes_for(evaluation: Evaluation, workload: Workload, *, may_compile: bool = False) -> tuple[TriedFix, ...]:
    """The fixes that apply and save, the largest saving first. `workload` has the data for other batch sizes.

    Without `may_compile`, no fix is worth the time that following `torch.compile` takes.
    """
    job, estimate = evaluation.job, evaluation.estimate
    job = job if may_compile else replace(job, follows_compile="never")
    if evaluation.cause is not None:
        return ()
    workload = replace(workload, job=job)
    structure = _structure_of(job) if job.stage == "fit" else _Structure({}, None, False, [])
    changes = (
        *_precisions(job),
        *_checkpointing(job, structure),
        *_optimizer(job, estimate),
        *_strategies(job, structure),
        *_segments(job),
        *(_compile(evaluation, structure) if may_compile else ()),
    )
    tried = (
        *_smaller_batch(workload, evaluation),
        *_smaller_validation(workload, evaluation),
        *(TriedFix(kind, value, evaluate(changed).estimate) for kind, value, changed in changes),
    )
    most_bytes = estimate.required_bytes * (1 - _LEAST_SAVING)
    saving = [fix for fix in tried if fix.estimate.method == "traced" and fix.estimate.required_bytes < most_bytes]
    return tuple(sorted(saving, key=lambda fix: fix.estimate.required_bytes))


def _smaller(size: int, evaluate_at: Callable[[int], Evaluation], known: Evaluation, phases: Collection[str]) -> Found:
    """The largest smaller size that fits or, if this one does, the next smaller."""
    sizes = splits_of(size)
    if known.estimate.fits:
        return Found(sizes[-2], evaluate_at(sizes[-2]).estimate)
    return search(sizes, evaluate_at, size, known, phases)


def _smaller_batch(workload: Workload, known: Evaluation) -> Iterator[TriedFix]:
    job, size = workload.job, known.estimate.batch_size
    if workload.batch_size is None or size is None or size == 1:
        return

    def evaluate_at(smaller: int) -> Evaluation:
        factor = Choice(size, size).split_to(smaller).factor if job.accumulates else 1
        return evaluate(workload.at(smaller, job.accumulate_grad_batches * factor))

    new = _smaller(size, evaluate_at, known, MAIN_PHASES[job.stage]).estimate
    setting = f"batch_size={new.batch_size}"
    if new.accumulate_grad_batches != job.accumulate_grad_batches:
        setting += f", accumulate_grad_batches={new.accumulate_grad_batches}"
    yield TriedFix("batch", setting, new)


def _smaller_validation(workload: Workload, known: Evaluation) -> Iterator[TriedFix]:
    feed = workload.validation
    if feed is None or not feed.size or feed.size == 1 or not peaks_in(known.estimate, "validation"):
        return

    def evaluate_at(smaller: int) -> Evaluation:
        return evaluate(replace(workload.job, validation_batches=feed.batches(smaller)))

    found = _smaller(feed.size, evaluate_at, known, ["validation"])
    yield TriedFix("validation_batch", str(found.size or 1), found.estimate)


def _precisions(job: Job) -> _Changes:
    # bfloat16 is native from compute capability 8.0 on. Weights kept in float16 do not train stably.
    half = "bf16" if job.target.card is None or job.target.card.capability >= (8, 0) else "16"
    if job.precision == "64-true":
        yield "single_precision", "32-true", replace(job, precision="32-true")
    if job.precision in ("64-true", "32-true"):
        yield "mixed_precision", f"{half}-mixed", replace(job, precision=f"{half}-mixed")
    if job.precision in ("64-true", "32-true", "16-mixed", "bf16-mixed") and (half == "bf16" or job.stage != "fit"):
        yield "half_precision", f"{half}-true", replace(job, precision=f"{half}-true")


class _Structure(NamedTuple):
    blocks: dict[str, type]
    """The repeated blocks, by name."""
    switch: str | None
    """The name of a transformers model, which has its own switch for checkpointing."""
    switched_on: bool
    parts: list[str]
    """What the step calls: a LightningModule's children that have weights, or a plain module itself."""


def _structure_of(job: Job) -> _Structure:
    """The module's structure, read from its copy since `configure_model` may not have run on the user's module."""
    found: list[_Structure] = []

    def read(module: torch.nn.Module) -> None:
        modules = module.named_modules()
        name, model = next((item for item in modules if getattr(item[1], _HAS_SWITCH, False)), (None, None))
        blocks = {name: type(block) for name, block in _repeated_blocks(module).items()}
        children = [name for name, child in module.named_children() if next(child.parameters(), None) is not None]
        parts = children if is_a(module, "LightningModule") else [""]
        found.append(_Structure(blocks, name, getattr(model, "is_gradient_checkpointing", False), parts))

    if job.loop is None or job.stands_alone:
        static_trace(job.edited(read), Failure("no_batch"))
    if not found:
        read(job.module)
    return found[0]


def _checkpointing(job: Job, structure: _Structure) -> _Changes:
    blocks, switch, switched_on, _ = structure
    if switch is not None and not switched_on:
        yield "checkpointing_switch", switch or "model", job.edited(partial(_enable_checkpointing, switch))
    elif switch is None and blocks:
        kinds = " and ".join(dict.fromkeys(kind.__name__ for kind in blocks.values()))
        yield "checkpointing_blocks", kinds, job.edited(partial(_checkpoint_blocks, list(blocks)))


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


def _optimizer(job: Job, estimate: Estimate) -> _Changes:
    # Lightning refuses to clip for an optimizer that unscales the gradients itself, as fused ones do.
    clips = job.loop is not None and bool(job.loop.arguments["gradient_clip_val"])
    if peaks_in(estimate, "optimizer") and not (clips and job.precision == "16-mixed"):
        yield "fused_optimizer", "", replace(job, edit_optimizer=_fuse)
    # Under accumulation the gradients have to last through the next forward.
    if job.accumulates and job.accumulate_grad_batches == 1 and not job.clear_gradients_first:
        yield "clear_gradients", "", replace(job, clear_gradients_first=True)


def _fuse(optimizer: torch.optim.Optimizer) -> None:
    if "fused" in optimizer.defaults:
        for settings in (optimizer.defaults, *optimizer.param_groups):
            settings.update(fused=True, foreach=None)


def _strategies(job: Job, structure: _Structure) -> _Changes:
    parallelism = job.parallelism
    if job.stage != "fit" or parallelism.kind != "ddp":
        return
    if not parallelism.gradient_as_bucket_view:
        yield "bucket_views", "", replace(job, parallelism=replace(parallelism, gradient_as_bucket_view=True))
    if parallelism.world_size > 1 and job.target.kind == "cuda":
        kinds = set(structure.blocks.values())
        names = ", ".join(sorted(kind.__name__ for kind in kinds))
        setting = f"FSDPStrategy(auto_wrap_policy={{{names}}})" if kinds else 'strategy="fsdp"'
        sharded = parallelism_of(FSDPStrategy(auto_wrap_policy=kinds or None), parallelism.world_size)
        yield "sharding", setting, replace(job, parallelism=sharded)


def _compile(evaluation: Evaluation, structure: _Structure) -> _Changes:
    """Repeated blocks share one graph, so compiling each takes a fraction of the time that the whole model would."""
    job, estimate = evaluation.job, evaluation.estimate
    is_compiled = COMPILE in estimate.overhead or Compiled() in evaluation.records
    fusible_bytes = sum(estimate.breakdown.get(name, 0) for name in ("activations", "temporaries"))
    names = list(structure.blocks) or structure.parts
    if job.target.card and names and not is_compiled and fusible_bytes >= _WORTH_COMPILING_BYTES:
        kinds = " and ".join(dict.fromkeys(kind.__name__ for kind in structure.blocks.values()))
        what = f"each {kinds}" if kinds else " and ".join(name or "the model" for name in names)
        yield "compile", what, replace(job.edited(partial(_compile_parts, names)), follows_compile="always")


def _compile_parts(names: list[str], module: torch.nn.Module) -> None:
    for name in names:
        module.get_submodule(name).compile()


def _segments(job: Job) -> _Changes:
    if (changed := with_expandable_segments(job)) is not None:
        yield "allocator", changed.target.allocator_config, changed


def with_expandable_segments(job: Job) -> Job | None:
    """The job with that allocator setting, or None if it is on already or torch would ignore it."""
    target, config = job.target, job.target.allocator_config
    ignored = target.live and sys.platform == "win32"
    if target.kind != "cuda" or ignored or parse_settings(config).expandable_segments:
        return None
    config = ",".join(filter(None, (config, "expandable_segments:True")))
    segments = tuple(segment._replace(is_fixed=False) for segment in target.segments)
    return replace(job, target=replace(target, allocator_config=config, segments=segments))
