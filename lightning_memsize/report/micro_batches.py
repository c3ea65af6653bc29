"""The warnings and errors about micro-batches: how their result may differ, and recovery from running out of memory."""

from collections.abc import Sequence

from lightning_memsize.records.additivity import Caveat, ValueKey

NOT_RECOVERED = "MemSize: The run cannot go on in smaller micro-batches"
# The reasons that `not_recovered` can be given.
ONE_SAMPLE = "not even one sample fits"
LEAKING = "memory is leaking, and has left no room for one sample"
OUTSIDE_THE_STEP = "memory ran out outside the forward and backward passes, which alone they make smaller"

COMMUNICATES_UNFORESEEN = (
    "This step communicates with other ranks, which it had not done before, in a batch that this rank has cut into "
    "micro-batches on its own. The ranks would hang. Communicate in a batch hook or with self.log(sync_dist=True), or "
    "do so from the first batch on."
)

# The reason for each kind of `Caveat`. `_caveat_reason` fills in the fields.
_CAVEATS = {
    "batch_norm": "BatchNorm now takes its statistics from {size} samples in place of {whole}",
    "state": "{names} updated{at} for each micro-batch, and not once for the batch",
    "compares": "the step compares or mixes samples{at}, and now sees only those of one micro-batch",
    "selection": "the loss is taken over a selection{at}, which does not shrink in step with the batch",
    "tokens": "the loss{at} averages over tokens or nodes, and micro-batches have different numbers of them",
    "not_mean": "the loss{at} is neither a mean nor a sum over samples",
    "unchecked": "it could not be checked that the micro-batches add up to the batch",
    "per_batch": "what goes by the batch now goes by the loader's new batches, namely {subjects}",
    "per_call": "{names} changed by each call of the step, and so for each micro-batch",
    "value": "{names} not known to be a mean, a sum or a row for each sample, so that of the whole batch is a guess",
    "skipped": "the step returns None for some micro-batches, and not for the whole batch",
    "no_tokens": "a micro-batch with no token to learn from was left out, and so is missing from logs and outputs",
    "edited_loss": "on_before_backward changes the loss, which reaches only a part of the gradient",
    "gradient_hooks": "hooks on the weights see the gradient of each micro-batch",
    "not_undone": "{names} changed by the attempt that failed, and could not be put back",
    "random": "random draws, such as dropout's, fall differently",
    "shared_gradient": "a weight that is shared under reentrant checkpointing may have lost a part of one gradient",
}
# The kinds of caveat with which the result is sure to differ.
_CERTAIN_CAVEATS = frozenset({"batch_norm", "state", "compares", "not_mean", "edited_loss", "random"})
# The most names that a reason lists. The others are only counted.
_MOST_NAMED = 8
# The name of each loop whose role is not its name.
_LOOP_NAMES = {"fit": "training", "validate": "validation", "predict": "prediction"}


def differs(size: int, whole: int, caveats: Sequence[Caveat], *, is_resized: bool = False) -> str:
    """Return the warning that a batch of `whole` samples may give another result when run `size` samples at a time.

    The warning has one reason for each kind of caveat. `is_resized` says that the smaller batches come from a resized
    loader, and not from cutting a batch inside the step.
    """
    caveats_by_kind: dict[str, list[Caveat]] = {}
    for caveat in caveats:
        caveats_by_kind.setdefault(caveat.kind, []).append(caveat)
    reasons = [_caveat_reason(same_kind, size, whole) for same_kind in caveats_by_kind.values()]

    is_certain = any(kind in _CERTAIN_CAVEATS for kind in caveats_by_kind)
    verb = "will" if is_certain else "may"
    unit = "batches" if is_resized else "micro-batches"
    return f"In {unit} of {size}, the result {verb} differ from that of the unscaled run: {'; '.join(reasons)}."


def _caveat_reason(same_kind: list[Caveat], size: int, whole: int) -> str:
    """Return one reason for several caveats of one kind, with all their subjects and the source line of the first."""
    first = same_kind[0]
    subjects = list(dict.fromkeys(caveat.subject for caveat in same_kind))
    quoted_subjects = [f"`{subject}`" for subject in subjects]
    verb = "is" if len(subjects) == 1 else "are"
    return _CAVEATS[first.kind].format(
        names=f"{_listed(quoted_subjects)} {verb}",
        subjects=_listed(subjects),
        at=f" at {first.line}" if first.line else "",
        size=size,
        whole=whole,
    )


def _listed(names: list[str]) -> str:
    """Return the names as ``a, b and c``."""
    if len(names) > _MOST_NAMED:
        names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
    parts = [", ".join(names[:-1]), names[-1]]
    return " and ".join(part for part in parts if part)


def value_name(key: ValueKey, step: str) -> str:
    """Return a value that the step logs or returns as the user's code has it, such as ``training_step()['loss']``."""
    source, *path = key
    if source != "log":
        subscripts = "".join(f"[{part!r}]" for part in path)
        return f"{step}(){subscripts}"
    if len(path) == 1:
        return f"self.log({path[0]!r})"
    return f"self.log({path[0]!r}, batch_size=...)"


def recovered(role: str, step: int, phase: str, size: int, whole: int) -> str:
    """Return the warning that a batch of `whole` samples ran out of memory, and then ran `size` samples at a time."""
    loop = _LOOP_NAMES.get(role, role)
    how = "with the cache emptied"
    if size < whole:
        how = f"in micro-batches of up to {size} of its {whole} samples"
    return (
        f"A {loop} batch ran out of memory in {phase} at step {step}, and was run again {how}. No sample was "
        "skipped. Later recoveries are only counted, under memsize/recoveries."
    )


def not_recovered(obstacle: str) -> str:
    """Return the note for an out-of-memory error from which smaller micro-batches cannot recover."""
    return f"{NOT_RECOVERED}: {obstacle}."


def uncuttable(refusal: str | None) -> str:
    """Return why a batch cannot be cut. `refusal` is the error that the step raised on a micro-batch, if it got one."""
    if refusal:
        return f"the step fails on a part of its batch, with {refusal.rstrip('.')}"
    return "this batch cannot be cut, as the step needs it whole or one of its tensors has no row for each sample"


def runs_whole(refusal: str) -> str:
    """Return the warning that batches run whole from now on, because the step raised `refusal` on a micro-batch."""
    return f"Batches are no longer cut and may not fit, because {uncuttable(refusal)}."
