"""The notes, warnings and errors of planning: about the batch size, the data that was seen, and a run that is too big.

A `role` names a loop: "fit" for training, "validation" for the validation inside a fit, or "validate", "test" or
"predict" for the Trainer's other calls.
"""

from collections.abc import Sequence

from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.figures import Figures
from lightning_memsize.records.notes import Note, TriedFix
from lightning_memsize.report.sentences import as_advice, sentence
from lightning_memsize.report.wording import shortfall
from lightning_memsize.units import format_bytes

ONE_BATCH = "This is for the first batch. A later one that is larger is checked before it runs."
CUT_SHORT = "Planning reached its time_limit, so other batch sizes and changes may not have been tried."
COMPILING_LEFT_OUT = "torch.compile is slow to estimate, and is tried only with advice=True or --advice."
# What can limit the batch size, other than the device's memory.
_CEILINGS = {
    "max_batch_size": "max_batch_size",
    "host": "the host's memory, which must hold the batches that the loader has ready",
    "shared_memory": "the shared memory through which the loader's workers pass their batches",
    "attention": "torch's fused attention, which takes no more than 65,535 rows",
    "indexing": "torch's kernels for images, many of which take no tensor of more than 2**31 elements",
}


def changed(role: str, choice: BatchChoice, accumulation: int, ranks: int, *, is_same: bool = True) -> str:
    """Return the note that a loop's loader was resized, that its batches are cut into micro-batches, or both.

    Args:
        role: The loop.
        choice: The requested batch size and what takes its place.
        accumulation: The requested number of batches for gradient accumulation.
        ranks: The world size.
        is_same: Whether no reason is known why the result could differ. Only then does the note say that the effective
            batch stays the same.
    """
    effect = ""
    if role == "fit":
        effect = _effective_batch_clause(choice, accumulation * ranks, is_same=is_same)

    if not choice.resizes:
        return f"{_cutting_clause(role, choice)}{effect}."
    resizing = _resizing_sentence(role, choice, accumulation, effect)
    if choice.cuts:
        return f"{resizing} {_cutting_clause(role, choice)}."
    return resizing


def _effective_batch_clause(choice: BatchChoice, batches_per_update: int, *, is_same: bool) -> str:
    """Return the end of a sentence on the samples in one optimizer step, which is empty if it could mislead."""
    before = choice.requested * batches_per_update
    after = choice.batch_size * choice.factor * batches_per_update
    if not choice.keeps_effective_batch:
        return f", so the effective batch changed from {before} to {after}"
    if is_same:
        return f", so the effective batch stays {before}"
    return ""


def _cutting_clause(role: str, choice: BatchChoice) -> str:
    clause = (
        f"A {_batch_noun(role)} of {choice.batch_size} like the planned one is cut into {choice.micro_batches} "
        f"micro-batches of up to {choice.step_size}"
    )
    if role == "fit":
        clause += ", whose gradients are added up"
    return clause


def _resizing_sentence(role: str, choice: BatchChoice, accumulation: int, effect: str) -> str:
    sizes = f"from {choice.requested} to {choice.batch_size}"
    if role != "fit":
        return f"The {_batch_noun(role)} size was changed {sizes}."
    if choice.factor == 1:
        return f"The batch size was changed {sizes}{effect}. The learning rate was not."
    accumulations = f"from {accumulation} to {accumulation * choice.factor}"
    return f"The batch size was scaled {sizes} and accumulation {accumulations}{effect}."


def _batch_noun(role: str) -> str:
    if role == "fit":
        return "batch"
    if role == "validate":
        return "validation batch"
    return f"{role} batch"


def ceiling(name: str) -> str:
    """Return the note that something other than the device's memory has limited the batch size."""
    return f"The batch was kept from growing further by {_CEILINGS[name]}."


def larger_batch(shape: Sequence[int], required_bytes: float, budget_bytes: int, *, in_validation: bool) -> str:
    """Return the warning for a batch of the live run that is larger than planned and is predicted not to fit."""
    batch = "validation batch" if in_validation else "batch"
    dimensions = "x".join(map(str, shape))
    return (
        f"This {batch} ({dimensions}) is larger than planned, and is predicted not to fit: it "
        f"{_shortage_clause(required_bytes, budget_bytes)}. Pass such a batch as example_batch= to plan for it."
    )


def short_on(rank: int, required_bytes: int, budget_bytes: int) -> str:
    """Return the note that the run does not fit on this rank."""
    return f"Rank {rank} {_shortage_clause(required_bytes, budget_bytes)}."


def _shortage_clause(required_bytes: float, budget_bytes: int) -> str:
    needs = format_bytes(required_bytes)
    has = format_bytes(budget_bytes)
    return f"needs {needs} and has {has}, short by {format_bytes(required_bytes - budget_bytes)}"


def worst_batch(seen: int, total: int, worst: Figures, first: Figures) -> str:
    """Return the note that samples vary in shape, with the peaks of the first batch and of the worst."""
    return (
        f"Sample shapes vary ({_share_seen(seen, total)} samples seen). The first batch peaks at "
        f"{format_bytes(first.peak_bytes)}, and this plan is for a batch of the largest: "
        f"{format_bytes(worst.peak_bytes)}."
    )


