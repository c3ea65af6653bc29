"""The changes that might save memory in a run, each as a function from one Job to another."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from lightning.pytorch.strategies import FSDPStrategy

from lightning_memsize._compat.classes import is_a
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.memory.allocator.settings import parse_settings
from lightning_memsize.plan.estimator import Evaluation
from lightning_memsize.plan.search.structure import Structure
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.edits import (
    CheckpointModules,
    ChunkLoss,
    CompileModules,
    ModuleEdit,
    SwitchOnCheckpointing,
)
from lightning_memsize.records.figures import COMPILE
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Compiled, FixKind, Setting
from lightning_memsize.units import GIB

_WORTH_COMPILING_BYTES = GIB
# Of the peak or the budget, below which an optimizer's state is not worth an estimate.
_NOTABLE_STATE = 0.02


class Change(NamedTuple):
    setting: Setting
    apply: Callable[[Job], Job]
    is_exact: bool = True
    """Training gives the same results with it, up to rounding."""
    group: str = ""
    """Those of one group exclude each other."""


def _change(kind: FixKind, value: str = "", *, is_exact: bool = True, group: str = "", **fields: Any) -> Change:
    return Change(Setting(kind, value), lambda job: replace(job, **fields), is_exact, group)


def _edit(kind: FixKind, value: str, edit: ModuleEdit) -> Change:
    return Change(Setting(kind, value), lambda job: job.edited(edit))


def changes_for(evaluation: Evaluation, structure: Structure) -> list[Change]:
    """Apart from batch sizes, those that apply. The least drastic come first."""
    job = evaluation.job
    if job.stage != "fit":
        return [*_segments(job), *_precisions(job)]
    return [
        *_segments(job),
        *_optimizer(evaluation),
        *_checkpointing(structure),
        *_chunked_loss(evaluation, structure),
        *_strategies(job, structure),
        *_precisions(job),
    ]


def smaller_batch(workload: Workload, structure: Structure, size: int) -> Change:
    job, requested = workload.job, workload.job.batch_size or workload.batch_size or size
    factor = BatchChoice(requested, requested).split_to(size).factor if job.accumulates else 1
    accumulate = job.accumulate_grad_batches * factor

    def apply(changed: Job) -> Job:
        return replace(workload, job=changed).at(size, accumulate)

    is_exact = job.stage != "fit" or (size * factor == requested and not structure.has_batch_norm)
    return Change(Setting("batch", str(size), str(accumulate) if factor > 1 else ""), apply, is_exact)


def smaller_validation(workload: Workload, size: int) -> Change:
    assert workload.validation is not None
    return _change("validation_batch", str(size), validation_batches=workload.validation.batches(size))


def _precisions(job: Job) -> Iterator[Change]:
    # bfloat16 is native from compute capability 8.0 on. Weights kept in float16 do not train stably.
    half = "bf16" if job.target.gpu is None or job.target.gpu.capability >= (8, 0) else "16"
    options: dict[FixKind, str] = {}
    if job.precision == "64-true":
        options["single_precision"] = "32-true"
    if job.precision in ("64-true", "32-true"):
        options["mixed_precision"] = f"{half}-mixed"
    if job.precision in ("64-true", "32-true", "16-mixed", "bf16-mixed") and (half == "bf16" or job.stage != "fit"):
        options["half_precision"] = f"{half}-true"
    for kind, name in options.items():
        if job.script_loop is None or name in job.script_loop.precisions:
            yield _change(kind, name, is_exact=False, group="precision", precision=name)


def _checkpointing(structure: Structure) -> Iterator[Change]:
    if structure.switches and not structure.switched_on:
        calls = " and ".join(f"{name or 'model'}.{switch}()" for name, switch in structure.switches.items())
        yield _edit("checkpointing_switch", calls, SwitchOnCheckpointing(tuple(structure.switches.items())))
    elif not structure.switches and structure.blocks:
        yield _edit("checkpointing_blocks", " and ".join(structure.kinds), CheckpointModules(tuple(structure.blocks)))


def _chunked_loss(evaluation: Evaluation, structure: Structure) -> Iterator[Change]:
    """The head's weights must still be whole when the loss is taken, and no wrapper may have looked at its output."""
    job, head = evaluation.job, structure.head
    kind, fsdp = job.parallelism.kind, job.parallelism.fsdp
    is_whole = job.parallelism.keeps_weights_whole or (fsdp and not structure.wraps_the_head)
    if head is not None and is_whole and not (job.script_loop and kind != "single") and not _is_compiled(evaluation):
        name = (
            head if is_a(job.module, "LightningModule") or type(job.module) is torch.nn.ModuleDict else f"model.{head}"
        )
        yield _edit("chunked_loss", name, ChunkLoss(head))


