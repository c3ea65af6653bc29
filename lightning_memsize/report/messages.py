"""What planning says about a choice of batch size, in notes and warnings."""

from collections.abc import Sequence

from lightning_memsize.records.additivity import Doubt
from lightning_memsize.records.choice import Choice
from lightning_memsize.records.figures import Figures
from lightning_memsize.records.notes import Note, TriedFix
from lightning_memsize.report.sentences import sentence, worded
from lightning_memsize.report.wording import shortfall
from lightning_memsize.units import format_bytes

ONE_BATCH = "This is for the first batch. A later one that is larger is checked before it runs."
_DOUBTS = {
    "batch_norm": "BatchNorm now takes its statistics from {choice.batch_size} samples in place of {choice.requested}",
    "state": "`{name}` is updated{at} for each piece, and not once for the batch",
    "compares": "the step compares or mixes samples{at}, and now sees only those of one piece",
    "selection": "the loss is taken over a selection{at}, which does not shrink in step with the batch",
    "tokens": "the loss{at} averages over tokens, and pieces have different numbers of them",
    "not_mean": "the loss{at} is neither a mean nor a sum over samples",
    "counts": "`{name}`{at} reads the number of batches, which is now {choice.factor} times as large",
    "unchecked": "it could not be checked that the pieces add up to the batch",
}


def changed(role: str, choice: Choice, accumulation: int, ranks: int, *, is_same: bool = True) -> str:
    """What became of the batch size. `accumulation` is the requested one. `is_same`: nothing is in doubt."""
    sizes = f"from {choice.requested} to {choice.batch_size}"
    cut = f"batch of {choice.requested} is cut into {choice.factor} pieces of up to {choice.batch_size}"
    if role != "fit":
        name = "validation" if role == "validate" else role
        return f"Each {name} {cut}." if choice.cuts else f"The {name} batch size was changed {sizes}."
    before, after = (size * accumulation * ranks for size in (choice.requested, choice.batch_size * choice.factor))
    effect = f"stays {before}" if choice.exact else f"changed from {before} to {after}"
    if choice.factor == 1:
        return f"The batch size was changed {sizes}, so the effective batch {effect}. The learning rate was not."
    scaled = f"The batch size was scaled {sizes} and accumulation from {accumulation} to {accumulation * choice.factor}"
    done = f"Each {cut}, whose gradients are added up" if choice.cuts else scaled
    return f"{done}, so the effective batch {effect}." if is_same or not choice.exact else f"{done}."


def differs(choice: Choice, doubts: Sequence[Doubt]) -> str:
    """One reason of each kind, and how many more tensors there are."""
    reasons: dict[str, str] = {}
    for doubt in doubts:
        at = f" at {doubt.line}" if doubt.line else ""
        reasons.setdefault(doubt.kind, _DOUBTS[doubt.kind].format(name=doubt.subject, at=at, choice=choice))
    if (more := len({doubt.subject for doubt in doubts if doubt.kind == "state"}) - 1) > 0:
        reasons["state"] += f", as {'is 1 more tensor' if more == 1 else f'are {more} more tensors'}"
    verb = "may" if reasons.keys() <= {"unchecked", "counts", "tokens", "selection"} else "will"
    return (
        f"In pieces of {choice.batch_size}, the result {verb} differ from that of the unscaled run: "
        f"{'; '.join(reasons.values())}."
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


def fp16_assumed(card: str) -> str:
    return (
        f"This plan is for 16-mixed, since {card} has no native bfloat16. On a CPU, Lightning runs 16-mixed as "
        "bf16-mixed and does not say which was asked for."
    )


def short_on(rank: int, required_bytes: int, budget_bytes: int) -> str:
    needs, has, gap = map(format_bytes, (required_bytes, budget_bytes, required_bytes - budget_bytes))
    return f"Rank {rank} needs {needs} and has {has}, short by {gap}."


def hopeless(smallest: Figures) -> str:
    if smallest.method == "partial":
        return f"No batch size helps: the weights and their training state do not fit. {shortfall(smallest)}"
    return f"No batch size helps: not even the smallest fits. {shortfall(smallest)}"


def by_hand(obstacle: str, choices: dict[str, Choice], accumulation: int | None) -> str:
    """What to set by hand. `accumulation` is the requested one, or None where it has no effect."""
    settings = []
    for role, choice in choices.items():
        if choice.changes:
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
