"""What planning says about a choice of batch size, in notes and warnings."""

from collections.abc import Sequence

from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.figures import Figures
from lightning_memsize.records.notes import Note, TriedFix
from lightning_memsize.report.sentences import sentence, worded
from lightning_memsize.report.wording import shortfall
from lightning_memsize.units import format_bytes

ONE_BATCH = "This is for the first batch. A later one that is larger is checked before it runs."
_CEILINGS = {
    "max_batch_size": "max_batch_size",
    "host": "the host's memory, which must hold the batches that the loader has ready",
    "shared_memory": "the shared memory through which the loader's workers pass their batches",
    "attention": "torch's fused attention, which takes no more than 65,535 rows",
    "indexing": "torch's kernels for images, many of which take no tensor of more than 2**31 elements",
}


def changed(role: str, choice: BatchChoice, accumulation: int, ranks: int, *, is_same: bool = True) -> str:
    """What became of the batch size. `accumulation` is the requested one. `is_same`: nothing is in doubt."""
    name = "" if role == "fit" else "validation " if role == "validate" else f"{role} "
    sizes = f"from {choice.requested} to {choice.batch_size}"
    before, after = (size * accumulation * ranks for size in (choice.requested, choice.batch_size * choice.factor))
    effect = f", so the effective batch {f'stays {before}' if choice.exact else f'changed from {before} to {after}'}"
    effect = effect if role == "fit" and (is_same or not choice.exact) else ""
    cut = (
        f"A {name}batch of {choice.batch_size} like the planned one is cut into {choice.micro_batches} micro-batches "
        f"of up to {choice.step_size}{', whose gradients are added up' if role == 'fit' else ''}"
    )
    if not choice.resizes:
        return f"{cut}{effect}."
    if role != "fit":
        resized = f"The {name}batch size was changed {sizes}."
    elif choice.factor == 1:
        resized = f"The batch size was changed {sizes}{effect}. The learning rate was not."
    else:
        raised = f"accumulation from {accumulation} to {accumulation * choice.factor}"
        resized = f"The batch size was scaled {sizes} and {raised}{effect}."
    return f"{resized} {cut}." if choice.cuts else resized


def ceiling(name: str) -> str:
    return f"The batch was kept from growing further by {_CEILINGS[name]}."


def larger_batch(shape: Sequence[int], required_bytes: float, budget_bytes: int, *, in_validation: bool) -> str:
    needs, has, gap = map(format_bytes, (required_bytes, budget_bytes, required_bytes - budget_bytes))
    return (
        f"This {'validation ' if in_validation else ''}batch ({'x'.join(map(str, shape))}) is larger than planned, and "
        f"is predicted not to fit: it needs {needs} and has {has}, short by {gap}. Pass such a batch as example_batch= "
        "to plan for it."
    )


def _extent(seen: int, total: int) -> str:
    return f"all {seen:,}" if seen >= total else f"{seen:,} of {total:,}"


def worst_batch(seen: int, total: int, worst: Figures, first: Figures, *, summed: bool) -> str:
    kind = "the largest batch that the run can expect" if summed else "a batch of the largest"
    return (
        f"Sample shapes vary ({_extent(seen, total)} samples seen). The first batch peaks at "
        f"{format_bytes(first.peak_bytes)}, and this plan is for the worst case, {kind}: "
        f"{format_bytes(worst.peak_bytes)}."
    )


def partly_seen(seen: int, total: int) -> str:
    return f"{_extent(seen, total)} samples were seen. If others are larger, raise scan_items or pass example_batch."


def fragmentation(estimate: Figures, expandable: Figures, config: str) -> str:
    return (
        f"Fragmentation takes {format_bytes(estimate.overhead['fragmentation'])}. With "
        f"PYTORCH_CUDA_ALLOC_CONF={config} the run needs {format_bytes(expandable.required_bytes)}"
        + (", which leaves room for a larger batch." if estimate.fits else ", and fits.")
    )


def fp16_assumed(gpu: str) -> str:
    return (
        f"This plan is for 16-mixed, since {gpu} has no native bfloat16. On a CPU, Lightning runs 16-mixed as "
        "bf16-mixed and does not say which was asked for."
    )


def short_on(rank: int, required_bytes: int, budget_bytes: int) -> str:
    needs, has, gap = map(format_bytes, (required_bytes, budget_bytes, required_bytes - budget_bytes))
    return f"Rank {rank} needs {needs} and has {has}, short by {gap}."


def hopeless(smallest: Figures) -> str:
    if smallest.method == "partial":
        return f"No batch size helps: the weights and their training state do not fit. {shortfall(smallest)}"
    return f"No batch size helps: not even the smallest fits. {shortfall(smallest)}"


def by_hand(obstacle: str, choices: dict[str, BatchChoice], accumulation: int | None) -> str:
    """What to set by hand. `accumulation` is the requested one, or None where it has no effect."""
    settings = []
    for role, choice in choices.items():
        if choice.resizes:
            settings.append(f"{'the validation ' if role == 'validation' else ''}batch_size={choice.batch_size}")
            if role == "fit" and choice.factor > 1:
                by_trainer = accumulation and f"accumulate_grad_batches={accumulation * choice.factor}"
                settings.append(by_trainer or f"accumulate {choice.factor} times as many batches")
    advice = f" Set {' and '.join(settings)} by hand." if settings else ""
    return f"The batch size was left as it is, because {obstacle}.{advice}"


CUT_SHORT = "Planning reached its time_limit, so other batch sizes and changes may not have been tried."


def way_out(fixes: Sequence[TriedFix], *, can_scale: bool) -> str:
    """The fix that fits with the least change to the experiment, for a warning that is read without the report."""
    fitting = [fix for fix in fixes if fix.estimate.fits]
    for fix in fitting:
        if all(each.kind in ("batch", "validation_batch") for each in fix.settings):
            return f"Use {worded(fix).setting}" + (', or pass action="scale".' if can_scale else ".")
    return f"It would fit with {worded(fitting[0]).setting}." if fitting else ""


def partial_estimate(cause: Note) -> str:
    return f"The memory estimate is partial. {sentence(cause)}"