def _optimizer(evaluation: Evaluation) -> Iterator[Change]:
    job, estimate = evaluation.job, evaluation.estimate
    # Under accumulation the gradients have to last through the next forward.
    if job.accumulates and job.accumulate_grad_batches == 1 and not job.clear_gradients_first:
        yield _change("clear_gradients", clear_gradients_first=True)
    if estimate.breakdown.get("optimizer_state", 0) < _NOTABLE_STATE * min(estimate.peak_bytes, estimate.budget_bytes):
        return
    # Lightning refuses to clip for an optimizer that unscales the gradients itself, as fused ones do.
    if not (job.loop and job.loop.arguments["gradient_clip_val"] and job.precision == "16-mixed"):
        yield _change("fused_optimizer", group="optimizer", optimizer_edit="fused")
    if job.target.gpu and job.parallelism.keeps_weights_whole:
        yield _change("8_bit_optimizer", is_exact=False, group="optimizer", optimizer_edit="8_bit")


def _strategies(job: Job, structure: Structure) -> Iterator[Change]:
    parallelism = job.parallelism
    if parallelism.kind == "ddp" and not parallelism.gradient_as_bucket_view:
        yield _change("bucket_views", group="strategy", parallelism=replace(parallelism, gradient_as_bucket_view=True))
    lacks_a_policy = parallelism.fsdp and parallelism.fsdp.wrap_policy is None and structure.blocks
    if parallelism.world_size > 1 and (parallelism.kind == "ddp" or lacks_a_policy):
        yield from filter(None, [sharding(job, structure, parallelism.world_size)])


def sharding(job: Job, structure: Structure, world_size: int) -> Change | None:
    """The job's own sharding over so many devices, or else FSDP with each repeated block as a unit."""
    from torch.distributed.fsdp import MixedPrecision
    from torch.distributed.fsdp.wrap import CustomPolicy

    own = job.parallelism
    if own.zero or (own.fsdp and own.fsdp.wrap_policy is not None):
        fsdp = own.fsdp and replace(
            own.fsdp, shards=world_size if own.fsdp.shards == own.world_size else min(own.fsdp.shards, world_size)
        )
        return _change("own_sharding", own.name, parallelism=replace(own, world_size=world_size, fsdp=fsdp))
    if own.kind not in ("single", "ddp", "fsdp") or not job.target.gpu or structure.is_quantized:
        return None
    policy: Any = CustomPolicy(lambda module: is_a(module, *structure.kinds)) if structure.blocks else None
    # Without Lightning, nothing derives FSDP's own precision from the run's.
    mixed = MixedPrecision() if job.framework in ("torch", "transformers") else None
    new = parallelism_of(FSDPStrategy(auto_wrap_policy=policy, mixed_precision=mixed), world_size)
    if own.fsdp:
        new = replace(own, world_size=world_size, fsdp=replace(own.fsdp, wrap_policy=policy, shards=world_size))
    names = ", ".join(sorted(structure.kinds))
    return _change("sharding" if names else "sharding_whole", names, group="strategy", parallelism=new)


def _is_compiled(evaluation: Evaluation) -> bool:
    return COMPILE in evaluation.estimate.overhead or Compiled() in evaluation.records


def compiling(evaluation: Evaluation, structure: Structure) -> Iterator[Change]:
    """Repeated blocks share one graph, so compiling each takes a fraction of the time that the whole model would."""
    job, estimate = evaluation.job, evaluation.estimate
    fusible_bytes = sum(estimate.breakdown.get(name, 0) for name in ("activations", "temporaries"))
    names = list(structure.blocks) or structure.parts
    is_worth_it = job.target.gpu and job.stage == "fit" and fusible_bytes >= _WORTH_COMPILING_BYTES
    if is_worth_it and names and not _is_compiled(evaluation):
        kinds = " and ".join(structure.kinds)
        what = f"each {kinds}" if kinds else " and ".join(name or "the model" for name in names)
        yield _edit("compile", what, CompileModules(tuple(names)))


def _segments(job: Job) -> Iterator[Change]:
    if (changed := with_expandable_segments(job)) is not None:
        yield Change(
            Setting("allocator", changed.target.allocator_config), lambda job: with_expandable_segments(job) or job
        )


def with_expandable_segments(job: Job) -> Job | None:
    """The job with that allocator setting, or None if it is on already or torch would ignore it."""
    target, config = job.target, job.target.allocator_config
    ignored = target.live and sys.platform == "win32"
    if target.kind != "cuda" or ignored or parse_settings(config).expandable_segments:
        return None
    config = ",".join(filter(None, (config, "expandable_segments:True")))
    segments = tuple(segment._replace(is_fixed=False) for segment in target.segments)
    return replace(job, target=replace(target, allocator_config=config, segments=segments))
