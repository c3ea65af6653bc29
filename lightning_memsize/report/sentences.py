"""The sentences for the records of `records/notes.py`: failures, omissions, growth, late peaks and fixes.

Code decides by a record's kind, and only this module turns the record into text. The tables of templates come first,
then the functions for notes, and then those for fixes.
"""

from typing import NamedTuple

from lightning_memsize.records.figures import Fix
from lightning_memsize.records.notes import (
    PREDICTIONS,
    Compiled,
    Failure,
    FixKind,
    Framework,
    Growth,
    LatePeak,
    LaterTest,
    Missing,
    Note,
    NothingFits,
    Omission,
    Setting,
    TriedFix,
    Uncounted,
    Unmodelled,
)
from lightning_memsize.report.wording import justified_verdict
from lightning_memsize.units import format_bytes


class _HostTerm(NamedTuple):
    """The words for one use of the host's memory."""

    description: str
    remedy: str


class _FixWording(NamedTuple):
    """The words for one kind of fix."""

    title: str
    template: str
    """The setting as it is written for Lightning's Trainer. ``{}`` is the value of the `Setting`."""


# The note for each kind of `Failure`. `_failure_sentence` fills in the fields.
_FAILURES = {
    "no_batch": "No batch was available, so only weights, gradients and optimizer state are counted.",
    "stream": "No batch can be read before the run starts, because {detail}.",
    "unreadable": "No batch could be read before the run starts: {detail}.",
    "untraceable": "The {step} could not be traced{place}: {detail}.{remedy}",
    "too_long": "The {step} could not be traced{place}: {detail}.",
    "out_of_time": "Planning reached its time_limit before the {step} was traced. Raise that to get a full estimate.",
    "crashed": "The {step} could not be traced: {detail}.",
    "machinery": "The step could not be traced with {versions}: {detail}.",
    "internal": "The estimate failed with {detail}.",
}
# The note for each kind of `Omission`. The first field is its subject, and the second its detail.
_OMISSIONS: dict[Unmodelled | Missing | Uncounted, str] = {
    "setting": "{} is not modelled.",
    "strategy": "The strategy {} is not modelled: the figures are those of the whole model on one device.",
    "strategy_method": "{}, which is not modelled: the figures are those of {}.",
    "point_to_point": "The step sends tensors between ranks, as pipeline parallelism does, which is not modelled.",
    "ddp_hook": "What DDP's communication hook {} keeps is not modelled.",
    "fsdp_wrapped": "Modules that FSDP has already wrapped are not modelled. Use estimate() before they are.",
    "fsdp_generator": "What FSDP ignores is given as a generator, which cannot be read twice. Pass a list.",
    "fsdp_units": "FSDP's units could not be worked out ({}).",
    "fsdp_unused": "No call of fully_shard was seen, so the figures are those of a model that FSDP does not split.",
    "fsdp_control": "What FSDP2's {} keeps in memory is not modelled.",
    "deepspeed_partitioned": (
        "Weights that DeepSpeed has already partitioned are not modelled. Use estimate() beforehand."
    ),
    "validation_unread": "Validation is not in these figures: its batches cannot be read before it runs.",
    "validation_untraced": 'Validation is not counted. {1} Estimate it with stage="validate".',
    "loader_unreached": "The loop's first steps do not use its loader of {}, whose batches are larger.",
    "rivals_unranked": (
        "Of the loop's several training loaders, one has batches that are smaller than the planned one but longer, and "
        "those were not rehearsed."
    ),
    "optimizer_idle": "{} did not step twice in the loop's first steps, and what it takes may not be counted.",
    "hook_untraced": "{} could not be traced, and what it takes from there on is not counted: {}.",
    "later_untraced": "{} could not be traced, and is not counted: {}.",
    "endless_growth": "There is room for what {} keeps of about {} more batches.",
    "host_short": "The host will run out of memory: the run needs {}.",
    "shared_short": "Loader workers will fill /dev/shm: they need {} and it has {} free.",
    "optimizer_state": "The optimizer's state could not be worked out, and is not counted.",
    "compiled": (
        "The step is compiled. This is the eager figure, with room added: torch.compile usually needs less, but can "
        "need more."
    ),
    "compile_unfollowed": "What torch.compile makes of the step could not be followed: {}.",
    "setup": "The module's setup() was not run. If it builds layers, call it before estimate().",
    "unprotected": (
        "This system cannot keep a process from writing files, so only the steps were rehearsed, and no hook or loader."
    ),
    "hook_skipped": "{} was not rehearsed, and what it takes is not counted.",
    "placeholders": "These objects could not be sent to the process that rehearses, and did nothing there: {}.",
    "hook_stopped": "{} stopped in the rehearsal, so what it takes from there on is not counted: {}.",
    "hook_on_host": "What {} does with NumPy, Python values or plots is not counted.",
    "later_stopped": "{} stopped in the rehearsal, and is not counted: {}.",
    "reloaded": "The loaders are built again for later epochs, and only the first was read.",
    "placeholder_decides": (
        "The step goes by values at {} that depend on the weights, and was given placeholders. If real ones lead to "
        "more work, leave room for it."
    ),
    "tail": "{}. Raise scan_seconds to read them all.",
    "tail_uncounted": "{}. Another may be {} times their largest, and not fit. Raise scan_seconds to read them all.",
    "unknown_op": "Only the outputs of the op {} are counted: what else its kernel allocates is not known.",
    "library_workspace": "The workspaces of {} are not counted: only that library knows their size.",
    "convolution_workspace": (
        "Convolutions' workspaces follow a rule of thumb, since this torch has no cuDNN that can be asked about the "
        "GPU. A CUDA build of torch 2.8 or later has one."
    ),
    "ddp_hook_copies": "Short-lived copies of buckets in DDP's {} are not counted.",
}
_LEAVE_ROOM = "Leave room for it, and watch the measured peaks"
# What the first line of a report says is missing, and what to do about it, for each kind of `Omission`.
# The first field is the omission's subject, and the second the advice for the host.
_MISSING = {
    "validation_unread": "validation is not counted yet. It will be at its first batch",
    "validation_untraced": 'validation is not counted. Estimate it with stage="validate"',
    "loader_unreached": f"a loader with larger batches is not counted. {_LEAVE_ROOM}",
    "optimizer_idle": f"an optimizer is not counted. {_LEAVE_ROOM}",
    "hook_untraced": f"{{}} is not counted. {_LEAVE_ROOM}",
    "hook_skipped": f"{{}} is not counted. {_LEAVE_ROOM}",
    "later_untraced": f"a later part of the run is not counted. {_LEAVE_ROOM}",
    "tail_uncounted": "samples that were not read may be larger. Raise scan_seconds",
    "endless_growth": "{} grows for as long as the run lasts. Clear it, or keep less in it",
    "host_short": "the host lacks memory, mostly for {1}",
    "shared_short": "/dev/shm is too small. Lower num_workers or prefetch_factor, or enlarge it",
}
_HOST_TERMS = {
    "loaders": _HostTerm("the loaders' batches", "Lower num_workers or prefetch_factor"),
    "collected": _HostTerm("collected outputs", "Keep less from each batch"),
    "offloaded": _HostTerm("offloaded state", "Offload less, or use more machines"),
    "paged": _HostTerm("paged optimizer state", "Train fewer weights"),
    "checkpoint": _HostTerm("saving a checkpoint", "Pass save_weights_only=True, or save sharded checkpoints"),
}
# The note for each cause of a `LatePeak`.
_LATE_PEAKS = {
    "epoch": "The peak comes later, by epoch {number:,}.",
    "step": "The peak comes later, at step {number:,}.",
    "unfreezing": "The peak comes from epoch {number:,}, when {subject} is unfrozen.",
    "accumulation": "The peak comes from epoch {number:,}, when gradients start to accumulate.",
    "loader": "The peak comes by epoch {number:,}, when the loader has larger batches.",
    "rank": "The step depends on the rank, and these figures are for rank {number:,}, which needs the most.",
    "random_choice": "The step makes a random choice{at}, and this plan is for the worst.",
    "branch": "The step branches{at} on a value that depends on the weights. This plan is for the heavier way.",
    "values": "Sizes depend on the values in a batch, and this plan is for the worst that the samples seen make.",
    "hook": "The peak comes in {subject}, whatever the batch size. Move what it builds to the CPU first.",
    "growing_model": "The peak comes after step {number:,}, as the model keeps getting more weights until then.",
    "end": "The peak comes at the end of each {subject} epoch.",
}
_FIXES: dict[FixKind, _FixWording] = {
    "batch": _FixWording("Smaller batch", "batch_size={}"),
    "validation_batch": _FixWording("Validation batch", "a validation batch_size={}"),
    "single_precision": _FixWording("Single precision", 'precision="{}"'),
    "mixed_precision": _FixWording("Mixed precision", 'precision="{}"'),
    "half_precision": _FixWording("Half precision", 'precision="{}"'),
    "checkpointing": _FixWording("Checkpointing", "{}"),
    "chunked_loss": _FixWording("Chunked loss", "lightning_memsize.chunk_loss({})"),
    "8_bit_optimizer": _FixWording("8-bit optimizer", "bitsandbytes.optim.AdamW8bit, or Adam8bit for Adam"),
    "fused_optimizer": _FixWording("Fused optimizer", "pass fused=True to the optimizer"),
    "clear_gradients": _FixWording("Clear gradients", "self.zero_grad() in on_train_batch_start"),
    "bucket_views": _FixWording("Bucket views", "DDPStrategy(gradient_as_bucket_view=True)"),
    "sharding": _FixWording("Sharding", "FSDPStrategy(auto_wrap_policy={{{}}})"),
    "sharding_whole": _FixWording("Sharding", 'strategy="fsdp"'),
    "own_sharding": _FixWording("Sharding", "{}"),
    "compile": _FixWording("Compile the model", "call compile() on {}"),
    "allocator": _FixWording("Allocator", "PYTORCH_CUDA_ALLOC_CONF={}"),
}
_TEMPLATES_WITHOUT_TRAINER: dict[FixKind, str] = {
    "clear_gradients": "call optimizer.zero_grad() right after optimizer.step()"
}
# The templates that take the place of those in `_FIXES` when something other than Lightning's Trainer runs the loop.
_TEMPLATES_BY_FRAMEWORK: dict[Framework, dict[FixKind, str]] = {
    "fabric": _TEMPLATES_WITHOUT_TRAINER,
    "torch": {
        **_TEMPLATES_WITHOUT_TRAINER,
        "mixed_precision": "call the model under torch.autocast in {dtype}, and cast its output to float",
        "bucket_views": "pass gradient_as_bucket_view=True to DistributedDataParallel",
        "sharding": "FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy({{{}}}), use_orig_params=True)",
        "sharding_whole": "FullyShardedDataParallel(model, use_orig_params=True)",
    },
    "transformers": {
        **_TEMPLATES_WITHOUT_TRAINER,
        "batch": "per_device_train_batch_size={}",
        "validation_batch": "per_device_eval_batch_size={}",
        "mixed_precision": "{flag}=True",
        "8_bit_optimizer": 'optim="adamw_bnb_8bit"',
        "fused_optimizer": 'optim="adamw_torch_fused"',
        "sharding": "FSDP with each {} wrapped",
        "sharding_whole": "FSDP",
    },
}


