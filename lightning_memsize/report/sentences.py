"""The wording of failures, omissions and fixes."""

from lightning_memsize.records.figures import Fix
from lightning_memsize.records.notes import Failure, FixKind, Note, Omission, TriedFix, Uncounted, Unmodelled

_FAILURES = {
    "no_batch": "No batch was available, so only weights, gradients and optimizer state are counted.",
    "stream": "No batch can be read before the run starts, because {detail}.",
    "unreadable": "No batch could be read before the run starts: {detail}.",
    "takes_iterator": "{detail} takes dataloader_iter, so it has no batch to rehearse on.",
    "untraceable": "The {step} could not be traced{place}: {detail}.",
    "machinery": "The step could not be traced with {versions}: {detail}.",
    "internal": "The estimate failed with {detail}.",
}
_OMISSIONS: dict[Unmodelled | Uncounted, str] = {
    "setting": "{} is not modelled.",
    "strategy": "The strategy {} is not modelled: the figures are those of the whole model on one device.",
    "strategy_method": "{}, which is not modelled: the figures are those of {}.",
    "tensor_parallel": (
        "Tensor parallelism is not modelled: the figures are those of a model that is not split that way."
    ),
    "point_to_point": "The step sends tensors between ranks, as pipeline parallelism does, which is not modelled.",
    "ddp_hook": "What DDP's communication hook {} keeps is not modelled.",
    "fsdp_wrapped": "Modules that FSDP has already wrapped are not modelled. Use estimate() before they are.",
    "fsdp_generator": "What FSDP ignores is given as a generator, which cannot be read twice. Pass a list.",
    "fsdp_units": "FSDP's units could not be worked out ({}).",
    "fsdp_unused": "No call of fully_shard was seen, so the figures are those of the whole model on one device.",
    "fsdp_control": "What FSDP2's {} keeps in memory is not modelled.",
    "deepspeed_partitioned": (
        "Weights that DeepSpeed has already partitioned are not modelled. Use estimate() beforehand."
    ),
    "validation_unread": "Validation is not in these figures: its batches cannot be read before it runs.",
    "validation_untraced": (
        'Validation could not be traced on this batch, and is not counted. Estimate it with stage="validate".'
    ),
    "optimizer_state": "The optimizer's state could not be worked out, and is not counted.",
    "compiled": (
        "The module is compiled. This is the eager figure: torch.compile usually needs less, but can need more."
    ),
    "setup": "The module's setup() was not run. If it builds layers, call it before estimate().",
    "predictions": "Predictions that the Trainer collects over the epoch are not counted.",
    "unfreezing": "{} may unfreeze layers later, which needs more memory than is counted here.",
    "later_accumulation": "{} may start accumulating later, which keeps gradients alive through backward.",
    "averaged_model": "The averaged model of {} is not counted.",
    "callbacks": "Memory that other callbacks take is not counted: {}.",
    "unknown_op": "Only the outputs of the op {} are counted: what else its kernel allocates is not known.",
    "library_workspace": "The workspaces of {} are not counted: only that library knows their size.",
    "ddp_hook_copies": "Short-lived copies of buckets in DDP's {} are not counted.",
    "offloaded": "The host memory for offloaded weights, gradients and optimizer state is not checked.",
}
_FIXES: dict[FixKind, tuple[str, str]] = {
    "batch": ("Smaller batch", "{}"),
    "validation_batch": ("Validation batch", "a validation batch_size={}"),
    "single_precision": ("Single precision", 'precision="{}"'),
    "mixed_precision": ("Mixed precision", 'precision="{}"'),
    "half_precision": ("Half precision", 'precision="{}"'),
    "checkpointing_switch": ("Checkpointing", "{}.gradient_checkpointing_enable()"),
    "checkpointing_blocks": (
        "Checkpointing",
        "call each {} as torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)",
    ),
    "fused_optimizer": ("Fused optimizer", "pass fused=True to the optimizer"),
    "clear_gradients": ("Clear gradients", "self.zero_grad() in on_train_batch_start"),
    "bucket_views": ("Bucket views", "DDPStrategy(gradient_as_bucket_view=True)"),
    "sharding": ("Sharding", "{}"),
    "allocator": ("Allocator", "PYTORCH_CUDA_ALLOC_CONF={}"),
}


def sentence(note: Note) -> str:
    if isinstance(note, Omission):
        return _OMISSIONS[note.kind].format(note.subject, note.detail)
    if not isinstance(note, Failure):
        return note
    where = {"in": note.op, "at": note.line, "with": note.versions}
    place = " ".join(f"{word} {what}" for word, what in where.items() if what)
    step = "validation step" if note.in_validation else "step"
    return _FAILURES[note.kind].format(**vars(note), step=step, place=f" ({place})" if place else "")


def worded(fix: TriedFix) -> Fix:
    title, setting = _FIXES[fix.kind]
    return Fix(
        title, setting.format(fix.value), fix.estimate.peak_bytes, fix.estimate.required_bytes, fix.estimate.fits
    )
