"""This module lists the changes that might save memory in a run. `fixes.py` finds out which of them do."""

import json
import keyword
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch.strategies import FSDPStrategy

from lightning_memsize._compat.classes import is_a
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.memory.allocator.settings import parse_settings
from lightning_memsize.plan.estimator import Evaluation
from lightning_memsize.plan.search.structure import Structure
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.block_names import parse_span, shorten
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.edits import (
    CheckpointBlocks,
    ChunkLoss,
    CompileModules,
    ModuleEdit,
    SetBatchSize,
)
from lightning_memsize.records.figures import COMPILE
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Compiled, FixKind, Setting
from lightning_memsize.records.parallelism import Parallelism
from lightning_memsize.records.savings import Savings
from lightning_memsize.records.target import Target
from lightning_memsize.units import GIB

# A GPU has native bfloat16 from this compute capability on.
BFLOAT16_CAPABILITY = (8, 0)
# With fewer activations and temporaries than this, what compiling saves is not worth the time to find out.
_WORTH_COMPILING_BYTES = GIB
# An optimizer whose state is below this share of both the peak and the budget is not worth another estimate.
_NOTABLE_STATE_SHARE = 0.02


@dataclass(frozen=True, eq=False)
class Change:
    """One thing that the user could do to save memory, and what it does to a job.

    A change is plain data, so it can be pickled if the job can. Changes compare by identity, since they may hold
    batches. Compare their `setting` to tell whether two say the same.
    """

    setting: Setting
    """What the user is told to do."""
    job_fields: dict[str, Any] = field(default_factory=dict)
    """The fields of the Job that get new values."""
    edit: ModuleEdit | None = None
    """An edit of the module, which is made after those that the job has."""
    is_exact: bool = True
    """Whether the run gives the same results with the change, up to rounding."""
    group: Literal["precision", "optimizer", "strategy"] | None = None
    """Changes of the same group exclude each other."""

    def apply(self, job: Job) -> Job:
        """Return the job with this change made."""
        changed = replace(job, **self.job_fields)
        if self.edit is None:
            return changed
        return changed.edited(self.edit)


def changes_for(evaluation: Evaluation, structure: Structure, blocks: tuple[str, ...]) -> list[Change]:
    """Return the changes that apply to a run, the least drastic first. Smaller batches and compiling are left out.

    `blocks` are those to checkpoint, if any can be.
    """
    job = evaluation.job
    if job.stage != "fit":
        return [*_allocator_changes(job), *_precision_changes(job)]
    changes = [*_allocator_changes(job), *_optimizer_changes(evaluation)]
    if blocks:
        changes.append(checkpointing(job, blocks))
    if (chunking := chunked_loss(evaluation, structure)) is not None:
        changes.append(chunking)
    return [*changes, *_strategy_changes(job, structure), *_precision_changes(job)]


# Batch sizes.


def smaller_batch(workload: Workload, structure: Structure, size: int) -> Change:
    """Return the change to a smaller batch, with the gradient accumulation that keeps the effective batch."""
    assert workload.main is not None and workload.batch_size is not None
    job = workload.job
    requested = job.batch_size or workload.batch_size
    factor = 1
    if job.accumulates:
        factor = BatchChoice(requested, requested).split_to(size).factor
    accumulate = job.accumulate_grad_batches * factor

    setting = Setting("batch", str(size))
    if factor > 1:
        setting = setting._replace(accumulate=str(accumulate))
    trains_the_same = size * factor == requested and not structure.has_batch_norm
    # The fields and the edit are those that `Workload.at` sets.
    return Change(
        setting,
        {"batches": workload.main.batches(size), "batch_size": size, "accumulate_grad_batches": accumulate},
        edit=SetBatchSize(workload.batch_size, size),
        is_exact=job.stage != "fit" or trains_the_same,
    )


def smaller_validation_batch(workload: Workload, size: int) -> Change:
    """Return the change to a smaller batch for the validation inside `fit`."""
    assert workload.validation is not None
    return Change(Setting("validation_batch", str(size)), {"validation_batches": workload.validation.batches(size)})


# The allocator.


def _allocator_changes(job: Job) -> Iterator[Change]:
    target = with_expandable_segments(job.target)
    if target is not None:
        yield Change(Setting("allocator", target.allocator_config), {"target": target})


def with_expandable_segments(target: Target) -> Target | None:
    """Return the target with the allocator's expandable segments on, or None if they are on or would be ignored."""
    is_on_windows = target.live and sys.platform == "win32"
    if target.kind != "cuda" or is_on_windows:
        return None
    if parse_settings(target.allocator_config).expandable_segments:
        return None

    config = "expandable_segments:True"
    if target.allocator_config:
        config = f"{target.allocator_config},{config}"
    segments = tuple(segment._replace(is_fixed=False) for segment in target.segments)
    return replace(target, allocator_config=config, segments=segments)


# The optimizer.