def sentence(note: Note) -> str:
    """Return the text of a note, as the report prints it."""
    if isinstance(note, Failure):
        return _failure_sentence(note)
    if isinstance(note, Omission):
        return _OMISSIONS[note.kind].format(note.subject, note.detail)
    if isinstance(note, Growth):
        return _growth_sentence(note)
    if isinstance(note, LatePeak):
        return _late_peak_sentence(note)
    if isinstance(note, LaterTest):
        return _later_test_sentence(note)
    if isinstance(note, Compiled):
        return "These figures are for the compiled step. Those for each layer are from the eager one."
    return note


def _failure_sentence(failure: Failure) -> str:
    remedy = ""
    is_custom_op = "::" in failure.op.removeprefix("aten::")
    if failure.library or is_custom_op:
        remedy = " Say what that call allocates with describe_op(), or leave room for it."
    return _FAILURES[failure.kind].format(
        step="validation step" if failure.in_validation else "step",
        place=_failure_place(failure),
        detail=failure.detail,
        versions=failure.versions,
        remedy=remedy,
    )


def _failure_place(failure: Failure) -> str:
    """Return what is known of where a step failed, such as `` (in my::op, from my_library at model.py:7)``."""
    parts = []
    if failure.op and failure.library:
        parts.append(f"in {failure.op}, from {failure.library}")
    elif failure.op or failure.library:
        parts.append(f"in {failure.op or failure.library}")
    if failure.line:
        parts.append(f"at {failure.line}")
    if failure.versions:
        parts.append(f"with {failure.versions}")
    if not parts:
        return ""
    return f" ({' '.join(parts)})"


