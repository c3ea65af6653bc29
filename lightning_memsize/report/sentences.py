"""The wording of failures, omissions and fixes."""

from lightning_memsize.records.figures import Fix
from lightning_memsize.records.notes import (
    PREDICTIONS,
    Compiled,
    Failure,
    FixKind,
    Framework,
    Growth,
    LatePeak,
    Missing,
    Note,
    NothingFits,
    Omission,
    Setting,
    TriedFix,
    Uncounted,
    Unmodelled,
)
from lightning_memsize.units import format_bytes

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
    "unknown_op": "Only the outputs of the op {} are counted: what else its kernel allocates is not known.",
    "library_workspace": "The workspaces of {} are not counted: only that library knows their size.",
    "ddp_hook_copies": "Short-lived copies of buckets in DDP's {} are not counted.",
}
_WATCH = "Leave room for it, and watch the measured peaks"
# For the first line of a report: what is missing, and what to do.
_MISSING = {
    "validation_unread": "validation is not counted yet. It will be at its first batch",
    "validation_untraced": 'validation is not counted. Estimate it with stage="validate"',
    "loader_unreached": f"a loader with larger batches is not counted. {_WATCH}",
    "optimizer_idle": f"an optimizer is not counted. {_WATCH}",
    "hook_untraced": f"{{}} is not counted. {_WATCH}",
    "hook_skipped": f"{{}} is not counted. {_WATCH}",
    "later_untraced": f"a later part of the run is not counted. {_WATCH}",
    "endless_growth": "{} grows for as long as the run lasts. Clear it, or keep less in it",
    "host_short": "the host lacks memory, mostly for {1}",
    "shared_short": "/dev/shm is too small. Lower num_workers or prefetch_factor, or enlarge it",
}
_HOST_TERMS = {
    "loaders": ("the loaders' batches", "Lower num_workers or prefetch_factor"),
    "collected": ("collected outputs", "Keep less from each batch"),
    "offloaded": ("offloaded state", "Offload less, or use more machines"),
    "paged": ("paged optimizer state", "Train fewer weights"),
    "checkpoint": ("saving a checkpoint", "Pass save_weights_only=True, or save sharded checkpoints"),
}
_LATER = {
    "epoch": "The peak comes later, by epoch {number:,}.",
    "step": "The peak comes later, at step {number:,}.",
    "unfreezing": "The peak comes from epoch {number:,}, when {subject} is unfrozen.",
    "accumulation": "The peak comes from epoch {number:,}, when gradients start to accumulate.",
    "loader": "The peak comes by epoch {number:,}, when the loader has been built again.",
    "luck": "The step makes a random choice{at}, and this plan is for the worst.",
    "values": "Sizes depend on the values in a batch, and this plan is for the worst that the samples seen make.",
    "end": "The peak comes at the end of each {subject} epoch.",
}
_FIXES: dict[FixKind, tuple[str, str]] = {
    "batch": ("Smaller batch", "batch_size={}"),
    "validation_batch": ("Validation batch", "a validation batch_size={}"),
    "single_precision": ("Single precision", 'precision="{}"'),
    "mixed_precision": ("Mixed precision", 'precision="{}"'),
    "half_precision": ("Half precision", 'precision="{}"'),
    "checkpointing_switch": ("Checkpointing", "{}"),
    "checkpointing_blocks": (
        "Checkpointing",
        "call each {} as torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)",
    ),
    "chunked_loss": ("Chunked loss", "lightning_memsize.chunk_loss({})"),
    "8_bit_optimizer": ("8-bit optimizer", "bitsandbytes.optim.AdamW8bit, or Adam8bit for Adam"),
    "fused_optimizer": ("Fused optimizer", "pass fused=True to the optimizer"),
    "clear_gradients": ("Clear gradients", "self.zero_grad() in on_train_batch_start"),
    "bucket_views": ("Bucket views", "DDPStrategy(gradient_as_bucket_view=True)"),
    "sharding": ("Sharding", "FSDPStrategy(auto_wrap_policy={{{}}})"),
    "sharding_whole": ("Sharding", 'strategy="fsdp"'),
    "own_sharding": ("Sharding", "{}"),
    "compile": ("Compile the model", "call compile() on {}"),
    "allocator": ("Allocator", "PYTORCH_CUDA_ALLOC_CONF={}"),
}
_IN_ANY_OWN_LOOP: dict[FixKind, str] = {"clear_gradients": "call optimizer.zero_grad() right after optimizer.step()"}
# Where a setting is not written as it is for Lightning's Trainer.
_IN_OWN_LOOPS: dict[Framework, dict[FixKind, str]] = {
    "fabric": _IN_ANY_OWN_LOOP,
    "torch": {
        **_IN_ANY_OWN_LOOP,
        "mixed_precision": "call the model under torch.autocast in {dtype}, and cast its output to float",
        "bucket_views": "pass gradient_as_bucket_view=True to DistributedDataParallel",
        "sharding": "FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy({{{}}}), use_orig_params=True)",
        "sharding_whole": "FullyShardedDataParallel(model, use_orig_params=True)",
    },
    "transformers": {
        **_IN_ANY_OWN_LOOP,
        "batch": "per_device_train_batch_size={}",
        "validation_batch": "per_device_eval_batch_size={}",
        "mixed_precision": "{flag}=True",
        "8_bit_optimizer": 'optim="adamw_bnb_8bit"',
        "fused_optimizer": 'optim="adamw_torch_fused"',
        "sharding": "FSDP with each {} wrapped",
        "sharding_whole": "FSDP",
    },
}
_ACCUMULATION = {None: "accumulate_grad_batches={}", "transformers": "gradient_accumulation_steps={}"}