def _optimizer_changes(evaluation: Evaluation) -> Iterator[Change]:
    job = evaluation.job
    estimate = evaluation.estimate
    # Under gradient accumulation, the gradients have to last through the next forward pass.
    steps_after_every_batch = job.accumulates and job.accumulate_grad_batches == 1
    if steps_after_every_batch and not job.clear_gradients_first:
        yield Change(Setting("clear_gradients"), {"clear_gradients_first": True})

    notable_bytes = _NOTABLE_STATE_SHARE * min(estimate.peak_bytes, estimate.budget_bytes)
    if estimate.breakdown.get("optimizer_state", 0) < notable_bytes:
        return
    # Lightning refuses to clip for an optimizer that unscales the gradients itself, as fused ones do.
    clips_gradients = job.loop is not None and bool(job.loop.arguments["gradient_clip_val"])
    if not (clips_gradients and job.precision == "16-mixed"):
        yield Change(Setting("fused_optimizer"), {"optimizer_edit": "fused"}, group="optimizer")
    if job.target.gpu is not None and job.parallelism.keeps_weights_whole:
        yield Change(Setting("8_bit_optimizer"), {"optimizer_edit": "8_bit"}, is_exact=False, group="optimizer")


# Edits of the module.


def checkpointing(job: Job, blocks: tuple[str, ...]) -> Change:
    """Return the change that checkpoints these blocks."""
    # A script's several models each get a call of their own.
    has_several_models = job.script_loop is not None and type(job.module) is torch.nn.ModuleDict
    names_by_model: dict[str, list[str]] = {}
    for block in blocks:
        model_name = ""
        if has_several_models:
            model_name = parse_span(block)[0].partition(".")[0]
        names_by_model.setdefault(model_name, []).append(block.removeprefix(model_name).removeprefix("."))
    calls = []
    for model_name, names in names_by_model.items():
        arguments = [
            _expression_for(model_name, job),
            *(json.dumps(name, ensure_ascii=False) for name in shorten(names)),
        ]
        calls.append(f"lightning_memsize.checkpoint_blocks({', '.join(arguments)})")
    return Change(Setting("checkpointing", "; ".join(calls)), edit=CheckpointBlocks(blocks))


def chunked_loss(evaluation: Evaluation, structure: Structure) -> Change | None:
    """Return `chunk_loss` on the module's head, or None unless it has one and chunking would take effect."""
    job = evaluation.job
    parallelism = job.parallelism
    head = structure.head
    if head is None or is_compiled(evaluation):
        return None
    # The head's weights must still be whole when the loss is taken.
    is_in_an_outer_unit = parallelism.fsdp is not None and not structure.is_head_wrapped
    if not (parallelism.keeps_weights_whole or is_in_an_outer_unit):
        return None
    # No wrapper may have looked at the head's output by then, as DDP or FSDP around a script's own model does.
    if job.script_loop is not None and parallelism.kind != "single":
        return None
    return Change(Setting("chunked_loss", _expression_for(head, job)), edit=ChunkLoss(head))


def settings_of(savings: Savings, job: Job) -> tuple[Setting, ...]:
    """Return what the user would write to have these savings for good."""
    settings = []
    if savings.blocks:
        settings.append(checkpointing(job, savings.blocks).setting)
    if savings.chunked_head is not None:
        settings.append(Setting("chunked_loss", _expression_for(savings.chunked_head, job)))
    if savings.clears_gradients:
        settings.append(Setting("clear_gradients"))
    return tuple(settings)


def _expression_for(name: str, job: Job) -> str:
    """Return the Python for a submodule's qualified name, such as ``self.net[1]`` for "net.1".

    A LightningModule is `self`, as in its own `__init__`, and a plain module `model`. A script's several models are in
    a ModuleDict of ours, under their own names.
    """
    module: Any = job.module
    parts = name.split(".") if name else []
    expression = "self" if is_a(module, "LightningModule") else "model"
    if job.script_loop is not None and type(module) is torch.nn.ModuleDict and parts:
        expression = parts.pop(0)
        module = module[expression]
    for part in parts:
        is_sequence = isinstance(module, torch.nn.Sequential | torch.nn.ModuleList)
        # A module that is built only in the rehearsal is not here to be looked at.
        is_index = part.isdecimal() and (module is None or (is_sequence and _is_at_index(module, part)))
        if is_index:
            expression += f"[{part}]"
        elif isinstance(module, torch.nn.ModuleDict):
            expression += f'["{part}"]'
        elif part.isidentifier() and not keyword.iskeyword(part):
            expression += f".{part}"
        else:
            expression += f'.get_submodule("{part}")'
        module = getattr(module, part, None)
    return expression


def _is_at_index(container: Any, name: str) -> bool:
    """A slice of a Sequential keeps the names of its layers, which are then not their indices."""
    return int(name) < len(container) and container[int(name)] is getattr(container, name, None)