def _late_peak_sentence(late_peak: LatePeak) -> str:
    return _LATE_PEAKS[late_peak.cause].format(
        number=late_peak.number,
        subject=late_peak.subject or "more of the model",
        at=f" at {late_peak.subject}" if late_peak.subject else "",
    )


def _later_test_sentence(test: LaterTest) -> str:
    if not test.shortfall:
        return "The test loader could not be planned ahead. It will be when trainer.test() starts."
    return (
        f"trainer.test() will not fit after this run: it {test.shortfall}. Lower the batch size of test_dataloader(), "
        'or pass action="scale".'
    )


def holder_of(growth: Growth) -> str:
    """Return the most precise name for what keeps the memory: an attribute, a line of code, or just the step."""
    if growth.holder:
        return growth.holder
    if growth.line:
        return f"the code at {growth.line}"
    return "the step"


def _growth_sentence(growth: Growth) -> str:
    size_bytes = growth.device_bytes + growth.host_bytes
    where = "" if growth.device_bytes else " on the host"
    keeps = f"{holder_of(growth)} keeps {format_bytes(size_bytes)}{where} from each {growth.phase} batch"
    total = f"{format_bytes(size_bytes * growth.batches)} after {growth.batches:,} batches"
    if growth.is_leak:
        return f"Memory leak: {keeps} and is never cleared: {total}. Clear or reset() it at the end of each epoch."

    # The holder opens the sentence here, but an attribute's name must stay as it is in the code.
    if not growth.holder:
        keeps = keeps[0].upper() + keeps[1:]
    text = f"{keeps}: {total}."
    if not growth.batches:
        text = f"{keeps}. That is not counted, as their number is not known."
    if growth.holder == PREDICTIONS:
        text += " To avoid that, pass return_predictions=False."
    return text