def sentence(note: Note) -> str:
    if isinstance(note, Omission):
        return _OMISSIONS[note.kind].format(note.subject, note.detail)
    if isinstance(note, Compiled):
        return "These figures are for the compiled step. Those for each layer are from the eager one."
    if isinstance(note, Growth):
        return _growth(note)
    if isinstance(note, LatePeak):
        at = f" at {note.subject}" if note.subject else ""
        return _LATER[note.cause].format(number=note.number, subject=note.subject or "more of the model", at=at)
    if not isinstance(note, Failure):
        return note
    is_foreign = note.library or "::" in note.op.removeprefix("aten::")
    remedy = " Say what that call allocates with describe_op(), or leave room for it." if is_foreign else ""
    where = {"in": ", from ".join(filter(None, (note.op, note.library))), "at": note.line, "with": note.versions}
    place = " ".join(f"{word} {what}" for word, what in where.items() if what)
    step = "validation step" if note.in_validation else "step"
    return _FAILURES[note.kind].format(**vars(note), step=step, remedy=remedy, place=f" ({place})" if place else "")


def holder_of(growth: Growth) -> str:
    return growth.holder or (f"the code at {growth.line}" if growth.line else "the step")


def _growth(growth: Growth) -> str:
    size_bytes, holder = growth.device_bytes + growth.host_bytes, holder_of(growth)
    where = "" if growth.device_bytes else " on the host"
    keeps = f"{holder} keeps {format_bytes(size_bytes)}{where} from each {growth.phase} batch"
    total = f"{format_bytes(size_bytes * growth.batches)} after {growth.batches:,} batches"
    if growth.is_leak:
        return f"Memory leak: {keeps} and is never cleared: {total}. Clear or reset() it at the end of each epoch."
    keeps = keeps.replace("the ", "The ", 1) if not growth.holder else keeps
    counted = f"{keeps}: {total}." if growth.batches else f"{keeps}. That is not counted, as their number is not known."
    return counted + " To avoid that, pass return_predictions=False." * (growth.holder == PREDICTIONS)


def missing(cause: Failure | Omission) -> str:
    if isinstance(cause, Failure):
        step = "validation" if cause.in_validation else "the step"
        return f"{step} is not counted. The first note says why"
    subject, term = cause.subject.partition(" (")[0], ". ".join(_HOST_TERMS.get(cause.detail, ()))
    return _MISSING.get(cause.kind, "part of the run is not modelled. The first note says which").format(subject, term)


def paged(size_bytes: int) -> str:
    return (
        f"The optimizer's {format_bytes(size_bytes)} of paged state is not in these figures. It stays on the GPU "
        "while there is room, and is otherwise paged out to the host, which slows each step."
    )


def on_the_host(terms: dict[str, int]) -> str:
    parts = (f"{format_bytes(size_bytes)} for {_HOST_TERMS[name][0]}" for name, size_bytes in terms.items())
    return f"On the host it also needs {', '.join(parts)}."


def setting_of(setting: Setting, framework: Framework | None = None) -> str:
    text = (_IN_OWN_LOOPS[framework] if framework else {}).get(setting.kind, _FIXES[setting.kind][1])
    is_brain = setting.value.startswith("bf16")
    text = text.format(setting.value, dtype="bfloat16" if is_brain else "float16", flag="bf16" if is_brain else "fp16")
    accumulation = _ACCUMULATION.get(framework, "with one optimizer step for {} batches")
    return f"{text}, {accumulation.format(setting.accumulate)}" if setting.accumulate else text


def worded(fix: TriedFix, framework: Framework | None = None) -> Fix:
    title = _FIXES[fix.settings[0].kind][0] if len(fix.settings) == 1 else "Together"
    setting = "; ".join(setting_of(each, framework) for each in fix.settings)
    fits = None if fix.estimate.fits and fix.estimate.missing else fix.estimate.fits
    return Fix(title, setting, fix.estimate.peak_bytes, fix.estimate.required_bytes, fits)


def nothing_fits(note: NothingFits, framework: Framework | None) -> str:
    text = f"No set of changes fits on {note.device}: the best that was tried needs {format_bytes(note.least_bytes)}."
    places = [f"on one {note.gpu}"] if note.gpu else []
    if (devices := note.devices) and devices.count:
        how = f" with {setting_of(devices.setting, framework)}" if devices.setting else ""
        places.append(f"on {devices.count} x {note.device}{how}")
    given = "; ".join(setting_of(each, framework) for each in note.settings)
    return (
        f"{text} {f'With {given},' if given else 'As it is,'} the run fits {', or '.join(places)}." if places else text
    )