def compiling(evaluation: Evaluation, structure: Structure) -> Change | None:
    """Return the change that applies `torch.compile`, or None if that is not worth an estimate.

    Repeated blocks share one graph, so compiling each takes a fraction of the time that the whole model would.
    """
    job = evaluation.job
    if job.target.gpu is None or job.stage != "fit" or is_compiled(evaluation):
        return None
    breakdown = evaluation.estimate.breakdown
    fusible_bytes = breakdown.get("activations", 0) + breakdown.get("temporaries", 0)
    if fusible_bytes < _WORTH_COMPILING_BYTES:
        return None

    if structure.blocks:
        names = tuple(structure.blocks)
        description = "each " + " and ".join(structure.block_classes)
    elif structure.called_modules:
        names = tuple(structure.called_modules)
        description = " and ".join(_expression_for(name, job) for name in names)
    else:
        return None
    return Change(Setting("compile", description), edit=CompileModules(names))


def is_compiled(evaluation: Evaluation) -> bool:
    """Return whether the step calls compiled code, be that followed or only allowed for."""
    return COMPILE in evaluation.estimate.overhead or Compiled() in evaluation.records


# The strategy.


def _strategy_changes(job: Job, structure: Structure) -> Iterator[Change]:
    parallelism = job.parallelism
    is_ddp = parallelism.kind == "ddp"
    if is_ddp and not parallelism.gradient_as_bucket_view:
        with_views = replace(parallelism, gradient_as_bucket_view=True)
        yield Change(Setting("bucket_views"), {"parallelism": with_views}, group="strategy")

    lacks_a_policy = parallelism.fsdp is not None and parallelism.fsdp.wrap_policy is None
    could_shard_more = is_ddp or (lacks_a_policy and bool(structure.blocks))
    if parallelism.world_size > 1 and could_shard_more:
        change = sharding(job, structure, parallelism.world_size)
        if change is not None:
            yield change


def sharding(job: Job, structure: Structure, world_size: int) -> Change | None:
    """Return the change that shards the model over so many devices, or None if it cannot be sharded.

    A job with DeepSpeed or an FSDP policy keeps its own sharding. Any other gets FSDP with each repeated block as a
    unit.
    """
    current = job.parallelism
    has_a_policy = current.fsdp is not None and current.fsdp.wrap_policy is not None
    if current.zero is not None or has_a_policy:
        return Change(Setting("own_sharding", current.name), {"parallelism": _with_world_size(current, world_size)})
    if current.kind not in ("single", "ddp", "fsdp") or job.target.gpu is None or structure.is_quantized:
        return None

    if structure.blocks:
        setting = Setting("sharding", ", ".join(sorted(structure.block_classes)))
    else:
        setting = Setting("sharding_whole")
    return Change(setting, {"parallelism": _fsdp_by_blocks(job, structure, world_size)}, group="strategy")


def _with_world_size(parallelism: Parallelism, world_size: int) -> Parallelism:
    """Return the same strategy on another number of devices. FSDP that shards within smaller groups keeps them."""
    fsdp = parallelism.fsdp
    if fsdp is None:
        return replace(parallelism, world_size=world_size)
    if fsdp.shards == parallelism.world_size:
        shards = world_size
    else:
        shards = min(fsdp.shards, world_size)
    return replace(parallelism, world_size=world_size, fsdp=replace(fsdp, shards=shards))


def _fsdp_by_blocks(job: Job, structure: Structure, world_size: int) -> Parallelism:
    """Return FSDP with a unit for each repeated block. A job that has FSDP already keeps its other arguments."""
    from torch.distributed.fsdp import MixedPrecision
    from torch.distributed.fsdp.wrap import CustomPolicy

    policy: Any = None
    if structure.blocks:
        policy = CustomPolicy(partial(_is_block, structure.block_classes))

    current = job.parallelism
    if current.fsdp is not None:
        fsdp = replace(current.fsdp, wrap_policy=policy, shards=world_size)
        return replace(current, world_size=world_size, fsdp=fsdp)

    mixed_precision = None
    if job.framework in ("torch", "transformers"):
        # Without Lightning, nothing derives FSDP's own precision from the run's.
        mixed_precision = MixedPrecision()
    return parallelism_of(FSDPStrategy(auto_wrap_policy=policy, mixed_precision=mixed_precision), world_size)


def _is_block(block_classes: list[str], module: torch.nn.Module) -> bool:
    return is_a(module, *block_classes)


# The precision.


def _precision_changes(job: Job) -> Iterator[Change]:
    """Yield each precision that is lower than the job's, from the highest to the lowest."""
    gpu = job.target.gpu
    has_bfloat16 = gpu is None or gpu.capability >= BFLOAT16_CAPABILITY
    half = "bf16" if has_bfloat16 else "16"
    # Weights that are kept in float16 do not train stably.
    may_halve_weights = has_bfloat16 or job.stage != "fit"

    precisions: dict[FixKind, str] = {}
    if job.precision == "64-true":
        precisions["single_precision"] = "32-true"
    if job.precision in ("64-true", "32-true"):
        precisions["mixed_precision"] = f"{half}-mixed"
    if job.precision in ("64-true", "32-true", "16-mixed", "bf16-mixed") and may_halve_weights:
        precisions["half_precision"] = f"{half}-true"

    for kind, precision in precisions.items():
        if job.script_loop is None or precision in job.script_loop.precisions:
            yield Change(Setting(kind, precision), {"precision": precision}, is_exact=False, group="precision")
