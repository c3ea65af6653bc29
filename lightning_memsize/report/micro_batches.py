"""What is said about micro-batches: how their result may differ, and what became of running out of memory."""

from collections.abc import Sequence

from lightning_memsize.records.additivity import Caveat, ValueKey

NOT_RECOVERED = "MemSize: The run cannot go on in smaller micro-batches"
ONE_SAMPLE = "not even one sample fits"
LEAKING = "memory is leaking, and has left no room for one sample"
OUTSIDE_THE_STEP = "memory ran out outside the forward and backward passes, which alone they make smaller"
COMMUNICATES_UNFORESEEN = (
    "This step communicates with other ranks, which it had not done before, in a batch that this rank has cut into "
    "micro-batches on its own. The ranks would hang. Communicate in a batch hook or with self.log(sync_dist=True), or "
    "do so from the first batch on."
)
_CAVEATS = {
    "batch_norm": "BatchNorm now takes its statistics from {size} samples in place of {whole}",
    "state": "{names} updated{at} for each micro-batch, and not once for the batch",
    "compares": "the step compares or mixes samples{at}, and now sees only those of one micro-batch",
    "selection": "the loss is taken over a selection{at}, which does not shrink in step with the batch",
    "tokens": "the loss{at} averages over tokens or nodes, and micro-batches have different numbers of them",
    "not_mean": "the loss{at} is neither a mean nor a sum over samples",
    "unchecked": "it could not be checked that the micro-batches add up to the batch",
    "per_batch": "what goes by the batch now goes by the loader's new batches, namely {subjects}",
    "value": "{names} not known to be a mean, a sum or a row for each sample, so that of the whole batch is a guess",
    "skipped": "the step returns None for some micro-batches, and not for the whole batch",
    "edited_loss": "on_before_backward changes the loss, which reaches only a part of the gradient",
    "gradient_hooks": "hooks on the weights see the gradient of each micro-batch",
    "not_undone": "{names} changed by the attempt that failed, and could not be put back",
    "random": "random draws, such as dropout's, fall differently",
    "shared_gradient": "a weight that is shared under reentrant checkpointing may have lost a part of one gradient",
}
_CERTAIN = frozenset({"batch_norm", "state", "compares", "not_mean", "edited_loss", "random"})
_MOST_NAMED = 8


def differs(size: int, whole: int, caveats: Sequence[Caveat], *, is_resized: bool = False) -> str:
    """Return one reason of each kind why a batch of `whole` samples gives another result at this size."""
    reasons = []
    for kind in dict.fromkeys(caveat.kind for caveat in caveats):
        alike = [caveat for caveat in caveats if caveat.kind == kind]
        subjects = list(dict.fromkeys(caveat.subject for caveat in alike))
        names = _listed([f"`{subject}`" for subject in subjects]) + (" is" if len(subjects) == 1 else " are")
        at = f" at {alike[0].line}" if alike[0].line else ""
        reasons.append(_CAVEATS[kind].format(names=names, subjects=_listed(subjects), at=at, size=size, whole=whole))
    verb = "will" if any(caveat.kind in _CERTAIN for caveat in caveats) else "may"
    unit = "batches" if is_resized else "micro-batches"
    return f"In {unit} of {size}, the result {verb} differ from that of the unscaled run: {'; '.join(reasons)}."


def _listed(names: list[str]) -> str:
    if len(names) > _MOST_NAMED:
        names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def value_name(key: ValueKey, step: str) -> str:
    """Return a value of the step as the user's code has it."""
    if key[0] == "log":
        return f"self.log({key[1]!r})" if len(key) == 2 else f"self.log({key[1]!r}, batch_size=...)"
    return f"{step}()" + "".join(f"[{part!r}]" for part in key[1:])


def recovered(role: str, step: int, phase: str, size: int, whole: int) -> str:
    name = {"fit": "training", "validate": "validation", "predict": "prediction"}.get(role, role)
    again = f"in micro-batches of up to {size} of its {whole} samples" if size < whole else "with the cache emptied"
    return (
        f"A {name} batch ran out of memory in {phase} at step {step}, and was run again {again}. No sample was "
        "skipped. Later recoveries are only counted, under memsize/recoveries."
    )


def not_recovered(obstacle: str) -> str:
    return f"{NOT_RECOVERED}: {obstacle}."


def uncuttable(refusal: str | None) -> str:
    """`refusal` is the error that the step raised on a micro-batch, if it was given one."""
    if refusal:
        return f"the step fails on a part of its batch, with {refusal.rstrip('.')}"
    return "this batch cannot be cut, as the step needs it whole or one of its tensors has no row for each sample"


def runs_whole(refusal: str) -> str:
    return f"Batches are no longer cut and may not fit, because {uncuttable(refusal)}."