def as_main_cause(note: Growth | LatePeak) -> str:
    """Return a note as the reason why a run does not fit, with a remedy if the note has none of its own."""
    has_remedy = isinstance(note, Growth) and (note.is_leak or note.holder == PREDICTIONS)
    if isinstance(note, Growth) and not has_remedy:
        return f"{sentence(note)} Keep less of it, or move it to the CPU."
    return sentence(note)


def missing(cause: Failure | Omission) -> str:
    """Return what the first line of a report says is missing from the figures, without a final full stop."""
    if isinstance(cause, Failure):
        step = "validation" if cause.in_validation else "the step"
        return f"{step} is not counted. The first note says why"
    if cause.kind not in _MISSING:
        return "part of the run is not modelled. The first note says which"

    # The first line has no room for what follows the subject in parentheses.
    short_subject, _, _ = cause.subject.partition(" (")
    # The detail of "host_short" names the largest use of the host's memory.
    host_advice = ""
    if cause.detail in _HOST_TERMS:
        term = _HOST_TERMS[cause.detail]
        host_advice = f"{term.description}. {term.remedy}"
    return _MISSING[cause.kind].format(short_subject, host_advice)


def paged(size_bytes: int) -> str:
    """Return the note that the state of a paged optimizer is not counted."""
    return (
        f"The optimizer's {format_bytes(size_bytes)} of paged state is not in these figures. It stays on the GPU "
        "while there is room, and is otherwise paged out to the host, which slows each step."
    )