def summed_from_some(seen: int, total: int) -> str:
    """Return the note that the largest batch of concatenated samples was extrapolated from some of them."""
    return (
        f"Sample shapes vary, and the run's largest batch is extrapolated from {_share_seen(seen, total)} samples. "
        "Raise scan_seconds to read them all."
    )


def partly_seen(seen: int, total: int) -> str:
    """Return the note that the samples which were not read may be larger than those which were."""
    share = _share_seen(seen, total)
    return f"{share} samples were seen. If others are larger, raise scan_seconds or pass example_batch."


def unread_samples(role: str, seen: int, total: int | None, growth: float) -> str:
    """Return the start of a note that the plan is for a sample of `growth` times the largest that was read."""
    share = f"{seen:,}" if total is None else _share_seen(seen, total)
    loop = "training" if role == "fit" else _batch_noun(role).removesuffix(" batch")
    planned = "the largest of them"
    if round(growth, 2) > 1:
        planned = f"an extrapolated one of {growth:.2f} times their largest"
    return f"Only {share} {loop} samples were read, and this plan is for {planned}"


def _share_seen(seen: int, total: int) -> str:
    if seen >= total:
        return f"all {seen:,}"
    return f"{seen:,} of {total:,}"


def fragmentation(estimate: Figures, expandable: Figures, config: str) -> str:
    """Return the note on what fragmentation costs. `expandable` is the estimate with the allocator set to `config`."""
    gain = "which leaves room for a larger batch" if estimate.fits else "and fits"
    return (
        f"Fragmentation takes {format_bytes(estimate.overhead['fragmentation'])}. With "
        f"PYTORCH_CUDA_ALLOC_CONF={config} the run needs {format_bytes(expandable.required_bytes)}, {gain}."
    )


def fp16_assumed(gpu: str) -> str:
    """Return the note that a Trainer on a CPU, which reports bf16-mixed, is planned as 16-mixed for this GPU."""
    return (
        f"This plan is for 16-mixed, since {gpu} has no native bfloat16. On a CPU, Lightning runs 16-mixed as "
        "bf16-mixed and does not say which was asked for."
    )


def no_batch_size_fits(smallest: Figures) -> str:
    """Return the error for a run that fits at no batch size. `smallest` is the estimate at the smallest one."""
    if smallest.main_cause:
        return f"{shortfall(smallest)} No batch size helps."
    if smallest.method == "partial":
        return f"No batch size helps: the weights and their training state do not fit. {shortfall(smallest)}"
    return f"No batch size helps: not even the smallest fits. {shortfall(smallest)}"


def manual_settings(obstacle: str, choices: dict[str, BatchChoice], accumulation: int | None) -> str:
    """Return the warning that the batch size could not be changed, with the settings for the user to make.

    `choices` has the choice for each role. `accumulation` is the Trainer's `accumulate_grad_batches`, or None where
    that setting has no effect.
    """
    settings = []
    for role, choice in choices.items():
        if not choice.resizes:
            continue
        if role == "validation":
            settings.append(f"the validation batch_size={choice.batch_size}")
        else:
            settings.append(f"batch_size={choice.batch_size}")
        if role == "fit" and choice.factor > 1:
            settings.append(_accumulation_setting(accumulation, choice.factor))

    warning = f"The batch size was left as it is, because {obstacle}."
    if settings:
        warning += f" Set {' and '.join(settings)} by hand."
    return warning


def _accumulation_setting(accumulation: int | None, factor: int) -> str:
    if accumulation is None:
        return f"accumulate {factor} times as many batches"
    return f"accumulate_grad_batches={accumulation * factor}"


def best_fix(fixes: Sequence[TriedFix], *, can_scale: bool) -> str:
    """Return a sentence with the fix that fits and changes the experiment least, which is empty if no fix fits.

    The sentence is for a warning that is read without the report. A fix that only changes batch sizes is preferred.
    """
    fitting = [fix for fix in fixes if fix.estimate.fits]
    if not fitting:
        return ""
    for fix in fitting:
        changes_only_batch_sizes = all(setting.kind in ("batch", "validation_batch") for setting in fix.settings)
        if not changes_only_batch_sizes:
            continue
        if can_scale:
            return f'Use {as_advice(fix).setting}, or pass action="scale".'
        return f"Use {as_advice(fix).setting}."
    return f"It would fit with {as_advice(fitting[0]).setting}."


def held_by_others(size_bytes: int, *, has_ranks: bool) -> str:
    """Return the main cause of a run that would fit alone on its GPU. The size includes the run's own context."""
    cause = (
        f"Other processes are using this GPU. Together with this one's CUDA context they hold "
        f"{format_bytes(size_bytes)}, which nvidia-smi lists."
    )
    if has_ranks:
        cause += ' A rank that loads a checkpoint without map_location="cpu" takes memory on the GPU that saved it.'
    return cause


def partial_estimate(cause: Note) -> str:
    """Return the warning that the estimate is partial, with the reason."""
    return f"The memory estimate is partial. {sentence(cause)}"