def on_the_host(terms: dict[str, int]) -> str:
    """Return the note on what a run needs of the host's memory. `terms` has the bytes for each use."""
    parts = [f"{format_bytes(size_bytes)} for {_HOST_TERMS[name].description}" for name, size_bytes in terms.items()]
    return f"On the host it also needs {', '.join(parts)}."


def setting_of(setting: Setting, framework: Framework | None = None) -> str:
    """Return a setting as the user would write it for this framework, or for Lightning's Trainer if there is none."""
    template = _FIXES[setting.kind].template
    if framework is not None:
        template = _TEMPLATES_BY_FRAMEWORK[framework].get(setting.kind, template)

    # Only the templates for mixed precision use `dtype` and `flag`.
    if setting.value.startswith("bf16"):
        text = template.format(setting.value, dtype="bfloat16", flag="bf16")
    else:
        text = template.format(setting.value, dtype="float16", flag="fp16")
    if setting.accumulate:
        text += f", {_gradient_accumulation(setting.accumulate, framework)}"
    return text


def _gradient_accumulation(batches: str, framework: Framework | None) -> str:
    if framework is None:
        return f"accumulate_grad_batches={batches}"
    if framework == "transformers":
        return f"gradient_accumulation_steps={batches}"
    return f"with one optimizer step for {batches} batches"


def joined_settings(settings: tuple[Setting, ...], framework: Framework | None) -> str:
    """Return several settings as one line."""
    return "; ".join(setting_of(setting, framework) for setting in settings)


def as_advice(fix: TriedFix, framework: Framework | None = None) -> Fix:
    """Return a fix that was tried as an entry of an estimate's advice."""
    title = "Together"
    if len(fix.settings) == 1:
        title = _FIXES[fix.settings[0].kind].title
    estimate = fix.estimate
    return Fix(
        title=title,
        setting=joined_settings(fix.settings, framework),
        peak_bytes=estimate.peak_bytes,
        required_bytes=estimate.required_bytes,
        fits=justified_verdict(estimate.fits, is_incomplete=bool(estimate.missing)),
    )


def nothing_fits(note: NothingFits, framework: Framework | None) -> str:
    """Return the note that no fix is enough on this device, with the hardware on which the run would fit, if any."""
    text = f"No set of changes fits on {note.device}: the best that was tried needs {format_bytes(note.least_bytes)}."
    places = _places_that_fit(note, framework)
    if not places:
        return text
    condition = "As it is"
    if note.settings:
        condition = f"With {joined_settings(note.settings, framework)}"
    return f"{text} {condition}, the run fits {', or '.join(places)}."


def _places_that_fit(note: NothingFits, framework: Framework | None) -> list[str]:
    places = []
    if note.gpu:
        places.append(f"on one {note.gpu}")
    devices = note.devices
    if devices is not None and devices.count:
        place = f"on {devices.count} x {note.device}"
        if devices.setting is not None:
            place += f" with {setting_of(devices.setting, framework)}"
        places.append(place)
    return places
